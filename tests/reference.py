"""Independent references in plain NumPy: random systems, a simulator and the dense joint Gaussian."""

from types import SimpleNamespace

import numpy as np
import scipy.linalg

import canonjax as cj


def random_model(rng, n=3, m=2, r=0, radius=0.8, correlated=False, **changes):
    F = rng.standard_normal((n, n))
    F *= radius / np.abs(np.linalg.eigvals(F)).max()
    root = rng.standard_normal((n + m, 2 * (n + m)))
    noise = root @ root.T / (2 * (n + m))
    arrays = {"F": F, "H": rng.standard_normal((m, n)), "Q": noise[:n, :n], "R": noise[n:, n:]}
    if r:
        arrays |= {"B": rng.standard_normal((n, r)), "D": rng.standard_normal((m, r))}
    if correlated:
        arrays["S"] = noise[:n, n:]
    return cj.Model(**(arrays | changes))


def as_numpy(model):
    return SimpleNamespace(**{k: None if v is None else np.asarray(v) for k, v in model.arrays().items()})


def riccati(model):
    s = as_numpy(model)
    return scipy.linalg.solve_discrete_are(s.F.T, s.H.T, s.Q, s.R, s=s.S)


def _drive(model, u, N):
    drive = np.zeros((N, model.n_inputs))
    for j, lag in enumerate(model.delay):
        drive[lag:, j] = np.asarray(u)[: max(N - lag, 0), j] - float(model.u_offset[j])
    return drive


def draw(model, N, rng, u=None):
    """Outputs of the model, started at x0 exactly."""
    s, n = as_numpy(model), model.order
    shocks = rng.multivariate_normal(np.zeros(n + model.n_outputs), np.block([[s.Q, s.S], [s.S.T, s.R]]), N)
    drive = _drive(model, u, N)
    pushes, states, x = drive @ s.B.T + shocks[:, :n], np.empty((N, n)), s.x0
    for k in range(N):
        states[k], x = x, s.F @ x + pushes[k]
    return states @ s.H.T + drive @ s.D.T + shocks[:, n:] + s.y_offset


def dense_posterior(model, y, u=None, upto=None):
    """The log-likelihood of y[:upto], and the mean (N + 1, n) and covariance (N + 1, n, N + 1, n) of the states."""
    s, (N, m), n = as_numpy(model), y.shape, model.order
    P0 = (riccati(model) if s.P0 is None else s.P0) + s.P0_diffuse
    sources = scipy.linalg.block_diag(P0, *[np.block([[s.Q, s.S], [s.S.T, s.R]])] * N)
    pick = np.eye(len(sources))
    x_map, x_mean, y_map, y_mean = [pick[:n]], [s.x0], [], []
    for k, u_k in enumerate(_drive(model, u, N)):
        shock = pick[n + k * (n + m) :][: n + m]
        y_map.append(s.H @ x_map[k] + shock[n:])
        y_mean.append(s.H @ x_mean[k] + s.D @ u_k + s.y_offset)
        x_map.append(s.F @ x_map[k] + shock[:n])
        x_mean.append(s.F @ x_mean[k] + s.B @ u_k)
    seen = (~np.isnan(y) & (np.arange(N) < (N if upto is None else upto))[:, None]).ravel()
    X, Y, error = np.vstack(x_map), np.vstack(y_map)[seen], (y - np.array(y_mean)).ravel()[seen]
    V, cross = Y @ sources @ Y.T, X @ sources @ Y.T
    loglik = -0.5 * (np.linalg.slogdet(2 * np.pi * V)[1] + error @ np.linalg.solve(V, error))
    mean = np.array(x_mean) + (cross @ np.linalg.solve(V, error)).reshape(N + 1, n)
    cov = X @ sources @ X.T - cross @ np.linalg.solve(V, cross.T)
    return loglik, mean, cov.reshape(N + 1, n, N + 1, n)
