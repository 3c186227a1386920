"""The arrays that hold one record's moments, filled from each piece's rows and slots."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from canonjax.arrays import Array

# A record's covariances stay as `Repeats` if there are at least this many samples to each slot.
_FEWEST_REPEATS = 16


class _Part(NamedTuple):
    at: int  # its first sample
    numbers: np.ndarray  # each sample's slot
    slots: np.ndarray

    def write(self, whole: np.ndarray) -> None:
        target = whole[self.at : self.at + len(self.numbers)]
        self.slots.take(self.numbers[: len(target)].astype(int), 0, target, "clip")


class Repeats:
    """A matrix for each sample, most of them alike. The copies are written only when the whole array is asked for."""

    def __init__(self, length: int, parts: list[_Part]) -> None:
        self.length, self.parts = length, parts

    def array(self) -> np.ndarray:
        """A read-only view, if all are the same."""
        first = self.parts[0].slots[0]
        if all((part.slots == first).all() for part in self.parts):
            return np.broadcast_to(first, (self.length, *first.shape))
        return self.mapped(lambda slots: slots)

    def mapped(self, function: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """`function(self.array())`, for a function that treats each matrix alone."""
        parts = [part._replace(slots=function(part.slots)) for part in self.parts]
        whole = np.empty((self.length, *parts[0].slots.shape[1:]))
        for part in parts:
            part.write(whole)
        return whole


def written(moment: Any) -> Any:
    return moment.array() if isinstance(moment, Repeats) else moment


class Moments:
    def __init__(self, length: int) -> None:
        self.length, self.spare_slots = length, length // _FEWEST_REPEATS
        self.rows: Any = None
        self.put_off: list[list[_Part]] = []
        self.stacks: Any = None

    def add(self, at: int, rows: np.ndarray, slots: Sequence[Array]) -> None:
        """A piece's rows, which begin at the sample `at`, and its stacks of slots."""
        if self.rows is None:
            self.rows = np.empty((self.length, rows.shape[1]))
        self.rows[at : at + len(rows)] = rows
        numbers = self.rows[at : at + len(rows), -1]
        used = int(max(numbers[0], numbers[-1])) + 1
        self.spare_slots -= used
        if self.spare_slots >= 0:
            self.put_off.append([_Part(at, numbers, np.asarray(stack)[:used].copy()) for stack in slots])
            return
        self.put_off.append([_Part(at, numbers, np.asarray(stack)) for stack in slots])
        if self.stacks is None:
            # One block: touching fresh memory is most of the time, and large blocks get huge pages.
            self.stacks = np.empty((len(slots), self.length, *self.put_off[0][0].slots.shape[1:]))
        while self.put_off:
            for i, part in enumerate(self.put_off.pop()):
                part.write(self.stacks[i])

    def matrices(self) -> list[Any]:
        """For each stack of slots, an array or `Repeats`."""
        if self.stacks is None:
            return [Repeats(self.length, list(parts)) for parts in zip(*self.put_off, strict=True)]
        return [self.stacks[i] for i in range(len(self.stacks))]
