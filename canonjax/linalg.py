"""Linear algebra on small matrices. Every trick that depends on the size or the back end lives here."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from canonjax.arrays import Array
from canonjax.devices import platform

# Below these sizes a call into BLAS or LAPACK costs more than the arithmetic, and XLA fuses plain sums instead.
_UNROLLED_INNER = 12
_UNROLLED_VOLUME = 1500
_TILED_SIDE = 4  # but from this size on, its own code for one product of two matrices is quicker on a CPU
_UNROLLED_SWEEP = 4
LARGEST_SWEEP = 64


def mm(*matrices: Array) -> Array:
    """The product of matrices, from the left, over any leading axes."""
    return functools.reduce(_product, matrices)


def _product(a: Array, b: Array) -> Array:
    inner = a.shape[-1]
    small = 0 < inner <= _UNROLLED_INNER and a.shape[-2] * inner * b.shape[-1] <= _UNROLLED_VOLUME
    tiled = a.ndim == b.ndim == 2 and min(*a.shape, *b.shape) >= _TILED_SIDE and platform() == "cpu"
    if small and not tiled:
        return sum_of_outer_products(a, b)
    return jnp.matmul(a, b)


@jax.jit
def sum_of_outer_products(a: Array, b: Array) -> Array:
    terms = (
        lax.slice_in_dim(a, k, k + 1, axis=-1) * lax.slice_in_dim(b, k, k + 1, axis=-2) for k in range(b.shape[-2])
    )
    return functools.reduce(lax.add, terms)


def mv(matrix: Array, vector: Array) -> Array:
    return mm(matrix, vector[..., None])[..., 0]


def sandwich(outer: Array, inner: Array) -> Array:
    return mm(outer, inner, outer.mT)


def inner(a: Array, b: Array) -> Array:
    """The inner products of two stacks of arrays."""
    return a.reshape(len(a), -1) @ b.reshape(len(b), -1).T


def symmetric(matrix: Array) -> Array:
    return (matrix + matrix.mT) / 2


def ridged(matrix: Array, share: float, size: Array | None = None) -> Array:
    """With this share of `size` added to the diagonal, or 1 where that is zero. `size` is the diagonal unless given."""
    size = jnp.diagonal(matrix) if size is None else size
    return matrix + jnp.diag(jnp.where(size > 0, share * size, 1.0))


@jax.jit
def invert_positive(matrix: Array) -> tuple[Array, Array]:
    """The inverse and log-determinant of one symmetric matrix. The latter is not finite unless it is positive."""
    size = len(matrix)
    if size > LARGEST_SWEEP:
        root = jnp.linalg.cholesky(matrix)
        half = lax.linalg.triangular_solve(root, jnp.eye(size), left_side=True, lower=True)
        return half.T @ half, 2 * jnp.log(jnp.diagonal(root)).sum()

    def sweep(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:  # Gauss-Jordan, kept symmetric
        swept, logdet = state
        here = jnp.arange(size) == k
        pivot, column = swept[k, k], jnp.where(here, -1.0, swept[k])
        swept = jnp.where(here[:, None] | here, 0.0, swept) - column[:, None] * column * (1 / pivot)
        return swept, logdet + jnp.log(pivot)

    state = matrix, jnp.zeros(())
    if size > _UNROLLED_SWEEP:
        state = lax.fori_loop(0, size, sweep, state)
    else:
        state = functools.reduce(lambda state, k: sweep(k, state), range(size), state)
    return -state[0], state[1]


def refined(inverse: Array, matrix: Array, right: Array, multiply: Callable = mm) -> Array:
    """inverse @ right, corrected once: alone it errs by the matrix's condition number, in every direction."""
    rough = multiply(inverse, right)
    return rough if len(matrix) == 1 else rough + multiply(inverse, right - multiply(matrix, rough))


@jax.jit
def solve(matrix: Array, right: Array) -> tuple[Array, Array]:
    """The solution and log |det| of one small system, by Gauss-Jordan elimination with partial pivoting."""
    rows = jnp.arange(len(matrix))

    def eliminate(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        table, logdet = state
        best = jnp.argmax(jnp.where(rows >= k, jnp.abs(table[:, k]), -1.0))
        leading = table[best]
        table = jnp.where((rows == best)[:, None], table[k], table)
        scaled = leading / leading[k]
        table = jnp.where((rows == k)[:, None], scaled, table - table[:, k, None] * scaled)
        return table, logdet + jnp.log(jnp.abs(leading[k]))

    table, logdet = lax.fori_loop(0, len(rows), eliminate, (jnp.hstack([matrix, right]), jnp.zeros(())))
    return table[:, len(rows) :], logdet


def one_by_one(function: Callable) -> Callable:
    """Under vmap on a CPU, loop over the batch. For work that calls LAPACK, and is not differentiated.

    Batched LAPACK calls wait for XLA's thread pool, which deadlocks once every thread of the pool is in such a call.
    """

    @functools.wraps(function)
    def chosen(*arguments: Any) -> Any:
        return (jax.custom_batching.sequential_vmap(function) if platform() == "cpu" else function)(*arguments)

    return chosen


def stein(A: Array, C: Array, terms: int | None = None) -> Array:
    """X = A X A' + C, by doubling: the sum of A^k C A'^k. NaN unless A is stable.

    With `terms`, the sum stops at the next power of two, whatever A is.
    """
    if terms is not None:
        return lax.fori_loop(0, (terms - 1).bit_length(), lambda _, pair: _double(*pair), (A, C))[1]
    return _implicitly(_stein_limit, A, C)


def marginal_stein(A: Array, C: Array) -> Array:
    """For an A with modes on the unit circle, or by rounding past it: it is shrunk as little as lets the sum end."""

    def shrunk_limit(A: Array, C: Array) -> Array:
        return lax.while_loop(
            lambda state: (state[0] < 1e-2) & jnp.isnan(state[1]).any(),
            lambda state: (100 * state[0], _stein_limit(A * (1 - state[0]), C)),
            (1e-15, jnp.full_like(C, jnp.nan)),
        )[1]

    return _implicitly(shrunk_limit, A, C)


def _implicitly(limit: Callable, A: Array, C: Array) -> Array:
    return lax.custom_linear_solve(
        lambda X: X - sandwich(A, X), C, lambda _, b: limit(A, b), lambda _, b: limit(A.T, b)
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


def long_recurrence(A: Array, first: Array, drive: Array) -> Array:
    """The same for one vector, without the last row, from the leading columns of `drive`: a CPU then copies neither.

    A step costs an accelerator microseconds, so there the blocks of a record go side by side.
    """
    if platform() == "cpu":
        return lax.scan(lambda x, push: (mv(A, x) + push[: len(A)], x), first, drive)[1]
    return recurrence_in_blocks(A, first[None], drive[:-1, None, : len(A)])[:, 0]


def recurrence_in_blocks(A: Array, first: Array, drive: Array) -> Array:
    size = math.isqrt(len(drive)) + 1
    blocks = jnp.pad(drive, [(0, size * size - len(drive))] + [(0, 0)] * first.ndim).reshape(size, size, *first.shape)
    blocks = blocks.swapaxes(0, 1)
    from_rest = lax.scan(lambda x, push: (mm(x, A.T) + push, None), jnp.zeros_like(blocks[0]), blocks)[0]
    firsts = recurrence(powers(A, size + 1)[-1], first, from_rest[:-1])
    return recurrence(A, firsts, blocks[:-1]).swapaxes(0, 1).reshape(-1, *first.shape)[: len(drive) + 1]


def powers(A: Array, count: int, rows: Array | None = None) -> Array:
    """`rows` times I, A, ..., A^(count - 1). One product at a time: squaring loses digits where poles cluster."""
    first = jnp.eye(len(A)) if rows is None else rows
    return lax.scan(lambda power, _: (mm(power, A), power), first, length=count)[1]


def persistence(power: Array) -> Array:
    """About the squared spectral radius of a high power of a matrix, whatever the units of the states."""
    return jnp.abs(power * power.T).sum()
