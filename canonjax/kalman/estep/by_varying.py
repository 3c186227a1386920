"""The E-step by the time-varying filter and smoother: exact for any gaps, and any P0 with or without a steady state."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from canonjax.arrays import Array
from canonjax.kalman.derivatives import one_at_a_time, with_derivatives_of
from canonjax.kalman.estep.expectation import Expectation, columns_of_g, of_all_records, read_moments, through_the_start
from canonjax.kalman.lags import Padded
from canonjax.kalman.pieces import scored_by_pieces
from canonjax.kalman.riccati import steady_gain
from canonjax.kalman.scan import Sweep, sweep
from canonjax.kalman.segment import Segment
from canonjax.kalman.system import Gain, System
from canonjax.linalg import mm, sandwich

_SHARING = 8  # this many complete records gain more by sharing their gains in one scan


def expect_from_scan(system: System, data: Padded) -> Expectation:
    """It can be differentiated, and batches well."""
    return _expect(_swept, system, data)


def expect_from_passes(system: System, data: Padded) -> Expectation:
    """Quicker on a CPU, above all between rare gaps. Only for use under `small_jit`, as it runs `kernel`s."""

    def passed(system: System, record: Segment) -> tuple:
        loglik, moments, _, x, first, _ = scored_by_pieces(system, record, as_kernels=True)
        return loglik, moments, x, first

    if data.seen is None and len(data.z) >= _SHARING:
        return expect_from_scan(system, data)
    return _expect(with_derivatives_of(_swept, one_at_a_time(passed)), system, data)


def _expect(one_record: Callable[[System, Segment], tuple], system: System, data: Padded) -> Expectation:
    """`one_record` gives the log-likelihood, the sum of g g', the predicted states and the first state."""
    m, steady = len(system.H), steady_gain(system)
    started = system._replace(P0=steady.P) if system.P0 is None else system
    seen, axis = (jnp.ones((data.z.shape[1], m), bool), None) if data.seen is None else (data.seen, 0)
    y, u = data.z[..., :m], data.z[..., m:]
    each_record = jax.vmap(one_record, (None, Segment(0, 0, axis, 0)))
    loglik, moments, x, first = each_record(started, Segment(y, u, seen, data.lengths))

    first, slope = of_all_records(first), jax.vmap(lambda own: own.slope)(first).sum(0)
    through_P = _state_columns(steady, u.shape[-1])
    moments = moments.sum(0) + sandwich(through_P, through_the_start(system, steady, slope))
    score, second_moment = read_moments(system, moments, first, slope)
    signals = jnp.concatenate([x, u, jnp.where(seen, y - x @ system.H.T - u @ system.D.T, 0.0)], axis=-1)
    square = jnp.tensordot(signals, signals, ((0, 1), (0, 1)))
    return Expectation(loglik.sum(), score, second_moment, steady, Padded(signals, data.lengths), square, first)


def _swept(system: System, record: Segment) -> tuple:
    swept = sweep(system, system.P0, record.y, record.u, record.seen, record.inside)
    return swept.loglik, _swept_moments(system, swept, record.u, record.inside), swept.x, swept.first


def _state_columns(gain: Gain, inputs: int) -> Array:
    """The slope of g in the adjoint."""
    unit = jnp.broadcast_to(jnp.eye(gain.P.shape[-1]), gain.P.shape)
    none = jnp.zeros((*gain.P.shape[:-2], inputs, gain.P.shape[-1]))
    return jnp.concatenate([unit, -gain.K.mT, mm(gain.P, gain.A.mT), none], axis=-2)


def _swept_moments(system: System, swept: Sweep, u: Array, inside: Array) -> Array:
    """The expected sum of g g' over one record."""
    gains, H = swept.gains, system.H
    m, n = H.shape

    def total(left: Array, right: Array) -> Array:
        return jnp.tensordot(left, right, ((0, 2), (0, 2)))

    means = columns_of_g(system, gains, swept.r[..., None], swept.x[..., None], u[..., None], swept.e[..., None])
    through_r = _state_columns(gains, u.shape[1])
    moments = total(means, means) - total(mm(through_r, swept.W), through_r)
    if system.widening is not None:
        moved = jnp.where(inside[:, None, None], swept.response, 0.0)
        adjoint = -mm(swept.W, gains.A, moved)
        columns = columns_of_g(system, gains, adjoint, moved, jnp.zeros((*u.shape, n)), -mm(H, moved))
        moments += total(mm(columns, swept.first.cov), columns)

    filter_gain = mm(gains.P, H.T, gains.weight)
    weight, shared, filtered = (
        jnp.tensordot(inside.astype(float), part, 1)
        for part in (gains.weight, filter_gain, gains.P - mm(filter_gain, H, gains.P))
    )
    return moments.at[n : 2 * n + m, n : 2 * n + m].add(jnp.block([[-weight, -shared.T], [-shared, filtered]]))
