"""Passes over the records of a large batch, on an accelerator: the host would take longer over them than the fits."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from canonjax.arrays import Array
from canonjax.estimate.pool import concatenate, stack, take
from canonjax.estimate.prepare import Scaling
from canonjax.estimate.problem import LADDER, Data, Problem, Route, Survey, in_units, weakly_predictable
from canonjax.kalman.lags import LagSums, lag_sums
from canonjax.parallel import parallel_map
from canonjax.records import driving_inputs

_PIECE_VALUES = 1 << 22


def surveys_of(ys: np.ndarray, us: np.ndarray, offset: bool, delay: Sequence[int]) -> list[Survey | None]:
    """For records of one length. None where a record has gaps, or anything else that calls for a closer look."""
    _, N, m = ys.shape
    mean, scale, variances, (sums, head, tail, samples), plain = _in_pieces(ys, us, offset, delay, LADDER[0])
    weak = weakly_predictable(sums, N, m).tolist()

    def one(i: int) -> Survey:
        scaling = Scaling(mean[i, :m], scale[i, :m], mean[i, m:], scale[i, m:], float(offset))
        return Survey(scaling, variances[i, :m], LagSums(sums[i], head[i], tail[i], samples[i]), weak[i])

    return [one(i) if plain[i] else None for i in range(len(ys))]


def stacked_data(problems: Sequence[Problem], route: Route) -> Data:
    """Each problem's `data` for a route by lag sums."""
    if not all(problem.is_surveyed for problem in problems):
        return stack(parallel_map(lambda problem: problem.data(route), problems))
    if route.lags == LADDER[0]:
        summary = stack([problem.summary for problem in problems])
    else:
        ys, us = [problem.ys[0] for problem in problems], [problem.us[0] for problem in problems]
        summary = _in_pieces(ys, us, bool(problems[0].scaling.constant), problems[0].delay, route.lags)[3]
    units, variances, y_mean = stack([(own.units, own.start_variances, own.scaling.y_mean) for own in problems])
    return Data(in_units(summary, units), variances, y_mean)


def _in_pieces(ys: Any, us: Any, offset: bool, delay: Sequence[int], lags: int) -> Any:
    """All pieces have one shape, so that one is compiled."""
    count, size = len(ys), int(np.clip(_PIECE_VALUES // (ys[0].size + us[0].size), 1, 512))

    def piece(records: Any, first: int) -> np.ndarray:
        own = records[first : first + size]
        return np.asarray(own if len(own) == size else [*own, *[own[0]] * (size - len(own))])

    pieces = [_survey(piece(ys, i), piece(us, i), offset, tuple(delay), lags) for i in range(0, count, size)]
    return take(concatenate(jax.device_get(pieces)), slice(count))


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _survey(ys: Array, us: Array, offset: bool, delay: tuple[int, ...], lags: int) -> tuple:
    return jax.vmap(lambda y, u: _survey_one(y, u, offset, delay, lags))(ys, us)


def _survey_one(y: Array, u: Array, offset: bool, delay: tuple[int, ...], lags: int) -> tuple:
    channels, (N, m) = jnp.hstack([y, u]), y.shape
    level = channels.mean(0)
    covariance = (channels - level).T @ (channels - level) / N
    mean, variances = level * offset, jnp.diagonal(covariance)
    scale = jnp.sqrt(variances + (level - mean) ** 2)
    centred = jnp.hstack([y - mean[:m], driving_inputs(u, mean[m:], delay)])
    z = jnp.pad(centred / scale, ((0, 0), (0, 1)), constant_values=float(offset))[None]
    # What each channel has of its own, beside the earlier ones, against its size.
    size = jnp.abs(channels).max(0)
    plain = (jnp.diagonal(jnp.linalg.cholesky(covariance)) > 1e-5 * size) & (size > 1e-90) & (size < 1e90)
    summary = LagSums(lag_sums(z, lags), z[:, :lags], z[:, ::-1][:, :lags], jnp.asarray(N, float))
    return mean, scale, variances, summary, plain.all()
