"""Accelerated EM: each E-step is followed by a damped second-order step (Levenberg-Marquardt).

The gradient is the E-step's score. The damping is in the metric of EM's complete-data information, so a heavily
damped step points where EM would go, and a lightly damped one is Fisher scoring. What the information matrix misses of
the Hessian is learnt from successive scores (Dennis, Gay and Welsch, 1981).
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from canonjax.arrays import Array
from canonjax.estimate.method import Limits, Method, Point, State, Trace, choose, first_that_holds, judge_trial
from canonjax.estimate.objective import (
    LEAST_DAMPING,
    Curvature,
    curvature,
    damped_root,
    divide,
    expect_at,
    fault,
    log_prior,
    score,
)
from canonjax.estimate.problem import Data, Route
from canonjax.estimate.status import Status
from canonjax.kalman.expectation import Expectation
from canonjax.linalg import one_by_one
import os

K = lambda k, d: float(os.environ.get(k, d))

_FIRST_DAMPING = K("D0", 1e-2)
_PATIENCE = 15


class Memory(NamedTuple):
    gradient: Array
    model: Curvature
    learnt: Array  # the secant estimate of what `model.matrix` misses
    uses_learnt: Array
    damping: Array
    step: Array  # to the next trial point
    promised: Array  # the gain that the local model expects of it
    milestone: Array  # the objective when it last rose by `tol`
    idle: Array  # iterations since then
    close: Array  # iterations in a row with less than `tol` remaining


@dataclass(frozen=True)
class Scoring(Method):
    round_length = 10
    default_max_iter = 1000

    def fresh_memory(self, x: np.ndarray) -> Memory:
        vector, square, zero = np.zeros(len(x)), np.zeros((len(x), len(x))), np.float64(0)
        model, damping, never = Curvature(square, square, vector, zero), np.float64(_FIRST_DAMPING), np.int64(0)
        return Memory(vector, model, square, np.False_, damping, vector, zero, np.float64(-np.inf), never, never)

    def advance(self, route: Route, state: State, data: Data, limits: Limits) -> tuple[State, Trace]:
        return self.iterate(lambda state: self._step(route, state, data, limits), state)

    def _step(self, route: Route, state: State, data: Data, limits: Limits) -> State:
        x = state.point.x + state.memory.step
        system, expected = expect_at(self.layout, route, data, x, state.point.P)
        trial = Point.at(x, system, expected, log_prior(self.layout, data, x))
        gradient = score(self.layout, data, x, expected)
        data = data._replace(records=None)
        return one_by_one(functools.partial(self._decide, route))(state, trial, gradient, expected, data, limits)

    def _decide(
        self, route: Route, state: State, trial: Point, gradient: Array, expected: Expectation,
        data: Data, limits: Limits,
    ) -> State:  # fmt: skip
        model = curvature(self.layout, data, trial.x, trial.system, expected)
        finite = jnp.isfinite(model.matrix.sum() + gradient.sum())
        trusted, state = judge_trial(
            route, state, trial, jnp.where(finite, fault(expected), Status.FORGETS_SLOWLY.value)
        )
        gained = jnp.where(trusted, trial.objective - state.point.objective, -jnp.inf)
        point, memory = choose(gained >= 0, trial, state.point), _learn(state.memory, gained, gradient, model)
        risen = point.objective > memory.milestone + limits.tol
        memory = memory._replace(
            milestone=jnp.where(risen, point.objective, memory.milestone), idle=jnp.where(risen, 0, memory.idle + 1)
        )
        memory, remaining = _propose(memory, limits.tol)
        memory = memory._replace(close=jnp.where(remaining < limits.tol, memory.close + 1, 0))
        stuck = (memory.idle >= _PATIENCE) & (limits.tol > 0)
        status = first_that_holds(
            (state.status != Status.RUNNING.value, state.status),
            # A step or two more cost little, and gain the parameters digits.
            ((remaining < 1e-4 * limits.tol) | (memory.close > 2), Status.CONVERGED),
            ((remaining < limits.tol) & (stuck | (state.iterations >= limits.max_iter)), Status.CONVERGED),
            (stuck, Status.STALLED),
            (state.iterations >= limits.max_iter, Status.LIMIT),
        )
        return state._replace(point=point, status=status, remaining=remaining, memory=memory)


def _learn(memory: Memory, gained: Array, gradient: Array, model: Curvature) -> Memory:
    """Adapt the damping and the secant term to what the last step gained, and move there if it did."""
    step, old, first = memory.step, memory.model, jnp.isposinf(gained)
    accepted, ratio = gained >= 0, gained / memory.promised
    factor = jnp.where(ratio > 0.75, K("DN", 0.2), jnp.where(ratio > 0.25, 1.0, jnp.where(accepted, 2.0, K("UP", 5.0))))
    damping = jnp.where(first, memory.damping, jnp.clip(memory.damping * factor, LEAST_DAMPING, 1e12))

    plain = step @ memory.gradient - step @ old.matrix @ step / 2
    bend = step @ memory.learnt @ step
    change = memory.gradient - gradient
    missed = change - (old.matrix + model.matrix) @ step / 2
    learnt = memory.learnt * jnp.minimum(1.0, jnp.abs(step @ missed) / (jnp.abs(bend) + 1e-300))
    missed -= learnt @ step
    expected = (old.matrix + memory.damping * old.metric) @ step
    axis = jnp.where(step @ change > 0.2 * (step @ expected), change, expected)
    axis /= step @ axis
    half = jnp.outer(missed - (missed @ step) * axis / 2, axis)
    learnt += half + half.T
    telling = jnp.isfinite(learnt.sum()) & (ratio > K("RJ", -3)) & ~first
    closer = jnp.abs(plain - bend / 2 - gained) < jnp.abs(plain - gained) * K("CL", 1.0)
    return memory._replace(
        gradient=jnp.where(accepted, gradient, memory.gradient),
        model=choose(accepted, model, old),
        learnt=jnp.where(telling, learnt, memory.learnt),
        uses_learnt=jnp.where(telling, closer, False) & (K("SEC", 1) > 0),
        damping=damping,
    )


class _Attempt(NamedTuple):
    count: Array
    damping: Array
    uses_learnt: Array
    step: Array
    promised: Array


def _propose(memory: Memory, tol: Array) -> tuple[Memory, Array]:
    """The next step, and the gain that remains. A step that promises little is checked against an undamped one."""
    model = memory.model
    gradient = memory.gradient + model.nudge

    def solve(damping: Array, uses_learnt: Array) -> tuple[Array, Array]:
        root = damped_root(model.matrix + uses_learnt * memory.learnt, model.metric, damping)
        step = divide(root, divide(root, gradient), transposed=True)
        return step, (step @ gradient + damping * step @ model.metric @ step) / 2

    def settle(damping: Array, uses_learnt: Array) -> _Attempt:
        def retry(last: _Attempt) -> _Attempt:
            damping = jnp.where(last.count > 0, last.damping * 5, last.damping)
            gives_up = uses_learnt & (last.count == K("GU", 3))
            damping, uses = jnp.where(gives_up, first.damping, damping), last.uses_learnt & ~gives_up
            return _Attempt(last.count + 1, damping, uses, *solve(damping, uses))

        first = _Attempt(jnp.zeros((), int), damping, uses_learnt, gradient, jnp.full((), jnp.nan))
        return lax.while_loop(lambda last: ~jnp.isfinite(last.promised) & (last.count < 30), retry, first)

    def look(state: tuple) -> tuple:
        count, taken, _ = state
        found = settle(jnp.where(count == 0, memory.damping, LEAST_DAMPING), memory.uses_learnt & (count == 0))
        return count + 1, choose(count == 0, found, taken), found.promised

    def unsure(state: tuple) -> Array:
        return (state[0] == 0) | ((state[0] == 1) & (state[1].promised < tol))

    nothing = _Attempt(jnp.zeros((), int), memory.damping, memory.uses_learnt, gradient, jnp.zeros(()))
    _, taken, remaining = lax.while_loop(unsure, look, (0, nothing, jnp.zeros(())))
    memory = memory._replace(damping=taken.damping, step=taken.step, promised=taken.promised)
    return memory, jnp.maximum(remaining, taken.promised) + model.hidden
