"""Several records of known numbers: those with the same length and gaps go side by side, and all share the cores."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from canonjax.compiling import compiled
from canonjax.kalman.faults import NotFinite, require_finite
from canonjax.kalman.forward_pass import Progress
from canonjax.kalman.moments import Moments, copy_rows, written
from canonjax.kalman.padding import by_length, segments
from canonjax.kalman.passes import FEWEST_IN_LANES, Kind
from canonjax.kalman.pieces import solution_by_pieces
from canonjax.kalman.prior import Start
from canonjax.kalman.relay import repays_threads
from canonjax.kalman.segment import Segment, Solution
from canonjax.kalman.smoothers import laid_out, table_shapes
from canonjax.kalman.square_root import known_or_by_roots
from canonjax.kalman.stream import through_passes
from canonjax.kalman.system import System
from canonjax.parallel import parallel_map

# Each count is compiled for. The least that takes the records in three turns is used.
_LANES = 8, 32, 128
# Tuning: so many records go in one call, if they and the system are so small that Python would take most of their time.
_BATCH, _SHORT, _SMALL = 128, 256, 8


def streamed_each(
    lone_route: Callable, start: Start, y: Any, u: Any, wanted: Callable | None
) -> list[tuple[list[int], Solution]]:
    """Parts that together hold every record: its records' numbers, and their solution with a leading axis."""
    groups = _alike(y)
    alone = [i for numbers in groups if len(numbers) < FEWEST_IN_LANES for i in numbers]
    together = [(_side_by_side, own) for own in groups if len(own) >= FEWEST_IN_LANES]
    parts = []
    for route, numbers in [*together, *_batches(y, alone, start.kind)]:
        with contextlib.suppress(NotFinite):  # these records then go alone
            parts.append((numbers, route(start, y, u, wanted, numbers)))
    done = {i for numbers, _ in parts for i in numbers}
    alone = [i for i in range(len(y)) if i not in done]

    def one_record(i: int) -> tuple[list[int], Solution]:
        return [i], as_stack(known_or_by_roots(lone_route, start, y[i], u[i], wanted))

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
    start = start.like(start.system, start.kind._replace(lanes=(lanes,)))
    filling = np.resize(numbers, -(-count // lanes) * lanes)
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


def _batches(y: Any, numbers: list[int], kind: Kind) -> Iterator[tuple[Callable, list[int]]]:
    """Those of these records that are best taken many to a call, with their route."""
    if len(numbers) >= _BATCH and kind.n + kind.m <= _SMALL:
        for size, own in by_length(y, numbers).items():
            if size <= _SHORT and len(own) >= _BATCH:
                route = functools.partial(_in_one_call, size=size)
                yield from ((route, own[first : first + _BATCH].tolist()) for first in range(0, len(own), _BATCH))


def _in_one_call(start: Start, y: Any, u: Any, wanted: Callable | None, numbers: list[int], size: int) -> Solution:
    """Short records with gaps or lengths of their own, one after another."""
    data = segments(y, u, np.resize(numbers, _BATCH), size + 1)  # so that `lag_cov` has a row for each sample
    data = data._replace(seen=np.broadcast_to(data.seen, data.y.shape), length=np.broadcast_to(data.length, _BATCH))
    solution = _one_after_another(start.system, data, wanted)
    loglik, x, P, moments = jax.tree.map(lambda part: np.asarray(part)[: len(numbers)], solution)
    require_finite(loglik.sum(), start.system)
    return Solution(loglik.sum(), x, P, [part[:, : data.length.max()] for part in moments])


@compiled(static_argnums=2)
def _one_after_another(system: System, data: Segment, wanted: Callable | None) -> Solution:
    return lax.map(lambda record: solution_by_pieces(system, record, wanted, under_small_jit=True), data)


def _in_lanes(records: Any, numbers: np.ndarray) -> np.ndarray:
    chosen = np.array([records[i] for i in numbers]) if isinstance(records, list) else records[numbers]
    return chosen.transpose(1, 2, 0)
