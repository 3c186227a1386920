"""A user's starting model, as the values of a form."""

from typing import Any

import jax
import numpy as np

from canonjax.estimate.noise_starts import unseen_covariance
from canonjax.estimate.problem import Problem
from canonjax.estimate.starts import with_fixed_entries
from canonjax.forms.basis import CANONICAL, basis_for, to_form
from canonjax.forms.layout import Layout
from canonjax.kalman.inference import steady_state
from canonjax.kalman.system import System
from canonjax.model import Model, require_one_model
from canonjax.systems.similarity import about_input, in_basis


def as_inits(init: Any, runs: int | None) -> list[Model]:
    """Single models on the host: none, one, or one for each of `runs`."""
    if init is None:
        return []
    if isinstance(init, Model) and init.F.ndim == 3:
        stacked = jax.tree.map(np.asarray, init)
        init = [jax.tree.map(lambda leaf, i=i: leaf[i], stacked) for i in range(len(stacked.F))]
    inits = list(init) if isinstance(init, list | tuple) and init else [init]
    for model in inits:
        require_one_model(model, "init")
    if runs is not None and len(inits) not in (1, runs):
        raise ValueError(f"init holds {len(inits)} models, expected one, or one for each of the {runs} runs")
    return [jax.tree.map(np.asarray, model) for model in inits]


def values_from_init(layout: Layout, problem: Problem, init: Model) -> np.ndarray:
    """The model is moved to the form's basis, and whatever the form does not allow is dropped."""
    form, (n, m, r) = layout.form, (layout.form.order, layout.outputs, layout.inputs)
    if form.function:
        raise ValueError("init cannot be used with a physical form: give the first guesses to the form")
    if (init.order, init.n_outputs) != (n, m) or init.n_inputs not in (0, r):
        raise ValueError(
            f"init has {init.order} states, {init.n_outputs} outputs and {init.n_inputs} inputs; "
            f"expected {n}, {m} and {r} from the form and the data"
        )
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(init)):
        return np.full(len(layout.names), np.nan)  # a failed run of an earlier batch
    init = _in_form_basis(layout, init)
    if init.S.any() and not problem.is_weakly_predictable:  # most likely an innovations form, which shows its predictor
        problem.expect_filter(init.F - init.S @ np.linalg.pinv(init.R) @ init.H, init.R / problem.variances)
    system = System.of(init)
    theta = np.pad(system.theta, ((0, 0), (0, r - init.n_inputs + 1)))
    theta[n:, -1] = _level(init, problem) if layout.offset else 0.0
    noise = _allowed_noise(layout, init, system.noise)
    P0 = init.P0 if init.P0 is not None else unseen_covariance(init.F, init.H, np.diag(problem.variances))
    moment = np.diag(
        np.concatenate([np.diagonal(unseen_covariance(init.F, init.H, np.eye(m))), problem.units[m:] ** 2])
    )
    theta = with_fixed_entries(layout, theta[None], moment[None])[0]
    return layout.values_of(System(theta, noise, init.x0, P0, None))


def _in_form_basis(layout: Layout, init: Model) -> Model:
    form = layout.form
    templates = [(form.template(name, layout.outputs), getattr(init, name)) for name in "FH"]
    if all((np.isnan(template) | (template == matrix)).all() for template, matrix in templates):
        return init
    if form.kind in CANONICAL:
        T = basis_for(form, init.F, init.H)
        return in_basis(init, T, np.linalg.inv(T))
    try:
        return jax.tree.map(np.asarray, to_form(init, form))
    except ValueError:
        return init


def _level(init: Model, problem: Problem) -> np.ndarray:
    """The outputs' offset about their mean, once the inputs' offset has moved to theirs."""

    def offset_at(u: np.ndarray) -> np.ndarray:
        return (about_input(init, u, rcond=1e-9) if init.n_inputs else init).y_offset - problem.scaling.y_mean

    level = error = offset_at(problem.scaling.u_mean)
    if init.n_inputs:  # an output's mean answers to the inputs of the rows that measure it
        seen = [~np.isnan(y.T) for y in problem.ys]
        totals = sum(rows @ u for rows, u in zip(seen, problem.us, strict=True))
        means = totals / np.maximum(sum(rows.sum(1, keepdims=True) for rows in seen), 1)
        error = np.array([offset_at(mean)[j] for j, mean in enumerate(means)])
    # An offset that was left out says nothing of data that lie far from zero.
    return np.where((init.y_offset == 0) & (np.abs(error) > 5 * problem.scaling.y_scale), level - error, level)


def _allowed_noise(layout: Layout, init: Model, noise: np.ndarray) -> np.ndarray:
    n = init.order
    if layout.is_innovations:
        steady = steady_state(init)
        columns = np.vstack([steady.K, np.eye(init.n_outputs)])
        return columns @ np.asarray(steady.Sigma_e) @ columns.T
    if layout.form.noise != "correlated" and init.S.any():
        # Without S, the Q of an innovations form would be singular, and plain EM could never fill it.
        noise[:n, :n] += 0.1 * unseen_covariance(init.F, init.H, init.R)
    return noise
