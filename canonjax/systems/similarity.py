"""Changes of the state's basis."""

from typing import Any

import jax
import numpy as np

from canonjax.arrays import Array, as_float, is_traced, namespace
from canonjax.model import Model, require_one_model
from canonjax.systems.concrete import changed


def transform(model: Model, T: Any) -> Model:
    """The same system with the state T x."""
    require_one_model(model)
    T = as_float("T", T)
    if T.shape != model.F.shape:
        raise ValueError(f"T has shape {T.shape}, expected {model.F.shape}: states by states")
    if not is_traced(T) and not scaled_condition(T) < 1e15:
        raise ValueError("T is singular to working precision or not finite, expected an invertible matrix")
    xp = namespace(model, T)
    return jax.device_put(in_basis(jax.tree.map(xp.asarray, model), T, xp.linalg.inv(T)))


def in_basis(model: Model, T: Array, inverse: Array) -> Model:
    """The model with the state T x, where x = inverse (T x). A T with fewer rows than columns drops states."""

    def covariance(matrix: Array) -> Array:
        moved = T @ matrix @ T.T
        return (moved + moved.T) / 2

    return changed(
        model, F=T @ model.F @ inverse, H=model.H @ inverse, B=T @ model.B, S=T @ model.S, x0=T @ model.x0,
        Q=covariance(model.Q), P0=None if model.P0 is None else covariance(model.P0),
        P0_diffuse=covariance(model.P0_diffuse),
    )  # fmt: skip


def scaled_condition(T: np.ndarray) -> float:
    """The condition number of T under the best scaling of its rows and columns (Bauer 1963): free of units."""
    if not np.isfinite(T).all() or not np.linalg.slogdet(T).sign:
        return np.inf
    amplification = np.abs(np.linalg.inv(T)) @ np.abs(T)
    return float(np.abs(np.linalg.eigvals(amplification)).max()) if np.isfinite(amplification).all() else np.inf


def about_input(model: Model, u_offset: np.ndarray, rcond: float | None = None) -> Model:
    """The same system with another `u_offset`, for a model of NumPy arrays.

    The drift of a mode that integrates, as `rcond` judges it, is left out.
    """
    moved = u_offset - model.u_offset
    rest = np.linalg.lstsq(np.eye(model.order) - model.F, model.B @ moved, rcond=rcond)[0]
    level = model.y_offset + model.H @ rest + model.D @ moved
    return changed(model, x0=model.x0 - rest, u_offset=u_offset, y_offset=level)
