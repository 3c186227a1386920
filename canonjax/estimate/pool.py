"""A pytree with a row for each of many items, kept on the host or on an accelerator."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from canonjax.arrays import Array


def take(tree: Any, rows: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[rows], tree)


def put(tree: Any, rows: Any, values: Any) -> None:
    for leaf, new in zip(jax.tree.leaves(tree), jax.tree.leaves(values), strict=True):
        leaf[rows] = new


def stack(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.array(leaves), *trees)


def concatenate(trees: list[Any]) -> Any:
    return trees[0] if len(trees) == 1 else jax.tree.map(lambda *leaves: np.concatenate(leaves), *trees)


def filled_up(rows: np.ndarray, width: int) -> np.ndarray:
    """The rows, and then the first of them again until there are `width`."""
    return np.concatenate([rows, rows[:1].repeat(width - len(rows))])


def zero_rows(like: Any, count: int) -> Any:
    return jax.tree.map(lambda leaf: np.zeros((count, *np.shape(leaf)), np.result_type(leaf)), like)


class Pool:
    """On the host."""

    def __init__(self, tree: Any) -> None:
        self.tree = tree

    def fetch(self, rows: np.ndarray) -> Any:
        return take(self.tree, rows)

    def store(self, rows: np.ndarray, values: Any) -> None:
        put(self.tree, rows, values)

    def fill(self, rows: np.ndarray, value: Any) -> None:
        """The same value for each row."""
        put(self.tree, rows, value)


class DevicePool(Pool):
    """Rows cross to and from the host in a few fixed numbers, as each is compiled."""

    def __init__(self, like: Any, count: int, device: Any) -> None:
        self.device, self.count = device, _few_sizes(count, 2)
        self.tree = _zeros(jax.device_put(like, device), self.count)

    def fetch(self, rows: np.ndarray) -> Any:
        return take(jax.device_get(self.gather(filled_up(rows, _few_sizes(len(rows))))), slice(len(rows)))

    def store(self, rows: np.ndarray, values: Any) -> None:
        size = _few_sizes(len(rows))
        self.scatter(rows, take(values, filled_up(np.arange(len(rows)), size)), size)

    def fill(self, rows: np.ndarray, value: Any) -> None:
        self.scatter(rows, value, self.count)

    def gather(self, rows: np.ndarray) -> Any:
        """These rows, left on the device."""
        return _gather(self.tree, rows)

    def scatter(self, rows: np.ndarray, values: Any, size: int) -> None:
        """Of `size` values, those past the rows are ignored."""
        self.tree = _scatter(self.tree, np.pad(rows, (0, size - len(rows)), constant_values=self.count), values)


def _few_sizes(count: int, base: int = 4) -> int:
    size = 4
    while size < count:
        size *= base
    return size


@functools.partial(jax.jit, static_argnums=1, keep_unused=True)  # the unused argument says which device
def _zeros(like: Any, count: int) -> Any:
    return jax.tree.map(lambda leaf: jnp.zeros((count, *leaf.shape), leaf.dtype), like)


_gather = jax.jit(take)


@functools.partial(jax.jit, donate_argnums=0)
def _scatter(tree: Any, rows: Array, values: Any) -> Any:
    return jax.tree.map(lambda leaf, new: leaf.at[rows].set(new, mode="drop"), tree, values)
