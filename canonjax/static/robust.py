"""Least absolute values, by the simplex method with the long steps of Barrodale and Roberts.

An optimum passes through p of the samples. Each step lets go of one of them, and follows that edge down to its lowest
point. Ties, which are the rule in quantised data, are broken as an infinitesimal nudge of y would break them.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from canonjax.arrays import Array
from canonjax.static.batching import looping_jit
from canonjax.static.factors import DEPENDENT, orthogonalise
from canonjax.static.inputs import EPS, as_regression
from canonjax.static.result import Estimate, checked, from_root


def least_absolute_values(K: Any, y: Any) -> Estimate:
    """Minimise the sum of |y - K params| exactly. Where several fits are equally good, one of them is returned.

    The error bars hold for white noise of any continuous distribution whose median is zero, outliers included.
    """
    return fit_absolute(K, y, laplace=False)


def fit_absolute(K: Any, y: Any, *, laplace: bool) -> Estimate:
    """Least absolute values, with the error bars of Laplace noise or of any noise."""
    K, y = as_regression(K, y, estimates_noise=True)
    return checked(_fit(K, y, laplace=laplace), DEPENDENT + ", or nearly so")


@looping_jit
def _fit(K: Array, y: Array, *, laplace: bool) -> Estimate:
    basis, inverse, full_rank = orthogonalise(K)
    start = jax.lax.linalg.lu(jax.lax.stop_gradient(basis))[2][: K.shape[1]]
    balanced = K / jnp.abs(K).max(axis=0, keepdims=True)
    solvable = full_rank & jnp.isfinite(y).all()
    rows, optimal = _descend(*jax.lax.stop_gradient((balanced, y)), start, solvable)
    params = jnp.linalg.solve(K[rows], y[rows])
    # The p residuals that the fit sets to zero say nothing of the noise.
    residuals = jnp.delete(y - K @ params, rows, assume_unique_indices=True)
    scale = jnp.abs(residuals).mean() if laplace else _half_sparsity(residuals)
    return from_root(params, inverse, solvable & optimal, scale**2)


def _half_sparsity(residuals: Array) -> Array:
    """1 / (2 f), for the noise's density f at its median: a difference of quantiles at Hall and Sheather's width."""
    width = min(0.9716 * len(residuals) ** (-1 / 3), 0.5)
    if len(residuals) == 1:
        return jnp.abs(residuals[0])
    low, high = jnp.quantile(residuals, jnp.array([0.5 - width, 0.5 + width]))
    return (high - low) / (4 * width)


class _Vertex(NamedTuple):
    rows: Array
    optimal: Array
    steps: Array


def _descend(K: Array, y: Array, rows: Array, solvable: Array) -> tuple[Array, Array]:
    """The samples through which an optimum passes, and whether it was reached."""
    nudge = jax.random.uniform(jax.random.key(0), y.shape)
    patience = 100 + 50 * K.shape[1]

    def step(vertex: _Vertex) -> _Vertex:
        # Noise as small as the rounding can make the steps cycle, until a wider allowance takes it for ties.
        rounding = 4 * EPS * 8.0 ** (vertex.steps // patience).astype(float)
        return _Vertex(*_pivot(K, y, nudge, vertex.rows, rounding), vertex.steps + 1)

    def unfinished(vertex: _Vertex) -> Array:
        return solvable & ~vertex.optimal & (vertex.steps < 5 * patience)

    return jax.lax.while_loop(unfinished, step, _Vertex(rows, jnp.array(False), jnp.array(0)))[:2]


def _pivot(K: Array, y: Array, nudge: Array, rows: Array, rounding: Array) -> tuple[Array, Array]:
    """The next vertex, and whether this one is already optimal."""
    solved = jnp.linalg.solve(K[rows], jnp.column_stack([jnp.eye(len(rows)), y[rows]]))
    inverse, params = solved[:, :-1], solved[:, -1]
    edges = K @ inverse
    free = jnp.ones(len(y), bool).at[rows].set(False)
    sizes = jnp.abs(y) + jnp.abs(K) @ jnp.abs(params)
    residuals, nudged = y - K @ params, nudge - edges @ nudge[rows]
    tied = jnp.abs(residuals) <= rounding * (sizes + jnp.abs(edges).sum(axis=1) * sizes[rows].max())
    signs = jnp.where(free, jnp.sign(jnp.where(tied, nudged, residuals)), 0.0)

    # Along edge j the cost falls by |pull[j]| through the free samples, and rises by 1 through the one let go.
    pull = signs @ edges
    descent = jnp.abs(pull) - 1 - rounding * (jnp.abs(K).sum(axis=0) @ jnp.abs(inverse))
    leaving = jnp.argmax(descent / jnp.linalg.norm(edges, axis=0))
    rates = edges[:, leaving] * jnp.sign(pull[leaving])
    entering = _lowest_point(jnp.where(tied, 0.0, residuals), nudged, rates, signs * rates > 0, descent[leaving])
    optimal = descent[leaving] <= 0
    return jnp.where(optimal, rows, rows.at[leaving].set(entering.astype(rows.dtype))), optimal


def _lowest_point(residuals: Array, nudged: Array, rates: Array, ahead: Array, descent: Array) -> Array:
    """The sample at which an edge stops descending. Each residual that changes sign takes twice its rate away."""
    order = jnp.lexsort((nudged / rates, jnp.where(ahead, residuals / rates, jnp.inf)))
    return order[jnp.argmax(jnp.cumsum(2 * jnp.abs(rates[order])) >= descent)]
