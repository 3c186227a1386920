"""The best of several starts, for each of some problems."""

from collections.abc import Callable, Sequence

import numpy as np

from canonjax.estimate.method import Limits, Method
from canonjax.estimate.problem import Problem
from canonjax.estimate.runs import Run, advance
from canonjax.estimate.status import Status

# Gives a row of starting values for each of the problems with these indices.
Starter = Callable[[list[int]], np.ndarray]

_AGREEMENT = 5e-3  # nats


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
                runs[i].append(Run(method, problems[i], x, keep_path))
        while active := [run for i in unsettled for run in runs[i] if run.under_way]:
            advance(active, limits, width)
            unsettled = [i for i in unsettled if _drop_hopeless(runs[i])]
            each_round()
    return [_best(own) for own in runs]


def _best(runs: list[Run]) -> Run:
    """The highest; or the first that converged, if it is as good as that."""
    highest = max(runs, key=lambda run: run.objective)
    close = (run for run in runs if run.state.status == Status.CONVERGED and run.objective > highest.objective - 1e-3)
    return next(close, highest)


def _settled(runs: list[Run], method: Method) -> bool:
    if not runs or (best := _best(runs)).objective == -np.inf:
        return False
    if not method.agreeing:
        return True
    agreeing = sum(run.objective > best.objective - _AGREEMENT for run in runs)
    return best.state.status == Status.CONVERGED and agreeing >= method.agreeing


def _drop_hopeless(runs: list[Run]) -> bool:
    """Stop the runs that at their recent pace would not catch up with the leader. Whether any is still under way."""
    leader = max(run.objective for run in runs)
    for run in runs:
        done = int(run.state.iterations)
        if (
            run.under_way
            and run.objective > -np.inf
            and (earlier := run.history.get(done - 2 * run.method.round_length))
        ):
            pace = run.state.point.loglik - earlier[0]
            if run.objective + 10 * pace + 10 * _AGREEMENT < leader:
                run.state = run.state._replace(status=np.int64(Status.STALLED))
    return any(run.under_way for run in runs)
