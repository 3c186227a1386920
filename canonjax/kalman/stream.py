"""One record of known numbers, taken piece by piece.

Pieces have a few fixed sizes, so a new length compiles nothing and memory goes only to the result. Wherever the gain
has settled, matrix products replace the scan up to the next gap.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from canonjax.arrays import Array
from canonjax.kalman.loops import Scans, scans_for
from canonjax.kalman.parallel import PARALLEL
from canonjax.kalman.scan import Forward
from canonjax.kalman.segment import Ending, Segment, filled, filtered, run_backward, run_forward, smoothed
from canonjax.kalman.settled import Settled, memory
from canonjax.kalman.system import Gain, System

# The axes of each sample's moments: n states, m outputs.
_SHAPES: dict[Any, tuple[str, ...]] = {
    None: (), filtered: ("n", "nn", "n", "nn", "m"), smoothed: ("n", "nn", "nn"), filled: ("m", "mm"),
}  # fmt: skip
# The widening joins P once it adds at most this share to each variance.
_HARMLESS = 1e-2


class _Scanned(NamedTuple):
    span: slice
    system: System
    data: Segment
    passed: Forward
    scans: Scans


class _Stretch(NamedTuple):
    span: slice
    settled: Settled
    states: np.ndarray
    e: np.ndarray


class Stream:
    """`system` has its P0 filled in. `settled` is its filter, if that starts in the steady state."""

    def __init__(
        self, system: System, settled: Settled | None, y: np.ndarray, u: np.ndarray, wanted: Any, parallel: bool
    ) -> None:
        self.system, self.settled, self.y, self.u = system, None if parallel else settled, y, u
        self.wanted, self.parallel, self.smoothing = wanted, parallel, wanted in (smoothed, filled)
        self.axes = dict(zip("mn", system.H.shape, strict=True))
        self.sizes = _sizes(sum(self.axes.values()), parallel)
        self.moments = _allocate([(len(y), *(self.axes[axis] for axis in axes)) for axes in _SHAPES[wanted]])
        self.pieces: list[_Scanned | _Stretch] = []
        self.at, self.loglik = 0, 0.0
        gaps = np.flatnonzero(np.isnan(y)) // y.shape[1]
        # The runs without gaps that are long enough to settle in, or that begin the record.
        starts, stops = np.concatenate([[0], gaps + 1]), np.concatenate([gaps, [len(y)]])
        long = (stops - starts > 4 * self.sizes[0]) | ((starts == 0) & (stops > 0))
        self.starts, self.stops = starts[long], stops[long]

    def run(self) -> tuple[float, Array, Array, list[np.ndarray]]:
        """The log-likelihood, the next state's mean and covariance, and the wanted moments."""
        if self.system.widening is not None:
            self._scan_head()
        while self.at < len(self.y) and math.isfinite(self.loglik):
            run = np.searchsorted(self.stops, self.at, side="right")
            start, stop = (self.starts[run], self.stops[run]) if run < len(self.stops) else (len(self.y),) * 2
            if self.settled and start <= self.at:
                self._glide(self.settled, stop)
            if self.at < len(self.y):
                self._scan_on(start, stop)
        if self.smoothing and math.isfinite(self.loglik):
            self._go_back()
        return self.loglik, self.system.x0, self.system.P0, self.moments

    def _scan_head(self) -> None:
        """Keep the widening apart until the record has narrowed it."""
        size = self.sizes[0]
        floor = np.diagonal(self.system.noise)[: self.axes["n"]] + 1e-14 * np.asarray(self.system.P0).diagonal()
        while True:
            piece, ending = self._scan(size)
            narrow = (np.diagonal(ending.doubt) <= _HARMLESS * (np.diagonal(ending.P) + floor)).all()
            if narrow or piece.span.stop == len(self.y):
                return self._accept(piece, ending, 0)
            size *= 8

    def _scan_on(self, start: int, stop: int) -> None:
        """`start` and `stop` bound the present or the next long run without gaps."""
        # Up to a run's start, then in growing steps until it settles.
        expected = len(self.y) if self.parallel else min(abs(start - self.at), self.sizes[-1])
        expected = min(expected, len(self.y) - self.at)
        size = next((size for size in self.sizes if expected < (1 if self.parallel else 4) * size), self.sizes[-1])
        piece, ending = self._scan(size)
        self._accept(piece, ending, start if piece.span.stop < stop else len(self.y))

    def _scan(self, size: int) -> tuple[_Scanned, Ending]:
        span = slice(self.at, min(self.at + size - 1, len(self.y)))
        length = span.stop - span.start
        y, u = np.zeros((size, self.axes["m"])), np.zeros((size, self.u.shape[1]))
        y[:length], u[:length] = self.y[span], self.u[span]
        missing = np.isnan(y)
        y[missing] = 0.0
        data = Segment(y, u, ~missing, np.int64(length))
        scans = PARALLEL if self.parallel else scans_for(self.system)
        passed, ending = _forward(self.system, data, scans)
        return _Scanned(span, self.system, data, passed, scans), Ending(*map(np.asarray, ending))

    def _accept(self, piece: _Scanned, ending: Ending, run_start: int) -> None:
        self.system = self.system._replace(x0=ending.x, P0=ending.P, widening=None)
        self.at, self.settled = piece.span.stop, None
        self.loglik += float(ending.loglik)
        if self.wanted is filtered:
            self._store(piece.span, _filtered(piece.system, piece.data, piece.passed))
        elif self.smoothing:
            self.pieces.append(piece)
        if run_start < self.at < len(self.y) and not self.parallel and math.isfinite(self.loglik):
            self.settled = self._settle(piece, ending, self.at - run_start)

    def _settle(self, piece: _Scanned, ending: Ending, complete: int) -> Settled | None:
        gains, last = Gain(*map(np.asarray, piece.passed.gains)), piece.data.length
        scale = np.sqrt(np.abs(np.diagonal(ending.P) + np.diagonal(self.system.noise)[: self.axes["n"]]))
        scale += 1e-8 * np.sqrt(np.abs(np.diagonal(gains.P[0])) + 1e-200)
        if not (np.abs(ending.P - gains.P[last - 1]) <= 1e-12 * scale * scale[:, None]).all():
            return None
        samples = memory(gains.A[last], 2 * complete)
        return Settled(self.system, Gain(*(part[last] for part in gains)), samples) if samples else None

    def _glide(self, settled: Settled, stop: int) -> None:
        """The smoother scans a run's last samples, so that W has settled too when it comes back to the stretch."""
        span = slice(self.at, stop - (max(settled.memory, self.sizes[0] - 1) if self.smoothing else 0))
        if span.stop <= span.start:
            return
        states = e = None
        if self.wanted is filtered:
            states, e = self.moments[2][span], self.moments[4][span]
        elif self.smoothing:
            shape = span.stop - span.start, self.axes["n"]
            states = self.moments[0][span] if self.wanted is smoothed else np.empty(shape)
            e = np.empty(self.y[span].shape)
            self.pieces.append(_Stretch(span, settled, states, e))
        x, loglik = settled.forward(self.system.x0, self.y[span], self.u[span], states, e)
        if states is not None and e is not None and self.wanted is filtered:
            self._repeat(span, {1: settled.filter(states, e, self.moments[0][span]), 3: settled.gain.P})
        self.system, self.at, self.loglik = self.system._replace(x0=x), span.stop, self.loglik + loglik
        self.starts = np.where(self.stops == stop, self.at, self.starts)

    def _go_back(self) -> None:
        r, W = np.zeros(self.axes["n"]), np.zeros((self.axes["n"],) * 2)
        while self.pieces:
            piece = self.pieces.pop()
            if isinstance(piece, _Scanned):
                (r, W), moments = _backward(piece.system, piece.data, piece.passed, (r, W), self.wanted, piece.scans)
                self._store(piece.span, moments)
                continue
            r = piece.settled.smooth(np.asarray(r), piece.states, piece.e)
            if self.wanted is smoothed:
                self._repeat(piece.span, {i: self.moments[i][piece.span.stop].copy() for i in (1, 2)})
            else:
                self.moments[0][piece.span], self.moments[1][piece.span] = self.y[piece.span], 0.0

    def _store(self, span: slice, moments: tuple[Array, ...]) -> None:
        for whole, part in zip(self.moments, moments, strict=True):
            whole[span] = np.asarray(part)[: span.stop - span.start]

    def _repeat(self, span: slice, matrices: dict[int, np.ndarray]) -> None:
        for i, matrix in matrices.items():
            if span.stop - span.start == len(self.y):
                self.moments[i] = np.broadcast_to(matrix, self.moments[i].shape)
                continue
            # NumPy copies long rows several times faster than small matrices.
            target, tile = self.moments[i][span].reshape(-1), np.tile(matrix.ravel(), 1 + 512 // matrix.size)
            whole = len(target) - len(target) % len(tile)
            target[:whole].reshape(-1, len(tile))[:], target[whole:] = tile, tile[: len(target) - whole]


def _allocate(shapes: list[tuple[int, ...]]) -> list[np.ndarray]:
    """The covariances share one block: touching fresh memory is most of the time, and large blocks get huge pages."""
    stacks = [shape for shape in shapes if len(shape) == 3]
    block = iter(np.empty((len(stacks), *stacks[0])) if stacks else ())
    return [next(block) if len(shape) == 3 else np.empty(shape) for shape in shapes]


@functools.cache
def _sizes(width: int, parallel: bool) -> tuple[int, ...]:
    """The pieces' sizes for this many states and outputs: enough work for a call, little enough for the cache."""
    if parallel:
        return tuple(size for size in (16, 256, 4096, 1 << 16, 1 << 20) if size == 16 or size * width**2 < 1 << 27)
    return (128, 2048) if width <= 8 else (64, 512) if width <= 16 else (32, 256) if width <= 40 else (32,)


@functools.partial(jax.jit, static_argnums=2)
def _forward(system: System, data: Segment, scans: Scans) -> tuple[Forward, Ending]:
    passed, ending = run_forward(system, data, scans)
    return passed._replace(response=None, first=None) if system.widening is None else passed, ending  # type: ignore[arg-type]


_filtered = jax.jit(filtered)


@functools.partial(jax.jit, static_argnums=(4, 5))
def _backward(system: System, data: Segment, passed: Forward, later: Any, wanted: Callable, scans: Scans) -> tuple:
    smoothing = run_backward(system, data, passed, later, scans)
    return (smoothing.r[0], smoothing.W[0]), wanted(system, data, smoothing)
