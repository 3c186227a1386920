"""Factorisations whose tests of rank do not depend on the units of the parameters."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from canonjax.arrays import Array
from canonjax.static.inputs import EPS

DEPENDENT = "K must have independent columns, found one that is zero or a combination of the others"
# A curvature this far below the largest, in balanced units, cannot be told from rounding.
FLAT = 1e-13


class Orthogonal(NamedTuple):
    """K inverse = basis, whose columns are orthonormal; so (K' K)^-1 = inverse inverse'."""

    basis: Array
    inverse: Array
    full_rank: Array


def orthogonalise(K: Array, lengths: Array | None = None) -> Orthogonal:
    """QR factors. Rank is judged with the columns divided by `lengths`, by default their own."""
    basis, triangle = jnp.linalg.qr(K)
    lengths = jnp.linalg.norm(triangle, axis=0) if lengths is None else lengths
    balanced = jax.lax.stop_gradient(triangle / lengths)
    least = jnp.linalg.svd(jnp.nan_to_num(balanced), compute_uv=False)[-1]
    return Orthogonal(basis, solve_triangular(triangle, jnp.eye(K.shape[1])), least > (len(K) + 50) * EPS)


def whiten(root: Array, columns: Array) -> Array:
    """root^-1 columns, where the root is a vector of deviations or a Cholesky factor."""
    return columns / root[:, None] if root.ndim == 1 else solve_triangular(root, columns, lower=True)


def inverse_root(information: Array) -> tuple[Array, Array]:
    """A root of the inverse of a symmetric matrix, and whether that matrix is positive definite."""
    scale = jnp.sqrt(jnp.diagonal(information))
    balanced = information / jnp.outer(scale, scale)
    values = jnp.linalg.eigvalsh(jnp.nan_to_num(jax.lax.stop_gradient(balanced)))
    root = whiten(jnp.linalg.cholesky(balanced), jnp.diag(1 / scale)).T
    return root, values[0] > FLAT * values[-1]


def residual_variance(residuals: Array, parameters: int) -> Array:
    return residuals @ residuals / (len(residuals) - parameters)
