"""Subspace identification of a model from records, without iteration."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from canonjax.arrays import as_choice, as_count, is_traced
from canonjax.estimate.normal_equations import free_responses
from canonjax.estimate.predictor import MOST_SAMPLES, is_nearly_exact
from canonjax.estimate.prepare import Scaling, scaled_pieces, scaling_of
from canonjax.estimate.realization import (
    METHODS,
    Realization,
    offsets,
    output_offset,
    prediction_score,
    realize_horizons,
    refit_predictor,
)
from canonjax.estimate.screening import unfit_reason
from canonjax.estimate.windows import WindowSums, autoregression, horizons, window_moments, window_sums
from canonjax.kalman.lags import compress
from canonjax.model import Model, as_delay
from canonjax.records import Records, as_records

MOST_IN_WINDOW = 10_000  # numbers: past + future samples of every channel
# Complete windows, for each number in one, that make it better to skip the gaps than to fill them.
_ENOUGH_WINDOWS = 10
_TELLING = 0.01  # nats a sample that are worth a refit
_LEAST_REACH = 10  # the data's memory is first judged at this horizon, or at the usual one if that is shorter
_MARGIN = 10  # a horizon is long enough at twice that memory, or at this many samples more
_FAR = 100  # deviations from the outputs' mean, past which their offset gives way to one of the inputs


class _Evidence(NamedTuple):
    mean: np.ndarray  # of a window
    gram: np.ndarray
    windows: np.ndarray
    ceiling: float  # the best ARX model's score
    whole: list[np.ndarray]  # the data itself, if it is short enough to refit on


def subspace(
    y: Any, order: int, *, u: Any = None, method: str = "cca", horizon: int | tuple[int, int] | None = None,
    feedthrough: bool = True, offset: bool = True, delay: Any = None,
) -> Model:  # fmt: skip
    """A model of this order in innovations form, from one record or several.

    `method` is "cca", "n4sid", "moesp" or, for data taken under feedback, "pbsid". `horizon` is the number of past
    and future samples, as one number or a pair; by default several are tried and the best predictor is kept.
    `feedthrough=False` fixes D at zero, and `offset=False` the offsets. `delay` is whole samples, one an input.
    """
    order, method = as_count("order", order), as_choice("method", method, METHODS)
    records = as_records(y, u)
    if is_traced(records.y, records.u):
        raise ValueError("y or u is traced, expected concrete arrays: call subspace outside jit, vmap and grad")
    if reason := unfit_reason(records.y, records.u, records.labels, order=order, offset=offset):
        raise ValueError(reason)
    m, r = len(records.labels.outputs), len(records.labels.inputs)
    delay = as_delay(delay, r)
    if max(delay, default=0) >= max(records.lengths) - 1:
        raise ValueError(f"delay is {max(delay)} samples, expected less than the record's {max(records.lengths)}")
    pairs = _horizons(horizon, order, m, r, records.lengths)
    scaling = scaling_of(records.y, records.u, offset)
    seen, pairs = _evidence(records, scaling, delay, pairs, feedthrough)
    found = realize_horizons(seen.gram, m, r, order, pairs, method, feedthrough)
    best, level = _best(found, seen, feedthrough)
    if offset and r and np.abs(level).max() > _FAR:  # it carries an integrator's drift, which costs digits
        level = offsets(best, seen.mean, m + r)
    return as_model(best, level, scaling, records.labels.dt, delay)


def _evidence(
    records: Records, scaling: Scaling, delay: Sequence[int], pairs: list[tuple[int, int]], feedthrough: bool
) -> tuple[_Evidence, list[tuple[int, int]]]:
    """What the narrowest window that holds the data's memory shows, and the horizons worth trying on it."""
    has_gaps = any(np.isnan(y.sum()) for y in records.y)
    # Gaps are costly to fill, so that is done once.
    reach = max(pairs) if has_gaps else min(pair for pair in pairs if pair[0] >= min(pairs[0][0], _LEAST_REACH))
    while True:
        tried = [pair for pair in pairs if pair <= reach]
        total, served, whole = _windows(records, scaling, delay, tried, has_gaps)
        mean, gram = window_moments(total)
        memory, ceiling = autoregression(gram, total.windows, len(scaling.y_mean), len(scaling.u_mean), feedthrough)
        enough = min((pair for pair in pairs if pair[0] >= memory + min(memory, _MARGIN)), default=max(pairs))
        if enough <= reach:
            return _Evidence(mean, gram, total.windows, ceiling, whole), [pair for pair in served if pair <= enough]
        reach = max(pair for pair in pairs if pair[0] < 1.5 * enough[0])  # a near one may save another pass


def _best(batch: Realization, seen: _Evidence, feedthrough: bool) -> tuple[Realization, np.ndarray]:
    """The batch's best predictor and its offset, refitted to the data unless it is seen to match the best ARX model."""
    found, scores = [Realization(*arrays) for arrays in zip(*batch, strict=True)], prediction_score(batch, seen.gram)
    rough = found[scores.argmax()]
    chance = (2 * rough.H.size + rough.B.size + rough.D.size * feedthrough) / (2 * seen.windows)
    is_wanting = scores.max() - chance < seen.ceiling - _TELLING or is_nearly_exact(rough.Sigma_e)
    if not is_wanting or (refit := _refitted(rough, seen, feedthrough))[0] is rough:
        return rough, output_offset(rough, seen.mean)
    # Another horizon may overtake it, if that trails by less than a refit gains.
    refits, best = [refit], prediction_score(refit[0], seen.gram)
    least = scores.max() - (best - scores.max()) + _TELLING
    rivals = [one for one, score in zip(found, scores, strict=True) if score > least and one is not rough]
    refits += [_refitted(one, seen, feedthrough) for one in rivals]
    return refits[np.argmax([best, *(prediction_score(one, seen.gram) for one, _ in refits[1:])])]


def _refitted(rough: Realization, seen: _Evidence, feedthrough: bool) -> tuple[Realization, np.ndarray]:
    """A refit may greatly enlarge a state that hardly shows in the outputs. Its covariance must then follow."""
    refit, level = refit_predictor(rough, seen.whole, feedthrough)
    if refit is rough:
        return refit, level
    n, width = len(rough.F), len(seen.gram) // sum(rough.D.shape)
    before, after = (np.hstack([one.K, one.B - one.K @ one.D]) for one in (rough, refit))
    moved = np.hstack(list(free_responses(rough.F - rough.K @ rough.H, np.eye(n), width)[::-1] @ (after - before)))
    if np.trace(growth := moved @ seen.gram @ moved.T) > n:
        refit = refit._replace(state_cov=refit.state_cov + np.diag(growth.diagonal().clip(0)))
    return refit, level


def _horizons(horizon: Any, order: int, m: int, r: int, lengths: list[int]) -> list[tuple[int, int]]:
    least = -(-order // m)
    if horizon is None:
        # Windows may leave out the shortest records, but not half of the samples.
        ordered = np.sort(lengths)
        typical = int(ordered[np.searchsorted(ordered.cumsum(), sum(lengths) / 2)])
        kept = ordered[ordered >= typical] if ordered[0] < typical / 2 else ordered
        pairs = horizons(order, m, r, int(kept.sum()), typical, len(kept))
    elif np.shape(horizon) in ((), (2,)):
        past, future = (as_count("horizon", h, least) for h in np.broadcast_to(horizon, 2).tolist())
        windows = sum(max(N - past - future + 1, 0) for N in lengths)
        pairs = [(past, future)] if windows > (past + future) * (m + r) else []
    else:
        raise ValueError(f"horizon must be a number or a pair (past, future), found {horizon!r}")
    width = max(map(sum, pairs)) if pairs else 2 * least if horizon is None else past + future
    if not pairs:
        raise ValueError(
            f"y has too few samples for order {order}{'' if horizon is None else f' and horizon {horizon}'}: "
            f"{sum(lengths)}, expected about {int(1.2 * width * (m + r)) + width} in records of at least {width}"
        )
    if width * (m + r) > MOST_IN_WINDOW:
        raise ValueError(
            f"a window of {width} samples of {m + r} channels is too large, expected at most {MOST_IN_WINDOW} numbers: "
            "lower the order or the horizon"
        )
    return pairs


def _windows(
    records: Records, scaling: Scaling, delay: Sequence[int], pairs: list[tuple[int, int]], has_gaps: bool
) -> tuple[WindowSums, list[tuple[int, int]], list[np.ndarray]]:
    """The windows' sums, the horizons that they serve, and the data itself if it is short enough to refit on.

    Windows with a gap are skipped, which keeps the estimate consistent. Only if too few are left are gaps filled.
    """
    p, widest = len(scaling.y_mean) + len(scaling.u_mean), max(map(sum, pairs))
    widths = sorted({sum(pair) for pair in pairs}, reverse=True) if has_gaps else []
    for width, fill in [*((width, False) for width in widths), (widest, True)]:
        pieces: Iterable[np.ndarray] = scaled_pieces(records.y, records.u, scaling, delay, width - 1, fill)
        pieces = pieces if fill else _complete_stretches(pieces, width)
        whole = list(pieces) if sum(records.lengths) <= MOST_SAMPLES else []
        total = _summed(whole or pieces, width, p + 1)
        if total.windows >= _ENOUGH_WINDOWS * width * p:
            break
    return total, [pair for pair in pairs if sum(pair) <= width], whole


def _complete_stretches(pieces: Iterable[np.ndarray], least: int) -> Iterator[np.ndarray]:
    for z in pieces:
        gaps = np.r_[-1, np.flatnonzero(np.isnan(z).any(1)), len(z)]
        for i in np.flatnonzero(np.diff(gaps) > least):
            yield z[gaps[i] + 1 : gaps[i + 1]]


def _summed(pieces: Iterable[np.ndarray], width: int, channels: int) -> WindowSums:
    parts = (window_sums(compress([z], width), width) for z in pieces)
    products, count, _ = next(parts, None) or (np.zeros((width * channels, width * channels)), np.zeros(()), width)
    for part in parts:
        products += part.products
        count = count + part.windows
    return WindowSums(products, count, width)


def as_model(found: Realization, level: np.ndarray, scaling: Scaling, dt: float | None, delay: Sequence[int]) -> Model:
    """The realization in the user's units. Its first state has the mean and covariance of the states in the data.

    `level` is the offset of the standardised outputs, or of the outputs and inputs.
    """
    F, B, H, D, K, Sigma_e, state_cov = found
    level, rest = np.split(np.pad(level, (0, sum(D.shape) - len(level))), [len(D)])
    y_scale, u_scale = scaling.y_scale[:, None], scaling.u_scale
    # The predictor's own equilibrium would magnify the record's drift by K, which is huge on clean data.
    mean = np.linalg.lstsq(np.vstack([np.eye(len(F)) - F, H]), np.r_[-B @ rest, D @ rest - level])[0]
    root = np.linalg.cholesky(Sigma_e)
    state_noise, output_noise = K @ root, y_scale * root
    inputs = {"B": B / u_scale, "D": y_scale * D / u_scale, "u_offset": scaling.u_mean + u_scale * rest}
    return Model(
        F, y_scale * H, state_noise @ state_noise.T, output_noise @ output_noise.T, S=state_noise @ output_noise.T,
        x0=mean, P0=state_cov,
        y_offset=scaling.y_mean + scaling.y_scale * level, dt=dt, delay=delay, **(inputs if len(rest) else {}),
    )  # fmt: skip
