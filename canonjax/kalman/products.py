"""Matrix arithmetic in the shapes for which XLA writes fast code inside a kernel."""

import functools
import operator
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from canonjax.arrays import Array
from canonjax.linalg import sum_of_outer_products, symmetric

# XLA writes its own code for a product with no side over the first size, and rows or columns within the second.
LONGEST_SIDE, _NARROW = 128, 32
_BAND = 24  # rows at a time of any other
_TILE = 8  # that code is two to ten times slower on sides that are no multiple of this
_MOST_SUMMED, _MOST_TERMS = 640, 64  # the entries and rows of a right factor, up to which outer products are quicker


def product(*matrices: Array) -> Array:
    """The product of 2-D matrices, from the left."""
    return functools.reduce(_product, matrices)[:, : matrices[-1].shape[1]]


def symmetric_sum(base: Array, added: Sequence[Array] = (), taken: Sequence[Array] = ()) -> Array:
    """The symmetric part of base + product(*added) - product(*taken).

    Mirroring one triangle would be quicker, but loses as many more digits as the basis is ill-conditioned.
    """
    total = base + product(*added) if added else base
    return _unfused(symmetric, total - product(*taken) if taken else total)


def times(matrix: Array) -> Callable[[Array], Array]:
    """The map from v to v @ matrix, for use in a loop. XLA takes columns past a multiple of eight one by one."""
    width, transposed = matrix.shape[1], formed(matrix.T)
    padded = formed(jnp.pad(matrix, ((0, 0), (0, -width % _TILE if width > 4 else 0))))
    return lambda vector: (vector @ padded)[:width] if vector.ndim == 1 else product(transposed, vector)


def onto(vector: Array, matrix: Array) -> Array:
    """vector @ matrix. Here and in `times` there may be a vector in each column."""
    return vector @ matrix if vector.ndim == 1 else product(matrix.T, vector)


def formed(array: Array) -> Array:
    """Without this XLA folds a transpose into a product, which is far slower, and slices a constant at every turn."""
    return lax.optimization_barrier(array)


def _product(a: Array, b: Array) -> Array:
    """Both `a` and the result may have spare columns, which fill out a tile."""
    a = a[:, : len(b)]
    if b.size <= _MOST_SUMMED and len(b) <= _MOST_TERMS:
        return formed(sum_of_outer_products(formed(a), formed(b)))
    if b.shape[1] > LONGEST_SIDE or min(a.shape) > LONGEST_SIDE:
        return formed(a) @ formed(b)

    def band(rows: slice) -> Array:
        terms = (_in_tiles(a[rows, inner]) @ _in_tiles(b[inner]) for inner in _bands(len(b), LONGEST_SIDE))
        return functools.reduce(operator.add, terms)

    height = _BAND if b.shape[1] > _NARROW else LONGEST_SIDE
    return jnp.concatenate([band(rows) for rows in _bands(len(a), height)])[: len(a)]


def _bands(size: int, height: int) -> list[slice]:
    return [slice(first, first + height) for first in range(0, size, height)]


def _in_tiles(matrix: Array) -> Array:
    return formed(jnp.pad(matrix, [(0, -side % _TILE if side > _TILE else 0) for side in matrix.shape]))


def _unfused(function: Callable, *arrays: Array) -> Array:
    """Worked out once, on its own, and in these shapes. The mark changes no result."""
    return set_xla_metadata(jax.jit(function)(*arrays), inlineable="false")
