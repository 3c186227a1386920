"""The Gauss-Newton information of records, from the derivatives of the time-varying filter.

It is exact for any gaps, lengths and poles, and costs time in proportion to the samples. One compiled block serves
records of every length.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from canonjax.arrays import Array
from canonjax.estimate.lazy import compiled
from canonjax.kalman.system import Gain, System, innovation_covariance, predict

_BLOCK = 256  # samples
_TOGETHER = 32  # complete records that share their gains
_SETTLED = 1e-15


class GainSlopes(NamedTuple):
    """One sample's gain, with slopes along each direction on a leading axis."""

    gain: Gain
    Sigma_e: Array
    d_K: Array
    information: Array  # what the innovations' covariance tells
    P: Array  # for the next sample
    d_P: Array


def gain_slopes(system: System, directions: System, P: Array, d_P: Array, seen: Array | None = None) -> GainSlopes:
    n, states, d_states = system.order, system.theta[:, : system.order], directions.theta[..., : system.order]
    gain, following = predict(system, P, seen)
    half = d_states @ (P @ states.T)
    d_joint = directions.noise + half + half.mT + (d_P @ states.T).mT @ states.T
    through = jnp.hstack([jnp.eye(n), -gain.K])
    d_rows = (d_joint @ through.T).mT
    scaled = d_joint[:, n:, n:] @ gain.weight
    d_following = d_rows @ through.T
    return GainSlopes(
        gain, innovation_covariance(system, P), d_rows[..., n:] @ gain.weight, inner(scaled, scaled.mT) / 2,
        following, (d_following + d_following.mT) / 2,
    )  # fmt: skip


def inner(a: Array, b: Array) -> Array:
    """The inner products of two stacks of arrays."""
    return a.reshape(len(a), -1) @ b.reshape(len(b), -1).T


def record_information(
    system: System, directions: System, records: Sequence[np.ndarray], noise_free: bool = False
) -> np.ndarray:
    """Of records z = [y, u], with NaN for gaps, along `directions`. Both systems have a P0.

    Under a `widening` each record's first state is a nuisance with that prior. `noise_free` ignores the values of y
    and takes the innovations as zero, which gives the part of the Fisher information that the inputs cause.
    """
    n, count = system.order, len(directions.theta)
    # The first state's own directions come last.
    padded = jax.tree.map(lambda leaf: np.concatenate([leaf, np.zeros((n, *leaf.shape[1:]))]), directions)
    padded.x0[count:] = np.eye(n)
    total, widening = np.zeros((count, count)), system.widening
    system, padded = jax.device_put((system._replace(widening=None), padded._replace(widening=None)))
    for group in _groups(records):
        shift = np.zeros((len(group), n))
        matrix, first, r = _sweep(system, padded, group, shift, noise_free)
        if widening is not None:
            posterior = _posterior(first[..., count:], widening)
            if not noise_free:
                matrix, first, _ = _sweep(system, padded, group, np.einsum("rij,rj->ri", posterior, r), noise_free)
            total -= np.tensordot(first[..., :count], posterior @ first[..., :count], ((0, 1), (0, 1)))
        total += matrix[:count, :count]
    return (total + total.T) / 2


def _posterior(W: np.ndarray, widening: np.ndarray) -> np.ndarray:
    """The covariance of each record's first state. States are scaled, as pivoting needs comparable units."""
    spread = np.sqrt(np.diagonal(widening))
    scale = np.outer(spread, spread)
    return np.linalg.solve(np.eye(len(scale)) + (widening / scale) @ (W * scale), widening / scale) * scale


def _groups(records: Sequence[np.ndarray]) -> list[list[np.ndarray]]:
    gaps = [len(records) <= 4 or bool(np.isnan(z).any()) for z in records]
    complete = sorted((z for z, alone in zip(records, gaps, strict=True) if not alone), key=len, reverse=True)
    together = [complete[first : first + _TOGETHER] for first in range(0, len(complete), _TOGETHER)]
    return together + [[z] for z, alone in zip(records, gaps, strict=True) if alone]


class _Running(NamedTuple):
    slopes: GainSlopes
    settled: Array  # whether `slopes` holds again while the outputs `seen` are
    seen: Array
    x: Array  # (records, n)
    d_x: Array  # (directions, records, n)
    matrix: Array
    first: Array  # (records, n, directions): each record's own rows of `matrix` for its first state
    r: Array  # each record's score in its first state


def _sweep(
    system: System, directions: System, group: list[np.ndarray], shift: np.ndarray, noise_free: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    (count, n), width, kept = directions.x0.shape, 1 if len(group) == 1 else _TOGETHER, len(group)
    m = len(system.noise) - n
    square, weight = np.zeros((count, count)), np.zeros((m, m))
    gain = Gain(system.P0, np.zeros((n, m)), np.zeros((n, n)), weight, np.float64(0))
    state = _Running(
        GainSlopes(gain, weight, np.zeros((count, n, m)), square, system.P0, directions.P0), np.False_,
        np.ones(m, bool), np.asarray(system.x0) + np.pad(shift, ((0, width - kept), (0, 0))),
        np.repeat(np.asarray(directions.x0)[:, None], width, 1), square, np.zeros((width, n, count)),
        np.zeros((width, n)),
    )  # fmt: skip
    total = square
    for start in range(0, len(group[0]), _BLOCK):
        z, lengths = np.zeros((_BLOCK, width, group[0].shape[1])), np.zeros(width, int)
        for i, piece in enumerate(record[start : start + _BLOCK] for record in group):
            z[: len(piece), i], lengths[i] = piece, len(piece)
        # Summed block by block: one long sum would round enough to blur the rank.
        state = _block(system, directions, state._replace(matrix=square), z, lengths, np.bool_(noise_free))
        total = total + np.asarray(state.matrix)
    return total, np.asarray(state.first)[:kept], np.asarray(state.r)[:kept]


@compiled()
def _block(system: System, directions: System, state: _Running, z: Array, lengths: Array, noise_free: Array) -> Array:
    m, n = system.H.shape

    def step(k: Array, state: _Running) -> _Running:
        y, u, inside = z[k, :, :m], z[k, :, m:], (k < lengths)[:, None]
        seen = ~jnp.isnan(y[0])
        slopes, settled = lax.cond(
            state.settled & (seen == state.seen).all(),
            lambda: (state.slopes, state.settled),
            lambda: _next_slopes(system, directions, state.slopes, seen),
        )
        gain, regressors = slopes.gain, jnp.hstack([state.x, u])
        ahead = regressors @ system.theta.T
        d_ahead = (directions.theta @ regressors.T).mT + state.d_x @ system.theta[:, :n].T
        e = jnp.where(inside & seen & ~noise_free, y - ahead[:, n:], 0.0)
        d_y = jnp.where(inside, d_ahead[..., n:], 0.0)
        weighted = d_y @ gain.weight
        return _Running(
            slopes, settled, seen, jnp.where(inside, ahead[:, :n] + e @ gain.K.T, 0.0),
            jnp.where(inside, d_ahead[..., :n] - d_y @ gain.K.T + (slopes.d_K @ e.T).mT, 0.0),
            state.matrix + inner(weighted, d_y) + inside.sum() * slopes.information,
            state.first + jnp.einsum("irm,prm->rip", weighted[-n:], d_y),
            state.r + (weighted[-n:] * e).sum(-1).T,
        )  # fmt: skip

    return lax.fori_loop(0, lengths.max(), step, state)


def _next_slopes(system: System, directions: System, last: GainSlopes, seen: Array) -> tuple[GainSlopes, Array]:
    slopes = gain_slopes(system, directions, last.P, last.d_P, seen)
    spread = jnp.sqrt(jnp.abs(jnp.diagonal(slopes.P)) + jnp.diagonal(system.noise)[: system.order])
    size = jnp.outer(spread, spread)
    d_size = jnp.max(jnp.abs(slopes.d_P) / jnp.where(size > 0, size, jnp.inf), (1, 2), keepdims=True) * size
    still = (jnp.abs(slopes.P - last.P) <= _SETTLED * size).all()
    return slopes, still & (jnp.abs(slopes.d_P - last.d_P) <= 10 * _SETTLED * d_size).all()
