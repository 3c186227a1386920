"""Accelerated EM: each E-step is followed by a damped second-order step (Levenberg-Marquardt).

The gradient is the E-step's score. The damping is in the metric of EM's complete-data information, so a heavily
damped step points where EM would go, and a lightly damped one is Fisher scoring. What the information matrix misses of
the Hessian is learnt from successive scores (Dennis, Gay and Welsch, 1981). A step that
leaves a curved valley is not given up at once: a detour of further steps from there usually ends higher, and the run
moves only if it does.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from canonjax.arrays import Array
from canonjax.estimate.method import Limits, Method, Point, State, Steps, choose, first_that_holds, judge_trial
from canonjax.estimate.objective import (
    CERTAIN,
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
from canonjax.kalman.estep.expectation import Expectation
from canonjax.linalg import one_by_one

_FIRST_DAMPING = 1e-2
_MOST_DETOURS = 3
_NO_DETOURS = _MOST_DETOURS + 1  # until a step has succeeded, the fault lies with the damping
_PATIENCE = 15  # steps without a gain of `tol` before a run has stalled


class Local(NamedTuple):
    """The local model from which a step is proposed."""

    gradient: Array
    model: Curvature
    learnt: Array  # the secant estimate of what `model.matrix` misses
    uses_learnt: Array
    damping: Array


class Memory(NamedTuple):
    local: Local
    step: Array  # from the run's point to the next trial
    promised: Array  # the gain that the local model expects of it
    detours: Array
    milestone: Array  # the objective when it last rose by `tol`
    idle: Array  # steps since then
    close: Array  # steps in a row with far less than `tol` remaining


@dataclass(frozen=True)
class Scoring(Method):
    default_max_iter = 1000
    is_thorough = True

    @property
    def is_scouted(self) -> bool:
        return True

    @property
    def round_length(self) -> int:
        return 8

    def fresh_memory(self) -> Memory:
        vector, square, zero, never = np.zeros(self.size), np.zeros((self.size,) * 2), np.float64(0), np.int64(0)
        local = Local(vector, Curvature(square, square, vector, zero), square, np.False_, np.float64(_FIRST_DAMPING))
        return Memory(local, vector, zero, np.int64(_NO_DETOURS), np.float64(-np.inf), never, never)

    def advance(self, route: Route, state: State, data: Data, limits: Limits) -> tuple[State, Steps]:
        return self.iterate(lambda state: self._step(route, state, data, limits), state)

    def _step(self, route: Route, state: State, data: Data, limits: Limits) -> State:
        x = state.point.x + state.memory.step
        system, expected = expect_at(self.layout, route, data, x, state.point.P, informed=True)
        trial = Point.at(x, system, expected, log_prior(self.layout, data, x))
        gradient = score(self.layout, data, x, expected)

        def decide(state: State, *evidence: Any) -> State:  # a chunk also carries runs that have ended
            running = state.status == Status.RUNNING.value
            return lax.cond(running, lambda: self._decide(route, state, *evidence), lambda: state)

        return one_by_one(decide)(state, trial, gradient, expected, data._replace(records=None), limits)

    def _decide(
        self, route: Route, state: State, trial: Point, gradient: Array, expected: Expectation, data: Data,
        limits: Limits,
    ) -> State:  # fmt: skip
        model, memory = curvature(self.layout, data, trial.x, trial.system, expected), state.memory
        finite = jnp.isfinite(model.matrix.sum() + gradient.sum())
        trusted, state = judge_trial(
            route, state, trial, first_that_holds((finite, fault(expected)), otherwise=Status.FORGETS_SLOWLY)
        )
        gained = jnp.where(trusted, trial.objective - state.point.objective, -jnp.inf)
        point = choose(gained >= 0, trial, state.point)

        detour = (gained < 0) & (gained > -1e3 * memory.promised) & (memory.detours < _MOST_DETOURS)
        afield = memory.local._replace(gradient=gradient, model=model, uses_learnt=False)
        local = choose(detour, afield, _learn(memory, gained, gradient, model))
        taken, remaining = _propose(local, limits.tol)
        risen = point.objective > memory.milestone + limits.tol
        unproven = (memory.detours == _NO_DETOURS) & ~(jnp.isfinite(gained) & (gained >= 0))
        moved_on = Memory(
            local._replace(damping=taken.damping), taken.step, taken.promised,
            detours=jnp.where(unproven, _NO_DETOURS, 0),
            milestone=jnp.where(risen, point.objective, memory.milestone),
            idle=jnp.where(risen, 0, memory.idle + 1),
            close=jnp.where(remaining < CERTAIN * limits.tol, memory.close + 1, 0),
        )  # fmt: skip
        memory = choose(detour, memory._replace(step=memory.step + taken.step, detours=memory.detours + 1), moved_on)
        state = state._replace(point=point, remaining=jnp.where(detour, state.remaining, remaining), memory=memory)
        return state._replace(status=_verdict(state, limits))


def _verdict(state: State, limits: Limits) -> Array:
    stuck, spent = (state.memory.idle >= _PATIENCE) & (limits.tol > 0), state.iterations >= limits.max_iter
    polished = (state.remaining < 1e-4 * limits.tol) | (state.memory.close > 2)
    certain = polished | stuck | (spent & (state.remaining < CERTAIN * limits.tol))
    return first_that_holds(
        (state.status != Status.RUNNING.value, state.status),
        ((state.remaining < limits.tol) & certain, Status.CONVERGED),
        (stuck, Status.STALLED),
        (spent, Status.LIMIT),
    )


def _learn(memory: Memory, gained: Array, gradient: Array, model: Curvature) -> Local:
    """Adapt the damping and the secant term to what the last step gained, and move there if it did."""
    step, old, first = memory.step, memory.local, jnp.isposinf(gained)
    accepted, ratio = gained >= 0, gained / memory.promised
    factor = jnp.where(ratio > 0.75, 0.2, jnp.where(ratio > 0.25, 1.0, jnp.where(accepted, 2.0, 5.0)))
    factor *= jnp.where(~accepted & (ratio < -3), 2.0, 1.0)
    damping = jnp.where(first, old.damping, jnp.clip(old.damping * factor, LEAST_DAMPING, 1e12))

    plain, bend = step @ old.gradient - step @ old.model.matrix @ step / 2, step @ old.learnt @ step
    change = old.gradient - gradient
    missed = change - (old.model.matrix + model.matrix) @ step / 2
    learnt = old.learnt * jnp.minimum(1.0, jnp.abs(step @ missed) / (jnp.abs(bend) + 1e-300))
    missed -= learnt @ step
    foreseen = (old.model.matrix + old.damping * old.model.metric) @ step
    axis = jnp.where(step @ change > 0.2 * (step @ foreseen), change, foreseen)
    axis /= step @ axis
    half = jnp.outer(missed - (missed @ step) * axis / 2, axis)
    learnt += half + half.T
    telling = jnp.isfinite(learnt.sum()) & (ratio > -3) & ~first
    closer = jnp.abs(plain - bend / 2 - gained) < jnp.abs(plain - gained)
    gradient, model = choose(accepted, (gradient, model), (old.gradient, old.model))
    return Local(gradient, model, jnp.where(telling, learnt, old.learnt), telling & closer, damping)


class _Attempt(NamedTuple):
    tries: Array
    damping: Array
    step: Array
    promised: Array


def _propose(local: Local, tol: Array) -> tuple[_Attempt, Array]:
    """The next step, and the gain that remains. A step that promises little is checked against an undamped one."""
    model = local.model
    gradient = local.gradient + model.nudge

    def settle(damping: Array, uses_learnt: Array) -> _Attempt:
        def retry(last: _Attempt) -> _Attempt:
            # While the matrix is not positive: more damping, then without the secant term.
            learnt = uses_learnt & (last.tries < 3)
            more = damping * 5.0 ** (last.tries - 3 * (uses_learnt & ~learnt))
            root = damped_root(model.matrix + learnt * local.learnt, model.metric, more)
            step = divide(root, divide(root, gradient), transposed=True)
            return _Attempt(last.tries + 1, more, step, (step @ gradient + more * step @ model.metric @ step) / 2)

        return lax.while_loop(lambda last: ~jnp.isfinite(last.promised) & (last.tries < 30), retry, untried)

    def look(state: tuple) -> tuple:
        looks, taken, _ = state
        found = settle(jnp.where(looks == 0, local.damping, LEAST_DAMPING), local.uses_learnt & (looks == 0))
        return looks + 1, choose(looks == 0, found, taken), found.promised

    def unsure(state: tuple) -> Array:
        return (state[0] == 0) | ((state[0] == 1) & (state[1].promised < tol))

    untried = _Attempt(jnp.zeros((), int), local.damping, gradient, jnp.full((), jnp.nan))
    _, taken, remaining = lax.while_loop(unsure, look, (0, untried, jnp.zeros(())))
    return taken, jnp.maximum(remaining, taken.promised) + model.hidden
