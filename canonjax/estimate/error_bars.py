"""The error bars of a fit, from the Gauss-Newton information of its own records, which holds under feedback too."""

import functools
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from canonjax.arrays import Array
from canonjax.compiling import hasty_jit
from canonjax.devices import on_host
from canonjax.estimate.delays import fitted_part
from canonjax.estimate.drift import integrates
from canonjax.estimate.entries import Linearised, entry_shapes, linearise, with_free_offset
from canonjax.estimate.pool import stack, take
from canonjax.estimate.problem import Problem, Route
from canonjax.estimate.sensitivity import free_of_the_start, record_information
from canonjax.estimate.uncertainty import (
    RANK_TOLERANCE,
    ErrorBars,
    error_bars_from,
    plus_priors,
    scaled_spectrum,
    widened,
)
from canonjax.forms.layout import Layout
from canonjax.kalman.estep.information import information
from canonjax.kalman.system import System
from canonjax.parallel import first_call_alone, parallel_map, single_threaded_blas
from canonjax.progress import progress_bar

if TYPE_CHECKING:
    from canonjax.estimate.result import Fit

MOST_PARAMETERS = 5_000
_MOST_SLOPES = 200_000_000  # of the noise's covariance. With all else, each takes about 70 bytes
# The lag sums' information is trusted unless a scaled eigenvalue lies between these, where its errors could decide.
_DOUBTFUL = (RANK_TOLERANCE / 10, 1e-9)
# A diffuse prior is widened by this, as its own little information would seem to fix the basis.
_WHOLLY_UNKNOWN = 1e12
# Below this many operations the exact scan takes less time than compiling the route by lag sums.
_QUICK = 3e8


def require_size(layout: Layout) -> None:
    n, m = layout.form.order, layout.outputs
    most = min(MOST_PARAMETERS, _MOST_SLOPES // (n + m) ** 2)
    if not 0 < len(layout.names) <= most:
        raise ValueError(
            f"the form has {len(layout.names)} parameters; with {n} states and {m} outputs, error bars need 1 to {most}"
        )


def error_bars_of(fit: Fit) -> ErrorBars:
    """Of one fit or a batch. A run without a model has NaN, and rank 0."""
    records, layout = fit.source.records, fit.layout
    if records is None:
        raise ValueError("this fit no longer holds its data, and kept no error bars: fit again, or use cj.cramer_rao")
    require_size(layout)
    runs, params = np.ravel(fit.run), np.reshape(fit.params, (-1, len(layout.names)))
    delay, independent = tuple(fit.model.delay.tolist()), fit.source.independent

    u_offsets = np.asarray(fit.model.u_offset).reshape(len(runs), layout.inputs)
    estimated = np.ravel(fit.u_offset_estimated)

    def one(i: int) -> ErrorBars:
        own = slice(runs[i], runs[i] + 1) if independent else slice(None)
        bar.update()
        if not np.isfinite(params[i]).all():
            return _unknown(layout)
        problem = Problem(records.y[own], records.u[own], layout.offset, delay, u_offsets[i])
        free, values = with_free_offset(layout, params[i]) if estimated[i] else (layout, params[i])
        return _error_bars(free, values, fitted_part(layout, problem, u_offsets[i]), independent) or _unknown(layout)

    with (
        on_host(),
        single_threaded_blas(),
        progress_bar("error bars", len(runs), " runs", len(runs) > 1 and fit.source.progress) as bar,
    ):
        rows = parallel_map(first_call_alone(one), range(len(runs)))
    size = len(layout.names) + layout.inputs * bool(estimated.any())
    rows = [row._replace(axes=widened(row.axes, size)) for row in rows]
    return take(stack(rows or [_unknown(layout)]), slice(len(rows))) if fit.is_batch else rows[0]


def _error_bars(layout: Layout, params: np.ndarray, problem: Problem, in_batch: bool) -> ErrorBars | None:
    point = linearise(layout, layout.uncentred(params, -problem.scaling.y_mean), problem.start_variances)
    if not np.isfinite(point.A).all():
        return None
    work = sum(problem.lengths) * (len(params) ** 2 * layout.outputs + 5000) * (1 if layout.start == "steady" else 2)
    matrix = quick_information(layout, point, problem) if in_batch or work > _QUICK else None
    spectrum = None if matrix is None else scaled_spectrum(plus_priors(layout, matrix))
    if spectrum is None or ((np.abs(spectrum[0]) > _DOUBTFUL[0]) & (spectrum[0] < _DOUBTFUL[1])).any():
        matrix = exact_information(point, problem)
        if not np.isfinite(matrix).all():
            return None
        spectrum = scaled_spectrum(plus_priors(layout, matrix))
    return error_bars_from(layout, params, point, spectrum)


def exact_information(point: Linearised, problem: Problem) -> np.ndarray:
    records = problem.centred()
    return free_of_the_start(
        lambda at: record_information(at.system, at.directions, records), point, max(problem.lengths)
    )


def quick_information(layout: Layout, point: Linearised, problem: Problem) -> np.ndarray | None:
    """From the lag sums, at a cost free of the length. None where they would not be accurate."""
    radius = np.abs(np.linalg.eigvals(point.A)).max()
    route = problem.route(np.log(1e-14) / np.log(max(radius, 0.1)) if radius < 1 else np.inf)
    # A pole near 1 lets the first state absorb an offset, which only the scan can tell from rounding.
    drifts = integrates(layout, problem.lengths, np.linalg.eigvals(point.system.F))
    if route.kind != "lags" or layout.drift or (drifts and layout.offset and layout.start == "diffuse"):
        return None
    system, directions = point.system, point.directions
    if layout.start in ("steady", "diffuse"):
        system, directions = system._replace(P0=None), directions._replace(P0=None)
    if system.widening is not None:
        system = system._replace(widening=_WHOLLY_UNKNOWN * system.widening)
    records = problem.data(route).records
    matrix, truncation, rounding = map(np.asarray, _from_lags(route, layout.is_wide, system, directions, records))
    return matrix if truncation < 1e-12 and rounding < 1e-6 and np.isfinite(matrix).all() else None


@functools.partial(hasty_jit, static_argnums=(0, 1))
def _from_lags(
    route: Route, wide: bool, system: System, directions: System, records: Any
) -> tuple[Array, Array, Array]:
    expected = route.expect(system, records, None)
    return information(system, expected, directions, wide), expected.truncation, expected.rounding


def _unknown(layout: Layout) -> ErrorBars:
    count = len(layout.names)
    shapes = entry_shapes(layout.form.order, layout.outputs, layout.inputs)
    entries = np.full(sum(map(math.prod, shapes.values())), np.nan)
    return ErrorBars(np.full((count, count), np.nan), np.int64(0), np.full(count, np.nan), entries, entries, np.False_)
