"""One record of known numbers, taken through the passes piece by piece.

Pieces have two fixed sizes, so a new length seldom compiles, and the likelihood needs no memory for each sample.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from canonjax.arrays import Array
from canonjax.kalman.backward_pass import backward_pass, last_adjoint
from canonjax.kalman.faults import require_finite
from canonjax.kalman.forward_pass import Progress, forward_pass
from canonjax.kalman.moments import Moments
from canonjax.kalman.prior import Start
from canonjax.kalman.segment import Solution, filled, filtered

# Tuning: a piece has enough work for a call, and its rows stay in the cache. A short record gets the shortest piece.
_PIECE_NUMBERS = 1 << 16
_SHORTEST_PIECE, _LONGEST_PIECE = 128, 4096
# Tuning: the most numbers in one block of the shelf.
_SHELF_NUMBERS = 1 << 23


def streamed(start: Start, y: np.ndarray, u: np.ndarray, wanted: Callable | None) -> Solution:
    """The record's solution. Its covariances may be `Repeats`."""
    n, m, found = start.kind.n, start.kind.m, []
    if not wanted:
        ending, _ = _forward(start, y, u, None, None)
    elif wanted is filtered:
        moments = Moments(len(y), (2, n, n))
        ending, _ = _forward(start, y, u, wanted, lambda at, rows, slots, _: moments.add(at, rows[: len(at)], slots))
        rows, (cov, P) = moments.rows, moments.matrices()
        found = [rows[:, :n], cov, rows[:, n : 2 * n], P, rows[:, 2 * n : -1]]
    else:
        shelf, moments = _Shelf(len(y)), Moments(len(y), (1, m, m) if wanted is filled else (2, n, n))
        ending, doubt = _forward(start, y, u, wanted, shelf.add)
        _backward(start, doubt, shelf.pieces, wanted, moments)
        found = [moments.rows[:, :-1], *moments.matrices()]
    return Solution(ending.loglik, ending.x, ending.P, found)


def _forward(start: Start, y: np.ndarray, u: np.ndarray, wanted: Callable | None, take: Any) -> tuple:
    """Gives each piece's samples and tables to `take`, and returns the last progress and the packed doubt."""
    N, (n, m, r, _, _) = len(y), start.kind
    forward, at, size = forward_pass(start.kind, wanted), 0, _SHORTEST_PIECE
    if size < N:
        size = max(min(_PIECE_NUMBERS // (2 * n + m), _LONGEST_PIECE), size)
    vector = np.concatenate([start.progress, start.matrices, np.zeros(size * (m + r))])
    vector[0], z = N, vector[-size * (m + r) :].reshape(size, m + r)
    while True:
        z[: N - at, :m] = y[at : at + size]
        if r:
            z[: N - at, m:] = u[at : at + size]
        progress, rows, slots, responses = forward(vector)
        progress = np.asarray(progress)
        ending, doubt = Progress.unpacked(progress, n)
        require_finite(ending.loglik, start.system)
        end = N - int(ending.left)
        if take:
            take(range(at, end), np.asarray(rows), slots, responses)
        if end == N:
            return ending, doubt
        vector[: len(progress)], at = progress, end


def _backward(start: Start, doubt: np.ndarray, pieces: list[tuple], wanted: Callable, moments: Moments) -> None:
    backward = backward_pass(start.kind, wanted)
    vector = np.concatenate([last_adjoint(start.kind.n), doubt, start.matrices])
    while pieces:
        span, *tables = pieces.pop()
        while span:
            vector[0], vector[1] = len(span), span.start  # `Adjoint.at` and `origin`
            adjoint, rows, slots = backward(vector, *tables)
            adjoint = np.asarray(adjoint)
            vector[: len(adjoint)], reached = adjoint, int(adjoint[0])
            moments.add(span[reached:], np.asarray(rows)[reached : len(span)], slots)
            span = span[:reached]


class _Shelf:
    """Keeps the forward pass's tables for the backward pass. JAX's memory has small pages, which are slow to touch."""

    def __init__(self, length: int) -> None:
        self.length, self.free = length, np.empty(0)
        self.pieces: list[tuple] = []

    def add(self, span: range, rows: np.ndarray, slots: Array, responses: Array) -> None:
        if responses is not None and self.pieces and not np.asarray(responses)[0].any():
            responses = self.pieces[-1][-1]  # the doubt has joined P, so any will do
        if span.stop < self.length:
            used, copies = int(rows[len(span) - 1, -1]) + 1, 4 * self.length // len(span)
            rows, slots = self._copy(rows, len(span), copies), self._copy(np.asarray(slots), used, copies)
        self.pieces.append((span, rows, slots, responses))

    def _copy(self, table: np.ndarray, used: int, copies: int) -> np.ndarray:
        """Its unused end overlaps the next copy. JAX reads it in place, as it begins at a multiple of 64 bytes."""
        if len(self.free) < table.size:
            block = np.empty(max(min(copies * table.size, _SHELF_NUMBERS), table.size) + 8)
            self.free = block[-block.ctypes.data % 64 // 8 :]
        copy = self.free[: table.size].reshape(table.shape)
        copy[:used] = table[:used]
        self.free = self.free[(copy[:used].size + 7) // 8 * 8 :]
        return copy
