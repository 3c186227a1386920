"""The Kalman filter and smoother over one record, sample by sample. Any output may be missing at any sample.

The smoother is in disturbance form (Durbin and Koopman, 2012, chapter 4): a backward pass of the adjoint r and its
covariance W. It gives the means and covariances of the Rauch-Tung-Striebel smoother, and inverts only Sigma_e.
"""

from typing import NamedTuple

import jax.numpy as jnp

from canonjax.arrays import Array
from canonjax.kalman.first_state import FirstState, widen
from canonjax.kalman.loops import SEQUENTIAL, Scans
from canonjax.kalman.system import Gain, System
from canonjax.kalman.undetermined import widen_carefully
from canonjax.linalg import mm, mv


class Forward(NamedTuple):
    """The filter's pass, with the first state's shift applied. Time is the leading axis."""

    gains: Gain
    response: Array  # of the predicted state to the first state
    x: Array  # predicted states
    e: Array  # innovations, zero where not seen
    first: FirstState
    loglik: Array


class Sweep(NamedTuple):
    """Both passes over a record: the fields of `Forward`, and the adjoint."""

    gains: Gain
    response: Array
    x: Array
    e: Array
    r: Array  # r[k] is the slope of the log-likelihood in x[k+1]
    W: Array
    first: FirstState
    loglik: Array


def forward(
    system: System,
    P0: Array,
    y: Array,
    u: Array,
    seen: Array,
    inside: Array,
    scans: Scans = SEQUENTIAL,
    careful: bool = False,
) -> Forward:
    """Filter. Missing entries of y hold any finite number.

    `inside` is False after the record's end, so records of any lengths can share `seen`. `careful` allows for a
    very wide prior on a first state that the record does not determine.
    """
    gains, used = scans.gains(system, P0, seen), seen & inside[:, None]
    target = y - mm(u, system.D.T)
    drive = mm(u, system.B.T) + mv(gains.K, target)
    x = scans.means(gains.A, system.x0[:, None], drive[..., None])[..., 0]
    e = jnp.where(used, target - mm(x, system.H.T), 0.0)

    response = scans.means(gains.A, jnp.eye(system.order), None)
    reach = jnp.where(used[..., None], mm(system.H, response), 0.0)
    pull = mm(gains.weight, reach)
    r, W = jnp.tensordot(e, pull, 2)[None], jnp.tensordot(reach, pull, ((0, 1), (0, 1)))
    if careful and system.widening is not None:
        first = widen_carefully(r, W, system.widening, gains.weight, reach, e)
    else:
        first = widen(r, W, system.widening)
    passed = Forward(gains, response, x, e, first, None)
    if system.widening is not None:
        passed = shifted(system, passed, first.shift[0], used)

    squares = jnp.sum(passed.e * mv(gains.weight, passed.e))
    normaliser = used.sum() * jnp.log(2 * jnp.pi) + jnp.sum(gains.logdet, where=inside)
    return passed._replace(loglik=-(normaliser + squares + first.cost) / 2)


def shifted(system: System, passed: Forward, shift: Array, used: Array) -> Forward:
    """The pass as if it had started `shift` further on."""
    moved = mv(passed.response, shift)
    return passed._replace(x=passed.x + moved, e=jnp.where(used, passed.e - mm(moved, system.H.T), 0.0))


def backward(
    system: System, passed: Forward, inside: Array, later: tuple[Array, Array] | None = None, scans: Scans = SEQUENTIAL
) -> tuple[Array, Array]:
    """(r, W) for each sample's state. `later` is their value at the first sample that is not inside."""
    pull = mm(system.H.T, passed.gains.weight)
    slopes, information = mv(pull, passed.e), mm(pull, system.H)
    r, W = later or (0.0, 0.0)
    within = inside[:, None, None]
    A = jnp.where(within, passed.gains.A, 0.0)
    return scans.adjoints(A, jnp.where(within[:, 0], slopes, r), jnp.where(within, information, W))


def sweep(system: System, P0: Array, y: Array, u: Array, seen: Array, inside: Array) -> Sweep:
    """Filter and smooth."""
    passed = forward(system, P0, y, u, seen, inside)
    r, W = (jnp.concatenate([part[1:], jnp.zeros_like(part[:1])]) for part in backward(system, passed, inside))
    x = jnp.where(inside[:, None], passed.x, 0.0)
    return Sweep(passed.gains, passed.response, x, passed.e, r, W, passed.first, passed.loglik)
