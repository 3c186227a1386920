"""The function that every method maximises, its score from the E-step, and its curvature."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from canonjax.arrays import Array
from canonjax.estimate.problem import Data, Route
from canonjax.estimate.status import Status
from canonjax.forms.layout import Layout
from canonjax.kalman.expectation import Expectation
from canonjax.kalman.information import information
from canonjax.kalman.system import System
from canonjax.linalg import mm, sandwich, symmetric

# Nats that a shortcut may cost before a run moves to a slower route.
_TRUNCATION = 1e-7
_ROUNDING = 1e-6
# Damping below this share of the metric only keeps undetermined directions still.
LEAST_DAMPING = 1e-10


class Curvature(NamedTuple):
    """A local model of the objective in the coordinates."""

    matrix: Array  # minus the Hessian, approximately; positive semidefinite
    metric: Array  # the length of a step, free of basis and units
    nudge: Array  # added to the gradient, it moves a collapsed factor that ought to grow
    hidden: Array  # the nats that such factors could gain, which their gradient does not show


def fault(expected: Expectation, margin: float = 1.0) -> Array:
    """RUNNING if the E-step can be trusted, else what is wrong with its route."""
    truncated = ~(expected.truncation * expected.signals.samples < _TRUNCATION / margin) | ~jnp.isfinite(
        expected.loglik
    )
    cancelled = jnp.where(expected.rounding < _ROUNDING / margin**0.5, Status.RUNNING.value, Status.CANCELS.value)
    return jnp.where(truncated, Status.FORGETS_SLOWLY.value, cancelled)


def expect_at(layout: Layout, route: Route, data: Data, x: Array, guess: Array) -> tuple[System, Expectation]:
    system = layout.system(x, data.variances)
    return system, route.expect(system, data.records, first_guess(system, guess))


def first_guess(system: System, P: Array) -> Array:
    """For the Riccati equation: the last P, or Q where there is none yet."""
    return jnp.where(jnp.isfinite(P).all(), P, system.noise[: len(P), : len(P)])


def log_prior(layout: Layout, data: Data, x: Array) -> Array:
    return -jnp.sum(_prior_errors(layout, data, x) ** 2) / 2 if layout.form.prior else jnp.zeros(())


def score(layout: Layout, data: Data, x: Array, expected: Expectation) -> Array:
    """The E-step's score, carried to the coordinates, with the prior's."""
    _, pull_back = jax.vjp(lambda x: (layout.system(x, data.variances), log_prior(layout, data, x)), x)
    return pull_back((expected.score, jnp.ones(())))[0]


def curvature(layout: Layout, data: Data, x: Array, system: System, expected: Expectation) -> Curvature:
    """The information matrix, plus the bend of the map from factors to covariances, which holds a boundary."""

    def parts(x: Array) -> tuple:
        return layout.system(x, data.variances)._replace(widening=None), layout.roots(x)

    directions, (d_root, d_first_root) = jax.vmap(lambda along: jax.jvp(parts, (x,), (along,))[1])(jnp.eye(len(x)))
    found, N = information(system, expected, directions), expected.signals.samples
    (root, first_root), n = layout.roots(x), system.order
    matrix = found.matrix
    metric = found.complete + N * _gram(d_root, found.sensitivity)
    nudge, hidden = jnp.zeros_like(x), jnp.zeros(())

    bends = []
    if layout.factor.count and not layout.is_innovations:
        slope = (layout.noise.fill(layout.noise.read(expected.score.noise)) - layout.noise.fixed) * layout.noise.free
        scale = found.sensitivity * (layout.noise.free | jnp.eye(len(root), dtype=bool))
        bends.append(_bend(root, d_root, slope, scale, N))
    if layout.start == "estimated":
        records, scale = len(expected.first.r), found.sensitivity[:n, :n]
        metric += records * (_gram(d_first_root, expected.first.W) + _gram(directions.x0[..., None], expected.first.W))
        bends.append(_bend(first_root, d_first_root, expected.score.P0, scale, records))
    for bend, push, gain in bends:
        matrix, nudge, hidden = matrix + bend, nudge + push, hidden + gain
    if layout.form.prior:
        slopes = jax.jacfwd(lambda x: _prior_errors(layout, data, x))(x)
        matrix += slopes.T @ slopes
    if layout.form.function:
        metric += jnp.diag(jnp.diagonal(matrix))
    return Curvature(matrix, metric, nudge, hidden)


def damped_root(matrix: Array, metric: Array, damping: Array) -> Array:
    """The Cholesky factor of the damped matrix, or NaN if that is not positive."""
    damped = matrix + damping * metric
    size = jnp.abs(jnp.diagonal(damped))
    return lax.linalg.cholesky(damped + jnp.diag(jnp.where(size > 0, 1e-14 * size, 1.0)), symmetrize_input=False)


def divide(root: Array, vector: Array, transposed: bool = False) -> Array:
    return lax.linalg.triangular_solve(root, vector, left_side=True, lower=True, transpose_a=transposed)


def least_damped_root(model: Curvature, damping: float = LEAST_DAMPING) -> Array:
    """The factor with this damping, or with as little more as rounding allows."""

    def retry(state: tuple[Array, Array]) -> tuple[Array, Array]:
        return 10 * state[0], damped_root(model.matrix, model.metric, state[0])

    def failed(state: tuple[Array, Array]) -> Array:
        return ~jnp.isfinite(state[1][-1, -1]) & (state[0] < 1e6)

    return lax.while_loop(failed, retry, (jnp.asarray(damping, float), jnp.full_like(model.matrix, jnp.nan)))[1]


def remaining_gain(model: Curvature, gradient: Array) -> Array:
    """The nats between here and the maximum, by the local model."""
    return jnp.sum(divide(least_damped_root(model), gradient) ** 2) / 2 + model.hidden


def _bend(root: Array, d_root: Array, slope: Array, scale: Array, count: Array) -> tuple[Array, Array, Array]:
    """For a covariance root root' with this slope: its part of the curvature, the nudge and the hidden gain.

    Measured against `scale`, variances lie between 0 and 1. Where the slope is negative the factor is pulled to zero
    and the bend is exact. Where it is positive the true bend has the wrong sign, and a small one stands in.
    """
    size = jnp.diagonal(scale)
    half = lax.linalg.cholesky(scale + jnp.diag(jnp.where(size > 0, 1e-12 * size, 1.0)))
    inverse = divide(half, jnp.eye(len(half)))
    slopes, axes = jnp.linalg.eigh(sandwich(inverse, slope))
    up, down, columns = jnp.maximum(slopes, 0), jnp.maximum(-slopes, 0), mm(half, axes)
    bend = 2 * _gram(d_root, mm(columns * (down + 0.2 * up), columns.T))
    nudge = 1e-6 * jnp.tensordot(d_root, mm(columns * up, axes.T), 2)
    room = jnp.maximum(1e-3 - jnp.sum(mm(columns.T, root) ** 2, axis=1), 0)
    return bend, nudge, jnp.sum(up * jnp.minimum(room, 1e3 * up / count))


def _gram(stack: Array, weight: Array) -> Array:
    """trace(stack[i]' weight stack[j]) for all pairs."""
    flat = stack.mT.reshape(len(stack), -1)
    return symmetric((stack.mT @ weight).reshape(len(stack), -1) @ flat.T)


def _prior_errors(layout: Layout, data: Data, x: Array) -> Array:
    places, means, spreads = layout.prior
    return (layout.values(x, data.y_mean)[places] - means) / spreads
