"""When a covariance recursion has reached its limit, so that the samples up to the next gap can share one gain."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax

from canonjax.arrays import Array
from canonjax.kalman.products import product
from canonjax.linalg import persistence

SETTLED = math.inf
# The share of a covariance that may still change in one step, and that may still be due to where it started.
_NEGLIGIBLE = 1e-12
_SAMPLES_BETWEEN_TESTS = 4


def lengthened(run: Array, before: Array, after: Array, floor: Array, transition: Callable[[], Array]) -> Array:
    """`run` counts the steps since the last gap, and is SETTLED once the covariance has settled. This adds one.

    The step took the covariance from `before` to `after`. `floor` is added to its variances to judge the change.
    """

    def is_still() -> Array:
        scale = jnp.sqrt(jnp.abs(jnp.diagonal(after)) + floor)
        still = (jnp.abs(after - before) <= _NEGLIGIBLE * scale * scale[:, None]).all()
        return lax.cond(still, lambda: _has_forgotten(transition(), run), lambda: False)

    due = (run > 0) & (jnp.floor(run / _SAMPLES_BETWEEN_TESTS) * _SAMPLES_BETWEEN_TESTS == run) & (run < SETTLED)
    return jnp.where(lax.cond(due, is_still, lambda: False), SETTLED, run + 1)


def _has_forgotten(A: Array, steps: Array) -> Array:
    """A small change is not enough: a slow mode may have far to go. Covariances forget as the square of A's powers."""
    span, power = lax.while_loop(
        lambda state: (2 * state[0] <= steps) & (persistence(state[1]) > 1e-6),
        lambda state: (2 * state[0], product(state[1], state[1])),
        (1.0, A),
    )
    return persistence(power) ** (steps / span) <= _NEGLIGIBLE
