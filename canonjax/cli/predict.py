"""canonjax forecast and canonjax smooth: a saved model on a table."""

import argparse
import sys
from pathlib import Path

import numpy as np
import pandas as pd

from canonjax.arrays import as_choice
from canonjax.cli.files import Signals, check_outputs, concerning, read, select
from canonjax.estimate.result import Fit
from canonjax.frames import future_index
from canonjax.io.saving import load
from canonjax.io.signals import select_signals
from canonjax.io.writing import SUFFIXES, write_delimited, write_table
from canonjax.kalman.forecast import forecast
from canonjax.kalman.inference import rts_smoother
from canonjax.model import Model
from canonjax.records import Labels
from canonjax.sampling import JITTER
from canonjax.step import lasting, seconds_of
from canonjax.tabulate import printable

_MOST_VALUES = 200_000_000


def run_smooth(arguments: argparse.Namespace) -> None:
    model, (y, u, notes) = _model_and_signals(arguments, [])
    with concerning(arguments.file):
        table = rts_smoother(model, y, u).to_frame(arguments.level, states=arguments.states)
    _deliver(table, notes, arguments.out)


def run_forecast(arguments: argparse.Namespace) -> None:
    model, (y, u, notes) = _model_and_signals(arguments, [arguments.future])
    if arguments.steps * (model.order + model.n_outputs) ** 2 > _MOST_VALUES:
        raise ValueError(f"--steps {arguments.steps} needs more than the limit of {_MOST_VALUES:,} values")
    u_future = None
    if u is not None:
        y, u, coming = _split_future(y, u, arguments, notes)
        u_future = _covering(coming, u, model, arguments, notes)
    elif arguments.future:
        raise ValueError("--future is given, but the model has no inputs")
    with concerning(arguments.file):
        table = forecast(model, y, arguments.steps, u=u, u_future=u_future).to_frame(arguments.level)
    _deliver(table, notes, arguments.out)


def _model_and_signals(arguments: argparse.Namespace, also_read: list[str | None]) -> tuple[Model, Signals]:
    check_outputs({"--out": arguments.out}, [arguments.model, arguments.file, *also_read])
    if arguments.out:
        as_choice("the extension of --out", Path(arguments.out).suffix.lower(), SUFFIXES)
    model, labels = _one_model(arguments.model)
    table = read(arguments.file, arguments)
    with concerning(arguments.file):
        # A fit of plain arrays calls its outputs y1, y2, ..., which no file need do.
        if labels and labels.outputs == Labels.numbered(model.n_outputs, 0).outputs and "y1" not in table:
            labels = None
        inputs = arguments.inputs or (labels and _saved_columns(table, labels.inputs, "inputs"))
        outputs = arguments.outputs or (labels and _saved_columns(table, labels.outputs, "outputs"))
        y, u, notes = select(table, inputs, outputs, arguments)
        _check_match(model, y, u)
    return model, (y, u, notes)


def _one_model(path: str) -> tuple[Model, Labels | None]:
    saved = load(path)
    model = saved.model if isinstance(saved, Fit) else saved
    if model.F.ndim > 2 or not np.isfinite(model.F).all():
        found = "a batch" if model.F.ndim > 2 else "a run that failed"
        raise ValueError(f"{path} holds {found}, expected one model: save one run, as fits[i]")
    # No unit is guessed here: dates must keep the fitted step, or else dt in seconds.
    model = Model.unchecked(lasting(model.dt, seconds_of(model.dt) or model.dt), model.delay, **model.arrays())
    return model, saved.labels if isinstance(saved, Fit) else None


def _saved_columns(table: pd.DataFrame, names: tuple[str, ...], role: str) -> list[int]:
    """The numbers, from 1, of the columns with these names, in any letter case."""
    columns = list(table.columns)
    folded = [name.casefold() for name in columns]
    for name in names:
        if name not in columns and folded.count(name.casefold()) != 1:
            raise ValueError(
                f"the model's {role[:-1]} {name!r} is not among the columns {columns[:30]}: name the {role} with "
                f"--{role}, in the order {list(names[:30])}"
            )
    return [1 + (columns.index(name) if name in columns else folded.index(name.casefold())) for name in names]


def _check_match(model: Model, y: pd.DataFrame, u: pd.DataFrame | None) -> None:
    for role, frame, count in (("inputs", u, model.n_inputs), ("outputs", y, model.n_outputs)):
        found = [] if frame is None else list(frame.columns)
        if len(found) != count:
            raise ValueError(f"the {role} are {found[:30]}, but the model has {count}: name them with --{role}")


def _split_future(
    y: pd.DataFrame, u: pd.DataFrame, arguments: argparse.Namespace, notes: list[str]
) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """The record, and the inputs that follow it."""
    if arguments.future:
        table = read(arguments.future, arguments)
        with concerning(arguments.future):
            return y, u, _future_table(table, u, arguments)
    measured = int(np.flatnonzero(y.notna().any(axis=1))[-1]) + 1
    if measured < len(y):
        notes.append(f"The last {len(y) - measured} rows have no outputs: the forecast begins at the first of them.")
    return y.iloc[:measured], u.iloc[:measured], u.iloc[measured:]


def _future_table(table: pd.DataFrame, u: pd.DataFrame, arguments: argparse.Namespace) -> pd.DataFrame:
    """Its columns are matched by name, or in their order where it has no names and holds the inputs alone."""
    bare = list(table.columns) == [f"column {j + 1}" for j in range(u.shape[1])]
    columns = list(range(1, u.shape[1] + 1)) if bare else _saved_columns(table, tuple(u.columns), "inputs")
    if u.index.name is None:  # the record has no times to follow
        coming = select_signals(table, outputs=columns, time="none")[0]
    else:
        timed = u.index.name in table
        time, step = (arguments.time, arguments.resample) if timed else (None, None)
        time = [u.index.name] if timed and time and time.strip().isdecimal() else time
        coming = select_signals(table, outputs=columns, time=time, resample=step)[0]
    if coming.index.name is not None:
        _check_follows(coming.index, u.index)
    coming = coming.set_axis(u.columns, axis=1)
    return coming.ffill().fillna(u.iloc[-1]) if arguments.hold_inputs else coming


def _check_follows(coming: pd.Index, past: pd.Index) -> None:
    expected = future_index(past, len(coming) + 1)
    try:
        follows = (abs(coming - expected[:-1]) <= JITTER * (expected[1:] - expected[:-1])).all()
    except TypeError:
        follows = False
    if not follows:
        raise ValueError(
            f"its times run from {coming[0]} to {coming[-1]}, expected {expected[0]} to {expected[-2]}, which follow "
            "the record. Use --time none to take its rows as they are"
        )


def _covering(
    coming: pd.DataFrame, u: pd.DataFrame, model: Model, arguments: argparse.Namespace, notes: list[str]
) -> np.ndarray:
    """The inputs at every step of the forecast. Those that their delay keeps from acting in time may be missing."""
    steps = arguments.steps
    values = coming.reset_index(drop=True).reindex(range(steps))
    lacking = values.isna().to_numpy() & (np.arange(steps)[:, None] < steps - model.delay)
    if lacking.any():
        step, j = np.argwhere(lacking)[0]
        if not arguments.hold_inputs:
            raise ValueError(
                f"the input {u.columns[j]!r} is not known at step {step + 1} of the forecast: give it in --future FILE "
                "or in last rows without outputs, or keep its last value with --hold-inputs"
            )
        notes.append(f"From step {step + 1} of the forecast the inputs keep their last values.")
    return values.ffill().fillna(u.iloc[-1]).to_numpy()


def _deliver(table: pd.DataFrame, notes: list[str], path: str | None) -> None:
    """Only the table goes to standard output, so that it can be piped."""
    table = table.rename_axis(table.index.name or "sample")
    if path:
        write_table(table, path)
    else:
        write_delimited(table, sys.stdout, ",", newline="\n")
    print(*map(printable, notes + [f"Wrote {path}."] * bool(path)), sep="\n", file=sys.stderr)
