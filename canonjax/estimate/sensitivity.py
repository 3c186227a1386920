"""The Gauss-Newton information of records, from the derivatives of the time-varying filter.

It is exact for any gaps, lengths and poles, and costs time in proportion to the samples. One compiled block serves
records of every length.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from canonjax.arrays import Array
from canonjax.compiling import small_jit
from canonjax.estimate.entries import Linearised
from canonjax.estimate.tangent_filter import Tangents, block_length, through_block
from canonjax.estimate.uncertainty import left_for, whitening
from canonjax.estimate.wide_sensitivity import WideDirections, are_wide, wide_sweep
from canonjax.kalman.system import System
from canonjax.linalg import inner

_STILL = 1e-15
_TOGETHER = 32  # complete records that share their gains
_SETTLING = 50  # samples after a gap, as a rule
_MOST_PASSES = 4
_ABSORBED = 1e-20
_UNSEEN = 1e-14
_REMEMBERED = 1e-2


def record_information(
    system: System, directions: System, records: Sequence[np.ndarray], noise_free: bool = False
) -> np.ndarray:
    """Of records z = [y, u], with NaN for gaps, along `directions`. Both systems have a P0.

    Under a `widening` each record's first state is wholly unknown: even a wide prior would seem to fix the basis.
    `noise_free` ignores the values of y and takes the innovations as zero, which gives the part of the Fisher
    information that the inputs cause.
    """
    n, count, diffuse = system.order, len(directions.theta), system.widening is not None
    wide, extended = _repays_wide(system, records) and are_wide(directions), _with_more(directions, "x0", np.eye(n))
    system, extended = jax.device_put(
        (system._replace(widening=None), WideDirections.of(extended) if wide else extended)
    )
    total, whole = np.zeros((count, count)), np.zeros(count)
    for group in [[z] for z in records] if wide else _groups(records):
        sweep = functools.partial(wide_sweep if wide else _sweep, system, extended, group, noise_free)
        start = np.zeros((len(group), n)), np.zeros((count + n, len(group), n))
        matrix, before = _without_first_state(sweep, *start) if diffuse else (sweep(*start)[0], np.zeros(count))
        total, whole = total + matrix[:count, :count], whole + before
    # What the first state absorbs altogether, as it does a random walk's offset, leaves only rounding.
    left = ~(np.diagonal(total) < _ABSORBED * whole)
    return (total + total.T) / 2 * np.outer(left, left)


def _repays_wide(system: System, records: Sequence[np.ndarray]) -> bool:
    """By the products for each pair of directions. The wide sweep gains nothing from a settled gain."""
    (m, n), samples = system.H.shape, sum(map(len, records))
    if m <= 2 * n + 2:
        return False
    unsettled = min(samples, _SETTLING * (1 + sum(np.isnan(z).any(1).sum() for z in records)))
    return samples * n * (n + 3) < m * (samples + m * unsettled)


def _without_first_state(sweep: Callable, shift: np.ndarray, d_shift: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The information that the records' first states leave, and the diagonal of what there was with them known.

    Each pass moves them, and their slopes, to where they fit best, until the subtraction no longer cancels digits.
    """
    count = len(d_shift) - shift.shape[1]
    before = np.zeros(count)
    for done in range(_MOST_PASSES):
        matrix, first, r = sweep(shift, d_shift)
        white, now = whitening(first[..., count:], _UNSEEN), np.diagonal(matrix)[:count]
        absorbed, pull = white @ first[..., :count], white @ r[..., None]
        left, before = matrix[:count, :count] - inner(absorbed.T, absorbed.T), np.maximum(before, now)
        if (done or not r.any()) and ((now <= 10 * np.diagonal(left)) | (now < _ABSORBED * before)).all():
            break
        shift = shift + (white.mT @ pull)[..., 0]
        d_shift[:count] -= (white.mT @ absorbed).transpose(2, 0, 1)
    return left, before


def free_of_the_start(information: Callable[[Linearised], np.ndarray], point: Linearised, steps: int) -> np.ndarray:
    """`information(point)`, with P0 unknown too where a diffuse start is remembered throughout `steps` samples.

    The steady P then is no property of the records, yet has a slope without bound as a trend's noise falls to zero.
    """
    n, count = point.system.order, len(point.slopes)
    if point.system.widening is None or np.abs(np.linalg.eigvals(point.A)).max() < _REMEMBERED ** (1 / steps):
        return information(point)
    rows, columns = np.triu_indices(n)
    entries = np.eye(n)[rows, :, None] * np.eye(n)[columns, None]
    directions = point.directions._replace(P0=np.zeros((count, n, n)))
    matrix = information(point._replace(directions=_with_more(directions, "P0", entries + entries.mT)))
    if not np.isfinite(matrix).all():
        return matrix[:count, :count]
    return left_for(slice(count), slice(count, None), matrix, _UNSEEN)


def _with_more(directions: System, name: str, more: np.ndarray) -> System:
    """With further directions at the end, which move one array alone."""
    padded = jax.tree.map(lambda leaf: np.concatenate([leaf, np.zeros((len(more), *leaf.shape[1:]))]), directions)
    getattr(padded, name)[-len(more) :] = more
    return padded


def _groups(records: Sequence[np.ndarray]) -> list[list[np.ndarray]]:
    gaps = [len(records) <= 4 or bool(np.isnan(z).any()) for z in records]
    complete = sorted((z for z, alone in zip(records, gaps, strict=True) if not alone), key=len, reverse=True)
    together = [complete[first : first + _TOGETHER] for first in range(0, len(complete), _TOGETHER)]
    return together + [[z] for z, alone in zip(records, gaps, strict=True) if alone]


def _sweep(
    system: System, directions: System, group: list[np.ndarray], noise_free: bool, shift: Array, d_shift: Array
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The information; each record's own rows of it for its first state; and each record's score in that state."""
    width, kept = 1 if len(group) == 1 else _TOGETHER, len(group)
    x = np.asarray(system.x0) + np.pad(shift, ((0, width - kept), (0, 0)))
    d_x = np.asarray(directions.x0)[:, None] + np.pad(d_shift, ((0, 0), (0, width - kept), (0, 0)))
    tangents, size = Tangents(x, system.P0, d_x, directions.P0), block_length(len(d_x), width, len(system.H))
    totals: list[Array] = [0.0, 0.0, 0.0]
    for start in range(0, len(group[0]), size):
        z, lengths = np.zeros((size, width, group[0].shape[1])), np.zeros(width, int)
        for i, piece in enumerate(record[start : start + size] for record in group):
            z[: len(piece), i], lengths[i] = piece, len(piece)
        # Summed block by block: one long sum would round enough to blur the rank.
        tangents, parts = _block(system, directions, tangents, z, lengths, np.bool_(noise_free))
        totals = [total + np.asarray(part) for total, part in zip(totals, parts, strict=True)]
    return totals[0], totals[1][:kept], totals[2][:kept]


@small_jit
def _block(system: System, directions: System, first: Tangents, z: Array, lengths: Array, noise_free: Array) -> tuple:
    last, (information, e, d_y) = through_block(system, directions, first, z, lengths, noise_free, _STILL)
    of_first = d_y[..., -system.order :]
    return last, (information, jnp.einsum("trmi,trmp->rip", of_first, d_y), (of_first * e[..., None]).sum((0, 2)))
