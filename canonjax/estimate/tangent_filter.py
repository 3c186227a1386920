"""The time-varying filter with its slopes along some directions, and the Gauss-Newton information that they give."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from canonjax.arrays import Array
from canonjax.estimate.gain_slopes import GainSlopes, gain_slopes, inner
from canonjax.kalman.system import Gain, System

_SETTLED = 1e-15


class Tangents(NamedTuple):
    """Of records side by side, which share their gaps."""

    slopes: GainSlopes
    settled: Array  # whether `slopes` holds again while the outputs `seen` are
    seen: Array
    x: Array  # (records, n)
    d_x: Array  # (directions, records, n)

    @classmethod
    def first(cls, system: System, directions: System, x: Array, d_x: Array) -> Tangents:
        """Both systems have a P0."""
        (count, _, n), m = d_x.shape, len(system.noise) - x.shape[1]
        weight = np.zeros((m, m))
        gain = Gain(system.P0, np.zeros((n, m)), np.zeros((n, n)), weight, np.float64(0))
        slopes = GainSlopes(gain, weight, np.zeros((count, n, m)), np.zeros((count, count)), system.P0, directions.P0)
        return cls(slopes, np.False_, np.ones(m, bool), x, d_x)


class Sample(NamedTuple):
    information: Array
    e: Array
    d_y: Array  # the slopes of the predicted outputs
    weighted: Array  # the same, times the inverse of Sigma_e


def step(
    system: System, directions: System, now: Tangents, z: Array, inside: Array, noise_free: Array
) -> tuple[Tangents, Sample]:
    """`z` and `inside` have a row for each record."""
    m, n = system.H.shape
    y, u, seen = z[:, :m], z[:, m:], ~jnp.isnan(z[0, :m])
    slopes, settled = lax.cond(
        now.settled & (seen == now.seen).all(),
        lambda: (now.slopes, now.settled),
        lambda: _with_verdict(system, gain_slopes(system, directions, now.slopes.P, now.slopes.d_P, seen), now.slopes),
    )
    gain, regressors = slopes.gain, jnp.hstack([now.x, u])
    ahead = regressors @ system.theta.T
    d_ahead = (directions.theta @ regressors.T).mT + now.d_x @ system.theta[:, :n].T
    e = jnp.where(inside & seen & ~noise_free, y - ahead[:, n:], 0.0)
    d_y = jnp.where(inside, d_ahead[..., n:], 0.0)
    weighted = d_y @ gain.weight
    x = jnp.where(inside, ahead[:, :n] + e @ gain.K.T, 0.0)
    d_x = jnp.where(inside, d_ahead[..., :n] - d_y @ gain.K.T + (slopes.d_K @ e.T).mT, 0.0)
    information = inner(weighted, d_y) + inside.sum() * slopes.information
    return Tangents(slopes, settled, seen, x, d_x), Sample(information, e, d_y, weighted)


class Rows(NamedTuple):
    """Records end to end, with spare rows after them."""

    z: Array
    edges: Array  # where each begins, and where the last ends


def information_along(system: System, directions: System, steady_P: Array, rows: Rows) -> Array:
    """Inside compiled code. The first state's covariance moves only where the system has a P0."""
    count, n = directions.x0.shape
    P0 = (steady_P if system.P0 is None else system.P0) + (0.0 if system.widening is None else system.widening)
    directions = directions._replace(P0=jnp.zeros((count, n, n))) if system.P0 is None else directions
    first = Tangents.first(system._replace(P0=P0), directions, system.x0[None], directions.x0[:, None])

    def add_sample(k: Array, now: tuple[Tangents, Array]) -> tuple[Tangents, Array]:
        tangents, sample = step(system, directions, now[0], rows.z[k, None], np.ones((1, 1), bool), np.False_)
        return tangents, now[1] + sample.information

    def add_record(i: Array, total: Array) -> Array:
        return lax.fori_loop(rows.edges[i], rows.edges[i + 1], add_sample, (first, total))[1]

    return lax.fori_loop(0, len(rows.edges) - 1, add_record, jnp.zeros((count, count)))


def _with_verdict(system: System, slopes: GainSlopes, last: GainSlopes) -> tuple[GainSlopes, Array]:
    """On whether they have settled."""
    spread = jnp.sqrt(jnp.abs(jnp.diagonal(slopes.P)) + jnp.diagonal(system.noise)[: system.order])
    size = jnp.outer(spread, spread)
    d_size = jnp.max(jnp.abs(slopes.d_P) / jnp.where(size > 0, size, jnp.inf), (1, 2), keepdims=True) * size
    still = (jnp.abs(slopes.P - last.P) <= _SETTLED * size).all()
    return slopes, still & (jnp.abs(slopes.d_P - last.d_P) <= 10 * _SETTLED * d_size).all()
