"""The filter and the smoother over a piece of a record of known numbers, each as one compiled loop.

Each turn of the loop works out the covariances at a sample, and then moves the mean through every sample that shares
them: that one alone, or all up to the next gap once they have settled. Vectors are returned in a row for each sample,
and matrices in a slot for each turn. A row's last entry is its slot, and a pass stops early when its slots are full.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from canonjax.arrays import Array
from canonjax.kalman.faults import is_singular
from canonjax.kalman.kernel import kernel, product, row, symmetric_sum, times, with_rows
from canonjax.kalman.loops import predict_wide
from canonjax.kalman.segment import filled, filtered, unexplained
from canonjax.kalman.settled import SETTLED, lengthened
from canonjax.kalman.system import System
from canonjax.linalg import invert_positive, symmetric

# Tuning: the most numbers in one stack of slots, which should stay in the cache, and the fewest slots.
_SLOT_NUMBERS = 1 << 17
_FEWEST_SLOTS = 32


class Progress(NamedTuple):
    """Where a pass has come to. It goes in and out packed in one vector, as each array costs microseconds."""

    at: Any  # the piece's samples before this point
    run: Any  # see `lengthened`
    loglik: Any
    mean: Array  # forwards the predicted state, and backwards the adjoint r
    cov: Array  # forwards [P], and backwards [W, P]

    def packed(self, xp: Any = np) -> Array:
        return xp.concatenate([xp.array(self[:3], float), self.mean, self.cov.ravel()])

    @classmethod
    def unpacked(cls, vector: Array, n: int) -> "Progress":
        return cls(vector[0], vector[1], vector[2], vector[3 : 3 + n], vector[3 + n :].reshape(-1, n, n))


class _State(NamedTuple):
    progress: Progress
    slot: Any
    rows: tuple[Array, ...]
    slots: tuple[Array, ...]


@functools.cache
def forward_pass(n: int, m: int, wanted: Callable | None, wide: bool) -> Callable:
    """(matrices, packed progress, z) -> (packed progress, rows, *slots). With nothing wanted, only the first."""
    return kernel(lambda matrices, packed, z: _Filter(n, wanted, wide, matrices, z).run(packed), n, m)


@functools.cache
def backward_pass(n: int, m: int, wanted: Callable) -> Callable:
    """As the forward pass, and it also takes the piece's first sample and the forward pass's rows and slots."""
    return kernel(lambda matrices, packed, *piece: _Smoother(n, wanted, matrices, *piece).run(packed), n, m)


class _Pass:
    """`matrices` is [noise, theta], side by side. The samples are z = [y, u], with NaN where y is missing."""

    def __init__(self, n: int, wanted: Any, matrices: Array, z: Array) -> None:
        noise, theta = jnp.split(matrices, [len(matrices)], 1)
        self.system, self.wanted, self.z = System(theta, noise, np.zeros(n), None, None), wanted, z
        self.n, self.m = n, len(noise) - n
        self.room = min(max(_SLOT_NUMBERS // len(noise) ** 2, _FEWEST_SLOTS), len(z))

    def loop(self, turn: Callable, has_more: Callable, packed: Array, width: int, shapes: list[tuple]) -> tuple:
        """Take turns while `has_more(at)` and a slot is free. `width` is a row's, and `shapes` are the slots'."""
        start = Progress.unpacked(packed, self.n)
        rows = (jnp.zeros((len(self.z), width)),) if shapes else ()
        slots = tuple(jnp.zeros((self.room, *shape)) for shape in shapes)
        progress, _, rows, slots = lax.while_loop(
            lambda state: has_more(state.progress.at) & ((state.slot < self.room) | (not shapes)),
            turn,
            _State(start._replace(at=start.at.astype(int)), 0, rows, slots),
        )
        return progress.packed(jnp), *rows, *slots

    def seen(self, k: Array) -> Array:
        return ~jnp.isnan(row(self.z, k)[: self.m])

    def transition(self, Kt: Array) -> Array:
        """A = F - K H. The gain is kept transposed, since vectors multiply faster from the left."""
        return self.system.F - product(Kt.T, self.system.H)


class _Filter(_Pass):
    """The filter's rows are [mean, x, e] and its slots (cov, P). For the smoother it leaves what `_Smoother` reads."""

    def __init__(self, n: int, wanted: Any, wide: bool, matrices: Array, z: Array) -> None:
        super().__init__(n, wanted, matrices, z)
        self.wide, self.transposed = wide, lax.optimization_barrier(self.system.theta.T)
        self.times_theta = times(self.transposed)

    def run(self, packed: Array) -> tuple:
        n, m = self.n, self.m
        kept = m, n + (m if self.wanted is filled else n)
        width, shapes = (2 * n + m + 1, [(n, n)] * 2) if self.wanted is filtered else (n + m + 2, [(n, n), kept])
        return self.loop(self.turn, lambda at: at < len(self.z), packed, width, shapes if self.wanted else [])

    def turn(self, state: _State) -> _State:
        first, run, _, _, (P,) = state.progress
        seen, slots = self.seen(first), state.slots
        Kt, weight, logdet, following = self.gain(P, seen)
        repeats = seen.all() & (run == SETTLED)
        floor = jnp.diagonal(self.system.noise)[: self.n]
        run = lengthened(jnp.where(seen.all(), run, -1), P, following, floor, lambda: self.transition(Kt))
        response = jnp.hstack([Kt, weight])
        if self.wanted is filtered:
            shared = product(self.system.H, P)
            correction = product(weight, shared)
            response = jnp.hstack([response, correction])
            slots = with_rows(slots, state.slot, (symmetric_sum(P, taken=(shared.T, correction)), P))
        elif self.wanted:
            kept = weight if self.wanted is filled else product(weight, self.system.H)
            slots = with_rows(slots, state.slot, (P, jnp.hstack([Kt, kept])))
        cost = logdet + seen.sum() * np.log(2 * np.pi)
        at, x, loglik, rows = self.means(state, seen, times(response), cost, repeats, run == SETTLED)
        P = jnp.where(run == SETTLED, P, following)
        return _State(Progress(at, run, loglik, x, P[None]), state.slot + 1, rows, slots)

    def gain(self, P: Array, seen: Array) -> tuple[Array, ...]:
        """`system.predict` in the products that suit a kernel: K', the weight, log det Sigma_e and the next P."""
        system, n = self.system, self.n
        if self.wide:
            gain, following = predict_wide(system, P, seen)
            return gain.K.T, gain.weight, gain.logdet, following
        cross, Sigma_e = jnp.split(product(system.H, P, self.transposed[:n]) + system.noise[n:], [n], 1)
        both = seen[:, None] & seen
        weight, logdet = invert_positive(jnp.where(both, Sigma_e, jnp.eye(self.m)))
        weight = jnp.where(both, weight, 0.0)
        Kt = product(weight, cross)
        following = symmetric_sum(system.noise[:n, :n], (system.F, P, self.transposed[:n, :n]), (cross.T, Kt))
        return Kt, weight, jnp.where(is_singular(weight, jnp.diagonal(Sigma_e)).any(), jnp.nan, logdet), following

    def means(self, state: _State, seen: Array, respond: Callable, cost: Array, repeats: Array, settled: Array) -> Any:
        """`respond` takes an innovation to K e, weight e and the filter's correction. `cost` is a sample's constant."""
        n, m, (first, _, loglik, x, _) = self.n, self.m, state.progress

        def step(now: tuple) -> tuple:
            k, x, loglik, rows = now
            y, u = jnp.split(row(self.z, k), [m])
            x_next, y_expected = jnp.split(self.times_theta(jnp.concatenate([x, u])), [n])
            e = jnp.where(seen, y - y_expected, 0.0)
            push, weighted, correction = jnp.split(respond(e), [n, n + m])
            if self.wanted is filtered:
                rows = with_rows(rows, k, [jnp.hstack([x + correction, x, y - y_expected, state.slot])])
            elif self.wanted:
                rows = with_rows(rows, k, [jnp.hstack([x, weighted, repeats | (k > first), state.slot])])
            return k + 1, x_next + push, loglik - (cost + (weighted * e).sum()) / 2, rows

        def shares_gain(now: tuple) -> Array:
            return (now[0] == first) | (settled & (now[0] < len(self.z)) & self.seen(now[0]).all())

        return lax.while_loop(shares_gain, step, (first, x, loglik, state.rows))


class _Smoother(_Pass):
    """Its rows are the means, and its slots (cov, lag_cov), or the outputs' cov.

    It reads the rows [x, weight e, whether the gain repeats the sample before's], and the slots (P, [K', weight H]).
    For the outputs it needs the weight itself there.
    """

    def __init__(self, n: int, wanted: Any, matrices: Array, z: Array, first: Array, *passed: Array) -> None:
        super().__init__(n, wanted, matrices, z)
        self.first, (self.filter_rows, self.covariances, self.gains) = first, passed
        self.times_columns = times(self.system.theta[:, :n])

    def run(self, packed: Array) -> tuple:
        size, count = (self.m, 1) if self.wanted is filled else (self.n, 2)
        return self.loop(self.turn, lambda at: at > self.first, packed, size + 1, [(size, size)] * count)

    def turn(self, state: _State) -> _State:
        H, (last, run, loglik, _, (later_W, later_P)) = self.system.H, state.progress
        source = row(self.filter_rows, last - 1)[-1].astype(int)
        P, (Kt, kept) = row(self.covariances, source), jnp.split(row(self.gains, source), [self.n], 1)
        A = self.transition(Kt)
        carried = product(later_W, A)
        W = symmetric_sum(product(H.T, product(kept, H) if self.wanted is filled else kept), (A.T, carried))
        run = lengthened(run, later_W, W, 0.0, lambda: A)
        if self.wanted is filled:
            missing, cov = ~self.seen(last - 1), unexplained(self.system, P, Kt.T, kept, later_W)[0]
            moments = [jnp.where(missing[:, None] & missing, symmetric(cov), 0.0)]
        else:
            moments = [symmetric_sum(P, taken=(P, W, P)), product(A - product(later_P, carried), P)]
        slots = with_rows(state.slots, state.slot, moments)
        at, r, repeats, rows = self.means(state, times(Kt.T), times(P), run == SETTLED)
        progress = Progress(at, jnp.where(repeats, run, 0), loglik, r, jnp.stack([W, P]))
        return _State(progress, state.slot + 1, rows, slots)

    def means(self, state: _State, times_K: Callable, times_P: Callable, settled: Array) -> Any:
        system, n, m, last = self.system, self.n, self.m, state.progress.at

        def step(now: tuple) -> tuple:
            k, r, rows = now[0] - 1, now[1], now[3]
            x, weighted, (repeats, _) = jnp.split(row(self.filter_rows, k), [n, n + m])
            slopes = jnp.concatenate([r, weighted - times_K(r)])  # of the log-likelihood, in this sample's noises
            r = self.times_columns(slopes)
            mean = x + times_P(r)
            if self.wanted is filled:
                y, u = jnp.split(row(self.z, k), [m])
                mean = jnp.where(self.seen(k), y, system.H @ mean + system.D @ u + system.noise[n:] @ slopes)
            return k, r, repeats > 0, with_rows(rows, k, [jnp.hstack([mean, state.slot])])

        def shares_gain(now: tuple) -> Array:
            return (now[0] == last) | (settled & (now[0] > self.first) & now[2])

        return lax.while_loop(shares_gain, step, (last, state.progress.mean, False, state.rows))
