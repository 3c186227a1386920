"""Transmission zeros, by the reduction of Emami-Naeini and Van Dooren (1982)."""

import numpy as np

from canonjax.arrays import as_fraction
from canonjax.model import Model
from canonjax.systems.concrete import as_concrete
from canonjax.systems.reduction import essential_part
from canonjax.systems.scales import input_scale, output_scale
from canonjax.systems.structure import RANK_TOLERANCE

Matrices = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]


def zeros(model: Model, *, tol: float = RANK_TOLERANCE) -> np.ndarray:
    """The finite z at which the gain from the inputs to the outputs loses rank, the largest first.

    Delays and cancelled modes are left out. A model may have any number of inputs and outputs.
    """
    model, tol = as_concrete(model), as_fraction("tol", tol)
    T, inverse = essential_part(model, model.B, [], tol)
    outputs, inputs = output_scale(model)[:, None], input_scale(model, model.B, model.D)
    system = T @ model.F @ inverse, T @ model.B / inputs, model.H @ inverse / outputs, model.D / outputs / inputs
    for _ in range(2):
        F, B, H, D = _with_independent_rows(system, tol)
        system = F.T, H.T, B.T, D.T
    values = np.linalg.eigvals(F - B @ np.linalg.solve(D, H)).astype(complex)
    return values[np.lexsort((-values.imag, -np.abs(values)))]


def _with_independent_rows(system: Matrices, tol: float) -> Matrices:
    """A system with the same finite zeros, whose D has full row rank."""
    F, B, H, D = system
    while True:
        mix, sizes, _ = np.linalg.svd(D)
        direct = np.sum(sizes > tol)
        H, D, indirect = mix.T[:direct] @ H, mix.T[:direct] @ D, mix.T[direct:] @ H
        _, sizes, axes = np.linalg.svd(indirect)
        # Outputs held at zero hold these states at zero, whose updates then become the outputs.
        held, rest = np.split(axes, [int(np.sum(sizes > tol))])
        if not len(held):
            return F, B, H, D
        F, B, H, D = rest @ F @ rest.T, rest @ B, np.vstack([held @ F, H]) @ rest.T, np.vstack([held @ B, D])
