"""Axes along which the objective's curvature is about one, for optimizers that use only its gradient.

A small model takes them from the information matrix. A large one takes them from the information's part at lag 0, a
block of parameters at a time, and never builds a matrix with a row for each parameter.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from canonjax.arrays import Array
from canonjax.estimate.kronecker import Partition, Whitening, inverse_root, partition_of
from canonjax.estimate.objective import bends, curvature, divide, least_damped_root
from canonjax.estimate.problem import Data
from canonjax.forms.layout import Layout
from canonjax.kalman.estep.expectation import Expectation
from canonjax.kalman.estep.information import visibility
from canonjax.kalman.system import System
from canonjax.linalg import sandwich, solve

_OVERSTATED = 1e3  # the allowance for slopes that are flatter than blockwise axes take them to be
_FLOOR = 1e-3  # the least curvature of a covariance's factor, as a share of the most


class Block(NamedTuple):
    """A step V moves a matrix of coordinates by left (scale * V) right'."""

    left: Array
    scale: Array
    right: Array


class BlockAxes(NamedTuple):
    lone: Array  # the scale of each coordinate that is in no block
    theta: Whitening
    blocks: tuple[Block, ...]


Axes = Array | BlockAxes


class Assessment(NamedTuple):
    remaining: Array  # the nats between here and the maximum, by the local model
    axes: Axes
    hidden: Array  # the part of `remaining` that collapsed factors could gain
    nudge: Array  # as in `Curvature`


def assessment(
    layout: Layout, data: Data, x: Array, system: System, expected: Expectation, gradient: Array, blockwise: bool,
    damping: float = 1e-4,
) -> Assessment:  # fmt: skip
    if blockwise:
        axes, hidden, nudge = _block_axes(layout, x, system, expected)
        remaining = jnp.sum(slope_along(layout, axes, gradient) ** 2) / 2 + hidden
        return Assessment(_OVERSTATED * remaining, axes, hidden, nudge)
    model = curvature(layout, data, x, system, expected)
    remaining = jnp.sum(divide(least_damped_root(model), gradient) ** 2) / 2 + model.hidden
    axes = divide(least_damped_root(model, damping), jnp.eye(len(x)), transposed=True)
    return Assessment(remaining, axes, model.hidden, model.nudge)


def blank_axes(layout: Layout, blockwise: bool) -> Axes:
    if not blockwise:
        return np.eye(layout.size)
    shapes = (own.shape for own in _places(layout))
    blocks = tuple(Block(np.eye(rows), np.zeros((rows, columns)), np.eye(columns)) for rows, columns in shapes)
    return BlockAxes(np.zeros(layout.size), _partition(layout).blank(), blocks)


def move_along(layout: Layout, axes: Axes, v: Array) -> Array:
    """The change of the coordinates for a step v."""
    if not isinstance(axes, BlockAxes):
        return axes @ v
    span = slice(len(layout.own), len(layout.own) + layout.theta.count)
    partition = _partition(layout)
    step = (axes.lone * v).at[span].set(partition.move(axes.theta, v[span][np.argsort(partition.order)]))
    for places, block in zip(_places(layout), axes.blocks, strict=True):
        free = places >= 0
        moved = block.left @ (block.scale * free * v[places]) @ block.right.T
        step = step.at[places[free]].set(moved[free], unique_indices=True)
    return step


def slope_along(layout: Layout, axes: Axes, gradient: Array) -> Array:
    return jax.linear_transpose(functools.partial(move_along, layout, axes), gradient)(gradient)[0]


def _block_axes(layout: Layout, x: Array, system: System, expected: Expectation) -> tuple[BlockAxes, Array, Array]:
    """With the hidden gain and the nudge."""
    n, m, N, shifts = system.order, layout.outputs, expected.signals.samples, len(layout.own)
    seen, (root, first_root) = visibility(system, expected), layout.roots(x)
    bent = bends(layout, x, expected, seen)
    records, W = len(expected.first.r), expected.first.W
    moment = expected.square[:-m, :-m].at[:n, :n].add(N * expected.steady.P)
    if layout.is_innovations:
        gain = Block(inverse_root(seen[:n, :n]), jnp.full((n, m), N**-0.5), inverse_root(root[n:] @ root[n:].T))
        blocks = [gain, Block(root[n:], (N * (1 + jnp.eye(m))) ** -0.5, jnp.eye(m))]
        variances = jnp.ones(layout.factor.count)
    else:
        blocks = [_factor_block(seen[own], root[own], bent.noise[own], N) for own in _covariance_blocks(layout)]
        variances = layout.factor.total(N * seen * (2 * seen * root**2 + _FLOOR) + bent.noise)
    if layout.start == "estimated":
        mean = Block(inverse_root(records * W), jnp.ones((n, 1)), jnp.eye(1))
        blocks += [mean, _factor_block(W, first_root, bent.first_state, records)]

    places, _, spreads = layout.prior
    precisions = np.bincount(places, spreads**-2.0, len(layout.names))[shifts : shifts + layout.theta.count]
    if layout.offset:
        blocks.append(_offset_block(system, expected, seen[n:, n:], precisions[-m:]))
        moment = moment.at[-1, :-1].set(0.0).at[:-1, -1].set(0.0)
    theta = _partition(layout).whitening(seen, moment, precisions)
    drifts = N * jnp.diagonal(sandwich(system.theta[:, n : n + shifts].T, seen))
    lone = jnp.concatenate([drifts, jnp.zeros(layout.theta.count), variances])
    lone = jnp.pad(lone, (0, layout.size - len(lone)))
    return BlockAxes(jnp.where(lone > 0, lone, 1.0) ** -0.5, theta, tuple(blocks)), bent.hidden, bent.nudge


def _factor_block(seen: Array, root: Array, bend: Array, count: Array) -> Block:
    """The curvature is a sum of two Kronecker products, which one pair of bases makes diagonal."""
    inverse = inverse_root(seen)
    pulls, left = jnp.linalg.eigh(sandwich(inverse.T, bend))
    shares, right = jnp.linalg.eigh(sandwich(root.T, seen))
    return Block(inverse @ left, (jnp.abs(pulls)[:, None] + count * (2 * shares + _FLOOR)) ** -0.5, right)


def _offset_block(system: System, expected: Expectation, seen: Array, precisions: Array) -> Block:
    """A filter absorbs most of a constant along a slow mode, so lag 0 would overstate the curvature a hundredfold."""
    gain, (m, n) = expected.steady, system.H.shape
    absorbed = system.H @ solve((1 + _FLOOR) * jnp.eye(n) - gain.A, gain.K)[0]
    each = sandwich(jnp.eye(m) - absorbed.T, gain.weight) + _FLOOR * seen
    return Block(inverse_root(expected.signals.samples * each + jnp.diag(precisions)), jnp.ones((m, 1)), jnp.eye(1))


def _partition(layout: Layout) -> Partition:
    places = layout.prior[0] - len(layout.own)
    return partition_of(layout.theta, tuple(places[(places >= 0) & (places < layout.theta.count)].tolist()))


def _covariance_blocks(layout: Layout) -> list[tuple[np.ndarray, ...]]:
    """Those of the noise that are wholly free and hold more than one variance."""
    rows = map(np.flatnonzero, np.unique(layout.noise.free, axis=0))
    return [np.ix_(own, own) for own in rows if len(own) > 1]


@functools.lru_cache(maxsize=64)
def _places(layout: Layout) -> list[np.ndarray]:
    """For each block, the coordinate at each of its entries, or -1."""
    n, first = layout.form.order, len(layout.own) + layout.theta.count
    index = np.where(layout.factor.free, first + layout.factor.index, -1)
    places = np.split(index, [n]) if layout.is_innovations else [index[own] for own in _covariance_blocks(layout)]
    start = np.arange(first + layout.factor.count, layout.size)
    places += [start[:n, None], start[n:].reshape(n, n)] if len(start) else []
    return [*places, layout.offset_places[:, None]] if layout.offset else places
