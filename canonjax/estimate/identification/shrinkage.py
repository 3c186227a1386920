"""A prior for records that are short for their model, on which plain maximum likelihood predicts badly."""

import numpy as np

from canonjax.estimate.prepare import Scaling
from canonjax.forms.slots import all_free
from canonjax.model import Model

FEW_VALUES = 10  # of y, for each parameter
SPREAD = 0.1


def prior_around(centre: Model, scaling: Scaling, noise: str, feedthrough: bool) -> dict[str, tuple[float, float]]:
    """For a free form. `centre` is an innovations form whose states have unit variance, as `subspace` gives.

    Each entry may stray by about SPREAD, in standard deviations of the signal that it feeds over the one it weighs.
    """
    y, u = scaling.y_scale, scaling.u_scale
    F, B, H, D, S, R = (np.asarray(getattr(centre, name)) for name in "FBHDSR")
    beliefs = {"F": (F, np.ones(1)), "H": (H, y[:, None]), "B": (B, 1 / u)}
    if feedthrough:
        beliefs["D"] = D, y[:, None] / u
    if noise == "innovations":
        beliefs["K"] = np.linalg.solve(R, S.T).T, 1 / y
    return {
        str(name): (float(mean), SPREAD * float(unit))
        for matrix, (means, units) in beliefs.items()
        for name, mean, unit in np.broadcast(all_free(matrix, *means.shape), means, units)
    }
