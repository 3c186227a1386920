"""The filter's update for many outputs with independent noises, and S = 0: nothing larger than P is inverted."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from canonjax.arrays import Array
from canonjax.kalman.first_state import widen
from canonjax.kalman.products import entrywise, product, symmetric_sum, times
from canonjax.kalman.system import System
from canonjax.kalman.updates import Update


def is_wide(system: System) -> bool:
    """Whether this update suits a system of known numbers, with its P0 filled in."""
    (m, n), noise = system.H.shape, system.noise
    variances = np.diagonal(noise)[n:]
    if m < max(2 * n, 16) or np.count_nonzero(noise[:, n:]) != m or not variances.all():
        return False
    # It loses as many digits as the outputs' noise lies below their uncertainty.
    uncertainty = (system.H @ (system.P0 + noise[:n, :n]) * system.H).sum(1)
    return bool((uncertainty < 1e3 * variances).all())


def wide_update(system: System, corrects: bool, P: Array, seen: Array) -> Update:
    """Only `weight` itself is m x m."""
    n, H = system.order, system.H
    variances = jnp.diagonal(system.noise)[n:]
    precisions = seen / variances
    pull = precisions[:, None] * H
    # Taken as n records, the unit vectors give r = (I + P H' R^-1 H)^-1.
    posterior = widen(jnp.eye(n), product(H.T, pull), P)
    correction, logdet = product(pull, posterior.cov), posterior.logdet / n + seen @ jnp.log(variances)
    Kt, weight = product(correction, system.F.T), jnp.diag(precisions) - product(pull, correction.T)
    following = symmetric_sum(system.noise[:n, :n], (system.F, posterior.cov, system.F.T))
    times_correction, times_columns = times(correction), times(system.theta[:, :n].T)

    def respond(e: Array) -> list[Array]:
        change = times_correction(e)
        push, explained = jnp.split(times_columns(change), [n])
        return [push, (precisions * (e - explained).T).T, change[: n * corrects]]

    diagonals = entrywise(lax.mul, product(H, P), H) @ jnp.ones(n) + variances, precisions
    return Update(seen, diagonals, Kt, weight, product(pull, posterior.r), correction, respond, logdet, following)
