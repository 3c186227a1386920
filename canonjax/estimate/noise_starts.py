"""Starting covariances of a form's kind, from a gain and an innovations covariance. Batched over problems."""

import numpy as np

from canonjax.estimate.regularised import cholesky, finite_or_identity, solve
from canonjax.forms.layout import Layout

_LARGEST_MATCH = 20  # states and outputs
_PROJECTIONS = 100
_LEAST_VARIANCE = 0.003


def split_noise(layout: Layout, theta: np.ndarray, K: np.ndarray, Sigma_e: np.ndarray, process: float) -> np.ndarray:
    """A noise of the form's kind that gives about this gain. Outside the innovations form it is nonsingular."""
    n = layout.form.order
    columns = np.concatenate([K, np.broadcast_to(np.eye(layout.outputs), Sigma_e.shape)], axis=-2)
    noise = columns @ Sigma_e @ columns.mT
    if not layout.is_innovations:
        correlated = layout.form.noise == "correlated"
        noise[:, :n, :n] += (0.01 if correlated else process) * unseen_covariance(
            theta[:, :n, :n], theta[:, n:, :n], Sigma_e
        )
        if not correlated:
            noise[:, n:, n:] -= _due_to_states(theta[:, n:, :n], Sigma_e, process)
    return noise


def _due_to_states(H: np.ndarray, Sigma_e: np.ndarray, share: float) -> np.ndarray:
    """That share of Sigma_e. If the outputs outnumber the states, it lies in H's range, and is a larger share there."""
    m, n = H.shape[-2:]
    if m <= n:
        return share * Sigma_e
    root = cholesky(Sigma_e)
    columns = root @ np.linalg.qr(np.nan_to_num(solve(root, H))).Q
    return (1 - (1 - share) * n / m) * columns @ columns.mT


def unseen_covariance(F: np.ndarray, H: np.ndarray, Sigma_e: np.ndarray) -> np.ndarray:
    """A covariance of the state that shows in the next outputs about as much as their innovations do."""
    n = F.shape[-1]
    rows, information = solve(cholesky(Sigma_e), H), np.zeros_like(F)
    for _ in range(n):
        information, rows = information + rows.mT @ rows, rows @ F
    inverse = solve(cholesky(finite_or_identity(information), 1e-10), np.broadcast_to(np.eye(n), F.shape))
    return inverse.mT @ inverse


def matched_noise(
    layout: Layout, theta: np.ndarray, K: np.ndarray, Sigma_e: np.ndarray, noise: np.ndarray
) -> np.ndarray:
    """`noise`, moved towards those that give exactly this gain, by alternating projections.

    Those are the innovations form's noise plus [[P, 0], [0, 0]] - [F; H] P [F; H]', for any P.
    """
    (count, n, m), size = K.shape, noise.shape[-1]
    if layout.form.noise in ("correlated", "innovations") or size > _LARGEST_MATCH:
        return noise
    unit = np.zeros_like(noise)
    unit[:, :n, :n] = cholesky(finite_or_identity(unseen_covariance(theta[:, :n, :n], theta[:, n:, :n], Sigma_e)))
    unit[:, n:, n:] = cholesky(Sigma_e)
    columns = solve(unit, np.concatenate([K, np.broadcast_to(np.eye(m), Sigma_e.shape)], axis=-2))
    exact, spread = columns @ Sigma_e @ columns.mT, np.nan_to_num(solve(unit, theta[..., :n] @ unit[:, :n, :n]))
    slopes = np.kron(*[np.eye(size, n)] * 2) - np.einsum("rik,rjl->rijkl", spread, spread).reshape(count, size**2, -1)
    span = np.linalg.qr(slopes).Q
    blocks = np.equal.outer(*[np.arange(size) < n] * 2)
    current = solve(unit, solve(unit, noise).mT)
    for _ in range(_PROJECTIONS):
        consistent = exact + (span @ (span.mT @ (current - exact).reshape(count, -1, 1))).reshape(exact.shape)
        variances, axes = np.linalg.eigh(finite_or_identity((1.9 * consistent - 0.9 * current) * blocks))
        current = axes * np.maximum(variances, _LEAST_VARIANCE)[:, None] @ axes.mT
    return unit @ current @ unit.mT
