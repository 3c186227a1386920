"""Information matrices from a whole record's dense Gaussian, by finite differences in plain NumPy."""

import numpy as np
import scipy.linalg
from reference import _drive, as_numpy, riccati

_STEP = 1e-6


def with_values(model, names, changes):
    """The model's arrays, with these changes of the entries named like F[0,1]."""
    s = as_numpy(model)
    for name, change in zip(names, changes, strict=True):
        matrix, _, place = name[:-1].partition("[")
        array, place = getattr(s, matrix).copy(), tuple(map(int, place.split(",")))
        for at in {place, place[::-1]} if matrix in ("Q", "R", "P0") else {place}:
            array[at] += change
        setattr(s, matrix, array)
    s.arrays = lambda: {name: getattr(s, name) for name in "FHQRS"}
    return s


def moments(s, drive):
    """The mean and covariance of all the outputs."""
    (m, n), N = s.H.shape, len(drive)
    noise = np.block([[s.Q, s.S], [s.S.T, s.R]])
    sources = scipy.linalg.block_diag(riccati(s) if s.P0 is None else s.P0, *[noise] * N)
    pick, x, means, maps = np.eye(len(sources)), s.x0, [], []
    state = pick[:n]
    for k, u in enumerate(drive):
        shock = pick[n + k * (n + m) :][: n + m]
        means.append(s.H @ x + s.D @ u + s.y_offset)
        maps.append(s.H @ state + shock[n:])
        x, state = s.F @ x + s.B @ u, s.F @ state + shock[:n]
    Y = np.vstack(maps)
    return np.concatenate(means), Y @ sources @ Y.T


def _slopes(function, model, names):
    ends = [
        [function(with_values(model, names, side * step)) for side in (1, -1)] for step in _STEP * np.eye(len(names))
    ]
    return [np.array([(up[i] - down[i]) / (2 * _STEP) for up, down in ends]) for i in range(2)]


def _information(d_mean, d_cov, cov):
    scaled = np.linalg.solve(cov, d_cov)
    return d_mean @ np.linalg.solve(cov, d_mean.T) + np.tensordot(scaled, scaled, ((1, 2), (2, 1))) / 2


def dense_fisher(model, names, u):
    drive = _drive(model, u, len(u))
    return _information(
        *_slopes(lambda s: moments(s, drive), model, names), moments(with_values(model, [], []), drive)[1]
    )


def dense_gauss_newton(model, names, y, u):
    """Of the errors in predicting each row of y from the rows before it."""
    drive, seen = _drive(model, u, len(y)), ~np.isnan(y).ravel()
    rows = np.arange(y.size)[seen] // y.shape[1]

    def errors(s):
        mean, cov = moments(s, drive)
        root = np.linalg.cholesky(cov[np.ix_(seen, seen)])
        own = root * (rows[:, None] == rows)
        return own @ np.linalg.solve(root, (y.ravel() - mean)[seen]), own @ own.T

    return _information(*_slopes(errors, model, names), errors(with_values(model, [], []))[1])


def scaled_gap(found, expected):
    scale = np.sqrt(np.diag(expected))
    scale = np.where(scale > 0, scale, 1.0)
    return np.abs((found - expected) / np.outer(scale, scale)).max()
