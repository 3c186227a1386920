"""The canonical parameter sets A (Popov 1972) and B of a pair (F, H), after Papadopoulos (2009), 3.2.1 and 3.2.2."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from canonjax.arrays import as_choice, as_float
from canonjax.forms.basis import basis_for, to_form
from canonjax.forms.canonical import ljung, type1, type2, type3
from canonjax.forms.form import Form
from canonjax.forms.patterns import onto_pattern
from canonjax.model import Model
from canonjax.systems.concrete import as_concrete
from canonjax.systems.similarity import in_basis
from canonjax.systems.structure import RANK_TOLERANCE, observability_indices

Key = tuple[int, int, int]
_FORMS = {"type1": type1, "type2": type2, "type3": type3}


@dataclass(frozen=True)
class ParameterSet:
    """The numbers that fix an observable pair (F, H) up to its basis.

    h_i F^indices[i] is the sum of coefficients[i, j, k] h_j F^k. Outputs i and j count from 1 and powers k from 0, as
    in the thesis. Coefficients that are left out are zero.
    """

    kind: str  # A or B
    indices: tuple[int, ...]
    coefficients: Mapping[Key, float]

    def __post_init__(self) -> None:
        as_choice("kind", self.kind, ("A", "B"))
        indices = type1(self.indices).indices or ()
        places = _places(self.kind, indices)
        if not isinstance(self.coefficients, Mapping):
            raise ValueError(f"coefficients must map (i, j, k) to numbers, found {type(self.coefficients).__name__}")
        for key, value in self.coefficients.items():
            if key not in places:
                raise ValueError(
                    f"coefficients has the key {key!r}, but set {self.kind} with indices {indices} has only "
                    + ", ".join(map(str, places))
                )
            if np.ndim(value) or not np.isfinite(as_float(f"coefficients[{key}]", value)):
                raise ValueError(f"coefficients[{key}] is {value!r}, expected a finite number")
        self.__dict__.update(indices=indices, coefficients={k: float(self.coefficients.get(k, 0)) for k in places})

    def form(self, kind: str | None = None, **options: Any) -> Form:
        """The form of this structure: "type1" (the default) or "type2" for set A, and "type3" for set B."""
        kinds = ("type1", "type2") if self.kind == "A" else ("type3",)
        return _FORMS[as_choice(f"kind, for set {self.kind},", kind or kinds[0], kinds)](self.indices, **options)

    def matrices(self, kind: str | None = None) -> tuple[np.ndarray, np.ndarray]:
        """F and H in "type1", "type2" or "type3": by default Type I for set A, and Type III for set B."""
        pair = {name: np.nan_to_num(self.form().template(name, len(self.indices))) for name in "FH"}
        for key, (name, row, column) in _places(self.kind, self.indices).items():
            pair[name][row, column] = self.coefficients[key]
        if kind is None or as_choice("kind", kind, _FORMS) == self.form().kind:
            return pair["F"], pair["H"]
        model = as_concrete(Model(Q=np.eye(len(pair["F"])), R=np.eye(len(pair["H"])), **pair))
        if (kind == "type3") != (self.kind == "B"):
            return parameter_set(model, "B" if kind == "type3" else "A").matrices(kind)
        T = basis_for(self.form(kind), model.F, model.H)
        model = onto_pattern(in_basis(model, T, np.linalg.inv(T)), self.form(kind))
        return model.F, model.H


def parameter_set(model: Model, kind: str = "A", *, tol: float = RANK_TOLERANCE) -> ParameterSet:
    """Set A or B of an observable model. A row counts as dependent when less than `tol` of it is new."""
    indices = observability_indices(model, by_output=as_choice("kind", kind, ("A", "B")) == "B", tol=tol)
    if sum(indices) < model.order:
        raise ValueError(
            f"model is not observable, as its outputs show {sum(indices)} of its {model.order} states, so it has no "
            "parameter set. Reduce it with canonjax.systems.minimal"
        )
    # Ljung's form has the same basis and fixes no coefficient, so that `tol` alone decides what counts as zero.
    pair = as_concrete(to_form(model, ljung(np.cumsum(indices).tolist()))).arrays()
    places = _places(kind, indices)
    return ParameterSet(kind, indices, {key: pair[name][row, column] for key, (name, row, column) in places.items()})


def _places(kind: str, indices: tuple[int, ...]) -> dict[Key, tuple[str, int, int]]:
    """Each coefficient's matrix, row and column in Type I (set A) or Type III (set B)."""
    firsts = np.cumsum((0, *indices)).tolist()
    places: dict[Key, tuple[str, int, int]] = {}
    for i, own in enumerate(indices):
        name, row = ("F", firsts[i] + own - 1) if own else ("H", i)
        for j, other in enumerate(indices):
            earlier = min(own + (j < i), other) if kind == "A" else other * (j <= i)
            places |= {(i + 1, j + 1, k): (name, row, firsts[j] + k) for k in range(earlier)}
    return places
