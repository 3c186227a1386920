"""Arrays and tables as strictly valid JSON values, and back without the loss of a bit."""

import math
from typing import Any

import numpy as np

_DTYPES = ("float64", "int64", "int32", "int8", "bool")
_WORDS = {"NaN": math.nan, "-NaN": -math.nan, "Infinity": math.inf, "-Infinity": -math.inf}


def encode_array(value: Any) -> dict[str, Any]:
    """Python writes the shortest decimal that reads back as the same float. What is not finite becomes a word."""
    array = np.asarray(value)
    if array.dtype.name not in _DTYPES:
        array = array.astype(float if array.dtype.kind == "f" else int)
    data = array.astype(object)
    if array.dtype.kind == "f":
        for word, found in (("NaN", np.isnan(array)), ("Infinity", np.isinf(array))):
            data[found] = np.where(np.signbit(array[found]), "-" + word, word)
    return {"dtype": array.dtype.name, "shape": list(array.shape), "data": data.tolist()}


def decode_array(name: str, stored: Any, shape: tuple[int, ...] | None = None, kinds: str = "f") -> Any:
    """The array, which must have this shape and one of these kinds of dtype. A single number is a NumPy scalar."""
    dtype, found = stored["dtype"], tuple(stored["shape"])
    if dtype not in _DTYPES or np.dtype(dtype).kind not in kinds:
        raise ValueError(f"{name} cannot have the dtype {dtype!r}")
    if shape is not None and found != shape:
        raise ValueError(f"{name} has shape {found}, expected {shape}")
    cells = np.array(stored["data"], dtype=object)
    if cells.shape != found and (cells.size or 0 not in found):
        raise ValueError(f"{name} holds entries of shape {cells.shape}, expected {found}")
    allowed = {"b": (bool,), "i": (int,)}.get(np.dtype(dtype).kind, (float, int))
    numbers = [_WORDS.get(cell, cell) if isinstance(cell, str) else cell for cell in cells.ravel().tolist()]
    for number in numbers:
        if type(number) not in allowed:
            raise ValueError(f"{name} holds {repr(number)[:30]}, expected entries of type {dtype}")
    return np.array(numbers, dtype=dtype).reshape(found)[()]


def encode_frame(frame: Any) -> dict[str, Any]:
    def column(values: Any) -> dict[str, Any]:
        if isinstance(values.dtype, np.dtype) and values.dtype.kind in "fib":
            return {"name": values.name, "array": encode_array(values)}
        return {"name": values.name, "cells": [_as_cell(cell) for cell in values]}

    return {"index": column(frame.index), "columns": [column(frame[name]) for name in frame]}


def decode_frame(stored: dict[str, Any]) -> Any:
    import pandas as pd

    def values(column: dict[str, Any]) -> Any:
        if "array" in column:
            return decode_array(f"the column {column['name']!r}", column["array"], kinds="fib")
        return list(as_tuples(column["cells"]))

    index = pd.Index(values(stored["index"]), name=stored["index"]["name"], tupleize_cols=False)
    return pd.DataFrame({column["name"]: values(column) for column in stored["columns"]}, index=index)


def as_tuples(value: Any) -> Any:
    """JSON's lists as tuples, at any depth."""
    return tuple(map(as_tuples, value)) if isinstance(value, list) else value


def _as_cell(cell: Any) -> Any:
    """A missing cell becomes null, and an object that JSON lacks becomes its text."""
    cell = cell.tolist() if isinstance(cell, np.generic | np.ndarray) else cell
    if isinstance(cell, tuple | list):
        return [_as_cell(item) for item in cell]
    if isinstance(cell, float):
        return cell if math.isfinite(cell) else None
    return cell if cell is None or isinstance(cell, str | int) else str(cell)
