"""Where a table lies in its file: the names, the first row of data and the last."""

import re
from dataclasses import dataclass, field
from itertools import zip_longest

import numpy as np
import pandas as pd

from canonjax.io.cells import is_missing, is_value
from canonjax.io.dates import DATE_OR_TIME

HEAD = 300  # the layout is judged from this many rows at the top
MAX_BYTES, MAX_COLUMNS, MAX_CELLS = 2**30, 5_000, 100_000_000
_SYMBOL = r"[numkMGhcµ]?(s|m|g|A|V|W|N|J|K|Pa|Hz|l|L|bar|Wh|Nm|mol|rad)[23²³]?"
_UNITS = re.compile(
    rf"[\[(].*[\])]|.*[°%/].*|-|{_SYMBOL}|"
    r"(?i:secs?|seconds|min|h|hours|days?|units?|deg ?[cfk]?|c|f|rpm|ppm|psi|db|volts?|percent|ts|rn|avg|smp|y{2,4}.*)"
)
_NO_NAME = re.compile(rf"[\[(].*[\])]|[°%].*|{_SYMBOL}/({_SYMBOL}|min|h|d)")
# "flow l/min" and "Q (l/min)" are names. Any word will not do: "cu ft/s" and "mass%" are units.
_QUANTITY = re.compile(
    r"(?i:(in|out)?flow|speed|temp(erature)?|valve|level|pressure|power|pump|heater|humidity|rate|load)\d*[\s_\[(°%].*|"
    rf"(?!{_SYMBOL}\b)\w[\w ]*[\[(][^\[(]*[°%/][^\])]*[\])]"
)
_TIME = re.compile(r"(?i:(time|zeit)(?![a-z]).*)|t( ?[\[(/_]\(?(m?s|sec|min)[\])]?)?")
_TIME_UNIT = re.compile(r"[\[(]?(m?s|secs?|seconds|min|h|hours|utc|[ymdh]{2,4}[-/.:][-/.: ymdhs]+)[\])]?", re.I)
_SPOILT = re.compile(r"#[A-Z/0]+[!?]|[^\d:=]*\d+[.,]\d+\D*")  # a spreadsheet's error, or a number with a word
_FOOTER = re.compile(r"(grand )?(totals?|summe?|mean|average|avg|min|max|std|count|end)\b.*", re.I)


@dataclass
class Sheet:
    """A table's cells as they were found: numbers, or text that is still to be understood."""

    body: pd.DataFrame
    names: list[str]
    rows: np.ndarray  # the file's row number, from 1, of each row of the body
    notes: list[str] = field(default_factory=list)
    decimal: str | None = None  # the decimal mark, where it is known
    doubtful: str = ","  # the marks that may well separate thousands in this kind of file


def check_size(what: str, found: float, limit: int) -> None:
    if found > limit:
        raise ValueError(f"it has {found:,} {what}, more than the limit of {limit:,}")


def check_shape(rows: int, columns: int) -> None:
    check_size("columns", columns, MAX_COLUMNS)
    check_size("cells", rows * columns, MAX_CELLS)


def find_layout(head: list[list[str]], rows: np.ndarray, header: int | None) -> tuple[list[str], int, list[str]]:
    """The columns' names (if any), the position of the first row of data, and notes on what was passed over."""
    columns = _value_columns(head)
    if header is None:
        start = _first_data(head, columns)
        named = _names_row(head[:start], columns, _rises(head[start:]))
    else:
        start = int(np.searchsorted(rows, header, side="right"))
        named = start - 1 if header else None
        if header and (not start or rows[start - 1] != header or start > len(head)):
            raise ValueError(f"header is {header}, expected the number of a row of names among the first {HEAD}")
        start += bool(header) and start < len(head) and _is_units(head[start])
    passed = [str(rows[i]) for i in range(start) if i != named and any(head[i])]
    listed = ", ".join(passed) if len(passed) < 6 else f"{passed[0]} to {passed[-1]}"
    notes = [f"Passed over what stands above the data in row{'s' * (len(passed) > 1)} {listed}."] if passed else []
    if named is not None and head[named] == [str(j) for j in range(len(head[named]))]:
        return [], start, [*notes, f"Row {rows[named]} only numbers the columns."]
    return [] if named is None else head[named], start, notes


def is_footer(row: list[str]) -> bool:
    """A row of totals, or a remark, below the data."""
    cells = [cell for cell in row if not is_missing(cell)]
    if len(row) > 1 and cells == row[:1] and re.match(r"[^\W\d]+:? \D", cells[0]):
        return True
    return bool(cells and _FOOTER.fullmatch(cells[0]))


def _value_columns(head: list[list[str]]) -> list[int]:
    """The columns that hold numbers or dates."""
    data = [row for row in head if any(map(is_value, row))]
    if not data:
        raise ValueError("it holds no rows of numbers" + (f" among its first {HEAD}" if len(head) >= HEAD else ""))
    columns = zip_longest(*data[len(data) // 2 :][-20:], fillvalue="")
    present = [[is_value(cell) for cell in column if not is_missing(cell)] for column in columns]
    return [j for j, flags in enumerate(present) if any(flags) and 2 * sum(flags) >= len(flags)]


def _first_data(head: list[list[str]], columns: list[int]) -> int:
    cells = [[row[j] for j in columns if j < len(row) and not is_missing(row[j])] for row in head]
    values = [sum(map(is_value, row)) for row in cells]
    words = [len(row) - count for row, count in zip(cells, values, strict=True)]
    clean = [i for i in range(len(head)) if not words[i] and values[i] >= min(2, len(columns))]
    start = clean[0] if clean else next(i for i, count in enumerate(values) if count)
    # Rows with gaps or a bad cell are data too: they must not vanish as if they were titles.
    while start and values[start - 1] >= words[start - 1] and not _is_units(head[start - 1]):
        if not values[start - 1] and any(not is_missing(cell) for cell in head[start - 1]):
            break
        start -= 1
    while start > 1 and all(map(_SPOILT.fullmatch, cells[start - 1] or [""])) and any(head[start - 2]):
        start -= 1
    while not any(head[start]):
        start += 1
    return start + (_names_row(head[:start], columns) is None and _numbers_the_columns(head[start:]))


def _numbers_the_columns(head: list[list[str]]) -> bool:
    """A header like "0,1,2" or "time,1,2" above data that are not whole numbers."""
    labelled = not head[0][0].isdigit()
    first = head[0][labelled:]
    counting = any(first == [str(j + origin) for j in range(len(first))] for origin in range(1 + labelled))
    below = [cell for row in head[1:6] for cell in row[-len(first) :]]
    leading = pd.to_numeric([row[0] for row in head[:4] if row], errors="coerce")
    if len(leading) > 2 and np.isfinite(leading).all() and np.allclose(np.diff(leading), leading[1], atol=0):
        return False  # the first of a column of times
    return counting and len(first) > 1 and bool(below) and not any(cell.lstrip("-").isdigit() for cell in below)


def _names_row(above: list[list[str]], columns: list[int], rising: bool = True) -> int | None:
    """The last row that has a name for most columns, unless it gives the units of names above it."""
    full = [
        i for i, row in enumerate(above) if sum(map(bool, row)) > len(columns) / 2 or (row[:1] == [""] and any(row))
    ]
    while len(full) > 1 and _gives_units(above[full[-2]], above[full[-1]], rising):
        full.pop()
    return full[-1] if full else None


def surely_gives_units(names: list[str], row: list[str]) -> bool:
    """For comments, where any remark of as many words may stand above names such as V and A."""
    return _gives_units(names, row, True) and bool(_TIME.fullmatch(names[0]) or any(map(_NO_NAME.fullmatch, row)))


def _gives_units(names: list[str], row: list[str], rising: bool) -> bool:
    """Names such as V and A look like units, and many units are unknown here. The time's name tells them apart."""
    if row[0] == "-" and len(names) == len(row) and all(names[1:]) and not any(map(is_value, row)):
        return True
    if sum(map(bool, names)) < sum(map(bool, row)):
        return False
    if names[0] in ("TIMESTAMP", "TS") and not row[0]:  # Campbell's loggers add a row of Avg, Max, Tot, ...
        return True
    timed = re.search("time|date|zeit|datum|stamp|^t$", names[0], re.I) and not any(map(DATE_OR_TIME.fullmatch, names))
    if timed:
        return _is_units(row) or bool(_TIME_UNIT.fullmatch(row[0]) and " " not in names[0] and ":" not in names[0])
    plain = any(_NO_NAME.fullmatch(cell) or (cell[1:].isalpha() and _UNITS.fullmatch(cell)) for cell in row[1:])
    return _is_units(row) and (plain or not rising or not _TIME.fullmatch(row[0]))


def _rises(data: list[list[str]]) -> bool:
    """Whether the first column may be a time: `t` also stands for tonnes."""
    return not (np.diff(pd.to_numeric([row[0].replace(",", ".") for row in data if row], errors="coerce")) < 0).any()


def _is_units(row: list[str]) -> bool:
    cells = [cell for cell in row if cell]
    units = [cell for cell in cells if _UNITS.fullmatch(cell) and not _QUANTITY.fullmatch(cell)]
    return 2 * sum(cell == "-" or not is_missing(cell) for cell in units) > len(cells) and not any(map(is_value, cells))
