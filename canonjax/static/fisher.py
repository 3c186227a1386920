"""The Fisher information of any likelihood, as an average over simulated experiments, and the bound it sets."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from canonjax.arrays import Array, as_choice, is_traced
from canonjax.static.factors import inverse_root
from canonjax.static.inputs import as_finite, as_vector
from canonjax.static.result import Estimate, checked, from_root

LogLikelihood = Callable[[Array, Any], Array]
_CHUNK = 256
# The average of squared scores has a relative error of about sqrt(2 / draws).
_FEWEST_SCORES = 100


def fisher_information(loglik: LogLikelihood, params: Any, draws: Any, *, method: str = "score") -> Array:
    """The information in one experiment, whose log-likelihood (or its terms) is loglik(params, data).

    `draws` holds the data of many experiments simulated at `params`, along its first axis: an array, or a tuple or
    dictionary of arrays. "score" averages the gradient's outer product, and holds for kinked likelihoods too.
    "hessian" averages minus the curvature. It needs a smooth likelihood, and is exact from one draw where the curvature
    does not depend on the data. From one measured record it gives the observed information.
    """
    method = as_choice("method", method, ("score", "hessian"))
    params, draws = as_vector("params", params), _as_draws(draws)
    runs = len(jax.tree.leaves(draws)[0])
    if method == "score" and runs < _FEWEST_SCORES:
        raise ValueError(
            f"draws must hold at least {_FEWEST_SCORES} experiments for method='score', found {runs}; "
            "method='hessian' can do with one"
        )
    # Traced afresh on each call: a cached trace would miss changes to the data that loglik refers to.
    information, finite, centred = jax.jit(functools.partial(_average, loglik, method=method))(params, draws)
    if not is_traced(information) and not finite:
        raise ValueError("loglik and its derivatives must be finite at params for all draws, found NaN or infinity")
    if not is_traced(information) and not centred:
        raise ValueError(
            "the gradient of loglik must average to zero over draws, found it over 6 standard errors away. Simulate "
            "draws at params, and keep every term of loglik that depends on them. No bound exists if the range of "
            "the data depends on params"
        )
    return information


def cramer_rao(loglik: LogLikelihood, params: Any, draws: Any, *, method: str = "score") -> Estimate:
    """`params`, with the least covariance that an unbiased estimator can have: the inverse of `fisher_information`."""
    information = fisher_information(loglik, params, draws, method=method)
    return checked(
        _bound(as_vector("params", params), information),
        "the Fisher information must be positive definite, found that it is not: loglik does not determine all of "
        "params, draws are too few, or method='hessian' met a likelihood with kinks",
    )


def _as_draws(draws: Any) -> Any:
    def convert(leaf: Any) -> Array:
        numbers = as_finite("draws", leaf)
        # Counts and labels keep their type, so that loglik can index with them.
        whole = getattr(getattr(leaf, "dtype", None), "kind", "f") in "iu"
        return numbers.astype(int) if whole else numbers

    draws = jax.tree.map(convert, draws, is_leaf=lambda node: isinstance(node, list))
    shapes = [leaf.shape for leaf in jax.tree.leaves(draws)]
    if len({shape[:1] for shape in shapes}) != 1 or shapes[0][:1] in ((), (0,)):
        raise ValueError(f"draws must have one first axis, of one or more experiments; found shapes {shapes}")
    return draws


def _average(loglik: LogLikelihood, params: Array, draws: Any, method: str) -> tuple[Array, Array, Array]:
    """The information (NaN on failure), whether all was finite, and whether the scores average to zero."""

    def total(point: Array, data: Any) -> Array:
        return jnp.sum(loglik(point, data))

    derivative = jax.grad(total) if method == "score" else jax.hessian(total)
    values, derivatives = jax.lax.map(
        lambda data: (total(params, data), derivative(params, data)), draws, batch_size=_CHUNK
    )
    if method == "score":
        information = derivatives.T @ derivatives / len(values)
        centred = jnp.all(len(values) * derivatives.mean(axis=0) ** 2 <= 6**2 * jnp.diagonal(information))
    else:
        information, centred = -derivatives.mean(axis=0), jnp.array(True)
    finite = jnp.isfinite(values).all() & jnp.isfinite(information).all()
    return jnp.where(finite & centred, information, jnp.nan), finite, centred


@jax.jit
def _bound(params: Array, information: Array) -> Estimate:
    return from_root(params, *inverse_root(information))
