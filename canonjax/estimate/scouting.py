"""Starts for a model with so many parameters that a step with the information matrix costs hundreds without it.

L-BFGS climbs first. Where the form can describe almost every system it climbs in a free basis, as the long chains of a
canonical one bend the likelihood so much that the same climb takes thousands of steps.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from canonjax.estimate.job import Job, by_optax
from canonjax.estimate.objective import information_size, is_costly, is_large
from canonjax.estimate.pool import take
from canonjax.estimate.problem import Problem
from canonjax.estimate.search import search
from canonjax.estimate.starts import stages_for
from canonjax.estimate.status import Status
from canonjax.forms.basis import CANONICAL, basis_for
from canonjax.forms.canonical import free
from canonjax.forms.layout import Layout
from canonjax.kalman.system import System

_WORTH_SCOUTING = 1e6  # by `information_size`; below it the climb saves less time than it takes to compile
_MOST_STEPS = 1000


class Lead(NamedTuple):
    """A problem's first start."""

    values: np.ndarray
    suffices: bool  # whether no other start is to be tried


def scouted(job: Job, problems: dict[int, Problem]) -> dict[int, Lead]:
    layout = job.method.layout
    if not job.method.is_scouted or information_size(layout) < _WORTH_SCOUTING:
        return {}
    loose, leads = _loosened(layout), {}
    # With gaps the E-step is a scan, which costs as much as the information matrix. Only a better basis helps then.
    which = [i for i, problem in problems.items() if loose != layout or not problem.has_gaps]
    if not which or (is_large(layout) and loose == layout):  # the method itself then takes these very steps
        return {}
    method, own = by_optax(loose, by_e_step=True), [problems[i] for i in which]
    limits = job.limits._replace(max_iter=np.minimum(job.limits.max_iter, _MOST_STEPS))
    runs, best = search(method, own, stages_for(method, own)[:1], limits)
    for i, run in zip(which, best, strict=True):
        state = take(runs.state, run)
        if state.point.objective > -np.inf:
            suffices = state.status == Status.CONVERGED or is_costly(layout)
            leads[i] = Lead(_values_in_form(layout, state.point.system), suffices)
            problems[i].first_route = runs.route(run)
    return leads


def _loosened(layout: Layout) -> Layout:
    """In a free basis, if that leaves the maximum as it is."""
    form, n = layout.form, layout.form.order
    describes_all = form.kind in CANONICAL and layout.theta.free[:, :n].sum() == n * layout.outputs
    if not describes_all or form.noise == "diagonal" or form.prior:
        return layout
    return dataclasses.replace(layout, form=free(n, noise=form.noise, feedthrough=form.feedthrough))


def _values_in_form(layout: Layout, system: System) -> np.ndarray:
    n, T = system.order, basis_for(layout.form, system.F, system.H)
    rows, columns = map(np.eye, system.theta.shape)
    rows[:n, :n], columns[:n, :n] = T, np.linalg.inv(T)
    P0 = None if system.P0 is None else T @ system.P0 @ T.T
    return layout.values_of(
        System(rows @ system.theta @ columns, rows @ system.noise @ rows.T, T @ system.x0, P0, None)
    )
