"""`canonjax study`: a Monte Carlo study of a thesis system or a saved model."""

import argparse
import errno
import os
import sys
from pathlib import Path
from typing import Any

_FIGURES = ("convergence", "consistency", "histograms")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    system = parser.add_mutually_exclusive_group()
    system.add_argument("--experiment", type=int, choices=(1, 2, 3, 4), metavar="K", help="1 to 4 (default: 1)")
    system.add_argument("--model", metavar="FILE", help="a file from fit --out or canonjax.save")
    parser.add_argument("--runs", type=int, default=1000, metavar="N", help="simulated records (default: 1000)")
    parser.add_argument(
        "--steps", type=_numbers(int), default=[10_000], metavar="N[,N...]",
        help="samples in a record, or several lengths (default: 10000)",
    )  # fmt: skip
    parser.add_argument("--out", default="study", metavar="DIR", help="for the figures and table.csv (default: study)")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="of the simulation (default: 0)")
    parser.add_argument(
        "--method", default="em", metavar="NAME", help="em (the default), em-plain, em-rowwise or gradient"
    )
    parser.add_argument("--max-iter", type=int, metavar="N", help="the most iterations of a run")
    parser.add_argument(
        "--input-std", type=_numbers(float), metavar="S[,S...]",
        help="a model's inputs are white noise about their offsets, with these standard deviations (default: 1)",
    )  # fmt: skip
    parser.add_argument("--checkpoint", metavar="DIR", help="keep finished runs here, and resume from them")


def run(arguments: argparse.Namespace) -> None:
    import jax

    from canonjax.study.monte_carlo import monte_carlo

    if not 0 <= arguments.seed < 2**63:
        raise ValueError(f"--seed must be a whole number from 0 to 2^63 - 1, found {arguments.seed}")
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


def _numbers(kind: type) -> Any:
    def numbers(text: str) -> list[Any]:
        try:
            return [kind(part) for part in text.split(",")]
        except ValueError:
            what = "whole numbers" if kind is int else "numbers"
            raise argparse.ArgumentTypeError(f"expected {what} separated by commas, found {text!r}") from None

    return numbers


def _system(arguments: argparse.Namespace) -> tuple[Any, Any]:
    """A saved fit keeps its form. Where there is none, or it leaves the basis free, Ljung's takes its place."""
    import numpy as np

    import canonjax as cj
    from canonjax.forms.indices import best_indices
    from canonjax.systems.scales import on_host, output_scale

    if arguments.model is None:
        return cj.thesis.experiment(arguments.experiment or 1)[:2]
    saved = cj.load(arguments.model)
    form = None if isinstance(saved, cj.Model) else saved.form
    model = on_host(saved.model if form else saved, "the saved model")
    if form and form.kind not in ("free", "physical"):
        return model, form
    rows = np.cumsum(best_indices(model.F, model.H / output_scale(model)[:, None])).tolist()
    noise = "innovations" if model.S.any() else "full"
    return model, cj.forms.ljung(rows, noise=noise, feedthrough=form.feedthrough if form else True)


def _inputs(model: Any, arguments: argparse.Namespace) -> Any:
    import numpy as np

    from canonjax.study.plan import as_lengths

    spreads, count = np.array(arguments.input_std or [1.0]), model.n_inputs
    if arguments.input_std and (
        not count or len(spreads) not in (1, count) or not all(0 < s < np.inf for s in spreads)
    ):
        raise ValueError(f"--input-std is {arguments.input_std}, expected a positive number for each of {count} inputs")
    shape = max(as_lengths(arguments.steps)), count
    return model.u_offset + spreads * np.random.default_rng(arguments.seed).standard_normal(shape) if count else None


def _require_writable(folder: Path) -> None:
    """Before the work, and without leaving a folder behind if another option is wrong."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        code = errno.EACCES if nearest.is_dir() else errno.ENOTDIR
        raise OSError(code, os.strerror(code), os.fspath(nearest))


def _write(study: Any, folder: Path) -> list[str]:
    from matplotlib.figure import Figure

    from canonjax.io.atomic import atomic_write
    from canonjax.io.tables import write_table
    from canonjax.plots.figures import as_png

    folder.mkdir(parents=True, exist_ok=True)
    write_table(study.table().reset_index(), folder / "table.csv")
    for kind in _FIGURES:
        with atomic_write(folder / f"{kind}.png") as file:
            file.write(as_png(study.plot(kind, figure=Figure(layout="constrained"))))
    return ["table.csv", *(f"{kind}.png" for kind in _FIGURES)]
