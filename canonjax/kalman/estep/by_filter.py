"""The E-step by the steady filter and smoother, run over complete records of any length.

The filter need not forget. But P0 must be no less than the steady P: taking variance away again can cancel every digit.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from canonjax.arrays import Array
from canonjax.kalman.estep.cut import Cut
from canonjax.kalman.estep.expectation import (
    Expectation,
    of_all_records,
    steady_widening,
    through_the_start,
    with_steady_gain,
)
from canonjax.kalman.estep.power_sums import Gatherer
from canonjax.kalman.estep.spans import Halving, Span
from canonjax.kalman.first_state import widen
from canonjax.kalman.kernel import kernel, row
from canonjax.kalman.riccati import steady_gain
from canonjax.kalman.system import Gain, System
from canonjax.linalg import long_recurrence, mm, mv, sandwich


def expect_from_filter(system: System, data: Cut, informed: bool = False) -> Expectation:
    (m, n), H, gain, records = system.H.shape, system.H, steady_gain(system), len(data.lengths)
    gatherer = Gatherer(gain.A, data, n + data.z.shape[-1], informed)

    def first_state(r: Array, length: Array) -> tuple:
        spans = Halving.of(Span(gain.A, sandwich(H.T, gain.weight)), length, data.bits, len(data.z) * data.size)
        first = widen(r[None], spans.W, steady_widening(system, gain))
        return spans.uncertainty(first.cov), first, first.slope

    def add(kept: tuple, means: Array, counts: Array) -> tuple:
        sums = kept[0] + jnp.tensordot(means[..., :n], means, ((0, 1), (0, 1)))
        return sums, gatherer.with_earlier(kept[1], means[..., n:], counts)

    x0 = jnp.broadcast_to(system.x0, (records, n))
    r, _ = _there_and_back(system, gain, data, x0, lambda *_: None, None)
    uncertainty, first, slope = jax.vmap(first_state)(r, data.lengths)
    blank = jnp.zeros((n, n + gatherer.q)), gatherer.blank(records)
    _, (with_r, gathered) = _there_and_back(system, gain, data, x0 + first.shift[:, 0], add, blank)

    signals, slope = gatherer.finished(gathered), slope.sum(0)
    uncertainty = uncertainty.sum(0).at[:n, :n].add(through_the_start(system, gain, slope))
    response = jnp.vstack([jnp.eye(n + gatherer.q - m, 2 * n), jnp.pad(-H, ((0, 0), (n, 0)))])
    sums = jnp.block([[with_r], [with_r[:, n:].T, signals.square]]) + sandwich(response, uncertainty)
    return with_steady_gain(system, gain, signals, signals.square, sums, of_all_records(first), slope)


def _there_and_back(system: System, gain: Gain, data: Cut, x0: Array, take: Callable, kept: Any) -> tuple[Array, Any]:
    """The first states' adjoints, and what `take(kept, rows [r, x, u, e], counts)` has kept of the pieces."""
    H, A, pull = system.H, gain.A, mm(system.H.T, gain.weight)
    steps = jax.vmap(long_recurrence, (None, 0, 0))
    steps = steps if data.is_whole else kernel(steps, len(A), 0)

    def filtered(z: Array, x: Array) -> tuple[Array, Array, Array]:
        u = z[..., len(H) :]
        target = z[..., : len(H)] - u @ system.D.T
        drive = u @ system.B.T + target @ gain.K.T
        x = steps(A, x, drive)
        return x, target, mv(A, x[:, -1]) + drive[:, -1]

    def smoothed(z: Array, counts: Array, x: Array, target: Array, r: Array) -> tuple[Array, Array]:
        x = jnp.where((jnp.arange(data.size) < counts[:, None])[..., None], x, 0.0)
        e = target - x @ H.T
        r = steps(A.T, r, (e @ pull.T)[:, ::-1])[:, ::-1]
        return r[:, 0] @ A + e[:, 0] @ pull.T, jnp.dstack([r, x, z[..., len(H) :], e])

    def there(piece: Array, firsts: Array) -> Array:
        return firsts.at[piece + 1].set(filtered(row(data.z, piece), row(firsts, piece))[2])

    def back(turn: Array, later: tuple[Array, Any]) -> tuple[Array, Any]:
        piece = data.used - 1 - turn
        z, counts = row(data.z, piece), data.counts(piece)
        x, target, _ = filtered(z, row(firsts, piece))
        r, rows = smoothed(z, counts, x, target, later[0])
        return r, take(later[1], rows, counts)

    firsts = lax.fori_loop(0, data.used - 1, there, jnp.zeros((len(data.z), *x0.shape)).at[0].set(x0))
    return lax.fori_loop(0, data.used, back, (jnp.zeros_like(x0), kept))
