"""The likelihood, the Kalman filter, the smoother and their steady state.

Each takes one record or several (experiments on one system), with NaN for missing outputs, and works under jit, vmap
and grad. `parallel` chooses the parallel-in-time recursions; by default they are used on a GPU.
"""

from typing import Any

import jax
import numpy as np

from canonjax.arrays import Array, is_traced
from canonjax.kalman.faults import hidden_pole, why_no_steady_state, why_not_stabilising
from canonjax.kalman.problem import checked_records, each, pose
from canonjax.kalman.results import Axes, Filtered, Smoothed, SteadyState
from canonjax.kalman.riccati import steady_gain
from canonjax.kalman.routes import solve
from canonjax.kalman.segment import filtered, smoothed
from canonjax.kalman.system import System, innovation_covariance
from canonjax.linalg import mm
from canonjax.model import Model, require_one_model


def loglik(model: Model, y: Any, u: Any = None, *, parallel: bool | None = None) -> Array:
    """The exact Gaussian log-likelihood, constants included, summed over the records."""
    return solve(pose(model, checked_records(model, y, u)), None, parallel).loglik


def kalman_filter(model: Model, y: Any, u: Any = None, *, parallel: bool | None = None) -> Filtered:
    """The distribution of each state given the samples up to it, and given those before it."""
    records = checked_records(model, y, u)
    axes, solution = Axes.of(records), solve(pose(model, records), filtered, parallel)
    mean, cov, x, P, e = map(axes.as_given, solution.moments)
    return Filtered(mean, cov, x, P, e, solution.loglik, axes=axes)


def rts_smoother(model: Model, y: Any, u: Any = None, *, parallel: bool | None = None) -> Smoothed:
    """The distribution of each state, and of each missing output, given the whole record."""
    records = checked_records(model, y, u)
    axes, problem = Axes.of(records), pose(model, records)
    solution = solve(problem, smoothed, parallel)
    mean, cov, lag_cov = map(axes.as_given, solution.moments)
    lag_cov = each(lambda lagged: lagged[..., :-1, :, :], lag_cov)
    return Smoothed(mean, cov, lag_cov, solution.loglik, problem, model.y_offset, axes=axes)


def steady_state(model: Model) -> SteadyState:
    """The stabilising solution of the filter's Riccati equation, and its gains."""
    require_one_model(model)
    system = System.of(model)._replace(P0=None, widening=None)
    steady, A, sharpness = _steady_state(system)
    if is_traced(steady):
        return steady
    if hidden_pole(system) is not None or not (np.isfinite(A).all() and 0 < float(sharpness) < 1e14):
        raise ValueError(why_no_steady_state(system))
    if fault := why_not_stabilising(np.asarray(A)):
        raise ValueError(fault)
    return steady


@jax.jit
def _steady_state(system: System) -> tuple[SteadyState, Array, Array]:
    gain = steady_gain(system)
    Sigma_e = innovation_covariance(system, gain.P)
    sharpness = (gain.weight.diagonal() * Sigma_e.diagonal()).max() + 0 * gain.logdet
    return SteadyState(gain.P, gain.K, mm(gain.P, system.H.T, gain.weight), Sigma_e), gain.A, sharpness
