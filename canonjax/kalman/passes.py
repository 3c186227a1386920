"""The filter and the smoother over a piece of a record of known numbers, each as one compiled loop.

Each turn of the loop works out a gain, and then moves the mean through every sample that shares it: one sample, or
all up to the next gap once the covariance has settled. Vectors are returned in a row for each sample, and covariances
in a slot for each turn. A pass stops early when its slots are full. Vectors multiply from the left, which is faster.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from canonjax.arrays import Array
from canonjax.kalman.faults import is_singular
from canonjax.kalman.kernel import fits_kernel, kernel, product, symmetric_sum
from canonjax.kalman.loops import predict_wide
from canonjax.kalman.segment import filled, filtered, unexplained
from canonjax.kalman.settled import lengthened
from canonjax.kalman.system import System
from canonjax.linalg import invert_positive, symmetric

# A pass's state goes in and out as one vector, as each array costs microseconds: these numbers, a vector and matrices.
_HEADER = 4


class Progress(NamedTuple):
    """Where a pass has come to."""

    at: Any  # the samples of the piece before this point
    turns: Any
    run: Any  # see `lengthened`
    loglik: Any
    mean: Array  # forwards the predicted state, and backwards the adjoint r
    cov: Array  # forwards [P], and backwards [W, P]

    def packed(self, xp: Any = np) -> Array:
        return xp.concatenate([xp.array(self[:_HEADER], float), self.mean, self.cov.ravel()])

    @classmethod
    def unpacked(cls, vector: Array, n: int) -> "Progress":
        at, turns, run, loglik = vector[:_HEADER]
        return cls(at, turns, run, loglik, vector[_HEADER : _HEADER + n], vector[_HEADER + n :].reshape(-1, n, n))


class Passes(NamedTuple):
    """Both return the packed progress and, if moments are wanted, rows and slots. A row's last entry is its slot."""

    forward: Callable
    backward: Callable
    samples: int  # in a piece


@functools.cache
def passes(n: int, m: int, wide: bool, wanted: Callable | None) -> Passes:
    """`wide` chooses `predict_wide`. A piece has enough work for a call, and little enough for the cache."""
    samples = int(np.clip((1 << 15) // (2 * n + m), 128, 4096))
    slots = int(np.clip((1 << 16) // (n + m) ** 2, 32, samples))
    forward = functools.partial(_forward, n, _wide_gain if wide else _gain, wanted, slots)
    backward = functools.partial(_backward, n, wanted)
    return Passes(kernel(forward, fits_kernel(n, m)), kernel(backward, fits_kernel(n, m)), samples)


def _gain(system: System, transposed: Array, P: Array, seen: Array) -> tuple[Array, ...]:
    """`system.predict` in the products that suit a kernel: K', the weight, log det Sigma_e and the next P."""
    n = system.order
    cross, Sigma_e = jnp.hsplit(product(system.H, P, transposed[:n]) + system.noise[n:], [n])
    both = seen[:, None] & seen
    weight, logdet = invert_positive(jnp.where(both, Sigma_e, jnp.eye(len(seen))))
    weight = jnp.where(both, weight, 0.0)
    Kt = product(weight, cross)
    logdet = jnp.where(is_singular(weight, jnp.diagonal(Sigma_e)).any(), jnp.nan, logdet)
    return Kt, weight, logdet, symmetric_sum(system.noise[:n, :n], (system.F, P, transposed[:n, :n]), (cross.T, Kt))


def _wide_gain(system: System, _: Array, P: Array, seen: Array) -> tuple[Array, ...]:
    gain, following = predict_wide(system, P, seen)
    return gain.K.T, gain.weight, gain.logdet, following


def _system(matrices: Array, n: int) -> System:
    """From [noise, theta], side by side."""
    return System(matrices[:, len(matrices) :], matrices[:, : len(matrices)], np.zeros(n), None, None)


def _forward(n: int, gain: Callable, wanted: Any, size: int, matrices: Array, packed: Array, z: Array) -> tuple:
    """Filter the samples z = [y, u] from the packed progress's `at` to the end. y is NaN where it is missing."""
    system, size = _system(matrices, n), min(size, len(z))
    m, transposed = len(system.H), system.theta.T

    def complete(k: Array) -> Array:
        return ~jnp.isnan(_row(z, k)[:m]).any()

    def turn(state: tuple) -> tuple:
        (first, slot, run, loglik, x, (P,)), rows, slots = state
        seen = ~jnp.isnan(_row(z, first)[:m])
        Kt, weight, logdet, following = gain(system, transposed, P, seen)
        repeated = seen.all() & (run == jnp.inf)
        floor = jnp.diagonal(system.noise)[:n]
        run = lengthened(jnp.where(seen.all(), run, -1), P, following, floor, lambda: _A(system, Kt))
        cost = logdet + seen.sum() * np.log(2 * np.pi)
        response = jnp.hstack([Kt, weight])  # to an innovation
        if wanted is filtered:
            shared = product(system.H, P)
            correction = product(weight, shared)
            response = jnp.hstack([response, correction])
            slots = _put(slots, slot, symmetric_sum(P, taken=(shared.T, correction)), P)
        elif wanted:
            slots = _put(slots, slot, P, response)

        def step(state: tuple) -> tuple:
            k, x, loglik, rows = state
            y, u = jnp.split(_row(z, k), [m])
            predicted = jnp.concatenate([x, u]) @ transposed
            e = y - predicted[n:]
            known = jnp.where(seen, e, 0.0)
            push, weighted, correction = jnp.split(known @ response, [n, n + m])
            if wanted is filtered:
                rows = _put(rows, k, jnp.hstack([x + correction, x, e, slot]))
            elif wanted:
                rows = _put(rows, k, jnp.hstack([x, weighted, repeated | (k > first), slot]))
            return k + 1, predicted[:n] + push, loglik - (cost + (weighted * known).sum()) / 2, rows

        def shares_gain(state: tuple) -> Array:
            return (state[0] == first) | ((run == jnp.inf) & (state[0] < len(z)) & complete(state[0]))

        at, x, loglik, rows = lax.while_loop(shares_gain, step, (first, x, loglik, rows))
        return Progress(at, slot + 1, run, loglik, x, jnp.where(run == jnp.inf, P, following)[None]), rows, slots

    def goes_on(state: tuple) -> Array:
        return (state[0].at < len(z)) & ((state[0].turns < size) | (wanted is None))

    rows = slots = ()
    if wanted is filtered:
        rows, slots = _empty(len(z), (2 * n + m + 1,)), _empty(size, (n, n), (n, n))
    elif wanted:
        rows, slots = _empty(len(z), (n + m + 2,)), _empty(size, (n, n), (m, n + m))
    return _loop(goes_on, turn, Progress.unpacked(packed, n), rows, slots)


def _backward(n: int, wanted: Any, matrices: Array, packed: Array, z: Array, first: Array, *passed: Array) -> tuple:
    """Smooth from the packed progress's `at` back to the sample `first`. `passed` is the filter's rows and slots."""
    system, (filter_rows, covariances, responses) = _system(matrices, n), passed
    m, H, columns = len(system.H), system.H, system.theta[:, :n]

    def turn(state: tuple) -> tuple:
        (last, slot, run, loglik, r, (later_W, later_P)), rows, slots = state
        source = _row(filter_rows, last - 1)[-1].astype(int)
        P, (Kt, weight) = _row(covariances, source), jnp.hsplit(_row(responses, source), [n])
        A = _A(system, Kt)
        carried = product(later_W, A)
        W = symmetric_sum(product(H.T, product(weight, H)), (A.T, carried))
        run = lengthened(run, later_W, W, 0.0, lambda: A)
        if wanted is filled:
            missing = jnp.isnan(_row(z, last - 1)[:m])
            cov = symmetric(unexplained(system, P, Kt.T, weight, later_W)[0])
            slots = _put(slots, slot, jnp.where(missing[:, None] & missing, cov, 0.0))
        else:
            slots = _put(slots, slot, symmetric_sum(P, taken=(P, W, P)), product(A - product(later_P, carried), P))

        def step(state: tuple) -> tuple:
            k, r, _, rows = state
            x, weighted, repeated, _ = jnp.split(_row(filter_rows, k - 1), [n, n + m, n + m + 1])
            slopes = jnp.concatenate([r, weighted - Kt @ r])  # of the log-likelihood, in this sample's noises
            r = slopes @ columns
            mean = x + r @ P
            if wanted is filled:
                y, u = jnp.split(_row(z, k - 1), [m])
                mean = jnp.where(missing, H @ mean + system.D @ u + slopes @ system.noise[:, n:], y)
            return k - 1, r, repeated[0] > 0, _put(rows, k - 1, jnp.hstack([mean, slot]))

        def shares_gain(state: tuple) -> Array:
            return (state[0] == last) | ((run == jnp.inf) & (state[0] > first) & state[2])

        at, r, repeated, rows = lax.while_loop(shares_gain, step, (last, r, False, rows))
        return Progress(at, slot + 1, jnp.where(repeated, run, 0), loglik, r, jnp.stack([W, P])), rows, slots

    def goes_on(state: tuple) -> Array:
        return (state[0].at > first) & (state[0].turns < len(covariances))

    width, shapes = (m, [(m, m)]) if wanted is filled else (n, [(n, n)] * 2)
    rows, slots = _empty(len(z), (width + 1,)), _empty(len(covariances), *shapes)
    return _loop(goes_on, turn, Progress.unpacked(packed, n), rows, slots)


def _loop(goes_on: Callable, turn: Callable, start: Progress, rows: tuple, slots: tuple) -> tuple:
    start = start._replace(at=start.at.astype(int), turns=0)
    progress, rows, slots = lax.while_loop(goes_on, turn, (start, rows, slots))
    return progress.packed(jnp), *rows, *slots


def _A(system: System, Kt: Array) -> Array:
    return system.F - product(Kt.T, system.H)


def _empty(size: int, *shapes: tuple[int, ...]) -> tuple[Array, ...]:
    return tuple(jnp.zeros((size, *shape)) for shape in shapes)


def _row(stack: Array, k: Array) -> Array:
    return lax.dynamic_index_in_dim(stack, k, keepdims=False, allow_negative_indices=False)


def _put(stacks: tuple[Array, ...], k: Array, *values: Array) -> tuple[Array, ...]:
    return tuple(
        lax.dynamic_update_index_in_dim(stack, value, k, 0, allow_negative_indices=False)
        for stack, value in zip(stacks, values, strict=True)
    )
