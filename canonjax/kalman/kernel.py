"""Loops that XLA compiles for a CPU as one piece of machine code, so that their operations cost no dispatch."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from canonjax.arrays import Array
from canonjax.devices import platform
from canonjax.kalman.products import LONGEST_SIDE, formed
from canonjax.linalg import LARGEST_SWEEP

FEW_STATES = 32
_LARGEST_GUEST = 25  # states and outputs


def kernel(function: Callable, states: int, outputs: int) -> Callable:
    """The function, marked as one kernel if the system is small enough to gain. The mark changes no result.

    XLA's defaults would hand its products to a library, so outside `small_jit` use `guest_kernel`. The function must
    use every argument.
    """
    whole = states + outputs <= LONGEST_SIDE and outputs <= LARGEST_SWEEP  # past that it would call LAPACK

    @functools.wraps(function)
    def marked(*arguments: Any) -> Any:
        if not whole or platform() != "cpu":
            return function(*arguments)
        # XLA gives this mark to small loops itself. Without it, each operation of each turn is dispatched alone.
        return set_xla_metadata(jax.jit(function)(*arguments), xla_cpu_small_call="true", inlineable="false")

    return marked


def guest_kernel(function: Callable, states: int, outputs: int) -> Callable:
    """The same inside the user's own jit, for a system so small that its products are plain sums.

    With several devices XLA may put their exchanges in it, which fails.
    """
    if states + outputs > _LARGEST_GUEST or jax.device_count() > 1:
        return function
    # XLA would move a constant argument inside, and then stop at the unused parameter.
    return lambda *arguments: kernel(function, 0, 0)(*lax.optimization_barrier(arguments))


def after(table: Array, k: Array) -> Array:
    """k, made to wait for the table. XLA splits up a kernel whose loop could use two large tables at once."""
    return k + (table.ravel()[0] > jnp.inf)


def row(stack: Array, k: Array) -> Array:
    return lax.dynamic_index_in_dim(stack, k, keepdims=False, allow_negative_indices=False)


def copied_row(table: Array, k: Array) -> Array:
    """So that a kernel reads the table in one place, and not once for each use of the row: see `after`."""
    return formed(row(table, k))
