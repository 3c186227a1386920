"""The smoother over a piece of a record, from the forward pass's rows and slots. See `passes` for how it goes."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from canonjax.arrays import Array
from canonjax.kalman.doubt import Doubt
from canonjax.kalman.kernel import row
from canonjax.kalman.passes import Kind, State, as_kernel, packed, transition, unpacked, unpacked_system, with_entries
from canonjax.kalman.products import entrywise, product, symmetric_sum, times
from canonjax.kalman.segment import filled, unexplained
from canonjax.kalman.settled import SETTLED, lengthened
from canonjax.linalg import symmetric


class Adjoint(NamedTuple):
    """What the samples from the row `at` on say of its state."""

    at: Any
    origin: Any  # the sample in the piece's first row
    run: Any  # see `lengthened`
    r: Array
    W: Array
    P: Array  # the filter's

    @classmethod
    def unpacked(cls, vector: Array, n: int) -> tuple["Adjoint", Array]:
        *fields, rest = unpacked(vector, (), (), (), (n,), (n, n), (n, n))
        return cls(*fields), rest


def last_adjoint(n: int) -> np.ndarray:
    """Packed, for the state after a record's end."""
    return np.zeros(3 + n + 2 * n * n)


@functools.cache
def backward_pass(kind: Kind, wanted: Callable) -> Callable:
    """(packed [adjoint, doubt, theta, noise], *the forward pass's tables) -> (packed [adjoint, doubt], rows, slots).

    A row is the mean. A slot is the states' [cov, lag_cov], or for `filled` the outputs' cov.
    """
    return as_kernel(lambda *arguments: _Smoother(kind, wanted, *arguments).run(), kind, wanted is filled)


class _Step(NamedTuple):
    """What the covariances at a sample give. XLA leaves out whatever is not used."""

    P: Array
    Kt: Array
    A: Array
    weight_H: Array
    W: Array
    onward: Array  # (I - P W) at the next sample, times A
    matrices: list[Array]


class _Smoother:
    def __init__(self, kind: Kind, wanted: Callable, vector: Array, *passed: Array) -> None:
        n = kind.n
        self.n, self.m, self.fills = n, kind.m, wanted is filled
        self.filter_rows, self.filter_slots, self.responses = passed
        start, rest = Adjoint.unpacked(vector, n)
        self.start = start._replace(at=start.at.astype(int))
        self.doubt, rest = Doubt.unpacked(rest, kind)
        self.system = unpacked_system(rest, kind)[0]
        self.times_columns = times(self.system.theta[:, :n])
        # The doubt was apart in the rows before this one.
        self.joined = 0 if self.doubt is None else jnp.maximum(self.doubt.samples - self.start.origin, 0).astype(int)

    def run(self) -> tuple:
        size, count = (self.m, 1) if self.fills else (self.n, 2)
        rows, slots = jnp.zeros((len(self.filter_rows), size + 1)), jnp.zeros((len(self.filter_slots), count * size**2))
        state = State(self.start, 0, rows, slots)
        state = lax.while_loop(lambda state: (state.progress.at > self.joined) & state.has_room(), self.turn, state)
        state, doubt = (state, None) if self.doubt is None else self.with_doubt(state, self.doubt)
        return packed(state.progress, doubt), state.rows, state.slots

    def turn(self, state: State) -> State:
        later, step = state.progress, self.step(state.progress)
        run = lengthened(later.run, later.W, step.W, 0.0, lambda: step.A)
        slots = with_entries(state.slots, state.slot, step.matrices)

        def move(now: tuple) -> tuple:
            k, r, rows = now[0] - 1, now[1], now[3]
            x, weighted, repeats = self.filter_row(k)[:3]
            r, mean = self.sample(k, x, weighted, r, step)
            return k, r, repeats[0] > 0, with_entries(rows, k, [jnp.hstack([mean, state.slot])])

        def shares_gain(now: tuple) -> Array:
            return (now[0] == later.at) | ((run == SETTLED) & (now[0] > 0) & now[2])

        at, r, repeats, rows = lax.while_loop(shares_gain, move, (later.at, later.r, False, state.rows))
        adjoint = Adjoint(at, later.origin, jnp.where(repeats, run, 0), r, step.W, step.P)
        return State(adjoint, state.slot + 1, rows, slots)

    def filter_row(self, k: Array) -> list[Array]:
        """x, weight e, whether the gain repeats, and z if the outputs are to be filled."""
        return jnp.split(row(self.filter_rows, k)[:-1], [self.n, self.n + self.m, self.n + self.m + 1])

    def filter_slot(self, table: Array, k: Array) -> Array:
        return row(table, row(self.filter_rows, k)[-1].astype(int))

    def step(self, later: Adjoint) -> _Step:
        H, k = self.system.H, later.at - 1
        shapes = (self.n, self.n), H.shape, (self.m, self.m) if self.fills else H.shape
        P, Kt, kept, _ = unpacked(self.filter_slot(self.filter_slots, k), *shapes)
        A, weight_H = transition(self.system, Kt), product(kept, H) if self.fills else kept
        carried = product(later.W, A)
        W = symmetric_sum(product(H.T, weight_H), (A.T, carried))
        onward = entrywise(lax.sub, A, product(later.P, carried))
        if self.fills:
            matrices = [self.in_gaps(k, symmetric(unexplained(self.system, P, Kt.T, kept, later.W)[0]))]
        else:
            matrices = [symmetric_sum(P, taken=(P, W, P)), product(onward, P)]
        return _Step(P, Kt, A, weight_H, W, onward, matrices)

    def in_gaps(self, k: Array, cov: Array) -> Array:
        missing = jnp.isnan(self.filter_row(k)[3][: self.m])
        return jnp.where(missing[:, None] & missing, cov, 0.0)

    def sample(self, k: Array, x: Array, weighted: Array, r: Array, step: _Step) -> tuple[Array, Array]:
        """The sample's own r, from the next one's, and its mean."""
        slopes = jnp.concatenate([r, weighted - step.Kt @ r])  # of the log-likelihood, in this sample's noises
        r = self.times_columns(slopes)
        mean = x + r @ step.P
        if self.fills:
            system, (y, u) = self.system, jnp.split(self.filter_row(k)[3], [self.m])
            mean = jnp.where(jnp.isnan(y), system.H @ mean + system.D @ u + system.noise[self.n :] @ slopes, y)
        return r, mean

    def with_doubt(self, state: State, doubt: Doubt) -> tuple[State, Doubt]:
        """Take the samples that the doubt stayed apart for."""
        at, _, _, r, W, P = later = state.progress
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
        moved = doubt.shift @ response
        r, mean = self.sample(k, x + moved, weighted - step.weight_H @ moved, later.r, step)
        rows = with_entries(state.rows, k, [jnp.hstack([mean, state.slot])])
        slots = with_entries(state.slots, state.slot, self.widened(later, step, product(doubt.root, response)))
        return State(later._replace(at=k, r=r, W=step.W, P=step.P), state.slot + 1, rows, slots)

    def widened(self, later: Adjoint, step: _Step, spread: Array) -> list[Array]:
        """The step's matrices plus the doubt's share. spread' spread is its covariance in the predicted state."""
        errors = spread - product(spread, step.W, step.P)
        if not self.fills:
            cov, lag_cov = step.matrices
            return [symmetric_sum(cov, (errors.T, errors)), lag_cov + product(step.onward, spread.T, errors)]
        # Each of these is the response to the shift of its namesake in `sample`.
        r = -product(spread, step.A.T, later.W)
        slopes = jnp.hstack([r, -product(spread, step.weight_H.T) - product(r, step.Kt.T)])
        errors = product(errors, self.system.H.T) + product(slopes, self.system.noise[:, self.n :])
        return [self.in_gaps(later.at - 1, symmetric_sum(step.matrices[0], (errors.T, errors)))]
