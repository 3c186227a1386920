"""Natural sizes of a model's channels and states. Dividing by them frees a tolerance of the user's units."""

import numpy as np

from canonjax.model import Model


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
