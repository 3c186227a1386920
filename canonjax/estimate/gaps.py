"""Plausible values for missing outputs. They serve to start a fit, whose likelihood treats the gaps exactly."""

import numpy as np

_LAGS = np.arange(-2, 7)  # of the complete channels, in the regression that explains a channel with gaps
_MOST_REGRESSORS = 100
_SHORT_GAP = 24
_CORRELATIONS = np.r_[0, np.exp(-(2.0 ** np.arange(1, -13, -2)))]


def fill_gaps(y: np.ndarray, u: np.ndarray | None = None) -> np.ndarray:
    """y without NaN. A gap gets what the complete channels explain, and the rest is bridged from its two ends.

    Plain interpolation would turn a seldom-sampled channel into a smooth one that seems to need states of its own.
    """
    missing = np.isnan(y)
    if not missing.any():
        return y
    filled, gappy = y.copy(), missing.any(0)
    complete = y[:, ~gappy] if u is None else np.hstack([u, y[:, ~gappy]])
    for j in np.flatnonzero(gappy):
        seen, unseen = np.flatnonzero(~missing[:, j]), np.flatnonzero(missing[:, j])
        if len(seen) < 3:
            filled[unseen, j] = y[seen, j].mean() if len(seen) else 0
            continue
        explained = _explained(y[seen, j], seen, complete)
        filled[unseen, j] = explained[unseen] + _bridged(y[seen, j] - explained[seen], seen, unseen, seed=int(j))
    return filled


def _explained(values: np.ndarray, seen: np.ndarray, complete: np.ndarray) -> np.ndarray:
    """The regression of a channel on its neighbours in the complete ones, at every time."""
    N, room = len(complete), min(len(seen) // 10, _MOST_REGRESSORS)
    complete = complete[:, :room] - complete[:, :room].mean(0)
    complete /= np.linalg.norm(complete, axis=0) + 1e-300
    lags = _LAGS[np.argsort(np.abs(_LAGS - 0.6))][: room // max(complete.shape[1], 1)]
    if not complete.size:
        return np.full(N, values.mean())
    some = slice(None, None, 1 + len(seen) // 4000)
    regressors = complete[(seen[some, None] - lags).clip(0, N - 1)].reshape(len(seen[some]), -1)
    weights = np.linalg.lstsq(regressors - regressors.mean(0), values[some] - values[some].mean(), rcond=1e-6)[0]
    explained = np.zeros(N)
    for lag, weight in zip(lags, weights.reshape(len(lags), -1), strict=True):
        explained += (complete @ weight)[(np.arange(N) - lag).clip(0, N - 1)]
    return explained + (values - explained[seen]).mean()


def _bridged(values: np.ndarray, seen: np.ndarray, unseen: np.ndarray, seed: int) -> np.ndarray:
    """A first-order autoregression's guess at the unseen times, with noise as large as its errors in short gaps."""
    steps = np.diff(seen[:1000])
    trials = _bridge(_CORRELATIONS[:, None], values[: len(steps) - 1], steps[:-1], values[2:1000], steps[1:])
    errors = ((trials - values[1 : len(steps)]) ** 2).mean(-1)
    times, padded = np.r_[-np.inf, seen, np.inf], np.r_[0, values, 0]
    after = np.searchsorted(times, unseen)
    since, until = unseen - times[after - 1], times[after] - unseen
    guess = _bridge(_CORRELATIONS[errors.argmin()], padded[after - 1], since, padded[after], until)
    noise = np.sqrt(errors.min()) * np.random.default_rng(seed).standard_normal(len(unseen))
    return guess + noise * (since + until <= _SHORT_GAP)


def _bridge(
    correlation: np.ndarray, before: np.ndarray, since: np.ndarray, after: np.ndarray, until: np.ndarray
) -> np.ndarray:
    a, b = correlation**since, correlation**until
    return (a * (1 - b**2) * before + b * (1 - a**2) * after) / (1 - (a * b) ** 2)
