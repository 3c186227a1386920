"""The same fit by EM and by autodiff, which share no code for the score."""

import time
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from canonjax.arrays import Array, namespace
from canonjax.estimate.fit import fit
from canonjax.estimate.intervals import delta_method
from canonjax.estimate.result import Fit
from canonjax.forms.form import Form
from canonjax.model import Model
from canonjax.systems.response import frequency_response, poles, spectrum
from canonjax.tabulate import Table, as_html, as_text

SAME_LOGLIK = 0.01  # nats
SAME_ESTIMATE = 0.3  # standard errors: two points within SAME_LOGLIK of a maximum lie no further apart
# Radians a sample, clear of the poles of trends and seasons.
_ANGLES = np.geomspace(0.0101, 3.1, 12)
_ENTRIES = ("F", "H", "B", "D", "Q", "R", "S", "K", "Sigma_e", "y_offset")
# The rest depend on the basis, and a grey box can fix that only up to the states' signs or order.
_INVARIANTS = ("D", "Sigma_e", "y_offset", "poles", "frequency response", "spectrum")


class Gap(NamedTuple):
    """The largest difference over a quantity's determined entries."""

    absolute: float
    in_stderr: float


class Timed(NamedTuple):
    fit: Fit
    seconds: float  # of the whole call, starts included


@dataclass(frozen=True, eq=False, repr=False)
class CrossCheck:
    em: Fit
    gradient: Fit
    options: dict[str, dict[str, Any]]  # what each method's `fit` was given

    @property
    def loglik_gap(self) -> float:
        """The nats by which EM is ahead. With priors it is the gap in what both maximise, the log posterior."""
        return _objective(self.em) - _objective(self.gradient)

    @cached_property
    def gaps(self) -> dict[str, Gap]:
        """By quantity, for those that the data determine. The standard errors are the better fit's."""
        best, other = (self.em, self.gradient) if self.loglik_gap > -SAME_LOGLIK else (self.gradient, self.em)
        found = _entry_gaps(best, other) | _response_gaps(best, other)
        return {name: gap for name, gap in found.items() if gap is not None}

    @property
    def stderr_gap(self) -> float:
        """The largest gap in standard errors among the quantities that no choice of basis changes."""
        return max((gap.in_stderr for name, gap in self.gaps.items() if name in _INVARIANTS), default=np.nan)

    @property
    def agree(self) -> bool:
        return bool(abs(self.loglik_gap) <= SAME_LOGLIK and not self.stderr_gap > SAME_ESTIMATE)

    @cached_property
    def timed(self) -> dict[str, Timed]:
        """By method, the fit made once more: its code is compiled by now, so these times are the method's own."""
        records, runs = self.em.records, {}
        for method, options in self.options.items():
            began = time.perf_counter()
            again = fit(records.y, self.em.form, u=records.u if records.labels.inputs else None, **options)
            runs[method] = Timed(again, time.perf_counter() - began)
        return runs

    def plot(self, **options: Any) -> Any:
        """A matplotlib figure: see `canonjax.plots.plot_cross_check`."""
        from canonjax.plots import plot_cross_check

        return plot_cross_check(self, **options)

    def tables(self) -> list[Table]:
        ahead = "em" if self.loglik_gap >= 0 else "gradient"
        verdict = (
            f"The methods {'agree' if self.agree else 'differ'}: {ahead} is ahead by {abs(self.loglik_gap):.2g} nat"
        )
        rows = [(run.method, f"{run.loglik:.4f}", str(run.iterations), run.status) for run in (self.em, self.gradient)]
        header = ["method", "log-likelihood", "iterations", "status"]
        gaps = [(name, f"{gap.absolute:.2g}", f"{gap.in_stderr:.2g}") for name, gap in self.gaps.items()]
        return [
            Table(verdict, header, rows),
            Table("Largest gaps in what the data determine", ["quantity", "absolute", "in standard errors"], gaps),
        ]

    def __repr__(self) -> str:
        return as_text(self.tables())

    def _repr_html_(self) -> str:
        return as_html(self.tables())


def cross_check(y: Any, form: Form, *, u: Any = None, optimizer: Any = None, **options: Any) -> CrossCheck:
    """Fit by "em" and by "gradient" (with the optax `optimizer`). The other options are `fit`'s, and go to both."""
    if "method" in options:
        raise ValueError(f'method is {options["method"]!r}, expected none: cross_check runs "em" and "gradient"')
    given: dict[str, dict[str, Any]] = {
        "em": options | {"method": "em"},
        "gradient": options | {"method": "gradient", "optimizer": optimizer},
    }
    gradient = fit(y, form, u=u, **given["gradient"])  # first, so that a wrong optimizer is refused at once
    return CrossCheck(fit(y, form, u=u, **given["em"]), gradient, given)


def _objective(run: Fit) -> float:
    places, means, spreads = run.layout.prior
    return float(run.trace.loglik[-1] - np.sum(((run.params[places] - means) / spreads) ** 2) / 2)


def _entry_gaps(best: Fit, other: Fit) -> dict[str, Gap | None]:
    ours, theirs, stderr = best.entries, other.entries, best.stderr
    gaps = {name: _gap(getattr(ours, name) - getattr(theirs, name), getattr(stderr, name)) for name in _ENTRIES}
    own = slice(len(best.form.initial))
    return {"physical parameters": _gap((best.params - other.params)[own], best.params_stderr[own])} | gaps


def _response_gaps(best: Fit, other: Fit) -> dict[str, Gap | None]:
    from scipy.optimize import linear_sum_assignment

    ours, theirs, n = delta_method(best, _responses), _responses(other.model), best.model.order
    theirs[:n] = theirs[linear_sum_assignment(np.abs(ours.value[:n, None] - theirs[:n]))[1]]
    edges = [n, n + len(_ANGLES) * best.model.D.size]
    parts = zip(np.split(ours.value - theirs, edges), np.split(ours.stderr, edges), strict=True)
    return {name: _gap(*part) for name, part in zip(("poles", "frequency response", "spectrum"), parts, strict=True)}


def _responses(model: Model) -> Array:
    """In one vector, so that their slopes are compiled once."""
    omega = _ANGLES / (model.dt or 1.0)
    parts = [poles(model), frequency_response(model, omega), spectrum(model, omega)]
    return namespace(model).concatenate([part.ravel() for part in parts])


def _gap(difference: np.ndarray, stderr: np.ndarray) -> Gap | None:
    """None where every entry is fixed or not determined."""
    known = stderr > 0
    size = np.abs(difference[known])
    return Gap(float(size.max()), float((size / stderr[known]).max())) if known.any() else None
