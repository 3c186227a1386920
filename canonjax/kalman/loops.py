"""The three recursions over time, sample by sample.

XLA's cost for a turn of a loop goes by its number of operations, and jumps past about eight. So each loop holds only
what must be sequential, and a tiny system's step is packed into a single matrix.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from canonjax.arrays import Array
from canonjax.kalman.system import Gain, System, predict
from canonjax.linalg import invert_positive, mm, symmetric

# Tuning: the most rows for which packing, and products written as sums, pay.
_TINY = 7


class Scans(NamedTuple):
    """One way to run the recursions. All else is done to every sample at once."""

    gains: Callable[[System, Array, Array], Gain]
    means: Callable[[Array, Array, Array | None], Array]
    adjoints: Callable[[Array, Array, Array], tuple[Array, Array]]


def _gains(system: System, P0: Array, seen: Array) -> Gain:
    """Each sample's gain. It does not depend on the data."""
    if len(system.noise) <= _TINY:
        return _packed_gains(system, P0, seen)
    return lax.scan(lambda P, seen_now: predict(system, P, seen_now)[::-1], P0, seen)[1]


def _packed_gains(system: System, P0: Array, seen: Array) -> Gain:
    """Eliminating the outputs from the covariance of [x[k+1]; y[k]] leaves [[next P, K], [K', -weight]]."""
    (m, n), columns = system.H.shape, system.theta[:, : system.order]

    def step(packed: Array, seen_now: Array) -> tuple[Array, Array]:
        packed = _product(_product(columns, symmetric(packed[:n, :n])), columns.T) + system.noise
        for j in range(m):
            here = jnp.arange(n + m) == n + j
            pivot, row = jnp.where(seen_now[j], packed[n + j, n + j], jnp.inf), jnp.where(here, -1.0, packed[n + j])
            packed = jnp.where(here[:, None] | here, 0.0, packed) - row[:, None] * row / pivot
        return packed, packed

    packed = lax.scan(step, jnp.pad(P0, (0, m)), seen)[1]
    P, weight = symmetric(jnp.concatenate([P0[None], packed[:-1, :n, :n]])), -symmetric(packed[:, n:, n:])
    logdet = -jax.vmap(invert_positive)(weight + jnp.eye(m) * ~seen[:, None])[1]
    K = packed[:, :n, n:]
    return Gain(P, K, system.F - mm(K, system.H), weight, logdet)


def _product(a: Array, b: Array) -> Array:
    return (a[:, :, None] * b).sum(1)


def _means(A: Array, first: Array, drive: Array | None) -> Array:
    """The matrices X[0] = first, X[k + 1] = A[k] X[k] + drive[k]."""

    def step(X: Array, now: tuple[Array, Array | None]) -> tuple[Array, Array]:
        return mm(now[0], X) if now[1] is None else mm(now[0], X) + now[1], X

    return lax.scan(step, first, (A, drive))[1]


def _adjoints(A: Array, slopes: Array, information: Array) -> tuple[Array, Array]:
    """(r, W) for each sample's state, from what that sample and each later one says of its own."""
    product = _product if A.shape[-1] <= _TINY else jnp.matmul

    def back(move: Callable[[Array, Array], Array], gained: Array) -> Array:
        nothing = jnp.zeros_like(gained[0])
        return lax.scan(lambda later, now: (move(now[0], later) + now[1],) * 2, nothing, (A, gained), reverse=True)[1]

    r = back(lambda A, r: mm(r, A), slopes[:, None])[:, 0]
    return r, back(lambda A, W: product(A.T, product(W, A)), information)


SEQUENTIAL = Scans(_gains, _means, _adjoints)
