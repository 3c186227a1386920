"""Matrix products inside a kernel, with rows padded to whole vector registers."""

import functools
import operator
from collections.abc import Sequence

import jax.numpy as jnp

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
        for sign, factors in ((1, added), (-1, taken)):
            if factors:
                total += sign * product(factors[0][rows], *factors[1:])
        return total

    height = BAND if len(base) <= _LONGEST_SIDE else len(base)
    return symmetric(jnp.concatenate([band(rows) for rows in _bands(len(base), height)]))


def _padded_product(a: Array, b: Array) -> Array:
    """Both `a` and the result may have spare columns."""
    a, width = a[:, : len(b)], b.shape[1]
    if width > _LONGEST_SIDE or min(a.shape) > _LONGEST_SIDE:
        return kernel.product(a, b)
    if width > 12 and width % 4:
        b = jnp.pad(b, ((0, 0), (0, -width % 8)))

    def band(rows: slice) -> Array:
        terms = (kernel.product(a[rows, inner], b[inner]) for inner in _bands(len(b), _LONGEST_SIDE))
        return functools.reduce(operator.add, terms)

    return jnp.concatenate([band(rows) for rows in _bands(len(a), _LONGEST_SIDE)])


def _bands(size: int, height: int) -> list[slice]:
    return [slice(first, first + height) for first in range(0, size, height)]
