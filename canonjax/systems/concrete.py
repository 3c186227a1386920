"""One model with known values, for work that is done in NumPy."""

from typing import Any

import jax
import numpy as np

from canonjax.arrays import is_traced
from canonjax.model import Model, require_one_model


def as_concrete(model: Model, name: str = "model") -> Model:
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
