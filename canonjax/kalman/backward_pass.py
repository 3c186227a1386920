"""The smoother over a piece of a record, from the forward pass's rows and slots. See `passes` for how it goes.

Subclasses say what is kept of it: see `smoothers`.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from canonjax.arrays import Array
from canonjax.kalman.doubt import Doubt
from canonjax.kalman.kernel import after, copied_row
from canonjax.kalman.passes import (
    Kind,
    State,
    packed,
    shared,
    transition,
    unpacked,
    unpacked_system,
    with_row,
)
from canonjax.kalman.products import onto, product, symmetric_sum, times
from canonjax.kalman.settled import SETTLED, lengthened
from canonjax.kalman.swing import skew_at


class Adjoint(NamedTuple):
    """What the samples from the row `at` on say of its state."""

    at: Any
    origin: Any  # the sample in the piece's first row
    run: Any  # see `lengthened`
    skew: Any  # the most so far: see `swing`
    r: Array
    W: Array
    P: Array  # the filter's

    @classmethod
    def unpacked(cls, vector: Array, kind: Kind) -> tuple[Adjoint, Array]:
        n = kind.n
        *fields, rest = unpacked(vector, (), (), (), (), (n, *kind.lanes), (n, n), (n, n))
        return cls(*fields), rest


def last_adjoint(kind: Kind) -> np.ndarray:
    """Packed, for the state after a record's end."""
    return np.zeros(4 + kind.n * (math.prod(kind.lanes) + 2 * kind.n))


class Passed(NamedTuple):
    """A row of the forward pass."""

    x: Array
    weighted: Array  # weight e
    repeats: Array  # whether the sample before had the same gain
    z: Array  # empty unless the weight is kept
    slot: Array


class Step(NamedTuple):
    """What the covariances at a sample give. XLA leaves out whatever is not used."""

    passed: Passed
    later: Adjoint
    P: Array
    Kt: Array
    A: Array
    weight: Array  # only if the forward pass kept it
    weight_H: Array
    carried: Array  # the later W times A
    W: Array
    skew: Array


class Smoother:
    """(packed [adjoint, doubt, theta, noise], *the forward pass's tables) -> (packed [adjoint, doubt], rows, slots)."""

    needs_weight = False  # whether the forward pass is the one for `filled`

    def __init__(self, kind: Kind, vector: Array, *passed: Array) -> None:
        self.n, self.m, self.lanes = kind.n, kind.m, kind.lanes
        self.filter_rows, self.filter_slots, self.responses = passed
        start, rest = Adjoint.unpacked(vector, kind)
        self.start = start._replace(at=start.at.astype(int))
        self.doubt, rest = Doubt.unpacked(rest, kind)
        self.system = unpacked_system(rest, kind)[0]
        self.times_columns = times(self.system.theta[:, : kind.n])
        # The doubt was apart in the rows before this one.
        self.joined = 0 if self.doubt is None else jnp.maximum(self.doubt.samples - self.start.origin, 0).astype(int)

    @staticmethod
    def shapes(n: int, m: int) -> tuple[int, tuple[int, int, int]]:
        """The length of a row without its slot's number, and a slot's shape."""
        raise NotImplementedError

    def vectors(self, passed: Passed, mean: Array, slopes: Array) -> list[Array]:
        """A row, from the forward pass's, the smoothed state, and the log-likelihood's slopes in the noises."""
        raise NotImplementedError

    def matrices(self, step: Step) -> list[Array]:
        """A slot."""
        raise NotImplementedError

    def widened(self, step: Step, spread: Array) -> list[Array]:
        """The same with the doubt's share. spread' spread is its covariance in the predicted state."""
        raise NotImplementedError

    def run(self) -> tuple:
        width, shape = self.shapes(self.n, self.m)
        rows = jnp.zeros((len(self.filter_rows), width + 1, *self.lanes))
        state = State(self.start, 0, rows, jnp.zeros((len(self.filter_slots), math.prod(shape))))
        state = lax.while_loop(lambda state: (state.progress.at > self.joined) & state.has_room(), self.turn, state)
        state, doubt = (state, None) if self.doubt is None else self.with_doubt(state, self.doubt)
        return packed(state.progress, doubt), state.rows, state.slots

    def turn(self, state: State) -> State:
        later, step = state.progress, self.step(state.progress)
        run = lengthened(later.run, later.W, step.W, 0.0, lambda: step.A)

        def move(now: tuple) -> tuple:
            k, r, rows, passed = now[0] - 1, now[1], now[2], self.passed(now[0] - 1)
            r, vectors = self.sample(passed, r, step)
            return k, r, with_row(rows, k, [*vectors, state.slot]), passed.repeats

        def shares_gain(now: tuple) -> Array:
            return (now[0] == later.at) | ((run == SETTLED) & (now[0] > 0) & now[3])

        at, r, rows, repeats = lax.while_loop(shares_gain, move, (later.at, later.r, state.rows, False))
        adjoint = Adjoint(at, later.origin, jnp.where(repeats, run, 0), step.skew, r, step.W, step.P)
        return state.turned(adjoint, rows, self.matrices(step))

    def passed(self, k: Array) -> Passed:
        n, m, own = self.n, self.m, copied_row(self.filter_rows, k)
        x, weighted, repeats, z, slot = jnp.split(own, [n, n + m, n + m + 1, len(own) - 1])
        return Passed(x, weighted, shared(repeats)[0] > 0, z, shared(slot)[0].astype(int))

    def step(self, later: Adjoint) -> Step:
        H, passed = self.system.H, self.passed(later.at - 1)
        shapes = (self.n, self.n), H.shape, (self.m, self.m) if self.needs_weight else H.shape
        P, Kt, kept, _ = unpacked(copied_row(self.filter_slots, passed.slot), *shapes)
        weight, weight_H = (kept, product(kept, H)) if self.needs_weight else (None, kept)
        A = transition(self.system, Kt)
        carried = product(later.W, A)
        W = symmetric_sum(product(H.T, weight_H), (A.T, carried))
        return Step(passed, later, P, Kt, A, weight, weight_H, carried, W, jnp.maximum(later.skew, skew_at(P, W)))

    def sample(self, passed: Passed, r: Array, step: Step) -> tuple[Array, list[Array]]:
        """The sample's own r, from the next one's, and its row."""
        slopes = jnp.concatenate([r, passed.weighted - onto(r, step.Kt.T)])
        r = self.times_columns(slopes)
        return r, self.vectors(passed, passed.x + onto(r, step.P), slopes)

    def with_doubt(self, state: State, doubt: Doubt) -> tuple[State, Doubt]:
        """Take the samples that the doubt stayed apart for."""
        at, *_, r, W, P = later = state.progress
        arrived = (at == self.joined) & (at > 0)
        doubt, W, P = lax.cond(arrived, lambda: doubt.in_hindsight(r, W, P), lambda: (doubt, W, P))
        state = lax.while_loop(
            lambda state: (state.progress.at > 0) & state.has_room(),
            lambda state: self.doubt_turn(state, doubt),
            state._replace(progress=later._replace(W=W, P=P)),
        )
        return state, doubt

    def doubt_turn(self, state: State, doubt: Doubt) -> State:
        later, step, k = state.progress, self.step(state.progress), state.progress.at - 1
        passed = step.passed
        response = copied_row(self.responses, after(step.P, passed.slot)).reshape(self.n, -1)
        moved = onto(doubt.shift, response)
        passed = passed._replace(x=passed.x + moved, weighted=passed.weighted - onto(moved, step.weight_H.T))
        r, vectors = self.sample(passed, later.r, step)
        rows = with_row(state.rows, k, [*vectors, state.slot])
        adjoint = later._replace(at=k, skew=step.skew, r=r, W=step.W, P=step.P)
        return state.turned(adjoint, rows, self.widened(step, product(doubt.root, response)))
