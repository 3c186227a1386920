"""Figures of fits, validations and cross-checks."""

from canonjax.plots.convergence import plot_cross_check
from canonjax.plots.overview import plot_fit
from canonjax.plots.validation import plot_validation

__all__ = ["plot_cross_check", "plot_fit", "plot_validation"]
