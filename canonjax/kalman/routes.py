"""Which way a problem takes through the recursions."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from canonjax.arrays import Array, is_traced, namespace
from canonjax.kalman.faults import why_no_likelihood, why_no_steady_state
from canonjax.kalman.prior import with_prior
from canonjax.kalman.problem import Problem
from canonjax.kalman.scan import SEQUENTIAL, Scans
from canonjax.kalman.segment import Segment, filled, filtered, run_backward, run_forward, smoothed
from canonjax.kalman.system import System


class Solution(NamedTuple):
    loglik: Array  # summed over the records
    x: Any  # each record's prediction of the state after its end
    P: Any
    moments: tuple[Any, ...]  # each a stack or a list of records, as y was


def solve(problem: Problem, wanted: Callable | None = None, parallel: bool | None = None) -> Solution:
    """`wanted` is `filtered`, `smoothed` or `filled`, or None for no moments."""
    system, y, u = problem
    xp, stacked = namespace(problem), not isinstance(y, list)
    lengths = np.full(len(y), y.shape[1]) if stacked else np.array([len(record) for record in y])
    y, u = (_padded(part, lengths.max() + 1) for part in (y, u))
    missing = namespace(y).isnan(y)
    seen = ~missing if is_traced(y) or missing.any() else np.ones(y.shape[1:], bool)
    ending, moments = _whole(system, Segment(namespace(y).where(missing, 0.0, y), u, seen, lengths), wanted, SEQUENTIAL)
    ending, moments = jax.tree.map(xp.asarray, (ending, moments))
    if not is_traced(ending) and not np.isfinite(ending.loglik).all():
        bad_start = system.P0 is None and not np.isfinite(jax.jit(with_prior)(system).P0).all()
        raise ValueError((why_no_steady_state if bad_start else why_no_likelihood)(system))
    moments = [part[:, :-1] if stacked else [a[:N] for a, N in zip(part, lengths, strict=True)] for part in moments]
    return Solution(ending.loglik.sum(), ending.x, ending.P, tuple(moments))


def _padded(records: Any, size: int) -> Array:
    xp = namespace(records)
    if isinstance(records, list):
        return xp.stack([xp.pad(record, ((0, size - len(record)), (0, 0))) for record in records])
    return xp.pad(records, ((0, 0), (0, size - records.shape[1]), (0, 0)))


@functools.partial(jax.jit, static_argnums=(2, 3))
def _whole(system: System, data: Segment, wanted: Callable | None, scans: Scans) -> tuple:
    system = with_prior(system)

    def one_record(data: Segment) -> tuple:
        passed, ending = run_forward(system, data, scans)
        if wanted in (smoothed, filled):
            later = jnp.zeros_like(ending.x), jnp.zeros_like(ending.P)
            return ending, wanted(system, data, run_backward(system, data, passed, later, scans))
        return ending, filtered(system, data, passed) if wanted else ()

    return jax.vmap(one_record, (Segment(0, 0, 0 if data.seen.ndim == 3 else None, 0),))(data)
