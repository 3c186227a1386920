"""Whether the covariance recursions have lost their digits, so that a record needs `square_root`.

The filter loses as many as an innovation's variance swings by: from a wide start, or from the end of a gap over which a
trend or an unstable mode has grown, to its usual size. It loses more where one sample's outputs all but predict each
other. The smoother's P - P W P loses a further factor, its skew, unless P is wide along the axes alone.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from canonjax.arrays import Array, namespace

# Up to these factors a log-likelihood errs by about 1e-5 nat, and a covariance by about 1e-5 of itself.
# Pairs are of the swing and of the loss within one sample.
_MOST_FOR_LOGLIK, _MOST_FOR_MOMENTS, _MOST_WITH_SKEW = (1e10, 1e9), (1e8, 1e8), 1e9
EXTREMES = 3  # for each output


def no_extremes(outputs: int) -> np.ndarray:
    return np.zeros((EXTREMES, outputs))


def extremes_at(variances: Array, precisions: Array, seen: Array, unsteady: Array) -> Array:
    """From the diagonals of Sigma_e and of its inverse. A maximum joins them over samples.

    A sample is `unsteady` if it is the first, has a gap or follows one. A rise elsewhere is only that from a small P0.
    """
    counted = jnp.where(seen & unsteady, variances, 0.0)
    return jnp.stack([counted, jnp.abs(seen / jnp.where(seen, variances, 1.0)), counted * precisions])


def skew_at(P: Array, W: Array) -> Array:
    return jnp.abs(P.diagonal() * W.diagonal()).sum()


def is_too_skewed(extremes: Array, skew: Array) -> Array:
    return _swing(extremes) * skew > _MOST_WITH_SKEW


def nan_if_lost(extremes: Array, wanted: Callable | None, skew: Array = 0.0) -> Array:
    """Otherwise zero: it is to be added to the log-likelihood."""
    over_time, at_once = _MOST_FOR_MOMENTS if wanted else _MOST_FOR_LOGLIK
    lost = (_swing(extremes) > over_time) | (extremes[2].max() > at_once) | is_too_skewed(extremes, skew)
    return namespace(lost).where(lost, np.nan, 0.0)


def _swing(extremes: Array) -> Array:
    """Summed over the outputs."""
    return extremes[0].dot(extremes[1])
