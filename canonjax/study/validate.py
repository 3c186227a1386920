"""How well a model explains a record."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.linalg.blas import dtbsv

from canonjax.arrays import as_count
from canonjax.estimate.delays import from_first_fitted_rows, leaves_out_rows, with_unknown_start
from canonjax.estimate.prepare import scaling_of
from canonjax.estimate.result import Fit
from canonjax.forms.layout import Layout
from canonjax.kalman.inference import kalman_filter, rts_smoother
from canonjax.kalman.observed import checked_records
from canonjax.model import Model
from canonjax.records import Records, driving_inputs, is_frame, is_list_of_records
from canonjax.study.residuals import ResidualTest, input_test, ljung_box
from canonjax.systems.concrete import as_concrete
from canonjax.tabulate import Table, as_html, as_text

MOST_LAGS = 1000
_BAND_VALUES = 1 << 16
_VAGUE = 10  # times the least variance of an output's predictions


@dataclass(frozen=True, eq=False, repr=False)
class Validation:
    """A fit is 100 (1 - |y - model's y| / |y - mean of y|) percent. The lists hold an (N, m) array for each record."""

    prediction_fit: np.ndarray  # one step ahead
    simulation_fit: np.ndarray  # from the inputs alone
    residual_variance: np.ndarray  # the mean square of `residuals`, near 1 for a right model
    whiteness: ResidualTest
    input_correlation: ResidualTest
    predicted: list[np.ndarray]  # NaN where it rests on an unknown first state
    simulated: list[np.ndarray]
    residuals: list[np.ndarray]  # the one-step errors over their standard deviations
    records: Records

    def plot(self, kind: str | None = None, **options: Any) -> Any:
        """A matplotlib figure: see `canonjax.plots.plot_validation`."""
        from canonjax.plots import plot_validation

        return plot_validation(self, kind, **options)

    def table(self) -> Table:
        labels = self.records.labels
        columns = {"prediction fit": [format_percent(fit) for fit in self.prediction_fit]}
        if labels.inputs:
            columns["simulation fit"] = [format_percent(fit) for fit in self.simulation_fit]
        columns["residual variance"] = [f"{variance:.3g}" for variance in self.residual_variance]
        columns["whiteness p"] = [format_pvalue(p) for p in self.whiteness.pvalue]
        for name, pvalues in zip(labels.inputs, self.input_correlation.pvalue.T, strict=True):
            columns[f"p against {name}"] = [format_pvalue(p) for p in pvalues]
        return Table(
            f"Validation on {sum(self.records.lengths):,} samples",
            ["output", *columns],
            list(zip(labels.outputs, *columns.values(), strict=True)),
            "A small p says that the residuals hold something which the model missed.",
        )

    def __repr__(self) -> str:
        return as_text([self.table()])

    def _repr_html_(self) -> str:
        return as_html([self.table()])


def validate(model: Model | Fit, y: Any = None, u: Any = None, *, lags: int | None = None) -> Validation:
    """Predict and simulate one record or several, and test the residuals at up to `lags` lags (by default 20).

    `model` may be a Fit. Frames are then matched to its channels by name, and without `y` its own data is used.
    """
    layout = model.layout if isinstance(model, Fit) else None
    model, records = _model_and_records(model, y, u)
    lags = int(np.clip(max(records.lengths) // 5, 1, 20)) if lags is None else as_count("lags", lags)
    if lags > min(MOST_LAGS, max(records.lengths)):
        raise ValueError(f"lags is {lags}, expected at most {MOST_LAGS} and the record's {max(records.lengths)}")
    longest = model.delay.max(initial=0)
    if layout and leaves_out_rows(layout, records.y, model.delay.tolist()) and min(records.lengths) > longest:
        predicted, residuals, simulated = _responses_in_fitted_rows(layout, model, records)
    else:
        predicted, residuals, simulated = _responses(model, records)
    measured, joined = np.concatenate(list(records.y)), _joined(residuals, lags, np.nan)
    return Validation(
        _fit_percent(measured, np.concatenate(predicted)), _fit_percent(measured, np.concatenate(simulated)),
        _mean(joined**2), ljung_box(joined, lags), _against_inputs(model, records, joined, lags), predicted, simulated,
        residuals, records,
    )  # fmt: skip


def _model_and_records(model: Model | Fit, y: Any, u: Any) -> tuple[Model, Records]:
    if not isinstance(model, Fit):
        if y is None:
            raise ValueError("y is missing, expected a record: only a Fit has data of its own")
        return model, checked_records(model, y, u)
    if model.is_batch or model.failed:
        found = "a batch" if model.is_batch else f"a run that {model.status}"
        raise ValueError(f"model is {found}; expected one fitted run, such as fits[i]")
    if y is None and u is not None:
        raise ValueError("u is given without y, expected both or neither")
    if y is None:
        return model.model, model.records
    y, u = _by_name("y", y, model.labels.outputs), _by_name("u", u, model.labels.inputs)
    return model.model, checked_records(model.model, y, u)


def _by_name(role: str, data: Any, names: tuple[str, ...]) -> Any:
    """Frames that hold the named channels, with their columns in that order. Other names go by position."""
    if is_list_of_records(data):
        return [_by_name(role, record, names) for record in data]
    if not is_frame(data) or data.ndim == 1:
        return data
    from canonjax.frames import column_names

    found = column_names(data)
    if sorted(found) == sorted(names):
        return data.iloc[:, [found.index(name) for name in names]]
    if any(name in names and names.index(name) != j for j, name in enumerate(found)):
        raise ValueError(f"{role} has the columns {list(found[:30])}, expected the fit's {list(names[:30])}")
    return data


def _inputs(model: Model, u: Any) -> Any:
    return u if model.n_inputs else None


def _responses(model: Model, records: Records) -> list[list[np.ndarray]]:
    return [*_one_step(model, records), _simulated(model, records)]


def _responses_in_fitted_rows(layout: Layout, model: Model, records: Records) -> list[list[np.ndarray]]:
    """As in the fit, without the first rows that have no output, or that answer to inputs from before the record."""
    ys, us = from_first_fitted_rows(layout, records.y, records.u, model.delay.tolist())
    prompt = as_concrete(Model.unchecked(model.dt, 0 * model.delay, **model.arrays()))
    if not prompt.P0_diffuse.any():
        prompt = with_unknown_start(prompt, scaling_of(ys, us, True).y_scale ** 2)

    def lengthened(values: np.ndarray, length: int) -> np.ndarray:
        return np.pad(values, ((length - len(values), 0), (0, 0)), constant_values=np.nan)

    kinds = _responses(prompt, replace(records, y=ys, u=us))
    return [list(map(lengthened, kind, records.lengths, strict=True)) for kind in kinds]


def _one_step(model: Model, records: Records) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """The predictions and the standardised residuals, without the first few that only find the state."""
    filtered = kalman_filter(model, records.y, _inputs(model, records.u))
    H, D, R, u_offset, y_offset = (np.asarray(getattr(model, name)) for name in ("H", "D", "R", "u_offset", "y_offset"))
    variances = [((H @ np.asarray(P)) * H).sum(-1) + R.diagonal() for P in filtered.predicted_cov]
    least = np.min([variance.min(0) for variance in variances], axis=0)
    predicted, residuals = [], []
    for y, u, x, variance in zip(records.y, records.u, filtered.predicted_mean, variances, strict=True):
        mean = np.asarray(x) @ H.T + driving_inputs(u, u_offset, model.delay) @ D.T + y_offset
        vague = (np.cumsum(~np.isnan(y), axis=0) <= model.order) & (variance > _VAGUE * least)
        predicted.append(np.where(vague, np.nan, mean))
        residuals.append((y - predicted[-1]) / np.sqrt(np.where(variance > 0, variance, np.nan)))
    return predicted, residuals


def _simulated(model: Model, records: Records) -> list[np.ndarray]:
    """The response to the inputs, without noise, from the smoother's estimate of each record's first state."""
    states = rts_smoother(model, records.y, _inputs(model, records.u)).mean
    model = as_concrete(model)

    @np.errstate(over="ignore", invalid="ignore")
    def response(x0: np.ndarray, u: np.ndarray) -> np.ndarray:
        u = driving_inputs(u, model.u_offset, model.delay)
        y = _states(model.F, x0, u @ model.B.T) @ model.H.T + u @ model.D.T + model.y_offset
        return y if np.isfinite(y).all() else np.full_like(y, np.inf)  # an unstable model overflows

    return [response(np.asarray(x)[0], u) for x, u in zip(states, records.u, strict=True)]


def _states(F: np.ndarray, x0: np.ndarray, pushes: np.ndarray) -> np.ndarray:
    """x[k + 1] = F x[k] + pushes[k], as a banded system: BLAS takes it step by step, and nothing is compiled."""
    n, x = len(F), np.vstack([x0, pushes[:-1]])
    rows, columns = np.indices(F.shape)
    block = np.zeros((n, 2 * n))
    block[columns, n + rows - columns] = -F
    size = max(_BAND_VALUES // block.size, 1)
    band = np.tile(block, (min(size + 1, len(x)), 1)).T
    for first in range(0, len(x) - 1, size):
        piece = x[first : first + size + 1]
        piece.flat[:] = dtbsv(2 * n - 1, band[:, : piece.size], piece.ravel(), lower=True, diag=True)
    return x


def _against_inputs(model: Model, records: Records, residuals: np.ndarray, lags: int) -> ResidualTest:
    """The lags of an input with a long delay lie about that delay."""
    first = np.maximum(model.delay - lags // 2, 0)
    inputs = [driving_inputs(u, np.asarray(model.u_offset), first) for u in records.u]
    test = input_test(residuals, _joined(inputs, lags, 0.0), lags)
    return test._replace(lags=test.lags + first[:, None])


def _joined(records: list[np.ndarray], lags: int, filler: float) -> np.ndarray:
    """End to end, each behind enough filler that no lag reaches from one into the next."""
    spacer = np.full((lags, records[0].shape[1]), filler)
    return np.concatenate([part for record in records for part in (spacer, record)])


def _mean(values: np.ndarray) -> np.ndarray:
    count = (~np.isnan(values)).sum(0)
    return np.nansum(values, axis=0) / np.where(count, count, np.nan)


def _fit_percent(measured: np.ndarray, modelled: np.ndarray) -> np.ndarray:
    measured = np.where(np.isnan(modelled), np.nan, measured)
    spread = _mean((measured - _mean(measured)) ** 2)
    with np.errstate(over="ignore"):
        return 100 * (1 - np.sqrt(_mean((measured - modelled) ** 2) / np.where(spread > 0, spread, np.nan)))


def format_percent(fit: float) -> str:
    return "no data" if np.isnan(fit) else "diverges" if fit < -1e4 else f"{fit:.2f}%"


def format_pvalue(p: float) -> str:
    return "not tested" if np.isnan(p) else "<1e-6" if p < 1e-6 else f"{p:.2g}"
