"""The best of several starts, for each of some problems."""

from collections.abc import Callable, Sequence

import numpy as np

from canonjax.estimate.method import Limits, Method
from canonjax.estimate.problem import LADDER, Problem
from canonjax.estimate.runs import Run, advance
from canonjax.estimate.status import Status

# Gives a row of starting values for each of the problems with these indices.
Starter = Callable[[list[int]], np.ndarray]

_AGREEMENT = 5e-3  # nats
# On short or weakly predictable records, a climb of more iterations shows a flat likelihood. That often has several
# maxima, so a model with few parameters then gets every start.
_LONG_CLIMB = 15
_AFFORDABLE = 150


def search(
    method: Method, problems: Sequence[Problem], stages: Sequence[Sequence[Starter]], limits: Limits, width: int,
    keep_path: bool = False, each_round: Callable[[], object] = lambda: None,
) -> list[Run]:  # fmt: skip
    """Each problem's best run. A problem goes on to the next stage of starts until enough agree."""
    runs: list[list[Run]] = [[] for _ in problems]
    for stage in stages:
        unsettled = [i for i, own in enumerate(runs) if not _settled(own, method)]
        for starter in stage if unsettled else ():
            for i, x in zip(unsettled, method.parameters(starter(unsettled)), strict=True):
                if not runs[i] or np.isfinite(x).all():
                    runs[i].append(Run(method, problems[i], x, keep_path))
        while active := [run for i in unsettled for run in runs[i] if run.under_way]:
            advance(active, limits, width)
            unsettled = [i for i in unsettled if _drop_needless(runs[i])]
            each_round()
    return [_best(own) for own in runs]


def _best(runs: list[Run]) -> Run:
    """The highest; or the first that converged, if it is as good as that."""
    highest = max(runs, key=lambda run: (run.state.status != Status.DROPPED, run.objective))
    close = (run for run in runs if run.state.status == Status.CONVERGED and run.objective > highest.objective - 1e-3)
    return next(close, highest)


def _settled(runs: list[Run], method: Method) -> bool:
    if not runs or (best := _best(runs)).objective == -np.inf:
        return False
    if not method.agreeing:
        return True
    sparse = best.problem.is_weakly_predictable or not best.problem.is_long
    if method.agreeing > 1 and sparse and best.state.iterations > _LONG_CLIMB and method.layout.size < _AFFORDABLE:
        return False
    agreeing = sum(run.objective > best.objective - _AGREEMENT for run in runs)
    return best.state.status == Status.CONVERGED and agreeing >= method.agreeing


def _stop(run: Run) -> None:
    if run.under_way:
        run.state = run.state._replace(status=np.int64(Status.DROPPED))


def _drop_needless(runs: list[Run]) -> bool:
    """Stop the runs that will add nothing. Whether any is still under way."""
    leader = max(run.objective for run in runs)
    # Of the runs that are closing in on the leader's maximum, one is enough to finish.
    closing = [run for run in runs if run.objective > leader - _AGREEMENT and run.state.remaining < 2 * _AGREEMENT]
    closing.sort(key=lambda run: (run.state.status == Status.DROPPED, -run.objective))
    for run in closing[1:] + [run for run in runs if run.objective < leader and _is_hopeless(run, leader)]:
        _stop(run)
    return any(run.under_way for run in runs)


def _is_hopeless(run: Run, leader: float) -> bool:
    """Whether at its recent pace the run would not catch up. Or it trails, and chases a narrow peak at great cost."""
    latest = run.history[max(run.history)][0] if run.history else -np.inf
    if (
        not run.problem.has_gaps
        and run.problem.is_weakly_predictable
        and run.route.lags > LADDER[1]
        and run.problem.is_long
    ):
        return latest < leader - _AGREEMENT and not run.method.layout.form.prior
    earlier = run.history.get(int(run.state.iterations) - 2 * run.method.round_length)
    if earlier is None or run.objective == -np.inf:
        return False
    return run.objective + 10 * (abs(latest - earlier[0]) + _AGREEMENT) < leader
