"""Fits with a diffuse start, of records whose first rows have gaps, as where an output begins late.

The start costs several nats for each state that the first rows show. A mode that only later values show has faded by
then, so a fit could save those nats by making a mode quick and hiding it from the first values. Such a record gets a
first state about as wide as its outputs, unless the usual width is likelier, as with a slow transient.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from canonjax.estimate.collect import Fields
from canonjax.estimate.job import Job
from canonjax.estimate.objective import is_costly
from canonjax.estimate.problem import Problem
from canonjax.estimate.search import search
from canonjax.estimate.status import Status
from canonjax.estimate.unwatched import first_excess
from canonjax.forms.layout import DIFFUSE_WIDTH, Layout

_TRIAL_ITERATIONS = 5
_AT_REST = 1e-12


def has_late_outputs(layout: Layout, problem: Problem) -> bool:
    """However many outputs are early, a mode may show in the others alone."""
    has_free_modes = layout.form.function or layout.theta.free[:, : layout.form.order].any()
    if layout.start != "diffuse" or not (problem.has_gaps and has_free_modes):
        return False
    needed = -(-layout.form.order // layout.outputs)  # rows, for as many values as states
    return any(np.isnan(y[:needed]).any() for y in problem.ys)


def narrowed(layout: Layout, problem: Problem) -> list[Problem]:
    """With a first state that covers each output's spread, and its first values. The outputs share that width.

    Where some outputs begin far away, a late one may have too, or all may rest there. Two more problems allow for that.
    """
    early = [np.where(np.cumsum(~np.isnan(y), 0) <= layout.form.order, y, np.nan) for y in problem.ys]
    firsts = np.array([way.reduce([way.reduce(own) for own in early]) for way in (np.fmin, np.fmax)])
    near = np.fmax(problem.variances, ((firsts - problem.scaling.y_mean) ** 2).max(0))
    far = np.maximum(near, problem.variances * first_excess(problem.ys, firsts))

    def covering(squares: np.ndarray) -> Problem:
        part = problem.about(problem.scaling.u_mean)
        part.start_variances = 2 * layout.outputs * squares / DIFFUSE_WIDTH
        return part

    return [covering(own) for own in ((near, far, _AT_REST * near) if (far > near).any() else (near,))]


def too_narrow(job: Job, problems: Sequence[Problem], fields: Fields, late: list[int], **options: Any) -> list[int]:
    """Of the late problems, whose `fields` are from a narrowed start, those that climb higher from the usual one."""
    if not (fitted := [i for i in late if fields["code"][i] != Status.BAD_START]):
        return []
    usual = [problems[i].about(fields["model"].u_offset[i]) for i in fitted]
    values = np.array([job.method.layout.uncentred(fields["params"][i], -problems[i].scaling.y_mean) for i in fitted])
    iterations = 0 if is_costly(job.method.layout) else _TRIAL_ITERATIONS  # there they would double the fit's time
    runs, best = search(job.method, usual, [[lambda which: values[which]]], job.within(iterations).limits, **options)
    return np.extract(runs.state.point.loglik[best] > fields["loglik"][fitted], fitted).tolist()
