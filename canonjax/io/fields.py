"""Lines of text split into fields, once the separator and the layout are known."""

import csv
import io
import re
import statistics
import warnings

import numpy as np
import pandas as pd

from canonjax.io.cells import MISSING, is_missing, is_value
from canonjax.io.layout import check_shape

_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ][\d:.]+Z?)?")


def split_fields(line: str, separator: str) -> list[str]:
    line = line.replace("\t", " ").strip(" ") if separator == " " else line
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]


def usual_width(rows: list[list[str]]) -> int:
    return statistics.mode([len(row) for row in rows if any(row)] or [1])


def parse_rows(
    text: str, rows: np.ndarray, separator: str, names: list[str], head: list[list[str]], decimal: str | None
) -> pd.DataFrame:
    """All the rows, by pandas; as text if the decimal mark is in doubt. Only rows that end oddly are read again."""
    named = max((j + 1 for j, name in enumerate(names) if name), default=0)
    width = max(named, min(usual_width(head), len(names))) if named else usual_width(head)
    check_shape(len(rows), width)
    try:
        body = _read_csv(text, separator, max(width, *map(len, head)) + 1, head[0], decimal)
    except pd.errors.ParserError:
        _check_widths(text, rows, range(len(rows)), separator, names, range(1, width + 1))
        raise
    while width > max(named, 1) and body[width - 1].isna().all():
        width -= 1
    # Loggers leave a last column of remarks out of the rows that have none.
    least = width
    while separator != " " and least > 1 and not _holds_values(body[least - 1]):
        least -= 1
    long, short = body.iloc[:, width:].notna().any(axis=1), body[least - 1].isna()
    if len(body) != len(rows):
        _check_quotes(text, rows)
    elif long.any() or (short.any() and not _all_full(text, separator, len(rows), width)):
        _check_widths(text, rows, np.flatnonzero(long | short).tolist(), separator, names, range(least, width + 1))
    return body.iloc[:, :width]


def _all_full(text: str, separator: str, rows: int, width: int) -> bool:
    """A quick count for the usual case, where a missing last value still has its separator."""
    return separator != " " and '"' not in text and text.count(separator) == rows * (width - 1)


def _holds_values(column: pd.Series) -> bool:
    return any(is_value(str(cell).strip()) for cell in column.dropna().iloc[:100])


def _read_csv(text: str, separator: str, width: int, first: list[str], decimal: str | None) -> pd.DataFrame:
    dated = [j for j, cell in enumerate(first) if _ISO_DATE.fullmatch(cell)]
    # A column with a bad cell comes back as text, or mixed, and its cell is named later.
    with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
        body = pd.read_csv(
            io.BytesIO(text.encode()), sep=r"\s+" if separator == " " else separator, header=None, names=range(width),
            skipinitialspace=True, skip_blank_lines=False, keep_default_na=False, na_values=list(MISSING),
            decimal=decimal if decimal and decimal != separator else ".", dtype=None if decimal else object,
            parse_dates=dated, date_format="ISO8601",
        )  # fmt: skip
    for j in dated:
        if body[j].dtype.kind != "M":
            body[j] = body[j].map(str, na_action="ignore")
    return body


def _check_quotes(text: str, rows: np.ndarray) -> None:
    for row, line in zip(rows, text.split("\n"), strict=True):
        if line.count('"') % 2:
            raise ValueError(f"row {row} opens a quotation mark and does not close it")


def _check_widths(
    text: str, rows: np.ndarray, positions: range | list[int], separator: str, names: list[str], widths: range
) -> None:
    lines, width = text.split("\n"), widths[-1]
    for i in positions:
        if lines[i].count(separator) == width - 1 and separator != " " and '"' not in lines[i]:
            continue
        _check_quotes(lines[i], rows[i : i + 1])
        fields = split_fields(lines[i], separator)
        if not all(map(is_missing, fields[width:])) or (len(fields) < widths[0] and any(fields)):
            column = min(len(fields), width)
            name = f" ({names[column]})" if column < len(names) and names[column] else ""
            raise ValueError(
                f"row {rows[i]}, column {column + 1}{name}: the row has {len(fields)} fields, expected {width}"
            )
