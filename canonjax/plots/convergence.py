"""How fits approach their maximum."""

from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator

from canonjax.estimate.cross_check import CrossCheck
from canonjax.estimate.result import Fit
from canonjax.plots.figures import MODEL, SECOND, new_figure, say

MOST_RUNS = 100
_LEAST_GAP = 1e-6
_GAP = "nats below the maximum"


def draw_convergence(axes: Any, fit: Fit) -> None:
    """The maximum is the last likelihood plus what is estimated to remain."""
    runs = list(fit[:MOST_RUNS]) if fit.is_batch else [fit]
    runs = [run for run in runs if not run.failed]
    if not runs:
        say(axes, "no run has a model")
        return
    style = {"alpha": 0.3, "linewidth": 0.8} if fit.is_batch else {"marker": ".", "markersize": 4}
    for run in runs:
        gaps = _gaps(run, _summit(run))
        axes.semilogy(gaps, color=MODEL if run.converged else SECOND, **style)
    title = "converged" if np.all(fit.converged) else "not converged"
    if fit.is_batch:
        drawn = f"; the first {MOST_RUNS} are drawn" * (len(fit) > MOST_RUNS)
        title = f"{np.sum(fit.converged)} of {len(fit)} runs converged{drawn}"
    axes.set(xlabel="iteration", ylabel=_GAP)
    axes.set_title(title, fontsize="medium")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))


def plot_cross_check(check: CrossCheck, *, warm: bool = True, figure: Any = None) -> Any:
    """Both methods' likelihood against time and against iterations.

    With `warm` the fits are made again (`check.timed`), so that the times hold no compilation.
    """
    fits = [check.timed[method].fit for method in ("em", "gradient")] if warm else [check.em, check.gradient]
    figure = new_figure(9, 3.8, figure)
    by_time, by_iteration = figure.subplots(1, 2, sharey=True)
    summit = max(map(_summit, fits))
    for fit, color in zip(fits, (MODEL, SECOND), strict=True):
        gaps, style = _gaps(fit, summit), {"color": color, "marker": ".", "markersize": 4, "label": fit.method}
        by_time.semilogy(fit.trace.seconds[: len(gaps)], gaps, **style)
        by_iteration.semilogy(gaps, **style)
    by_time.set(xlabel=f"seconds, {'after' if warm else 'including any'} compilation", ylabel=_GAP)
    by_time.set_xlim(left=0)
    by_iteration.set(xlabel="iteration")
    by_iteration.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    by_iteration.legend(frameon=False)
    return figure


def _summit(fit: Fit) -> float:
    return float(np.nanmax(fit.trace.loglik) + (fit.remaining if np.isfinite(fit.remaining) else 0.0))


def _gaps(fit: Fit, summit: float) -> np.ndarray:
    return np.maximum(summit - np.asarray(fit.trace.loglik)[: int(fit.iterations) + 1], _LEAST_GAP)
