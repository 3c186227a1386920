"""The time-varying filter with its slopes along some directions, and the Gauss-Newton information that they give."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from canonjax.arrays import Array
from canonjax.estimate.gain_slopes import GainSlopes, gain_slopes
from canonjax.kalman.system import System

# Tuning: a block's slopes make one large product, and should stay in the cache.
_BLOCK_NUMBERS, _SHORTEST_BLOCK, _LONGEST_BLOCK = 1 << 19, 8, 256


class Tangents(NamedTuple):
    """Of records side by side, which share their gaps."""

    x: Array  # (records, n)
    P: Array
    d_x: Array  # (directions, records, n)
    d_P: Array


class Block(NamedTuple):
    """What some samples tell. Whitened, the innovations have unit covariance."""

    information: Array
    e: Array  # (samples, records, m), whitened
    d_y: Array  # (samples, records, m, directions): the slopes of the predicted outputs, whitened


def block_length(directions: int, records: int, outputs: int) -> int:
    return int(np.clip(_BLOCK_NUMBERS // (directions * records * outputs), _SHORTEST_BLOCK, _LONGEST_BLOCK))


def through_block(
    system: System, directions: System, first: Tangents, z: Array, lengths: Array, noise_free: Array, still: float
) -> tuple[Tangents, Block]:
    """`z` is (samples, records, channels). Samples share a gain once it changes by less than `still` of itself."""
    (m, _), count, length = system.H.shape, len(first.d_x), lengths.max()
    seen = ~jnp.isnan(z[:, 0, :m])

    def turn(now: tuple[Array, Tangents, Block]) -> tuple[Array, Tangents, Block]:
        start, before, block = now
        slopes = gain_slopes(system, directions, before.P, before.d_P, seen[start])
        settled = _has_settled(system, directions, slopes, before, still)

        def shares_gain(now: tuple) -> Array:
            return (now[0] == start) | (settled & (now[0] < length) & (seen[now[0]] == seen[start]).all())

        def add_sample(now: tuple) -> tuple:
            k, x, d_x, es, d_ys = now
            x, d_x, e, d_y = _sample(system, directions, slopes, x, d_x, z[k], (k < lengths)[:, None], noise_free)
            return k + 1, x, d_x, es.at[k].set(e), d_ys.at[k].set(jnp.moveaxis(d_y, 0, -1))

        end, x, d_x, es, d_ys = lax.while_loop(shares_gain, add_sample, (start, before.x, before.d_x, *block[1:]))
        information = block.information + (jnp.clip(lengths, start, end) - start).sum() * slopes.information
        return end, Tangents(x, slopes.P, d_x, slopes.d_P), Block(information, es, d_ys)

    shape = *z.shape[:2], m
    blank = Block(jnp.zeros((count, count)), jnp.zeros(shape), jnp.zeros((*shape, count)))
    _, last, block = lax.while_loop(lambda now: now[0] < length, turn, (0 * length, first, blank))
    rows = block.d_y.reshape(-1, count)
    return last, block._replace(information=block.information + rows.T @ rows)


def _sample(
    system: System, directions: System, slopes: GainSlopes, x: Array, d_x: Array, z: Array, inside: Array,
    noise_free: Array,
) -> tuple[Array, Array, Array, Array]:  # fmt: skip
    """The next x and its slopes; then, whitened, the innovations and the slopes of the predicted outputs."""
    (m, n), K = system.H.shape, slopes.gain.K
    y, regressors = z[:, :m], jnp.hstack([x, z[:, m:]])
    ahead = regressors @ system.theta.T
    d_ahead = (directions.theta @ regressors.T).mT + d_x @ system.theta[:, :n].T
    e = jnp.where(inside & ~jnp.isnan(y) & ~noise_free, y - ahead[:, n:], 0.0)
    d_y = jnp.where(inside, d_ahead[..., n:], 0.0)
    x = jnp.where(inside, ahead[:, :n] + e @ K.T, 0.0)
    d_x = jnp.where(inside, d_ahead[..., :n] - d_y @ K.T + (slopes.d_K @ e.T).mT, 0.0)
    return x, d_x, e @ slopes.white, d_y @ slopes.white


def _has_settled(system: System, directions: System, slopes: GainSlopes, before: Tangents, still: float) -> Array:
    n = system.order
    variances = jnp.concatenate([slopes.P.diagonal() + system.noise.diagonal()[:n], slopes.Sigma_e.diagonal()])
    spread = jnp.sqrt(jnp.abs(variances))
    scale = jnp.where(spread > 0, 1 / spread, 0.0)

    def share(change: Array, columns: Array = scale) -> Array:
        *_, height, width = change.shape
        return jnp.max(jnp.abs(change) * scale[:height, None] * columns[:width], (-2, -1))

    def slopes_have() -> Array:
        # A slope that tends to zero, as all do in innovations form, is judged by its direction's own size.
        size = share(slopes.d_P) + share(directions.noise) + share(directions.theta[..., :n], spread)
        return (share(slopes.d_P - before.d_P) <= 10 * still * size).all()

    return lax.cond(share(slopes.P - before.P) <= still, slopes_have, lambda: False)
