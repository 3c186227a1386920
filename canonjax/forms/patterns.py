"""Putting a model onto a form's patterns of F, H, B and D, and the bases in which it may fit them."""

from collections.abc import Iterator

import numpy as np

from canonjax.forms.form import Form
from canonjax.model import Model
from canonjax.systems.concrete import changed
from canonjax.systems.scales import nonzero, state_weights
from canonjax.systems.similarity import scaled_condition

MAX_SOLVED_ORDER = 40


def onto_pattern(model: Model, form: Form) -> Model:
    """The model with the form's fixed entries written in, and tied entries at their mean."""
    entries = {name: form.entries(name, model.n_outputs, model.n_inputs) for name in "FHBD"}
    labels = np.concatenate([pattern.ravel() for pattern in entries.values()])
    values = np.concatenate([getattr(model, name).ravel() for name in entries])
    for label in set(labels) - {None}:
        tied = values[labels == label]
        values[labels == label] = tied[0] + np.mean(tied - tied[0]) if isinstance(label, str) else label
    parts = np.split(values, np.cumsum([pattern.size for pattern in entries.values()])[:-1])
    return changed(model, **{name: part.reshape(entries[name].shape) for name, part in zip("FHBD", parts, strict=True)})


def candidate_bases(model: Model, form: Form) -> Iterator[np.ndarray]:
    """The identity, then the T that meet those fixed entries that are linear in T, then those linear in its inverse."""
    yield np.eye(model.order)
    if model.order > MAX_SOLVED_ORDER:
        raise ValueError(f"model does not fit {form!r}, and a basis is sought only up to {MAX_SOLVED_ORDER} states")
    F_form, H_form, B_form = (form.template(name, model.n_outputs, model.n_inputs) for name in "FHB")
    weights = nonzero(state_weights(model))
    F, H, B = weights[:, None] * model.F / weights, model.H / weights, weights[:, None] * model.B
    for T in _solutions((F, H, B), (F_form, H_form, B_form)):
        yield T * weights
    for T in _solutions((F.T, B.T, H.T), (F_form.T, B_form.T, H_form.T)):
        if np.isfinite(scaled_condition(T)):
            yield np.linalg.inv(T.T) * weights


def _solutions(system: tuple[np.ndarray, ...], templates: tuple[np.ndarray, ...]) -> Iterator[np.ndarray]:
    """T with F_form T = T F and H_form T = H in the wholly fixed rows, and T B = B_form in the fixed entries."""
    (F, H, B), (F_form, H_form, B_form) = system, templates
    one = np.eye(len(F))
    matrix = np.vstack([np.kron(F_form, one) - np.kron(one, F.T), np.kron(H_form, one), np.kron(one, B.T)])
    target = np.concatenate([np.zeros(F.size), H.ravel(), B_form.ravel()])
    known = np.isfinite(matrix).all(axis=1) & np.isfinite(target)
    sizes = nonzero(np.linalg.norm(matrix[known], axis=1))
    matrix, target = matrix[known] / sizes[:, None], target[known] / sizes
    solver = np.linalg.pinv(matrix, rcond=1e-11)
    # Where the equations leave T partly free, the one nearest the identity may be singular; a generic one is not.
    for guess in (one.ravel(), np.random.default_rng(0).standard_normal(F.size)):
        for _ in range(3):  # refinement gives rows of very different sizes their own precision
            guess = guess + solver @ (target - matrix @ guess)
        yield guess.reshape(F.shape)
