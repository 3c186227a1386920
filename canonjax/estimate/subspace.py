"""Subspace identification of a model from records, without iteration."""

import bisect
import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from canonjax.arrays import as_choice, as_count, is_traced
from canonjax.estimate.choice import Choice, best_of
from canonjax.estimate.evidence import Evidence, Observations, Pairs
from canonjax.estimate.prepare import Scaling, scaling_of
from canonjax.estimate.realization import METHODS, Realization, error_map, offsets, realize
from canonjax.estimate.regularised import cholesky, identity, scipy_linalg
from canonjax.estimate.screening import unfit_reason
from canonjax.estimate.windows import horizons
from canonjax.model import Model, as_delay
from canonjax.parallel import single_threaded_blas
from canonjax.records import as_records

MOST_IN_WINDOW = 10_000  # numbers: past + future samples of every channel
_LONG_HORIZON = 32
_WORTH_THREADS = 2000  # numbers in a window. Below it, the threads of NumPy and of SciPy only hold each other up
_FAR = 100  # deviations from the outputs' mean, past which their offset gives way to one of the inputs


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
    is_large = max(map(sum, pairs)) * (m + r) > _WORTH_THREADS
    with contextlib.nullcontext() if is_large else single_threaded_blas():
        seen = Observations(records, scaling, delay, feedthrough).evidence(pairs)
        choice = _search(seen, lambda pair: realize(seen.gram, m, r, order, *pair, method, feedthrough), feedthrough)
        level = choice.level
        if offset and r and np.abs(level).max() > _FAR:  # it carries an integrator's drift, which costs digits
            level = offsets(error_map(choice.found, len(seen.gram) // (m + r)), seen.mean, m + r, m + r)
        return as_model(choice.found, level, scaling, records.labels.dt, delay)


def _search(seen: Evidence, realized: Callable[[tuple[int, int]], Realization], feedthrough: bool) -> Choice:
    """The best of the horizons, of which the first is the usual one.

    On short data a very long one is most of the work and seldom the best, so it is tried only if the next
    longest is the best both before and after the refit.
    """
    limit = max(2 * seen.pairs[0][0], _LONG_HORIZON) if seen.pieces else np.inf
    pairs = [pair for pair in seen.pairs if pair[0] <= limit]
    found = [realized(pair) for pair in pairs]
    choice = best_of(found, seen, feedthrough)
    if pairs != seen.pairs and pairs[choice.source] == max(pairs) and choice.led_throughout:
        return best_of([found[choice.source], realized(max(seen.pairs))], seen, feedthrough)
    return choice


def _horizons(horizon: Any, order: int, m: int, r: int, lengths: list[int]) -> Pairs:
    least = -(-order // m)
    if horizon is None:
        # Windows may leave out the shortest records, but not half of the samples.
        ordered = sorted(lengths)
        typical = ordered[bisect.bisect_left(list(itertools.accumulate(ordered)), sum(lengths) / 2)]
        kept = [N for N in ordered if typical <= N] if ordered[0] < typical / 2 else ordered
        pairs = horizons(order, m, r, sum(kept), typical, len(kept))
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


def as_model(found: Realization, level: np.ndarray, scaling: Scaling, dt: float | None, delay: Sequence[int]) -> Model:
    """The realization in the user's units. Its first state has the mean and covariance of the states in the data.

    `level` is the offset of the standardised outputs, or of the outputs and inputs.
    """
    F, B, H, D, K, Sigma_e, state_cov = found
    level, rest = level[: len(D)], level[len(D) :] if len(level) > len(D) else np.zeros(D.shape[1])
    y_scale, u_scale = scaling.y_scale[:, None], scaling.u_scale
    # The predictor's own equilibrium would magnify the record's drift by K, which is huge on clean data.
    # These equations have full rank, since F - K H is stable.
    equations, wanted = np.concatenate([identity(len(F)) - F, H]), np.concatenate([-B @ rest, D @ rest - level])
    mean = scipy_linalg().lapack.dgels(equations, wanted)[1][: len(F)]
    root = cholesky(Sigma_e, 0.0)
    state_noise, output_noise = K @ root, y_scale * root
    arrays = {
        "F": F, "H": y_scale * H, "B": B / u_scale, "D": y_scale * D / u_scale, "Q": state_noise @ state_noise.T,
        "R": output_noise @ output_noise.T, "S": state_noise @ output_noise.T, "x0": mean, "P0": state_cov,
        "P0_diffuse": np.zeros(F.shape), "u_offset": scaling.u_mean + u_scale * rest,
        "y_offset": scaling.y_mean + scaling.y_scale * level,
    }  # fmt: skip
    # The covariances are products of roots, so there is nothing else to check.
    if not np.isfinite(np.concatenate(list(arrays.values()), axis=None)).all():
        raise ValueError("the data gives no finite model of this order: lower the order, or try another method")
    return Model.owning(dt, delay, **arrays)
