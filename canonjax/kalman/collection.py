"""Several records of known numbers: those with the same length and gaps go side by side, and all share the cores."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from canonjax.kalman.forward_pass import Progress
from canonjax.kalman.moments import Moments, copy_rows, written
from canonjax.kalman.passes import FEWEST_IN_LANES, Kind
from canonjax.kalman.prior import Start
from canonjax.kalman.relay import repays_threads
from canonjax.kalman.segment import Solution
from canonjax.kalman.smoothers import laid_out, table_shapes
from canonjax.kalman.stream import streamed, through_passes
from canonjax.parallel import parallel_map

# Each count is compiled for. The least that takes the records in three turns is used.
_LANES = 8, 32, 128


def streamed_each(start: Start, y: Any, u: Any, wanted: Callable | None) -> list[tuple[list[int], Solution]]:
    """Parts that together hold every record: its records' numbers, and their solution with a leading axis."""
    groups = _alike(y)
    alone = [i for numbers in groups if len(numbers) < FEWEST_IN_LANES for i in numbers]
    parts = [(own, _side_by_side(start, y, u, wanted, own)) for own in groups if len(own) >= FEWEST_IN_LANES]

    def one_record(i: int) -> tuple[list[int], Solution]:
        return [i], as_stack(streamed(start, y[i], u[i], wanted))

    return parts + (_on_cores(one_record, alone, y[alone[0]], start.kind) if alone else [])


def as_stack(solution: Solution) -> Solution:
    """Of one record."""
    loglik, x, P, moments = solution
    return Solution(loglik, x[None], P[None], [written(part)[None] for part in moments])


def _alike(y: Any) -> list[list[int]]:
    """The records' numbers, grouped by length and gaps."""
    if not isinstance(y, list) and not np.isnan(y).any():
        return [list(range(len(y)))]
    groups: dict[tuple[int, bytes], list[int]] = {}
    for i, record in enumerate(y):
        groups.setdefault((len(record), np.packbits(np.isnan(record)).tobytes()), []).append(i)
    return list(groups.values())


def _on_cores(function: Callable, items: Sequence[int], typical: np.ndarray, kind: Kind) -> list[Any]:
    return parallel_map(function, items) if repays_threads(len(items), typical, kind) else list(map(function, items))


def _side_by_side(start: Start, y: Any, u: Any, wanted: Callable | None, numbers: list[int]) -> Solution:
    """The records' covariances are views of one array, and their vectors of another."""
    count, typical = len(numbers), y[numbers[0]]
    lanes = next((lanes for lanes in _LANES if count <= 3 * lanes), _LANES[-1])
    start, filling = start.in_lanes(lanes), np.resize(numbers, -(-count // lanes) * lanes)
    if wanted:
        width, shape = table_shapes(start.kind, wanted)
        rows = np.empty((len(typical), width, len(filling)))
        moments = Moments(rows[..., :lanes], shape)

    def turn(first: int) -> Progress:
        own = slice(first, first + lanes)
        take = wanted and (functools.partial(copy_rows, rows[..., own]) if first else moments.add)
        return through_passes(start, _in_lanes(y, filling[own]), _in_lanes(u, filling[own]), wanted, take)

    def for_each(matrix: Any) -> np.ndarray:
        return np.broadcast_to(matrix, (count, *matrix.shape))

    endings, found = _on_cores(turn, range(0, count, lanes), typical, start.kind), []
    if wanted:
        matrices = [for_each(written(matrix)) for matrix in moments.matrices()]
        found = laid_out(start.kind, wanted, rows.transpose(2, 0, 1)[:count], matrices)
    loglik, x = (np.hstack(parts).T[:count] for parts in zip(*((own.loglik, own.x) for own in endings), strict=True))
    return Solution(loglik.sum(), x, for_each(endings[0].P), found)


def _in_lanes(records: Any, numbers: np.ndarray) -> np.ndarray:
    chosen = np.array([records[i] for i in numbers]) if isinstance(records, list) else records[numbers]
    return chosen.transpose(1, 2, 0)
