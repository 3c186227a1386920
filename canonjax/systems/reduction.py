"""Minimal realization."""

import jax
import numpy as np

from canonjax.arrays import as_fraction
from canonjax.model import Model
from canonjax.systems.concrete import as_concrete
from canonjax.systems.scales import nonzero, state_weights
from canonjax.systems.similarity import in_basis
from canonjax.systems.structure import RANK_TOLERANCE, chain_basis, scaled_sources


def minimal(model: Model, *, tol: float = RANK_TOLERANCE) -> Model:
    """The model without the states that no output shows or that nothing moves. Every likelihood stays as it is.

    The noise and the first state count as inputs. A model that is minimal comes back as it is. One without dynamics
    keeps a single idle state, as a model needs one.
    """
    host = as_concrete(model)
    moved = np.column_stack([host.B, host.x0, *([_growing_modes(host)] if host.P0 is None else [])])
    covariances = [matrix for matrix in (host.Q, host.P0, host.P0_diffuse) if matrix is not None]
    T, inverse = essential_part(host, moved, covariances, as_fraction("tol", tol))
    if len(T) == host.order:
        return model
    if not len(T):
        T, inverse = np.zeros((1, host.order)), np.zeros((host.order, 1))
    return jax.device_put(in_basis(host, T, inverse))


def essential_part(
    model: Model, B: np.ndarray, covariances: list[np.ndarray], tol: float = RANK_TOLERANCE
) -> tuple[np.ndarray, np.ndarray]:
    """T and a right inverse, where T x is the observable part of what B and noise of these covariances can move."""
    sources, reach = scaled_sources(model, B, covariances)
    weights = state_weights(model)
    shown = chain_basis(model.F, model.H, weights, tol)[0] * weights
    moved = (chain_basis(model.F.T, sources.T, reach, tol)[0] * reach).T
    left, sizes, right = np.linalg.svd(shown @ moved, full_matrices=False)
    kept = sizes > tol * (weights * reach).max()
    root = np.sqrt(sizes[kept])
    return (left[:, kept] / root).T @ shown, moved @ (right[kept].T / root)


def _growing_modes(model: Model) -> np.ndarray:
    """The filter's steady state is uncertain of every unstable mode, even of one that gets no noise."""
    import scipy.linalg

    weights = nonzero(state_weights(model))[:, None]
    _, vectors, count = scipy.linalg.schur(
        weights * model.F / weights.T, sort=lambda real, imaginary: np.hypot(real, imaginary) > 1 + 1e-9
    )
    return vectors[:, :count] / weights
