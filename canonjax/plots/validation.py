"""A model against its data: predictions and residuals."""

from typing import Any

import matplotlib.dates
import numpy as np
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from canonjax.arrays import as_choice, as_count
from canonjax.plots.figures import DATA, MODEL, SECOND, Z95, choose, draw_series, label, new_figure, say
from canonjax.study.residuals import ResidualTest
from canonjax.study.validate import Validation, format_percent, format_pvalue

_CROWDED, _CLOSE_UP = 1500, 100  # samples


def plot_validation(
    validation: Validation, kind: str | None = None, *, outputs: Any = None, record: int = 0, figure: Any = None
) -> Any:
    """`kind` is "prediction", "residuals" or None for both. `outputs` are names or positions from 0."""
    if kind is not None:
        as_choice("kind", kind, ("prediction", "residuals"))
    record = checked_record(validation, record)
    shown, note = choose("outputs", outputs, validation.records.labels.outputs, 6 if kind else 3)
    drawers = {"prediction": draw_prediction, "residuals": draw_residuals}
    kinds = [kind] if kind else list(drawers)
    figure = new_figure(10, len(kinds) * (0.9 + 1.8 * len(shown)), figure)
    for name, part in zip(kinds, figure.subfigures(len(kinds), squeeze=False).flat, strict=True):
        drawers[name](part, validation, shown, record)
    if note:
        figure.suptitle(note, fontsize="medium")
    return figure


def checked_record(validation: Validation, record: Any) -> int:
    if as_count("record", record, least=0) >= len(validation.records):
        raise ValueError(f"record is {record}, expected less than {len(validation.records)}, the number of records")
    return int(record)


def draw_prediction(figure: Any, validation: Validation, shown: list[int], record: int = 0) -> None:
    """A record too long for its lines to be told apart gets a close-up beside it."""
    labels, (times, unit) = validation.records.labels, _times(validation, record)
    widths = [2.6, 1] if len(times) > _CROWDED else [1]
    grid = figure.subplots(len(shown), len(widths), sharex="col", width_ratios=widths, squeeze=False)
    for row, i in zip(grid, shown, strict=True):
        series = [part[record][:, i] for part in (validation.records.y, validation.predicted, validation.simulated)]
        for axes, span in zip(row, (slice(None), slice(-_CLOSE_UP, None)), strict=False):
            _draw_lines(axes, times[span], [values[span] for values in series[: 2 + bool(labels.inputs)]])
        title = f"prediction fit {format_percent(validation.prediction_fit[i])}"
        title += f", simulation fit {format_percent(validation.simulation_fit[i])}" * bool(labels.inputs)
        row[0].set_title(title, loc="left", fontsize="medium")
        label(row[0].set_ylabel, labels.outputs[i], 22)
    for axes, title, ticks in zip(grid[-1], (unit, f"the last {_CLOSE_UP} samples"), (8, 5), strict=False):
        _time_axis(axes, times, title, ticks)
    keys = [("measured", DATA), ("one step ahead", MODEL), ("simulated", SECOND)][: 2 + bool(labels.inputs)]
    grid[0, -1].legend(
        handles=[Line2D([], [], color=color, label=name) for name, color in keys], loc="lower right", ncols=3,
        bbox_to_anchor=(1, 1), frameon=False, borderaxespad=0, fontsize="small",
    ).set_in_layout(False)  # fmt: skip


def draw_residuals(figure: Any, validation: Validation, shown: list[int], record: int = 0) -> None:
    """Each output's residuals, their autocorrelation, and their correlation with the input that explains most."""
    labels, (times, unit) = validation.records.labels, _times(validation, record)
    widths = [1.6, 1, 1][: 2 + bool(labels.inputs)]
    grid = figure.subplots(len(shown), len(widths), width_ratios=widths, squeeze=False)
    for row, i in zip(grid, shown, strict=True):
        draw_series(row[0], times, validation.residuals[record][:, i], color=MODEL, linewidth=0.6)
        row[0].axhspan(-Z95, Z95, color="0.9", zorder=0)
        row[0].set_title("standardised residuals", fontsize="medium")
        label(row[0].set_ylabel, labels.outputs[i], 22)
        _time_axis(row[0], times, unit if i == shown[-1] else "", 6)
        _draw_correlation(row[1], validation.whiteness, i, "autocorrelation")
        if labels.inputs:
            j = int(np.nan_to_num(validation.input_correlation.pvalue[i], nan=2).argmin())
            _draw_correlation(row[2], validation.input_correlation, (i, j), f"with {labels.inputs[j]}")
    for axes in grid[-1, 1:]:
        axes.set_xlabel("lag (samples)")


def _draw_lines(axes: Any, times: np.ndarray, series: list[np.ndarray]) -> None:
    """The data, the prediction and any simulation. One that drifts away leaves the frame, not to flatten the rest."""
    draw_series(axes, times, series[0], color=DATA, linewidth=2.0)
    draw_series(axes, times, series[1], color=MODEL)
    low, high = axes.get_ylim()
    for simulated in series[2:]:
        near = np.abs(simulated - (low + high) / 2) < high - low
        draw_series(axes, times, np.where(near, simulated, np.nan), color=SECOND, zorder=1.5)


def _draw_correlation(axes: Any, test: ResidualTest, at: Any, title: str) -> None:
    label(axes.set_title, f"{title}, p: {format_pvalue(test.pvalue[at])}", 36, fontsize="medium")
    if np.isnan(test.correlation[at]).all():
        say(axes, "nothing to correlate")
        return
    axes.use_sticky_edges = False
    lags, bound = test.lags[at], Z95 * test.std[at]
    axes.bar(lags, 2 * bound, width=1, bottom=-bound, color="0.9")
    axes.vlines(lags, 0, test.correlation[at], color=MODEL, linewidth=2)
    axes.axhline(0, color=DATA, linewidth=0.6)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))


def _times(validation: Validation, record: int) -> tuple[np.ndarray, str]:
    """A record's times as numbers or dates, and the title of their axis."""
    records = validation.records
    index = records.index[record] if records.index else None
    index = index.to_timestamp() if index is not None and hasattr(index, "to_timestamp") else index
    where = f" (record {record} of {len(records)}, from 0)" if len(records) > 1 else ""
    if index is None or index.dtype.kind not in "iufmM":
        return np.arange(records.lengths[record]), "sample" + where
    name = str(index.name or ("sample" if index.dtype.kind in "iu" else "time"))
    if index.dtype.kind == "m":
        return index.total_seconds().to_numpy(), f"{name} (s){where}"
    return (index.tz_localize(None) if index.dtype.kind == "M" else index).to_numpy(), name + where


def _time_axis(axes: Any, times: np.ndarray, title: str, ticks: int) -> None:
    label(axes.set_xlabel, title, 60)
    if times.dtype.kind == "M":
        locator = matplotlib.dates.AutoDateLocator(minticks=2, maxticks=ticks)
        formatter = matplotlib.dates.ConciseDateFormatter(locator, show_offset=bool(title) and ticks > 5)
        axes.xaxis.set(major_locator=locator, major_formatter=formatter)
    else:
        axes.locator_params(axis="x", nbins=ticks)
