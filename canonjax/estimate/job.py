"""The options of a fit, checked, and the reasons to refuse its data."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from canonjax.arrays import as_choice, as_count, as_float
from canonjax.estimate.delays import fitted_rows, leaves_out_rows
from canonjax.estimate.em import PlainEM, require_m_step
from canonjax.estimate.method import Limits, Method
from canonjax.estimate.objective import is_large
from canonjax.estimate.scoring import Scoring
from canonjax.estimate.screening import unfit_reason
from canonjax.forms.form import Form
from canonjax.forms.layout import STARTS, Layout, layout_of
from canonjax.model import Model, as_delay
from canonjax.records import Labels, Records
from canonjax.step import SAME_RATE, lasting, seconds_of

METHODS = ("em", "em-plain", "em-rowwise", "gradient")
DEFAULT_TOL = 1e-4
MOST_PARAMETERS = 12_000


class Job(NamedTuple):
    method: Method
    limits: Limits
    dt: float | None
    delay: tuple[int, ...]

    def within(self, iterations: int) -> Job:
        return self._replace(limits=self.limits._replace(max_iter=np.minimum(self.limits.max_iter, iterations)))


def job_of(
    records: Records, form: Form, method: str, inits: list[Model], start: str, offset: bool, delay: Any,
    optimizer: Any, max_iter: int | None, tol: float | None, keep_path: bool,
) -> Job:  # fmt: skip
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
            'lower the order, use fewer channels, or choose a noise with fewer parameters, such as "diagonal-R"'
        )
    if tol is not None and not (np.ndim(tol) == 0 and 0 <= as_float("tol", tol) < np.inf):
        raise ValueError(f"tol must be a number of nats, zero or more; found {tol!r}")
    max_iter = chosen.default_max_iter if max_iter is None else as_count("max_iter", max_iter, least=0)
    limits = Limits(np.float64(DEFAULT_TOL if tol is None else tol), np.int64(max_iter))
    delay = as_delay(inits[0].delay if delay is None and inits and inits[0].n_inputs == r else delay, r)
    if max(delay, default=0) >= max(records.lengths):
        raise ValueError(f"delay is {max(delay)} samples, expected less than the record's {max(records.lengths)}")
    chosen = dataclasses.replace(chosen, keep_path=bool(keep_path))
    return Job(chosen, limits, _sampling_time(form, records.labels, inits), delay)


def accelerated_em(layout: Layout) -> Method:
    return by_optax(layout, by_e_step=True) if is_large(layout) else Scoring(layout)


def by_optax(layout: Layout, **options: Any) -> Method:
    from canonjax.estimate.gradient import Gradient  # optax is slow to import

    return Gradient(layout, **options)


def _method(name: str, layout: Layout, optimizer: Any) -> Method:
    if name == "gradient":
        if optimizer is not None and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
            raise ValueError(f"optimizer must be an optax optimizer, such as optax.adam(0.01); found {optimizer!r}")
        return by_optax(layout, optimizer=optimizer)
    if optimizer is not None:
        raise ValueError(f'optimizer is given, but method is {name!r}: it is used only by method="gradient"')
    if name == "em":
        return accelerated_em(layout)
    require_m_step(layout)
    return PlainEM(layout, rowwise=name == "em-rowwise")


def _sampling_time(form: Form, labels: Labels, inits: list[Model]) -> float | None:
    if not form.dt:
        return labels.dt or (inits[0].dt if inits else None)
    # An index of numbers in another unit than the form's counts as seconds, so the model takes its own data.
    differs = labels.dt and abs(labels.dt / form.dt - 1) > SAME_RATE
    return lasting(form.dt, labels.dt if differs else seconds_of(labels.dt))


def refusal(job: Job, ys: Any, us: Any, labels: Labels, has_init: bool) -> str | None:
    layout = job.method.layout
    reason = _refusal(layout, ys, us, labels, has_init)
    if reason or not leaves_out_rows(layout, ys, job.delay):
        return reason
    if (delay := max(job.delay, default=0)) >= max(map(len, ys)):
        return f"delay is {delay} samples, expected less than the record's {max(map(len, ys))}"
    reason = _refusal(layout, *fitted_rows(layout, ys, us, job.delay), labels, has_init)
    rows = f"that a delay of {delay} leaves" if delay else "from the first output on"
    return reason and f"in the rows {rows}, {reason}"


def _refusal(layout: Layout, ys: Any, us: Any, labels: Labels, has_init: bool) -> str | None:
    n, m, r = layout.form.order, layout.outputs, layout.inputs
    if reason := unfit_reason(ys, us, labels, order=n, offset=layout.offset):
        return reason
    needed = min(len(layout.names), 2 * n * m + r * (n + m) + m * (m + 1) // 2 + m * layout.offset)
    values = sum(y.size - int(np.isnan(y).sum()) for y in ys)
    if not (has_init or layout.form.prior) and values <= needed + n:
        return f"y has too few samples: {values} values, expected more than {needed + n} for {layout.form!r}"
    return None
