"""Subspace identification on arrays: from the Gram matrix of a window of z = [y, u] to an innovations form.

Every method finds the state as a linear map of the past, and the model by regression on that state (Larimore 1990).
They differ in how they predict the future and weigh it (Van Overschee and De Moor 1996; Chiuso 2007 for PBSID).
All arrays may have leading batch axes, and degenerate data is regularised, never refused.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from canonjax.estimate.normal_equations import free_responses
from canonjax.estimate.predictor import fit_linear_part
from canonjax.estimate.regularised import RIDGE, cholesky, finite_or_identity, solve, triangular_root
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
    root = _joint_root(gram, outputs, inputs, order, past, future, method, feedthrough)
    return _regress(root, outputs, inputs, feedthrough)


def realize_horizons(
    gram: np.ndarray, outputs: int, inputs: int, order: int, pairs: Iterable[tuple[int, int]], method: str,
    feedthrough: bool,
) -> Realization:  # fmt: skip
    """A batch of models, one for each (past, future)."""
    roots = np.array([_joint_root(gram, outputs, inputs, order, *pair, method, feedthrough) for pair in pairs])
    return _regress(roots, outputs, inputs, feedthrough)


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
    gram = finite_or_identity(gram[..., :size, :size])
    now = np.concatenate([np.arange(past * p), past * p + (np.arange(p) + outputs) % p])
    root = cholesky(gram.take(now, -2).take(now, -1))  # of [past, u[k], y[k]]
    past_root = root[..., : past * p, : past * p]
    if method == "pbsid":
        state_map = _predictor_states(root, outputs, inputs, past, future, feedthrough, order)
    else:
        state_map = _projected_states(gram, past_root, outputs, inputs, method, feedthrough, order)
    # Triangular whitening keeps the first n states a function of the first n singular vectors.
    state_map = np.linalg.solve(triangular_root(state_map @ past_root), state_map)
    states = state_map @ root[..., : past * p, :]
    next_states = state_map @ root[..., np.argsort(now)[p:], :]
    return triangular_root(np.concatenate([states, root[..., past * p :, :], next_states], -2))


def _projected_states(
    gram: np.ndarray, past_root: np.ndarray, m: int, r: int, method: str, feedthrough: bool, order: int
) -> np.ndarray:
    """The directions of the past that best explain the future outputs, given the future inputs."""
    past = np.arange(past_root.shape[-1])
    ahead = np.arange(len(past), gram.shape[-1]).reshape(-1, m + r)
    future_inputs = ahead[: None if feedthrough else -1, m:].ravel()
    index = np.concatenate([future_inputs, past, ahead[:, :m].ravel()])
    root = cholesky(gram.take(index, -2).take(index, -1))[..., len(future_inputs) :, len(future_inputs) :]
    L_past, L_future = root[..., : len(past), : len(past)], root[..., len(past) :, len(past) :]
    explained = root[..., len(past) :, : len(past)]
    if method == "cca":
        # Whitening by the residual gives the canonical variates too, and tells correlations near 1 apart.
        explained = np.linalg.solve(L_future, explained)
    if method == "n4sid":
        return _leading_states(np.linalg.solve(L_past.mT, explained.mT).mT @ past_root, past_root, order)
    return _leading_states(explained, L_past, order)


def _predictor_states(
    root: np.ndarray, m: int, r: int, past: int, future: int, feedthrough: bool, order: int
) -> np.ndarray:
    """The directions of the past that matter most to a long ARX predictor. No future input is used."""
    p, size = m + r, past * (m + r)
    used = size + r * feedthrough
    coefficients = np.linalg.solve(root[..., :used, :used].mT, root[..., -m:, :used].mT).mT[..., :size]
    coefficients = np.linalg.solve(triangular_root(root[..., -m:, used:]), coefficients)
    hankel = np.zeros((*root.shape[:-2], future * m, size))
    for step in range(min(future, past)):
        hankel[..., step * m : (step + 1) * m, step * p :] = coefficients[..., : size - step * p]
    past_root = root[..., :size, :size]
    return _leading_states(hankel @ past_root, past_root, order)


def _leading_states(weighted: np.ndarray, past_root: np.ndarray, order: int) -> np.ndarray:
    return np.linalg.solve(past_root.mT, _leading_directions(weighted, order)).mT


def _leading_directions(matrix: np.ndarray, count: int) -> np.ndarray:
    """The first right singular vectors, to scale. Squaring the matrix is quicker, where that loses few digits."""
    if matrix.ndim == 2:
        squares, left = np.linalg.eigh(matrix @ matrix.T)
        if squares[-count] > 1e-7 * squares[-1]:
            return matrix.T @ left[:, : -count - 1 : -1]
    return np.linalg.svd(matrix, full_matrices=False).Vh[..., :count, :].mT


def _regress(root: np.ndarray, m: int, r: int, feedthrough: bool) -> Realization:
    """Regress y on [x, u], and the next x on [x, u, y], from the triangular root of [x, u, y, the next x]."""
    n = (root.shape[-1] - m - r) // 2
    used, known = n + r * feedthrough, n + r + m
    inverse = np.linalg.inv(root[..., :known, :known])
    output_map = root[..., n + r : known, :used] @ inverse[..., :used, : n + r]
    H, D = output_map[..., :n], output_map[..., n:] if feedthrough else np.zeros_like(output_map[..., n:])
    A, G, K = np.split(root[..., known:, :known] @ inverse, [n, n + r], axis=-1)
    noise_root, leftover = root[..., n + r : known, used:known], root[..., known:, known:]
    R, F, B = noise_root @ noise_root.mT, A + K @ H, G + K @ D
    K, Sigma_e = _kalman_gain(A, H, K, R, leftover @ leftover.mT)
    # Where rounding has defeated the Riccati equation, the predictor's poles are pulled in.
    A = F - K @ H
    excess = np.maximum(np.abs(np.linalg.eigvals(A)).max(-1) / _LARGEST_POLE, 1)[..., None, None]
    return Realization(F - A * (1 - 1 / excess), B, H, D, K, Sigma_e, np.zeros_like(F) + np.eye(n))


def _kalman_gain(
    A: np.ndarray, H: np.ndarray, K: np.ndarray, R: np.ndarray, Q: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """K and Sigma_e of x[k+1] = A x + K y + w, y = H x + v, with w and v independent."""
    identity = np.eye(A.shape[-1])
    # A little noise on every state makes the solution the stabilising one.
    P = Q + 1e-8 * identity * (Q + K @ R @ K.mT)
    power, information = A, H.mT @ np.linalg.solve(R, H)
    active = np.ones((*A.shape[:-2], 1, 1), dtype=bool)
    for _ in range(20):  # doubling: each pass squares the error
        solved = solve(identity + P @ information, np.concatenate([power, P], axis=-1))
        damped, posterior = solved[..., : len(identity)], solved[..., len(identity) :]
        step = power @ posterior @ power.mT
        active &= np.abs(damped).max((-1, -2), keepdims=True) < 1e30
        P, information = P + active * step, information + active * (power.mT @ information @ damped)
        active &= (np.abs(step) > 1e-10 * np.abs(P)).any((-1, -2), keepdims=True)
        if not active.any():
            break
        power = active * (power @ damped)
    P_root = cholesky(finite_or_identity((P + P.mT) / 2))
    seen = H @ P_root
    Sigma_e = R + seen @ seen.mT
    Sigma_e += RIDGE * np.eye(R.shape[-1]) * Sigma_e
    return K + solve(Sigma_e, seen @ (A @ P_root).mT).mT, Sigma_e


def error_map(realization: Realization, width: int) -> np.ndarray:
    """The matrix that takes a window of `width` samples to the error in predicting its last output from the rest."""
    F, B, H, D, K, Sigma_e, state_cov = realization
    *batch, m, n = H.shape
    responses = free_responses(F - K @ H, H, width)
    # From a first state of zero, the earlier errors' rows are those of the last, shifted.
    lagged = responses[..., -2::-1, :, :] @ np.concatenate([-K, K @ D - B], axis=-1)[..., None, :, :]
    last = np.concatenate([lagged.swapaxes(-2, -3).reshape(*batch, m, -1), np.zeros_like(Sigma_e) + np.eye(m), -D], -1)
    earlier = slid(np.concatenate([last, np.zeros_like(last)], -1), width, m + D.shape[-1])[..., :0:-1, :]
    # They tell of the first state, which is regressed out.
    whiten, seen = np.linalg.inv(cholesky(Sigma_e))[..., None, :, :], responses @ cholesky(state_cov)[..., None, :, :]
    evidence = (whiten @ seen[..., :-1, :, :]).reshape(*batch, -1, n)
    basis, triangle = np.linalg.qr(np.concatenate([np.zeros_like(F) + np.eye(n), evidence], -2))
    weights = whiten.mT @ (basis[..., n:, :] @ solve(triangle.mT, seen[..., -1, :, :].mT)).reshape(*batch, -1, m, m)
    return last - (weights.swapaxes(-2, -3).mT @ earlier).sum(-3)


def prediction_score(realization: Realization, gram: np.ndarray) -> np.ndarray:
    """The log-likelihood a sample of predicting each window's last output from the rest of the window.

    It ranks realizations on one `gram`: higher is better. The errors are taken under their own covariance.
    """
    m, r = realization.D.shape[-2:]
    errors = error_map(realization, gram.shape[-1] // (m + r))
    gram = finite_or_identity(gram)
    ridge = RIDGE * np.diagonal(gram, axis1=-2, axis2=-1)[..., None, :]
    root = cholesky((errors @ gram + errors * ridge) @ errors.mT)
    return -np.log(np.abs(np.diagonal(root, axis1=-2, axis2=-1))).sum(-1) - m * (1 + np.log(2 * np.pi)) / 2


def output_offset(realization: Realization, window_mean: np.ndarray) -> np.ndarray:
    """The outputs' offset that centres the prediction errors. On clean data the outputs' mean is too rough for that."""
    return offsets(realization, window_mean, realization.D.shape[-2])


def offsets(realization: Realization, window_mean: np.ndarray, channels: int) -> np.ndarray:
    """The least offsets of the first `channels` of [y, u] that centre the prediction errors."""
    m, r = realization.D.shape[-2:]
    errors = error_map(realization, window_mean.shape[-1] // (m + r))
    passed = errors.reshape(*errors.shape[:-1], -1, m + r)[..., :channels].sum(-2)
    return _offset_behind(errors @ window_mean[..., None], passed)


def _offset_behind(level: np.ndarray, passed: np.ndarray) -> np.ndarray:
    """Solve passed offset = level. A unit root hides a direction of the offset, which then stays at zero."""
    left, values, right = np.linalg.svd(np.where(np.isfinite(passed), passed, 0.0), full_matrices=False)
    return (right.mT @ ((values / (values**2 + 1e-22))[..., None] * (left.mT @ level)))[..., 0]


def refit_predictor(
    realization: Realization, records: list[np.ndarray], feedthrough: bool = True
) -> tuple[Realization, np.ndarray]:
    """Keep F - K H and H, and refit K, B, D, Sigma_e and the outputs' offset to one system's records z = [y, u, 1].

    The realization comes back as it is, with a zero offset, where the regression is too large or the data too short.
    """
    F, B, H, D, K, Sigma_e, *_ = realization
    m, A = len(H), F - K @ H
    fitted = fit_linear_part(A, H, np.hstack([K, B - K @ D]), D, Sigma_e, records, feedthrough)
    if fitted is None:
        return realization, np.zeros(m)
    return with_linear_part(realization, A, *fitted)


def with_linear_part(
    realization: Realization, A: np.ndarray, gain: np.ndarray, D: np.ndarray, level: np.ndarray, Sigma_e: np.ndarray
) -> tuple[Realization, np.ndarray]:
    """The realization with its own H and this predictor, and the outputs' offset behind the predictor's `level`."""
    H, m = realization.H, len(level)
    K = gain[:, :m]
    offset = _offset_behind(level[:, None], np.eye(m) - H @ solve(np.eye(len(A)) - A, K))
    return realization._replace(F=A + K @ H, B=gain[:, m:] + K @ D, D=D, K=K, Sigma_e=Sigma_e), offset
