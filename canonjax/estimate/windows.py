"""Second moments of sliding windows, from lag sums: all that subspace identification needs of a record."""

from typing import NamedTuple

import numpy as np

from canonjax.estimate.regularised import RIDGE, cholesky, divide, finite_or_identity
from canonjax.kalman.lags import LagSums

# Horizons are not lengthened past this many numbers in a window: the work grows as its cube.
_LARGEST_WINDOW = 600


class WindowSums(NamedTuple):
    products: np.ndarray  # the sum of w w' over the complete windows
    windows: np.ndarray
    width: int


def window_gram(summary: LagSums, width: int) -> np.ndarray:
    """The mean of w w' over all complete windows w = [z[k], ..., z[k + width - 1]], earliest sample first.

    The last channel of z, a constant 1 or 0, is partialled out and dropped.
    """
    return window_moments(window_sums(summary, width))[1]


def window_moments(total: WindowSums) -> tuple[np.ndarray, np.ndarray]:
    """The windows' mean and covariance, without the constant channel. Where that channel is 0, so is the mean."""
    batch, width, count = total.products.shape[:-2], total.width, np.maximum(total.windows, 1)[..., None]
    p = total.products.shape[-1] // width
    blocks, size = total.products.reshape(*batch, width, p, width, p), width * (p - 1)
    mean = blocks[..., :-1, 0, -1].reshape(*batch, size) / count * (blocks[..., 0, -1, 0, -1:] > count / 2)
    gram = blocks[..., :-1, :, :-1].reshape(*batch, size, size) / count[..., None]
    gram -= mean[..., :, None] * mean[..., None, :]
    return mean, _without_constants(gram, width)


def record_moments(z: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    """`window_moments` of a short record of few channels. Each step down a diagonal swaps one sample."""
    values, count, p = z[:, :-1], len(z) - width + 1, z.shape[1] - 1
    shifted = slid(values.T, width, count).swapaxes(0, 1)
    ends = np.zeros((2, width * p))  # the samples that enter, and those that leave
    ends[0, p:], ends[1, p:] = values[count:].ravel(), values[: width - 1].ravel()
    gram = (ends.T * (1, -1)).dot(ends)
    blocks = gram.reshape(width, p, -1)
    for earlier, later in zip(blocks[:-1, :, :-p], blocks[1:, :, p:], strict=True):
        later += earlier
    blocks += _block_toeplitz(np.vecdot(shifted[:, :, None], shifted[0]))  # it rounds less than a matrix product
    mean = (shifted[0].sum(1) + (ends[0] - ends[1]).reshape(width, p).cumsum(0)).ravel() * (z[0, -1] / count)
    gram /= count
    gram -= mean[:, None].dot(mean[None])
    return mean, _without_constants(gram, width)


def _without_constants(gram: np.ndarray, width: int) -> np.ndarray:
    """A channel that moves only near a record's end is constant at some places in the window.

    Its variance there is rounding, which whitening would take for a signal, so it is set to zero.
    """
    variances = gram.diagonal(0, -2, -1).reshape(*gram.shape[:-2], width, -1)
    moves = (variances > 1e-11 * variances.max(-2, keepdims=True)).reshape(gram.shape[:-1])
    return gram if moves.all() else gram * moves[..., None] * moves[..., None, :]


def _block_toeplitz(sums: np.ndarray) -> np.ndarray:
    """A view (..., width, p, width * p) of the symmetric matrix whose first block column is `sums`."""
    *batch, width, p, _ = sums.shape
    both_ways = np.concatenate([sums[..., :0:-1, :, :], sums.mT], axis=-3)
    return slid(both_ways.swapaxes(-2, -3).reshape(*batch, p, -1), width, width * p, p)[..., ::-1, :].swapaxes(-2, -3)


def slid(rows: np.ndarray, count: int, size: int, step: int = 1) -> np.ndarray:
    """The first windows along each row, `step` apart: (..., count, size). They share their memory."""
    rows = np.ascontiguousarray(rows)
    strides = (*rows.strides[:-1], step * rows.itemsize, rows.itemsize)
    return np.ndarray((*rows.shape[:-1], count, size), rows.dtype, rows, strides=strides)


def window_sums(summary: LagSums, width: int) -> WindowSums:
    sums, head, tail, samples = map(np.asarray, summary)
    if not 1 <= width <= head.shape[-2]:
        raise ValueError(f"width must be from 1 to the {head.shape[-2]} lags that were kept, found {width}")
    batch, p = sums.shape[:-3], sums.shape[-1]
    gram = np.array(_block_toeplitz(sums[..., :width, :, :]), order="C").reshape(*batch, width * p, width * p)

    # Lag sums also count the windows that hang over a record's ends.
    lengths = _lengths_up_to(width - 1, head[..., :width, :], tail[..., :width, :])
    begins_inside = np.arange(width - 1) < lengths[..., None]
    early = _overhanging(head, width)
    late = _overhanging(tail, width)[..., ::-1, :] * begins_inside[..., None, None]
    rows = np.concatenate([early, late], axis=-3).reshape(*batch, -1, width * p)
    gram -= rows.mT @ rows
    return WindowSums(gram, samples - lengths.sum(-1), width)


def _overhanging(end: np.ndarray, width: int) -> np.ndarray:
    """The windows that hold only the first 1, 2, ..., width - 1 samples of `end`: (..., width - 1, width, p)."""
    index = np.arange(width) - np.arange(width - 1, 0, -1)[:, None]
    padded = np.concatenate([np.zeros_like(end[..., :width, :]), end[..., :width, :]], axis=-2)
    return padded.take(index + width, -2)


def _lengths_up_to(limit: int, head: np.ndarray, tail: np.ndarray) -> np.ndarray:
    """min(length, limit) of each record. A short record shows itself: its tail is its head reversed, then zeros."""
    used = np.asarray(head.any(-1))
    if used[..., -1].all():
        return np.full(used.shape[:-1], limit)
    position = np.arange(used.shape[-1])
    length = (used * (position + 1)).max(-1) + tail.any(-1).argmax(-1)
    index = (length[..., None] - 1 - position)[..., None]
    mirrored = np.take_along_axis(head, index.clip(0, limit), axis=-2) * (index >= 0)
    return np.where((mirrored == tail).all((-1, -2)), np.minimum(length, limit), limit)


def whitening_taps(gram: np.ndarray, m: int, r: int, lags: int) -> np.ndarray:
    """The outputs' part of the ARX filter that leaves unit white noise: (..., lags + 1, m, m), the present first."""
    places = np.arange((lags + 1) * (m + r)).reshape(-1, m + r)
    index = np.concatenate([places[:, m:], places[:, :m]], axis=None)
    root = cholesky(finite_or_identity(gram).take(index, -2).take(index, -1))
    last = np.broadcast_to(np.eye(len(index), m, m - len(index)), (*root.shape[:-1], m))
    taps = divide(root, last, transposed=True)[..., (lags + 1) * r :, :]
    return taps.reshape(*gram.shape[:-2], -1, m, m)[..., ::-1, :, :].mT


class Autoregression(NamedTuple):
    """What ARX models of every length within a window say of the data."""

    memory: int  # the past samples worth using, by Akaike's criterion
    ceiling: float  # the best log-likelihood a sample, less what is fitted by chance
    blur: float  # nats a sample by which the rounding of the moments may lower the longest model's score


def autoregression(gram: np.ndarray, windows: int, m: int, r: int, feedthrough: bool) -> Autoregression:
    """From one factorisation with the latest samples first. The window's first quarter is left out, to save time."""
    places = np.arange(len(gram)).reshape(-1, m + r)
    places = places[len(places) // 4 :]
    present = places[-1, m : m + r * feedthrough]
    index = np.concatenate([present, places[-2::-1].ravel(), places[-1, :m]])
    root = cholesky(gram.take(index, 0).take(index, 1))
    last, whitened = root[-m:, len(present) :], divide(root, np.eye(len(root), m, m - len(root)), transposed=True)
    by_lag = np.concatenate([last, np.zeros((m, r))], axis=1).reshape(m, -1, m + r).swapaxes(0, 1)
    unexplained = (by_lag @ by_lag.mT)[::-1].cumsum(0)[::-1]
    scores = -np.linalg.slogdet(2 * np.pi * np.e * unexplained)[1] / 2
    regressors = len(present) + (m + r) * np.arange(len(places))
    chance = m * regressors / np.maximum(windows - regressors - m - 1, 1) / 2
    blur = RIDGE * float(np.vdot(whitened, whitened)) / 2
    return Autoregression(int((scores - 2 * chance).argmax()), (scores - chance).max(), blur)


def horizons(
    order: int, outputs: int, inputs: int, samples: int, shortest: int | None = None, records: int = 1
) -> list[tuple[int, int]]:
    """Distinct (past, future) pairs that the data can support, best first; none if there is too little of it.

    `samples` is the records' total length. Windows are no wider than `shortest`, the shortest record to be used.
    """
    p, least = outputs + inputs, -(-order // outputs)

    def supported(past: int, future: int, spare: float) -> bool:
        width = past + future
        windows = samples - records * (width - 1)
        return width <= (shortest or samples) and windows >= spare * width * p

    if p > _LARGEST_WINDOW:
        return [(least, least)] if supported(least, least, spare=1.2) else []
    widest = max(_LARGEST_WINDOW // (2 * p), least + 1)
    usual = min(max(2 * least + 2, 6), widest)
    pairs = []
    for wanted in (usual, 2 * usual, least + 1, 4 * usual):
        fitting = (h for h in range(min(wanted, widest), least, -1) if supported(h, h, spare=3))
        pairs += [(h, h) for h in [next(fitting, 0)] if h]
    fallbacks = [(least + 1, least + 1), (least, least + 1), (least, least)]
    return list(dict.fromkeys(pairs)) or [pair for pair in fallbacks if supported(*pair, spare=1.2)]
