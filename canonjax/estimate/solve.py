"""From problems to their fitted arrays: where the runs start, and which of them is kept."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from canonjax.estimate.collect import Fields, fields_of
from canonjax.estimate.drift import about_their_rest
from canonjax.estimate.initial import values_from_init
from canonjax.estimate.job import Job
from canonjax.estimate.problem import Problem
from canonjax.estimate.search import Starter, search
from canonjax.estimate.starts import stages_for
from canonjax.model import Model


def solve(job: Job, problems: Sequence[Problem], inits: Sequence[list[Model]], **options: Any) -> Fields:
    """`inits` has a list for each problem, all of one length. The options are those of `search`."""
    layout = job.method.layout
    resting = about_their_rest(layout, problems)
    problems = [resting[i][0] if i in resting else problem for i, problem in enumerate(problems)]

    def given(k: int, which: list[int]) -> np.ndarray:
        return np.array([values_from_init(layout, problems[i], inits[i][k]) for i in which])

    def found(starter: Starter, which: list[int]) -> np.ndarray:
        others = iter(starter([i for i in which if i not in resting]))
        return np.array([resting[i][1] if i in resting else next(others) for i in which])

    stages: Any = [[functools.partial(given, k) for k in range(len(inits[0]))]]
    if not inits[0]:
        stages = [[functools.partial(found, own) for own in stage] for stage in stages_for(job.method, problems)]
    return fields_of(*search(job.method, problems, stages, job.limits, **options), job.dt, job.delay)
