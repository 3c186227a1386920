"""Writing a table as text or as a workbook. No text becomes a formula."""

import os
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd

from canonjax.arrays import as_choice
from canonjax.io.atomic import atomic_write
from canonjax.io.binary import EXCEL_ROWS
from canonjax.tabulate import printable

SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx")
FORMULA_SIGNS = ("=", "+", "-", "@", "\t", "\r")


def write_table(frame: pd.DataFrame | pd.Series, path: str | os.PathLike[str]) -> None:
    """Write a .csv, .tsv or .xlsx file, with the index first unless it only counts the rows. Text stays text."""
    suffix = as_choice("the table's extension", Path(path).suffix.lower(), SUFFIXES)
    if suffix == ".xlsx":
        _write_workbook(_with_index(frame), path)
    else:
        with atomic_write(path, text=True) as file:
            write_delimited(frame, file, "," if suffix == ".csv" else "\t")


def write_delimited(frame: pd.DataFrame | pd.Series, file: IO[str], separator: str, newline: str = os.linesep) -> None:
    table = _with_index(frame)
    for j in np.flatnonzero([dtype.kind == "O" for dtype in table.dtypes]):
        table.isetitem(j, table.iloc[:, j].map(_inert))
    names = [_inert(str(name)) for name in table.columns]
    table.to_csv(file, sep=separator, header=names, index=False, na_rep="NaN", lineterminator=newline)


def _with_index(frame: pd.DataFrame | pd.Series) -> pd.DataFrame:
    table = pd.DataFrame(frame)
    if table.index.name is None and table.index.equals(pd.RangeIndex(len(table))):
        return table
    names = None if table.index.nlevels > 1 else table.index.name or "time"
    return table.reset_index(names=names, allow_duplicates=True)


def _inert(cell: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    risky = isinstance(cell, str) and cell.lstrip(" ").startswith(FORMULA_SIGNS)
    return "'" + cell if risky else cell


def _write_workbook(table: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    import openpyxl
    from openpyxl.cell import WriteOnlyCell

    if len(table) >= EXCEL_ROWS:
        raise ValueError(f"the table has {len(table):,} rows, more than a worksheet holds: write a .csv file")
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()

    def as_cell(value: Any) -> Any:
        if pd.api.types.is_scalar(value) and pd.isna(value):
            return None
        value = value.item() if isinstance(value, np.number | np.bool_) else value
        if isinstance(value, int | float | pd.Timestamp) and _excel_holds(value):
            return value
        cell = WriteOnlyCell(sheet, printable(str(value)))
        cell.data_type = "s"
        return cell

    rows: Iterable[Any] = chain([map(str, table.columns)], table.itertuples(index=False, name=None))
    with atomic_write(path) as file:
        for row in rows:
            sheet.append([as_cell(value) for value in row])
        book.save(file)


def _excel_holds(value: Any) -> bool:
    """Excel has no infinity, no time zones, no dates before March 1900 and no time finer than a millisecond."""
    if isinstance(value, pd.Timestamp):
        return value.tz is None and value.year > 1900 and not (value.microsecond % 1000 or value.nanosecond)
    return bool(np.isfinite(value))
