"""Maximum likelihood for a regression, and the maximum of any smooth likelihood or posterior."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from canonjax.arrays import Array, as_choice
from canonjax.static.factors import inverse_root
from canonjax.static.inputs import as_vector
from canonjax.static.linear import least_squares
from canonjax.static.newton import MAX_STEPS, minimise
from canonjax.static.result import Estimate, checked, from_root
from canonjax.static.robust import fit_absolute


def maximum_likelihood(K: Any, y: Any, noise: str = "gaussian") -> Estimate:
    """The most likely parameters under white "gaussian" or "laplace" noise of unknown level.

    These are least squares and least absolute values. The covariance is the Cramér-Rao bound for that noise.
    """
    if as_choice("noise", noise, ("gaussian", "laplace")) == "gaussian":
        return least_squares(K, y)
    return fit_absolute(K, y, laplace=True)


def maximum_a_posteriori(
    loglik: Callable[[Array], Array], init: Any, log_prior: Callable[[Array], Array] | None = None
) -> Estimate:
    """The maximum of loglik(params) + log_prior(params) uphill from `init`. Without a prior: maximum likelihood.

    Both functions are written with jax.numpy and take a vector. They return a number, or terms that are summed, and
    must be twice differentiable at the maximum. The covariance is the inverse of the curvature there.
    """

    def cost(params: Array) -> Array:
        return -jnp.sum(loglik(params)) - (0.0 if log_prior is None else jnp.sum(log_prior(params)))

    # Traced afresh on each call: a cached trace would miss changes to the data that the functions refer to.
    @jax.jit
    def solve(start: Array) -> Estimate:
        params = minimise(cost, start)
        return from_root(params, *inverse_root(jax.hessian(cost)(params)))

    start = as_vector("init", init)
    return checked(
        solve(start),
        f"found no strict, smooth maximum of loglik + log_prior within {MAX_STEPS} steps of init. Both must be finite "
        "at init, every parameter must be determined, and the maximum must not lie on a kink, on a boundary or at "
        "infinity. For Laplace noise use least_absolute_values; for a positive parameter fit its logarithm",
    )
