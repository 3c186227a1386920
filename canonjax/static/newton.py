"""Newton's method for a smooth cost in nats, indifferent to the units of the parameters."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from canonjax.arrays import Array
from canonjax.static.factors import FLAT
from canonjax.static.inputs import EPS

Cost = Callable[[Array], Array]
MAX_STEPS = 500


class _Search(NamedTuple):
    params: Array
    log_curvature: Array
    converged: Array
    stuck: Array
    steps: Array


def minimise(cost: Cost, start: Array) -> Array:
    """The stationary point downhill from `start`, or NaN if none is reached."""

    def unfinished(search: _Search) -> Array:
        return ~search.converged & ~search.stuck & (search.steps < MAX_STEPS)

    def solve(params: Array) -> Array:
        first = _Search(params, jnp.array(jnp.inf), jnp.array(False), jnp.array(False), jnp.array(0))
        last = jax.lax.while_loop(unfinished, lambda search: _step(cost, search), first)
        return jnp.where(last.converged, last.params, jnp.nan)

    return stationary_point(cost, solve, start)


def stationary_point(cost: Cost, solve: Callable[[Array], Array], start: Array) -> Array:
    """solve(start), differentiated by the implicit function theorem instead of through the solver."""

    def tangent_solve(linear: Callable[[Array], Array], right: Array) -> Array:
        return jnp.linalg.solve(jax.jacfwd(linear)(right), right)

    return jax.lax.custom_root(jax.grad(cost), start, lambda _, params: solve(params), tangent_solve)


def _step(cost: Cost, search: _Search) -> _Search:
    (value, gradient), linear = jax.linearize(jax.value_and_grad(cost), search.params)
    direction, log_curvature = _direction(gradient, jax.vmap(linear)(jnp.eye(len(gradient)))[1])
    gain = -gradient @ direction
    length = _backtrack(cost, search.params, direction, value, gain)
    params = search.params + length * direction
    # A cost that levels off towards infinity also has little left to gain, but its curvature never settles.
    settled = jnp.abs(log_curvature - search.log_curvature) < 1e-3
    converged = settled & ((gain < 1e-8) | jnp.all(jnp.abs(direction) <= 16 * EPS * jnp.abs(params)))
    return _Search(params, log_curvature, converged, ~jnp.isfinite(value + gain), search.steps + 1)


def _direction(gradient: Array, hessian: Array) -> tuple[Array, Array]:
    """Newton's step with every curvature taken as positive, and the logarithm of their product."""
    # Where the cost is straight, the gradient is all there is to set a parameter's scale.
    scale = jnp.sqrt(jnp.abs(jnp.diagonal(hessian)))
    scale = jnp.where(scale > 1e-20 * jnp.abs(gradient), scale, jnp.where(gradient == 0, 1.0, jnp.abs(gradient)))
    values, vectors = jnp.linalg.eigh(hessian / jnp.outer(scale, scale))
    values = jnp.maximum(jnp.abs(values), FLAT / 10)
    direction = -(vectors @ (vectors.T @ (gradient / scale) / values)) / scale
    return direction, jnp.sum(jnp.log(values) + 2 * jnp.log(scale))


def _backtrack(cost: Cost, params: Array, direction: Array, value: Array, gain: Array) -> Array:
    """Halve the step until it gains a fair part of its promise. NaN and infinity count as worse than any cost."""
    # The cost cannot confirm a gain below its own rounding, which cancellation can raise far above eps.
    rounding = 100 * EPS * jnp.abs(value) + jnp.where(gain < 1e-4, 1e-4, 0.0)

    def too_long(length: Array) -> Array:
        change = cost(params + length * direction) - value
        return (length > 1e-60) & ~(jnp.isfinite(change) & (change <= rounding - 0.1 * length * gain))

    return jax.lax.while_loop(too_long, lambda length: length / 2, jnp.array(1.0))
