"""What summaries, plots and files show of a fit: with error bars where it has them, and without where not."""

from collections.abc import Callable
from typing import Any

import numpy as np

from canonjax.estimate.intervals import ComplexEstimate, Estimate, delta_method
from canonjax.estimate.result import Fit
from canonjax.systems.response import frequency_response, poles, spectrum


def why_no_error_bars(fit: Fit) -> str | None:
    """None if there are some, which are then computed and kept."""
    try:
        _ = fit.error_bars
    except ValueError as error:
        return str(error)
    return None


def pole_estimates(fit: Fit) -> tuple[ComplexEstimate, bool]:
    """The poles, and whether they have error bars."""
    return _estimates(fit, poles)


def response_estimates(fit: Fit, omega: np.ndarray) -> tuple[ComplexEstimate, bool]:
    """The frequency response, or without inputs the spectrum, and whether it has error bars."""
    return _estimates(fit, frequency_response if fit.model.n_inputs else spectrum, omega)


def _estimates(fit: Fit, function: Callable[..., Any], *arguments: Any) -> tuple[ComplexEstimate, bool]:
    try:
        return delta_method(fit, function, *arguments), True
    except ValueError:  # the form is too large, or the fit was loaded without its error bars or its function
        value = np.asarray(function(fit.model, *arguments))
    parts = (
        Estimate(part, np.full(part.shape, np.nan)) for part in (value.real, value.imag, abs(value), np.angle(value))
    )
    return ComplexEstimate(value, *parts), False
