"""Moves of a channel that an output misses, as when a sensor is off during a shutdown."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from canonjax.estimate.spreads import mean_and_spread, pieces_of

MOST_EXCESS = 8  # of a channel's mean square, over that in the rows where an output is measured
_LONG_GAP = 8  # spacings
_BEGINNING, _FAR = 5, 5  # rows, and standard deviations
_RESTING = 1e-13  # the share of a mean square below which a variance is rounding


def first_output_row(y: np.ndarray) -> int:
    """0 if there is none."""
    return int(np.isnan(y).all(1).argmin())


def operating_point(
    ys: Sequence[np.ndarray], us: Sequence[np.ndarray], mean: np.ndarray, whole_spread: np.ndarray
) -> np.ndarray:
    """The inputs' mean, unless long gaps hide most of their movement, as in a shutdown.

    The first state's width follows the measured outputs, and could not reach a mean that they never came near. The mean
    outside those gaps then serves, or the level at which the records begin if they begin far from it.
    """
    masks = [~_in_long_gaps(y) for y in ys]
    if all(map(np.all, masks)):
        return mean
    if not any(map(np.any, masks)):  # one sensor takes over from another
        masks = [~np.isnan(y[:, np.isnan(y[first_output_row(y)]).argmin()]) for y in ys]
    usual, spread = mean_and_spread([u[mask] for u, mask in zip(us, masks, strict=True)], True)
    hidden = whole_spread**2 + (mean - usual) ** 2 > MOST_EXCESS * spread**2
    if not hidden.any():
        return mean
    beginnings = (u[first_output_row(y) :][:_BEGINNING] for y, u in zip(ys, us, strict=True))
    first = np.median(np.concatenate(list(beginnings)), 0)
    # An input may have moved just as the record began, which only the outputs can tell.
    y_usual, y_spread = mean_and_spread([y[mask] for y, mask in zip(ys, masks, strict=True)], True)
    away = any((np.abs(y[first_output_row(y)] - y_usual) > _FAR * y_spread).any() for y in ys)
    return np.where(hidden, np.where(away & (np.abs(first - usual) > _FAR * spread), first, usual), mean)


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
    """For each output and then each input, its mean square over its variance in the rows of some output, at most.

    That is taken over all records, and also within them, as their set points may differ by more than any move.
    """
    total = within = np.zeros(())
    for sums in _sums_where_measured(ys, us):
        total, within = total + sums, within + _about_measured_means(sums)
    return np.maximum(_excess(_about_measured_means(total)), _excess(within))


def first_excess(ys: Sequence[np.ndarray], firsts: np.ndarray) -> np.ndarray:
    """For each output, the squared standard deviations by which others begin far from where its rows find them, or 1.

    `firsts` has the lowest and the highest of each output's first values.
    """
    count, total, squares = functools.reduce(np.add, _sums_where_measured(ys, [y[:, :0] for y in ys]))[:, :-1]
    mean = total / np.maximum(count, 1)
    variance = squares / np.maximum(count, 1) - mean**2
    distance = ((firsts - mean_and_spread(ys, True)[0])[:, None] - mean) ** 2
    telling = (count > _BEGINNING) & (variance > _RESTING * distance)
    excess = np.max(distance / np.where(telling, variance, 1.0), (0, 2), where=telling, initial=0.0)
    return np.where(excess > _FAR**2, excess, 1.0)


def _sums_where_measured(ys: Sequence[np.ndarray], us: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
    """For each record, the centred channels' counts, sums and squares: over each output's rows, and last over all."""
    centre = np.concatenate([mean_and_spread(records, True)[0] for records in (ys, us)])

    def of_piece(y: np.ndarray, u: np.ndarray) -> np.ndarray:
        z = np.hstack([y, u]) - centre
        seen, z = ~np.isnan(z), np.nan_to_num(z)
        return np.vstack([~np.isnan(y.T), np.ones(len(y))]) @ np.array([seen, z, z**2])

    for y, u in zip(ys, us, strict=True):
        yield functools.reduce(np.add, map(of_piece, pieces_of([y]), pieces_of([u]), strict=True))


def _about_measured_means(sums: np.ndarray) -> np.ndarray:
    """The sum of squares in each output's rows, and what it would be if those were like all rows."""
    count, (mean, square) = sums[0], sums[1:] / np.maximum(sums[0], 1)
    own, whole = square - mean**2, square[-1] - 2 * mean * mean[-1] + mean**2
    return np.array([own, whole]) * count * ((count > 1) & (whole > _RESTING * square))


def _excess(sums: np.ndarray) -> np.ndarray:
    """A channel that rests in an output's rows tells nothing there, so it hides no gain, and gets a modest excess."""
    measured, whole = sums
    rests = measured <= _RESTING * whole
    return np.where(rests, 2 * MOST_EXCESS * (whole > 0), whole / np.where(rests, 1.0, measured)).max(0)
