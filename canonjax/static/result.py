"""What every static estimator returns, and how a failure reaches the user."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from canonjax.arrays import Array, is_traced, namespace


class Estimate(NamedTuple):
    """Parameters, shape (p,), and their covariance, shape (p, p). A pytree: vmap adds leading axes."""

    params: Array
    cov: Array

    @property
    def stderr(self) -> Array:
        """The standard deviation of each parameter."""
        xp = namespace(self)
        return xp.sqrt(xp.diagonal(xp.asarray(self.cov), axis1=-2, axis2=-1))

    @property
    def ok(self) -> Array:
        """False for a run that failed under jit or vmap. Call the estimator on that run alone to learn why."""
        xp = namespace(self)
        return xp.isfinite(xp.asarray(self.params)).all(-1) & xp.isfinite(xp.asarray(self.cov)).all((-2, -1))


def from_root(params: Array, root: Array, valid: Array = True, variance: Array = 1.0) -> Estimate:
    """The estimate with covariance `variance` root root'. All of it is NaN unless it is valid and finite."""
    estimate = Estimate(params, variance * (root @ root.T))
    usable = valid & estimate.ok
    return jax.tree.map(lambda leaf: jnp.where(usable, leaf, jnp.nan), estimate)


def checked(estimate: Estimate, reason: str) -> Estimate:
    """Raise for a failed estimate, where its values can be seen."""
    if not is_traced(estimate) and not estimate.ok:
        raise ValueError(reason)
    return estimate
