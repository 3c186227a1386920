"""The files of a command: reading its table, and checking its outputs before the work starts."""

import argparse
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd

from canonjax.io.tables import read_table, select_signals

Signals = tuple[pd.DataFrame, pd.DataFrame | None, list[str]]


def read(path: str, arguments: argparse.Namespace) -> pd.DataFrame:
    options = ("encoding", "decimal", "dayfirst", "header", "sheet")
    return read_table(path, **{name: getattr(arguments, name) for name in options})


def select(table: pd.DataFrame, inputs: Any, outputs: Any, arguments: argparse.Namespace) -> Signals:
    return select_signals(table, inputs, outputs, arguments.time, arguments.resample, arguments.hold_inputs)


@contextmanager
def concerning(path: str) -> Iterator[None]:
    """Name the file in any complaint about its contents."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def check_outputs(outputs: dict[str, str | None], inputs: Iterable[str | None]) -> None:
    """Each output, by its option, must be writable and no other file of the command. Nothing is changed."""
    taken = {path: "which is being read" for path in inputs if path}
    for option, path in outputs.items():
        if path is None:
            continue
        for other, use in taken.items():
            if _same_file(path, other):
                raise ValueError(f"{option} would overwrite {other}, {use}: choose another name")
        if fault := _why_unwritable(path):
            raise ValueError(f"{option} {path}: {fault}")
        taken[path] = f"which {option} writes"


def _same_file(first: str, second: str) -> bool:
    if os.path.exists(first) and os.path.exists(second):
        return os.path.isfile(first) and os.path.samefile(first, second)
    return os.path.realpath(first) == os.path.realpath(second)


def _why_unwritable(path: str) -> str | None:
    target = Path(os.path.realpath(path))
    try:
        if target.is_dir() or path.endswith(("/", os.sep)):
            return "this is a folder, expected the name of a file"
        if not os.path.exists(path) or os.path.isfile(path):
            tempfile.TemporaryFile(dir=target.parent).close()
    except FileNotFoundError:
        return f"there is no folder {target.parent}"
    except OSError as error:
        return f"cannot be written ({error.strerror})"
    return "the file is read-only" if os.path.exists(path) and not os.access(path, os.W_OK) else None
