"""Records padded to one size, as a stack of segments."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from canonjax.arrays import Array, is_traced, namespace
from canonjax.kalman.segment import Segment


def by_length(y: Any, numbers: Sequence[int]) -> dict[int, np.ndarray]:
    """These records' numbers, under the power of two that holds them and a spare sample."""
    sizes = np.maximum(1 << np.frexp(lengths_of(y, numbers))[1].astype(int), 32)
    return {size: np.asarray(numbers)[sizes == size] for size in set(sizes.tolist())}


def lengths_of(y: Any, numbers: Any) -> np.ndarray:
    return np.array([len(y[i]) for i in numbers]) if isinstance(y, list) else np.full(len(numbers), y.shape[1])


def segments(y: Any, u: Any, rows: np.ndarray, size: int) -> Segment:
    """`seen` and `length` lack the leading axis where all are known to share them."""
    lengths, (y, u) = lengths_of(y, rows), (_padded(part, rows, size) for part in (y, u))
    missing = namespace(y).isnan(y)
    seen = ~missing if is_traced(y) or missing.any() else np.ones(y.shape[1:], bool)
    return Segment(namespace(y).where(missing, 0.0, y), u, seen, lengths if np.ptp(lengths) else lengths[0])


def _padded(records: Any, rows: np.ndarray, size: int) -> Array:
    if not isinstance(records, list):
        chosen = records if is_traced(records) else records[rows]
        return namespace(records).pad(chosen, ((0, 0), (0, size - records.shape[1]), (0, 0)))
    chosen = [records[i] for i in rows]
    if is_traced(chosen):
        return jnp.stack([jnp.pad(record, ((0, size - len(record)), (0, 0))) for record in chosen])
    padded = np.zeros((len(rows), size, chosen[0].shape[1]))
    padded[np.arange(size) < np.array([len(record) for record in chosen])[:, None]] = np.concatenate(chosen)
    return padded
