"""Square roots of covariances that may be singular."""

import jax.numpy as jnp
from jax import lax

from canonjax.arrays import Array

# The share of a variance below which what remains of it is rounding.
_EXHAUSTED = 1e-14


def root(cov: Array) -> Array:
    """L with L L' = cov, differentiable at constant rank. It is the Cholesky factor unless that needs pivoting."""
    variances = jnp.diagonal(cov)
    variances = jnp.where(variances > 0, variances, jnp.inf)

    def eliminate(state: tuple[Array, Array], _: None) -> tuple:
        rest, factor = state
        share = lax.stop_gradient(jnp.diagonal(rest) / variances)
        k = jnp.argmax(share >= 1e-3 * share.max())
        alive, here = share[k] > _EXHAUSTED, jnp.arange(len(cov)) == k
        column = jnp.where(alive, rest[k], 0.0) / jnp.sqrt(jnp.where(alive, rest[k, k], 1.0))
        rest = jnp.where(here | here[:, None], 0.0, rest - column[:, None] * column)
        return (rest, factor + column[:, None] * here), None

    # The factor starts from 0 * cov so that NaN carries through.
    return lax.scan(eliminate, ((cov + cov.T) / 2, 0 * cov), length=len(cov))[0][1]
