"""Linear algebra on small matrices. Every trick that depends on the size or the back end lives here."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular

from canonjax.arrays import Array

# Below these sizes a call into BLAS or LAPACK costs more than the arithmetic, and XLA fuses plain sums instead.
_UNROLLED_INNER = 12
_UNROLLED_VOLUME = 1500
_UNROLLED_INVERSE = 6


def mm(*matrices: Array) -> Array:
    """The product of matrices, from the left, over any leading axes."""
    return functools.reduce(_product, matrices)


def _product(a: Array, b: Array) -> Array:
    inner = a.shape[-1]
    if 0 < inner <= _UNROLLED_INNER and a.shape[-2] * inner * b.shape[-1] <= _UNROLLED_VOLUME:
        return _sum_of_outer_products(a, b)
    return jnp.matmul(a, b)


@jax.jit
def _sum_of_outer_products(a: Array, b: Array) -> Array:
    terms = (
        lax.slice_in_dim(a, k, k + 1, axis=-1) * lax.slice_in_dim(b, k, k + 1, axis=-2) for k in range(b.shape[-2])
    )
    return functools.reduce(lax.add, terms)


def mv(matrix: Array, vector: Array) -> Array:
    return mm(matrix, vector[..., None])[..., 0]


def sandwich(outer: Array, inner: Array) -> Array:
    return mm(outer, inner, outer.mT)


def symmetric(matrix: Array) -> Array:
    return (matrix + matrix.mT) / 2


@jax.jit
def invert_positive(matrix: Array) -> tuple[Array, Array]:
    """The inverse and log-determinant of one symmetric matrix. The latter is not finite unless it is positive."""
    size = len(matrix)
    if size > _UNROLLED_INVERSE:
        root = jnp.linalg.cholesky(matrix)
        half = solve_triangular(root, jnp.eye(size), lower=True)
        return half.T @ half, 2 * jnp.log(jnp.diagonal(root)).sum()
    logdet = 0.0
    for k in range(size):  # Gauss-Jordan elimination, as symmetric sweeps
        here = jnp.arange(size) == k
        pivot, column = matrix[k, k], jnp.where(here, -1.0, matrix[k])
        matrix = jnp.where(here[:, None] | here, 0.0, matrix) - column[:, None] * column / pivot
        logdet += jnp.log(pivot)
    return -matrix, logdet


def stein(A: Array, C: Array, terms: int | None = None) -> Array:
    """X = A X A' + C, by doubling: the sum of A^k C A'^k. NaN unless A is stable.

    With `terms`, the sum stops at the next power of two, whatever A is.
    """
    if terms is not None:
        return lax.fori_loop(0, (terms - 1).bit_length(), lambda _, pair: _double(*pair), (A, C))[1]
    return lax.custom_linear_solve(
        lambda X: X - sandwich(A, X), C, lambda _, b: _stein_limit(A, b), lambda _, b: _stein_limit(A.T, b)
    )


def _double(power: Array, total: Array) -> tuple[Array, Array]:
    return mm(power, power), total + sandwich(power, total)


def _stein_limit(A: Array, C: Array) -> Array:
    def lingers(power: Array) -> Array:
        return jnp.abs(power).max() > 1e-20  # leaves room for states in very different units

    _, power, total = lax.while_loop(
        lambda state: (state[0] < 56) & lingers(state[1]), lambda state: (state[0] + 1, *_double(*state[1:])), (0, A, C)
    )
    return jnp.where(lingers(power) | ~jnp.isfinite(power).all(), jnp.nan, total)


def recurrence(A: Array, first: Array, drive: Array) -> Array:
    """The rows x[0] = first, x[k + 1] = x[k] A' + drive[k], stacked: one more than `drive` has."""
    last, states = lax.scan(lambda x, push: (mm(x, A.T) + push, x), first, drive)
    return jnp.concatenate([states, last[None]])


def powers(A: Array, count: int) -> Array:
    """I, A, ..., A^(count - 1), one product at a time: repeated squaring loses digits where poles cluster."""
    return lax.scan(lambda power, _: (mm(power, A), power), jnp.eye(len(A)), length=count)[1]


def persistence(power: Array) -> Array:
    """About the squared spectral radius of a high power of a matrix, whatever the units of the states."""
    return jnp.abs(power * power.T).sum()
