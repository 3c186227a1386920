"""From finished runs to the arrays of a Fit."""

import contextlib
import functools
from collections.abc import Container, Sequence
from typing import Any

import jax
import numpy as np

from canonjax.estimate.delays import as_if_all_rows, started_at_row_zero, whole_loglik
from canonjax.estimate.method import Method
from canonjax.estimate.pool import concatenate, put, take
from canonjax.estimate.problem import Problem
from canonjax.estimate.result import Trace
from canonjax.estimate.runs import Runs
from canonjax.estimate.status import Status
from canonjax.forms.layout import Layout
from canonjax.kalman.faults import NotFinite
from canonjax.kalman.system import System
from canonjax.model import Model

# The arrays of a Fit by name, with a leading axis.
Fields = dict[str, Any]


def fields_of(runs: Runs, best: np.ndarray, resting: Container[int], dt: float | None, delay: Sequence[int]) -> Fields:
    """The problems in `resting` are about an estimated input."""
    state, method, problems = take(runs.state, best), runs.method, runs.problems
    y_mean, u_mean = (np.array([getattr(p.scaling, name) for p in problems]) for name in ("y_mean", "u_mean"))
    loglik, seconds, points = runs.history.of(best, state.iterations, method.keep_path * state.point.x.shape[1])
    path = None
    if method.keep_path:
        systems = _systems_along(method, points, np.array([problem.start_variances for problem in problems]))
        path = _model(systems, y_mean[:, None], u_mean[:, None], dt, delay)
    fields = {
        "model": _model(state.point.system, y_mean, u_mean, dt, delay), "loglik": state.point.loglik,
        "params": method.values(state.point.x, y_mean), "code": state.status, "iterations": state.iterations,
        "remaining": state.remaining, "trace": Trace(loglik, seconds, path), "start_cost": state.point.start_cost,
        "observations": np.array([problem.observations for problem in problems]),
        "resting": np.array([i in resting for i in range(len(problems))]),
    }  # fmt: skip
    if (failed := state.status == Status.BAD_START).any():
        put(fields, failed, failed_fields(method, Status.BAD_START, 1, dt, delay))
    return fields


def count_first_rows(fields: Fields, layout: Layout, parts: Sequence[Problem], wholes: Sequence[Problem]) -> None:
    """Make `loglik` that of every row. What the rows that were not fitted take from it goes into `start_cost`."""
    shortened = np.array([part is not whole for part, whole in zip(parts, wholes, strict=True)], bool)
    for i in np.flatnonzero(shortened & (fields["code"] != Status.BAD_START)).tolist():
        model = take(fields["model"], i)
        if layout.start == "estimated":
            model = started_at_row_zero(model, wholes[i])
            put(fields["model"], i, model)
        comparable = as_if_all_rows(fields["loglik"][i] + fields["start_cost"][i], parts[i], wholes[i])
        with contextlib.suppress(NotFinite):  # an unstable plant overflows in them, and keeps that of the fitted rows
            fields["loglik"][i] = whole_loglik(model, wholes[i])
        fields["start_cost"][i] = comparable - fields["loglik"][i]


def failed_fields(method: Method, code: Status, count: int, dt: float | None, delay: Sequence[int]) -> Fields:
    layout, nan = method.layout, np.full(1, np.nan)
    model = _model(method.blank_state.point.system, nan.repeat(layout.outputs), nan.repeat(layout.inputs), dt, delay)
    path = jax.tree.map(lambda leaf: leaf[None], model) if method.keep_path else None
    row = {
        "model": model, "loglik": np.nan, "params": nan.repeat(len(layout.names)), "code": int(code), "iterations": 0,
        "remaining": np.nan, "trace": Trace(nan, np.zeros(1), path), "start_cost": np.nan, "observations": 0,
        "resting": False,
    }  # fmt: skip
    return jax.tree.map(lambda leaf: np.repeat([leaf], count, axis=0), row)


def joined(parts: Sequence[Fields]) -> Fields:
    longest = max(part["trace"].loglik.shape[1] for part in parts)

    def extended(part: Fields) -> Fields:
        return part | {"trace": jax.tree.map(lambda leaf: lengthened(leaf, longest), part["trace"])}

    return concatenate([*map(extended, parts)])


def lengthened(trace: np.ndarray, length: int) -> np.ndarray:
    """An array of a batch's trace, in which finished runs repeat their last entry."""
    return trace if trace.shape[1] == length else trace[:, np.minimum(np.arange(length), trace.shape[1] - 1)]


def _model(system: System, y_mean: np.ndarray, u_mean: np.ndarray, dt: float | None, delay: Sequence[int]) -> Model:
    n, noise = system.order, system.noise
    return Model.unchecked(
        dt, delay, F=system.F, H=system.H, B=system.B[..., :-1], D=system.D[..., :-1], Q=noise[..., :n, :n],
        R=noise[..., n:, n:], S=noise[..., :n, n:], x0=system.x0, P0=system.P0,
        P0_diffuse=np.zeros_like(system.F) if system.widening is None else system.widening,
        u_offset=u_mean + np.zeros_like(system.B[..., 0, :-1]), y_offset=y_mean + system.D[..., -1],
    )  # fmt: skip


def _systems_along(method: Method, points: np.ndarray, variances: np.ndarray) -> System:
    """`points` has axes for the runs and their iterations."""
    count, length, _ = points.shape
    values = method.values(points.reshape(count * length, -1), np.zeros(variances.shape[1]))
    pieces = np.minimum(np.arange(-(-len(values) // 64) * 64), len(values) - 1).reshape(-1, 64)
    systems = concatenate([_systems(method.layout, values[rows], variances[rows // length]) for rows in pieces])
    return jax.tree.map(lambda leaf: np.array(leaf)[: len(values)].reshape(count, length, *leaf.shape[1:]), systems)


@functools.partial(jax.jit, static_argnums=0)
def _systems(layout: Layout, values: np.ndarray, variances: np.ndarray) -> System:
    return jax.vmap(layout.system_of_values)(values, variances)
