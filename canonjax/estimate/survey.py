"""The first pass over the records of a large batch, on an accelerator: the host would take longer than the fits."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from canonjax.arrays import Array
from canonjax.estimate.pool import concatenate
from canonjax.estimate.prepare import Scaling
from canonjax.estimate.problem import LADDER, Survey, weakly_predictable
from canonjax.kalman.lags import LagSums, lag_sums
from canonjax.records import driving_inputs

_PIECE_VALUES = 1 << 23


def surveys_of(ys: np.ndarray, us: np.ndarray, offset: bool, delay: Sequence[int]) -> list[Survey | None]:
    """For records of one length. None where a record has gaps, or anything else that calls for a closer look."""
    count, N, m = ys.shape
    size = min(count, max(_PIECE_VALUES // (N * (m + us.shape[2] + 1)), 1))
    # The last piece overlaps the one before, so that all have one shape.
    firsts = [min(first, count - size) for first in range(0, count, size)]
    pieces = [_survey(ys[first : first + size], us[first : first + size], offset, tuple(delay)) for first in firsts]
    rows = np.unique(np.add.outer(firsts, np.arange(size)), return_index=True)[1]
    mean, scale, variances, sums, head, tail, plain = (part[rows] for part in concatenate(jax.device_get(pieces)))
    weak, samples = weakly_predictable(sums, N, m).tolist(), np.float64(N)

    def one(i: int) -> Survey:
        scaling = Scaling(mean[i, :m], scale[i, :m], mean[i, m:], scale[i, m:], float(offset))
        return Survey(scaling, variances[i, :m], LagSums(sums[i], head[i, None], tail[i, None], samples), weak[i])

    return [one(i) if plain[i] else None for i in range(count)]


@functools.partial(jax.jit, static_argnums=(2, 3))
def _survey(ys: Array, us: Array, offset: bool, delay: tuple[int, ...]) -> tuple[Array, ...]:
    return jax.vmap(lambda y, u: _survey_one(y, u, offset, delay))(ys, us)


def _survey_one(y: Array, u: Array, offset: bool, delay: tuple[int, ...]) -> tuple[Array, ...]:
    channels, (N, m), lags = jnp.hstack([y, u]), y.shape, LADDER[0]
    level = channels.mean(0)
    covariance = (channels - level).T @ (channels - level) / N
    mean, variances = level * offset, jnp.diagonal(covariance)
    scale = jnp.sqrt(variances + (level - mean) ** 2)
    centred = jnp.hstack([y - mean[:m], driving_inputs(u, mean[m:], delay)])
    z = jnp.pad(centred / scale, ((0, 0), (0, 1)), constant_values=float(offset))
    # What each channel has of its own, beside the earlier ones, against its size.
    size = jnp.abs(channels).max(0)
    plain = (jnp.diagonal(jnp.linalg.cholesky(covariance)) > 1e-5 * size) & (size > 1e-90) & (size < 1e90)
    return mean, scale, variances, lag_sums(z[None], lags), z[:lags], z[::-1][:lags], plain.all()
