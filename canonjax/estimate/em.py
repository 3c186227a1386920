"""Plain EM: an E-step and an M-step an iteration."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from canonjax.arrays import Array
from canonjax.batch_last import batch_last
from canonjax.devices import platform
from canonjax.estimate.axes import assessment
from canonjax.estimate.kronecker import partition_of
from canonjax.estimate.method import Limits, Method, Point, State, Steps, choose, first_that_holds, judge_trial
from canonjax.estimate.objective import expect_at, fault, first_guess, score
from canonjax.estimate.problem import Data, Route
from canonjax.estimate.status import Status
from canonjax.forms.layout import Layout
from canonjax.kalman.estep.by_lags import expect_from_lags
from canonjax.kalman.estep.expectation import Expectation
from canonjax.kalman.kernel import kernel
from canonjax.kalman.system import System
from canonjax.linalg import invert_positive, mm, mv, one_by_one, ridged, sandwich, symmetric

_MOST_AT_ONCE = 32  # coefficients that are solved for as one dense system
_FEWEST_FOR_BATCH_LAST = 5  # states: the products of fewer are plain sums, which gain nothing


def m_step(layout: Layout, system: System, expected: Expectation, slope: System, rowwise: bool = False) -> Array:
    """The next values. It is written with the score `slope`, so it holds where the noise is singular.

    Theta moves by generalised least squares, or `rowwise` by one regression for each row, as in the thesis. That is
    the same only for a diagonal noise. The noise then becomes the expected second moment of the residuals.
    """
    noise, N, n, gain = system.noise, expected.signals.samples, system.order, expected.steady
    # A trace of the prediction errors' variances keeps the weights finite. Any weights give an ascent direction.
    errors = jnp.diagonal(sandwich(system.theta[:, :n], gain.P) + noise)
    floor = 1e-11 * jnp.where(errors > 0, errors, 1e-100)
    residual = mm(noise, slope.theta)
    if rowwise:
        weights = jnp.diag(1 / (jnp.diagonal(noise) + floor))
        target = mm(weights, residual)
    else:
        weights, target = invert_positive(noise + jnp.diag(floor))[0], slope.theta
    move = _regress(layout, weights, expected.second_moment, target)

    cross = mm(residual, move.T)
    change = 2 * sandwich(noise, slope.noise) - cross - cross.T + sandwich(move, expected.second_moment)
    system = system._replace(theta=system.theta + move, noise=symmetric(noise + change / N))
    if layout.start == "estimated":
        records = len(expected.first.r)
        shift = mv(system.P0, slope.x0) / records
        P0 = system.P0 + 2 * sandwich(system.P0, slope.P0) / records - jnp.outer(shift, shift)
        system = system._replace(x0=system.x0 + shift, P0=symmetric(P0))
    return layout.values_of(system)


def _regress(layout: Layout, weights: Array, second_moment: Array, target: Array) -> Array:
    """The change of theta's free entries that solves weights change second_moment = target on them."""
    slots = layout.theta
    if not slots.count:
        return jnp.zeros_like(target)
    rows, columns = np.nonzero(slots.free)
    own_rows, own_columns = np.unique(rows), np.unique(columns)
    if slots.count == len(own_rows) * len(own_columns) == len(rows):  # a full block separates
        block = np.ix_(own_rows, own_columns)
        left, right = weights[np.ix_(own_rows, own_rows)], second_moment[np.ix_(own_columns, own_columns)]
        return jnp.zeros_like(target).at[block].set(_solve(right, _solve(left, target[block]).T).T)
    if slots.count > _MOST_AT_ONCE:
        solve = one_by_one(partition_of(slots).solve)
        return slots.fill(solve(weights, second_moment, slots.total(target))) - slots.fixed
    normal = slots.gram(weights, second_moment)
    return slots.fill(_solve(normal, slots.total(target)[:, None])[:, 0]) - slots.fixed


def _solve(matrix: Array, right: Array) -> Array:
    return mm(invert_positive(ridged(matrix, 1e-14))[0], right)


def _quickest_from_lags(system: System) -> Callable:
    expect = kernel(expect_from_lags, *system.H.T.shape)
    return batch_last(expect) if system.order >= _FEWEST_FOR_BATCH_LAST and platform() == "cpu" else expect


def require_m_step(layout: Layout) -> None:
    if layout.form.function or layout.form.prior:
        raise ValueError('a physical form, or one with a prior, has no M-step: use method="em" or "gradient"')


@dataclass(frozen=True)
class PlainEM(Method):
    """Its parameters are the values themselves."""

    rowwise: bool = False
    default_max_iter = 500
    reaches_maxima = False

    @property
    def size(self) -> int:
        return len(self.layout.names)

    @property
    def round_length(self) -> int:
        return 50

    def parameters(self, values: np.ndarray) -> np.ndarray:
        return values

    def values(self, x: np.ndarray, y_mean: np.ndarray) -> np.ndarray:
        return self.layout.uncentred(x, y_mean)

    def fresh_memory(self) -> Any:
        return np.zeros(self.size)  # the step to the next trial point

    def advance(self, route: Route, state: State, data: Data, limits: Limits) -> tuple[State, Steps]:
        before = state.point.objective
        state, steps = self.iterate(lambda state: self._step(route, state, data, limits), state)
        # Small steps do not show convergence, but large ones show its absence, and save the assessment.
        flat = (state.status == Status.RUNNING.value) & (state.point.objective - before < limits.tol)
        ended = (state.status == Status.LIMIT.value) & (limits.tol > 0)
        status = first_that_holds(((flat | ended) & (limits.tol > 0), Status.TO_ASSESS), otherwise=state.status)
        return state._replace(status=status), steps

    def assess(self, route: Route, state: State, data: Data, limits: Limits) -> tuple[State, Steps]:
        def measure(point: Point, data: Data) -> Array:
            x = self.layout.coordinates(point.x)
            system, expected = expect_at(self.layout, route, data, x, point.P, informed=not self.is_blockwise)
            gradient = score(self.layout, data, x, expected)
            return assessment(self.layout, data, x, system, expected, gradient, self.is_blockwise).remaining

        remaining = one_by_one(measure)(state.point, data)
        status = first_that_holds(
            (remaining < limits.tol, Status.CONVERGED), (state.iterations >= limits.max_iter, Status.LIMIT)
        )
        return state._replace(status=status, remaining=remaining), self.no_steps()

    def _step(self, route: Route, state: State, data: Data, limits: Limits) -> State:
        x = state.point.x + state.memory
        system = self.layout.system_of_values(x, data.variances)
        expect = _quickest_from_lags(system) if route.kind == "lags" else route.expect
        expected = expect(system, data.records, first_guess(system, state.point.P))
        slope = expected.score
        if self.layout.start in ("stationary", "diffuse"):  # the first state's covariance moves with the model
            _, pull_back = jax.vjp(functools.partial(self.layout.started, variances=data.variances), system)
            slope = pull_back(slope)[0]
            slope = slope._replace(noise=symmetric(slope.noise))
        step = m_step(self.layout, system, expected, slope, self.rowwise) - x

        trial = Point.at(x, system, expected)
        trusted, state = judge_trial(route, state, trial, fault(expected))
        # The M-step ignores that movement, so a step that would lower the likelihood is halved instead.
        accepted = trusted & (self.rowwise | (trial.objective >= state.point.objective))
        status = first_that_holds(
            (state.status != Status.RUNNING.value, state.status), (state.iterations >= limits.max_iter, Status.LIMIT)
        )
        step = jnp.where(accepted, step, state.memory / 2)
        return state._replace(point=choose(accepted, trial, state.point), status=status, memory=step)
