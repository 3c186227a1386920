"""Runs of a method from several starts on each of some problems, as arrays with a row for each run.

Between rounds, finished runs leave and the rest are packed into full chunks again, so none waits for the slowest.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from canonjax.estimate.history import History
from canonjax.estimate.method import Limits, Method, Point, State
from canonjax.estimate.objective import is_small
from canonjax.estimate.pool import put, take, zero_rows
from canonjax.estimate.problem import Problem, Route, lags_needed
from canonjax.estimate.rounds import Group, Outcome, Rounds
from canonjax.estimate.status import Status
from canonjax.estimate.unwatched import MOST_EXCESS

_MOST_RETURNS = 2
_MOST_REFLECTIONS = 20
_CRAWL = 24  # iterations
_ALLOWED_FOR = 1e4  # the overstatement that a blockwise method's test of convergence bears
_ENDED = Status.CONVERGED, Status.STALLED


class Runs:
    """`grid[i, k]` is the run of problem i from start k. At most `at_once` of a problem's starts are under way."""

    def __init__(
        self, method: Method, problems: Sequence[Problem], limits: Limits, starts: int, at_once: int,
        batched: bool = False, accelerator: Any = None,
    ) -> None:  # fmt: skip
        count = len(problems) * starts
        self.method, self.problems, self.grid = method, problems, np.arange(count).reshape(-1, starts)
        self.owners = np.arange(count) // starts
        self.state: State = zero_rows(method.blank_state, count)
        self.state.status[:], self.state.point.objective[:] = Status.UNUSED, -np.inf
        self.history = History(count, 2 * method.round_length)
        self._slots = self.owners * at_once + np.arange(count) % starts % at_once
        self._rounds = Rounds(method, problems, limits, len(problems) * at_once, batched, accelerator)
        self._routes: dict[Route, int] = {}
        self._route, self._returns, self._reflections = np.zeros((3, count), int)
        self.lags = np.zeros(count)  # the memory that a run is known to need
        self._cancels, self._has_stalled = np.zeros((2, count), bool)
        self._tol, self._overstatement = limits.tol, np.array([problem.overstatement for problem in problems])
        self._may_mislead = (self._overstatement > MOST_EXCESS) & (not method.is_blockwise)
        self._by_samples = self._may_mislead & is_small(method.layout)

    def route(self, run: int) -> Route:
        return list(self._routes)[self._route[run]]

    def begin(self, runs: np.ndarray, x: np.ndarray) -> None:
        for run, i in zip(runs.tolist(), self.owners[runs].tolist(), strict=True):
            self._cancels[run] = self.problems[i].cancels
            self._set_route(run, self._suited(self.problems[i].first_route, run))
        self.history.begin(runs)
        self._restart(runs, x)

    def advance(self) -> bool:
        """One round for each run under way. Whether there was any."""
        runs = np.flatnonzero(self.state.status >= Status.RUNNING)
        kinds, routes = 2 * self._route[runs] + (self.state.status[runs] == Status.TO_ASSESS), list(self._routes)
        groups = [
            Group(routes[kind // 2], bool(kind % 2), own, self.owners[own], self._slots[own], take(self.state, own))
            for kind, own in ((kind, runs[kinds == kind]) for kind in np.unique(kinds))
        ]
        if groups:
            self._take(self._rounds.advance(groups))
        return bool(groups)

    def _take(self, outcome: Outcome) -> None:
        """Record a round, and change the routes of the runs that ask for that or allow it."""
        runs = outcome.runs
        state = self._with_doubts(runs, outcome.state) if self.method.is_blockwise else outcome.state
        put(self.state, runs, state)
        self.history.add(outcome)
        reflected, twins = _minimum_phase_twins(self.method, state.point, self._reflections[runs] < _MOST_REFLECTIONS)
        if reflected.any():
            self._reflections[runs[reflected]] += 1
            self._restart(runs[reflected], twins)
        # What a stalled run has learnt of the curvature may be what holds it, so it gets one fresh start.
        stalled = runs[(state.status == Status.STALLED) & ~reflected & ~self._has_stalled[runs]]
        self._has_stalled[stalled] = True
        exact = np.array([route.is_exact for route in self._routes])[self._route[runs]]
        restless = (state.status > Status.TO_ASSESS) | (exact & (state.status == Status.RUNNING))
        rerouted = filter(self._reroute, runs[restless & ~reflected].tolist())
        if moved := sorted({*stalled, *rerouted, *self._misled(runs)}):
            self._restart(np.array(moved), self.state.point.x[moved])

    def _with_doubts(self, runs: np.ndarray, state: State) -> State:
        """For a method that has no exact information to turn to, where the quick one could hide a gain."""
        unsure = state.remaining * self._overstatement[self.owners[runs]] >= _ALLOWED_FOR * self._tol
        doubted = unsure & (state.status == Status.CONVERGED)
        status, remaining = np.where(doubted, Status.STALLED, state.status), np.where(doubted, np.inf, state.remaining)
        return state._replace(status=status, remaining=remaining)

    def _misled(self, runs: np.ndarray) -> list[int]:
        """A larger model keeps the quick information until a run crawls, or ends where that could hide a gain.

        All of that problem's runs then go on with the exact one.
        """
        if not (pending := self._may_mislead & ~self._by_samples).any():
            return []
        state, owners = self.state, self.owners[runs]
        unsure = state.remaining[runs] * self._overstatement[owners] >= self._tol
        ended, crawls = np.isin(state.status[runs], _ENDED), state.iterations[runs] >= _CRAWL
        suspect = np.where(ended, unsure, crawls & (state.status[runs] >= Status.RUNNING))
        problems = np.unique(owners[suspect & pending[owners]])
        self._by_samples[problems] = True
        own = self.grid[problems].ravel()
        own = own[np.isin(own, runs) & (np.isin(state.status[own], _ENDED) | (state.status[own] >= Status.RUNNING))]
        for run in own.tolist():
            self._set_route(run, self._suited(self.route(run), run))
        return own.tolist()

    def _reroute(self, run: int) -> bool:
        """Move a run that its route cannot serve, or one on an exact route that the lag sums now would."""
        old, needed = self.route(run), lags_needed(self.state.point.A[run])
        self._cancels[run] |= self.state.status[run] == Status.CANCELS or old.kind == "wide"
        lags = 1.5 * needed if old.is_exact else max(old.lags + 1, needed)
        unfit = self._cancels[run] or (old.is_exact and self._returns[run] >= _MOST_RETURNS)
        new = self._suited(self.problems[int(self.owners[run])].route(np.inf if unfit else lags), run)
        self._returns[run] += old.is_exact and new != old
        self._set_route(run, new, needed)
        return new != old

    def _suited(self, route: Route, run: int) -> Route:
        """An estimated P0 may fall below the steady P, which the steady filter cannot follow."""
        method, varies = self.method, self.method.layout.start == "estimated"
        if route.kind == "lags":
            return route
        problem, wide = self.problems[int(self.owners[run])], method.layout.is_wide and not self._cancels[run]
        route = problem.route_along(method.blank_state.point.system, varies, method.differentiates, wide)
        return route._replace(by_samples=bool(self._by_samples[self.owners[run]]))

    def _set_route(self, run: int, route: Route, needed: float = 0) -> None:
        self._route[run], self.lags[run] = self._routes.setdefault(route, len(self._routes)), route.lags or needed

    def _restart(self, runs: np.ndarray, x: np.ndarray) -> None:
        blank = self.method.blank_state
        put(self.state, runs, blank._replace(point=blank.point._replace(x=x), iterations=self.state.iterations[runs]))
        self._rounds.forget(self._slots[runs])


def _minimum_phase_twins(method: Method, points: Point, allowed: np.ndarray) -> tuple[np.ndarray, Any]:
    """An innovations form whose F - K H is unstable has a twin, with the same likelihood, whose K is the filter's.

    Runs go on from their twins, as the other side holds false maxima where a zero meets its own reflection.
    """
    layout, system, n = method.layout, points.system, method.layout.form.order
    if not layout.is_innovations or layout.start == "estimated":
        return np.zeros_like(allowed), None
    joint = system.theta[..., :n] @ points.P @ system.theta[..., :n].mT + system.noise
    wider = np.linalg.diagonal(joint)[:, n:] > (1 + 1e-6) * np.linalg.diagonal(system.noise)[:, n:]
    which = allowed & (points.objective > -np.inf) & wider.any(1)
    if not which.any():
        return which, None
    values, noise = method.values(points.x[which], np.zeros(layout.outputs)), slice(-layout.noise.count, None)
    values[:, noise] = layout.values_of(take(system._replace(noise=joint), which))[:, noise]
    return which, method.parameters(values)
