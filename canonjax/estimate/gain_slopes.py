"""The derivatives of one step of the filter's covariance, and the information in its Sigma_e."""

from typing import NamedTuple

import jax.numpy as jnp

from canonjax.arrays import Array
from canonjax.kalman.roots import root
from canonjax.kalman.system import Gain, System, innovation_covariance, predict
from canonjax.linalg import inner, symmetric


class GainSlopes(NamedTuple):
    """One sample's gain, with slopes along each direction on a leading axis."""

    gain: Gain
    Sigma_e: Array
    white: Array  # a root of its inverse
    d_K: Array
    information: Array  # what the innovations' covariance tells
    P: Array  # for the next sample
    d_P: Array


def gain_slopes(system: System, directions: System, P: Array, d_P: Array, seen: Array | None = None) -> GainSlopes:
    n, states, d_states = system.order, system.theta[:, : system.order], directions.theta[..., : system.order]
    gain, following = predict(system, P, seen)
    half = d_states @ (P @ states.T)
    d_joint = directions.noise + half + half.mT + (d_P @ states.T).mT @ states.T
    through = jnp.hstack([jnp.eye(n), -gain.K])
    d_rows = (d_joint @ through.T).mT
    # Whitened on both sides. On one alone the sum below would lose twice the digits of Sigma_e's condition number.
    white = root(gain.weight)
    scaled = (d_joint[:, n:, n:] @ white).mT @ white
    d_following = d_rows @ through.T
    return GainSlopes(
        gain, innovation_covariance(system, P), white, d_rows[..., n:] @ gain.weight, inner(scaled, scaled) / 2,
        following, symmetric(d_following),
    )  # fmt: skip
