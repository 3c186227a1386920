"""Matrix arithmetic in the shapes for which XLA writes fast code inside a kernel."""

import functools
import operator
from collections.abc import Callable, Sequence
from contextvars import ContextVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from canonjax.arrays import Array
from canonjax.linalg import symmetric

# XLA writes fast code of its own for a product with no side over the first size, and rows or columns within the second.
LONGEST_SIDE = 128
BAND = 32
# By default XLA hands a product to a library, and a sum of more terms than this. A kernel can call neither.
MOST_TERMS = 4095
as_sums: ContextVar[bool] = ContextVar("as_sums", default=False)  # whether products are to be written as smaller sums


def product(*matrices: Array) -> Array:
    """The product of 2-D matrices, from the left."""
    return functools.reduce(_summed_product if as_sums.get() else _padded_product, matrices)[:, : matrices[-1].shape[1]]


def symmetric_sum(base: Array, added: Sequence[Array] = (), taken: Sequence[Array] = ()) -> Array:
    """The symmetric part of base + product(*added) - product(*taken), worked out a band of rows at a time.

    Mirroring one triangle would be quicker, but loses as many more digits as the basis is ill-conditioned.
    """

    def combined(base: Array, *terms: Array) -> Array:
        total = base + terms[0] if added else base
        return total - terms[-1] if taken else total

    def band(rows: slice) -> Array:
        terms = [product(factors[0][rows], *factors[1:]) for factors in (added, taken) if factors]
        return entrywise(combined, base[rows], *terms)

    height = BAND if len(base) <= LONGEST_SIDE else len(base)
    return _unfused(symmetric, jnp.concatenate([band(rows) for rows in _bands(len(base), height)]))


def times(matrix: Array) -> Callable[[Array], Array]:
    """The map from v to v @ matrix, for use in a loop. XLA takes columns past a multiple of eight one by one."""
    width, transposed = matrix.shape[1], _formed(matrix.T)
    padded = _formed(jnp.pad(matrix, ((0, 0), (0, -width % 8 if width > 4 else 0))))
    return lambda vector: (vector @ padded)[:width] if vector.ndim == 1 else product(transposed, vector)


def onto(vector: Array, matrix: Array) -> Array:
    """vector @ matrix. Here and in `times` there may be a vector in each column."""
    return vector @ matrix if vector.ndim == 1 else product(matrix.T, vector)


def entrywise(function: Callable, *matrices: Array) -> Array:
    """The function of matrices of one shape. XLA takes short rows entry by entry, so these are laid end to end."""
    shape = matrices[0].shape
    if _is_padded(shape[1]) or not 5 < shape[1] <= BAND:
        return function(*matrices)
    return _unfused(function, *(_formed(matrix.ravel()) for matrix in matrices)).reshape(shape)


def _padded_product(a: Array, b: Array) -> Array:
    """Both `a` and the result may have spare columns, which fill out a vector register."""
    a, width = a[:, : len(b)], b.shape[1]
    if width > LONGEST_SIDE or min(a.shape) > LONGEST_SIDE:
        return _formed(a) @ _formed(b)
    if _is_padded(width):
        b = jnp.pad(b, ((0, 0), (0, -width % 8)))

    def band(rows: slice) -> Array:
        terms = (_formed(a[rows, inner]) @ _formed(b[inner]) for inner in _bands(len(b), LONGEST_SIDE))
        return functools.reduce(operator.add, terms)

    return jnp.concatenate([band(rows) for rows in _bands(len(a), BAND if width > BAND else LONGEST_SIDE)])


def _summed_product(a: Array, b: Array) -> Array:
    a, b = _formed(a), _formed(b)
    return _formed(jnp.concatenate([(a[rows, :, None] * b).sum(1) for rows in _bands(len(a), MOST_TERMS // b.size)]))


def _is_padded(width: int) -> bool:
    return width > 12 and width % 4 > 0


def _bands(size: int, height: int) -> list[slice]:
    return [slice(first, first + height) for first in range(0, size, height)]


def _formed(array: Array) -> Array:
    """Without this XLA folds a transpose into a product, which is far slower, and slices a constant at every turn."""
    return lax.optimization_barrier(array)


def _unfused(function: Callable, *arrays: Array) -> Array:
    """Worked out once, on its own, and in these shapes. The mark changes no result."""
    return set_xla_metadata(jax.jit(function)(*arrays), inlineable="false")
