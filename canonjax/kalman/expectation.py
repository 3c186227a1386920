"""The E-step: the log-likelihood, its exact score and the states' second moments, by three routes.

All three come from the expected sum of g g' for g = [s; x; u], where the smoothed noise [w; v] is `noise @ s`.
Data are z = [y, u].
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from canonjax.arrays import Array
from canonjax.kalman.first_state import FirstState, widen
from canonjax.kalman.lags import LagSums, lag_sums
from canonjax.kalman.riccati import steady_gain
from canonjax.kalman.scan import Sweep, sweep
from canonjax.kalman.strides import Strides, backwards
from canonjax.kalman.system import Gain, System, innovation_covariance
from canonjax.linalg import mm, persistence, recurrence, sandwich, stein, symmetric


class Padded(NamedTuple):
    """Records filled with zeros to one length."""

    z: Array  # (records, N, m + r)
    lengths: Array  # (records,)
    seen: Array | None  # (records, N, m), or None without gaps


class Expectation(NamedTuple):
    loglik: Array
    score: System  # the log-likelihood's slope in each array of the system
    second_moment: Array  # the expected sum of [x; u] [x; u]'
    steady: Gain
    signals: LagSums  # of [predicted x; u; e], from which the information matrix follows
    first: FirstState
    truncation: Array  # the share of the filter's memory that the lags missed
    rounding: Array  # about how many nats cancellation has cost


def expect_from_lags(system: System, data: LagSums, guess: Array | None = None) -> Expectation:
    """At a cost free of the records' length. Exact while `truncation` and `rounding` are small."""
    predictor = _steady_predictor(system, data.head, guess)
    at_lag_0, signals = _filter_lag_sums(system, predictor, data)
    energy = jnp.diagonal(data.sums[0])
    sensitivity = jnp.diagonal(sandwich(predictor.output.T, predictor.gain.weight))
    sensitivity += jnp.diagonal(sandwich(predictor.drive.T, predictor.W))
    states = jnp.diagonal(predictor.W) @ jnp.abs(jnp.diagonal(at_lag_0.square)[: system.order])
    return _from_signals(system, predictor, at_lag_0, signals, 2e-16 * (energy @ sensitivity + states))


def expect_from_filter(system: System, data: Padded, lags: int, guess: Array | None = None) -> Expectation:
    """The steady filter run over complete records, for data so predictable that their own lag sums cancel."""
    m = len(system.H)
    predictor = _steady_predictor(system, data.z[:, :lags], guess)
    x = recurrence(predictor.gain.A, predictor.x0, jnp.swapaxes(data.z @ predictor.drive.T, 0, 1))[:-1].swapaxes(0, 1)
    e = data.z @ predictor.output.T - x @ system.H.T
    signals = jnp.where(_inside(data)[..., None], jnp.concatenate([x, data.z[..., m:], e], axis=-1), 0.0)
    summary = _summarise(signals, data.lengths, lags)
    strides = predictor.strides
    r_signals = strides.total(strides.across(mm(system.H.T, predictor.gain.weight), summary.sums[1:, -m:]))
    return _from_signals(system, predictor, _Sums(symmetric(summary.sums[0]), r_signals), summary, jnp.zeros(()))


def expect_from_scan(system: System, data: Padded, lags: int) -> Expectation:
    """The time-varying filter and smoother: exact for any system, any length and any gaps."""
    m = len(system.H)
    steady = steady_gain(system)
    P0 = steady.P if system.P0 is None else system.P0

    def one_record(z: Array, seen: Array, inside: Array) -> tuple:
        u = z[:, m:]
        swept = sweep(system, P0, z[:, :m], u, seen, inside)
        signals = jnp.concatenate([swept.x, u, swept.e], axis=-1)
        return swept.loglik, _swept_moments(system, swept, u, inside), swept.first, swept.first.slope, signals

    shared = data.seen is None
    seen = jnp.ones((data.z.shape[1], m), bool) if shared else data.seen
    loglik, moments, first, slope, signals = jax.vmap(one_record, (0, None if shared else 0, 0))(
        data.z, seen, _inside(data)
    )
    moments, slope = moments.sum(0), slope.sum(0)
    if system.P0 is None:
        through_P = _state_columns(steady, system.B.shape[1])
        moments += sandwich(through_P, stein(steady.A.T * (1 - 1e-15), 2 * slope))
    shift, cov, r, W, cost, logdet = first
    first = FirstState(shift[:, 0], cov.mean(0), r[:, 0], W.mean(0), cost.sum(), logdet.sum())
    score, second_moment = _read_moments(system, moments, first.r.sum(0), slope)
    summary = _summarise(signals, data.lengths, lags)
    return Expectation(loglik.sum(), score, second_moment, steady, summary, first, jnp.zeros(()), jnp.zeros(()))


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
    widening = system.widening
    if system.P0 is not None:
        widening = system.P0 - gain.P + (0.0 if widening is None else widening)
    first = widen(r0, W, widening)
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
    loglik = -(N * (m * jnp.log(2 * jnp.pi) + gain.logdet) + jnp.sum(gain.weight * square[-m:, -m:]) + first.cost) / 2

    # Expected sums for [r; x; u; e], in which r and e count with minus their covariances.
    cross = mm(A.T, r_signals[:, -m:], pull.T)
    ends = records * (W - first.W) if system.P0 is None else records * W - first.r.T @ first.r
    rr = stein(A.T, cross + cross.T + sandwich(pull, square[-m:, -m:]) + ends, lags // 2) - N * W
    expected = square.at[-m:, -m:].add(-N * innovation_covariance(system, gain.P))
    sums = jnp.block([[rr, r_signals], [r_signals.T, expected]])
    if system.P0 is not None or system.widening is not None:
        response = jnp.vstack([-mm(W, A), jnp.eye(n), jnp.zeros((q - n - m, n)), -H])
        sums += sandwich(response, stein(A, records * first.cov, lags // 2))

    unit = jnp.eye(n + q)
    moments = sandwich(_smoothed(system, gain, unit[:n], unit[n : 2 * n], unit[2 * n : -m], unit[-m:]), sums)
    moments = moments.at[n + m : 2 * n + m, n + m : 2 * n + m].add(N * gain.P)
    score, second_moment = _read_moments(system, moments, first.r.sum(0), first.slope)

    long, short = divmod(lags // 2, len(predictor.strides.short))
    half = mm(predictor.strides.long[long], predictor.strides.short[short]).T
    memory = jnp.abs(jnp.sum(sandwich(half.T, W) * (square[:n, :n] / N + gain.P + first.cov)))
    return Expectation(loglik, score, second_moment, gain, signals, first, memory + persistence(half), rounding)


def _smoothed(system: System, gain: Gain, r: Array, x: Array, u: Array, e: Array) -> Array:
    """Columns of g = [s; smoothed x; u] from columns of the adjoint, predicted state, input and innovation."""
    s_output = mm(gain.weight, e) - mm(gain.K.mT, r)
    previous = mm(system.F.T, r) + mm(system.H.T, s_output)
    return jnp.concatenate([r, s_output, x + mm(gain.P, previous), u], axis=-2)


def _state_columns(gain: Gain, inputs: int) -> Array:
    """The slope of g in the adjoint."""
    unit = jnp.broadcast_to(jnp.eye(gain.P.shape[-1]), gain.P.shape)
    none = jnp.zeros((*gain.P.shape[:-2], inputs, gain.P.shape[-1]))
    return jnp.concatenate([unit, -gain.K.mT, mm(gain.P, gain.A.mT), none], axis=-2)


def _swept_moments(system: System, swept: Sweep, u: Array, inside: Array) -> Array:
    """The expected sum of g g' over one record."""
    gains, H = swept.gains, system.H
    m, n = H.shape

    def total(left: Array, right: Array) -> Array:
        return jnp.tensordot(left, right, ((0, 2), (0, 2)))

    means = _smoothed(system, gains, swept.r[..., None], swept.x[..., None], u[..., None], swept.e[..., None])
    through_r = _state_columns(gains, u.shape[1])
    moments = total(means, means) - total(mm(through_r, swept.W), through_r)
    if system.widening is not None:
        moved = jnp.where(inside[:, None, None], swept.response, 0.0)
        adjoint = -mm(swept.W, gains.A, moved)
        columns = _smoothed(system, gains, adjoint, moved, jnp.zeros((*u.shape, n)), -mm(H, moved))
        moments += total(mm(columns, swept.first.cov), columns)

    filter_gain = mm(gains.P, H.T, gains.weight)
    weight, shared, filtered = (
        jnp.tensordot(inside.astype(float), part, 1)
        for part in (gains.weight, filter_gain, gains.P - mm(filter_gain, H, gains.P))
    )
    return moments.at[n : 2 * n + m, n : 2 * n + m].add(jnp.block([[-weight, -shared.T], [-shared, filtered]]))


def _read_moments(system: System, moments: Array, d_x0: Array, d_P0: Array) -> tuple[System, Array]:
    size, moments = len(system.noise), symmetric(moments)
    d_first = (None if part is None else d_P0 for part in (system.P0, system.widening))
    return System(moments[:size, size:], moments[:size, :size] / 2, d_x0, *d_first), moments[size:, size:]


def _inside(data: Padded) -> Array:
    return jnp.arange(data.z.shape[1]) < data.lengths[:, None]


def _summarise(signals: Array, lengths: Array, lags: int) -> LagSums:
    back = (lengths[:, None] - 1 - jnp.arange(lags))[..., None]
    tail = jnp.where(back >= 0, jnp.take_along_axis(signals, jnp.maximum(back, 0), axis=1), 0.0)
    return LagSums(lag_sums(signals, lags), signals[:, :lags], tail, lengths.sum().astype(float))
