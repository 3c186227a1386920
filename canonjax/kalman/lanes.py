"""The covariance recursion of a small system, run over many blocks of a record side by side.

One step is too little work to pay for a turn of XLA's loop. The filter forgets its start, so each block can find its
own from the samples just before it. That is checked, and the plain scan runs where it fails.
"""

import jax
import jax.numpy as jnp
from jax import lax

from canonjax.arrays import Array
from canonjax.kalman.scan import SEQUENTIAL
from canonjax.kalman.system import Gain, System, predict

_BLOCK = 128
_RUN_UP = 48


def _gains(system: System, P0: Array, seen: Array) -> Gain:
    blocks = seen.reshape(-1, _BLOCK, seen.shape[1])
    steps = jnp.concatenate([jnp.roll(blocks, 1, axis=0)[:, -_RUN_UP:], blocks], axis=1).swapaxes(0, 1)
    first_block = (jnp.arange(len(blocks)) == 0)[:, None, None]

    def step(P: Array, now: tuple[Array, Array]) -> tuple[Array, Gain]:
        seen_now, running_up = now
        gains, P = jax.vmap(predict, (None, 0, 0))(system, P, seen_now)
        return jnp.where(running_up & first_block, P0, P), gains

    guesses = jnp.broadcast_to(P0, (len(blocks), *P0.shape))
    ends, gains = lax.scan(step, guesses, (steps, jnp.arange(len(steps)) < _RUN_UP))
    scale = jnp.sqrt(jnp.abs(jnp.diagonal(ends[:-1], axis1=1, axis2=2)))
    joined = jnp.all(jnp.abs(gains.P[_RUN_UP, 1:] - ends[:-1]) <= 1e-12 * scale[:, None] * scale[..., None])

    def in_order() -> Gain:
        return Gain(*(part[_RUN_UP:].swapaxes(0, 1).reshape(len(seen), *part.shape[2:]) for part in gains))

    return lax.cond(joined, in_order, lambda: SEQUENTIAL.gains(system, P0, seen))


LANES = SEQUENTIAL._replace(gains=_gains)
