"""Sums over a record of what a constant gain does to its uncertainty, in log N steps instead of N.

A span of 2 h or 2 h + 1 samples is two spans of h, and perhaps one sample more. The predictor need not forget.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from canonjax.arrays import Array
from canonjax.linalg import mm, sandwich, symmetric


class Span(NamedTuple):
    power: Array  # A to the span's length
    W: Array  # what its samples say of its first state

    def then(self, later: "Span") -> "Span":
        return Span(mm(later.power, self.power), self.W + sandwich(self.power.T, later.W))

    def only_if(self, there: Array) -> "Span":
        return Span(jnp.where(there, self.power, jnp.eye(len(self.W))), jnp.where(there, self.W, 0.0))


class Halving(NamedTuple):
    """A record's spans, from the shortest up."""

    sample: Span
    halves: Span
    odd: Array
    W: Array  # of the whole record

    @classmethod
    def of(cls, sample: Span, length: Array, longest: int) -> "Halving":
        def doubled(half: Span, odd: Array) -> tuple[Span, Span]:
            return half.then(half).then(sample.only_if(odd)), half

        odd = (length >> jnp.arange(longest.bit_length())[::-1]) % 2 == 1
        whole, halves = lax.scan(doubled, sample.only_if(False), odd)
        return cls(sample, halves, odd, symmetric(whole.W))

    def uncertainty(self, cov: Array) -> Array:
        """The sum over the samples of what [r; x] varies with a first state of this covariance, less r's own W."""

        def halved(carry: tuple, level: tuple[Span, Array]) -> tuple[tuple, None]:
            (ends, count, total), (half, odd) = carry, level
            ends, last = _cut(ends, count, mm(half.power, half.power), self.sample.only_if(odd))
            return (sum(_cut(ends, count, half.power, half)), 2 * count, total + odd * last), None

        ends = jnp.pad(cov, (len(cov), 0))
        return lax.scan(halved, (ends, 1.0, 0 * ends), (self.halves, self.odd), reverse=True)[0][-1]


def _cut(ends: Array, count: Array, earlier: Array, later: Span) -> tuple[Array, Array]:
    """`ends` sums the moments of [last r; first x] over `count` like spans. This gives those of their two parts."""
    unit, zero = jnp.eye(len(earlier)), jnp.zeros_like(earlier)
    first = sandwich(jnp.block([[later.power.T, -mm(later.W, earlier)], [zero, unit]]), ends)
    second = sandwich(jnp.block([[unit, zero], [zero, earlier]]), ends)
    return first - count * jnp.pad(later.W, (0, len(earlier))), second
