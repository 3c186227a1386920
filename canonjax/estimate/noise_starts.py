"""Starting covariances of a form's kind, from a gain and an innovations covariance. Batched over problems."""

import numpy as np

from canonjax.estimate.regularised import cholesky, finite_or_identity, solve
from canonjax.forms.layout import Layout

_LARGEST_MATCH = 20  # states and outputs
_SCALINGS, _PACE = 40, 0.8  # at a pace of 1 the largest noise would swing for ever
_LEAST_SHARE = 0.003  # of the outputs' spectrum, that each direction of the noise keeps
# The frequencies are pi times the squares of these, as slow modes have narrow peaks.
_GRID = (np.arange(32) + 0.5) / 32
_POINTS, _WEIGHTS = np.exp(1j * np.pi * _GRID**2), _GRID / _GRID.sum()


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


def matched_noise(layout: Layout, theta: np.ndarray, taps: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """`noise`, moved to where theta's spectrum is most like the data's, by Whittle's likelihood.

    `taps` are their `whitening_taps`. Each step scales a factor of the noise by about the ratio of the two spectra.
    """
    slots, m, n = layout.noise, layout.outputs, layout.form.order
    if layout.form.noise in ("correlated", "innovations") or n + m > _LARGEST_MATCH:
        return noise
    whitening = np.einsum("fk,rkij->rfij", _POINTS[:, None] ** -np.arange(taps.shape[1]), taps)
    states = _response(theta[:, :n, :n], theta[:, n:, :n])
    # The responses to the noises, whitened so that the data's spectrum is the identity.
    whitened = np.concatenate([whitening @ states, whitening], axis=-1)

    def free_part(matrix: np.ndarray) -> np.ndarray:
        return slots.fill(slots.read(matrix)) - slots.fixed

    def integral(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        left, right = (part.reshape(len(part), -1, n + m) for part in (left * _WEIGHTS[:, None, None], right))
        return free_part((left.conj().mT @ right).real)

    noise, unused = free_part(noise), np.diag(~slots.free.diagonal())
    for _ in range(_SCALINGS):
        pull = solve(whitened @ (noise + slots.fixed)[:, None] @ whitened.conj().mT, whitened)
        inverse = solve(integral(whitened, pull) + unused, np.broadcast_to(np.eye(n + m), noise.shape))
        step = (1 - _PACE) * np.eye(n + m) + _PACE * inverse @ integral(pull, pull)
        noise = step @ noise @ step.mT
    return free_part(noise + _LEAST_SHARE * inverse) + slots.fixed


def _response(F: np.ndarray, H: np.ndarray) -> np.ndarray:
    """H (z I - F)^-1 at each frequency."""
    shifted = _POINTS[:, None, None] * np.eye(F.shape[-1]) - F[:, None]
    return solve(shifted.mT, np.broadcast_to(H.mT[:, None], (*shifted.shape[:-1], H.shape[-2])) + 0j).mT
