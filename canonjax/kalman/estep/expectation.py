"""What an E-step gives: the log-likelihood, its exact score and the states' second moments.

All come from the expected sum of g g' for g = [s; x; u], where the smoothed noise [w; v] is `noise @ s`.
"""

from typing import NamedTuple

import jax.numpy as jnp

from canonjax.arrays import Array
from canonjax.kalman.estep.power_sums import PowerSums
from canonjax.kalman.first_state import FirstState
from canonjax.kalman.lags import LagSums
from canonjax.kalman.system import Gain, System, innovation_covariance
from canonjax.linalg import marginal_stein, mm, sandwich, symmetric


class Expectation(NamedTuple):
    loglik: Array
    score: System  # the log-likelihood's slope in each array of the system
    second_moment: Array  # the expected sum of [x; u] [x; u]'
    steady: Gain
    signals: LagSums | PowerSums  # of [predicted x; u; e], from which the information matrix follows
    square: Array  # the sum of their outer products
    first: FirstState
    truncation: Array = 0.0  # the share of the filter's memory that the lags missed
    rounding: Array = 0.0  # about how many nats cancellation has cost


def steady_widening(system: System, steady: Gain) -> Array | None:
    """What the first state's covariance has beyond the steady P."""
    if system.P0 is None:
        return system.widening
    return system.P0 - steady.P + (0.0 if system.widening is None else system.widening)


def through_the_start(system: System, steady: Gain, slope: Array) -> Array:
    """A steady start moves with the system. The slope in its covariance then counts as this much of the sum of r r'."""
    return marginal_stein(steady.A.T, 2 * slope) if system.P0 is None else 0 * slope


def with_steady_gain(
    system: System, gain: Gain, signals: LagSums | PowerSums, square: Array, sums: Array, first: FirstState,
    slope: Array,
) -> Expectation:  # fmt: skip
    """`sums` are the expected ones for [r; x; u; e], in which the adjoint r counts with minus its covariance."""
    (m, n), N, unit = system.H.shape, signals.samples, jnp.eye(len(sums))
    loglik = -(N * (m * jnp.log(2 * jnp.pi) + gain.logdet) + jnp.sum(gain.weight * square[-m:, -m:]) + first.cost) / 2
    sums = sums.at[-m:, -m:].add(-N * innovation_covariance(system, gain.P))
    moments = sandwich(columns_of_g(system, gain, unit[:n], unit[n : 2 * n], unit[2 * n : -m], unit[-m:]), sums)
    moments = moments.at[n + m : 2 * n + m, n + m : 2 * n + m].add(N * gain.P)
    return Expectation(loglik, *read_moments(system, moments, first, slope), gain, signals, square, first)


def columns_of_g(system: System, gain: Gain, r: Array, x: Array, u: Array, e: Array) -> Array:
    """Columns of g = [s; smoothed x; u] from columns of the adjoint, predicted state, input and innovation."""
    s_output = mm(gain.weight, e) - mm(gain.K.mT, r)
    previous = mm(system.F.T, r) + mm(system.H.T, s_output)
    return jnp.concatenate([r, s_output, x + mm(gain.P, previous), u], axis=-2)


def read_moments(system: System, moments: Array, first: FirstState, slope: Array) -> tuple[System, Array]:
    """The score and the second moment. `slope` is in the first state's covariance."""
    size, moments = len(system.noise), symmetric(moments)
    d_first = (None if part is None else slope for part in (system.P0, system.widening))
    return System(moments[:size, size:], moments[:size, :size] / 2, first.r.sum(0), *d_first), moments[size:, size:]


def of_all_records(first: FirstState) -> FirstState:
    """From a stack with each record's own."""
    shift, cov, r, W, cost, logdet = first
    return FirstState(shift[:, 0], cov.mean(0), r[:, 0], W.mean(0), cost.sum(), logdet.sum())
