"""The arrays that hold one record's moments, filled from each piece's rows and slots."""

import threading
from typing import Any, NamedTuple

import numpy as np

from canonjax.arrays import Array
from canonjax.kalman.passes import shared

# Covariances are copied to their samples only on demand if there are at least this many samples to each slot.
_FEWEST_REPEATS = 16
_LOCK = threading.Lock()  # a record's legs add their pieces at once


class _Part(NamedTuple):
    samples: slice
    numbers: np.ndarray  # each sample's slot
    slots: np.ndarray


class Moments:
    """`rows` is to hold one for each sample, and `shape` is a slot's: (matrices, size, size)."""

    def __init__(self, rows: np.ndarray, shape: tuple[int, int, int]) -> None:
        self.rows, self.length, self.shape, self.spare_slots = rows, len(rows), shape, len(rows) // _FEWEST_REPEATS
        self.block: Any = None
        self.put_off: list[_Part] = []

    def add(self, span: range, rows: np.ndarray, slots: Array) -> None:
        """The tables' first rows are of these samples."""
        copy_rows(self.rows, span, rows)
        samples = slice(span.start, span.stop)
        numbers = shared(self.rows[samples, -1])
        slots = np.asarray(slots)[: int(max(numbers[0], numbers[-1])) + 1].reshape(-1, *self.shape)
        with _LOCK:
            self.spare_slots -= len(slots)
            if self.spare_slots >= 0:
                self.put_off.append(_Part(samples, numbers, slots.copy()))
                return
            due, self.put_off = [*self.put_off, _Part(samples, numbers, slots)], []
            self._make_room()
        for i in range(self.shape[0]):
            self._write(i, due)

    def matrices(self) -> list[Any]:
        """For each matrix in a slot, an array or `Repeats`."""
        return [Repeats(self, i, self.length) if self.put_off else self.block[i] for i in range(self.shape[0])]

    def written(self, i: int) -> np.ndarray:
        self._make_room()
        self._write(i, self.put_off)
        return self.block[i]

    def _make_room(self) -> None:
        if self.block is None:
            # One block for all: touching fresh memory is most of the time, and large blocks get huge pages.
            self.block = np.empty((self.shape[0], self.length, *self.shape[1:]))

    def _write(self, i: int, parts: list[_Part]) -> None:
        for samples, numbers, slots in parts:
            # Taking from `slots[:, i]` would copy it first.
            _spread(slots.reshape(-1, *self.shape[1:])[i:], numbers * self.shape[0], self.block[i, samples])


class Repeats(NamedTuple):
    """One of the moments' matrices at each of `length` samples, whose copies are not yet written."""

    moments: Moments
    matrix: int
    length: int

    def array(self) -> np.ndarray:
        """A read-only view, if all are the same."""
        parts = [part.slots[:, self.matrix] for part in self.moments.put_off]
        if all((slots == parts[0][0]).all() for slots in parts):
            return np.broadcast_to(parts[0][0], (self.length, *parts[0][0].shape))
        return self.moments.written(self.matrix)[: self.length]

    def diagonals(self) -> np.ndarray:
        found = np.empty((self.moments.length, self.moments.shape[-1]))
        for samples, numbers, slots in self.moments.put_off:
            _spread(np.diagonal(slots[:, self.matrix], 0, 1, 2), numbers, found[samples])
        return found[: self.length]


def copy_rows(target: np.ndarray, span: range, rows: np.ndarray, _slots: Any = None) -> None:
    target[span.start : span.stop] = rows[: len(span)]


def written(moment: Any) -> Any:
    return moment.array() if isinstance(moment, Repeats) else moment


def _spread(slots: np.ndarray, numbers: np.ndarray, target: np.ndarray) -> None:
    slots.take(numbers.astype(int), 0, target, "clip")
