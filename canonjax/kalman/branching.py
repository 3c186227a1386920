"""A condition whose costly branch is skipped under vmap too, unless some member of the batch needs it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap

from canonjax.arrays import Array


def seldom(needed: Array, costly: Callable[[], Any], usual: Any) -> Any:
    """`costly()` if it is needed, else `usual`."""

    def chosen() -> Any:
        return jax.tree.map(lambda rare, plain: jnp.where(needed, rare, plain), costly(), usual)

    return lax.cond(_in_any(needed), chosen, lambda: usual)


@custom_vmap
def _in_any(flag: Array) -> Array:
    return flag


@_in_any.def_vmap
def _across_batch(_size: int, _batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return _in_any(flags.any()), False
