"""What the methods of fitting have in common: the state of a run, and a round of iterations."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from canonjax.arrays import Array
from canonjax.estimate.objective import is_large
from canonjax.estimate.problem import Data, Route
from canonjax.estimate.status import Status
from canonjax.forms.layout import Layout
from canonjax.kalman.estep.expectation import Expectation
from canonjax.kalman.system import System


class Point(NamedTuple):
    x: Array  # the method's parameters
    system: System
    P: Array
    A: Array
    loglik: Array
    objective: Array  # with the log-prior; minus infinity until x has been evaluated
    start_cost: Array

    @classmethod
    def at(cls, x: Array, system: System, expected: Expectation, log_prior: Array = 0.0) -> Point:
        P, A, loglik = expected.steady.P, expected.steady.A, expected.loglik
        return cls(
            x, system, P, A, loglik, loglik + log_prior, expected.first.logdet / 2 * (system.widening is not None)
        )


class State(NamedTuple):
    point: Point
    status: Array
    iterations: Array
    remaining: Array  # nats
    blocked: Array  # how many trial points the route could not evaluate
    memory: Any  # the method's own


class Limits(NamedTuple):
    tol: Array
    max_iter: Array


class Steps(NamedTuple):
    """The points of one round. Only the last `filled` are in use."""

    loglik: Array
    x: Array  # empty unless the path is kept
    iteration: Array
    filled: Array


@dataclass(frozen=True)
class Method:
    """Hashable, so that its rounds are compiled once."""

    layout: Layout
    keep_path: bool = field(default=False, kw_only=True)
    is_hasty: bool = field(default=False, kw_only=True)  # whether it is compiled by `hasty_jit`
    default_max_iter: ClassVar[int]
    reaches_maxima: ClassVar[bool] = True  # if not, its starts cannot be compared, and it takes the first that works
    first_status: ClassVar[Status] = Status.RUNNING

    @property
    def size(self) -> int:
        """How many parameters of its own it has."""
        return self.layout.size

    @property
    def is_scouted(self) -> bool:
        """Whether another climb by the E-step's score may find its start."""
        return False

    @property
    def is_thorough(self) -> bool:
        """Whether it goes on to further starts after one has converged."""
        return False

    @property
    def is_blockwise(self) -> bool:
        """Whether it does without the information matrix: see `axes`."""
        return is_large(self.layout)

    @property
    def differentiates(self) -> bool:
        """Whether it takes the gradient of the E-step's log-likelihood."""
        return False

    @property
    def round_length(self) -> int:
        """The most iterations between visits to the host."""
        raise NotImplementedError

    def parameters(self, values: np.ndarray) -> np.ndarray:
        """The method's own parameters at these values."""
        return self.layout.coordinates(values)

    def values(self, x: np.ndarray, y_mean: np.ndarray) -> np.ndarray:
        return self.layout.values(x, y_mean)

    def fresh_memory(self) -> Any:
        raise NotImplementedError

    def advance(self, route: Route, state: State, data: Data, limits: Limits) -> tuple[State, Steps]:
        """One round, for one run."""
        raise NotImplementedError

    def assess(self, route: Route, state: State, data: Data, limits: Limits) -> tuple[State, Steps]:
        """Settle a run whose status is TO_ASSESS."""
        raise NotImplementedError

    @cached_property
    def blank_state(self) -> State:
        """Of a run that is about to begin, without its parameters and its memory."""
        n, m, r, start = self.layout.form.order, self.layout.outputs, self.layout.inputs, self.layout.start
        square = np.full((n, n), np.nan)
        system = System(
            np.full((n + m, n + r + 1), np.nan), np.full((n + m, n + m), np.nan), square[0],
            square if start in ("stationary", "estimated") else None, square if start == "diffuse" else None,
        )  # fmt: skip
        nan, never = np.float64(np.nan), np.int64(0)
        point = Point(np.full(self.size, nan), system, square, square, nan, np.float64(-np.inf), nan)
        return State(point, np.int64(self.first_status), never, np.float64(np.inf), never, None)

    def iterate(self, step: Callable[[State], State], state: State) -> tuple[State, Steps]:
        """Step until the round or the run is over."""

        def body(carry: tuple[State, Steps]) -> tuple[State, Steps]:
            state = step(carry[0])
            return state, _appended(carry[1], state)

        def under_way(carry: tuple[State, Steps]) -> Array:
            return (carry[0].status == Status.RUNNING.value) & (carry[1].filled < self.round_length)

        return lax.while_loop(under_way, body, (state, self.no_steps()))

    def steps_of(self, state: State) -> Steps:
        return _appended(self.no_steps(), state)

    def no_steps(self) -> Steps:
        rows, kept = self.round_length, self.size * self.keep_path
        return Steps(jnp.zeros(rows), jnp.zeros((rows, kept)), jnp.zeros(rows, int), jnp.zeros((), int))


def _appended(steps: Steps, state: State) -> Steps:
    entry = (state.point.loglik, state.point.x[: steps.x.shape[1]], state.iterations)
    loglik, x, iteration = (jnp.concatenate([old[1:], new[None]]) for old, new in zip(steps[:3], entry, strict=True))
    return Steps(loglik, x, iteration, steps.filled + 1)


def choose(condition: Array, if_true: Any, if_false: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def first_that_holds(*cases: tuple[Array, Any], otherwise: Any = Status.RUNNING) -> Array:
    status = jnp.asarray(int(otherwise) if isinstance(otherwise, Status) else otherwise, int)
    for condition, code in reversed(cases):
        status = jnp.where(condition, int(code) if isinstance(code, Status) else code, status)
    return status


def judge_trial(route: Route, state: State, trial: Point, fault: Array) -> tuple[Array, State]:
    """Whether a trial point can be trusted, and the state with this iteration counted.

    A run leaves its route when it cannot begin there, or when the route keeps it from better points.
    """
    trusted, first = fault == Status.RUNNING.value, jnp.isneginf(state.point.objective)
    blocked = state.blocked + ~trusted
    if route.is_exact:
        status = first_that_holds((first & ~trusted, Status.BAD_START))
    else:
        tempting = (trial.objective > state.point.objective) & (blocked > 1)
        status = first_that_holds((~trusted & (first | tempting | (blocked > 5)), fault))
    counted = ~first & (status == Status.RUNNING.value)
    return trusted, state._replace(status=status, blocked=blocked, iterations=state.iterations + counted)
