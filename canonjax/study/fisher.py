"""The exact Fisher information of a finite record, by recursions over the filter's derivatives.

It has three parts. The innovations' covariance and the response to the inputs come from the filter run without noise.
The rest comes from the random part of the predicted state, of which only covariances are carried along.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from canonjax.arrays import Array
from canonjax.compiling import lean_jit
from canonjax.estimate.entries import Linearised
from canonjax.estimate.gain_slopes import gain_slopes
from canonjax.estimate.sensitivity import record_information
from canonjax.kalman.system import System, predict
from canonjax.linalg import inner

# Samples times squared states, for a system that does not forget within the record.
MOST_WORK = 40_000_000
_FORGOTTEN = 1e-14
_PIECE = 1024


def fisher_information(point: Linearised, inputs: Sequence[np.ndarray]) -> np.ndarray:
    """Of records with these inputs as they reach the system. All have one length."""
    system, directions, steps = point.system, point.directions, len(inputs[0])
    memory = max(_memory(system.F), _memory(point.A))

    def of_inputs(u: np.ndarray, length: int) -> np.ndarray:
        z = np.hstack([np.zeros((length, len(system.H))), u[:length], np.ones((length, 1))])
        return record_information(system, directions, [z], noise_free=True)

    if inputs[0].shape[1]:
        known = sum(of_inputs(u, steps) for u in inputs)
    else:
        known = len(inputs) * _extended(lambda length: of_inputs(inputs[0], length), steps, memory)
    random = _extended(lambda length: _of_noise(system, directions, length), steps, memory)
    return known + len(inputs) * random


def _memory(matrix: np.ndarray) -> float:
    """After how many samples nothing is left of a state."""
    radius = np.abs(np.linalg.eigvals(matrix)).max()
    return 2 * len(matrix) + 1.5 * np.log(_FORGOTTEN) / np.log(max(radius, 0.1)) if radius < 1 else np.inf


def _extended(information: Callable[[int], np.ndarray], steps: int, memory: float) -> np.ndarray:
    """Once the record's two ends are out of each other's reach, every further sample adds the same."""
    if steps <= 3 * memory:
        return information(steps)
    length = int(memory)
    short, long = information(length), information(2 * length)
    return long + (long - short) * (steps / length - 2)


def _of_noise(system: System, directions: System, steps: int) -> np.ndarray:
    n, count = system.order, len(directions.theta)
    if steps * n * n > MOST_WORK:
        raise ValueError(
            f"steps is too large: with {n} states and a pole on or near the unit circle, the limit is "
            f"{MOST_WORK // n**2:,}"
        )
    system, directions = jax.device_put((system._replace(widening=None), directions))
    counts = [min(_PIECE, steps - first) for first in range(0, steps, _PIECE)]
    starts, ends = [system.P0], [np.zeros((n, n))]
    for length in counts[:-1]:
        starts.append(_look_ahead(system, starts[-1], ends[0], length)[0])
    for P, length in zip(starts[:0:-1], counts[:0:-1], strict=True):
        ends.append(_look_ahead(system, P, ends[-1], length)[1])
    total, state = np.zeros((count, count)), (system.P0, directions.P0, np.zeros((n, n)), np.zeros((count, n, n)))
    for W, length in zip(ends[::-1], counts, strict=True):
        state, part = _piece(system, directions, state, _look_ahead(system, state[0], W, length)[2], length)
        total += part
    return np.asarray(total + total.T) / 2


@lean_jit
def _look_ahead(system: System, P: Array, W: Array, length: Array) -> tuple[Array, Array, Array]:
    """P after a piece, and W (how much later innovations see of a state) before it and after each of its samples."""

    def forward(P: Array, k: Array) -> tuple[Array, Array]:
        gain, following = predict(system, P)
        return following, (gain.A, system.H.T @ gain.weight @ system.H, k)

    def backward(W: Array, sample: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        A, now, k = sample
        return jnp.where(k < length, A.T @ W @ A + now, W), W

    P, samples = lax.scan(forward, P, jnp.arange(_PIECE))
    return P, *lax.scan(backward, W, samples, reverse=True)


@lean_jit
def _piece(system: System, directions: System, state: tuple, later: Array, length: Array) -> tuple[tuple, Array]:
    """The predicted state x has covariance X, and its slopes d_x[k+1] = A d_x + G x + d_K e have C = E[d_x x']."""
    F, H, d_F, d_H = system.F, system.H, directions.F, directions.H

    def step(k: Array, carried: tuple[tuple, Array]) -> tuple[tuple, Array]:
        (P, d_P, X, C), total = carried
        slopes, W = gain_slopes(system, directions, P, d_P), later[k]
        gain, Sigma_e, d_K = slopes.gain, slopes.Sigma_e, slopes.d_K
        G = d_F - gain.K @ d_H
        now, ahead = gain.weight @ d_H, W @ G
        total += inner(now @ X, d_H) + inner(ahead @ X, G) + inner(W @ d_K @ Sigma_e, d_K)
        total += 2 * inner(H.T @ now + gain.A.T @ ahead, C)
        C = (gain.A @ C + G @ X) @ F.T + d_K @ (Sigma_e @ gain.K.T)
        return (slopes.P, slopes.d_P, F @ X @ F.T + gain.K @ Sigma_e @ gain.K.T, C), total

    return lax.fori_loop(0, length, step, (state, jnp.zeros((len(d_F), len(d_F)))))
