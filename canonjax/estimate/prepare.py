"""One problem's records, made ready for estimation: standardised and without gaps."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from canonjax.estimate.gaps import fill_gaps, redraw_gaps
from canonjax.estimate.spreads import PIECE, mean_and_spread
from canonjax.estimate.unwatched import operating_point
from canonjax.records import driving_inputs

_MOST_REDRAW_LAGS = 8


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
    (y_mean, y_spread), (u_mean, u_spread) = mean_and_spread(ys, offset), mean_and_spread(us, offset)
    if offset and len(u_mean) and any(np.isnan(y.sum()) for y in ys):
        u_mean = operating_point(ys, us, u_mean, u_spread)
    y_scale, u_scale = (np.where(spread > 0, spread, 1.0) for spread in (y_spread, u_spread))
    return Scaling(y_mean, y_scale, u_mean, u_scale, float(offset))


def scaled_pieces(
    ys: Sequence[np.ndarray], us: Sequence[np.ndarray], scaling: Scaling, delay: Sequence[int], overlap: int, fill: bool
) -> Iterator[np.ndarray]:
    """The records as z, in pieces of bounded length that share `overlap` samples with the next.

    Gaps stay NaN, or with `fill` are filled with more care, and at more cost, than `standardise` takes.
    """
    for y, u in zip(ys, us, strict=True):
        for first in range(0, len(y) - overlap, PIECE):
            span = slice(max(first - max(delay, default=0), 0), first + PIECE + overlap)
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
