"""A stretch without gaps over which the gain has settled: a time-invariant filter, run as matrix products."""

import functools
import math

import numpy as np

from canonjax.kalman.system import Gain, System

# Numbers handled at once, which keeps the work in the cache.
_PIECE = 1 << 17
# Covariances forget as the square of A's powers, so this leaves only rounding.
_FORGOTTEN = 1e-8
# Explicit powers of A lose about this factor of accuracy where they grow before they decay.
_MOST_GROWTH = 1e5


class Recurrence:
    """x[k+1] = A x[k] + G z[k], read out as C x[k] + D z[k]. A block of samples is one row of a matrix product."""

    def __init__(self, A: np.ndarray, G: np.ndarray, C: np.ndarray, D: np.ndarray) -> None:
        (n, p), q = G.shape, len(C)
        self.block = block = int(np.clip(math.sqrt(max(8 * n * n, 256) / (p * q)), 1, 16))
        powers = np.array([np.eye(n), *[A] * block])
        for k in range(2, block + 1):
            powers[k] = powers[k - 1] @ A
        powers[np.abs(powers) < 1e-100] = 0.0  # subnormal numbers are slow
        reach = powers[:block] @ G
        impulse = np.concatenate([np.zeros((1, q, p)), D[None], C @ reach])
        lags = np.maximum(np.arange(block) - np.arange(block)[:, None] + 1, 0)
        self.within = impulse[lags].transpose(0, 3, 1, 2).reshape(block * p, block * q)
        self.onward = reach[::-1].transpose(0, 2, 1).reshape(block * p, n)
        self.from_start = (C @ powers[:block]).reshape(block * q, n).T.copy()
        self.powers, self.width = powers, q
        self.piece = block * max(_PIECE // (block * (p + q) + n), 256)

    def run(self, x: np.ndarray, z: np.ndarray, out: np.ndarray) -> np.ndarray:
        """Write the read-out for z into the contiguous `out`, and return the state after it."""
        whole = len(z) - len(z) % self.block
        for first in range(0, whole, self.piece):
            span = slice(first, min(first + self.piece, whole))
            x = self._blocks(x, z[span].reshape(-1, len(self.within)), out[span].reshape(-1, self.within.shape[1]))
        rest, columns = z[whole:].ravel(), out[whole:].size
        read = rest @ self.within[: len(rest), :columns] + x @ self.from_start[:, :columns]
        out[whole:] = read.reshape(-1, self.width)
        return self.powers[len(z) - whole] @ x + rest @ self.onward[len(self.onward) - len(rest) :]

    def _blocks(self, x: np.ndarray, z: np.ndarray, out: np.ndarray) -> np.ndarray:
        starts = np.concatenate([x[None], z @ self.onward])
        power, reach = self.powers[-1].T.copy(), 1
        while reach < len(starts) and np.abs(power).max() > 1e-40:  # leaves room for states in very different units
            starts[reach:] += starts[:-reach] @ power
            power, reach = power @ power, 2 * reach
        np.matmul(z, self.within, out=out)
        out += starts[:-1] @ self.from_start
        return starts[-1]


def memory(A: np.ndarray, longest: int = 1 << 22) -> int | None:
    """The samples within which the covariances forget their start. None if they do not, or A's powers are unsafe."""
    power, peak, samples = A, np.eye(len(A)), 1
    while samples <= longest:
        size = np.abs(power)
        if samples >= len(A) and (size <= _FORGOTTEN * peak).all():
            return samples
        if not (size * size.T).sum() < _MOST_GROWTH:
            return None
        power, peak, samples = power @ power, np.maximum(peak, size), 2 * samples
    return None


class Settled:
    """The filter and the smoother's means at a constant gain. Data are z = [y, u]."""

    def __init__(self, system: System, gain: Gain, memory: int) -> None:
        self.system, self.gain, self.memory = system, gain, memory
        self.drive = np.hstack([gain.K, system.B - gain.K @ system.D])
        self.output = np.hstack([np.eye(len(system.H)), -system.D])
        self.pull = system.H.T @ gain.weight

    @functools.cached_property
    def _innovations(self) -> Recurrence:
        return Recurrence(self.gain.A, self.drive, -self.system.H, self.output)

    @functools.cached_property
    def _states(self) -> Recurrence:
        return Recurrence(self.gain.A, self.drive, np.eye(self.system.order), np.zeros_like(self.drive))

    @functools.cached_property
    def _corrections(self) -> Recurrence:
        """Backwards in time, from the innovations to P r."""
        return Recurrence(self.gain.A.T, self.pull, self.gain.P @ self.gain.A.T, self.gain.P @ self.pull)

    def forward(
        self, x: np.ndarray, y: np.ndarray, u: np.ndarray, states: np.ndarray | None, e: np.ndarray | None
    ) -> tuple[np.ndarray, float]:
        """The next state and the log-likelihood. Predicted states and innovations go into the arrays given."""
        squares, piece = 0.0, self._innovations.piece
        for first in range(0, len(y), piece):
            span = slice(first, first + piece)
            z = np.hstack([y[span], u[span]]) if u.shape[1] else y[span]
            errors = np.empty(y[span].shape) if e is None else e[span]
            if states is not None:
                self._states.run(x, z, states[span])
            x = self._innovations.run(x, z, errors)
            squares += np.vdot(errors.T @ errors, self.gain.weight)
        return x, -(y.size * math.log(2 * math.pi) + len(y) * self.gain.logdet + squares) / 2

    def filter(self, states: np.ndarray, e: np.ndarray, mean: np.ndarray) -> np.ndarray:
        """Write the filtered means, and return their covariance."""
        gain = self.gain.P @ self.pull
        np.dot(e, gain.T, out=mean)
        mean += states
        cov = self.gain.P - gain @ self.system.H @ self.gain.P
        return (cov + cov.T) / 2

    def smooth(self, r: np.ndarray, states: np.ndarray, e: np.ndarray) -> np.ndarray:
        """Turn predicted states into smoothed ones, in place. Takes r after the stretch, and returns it before."""
        piece = self._corrections.piece
        for last in range(len(e), 0, -piece):
            span = slice(max(last - piece, 0), last)
            corrections = np.empty_like(states[span])
            r = self._corrections.run(r, np.ascontiguousarray(e[span][::-1]), corrections)
            states[span] += corrections[::-1]
        return r
