"""A known model, as the values of a form's parameters."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from canonjax.arrays import as_float
from canonjax.forms.basis import to_form
from canonjax.forms.form import Form, require_form
from canonjax.forms.layout import Layout
from canonjax.kalman.inference import steady_state
from canonjax.kalman.system import System
from canonjax.model import Model
from canonjax.systems.concrete import as_concrete, changed
from canonjax.systems.noise import innovations_form
from canonjax.systems.scales import deviations, nonzero, output_scale, state_weights

_MISMATCH = 1e-7


def in_form(model: Any, form: Form) -> tuple[Model, np.ndarray]:
    """The model in the form's basis and kind of noise, and the values of a physical form's own parameters.

    For a physical form, `model` may also be a dictionary of those.
    """
    require_form(form)
    if form.function is None:
        model = to_form(model, form)
        return as_concrete(innovations_form(model) if form.noise == "innovations" else model), np.zeros(0)
    if not isinstance(model, Mapping):
        return as_concrete(model), _physical_values(as_concrete(model), form)
    names = list(dict(form.initial))
    if set(model) != set(names):
        raise ValueError(f"model gives the parameters {list(model)}, expected {names}")
    own = as_float("model", [model[name] for name in names])
    return as_concrete(form.model_at(own)), own


def true_values(layout: Layout, model: Model, own: np.ndarray) -> np.ndarray:
    """For a model that came from `in_form`. A noise that the form cannot hold is refused."""
    n, noise = model.order, System.of(model).noise
    if model.P0 is None and layout.start == "estimated":
        model = changed(model, P0=np.asarray(steady_state(model).P))
    values = layout.values_of_model(model)
    values[: len(own)] = own
    if not layout.form.function and not layout.is_innovations:
        spread = nonzero(deviations(noise))
        gap = np.abs(layout.noise.fill(layout.noise.read(noise)) - noise) / np.outer(spread, spread)
        if gap.max() > _MISMATCH:
            name = "Q" if gap[:n, :n].max() > _MISMATCH else "R" if gap[n:, n:].max() > _MISMATCH else "S"
            raise ValueError(
                f"model's {name} does not fit {layout.form!r}: in that basis it differs where the form fixes or ties "
                "it. Use a form with a freer noise, such as noise='correlated'"
            )
    return values


def _physical_values(model: Model, form: Form) -> np.ndarray:
    """The parameters at which the form's function gives the model, found from the first guesses."""
    from scipy.optimize import least_squares

    names, guess = list(dict(form.initial)), np.array([value for _, value in form.initial])
    positive, target = np.isin(names, form.positive), System.of(model)
    weights = np.concatenate([nonzero(state_weights(model)), 1 / output_scale(model)])
    sizes = [np.abs(target.theta).max(1, keepdims=True), np.outer(*[deviations(target.noise)] * 2)]
    scales = [nonzero(sizes[0]), np.where(sizes[1] > 0, sizes[1], 1 / np.outer(weights, weights))]

    def natural(x: Any) -> Any:
        return jnp.where(positive, guess * jnp.exp(x * positive), guess + x * nonzero(np.abs(guess)))

    def misfit(x: Any) -> Any:
        made = System.of(form.model_at(natural(x)))
        if made.theta.shape != target.theta.shape or made.order != model.order:
            raise ValueError(f"model has other sizes than {form!r}: expected the states, outputs and inputs of its own")
        return jnp.concatenate(
            [((a - b) / scale).ravel() for a, b, scale in zip(made[:2], target[:2], scales, strict=True)]
        )

    found = least_squares(
        jax.jit(misfit), 0 * guess, jax.jit(jax.jacfwd(misfit)), xtol=1e-14, ftol=1e-14, gtol=1e-14, max_nfev=500
    )
    if not np.abs(found.fun).max() <= _MISMATCH:
        raise ValueError(
            f"no parameters were found at which {form!r} gives this model: pass their values as a dictionary in its "
            f"place, with the keys {names}"
        )
    return np.asarray(natural(found.x))
