"""Controllability and observability."""

import numpy as np

from canonjax.arrays import as_choice, as_fraction
from canonjax.model import Model
from canonjax.systems.concrete import as_concrete
from canonjax.systems.response import poles
from canonjax.systems.scales import (
    covariance_root,
    deviations,
    input_scale,
    nonzero,
    state_reach,
    state_weights,
    unit_rows,
)

RANK_TOLERANCE = 1e-10


def observability_matrix(model: Model) -> np.ndarray:
    """H, H F, ..., H F^(n-1), one below the other."""
    model = as_concrete(model)
    return row_powers(model.F, model.H, model.order).reshape(-1, model.order)


def controllability_matrix(model: Model, by: str = "auto") -> np.ndarray:
    """G, F G, ..., F^(n-1) G, side by side.

    G is B for by="inputs", a square root of Q for "noise", and the two joined for "both". "auto" takes the inputs
    if the model has any, and else the noise.
    """
    model = as_concrete(model)
    return row_powers(model.F.T, np.hstack(_drives(model, by)).T, model.order).reshape(-1, model.order).T


def observability_gramian(model: Model) -> np.ndarray:
    """The W with W = F' W F + H' H, for a stable model."""
    model = _stable(model)
    return _gramian(model.F.T, model.H.T, state_weights(model))


def controllability_gramian(model: Model, by: str = "auto") -> np.ndarray:
    """The W with W = F W F' + G G', for a stable model. With by="noise" it is the state's stationary covariance."""
    model = _stable(model)
    G = np.hstack(_drives(model, by))
    return _gramian(model.F, G, state_reach(model, G))


def is_observable(model: Model, *, tol: float = RANK_TOLERANCE) -> bool:
    """Whether the outputs show every direction of the state."""
    model = as_concrete(model)
    return sum(observability_indices(model, tol=tol)) == model.order


def is_controllable(model: Model, by: str = "auto", *, tol: float = RANK_TOLERANCE) -> bool:
    """Whether every direction of the state can be moved. See `controllability_matrix` for `by`."""
    model = as_concrete(model)
    B, noise = _drives(model, by)
    sources, reach = scaled_sources(model, B, [noise @ noise.T])
    return len(chain_basis(model.F.T, sources.T, reach, as_fraction("tol", tol))[0]) == model.order


def observability_indices(model: Model, *, by_output: bool = False, tol: float = RANK_TOLERANCE) -> tuple[int, ...]:
    """How many rows h_i F^k each output adds, taken power by power (set A) or output by output (set B)."""
    model = as_concrete(model)
    return chain_basis(model.F, model.H, state_weights(model), as_fraction("tol", tol), by_output)[1]


def row_powers(F: np.ndarray, H: np.ndarray, count: int) -> np.ndarray:
    """H, H F, ..., H F^(count - 1), with shape (..., count, outputs, states)."""
    powers = [H]
    for _ in range(count - 1):
        powers.append(powers[-1] @ F)
    return np.stack(powers, axis=-3)


def chain_basis(
    F: np.ndarray, H: np.ndarray, weights: np.ndarray, tol: float, by_output: bool = False
) -> tuple[np.ndarray, tuple[int, ...]]:
    """Orthonormal rows that span all h_i F^k for the state `weights * x`, and how many each h_i gave.

    As in Arnoldi's method, F multiplies what was new in a row, so no ill-conditioned power is formed.
    """
    F = weights[:, None] * F / nonzero(weights)
    size = np.linalg.norm(F, 2) or 1.0
    waiting = list(enumerate(unit_rows(H / nonzero(weights))))
    basis, lengths = np.zeros((0, len(F))), [0] * len(H)
    while waiting and len(basis) < len(F):
        output, row = waiting.pop(0)
        for _ in range(2):
            row = row - (basis @ row) @ basis
        if np.linalg.norm(row) > tol:
            basis = np.vstack([basis, unit_rows(row)])
            lengths[output] += 1
            waiting.insert(0 if by_output else len(waiting), (output, basis[-1] @ F / size))
    return basis, tuple(lengths)


def scaled_sources(model: Model, B: np.ndarray, covariances: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Columns that span B and the covariances, each of unit effect on the outputs, and how far they move each state."""
    # A covariance's own columns span its range to full precision; a factor would have only half the digits.
    spans = [matrix / nonzero(deviations(matrix)) for matrix in covariances]
    sources = np.hstack([B / input_scale(model, B), *(span / input_scale(model, span).max() for span in spans)])
    return sources, state_reach(model, sources)


def _drives(model: Model, by: str) -> tuple[np.ndarray, np.ndarray]:
    """The columns of the inputs and of the noise that `by` selects."""
    if as_choice("by", by, ("auto", "inputs", "noise", "both")) == "auto":
        by = "inputs" if model.n_inputs else "noise"
    nothing = np.zeros((model.order, 0))
    return nothing if by == "noise" else model.B, nothing if by == "inputs" else covariance_root(model.Q)


def _stable(model: Model) -> Model:
    model = as_concrete(model)
    radius = abs(poles(model)[0])
    if radius >= 1 - 1e-12:
        raise ValueError(f"model has a pole of modulus {radius:.6g}; a gramian needs them all inside the unit circle")
    return model


def _gramian(F: np.ndarray, G: np.ndarray, reach: np.ndarray) -> np.ndarray:
    import scipy.linalg

    divisor = nonzero(reach)[:, None]
    W = scipy.linalg.solve_discrete_lyapunov(F * reach / divisor, (G / divisor) @ (G / divisor).T)
    return (W + W.T) / 2 * np.outer(reach, reach)
