"""One record of known numbers, taken through the passes piece by piece.

Pieces have two fixed sizes, so a new length seldom compiles, and the likelihood needs no memory for each sample.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from canonjax.arrays import Array
from canonjax.kalman.backward_pass import backward_pass
from canonjax.kalman.forward_pass import forward_pass
from canonjax.kalman.moments import Moments
from canonjax.kalman.prior import Start
from canonjax.kalman.segment import Solution, filtered

# Tuning: a piece has enough work for a call, and its rows stay in the cache. A short record gets the shortest piece.
_PIECE_NUMBERS = 1 << 16
_SHORTEST_PIECE, _LONGEST_PIECE = 128, 4096
_SHELF_NUMBERS = 1 << 23


class _Piece(NamedTuple):
    at: int  # its first sample
    samples: int
    progress: np.ndarray  # packed, at its end
    passed: Sequence[Array]  # the forward pass's rows and slots


def streamed(start: Start, y: np.ndarray, u: np.ndarray, wanted: Callable | None) -> Solution:
    """The record's solution. Its covariances may be `Repeats`."""
    n, moments, kept = start.kind.n, Moments(len(y)), _Shelf()
    for piece in _forward(start, y, u, wanted):
        if wanted is filtered:
            moments.add(piece.at, np.asarray(piece.passed[0])[: piece.samples], piece.passed[1:])
        elif wanted:
            kept.add(piece)
    ending, found = piece.progress, []
    if wanted and math.isfinite(ending[2]):
        if wanted is not filtered:
            _backward(start, kept.pieces, wanted, moments)
        rows, matrices = moments.rows, moments.matrices()
        if wanted is filtered:
            found = [rows[:, :n], matrices[0], rows[:, n : 2 * n], matrices[1], rows[:, 2 * n : -1]]
        else:
            found = [rows[:, :-1], *matrices]
    return Solution(ending[2], ending[3 : 3 + n], ending[3 + n : 3 + n + n * n].reshape(n, n), found)


def _forward(start: Start, y: np.ndarray, u: np.ndarray, wanted: Callable | None) -> Iterator[_Piece]:
    (N, m), r, progress = y.shape, u.shape[1], start.progress
    forward, at, size = forward_pass(start.kind, wanted), 0, _SHORTEST_PIECE
    if size < N:
        size = max(min(_PIECE_NUMBERS // (2 * start.kind.n + m), _LONGEST_PIECE), size)
    while at < N and math.isfinite(progress[2]):
        vector = np.zeros(len(progress) + size * (m + r))
        vector[: len(progress)], vector[0] = progress, N - at
        z = vector[len(progress) :].reshape(size, m + r)
        z[: N - at, :m] = y[at : at + size]
        if r:
            z[: N - at, m:] = u[at : at + size]
        progress, *passed = forward(start.matrices, vector)
        progress = np.asarray(progress)
        end = N - int(progress[0])
        yield _Piece(at, end - at, progress, passed)
        at = end


def _backward(start: Start, pieces: list[_Piece], wanted: Callable, moments: Moments) -> None:
    n, backward = start.kind.n, backward_pass(start.kind, wanted)
    # The adjoint takes the place of the progress, before any doubt.
    vector = np.concatenate([np.zeros(3 + n + 2 * n * n), pieces[-1].progress[3 + n + n * n :]])
    while pieces:
        at, samples, _, passed = pieces.pop()
        while samples:
            vector[0], vector[1] = samples, at
            vector, rows, *slots = backward(start.matrices, vector, *passed)
            vector = np.array(vector)
            reached = int(vector[0])
            moments.add(at + reached, np.asarray(rows)[reached:samples], slots)
            samples = reached


class _Shelf:
    """Keeps the forward pass's pieces for the backward pass."""

    def __init__(self) -> None:
        self.pieces: list[_Piece] = []
        self.free: Any = ()

    def add(self, piece: _Piece) -> None:
        if piece.progress[0]:
            rows, *slots = map(np.asarray, piece.passed)
            used, left = int(rows[piece.samples - 1, -1]) + 1, piece.progress[0] / piece.samples
            passed = [self._copy(rows, piece.samples, left), *(self._copy(stack, used, left) for stack in slots)]
            piece = piece._replace(progress=None, passed=passed)
        self.pieces.append(piece)

    def _copy(self, stack: np.ndarray, used: int, left: float) -> np.ndarray:
        """JAX's own memory has small pages, which are slow to touch. The unused end overlaps the next copy."""
        if len(self.free) < stack.size:
            block = np.empty(max(min(int(4 * (left + 1) * stack.size), _SHELF_NUMBERS), stack.size) + 8)
            self.free = block[-block.ctypes.data % 64 // 8 :]
        copy = self.free[: stack.size].reshape(stack.shape)
        copy[:used] = stack[:used]
        self.free = self.free[(copy[:used].size + 7) // 8 * 8 :]
        return copy
