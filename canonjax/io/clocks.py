"""The columns of a table that tell the time or count its rows."""

import re
import unicodedata
from itertools import islice

import numpy as np
import pandas as pd

from canonjax.io.packed import decoded, find_spelling, past_midnight, time_of_day
from canonjax.sampling import regular_grid

# A column with a sure name is a clock whatever it holds. One with a likely name must also rise: T may be a temperature.
_SURE = re.compile(r"(time|date|datetime|date.time|time.?stamp|zeit|datum)([ _/](n?s|[mu]s|sec|seconds|min|h|utc))?")
_LIKELY = re.compile(
    r"(t|k|n|i|#|nr|no|id|idx|index|row|obs|step|sample|scan|record|tick|period|epoch|year|yr|month|week|day|hour|"
    r"minute|second|sec|ms|millis|elapsed|tout|unnamed: 0)s?\.?([ _/]?([mun]?s|sec|min|h|no|nr|num|number|id))?|"
    r".*(time|date|zeit|tiempo).*|temps|.*\.t"
)
_CALENDAR = ("year", "quarter", "month", "day", "hour", "minute", "second")
_HOUR = re.compile(r"hour|hr|stunde|time|zeit|uhrzeit|hhmm(ss)?")
_UNNAMED = re.compile(r"column \d+")


def plain_name(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()


def bare_name(name: str) -> str:
    """A column's name in lower case, less its unit in brackets."""
    return re.sub(r"\s*[\[(].*[\])]$", "", plain_name(name))


def find_clock(table: pd.DataFrame, columns: list[int], guess: bool) -> tuple[list[int], list[int]]:
    """Among `columns`: those that together give the time, and all that look like a time or a count.

    With `guess`, the rest will be fitted, so a first column that may or may not be the time is an error.
    """
    columns = [j for j in columns if table.iloc[:, j].notna().any()]
    dates, durations, numbers = ([j for j in columns if _kind(table.iloc[:, j]) in kind] for kind in ("M", "m", "iuf"))
    names = {j: bare_name(table.columns[j]) for j in numbers}
    parts = [j for j in numbers if names[j] in _CALENDAR]
    named = [
        j for j in numbers if _SURE.fullmatch(names[j]) or (_LIKELY.fullmatch(names[j]) and _ticks(table.iloc[:, j]))
    ]
    counters = [j for j in numbers if _is_counter(table.iloc[:, j], first=j == 0)]
    if dates:
        clock = dates[:1] + (durations[:1] if _whole_days(table.iloc[:, dates[0]]) else [])
    elif len(parts) > 1 and "year" in map(names.get, parts) and {"month", "quarter"} & set(map(names.get, parts)):
        clock = parts
    else:
        # A time says more than a count of rows does.
        by_worth = sorted(
            named + counters, key=lambda j: (not _SURE.fullmatch(names[j]), _counts_rows(table.iloc[:, j]))
        )
        clock = (durations + by_worth)[:1]
    if not clock and 0 in numbers and find_spelling(table.iloc[:, 0].dropna(), plain_name(table.columns[0])):
        clock = [0]
    if not clock and 0 in numbers and _UNNAMED.fullmatch(names[0]) and len(table.columns) > 1:
        clock = _unnamed_clock(table.iloc[:, 0].dropna(), guess)
    if len(clock) == 1:
        hours = (
            j
            for j in numbers
            if j not in clock and _date_with_hour(table.iloc[:, clock[0]], table.iloc[:, j]) is not None
        )
        clock += islice(hours, 1)
    return clock, dates + durations + named + counters + (parts if clock else [])


def read_clock(table: pd.DataFrame, columns: list[int]) -> pd.Index:
    """One column, a date with a time of day, or a year with its parts, as an index."""
    parts = [table.iloc[:, j] for j in columns]
    name, kinds = str(parts[0].name), "".join(map(_kind, parts))
    if sorted(kinds) == ["M", "m"]:
        return pd.Index(parts[0] + parts[1], name=name)
    if len(parts) == 2 and (stamps := _date_with_hour(*parts)) is not None:
        return pd.Index(stamps, name=name)
    if len(parts) > 1 and all(bare_name(str(part.name)) in _CALENDAR for part in parts):
        fields = {bare_name(str(part.name)): part for part in parts}
        quarter = fields.pop("quarter", 1)
        return pd.Index(
            pd.to_datetime(pd.DataFrame({"month": 3 * quarter - 2, "day": 1} | fields), errors="coerce"), name="date"
        )
    if len(parts) > 1 or kinds not in "Mmiuf":
        found = ", ".join(f"{part.name} (such as {part.iloc[0]!r})" for part in parts)
        raise ValueError(f"time: expected a column of dates or numbers, or a date and a time of day; found {found}")
    return pd.Index(past_midnight(parts[0]) if kinds == "m" else decoded(parts[0], plain_name(name)), name=name)


def _kind(column: pd.Series) -> str:
    return "M" if isinstance(column.dtype, pd.PeriodDtype) else column.dtype.kind


def _whole_days(dates: pd.Series) -> bool:
    return dates.dtype.kind == "M" and bool((dates.dropna() == dates.dropna().dt.normalize()).all())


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


def _date_with_hour(days: pd.Series, clock: pd.Series) -> pd.Series | None:
    """Repeated dates, beside numbers that start again each day: hours, or digits packed as hhmm or hhmmss."""
    name = plain_name(str(clock.name))
    if _kind(clock) not in "iuf" or not _HOUR.fullmatch(bare_name(name)) or days.is_unique:
        return None
    days, clock = days.dropna(), clock.dropna()
    days = decoded(days, plain_name(str(days.name)))
    if not _whole_days(days) or not ((clock.diff() < 0).any() or re.search("hh|hour|hr|stunde", name)):
        return None
    if re.search("hour|hr$|stunde", name) and clock.between(0, 24).all():
        return days + pd.to_timedelta(clock, unit="h").dt.round("s")
    hours = time_of_day(clock * (100 if clock.max() <= 2400 and "hhmmss" not in name else 1))
    return None if hours is None or clock.max() < 100 else days + hours
