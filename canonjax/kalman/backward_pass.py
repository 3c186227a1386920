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
from canonjax.kalman.kernel import row
from canonjax.kalman.passes import (
    Kind,
    State,
    packed,
    shared,
    transition,
    unpacked,
    unpacked_system,
    with_entries,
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
    def unpacked(cls, vector: Array, kind: Kind) -> tuple["Adjoint", Array]:
        n = kind.n
        *fields, rest = unpacked(vector, (), (), (), (), (n, *kind.lanes), (n, n), (n, n))
        return cls(*fields), rest


def last_adjoint(kind: Kind) -> np.ndarray:
    """Packed, for the state after a record's end."""
    return np.zeros(4 + kind.n * (math.prod(kind.lanes) + 2 * kind.n))


class Step(NamedTuple):
    """What the covariances at a sample give. XLA leaves out whatever is not used."""

    k: Array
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

    def vectors(self, k: Array, x: Array, mean: Array, slopes: Array) -> list[Array]:
        """A row, from the predicted and the smoothed state, and the log-likelihood's slopes in the sample's noises."""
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
        slots = with_entries(state.slots, state.slot, self.matrices(step))

        def move(now: tuple) -> tuple:
            k, r, rows = now[0] - 1, *now[1:]
            x, weighted, *_ = self.filter_row(k)
            r, vectors = self.sample(k, x, weighted, r, step)
            return k, r, with_row(rows, k, [*vectors, state.slot])

        def repeats(k: Array) -> Array:
            return shared(self.filter_row(k)[2])[0] > 0

        def shares_gain(now: tuple) -> Array:
            return (now[0] == later.at) | ((run == SETTLED) & (now[0] > 0) & repeats(now[0]))

        at, r, rows = lax.while_loop(shares_gain, move, (later.at, later.r, state.rows))
        adjoint = Adjoint(at, later.origin, jnp.where(repeats(at), run, 0), step.skew, r, step.W, step.P)
        return State(adjoint, state.slot + 1, rows, slots)

    def filter_row(self, k: Array) -> list[Array]:
        """x, weight e, whether the gain repeats, and z if the weight is kept."""
        return jnp.split(row(self.filter_rows, k)[:-1], [self.n, self.n + self.m, self.n + self.m + 1])

    def filter_slot(self, table: Array, k: Array) -> Array:
        return row(table, shared(row(self.filter_rows, k))[-1].astype(int))

    def step(self, later: Adjoint) -> Step:
        H, k = self.system.H, later.at - 1
        shapes = (self.n, self.n), H.shape, (self.m, self.m) if self.needs_weight else H.shape
        P, Kt, kept, _ = unpacked(self.filter_slot(self.filter_slots, k), *shapes)
        weight, weight_H = (kept, product(kept, H)) if self.needs_weight else (None, kept)
        A = transition(self.system, Kt)
        carried = product(later.W, A)
        W = symmetric_sum(product(H.T, weight_H), (A.T, carried))
        return Step(k, later, P, Kt, A, weight, weight_H, carried, W, jnp.maximum(later.skew, skew_at(P, W)))

    def sample(self, k: Array, x: Array, weighted: Array, r: Array, step: Step) -> tuple[Array, list[Array]]:
        """The sample's own r, from the next one's, and its row."""
        slopes = jnp.concatenate([r, weighted - onto(r, step.Kt.T)])
        r = self.times_columns(slopes)
        return r, self.vectors(k, x, x + onto(r, step.P), slopes)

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
        response, (x, weighted, *_) = self.filter_slot(self.responses, k).reshape(self.n, -1), self.filter_row(k)
        moved = onto(doubt.shift, response)
        r, vectors = self.sample(k, x + moved, weighted - onto(moved, step.weight_H.T), later.r, step)
        rows = with_row(state.rows, k, [*vectors, state.slot])
        slots = with_entries(state.slots, state.slot, self.widened(step, product(doubt.root, response)))
        return State(later._replace(at=k, skew=step.skew, r=r, W=step.W, P=step.P), state.slot + 1, rows, slots)
