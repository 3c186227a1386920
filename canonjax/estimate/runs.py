"""Runs of a method, advanced a round at a time.

Between rounds, finished runs leave and the rest are packed into full chunks again, so none waits for the slowest.
A run's arithmetic never depends on which others share its chunk.
"""

import functools
import time
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from canonjax.compiling import small_jit
from canonjax.estimate.method import Limits, Method, Point, State, Trace
from canonjax.estimate.problem import LADDER, Problem, Route, lags_needed
from canonjax.estimate.status import Status
from canonjax.parallel import parallel_map

_MOST_RETURNS = 2
_MOST_REFLECTIONS = 20


class Run:
    """One start on one problem."""

    def __init__(self, method: Method, problem: Problem, x: np.ndarray, keep_path: bool = False) -> None:
        self.method, self.problem, self.keep_path = method, problem, keep_path
        self.state: State = method.begin(x)
        self.route = problem.first_route
        self.cancels, self.returns, self.reflections, self.began = (
            self.route.kind == "filter",
            0,
            0,
            time.perf_counter(),
        )
        # By iteration: the log-likelihood, the seconds since the start, and the parameters.
        self.history: dict[int, tuple[float, float, np.ndarray | None]] = {}

    @property
    def under_way(self) -> bool:
        return self.state.status >= Status.RUNNING

    @property
    def objective(self) -> float:
        return self.state.point.objective

    def take(self, state: State, trace: Trace, seconds: tuple[float, float]) -> None:
        """Record a round, and change route if it asks for that or allows it."""
        self.state, count = state, int(trace.filled)
        if count and state.point.objective > -np.inf:
            step = (seconds[1] - seconds[0]) / count
            rows = zip(trace.iteration[-count:].tolist(), trace.loglik[-count:].tolist(), trace.x[-count:], strict=True)
            for i, (iteration, loglik, x) in enumerate(rows, 1):
                self.history[iteration] = (loglik, seconds[0] + i * step - self.began, x if self.keep_path else None)
        if self.reflections < _MOST_REFLECTIONS and (twin := _minimum_phase_twin(self.method, state.point)) is not None:
            self.reflections += 1
            self.state = self.method.begin(twin, state.iterations)
        elif state.status == Status.CANCELS:
            self.cancels = True
            self._move(self.problem.route(self.route.lags, True))
        elif state.status == Status.FORGETS_SLOWLY:
            self._move(self.problem.route(max(self.route.lags + 1, lags_needed(state.point.A)), self.cancels))
        elif state.status == Status.RUNNING and self.route.lags > LADDER[0] and self.returns < _MOST_RETURNS:
            route = self.problem.route(1.5 * lags_needed(state.point.A), self.cancels)
            if (self.route.kind == "scan" != route.kind) or (
                self.route.kind == "scan" and route.lags > self.route.lags
            ):
                self.returns += 1
                self._move(route)

    def _move(self, route: Route) -> None:
        self.route, self.state = route, self.method.resume(self.state)


def _minimum_phase_twin(method: Method, point: Point) -> np.ndarray | None:
    """An innovations form whose F - K H is unstable has a twin, with the same likelihood, whose K is the filter's.

    A run goes on from the twin, as the other side holds false maxima where a zero meets its own reflection.
    """
    layout, system = method.layout, point.system
    if not layout.is_innovations or layout.start == "estimated" or point.objective == -np.inf:
        return None
    n = system.order
    joint = system.theta[:, :n] @ point.P @ system.theta[:, :n].T + system.noise
    if (joint.diagonal()[n:] <= (1 + 1e-6) * system.noise.diagonal()[n:]).all():
        return None
    values, noise = method.values(point.x, np.zeros(layout.outputs)), slice(-layout.noise.count, None)
    return method.parameters(
        np.concatenate([values[: noise.start], layout.values_of(system._replace(noise=joint))[noise]])
    )


def advance(runs: Iterable[Run], limits: Limits, width: int) -> None:
    """One round for each run. Those on the quickest route go `width` at a time."""
    groups: dict[Any, list[Run]] = defaultdict(list)
    for run in runs:
        shape = jax.tree.map(np.shape, run.problem.data(run.route).records) if run.route.kind != "lags" else None
        groups[run.method, run.route, run.state.status == Status.TO_ASSESS, shape].append(run)
    chunks = []
    for (_, route, assess, _), group in groups.items():
        together = route == Route("lags", LADDER[0]) or (route.kind == "lags" and jax.default_backend() != "cpu")
        size = width if together and not assess else 1
        chunks += [(group[first : first + size], size) for first in range(0, len(group), size)]
    parallel_map(lambda chunk: _advance_chunk(*chunk, limits), chunks)


def _advance_chunk(runs: list[Run], width: int, limits: Limits) -> None:
    first = runs[0]
    kernel = _compiled(first.method, first.route, bool(first.state.status == Status.TO_ASSESS), width)
    arguments = [(run.state, run.problem.data(run.route)) for run in runs]
    began = time.perf_counter()
    if width == 1:
        results = [jax.tree.map(np.asarray, kernel(*arguments[0], limits))]
    else:
        stacked = jax.tree.map(lambda *leaves: np.array(leaves), *arguments, *arguments[:1] * (width - len(runs)))
        stacked[0].status[len(runs) :] = Status.LIMIT
        leaves, structure = jax.tree.flatten(kernel(*stacked, limits))
        results = [
            jax.tree.unflatten(structure, row)
            for row in zip(*(np.asarray(leaf)[: len(runs)] for leaf in leaves), strict=True)
        ]
    for run, (state, trace) in zip(runs, results, strict=True):
        run.take(state, trace, (began, time.perf_counter()))


@functools.lru_cache(maxsize=128)
def _compiled(method: Method, route: Route, assess: bool, width: int) -> Any:
    one = functools.partial(method.assess if assess else method.advance, route)
    return small_jit(one if width == 1 else jax.vmap(one, (0, 0, None)))
