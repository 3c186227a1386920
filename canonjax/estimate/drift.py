"""The inputs' offset of a plant that integrates.

Any offset suits a stable plant, and the inputs' mean is used. An integrator rests at only one input, and about any
other it drifts, which no constant level of the outputs can follow. There the offset is estimated.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from canonjax.estimate.job import DEFAULT_TOL, accelerated_em
from canonjax.estimate.method import Limits
from canonjax.estimate.pool import take
from canonjax.estimate.problem import Problem
from canonjax.estimate.search import search
from canonjax.estimate.starts import first_guess_of_poles, stages_for
from canonjax.forms.layout import Layout
from canonjax.parallel import parallel_map

# A mode integrates if the record is shorter than this many of its time constants.
_TIME_CONSTANTS = 3
# The diffuse start absorbs a shift of the state that moves the outputs by up to this many deviations.
_HARMLESS_SHIFT = 3


def about_their_rest(layout: Layout, problems: Sequence[Problem]) -> dict[int, tuple[Problem, np.ndarray]]:
    """Where the mean will not do: the problem about the input at which it rests, and values to start from."""
    if not (layout.inputs and layout.offset and layout.start == "diffuse"):
        return {}
    strong = [i for i, problem in enumerate(problems) if not problem.is_weakly_predictable]
    distances = np.abs(1 - first_guess_of_poles(layout, [problems[i] for i in strong])).min(1)
    slow = [i for i, gap in zip(strong, distances, strict=True) if gap * max(problems[i].lengths) < _TIME_CONSTANTS]
    moved = parallel_map(lambda i: _about_its_rest(layout, problems[i]), slow)
    return {i: found for i, found in zip(slow, moved, strict=True) if found}


def _about_its_rest(layout: Layout, problem: Problem) -> tuple[Problem, np.ndarray] | None:
    method, n, r = accelerated_em(dataclasses.replace(layout, drift=True)), layout.form.order, layout.inputs
    limits = Limits(np.float64(DEFAULT_TOL), np.int64(method.default_max_iter))
    runs, (best,) = search(method, [problem], stages_for(method, [problem]), limits)
    point = take(runs.state.point, best)
    if not point.objective > -np.inf:
        return None
    values, system = method.values(point.x, np.zeros(layout.outputs)), point.system
    shift = values[:r]
    with np.errstate(all="ignore"):
        rest = np.linalg.solve((1 + 1e-14) * np.eye(n) - system.F, system.B[:, :r] @ shift)
    if (np.abs(system.H @ rest) < _HARMLESS_SHIFT * problem.scaling.y_scale).all():
        return None
    moved = Problem(problem.ys, problem.us, True, problem.delay, problem.scaling.u_mean + shift)
    moved.first_route = runs.route(best)
    return moved, values[r:]
