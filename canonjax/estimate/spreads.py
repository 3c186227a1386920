"""The means and spreads of records' channels, in memory that does not follow their length."""

from collections.abc import Iterator, Sequence

import numpy as np

PIECE = 1 << 14  # samples worked on at once


def mean_and_spread(records: Sequence[np.ndarray], centred: bool) -> tuple[np.ndarray, np.ndarray]:
    """Each channel's mean (or zero) and its root mean square about that, over the values that are not missing."""
    if not records[0].shape[1]:
        return np.zeros(0), np.ones(0)
    counts, means, squares = np.array([_moments(piece) for piece in pieces_of(records)]).swapaxes(0, 1)
    total = np.maximum(counts.sum(0), 1)
    mean = (counts * means).sum(0) / total if centred else np.zeros(len(total))
    return mean, np.sqrt((squares + counts * (means - mean) ** 2).sum(0) / total)


def pieces_of(records: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
    return (record[first : first + PIECE] for record in records for first in range(0, len(record), PIECE))


def _moments(piece: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each channel's count, mean and sum of squared deviations."""
    channels = np.array(piece.T, order="C")
    count, mean = np.full(len(channels), len(piece)), channels.sum(1) / len(piece)
    if np.isnan(mean).any():
        seen = ~np.isnan(channels)
        count = seen.sum(1)
        mean = np.where(seen, channels, 0).sum(1) / np.maximum(count, 1)
        channels = np.where(seen, channels, mean[:, None])
    channels -= mean[:, None]
    return count, mean, np.vecdot(channels, channels)
