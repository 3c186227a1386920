"""What the forward and the backward pass share. Each takes a piece of a record, where it can as one kernel.

Each turn of a pass works out the covariances at a sample, and then moves the mean through every sample that shares
them: that one alone, or all up to the next gap once they have settled. Vectors are returned in a row for each sample,
and matrices in a slot for each turn. A row's last entry is its slot, and a pass stops early when its slots are full.

Records with the same gaps share all the covariances, so they may go side by side in lanes. Every vector, row and
log-likelihood then has one more axis, the last, which fills the vector registers however few the states are.

A pass's small arguments and results travel packed in one vector, as each array in a call costs microseconds.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from canonjax.arrays import Array, namespace
from canonjax.kalman.kernel import FEW_STATES, after, kernel
from canonjax.kalman.products import product
from canonjax.kalman.system import System

LONGEST_PIECE = 4096
FEWEST_IN_LANES = 4


class Kind(NamedTuple):
    """What a pass is compiled for."""

    n: int
    m: int
    r: int
    wide: bool  # see `wide.is_wide`
    doubtful: bool  # whether a `Doubt` is carried
    lanes: tuple[int, ...] = ()  # the shape of the records side by side: one number, or none for a record alone


class State(NamedTuple):
    """Of a pass's loop. Where nothing is wanted, it has no rows and no slots."""

    progress: Any
    slot: Any = 0
    rows: Array = None
    slots: Array = None

    def has_room(self) -> Any:
        return self.slots is None or self.slot < len(self.slots)

    def turned(self, progress: Any, rows: Array, matrices: Sequence[Array]) -> State:
        """After a turn that leaves these rows, and these matrices in its slot."""
        slots = None if self.slots is None else with_entries(self.slots, after(rows, self.slot), matrices)
        return State(progress, self.slot + 1, rows, slots)


def with_entries(table: Array, k: Array, parts: Sequence[Any]) -> Array:
    """The table with these arrays' entries laid end to end in its row k."""
    column = 0
    for part in parts:
        table = lax.dynamic_update_slice(table, part.reshape(1, -1), (k, column), allow_negative_indices=False)
        column += part.size
    return table


def with_row(rows: Array, k: Array, parts: Sequence[Any]) -> Array:
    """The rows with these vectors, and numbers that the lanes share, end to end in row k."""
    parts = [part if jnp.ndim(part) else jnp.full((1, *rows.shape[2:]), part, float) for part in parts]
    return lax.dynamic_update_index_in_dim(rows, jnp.concatenate(parts), k, 0, allow_negative_indices=False)


def shared(vector: Array) -> Array:
    """Of a vector that is the same in every lane."""
    return vector if vector.ndim == 1 else vector[:, 0]


def as_kernel(function: Callable, kind: Kind, squares_outputs: bool) -> Callable:
    """A wide system's outputs do not count to its size, unless the function multiplies m x m matrices."""
    return kernel(function, kind.n, kind.n if kind.wide and kind.n <= FEW_STATES and not squares_outputs else kind.m)


def unpacked_system(vector: Array, kind: Kind) -> tuple[System, Array]:
    """From packed [theta, noise, whatever follows]."""
    n, m, r = kind.n, kind.m, kind.r
    theta, noise, rest = unpacked(vector, (n + m, n + r), (n + m, n + m))
    return System(theta, noise, np.zeros(n), None, None), rest


def transition(system: System, Kt: Array) -> Array:
    """A = F - K H."""
    return system.F - product(Kt.T, system.H)


def packed(*parts: Any) -> Array:
    leaves = jax.tree.leaves(parts)
    return namespace(leaves).concatenate(leaves, axis=None, dtype=float)


def unpacked(vector: Array, *shapes: tuple[int, ...]) -> list[Array]:
    """The arrays of these shapes at the vector's beginning, and last what is left of it."""
    *parts, rest = namespace(vector).split(vector, np.cumsum([math.prod(shape) for shape in shapes]))
    return [*(part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)), rest]
