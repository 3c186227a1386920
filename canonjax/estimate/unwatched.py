"""Moves of a channel that an output misses, as when a sensor is off during a shutdown."""

from collections.abc import Sequence

import numpy as np

_MOST_EXCESS = 8  # of a channel's mean square, over that in the rows where an output is measured


def unwatched_channels(ys: Sequence[np.ndarray], us: Sequence[np.ndarray]) -> np.ndarray:
    """For each output and then each input, whether it moves far more in some output's gaps than outside them."""
    z = np.hstack([np.concatenate(list(ys)), np.concatenate(list(us))])
    seen = ~np.isnan(z)
    total, measured = np.maximum(seen.sum(0), 1), seen[:, : ys[0].shape[1]].T.astype(float)
    z = np.where(seen, z - np.sum(z, 0, where=seen) / total, 0.0)
    counts = measured @ seen
    mean, square = (measured @ part / np.maximum(counts, 1) for part in (z, z**2))
    return (((z**2).sum(0) / total + mean**2 > _MOST_EXCESS * (square - mean**2)) & (counts > 1)).any(0)
