"""The distribution of the outputs that follow a record."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import lax

from canonjax.arrays import Array, as_count, is_traced, namespace
from canonjax.kalman.observed import checked_records, given_inputs, observe, parts_of
from canonjax.kalman.results import Axes, Forecast
from canonjax.kalman.routes import solve
from canonjax.kalman.system import System, innovation_covariance
from canonjax.linalg import mm, mv, sandwich, symmetric
from canonjax.model import Model
from canonjax.records import Records, driving_inputs, is_frame


def forecast(model: Model, y: Any, steps: int, *, u: Any = None, u_future: Any = None) -> Forecast:
    """The mean and covariance of the next `steps` outputs of each record.

    `u_future` holds the inputs at those samples. It may be left out while every input's delay covers the forecast.
    """
    steps, records = as_count("steps", steps), checked_records(model, y, u)
    future = _future_inputs(model, records, steps, u_future)
    observed = observe(model, records)
    ending = solve(observed, several=True, predicts=True)
    xp = namespace(observed, future)
    # Padding to a power of two lets nearby horizons share one compiled loop.
    future = xp.pad(future, ((0, 0), (0, max(32, 1 << (steps - 1).bit_length()) - steps), (0, 0)))
    if is_traced(observed, future):
        future = future[:, :steps]
    moments = _run_on(parts_of(model).system, xp.asarray(ending.x), xp.asarray(ending.P), future, model.y_offset)
    mean, cov = (namespace(part).asarray(part)[:, :steps] for part in moments)
    if not is_traced(mean, cov) and not (np.isfinite(mean).all() and np.isfinite(cov).all()):
        raise ValueError(f"the forecast overflows: F is unstable, and steps = {steps} is too far ahead")
    axes = Axes.of(records)
    if axes.index is not None:
        from canonjax.frames import future_index

        axes = replace(axes, index=tuple(future_index(index, steps) for index in axes.index))
    return Forecast(mean, cov, axes=axes) if records.several else Forecast(mean[0], cov[0], axes=axes)


def _future_inputs(model: Model, records: Records, steps: int, u_future: Any) -> Array:
    """The inputs that reach the system during the forecast, shaped (records, steps, r)."""
    if u_future is None and all(model.delay >= steps):
        future = np.zeros((len(records), steps, model.n_inputs))
    else:
        named = is_frame(u_future) and set(getattr(u_future, "columns", ())) == set(records.labels.inputs)
        u_future = u_future[list(records.labels.inputs)] if named else u_future
        future = given_inputs("u_future", model, u_future, steps, len(records))
        future = namespace(future).broadcast_to(future, (len(records), *future.shape[1:]))
    xp, recent = namespace(records.u, future), int(model.delay.max(initial=0)) + 1
    joined = (xp.concatenate([past[-recent:], coming]) for past, coming in zip(records.u, future, strict=True))
    inputs = [driving_inputs(u, model.u_offset, model.delay)[-steps:] for u in joined]
    return namespace(inputs).stack(inputs)


@jax.jit
def _run_on(system: System, x: Array, P: Array, u: Array, y_offset: Array) -> tuple[Array, Array]:
    n = system.order

    def step(state: tuple[Array, Array], u_now: Array) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        x, P = state
        following = mv(system.F, x) + mv(system.B, u_now), symmetric(sandwich(system.F, P) + system.noise[:n, :n])
        return following, (x, innovation_covariance(system, P))

    states, cov = jax.vmap(lambda x, P, u: lax.scan(step, (x, P), u)[1])(x, P, u)
    return mm(states, system.H.T) + mm(u, system.D.T) + y_offset, cov
