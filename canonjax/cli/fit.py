"""canonjax fit: from a table to a model."""

import argparse
import sys
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from canonjax.arrays import as_choice
from canonjax.cli.files import check_outputs, concerning, read, select
from canonjax.cli.process import hasty_compilation
from canonjax.command import IS_THE_COMMAND
from canonjax.estimate.identification.identify import identify
from canonjax.estimate.identification.screen import MOST_VALUES
from canonjax.forms.form import NOISES
from canonjax.io.atomic import atomic_write
from canonjax.io.saving import save
from canonjax.study.validate import validate
from canonjax.tabulate import printable

_TABLES = (".csv", ".tsv", ".txt", ".dat", ".xlsx", ".xlsm", ".mat", ".npy")
_OF_IDENTIFY = ("order", "max_order", "noise", "feedthrough", "delay", "shrink")


def run(arguments: argparse.Namespace) -> None:
    outputs = {"--out": arguments.out, "--report": arguments.report}
    check_outputs(outputs, [arguments.file])
    for (option, path), suffix in zip(outputs.items(), (".json", ".html"), strict=True):
        if path and Path(path).suffix.lower() in _TABLES:
            raise ValueError(f"{option} {path}: this is the name of a table, expected a {suffix} file")
    if arguments.noise is not None:
        as_choice("--noise", arguments.noise, NOISES)
    table = read(arguments.file, arguments)
    with concerning(arguments.file):
        y, u, notes = select(table, arguments.inputs, arguments.outputs, arguments)
        options = {name: getattr(arguments, name) for name in _OF_IDENTIFY}
        if u is None and (options["delay"] or options["feedthrough"]):
            raise ValueError("--delay and --feedthrough concern inputs, but there are none: name them with --inputs")
        _show_notes(notes)
        # On such a table, compiling the fit takes far longer than running it.
        brief = y.size <= MOST_VALUES and not y.isna().any(axis=None) and arguments.noise in (None, "innovations")
        compilation: Any = hasty_compilation if brief and IS_THE_COMMAND else nullcontext
        with compilation():
            fit = identify(y, u, **options)
    # The files come before the summary, so that a closed pipe does not cost the fit.
    if arguments.out:
        save(fit, arguments.out)
    summary = fit.summary()  # its error bars can run for longer than they compile
    with compilation():
        validation = validate(fit)
    if arguments.report:
        from canonjax.cli.report import report  # matplotlib is slow to import

        page = report(Path(arguments.file).name, notes, fit, summary, validation)
        with atomic_write(arguments.report, text=True) as file:
            file.write(page)
    print(summary, validation, sep="\n\n")
    if written := [path for path in outputs.values() if path]:
        print(f"\nWrote {' and '.join(written)}.")
    if not fit.converged:
        print(f"warning: {fit.status}", file=sys.stderr)


def _show_notes(notes: list[str]) -> None:
    """At once, so that a wrong column is seen before the wait. If nobody reads them, the files are still wanted."""
    with suppress(BrokenPipeError):
        print(*map(printable, notes), "", sep="\n", flush=True)
