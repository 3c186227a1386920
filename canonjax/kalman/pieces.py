"""One record of traced numbers, taken through the passes piece by piece inside the caller's compiled code.

It cannot be differentiated or batched. Fresh memory costs more than the arithmetic, so the forward pass's tables are
not kept: the way back works each piece's out again. Lanes are the last axis of y and u, and the first of the results.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from canonjax.arrays import Array
from canonjax.compiling import plain_products
from canonjax.kalman.backward_pass import Adjoint, Smoother, last_adjoint
from canonjax.kalman.doubt import Doubt
from canonjax.kalman.forward_pass import Filter, Progress, room_for
from canonjax.kalman.kernel import guest_kernel, row
from canonjax.kalman.passes import LONGEST_PIECE, Kind, as_kernel, packed, shared
from canonjax.kalman.roots import root
from canonjax.kalman.segment import Segment, Solution, filled, filtered, smoothed
from canonjax.kalman.smoothers import SMOOTHERS, laid_out, table_shapes
from canonjax.kalman.swing import nan_if_lost
from canonjax.kalman.system import System

# Tuning: the most numbers in a vector of states and outputs, over all of a piece's samples and lanes.
_ROW_NUMBERS = 1 << 18
_SHORTEST_PIECE = 16


class Feed(NamedTuple):
    """Where a record's pieces come from. None may have more samples than `room_for` gives it slots."""

    rows: Callable[[Array], Array]  # a piece's z = [y, u], with NaN in the gaps
    size: int
    room: int  # the most pieces
    count: Array  # those in use
    length: Array
    lanes: tuple[int, ...] = ()

    @classmethod
    def of(cls, system: System, data: Segment, wanted: Callable | None) -> Feed:
        N, lanes, count = len(data.y), data.y.shape[2:], 1
        if wanted:
            longest = max(_ROW_NUMBERS // (len(system.noise) * math.prod(lanes)), _SHORTEST_PIECE)
            count = -(-N // room_for(min(longest, LONGEST_PIECE), kind_of(system), wanted))
        size, z = -(-N // count), jnp.hstack([jnp.where(data.seen.T, data.y.T, jnp.nan).T, data.u])
        z = jnp.concatenate([z, jnp.zeros((count * size - N, *z.shape[1:]))]).reshape(count, size, *z.shape[1:])
        return cls(lambda piece: row(z, piece), size, count, count, data.length, lanes)

    def blank_rows(self, width: int) -> Array:
        return jnp.zeros((self.room * self.size, width, *self.lanes))

    def lanes_first(self, array: Array) -> Array:
        return jnp.moveaxis(array, -1, 0) if self.lanes else array

    def for_each_lane(self, array: Array) -> Array:
        return jnp.broadcast_to(array, self.lanes + array.shape)


def kind_of(system: System, lanes: tuple[int, ...] = (), wide: bool = False) -> Kind:
    m, r = system.D.shape
    return Kind(system.order, m, r, wide, system.widening is not None, lanes)


def solution_by_pieces(
    system: System, data: Segment, wanted: Callable | None, under_small_jit: bool = False
) -> Solution:
    """With P0 filled in. The moments lack the segment's spare sample, and the smoother's `lag_cov` one more."""
    feed, length, moments = Feed.of(system, data, wanted), len(data.y) - 1, []
    pieces, skew = Pieces(system, feed, wanted, under_small_jit), 0.0
    if not wanted:
        ending = pieces.forward(lambda *_: None, None)[0]
    else:
        width, (count, *shape) = table_shapes(pieces.kind, wanted)
        blank = feed.blank_rows(width), [jnp.zeros((length - (wanted is smoothed) * i, *shape)) for i in range(count)]
        if wanted is filtered:
            ending, (rows, matrices) = pieces.forward(_keep, blank)
        else:
            ending, adjoint, (rows, matrices) = pieces.there_and_back(SMOOTHERS[wanted], _keep, blank)
            skew = adjoint.skew
        moments = laid_out(pieces.kind, wanted, feed.lanes_first(rows[:length]), [*map(feed.for_each_lane, matrices)])
    loglik = ending.loglik + nan_if_lost(ending.extremes, wanted, skew)
    return Solution(loglik, ending.x.T, feed.for_each_lane(ending.P), moments)


def _keep(kept: tuple[Array, list[Array]], first: Array, count: Array, rows: Array, slots: Array) -> tuple:
    """Copy a piece's rows, and each sample's matrices."""

    def written(i: int, matrices: Array) -> Array:
        def write(k: Array, matrices: Array) -> Array:
            slot = row(slots, shared(row(rows, k))[-1].astype(int)).reshape(-1, *matrices.shape[1:])
            return lax.dynamic_update_slice(matrices, slot[i, None], (first + k, 0, 0), allow_negative_indices=False)

        fitting = jnp.minimum(count, len(matrices) - first)
        return lax.fori_loop(0, fitting, write, matrices) if len(matrices) else matrices

    return lax.dynamic_update_slice_in_dim(kept[0], rows, first, 0), [written(*pair) for pair in enumerate(kept[1])]


class Pieces:
    """`take(kept, a piece's first sample, its count of samples, its rows, its slots)` gives the next `kept`."""

    def __init__(
        self, system: System, feed: Feed, wanted: Callable | None, under_small_jit: bool = False, wide: bool = False
    ) -> None:
        self.kind, self.wanted = kind_of(system, feed.lanes, wide), wanted
        self.rows, self.size, self.room, self.count, self.length, lanes = feed
        self.under_small_jit = under_small_jit
        self.matrices, doubt = packed(system.theta, system.noise), None
        if system.widening is not None:
            doubt = Doubt.of(system, root(system.widening), lanes)._replace(apart=self.length * system.widening.any())
        self.first = packed(Progress.first(system, False, lanes), doubt)

    def marked(self, run: Callable) -> Callable:
        if self.under_small_jit:
            return as_kernel(run, self.kind, self.wanted is filled)
        run = plain_products(run)
        return run if self.kind.lanes else guest_kernel(run, self.kind.n, self.kind.m)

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
        return Progress.unpacked(state, self.kind)[0], kept

    def there_and_back(self, smoother: type[Smoother], take: Callable, kept: Any) -> tuple[Progress, Adjoint, Any]:
        """One loop goes both ways, so that the filter is compiled once. On the way out the smoother idles."""
        kind, last = self.kind, self.count - 1
        smooth = self.marked(lambda *arguments: smoother(kind, *arguments).run())

        def step(turn: Array, now: tuple[Array, Array, Any]) -> tuple[Array, Array, Any]:
            (states, later, kept), piece = now, last - jnp.abs(turn)
            state, *tables = self.filter(piece, row(states, piece))
            later = jnp.where(turn > 0, later, packed(last_adjoint(kind), Progress.unpacked(state, kind)[1]))
            first, count = piece * self.size, self.samples_in(piece) * (turn >= 0)
            later, rows, slots = smooth(packed(count, first, later[2:], self.matrices), *tables)
            return states.at[piece + 1].set(state), later, take(kept, first, count, rows, slots)

        states = jnp.zeros((self.room + 1, len(self.first))).at[0].set(self.first)
        blank = packed(last_adjoint(kind), Progress.unpacked(self.first, kind)[1])
        states, adjoint, kept = lax.fori_loop(-last, last + 1, step, (states, blank, kept))
        return Progress.unpacked(states[self.count], kind)[0], Adjoint.unpacked(adjoint, kind)[0], kept
