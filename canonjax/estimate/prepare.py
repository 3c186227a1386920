"""One problem's records, made ready for estimation: standardised and without gaps."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from canonjax.estimate.gaps import fill_gaps, redraw_gaps
from canonjax.records import driving_inputs

_PIECE = 1 << 14  # samples worked on at once
_MOST_REDRAW_LAGS = 8
_MOST_EXCESS = 8  # of a channel's mean square, over that in the rows where an output is measured
_LONG_GAP = 8  # spacings
_BEGINNING, _FAR = 5, 5  # rows, and standard deviations


class Scaling(NamedTuple):
    """z = [(y - y_mean) / y_scale, (u - u_mean) / u_scale after its delays, constant]."""

    y_mean: np.ndarray
    y_scale: np.ndarray
    u_mean: np.ndarray
    u_scale: np.ndarray
    constant: float  # 1 where offsets are estimated; else 0, as are the means


def standardise(ys: Sequence[np.ndarray], us: Sequence[np.ndarray], offset: bool) -> tuple[list[np.ndarray], Scaling]:
    """Each record as z, of shape (N_i, m + r + 1) and with its gaps filled, and their shared scaling."""
    scaling = scaling_of(ys, us, offset)
    return [scaled(y, u, scaling, ()) for y, u in zip(ys, us, strict=True)], scaling


def scaling_of(ys: Sequence[np.ndarray], us: Sequence[np.ndarray], offset: bool) -> Scaling:
    u_mean, u_scale = _mean_and_scale(us, offset)
    if offset and len(u_mean) and any(np.isnan(y.sum()) for y in ys):
        u_mean = _operating_point(ys, us, u_mean)
    return Scaling(*_mean_and_scale(ys, offset), u_mean, u_scale, float(offset))


def _operating_point(ys: Sequence[np.ndarray], us: Sequence[np.ndarray], mean: np.ndarray) -> np.ndarray:
    """The inputs' mean, unless long gaps hide most of their movement, as in a shutdown.

    The first state's width follows the measured outputs, and could not reach a mean that they never came near. The mean
    outside those gaps then serves, or the level at which the records begin if that lies far from it.
    """
    masks = [~_in_long_gaps(y) for y in ys]
    if all(map(np.all, masks)) or not any(map(np.any, masks)):
        return mean
    usual, spread = _mean_and_spread([u[mask] for u, mask in zip(us, masks, strict=True)], True)
    hidden = _mean_and_spread(us, True)[1] ** 2 + (mean - usual) ** 2 > _MOST_EXCESS * spread**2
    beginnings = (u[np.isnan(y).all(1).argmin() :][:_BEGINNING] for y, u in zip(ys, us, strict=True))
    first = np.median(np.concatenate(list(beginnings)), 0)
    return np.where(hidden, np.where(np.abs(first - usual) > _FAR * spread, first, usual), mean)


def _in_long_gaps(y: np.ndarray) -> np.ndarray:
    """For each row, whether it lies in a gap of some output that is long beside that output's usual spacing."""
    changes = np.zeros(len(y) + 1, np.int32)
    missing = np.isnan(y.T)
    for column in missing[missing.sum(1) >= _LONG_GAP]:
        edges = np.flatnonzero(np.r_[True, ~column, True]) - 1
        spacings = np.diff(edges)
        long = spacings > _LONG_GAP * np.median(spacings)
        changes[edges[:-1][long] + 1] += 1
        changes[edges[1:][long]] -= 1
    return changes[:-1].cumsum() > 0


def unwatched_channels(ys: Sequence[np.ndarray], us: Sequence[np.ndarray]) -> np.ndarray:
    """For each output and then each input, whether it moves far more in some output's gaps than outside them."""
    centre = np.concatenate([_mean_and_scale(records, True)[0] for records in (ys, us)])
    sums = np.zeros((3, ys[0].shape[1] + 1, len(centre)))  # over each output's measured rows, and last over all
    for y, u in zip(_pieces(ys), _pieces(us), strict=True):
        z = np.hstack([y, u]) - centre
        seen, z = ~np.isnan(z), np.nan_to_num(z)
        sums += np.vstack([~np.isnan(y.T), np.ones(len(y))]) @ np.array([seen, z, z**2])
    mean, square = sums[1:] / np.maximum(sums[0], 1)
    return ((square[-1] + mean**2 > _MOST_EXCESS * (square - mean**2)) & (sums[0] > 1)).any(0)


def scaled_pieces(
    ys: Sequence[np.ndarray], us: Sequence[np.ndarray], scaling: Scaling, delay: Sequence[int], overlap: int, fill: bool
) -> Iterator[np.ndarray]:
    """The records as z, in pieces of bounded length that share `overlap` samples with the next.

    Gaps stay NaN, or with `fill` are filled with more care, and at more cost, than `standardise` takes.
    """
    for y, u in zip(ys, us, strict=True):
        for first in range(0, len(y) - overlap, _PIECE):
            span = slice(max(first - max(delay, default=0), 0), first + _PIECE + overlap)
            z = scaled(y[span], u[span], scaling, delay, fill)[first - span.start :]
            if fill and (missing := np.isnan(y[first : span.stop])).any():
                z = redraw_gaps(z, missing, min(overlap // 2 + 1, _MOST_REDRAW_LAGS))
            yield z


def scaled(y: np.ndarray, u: np.ndarray, scaling: Scaling, delay: Sequence[int], fill: bool = True) -> np.ndarray:
    m = y.shape[1]
    z = np.empty((len(y), m + u.shape[1] + 1))
    # Channel by channel: NumPy is slow along a short last axis.
    outputs = np.subtract(y.T, scaling.y_mean[:, None], order="C")
    gaps = fill and np.isnan(outputs.sum())
    np.multiply(outputs, 1 / scaling.y_scale[:, None], out=z.T[:m], order="C")
    if u.shape[1]:
        inputs = driving_inputs(np.asfortranarray(u), scaling.u_mean, delay)
        np.multiply(inputs.T, 1 / scaling.u_scale[:, None], out=z.T[m:-1], order="C")
    z[:, -1] = scaling.constant
    if gaps:
        z[:, :m] = fill_gaps(z[:, :m], z[:, m:-1])
    return z


def _mean_and_scale(records: Sequence[np.ndarray], centred: bool) -> tuple[np.ndarray, np.ndarray]:
    mean, spread = _mean_and_spread(records, centred)
    return mean, np.where(spread > 0, spread, 1.0)


def _mean_and_spread(records: Sequence[np.ndarray], centred: bool) -> tuple[np.ndarray, np.ndarray]:
    """Each channel's mean (or zero) and its root mean square about that, over the values that are not missing."""
    if not records[0].shape[1]:
        return np.zeros(0), np.ones(0)
    counts, means, squares = np.array([_moments(piece) for piece in _pieces(records)]).swapaxes(0, 1)
    total = np.maximum(counts.sum(0), 1)
    mean = (counts * means).sum(0) / total if centred else np.zeros(len(total))
    return mean, np.sqrt((squares + counts * (means - mean) ** 2).sum(0) / total)


def _pieces(records: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
    return (record[first : first + _PIECE] for record in records for first in range(0, len(record), _PIECE))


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
