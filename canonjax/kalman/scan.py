"""The Kalman filter and smoother over one record, sample by sample. Any output may be missing at any sample.

The smoother is in disturbance form (Durbin and Koopman, 2012, chapter 4): a backward pass of the adjoint r and its
covariance W. It gives the means and covariances of the Rauch-Tung-Striebel smoother, and inverts only Sigma_e.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from canonjax.arrays import Array
from canonjax.kalman.first_state import FirstState, widen
from canonjax.kalman.system import Gain, System, predict
from canonjax.linalg import mm, mv, sandwich


class Sweep(NamedTuple):
    """Both passes over a record, with the first state's shift applied. Time is the leading axis."""

    gains: Gain
    response: Array  # of the predicted state to the first state
    x: Array  # predicted states
    e: Array  # innovations, zero where not seen
    r: Array  # r[k] is the slope of the log-likelihood in x[k+1]
    W: Array
    first: FirstState
    loglik: Array


def filter_covariances(system: System, P0: Array, seen: Array) -> tuple[Gain, Array]:
    """Each sample's gain, and the response of its predicted state to the first state. Neither depends on the data."""

    def step(carry: tuple[Array, Array], seen_now: Array) -> tuple:
        P, response = carry
        gain, following = predict(system, P, seen_now)
        return (following, mm(gain.A, response)), (gain, response)

    return lax.scan(step, (P0, jnp.eye(system.order)), seen)[1]


def filter_means(system: System, gains: Gain, y: Array, u: Array) -> tuple[Array, Array]:
    """Predicted states and innovations. Missing entries of y hold any finite number."""
    target = y - u @ system.D.T
    drive = u @ system.B.T + mv(gains.K, target)
    x = lax.scan(lambda x, now: (mv(now[0], x) + now[1], x), system.x0, (gains.A, drive))[1]
    return x, target - x @ system.H.T


def smooth_back(A: Array, slopes: Array, information: Array) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """(r, W) for the first state, and for the state after each sample, from what each sample says of its state."""

    def step(carry: tuple[Array, Array], now: tuple[Array, Array, Array]) -> tuple:
        (r, W), (A_now, slope, gained) = carry, now
        return (mv(A_now.T, r) + slope, sandwich(A_now.T, W) + gained), carry

    nothing = jnp.zeros_like(slopes[0]), jnp.zeros_like(information[0])
    return lax.scan(step, nothing, (A, slopes, information), reverse=True)


def sweep(system: System, P0: Array, y: Array, u: Array, seen: Array, inside: Array) -> Sweep:
    """Filter and smooth. `inside` is False after the record's end, so records of any lengths can share `seen`."""
    gains, response = filter_covariances(system, P0, seen)
    x, e = filter_means(system, gains, y, u)
    used = seen & inside[:, None]
    e = jnp.where(used, e, 0.0)
    pull = mm(system.H.T, gains.weight)
    information = jnp.where(inside[:, None, None], mm(pull, system.H), 0.0)
    (r0, W0), (r, W) = smooth_back(gains.A, mv(pull, e), information)

    first = widen(r0[None], W0, system.widening)
    moved = mv(response, first.shift[0])
    x = jnp.where(inside[:, None], x + moved, 0.0)
    e = jnp.where(used, e - moved @ system.H.T, 0.0)
    r = r - mv(W, mv(gains.A, moved))
    squares = jnp.sum(e * mv(gains.weight, e))
    normaliser = used.sum() * jnp.log(2 * jnp.pi) + jnp.sum(gains.logdet, where=inside)
    return Sweep(gains, response, x, e, r, W, first, -(normaliser + squares + first.cost) / 2)
