"""How a function of one system and one record goes over many, under vmap."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap, sequential_vmap

from canonjax.kalman.passes import FEWEST_IN_LANES
from canonjax.kalman.segment import Segment
from canonjax.kalman.system import System

OfRecord = Callable[[System, Segment], Any]


def each_record(one_record: OfRecord, system: System, data: Segment) -> Any:
    """Over a stack, whose `seen` and `length` lack the leading axis where the records are known to share them."""
    if len(data.y) == 1:  # one record needs no batch axis, which slows small loops
        return jax.tree.map(lambda part: part[None], one_record(system, data.only()))
    axes = Segment(0, 0, 0 if data.seen.ndim == 3 else None, 0 if data.length.ndim else None)
    return jax.vmap(one_record, (None, axes))(system, data)


def sharing_gains(passes: OfRecord) -> OfRecord:
    """Under vmap, records of one system that have the same gaps go in lanes, and all others one at a time."""
    function = custom_vmap(passes)

    @function.def_vmap
    def for_batch(size: int, batched: list, system: System, data: Segment) -> tuple:
        def apart(system: System, data: Segment) -> Any:
            axes = jax.tree.map(lambda has_axis: 0 if has_axis else None, tuple(batched))
            return jax.vmap(sequential_vmap(passes), axes)(system, data)

        def in_lanes(system: System, data: Segment) -> Any:
            y, u = (jnp.moveaxis(jnp.broadcast_to(part, (size, *part.shape[-2:])), 0, -1) for part in data[:2])
            return passes(system, Segment(y, u, data.seen[0] if batched[1].seen else data.seen, data.length))

        def either(system: System, data: Segment) -> Any:
            return lax.cond((data.seen == data.seen[0]).all(), in_lanes, apart, system, data)

        if size < FEWEST_IN_LANES or any(jax.tree.leaves(batched[0])) or batched[1].length:
            found = apart(system, data)
        else:
            found = sequential_vmap(either if batched[1].seen else in_lanes)(system, data)
        return found, jax.tree.map(lambda _: True, found)

    return function
