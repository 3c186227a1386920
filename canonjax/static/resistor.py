"""Three estimators of a resistance from repeated noisy readings of one voltage and one current."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from canonjax.arrays import Array, as_choice, namespace
from canonjax.static.factors import residual_variance
from canonjax.static.inputs import EPS, as_deviation, as_finite, as_vector, require
from canonjax.static.result import Estimate, checked, from_root

_DIVISORS = {"sa": "each current", "ls": "the mean square current", "ev": "the mean current"}


def resistance(u: Any, i: Any, method: str = "ev") -> Estimate:
    """The resistance R0 = u0 / i0, from voltages u and currents i.

    "ev" is mean(u) / mean(i), and tends to R0.
    "ls" is mean(u i) / mean(i^2), and tends to R0 / (1 + i_std^2 / i0^2).
    "sa" is mean(u / i). It tends to about R0 (1 + i_std^2 / i0^2), or to nothing if the current can be near zero.

    The covariance is the spread about that limit, estimated from the readings. It does not include the bias.
    """
    method = as_choice("method", method, _DIVISORS)
    u, i = as_vector("u", u), as_vector("i", i)
    if len(u) != len(i) or len(u) < 2:
        raise ValueError(f"u and i must have the same length, at least 2; found {len(u)} and {len(i)}")
    return checked(_ratio(u, i, method), f"i must not make {_DIVISORS[method]} zero: method {method!r} divides by it")


def resistance_variance(u0: Any, i0: Any, u_std: Any, i_std: Any, samples: Any) -> Array:
    """The variance of all three estimators at low noise: R0^2 (u_std^2 / u0^2 + i_std^2 / i0^2) / samples.

    The arguments broadcast.
    """
    u0, i0, samples = as_finite("u0", u0), as_finite("i0", i0), as_finite("samples", samples)
    u_std, i_std = as_deviation("u_std", u_std), as_deviation("i_std", i_std)
    require("i0", i0, i0 != 0, "non-zero")
    require("samples", samples, samples >= 1, "at least 1")
    return (u_std**2 + (u0 / i0 * i_std) ** 2) / (i0**2 * namespace(samples).where(samples >= 1, samples, jnp.nan))


@functools.partial(jax.jit, static_argnames="method")
def _ratio(u: Array, i: Array, method: str) -> Estimate:
    """Each estimator is a ratio of two means, whose variance follows by linearising it."""
    above, below = {"sa": (u / i, jnp.ones_like(i)), "ls": (u * i, i * i), "ev": (u, i)}[method]
    ratio = above.mean() / below.mean()
    variance = residual_variance((above - ratio * below) / below.mean(), 1) / len(u)
    return from_root(ratio[None], jnp.eye(1), jnp.abs(below.mean()) > 100 * EPS * jnp.abs(below).mean(), variance)
