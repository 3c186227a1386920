"""From problems to their fitted arrays: where the runs start, and which of them is kept."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from canonjax.estimate.collect import Fields, count_first_rows, fields_of, joined
from canonjax.estimate.delays import fitted_part
from canonjax.estimate.drift import Resting, about_their_rest, found_to_integrate, seem_to_integrate
from canonjax.estimate.initial import values_from_init
from canonjax.estimate.job import Job
from canonjax.estimate.late_outputs import has_late_outputs, narrowed, too_narrow
from canonjax.estimate.pool import take
from canonjax.estimate.problem import Problem
from canonjax.estimate.scouting import scouted
from canonjax.estimate.search import Starter, search
from canonjax.estimate.starts import stages_for
from canonjax.model import Model

_SHORT_CLIMB = 47  # iterations


def solve(job: Job, problems: Sequence[Problem], inits: Sequence[list[Model]], **options: Any) -> Fields:
    """`inits` has a list for each problem, all of one length. The options are those of `search`."""
    layout = job.method.layout
    parts = [fitted_part(layout, problem) for problem in problems]
    late = {i: narrowed(layout, part) for i, part in enumerate(parts) if has_late_outputs(layout, part)}
    chosen = (_likeliest(job, late.get(i, [part]), inits[i]) for i, part in enumerate(parts))
    fields = _solved_at_rest(job, list(chosen), inits, options)
    if rows := too_narrow(job, parts, fields, list(late), **options):
        again = _solved_at_rest(job, [parts[i] for i in rows], [inits[i] for i in rows], options)
        fields = _replaced(fields, rows, again)
    count_first_rows(fields, layout, parts, problems)
    return fields


def _likeliest(job: Job, rivals: list[Problem], inits: list[Model]) -> Problem:
    """By short climbs, as one that a wrong first state misleads would crawl."""
    if len(rivals) == 1:
        return rivals[0]
    logliks = _solved_at_rest(job.within(_SHORT_CLIMB), rivals, [inits] * len(rivals), {})["loglik"]
    return rivals[np.fmax(logliks, -np.inf).argmax()]


def _solved_at_rest(job: Job, parts: Sequence[Problem], inits: Sequence[list[Model]], options: dict) -> Fields:
    """Plants that integrate are fitted about the input at which they rest."""
    layout = job.method.layout
    suspects = seem_to_integrate(layout, parts)
    fields = _solved(job, parts, inits, about_their_rest(layout, parts, dict.fromkeys(suspects)), options)
    if resting := about_their_rest(layout, parts, found_to_integrate(layout, parts, fields, suspects)):
        rows, leads = list(resting), dict(enumerate(resting.values()))
        again = _solved(job, [parts[i] for i in rows], [inits[i] for i in rows], leads, options)
        fields = _replaced(fields, rows, again)
    return fields


def _replaced(fields: Fields, rows: list[int], others: Fields) -> Fields:
    sources = np.arange(len(fields["code"]))
    sources[rows] = len(sources) + np.arange(len(rows))
    return take(joined([fields, others]), sources)


def _solved(
    job: Job, problems: Sequence[Problem], inits: Sequence[list[Model]], resting: Resting, options: dict[str, Any]
) -> Fields:
    layout = job.method.layout
    problems = [resting[i][0] if i in resting else problem for i, problem in enumerate(problems)]

    def given(k: int, which: list[int]) -> np.ndarray:
        return np.array([values_from_init(layout, problems[i], inits[i][k]) for i in which])

    stages: Any = [[functools.partial(given, k) for k in range(len(inits[0]))]]
    if not inits[0]:
        leads = {i: values for i, (_, values) in resting.items()}
        leads |= scouted(job, {i: problem for i, problem in enumerate(problems) if i not in leads})
        stages = _led(stages_for(job.method, problems), leads)
    return fields_of(*search(job.method, problems, stages, job.limits, **options), resting, job.dt, job.delay)


def _led(stages: list[list[Starter]], leads: dict[int, np.ndarray]) -> list[list[Starter]]:
    """A problem with a lead has that as its only start."""

    def start(starter: Starter, which: list[int]) -> np.ndarray:
        others, blank = iter(starter([i for i in which if i not in leads])), 0 if starter is stages[0][0] else np.nan
        return np.array([leads[i] + blank if i in leads else next(others) for i in which])

    return [[functools.partial(start, starter) for starter in stage] for stage in stages]
