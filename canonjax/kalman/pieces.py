"""One record of traced numbers, taken through the passes piece by piece inside the caller's compiled code.

It cannot be differentiated or batched. Fresh memory costs more than the arithmetic, so the forward pass's tables are
not kept: the way back works each piece's out again.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from canonjax.arrays import Array
from canonjax.kalman.backward_pass import Adjoint, Smoother, last_adjoint
from canonjax.kalman.doubt import Doubt
from canonjax.kalman.first_state import FirstState, after_shift
from canonjax.kalman.forward_pass import Filter, Progress, filter_moments, room_for
from canonjax.kalman.kernel import row
from canonjax.kalman.passes import LONGEST_PIECE, Kind, as_kernel, packed
from canonjax.kalman.roots import root
from canonjax.kalman.segment import Segment, Solution, filled, filtered, smoothed
from canonjax.kalman.smoothers import SMOOTHERS, Slopes
from canonjax.kalman.system import System


class Scored(NamedTuple):
    loglik: Array
    moments: Array  # the expected sum of g g', as in `estep.expectation`
    s: Array  # rows of the slopes in the noises, and of the predicted states: zero past the record's end
    x: Array
    first: FirstState
    doubt: Array  # the factor by which a first state that the record leaves undetermined magnifies the rounding


class Feed(NamedTuple):
    """Where a record's pieces come from. None may have more samples than `room_for` gives it slots."""

    rows: Callable[[Array], Array]  # a piece's z = [y, u], with NaN in the gaps
    size: int
    room: int  # the most pieces
    count: Array  # those in use
    length: Array

    @classmethod
    def of(cls, system: System, data: Segment, wanted: Callable | None) -> "Feed":
        count = -(-len(data.y) // room_for(LONGEST_PIECE, kind_of(system), wanted)) if wanted else 1
        size, z = -(-len(data.y) // count), jnp.hstack([jnp.where(data.seen, data.y, jnp.nan), data.u])
        z = jnp.pad(z, ((0, count * size - len(z)), (0, 0))).reshape(count, size, -1)
        return cls(lambda piece: row(z, piece), size, count, count, data.length)


def kind_of(system: System) -> Kind:
    m, r = system.D.shape
    return Kind(system.order, m, r, False, system.widening is not None)


def solution_by_pieces(system: System, data: Segment, wanted: Callable | None, length: int) -> Solution:
    """With P0 filled in. The moments have `length` rows, and the smoother's `lag_cov` one fewer."""
    (m, n), pieces = system.H.shape, _Pieces(system, Feed.of(system, data, wanted), wanted)
    if not wanted:
        ending, moments = pieces.forward(lambda *_: None, None)[0], []
    elif wanted is filtered:
        blank = pieces.blank_rows(2 * n + m), [jnp.zeros((length, n, n))] * 2
        ending, (rows, (cov, P)) = pieces.forward(_keep, blank)
        moments = filter_moments(n, rows[:length], cov, P)
    else:
        width, (count, *shape) = SMOOTHERS[wanted].shapes(n, m)
        blank = pieces.blank_rows(width), [jnp.zeros((length - (wanted is smoothed) * i, *shape)) for i in range(count)]
        ending, _, (rows, matrices) = pieces.there_and_back(SMOOTHERS[wanted], _keep, blank)
        moments = [rows[:length, :-1], *matrices]
    return Solution(ending.loglik, ending.x, ending.P, moments)


def scored_by_pieces(system: System, data: Segment) -> Scored:
    """With P0 filled in."""
    (m, n), feed = system.H.shape, Feed.of(system, data, filled)

    def keep(kept: Array, first: Array, count: Array, s: Array, x: Array) -> Array:
        return lax.dynamic_update_slice(kept, jnp.hstack([s, x]), (first, 0))

    loglik, moments, first, doubt, rows = scored_from(system, feed, keep, jnp.zeros((feed.room * feed.size, 2 * n + m)))
    return Scored(loglik, moments, rows[: len(data.y), :-n], rows[: len(data.y), -n:], first, doubt)


def scored_from(system: System, feed: Feed, take: Callable, kept: Any, as_kernels: bool = False) -> tuple:
    """The log-likelihood, moments, first state and doubt of `Scored`, and what `take` has kept.

    That is as for `_Pieces`, but gets the rows of s and of x. See `kernel` for where the passes may run `as_kernels`.
    """
    (m, n), pieces = system.H.shape, _Pieces(system, feed, filled, as_kernels)  # which keeps the weights
    (_, (_, *shape)), r = Slopes.shapes(n, m), system.D.shape[1]

    def add(kept: tuple, first: Array, count: Array, rows: Array, slots: Array) -> tuple:
        inside = jnp.arange(len(rows)) < count
        uses = jnp.zeros(len(slots)).at[rows[:, -1].astype(int)].add(inside)
        g = jnp.hstack([rows[:, : -n - 1], feed.rows(first // feed.size)[:, m:] * inside[:, None]])
        taken = take(kept[2], first, count, rows[:, : n + m], rows[:, -n - 1 : -1])
        return kept[0] + uses @ slots, kept[1] + g.T @ g, taken

    def unless_idle(kept: tuple, first: Array, count: Array, *tables: Array) -> tuple:
        return lax.cond(count > 0, lambda: add(kept, first, count, *tables), lambda: kept)

    blank = jnp.zeros(shape).ravel(), jnp.zeros((2 * n + m + r,) * 2), kept
    ending, adjoint, (total, moments, kept) = pieces.there_and_back(Slopes, unless_idle, blank)
    first = after_shift(adjoint.r, adjoint.W, system.widening)
    moments += jnp.pad(total.reshape(shape), (0, r))
    return ending.loglik, moments, first, jnp.abs(first.cov * adjoint.W).sum(), kept


def _keep(kept: tuple[Array, list[Array]], first: Array, count: Array, rows: Array, slots: Array) -> tuple:
    """Copy a piece's rows, and each sample's matrices."""

    def written(i: int, matrices: Array) -> Array:
        def write(k: Array, matrices: Array) -> Array:
            slot = row(slots, row(rows, k)[-1].astype(int)).reshape(-1, *matrices.shape[1:])
            return lax.dynamic_update_slice(matrices, slot[i, None], (first + k, 0, 0), allow_negative_indices=False)

        fitting = jnp.minimum(count, len(matrices) - first)
        return lax.fori_loop(0, fitting, write, matrices) if len(matrices) else matrices

    return lax.dynamic_update_slice(kept[0], rows, (first, 0)), [written(*pair) for pair in enumerate(kept[1])]


class _Pieces:
    """`take(kept, a piece's first sample, its count of samples, its rows, its slots)` gives the next `kept`."""

    def __init__(self, system: System, feed: Feed, wanted: Callable | None, as_kernels: bool = False) -> None:
        self.kind, self.wanted = kind_of(system), wanted
        self.rows, self.size, self.room, self.count, self.length = feed
        self.marked = (lambda run: as_kernel(run, self.kind, True)) if as_kernels else lambda run: run
        self.matrices, doubt = packed(system.theta, system.noise), None
        if system.widening is not None:
            doubt = Doubt.of(system, root(system.widening))._replace(apart=self.length * system.widening.any())
        self.first = packed(Progress(0, 0, 0.0, system.x0, system.P0), doubt)

    def blank_rows(self, width: int) -> Array:
        return jnp.zeros((self.count * self.size, width + 1))

    def samples_in(self, piece: Array) -> Array:
        return jnp.clip(self.length - piece * self.size, 0, self.size)

    def filter(self, piece: Array, state: Array) -> tuple:
        vector = packed(self.samples_in(piece), state[1:], self.matrices, self.rows(piece))
        return self.marked(lambda vector: Filter(self.kind, self.wanted, vector).run())(vector)

    def forward(self, take: Callable, kept: Any) -> tuple[Progress, Any]:
        def step(piece: Array, now: tuple[Array, Any]) -> tuple[Array, Any]:
            state, rows, slots, _ = self.filter(piece, now[0])
            return state, take(now[1], piece * self.size, self.samples_in(piece), rows, slots)

        state, kept = lax.fori_loop(0, self.count, step, (self.first, kept))
        return Progress.unpacked(state, self.kind.n)[0], kept

    def there_and_back(self, smoother: type[Smoother], take: Callable, kept: Any) -> tuple[Progress, Adjoint, Any]:
        """One loop goes both ways, so that the filter is compiled once. On the way out the smoother idles."""
        n, last = self.kind.n, self.count - 1
        smooth = self.marked(lambda *arguments: smoother(self.kind, *arguments).run())

        def step(turn: Array, now: tuple[Array, Array, Any]) -> tuple[Array, Array, Any]:
            (states, later, kept), piece = now, last - jnp.abs(turn)
            state, *tables = self.filter(piece, row(states, piece))
            later = jnp.where(turn > 0, later, packed(last_adjoint(n), Progress.unpacked(state, n)[1]))
            first, count = piece * self.size, self.samples_in(piece) * (turn >= 0)
            later, rows, slots = smooth(packed(count, first, later[2:], self.matrices), *tables)
            return states.at[piece + 1].set(state), later, take(kept, first, count, rows, slots)

        states = jnp.zeros((self.room + 1, len(self.first))).at[0].set(self.first)
        blank = packed(last_adjoint(n), Progress.unpacked(self.first, n)[1])
        states, adjoint, kept = lax.fori_loop(-last, last + 1, step, (states, blank, kept))
        return Progress.unpacked(states[self.count], n)[0], Adjoint.unpacked(adjoint, n)[0], kept
