"""The E-step by the steady filter and smoother, run over complete records of any length.

The filter need not forget. But P0 must be no less than the steady P: taking variance away again can cancel every digit.
"""

import jax
import jax.numpy as jnp

from canonjax.arrays import Array
from canonjax.kalman.estep.expectation import (
    Expectation,
    of_all_records,
    steady_widening,
    through_the_start,
    with_steady_gain,
)
from canonjax.kalman.estep.spans import Halving, Span
from canonjax.kalman.first_state import widen
from canonjax.kalman.lags import Padded
from canonjax.kalman.riccati import steady_gain
from canonjax.kalman.system import System
from canonjax.linalg import long_recurrence, mm, sandwich


def expect_from_filter(system: System, data: Padded) -> Expectation:
    (m, n), H, gain = system.H.shape, system.H, steady_gain(system)
    pull = mm(H.T, gain.weight)

    def one_record(z: Array, inside: Array, length: Array) -> tuple:
        u = z[:, m:]
        target = z[:, :m] - u @ system.D.T
        drive = u @ system.B.T + target @ gain.K.T

        def passes(x0: Array) -> tuple[Array, Array]:
            """The rows [r, x, u, e], and the first state's adjoint."""
            x = jnp.where(inside[:, None], long_recurrence(gain.A, x0, drive), 0.0)
            e = target - x @ H.T
            r = long_recurrence(gain.A.T, 0 * x0, (e @ pull.T)[::-1])[::-1]
            return jnp.hstack([r, x, u, e]), r[0] @ gain.A + pull @ e[0]

        spans = Halving.of(Span(gain.A, mm(pull, H)), length, len(z))
        first = widen(passes(system.x0)[1][None], spans.W, steady_widening(system, gain))
        return passes(system.x0 + first.shift[0])[0], spans.uncertainty(first.cov), first, first.slope

    means, uncertainty, first, slope = jax.vmap(one_record)(data.z, data.inside, data.lengths)
    sums, slope = jnp.tensordot(means, means, ((0, 1), (0, 1))), slope.sum(0)
    uncertainty = uncertainty.sum(0).at[:n, :n].add(through_the_start(system, gain, slope))
    response = jnp.vstack([jnp.eye(len(sums) - m, 2 * n), jnp.pad(-H, ((0, 0), (n, 0)))])
    signals, square, sums = Padded(means[..., n:], data.lengths), sums[n:, n:], sums + sandwich(response, uncertainty)
    return with_steady_gain(system, gain, signals, square, sums, of_all_records(first), slope)
