"""Maximum likelihood by automatic differentiation and optax: the cross-check on EM.

Its gradient is `jax.grad` of the log-likelihood, and uses none of the E-step's score. The information matrix only
chooses the coordinates in which the optimizer works, and turns that gradient into nats.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from canonjax.arrays import Array
from canonjax.estimate.method import Limits, Method, Point, State, Steps, choose, first_that_holds
from canonjax.estimate.objective import (
    CERTAIN,
    curvature,
    divide,
    expect_at,
    fault,
    is_large,
    least_damped_root,
    log_prior,
    remaining_gain,
    score,
)
from canonjax.estimate.problem import Data, Route
from canonjax.estimate.status import Status
from canonjax.kalman.expectation import Expectation
from canonjax.linalg import one_by_one

# The coordinates make unit steps right. A line search would compile the likelihood three more times.
_LBFGS = optax.lbfgs(1.0, memory_size=20, linesearch=None)
_PATIENCE = 3


class Memory(NamedTuple):
    """The optimizer moves v, and sees the objective a sample at x = anchor + axes v."""

    anchor: Array
    axes: Array
    v: Array
    update: Array
    optimizer_state: Any
    gradient: Array  # at the run's point; NaN until one is known
    milestone: Array  # the objective at the last assessment
    idle: Array  # assessments since it last rose by `tol`


@dataclass(frozen=True)
class Gradient(Method):
    """The default L-BFGS starts afresh each round, in new coordinates. A user's optimizer keeps its state."""

    optimizer: Any = None
    by_e_step: bool = False  # take the E-step's score instead: what method="em" does for a large model
    default_max_iter = 5000
    first_status = Status.TO_ASSESS

    @property
    def round_length(self) -> int:
        return 200 if is_large(self.layout) else 40

    @property
    def transformation(self) -> Any:
        return _LBFGS if self.optimizer is None else optax.with_extra_args_support(self.optimizer)

    def fresh_memory(self) -> Memory:
        zero, axes = np.zeros(self.size), np.eye(self.size)
        optimizer_state = jax.tree.map(np.asarray, self.transformation.init(zero))
        return Memory(zero, axes, zero, zero, optimizer_state, zero * np.nan, np.float64(-np.inf), np.int64(0))

    def advance(self, route: Route, state: State, data: Data, limits: Limits) -> tuple[State, Steps]:
        anchor, axes, guess, samples = state.memory.anchor, state.memory.axes, state.point.P, _samples(data)

        def loss_of(x: Array, expected: Expectation) -> Array:
            objective = expected.loglik + log_prior(self.layout, data, x)
            return jnp.where(fault(expected) == Status.RUNNING.value, -objective / samples, jnp.inf)

        def loss(v: Array) -> Array:
            x = anchor + axes @ v
            return loss_of(x, expect_at(self.layout, route, data, x, guess)[1])

        def loss_and_score(v: Array) -> tuple[Array, Array]:
            x = anchor + axes @ v
            expected = expect_at(self.layout, route, data, x, guess)[1]
            return loss_of(x, expected), -score(self.layout, data, x, expected) @ axes / samples

        evaluate = loss_and_score if self.by_e_step else jax.value_and_grad(loss)
        state, steps = self.iterate(lambda state: self._step(loss, evaluate, route, state, data, limits), state)
        status = first_that_holds((state.status == Status.RUNNING.value, Status.TO_ASSESS), otherwise=state.status)
        return state._replace(status=status), steps

    def _step(
        self, loss: Callable, evaluate: Callable, route: Route, state: State, data: Data, limits: Limits
    ) -> State:
        """Evaluate where the optimizer last stepped to, and step on. The default halves a step that lost."""
        memory, samples, default = state.memory, _samples(data), self.optimizer is None
        v, moved = memory.v + memory.update, memory.update.any()
        value, slope = evaluate(v)
        update, optimizer_state = self.transformation.update(
            slope, memory.optimizer_state, v, value=value, grad=slope, value_fn=loss
        )
        x, objective = memory.anchor + memory.axes @ v, -value * samples
        trial = state.point._replace(x=x, objective=objective, loglik=objective - log_prior(self.layout, data, x))
        finite, iterations = jnp.isfinite(value + slope.sum()), state.iterations + moved
        accepted = finite & ((objective >= state.point.objective) | ~moved | (not default))
        promised = -samples * slope @ update
        status = first_that_holds(
            (~finite & (not default), Status.DIVERGED if route.kind == "scan" else Status.FORGETS_SLOWLY),
            ((iterations >= limits.max_iter) | ~(finite | moved), Status.TO_ASSESS),
            (accepted & moved & (promised <= 1e-5 * limits.tol) & default, Status.TO_ASSESS),
            (~accepted & (samples * memory.update @ memory.update < 1e-6 * limits.tol), Status.TO_ASSESS),
        )
        advanced = memory._replace(v=v, update=update, optimizer_state=optimizer_state, gradient=-slope * samples)
        memory = choose(accepted, advanced, memory._replace(update=memory.update / 2))
        return State(choose(accepted, trial, state.point), status, iterations, state.remaining, state.blocked, memory)

    def assess(self, route: Route, state: State, data: Data, limits: Limits) -> tuple[State, Steps]:
        state = one_by_one(lambda *arguments: self._assess(route, *arguments))(state, data, limits)
        return state, self.steps_of(state)

    def _assess(self, route: Route, state: State, data: Data, limits: Limits) -> State:
        x, memory, first = state.point.x, state.memory, jnp.isneginf(state.point.objective)
        system, expected = expect_at(self.layout, route, data, x, state.point.P)
        point = Point.at(x, system, expected, log_prior(self.layout, data, x))
        model = curvature(self.layout, data, x, system, expected)
        gradient = lax.linalg.triangular_solve(memory.axes, memory.gradient, left_side=True, transpose_a=True)
        remaining = jnp.where(first, jnp.inf, remaining_gain(model, gradient))
        if is_large(self.layout):  # the metric overstates the curvature, so the last round must have gained nothing too
            remaining = jnp.maximum(remaining, 20 * (point.objective - memory.milestone))

        root = least_damped_root(model, 1e-4 if self.optimizer is None else 1e-2)
        axes = divide(root, jnp.eye(len(x)), transposed=True)
        # A factor that has collapsed has no gradient, even where it ought to grow.
        anchor = x + (model.hidden > limits.tol) * axes @ (axes.T @ model.nudge)
        fresh = memory._replace(
            anchor=anchor,
            axes=axes * jnp.sqrt(_samples(data)),
            v=0 * x,
            update=0 * x,
            optimizer_state=self.transformation.init(x),
        )
        idle = jnp.where(point.objective > memory.milestone + limits.tol, 0, memory.idle + 1)
        memory = choose(first | (self.optimizer is None), fresh, memory)._replace(milestone=point.objective, idle=idle)
        # The optimizer cannot cross the route's limits, so the run leaves before it reaches them.
        unfit = fault(expected, margin=30)
        status = first_that_holds(
            ((unfit != Status.RUNNING.value) & (route.kind == "scan"), Status.BAD_START),
            (remaining < jnp.where(idle > 0, 1, CERTAIN) * limits.tol, Status.CONVERGED),
            ((state.iterations >= limits.max_iter) & ~first, Status.LIMIT),
            (unfit != Status.RUNNING.value, unfit),
            (state.iterations >= limits.max_iter, Status.LIMIT),
            ((idle >= _PATIENCE) & (limits.tol > 0) & (self.optimizer is None), Status.STALLED),
        )
        return state._replace(point=point, status=status, remaining=remaining, memory=memory)


def _samples(data: Data) -> Array:
    return data.records.samples if hasattr(data.records, "samples") else data.records.lengths.sum()
