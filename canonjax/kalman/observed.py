"""A model and its records, checked against each other and brought to the form that the recursions take."""

from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import jax
import numpy as np

from canonjax.arrays import Array, is_traced, namespace
from canonjax.kalman.system import System
from canonjax.model import Model, require_one_model
from canonjax.records import Records, as_records, driving_inputs, split_records

_PARTS: WeakKeyDictionary[Model, tuple[System, Array | None]] = WeakKeyDictionary()


class ObservedSystem(NamedTuple):
    """A system with its records, as 3-D arrays or lists: y less its offset, and u as it reaches the system."""

    system: System
    y: Any
    u: Any


def system_of(model: Model) -> System:
    """The model's system, with no widening where that is known to be zero."""
    return _parts(model)[0]


def _parts(model: Model) -> tuple[System, Array | None]:
    """The system and the outputs' offset, which is None if it is known to be zero."""
    if (parts := _PARTS.get(model)) is not None:
        return parts
    parts = System.of(model)._replace(widening=_unless_zero(model.P0_diffuse)), _unless_zero(model.y_offset)
    if not is_traced(model) and all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(model)):  # immutable
        _PARTS[model] = parts = jax.tree.map(np.asarray, parts)
    return parts


def _unless_zero(array: Array) -> Array | None:
    if is_traced(array):
        return array
    return known if (known := np.asarray(array)).any() else None


def checked_records(model: Model, y: Any, u: Any) -> Records:
    require_one_model(model)
    records = as_records(y, u)
    length, outputs = records.y[0].shape
    if outputs != model.n_outputs:
        hint = ". Is it transposed?" if length == model.n_outputs else ""
        raise ValueError(f"y has {outputs} channels, expected the model's {model.n_outputs} outputs{hint}")
    _check_inputs("u", model, None if u is None else records.u[0].shape[1])
    return records


def _check_inputs(name: str, model: Model, channels: int | None) -> None:
    """`channels` is None where the argument was left out."""
    if (channels or 0) == model.n_inputs:
        return
    if channels is None:
        raise ValueError(f"{name} is missing, expected the model's {model.n_inputs} inputs")
    if not model.n_inputs:
        raise ValueError(f"{name} was given, but the model has no inputs: give it B or D, or leave {name} out")
    raise ValueError(f"{name} has {channels} channels, expected the model's {model.n_inputs} inputs")


def given_inputs(name: str, model: Model, u: Any, steps: int, count: int) -> Array:
    """Inputs with no outputs beside them, for `count` records or shared by them. Shaped (count or 1, steps, r)."""
    if u is None:
        _check_inputs(name, model, None)
        return np.zeros((1, steps, 0))
    inputs, several = split_records(name, u)
    for record in inputs if isinstance(inputs, list) else inputs[:1]:
        if len(record) != steps:
            raise ValueError(f"{name} has {len(record)} rows, expected steps = {steps}")
    _check_inputs(name, model, inputs[0].shape[1])
    if several and len(inputs) != count:
        raise ValueError(f"{name} holds {len(inputs)} records, expected {count}, or one 2-D array for all")
    inputs = namespace(inputs).asarray(inputs)
    if not is_traced(inputs) and not np.isfinite(inputs).all():
        at = np.argwhere(~np.isfinite(inputs))[0]
        raise ValueError(f"{name} is {inputs[tuple(at)]} in row {at[1]} (from 0), expected a finite number")
    return inputs


def observe(model: Model, records: Records, own: bool = False) -> ObservedSystem:
    """With `own`, the result shares no memory with the user's arrays."""
    (system, y_offset), y, u = _parts(model), records.y, records.u
    if own or y_offset is not None:
        y = each(lambda y: y - (0.0 if y_offset is None else y_offset), y)
    if model.n_inputs:
        u = each(lambda u: driving_inputs(u, model.u_offset, model.delay), u)
    return ObservedSystem(system, y, u)


def each(function: Callable[..., Array], *records: Any) -> Any:
    """Apply a function of arrays to stacked records at once, or to each in a list."""
    if list in map(type, records):
        return [function(*parts) for parts in zip(*records, strict=True)]
    return function(*records)
