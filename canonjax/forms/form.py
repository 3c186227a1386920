"""A form: which entries of a model are fixed, free or tied."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from canonjax.arrays import as_choice
from canonjax.model import AXES, Model

NOISES = ("full", "diagonal", "diagonal-R", "correlated", "innovations")

# A number is fixed, None is free, and equal names are tied.
Entry = float | str | None
Pattern = tuple[tuple[Entry, ...], ...]


@dataclass(frozen=True, repr=False)
class Form:
    """The structure of a model, made by the functions of `canonjax.forms`. Equal forms compare and hash equal."""

    kind: str  # type1, type2, type3, ljung, free, custom or physical
    order: int
    noise: str = "full"
    feedthrough: bool = True
    # One for each output, in the canonical forms: the length of its chain of states.
    indices: tuple[int, ...] | None = None
    # By matrix name; a matrix without one is free. Q and R may also be "full", "diagonal" or "scalar".
    patterns: tuple[tuple[str, Pattern | str], ...] = ()
    # (parameter name, mean, standard deviation)
    prior: tuple[tuple[str, float, float], ...] = ()
    # A physical form: the model as a function of named parameters, their first guesses, and those kept above zero.
    function: Callable[[dict], Model] | None = None
    initial: tuple[tuple[str, float], ...] = ()
    positive: tuple[str, ...] = ()
    dt: float | None = None

    def __post_init__(self) -> None:
        as_choice("noise", self.noise, NOISES)

    @property
    def n_outputs(self) -> int | None:
        """None where any number fits."""
        H = dict(self.patterns).get("H")
        return None if H is None else len(H)

    def entries(self, name: str, outputs: int, inputs: int = 0) -> np.ndarray:
        """The pattern of F, H, B or D as an array of `Entry` objects."""
        shape = tuple({"n": self.order, "m": outputs, "r": inputs}[axis] for axis in AXES[name])
        pattern = dict(self.patterns).get(name)
        if pattern is None:
            return np.full(shape, 0.0 if name == "D" and not self.feedthrough else None, dtype=object)
        entries = np.array(pattern, dtype=object)
        if entries.shape != shape:
            raise ValueError(
                f"the form {self!r} does not fit {outputs} outputs and {inputs} inputs: "
                f"its {name} has shape {entries.shape}, expected {shape}"
                + (" (the indices must be one for each output)" if self.indices else "")
            )
        return entries

    def template(self, name: str, outputs: int, inputs: int = 0) -> np.ndarray:
        """F, H, B or D with its fixed numbers, and NaN elsewhere."""
        entries = self.entries(name, outputs, inputs)
        return np.array([e if isinstance(e, float) else np.nan for e in entries.flat]).reshape(entries.shape)

    def model_at(self, values: Any) -> Model:
        """What a physical form's function gives for these values, which are in the order of `initial`."""
        assert self.function
        return self.function({name: jnp.asarray(value) for (name, _), value in zip(self.initial, values, strict=True)})

    def __repr__(self) -> str:
        structure = self.indices or f"order={self.order}"
        if self.kind == "ljung":
            structure = tuple(np.cumsum(self.indices or ()).tolist())
        noise = "" if self.function else f", noise={self.noise!r}"
        return f"{self.kind}({structure}{noise}{'' if self.feedthrough else ', feedthrough=False'})"


def require_form(form: Any) -> None:
    if not isinstance(form, Form):
        raise ValueError(f"form must come from canonjax.forms, such as forms.free(order); found {form!r}")
