"""Sums of the predictor's signals s, weighted by the powers of its A: all that the information needs of the records."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from canonjax.arrays import Array
from canonjax.kalman.estep.cut import Cut
from canonjax.kalman.kernel import row
from canonjax.kalman.lags import LagSums, Padded
from canonjax.linalg import mm, persistence, powers, symmetric

_SHORTEST_BLOCK = 64  # samples; a larger model's are longer, as joining two costs n times what a sample does
_LINGERING = 0.9  # the most `persistence` over a whole record


class PowerSums(NamedTuple):
    A: Array  # see `settling`
    samples: Array
    square: Array  # of s[k] s[k]'
    lagged: Array = None  # (n, q, n, q): of the Kronecker product of A^d and s[k + d + 1] s[k]'
    head: Array = None  # (records, q, n, n): of s[d] A^d
    tail: Array = None  # the same, with d counted from each record's end


def power_sums(A: Array, signals: LagSums | PowerSums) -> PowerSums:
    """Lag sums give them as far as their lags go. The routes along whole records have gathered them exactly."""
    if isinstance(signals, PowerSums):
        return signals
    A = settling(A, signals)
    A_powers = powers(A, signals.head.shape[1])
    head, tail = (jnp.tensordot(end, A_powers, (1, 0)) for end in (signals.head, signals.tail))
    return PowerSums(A, signals.samples, symmetric(signals.sums[0]), _lagged(A_powers, signals.sums[1:]), head, tail)


def settling(A: Array, signals: LagSums | PowerSums) -> Array:
    """A, shrunk just enough that its sums converge, and that the lags hold them if the record is longer."""
    if isinstance(signals, PowerSums):
        return signals.A
    records, lags, _ = signals.head.shape
    return _shrunk(A, lags, jnp.where(lags < signals.samples / records, 1e-9, _LINGERING))


def sums_of_whole(A: Array, signals: Padded, informed: bool) -> PowerSums:
    cut = Cut.of(signals)
    gatherer = Gatherer(A, cut, cut.z.shape[-1], informed)

    def step(later: Gathered, piece: Array) -> tuple[Gathered, None]:
        return gatherer.with_earlier(later, row(cut.z, piece), cut.counts(piece)), None

    return gatherer.finished(lax.scan(step, gatherer.blank(len(cut.lengths)), jnp.arange(len(cut.z)), reverse=True)[0])


class Ends(NamedTuple):
    """Of each record, from some block on."""

    head: Array
    tail: Array
    power: Array  # A to the number of these samples


class Gathered(NamedTuple):
    square: Array
    spectrum: Array = None  # of the lag sums within the blocks: its symmetric real part plus its imaginary one
    across: Array = None  # what pairs of samples in different blocks add to `lagged`
    ends: Any = None


class Gatherer:
    """Takes the signals' pieces from the last to the first, and keeps nothing that grows with their number.

    A piece is split in blocks. A pair of samples in different blocks joins one's tail to the later ones' head.
    Unless `informed`, only the square is gathered, and no information matrix can follow.
    """

    def __init__(self, A: Array, data: Cut, signals: int, informed: bool) -> None:
        self.samples, self.q, self.informed = data.samples, signals, informed
        self.block = min(max(4 << len(A).bit_length(), _SHORTEST_BLOCK), data.size)
        self.A = _shrunk(lax.stop_gradient(A), data.lengths.max(), _LINGERING)
        self.powers = powers(self.A, self.block + 1)
        self.rising = self.powers[:-1]
        self.falling = self.rising[::-1]

    def blank(self, records: int) -> Gathered:
        q, n = self.q, len(self.A)
        if not self.informed:
            return Gathered(jnp.zeros((q, q)))
        end = jnp.zeros((records, q, n, n))
        ends = Ends(end, end, jnp.broadcast_to(jnp.eye(n), (records, n, n)))
        return Gathered(jnp.zeros((q, q)), jnp.zeros((self.block + 1, q, q)), jnp.zeros((q, n, q, n)), ends)

    def with_earlier(self, later: Gathered, s: Array, counts: Array) -> Gathered:
        """`s` is (records, size, q), and zero past each record's count of samples."""
        (records, size, q), block = s.shape, self.block
        square = later.square + jnp.tensordot(s, s, ((0, 1), (0, 1)))
        if not self.informed:
            return Gathered(square)
        s = jnp.pad(s, ((0, 0), (0, -size % block), (0, 0)))
        s = s.reshape(records, -1, block, q).transpose(1, 0, 3, 2)
        counts = jnp.clip(counts - block * jnp.arange(len(s))[:, None], 0, block)

        flush = jax.vmap(jax.vmap(lambda own, count: lax.dynamic_slice_in_dim(own, count, block, 1)))
        heads = jnp.tensordot(s, self.rising, 1)
        tails = jnp.tensordot(flush(jnp.pad(s, [(0, 0)] * 3 + [(block, 0)]), counts), self.falling, 1)
        ends, later_heads = lax.scan(self._joined, later.ends, Ends(heads, tails, self.powers[counts]), reverse=True)
        across = later.across + jnp.einsum("craik,crbkj->aibj", later_heads, tails)

        spectra = jnp.fft.rfft(s, 2 * block).reshape(-1, q, block + 1).transpose(2, 0, 1)
        real, imag = spectra.real, spectra.imag
        spectrum = later.spectrum + jnp.hstack([real + imag, imag - real]).mT @ jnp.hstack([real, imag])
        return Gathered(square, spectrum, across, ends)

    def _joined(self, later: Ends, own: Ends) -> tuple[Ends, Array]:
        head, tail = own.head + mm(later.head, own.power[:, None]), later.tail + mm(own.tail, later.power[:, None])
        return Ends(head, tail, mm(own.power, later.power)), later.head

    def finished(self, sums: Gathered) -> PowerSums:
        found = PowerSums(self.A, self.samples, symmetric(sums.square))
        if not self.informed:
            return found
        real = symmetric(sums.spectrum)
        within = jnp.fft.irfft(lax.complex(real, sums.spectrum - real), axis=0)[1 : self.block + 1]
        lagged = _lagged(self.rising, within) + sums.across.transpose(1, 0, 3, 2)
        return found._replace(lagged=lagged, head=sums.ends.head, tail=sums.ends.tail)


def _lagged(A_powers: Array, sums: Array) -> Array:
    return jnp.tensordot(A_powers, sums, (0, 0)).transpose(0, 2, 1, 3)


def _shrunk(A: Array, lags: Array, allowed: Array) -> Array:
    return A * jnp.minimum(1.0, (allowed / (persistence(power(A, lags)) + 1e-300)) ** (0.5 / lags))


def power(A: Array, exponent: Array) -> Array:
    def square(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        left, base, result = state
        return left // 2, mm(base, base), jnp.where(left % 2 == 1, mm(result, base), result)

    return lax.while_loop(lambda state: state[0] > 0, square, (jnp.asarray(exponent, int), A, jnp.eye(len(A))))[2]
