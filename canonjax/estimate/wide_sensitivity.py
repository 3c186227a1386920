"""A record's information for many outputs, where no direction moves S, or R off its diagonal.

No direction takes an array with a row for each output. What a direction does to the outputs directly is summed over the
samples for each entry of [H, D] and R, and only then taken along the directions. The rest passes through the state.
Directions lie along the last axis, and a chunk of samples makes one large product.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from canonjax.arrays import Array, namespace
from canonjax.compiling import lean_jit
from canonjax.kalman.system import Gain, System, predict
from canonjax.parallel import stop_if_cancelled

_CHUNK, WIDE_BLOCK = 16, 1024  # samples
_CANCELLED = 1e-13  # the share of its direct part below which a direction's information is rounding


class WideDirections(NamedTuple):
    theta: Array
    Q: Array
    R: Array  # the diagonal
    x0: Array
    P0: Array

    @classmethod
    def of(cls, directions: System) -> WideDirections:
        n, noise, xp = directions.order, directions.noise, namespace(directions)
        parts = directions.theta, noise[:, :n, :n], xp.linalg.diagonal(noise)[:, n:], directions.x0, directions.P0
        return cls(*(xp.moveaxis(part, 0, -1) for part in parts))


def are_wide(directions: System) -> bool:
    """Whether they move neither S nor R off its diagonal."""
    n, noise = directions.order, directions.noise
    return np.count_nonzero(noise[:, n:]) == np.count_nonzero(np.linalg.diagonal(noise)[:, n:])


class WideTangents(NamedTuple):
    x: Array
    P: Array
    d_x: Array
    d_P: Array


class _Samples(NamedTuple):
    gain: Gain
    regressors: Array  # [x; u]
    weighted: Array  # weight e
    G: Array  # weight H


class _Direct(NamedTuple):
    """The information in the outputs' own entries, were x and P to stay as they are."""

    theta: Array  # (m, m, n + r, n + r)
    crossed: Array  # (m, n, m, n): a further part for H, with its columns exchanged
    R_with_H: Array  # (m, m, n)
    R: Array


def wide_sweep(
    system: System, directions: WideDirections, group: list[np.ndarray], noise_free: bool, shift: Array, d_shift: Array
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """As `sensitivity._sweep`, for a group of one record."""
    n, (record,) = system.order, group
    totals: list[Array] = [0.0, 0.0, 0.0]
    state = WideTangents(system.x0 + shift[0], system.P0, directions.x0 + d_shift[:, 0].T, directions.P0)
    for start in range(0, len(record), WIDE_BLOCK):
        stop_if_cancelled()
        piece = record[start : start + WIDE_BLOCK]
        z = np.pad(piece, ((0, WIDE_BLOCK - len(piece)), (0, 0)))
        state, parts = _block(system, directions, state, z, len(piece), np.bool_(noise_free))
        totals = [total + np.asarray(part) for total, part in zip(totals, parts, strict=True)]
    matrix, direct, r = map(np.asarray, totals)
    left = ~(np.diagonal(matrix) < _CANCELLED * direct)
    matrix = matrix * np.outer(left, left)
    return matrix, matrix[None, -n:], r[None]


def through_wide_block(
    system: System, directions: WideDirections, state: WideTangents, z: Array, length: Array, noise_free: Array
) -> tuple[WideTangents, tuple[Array, Array, Array]]:
    """The next state; the information, the diagonal of its direct part, and the score along the last n directions."""
    past_the_end = np.where(np.arange(z.shape[1]) < len(system.H), np.nan, 0.0)
    z = jnp.where(np.arange(len(z))[:, None] < length, z, past_the_end)

    def chunk(k: Array, state: WideTangents) -> tuple[WideTangents, tuple]:
        (x, P), samples = _filtered(system, state, lax.dynamic_slice_in_dim(z, k * _CHUNK, _CHUNK), noise_free)
        (d_x, d_P), matrix, r = _through_the_state(system, directions, state, samples)
        return WideTangents(x, P, d_x, d_P), (matrix, _direct(system, samples), r)

    def adding(k: Array, now: tuple[WideTangents, tuple]) -> tuple[WideTangents, tuple]:
        state, parts = chunk(k, now[0])
        return state, jax.tree.map(jnp.add, now[1], parts)

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(chunk, 0, state)[1])
    state, (matrix, sums, r) = lax.fori_loop(0, -(-length // _CHUNK), adding, (state, zeros))
    direct = _along(directions, sums)
    matrix += direct
    return state, ((matrix + matrix.T) / 2, jnp.diagonal(direct), r)


_block = lean_jit(through_wide_block)


def _filtered(system: System, state: WideTangents, z: Array, noise_free: Array) -> tuple[tuple[Array, Array], _Samples]:
    m, n = system.H.shape

    def step(now: tuple[Array, Array], sample: Array) -> tuple:
        (x, P), (y, u) = now, jnp.split(sample, [m])
        seen, regressors = ~jnp.isnan(y), jnp.concatenate([x, u])
        (gain, following), ahead = predict(system, P, seen), system.theta @ regressors
        e = jnp.where(seen & ~noise_free, y - ahead[n:], 0.0)
        return (ahead[:n] + gain.K @ e, following), _Samples(gain, regressors, gain.weight @ e, gain.weight @ system.H)

    return lax.scan(step, (state.x, state.P), z)


def _through_the_state(system: System, directions: WideDirections, state: WideTangents, samples: _Samples) -> tuple:
    """The next slopes, a matrix whose symmetric part is all the information that involves them, and the score."""
    n, (P, K, A, *_), (_, regressors, weighted, G) = system.order, samples.gain, samples
    shown, pull, AP = system.H.T @ G, weighted @ system.H, A @ P
    rows = jnp.concatenate([K, G.mT, weighted[:, None]], 1)
    K_theta, G_theta, pull_theta = jnp.split(jnp.tensordot(rows, directions.theta[n:], 1), [n, 2 * n], 1)
    K_R, G_R = (
        jnp.tensordot(left[:, :, None] * right[:, None], directions.R, 1)
        for left, right in ((K, jnp.concatenate([K, weighted[:, None]], 1)), (G.mT, G.mT))
    )
    moved, updated = directions.theta[:n] - K_theta, regressors.at[:, :n].add((P @ pull[..., None])[..., 0])
    pushes = _on_rows(updated[:, None], moved)[:, :, 0] + AP @ pull_theta[:, 0, :n] - K_R[:, :, n]
    spreads = directions.Q + K_R[:, :, :n] + 2 * _on_rows(AP, moved[:, :, :n])

    def step(now: tuple[Array, Array], sample: tuple) -> tuple:
        (d_x, d_P), (A, pull, push, spread) = now, sample
        following = jnp.tensordot(A, _on_rows(A, d_P), 1) + spread
        return (A @ (d_x + jnp.tensordot(pull, d_P, 1)) + push, (following + following.swapaxes(0, 1)) / 2), now

    scanned: Any = lax.scan(step, (state.d_x, state.d_P), (A, pull, pushes, spreads))
    following, (d_x, d_P) = scanned
    of_mean = 2 * _on_rows(regressors[:, None], G_theta)[:, :, 0] + shown @ d_x
    half = 2 * _on_rows(P, G_theta[:, :, :n]) + jnp.einsum("tab,tbcp->tacp", shown, d_P) / 2
    of_cov, (i, j) = G_R + _on_rows(shown, half), np.triu_indices(n)
    folded = (of_cov[:, i, j] + of_cov[:, j, i]) / (1 + (i == j))[:, None]  # as d_P is symmetric
    left, right = (
        jnp.concatenate(parts, 1).reshape(-1, d_x.shape[-1]) for parts in ((d_x, d_P[:, i, j]), (of_mean, folded))
    )
    return following, left.T @ right, jnp.einsum("tap,ta->p", d_x[..., -n:], pull)


def _on_rows(matrix: Array, slopes: Array) -> Array:
    """Each direction's array times the transposed matrix."""
    return sum(matrix[..., None, :, column, None] * slopes[..., None, column, :] for column in range(matrix.shape[-1]))


def _direct(system: System, samples: _Samples) -> _Direct:
    n, (P, _, _, weight, _), regressors = system.order, samples.gain, samples.regressors
    GP = samples.G @ P
    squares = (regressors[:, :, None] * regressors[:, None]).at[:, :n, :n].add(P @ system.H.T @ GP)
    theta, crossed = (jnp.tensordot(left, right, (0, 0)) for left, right in ((weight, squares), (GP, GP)))
    return _Direct(theta, crossed, jnp.einsum("tij,tia->ija", weight, GP), (weight**2).sum(0) / 2)


def _along(directions: WideDirections, sums: _Direct) -> Array:
    n = len(directions.Q)
    theta, R = directions.theta[n:], directions.R
    table = sums.theta.swapaxes(1, 2).at[:, :n, :, :n].add(sums.crossed.swapaxes(1, 3))
    with_R = sums.R @ R + 2 * jnp.tensordot(sums.R_with_H, theta[:, :n], 2)
    return jnp.tensordot(theta, jnp.tensordot(table, theta, 2), ((0, 1), (0, 1))) + R.T @ with_R
