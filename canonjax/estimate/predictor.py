"""Least squares on the predictor x[k+1] = A x + gain [y, u], y[k] = H x + D u + level + e, given A and H."""

import contextlib
from collections.abc import Callable

import numpy as np

from canonjax.estimate.normal_equations import NormalEquations, free_responses

MOST_SAMPLES = 4000
_MOST_WORK = 1e9  # rows times columns squared
# The normal equations are quicker than a table of more work than this, up to this order.
_SMALL_WORK = 4e5
_LARGEST_ORDER = 40

# From a root of Sigma_e and the parameters so far, to the best parameters and their errors.
Solver = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


def fit_linear_part(
    A: np.ndarray, H: np.ndarray, gain: np.ndarray, D: np.ndarray, Sigma_e: np.ndarray, records: list[np.ndarray],
    feedthrough: bool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray] | None:  # fmt: skip
    """The best gain, D, level and Sigma_e for records z = [y, u, 1], each with a free first state.

    What the data does not determine stays as given. None if the affordable samples are too few.
    """
    (m, n), r = H.shape, D.shape[1]
    theta = np.concatenate([gain.ravel(), np.c_[D[:, : r * feedthrough], np.zeros(m)].ravel()])
    pieces = _affordable(records, min(MOST_SAMPLES, int(_MOST_WORK / (m * len(theta) ** 2))), n)
    samples = sum(map(len, pieces))
    spare = samples - (len(theta) + n * len(pieces)) / m
    if spare < max(samples / 2, 2 * m) or not all(np.isfinite(z).all() for z in pieces):
        return None
    solved = None
    is_quicker = len(pieces) == 1 and n <= _LARGEST_ORDER and samples * m * len(theta) ** 2 > _SMALL_WORK
    if is_quicker and not is_nearly_exact(Sigma_e):
        with contextlib.suppress(np.linalg.LinAlgError):
            solved = _reweighted(NormalEquations(A, H, pieces[0], feedthrough), theta, Sigma_e, n)
    theta, Sigma_e = solved or _reweighted(_by_table(A, H, pieces, feedthrough), theta, Sigma_e, n * len(pieces))
    direct = theta[gain.size :].reshape(m, -1)
    return theta[: gain.size].reshape(gain.shape), direct[:, :-1] if feedthrough else D, direct[:, -1], Sigma_e


def is_nearly_exact(Sigma_e: np.ndarray) -> bool:
    """Whether errors this small, in standardised data, are blurred by the rounding of its sums of products."""
    return bool(np.linalg.eigvalsh(Sigma_e)[0] < 1e-10)


def _reweighted(solver: Solver, theta: np.ndarray, Sigma_e: np.ndarray, used_up: int) -> tuple[np.ndarray, np.ndarray]:
    m = len(Sigma_e)
    for _ in range(1 if m == 1 else 2):
        theta, errors = solver(np.linalg.cholesky(Sigma_e), theta)
        Sigma_e = errors.T @ errors / (len(errors) - used_up / m)
        Sigma_e += np.diag(1e-13 * np.diag(Sigma_e) + 1e-20)
    return theta, Sigma_e


def _by_table(A: np.ndarray, H: np.ndarray, pieces: list[np.ndarray], feedthrough: bool) -> Solver:
    responses = free_responses(A, H, max(map(len, pieces)))
    tables = [_regressors(responses[: len(z)], z, feedthrough) for z in pieces]

    def solver(root: np.ndarray, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        whiten = np.linalg.inv(root)
        table = np.vstack([_without_first_state(whiten @ t, whiten @ responses[: len(t)]) for t in tables])
        regressors, target = table[:, :-1], table[:, -1]
        theta = theta + _least_squares(regressors, target - regressors @ theta)
        return theta, (target - regressors @ theta).reshape(-1, len(H)) @ root.T

    return solver


def _least_squares(regressors: np.ndarray, target: np.ndarray) -> np.ndarray:
    """The shortest solution, in columns of unit length. The normal equations serve where they lose few digits."""
    gram = regressors.T @ regressors
    scale = np.sqrt(gram.diagonal()) + 1e-100
    gram /= scale * scale[:, None]
    if np.linalg.eigvalsh(gram)[0] > 1e-5:
        return np.linalg.solve(gram, target @ regressors / scale) / scale
    return np.linalg.lstsq(regressors / scale, target, rcond=1e-10)[0] / scale


def _affordable(records: list[np.ndarray], budget: int, order: int) -> list[np.ndarray]:
    """The first `budget` samples, without pieces that their own first state would explain."""
    pieces = []
    for z in records:
        if min(len(z), budget) > order:
            pieces.append(z[:budget])
            budget -= len(pieces[-1])
    return pieces


def _regressors(responses: np.ndarray, z: np.ndarray, feedthrough: bool) -> np.ndarray:
    """(N, m, parameters + 1): the prediction's derivatives by the gain, by [D, level], and last y itself."""
    N, m, _ = responses.shape
    size = 1 << (2 * N - 1).bit_length()
    spectra = np.fft.rfft(responses.transpose(1, 2, 0), size)[:, :, None] * np.fft.rfft(z[:, :-1].T, size)
    filtered = np.zeros((N, m, spectra[0, ..., 0].size))
    filtered[1:] = np.fft.irfft(spectra, size).reshape(m, -1, size)[..., : N - 1].transpose(2, 0, 1)
    direct = np.eye(m)[:, :, None] * z[:, None, None, m if feedthrough else -1 :]
    return np.concatenate([filtered, direct.reshape(N, m, -1), z[:, :m, None]], axis=-1)


def _without_first_state(table: np.ndarray, responses: np.ndarray) -> np.ndarray:
    """The table's rows, less what a free first state explains. It is changed in place."""
    rows, basis = table.reshape(-1, table.shape[-1]), np.linalg.qr(responses.reshape(-1, responses.shape[-1]))[0]
    rows -= basis @ (basis.T @ rows)
    return rows
