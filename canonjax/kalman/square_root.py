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
from canonjax.kalman.basis import is_skewed
from canonjax.kalman.branching import seldom
from canonjax.kalman.faults import NotFinite, require_finite
from canonjax.kalman.kernel import kernel
from canonjax.kalman.padding import by_length, segments
from canonjax.kalman.prior import Start
from canonjax.kalman.products import formed
from canonjax.kalman.roots import root
from canonjax.kalman.segment import Segment, Solution, filled, filtered, smoothed, without_spare
from canonjax.kalman.system import System

# An innovation's standard deviation is rounding if it is below this share of what was cancelled to find it.
_ROUNDING = 1e-12
# Where noise is zero a root has no slope, so it gets this share of each standard deviation, or this much at least.
_RIDGE, _LEAST_RIDGE = 1e-15, 1e-50
_MOST_KEPT = 1 << 20  # numbers


class _Belief(NamedTuple):
    mean: Array
    root: Array

    @property
    def cov(self) -> Array:
        return self.root @ self.root.T

    def of_state(self, predicted: _Belief) -> _Belief:
        """From that of z."""
        return _Belief(predicted.mean + predicted.root @ self.mean, predicted.root @ self.root)


class _Running(NamedTuple):
    predicted: _Belief
    loglik: Array
    largest: Array  # of each output's innovations so far


class _Reflected(NamedTuple):
    mean: Array
    columns: Array  # of the root, one for each entry of the next z
    rest: Array  # its others
    norms: Array  # each row's standard deviation, given those that went before it
    loglik: Array


def solution_by_roots(system: System, data: Segment, wanted: Callable | None) -> Solution:
    """As `solution_by_pieces`, for one record."""
    (noise_root, first_root), (m, n) = _roots(system), system.H.shape
    samples = data.y, data.u, data.seen & data.inside[:, None], data.inside
    first = _Running(_Belief(system.x0, first_root), jnp.zeros(()), jnp.zeros(m))
    step = jax.checkpoint(functools.partial(_filter_step, system, noise_root, wanted))
    last, kept = lax.scan(step, first, samples) if wanted else (_last_state(step, first, samples, n * n + m), ())
    if wanted in (smoothed, filled):
        step = jax.checkpoint(functools.partial(_smoother_step, system, noise_root, wanted))
        unknown = _Belief(jnp.zeros(system.order), jnp.eye(system.order))
        kept = lax.scan(step, unknown, (kept, samples), reverse=True)[1]
    return Solution(last.loglik, last.predicted.mean, last.predicted.cov, without_spare(kept, wanted))


def or_by_roots(found: Solution, system: System, data: Segment, wanted: Callable | None) -> Solution:
    """What a quicker route has found, unless its log-likelihood is not finite or the basis is skewed."""
    return seldom(
        ~jnp.isfinite(found.loglik) | is_skewed(system), lambda: solution_by_roots(system, data, wanted), found
    )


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
    return kernel(solution, n, m)(system, data)


def _last_state(step: Callable, first: Any, samples: tuple[Array, ...], kept: int) -> Any:
    """Of a scan whose state has about `kept` numbers. If they add up, its gradient keeps only some of the states."""
    if len(samples[0]) * kept <= _MOST_KEPT:
        return lax.scan(step, first, samples)[0]
    size = math.isqrt(len(samples[0])) + 1
    padded = (jnp.pad(part, [(0, size * size - len(part))] + [(0, 0)] * (part.ndim - 1)) for part in samples)
    blocks = tuple(part.reshape(size, size, *part.shape[1:]) for part in padded)
    return lax.scan(jax.checkpoint(functools.partial(lax.scan, step)), first, blocks)[0]


def _roots(system: System) -> tuple[Array, Array]:
    """Of the noise and of the first state. One loop finds them all, as each costs a compilation."""
    (m, n), P0, wide = system.H.shape, jnp.asarray(system.P0), []
    if system.widening is not None:  # a ridge on the widening could outweigh P0, so P0 carries its slope
        wide = [lax.stop_gradient(system.widening)]
        P0 += system.widening - wide[0]
    covs = jnp.stack([system.noise, *(jnp.pad(cov, (0, m)) for cov in (P0, *wide))])
    factors = jax.vmap(root)(covs)
    noise_root, first = jax.vmap(_ridged)(factors[:2], covs[:2])
    return noise_root, _squared(jnp.hstack([factors[2, :n, :n], first[:n, :n]])) if wide else first[:n, :n]


def _ridged(factor: Array, cov: Array) -> Array:
    """With a ridge in its empty columns, which carries the slope in the directions without noise."""
    empty, rest = ~factor.any(0), cov - factor @ factor.T
    ridge = _RIDGE * jnp.sqrt(jnp.abs(lax.stop_gradient(cov.diagonal()))) + _LEAST_RIDGE
    spare = jnp.diag(ridge) + (rest - lax.stop_gradient(rest)) / (2 * ridge)
    return factor + jnp.where(empty & empty[:, None], spare, 0.0)


def _filter_step(system: System, noise_root: Array, wanted: Callable | None, now: _Running, sample: tuple) -> tuple:
    (m, n), (*_, seen, inside), predicted = system.H.shape, sample, now.predicted
    found, errors = _measured(system, noise_root, predicted, sample, wanted is filtered)
    largest = jnp.maximum(now.largest, jnp.abs(lax.stop_gradient(errors)))
    spread = jnp.abs(system.H) @ jnp.abs(predicted.root).max(1) + jnp.abs(noise_root[n:]).max(1)
    least = _ROUNDING * (largest + spread) + _LEAST_RIDGE / _ROUNDING
    is_regular = (~seen | (found.norms[n : n + m] > least)).all()
    loglik = now.loglik + found.loglik * jnp.where(is_regular, 1.0, jnp.nan)
    following = _Running(_Belief(found.mean[:n], found.columns[:n]), loglik, largest)
    following = jax.tree.map(functools.partial(jnp.where, inside), following, now)
    if wanted is not filtered:
        return following, wanted and predicted
    state = _Belief(found.mean[-n:], jnp.hstack([found.columns, found.rest])[-n:]).of_state(predicted)
    return following, (state.mean, state.cov, predicted.mean, predicted.cov, jnp.where(seen, errors, jnp.nan))


def _smoother_step(system: System, noise_root: Array, wanted: Callable, later: _Belief, now: tuple) -> tuple:
    """`later` is of the next z."""
    n, (predicted, sample) = system.order, now
    (y, _, seen, _), found = sample, _measured(system, noise_root, predicted, sample, True)[0]
    onward = found.columns @ later.root
    mean, spread = found.mean + found.columns @ later.mean, jnp.hstack([onward, found.rest])
    own = _Belief(mean[-n:], _squared(spread[-n:]))
    if wanted is filled:
        errors = jnp.where(seen[:, None], 0.0, spread[n:-n])
        return own, (jnp.where(seen, y, mean[n:-n]), errors @ errors.T)
    state = own.of_state(predicted)
    return own, (state.mean, state.cov, onward[:n] @ (predicted.root @ onward[-n:]).T)


def _measured(
    system: System, noise_root: Array, predicted: _Belief, sample: tuple, with_z: bool
) -> tuple[_Reflected, Array]:
    """[the next state; the outputs; z] given the outputs seen, and the innovations."""
    n, more, (y, u, seen, _) = system.order, system.order * with_z, sample
    rows = jnp.hstack([system.theta[:, :n] @ predicted.root, noise_root])
    mean = system.theta @ jnp.concatenate([predicted.mean, u])
    joint = _Belief(jnp.pad(mean, (0, more)), jnp.vstack([rows, jnp.eye(more, rows.shape[1])]))
    return _reflected(joint, n, y, seen), jnp.where(seen, y - mean[n:], 0.0)


def _squared(root: Array) -> Array:
    """A square root of the same covariance."""
    return _reflected(_Belief(jnp.zeros(len(root)), root), len(root), jnp.zeros(0), jnp.zeros(0, bool)).columns


def _reflected(joint: _Belief, n: int, y: Array, seen: Array) -> _Reflected:
    """Reflects the root's columns so that each output seen, and then each of n states, is left in one more of them.

    The rows are those states, the outputs, and any others. The largest row and entry go first, which keeps the digits
    of small columns beside large ones (Powell and Reid, 1969).
    """
    count, values = seen.sum(), jnp.pad(y, (n, 0))
    places = jnp.arange(len(values))

    def reflect(now: tuple[Array, Array, Array], is_output: Array) -> tuple:
        mean, table, left = now  # the root's transpose, so that every sum runs along whole vector registers
        squares = jnp.where(left & ((places >= n) == is_output), (table[:, : len(left)] ** 2).sum(0), -1.0)
        j = jnp.argmax(squares)
        alive, here = squares[j] > 0, jnp.arange(len(mean)) == j
        norm = jnp.sqrt(jnp.where(alive, squares[j], 1.0))
        unit = jnp.where(alive, table[:, j], 0.0) / jnp.where(jnp.isinf(norm), jnp.nan, norm)
        k, column = jnp.argmax(jnp.abs(unit)), unit @ table
        table -= jnp.outer(unit, formed((column + jnp.sign(unit[k]) * table[k]) / (1 + jnp.abs(unit[k]))))
        table = jnp.where(alive & (here | (jnp.arange(len(unit)) == k)[:, None]), 0.0, table)
        whitened = jnp.where(is_output, values[j] - mean[j], 0.0) / norm
        return (mean + column * whitened, table, left & (places != j)), (column, j, norm, whitened, alive)

    is_output = places < count
    found: Any = lax.scan(reflect, (joint.mean, joint.root.T, jnp.pad(seen, (n, 0), constant_values=True)), is_output)
    (mean, rest, _), (columns, order, norms, whitened, alive) = found
    loglik = -jnp.sum(jnp.log(norms) + (whitened**2 + math.log(2 * math.pi)) / 2, where=is_output)
    norms = jnp.where(alive & (order == places[:, None]), norms, 0.0).sum(1)
    return _Reflected(mean, lax.dynamic_slice_in_dim(columns, count, n).T, rest.T, norms, loglik)
