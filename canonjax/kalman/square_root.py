"""The filter and the smoother in square-root form, for records on which the covariances lose their digits.

A state is x + L z, where z has unit covariance given the samples before it. Reflections turn z and a sample's noises
into its whitened innovations, the next z, and a rest that no sample shows. The smoother's z follows from the next one
by that same rotation, so no covariance is subtracted or inverted. It can be batched and differentiated.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from canonjax.arrays import Array
from canonjax.compiling import compiled
from canonjax.kalman.branching import seldom
from canonjax.kalman.faults import NotFinite, require_finite
from canonjax.kalman.kernel import kernel
from canonjax.kalman.padding import by_length, segments
from canonjax.kalman.prior import Start
from canonjax.kalman.products import BAND
from canonjax.kalman.roots import root
from canonjax.kalman.segment import Segment, Solution, filled, filtered, smoothed, without_spare
from canonjax.kalman.system import System

# An innovation's standard deviation is rounding if it is below this share of what was cancelled to find it.
_ROUNDING = 1e-12
# Where noise is zero a root has no slope, so it gets this share of each standard deviation, or this much at least.
_RIDGE, _LEAST_RIDGE = 1e-15, 1e-50


class _Belief(NamedTuple):
    mean: Array
    root: Array

    @property
    def cov(self) -> Array:
        return self.root @ self.root.T

    def of_state(self, predicted: "_Belief") -> "_Belief":
        """From that of z."""
        return _Belief(predicted.mean + predicted.root @ self.mean, predicted.root @ self.root)


class _Running(NamedTuple):
    predicted: _Belief
    loglik: Array
    largest: Array  # of each output's predictions so far


def solution_by_roots(system: System, data: Segment, wanted: Callable | None) -> Solution:
    """As `solution_by_pieces`, for one record."""
    noise_root, samples = _regular_root(system.noise), (data.y, data.u, data.seen & data.inside[:, None], data.inside)
    first = _Running(_Belief(system.x0, _first_root(system)), jnp.zeros(()), jnp.zeros(len(system.H)))
    step = jax.checkpoint(functools.partial(_filter_step, system, noise_root, wanted))
    (last, loglik, _), kept = lax.scan(step, first, samples) if wanted else (_in_blocks(step, first, samples), ())
    if wanted in (smoothed, filled):
        step = jax.checkpoint(functools.partial(_smoother_step, system, noise_root, wanted))
        unknown = _Belief(jnp.zeros(system.order), jnp.eye(system.order))
        kept = lax.scan(step, unknown, (kept, samples), reverse=True)[1]
    return Solution(loglik, last.mean, last.cov, without_spare(kept, wanted))


def or_by_roots(found: Solution, system: System, data: Segment, wanted: Callable | None) -> Solution:
    """What a quicker route has found, unless its log-likelihood is not finite."""
    return seldom(~jnp.isfinite(found.loglik), lambda: solution_by_roots(system, data, wanted), found)


def known_or_by_roots(route: Callable, start: Start, y: np.ndarray, u: np.ndarray, wanted: Callable | None) -> Solution:
    """The same for a route that takes one record of known numbers."""
    try:
        return route(start, y, u, wanted)
    except NotFinite:
        (size,) = by_length(y[None], [0])
    data = segments(y[None], u[None], np.zeros(1, int), size).only()
    loglik, x, P, moments = jax.tree.map(np.array, _known_by_roots(start.system, data, wanted))
    require_finite(loglik, start.system)
    return Solution(loglik[()], x, P, [part[: len(y)] for part in moments])


@compiled(static_argnums=2)
def _known_by_roots(system: System, data: Segment, wanted: Callable | None) -> Solution:
    def solution(system: System, data: Segment) -> Solution:
        return solution_by_roots(system, data, wanted)

    m, n = system.H.shape
    return (kernel(solution, n, m) if n + m <= BAND else solution)(system, data)


def _in_blocks(step: Callable, first: Any, samples: tuple[Array, ...]) -> Any:
    """A scan's last state. Its gradient keeps about twice the root of their number."""
    size = math.isqrt(len(samples[0])) + 1
    padded = (jnp.pad(part, [(0, size * size - len(part))] + [(0, 0)] * (part.ndim - 1)) for part in samples)
    blocks = tuple(part.reshape(size, size, *part.shape[1:]) for part in padded)
    return lax.scan(jax.checkpoint(functools.partial(lax.scan, step)), first, blocks)[0]


def _regular_root(cov: Array) -> Array:
    """`root`, with a ridge in its empty columns that carries the slope in the directions without noise."""
    factor = root(cov)
    empty, rest = ~factor.any(0), cov - factor @ factor.T
    ridge = _RIDGE * jnp.sqrt(jnp.abs(lax.stop_gradient(cov.diagonal()))) + _LEAST_RIDGE
    spare = jnp.diag(ridge) + (rest - lax.stop_gradient(rest)) / (2 * ridge)
    return factor + jnp.where(empty & empty[:, None], spare, 0.0)


def _first_root(system: System) -> Array:
    if system.widening is None:
        return _regular_root(system.P0)
    # A ridge on the widening could outweigh P0, so P0 carries its slope.
    widening = lax.stop_gradient(system.widening)
    return _squared(jnp.hstack([root(widening), _regular_root(system.P0 + (system.widening - widening))]))


def _filter_step(system: System, noise_root: Array, wanted: Callable | None, now: _Running, sample: tuple) -> tuple:
    (m, n), (y, u, seen, inside), predicted = system.H.shape, sample, now.predicted
    joint = _joint(system, noise_root, predicted, u, wanted is filtered)
    expected = joint.mean[n : n + m]
    largest = jnp.maximum(now.largest, jnp.where(seen, jnp.abs(expected - y), 0.0))
    cancelled = largest + jnp.abs(system.H) @ jnp.abs(predicted.root).max(1) + jnp.abs(noise_root[n:]).max(1)
    joint, loglik = _measured(joint, y, seen, n, _ROUNDING * cancelled + _LEAST_RIDGE / _ROUNDING)
    following = _Running(_Belief(joint.mean[:n], _squared(joint.root[:n])), now.loglik + loglik, largest)
    following = jax.tree.map(functools.partial(jnp.where, inside), following, now)
    if wanted is not filtered:
        return following, wanted and predicted
    state = _Belief(*(part[-n:] for part in joint)).of_state(predicted)
    return following, (state.mean, state.cov, predicted.mean, predicted.cov, jnp.where(seen, y - expected, jnp.nan))


def _smoother_step(system: System, noise_root: Array, wanted: Callable, later: _Belief, now: tuple) -> tuple:
    """`later` is of the next z."""
    (m, n), (predicted, (y, u, seen, _)) = system.H.shape, now
    joint = _measured(_joint(system, noise_root, predicted, u, True), y, seen, n, jnp.zeros(m))[0]
    rest, slopes, _ = _eliminated(joint.root, jnp.ones(n, bool))
    onward = slopes @ later.root
    mean, spread = joint.mean + slopes @ later.mean, jnp.hstack([onward, rest])
    own = _Belief(mean[-n:], _squared(spread[-n:]))
    if wanted is filled:
        errors = jnp.where(seen[:, None], 0.0, spread[n:-n])
        return own, (jnp.where(seen, y, mean[n:-n]), errors @ errors.T)
    state = own.of_state(predicted)
    return own, (state.mean, state.cov, onward[:n] @ (predicted.root @ onward[-n:]).T)


def _joint(system: System, noise_root: Array, predicted: _Belief, u: Array, with_z: bool) -> _Belief:
    """Of [the next state; the outputs; z]."""
    n, more = system.order, system.order * with_z
    rows = jnp.hstack([system.theta[:, :n] @ predicted.root, noise_root])
    mean = system.theta @ jnp.concatenate([predicted.mean, u])
    return _Belief(jnp.pad(mean, (0, more)), jnp.vstack([rows, jnp.eye(more, rows.shape[1])]))


def _measured(joint: _Belief, y: Array, seen: Array, n: int, least: Array) -> tuple[_Belief, Array]:
    """Given the outputs seen, and their log-likelihood. That is NaN if a standard deviation is not above `least`."""
    rest, columns, order = _eliminated(joint.root, seen, n)

    def measure(mean: Array, now: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        column, j, used = now
        std = jnp.where(used, column[n + j], 1.0)
        whitened = jnp.where(used, y[j] - mean[n + j], 0.0) / std
        loglik = (-jnp.log(std) - (whitened**2 + math.log(2 * math.pi)) / 2) * jnp.where(std > least[j], 1.0, jnp.nan)
        return mean + column * whitened, jnp.where(used, loglik, 0.0)

    mean, logliks = lax.scan(measure, joint.mean, (columns.T, order, jnp.arange(len(y)) < seen.sum()))
    return _Belief(mean, rest), logliks.sum()


def _squared(root: Array) -> Array:
    """A square root of the same covariance."""
    return _eliminated(root, jnp.ones(len(root), bool))[1]


def _eliminated(rows: Array, chosen: Array, first: int = 0) -> tuple[Array, Array, Array]:
    """Reflects the columns so that each chosen row, counted from `first`, is left in one more of them.

    Returns the other columns, those (zero for want of a chosen row), and the order of the rows. The largest row and
    entry go first, which keeps the digits of small columns beside large ones (Powell and Reid, 1969).
    """

    def reflect(now: tuple[Array, Array], _: None) -> tuple:
        rows, left = now
        squares = jnp.where(left, (rows[first : first + len(left)] ** 2).sum(1), -1.0)
        j = jnp.argmax(squares)
        alive = squares[j] > 0
        norm = jnp.sqrt(jnp.where(alive, squares[j], 1.0))
        unit = jnp.where(alive, rows[first + j], 0.0) / jnp.where(jnp.isinf(norm), jnp.nan, norm)
        k, column = jnp.argmax(jnp.abs(unit)), rows @ unit
        rows -= jnp.outer((column + jnp.sign(unit[k]) * rows[:, k]) / (1 + jnp.abs(unit[k])), unit)
        done = (jnp.arange(len(rows)) == first + j)[:, None] | (jnp.arange(len(unit)) == k)
        return (jnp.where(alive & done, 0.0, rows), left & (jnp.arange(len(left)) != j)), (column, j)

    found: Any = lax.scan(reflect, (rows, chosen), length=len(chosen))
    (rest, _), (columns, order) = found
    return rest, columns.T, order
