"""`first_state.widen` in square-root form, for samples that leave some direction of the first state undetermined.

In such a direction the rounding of W would outweigh a very wide prior. Here the shift is `root(widening) @ z`, and z
solves a least-squares problem whose rows are its unit prior and the whitened innovations.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular

from canonjax.arrays import Array
from canonjax.kalman.branching import seldom
from canonjax.kalman.first_state import FirstState, widen
from canonjax.kalman.roots import root
from canonjax.linalg import invert_positive, mm, mv

Rows = tuple[Array, Array]


def running_shifts(widening: Array, weight: Array, reach: Array, e: Array) -> tuple[Array, Array]:
    """The shift's mean and a root of its covariance, given 0, 1, ... N samples. `reach` is H times the response."""
    prior, samples = _whitened(widening, weight, reach, e)

    def step(known: Rows, sample: Rows) -> tuple[Rows, tuple[Array, Array]]:
        known = _absorb(known, sample)
        spread = solve_triangular(known[0], prior.T, trans=1).T
        return known, (spread @ known[1], spread)

    nothing = jnp.zeros(len(prior))
    shifts, roots = lax.scan(step, (jnp.eye(len(prior)), nothing), samples)[1]
    return jnp.concatenate([nothing[None], shifts]), jnp.concatenate([prior[None], roots])


def widen_carefully(r: Array, W: Array, widening: Array, weight: Array, reach: Array, e: Array) -> FirstState:
    """`widen` for one record, with the shift, its covariance and the cost redone where W is nearly singular."""
    n, first = len(W), widen(r, W, widening)

    def redone() -> FirstState:
        prior, (rows, values) = _whitened(widening, weight, reach, e)
        triangle, values = _absorb((jnp.eye(n), jnp.zeros(n)), (rows.reshape(-1, n), values.ravel()))
        z, spread = solve_triangular(triangle, values), solve_triangular(triangle, prior.T, trans=1).T
        cost = z @ z + 2 * jnp.log(jnp.abs(jnp.diagonal(triangle))).sum()
        return first._replace(shift=(prior @ z)[None], cov=spread @ spread.T, cost=cost)

    inverse, logdet = invert_positive(lax.stop_gradient(W))
    regular = jnp.isfinite(logdet) & (jnp.max(jnp.diagonal(inverse) * jnp.diagonal(W)) < 1e6)
    return seldom(~regular & (jnp.abs(W * widening).sum() > 1e6), redone, first)


def _whitened(widening: Array, weight: Array, reach: Array, e: Array) -> tuple[Array, Rows]:
    prior, whiten = root(widening), jax.vmap(root)(weight).mT
    return prior, (mm(whiten, reach, prior), mv(whiten, e))


def _absorb(known: Rows, new: Rows) -> Rows:
    rows, values = map(jnp.concatenate, zip(known, new, strict=True))
    order = jnp.argsort(-jnp.abs(rows).max(1))  # reflections keep the small rows' digits if these come last
    rotation, triangle = jnp.linalg.qr(rows[order])
    return triangle, values[order] @ rotation
