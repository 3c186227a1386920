"""Moves of a channel that an output misses, as when a sensor is off during a shutdown."""

from collections.abc import Sequence

import numpy as np

from canonjax.estimate.spreads import mean_and_spread, pieces_of

MOST_EXCESS = 8  # of a channel's mean square, over that in the rows where an output is measured
_LONG_GAP = 8  # spacings
_BEGINNING, _FAR = 5, 5  # rows, and standard deviations


def first_output_row(y: np.ndarray) -> int:
    """0 if there is none."""
    return int(np.isnan(y).all(1).argmin())


def operating_point(
    ys: Sequence[np.ndarray], us: Sequence[np.ndarray], mean: np.ndarray, whole_spread: np.ndarray
) -> np.ndarray:
    """The inputs' mean, unless long gaps hide most of their movement, as in a shutdown.

    The first state's width follows the measured outputs, and could not reach a mean that they never came near. The mean
    outside those gaps then serves, or the level at which the records begin if that lies far from it.
    """
    masks = [~_in_long_gaps(y) for y in ys]
    if all(map(np.all, masks)) or not any(map(np.any, masks)):
        return mean
    usual, spread = mean_and_spread([u[mask] for u, mask in zip(us, masks, strict=True)], True)
    hidden = whole_spread**2 + (mean - usual) ** 2 > MOST_EXCESS * spread**2
    beginnings = (u[first_output_row(y) :][:_BEGINNING] for y, u in zip(ys, us, strict=True))
    first = np.median(np.concatenate(list(beginnings)), 0)
    return np.where(hidden, np.where(np.abs(first - usual) > _FAR * spread, first, usual), mean)


def between_blackouts(ys: Sequence[np.ndarray], us: Sequence[np.ndarray]) -> tuple[list, list] | None:
    """The records, cut where long gaps leave no output at all. None if there are none, or an input moves only there."""
    parts = []
    for y, u in zip(ys, us, strict=True):
        edges = np.flatnonzero(np.diff(np.r_[True, _in_long_gaps(y) & np.isnan(y).all(1), True]))
        parts += [(y[first:last], u[first:last]) for first, last in edges.reshape(-1, 2)]
    inputs = np.concatenate([u for _, u in parts])
    if len(inputs) == sum(map(len, us)) or not np.ptp(inputs, axis=0).all():
        return None
    return [y for y, _ in parts], [u for _, u in parts]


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


def hidden_excess(ys: Sequence[np.ndarray], us: Sequence[np.ndarray]) -> np.ndarray:
    """For each output and then each input, its mean square over its variance in the rows of some output, at most."""
    centre = np.concatenate([mean_and_spread(records, True)[0] for records in (ys, us)])
    sums = np.zeros((3, ys[0].shape[1] + 1, len(centre)))  # over each output's measured rows, and last over all
    for y, u in zip(pieces_of(ys), pieces_of(us), strict=True):
        z = np.hstack([y, u]) - centre
        seen, z = ~np.isnan(z), np.nan_to_num(z)
        sums += np.vstack([~np.isnan(y.T), np.ones(len(y))]) @ np.array([seen, z, z**2])
    mean, square = sums[1:] / np.maximum(sums[0], 1)
    whole = square[-1] + mean**2
    return np.max(whole / np.maximum(square - mean**2, 1e-16 * whole + 1e-300), 0, where=sums[0] > 1, initial=0.0)
