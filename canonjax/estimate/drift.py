"""The inputs' offset of a plant that integrates.

Any offset suits a stable plant, and the inputs' mean is used. An integrator rests at only one input, and about any
other it drifts, which no constant level of the outputs can follow. There the offset is estimated.
"""

import dataclasses

import numpy as np

from canonjax.estimate.method import Limits
from canonjax.estimate.problem import Problem
from canonjax.estimate.scoring import Scoring
from canonjax.estimate.search import search
from canonjax.estimate.starts import first_guess_of_poles, stages_for
from canonjax.forms.layout import Layout

# A mode integrates if the record is shorter than this many of its time constants.
_TIME_CONSTANTS = 3
# The diffuse start absorbs a shift of the state that moves the outputs by up to this many deviations.
_HARMLESS_SHIFT = 3


def integrates(layout: Layout, problem: Problem) -> bool:
    if not (layout.inputs and layout.offset and layout.start == "diffuse") or problem.is_weakly_predictable:
        return False
    return bool((np.abs(1 - first_guess_of_poles(layout, problem)) * max(problem.lengths) < _TIME_CONSTANTS).any())


def about_its_rest(layout: Layout, problem: Problem, limits: Limits) -> tuple[Problem, np.ndarray] | None:
    """The problem about the input at which the plant rests, and values to start from. None if the mean will do."""
    method, n, r = Scoring(dataclasses.replace(layout, drift=True)), layout.form.order, layout.inputs
    (run,) = search(method, [problem], stages_for(method, [problem]), limits, 1)
    if run.objective == -np.inf:
        return None
    values, system = method.values(run.state.point.x, np.zeros(layout.outputs)), run.state.point.system
    shift = values[:r]
    with np.errstate(all="ignore"):
        rest = np.linalg.solve((1 + 1e-14) * np.eye(n) - system.F, system.B[:, :r] @ shift)
    if (np.abs(system.H @ rest) < _HARMLESS_SHIFT * problem.scaling.y_scale).all():
        return None
    return Problem(problem.ys, problem.us, True, problem.delay, problem.scaling.u_mean + shift), values[r:]
