"""A record compressed to what a steady-state filter can see of it: its lag sums and its two ends."""

from typing import NamedTuple

import numpy as np

from canonjax.arrays import Array, namespace

# Samples transformed at once, which keeps memory free of the record's length.
_PIECE = 1 << 16
# Tuning: matrix products beat the FFT up to this many lags times channels, on rows of about this many numbers.
_MOST_BY_PRODUCTS = 192
_ROW = 24
_SHORT = 500


class LagSums(NamedTuple):
    """Of one or several records z of p channels, to L lags. Records count as zero outside their span."""

    sums: Array  # (L + 1, p, p): sums[d] is the sum of z[k + d] z[k]' over all records
    head: Array  # (records, L, p): the first samples
    tail: Array  # (records, L, p): the last samples, latest first
    samples: Array  # the records' total length


class Padded(NamedTuple):
    """Whole records, filled with zeros to one length."""

    z: Array  # (records, N, p)
    lengths: Array  # (records,)
    seen: Array | None = None  # (records, N, m), where there are gaps

    @property
    def samples(self) -> Array:
        return self.lengths.sum().astype(float)

    @property
    def inside(self) -> Array:
        return np.arange(self.z.shape[1]) < self.lengths[:, None]

    def backwards(self) -> Array:
        """z with each record's samples latest first."""
        rows = (self.lengths[:, None] - 1 - np.arange(self.z.shape[1]))[..., None]
        return namespace(self).take_along_axis(self.z, rows.clip(0), axis=1) * (rows >= 0)


def lag_sums(z: Array, lags: int) -> Array:
    """The sums of z[k + d] z[k]' for d = 0..lags, from records z of shape (records, N, p), by blockwise FFT."""
    xp = namespace(z)
    records, N, p = z.shape
    block = min(lags, N)
    blocks = -(-N // block)
    channels = xp.pad(z.mT, ((0, 0), (0, 0), (0, blocks * block - N))).reshape(records, p, blocks, block)
    # (frequency, channel, record, block)
    spectra = xp.fft.rfft(channels, 2 * block).transpose(3, 1, 0, 2)
    ahead = spectra
    if blocks > 1:
        # A lag reaches into the next block; its delay of half a transform alternates the signs.
        following = xp.pad(spectra[..., 1:], ((0, 0), (0, 0), (0, 0), (0, 1)))
        ahead = spectra + (1 - 2.0 * (np.arange(block + 1) % 2))[:, None, None, None] * following
    cross = ahead.reshape(block + 1, p, -1) @ spectra.reshape(block + 1, p, -1).conj().mT
    sums = xp.fft.irfft(cross, 2 * block, axis=0)[: block + (blocks > 1)]
    return xp.pad(sums, ((0, lags + 1 - len(sums)), (0, 0), (0, 0)))


def compress(records: list[np.ndarray], lags: int) -> LagSums:
    """Compress records of shape (N_i, p), without gaps."""
    p = records[0].shape[1]
    sums = np.zeros((lags + 1, p, p))
    head, tail = np.zeros((2, len(records), lags, p))
    piece = max(_PIECE // max(1, p // 8), 8 * lags)
    for i, z in enumerate(records):
        head[i, : len(z)], tail[i, : len(z)] = z[:lags], z[::-1][:lags]
        for first in range(0, len(z), piece):
            _add_lag_sums(sums, z[first : first + piece + lags])
            if first + piece < len(z):  # the overlap is counted again by the next piece
                _add_lag_sums(sums, z[first + piece : first + piece + lags], sign=-1)
    return LagSums(sums, head, tail, np.float64(sum(map(len, records))))


def _add_lag_sums(sums: np.ndarray, z: np.ndarray, sign: int = 1) -> None:
    """Add the lag sums of one piece, by the quickest way. A constant last channel needs no products."""
    sums = sums[: len(z)]
    lags, level = len(sums) - 1, z[0, -1]
    if z.shape[1] > 1 and len(z) > _SHORT and (z[:, -1] == level).all():
        total = np.ones(len(z)) @ z
        sums[0, -1] += sign * level * total
        sums[0, :-1, -1] += sign * level * total[:-1]
        sums[1:, -1] += sign * level * (total - z[::-1][:lags].cumsum(0))
        sums[1:, :-1, -1] += sign * level * (total - z[:lags].cumsum(0))[:, :-1]
        sums, z = sums[:, :-1, :-1], z[:, :-1]
    few_lags = lags <= 32 or lags * z.shape[1] <= _MOST_BY_PRODUCTS
    sums += sign * (_lag_sums_by_products(z, lags) if few_lags else lag_sums(z[None], lags))


def _lag_sums_by_products(z: np.ndarray, lags: int) -> np.ndarray:
    """Short blocks of samples become rows, so that a few matrix products hold every lag."""
    N, p = z.shape
    block = max(1, min(_ROW // p, lags))
    blocks, shifts = -(-N // block), -(-lags // block) + 1
    padded = np.zeros(((blocks + shifts) * block, p))
    np.positive(z.T, out=padded[:N].T, order="C" if p < 8 else "K")  # a copy that runs along the long axis
    rows = padded.reshape(-1, block * p)
    products = np.lib.stride_tricks.sliding_window_view(rows, blocks, axis=0)[:shifts] @ rows[:blocks]
    position = np.arange(block)
    return products.reshape(-1, p, block, p)[np.arange(lags + 1)[:, None] + position, :, position].sum(1)
