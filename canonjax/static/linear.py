"""The estimators that are linear in the measurements. They use QR factors, never the normal equations."""

from typing import Any

import jax.numpy as jnp

from canonjax.arrays import Array
from canonjax.static.batching import looping_jit
from canonjax.static.factors import DEPENDENT, orthogonalise, residual_variance, whiten
from canonjax.static.inputs import as_columns, as_finite, as_regression, as_root, as_vector
from canonjax.static.result import Estimate, checked, from_root


def least_squares(K: Any, y: Any, noise_cov: Any = None) -> Estimate:
    """Minimise the sum of the squares of y - K params.

    `noise_cov` is one variance, a variance for each sample, or a matrix. It sets the error bars and does not weight
    the fit. Without it the noise is taken as white, and its variance comes from the residuals.
    """
    K, y = as_regression(K, y, estimates_noise=noise_cov is None)
    noise_root = None if noise_cov is None else as_root("noise_cov", noise_cov, len(y))
    return checked(_ordinary(K, y, noise_root), DEPENDENT)


def weighted_least_squares(K: Any, y: Any, noise_cov: Any, *, relative: bool = False) -> Estimate:
    """Minimise e' noise_cov^-1 e for e = y - K params: the linear unbiased estimate of least variance.

    `noise_cov` is one variance, a variance for each sample, or a matrix. With `relative` it is known up to a factor,
    which comes from the residuals.
    """
    K, y = as_regression(K, y, estimates_noise=relative)
    return checked(_weighted(K, y, as_root("noise_cov", noise_cov, len(y)), relative=relative), DEPENDENT)


def bayes(K: Any, y: Any, noise_cov: Any, prior_mean: Any, prior_cov: Any) -> Estimate:
    """The posterior mean and covariance under Gaussian noise and a Gaussian prior. K may have any rank.

    Each covariance is one variance, a vector of variances, or a matrix.
    """
    y = as_vector("y", y)
    K = as_columns("K", K, len(y))
    size = K.shape[1]
    noise_root, prior_root = as_root("noise_cov", noise_cov, len(y)), as_root("prior_cov", prior_cov, size)
    posterior = _posterior(K, y, noise_root, as_finite("prior_mean", prior_mean, [(), (size,)]), prior_root)
    return checked(posterior, "prior_cov must determine what K does not, found it too wide to do so in float64")


def instrumental_variables(K: Any, y: Any, instruments: Any) -> Estimate:
    """Two-stage least squares, for noisy regressors. The error bars are for white noise.

    The instruments must be correlated with the true regressors and not with any noise on K or y: a second, independent
    measurement of K will do. An exact column of K is its own instrument.
    """
    K, y = as_regression(K, y, estimates_noise=True)
    instruments = as_columns("instruments", instruments, len(y))
    if not K.shape[1] <= instruments.shape[1] <= len(y):
        raise ValueError(f"instruments must have {K.shape[1]} to {len(y)} columns, found {instruments.shape[1]}")
    return checked(
        _instrumented(K, y, instruments),
        "K and instruments must each have independent columns, and the instruments must be correlated with every "
        "combination of the columns of K; found that instruments' K has deficient rank",
    )


@looping_jit
def _ordinary(K: Array, y: Array, noise_root: Array | None) -> Estimate:
    basis, inverse, full_rank = orthogonalise(K)
    params = inverse @ (basis.T @ y)
    if noise_root is None:
        return from_root(params, inverse, full_rank, residual_variance(y - K @ params, K.shape[1]))
    coloured = basis.T * noise_root[None, :] if noise_root.ndim == 1 else basis.T @ noise_root
    return from_root(params, inverse @ coloured, full_rank)


@looping_jit
def _weighted(K: Array, y: Array, noise_root: Array, *, relative: bool) -> Estimate:
    rows = whiten(noise_root, jnp.column_stack([K, y]))
    return _ordinary(rows[:, :-1], rows[:, -1], None if relative else jnp.ones_like(y))


@looping_jit
def _posterior(K: Array, y: Array, noise_root: Array, prior_mean: Array, prior_root: Array) -> Estimate:
    """The prior is one more measurement of each parameter."""
    size = K.shape[1]
    prior = jnp.column_stack([jnp.eye(size), jnp.broadcast_to(prior_mean, (size,))])
    rows = jnp.vstack([whiten(noise_root, jnp.column_stack([K, y])), whiten(prior_root, prior)])
    return _ordinary(rows[:, :-1], rows[:, -1], jnp.ones(len(rows)))


@looping_jit
def _instrumented(K: Array, y: Array, instruments: Array) -> Estimate:
    regressors, span = orthogonalise(K), orthogonalise(instruments)
    # Its singular values are the canonical correlations, so they are judged against 1.
    overlap = orthogonalise(span.basis.T @ regressors.basis, lengths=jnp.sqrt(len(y)))
    root = regressors.inverse @ overlap.inverse
    params = root @ (overlap.basis.T @ (span.basis.T @ y))
    valid = regressors.full_rank & span.full_rank & overlap.full_rank
    return from_root(params, root, valid, residual_variance(y - K @ params, K.shape[1]))
