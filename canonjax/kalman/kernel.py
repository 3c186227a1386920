"""Loops that XLA compiles for a CPU as one piece of machine code, so that their operations cost no dispatch."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from canonjax.arrays import Array
from canonjax.devices import platform
from canonjax.kalman.products import LONGEST_SIDE

# `invert_positive` may call LAPACK for more, which cannot be done from inside a kernel.
_MOST_OUTPUTS = 64


def kernel(function: Callable, states: int, outputs: int) -> Callable:
    """The function, marked as one kernel if the system is small enough to gain. The mark changes no result.

    Only for use under `small_jit`: by default XLA hands products to a library, which a kernel cannot call.
    """
    whole = states + outputs <= LONGEST_SIDE and outputs <= _MOST_OUTPUTS

    @functools.wraps(function)
    def marked(*arguments: Any) -> Any:
        if not whole or platform() != "cpu":
            return function(*arguments)
        # XLA gives this mark to small loops itself. Without it, each operation of each turn is dispatched alone.
        return set_xla_metadata(jax.jit(function)(*arguments), xla_cpu_small_call="true", inlineable="false")

    return marked


def row(stack: Array, k: Array) -> Array:
    return lax.dynamic_index_in_dim(stack, k, keepdims=False, allow_negative_indices=False)
