"""Tests of a filter's residuals. NaN marks a gap, and keeps records apart."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import chdtrc, fdtrc

_FEWEST_PAIRS = 5
_ROWS_AT_ONCE = 1 << 15


class ResidualTest(NamedTuple):
    """One test for each output, or for each output and input. The p-value is NaN where too few samples allow none."""

    statistic: np.ndarray
    df: np.ndarray
    pvalue: np.ndarray
    lags: np.ndarray  # this and the next two have a last axis over the lags
    correlation: np.ndarray
    std: np.ndarray  # of each correlation, if the model is right


def ljung_box(residuals: np.ndarray, lags: int) -> ResidualTest:
    """Whiteness of each column. With gaps, each lag counts the pairs that it has in place of N - lag."""
    seen = ~np.isnan(residuals)
    count, centred, shifts = seen.sum(0), _centred(residuals), np.arange(1, lags + 1)
    sums = np.array([np.einsum("ki,ki->i", centred[lag:], centred[:-lag]) for lag in shifts]).T
    pairs = np.array([(seen[lag:] & seen[:-lag]).sum(0) for lag in shifts]).T
    energy = (centred**2).sum(0)[:, None]
    usable = (pairs >= _FEWEST_PAIRS) & (energy > 0)
    with np.errstate(divide="ignore", invalid="ignore"):
        correlation = np.where(usable, sums / energy, np.nan)
        std = np.where(usable, np.sqrt(pairs / (count * (count + 2.0))[:, None]), np.nan)
    statistic, df = np.nansum((correlation / std) ** 2, axis=1), usable.sum(1)
    pvalue = np.where(df > 0, chdtrc(np.maximum(df, 1), statistic), np.nan)
    return ResidualTest(statistic, df, pvalue, np.broadcast_to(shifts, std.shape), correlation, std)


def input_test(residuals: np.ndarray, inputs: np.ndarray, lags: int) -> ResidualTest:
    """The F test of regressing each residual on each input at lags 0 to `lags`, which holds for coloured inputs too.

    The first `lags` rows only supply past inputs.
    """
    shape = (residuals.shape[1], inputs.shape[1])
    statistic, df, pvalue = np.full(shape, np.nan), np.zeros(shape, dtype=int), np.full(shape, np.nan)
    correlation, std = np.full((2, *shape, lags + 1), np.nan)
    for outputs, rows in _by_gaps(residuals[lags:]):
        errors = _centred(residuals[lags:, outputs][rows])
        energy = (errors**2).sum(0)
        for j in range(shape[1] if len(rows) >= _FEWEST_PAIRS and energy.all() else 0):
            gram, cross = _regression_sums(sliding_window_view(inputs[:, j], lags + 1)[:, ::-1], rows, errors)
            statistic[outputs, j], df[outputs, j], pvalue[outputs, j] = _f_test(gram, cross, energy, len(rows))
            spread = np.where(gram.diagonal() > 0, gram.diagonal(), np.nan)
            correlation[outputs, j], std[outputs, j] = cross.T / np.sqrt(energy[:, None] * spread), len(rows) ** -0.5
    return ResidualTest(statistic, df, pvalue, np.broadcast_to(np.arange(lags + 1), std.shape), correlation, std)


def _centred(values: np.ndarray) -> np.ndarray:
    """Less their mean, with zeros in the gaps."""
    seen = ~np.isnan(values)
    return np.where(seen, values - np.nansum(values, axis=0) / np.maximum(seen.sum(0), 1), 0.0)


def _by_gaps(residuals: np.ndarray) -> list[tuple[list[int], np.ndarray]]:
    """Outputs with the same gaps share their regressors: each group, and the rows that it has."""
    groups: dict[bytes, list[int]] = {}
    for i, gaps in enumerate(np.isnan(residuals).T):
        groups.setdefault(gaps.tobytes(), []).append(i)
    return [(outputs, np.flatnonzero(~np.isnan(residuals[:, outputs[0]]))) for outputs in groups.values()]


def _regression_sums(windows: np.ndarray, rows: np.ndarray, errors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """X'X and X'e, where X holds these rows of the windows less their means."""
    width = windows.shape[1]
    gram, cross, total = np.zeros((width, width)), np.zeros((width, errors.shape[1])), np.zeros(width)
    for first in range(0, len(rows), _ROWS_AT_ONCE):
        part = slice(first, first + _ROWS_AT_ONCE)
        X = windows[rows[part]] - windows[rows[-1]]  # a constant becomes exactly zero
        gram, cross, total = gram + X.T @ X, cross + X.T @ errors[part], total + X.sum(0)
    return gram - np.outer(total, total) / len(rows), cross


def _f_test(gram: np.ndarray, cross: np.ndarray, energy: np.ndarray, count: int) -> tuple[np.ndarray, int, np.ndarray]:
    values, vectors = np.linalg.eigh(gram)
    excited = values > 1e-11 * max(values[-1], 0.0)  # a sine excites two directions, whatever the lags
    rank = int(excited.sum())
    if not 0 < rank < count - 1:
        return np.nan * energy, rank, np.nan * energy
    explained = ((vectors[:, excited].T @ cross) ** 2 / values[excited, None]).sum(0)
    statistic = explained / np.maximum(energy - explained, 1e-16 * energy) * (count - rank - 1) / rank
    return statistic, rank, fdtrc(rank, count - rank - 1, statistic)
