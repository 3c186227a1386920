"""Regression with noise on the regressors too, where least squares is biased.

With the true regressors eliminated, the Gaussian likelihood leaves the cost

    sum over k of (y[k] - K[k] params)^2 / (y_std[k]^2 + K_std[k]^2 params^2) / 2.

Total least squares minimises it in closed form when the deviations are the same for all samples.
"""

from typing import Any

import jax
import jax.numpy as jnp

from canonjax.arrays import Array, namespace
from canonjax.static.batching import looping_jit
from canonjax.static.factors import inverse_root, orthogonalise
from canonjax.static.inputs import as_deviation, as_regression, require
from canonjax.static.newton import minimise, stationary_point
from canonjax.static.result import Estimate, checked, from_root

_NO_FIT = (
    "K and y must have one best fit of finite slope, found none: the columns of K are dependent, "
    "or hold no signal above the noise that K_std gives them"
)


def total_least_squares(K: Any, y: Any, K_std: Any, y_std: Any) -> Estimate:
    """Minimise the squared distances from the samples to the fit, each axis in units of its noise's deviation.

    `K_std` is one deviation, or one for each column; 0 marks an exact column, such as an intercept's. Only the ratios
    of the deviations matter: their level comes from the residuals. K_std = y_std = 1 is orthogonal regression.
    """
    K, y = as_regression(K, y, estimates_noise=True)
    K_std, y_std = as_deviation("K_std", K_std, [(), K.shape[1:]]), as_deviation("y_std", y_std, [()])
    return _checked_fit(K, y, K_std, y_std, known=False)


def errors_in_variables(K: Any, y: Any, K_std: Any, y_std: Any) -> Estimate:
    """Maximum likelihood under independent Gaussian noise of known deviations on K and on y.

    `K_std` is one deviation, one for each column, or one for each entry of K; 0 marks what is exact. `y_std` is one
    deviation, or one for each sample.
    """
    K, y = as_regression(K, y, estimates_noise=False)
    K_std = as_deviation("K_std", K_std, [(), K.shape[1:], K.shape, *[y.shape] * (K.shape[1] == 1)])
    y_std = as_deviation("y_std", y_std, [(), y.shape])
    return _checked_fit(K, y, K_std.reshape(K.shape) if K_std.size == K.size else K_std, y_std, known=True)


def _checked_fit(K: Array, y: Array, K_std: Array, y_std: Array, *, known: bool) -> Estimate:
    xp = namespace(K_std, y_std)
    K_std, y_std = xp.broadcast_to(K_std, K.shape), xp.broadcast_to(y_std, y.shape)
    require("y_std", y_std, (y_std > 0) | (K_std > 0).any(axis=1), "positive where K_std is zero")
    return checked(_fit(K, y, K_std, y_std, known=known), _NO_FIT)


@looping_jit
def _fit(K: Array, y: Array, K_std: Array, y_std: Array, *, known: bool) -> Estimate:
    # The unknown is a move away from least squares in an orthonormal basis, where the cost is well conditioned.
    basis, inverse, full_rank = orthogonalise(K)
    origin = inverse @ (basis.T @ y)
    errors = y - K @ origin

    def residuals_and_variances(move: Array) -> tuple[Array, Array]:
        return errors - basis @ move, y_std**2 + K_std**2 @ (origin + inverse @ move) ** 2

    def cost(move: Array) -> Array:
        residuals, variances = residuals_and_variances(move)
        return jnp.sum(residuals**2 / variances) / 2

    def closed_form(_: Array) -> Array:
        return _total_move(inverse, origin, errors, *(jnp.sqrt(jnp.mean(std**2, axis=0)) for std in (K_std, y_std)))

    move = minimise(cost, closed_form(origin)) if known else stationary_point(cost, closed_form, origin)
    params = origin + inverse @ move
    residuals, variances = residuals_and_variances(move)
    # Each sample adds unknowns, so the inverse curvature is too small: the gradient's own spread is needed too.
    cleaned = basis + (residuals / variances)[:, None] * (K_std**2 * params[None, :]) @ inverse
    root, definite = inverse_root(jax.hessian(cost)(move))
    spread = inverse @ root @ root.T @ (cleaned / jnp.sqrt(variances)[:, None]).T
    level = 1.0 if known else 2 * cost(move) / (len(y) - len(params))
    return from_root(params, spread, full_rank & definite, level)


def _total_move(inverse: Array, origin: Array, errors: Array, K_std: Array, y_std: Array) -> Array:
    """From least squares to total least squares, or NaN if that is vertical or not unique.

    With [K, y] = Q R, the fit's normal is R^-1 v, for the first right singular vector v of diag(deviations) R^-1.
    That matrix is taken times the length of the errors, so that neither exact columns nor exact data divide by zero.
    """
    length = jnp.linalg.norm(errors)
    top = K_std[:, None] * jnp.column_stack([length * inverse, -origin])
    _, values, vectors = jnp.linalg.svd(jnp.nan_to_num(jnp.vstack([top, jnp.zeros(len(top) + 1).at[-1].set(y_std)])))
    unique = (values[0] - values[1] > 1e-10 * values[0]) & (jnp.abs(vectors[0, -1]) > 1e-7)
    return jnp.where(unique, -length * vectors[0, :-1] / vectors[0, -1], jnp.nan)
