"""Tables in binary files: Excel workbooks, MATLAB files and NumPy arrays. None of them can run code."""

import datetime
import struct
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from canonjax.io.layout import HEAD, MAX_BYTES, Sheet, check_shape, check_size, find_layout, is_footer

MAX_WORKBOOK_BYTES = 2**29
EXCEL_ROWS = 2**20
_MOST_PACKING = 200  # sheets pack about tenfold; only a zip bomb comes near this
_MAT_COMPRESSED = 15


@contextmanager
def _reading(kind: str) -> Iterator[None]:
    """Readers meet a damaged file with errors of any type."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:
        raise ValueError(f"it cannot be read as {kind}: {' '.join(str(error).split())[:200]}") from None


def read_workbook(path: Path, sheet: str | None, header: int | None) -> Sheet:
    title, cells = _worksheet(path, sheet)
    notes = [f"Read the sheet {title!r}."] if title else []
    rows = np.arange(1, len(cells) + 1)
    names, start, passed = find_layout([_as_text(row) for row in cells[:HEAD]], rows, header)
    while len(cells) > start + 1 and (is_footer([*(last := _as_text(cells[-1])), ""]) or not any(last)):
        passed += [f"Passed over row {len(cells)}, which stands below the data."] * any(last)
        cells.pop()
    width = max(map(len, cells[start:]), default=0)
    body = pd.DataFrame([row + [None] * (width - len(row)) for row in cells[start:]], dtype=object).infer_objects()
    return Sheet(body, names, rows[start : len(cells)], notes + passed)


def _worksheet(path: Path, wanted: str | None) -> tuple[str | None, list[list[Any]]]:
    """The chosen sheet, or else the one with the most numbers at its top; and its title, if there was a choice."""
    import openpyxl

    with _reading("an Excel workbook"), path.open("rb") as file:
        with zipfile.ZipFile(file) as archive:
            unpacked = sum(member.file_size for member in archive.infolist())
        check_size("bytes unpacked", unpacked, min(MAX_WORKBOOK_BYTES, 10**7 + _MOST_PACKING * path.stat().st_size))
        with closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book:
            sheets = {sheet.title: sheet for sheet in book.worksheets}
            for sheet in sheets.values():
                sheet.reset_dimensions()  # some programs state them wrongly
            if wanted is not None and wanted not in sheets:
                raise ValueError(f"it has no sheet {wanted!r}, only {list(sheets)}")
            title = wanted or max(sheets, key=lambda title: _promise(sheets[title]))
            cells, width = [], 0
            for row in sheets[title].iter_rows(values_only=True):
                used = max((j + 1 for j, cell in enumerate(row) if cell is not None), default=0)
                cells.append([_plain(cell) for cell in row[:used]])
                width = max(width, used)
                check_size("rows", len(cells), EXCEL_ROWS)
                check_shape(len(cells), width)
    return title if len(sheets) > 1 else None, cells


def _promise(sheet: Any) -> tuple[bool, int]:
    rows = sheet.iter_rows(max_row=HEAD, values_only=True)
    return sheet.sheet_state == "visible", sum(any(isinstance(cell, int | float) for cell in row) for row in rows)


def _plain(cell: Any) -> Any:
    """A cell as a number, text or None."""
    if isinstance(cell, datetime.timedelta):
        return str(pd.Timedelta(cell))
    return cell.isoformat() if isinstance(cell, datetime.date | datetime.time) else cell


def _as_text(row: list[Any]) -> list[str]:
    return ["" if cell is None else str(cell).strip() for cell in row]


def read_npy(path: Path) -> Sheet:
    with _reading("a NumPy array of numbers"):
        array = np.lib.format.open_memmap(path, mode="r")  # refuses pickles, and shapes larger than the file
    names = array.dtype.names
    return _from_arrays({name: array[name] for name in names} if names else {"": array})


def read_mat(path: Path, wanted: str | None) -> Sheet:
    import scipy.io

    with _reading("a MATLAB file"):
        version = scipy.io.matlab.matfile_version(str(path), appendmat=False)[0]
        if version == 2:
            raise ValueError("it has version 7.3; write it again with save(..., '-v7')")
        if version == 1:
            _check_unpacked_mat(path)
        arrays = dict(_variables(scipy.io.loadmat(str(path), appendmat=False, simplify_cells=True)))
    chosen = {name: a for name, a in arrays.items() if wanted in (None, name, name.partition(".")[0])}
    if not chosen and wanted:
        raise ValueError(f"it has no array {wanted!r}, only {list(arrays)}")
    return _from_arrays(chosen)


def _check_unpacked_mat(path: Path) -> None:
    """SciPy has no limit of its own on what a compressed variable unpacks to."""
    with path.open("rb") as file:
        order, unpacked = "<" if file.read(128).endswith(b"IM") else ">", 0
        while len(tag := file.read(8)) == 8:
            kind, size = struct.unpack(order + "II", tag)
            end = file.tell() + size
            if kind == _MAT_COMPRESSED:  # the unpacked stream begins with a tag that states its size
                size = struct.unpack(order + "II", zlib.decompressobj().decompress(file.read(min(size, 4096)), 8))[1]
            unpacked += size
            check_size("bytes unpacked", unpacked, MAX_BYTES)
            file.seek(end)


def _variables(contents: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, np.ndarray]]:
    for name, value in contents.items():
        if isinstance(value, dict):
            yield from _variables(value, f"{prefix}{name}.")
        elif name == "signals" and isinstance(value, list):  # Simulink's "structure with time"
            yield from _variables({f"{name}{k + 1}": signal for k, signal in enumerate(value)}, prefix)
        elif isinstance(value, np.ndarray) and value.dtype.kind in "biufc" and value.size > 1 and name[0] != "_":
            yield prefix + name, value


def _from_arrays(arrays: dict[str, np.ndarray]) -> Sheet:
    """The longest arrays, side by side."""
    if not any(array.size for array in arrays.values()):
        raise ValueError("it holds no arrays of numbers")
    length = max(max(array.shape, default=0) for array in arrays.values())
    columns: list[np.ndarray] = []
    names, notes = [], []
    for name, array in arrays.items():
        title = name or "the array"
        if length not in array.shape and array.ndim:
            notes.append(f"Left out {title}, whose shape {array.shape} does not match the {length} samples.")
            continue
        if array.ndim not in (1, 2) or array.dtype.kind not in "biufmMU":
            raise ValueError(
                f"{title} has shape {array.shape} and type {array.dtype}, expected a real vector or matrix"
            )
        if len(array) != length:
            array = array.T
            notes.append(f"Took each row of {title} as a channel, since it is wider than long.")
        block = list(array.reshape(length, -1).T)
        check_shape(length, len(columns) + len(block))
        numbered = len(block) > 1 and len(arrays) > 1
        names += [f"{name}{j + 1}" if numbered else name * (len(block) == 1) for j in range(len(block))]
        columns += [
            np.array(column, dtype=float if column.dtype.kind in "buf" else column.dtype.newbyteorder("="))
            for column in block
        ]
    return Sheet(pd.DataFrame(dict(enumerate(columns))), names, np.arange(1, length + 1), notes)
