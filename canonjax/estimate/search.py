"""The best of several starts, for each of some problems. Arrays have a row a problem and a column a start."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from canonjax.estimate.method import Limits, Method
from canonjax.estimate.objective import is_costly
from canonjax.estimate.pool import take
from canonjax.estimate.problem import LADDER, Problem
from canonjax.estimate.runs import Runs
from canonjax.estimate.skew import hides_the_score
from canonjax.estimate.status import Status

# Gives a row of starting values for each of the problems with these indices.
Starter = Callable[[list[int]], np.ndarray]

_AGREEMENT = 5e-3  # nats
# On short or weakly predictable records, a climb of more iterations shows a flat likelihood. That often has several
# maxima, so a model with few parameters then gets every start.
_LONG_CLIMB = 15
_AFFORDABLE = 150


def search(
    method: Method, problems: Sequence[Problem], stages: Sequence[Sequence[Starter]], limits: Limits,
    batched: bool = False, accelerator: Any = None, each_round: Callable[[], object] = lambda: None,
) -> tuple[Runs, np.ndarray]:  # fmt: skip
    """All runs, and each problem's best. A problem goes on to the next stage of starts until enough agree."""
    runs = Runs(method, problems, limits, sum(map(len, stages)), max(map(len, stages)), batched, accelerator)
    free = not method.layout.form.prior
    weak = np.array([free and own.is_long and not own.has_gaps and own.is_weakly_predictable for own in problems])
    narrow_peaks = weak | is_costly(method.layout)  # spare states chase them, on the slowest routes
    unsettled, columns = np.arange(len(problems)), itertools.count()
    tried: list[np.ndarray] = []  # a form with fixed entries may turn several recipes into one start
    for stage in stages:
        for starter, column in zip(stage, columns, strict=False):
            x = method.parameters(starter(unsettled.tolist()))
            usable = np.isfinite(x).all(1) | (column == 0)
            for earlier in tried:
                usable &= (x != earlier).any(1)
            tried.append(x)
            runs.begin(runs.grid[unsettled[usable], column], x[usable])
        while runs.advance():
            _drop_needless(runs, narrow_peaks)
            each_round()
        if stage is stages[-1] or not (remain := ~_settled(runs, unsettled)).any():
            break
        unsettled, tried = unsettled[remain], [earlier[remain] for earlier in tried]
    best = _best(runs, runs.grid)
    ended = best[np.isin(runs.state.status[best], (Status.CONVERGED, Status.STALLED))]
    point = take(runs.state.point, ended)
    runs.state.status[ended[hides_the_score(point.system, point.P, point.A)]] = Status.SKEWED
    return runs, best


def _objectives(runs: Runs, grid: np.ndarray) -> np.ndarray:
    return np.fmax(runs.state.point.objective[grid], -np.inf)


def _best(runs: Runs, grid: np.ndarray) -> np.ndarray:
    """The highest; or the first that converged, if it is as good as that."""
    status, objective, rows = runs.state.status[grid], _objectives(runs, grid), np.arange(len(grid))
    highest = np.lexsort((-objective, status == Status.DROPPED, status == Status.UNUSED))[:, 0]
    close = (status == Status.CONVERGED) & (objective > objective[rows, highest, None] - 1e-3)
    return grid[rows, np.where(close.any(1), close.argmax(1), highest)]


def _settled(runs: Runs, which: np.ndarray) -> np.ndarray:
    method, grid = runs.method, runs.grid[which]
    best = _best(runs, grid)
    height = _objectives(runs, best)
    if not method.reaches_maxima:
        return height > -np.inf
    sparse = np.array([not runs.problems[i].is_long or runs.problems[i].is_weakly_predictable for i in which])
    flat = sparse & (runs.state.iterations[best] > _LONG_CLIMB) & (method.layout.size < _AFFORDABLE)
    agreed = (_objectives(runs, grid) > height[:, None] - _AGREEMENT).sum(1) >= (2 if method.is_thorough else 1)
    return (runs.state.status[best] == Status.CONVERGED) & agreed & ~(flat & method.is_thorough)


def _drop_needless(runs: Runs, narrow_peaks: np.ndarray) -> None:
    """Stop the runs that will add nothing."""
    state = runs.state
    busy = (state.status[runs.grid] >= Status.RUNNING).any(1)
    grid = runs.grid[busy]
    status, objective = state.status[grid], _objectives(runs, grid)
    leader = objective.max(1, keepdims=True)
    # Of the runs that are closing in on the leader's maximum, one is enough to finish.
    closing = (objective > leader - _AGREEMENT) & (state.remaining[grid] < 2 * _AGREEMENT)
    closing[np.arange(len(grid)), np.lexsort((-objective, status == Status.DROPPED, ~closing))[:, 0]] = False
    # A run that trails is hopeless if at its recent pace it would not catch up, or if it chases a narrow peak.
    latest, earlier = runs.history.recent(grid, state.iterations[grid])
    slow = (objective > -np.inf) & (objective + 10 * (np.abs(latest - earlier) + _AGREEMENT) < leader)
    chasing = narrow_peaks[busy, None] & (runs.lags[grid] > LADDER[1])
    hopeless = (objective < leader) & np.where(chasing, ~(latest >= leader - _AGREEMENT), slow)
    state.status[grid[(closing | hopeless) & (status >= Status.RUNNING)]] = Status.DROPPED
