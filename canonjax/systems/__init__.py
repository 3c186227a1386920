"""The structure and the responses of a model."""

from canonjax.systems.compare import same_system
from canonjax.systems.noise import innovations_form, uncorrelated_form
from canonjax.systems.reduction import minimal
from canonjax.systems.response import frequency_response, impulse_response, poles, spectrum
from canonjax.systems.similarity import transform
from canonjax.systems.structure import (
    controllability_gramian,
    controllability_matrix,
    is_controllable,
    is_observable,
    observability_gramian,
    observability_matrix,
)
from canonjax.systems.transmission import zeros

__all__ = [
    "controllability_gramian", "controllability_matrix", "frequency_response", "impulse_response", "innovations_form",
    "is_controllable", "is_observable", "minimal", "observability_gramian", "observability_matrix", "poles",
    "same_system", "spectrum", "transform", "uncorrelated_form", "zeros",
]  # fmt: skip
