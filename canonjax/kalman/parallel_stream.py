"""One record of known numbers by the parallel-in-time recursions, in segments of a few fixed sizes."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from canonjax.arrays import Array
from canonjax.compiling import compiled, small_jit
from canonjax.kalman.doubt import variance_floor
from canonjax.kalman.faults import require_finite
from canonjax.kalman.parallel import PARALLEL
from canonjax.kalman.prior import Start
from canonjax.kalman.scan import Forward
from canonjax.kalman.segment import Ending, Segment, Solution, filtered, run_backward, run_forward, unmeasured_skew
from canonjax.kalman.swing import nan_if_lost, no_extremes
from canonjax.kalman.system import System

# The widening joins P once it adds at most this share to each variance.
_HARMLESS = 1e-2


class _Scanned(NamedTuple):
    system: System
    data: Segment
    passed: Forward


def in_segments(start: Start, y: np.ndarray, u: np.ndarray, wanted: Callable | None) -> Solution:
    loglik, extremes, kept, moments = 0.0, no_extremes(y.shape[1]), [], []
    for scanned, ending in _segments(start.system, y, u):
        loglik, extremes = loglik + ending.loglik, np.maximum(extremes, ending.extremes)
        require_finite(loglik + nan_if_lost(extremes, wanted, unmeasured_skew(wanted)), start.system)
        if wanted is filtered:
            moments.append(_trimmed(_filtered(*scanned), scanned.data))
        elif wanted:
            kept.append(scanned)
    later = np.zeros_like(ending.x), np.zeros_like(ending.P)
    while kept:
        later, found = _backward(*kept[-1], later, wanted)
        moments.insert(0, _trimmed(found, kept.pop().data))
    return Solution(loglik, ending.x, ending.P, [np.concatenate(parts) for parts in zip(*moments, strict=True)])


def _segments(system: System, y: np.ndarray, u: np.ndarray) -> Iterator[tuple[_Scanned, Ending]]:
    while len(y):
        if system.widening is None:
            scanned, ending = _scan(system, y, u, _size(len(y), len(system.noise)))
        else:
            scanned, ending = _scan_until_narrow(system, y, u)
        yield scanned, ending
        system = system._replace(x0=ending.x, P0=ending.P, widening=None)
        y, u = y[scanned.data.length :], u[scanned.data.length :]


def _size(samples: int, width: int) -> int:
    """The least of a few sizes that holds the samples, within what memory allows for this many states and outputs."""
    sizes = [size for size in (16, 256, 4096, 1 << 16, 1 << 20) if size == 16 or size * width**2 < 1 << 27]
    return next((size for size in sizes if samples < size), sizes[-1])


def _scan_until_narrow(system: System, y: np.ndarray, u: np.ndarray) -> tuple[_Scanned, Ending]:
    """The shortest segment that narrows the widening, as its part of the work is sequential."""
    floor, size = variance_floor(system), 16
    while True:
        scanned, ending = _scan(system, y, u, size)
        if size > len(y) or (np.diagonal(ending.doubt) <= _HARMLESS * (np.diagonal(ending.P) + floor)).all():
            return scanned, ending
        size *= 8


def _scan(system: System, y: np.ndarray, u: np.ndarray, size: int) -> tuple[_Scanned, Ending]:
    length = min(size - 1, len(y))
    y, u = (np.pad(part[:length], ((0, size - length), (0, 0))) for part in (y, u))
    missing = np.isnan(y)
    y[missing] = 0.0
    data = Segment(y, u, ~missing, np.int64(length))
    passed, ending = _forward(system, data)
    return _Scanned(system, data, passed), Ending(*map(np.asarray, ending))


def _trimmed(moments: tuple[Array, ...], data: Segment) -> list[np.ndarray]:
    return [np.asarray(part)[: data.length] for part in moments]


@small_jit
def _forward(system: System, data: Segment) -> tuple[Forward, Ending]:
    passed, ending = run_forward(system, data, PARALLEL)
    return passed._replace(response=None, first=None) if system.widening is None else passed, ending  # type: ignore[arg-type]


_filtered = small_jit(filtered)


@compiled(static_argnums=4)
def _backward(system: System, data: Segment, passed: Forward, later: Any, wanted: Callable) -> tuple:
    smoothing = run_backward(system, data, passed, later, PARALLEL)
    return (smoothing.r[0], smoothing.W[0]), wanted(system, data, smoothing)
