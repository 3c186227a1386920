"""Least squares on the predictor x[k+1] = A x + gain [y, u], y[k] = H x + D u + level + e, given A and H."""

import contextlib
from collections.abc import Callable

import numpy as np

from canonjax.estimate.normal_equations import NormalEquations, free_responses, propagated, solve_normal
from canonjax.estimate.regularised import cholesky, inverse_of, orthonormal, upper_factor
from canonjax.estimate.windows import slid

MOST_SAMPLES = 4000
_MOST_WORK = 1e9  # rows times columns squared
# The normal equations are quicker than a table of more work than this, up to this order.
_SMALL_WORK = 3e6
_LARGEST_ORDER = 40
_LAGS = 16  # that one product filters, before the recursion takes over

# From a root of Sigma_e and the parameters so far, to the best parameters and their errors.
Solver = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


def fit_linear_part(
    A: np.ndarray, H: np.ndarray, gain: np.ndarray, D: np.ndarray, Sigma_e: np.ndarray, records: list[np.ndarray],
    feedthrough: bool, most_samples: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray] | None:  # fmt: skip
    """The best gain, D, level and Sigma_e for records z = [y, u, 1], each with a free first state.

    What the data does not determine stays as given. None if the affordable samples are too few.
    """
    (m, n), r = H.shape, D.shape[1]
    theta = np.concatenate([gain.T, np.concatenate([D[:, : r * feedthrough], np.zeros((m, 1))], 1)], axis=None)
    pieces = _affordable(records, min(most_samples, int(_MOST_WORK / (m * len(theta) ** 2))), n)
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
    return theta[: gain.size].reshape(-1, n).T, direct[:, :-1] if feedthrough else D, direct[:, -1], Sigma_e


def is_nearly_exact(Sigma_e: np.ndarray) -> bool:
    """Whether errors this small, in standardised data, are blurred by the rounding of its sums of products."""
    return bool(np.linalg.eigvalsh(Sigma_e)[0] < 1e-10)


def _reweighted(solver: Solver, theta: np.ndarray, Sigma_e: np.ndarray, used_up: int) -> tuple[np.ndarray, np.ndarray]:
    m = len(Sigma_e)
    for _ in range(1 if m == 1 else 2):
        theta, errors = solver(cholesky(Sigma_e, 0.0), theta)
        Sigma_e = errors.T @ errors / (len(errors) - used_up / m)
        Sigma_e.flat[:: m + 1] = (1 + 1e-13) * Sigma_e.diagonal() + 1e-20
    return theta, Sigma_e


def _by_table(A: np.ndarray, H: np.ndarray, pieces: list[np.ndarray], feedthrough: bool) -> Solver:
    m, n = H.shape
    tables = [_regressors(A, H, z, feedthrough) for z in pieces]

    def solver(root: np.ndarray, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        whiten = inverse_of(root)
        parts = [_without_first_state(whiten.dot(one.reshape(m, -1)).reshape(one.shape), n) for one in tables]
        rows = (np.concatenate(parts, 1) if parts[1:] else parts[0]).reshape(-1, n + len(theta) + 1)
        regressors, target = rows[:, n:-1], rows[:, -1]
        theta = theta + _least_squares(regressors, target - regressors @ theta)
        return theta, root.dot((target - regressors @ theta).reshape(m, -1)).T

    return solver


def _least_squares(regressors: np.ndarray, target: np.ndarray) -> np.ndarray:
    """The shortest solution, in columns of unit length. The normal equations serve where they lose few digits."""
    gram = regressors.T @ regressors
    try:
        return solve_normal(gram, target @ regressors, gram.diagonal())
    except np.linalg.LinAlgError:
        scale = np.sqrt(gram.diagonal()) + 1e-100
        triangle = upper_factor(np.column_stack([regressors, target]))
        return np.linalg.lstsq(triangle[:, :-1] / scale, triangle[:, -1], rcond=1e-10)[0] / scale


def _affordable(records: list[np.ndarray], budget: int, order: int) -> list[np.ndarray]:
    """The first `budget` samples, without pieces that their own first state would explain."""
    pieces = []
    for z in records:
        if min(len(z), budget) > order:
            pieces.append(z[:budget])
            budget -= len(pieces[-1])
    return pieces


def _regressors(A: np.ndarray, H: np.ndarray, z: np.ndarray, feedthrough: bool) -> np.ndarray:
    """(m, N, columns): the prediction's derivatives by the first state, by gain', by [D, level], and last y itself."""
    (m, n), (N, p) = H.shape, z.shape
    drive = np.zeros((p, N + _LAGS - 1))  # the first state is the gain of an impulse
    drive[0, _LAGS - 1], drive[1:, _LAGS:] = 1, z[:-1, :-1].T
    recent = slid(drive, N, _LAGS).swapaxes(0, 1).reshape(-1, _LAGS)
    lately = recent.dot(free_responses(A, H, _LAGS)[::-1].reshape(_LAGS, -1))
    filtered = propagated(lately.reshape(N, p, m, n), A, _LAGS).transpose(2, 0, 1, 3)
    present = z[:, m if feedthrough else -1 :]
    table = np.zeros((m, N, p * n + m * present.shape[1] + 1))
    table[..., : p * n].reshape(m, N, p, n)[:], table[..., -1] = filtered, z[:, :m].T
    for i, own in enumerate(table):
        own[:, p * n + i * present.shape[1] :][:, : present.shape[1]] = present
    return table


def _without_first_state(table: np.ndarray, n: int) -> np.ndarray:
    """The table, less what its first n columns explain. It is changed in place."""
    rows = table.reshape(-1, table.shape[-1])
    basis = orthonormal(rows[:, :n])
    rows -= basis.dot(basis.T.dot(rows))
    return table
