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

_SYSTEMS: WeakKeyDictionary[Model, System] = WeakKeyDictionary()


class ObservedSystem(NamedTuple):
    """A system with its records, as 3-D arrays or lists: y less its offset, and u as it reaches the system."""

    system: System
    y: Any
    u: Any


def system_of(model: Model) -> System:
    """The model's system, with no widening where that is known to be zero."""
    if (system := _SYSTEMS.get(model)) is not None:
        return system
    system = System.of(model)
    if not is_traced(system.widening) and not np.asarray(system.widening).any():
        system = system._replace(widening=None)
    if not is_traced(model) and all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(model)):  # immutable
        _SYSTEMS[model] = system = jax.tree.map(np.asarray, system)
    return system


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
    y_offset = namespace(model.y_offset).asarray(model.y_offset)
    y = each(lambda y: y - y_offset, records.y) if own or is_traced(y_offset) or y_offset.any() else records.y
    if not model.n_inputs:
        return ObservedSystem(system_of(model), y, records.u)
    return ObservedSystem(
        system_of(model), y, each(lambda u: driving_inputs(u, model.u_offset, model.delay), records.u)
    )


def each(function: Callable[..., Array], *records: Any) -> Any:
    """Apply a function of arrays to stacked records at once, or to each in a list."""
    if any(isinstance(part, list) for part in records):
        return [function(*parts) for parts in zip(*records, strict=True)]
    return function(*records)
