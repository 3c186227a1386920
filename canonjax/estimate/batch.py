"""A batch of independent problems, in blocks that the cores, the accelerators and the processes share."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from canonjax import devices
from canonjax.distributed import process_count, shared_map
from canonjax.estimate.collect import Fields, failed_fields, joined
from canonjax.estimate.delays import has_unknown_past
from canonjax.estimate.job import Job, refusal
from canonjax.estimate.pool import take
from canonjax.estimate.problem import LADDER, Problem, Survey
from canonjax.estimate.rounds import host_width
from canonjax.estimate.solve import solve
from canonjax.estimate.status import Status
from canonjax.estimate.survey import surveys_of
from canonjax.model import Model
from canonjax.parallel import accelerator_map, cores, parallel_map, split
from canonjax.records import Records, bad_values

# A smaller batch is done on the host before an accelerator's code would have compiled.
FEWEST_ON_ACCELERATOR = 512
_BLOCK_VALUES = 1 << 22  # how much data a core prepares at once


def solve_batch(
    job: Job, records: Records, inits: list[Model], count: Callable[[int], object]
) -> tuple[Fields, dict[int, str]]:
    """The fits, and by run the reasons why some data could not be fitted. `inits` is none, one, or one for each run."""
    wide = bool(devices.accelerators()) and len(records) >= FEWEST_ON_ACCELERATOR and _mostly_complete(records)

    def solve_block(runs: range) -> tuple[Fields, dict[int, str]]:
        accelerator = devices.accelerators()[0] if wide else None
        posed = _posed(job, records, runs, bool(inits), accelerator)
        reasons = {i: own for i, own in zip(runs, posed, strict=True) if isinstance(own, str)}
        sound = [i for i in runs if i not in reasons]
        parts = [failed_fields(job.method, Status.BAD_DATA, len(reasons), job.dt, job.delay)] if reasons else []
        if sound:
            own_inits = [[inits[i % len(inits)]] if inits else [] for i in sound]
            problems = [own for own in posed if isinstance(own, Problem)]
            with devices.on_host():
                parts.append(solve(job, problems, own_inits, batched=True, accelerator=accelerator))
        count(len(runs))
        return take(joined(parts), np.argsort([*reasons, *sound])), reasons

    if wide:
        blocks = shared_map(solve_block, _accelerator_blocks(job, records), accelerator_map)
    else:
        blocks = shared_map(solve_block, _host_blocks(job, records), parallel_map)
    return joined([fields for fields, _ in blocks]), {i: why for _, own in blocks for i, why in own.items()}


def _mostly_complete(records: Records) -> bool:
    """Records with gaps are fitted on the host, where large blocks of them would only fill the memory."""
    return bool(np.mean([np.isnan(y).any() for y in records.y[:: 1 + len(records) // 16]]) < 0.5)


def _posed(job: Job, records: Records, runs: range, has_init: bool, accelerator: Any) -> list[Problem | str]:
    """Each run's problem, or what is wrong with its data."""
    offset, span = job.method.layout.offset, slice(runs.start, runs.stop)

    def pose(i: int, survey: Survey | None = None) -> Problem | str:
        y, u = records.y[i : i + 1], records.u[i : i + 1]
        reason = not survey and (bad_values(y[0], u[0], records.labels) or refusal(job, y, u, records.labels, has_init))
        return reason or Problem(y, u, offset, job.delay, survey=survey)

    surveys: list[Survey | None] = [None] * len(runs)
    stacked = isinstance(records.y, np.ndarray) and isinstance(records.u, np.ndarray)
    whole = not has_unknown_past(job.method.layout, job.delay)
    if accelerator and stacked and whole and records.y.shape[1] >= LADDER[0]:
        found = surveys_of(records.y[span], records.u[span], offset, job.delay)
        # Records of one shape are all too small for the form, or none is.
        if any(found) and isinstance(pose(next(itertools.compress(runs, found))), Problem):
            surveys = found
    others = iter(parallel_map(pose, [i for i, survey in zip(runs, surveys, strict=True) if not survey]))
    return [pose(i, survey) if survey else next(others) for i, survey in zip(runs, surveys, strict=True)]


def _host_blocks(job: Job, records: Records) -> list[range]:
    """Enough runs to keep the chunks full, yet few enough that the cores share the work and memory stays small."""
    width, values = host_width(job.method), _values(records)
    size = max(1, min(_BLOCK_VALUES // values, 8 * width), min(16 * _BLOCK_VALUES // values, width))
    workers = cores() if process_count() == 1 else 8  # all processes must agree on the blocks
    return split(range(len(records)), size, process_count() * max(1, min(workers, len(records) // width)))


def _accelerator_blocks(job: Job, records: Records) -> list[range]:
    """As few as memory allows, since the last rounds of each leave the accelerator idle."""
    accelerators, channels = devices.accelerators(), _values(records) // max(records.lengths)
    kept = 4 * sum(np.size(leaf) for leaf in jax.tree.leaves(job.method.fresh_memory())) + 2 * LADDER[1] * channels**2
    size = min(devices.spare_bytes(accelerators[0]) // (8 * kept), 128 * _BLOCK_VALUES // _values(records), 1 << 14)
    return split(range(len(records)), max(size, 1), process_count() * len(accelerators))


def _values(records: Records) -> int:
    return max(records.lengths) * (len(records.labels.outputs) + len(records.labels.inputs) + 1)
