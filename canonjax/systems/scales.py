"""Natural sizes of a model's channels and states. Dividing by them frees a tolerance of the user's units."""

from typing import Any

import jax
import numpy as np

from canonjax.arrays import as_float, is_traced
from canonjax.model import Model, require_one_model


def on_host(model: Model, name: str = "model") -> Model:
    """One model with finite NumPy arrays, for work that branches on their values."""
    require_one_model(model, name)
    if is_traced(model):
        raise ValueError(f"{name} is traced, expected concrete values: call this outside jit, vmap and grad")
    model = jax.tree.map(np.asarray, model)
    for label, array in model.arrays().items():
        if array is not None and not np.isfinite(array).all():
            raise ValueError(f"{name}.{label} holds NaN or infinity, expected finite numbers")
    return model


def changed(model: Model, **arrays: Any) -> Model:
    """A copy with computed arrays, whose rounding is not the user's to answer for, so it is not checked."""
    return Model.unchecked(model.dt, model.delay, **(model.arrays() | arrays))


def as_tolerance(tol: Any) -> float:
    if np.ndim(tol) or not 0 < as_float("tol", tol) < 1:
        raise ValueError(f"tol must be a number between 0 and 1, found {tol!r}")
    return float(tol)


def nonzero(sizes: np.ndarray) -> np.ndarray:
    return np.where(sizes > 0, sizes, 1.0)


def deviations(covariance: np.ndarray) -> np.ndarray:
    return np.sqrt(np.abs(np.diag(covariance)))


def unit_rows(rows: np.ndarray) -> np.ndarray:
    return rows / nonzero(np.linalg.norm(rows, axis=-1, keepdims=True))


def covariance_root(covariance: np.ndarray) -> np.ndarray:
    """A square G with G G' = covariance, and no part in directions that only rounding gave a variance."""
    spread = deviations(covariance)
    variances, axes = np.linalg.eigh(covariance / np.outer(nonzero(spread), nonzero(spread)))
    return spread[:, None] * (axes * np.sqrt(np.where(variances > 1e-14, variances, 0))) @ axes.T


def visibility(F: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """How strongly each row sees each state, now or later. Without cancellation, it is 0 only where no path leads."""
    paths = np.abs(F) / max(1, np.abs(np.linalg.eigvals(np.abs(F))).max())
    seen = np.abs(rows)
    for _ in range(len(F).bit_length()):
        seen, paths = seen + seen @ paths, paths @ paths
    return seen


def output_scale(model: Model) -> np.ndarray:
    """The size of each output's noise, or where one has none, of its gains."""
    seen = visibility(model.F, model.H)
    noise = seen @ deviations(model.Q) + deviations(model.R)
    if noise.all():
        return noise
    gains = np.column_stack([noise, seen @ np.abs(model.B) + np.abs(model.D)])
    if not gains.any(axis=1).all():
        gains = np.column_stack([gains, seen])
    return _row_sizes(gains)


def input_scale(model: Model, B: np.ndarray, D: np.ndarray | float = 0) -> np.ndarray:
    """The effect of each column of B and D on the outputs, in units of `output_scale`."""
    gains = visibility(model.F, model.H) @ np.abs(B) + np.abs(D)
    return nonzero((gains / output_scale(model)[:, None]).max(axis=0))


def state_weights(model: Model) -> np.ndarray:
    """The effect of each state on the outputs. A state times its weight has no unit."""
    return visibility(model.F, model.H / output_scale(model)[:, None]).max(axis=0)


def state_reach(model: Model, sources: np.ndarray) -> np.ndarray:
    """How far the columns of `sources` move each state."""
    return visibility(model.F.T, sources.T).max(axis=0, initial=0)


def _row_sizes(gains: np.ndarray) -> np.ndarray:
    """The row factors of the best fit of log gain = row + column to the gains that are not zero."""
    present, logs = gains > 0, np.log(nonzero(gains))
    shares = present / nonzero(present.sum(axis=0))
    normal = np.diag(present.sum(axis=1)) - shares @ present.T
    return np.exp(np.linalg.lstsq(normal, logs.sum(axis=1) - shares @ logs.sum(axis=0), rcond=1e-10)[0])
