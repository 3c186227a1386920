"""Structures of a model: which entries are fixed, free or tied."""

from canonjax.forms.basis import to_form
from canonjax.forms.canonical import free, ljung, type1, type2, type3
from canonjax.forms.form import Form
from canonjax.forms.grey import continuous, custom, discretize, physical
from canonjax.forms.indices import best_indices, ranked_indices
from canonjax.forms.listing import count_structures, structures
from canonjax.forms.parameter_sets import ParameterSet, parameter_set

__all__ = [
    "Form", "ParameterSet", "best_indices", "continuous", "count_structures", "custom", "discretize", "free", "ljung",
    "parameter_set", "physical", "ranked_indices", "structures", "to_form", "type1", "type2", "type3",
]  # fmt: skip
