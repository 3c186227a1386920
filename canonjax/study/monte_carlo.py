"""Monte Carlo studies: many simulated records, each fitted, against the truth and the Cramér-Rao bound."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from canonjax.arrays import as_count
from canonjax.distributed import from_first_process, is_first_process, process_count, shared_map
from canonjax.estimate.result import Source
from canonjax.forms.form import Form
from canonjax.model import as_delay
from canonjax.parallel import split
from canonjax.progress import progress_bar
from canonjax.records import Labels
from canonjax.study.checkpoint import Checkpoint
from canonjax.study.chunks import Chunk, as_chunk, chunk_size, joined
from canonjax.study.plan import Plan, make_plan
from canonjax.study.result import Study

# Beyond these, over all lengths, a run keeps only the ends of its trace, and its standard errors without covariances.
_MOST_TRACES = 5_000
_MOST_COVARIANCE_ENTRIES = 1 << 24


def monte_carlo(
    model: Any, form: Form, steps: Any, *, runs: int, key: Any, u: Any = None, chunk: int | None = None,
    checkpoint: Any = None, progress: bool | None = None, **fit_options: Any,
) -> Study:  # fmt: skip
    """Simulate `runs` records of each length in `steps`, and fit each in `form` with the options of `fit_batch`.

    Run i is that of `simulate(model, steps, key=key, u=u, runs=runs)`. By default `start`, `offset` and `delay` are
    those that the simulation has. `u` is as long as the longest record. `chunk` is how many runs are in memory at once,
    and changes no result. With a `checkpoint` folder the same call resumes a study that was stopped. Under
    `jax.distributed` every process makes the same call, does a share, and gets the whole result.
    """
    plan = make_plan(model, form, steps, runs, key, u, fit_options)
    chunk = None if chunk is None else as_count("chunk", chunk)
    store = None if checkpoint is None else Checkpoint(checkpoint)
    bounds = tuple(plan.bound(length) for length in plan.steps)
    if store:
        from_first_process(lambda: store.claim(plan.fingerprint()))
    layout, truth = bounds[0].layout, plan.model
    source = Source(layout, plan.options["method"], Labels.numbered(layout.outputs, layout.inputs), None, True)
    like = truth.unchecked(form.dt or truth.dt, as_delay(plan.options["delay"], layout.inputs))
    batches, show = [], progress if is_first_process() else False
    with progress_bar("study", plan.runs * len(plan.steps), " runs", show) as bar:
        for length in plan.steps:
            size = chunk or min(chunk_size(truth, length, len(layout.names)), -(-plan.runs // process_count()))
            batches.append(joined(_chunks(plan, length, size, store, bar.update), plan.runs, source, like))
    return Study(tuple(batches), bounds, plan, several=np.ndim(steps) > 0)


def _chunks(
    plan: Plan, steps: int, size: int, store: Checkpoint | None, count: Callable[[int], object]
) -> Iterator[Chunk]:
    """Those that the checkpoint holds, then the rest, one for each process at a time."""
    missing: list[range] = []
    done = 0
    if store:
        for span in from_first_process(functools.partial(store.spans, steps)):
            wanted = done <= span.start < span.stop <= plan.runs
            if wanted and (kept := from_first_process(functools.partial(store.read, steps, span))):
                missing, done = missing + split(range(done, span.start), size), span.stop
                count(len(span))
                yield kept
    missing += split(range(done, plan.runs), size)
    for first in range(0, len(missing), process_count()):
        spans = missing[first : first + process_count()]
        for span, fitted in zip(spans, shared_map(functools.partial(_fitted, plan, steps), spans), strict=True):
            if store:
                from_first_process(functools.partial(store.write, steps, span, fitted))
            count(len(span))
            yield fitted


def _fitted(plan: Plan, steps: int, runs: range) -> Chunk:
    fits, total = plan.fit(steps, runs), plan.runs * len(plan.steps)
    bars = fits.error_bars
    if total * len(fits.names) ** 2 > _MOST_COVARIANCE_ENTRIES:
        bars = bars._replace(axes=None)
    return as_chunk(fits, runs.start, total <= _MOST_TRACES or fits.trace.model is not None, bars)
