"""Estimators for static models, after J. Schoukens's lectures "System Identification: from data to model".

The regressions fit y = K params + noise, where K has a row for each sample and a column for each parameter. Everything
here works under jit and vmap. Values cannot be checked there, so a problem that would raise gives `ok == False`.
"""

from canonjax.static.fisher import cramer_rao, fisher_information
from canonjax.static.likelihood import maximum_a_posteriori, maximum_likelihood
from canonjax.static.linear import bayes, instrumental_variables, least_squares, weighted_least_squares
from canonjax.static.noisy_regressors import errors_in_variables, total_least_squares
from canonjax.static.resistor import resistance, resistance_variance
from canonjax.static.result import Estimate
from canonjax.static.robust import least_absolute_values

__all__ = [
    "Estimate",
    "bayes",
    "cramer_rao",
    "errors_in_variables",
    "fisher_information",
    "instrumental_variables",
    "least_absolute_values",
    "least_squares",
    "maximum_a_posteriori",
    "maximum_likelihood",
    "resistance",
    "resistance_variance",
    "total_least_squares",
    "weighted_least_squares",
]
