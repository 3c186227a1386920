"""`canonjax study`: a Monte Carlo study of a thesis system or a saved model."""

import argparse
import errno
import os
import sys
from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure

from canonjax.forms.canonical import ljung
from canonjax.forms.form import Form
from canonjax.forms.indices import best_indices
from canonjax.io.atomic import atomic_write
from canonjax.io.saving import load
from canonjax.io.writing import write_table
from canonjax.model import Model
from canonjax.plots.figures import as_png
from canonjax.study.monte_carlo import monte_carlo
from canonjax.study.plan import as_lengths
from canonjax.study.result import Study
from canonjax.study.thesis import experiment
from canonjax.systems.concrete import as_concrete
from canonjax.systems.scales import output_scale

_FIGURES = ("convergence", "consistency", "histograms")


def run(arguments: argparse.Namespace) -> None:
    folder, (model, form) = Path(arguments.out), _system(arguments)
    _require_writable(folder)
    u = _inputs(model, arguments)
    if sys.stderr.isatty():
        print(f"Simulating and fitting {arguments.runs:,} runs. A first study compiles for a while.", file=sys.stderr)
    study = monte_carlo(
        model, form, arguments.steps, runs=arguments.runs, key=jax.random.key(arguments.seed), u=u,
        method=arguments.method, max_iter=arguments.max_iter, checkpoint=arguments.checkpoint, progress=True,
    )  # fmt: skip
    print(study, flush=True)
    print(f"\nWrote {', '.join(_write(study, folder))} to {folder}")


def _system(arguments: argparse.Namespace) -> tuple[Model, Form]:
    """A saved fit keeps its form. Where there is none, or it leaves the basis free, Ljung's takes its place."""
    if arguments.model is None:
        return experiment(arguments.experiment or 1)[:2]
    saved = load(arguments.model)
    form = None if isinstance(saved, Model) else saved.form
    model = as_concrete(saved.model if form else saved, "the saved model")
    if form and form.kind not in ("free", "physical"):
        return model, form
    rows = np.cumsum(best_indices(model.F, model.H / output_scale(model)[:, None])).tolist()
    noise = "innovations" if model.S.any() else "full"
    return model, ljung(rows, noise=noise, feedthrough=form.feedthrough if form else True)


def _inputs(model: Model, arguments: argparse.Namespace) -> np.ndarray | None:
    spreads, count = np.array(arguments.input_std or [1.0]), model.n_inputs
    if arguments.input_std and (not count or len(spreads) not in (1, count)):
        raise ValueError(f"--input-std is {arguments.input_std}, expected a number for each of {count} inputs")
    shape = max(as_lengths(arguments.steps)), count
    return model.u_offset + spreads * np.random.default_rng(arguments.seed).standard_normal(shape) if count else None


def _require_writable(folder: Path) -> None:
    """Before the work, and without leaving a folder behind if another option is wrong."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        code = errno.EACCES if nearest.is_dir() else errno.ENOTDIR
        raise OSError(code, os.strerror(code), os.fspath(nearest))


def _write(study: Study, folder: Path) -> list[str]:
    folder.mkdir(parents=True, exist_ok=True)
    write_table(study.table(), folder / "table.csv")
    for kind in _FIGURES:
        with atomic_write(folder / f"{kind}.png") as file:
            file.write(as_png(study.plot(kind, figure=Figure(layout="constrained"))))
    return ["table.csv", *(f"{kind}.png" for kind in _FIGURES)]
