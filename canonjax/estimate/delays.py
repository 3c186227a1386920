"""The first rows that a fit leaves out: those without outputs, and those that answer to unmeasured inputs.

With a delay the fit begins at the first row that needs no input from before the record. Those reach it only through the
state, which is unknown in any case. Marking the first rows as missing would not do: the first state's spread dies away
over them, and leaves a state that seems known.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from canonjax.estimate.noise_starts import unseen_covariance
from canonjax.estimate.prepare import scaling_of
from canonjax.estimate.problem import Problem
from canonjax.estimate.regularised import cholesky
from canonjax.estimate.unwatched import first_output_row
from canonjax.forms.layout import Layout
from canonjax.kalman.inference import loglik, rts_smoother
from canonjax.model import Model
from canonjax.records import Records
from canonjax.systems.concrete import changed

Signals = Sequence[np.ndarray]

_WIDE = 1e4  # times the spread of the state that the outputs show
_LEAST_REST = 3  # samples


def has_unknown_past(layout: Layout, delay: Sequence[int]) -> bool:
    """The other starts state that the system was at rest."""
    return any(delay) and layout.start in ("diffuse", "estimated")


def first_fitted_row(us: Signals, delay: Sequence[int]) -> int:
    """The longest delay, unless that would lose all that a quicker input does. Inputs then rested as they begin."""
    longest = max(delay)
    for j, lag in enumerate(delay):
        kept = [u[longest - lag : len(u) - lag, j] for u in us if len(u) > longest]
        if lag < longest and min(map(np.min, kept)) == max(map(np.max, kept)):
            return 0
    return longest


def aligned(ys: Signals, us: Signals, delay: Sequence[int]) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """The rows that are fitted, with the inputs as they reach the system."""
    first = first_fitted_row(us, delay)

    def arriving(u: np.ndarray) -> np.ndarray:
        return np.take_along_axis(u, np.maximum(np.arange(first, len(u))[:, None] - delay, 0), axis=0)

    return [y[first:] for y in ys if len(y) > first], [arriving(u) for u in us if len(u) > first]


def leaves_out_rows(layout: Layout, ys: Signals, delay: Sequence[int]) -> bool:
    return has_unknown_past(layout, delay) or (layout.start == "diffuse" and any(np.isnan(y[0]).all() for y in ys))


def from_first_fitted_rows(layout: Layout, ys: Signals, us: Signals, delay: Sequence[int]) -> tuple[Signals, Signals]:
    """A diffuse start holds for the first row that has an output. A record that has none is kept."""
    if any(delay):
        ys, us = aligned(ys, us, delay)
    if layout.start != "diffuse":
        return ys, us
    firsts = [first_output_row(y) for y in ys]
    return [y[k:] for y, k in zip(ys, firsts, strict=True)], [u[k:] for u, k in zip(us, firsts, strict=True)]


def fitted_rows(layout: Layout, ys: Signals, us: Signals, delay: Sequence[int]) -> tuple[Signals, Signals]:
    """Where it `leaves_out_rows`."""
    ys, us = from_first_fitted_rows(layout, ys, us, delay)
    kept = [i for i, y in enumerate(ys) if layout.start != "diffuse" or not np.isnan(y).all()] or [0]
    return [ys[i] for i in kept], [us[i] for i in kept]


def input_offset(layout: Layout, us: Signals, delay: Sequence[int], mean: np.ndarray) -> np.ndarray:
    """The mean; or the level at which a delayed input rests as the records begin, which suits the first rows too."""
    if not (layout.offset and has_unknown_past(layout, delay)):
        return mean
    rests = (np.concatenate([u[:_LEAST_REST] for u in us]) == us[0][0]).all(0)
    return np.where(rests & np.greater(delay, 0), us[0][0], mean)


def fitted_part(layout: Layout, problem: Problem, u_offset: np.ndarray | None = None) -> Problem:
    """The problem that is solved in place of this one."""
    if not leaves_out_rows(layout, problem.ys, problem.delay):
        return problem
    if u_offset is None:  # before the first output the plant may have been off
        ys, us = fitted_rows(layout, problem.ys, problem.us, ())
        u_offset = input_offset(layout, us, problem.delay, scaling_of(ys, us, layout.offset).u_mean)
    ys, us = fitted_rows(layout, problem.ys, problem.us, problem.delay)
    return Problem(ys, us, layout.offset, (0,) * layout.inputs, u_offset)


def without_first_rows(layout: Layout, records: Records, delay: Sequence[int]) -> Records:
    """With NaN in the rows of y that are not fitted."""
    if not has_unknown_past(layout, delay):
        return records
    first = first_fitted_row(records.u, delay)
    ys = [np.where(np.arange(len(y))[:, None] < first, np.nan, y) for y in records.y]
    return dataclasses.replace(records, y=ys if isinstance(records.y, list) else np.array(ys))


def with_unknown_start(model: Model, variances: np.ndarray) -> Model:
    """`variances` are the outputs'."""
    return changed(model, P0_diffuse=_WIDE * unseen_covariance(model.F, model.H, np.diag(variances)))


def started_at_row_zero(model: Model, whole: Problem) -> Model:
    """An estimated x0 and P0 are those of the first fitted row, but a model's must be those of row 0."""
    wide = with_unknown_start(model, whole.variances)
    smoothed = rts_smoother(wide, list(whole.ys), list(whole.us))
    means, covs = (np.array([np.asarray(own)[0] for own in part]) for part in (smoothed.mean, smoothed.cov))
    spread = np.atleast_2d(np.cov(means.T, bias=True))
    # The states spread by what their estimates do, less their errors. In the basis that whitens the errors:
    root = cholesky(covs.mean(0) + 1e-12 * wide.P0_diffuse)
    ratios, axes = np.linalg.eigh(np.linalg.solve(root, np.linalg.solve(root, spread).T))
    factor = root @ axes * np.sqrt(np.maximum(ratios - 1, 0))
    return changed(model, x0=means.mean(0), P0=factor @ factor.T)


def whole_loglik(model: Model, whole: Problem) -> float:
    return float(loglik(model, list(whole.ys), list(whole.us)))


def as_if_all_rows(fitted: float, part: Problem, whole: Problem) -> float:
    """The log-likelihood if the first rows were like the others: this compares across delays, in any units."""
    kept, given = (sum((~np.isnan(y)).sum(0) for y in problem.ys) for problem in (part, whole))
    units = np.log(whole.scaling.y_scale)
    return (fitted + kept @ units) * whole.observations / part.observations - given @ units
