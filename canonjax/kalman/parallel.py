"""The recursions in logarithmic depth, by associative scans (after Särkkä and García-Fernández, 2021)."""

import jax
import jax.numpy as jnp
from jax import lax

from canonjax.arrays import Array
from canonjax.kalman.loops import Scans
from canonjax.kalman.riccati import steady_gain
from canonjax.kalman.system import Gain, System, predict
from canonjax.linalg import mm, mv, sandwich, symmetric

Triple = tuple[Array, Array, Array]


def _gains(system: System, P0: Array, seen: Array) -> Gain:
    """A run of samples (A, C, J) takes the excess X of P over a reference to C + A (I + X J)^-1 X A'.

    The usual reference is zero. The steady state's P also serves where R is singular or F unstable.
    """
    steady = lax.stop_gradient(steady_gain(lax.stop_gradient(system)))
    reference = jnp.where(jnp.isfinite(steady.logdet), steady.P, lax.stop_gradient(P0))
    gains, following = jax.vmap(predict, (None, None, 0))(system, reference, seen[:-1])
    nothing = jnp.zeros_like(P0)
    runs = (
        _prepend(nothing, gains.A),
        _prepend(P0, following) - reference,
        _prepend(nothing, sandwich(system.H.T, gains.weight)),
    )

    def join(early: Triple, late: Triple) -> Triple:
        (A1, C1, J1), (A2, C2, J2) = early, late
        solved = jnp.linalg.solve(jnp.eye(len(P0)) + mm(C1, J2), jnp.concatenate([A1, C1], axis=-1))
        A, C = jnp.split(solved, 2, axis=-1)
        return mm(A2, A), symmetric(C2 + sandwich(A2, C)), symmetric(J1 + mm(A1.mT, J2, A))

    P = reference + lax.associative_scan(join, runs)[1]
    return jax.vmap(predict, (None, 0, 0))(system, _prepend(P0, P[1:]), seen)[0]


def _means(A: Array, first: Array, drive: Array | None) -> Array:
    if drive is None:
        return lax.associative_scan(lambda early, late: mm(late, early), _prepend(first, A[:-1]))

    def join(early: tuple[Array, Array], late: tuple[Array, Array]) -> tuple[Array, Array]:
        return mm(late[0], early[0]), mm(late[0], early[1]) + late[1]

    return lax.associative_scan(join, (_prepend(A[0], A[:-1]), _prepend(first, drive[:-1])))[1]


def _adjoints(A: Array, slopes: Array, information: Array) -> tuple[Array, Array]:
    def join(late: Triple, early: Triple) -> Triple:
        back, r, W = early
        return mm(back, late[0]), r + mv(back, late[1]), W + sandwich(back, late[2])

    return lax.associative_scan(join, (A.mT, slopes, information), reverse=True)[1:]


def _prepend(first: Array, rest: Array) -> Array:
    return jnp.concatenate([first[None], rest])


PARALLEL = Scans(_gains, _means, _adjoints)
