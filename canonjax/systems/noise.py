"""Other splits of a model's noise that give the same outputs."""

import warnings

import jax
import numpy as np

from canonjax.model import Model
from canonjax.systems.compare import SAME, response_gap
from canonjax.systems.concrete import as_concrete, changed
from canonjax.systems.scales import covariance_root, deviations, nonzero, output_scale
from canonjax.systems.semidefinite import most_definite
from canonjax.systems.similarity import in_basis
from canonjax.systems.structure import observability_matrix

MAX_UNCORRELATED_ORDER = 40


def innovations_form(model: Model) -> Model:
    """The same system driven by its innovations alone: Q = K Sigma_e K', S = K Sigma_e and R = Sigma_e.

    The state becomes the steady-state filter's prediction, so P0 falls by that filter's P.
    """
    host = as_concrete(model)
    P, K, Sigma_e = _steady(host)
    root = K @ covariance_root(Sigma_e)
    return jax.device_put(changed(host, Q=root @ root.T, S=K @ Sigma_e, R=Sigma_e, **_shifted_start(host, -P)))


def uncorrelated_form(model: Model) -> Model:
    """The same system with S = 0, in the same basis. Of the many such Q and R, it gives one well inside their set.

    Not every system has one: its outputs may need the state's and the measurement's noise to be correlated.
    """
    host = as_concrete(model)
    if not host.S.any():
        return model
    if host.order > MAX_UNCORRELATED_ORDER:
        raise ValueError(f"model has {host.order} states, above the limit of {MAX_UNCORRELATED_ORDER} for this search")
    outputs = output_scale(host)
    T, inverse = _whitening(host, outputs)
    X = inverse @ _uncorrelating_shift(in_basis(host, T, inverse), outputs) @ inverse.T
    F, H = host.F, host.H
    Q = _semidefinite(host.Q + X - F @ X @ F.T, T, inverse)
    R = _semidefinite(host.R - H @ X @ H.T, np.diag(1 / outputs), np.diag(outputs))
    candidate = changed(host, Q=Q, R=R, S=np.zeros_like(host.S))
    if not response_gap(host, candidate) <= SAME:
        raise ValueError(
            "model has no form with S = 0 on these states: no positive semidefinite Q and R give its spectrum. "
            "Keep S, with noise='correlated' or noise='innovations'"
        )
    return jax.device_put(changed(candidate, **_shifted_start(host, X)))


def _steady(model: Model) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    from canonjax.kalman.inference import steady_state

    steady = steady_state(model)
    return np.asarray(steady.P), np.asarray(steady.K), np.asarray(steady.Sigma_e)


def _whitening(model: Model, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """T and its inverse, for a basis in which the outputs show all observable directions equally."""
    rows = observability_matrix(changed(model, H=model.H / outputs[:, None]))
    weights = nonzero(np.linalg.norm(rows, axis=0))
    _, sizes, axes = np.linalg.svd(rows / weights, full_matrices=False)
    sizes = np.maximum(sizes, 1e-5)
    return sizes[:, None] * axes * weights, axes.T / sizes / weights[:, None]


def _uncorrelating_shift(model: Model, outputs: np.ndarray) -> np.ndarray:
    """The symmetric X with F X H' = S that makes Q + X - F X F' and R - H X H' most positive.

    Each symmetric X gives noise with the same spectrum, and a state whose covariance is larger by X.
    """
    n, F, H = model.order, model.F, model.H / outputs[:, None]
    rows, columns = np.triu_indices(n)
    units = np.zeros((len(rows), n, n))
    units[np.arange(len(rows)), rows, columns] = units[np.arange(len(rows)), columns, rows] = 1
    effects = (F @ units @ H.T).reshape(len(units), -1)
    left, sizes, right = np.linalg.svd(effects, full_matrices=len(units) > effects.shape[1])
    rank = np.sum(sizes > 1e-11 * sizes.max())
    X = np.tensordot(left[:, :rank] @ (right[:rank] @ (model.S / outputs).ravel() / sizes[:rank]), units, 1)
    free = np.tensordot(left[:, rank:].T, units, 1)

    def noise(shift: np.ndarray, Q: np.ndarray | float = 0, R: np.ndarray | float = 0) -> np.ndarray:
        corner = np.zeros((*shift.shape[:-2], n, len(H)))
        return np.block([[Q + shift - F @ shift @ F.T, corner], [corner.mT, R - H @ shift @ H.T]])

    amounts = most_definite(noise(X, model.Q, model.R / np.outer(outputs, outputs)), noise(free))
    return X + np.tensordot(amounts, free, 1)


def _semidefinite(matrix: np.ndarray, T: np.ndarray, inverse: np.ndarray) -> np.ndarray:
    """The matrix without the negative part that it has in the basis T."""
    variances, axes = np.linalg.eigh(T @ matrix @ T.T)
    root = inverse @ axes * np.sqrt(np.maximum(variances, 0))
    return root @ root.T


def _shifted_start(model: Model, X: np.ndarray) -> dict[str, np.ndarray]:
    """P0 + X, which keeps the likelihood. What P0 cannot give up comes out of P0_diffuse."""
    if model.P0 is None:
        return {}
    spread = nonzero(deviations(model.P0) + deviations(X))
    scaling = np.diag(1 / spread), np.diag(spread)
    for name, wanted in (("P0", model.P0 + X), ("P0_diffuse", model.P0 + X + model.P0_diffuse)):
        found = _semidefinite(wanted, *scaling)
        start = {"P0": np.zeros_like(X), name: found}
        slack = 1e-8 * np.outer(spread, spread) + 1e-12 * np.outer(deviations(wanted), deviations(wanted))
        if np.all(np.abs(found - wanted) <= slack):
            return start
    warnings.warn(
        "P0 is smaller than this form of the noise can express, so the first samples get more variance and the "
        "likelihood changes. With P0=None it is kept.",
        stacklevel=3,
    )
    return start if model.P0_diffuse.any() else {"P0": found}
