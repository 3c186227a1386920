"""Starts for a model with so many parameters that a step with the information matrix costs hundreds without it.

L-BFGS climbs first. Where the form can describe almost every system it climbs in a free basis, as the long chains of a
canonical one bend the likelihood so much that the same climb takes thousands of steps.
"""

import dataclasses

import numpy as np

from canonjax.estimate.job import Job, by_optax
from canonjax.estimate.objective import is_costly, is_large
from canonjax.estimate.pool import take
from canonjax.estimate.problem import Problem
from canonjax.estimate.search import search
from canonjax.estimate.starts import stages_for
from canonjax.forms.basis import CANONICAL, basis_for
from canonjax.forms.canonical import free
from canonjax.forms.layout import Layout
from canonjax.kalman.system import System

_MOST_STEPS = 1000


def scouted(job: Job, problems: dict[int, Problem]) -> dict[int, np.ndarray]:
    """For the problems that gain by it, the values at which the best of the usual starts ended."""
    layout = job.method.layout
    if not (job.method.is_scouted and is_costly(layout)):
        return {}
    loose, leads = _loosened(layout), {}
    # With gaps an E-step that is not wide costs as much as the information matrix. Only a better basis helps then.
    which = [i for i, problem in problems.items() if loose != layout or layout.is_wide or not problem.has_gaps]
    if not which or (is_large(layout) and loose == layout):  # the method itself then takes these very steps
        return {}
    method, own = by_optax(loose, by_e_step=True), [problems[i] for i in which]
    runs, best = search(method, own, stages_for(method, own), job.within(_MOST_STEPS).limits)
    for i, run in zip(which, best, strict=True):
        if (point := take(runs.state.point, run)).objective > -np.inf:
            leads[i], problems[i].first_route = _values_in_form(layout, point.system), runs.route(run)
    return leads


def _loosened(layout: Layout) -> Layout:
    """In a free basis, if that leaves the maximum as it is."""
    form, n = layout.form, layout.form.order
    describes_all = form.kind in CANONICAL and layout.theta.free[:, :n].sum() == n * layout.outputs
    if not describes_all or form.noise == "diagonal" or form.prior:
        return layout
    return dataclasses.replace(layout, form=free(n, noise=form.noise, feedthrough=form.feedthrough))


def _values_in_form(layout: Layout, system: System) -> np.ndarray:
    T = basis_for(layout.form, system.F, system.H)
    return layout.values_of(system.in_basis(T, np.linalg.inv(T)))
