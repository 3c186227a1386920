"""The arrays that hold one record's moments, and how they are filled from each piece's results."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from canonjax.arrays import Array
from canonjax.kalman.segment import filled, filtered, smoothed

# The axes of each sample's moments: n states, m outputs.
_AXES = {filtered: ("n", "nn", "n", "nn", "m"), smoothed: ("n", "nn", "nn"), filled: ("m", "mm")}
# NumPy repeats a run of about this many numbers several times faster than it does one small matrix.
_TILE = 1 << 13


class Moments:
    """If `constant`, every sample has the same covariances, and these become read-only views of one matrix."""

    def __init__(self, length: int, n: int, m: int, wanted: Callable, constant: bool) -> None:
        shapes = _shapes(n, m, wanted)
        # The covariances share one block: touching fresh memory is most of the time, and large blocks get huge pages.
        matrices = [shape for shape in shapes if len(shape) == 2]
        block = np.empty((len(matrices), 1 if constant else length, *matrices[0]))
        self.stacks = [block[i] for i in range(len(block))]
        stacks = iter([np.broadcast_to(one, (length, n, n)) for one in self.stacks] if constant else self.stacks)
        self.arrays = [next(stacks) if len(shape) == 2 else np.empty((length, *shape)) for shape in shapes]

    def store(self, span: slice, moments: Sequence[Array]) -> None:
        """From a segment, which has each sample's moments."""
        for whole, part in zip(self.arrays, moments, strict=True):
            whole[span] = np.asarray(part)[: span.stop - span.start]

    def spread(self, at: int, rows: np.ndarray, slots: Sequence[Array]) -> None:
        """From a pass's rows, which begin at the sample `at`, and its slots."""
        span, column, numbers = slice(at, at + len(rows)), 0, rows[:, -1].astype(int)
        for whole in self.arrays:
            if whole.ndim == 2:
                whole[span] = rows[:, column : column + whole.shape[1]]
                column += whole.shape[1]
        for stack, found in zip(self.stacks, slots, strict=True):
            if numbers[0] == numbers[-1]:
                _repeat(np.asarray(found)[0], stack[span])
            else:
                np.asarray(found).take(numbers, 0, stack[span], "clip")


@functools.cache
def _shapes(n: int, m: int, wanted: Callable) -> list[tuple[int, ...]]:
    return [tuple({"n": n, "m": m}[axis] for axis in axes) for axes in _AXES[wanted]]


def _repeat(matrix: np.ndarray, target: np.ndarray) -> None:
    count = 1 + min(_TILE // matrix.size, len(target) // 16)
    tile, whole = np.tile(matrix, (count, 1, 1)), len(target) - len(target) % count
    target[:whole].reshape(-1, *tile.shape)[:], target[whole:] = tile, matrix
