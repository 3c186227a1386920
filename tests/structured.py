"""Systems of a known structure, and changes of basis and units that hide it."""

import numpy as np
import scipy.stats
from reference import as_numpy, random_model

import canonjax as cj


def model_in(form, rng, r=1, **changes):
    """A random stable model with the form's pattern."""
    m = len(form.indices)
    F, H = (np.where(np.isnan(t), rng.standard_normal(t.shape), t) for t in (form.template(a, m) for a in "FH"))
    while np.abs(np.linalg.eigvals(F)).max() > 0.95:
        F = np.where(np.isnan(form.template("F", m)), 0.8 * F, F)
    return random_model(rng, form.order, m, r, correlated=True, F=F, H=H, **changes)


def random_basis(rng, n):
    left, right = (scipy.stats.ortho_group.rvs(n, random_state=rng) for _ in range(2))
    return left * rng.uniform(0.3, 3, n) @ right


def moved(model, T, outputs=None, inputs=None):
    """The model with the state T x, and with its outputs and inputs multiplied by these factors."""
    s, inverse = as_numpy(model), np.linalg.inv(T)
    Y = np.diag(np.ones(model.n_outputs) if outputs is None else outputs)
    U = np.ones(model.n_inputs) if inputs is None else inputs
    return cj.Model(
        T @ s.F @ inverse, Y @ s.H @ inverse, T @ s.Q @ T.T, Y @ s.R @ Y, T @ s.B / U, Y @ s.D / U, T @ s.S @ Y,
        T @ s.x0, None if s.P0 is None else T @ s.P0 @ T.T, T @ s.P0_diffuse @ T.T, U * s.u_offset, Y @ s.y_offset,
        model.dt, model.delay,
    )  # fmt: skip


def in_wild_units(model, rng):
    states, outputs, inputs = (10 ** rng.uniform(-6, 6, k) for k in (model.order, *model.D.shape))
    return moved(model, np.diag(states), outputs, inputs)


def scrambled(model, rng):
    return in_wild_units(moved(model, random_basis(rng, model.order)), rng)
