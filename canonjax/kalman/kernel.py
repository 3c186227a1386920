"""Loops that XLA compiles for a CPU as one piece of machine code, so that their operations cost no dispatch."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from canonjax.arrays import Array
from canonjax.compiling import small_jit
from canonjax.devices import platform
from canonjax.linalg import symmetric

# XLA writes fast code of its own for a product with no side over the first size, and rows or columns within the second.
_LONGEST_SIDE = 128
_BAND = 32
# `invert_positive` may call LAPACK for more, which cannot be done from inside a kernel.
_MOST_OUTPUTS = 64


def kernel(function: Callable, states: int, outputs: int) -> Callable:
    """The jitted function, marked as one kernel if the system is small enough to gain. The mark changes no result."""
    whole = states + outputs <= _LONGEST_SIDE and outputs <= _MOST_OUTPUTS

    @functools.wraps(function)
    def marked(*arguments: Any) -> Any:
        if not whole or platform() != "cpu":
            return function(*arguments)
        # XLA gives this mark to small loops itself. Without it, each operation of each turn is dispatched alone.
        return set_xla_metadata(jax.jit(function)(*arguments), xla_cpu_small_call="true", inlineable="false")

    return small_jit(marked)


def product(*matrices: Array) -> Array:
    """The product of 2-D matrices from the left, in the shapes that are fast inside a kernel."""
    return functools.reduce(_product, matrices)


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

    height = _BAND if len(base) <= _LONGEST_SIDE else len(base)
    return symmetric(jnp.concatenate([band(slice(first, first + height)) for first in range(0, len(base), height)]))


def times(matrix: Array) -> Callable[[Array], Array]:
    """The map from v to v @ matrix, for use in a loop. XLA takes columns past a multiple of eight one by one."""
    width = matrix.shape[1]
    padded = lax.optimization_barrier(jnp.pad(matrix, ((0, 0), (0, -width % 8 if width > 4 else 0))))
    return lambda vector: (vector @ padded)[:width]


def row(stack: Array, k: Array) -> Array:
    return lax.dynamic_index_in_dim(stack, k, keepdims=False, allow_negative_indices=False)


def with_rows(stacks: tuple[Array, ...], k: Array, values: Sequence[Array]) -> tuple[Array, ...]:
    """The stacks with a value written into row k of each."""
    return tuple(
        lax.dynamic_update_index_in_dim(stack, value, k, 0, allow_negative_indices=False)
        for stack, value in zip(stacks, values, strict=True)
    )


def _product(a: Array, b: Array) -> Array:
    a, b = lax.optimization_barrier((a, b))  # or XLA folds transposes into the product, which is then far slower
    if min(len(a), b.shape[1]) <= _BAND or max(*a.shape, *b.shape) > _LONGEST_SIDE:
        return a @ b
    return jnp.concatenate([a[first : first + _BAND] @ b for first in range(0, len(a), _BAND)])
