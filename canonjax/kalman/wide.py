"""The filter's update for many outputs with independent noises, and S = 0: nothing larger than P is inverted."""

import jax.numpy as jnp
import numpy as np

from canonjax.arrays import Array
from canonjax.kalman.first_state import widen
from canonjax.kalman.products import product, symmetric_sum
from canonjax.kalman.system import Gain, System


def is_wide(system: System) -> bool:
    """Whether this update suits a system of known numbers, with its P0 filled in."""
    (m, n), noise = system.H.shape, system.noise
    variances = np.diagonal(noise)[n:]
    if m < max(2 * n, 16) or np.count_nonzero(noise[:, n:]) != m or not variances.all():
        return False
    # It loses as many digits as the outputs' noise lies below their uncertainty.
    uncertainty = (system.H @ (system.P0 + noise[:n, :n]) * system.H).sum(1)
    return bool((uncertainty < 1e3 * variances).all())


def predict_wide(system: System, P: Array, seen: Array) -> tuple[Gain, Array, Array, Array, Array]:
    """What `system.predict` gives, then the transposed filter gain, weight H, and the precisions of the outputs seen.

    The last three are for callers that leave the m x m weight itself uncomputed.
    """
    n, H = system.order, system.H
    variances = jnp.diagonal(system.noise)[n:]
    precisions = seen / variances
    pull = precisions[:, None] * H
    # Taken as n records, the unit vectors give r = (I + P H' R^-1 H)^-1.
    posterior = widen(jnp.eye(n), product(H.T, pull), P)
    correction, logdet = product(pull, posterior.cov), posterior.logdet / n + seen @ jnp.log(variances)
    K, weight = product(correction, system.F.T).T, jnp.diag(precisions) - product(pull, correction.T)
    gain = Gain(P, K, system.F - product(K, H), weight, logdet)
    following = symmetric_sum(system.noise[:n, :n], (system.F, posterior.cov, system.F.T))
    return gain, following, correction, product(pull, posterior.r), precisions
