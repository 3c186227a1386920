"""Sums of the predictor's signals s, weighted by the powers of its A: all that the information needs of the records."""

from typing import NamedTuple

import jax.numpy as jnp

from canonjax.arrays import Array
from canonjax.kalman.estep.strides import backwards
from canonjax.kalman.lags import LagSums, Padded, lag_sums
from canonjax.linalg import mm, powers, symmetric


class PowerSums(NamedTuple):
    square: Array  # of s[k] s[k]'
    lagged: Array  # (n, q, n, q): of the Kronecker product of A^d and s[k + d + 1] s[k]'
    head: Array  # (records, q, n, n): of s[d] A^d
    tail: Array  # the same, with d counted from each record's end


def power_sums(A: Array, signals: LagSums | Padded) -> PowerSums:
    """Lag sums give them as far as their lags go, and whole records exactly."""
    if isinstance(signals, Padded):
        return _block_by_block(A, signals)
    return _from_lags(powers(A, signals.head.shape[1]), signals)


def _from_lags(A_powers: Array, signals: LagSums) -> PowerSums:
    lagged = jnp.tensordot(A_powers, signals.sums[1:], (0, 0)).transpose(0, 2, 1, 3)
    head, tail = (jnp.tensordot(end, A_powers, (1, 0)) for end in (signals.head, signals.tail))
    return PowerSums(symmetric(signals.sums[0]), lagged, head, tail)


def _block_by_block(A: Array, signals: Padded) -> PowerSums:
    """Each block counts as a record. A pair of samples in different blocks joins one's tail to the later ones' head."""
    (records, N, q), n = signals.z.shape, len(A)
    size = 1 << min((records * N * n).bit_length() // 2, (N - 1).bit_length())
    count, A_powers = -(-N // size), powers(A, size)

    def in_blocks(z: Array) -> Array:
        return jnp.pad(z, ((0, 0), (0, -N % size), (0, 0))).reshape(-1, size, q)

    def from_each_block_on(own: Array) -> Array:
        own = own.reshape(records, count, -1, n).swapaxes(0, 1).reshape(count, -1, n)
        return backwards(mm(A_powers[-1], A).T, own[-1], own[:-1]).reshape(count, records, q, n, n)

    blocks = in_blocks(signals.z)
    within = _from_lags(A_powers, LagSums(lag_sums(blocks, size), blocks, blocks[:, ::-1], None))
    heads, tails = from_each_block_on(within.head), within.tail.reshape(records, count, q, n, n)
    across = jnp.einsum("craik,rcbkj->iajb", heads[1:], tails[:, :-1])
    tail = from_each_block_on(jnp.tensordot(in_blocks(signals.backwards()), A_powers, (1, 0)))[0]
    return PowerSums(within.square, within.lagged + across, heads[0], tail)
