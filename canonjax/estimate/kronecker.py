"""Axes in which `Slots.gram(left, right)` is the identity, found without building that matrix.

On a full block of free entries it is a Kronecker product, whose factors are inverted apart. Only the Schur complement
of the other entries is dense.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from canonjax.arrays import Array
from canonjax.estimate.objective import divide
from canonjax.forms.slots import Slots
from canonjax.linalg import ridged

_RIDGE = 1e-13


class Whitening(NamedTuple):
    left: Array  # inverse roots, for the block's rows and its columns
    right: Array
    rest: Array  # the same for the other parameters
    left_response: Array  # how the block makes up for a change of those
    right_response: Array


class Partition(NamedTuple):
    """A matrix's parameters, as a full block and the rest."""

    rows: np.ndarray
    columns: np.ndarray
    rest: Slots
    others: np.ndarray  # the rest's places among all the parameters
    order: np.ndarray  # takes the block's parameters and then the rest's to their own order

    def blank(self) -> Whitening:
        (height, width), rows, columns = self.rest.index.shape, len(self.rows), len(self.columns)
        shapes = (rows, rows), (columns, columns), (self.rest.count,) * 2, (rows, height), (width, columns)
        return Whitening(*map(np.zeros, shapes))

    def whitening(self, left: Array, right: Array, extra: Array = 0.0) -> Whitening:
        """`extra` is added to the diagonal of the parameters that were kept `apart`."""
        rows, columns = self.rows, self.columns
        left_root, right_root = inverse_root(left[np.ix_(rows, rows)]), inverse_root(right[np.ix_(columns, columns)])
        left_half, right_half = left_root.T @ left[rows], right_root.T @ right[columns]
        whole = self.rest.gram(left, right) + jnp.diag(jnp.broadcast_to(extra, self.order.shape)[self.others])
        absorbed = self.rest.gram(left_half.T @ left_half, right_half.T @ right_half)
        rest = inverse_root(whole - absorbed, 10 * jnp.diagonal(whole))
        return Whitening(left_root, right_root, rest, left_root @ left_half, (right_root @ right_half).T)

    def move(self, axes: Whitening, v: Array) -> Array:
        """The change of the parameters for a step v along the axes."""
        size = len(self.rows) * len(self.columns)
        rest = axes.rest @ v[size:]
        block = axes.left @ v[:size].reshape(len(self.rows), len(self.columns)) @ axes.right.T
        if self.rest.count:
            block -= axes.left_response @ self.rest.fill(rest) @ axes.right_response
        return jnp.concatenate([block.ravel(), rest])[self.order]

    def solve(self, left: Array, right: Array, target: Array) -> Array:
        """The x of gram(left, right) x = target."""
        move = functools.partial(self.move, self.whitening(left, right))
        return move(*jax.linear_transpose(move, target)(target))


@functools.lru_cache(maxsize=64)
def partition_of(slots: Slots, apart: tuple[int, ...] = ()) -> Partition:
    """With the largest block that one column's pattern gives. It holds no tied parameter, and none of `apart`."""
    alone = np.append(np.bincount(slots.index[slots.free], minlength=slots.count) == 1, False)
    alone[list(apart)] = False
    eligible = alone[slots.index]
    blocks = [(np.flatnonzero(own), np.flatnonzero(eligible[own].all(0))) for own in np.unique(eligible.T, axis=0)]
    rows, columns = max(blocks, key=lambda block: len(block[0]) * len(block[1]))
    inside = slots.index[np.ix_(rows, columns)].ravel()
    others = np.setdiff1d(np.arange(slots.count), inside)
    index = np.where(np.isin(slots.index, others), np.searchsorted(others, slots.index), -1)
    rest = Slots(np.zeros(index.shape), index, tuple(slots.names[i] for i in others))
    return Partition(rows, columns, rest, others, np.argsort(np.concatenate([inside, others])))


def inverse_root(matrix: Array, size: Array | None = None) -> Array:
    """U with U' matrix U = I, after a ridge in proportion to `size`, which is the diagonal unless given."""
    return divide(lax.linalg.cholesky(ridged(matrix, _RIDGE, size)), jnp.eye(len(matrix)), transposed=True)
