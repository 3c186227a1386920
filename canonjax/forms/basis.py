"""Changes of a model's basis to that of a form."""

from collections.abc import Sequence
from typing import Literal, overload

import jax
import numpy as np

from canonjax.arrays import Array
from canonjax.forms.form import Form, require_form
from canonjax.forms.indices import best_indices, pick_chains
from canonjax.forms.patterns import candidate_bases, onto_pattern
from canonjax.model import Model
from canonjax.systems.compare import SAME, response_gap
from canonjax.systems.concrete import as_concrete, changed
from canonjax.systems.scales import nonzero, state_weights
from canonjax.systems.similarity import in_basis, scaled_condition
from canonjax.systems.structure import observability_indices, row_powers

CANONICAL = ("type1", "type2", "type3", "ljung")
MAX_CONDITION = 1e12


@overload
def to_form(model: Model, form: Form, *, return_transform: Literal[False] = False) -> Model: ...
@overload
def to_form(model: Model, form: Form, *, return_transform: Literal[True]) -> tuple[Model, np.ndarray]: ...
def to_form(model: Model, form: Form, *, return_transform: bool = False) -> Model | tuple[Model, np.ndarray]:
    """The same system in the form's basis, and if asked the T with x_form = T x. The noise is carried over as it is.

    The result's responses are checked against the model's. A system that has no such form, or would lose its
    accuracy in it, raises a ValueError that lists the forms it has.
    """
    host = as_concrete(model)
    require_form(form)
    if form.function is not None:
        raise ValueError(f"form is {form!r}, whose parameters no change of basis can find: fit it instead")
    if form.order != model.order:
        raise ValueError(f"form {form!r} has {form.order} states, expected the model's {model.order}")
    projected = onto_pattern(host, form)
    if not np.array_equal(projected.D, host.D) and not response_gap(host, changed(host, D=projected.D)) <= SAME:
        raise ValueError(f"model has no form {form!r}: its D does not fit the form's, and no basis changes D")
    if all(np.array_equal(getattr(projected, name), getattr(host, name)) for name in "FHBD"):
        result, T = model, np.eye(model.order)
    else:
        result, T = (_to_canonical if form.kind in CANONICAL else _to_custom)(host, form)
        result = jax.device_put(result)
    return (result, T) if return_transform else result


def basis_for(form: Form, F: Array, H: Array) -> np.ndarray:
    """T with x_form = T x, for any leading axes. It is the identity for a form that is not canonical.

    T F inv(T) has the form's shift registers whatever (F, H) is, and its other fixed entries as nearly as (F, H) has
    the structure. T is always finite and invertible: where the chains are exactly dependent it is the identity.
    """
    F, H = np.asarray(F, dtype=float), np.asarray(H, dtype=float)
    if form.kind not in CANONICAL or form.indices is None:
        return np.broadcast_to(np.eye(F.shape[-1]), F.shape).copy()
    with np.errstate(all="ignore"):
        T = _invertible(_chain_rows(F, H, form.indices))
        if form.kind != "type2":
            return T
        # Luenberger: each chain starts at the state that only the last of its rows in T sees.
        lengths = [length for length in form.indices if length]
        starts = np.linalg.inv(T)[..., np.cumsum(lengths) - 1]
        return _invertible(np.linalg.inv(_invertible(_chain_rows(F.mT, starts.mT, lengths).mT)))


def _chain_rows(F: np.ndarray, H: np.ndarray, lengths: Sequence[int]) -> np.ndarray:
    """The rows h_i F^k for k < lengths[i], output by output."""
    return pick_chains(row_powers(F, H, max(lengths)), lengths)


def _invertible(T: np.ndarray) -> np.ndarray:
    usable = np.isfinite(np.linalg.slogdet(T).logabsdet) & np.isfinite(T).all(axis=(-2, -1))
    return np.where(usable[..., None, None], T, np.eye(T.shape[-1]))


def _to_canonical(model: Model, form: Form) -> tuple[Model, np.ndarray]:
    condition = _chain_condition(model, form.indices or ())
    if not condition <= MAX_CONDITION:
        raise _refusal(model, form, "the rows h_i F^k that would be its states are dependent, or too ill-conditioned")
    T = basis_for(form, model.F, model.H)
    moved = in_basis(model, T, np.linalg.inv(T))
    result = onto_pattern(moved, form)
    distortion = _distortion(model, result, T)
    if distortion <= SAME:
        return result, T
    not_set_a = form.kind == "type2" and observability_indices(model) != form.indices
    if not_set_a or (form.kind != "ljung" and distortion > 1e3 * _distortion(model, moved, T)):
        raise _refusal(model, form, "entries that the form fixes have other values in that basis")
    raise _refusal(
        model, form, f"it is ill-conditioned (condition {condition:.1e}; responses would change by {distortion:.1e})"
    )


def _chain_condition(model: Model, lengths: tuple[int, ...]) -> float:
    """The condition of the chains' rows, free of units. A row that has cancelled down to rounding stays small."""
    weights = nonzero(state_weights(model))
    F, H = weights[:, None] * model.F / weights, model.H / weights
    with np.errstate(all="ignore"):
        powers = row_powers(F / (np.linalg.norm(F, 2) or 1), H, max(lengths))
        sizes = np.linalg.norm(np.concatenate([H[None], powers[:-1]]), axis=-1, keepdims=True)
        return float(np.linalg.cond(pick_chains(powers / nonzero(sizes), lengths), 1))


def _to_custom(model: Model, form: Form) -> tuple[Model, np.ndarray]:
    for T in candidate_bases(model, form):
        if scaled_condition(T) <= MAX_CONDITION:
            result = onto_pattern(in_basis(model, T, np.linalg.inv(T)), form)
            if _distortion(model, result, T) <= SAME:
                return result, T
    raise ValueError(
        f"model does not fit the patterns of {form!r}, and no basis that does follows from their linear equations "
        "(wholly fixed rows or columns of F). If you know the basis, use canonjax.systems.transform"
    )


def _distortion(model: Model, result: Model, T: np.ndarray) -> float:
    """How far `result` is from the model in the basis T, in its responses to the inputs, the noise and each state."""

    def with_inputs_to(states: np.ndarray, system: Model) -> Model:
        arrays = {"B": np.hstack([system.B, states]), "D": np.pad(system.D, ((0, 0), (0, len(T))))}
        return Model.unchecked(None, [0] * arrays["B"].shape[1], **(system.arrays() | arrays))

    shown = state_weights(model) > 0
    return response_gap(with_inputs_to(np.eye(len(T)) * shown, model), with_inputs_to(T * shown, result))


def _refusal(model: Model, form: Form, reason: str) -> ValueError:
    set_a, set_b = observability_indices(model), observability_indices(model, by_output=True)
    if sum(set_a) < model.order:
        return ValueError(
            f"model has no form {form!r}: it is not observable, as its outputs show {sum(set_a)} of its "
            f"{model.order} states. Reduce it with canonjax.systems.minimal"
        )
    best = best_indices(model.F, model.H, np.diag(nonzero(state_weights(model)) ** -2))
    return ValueError(
        f"model has no usable form {form!r}: {reason}. Its indices are {set_a} for type1 and type2, and {set_b} for "
        f"type3; its best-conditioned form is ljung({tuple(np.cumsum(best).tolist())})"
    )
