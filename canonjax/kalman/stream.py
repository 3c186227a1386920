"""One record of known numbers, taken piece by piece.

Pieces have a few fixed sizes, so a new length seldom compiles, and the likelihood needs no memory for each sample.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from canonjax.arrays import Array
from canonjax.compiling import compiled, small_jit
from canonjax.kalman.loops import Scans, scans_for
from canonjax.kalman.moments import Moments
from canonjax.kalman.parallel import PARALLEL
from canonjax.kalman.passes import Progress, backward_pass, forward_pass
from canonjax.kalman.prior import Start
from canonjax.kalman.scan import Forward
from canonjax.kalman.segment import Ending, Segment, filled, filtered, run_backward, run_forward, smoothed
from canonjax.kalman.settled import SETTLED
from canonjax.kalman.system import System

# The widening joins P once it adds at most this share to each variance.
_HARMLESS = 1e-2
# Tuning: a piece has enough work for a call, and its rows stay in the cache. A short record gets the shortest piece.
_PIECE_NUMBERS = 1 << 16
_SHORTEST_PIECE, _LONGEST_PIECE = 128, 4096


class Stream:
    """The compiled passes do the work. Segments take the samples that a widening reaches, or all if `parallel`."""

    def __init__(self, start: Start, y: np.ndarray, u: np.ndarray, wanted: Any, parallel: bool) -> None:
        self.start, self.system, self.y, self.u = start, start.system, y, u
        self.wanted, self.parallel, self.smoothing = wanted, parallel, wanted in (smoothed, filled)
        self.n, self.m = self.system.order, y.shape[1]
        if wanted:
            constant = wanted is filtered and start.settled and not parallel and not np.isnan(y).any()
            self.moments = Moments(len(y), self.n, self.m, wanted, constant)
        self.segments: list[tuple] = []
        self.pieces: list[tuple] = []
        self.at, self.loglik = 0, 0.0

    def run(self) -> tuple[float, Array, Array, list[np.ndarray]]:
        """The log-likelihood, the next state's mean and covariance, and the wanted moments."""
        if self.system.widening is not None:
            self._scan_head()
        while self.parallel and self._has_more():
            self._accept(*self._scan(_parallel_size(len(self.y) - self.at, self.n + self.m)))
        ending = self._pass_forward()
        if self.smoothing and math.isfinite(self.loglik):
            self._scan_back(self._pass_back())
        return self.loglik, ending.mean, ending.cov[0], self.moments.arrays if self.wanted else []

    def _has_more(self) -> bool:
        return self.at < len(self.y) and math.isfinite(self.loglik)

    def _pass_forward(self) -> Progress:
        forward, run = forward_pass(self.n, self.m, self.wanted, self.start.wide), SETTLED if self.start.settled else 0
        progress = Progress(0, run, self.loglik, self.system.x0, np.asarray(self.system.P0)[None])
        while self._has_more():
            z, first = self._piece()
            packed, *passed = forward(self.start.matrices, Progress(first, *progress[1:]).packed(), z)
            progress = Progress.unpacked(np.asarray(packed), self.n)
            last = int(progress.at)
            if self.wanted is filtered:
                self.moments.spread(self.at, np.asarray(passed[0])[first:last], passed[1:])
            elif self.smoothing:
                self.pieces.append((self.at - first, first, last, z, passed))
            self.at, self.loglik = self.at + last - first, progress.loglik
        return progress

    def _piece(self) -> tuple[np.ndarray, int]:
        """The next samples of [y, u], and the row at which they begin: any padding comes before them."""
        size = _SHORTEST_PIECE
        if len(self.y) > size:
            size = max(min(_PIECE_NUMBERS // (2 * self.n + self.m), _LONGEST_PIECE), size)
        span, first = slice(self.at, self.at + size), max(self.at + size - len(self.y), 0)
        if not first and not self.u.size:
            return self.y[span], 0
        z = np.zeros((size, self.m + self.u.shape[1]))
        z[first:] = np.hstack([self.y[span], self.u[span]]) if self.u.size else self.y[span]
        return z, first

    def _pass_back(self) -> tuple[Array, Array]:
        """Returns the adjoint (r, W) at the first sample that the passes took."""
        backward = backward_pass(self.n, self.m, self.wanted)
        progress = Progress(0, 0, 0, np.zeros(self.n), np.zeros((2, self.n, self.n)))
        while self.pieces:
            origin, first, last, z, passed = self.pieces.pop()
            while last > first:
                packed = Progress(last, *progress[1:]).packed()
                packed, rows, *slots = backward(self.start.matrices, packed, z, first, *passed)
                progress = Progress.unpacked(np.asarray(packed), self.n)
                reached = int(progress.at)
                self.moments.spread(origin + reached, np.asarray(rows)[reached:last], slots)
                last = reached
        return progress.mean, progress.cov[0]

    def _scan_head(self) -> None:
        """Keep the widening apart until the record has narrowed it."""
        size = 16 if self.parallel else 32
        floor = np.diagonal(self.system.noise)[: self.n] + 1e-14 * np.asarray(self.system.P0).diagonal()
        while True:
            data, passed, ending = self._scan(size)
            narrow = (np.diagonal(ending.doubt) <= _HARMLESS * (np.diagonal(ending.P) + floor)).all()
            if narrow or data.length == len(self.y):
                return self._accept(data, passed, ending)
            size *= 8

    def _scan(self, size: int) -> tuple[Segment, Forward, Ending]:
        span = slice(self.at, min(self.at + size - 1, len(self.y)))
        length = span.stop - span.start
        y, u = np.zeros((size, self.m)), np.zeros((size, self.u.shape[1]))
        y[:length], u[:length] = self.y[span], self.u[span]
        missing = np.isnan(y)
        y[missing] = 0.0
        data = Segment(y, u, ~missing, np.int64(length))
        passed, ending = _forward(self.system, data, self._scans())
        return data, passed, Ending(*map(np.asarray, ending))

    def _scans(self) -> Scans:
        return PARALLEL if self.parallel else scans_for(self.start.wide)

    def _accept(self, data: Segment, passed: Forward, ending: Ending) -> None:
        span = slice(self.at, self.at + int(data.length))
        if self.wanted is filtered:
            self.moments.store(span, _filtered(self.system, data, passed))
        elif self.smoothing:
            self.segments.append((span, self.system, data, passed))
        self.system = self.system._replace(x0=ending.x, P0=ending.P, widening=None)
        self.at, self.loglik = span.stop, self.loglik + float(ending.loglik)

    def _scan_back(self, later: tuple[Array, Array]) -> None:
        while self.segments:
            span, system, data, passed = self.segments.pop()
            later, moments = _backward(system, data, passed, later, self.wanted, self._scans())
            self.moments.store(span, moments)


def _parallel_size(samples: int, width: int) -> int:
    """The least of a few sizes that holds the samples, within what memory allows for this many states and outputs."""
    sizes = [size for size in (16, 256, 4096, 1 << 16, 1 << 20) if size == 16 or size * width**2 < 1 << 27]
    return next((size for size in sizes if samples < size), sizes[-1])


@compiled(static_argnums=2)
def _forward(system: System, data: Segment, scans: Scans) -> tuple[Forward, Ending]:
    passed, ending = run_forward(system, data, scans)
    return passed._replace(response=None, first=None) if system.widening is None else passed, ending  # type: ignore[arg-type]


_filtered = small_jit(filtered)


@compiled(static_argnums=(4, 5))
def _backward(system: System, data: Segment, passed: Forward, later: Any, wanted: Callable, scans: Scans) -> tuple:
    smoothing = run_backward(system, data, passed, later, scans)
    return (smoothing.r[0], smoothing.W[0]), wanted(system, data, smoothing)
