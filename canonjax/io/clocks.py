"""The columns of a table that tell the time or count its rows."""

import re
import unicodedata
from collections.abc import Callable

import numpy as np
import pandas as pd

from canonjax.io.packed import decoded, find_spelling, past_midnight
from canonjax.io.parts import are_whole_days, date_with_hour, find_parts, from_parts
from canonjax.sampling import regular_grid

# A column with a sure name is a clock whatever it holds. One with a likely name must also rise: T may be a temperature.
_SURE = re.compile(r"(time|date|datetime|date.time|time.?stamp|zeit|datum)([ _/](n?s|[mu]s|sec|seconds|min|h|utc))?")
_LIKELY = re.compile(
    r"(t|k|n|i|#|nr|no|id|idx|index|row|obs|step|sample|scan|record|tick|period|epoch|year|yr|month|week|day|hour|"
    r"minute|second|sec|ms|millis|elapsed|tout|unnamed: 0)s?\.?([ _/]?([mun]?s|sec|min|h|no|nr|num|number|id))?|"
    r".*(time|date|zeit|tiempo).*|temps|.*\.t"
)
_CALENDAR = ("year", "quarter", "month", "day", "hour", "minute", "second")
_TIMELIKE = r"\d:\d\d|^(?:19|20)\d\d\D{1,4}\d\d?\b|^\d\d?\D{1,12}(?:19|20)\d\d\b"
_UNNAMED = re.compile(r"column \d+")


def plain_name(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()


def bare_name(name: str) -> str:
    """A column's name in lower case, less its unit in brackets."""
    return re.sub(r"\s*[\[(].*[\])]$", "", plain_name(name))


def find_clock(
    table: pd.DataFrame, columns: list[int], guess: bool, averaged: bool = False
) -> tuple[list[int], list[int]]:
    """Among `columns`: those that together give the time, and all that look like a time or a count.

    With `guess`, the rest will be fitted, so a first column that may or may not be the time is an error.
    Rows that will be `averaged` may share a date.
    """
    columns = [j for j in columns if table.iloc[:, j].notna().any()]
    dates, durations, numbers = ([j for j in columns if _kind(table.iloc[:, j]) in kind] for kind in ("M", "m", "iuf"))
    names = {j: bare_name(table.columns[j]) for j in numbers}
    parts = list(_parts(table, columns).values())
    named = [
        j for j in numbers if _SURE.fullmatch(names[j]) or (_LIKELY.fullmatch(names[j]) and _ticks(table.iloc[:, j]))
    ]
    counters = [j for j in numbers if _is_counter(table.iloc[:, j], first=j == 0)]
    # A time says more than a count of rows does.
    by_worth = sorted(named + counters, key=lambda j: (not _SURE.fullmatch(names[j]), _counts_rows(table.iloc[:, j])))
    if dates:
        clock = dates[:1] + (durations[:1] if are_whole_days(table.iloc[:, dates[0]]) else [])
    elif parts:
        calendar = _with_hour(table, parts, durations + numbers)
        times = _times(table, calendar)
        rivals = [j for j in durations + by_worth if j not in calendar and _rises(_times(table, [j]))]
        rivals += [j for j in durations + named if j not in calendar and names.get(j) not in _CALENDAR]
        clock = rivals[:1] if rivals and not _shows_more(times, table, rivals[:1]) else calendar
        # A year and its month that are named in full give way only where they fail, and never to a count of rows.
        spelled = "year" in names.values() and {"month", "quarter"} & set(names.values())
        if spelled and (averaged or _grid_size(times) or _only_counts(table, clock[0])):
            clock = calendar
    else:
        clock = (durations + by_worth)[:1] or (_first_as_clock(table, guess) if 0 in numbers else [])
        if clock and names.get(clock[0]) in _CALENDAR and not averaged and not _rises(_times(table, clock)):
            finer = [j for j in by_worth if j in named and _rises(_times(table, [j])) and not _only_counts(table, j)]
            clock = finer[:1] or clock
    if len(clock) == 1:
        clock = _with_hour(table, clock, numbers)
    spare = [j for j in numbers if names[j] in _CALENDAR] + parts if clock else []
    return clock, dates + durations + named + counters + spare


def with_better_clock(table: pd.DataFrame, name: str, parse: Callable[[], pd.Series]) -> pd.DataFrame:
    """The table with a column of text parsed as times, if it lacks them. 20240131_0001 may be a mere label."""
    columns, j = list(range(table.shape[1])), list(table.columns).index(name)
    clock, named = find_clock(table, columns, False)[0], bool(_SURE.fullmatch(bare_name(name)))
    try:
        parsed = table.assign(**{name: parse()})
    except ValueError:
        if named and not clock:
            raise
        return table
    found = find_clock(parsed, columns, False)[0]
    times = _times(parsed, found)
    better = _shows_more(times, table, clock) if clock else named or 2 * times.nunique() > len(table)
    return parsed if j in found and better else table


def check_no_clock_is_missed(table: pd.DataFrame, columns: list[int]) -> None:
    """To take the rows as they are would hide the gaps that a time in an unknown spelling shows."""
    for j in columns:
        cells = table.iloc[:200, j].dropna()
        if _kind(cells) == "O" and 2 * cells.nunique() > len(table.iloc[:200]):
            sign = r"\d" if _SURE.fullmatch(bare_name(table.columns[j])) else _TIMELIKE
            if cells.astype(str).str.contains(sign).all():
                raise ValueError(
                    f"column {j + 1} seems to hold times, but {str(cells.iloc[0])[:40]!r} cannot be read as one: "
                    "write them as YYYY-MM-DD hh:mm:ss, or take the rows as they are with --time none"
                )


def read_clock(table: pd.DataFrame, columns: list[int]) -> pd.Index:
    """One column, a date with a time of day, or a year with its parts, as an index."""
    parts = [table.iloc[:, j] for j in columns]
    name, kinds = str(parts[0].name), "".join(map(_kind, parts))
    if sorted(kinds) == ["M", "m"]:
        return pd.Index(parts[0] + parts[1], name=name)
    if len(found := _parts(table, columns)) == len(parts):
        times = from_parts({part: table.iloc[:, j] for part, j in found.items()})
        return pd.Index(times, name="date" if "year" in found else "time")
    if len(parts) > 1 and (stamps := date_with_hour(_days(table, columns[:-1]), parts[-1])) is not None:
        return pd.Index(stamps, name="date" if len(parts) > 2 else name)
    if len(parts) > 1 or kinds not in "Mmiuf":
        shown = ", ".join(f"{part.name} (such as {part.iloc[0]!r})" for part in parts)
        raise ValueError(f"time: expected a column of dates or numbers, or a date and a time of day; found {shown}")
    return pd.Index(past_midnight(parts[0]) if kinds == "m" else decoded(parts[0], plain_name(name)), name=name)


def _parts(table: pd.DataFrame, columns: list[int]) -> dict[str, int]:
    return find_parts(table, {j: bare_name(table.columns[j]) for j in columns})


def _days(table: pd.DataFrame, columns: list[int]) -> pd.Series:
    found = _parts(table, columns)
    return from_parts({part: table.iloc[:, j] for part, j in found.items()}) if found else table.iloc[:, columns[0]]


def _with_hour(table: pd.DataFrame, clock: list[int], others: list[int]) -> list[int]:
    days = _days(table, clock)
    return clock + [j for j in others if j not in clock and date_with_hour(days, table.iloc[:, j]) is not None][:1]


def _times(table: pd.DataFrame, clock: list[int]) -> pd.Index:
    """The times that a possible clock gives: none if it cannot be read."""
    try:
        return read_clock(table.dropna(subset=table.columns[clock]), clock) if clock else pd.Index([])
    except ValueError:
        return pd.Index([])


def _rises(times: pd.Index) -> bool:
    return len(times) > 1 and times.is_monotonic_increasing and times.is_unique


def _grid_size(times: pd.Index) -> int:
    """Zero for times that are not regular in either direction."""
    try:
        return len(regular_grid(times[::-1] if times.is_monotonic_decreasing else times)) if len(times) else 0
    except ValueError:
        return 0


def _shows_more(times: pd.Index, table: pd.DataFrame, clock: list[int]) -> bool:
    """Whether the times show gaps, or an order, that `clock` hides. Rising dates, or a rising `t`, stand anyway."""
    own = _times(table, clock)
    if not _rises(own):
        return _rises(times) or bool(_grid_size(times))
    if own.dtype.kind == "M" or (own.dtype.kind != "m" and _is_named_time(table.columns[clock[0]])):
        return False
    size = _grid_size(times)
    return size > (_grid_size(own) or np.inf) or (size > 0 and times.is_monotonic_decreasing)


def _is_named_time(name: str) -> bool:
    return bare_name(name) == "t" or bool(_SURE.fullmatch(bare_name(name)))


def _only_counts(table: pd.DataFrame, j: int) -> bool:
    column = table.iloc[:, j]
    return _kind(column) in "iuf" and bool((_steps(column) == 1).all()) and not _is_named_time(table.columns[j])


def _first_as_clock(table: pd.DataFrame, guess: bool) -> list[int]:
    column, name = table.iloc[:, 0].dropna(), plain_name(table.columns[0])
    if len(table.columns) < 2:
        return []
    if _ticks(column) and (found := find_spelling(column, name)) and found[2]:
        return [0]
    return _unnamed_clock(column, guess) if _UNNAMED.fullmatch(name) else []


def _kind(column: pd.Series) -> str:
    return "M" if isinstance(column.dtype, pd.PeriodDtype) else column.dtype.kind


def _steps(column: pd.Series) -> np.ndarray:
    values = column.dropna().to_numpy(dtype=float)
    return np.diff(values[np.isfinite(values)])


def _ticks(column: pd.Series) -> bool:
    """Mostly rising, or never falling. Capitals that also name physical quantities need equal steps."""
    steps = _steps(column)
    if column.name in ("T", "I", "N", "K"):
        return _is_counter(column, first=True)
    return bool(len(steps) and (np.mean(steps > 0) >= 0.75 or ((steps >= 0).all() and np.count_nonzero(steps) > 2)))


def _counts_rows(column: pd.Series) -> bool:
    steps = _steps(column)
    return len(steps) > 1 and bool(np.mean(steps == 1) >= 0.8) and not (column.dropna() % 1).any()


def _is_counter(column: pd.Series, first: bool) -> bool:
    """Mostly equal steps. Beyond the first column it must also never fall, as a sawtooth signal does."""
    steps = _steps(column)
    if len(steps) < 2 or not (first or (steps > 0).all()):
        return False
    usual = np.median(steps)
    return bool(usual > 0 and np.mean(np.abs(steps - usual) <= 1e-4 * usual) >= 0.8)


def _unnamed_clock(column: pd.Series, guess: bool) -> list[int]:
    steps = _steps(column)
    if len(steps) < 10 or (steps <= 0).any():
        return []
    try:
        regular_grid(pd.Index(column))
    except ValueError:
        if not guess:
            return []
        raise ValueError(
            "column 1 always rises, but by irregular steps. If it is the time, use --time 1 --resample STEP; "
            "if it is a signal, name it in --outputs"
        ) from None
    return [0]
