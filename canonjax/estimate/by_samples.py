"""The information matrix for a method's steps, summed sample by sample inside compiled code."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from canonjax.arrays import Array
from canonjax.estimate.tangent_filter import Tangents, block_length, through_block
from canonjax.estimate.wide_sensitivity import WIDE_BLOCK, WideDirections, WideTangents, through_wide_block
from canonjax.kalman.system import System

_STILL = 1e-8  # a step needs fewer digits than error bars


class Rows(NamedTuple):
    """Records end to end, with spare rows after them."""

    z: Array
    edges: Array  # where each begins, and where the last ends


def information_along(system: System, directions: System, steady_P: Array, rows: Rows, wide: bool) -> Array:
    """The first state's covariance moves only where the system has a P0. For `wide` see `wide_sensitivity`."""
    (count, n), m = directions.x0.shape, len(system.H)
    P0 = (steady_P if system.P0 is None else system.P0) + (0.0 if system.widening is None else system.widening)
    directions = directions._replace(P0=jnp.zeros((count, n, n))) if system.P0 is None else directions
    first: Any = Tangents(system.x0[None], P0, directions.x0[:, None], directions.P0)
    size = block_length(count, 1, m)
    if wide:
        moves = WideDirections.of(directions)
        size, first = WIDE_BLOCK, WideTangents(system.x0, P0, moves.x0, moves.P0)

    def through(tangents: Any, z: Array, length: Array) -> tuple[Any, Any]:
        if wide:
            return through_wide_block(system, moves, tangents, z, length, np.False_)
        return through_block(system, directions, tangents, z[:, None], length[None], np.False_, _STILL)

    def add_record(i: Array, total: Array) -> Array:
        def add_block(now: tuple[Array, Any, Array]) -> tuple[Array, Any, Array]:
            k, tangents, total = now
            z = jnp.take(rows.z, k + np.arange(size), 0, mode="clip")
            tangents, (information, *_) = through(tangents, z, jnp.minimum(rows.edges[i + 1] - k, size))
            return k + size, tangents, total + information

        return lax.while_loop(lambda now: now[0] < rows.edges[i + 1], add_block, (rows.edges[i], first, total))[2]

    return lax.fori_loop(0, len(rows.edges) - 1, add_record, jnp.zeros((count, count)))
