"""Plausible values for missing outputs. They serve to start a fit, whose likelihood treats the gaps exactly."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from canonjax.estimate.regularised import cholesky

_LAGS = np.arange(-2, 7)  # of the complete channels, in the regression that explains a channel with gaps
_MOST_REGRESSORS = 100
_SHORT_GAP = 24
_MANY_CHANNELS, _FACTOR_ROUNDS = 10, 4
_REDRAWS = 20
_MOST_SLOPES = 3_000_000
_CORRELATIONS = np.r_[0, np.exp(-(2.0 ** np.arange(1, -13, -2)))]


def fill_gaps(y: np.ndarray, u: np.ndarray | None = None) -> np.ndarray:
    """y without NaN. A gap gets what the complete channels explain, and the rest is bridged from its two ends.

    Plain interpolation would turn a seldom-sampled channel into a smooth one that seems to need states of its own.
    """
    missing = np.isnan(y)
    if not missing.any():
        return y
    gappy, inputs = missing.any(0), y[:, :0] if u is None else u
    factors = _common_factors(y) if gappy.sum() >= _MANY_CHANNELS else y[:, :0]
    return _filled_from(y, np.hstack([factors, inputs, y[:, ~gappy]]))


def _common_factors(y: np.ndarray) -> np.ndarray:
    """The principal components that stand out from chance, by EM on the gaps. They serve as complete channels."""
    missing, z, rank = np.isnan(y), _filled_from(y, y[:, :0]), min(y.shape)
    z -= z.mean(0)
    z /= z.std(0) + 1e-300
    for _ in range(_FACTOR_ROUNDS):
        variances, axes = np.linalg.eigh(z.T @ z)
        chance = np.median(variances[-rank:]) * (1 + np.sqrt(rank / max(z.shape))) ** 2  # by Marchenko and Pastur
        leading = axes[:, : -1 - min((variances > 2 * chance).sum(), rank // 4) : -1]
        np.copyto(z, (z @ leading) @ leading.T, where=missing)
    return z @ leading


def _filled_from(y: np.ndarray, complete: np.ndarray) -> np.ndarray:
    filled, missing = y.copy(), np.isnan(y)
    for j in np.flatnonzero(missing.any(0)):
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


def redraw_gaps(z: np.ndarray, missing: np.ndarray, lags: int) -> np.ndarray:
    """Improve the filled values of a standardised z = [y, u, constant] by stochastic EM on an ARX model.

    Each round fits the model and draws all the `missing` entries of y from it, which keeps the second moments right.
    No window predicts the first few samples, so those up to a gap among them are dropped.
    """
    import scipy.sparse
    import scipy.sparse.linalg

    (N, m), p = missing.shape, z.shape[1] - 1
    times, channels = np.nonzero(missing)
    lags = min(lags, int((~missing).sum() / m) // (8 * p), _MOST_SLOPES // max(len(times) * m, 1) - 1)
    if lags < 1 or not len(times):
        return z
    z, rng = z.copy(), np.random.default_rng(0)
    # A missing value is at each place of one window, and moves that window's m errors.
    window = times[:, None] - np.arange(lags + 1)
    value, place = np.nonzero((window >= 0) & (window < N - lags))
    entries = (window[value, place, None] * m + np.arange(m)).ravel(), value.repeat(m)
    damping = scipy.sparse.diags_array(np.where(times < lags, 1.0, 1e-6))
    for _ in range(_REDRAWS):
        errors, slopes = _arx_errors(z, m, lags)
        J = scipy.sparse.csc_array((slopes[place, channels[value]].ravel(), entries), shape=(errors.size, len(times)))
        wanted = (rng.standard_normal(errors.shape) - errors).ravel()
        z[times, channels] += scipy.sparse.linalg.spsolve((J.T @ J + damping).tocsc(), J.T @ wanted, "NATURAL")
    return z[times[times < lags].max(initial=-1) + 1 :]


def _arx_errors(z: np.ndarray, m: int, lags: int) -> tuple[np.ndarray, np.ndarray]:
    """Each window's whitened errors, and their slopes by [place in the window, output]."""
    inputs_first = np.roll(z[:, :-1], -m, axis=1)
    rows = sliding_window_view(inputs_first, lags + 1, axis=0).mT.reshape(len(z) - lags, -1)
    rows = rows - z[0, -1] * rows.mean(0)
    whiten = np.linalg.inv(cholesky(rows.T @ rows / (len(rows) - rows.shape[1]), ridge=1e-10))[-m:]
    return rows @ whiten.T, whiten.T.reshape(lags + 1, -1, m)[:, -m:]
