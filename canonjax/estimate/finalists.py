"""Maximum-likelihood fits of the few structures that the screen could not rule out."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from canonjax.estimate.candidates import Structure
from canonjax.estimate.fit import fit
from canonjax.estimate.result import Fit
from canonjax.estimate.selection import Selection
from canonjax.forms.basis import ranked_indices, to_form
from canonjax.forms.canonical import free, ljung
from canonjax.forms.form import Form
from canonjax.forms.layout import layout_of
from canonjax.kalman.system import System
from canonjax.model import Model
from canonjax.parallel import parallel_map
from canonjax.records import Records

_LARGEST_CONDITION = 1e8


class Finalists:
    def __init__(
        self, y: Any, u: Any, records: Records, selection: Selection, shrink: bool | None,
        each_fit: Callable[[], object],
    ) -> None:  # fmt: skip
        self.y, self.u, self.records, self.selection, self.shrink = y, u, records, selection, shrink
        self.wanted, self.screen, self._each_fit = selection.wanted, selection.screen, each_fit
        self.fits: dict[Structure, Fit] = {}
        self.notes: list[str] = []

    @property
    def logliks(self) -> dict[Structure, float]:
        return {structure: float(one.loglik + one.start_cost) for structure, one in self.fits.items()}

    def decide(self) -> tuple[Structure, Fit]:
        best = self.selection.best
        while untried := [one for one in (best, *self._rivals(best)) if one not in self.fits]:
            self.fits |= zip(untried, parallel_map(self._fit, untried), strict=True)
            best = min(self.fits, key=lambda one: self.selection.penalty(one) - 2 * self.logliks[one])
        return best, self._in_ljung_form(best, self.fits[best])

    def _rivals(self, best: Structure) -> list[Structure]:
        return []

    def _fit(self, structure: Structure) -> Fit:
        form = free(structure.order, noise=self.wanted.noise, feedthrough=structure.feedthrough)
        options = {"u": self.u, "offset": self.wanted.offset, "delay": structure.delay, "progress": False}
        result = fit(self.y, form, init=self.screen.model(structure), **options)
        self._each_fit()
        return result

    def _ljung_form(self, structure: Structure) -> tuple[Form, float]:
        start = self.screen.model(structure)
        ((lengths, condition),) = ranked_indices(start.F, start.H, start.P0, self.screen.scaling.y_scale**2, count=1)
        return ljung(np.cumsum(lengths).tolist(), noise=self.wanted.noise, feedthrough=structure.feedthrough), condition

    def _in_ljung_form(self, structure: Structure, result: Fit) -> Fit:
        form, condition = self._ljung_form(structure)
        try:
            model = to_form(result.model, form)
        except ValueError:
            self.notes.append("Every canonical form of this model is ill-conditioned, so its basis was left free.")
            return result
        return _with_model(result, model, form)


def _with_model(result: Fit, model: Model, form: Form) -> Fit:
    """The same fit, of a model that is the same system in another form."""
    host: Model = jax.tree.map(np.asarray, model)
    layout = layout_of(form, model.n_outputs, model.n_inputs, result.source.layout.offset, result.start)
    system = System.of(host)
    params = layout.values_of(system._replace(theta=np.c_[system.theta, np.r_[np.zeros(model.order), host.y_offset]]))
    return dataclasses.replace(result, model=model, params=params).with_source(layout=layout)
