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

from canonjax.arrays import Array
from canonjax.estimate.axes import Axes, assessment, blank_axes, move_along, slope_along
from canonjax.estimate.method import Limits, Method, Point, State, Steps, choose, first_that_holds
from canonjax.estimate.objective import CERTAIN, expect_at, fault, log_prior, score
from canonjax.estimate.problem import Data, Route
from canonjax.estimate.status import Status
from canonjax.kalman.estep.expectation import Expectation
from canonjax.linalg import one_by_one

# The coordinates make unit steps right. A line search would compile the likelihood three more times.
_LBFGS = optax.lbfgs(1.0, memory_size=20, linesearch=None)
_PATIENCE = 3
_MOST_BLOCKED = 20  # trial points in a round that the route could not evaluate
_LONGEST_STEP = 2.0  # in a positive parameter's logarithm: longer ones leap onto plateaus, where no slope leads back
_FAR = 0.02  # nats a value: after such a gain, axes that are cheap to renew are out of date


class Memory(NamedTuple):
    """The optimizer moves v, and sees the objective a sample at x = anchor + axes v sqrt(samples)."""

    anchor: Array
    axes: Axes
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
    def is_scouted(self) -> bool:
        return self.by_e_step

    @property
    def is_thorough(self) -> bool:
        return bool(self.layout.form.function)  # whose starts are guesses

    @property
    def differentiates(self) -> bool:
        return not self.by_e_step

    @property
    def is_blockwise(self) -> bool:
        return self.by_e_step or super().is_blockwise

    @property
    def round_length(self) -> int:
        return 200 if self.is_blockwise else 40

    @property
    def transformation(self) -> Any:
        return _LBFGS if self.optimizer is None else optax.with_extra_args_support(self.optimizer)

    def fresh_memory(self) -> Memory:
        zero, axes = np.zeros(self.size), blank_axes(self.layout, self.is_blockwise)
        optimizer_state = jax.tree.map(np.asarray, self.transformation.init(zero))
        return Memory(zero, axes, zero, zero, optimizer_state, zero * np.nan, np.float64(-np.inf), np.int64(0))

    def advance(self, route: Route, state: State, data: Data, limits: Limits) -> tuple[State, Steps]:
        guess = state.point.P

        def objective_of(x: Array, expected: Expectation) -> Array:
            trusted = fault(expected) == Status.RUNNING.value
            return jnp.where(trusted, expected.loglik + log_prior(self.layout, data, x), -jnp.inf)

        def objective(x: Array) -> Array:
            return objective_of(x, expect_at(self.layout, route, data, x, guess)[1])

        def with_score(x: Array) -> tuple[Array, Array]:
            expected = expect_at(self.layout, route, data, x, guess)[1]
            return objective_of(x, expected), score(self.layout, data, x, expected)

        evaluate = with_score if self.by_e_step else jax.value_and_grad(objective)
        state, steps = self.iterate(lambda state: self._step(objective, evaluate, route, state, data, limits), state)
        status = first_that_holds((state.status == Status.RUNNING.value, Status.TO_ASSESS), otherwise=state.status)
        return state._replace(status=status), steps

    def _step(
        self, objective_at: Callable, evaluate: Callable, route: Route, state: State, data: Data, limits: Limits
    ) -> State:
        """Evaluate where the optimizer last stepped to, and step on. The default halves a step that lost."""
        memory, default = state.memory, self.optimizer is None
        # L-BFGS caps its first step at length 1, which should not shrink as the outputs grow many.
        samples = data.records.samples * (self.layout.outputs if default and self.is_blockwise else 1)
        v, moved = memory.v + memory.update, memory.update.any()

        def point_at(v: Array) -> Array:
            return memory.anchor + move_along(self.layout, memory.axes, jnp.sqrt(samples) * v)

        objective, gradient = evaluate(x := point_at(v))
        value, slope = -objective / samples, -slope_along(self.layout, memory.axes, gradient) / jnp.sqrt(samples)
        update, optimizer_state = self.transformation.update(
            slope, memory.optimizer_state, v, value=value, grad=slope,
            value_fn=lambda v: -objective_at(point_at(v)) / samples,
        )  # fmt: skip
        if default and self.layout.form.positive:
            steps = (point_at(v + update) - x)[np.flatnonzero(self.layout.is_logarithm)]
            update /= jnp.maximum(jnp.abs(steps).max() / _LONGEST_STEP, 1.0)
        trial = state.point._replace(x=x, objective=objective, loglik=objective - log_prior(self.layout, data, x))
        finite, iterations = jnp.isfinite(value + slope.sum()), state.iterations + moved
        accepted = finite & ((objective >= state.point.objective) | ~moved | (not default))
        promised, blocked = -samples * slope @ update, state.blocked + ~finite
        outdated = self.is_blockwise & accepted & (objective > memory.milestone + _FAR * samples)
        status = first_that_holds(
            (~finite & (not default), Status.DIVERGED if route.is_exact else Status.FORGETS_SLOWLY),
            ((iterations >= limits.max_iter) | ~(finite | moved), Status.TO_ASSESS),
            ((outdated | (blocked > _MOST_BLOCKED)) & default, Status.TO_ASSESS),
            (accepted & moved & (promised <= 1e-5 * limits.tol) & default, Status.TO_ASSESS),
            (~accepted & (samples * memory.update @ memory.update < 1e-6 * limits.tol), Status.TO_ASSESS),
        )
        advanced = memory._replace(v=v, update=update, optimizer_state=optimizer_state, gradient=gradient)
        memory = choose(accepted, advanced, memory._replace(update=memory.update / 2))
        return State(choose(accepted, trial, state.point), status, iterations, state.remaining, blocked, memory)

    def assess(self, route: Route, state: State, data: Data, limits: Limits) -> tuple[State, Steps]:
        state = one_by_one(lambda *arguments: self._assess(route, *arguments))(state, data, limits)
        return state, self.steps_of(state)

    def _assess(self, route: Route, state: State, data: Data, limits: Limits) -> State:
        x, memory, first = state.point.x, state.memory, jnp.isneginf(state.point.objective)
        system, expected = expect_at(self.layout, route, data, x, state.point.P, informed=not self.is_blockwise)
        point = Point.at(x, system, expected, log_prior(self.layout, data, x))
        damping = 1e-4 if self.optimizer is None else 1e-2
        local = assessment(self.layout, data, x, system, expected, memory.gradient, self.is_blockwise, damping)
        remaining, axes = jnp.where(first, jnp.inf, local.remaining), local.axes
        if self.is_blockwise:  # those axes overstate the curvature, so the last round must have gained nothing too
            remaining = jnp.maximum(remaining, 20 * (point.objective - memory.milestone))

        # A factor that has collapsed has no gradient, even where it ought to grow.
        escape = move_along(self.layout, axes, slope_along(self.layout, axes, local.nudge))
        anchor = x + (local.hidden > limits.tol) * escape
        fresh = memory._replace(
            anchor=anchor, axes=axes, v=0 * x, update=0 * x, optimizer_state=self.transformation.init(x)
        )
        idle = jnp.where(point.objective > memory.milestone + limits.tol, 0, memory.idle + 1)
        memory = choose(first | (self.optimizer is None), fresh, memory)._replace(milestone=point.objective, idle=idle)
        # The optimizer cannot cross the route's limits, so the run leaves before it reaches them.
        unfit = fault(expected, margin=30)
        status = first_that_holds(
            ((unfit != Status.RUNNING.value) & route.is_exact, Status.BAD_START),
            (remaining < jnp.where(idle > 0, 1, CERTAIN) * limits.tol, Status.CONVERGED),
            ((state.iterations >= limits.max_iter) & ~first, Status.LIMIT),
            (unfit != Status.RUNNING.value, unfit),
            (state.iterations >= limits.max_iter, Status.LIMIT),
            ((idle >= _PATIENCE) & (limits.tol > 0) & (self.optimizer is None), Status.STALLED),
        )
        return State(point, status, state.iterations, remaining, 0 * state.blocked, memory)
