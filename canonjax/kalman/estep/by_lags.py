"""The E-step from the records' lag sums, at a cost free of their length."""

from typing import NamedTuple

import jax.numpy as jnp

from canonjax.arrays import Array
from canonjax.kalman.estep.expectation import Expectation, steady_widening, with_steady_gain
from canonjax.kalman.estep.strides import Strides, backwards
from canonjax.kalman.first_state import FirstState, widen
from canonjax.kalman.lags import LagSums
from canonjax.kalman.riccati import steady_gain
from canonjax.kalman.system import Gain, System
from canonjax.linalg import mm, persistence, recurrence, sandwich, stein, symmetric


def expect_from_lags(system: System, data: LagSums, guess: Array | None = None) -> Expectation:
    """Exact while `truncation` and `rounding` are small."""
    predictor = _steady_predictor(system, data.head, guess)
    at_lag_0, signals = _filter_lag_sums(system, predictor, data)
    energy = jnp.diagonal(data.sums[0])
    sensitivity = jnp.diagonal(sandwich(predictor.output.T, predictor.gain.weight))
    sensitivity += jnp.diagonal(sandwich(predictor.drive.T, predictor.W))
    states = jnp.diagonal(predictor.W) @ jnp.abs(jnp.diagonal(at_lag_0.square)[: system.order])
    rounding = 2e-16 * (energy @ sensitivity + states)
    if system.P0 is not None:  # one that is narrower than the steady P magnifies every error by this matrix
        magnified = jnp.eye(system.order) - mm(predictor.first.W, steady_widening(system, predictor.gain))
        rounding += 1e-14 * jnp.abs(jnp.sum(magnified * magnified.T))
    return _from_signals(system, predictor, at_lag_0, signals, rounding)


class _Predictor(NamedTuple):
    """x[k+1] = A x[k] + drive z[k] and e[k] = output z[k] - H x[k], from each record's smoothed x0."""

    gain: Gain
    drive: Array
    output: Array
    W: Array
    evidence: Array  # what a sample of z adds to the adjoint, beside what it adds through the state
    first: FirstState
    x0: Array
    strides: Strides  # of A'
    folded_head: Array  # the first samples' evidence, summed across the strides


class _Sums(NamedTuple):
    """Over the records, for the signals s = [x; u; e] and the smoother's adjoint r."""

    square: Array  # of s s'
    r_signals: Array  # of r s'


def _steady_predictor(system: System, head: Array, guess: Array | None) -> _Predictor:
    lags, H = head.shape[1], system.H
    gain = steady_gain(system, guess, None if guess is None else lags // 2)
    drive = jnp.hstack([gain.K, system.B - mm(gain.K, system.D)])
    output = jnp.hstack([jnp.eye(len(H)), -system.D])
    pull = mm(H.T, gain.weight)
    W = symmetric(stein(gain.A.T, mm(pull, H), lags // 2))
    evidence = mm(pull, output) - mm(gain.A.T, W, drive)
    strides = Strides.of(gain.A.T, lags)
    folded_head = strides.across(evidence, head.transpose(1, 2, 0))
    r0 = strides.total(folded_head).T - system.x0 @ W
    first = widen(r0, W, steady_widening(system, gain))
    return _Predictor(gain, drive, output, W, evidence, first, system.x0 + first.shift, strides, folded_head)


def _filter_lag_sums(system: System, predictor: _Predictor, data: LagSums) -> tuple[_Sums, LagSums]:
    """The sums of the signals [x; u; e] from those of z. They obey the predictor's own recursion, along the lags.

    Only the information matrix needs the second result, and without that XLA skips the steps lag by lag.
    """
    A, drive, x0, W = predictor.gain.A, predictor.drive, predictor.x0, predictor.W
    (lags, p), (m, n) = data.head.shape[1:], system.H.shape
    head, tail = data.head.swapaxes(0, 1), data.tail.swapaxes(0, 1)

    def signals_of(x: Array, z: Array) -> Array:
        errors = z[..., :m] - mm(x, system.H.T) - mm(z[..., m:], system.D.T)
        return jnp.concatenate([x, z[..., m:], errors], axis=-1)

    # Down the lags, a stride at a time: the sums of z[k+d] x[k]', and in further rows each record's last states.
    strides, later = predictor.strides, data.sums[1:]
    pushes = jnp.hstack([strides.within(later, drive.T) + strides.within(head.mT, x0), strides.within(tail, drive.T)])
    states = backwards(strides.leap.T, jnp.zeros(pushes.shape[1:]), pushes)
    zx, after_end = states[0, :p], states[0, p:]

    cross = mm(drive, zx, A.T)
    ends = x0.T @ x0 - after_end.T @ after_end
    xx = symmetric(stein(A, ends + cross + cross.T + sandwich(drive, data.sums[0]), lags // 2))
    x_signals, z_signals = signals_of(xx, zx.T), signals_of(zx, data.sums[0])

    # The adjoint is r[k] = b[k] - W x[k+1], where b[k-1] = A' b[k] + evidence z[k] and b is W x at each record's end.
    # Summed across the strides, the lags become one stride's, with the same recursion along them.
    at_ends = mm(W, after_end.T)
    folded = strides.across(predictor.evidence, later) + strides.across(at_ends, tail)
    (beyond,) = strides.across(jnp.hstack([predictor.evidence, at_ends]), states[1:])
    states = backwards(A, beyond, (mm(folded, drive.T) + mm(predictor.folded_head, x0))[1:])
    b_signals = signals_of(strides.total(states), strides.total(folded))
    r_signals = b_signals - mm(W, mm(A, x_signals) + mm(drive, z_signals))
    at_lag_0 = _Sums(symmetric(signals_of(x_signals.T, z_signals.T)), r_signals)

    # Down each lag, and up again: the sums of signals[k] x[k+d]', and in further rows each record's first states.
    pushes = jnp.hstack([mm(later, drive.T) + mm(head.mT, x0), mm(tail, drive.T)])
    states = backwards(A, jnp.zeros(pushes.shape[1:]), pushes[1:])
    last = signals_of(states[:, p:], tail)
    z_signals = jnp.concatenate([z_signals[None], signals_of(states[:, :p], later)])
    pushes = jnp.concatenate([mm(z_signals[:-1].mT, drive.T) - mm(last.mT, after_end), mm(head, drive.T)], axis=1)
    states = recurrence(A, jnp.vstack([x_signals.T, x0]), pushes)
    sums = signals_of(states[:, : n + p], z_signals.mT).mT
    early = signals_of(states[:-1, n + p :], head)
    return at_lag_0, LagSums(sums, early.swapaxes(0, 1), last.swapaxes(0, 1), data.samples)


def _from_signals(
    system: System, predictor: _Predictor, at_lag_0: _Sums, signals: LagSums, rounding: Array
) -> Expectation:
    """The smoother's sums in closed form, given that the predictor forgets within the lags."""
    gain, W, first, H = predictor.gain, predictor.W, predictor.first, system.H
    (m, n), (records, lags, q), N = H.shape, signals.head.shape, signals.samples
    A, pull, (square, r_signals) = gain.A, mm(H.T, gain.weight), at_lag_0

    cross = mm(A.T, r_signals[:, -m:], pull.T)
    ends = records * (W - first.W) if system.P0 is None else records * W - first.r.T @ first.r
    rr = stein(A.T, cross + cross.T + sandwich(pull, square[-m:, -m:]) + ends, lags // 2) - N * W
    sums = jnp.block([[rr, r_signals], [r_signals.T, square]])
    if system.P0 is not None or system.widening is not None:
        response = jnp.vstack([-mm(W, A), jnp.eye(n), jnp.zeros((q - n - m, n)), -H])
        sums += sandwich(response, stein(A, records * first.cov, lags // 2))
    expected = with_steady_gain(system, gain, signals, square, sums, first, first.slope)

    long, short = divmod(lags // 2, len(predictor.strides.short))
    half = mm(predictor.strides.long[long], predictor.strides.short[short]).T
    memory = jnp.abs(jnp.sum(sandwich(half.T, W) * (square[:n, :n] / N + gain.P + first.cov)))
    return expected._replace(truncation=memory + persistence(half), rounding=rounding)
