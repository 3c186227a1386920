"""The predictor's least squares on one record, from lag sums: no table of samples by parameters is formed.

With X[j, k] the sum of A^(k - 1 - t) z[t, j] over t < k, the prediction is H X[j, k] gain[:, j] + direct[:, j] z[k, j],
summed over the channels j. The first state is the gain of one more channel, an impulse just before the record.
"""

import numpy as np

from canonjax.estimate.regularised import product_for, scipy_linalg
from canonjax.kalman.lags import lag_sums

_LEAST_EIGENVALUE = 1e-11  # of the scaled equations; below it they lose too many digits
_POWERS = 64  # of A, held at once
_BLOCK = 2048  # numbers that are worth a call of their own


class NormalEquations:
    """For a record z = [y, u, 1]. Raises LinAlgError where the equations are too ill-conditioned."""

    def __init__(self, A: np.ndarray, H: np.ndarray, record: np.ndarray, feedthrough: bool) -> None:
        (m, n), (N, p) = H.shape, record.shape
        self.A, self.H, self.squares = A, H, _squares(A)
        self.z = np.zeros((N + 1, p + 1))
        self.z[0, 0], self.z[1:, 1:] = 1, record
        reach = min(1 << len(self.squares), N + 1)
        sums = lag_sums(self.z[None], reach)
        found = _polynomials(np.hstack([sums[1:].reshape(reach, -1), self.z[::-1][:reach]]), A)
        self.products = sums[0]
        self.cross = found[: -p - 1].reshape(p + 1, p + 1, n, n)  # the sums of z[k, i] X[j, k]
        self.final = found[-p - 1 :].transpose(1, 2, 0).reshape(n, -1)  # X after the last sample
        self.is_free = np.zeros((n + m, p + 1), bool)  # in [gain; direct]
        self.is_free[:n, :-1] = self.is_free[n:, 1 + m if feedthrough else -1 :] = True

    def __call__(self, root: np.ndarray, _start: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The best parameters for errors of covariance root root', and those errors."""
        (m, n), whiten, free = self.H.shape, np.linalg.inv(root), np.flatnonzero(self.is_free)
        gram, sizes = self._gram(whiten @ self.H)
        rows = gram[free]
        target, found = np.zeros((2, *self.is_free.shape))
        target[n:, 1 : 1 + m] = whiten
        found[self.is_free] = solve_normal(rows.take(free, 1), rows @ target.ravel(), sizes[free])
        gain, direct = found[:n], root @ found[n:]
        return np.concatenate([gain.T[1:-1].ravel(), direct[self.is_free[n:]]]), self._errors(gain, direct)

    def _gram(self, H: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The regressors' products, for every entry of [gain; direct], and the size of the terms on the diagonal.

        With the Gramian M = H' H + A' M A, the sum of X' H' H X telescopes to lag sums and one term from the end.
        """
        (m, n), p = H.shape, len(self.products)
        weights = np.eye(n + m)
        M = weights[:n, :n]
        M[:] = H.T @ H
        for square in self.squares:
            M += square.T @ M @ square
        half = weights[:, None, :, None] / 2 * self.products[:, None]
        half[:, :, :n] += (np.vstack([M @ self.A, H]) @ self.cross).transpose(2, 0, 3, 1)
        half = half.reshape((n + m) * p, -1)
        gram = half + half.T
        sizes = np.maximum(gram.diagonal(), np.outer(weights.diagonal(), self.products.diagonal()).ravel())
        gram[: n * p, : n * p] -= self.final.T @ M @ self.final
        return gram, sizes

    def _errors(self, gain: np.ndarray, direct: np.ndarray) -> np.ndarray:
        states = propagated(self.z[:-1] @ gain.T, self.A.T)
        return self.z[1:, 1 : 1 + len(direct)] - states @ self.H.T - self.z[1:] @ direct.T


def solve_normal(gram: np.ndarray, right: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Raises LinAlgError where rounding, in terms of these `sizes` on the diagonal, would cost too many digits."""
    lapack = scipy_linalg().lapack
    if lapack.dpotrf((gram - np.diag(_LEAST_EIGENVALUE * sizes)).T, clean=False, overwrite_a=True)[1]:
        raise np.linalg.LinAlgError("the normal equations are ill-conditioned")
    return lapack.dposv(gram.T, right)[1]


def propagated(drive: np.ndarray, A: np.ndarray, lag: int = 1) -> np.ndarray:
    """x[k] = x[k - lag] A^lag + drive[k], in place in a contiguous `drive`: by doubling, and then block by block."""
    rows, power = drive.reshape(-1, len(A)), np.linalg.matrix_power(A, lag)
    step = lag * len(rows) // len(drive)
    while step < len(rows) and step * len(A) < _BLOCK:
        later = rows[step:]
        later += rows[:-step].dot(power)
        step, power = 2 * step, power.dot(power)
    for first in range(step, len(rows), step):
        later = rows[first : first + step]
        later += rows[first - step : first - step + len(later)].dot(power)
    return drive


def free_responses(A: np.ndarray, H: np.ndarray, steps: int) -> np.ndarray:
    """H A^k for k < steps, over any leading axes."""
    (*batch, m, n), responses, power, times = H.shape, H, A, product_for(A)
    for doubling in range((steps - 1).bit_length()):
        if doubling:
            power = times(power, power)
        if doubling > 5:
            power[np.abs(power) < 1e-60] = 0  # subnormal numbers are slow
        responses = np.concatenate([responses, times(responses, power)], -2)
    return responses[..., : steps * m, :].reshape(*batch, steps, m, n)


def _squares(A: np.ndarray) -> list[np.ndarray]:
    """A, A^2, A^4, ... until the next is negligible."""
    squares = [A]
    while not (size := np.abs(square := squares[-1] @ squares[-1]).max()) < 1e-15:
        if len(squares) > 20 or not size < 1e3:
            raise np.linalg.LinAlgError("the powers of A do not die out, or first grow large")
        squares.append(square)
    return squares


def _polynomials(coefficients: np.ndarray, A: np.ndarray) -> np.ndarray:
    """For each column, the sum of coefficients[d] A^d."""
    n = len(A)
    powers = free_responses(A, np.eye(n), _POWERS)
    total, stride = np.zeros((coefficients.shape[1] * n, n)), powers[-1] @ A
    for first in range(0, len(coefficients), _POWERS)[::-1]:
        part = coefficients[first : first + _POWERS]
        total = total @ stride + (part.T @ powers[: len(part)].reshape(len(part), -1)).reshape(total.shape)
    return total.reshape(-1, n, n)
