"""A record compressed to what a steady-state filter can see of it: its lag sums and its two ends."""

from typing import NamedTuple

import numpy as np

from canonjax.arrays import Array, namespace

# Samples transformed at once, which keeps memory free of the record's length.
_PIECE = 1 << 16


class LagSums(NamedTuple):
    """Of one or several records z of p channels, to L lags. Records count as zero outside their span."""

    sums: Array  # (L + 1, p, p): sums[d] is the sum of z[k + d] z[k]' over all records
    head: Array  # (records, L, p): the first samples
    tail: Array  # (records, L, p): the last samples, latest first
    samples: Array  # the records' total length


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
            sums += lag_sums(z[None, first : first + piece + lags], lags)
            if first + piece < len(z):  # the overlap is counted again by the next piece
                sums -= lag_sums(z[None, first + piece : first + piece + lags], lags)
    return LagSums(sums, head, tail, np.float64(sum(map(len, records))))
