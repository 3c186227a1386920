"""The plots of a fit, singly or on one page."""

from collections.abc import Callable
from typing import Any

from canonjax.arrays import as_choice
from canonjax.estimate.result import Fit
from canonjax.plots.convergence import draw_convergence
from canonjax.plots.dynamics import draw_bode, draw_poles
from canonjax.plots.figures import choose, new_figure
from canonjax.plots.validation import checked_record, draw_prediction, draw_residuals, plot_validation
from canonjax.study.validate import validate

KINDS = ("convergence", "prediction", "residuals", "poles", "bode")

# Draws in a part of a figure, which has this height in inches.
Band = tuple[Callable[[Any], None], float]


def plot_fit(
    fit: Fit, kind: str | None = None, *, outputs: Any = None, inputs: Any = None, record: int = 0, figure: Any = None
) -> Any:
    """An overview, or one of "convergence", "prediction", "residuals", "poles" and "bode", as a matplotlib figure.

    `outputs` and `inputs` choose channels by name or position, and `record` one of several. A batch has only its
    convergence and poles. `figure` is a figure or subfigure to draw in.
    """
    if not isinstance(fit, Fit):
        raise ValueError(f"fit must be a canonjax Fit, found {type(fit).__name__}")
    if kind is not None:
        as_choice("kind", kind, KINDS)
    if fit.is_batch and kind not in (None, "convergence", "poles"):
        raise ValueError(f"kind is {kind!r}, which needs one run of the batch: use fits[i].plot({kind!r})")
    if not fit.is_batch and fit.failed:
        raise ValueError(f"fit has no model to plot, as it {fit.status}")
    if kind in ("prediction", "residuals"):
        return plot_validation(validate(fit), kind, outputs=outputs, record=record, figure=figure)
    if kind in ("convergence", "poles"):
        figure = new_figure(4.8 if kind == "poles" else 6.5, 4.5, figure)
        (draw_poles if kind == "poles" else draw_convergence)(figure.subplots(), fit)
        return figure
    return _bode(fit, outputs, inputs, figure) if kind else _overview(fit, outputs, inputs, record, figure)


def _bode(fit: Fit, outputs: Any, inputs: Any, figure: Any) -> Any:
    rows, columns, note = _channels(fit, outputs, inputs, 4, 4)
    figure = new_figure(max(7, 2.6 * len(columns)), 0.8 + len(rows) * (3 if columns else 2), figure)
    draw_bode(figure, fit, rows, columns)
    if note:
        figure.suptitle(note, fontsize="small")
    return figure


def _overview(fit: Fit, outputs: Any, inputs: Any, record: int, figure: Any) -> Any:
    """A fit that no longer holds its data shows what needs none."""
    rows, columns, note = _channels(fit, outputs, inputs, 2, 3)
    bands: list[Band] = []
    if not fit.is_batch and fit.source.records is not None:
        validation = validate(fit)
        record, height = checked_record(validation, record), 0.7 + 1.6 * len(rows)
        bands.append((lambda part: draw_prediction(part, validation, rows, record), height))
        bands.append((lambda part: draw_residuals(part, validation, rows, record), height))
    if fit.is_batch:
        bands.append((lambda part: _poles_and_convergence(part.subplots(1, 2), fit), 4.2))
    else:
        bands.append((lambda part: _dynamics(part, fit, rows, columns), max(5, 2.7 * len(rows) * bool(columns))))
    heights = [height for _, height in bands]
    figure = new_figure(10, sum(heights), figure)
    parts = figure.subfigures(len(bands), height_ratios=heights, squeeze=False).flat
    for (draw, _), part in zip(bands, parts, strict=True):
        draw(part)
    if note and not fit.is_batch:
        figure.suptitle(note, fontsize="small")
    return figure


def _dynamics(figure: Any, fit: Fit, outputs: list[int], inputs: list[int]) -> None:
    left, right = figure.subfigures(1, 2, width_ratios=[2.2, 1])
    draw_bode(left, fit, outputs, inputs)
    _poles_and_convergence(right.subplots(2, height_ratios=[1.4, 1]), fit)


def _poles_and_convergence(pair: Any, fit: Fit) -> None:
    draw_poles(pair[0], fit)
    draw_convergence(pair[1], fit)


def _channels(fit: Fit, outputs: Any, inputs: Any, most_outputs: int, most_inputs: int) -> tuple[list, list, str]:
    rows, first_note = choose("outputs", outputs, fit.labels.outputs, most_outputs)
    columns, second_note = choose("inputs", inputs, fit.labels.inputs, most_inputs)
    return rows, columns, first_note + second_note
