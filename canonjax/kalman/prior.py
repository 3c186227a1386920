"""The prior on the first state, split into a part that is safe to filter and a widening that is kept apart."""

import jax.numpy as jnp
from jax import lax

from canonjax.kalman.riccati import steady_gain
from canonjax.kalman.system import System, innovation_covariance
from canonjax.linalg import mm, powers


def with_prior(system: System) -> System:
    """The system with P0 filled in, and as much of the widening moved into it as is the size of the noise.

    That share keeps Sigma_e regular and the filter stable where P0 alone would not, as with P0 = 0 and R or Q zero.
    """
    P0 = steady_gain(system).P if system.P0 is None else system.P0
    if system.widening is None:
        return system._replace(P0=P0)
    n = system.order
    reach = mm(system.H, powers(system.F, n))
    wide, narrow = ((mm(reach, cov) * reach).sum(-1) for cov in (system.widening, system.noise[:n, :n]))
    noise = jnp.diagonal(innovation_covariance(system, P0)) + narrow.cumsum(0)
    excess = lax.stop_gradient(jnp.max(jnp.where(noise > 0, wide / noise, 0.0)))
    share = 1 / jnp.maximum(excess, 1.0)
    return system._replace(P0=P0 + share * system.widening, widening=(1 - share) * system.widening)
