"""Maximum-likelihood fits of the few structures that the screen could not rule out."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from canonjax.estimate.delays import first_fitted_row
from canonjax.estimate.fit import MOST_DIFFUSE_RECORDS, confirm, fit
from canonjax.estimate.identification.screen import Structure
from canonjax.estimate.identification.selection import Selection
from canonjax.estimate.identification.shrinkage import FEW_VALUES, prior_around
from canonjax.estimate.result import Fit
from canonjax.estimate.status import Status
from canonjax.forms.basis import to_form
from canonjax.forms.canonical import free, ljung
from canonjax.forms.form import Form
from canonjax.forms.indices import ranked_indices
from canonjax.forms.layout import layout_of
from canonjax.model import Model
from canonjax.parallel import parallel_map
from canonjax.records import Records
from canonjax.systems.concrete import as_concrete

# A free basis is safe, and compiled once for all indices. But it has order² more parameters.
_HIGHEST_FREE_ORDER = 10
_WELL_CONDITIONED = 1e5
_FEW_PARAMETERS = 40  # for which more starts cost little
_MOST_ITERATIONS = 200  # with more parameters: past this a run is only crawling along a ridge
_FEW_ROWS = 4000  # on which a fit with gaps runs for less time than it compiles

_quiet_fit = functools.partial(fit, progress=False)


class Finalists:
    """The fits made so far, and notes for the user on how they were made."""

    def __init__(self, records: Records, selection: Selection, each_fit: Callable[[], object]) -> None:
        self.records, self.selection, self._each_fit = records, selection, each_fit
        self.wanted, self.screen, best = selection.wanted, selection.screen, selection.best
        self.fits: dict[Structure, Fit] = {}
        self.notes: list[str] = []
        plenty = selection.samples * self.screen.m / selection.parameters(best)
        # A diagonal Q means something only in a canonical basis, and the prior is for a free one.
        unasked = self.wanted.shrink is None and plenty < FEW_VALUES and self.wanted.noise != "diagonal"
        self.shrinks = bool(self.wanted.shrink or unasked)
        if self.shrinks:
            self.notes.append(
                f"With {plenty:.1f} values of y for each parameter, the fit was shrunk towards a subspace estimate by "
                "the prior in its form, and its error bars are too narrow: pass shrink=False for plain maximum "
                "likelihood."
            )
        self.refines = selection.is_exact and len(records) <= MOST_DIFFUSE_RECORDS
        is_brief = self.screen.is_sparse and sum(records.lengths) <= _FEW_ROWS and len(records) <= MOST_DIFFUSE_RECORDS
        self._climb = confirm if (self.refines and not self.shrinks) or is_brief else _quiet_fit

    @property
    def logliks(self) -> dict[Structure, float]:
        """Without the diffuse start's cost, which would count against each state a second time."""
        return {structure: float(one.loglik + one.start_cost) for structure, one in self.fits.items()}

    def decide(self) -> tuple[Structure, Fit]:
        best = self.selection.best
        while untried := [one for one in (best, *self._rivals(best)) if one not in self.fits]:
            self.fits |= zip(untried, parallel_map(self._fit, untried), strict=True)
            best = min(self.fits, key=lambda one: self.selection.penalty(one) - 2 * self.logliks[one])
        if self.screen.is_sparse and self._is_small(best) and not self.fits[best].converged:
            self.fits[best] = self._finished(best, self.fits[best])
        if left_out := self._left_out(best):
            self.notes.append(
                f"The first {left_out} rows were not fitted, as they answer to inputs from before the record. "
                "The log-likelihood counts them, with those inputs at their offset."
            )
        if self.fits[best].code == Status.LIMIT:
            self.notes.append("To iterate further, call cj.fit(y, fit.form, u=u, init=fit.model).")
        return best, self._as_given(self._in_ljung_form(best, self.fits[best]))

    def _rivals(self, best: Structure) -> list[Structure]:
        return [] if self.shrinks else self.selection.rivals(best)

    def _is_small(self, structure: Structure) -> bool:
        return self.selection.parameters(structure) <= _FEW_PARAMETERS

    def _left_out(self, structure: Structure) -> int:
        return first_fitted_row(self.records.u, structure.delay) if any(structure.delay) else 0

    def _options(self, structure: Structure) -> dict[str, Any]:
        return {"u": self.records.u, "offset": self.wanted.offset, "delay": structure.delay, "max_iter": None}

    def _fit(self, structure: Structure) -> Fit:
        """From the screen's estimate, and unless that is exact, from `fit`'s own starts where cheap or in doubt."""
        ys, options = self.records.y, self._options(structure)
        form, init = self._form_and_start(structure)
        cheap = self._is_small(structure)
        # Many gaps leave ridges in the noise's parameters, along which only the winner need crawl to the end.
        if self.screen.is_sparse or not cheap:
            options["max_iter"] = _MOST_ITERATIONS
        results = [self._climb(ys, form, init=init, **options)]
        # Many gaps mislead `fit`'s own starts far more than the screen, unless they hide a large move.
        in_doubt = self.selection.restricts_noise or ((cheap or self.screen.is_rough) and not self.screen.is_sparse)
        if (in_doubt or self.screen.is_misled) and not (self.shrinks or self.refines):
            results.append(_quiet_fit(ys, form, **options))
        self._each_fit()
        return max(results, key=_merit)

    def _finished(self, structure: Structure, cut: Fit) -> Fit:
        """A winner that stopped short may be on the wrong ridge, so `fit`'s own starts are tried too."""
        ys, options = self.records.y, self._options(structure)
        results = [cut, self._climb(ys, cut.form, init=cut.model, **options)]
        if not (self.shrinks or results[1].converged):
            results.append(_quiet_fit(ys, cut.form, **options))
        return max(results, key=_merit)

    def _form_and_start(self, structure: Structure) -> tuple[Form, Model]:
        order, noise, feedthrough = structure.order, self.wanted.noise, structure.feedthrough
        if self.shrinks:
            centre = self.screen.short_memory_model(structure)
            prior = prior_around(centre, self.screen.scaling, noise, feedthrough)
            return free(order, noise=noise, feedthrough=feedthrough, prior=prior), centre
        first, thorough = self._left_out(structure), self._is_small(structure)
        refined = self.screen.refined(structure, first, thorough) if self.refines else None
        start = self.screen.model(structure, refined)
        canonical, condition = self._ljung_form(start, start.P0, feedthrough)
        if noise == "diagonal" or (order > _HIGHEST_FREE_ORDER and condition < _WELL_CONDITIONED):
            return canonical, start
        return free(order, noise=noise, feedthrough=feedthrough), start

    def _ljung_form(self, model: Model, state_cov: Any, feedthrough: bool) -> tuple[Form, float]:
        """The best-conditioned one, and its condition number."""
        ((lengths, condition),) = ranked_indices(model.F, model.H, state_cov, self.screen.scaling.y_scale**2, count=1)
        return ljung(np.cumsum(lengths).tolist(), noise=self.wanted.noise, feedthrough=feedthrough), condition

    def _in_ljung_form(self, structure: Structure, result: Fit) -> Fit:
        if self.shrinks or result.form.indices:
            return result
        model = jax.tree.map(np.asarray, result.model)
        form = self._ljung_form(model, _state_spread(model, self.screen.scaling.u_scale), structure.feedthrough)[0]
        try:
            return _in_form(result, form)
        except ValueError:
            self.notes.append("The model's canonical forms are ill-conditioned, so its basis was left free.")
            return result

    def _as_given(self, result: Fit) -> Fit:
        """With the user's labels and sampling time."""
        given = self.records
        model = Model.unchecked(given.labels.dt, result.model.delay, **result.model.arrays())
        result = dataclasses.replace(result, model=model)
        records = dataclasses.replace(given, y=result.records.y, u=result.records.u)
        return result.with_source(labels=given.labels, records=records)


def _merit(result: Fit) -> float:
    return result.trace.loglik[-1] + 1e-2 * result.converged


def _state_spread(model: Model, u_scale: np.ndarray) -> np.ndarray:
    """The state's covariance under the noise and white inputs, after long enough to reach every state."""
    F = model.F / max(np.abs(np.linalg.eigvals(model.F)).max(), 1)
    spread = model.Q + (model.B * u_scale**2) @ model.B.T
    for _ in range(model.order.bit_length() + 2):
        spread, F = spread + F @ spread @ F.T, F @ F
    return spread


def _in_form(result: Fit, form: Form) -> Fit:
    """The same fit, in another basis."""
    model = to_form(result.model, form)
    layout = layout_of(form, model.n_outputs, model.n_inputs, result.layout.offset, result.start)
    params = layout.values_of_model(as_concrete(model))
    return dataclasses.replace(result, model=model, params=params).with_source(layout=layout)
