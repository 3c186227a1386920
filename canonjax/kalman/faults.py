"""Why a model has no steady state, or a record no likelihood, in words."""

import math

import numpy as np

from canonjax.arrays import Array
from canonjax.kalman.system import System

_SINGULAR = (
    "the innovations' covariance Sigma_e is singular: the model predicts some combination of the outputs exactly. "
    "Add noise to R, or drop the duplicated output"
)


class NotFinite(ValueError):
    """A route has found no log-likelihood."""


def is_singular(weight: Array, variances: Array) -> Array:
    """For each output, whether the others leave of its innovation's variance only rounding."""
    return weight.diagonal(axis1=-2, axis2=-1) * variances > 1e14


def why_no_steady_state(system: System) -> str:
    if (pole := hidden_pole(system)) is not None:
        return (
            f"the model has no steady state: (F, H) is not detectable, as the outputs do not show the mode at "
            f"{pole:.4g}, which does not decay. Give P0 to filter it all the same"
        )
    return f"the model has no steady state: {_SINGULAR}"


def require_finite(loglik: float, system: System) -> None:
    if not math.isfinite(loglik):
        raise NotFinite(_why_no_likelihood(system))


def _why_no_likelihood(system: System) -> str:
    if (pole := hidden_pole(system)) is not None and abs(pole) > 1 + 1e-4:
        return f"the filter overflows: the outputs do not show the mode at {pole:.4g}, so (F, H) is not detectable"
    if len(_directions(system.noise[system.order :, system.order :])) == len(system.H):
        return (
            "the filter is lost to overflow or rounding: an unstable F meets too long a gap, the model's basis is too "
            "ill-conditioned, or the numbers in y or u are too large"
        )
    return _SINGULAR


def why_not_stabilising(system: System, A: np.ndarray) -> str | None:
    poles = np.linalg.eigvals(A)
    lasting = [pole for pole in poles if abs(pole) > 1 - 1e-11]
    if not lasting and np.abs(poles).max() > 0.9:
        # Rounding in Q is enough to draw such a mode inside the circle, by a root of the rounding error.
        quiet = _hidden_part(system.F.T, _directions(system.noise[: system.order, : system.order]))
        lasting = [z for z in np.sign(np.linalg.eigvals(quiet)) if z and _is_pole(quiet, z)]
    if not lasting:
        return None
    return (
        f"the model has no stabilising steady state: the mode at {np.real_if_close(lasting[0]):.4g} lies on the unit "
        "circle and gets no noise, so the filter never forgets its start. Add noise to Q, or filter with a given P0"
    )


def hidden_pole(system: System) -> complex | None:
    """A pole of F that neither decays nor shows in the outputs."""
    poles = np.linalg.eigvals(_hidden_part(system.F, system.H))
    return max(np.real_if_close(poles), key=abs) if np.any(np.abs(poles) > 1 - 1e-9) else None


def _hidden_part(F: np.ndarray, H: np.ndarray) -> np.ndarray:
    """F on the subspace that H never shows."""
    if not H.any():
        return F
    rows = [H / np.maximum(np.abs(H).max(1, keepdims=True), 1e-300)]
    radius = max(1.0, np.abs(np.linalg.eigvals(F)).max())
    for _ in range(len(F) - 1):
        rows.append(rows[-1] @ F / radius)
    scale = np.linalg.norm(np.vstack(rows), axis=0)
    scale[scale == 0] = 1.0
    _, values, directions = np.linalg.svd(np.vstack(rows) / scale, full_matrices=False)
    hidden = directions[values <= 1e-12 * values[0]]
    return hidden @ (scale[:, None] * F / scale) @ hidden.T


def _is_pole(F: np.ndarray, z: complex) -> bool:
    return bool(np.linalg.svd(F - z * np.eye(len(F)), compute_uv=False)[-1] < 1e-11)


def _directions(cov: np.ndarray) -> np.ndarray:
    """Rows that span a covariance's range, rounding aside."""
    scale = np.sqrt(np.abs(np.diagonal(cov)))
    values, vectors = np.linalg.eigh(cov / np.maximum(np.outer(scale, scale), 1e-300))
    return vectors.T[values > 1e-14] * scale
