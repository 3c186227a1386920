"""What a wider prior on the first state changes, given a filter that was started with a narrower one.

A change `shift` of the first state moves the innovations linearly, so the record's evidence on it is the smoother's
adjoint r and its covariance W at the first sample. Working from these keeps a very wide prior out of the covariance
recursion, where it would cancel all the digits of a precise measurement.
"""

from typing import NamedTuple

import jax.numpy as jnp

from canonjax.arrays import Array
from canonjax.linalg import mm, solve, symmetric


class FirstState(NamedTuple):
    """The posterior of the shift, for records (one a row) that share W."""

    shift: Array
    cov: Array
    r: Array  # the adjoint under the wider prior: the log-likelihood's slope in x0
    W: Array  # its covariance
    cost: Array  # what the shifts add to -2 log-likelihood, beside the squares of the shifted innovations
    logdet: Array  # the part of `cost` that the prior's width alone causes

    @property
    def slope(self) -> Array:
        """Of the log-likelihood, in the first state's covariance."""
        return (self.r.T @ self.r - len(self.r) * self.W) / 2


def widen(r: Array, W: Array, widening: Array | None) -> FirstState:
    """`r` has shape (records, n). `widening` may be indefinite, as long as the whole prior is a covariance."""
    if widening is None:
        return FirstState(jnp.zeros_like(r), jnp.zeros_like(W), r, W, jnp.zeros(()), jnp.zeros(()))
    n = len(W)
    # Pivoting needs the states in comparable units.
    scale = jnp.sqrt(jnp.where(jnp.diagonal(W) > 0, jnp.diagonal(W), 1.0))[:, None]
    solved, logdet = solve(jnp.eye(n) + mm(W, widening) / scale * scale.T, jnp.hstack([r.T, W, jnp.eye(n)]) / scale)
    solved *= scale
    r, W, shrink = solved[:, : -2 * n].T, solved[:, -2 * n : -n], solved[:, -n:]
    shift, logdet = mm(r, widening), len(r) * logdet
    return FirstState(shift, symmetric(mm(widening, shrink)), r, symmetric(W), logdet + jnp.sum(shift * r), logdet)


def after_shift(r: Array, W: Array, widening: Array | None) -> FirstState:
    """For one record, whose adjoint `r` is the one under the wider prior already."""
    first = widen(jnp.zeros((1, len(W))), W, widening)  # which records that share W also share
    shift = first.shift if widening is None else mm(r[None], widening)
    return first._replace(shift=shift, r=r[None], cost=first.logdet + jnp.sum(shift * r))
