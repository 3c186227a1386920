"""From finished runs to the arrays of a Fit."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from canonjax.estimate.method import Method
from canonjax.estimate.result import Trace
from canonjax.estimate.runs import Run
from canonjax.estimate.status import Status
from canonjax.forms.layout import Layout
from canonjax.kalman.system import System
from canonjax.model import Model

Row = dict[str, Any]


def row_of(run: Run, dt: float | None, delay: Sequence[int]) -> Row:
    """One run's fields of a Fit."""
    state, problem, method = run.state, run.problem, run.method
    if state.status == Status.BAD_START:
        return failed_row(method, Status.BAD_START, dt, delay, run.keep_path)
    y_mean, u_mean = problem.scaling.y_mean, problem.scaling.u_mean
    system, params = state.point.system, method.values(state.point.x, y_mean)
    loglik, seconds, points = zip(*(run.history[k] for k in sorted(run.history)), strict=True)
    path = None
    if run.keep_path:
        systems = _systems_along(method, np.array(points), problem.variances)
        path = _model(systems, y_mean, u_mean, dt, delay)
    return {
        "model": _model(system, y_mean, u_mean, dt, delay), "loglik": state.point.loglik, "params": params,
        "code": state.status, "iterations": state.iterations, "remaining": state.remaining,
        "trace": Trace(np.array(loglik), np.array(seconds), path), "start_cost": state.point.start_cost,
        "observations": problem.observations,
    }  # fmt: skip


def failed_row(method: Method, code: Status, dt: float | None, delay: Sequence[int], keep_path: bool) -> Row:
    layout, nan = method.layout, np.full(1, np.nan)
    model = _model(method.blank_system(), nan.repeat(layout.outputs), nan.repeat(layout.inputs), dt, delay)
    path = jax.tree.map(lambda leaf: leaf[None], model) if keep_path else None
    return {
        "model": model, "loglik": np.nan, "params": nan.repeat(len(layout.names)), "code": int(code), "iterations": 0,
        "remaining": np.nan, "trace": Trace(nan, np.zeros(1), path), "start_cost": np.nan, "observations": 0,
    }  # fmt: skip


def stack_rows(rows: Sequence[Row]) -> Row:
    """Rows as a batch. A finished run's trace repeats its last entry."""
    longest = np.arange(max(len(row["trace"].loglik) for row in rows))

    def extended(row: Row) -> Row:
        return row | {"trace": jax.tree.map(lambda leaf: leaf[np.minimum(longest, len(leaf) - 1)], row["trace"])}

    return jax.tree.map(lambda *leaves: np.array(leaves), *map(extended, rows))


def _model(system: System, y_mean: np.ndarray, u_mean: np.ndarray, dt: float | None, delay: Sequence[int]) -> Model:
    n, noise = system.order, system.noise
    return Model.unchecked(
        dt, delay, F=system.F, H=system.H, B=system.B[..., :-1], D=system.D[..., :-1], Q=noise[..., :n, :n],
        R=noise[..., n:, n:], S=noise[..., :n, n:], x0=system.x0, P0=system.P0,
        P0_diffuse=np.zeros_like(system.F) if system.widening is None else system.widening,
        u_offset=u_mean + np.zeros_like(system.B[..., 0, :-1]), y_offset=y_mean + system.D[..., -1],
    )  # fmt: skip


def _systems_along(method: Method, points: np.ndarray, variances: np.ndarray) -> System:
    values = method.values(points, np.zeros(len(variances)))
    padded = np.pad(values, ((0, -len(values) % 64), (0, 0)), mode="edge").reshape(-1, 64, values.shape[1])
    parts = [_systems(method.layout, part, variances) for part in padded]
    return jax.tree.map(lambda *leaves: np.concatenate(leaves)[: len(values)], *parts)


@functools.partial(jax.jit, static_argnums=0)
def _systems(layout: Layout, values: np.ndarray, variances: np.ndarray) -> System:
    return jax.vmap(layout.system_of_values, (0, None))(values, variances)
