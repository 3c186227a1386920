"""Keeps the forward pass's tables for the backward pass."""

import numpy as np

from canonjax.arrays import Array, shareable
from canonjax.kalman.passes import shared

# Tuning: the most numbers in one block of memory.
_BLOCK_NUMBERS = 1 << 23


class Shelf:
    """Of one leg. JAX's memory has small pages, which are slow to touch, so the tables are copied out of it."""

    def __init__(self, leg: range) -> None:
        self.leg, self.free = leg, np.empty(0)
        self.pieces: list[tuple] = []

    def add(self, span: range, rows: np.ndarray, slots: Array, responses: Array) -> None:
        if span.start == self.leg.start:  # the leg may run again
            self.pieces.clear()
        if responses is not None and self.pieces and not np.asarray(responses)[0].any():
            responses = self.pieces[-1][-1]  # the doubt has joined P, so any will do
        if span.stop < self.leg.stop:
            used, copies = int(shared(rows[len(span) - 1])[-1]) + 1, 4 * len(self.leg) // len(span)
            rows, slots = self._copy(rows, len(span), copies), self._copy(np.asarray(slots), used, copies)
        self.pieces.append((span, rows, slots, responses))

    def first(self, samples: int) -> list[tuple]:
        """The pieces, cut off after this many samples."""
        end = self.leg.start + samples
        return [(span[: end - span.start], *tables) for span, *tables in self.pieces if span.start < end]

    def _copy(self, table: np.ndarray, used: int, copies: int) -> np.ndarray:
        """Its unused end overlaps the next copy. JAX reads it in place, as it begins at a multiple of 64 bytes."""
        if len(self.free) < table.size:
            self.free = shareable(max(min(copies * table.size, _BLOCK_NUMBERS), table.size))
        copy = self.free[: table.size].reshape(table.shape)
        copy[:used] = table[:used]
        self.free = self.free[(copy[:used].size + 7) // 8 * 8 :]
        return copy
