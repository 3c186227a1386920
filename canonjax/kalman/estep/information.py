"""The information matrix of a record, from the lag sums of its predictor's signals [x; u; e].

It is the Gauss-Newton matrix of the steady-state prediction errors, so it is positive semidefinite, needs no stable F,
holds under feedback, and costs nothing that grows with the record.
"""

import jax.numpy as jnp
from jax import lax

from canonjax.arrays import Array
from canonjax.kalman.estep.expectation import Expectation
from canonjax.kalman.estep.power_sums import power, power_sums, settling
from canonjax.kalman.system import Gain, System
from canonjax.linalg import inner, mm, sandwich, stein, symmetric


def information(system: System, expected: Expectation, directions: System, wide: bool = False) -> Array:
    """Along `directions`: changes of the system's arrays, stacked on a leading axis.

    With `wide` they move neither S nor R off its diagonal, and none of them takes an m x m matrix.
    """
    gain, signals, H = expected.steady, expected.signals, system.H
    A, N, square, kernel, head, tail = power_sums(gain.A, signals)
    (m, n), (records, q), count, W = H.shape, head.shape[:2], len(directions.theta), _gramian(system, gain, A)

    # The errors change by -(H dx + direct signals), where dx[k+1] = A dx[k] + drive signals[k].
    direct = directions.theta[:, n:]
    own_drive = directions.theta[:, :n] - _left(gain.K, direct)
    d_R = jnp.linalg.diagonal(directions.noise)[:, n:] if wide else directions.noise[:, n:, n:]
    d_P, d_K, half = _steady_tangents(system, gain, directions, own_drive[..., :n], A, d_R if wide else None)
    drive = jnp.concatenate([own_drive, d_K], axis=-1)
    weighted_direct, weighted_drive = _left(gain.weight, direct), _left(W, drive)
    ahead = jnp.pad(_left(H.T, weighted_direct), ((0, 0), (0, 0), (0, m))) + _left(A.T, weighted_drive)
    lagged = weighted_drive @ square + 2 * (ahead.reshape(count, -1) @ kernel.reshape(n * q, -1)).reshape(count, n, q)
    from_outputs = inner(weighted_direct @ square[:-m, :-m], direct)
    of_Sigma = (_of_wide_Sigma if wide else _of_Sigma)(H, gain.weight, half, d_R)
    matrix = from_outputs + inner(lagged, drive) + N / 2 * of_Sigma

    # The lag sums run on past each record's end, and know nothing of its first state.
    last = jnp.einsum("pjl,rlij->pri", drive, tail)
    matrix -= inner(last @ W, last)
    if system.P0 is not None or system.widening is not None:
        first = jnp.einsum("pjl,rlji->pri", ahead, head)
        whole = power(A, N / records)
        first -= last @ mm(W, whole)
        matrix += _first_state_part(system, expected, directions, first, d_P, W - sandwich(whole.T, W))

    return symmetric(matrix)


def visibility(system: System, expected: Expectation) -> Array:
    """The covariance of s: how plainly a disturbance of each equation shows in the outputs. It is always finite."""
    gain, n = expected.steady, system.order
    through = jnp.vstack([jnp.eye(n), -gain.K.T])
    W = _gramian(system, gain, settling(gain.A, expected.signals))
    return sandwich(through, W).at[n:, n:].add(gain.weight)


def _gramian(system: System, gain: Gain, A: Array) -> Array:
    return symmetric(stein(A.T, sandwich(system.H.T, gain.weight)))


def _steady_tangents(
    system: System, gain: Gain, directions: System, d_A: Array, A: Array, d_variances: Array | None
) -> tuple[Array, Array, Array]:
    """The changes of P and K, and the X for which that of Sigma_e is dR + X H' + H X'. `d_A` is at a fixed K."""
    n, H = system.order, system.H
    through = jnp.hstack([jnp.eye(n), -gain.K])
    if d_variances is None:
        noise = _left(through, directions.noise)
    else:
        noise = jnp.concatenate([directions.noise[:, :n, :n], -gain.K * d_variances[:, None]], -1)
    moved = d_A @ mm(gain.P, jnp.vstack([gain.A, H]).T)
    d_P = _stein_many(A, noise @ through.T + moved[..., :n] + moved[..., :n].mT)
    shown, turned = d_P @ H.T, (directions.theta[:, n:, :n] @ gain.P).mT
    d_K = (noise[..., n:] + moved[..., n:] + _left(gain.A, turned + shown)) @ gain.weight
    return d_P, d_K, (turned + shown / 2).mT


def _of_Sigma(H: Array, weight: Array, X: Array, d_R: Array) -> Array:
    """The traces of weight dSigma_e weight dSigma_e, for each pair of directions."""
    half = X @ H.T
    scaled = (d_R + half + half.mT) @ weight
    return inner(scaled, scaled.mT)


def _of_wide_Sigma(H: Array, weight: Array, X: Array, d_R: Array) -> Array:
    """A matrix whose symmetric part is the same, from the diagonals of dR."""
    pull, weighted = weight @ H, _left(weight, X)
    shown, with_R = _left(pull.T, X), d_R @ weight**2 + 4 * (weighted * pull).sum(-1)
    return d_R @ with_R.T + 2 * inner(shown, shown.mT) + 2 * inner(weighted @ (H.T @ pull), X)


def _first_state_part(
    system: System, expected: Expectation, directions: System, first: Array, d_P: Array, W: Array
) -> Array:
    """What the unknown first state absorbs, and what the records say of its mean and covariance."""
    posterior, records = expected.first, first.shape[1]
    part = -inner(first @ posterior.cov, first)
    if system.P0 is not None:
        shared = first.sum(1) @ (jnp.eye(len(W)) - mm(posterior.cov, W))
        part += (records * directions.x0 @ posterior.W + 2 * shared) @ directions.x0.T
        scaled = _left(posterior.W, directions.P0 - d_P)
        part += records / 2 * inner(scaled, scaled.mT)
    return part


def _stein_many(A: Array, stack: Array) -> Array:
    def double(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, power, total = state
        if len(A) > 8:
            return count + 1, mm(power, power), total + (total @ power.T).mT @ power.T
        flat = total.reshape(len(total), -1)  # one product is quicker than two thin ones
        return count + 1, mm(power, power), (flat + flat @ jnp.kron(power.T, power.T)).reshape(total.shape)

    return lax.while_loop(lambda state: (state[0] < 40) & (jnp.abs(state[1]).max() > 1e-10), double, (0, A, stack))[2]


def _left(matrix: Array, stack: Array) -> Array:
    """matrix @ stack, as one large product."""
    return (stack.mT @ matrix.T).mT
