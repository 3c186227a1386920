"""The filter over a piece of a record. See `passes` for how it goes."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from canonjax.arrays import Array
from canonjax.compiling import waited_for
from canonjax.kalman.doubt import Doubt
from canonjax.kalman.kernel import after, copied_row
from canonjax.kalman.passes import (
    Kind,
    State,
    as_kernel,
    packed,
    shared,
    transition,
    unpacked_system,
    with_entries,
    with_row,
)
from canonjax.kalman.products import onto, product, symmetric_sum, times
from canonjax.kalman.segment import filled, filtered
from canonjax.kalman.settled import SETTLED, lengthened, noise_floor
from canonjax.kalman.swing import EXTREMES, extremes_after, nan_if_lost, no_extremes
from canonjax.kalman.system import System
from canonjax.kalman.updates import Update, dense_update
from canonjax.kalman.wide import wide_update

# Tuning: the most numbers in a piece's slots, which should stay in the cache, and the fewest slots.
_SLOT_NUMBERS = 1 << 18
_FEWEST_SLOTS = 32


class Progress(NamedTuple):
    left: Any  # samples, up to the leg's end
    run: Any  # see `lengthened`
    loglik: Any
    x: Array  # the predicted state
    P: Array
    extremes: Array  # see `swing`

    @classmethod
    def first(cls, system: System, settled: bool, lanes: tuple[int, ...]) -> Progress:
        x = system.x0[:, None] + np.zeros(lanes) if lanes else system.x0
        return cls(0, SETTLED if settled else 0, np.zeros(lanes), x, system.P0, no_extremes(len(system.H)))

    @classmethod
    def unpacked(cls, vector: Array, kind: Kind) -> tuple[Progress, Array]:
        n, records = kind.n, math.prod(kind.lanes)
        x, P = 2 + records, 2 + records + n * records
        extremes, end = P + n * n, P + n * n + EXTREMES * kind.m
        loglik, state = vector[2:x] if kind.lanes else vector[2], vector[x:P].reshape(n, *kind.lanes)
        matrices = vector[P:extremes].reshape(n, n), vector[extremes:end].reshape(EXTREMES, -1)
        return cls(vector[0], vector[1], loglik, state, *matrices), vector[end:]


@functools.cache
def forward_pass(kind: Kind, wanted: Callable | None) -> Callable:
    """packed [progress, doubt, theta, noise, z] -> (packed [progress, doubt], rows, slots, the doubt's responses).

    The samples are z = [y, u], with NaN where y is missing. There is a doubt only if the kind has one.

    wanted     a row                                       a slot
    None       none                                        none
    filtered   [mean, x, e]                                [cov, P]
    smoothed   [x, weight e, whether the gain repeats]     [P, K', weight H], and one of the responses
    filled     the same, and z                             [P, K', weight], and one of the responses
    """

    def checked(vector: Array) -> tuple:
        state, *tables = Filter(kind, wanted, vector).run()
        return state.at[2].add(nan_if_lost(Progress.unpacked(state, kind)[0].extremes, wanted)), *tables

    return waited_for(as_kernel(checked, kind, wanted is filled))


def row_size(kind: Kind, wanted: Callable) -> int:
    """With its slot's number."""
    n, m = kind.n, kind.m
    return 2 * n + m + 1 if wanted is filtered else n + m + 2 + (m + kind.r) * (wanted is filled)


def slot_size(kind: Kind, wanted: Callable) -> int:
    n, m = kind.n, kind.m
    return 2 * n * n if wanted is filtered else n * n + m * n + m * (m if wanted is filled else n)


def room_for(samples: int, kind: Kind, wanted: Callable) -> int:
    """How many slots a piece gets, here and in the backward pass."""
    return min(max(_SLOT_NUMBERS // max(slot_size(kind, wanted), 2 * kind.n**2), _FEWEST_SLOTS), samples)


class Filter:
    def __init__(self, kind: Kind, wanted: Callable | None, vector: Array) -> None:
        self.kind, self.n, self.m, self.wanted = kind, kind.n, kind.m, wanted
        start, rest = Progress.unpacked(vector, kind)
        self.start = start._replace(left=start.left.astype(int))
        self.doubt, rest = Doubt.unpacked(rest, kind)
        self.system, rest = unpacked_system(rest, kind)
        self.z = rest.reshape(-1, kind.m + kind.r, *kind.lanes)
        self.samples = jnp.minimum(self.start.left, len(self.z))
        self.update = functools.partial(wide_update if kind.wide else dense_update, self.system, wanted is filtered)
        self.times_theta, self.floor = times(self.system.theta.T), noise_floor(self.system)

    def run(self) -> tuple:
        state, doubt, responses = self.blank_state(), self.doubt, None
        if doubt is not None:
            state, doubt, responses = self.narrow(state, doubt)
        state = lax.while_loop(self.goes_on, self.turn, state)
        return packed(state.progress, doubt), state.rows, state.slots, responses

    def blank_state(self) -> State:
        if not self.wanted:
            return State(self.start)
        rows = len(self.z), row_size(self.kind, self.wanted), *self.kind.lanes
        slots = room_for(len(self.z), self.kind, self.wanted), slot_size(self.kind, self.wanted)
        return State(self.start, 0, jnp.zeros(rows), jnp.zeros(slots))

    def at(self, state: State) -> Array:
        return self.start.left - state.progress.left

    def goes_on(self, state: State) -> Array:
        return (self.at(state) < self.samples) & state.has_room()

    def read(self, k: Array) -> Array:
        return copied_row(self.z, k)

    def seen(self, z: Array) -> Array:
        return ~jnp.isnan(shared(z)[: self.m])

    def turn(self, state: State) -> State:
        _, run, _, _, P, extremes = state.progress
        update = self.update(P, self.seen(self.read(self.at(state))))
        complete = update.seen.all()
        repeats = complete & (run == SETTLED)
        run = jnp.where(complete, run, -1)
        extremes = extremes_after(extremes, *update.diagonals, update.seen, run <= 0)
        run = lengthened(run, P, update.following, self.floor, lambda: transition(self.system, update.Kt))
        k, x, loglik, rows = self.means(state, update, repeats, run == SETTLED)
        matrices = self.matrices(P, update)
        P = lax.cond(run == SETTLED, lambda: P, lambda: update.following)
        return state.turned(Progress(self.start.left - k, run, loglik, x, P, extremes), rows, matrices)

    def matrices(self, P: Array, update: Update) -> list[Array]:
        if self.wanted is filtered:
            return [symmetric_sum(P, taken=(product(self.system.H, P).T, update.correction)), P]
        kept = update.weight if self.wanted is filled else update.weight_H
        return [P, update.Kt, kept] if self.wanted else []

    def means(self, state: State, update: Update, repeats: Array, settled: Array) -> Any:
        """Through the samples that share the update. `repeats` says whether the sample before them had it too."""
        first, cost = self.at(state), update.constant_cost

        def step(now: tuple) -> tuple:
            k, x, loglik, rows = now
            x_next, e, weighted, vectors = self.sample(self.read(k), x, update, repeats | (k > first))
            rows = with_row(rows, k, [*vectors, state.slot]) if self.wanted else None
            return k + 1, x_next, loglik - (cost + (weighted * e).sum(0)) / 2, rows

        def shares_gain(now: tuple) -> Array:
            return (now[0] == first) | (settled & (now[0] < self.samples) & self.seen(self.read(now[0])).all())

        return lax.while_loop(shares_gain, step, (first, state.progress.x, state.progress.loglik, state.rows))

    def sample(self, z: Array, x: Array, update: Update, repeats: Any) -> tuple[Array, Array, Array, list[Array]]:
        """The next x, the innovations with zeros in their gaps, weight e, and the vectors of the sample's row."""
        y, u = jnp.split(z, [self.m])
        x_next, y_expected = jnp.split(self.times_theta(jnp.concatenate([x, u])), [self.n])
        e = jnp.where(jnp.isnan(y), 0.0, y - y_expected)
        push, weighted, correction = update.respond(e)
        if self.wanted is filtered:
            return x_next + push, e, weighted, [x + correction, x, y - y_expected]
        return x_next + push, e, weighted, [x, weighted, repeats] + [z] * (self.wanted is filled)

    def narrow(self, state: State, doubt: Doubt) -> tuple[State, Doubt, Array]:
        """Take the samples that a doubt stays apart for, and then let it join the state."""
        responses = None if self.wanted in (None, filtered) else jnp.zeros((len(state.slots), self.n**2))
        was_apart, now = doubt.apart > 0, (state, doubt, responses)
        state, doubt, responses = lax.while_loop(
            lambda now: (now[1].apart > 0) & self.goes_on(now[0]), self.doubt_turn, now
        )
        x, P = state.progress.x, state.progress.P
        x, P = lax.cond(was_apart & (doubt.apart == 0), lambda: doubt.added_to(x, P, doubt.response), lambda: (x, P))
        return state._replace(progress=state.progress._replace(x=x, P=P)), doubt, responses

    def doubt_turn(self, now: tuple[State, Doubt, Array]) -> tuple[State, Doubt, Array]:
        state, before, responses = now
        (left, run, loglik, x, P, extremes), slot, rows, _ = state
        k, response = self.at(state), before.response
        update = self.update(P, self.seen(z := self.read(k)))
        x_next, e, _, vectors = self.sample(z, x, update, False)
        moved, reach = jnp.split(product(response, self.system.theta[:, : self.n].T), [self.n], 1)
        doubt, cost = before.informed(reach, update.weight, e)
        matrices = self.matrices(P, update)
        if self.wanted is filtered:
            mean, cov = doubt.added_to(vectors[0], matrices[0], response - product(reach, update.correction))
            x, P = before.added_to(x, P, response)
            vectors, matrices = [mean, x, vectors[2] - onto(before.shift, reach)], [cov, P]
        elif self.wanted:
            responses = with_entries(responses, slot, [response])
            k = after(responses, k)
        rows = with_row(rows, k, [*vectors, slot]) if self.wanted else None
        doubt = doubt._replace(response=moved - product(reach, update.Kt))
        doubt = doubt._replace(apart=(doubt.apart - 1) * doubt.exceeds(update.following))
        extremes = extremes_after(extremes, *update.diagonals, update.seen, True)
        loglik -= (update.constant_cost + cost) / 2
        progress = Progress(left - 1, run, loglik, x_next, update.following, extremes)
        return state.turned(progress, rows, matrices), doubt, responses
