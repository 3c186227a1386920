"""Checks at the edge: shapes always, values unless they are traced."""

from collections.abc import Collection
from typing import Any

import numpy as np

from canonjax.arrays import Array, as_float, is_traced, namespace
from canonjax.precision import require_float64

EPS = float(np.finfo(float).eps)


def require(name: str, values: Array, holds: Array, expected: str) -> None:
    """Name the first of the values for which the condition does not hold."""
    if not is_traced(holds) and not np.all(holds):
        index = np.argwhere(~np.asarray(holds))[0].tolist()
        place = f" at index {', '.join(map(str, index))}" if index else ""
        raise ValueError(f"{name} must be {expected}, found {values[tuple(index)]}{place}")


def as_finite(name: str, value: Any, shapes: Collection[tuple[int, ...]] = ()) -> Array:
    """Finite numbers, in one of the shapes if any are given."""
    require_float64()
    array = as_float(name, value)
    if shapes and array.shape not in shapes:
        raise ValueError(f"{name} must have shape {' or '.join(map(str, shapes))}, found {array.shape}")
    require(name, array, namespace(array).isfinite(array), "finite")
    return array


def as_vector(name: str, value: Any) -> Array:
    """A vector, from a number, a vector or one column."""
    array = as_finite(name, value)
    if not array.size or array.shape[1:] not in ((), (1,)):
        raise ValueError(f"{name} must be a non-empty vector, found shape {array.shape}; use jax.vmap for a batch")
    return array.reshape(-1)


def as_columns(name: str, value: Any, samples: int) -> Array:
    """A matrix with a row for each sample; a vector is one column."""
    array = as_finite(name, value)
    if array.ndim not in (1, 2) or len(array) != samples or not array.size:
        raise ValueError(f"{name} must have a row for each of the {samples} samples of y, found shape {array.shape}")
    return array.reshape(samples, -1)


def as_regression(K: Any, y: Any, *, estimates_noise: bool) -> tuple[Array, Array]:
    """Regressors and measurements, with enough samples for the parameters and, if asked, the noise level."""
    y = as_vector("y", y)
    K = as_columns("K", K, len(y))
    needed = K.shape[1] + estimates_noise
    if len(y) < needed:
        unknowns = f"{K.shape[1]} parameters" + " and the noise level" * estimates_noise
        raise ValueError(f"y must have at least {needed} samples to estimate {unknowns}, found {len(y)}")
    return K, y


def as_deviation(name: str, value: Any, shapes: Collection[tuple[int, ...]] = ()) -> Array:
    """Standard deviations, which may be zero. A negative one that is traced becomes NaN."""
    array = as_finite(name, value, shapes)
    require(name, array, array >= 0, "zero or positive")
    return namespace(array).where(array >= 0, array, np.nan)


def as_root(name: str, value: Any, size: int) -> Array:
    """The square root of a covariance: deviations from one variance or a vector, a Cholesky factor from a matrix."""
    cov = as_finite(name, value, [(), (size,), (size, size)])
    xp = namespace(cov)
    variances = xp.diagonal(cov) if cov.ndim == 2 else cov
    require(f"the variances in {name}", variances, variances > 0, "positive")
    deviations = xp.broadcast_to(xp.sqrt(variances), (size,))
    if cov.ndim < 2:
        return deviations
    # Judged as correlations, so that units do not matter.
    correlation = cov / xp.outer(deviations, deviations)
    symmetric = abs(correlation - correlation.T) < 1e-6
    require(name, cov, symmetric, "symmetric")
    return deviations[:, None] * xp.where(symmetric.all(), _cholesky(name, correlation), np.nan)


def _cholesky(name: str, correlation: Array) -> Array:
    xp = namespace(correlation)
    try:
        factor = xp.linalg.cholesky(correlation)
    except np.linalg.LinAlgError:
        factor = np.zeros_like(correlation)
    definite = xp.all(xp.diagonal(factor) ** 2 > 10 * len(factor) * EPS)
    if not is_traced(definite) and not definite:
        least = np.linalg.eigvalsh(correlation)[0]
        raise ValueError(f"{name} must be positive definite, found an eigenvalue of {least:.2g} in its correlations")
    return xp.where(definite, factor, np.nan)
