"""Maximum-likelihood fits, of one system or of a batch of independent ones."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from canonjax.arrays import as_choice, as_count, as_float, is_traced
from canonjax.distributed import shared_map
from canonjax.estimate.collect import Row, failed_row, row_of, stack_rows
from canonjax.estimate.drift import about_its_rest, integrates
from canonjax.estimate.em import PlainEM, require_m_step
from canonjax.estimate.initial import as_inits, values_from_init
from canonjax.estimate.method import Limits, Method
from canonjax.estimate.objective import is_large
from canonjax.estimate.prepare import unfit_reason
from canonjax.estimate.problem import Problem
from canonjax.estimate.result import Fit, Source
from canonjax.estimate.scoring import Scoring
from canonjax.estimate.search import Starter, search
from canonjax.estimate.starts import stages_for
from canonjax.estimate.status import Status, in_words
from canonjax.forms.form import Form
from canonjax.forms.layout import STARTS, Layout, layout_of
from canonjax.model import Model, as_delay
from canonjax.parallel import parallel_map, single_threaded_blas
from canonjax.progress import progress_bar
from canonjax.records import Labels, Records, as_records, bad_values

METHODS = ("em", "em-plain", "em-rowwise", "gradient")
DEFAULT_TOL = 1e-4
MOST_PARAMETERS = 12_000
_USUAL_LIMITS = Limits(np.float64(DEFAULT_TOL), np.int64(Scoring.default_max_iter))
_MOST_DIFFUSE_RECORDS = 4
_BLOCK_VALUES = 1 << 22  # how much data a worker prepares at once


def fit(
    y: Any, form: Form, *, u: Any = None, method: str = "em", init: Model | Sequence[Model] | None = None,
    start: str = "auto", offset: bool = True, delay: Any = None, optimizer: Any = None, max_iter: int | None = None,
    tol: float | None = None, keep_path: bool = False, progress: bool | None = None,
) -> Fit:  # fmt: skip
    """The maximum-likelihood model of this form for one record, or for several experiments on one system.

    `method` is "em" (accelerated, run to the maximum), "em-plain", "em-rowwise" or "gradient" (autodiff, with the
    optax `optimizer`; L-BFGS by default). `init` is a model to start from, or a list of them; without it the starts
    come from the data. `start` is the first state: "steady", "stationary", "diffuse", "estimated" or "auto".
    `offset=False` fixes the offsets at zero. `delay` is whole samples, one an input. A run has converged when less
    than `tol` nats remain to be gained; `tol=0` runs exactly `max_iter` iterations. `keep_path` keeps each
    iteration's model.
    """
    records = _concrete(as_records(y, u))
    if start == "auto" and len(records) > _MOST_DIFFUSE_RECORDS:
        start = "estimated"
    inits = as_inits(init, None)
    job = _job(records, form, method, inits, start, offset, delay, optimizer, max_iter, tol, keep_path)
    if reason := _refusal(job, records.y, records.u, records.labels, bool(inits)):
        raise ValueError(reason)
    with single_threaded_blas(), progress_bar("fit", None, " rounds", progress) as bar:
        (row,) = _solve(job, [(records.y, records.u)], [inits], 1, bar.update)
    if row["code"] == Status.BAD_START:
        raise ValueError(in_words(Status.BAD_START, np.nan, method).removeprefix("failed: "))
    return _as_fit(jax.tree.map(lambda leaf: np.asarray(leaf)[()], row), np.int64(0), job, method, records, {})


def fit_batch(
    ys: Any, form: Form, *, u: Any = None, method: str = "em", init: Model | Sequence[Model] | None = None,
    start: str = "auto", offset: bool = True, delay: Any = None, optimizer: Any = None, max_iter: int | None = None,
    tol: float | None = None, keep_path: bool = False, progress: bool | None = None,
) -> Fit:  # fmt: skip
    """As `fit`, for records that are independent problems. The result has a leading axis.

    `u` and `init` are shared, or given for each run. A run whose data cannot be fitted says so in its status, and
    leaves the others alone.
    """
    records = _concrete(as_records(ys, u, check=False))
    if not records.several:
        raise ValueError(
            f"ys is one record of shape {records.y[0].shape}, expected (runs, samples, outputs) or a list of records. "
            "For runs of one channel each, pass ys[..., None]"
        )
    inits = as_inits(init, len(records))
    job = _job(records, form, method, inits, start, offset, delay, optimizer, max_iter, tol, keep_path)
    width = _chunk_width(job.method)

    def solve_block(runs: range) -> tuple[list[Row], dict[int, str]]:
        reasons = {}
        data = {i: (records.y[i : i + 1], records.u[i : i + 1]) for i in runs}
        for i, (y, u) in data.items():
            if reason := bad_values(y[0], u[0], records.labels) or _refusal(job, y, u, records.labels, bool(inits)):
                reasons[i] = reason
        sound = [i for i in runs if i not in reasons]
        own_inits = [inits[i % len(inits) :][:1] if inits else [] for i in sound]
        rows = dict(zip(sound, _solve(job, [data[i] for i in sound], own_inits, width), strict=True))
        bar.update(len(runs))
        rows |= {i: failed_row(job.method, Status.BAD_DATA, job.dt, job.delay, keep_path) for i in reasons}
        return [rows[i] for i in runs], reasons

    with single_threaded_blas(), progress_bar("fit_batch", len(records), " runs", progress) as bar:
        blocks = shared_map(solve_block, _blocks(records, width), parallel_map)
    rows = stack_rows([row for block, _ in blocks for row in block])
    reasons = {i: reason for _, own in blocks for i, reason in own.items()}
    fits = _as_fit(rows, np.arange(len(records)), job, method, records, reasons, independent=True)
    return fits.with_source(progress=progress)


class _Job(NamedTuple):
    method: Method
    limits: Limits
    dt: float | None
    delay: tuple[int, ...]
    keep_path: bool


def _job(
    records: Records, form: Form, method: str, inits: list[Model], start: str, offset: bool, delay: Any,
    optimizer: Any, max_iter: int | None, tol: float | None, keep_path: bool,
) -> _Job:  # fmt: skip
    """The options, checked."""
    m, r = len(records.labels.outputs), len(records.labels.inputs)
    if m > sum(records.lengths):
        raise ValueError(unfit_reason(records.y, records.u, records.labels))
    if not isinstance(form, Form):
        raise ValueError(f"form must come from canonjax.forms, such as forms.free(order); found {form!r}")
    if (form.order + m) * (form.order + r) > 25 * MOST_PARAMETERS:
        raise ValueError(f"{form.order} states, {m} outputs and {r} inputs are above the limit on a model's size")
    start = "diffuse" if as_choice("start", start, (*STARTS, "auto")) == "auto" else start
    chosen = _method(as_choice("method", method, METHODS), layout_of(form, m, r, bool(offset), start), optimizer)
    if chosen.layout.size > MOST_PARAMETERS:
        raise ValueError(
            f"the form has {chosen.layout.size} free parameters, above the limit of {MOST_PARAMETERS}: "
            'lower the order, or use noise="diagonal-R"'
        )
    if tol is not None and not (np.ndim(tol) == 0 and 0 <= as_float("tol", tol) < np.inf):
        raise ValueError(f"tol must be a number of nats, zero or more; found {tol!r}")
    max_iter = chosen.default_max_iter if max_iter is None else as_count("max_iter", max_iter, least=0)
    limits = Limits(np.float64(DEFAULT_TOL if tol is None else tol), np.int64(max_iter))
    delay = as_delay(inits[0].delay if delay is None and inits and inits[0].n_inputs == r else delay, r)
    if max(delay, default=0) >= max(records.lengths):
        raise ValueError(f"delay is {max(delay)} samples, expected less than the record's {max(records.lengths)}")
    return _Job(chosen, limits, _sampling_time(form, records.labels, inits), delay, bool(keep_path))


def _method(name: str, layout: Layout, optimizer: Any) -> Method:
    if name == "gradient" or (name == "em" and optimizer is None and is_large(layout)):
        from canonjax.estimate.gradient import Gradient  # optax is slow to import

        if optimizer is not None and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
            raise ValueError(f"optimizer must be an optax optimizer, such as optax.adam(0.01); found {optimizer!r}")
        return Gradient(layout, optimizer, by_e_step=name == "em")
    if optimizer is not None:
        raise ValueError(f'optimizer is given, but method is {name!r}: it is used only by method="gradient"')
    if name == "em":
        return Scoring(layout)
    require_m_step(layout)
    return PlainEM(layout, rowwise=name == "em-rowwise")


def _sampling_time(form: Form, labels: Labels, inits: list[Model]) -> float | None:
    return form.dt or labels.dt or (inits[0].dt if inits else None)


def _concrete(records: Records) -> Records:
    """The records, safe from later changes to the user's arrays: error bars are computed from them when asked for."""
    if is_traced(records.y, records.u):
        raise ValueError("y or u is traced, expected concrete arrays: use fit_batch for vmap, or em_step under jit")
    y, u = jax.tree.map(lambda array: array.copy() if array.flags.writeable else array, (records.y, records.u))
    return dataclasses.replace(records, y=y, u=u)


def _refusal(job: _Job, ys: Any, us: Any, labels: Labels, has_init: bool) -> str | None:
    layout = job.method.layout
    n, m, r = layout.form.order, layout.outputs, layout.inputs
    if reason := unfit_reason(ys, us, labels, order=n, offset=layout.offset):
        return reason
    needed = min(len(layout.names), 2 * n * m + r * (n + m) + m * (m + 1) // 2 + m * layout.offset)
    values = sum(y.size - int(np.isnan(y).sum()) for y in ys)
    if not (has_init or layout.form.prior) and values <= needed + n:
        return f"y has too few samples: {values} values, expected more than {needed + n} for {layout.form!r}"
    return None


def _solve(
    job: _Job, data: list[tuple[Any, Any]], inits: list[list[Model]], width: int,
    each_round: Callable[[], object] = lambda: None,
) -> list[Row]:  # fmt: skip
    layout = job.method.layout
    problems = [Problem(ys, us, layout.offset, job.delay) for ys, us in data]

    found: dict[int, np.ndarray] = {}

    def given(k: int) -> Starter:
        return lambda which: np.array([values_from_init(layout, problems[i], inits[i][k]) for i in which])

    stages = [[given(k) for k in range(len(inits[0]))]] if any(inits) else stages_for(job.method, problems)
    for i, problem in enumerate(problems):
        if integrates(layout, problem) and (moved := about_its_rest(layout, problem, _USUAL_LIMITS)):
            problems[i], found[i] = moved
    if found and not any(inits):
        stages = [[functools.partial(_preferring, found, starter) for starter in stage] for stage in stages]
    runs = search(job.method, problems, stages, job.limits, width, job.keep_path, each_round)
    return [row_of(run, job.dt, job.delay) for run in runs]


def _preferring(found: dict[int, np.ndarray], starter: Starter, which: list[int]) -> np.ndarray:
    return np.array([found.get(i, values) for i, values in zip(which, starter(which), strict=True)])


def _chunk_width(method: Method) -> int:
    """It never depends on the batch's size, so that neither does a run's result."""
    layout = method.layout
    if jax.default_backend() != "cpu":
        return int(np.clip(1 << (2**25 // layout.size**2).bit_length() >> 2, 1, 2048))
    return 1 if layout.size >= 150 else 16 if isinstance(method, PlainEM) else 8


def _blocks(records: Records, width: int) -> list[range]:
    """Enough runs to keep the chunks full, yet few enough that the cores share the work and memory stays small."""
    values = max(records.lengths) * (len(records.labels.outputs) + len(records.labels.inputs) + 1)
    size = max(1, min(_BLOCK_VALUES // values, 16 * width), min(16 * _BLOCK_VALUES // values, width))
    count = -(-len(records) // size)
    edges = np.linspace(0, len(records), count + count % 2 * (len(records) >= 4 * width) + 1).astype(int).tolist()
    return [range(first, last) for first, last in itertools.pairwise(edges)]


def _as_fit(
    fields: Row, run: Any, job: _Job, method: str, records: Records, reasons: dict[int, str], independent: bool = False
) -> Fit:
    source = Source(job.method.layout, method, records.labels, records, independent, reasons)
    fields = fields | {"model": jax.device_put(fields["model"])}
    return Fit(**fields, converged=fields["code"] == Status.CONVERGED, run=run, source=source)
