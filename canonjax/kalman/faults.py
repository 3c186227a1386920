"""Why a model has no steady state, or a record no likelihood, in words."""

import numpy as np

from canonjax.arrays import Array
from canonjax.kalman.system import System

_SINGULAR = (
    "the innovations' covariance Sigma_e is singular: the model predicts some combination of the outputs exactly. "
    "Add noise to R, or drop the duplicated output"
)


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


def why_no_likelihood(system: System) -> str:
    if (pole := hidden_pole(system)) is not None and abs(pole) > 1:
        return f"the filter overflows: the outputs do not show the mode at {pole:.4g}, so (F, H) is not detectable"
    if np.linalg.eigvalsh(_correlations(system.noise[system.order :, system.order :])).min() > 1e-12:
        return "the filter overflows: the numbers in y or u are too large, or an unstable F meets too long a gap"
    return _SINGULAR


def why_not_stabilising(A: np.ndarray) -> str | None:
    poles = np.linalg.eigvals(A)
    pole = poles[np.abs(poles).argmax()]
    if abs(pole) < 1 - 1e-11:
        return None
    return (
        f"the model has no stabilising steady state: the mode at {np.real_if_close(pole):.4g} lies on the unit circle "
        "and gets no noise, so the filter never forgets its start. Add noise to Q, or filter with a given P0"
    )


def hidden_pole(system: System) -> complex | None:
    """A pole of F that neither decays nor shows in the outputs."""
    F, H = np.asarray(system.F), np.asarray(system.H)
    rows = [H / np.maximum(np.abs(H).max(1, keepdims=True), 1e-300)]
    radius = max(1.0, np.abs(np.linalg.eigvals(F)).max())
    for _ in range(len(F) - 1):
        rows.append(rows[-1] @ F / radius)
    scale = np.linalg.norm(np.vstack(rows), axis=0)
    scale[scale == 0] = 1.0
    _, values, directions = np.linalg.svd(np.vstack(rows) / scale, full_matrices=False)
    hidden = directions[values <= 1e-12 * values[0]]
    poles = np.linalg.eigvals(hidden @ (scale[:, None] * F / scale) @ hidden.T)
    return max(np.real_if_close(poles), key=abs) if np.any(np.abs(poles) > 1 - 1e-9) else None


def _correlations(cov: np.ndarray) -> np.ndarray:
    scale = np.sqrt(np.maximum(np.diagonal(cov), 1e-300))
    return cov / scale / scale[:, None]
