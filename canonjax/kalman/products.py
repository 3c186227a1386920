"""Matrix products inside a kernel, with rows padded to whole vector registers."""

import functools
import operator
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.experimental.xla_metadata import set_xla_metadata

from canonjax.arrays import Array
from canonjax.kalman import kernel
from canonjax.linalg import symmetric

# XLA writes fast code of its own for a product with no side over the first size, and rows or columns within the second.
_LONGEST_SIDE = 128
BAND = 32


def product(*matrices: Array) -> Array:
    """The product of 2-D matrices, from the left."""
    return functools.reduce(_padded_product, matrices)[:, : matrices[-1].shape[1]]


def symmetric_sum(base: Array, added: Sequence[Array] = (), taken: Sequence[Array] = ()) -> Array:
    """The symmetric part of base + product(*added) - product(*taken), worked out a band of rows at a time.

    Mirroring one triangle would be quicker, but loses as many more digits as the basis is ill-conditioned.
    """

    def band(rows: slice) -> Array:
        total = base[rows]
        for combine, factors in ((jnp.add, added), (jnp.subtract, taken)):
            if factors:
                total = entrywise(combine, total, product(factors[0][rows], *factors[1:]))
        return total

    height = BAND if len(base) <= _LONGEST_SIDE else len(base)
    return _unfused(symmetric, jnp.concatenate([band(rows) for rows in _bands(len(base), height)]))


def entrywise(function: Callable, *matrices: Array) -> Array:
    """The function of matrices of one shape. XLA takes short rows entry by entry, so these are laid end to end."""
    if _is_padded(matrices[0].shape[1]) or matrices[0].shape[1] > BAND or matrices[0].size < 32:
        return function(*matrices)
    return _unfused(function, *map(jnp.ravel, matrices)).reshape(matrices[0].shape)


def _unfused(function: Callable, *arrays: Array) -> Array:
    """Worked out once, on its own, and in these shapes. The mark changes no result."""
    return set_xla_metadata(jax.jit(lambda *arrays: function(*arrays))(*arrays), inlineable="false")


def _is_padded(width: int) -> bool:
    return width > 12 and width % 4 > 0


def _padded_product(a: Array, b: Array) -> Array:
    """Both `a` and the result may have spare columns."""
    a, width = a[:, : len(b)], b.shape[1]
    if width > _LONGEST_SIDE or min(a.shape) > _LONGEST_SIDE:
        return kernel.product(a, b)
    if _is_padded(width):
        b = jnp.pad(b, ((0, 0), (0, -width % 8)))

    def band(rows: slice) -> Array:
        terms = (kernel.product(a[rows, inner], b[inner]) for inner in _bands(len(b), _LONGEST_SIDE))
        return functools.reduce(operator.add, terms)

    return jnp.concatenate([band(rows) for rows in _bands(len(a), _LONGEST_SIDE)])


def _bands(size: int, height: int) -> list[slice]:
    return [slice(first, first + height) for first in range(0, size, height)]
