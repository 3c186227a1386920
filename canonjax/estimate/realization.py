"""Subspace identification on arrays: from the Gram matrix of a window of z = [y, u] to an innovations form.

Every method finds the state as a linear map of the past, and the model by regression on that state (Larimore 1990).
They differ in how they predict the future and weigh it (Van Overschee and De Moor 1996; Chiuso 2007 for PBSID).
All arrays may have leading batch axes, and degenerate data is regularised, never refused.
"""

import functools
from typing import NamedTuple

import numpy as np

from canonjax.estimate.normal_equations import free_responses
from canonjax.estimate.predictor import MOST_SAMPLES, fit_linear_part
from canonjax.estimate.regularised import (
    RIDGE,
    cholesky,
    divide,
    finite_or_identity,
    identity,
    inverse_of,
    orthonormal,
    product_for,
    scipy_linalg,
    solve,
    triangular_root,
)
from canonjax.estimate.windows import slid

METHODS = ("cca", "n4sid", "moesp", "pbsid")

_LARGEST_POLE = 1 - 1e-4


class Realization(NamedTuple):
    """x[k+1] = F x[k] + B u[k] + K e[k] and y[k] = H x[k] + D u[k] + e[k], with F - K H stable."""

    F: np.ndarray
    B: np.ndarray
    H: np.ndarray
    D: np.ndarray
    K: np.ndarray
    Sigma_e: np.ndarray
    state_cov: np.ndarray


def realize(
    gram: np.ndarray, outputs: int, inputs: int, order: int, past: int, future: int, method: str,
    feedthrough: bool = True,
) -> Realization:  # fmt: skip
    """The model from a `window_gram` at least past + future wide. Its states are uncorrelated, of unit variance."""
    root = _joint_root(finite_or_identity(gram), outputs, inputs, order, past, future, method, feedthrough)
    return _regress(root, outputs, inputs, feedthrough)


def _joint_root(
    gram: np.ndarray, outputs: int, inputs: int, order: int, past: int, future: int, method: str, feedthrough: bool
) -> np.ndarray:
    """The triangular root of the covariance of x[k], u[k], y[k] and x[k+1]."""
    p = outputs + inputs
    size = (past + future) * p
    if order > min(past * p, future * outputs) or size > gram.shape[-1]:
        raise ValueError(
            f"past={past} and future={future} must fit in a window of {gram.shape[-1] // p} samples, "
            f"and each hold {order} states"
        )
    now, shifted, projecting, ahead = _orders(outputs, inputs, past, future, feedthrough)
    root = cholesky(gram.take(now, -2).take(now, -1))
    past_root = root[..., : past * p, : past * p]
    if method == "pbsid":
        state_map = _predictor_states(root, outputs, inputs, past, future, feedthrough, order)
    else:
        given_inputs = cholesky(gram.take(projecting, -2).take(projecting, -1))[..., ahead:, ahead:]
        state_map = _projected_states(given_inputs, past_root, method, order)
    # Triangular whitening keeps the first n states a function of the first n singular vectors.
    state_map = divide(triangular_root(state_map @ past_root), state_map)
    state_map *= np.copysign(1, state_map[..., -p, None])  # a singular vector's sign is arbitrary
    states, next_states = state_map @ root[..., : past * p, :], state_map @ root.take(shifted, -2)
    return triangular_root(np.concatenate([states, root[..., past * p :, :], next_states], -2))


@functools.lru_cache(maxsize=64)
def _orders(
    m: int, r: int, past: int, future: int, feedthrough: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """A window's places of [past, u[k], y[k]], and the next past's among those.

    Then its places of [future inputs, past, future outputs], and the number of those inputs.
    """
    before, after = np.split(np.arange((past + future) * (m + r)).reshape(-1, m + r), [past])
    now = np.concatenate([before, after[0, m:], after[0, :m]], axis=None)
    inputs = after[: None if feedthrough else -1, m:]
    return now, np.argsort(now)[m + r :], np.concatenate([inputs, before, after[:, :m]], axis=None), inputs.size


def _projected_states(root: np.ndarray, past_root: np.ndarray, method: str, order: int) -> np.ndarray:
    """The directions of the past that best explain the future outputs, from their root given the future inputs."""
    past = past_root.shape[-1]
    L_past, explained, L_future = root[..., :past, :past], root[..., past:, :past], root[..., past:, past:]
    if method == "cca":
        # Whitening by the residual gives the canonical variates too, and tells correlations near 1 apart.
        explained = divide(L_future, explained)
    if method == "n4sid":
        return _leading_states(divide(L_past, explained.mT, transposed=True).mT @ past_root, past_root, order)
    return _leading_states(explained, L_past, order)


def _predictor_states(
    root: np.ndarray, m: int, r: int, past: int, future: int, feedthrough: bool, order: int
) -> np.ndarray:
    """The directions of the past that matter most to a long ARX predictor. No future input is used."""
    p, size = m + r, past * (m + r)
    used = size + r * feedthrough
    coefficients = divide(root[..., :used, :used], root[..., -m:, :used].mT, transposed=True).mT[..., :size]
    coefficients = divide(triangular_root(root[..., -m:, used:]), coefficients)
    hankel = np.zeros((*root.shape[:-2], future * m, size))
    for step in range(min(future, past)):
        hankel[..., step * m : (step + 1) * m, step * p :] = coefficients[..., : size - step * p]
    past_root = root[..., :size, :size]
    return _leading_states(hankel @ past_root, past_root, order)


def _leading_states(weighted: np.ndarray, past_root: np.ndarray, order: int) -> np.ndarray:
    return divide(past_root, _leading_directions(weighted, order), transposed=True).mT


def _leading_directions(matrix: np.ndarray, count: int) -> np.ndarray:
    """The first right singular vectors, to scale. Squaring the matrix is quicker, where that loses few digits."""
    if matrix.ndim == 2:
        squares, left, failed = scipy_linalg().lapack.dsyevd(matrix @ matrix.T)
        if not failed and squares[-count] > 1e-11 * squares[-1]:
            return matrix.T @ left[:, : -count - 1 : -1]
    return np.linalg.svd(matrix, full_matrices=False).Vh[..., :count, :].mT


def _regress(root: np.ndarray, m: int, r: int, feedthrough: bool) -> Realization:
    """Regress y on [x, u], and the next x on [x, u, y], from the triangular root of [x, u, y, the next x]."""
    n = (root.shape[-1] - m - r) // 2
    used, known = n + r * feedthrough, n + r + m
    inverse = inverse_of(root[..., :known, :known])
    output_map = root[..., n + r : known, :used] @ inverse[..., :used, : n + r]
    H, D = output_map[..., :n], output_map[..., n:] if feedthrough else np.zeros_like(output_map[..., n:])
    state_map = root[..., known:, :known] @ inverse
    A, G, K = state_map[..., :n], state_map[..., n : n + r], state_map[..., n + r :]
    noise_root, leftover = root[..., n + r : known, used:known], root[..., known:, known:]
    R, F, B = noise_root @ noise_root.mT, A + K @ H, G + K @ D
    K, Sigma_e = _kalman_gain(A, H, K, R, leftover @ leftover.mT)
    return Realization(F - _instability(F - K @ H), B, H, D, K, Sigma_e, np.zeros(F.shape) + identity(n))


def _instability(A: np.ndarray) -> np.ndarray | float:
    """What to take from A to pull its poles in, where rounding has defeated the Riccati equation."""
    power = A
    for _ in range(12):  # a small power shows stability sooner than the eigenvalues do
        power = power @ power
        if (size := np.vdot(power, power)) < 0.4:
            return 0.0
        if not size < 1e50:
            break
    return A * (1 - 1 / np.maximum(np.abs(np.linalg.eigvals(A)).max(-1) / _LARGEST_POLE, 1)[..., None, None])


def _kalman_gain(
    A: np.ndarray, H: np.ndarray, K: np.ndarray, R: np.ndarray, Q: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """K and Sigma_e of x[k+1] = A x + K y + w, y = H x + v, with w and v independent."""
    *batch, n, _ = A.shape
    times = product_for(A)
    # A little noise on every state makes the solution the stabilising one.
    P = Q + 1e-8 * identity(n) * (Q + K @ R @ K.mT)
    power, information = A, H.mT @ solve(R, H)
    for _ in range(20):  # doubling: the error in P is of the size of the power's square
        solved = solve(identity(n) + times(P, information), np.concatenate([power, P], -1))
        damped, posterior, turned = solved[..., :n], solved[..., n:], power.mT
        P = P + times(times(power, posterior), turned)
        information, power = information + times(times(turned, information), damped), times(power, damped)
        size = np.vecdot(entries := power.reshape(*batch, n * n), entries)
        if not np.count_nonzero(active := (size > 1e-9) & (size < 1e60)):
            break
        if batch:
            power[~active] = 0
    P_root = cholesky(finite_or_identity((P + P.mT) / 2))
    seen = H @ P_root
    Sigma_e = (R + seen @ seen.mT) * (1 + RIDGE * identity(R.shape[-1]))
    return K + solve(Sigma_e, seen @ (A @ P_root).mT).mT, Sigma_e


def error_map(realization: Realization, width: int) -> np.ndarray:
    """The matrix that takes a window of `width` samples to the error in predicting its last output from the rest."""
    F, B, H, D, K, Sigma_e, state_cov = realization
    (*batch, m, n), p = H.shape, sum(D.shape[-2:])
    responses = free_responses(F - K @ H, H, width)
    # From a first state of zero, the earlier errors' rows are those of the last, shifted.
    lagged = responses[..., -2::-1, :, :] @ np.concatenate([-K, K @ D - B], axis=-1)[..., None, :, :]
    padded = np.zeros((*batch, m, 2 * width, p))
    padded[..., : width - 1, :] = lagged.swapaxes(-2, -3)
    padded[..., width - 1, :m], padded[..., width - 1, m:] = identity(m), -D
    shifted = slid(padded.reshape(*batch, m, -1), width, width * p, p)
    # They tell of the first state, which is regressed out.
    whiten, seen = inverse_of(cholesky(Sigma_e))[..., None, :, :], responses @ cholesky(state_cov)[..., None, :, :]
    stacked = np.concatenate(
        [np.zeros(F.shape) + identity(n), (whiten @ seen[..., :-1, :, :]).reshape(*batch, -1, n)], -2
    )
    basis = orthonormal(stacked)  # its first rows are the inverse of the triangular factor
    weights = whiten.mT @ (basis[..., n:, :] @ (seen[..., -1, :, :] @ basis[..., :n, :]).mT).reshape(*batch, -1, m, m)
    return shifted[..., 0, :] - (weights.swapaxes(-2, -3).mT @ shifted[..., :0:-1, :]).sum(-3)


def prediction_score(realization: Realization, gram: np.ndarray) -> np.ndarray:
    """The log-likelihood a sample of predicting each window's last output from the rest of the window.

    It ranks realizations on one `gram`: higher is better. The errors are taken under their own covariance.
    """
    return error_score(
        error_map(realization, gram.shape[-1] // sum(realization.D.shape[-2:])), finite_or_identity(gram)
    )


def error_score(errors: np.ndarray, gram: np.ndarray) -> np.ndarray:
    """`prediction_score`, from an `error_map`."""
    return covariance_score((errors @ gram + errors * (RIDGE * gram.diagonal(0, -2, -1)[..., None, :])) @ errors.mT)


def covariance_score(Sigma_e: np.ndarray) -> np.ndarray:
    """The log-likelihood a sample of errors under their own covariance."""
    return -np.log(np.sqrt(2 * np.pi * np.e) * cholesky(Sigma_e).diagonal(0, -2, -1)).sum(-1)


def output_offset(realization: Realization, window_mean: np.ndarray) -> np.ndarray:
    """The outputs' offset that centres the prediction errors. On clean data the outputs' mean is too rough for that."""
    m, r = realization.D.shape[-2:]
    return offsets(error_map(realization, window_mean.shape[-1] // (m + r)), window_mean, m + r, m)


def offsets(errors: np.ndarray, window_mean: np.ndarray, p: int, channels: int) -> np.ndarray:
    """The least offsets of the first `channels` of the p in [y, u] that centre the errors of an `error_map`."""
    passed = errors.reshape(*errors.shape[:-1], -1, p)[..., :channels].sum(-2)
    return _offset_behind(errors @ window_mean[..., None], passed)


def _offset_behind(level: np.ndarray, passed: np.ndarray) -> np.ndarray:
    """Solve passed offset = level. A unit root hides a direction of the offset, which then stays at zero."""
    passed = np.where(np.isfinite(passed), passed, 0.0)
    svd = scipy_linalg().lapack.dgesvd if passed.ndim == 2 else np.linalg.svd
    left, values, right = svd(passed, full_matrices=False)[:3]
    return (right.mT @ ((values / (values**2 + 1e-22))[..., None] * (left.mT @ level)))[..., 0]


def refit_predictor(
    realization: Realization, records: list[np.ndarray], feedthrough: bool = True, most_samples: int = MOST_SAMPLES
) -> tuple[Realization, np.ndarray]:
    """Keep F - K H and H, and refit K, B, D, Sigma_e and the outputs' offset to one system's records z = [y, u, 1].

    The realization comes back as it is, with a zero offset, if the regression is too large, lacks data or overflows.
    """
    F, B, H, D, K, Sigma_e, *_ = realization
    m, A = len(H), F - K @ H
    fitted = fit_linear_part(A, H, np.concatenate([K, B - K @ D], 1), D, Sigma_e, records, feedthrough, most_samples)
    if fitted is None or not np.isfinite(fitted[-1]).all():
        return realization, np.zeros(m)
    return with_linear_part(realization, A, *fitted)


def with_linear_part(
    realization: Realization, A: np.ndarray, gain: np.ndarray, D: np.ndarray, level: np.ndarray, Sigma_e: np.ndarray
) -> tuple[Realization, np.ndarray]:
    """The realization with its own H and this predictor, and the outputs' offset behind the predictor's `level`."""
    H, m = realization.H, len(level)
    K = gain[:, :m]
    offset = _offset_behind(level[:, None], identity(m) - H @ solve(identity(len(A)) - A, K))
    return Realization(A + K @ H, gain[:, m:] + K @ D, H, D, K, Sigma_e, realization.state_cov), offset
