"""The commands and their options. Nothing slow is imported here, so that --help is quick."""

import argparse
import contextlib
import importlib
import math
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from canonjax.tabulate import printable

MOST_STEPS = 10_000_000
_COLUMNS = "COLS are names, numbers from 1 or ranges such as 2-4, separated by commas."


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        print(f"canonjax: error: {printable(message)} (see {self.prog} --help)", file=sys.stderr)
        raise SystemExit(2)


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> NoReturn:
        from importlib.metadata import version

        print(f"canonjax {version('canonjax')}")
        raise SystemExit(0)


def parse(argv: list[str]) -> argparse.Namespace:
    """The options, with `run(arguments)` of the chosen command."""
    parser = _Parser(prog="canonjax", description="Identify linear state-space models by maximum likelihood.")
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module, function, options, purpose in (
        ("fit", "fit", "run", _fit, "identify a model from a table of measurements"),
        ("forecast", "predict", "run_forecast", _forecast, "forecast the outputs that follow a table"),
        ("smooth", "predict", "run_smooth", _smooth, "fill a table's gaps, or estimate its states"),
        ("study", "study", "run", _study, "run a Monte Carlo study of a thesis system or a saved model"),
    ):
        command = commands.add_parser(name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.")
        command.set_defaults(run=_deferred(module, function))
        options(command)
    return parser.parse_args(argv)


def _deferred(module: str, function: str) -> Callable[[argparse.Namespace], None]:
    return lambda arguments: getattr(importlib.import_module(f"canonjax.cli.{module}"), function)(arguments)


def _fit(parser: argparse.ArgumentParser) -> None:
    _table(parser, "none", "all other columns of numbers, except the time")
    model = parser.add_argument_group("the model (what is left out is searched)")
    model.add_argument("--order", type=_whole(1), metavar="N", help="the number of states")
    model.add_argument("--max-order", type=_whole(1), metavar="N", help="the highest order searched (default: 20)")
    model.add_argument("--delay", type=_delays, metavar="D[,D...]", help="samples of delay, for all inputs or for each")
    model.add_argument("--noise", metavar="KIND", help="its structure, such as innovations, full or diagonal")
    model.add_argument("--feedthrough", action=argparse.BooleanOptionalAction, help="whether D is free, or zero")
    model.add_argument("--shrink", action=argparse.BooleanOptionalAction, help="use the prior for short records")
    results = parser.add_argument_group("results")
    results.add_argument("--out", metavar="MODEL.json", help="save the fit, for forecast, smooth and canonjax.load")
    results.add_argument("--report", metavar="PAGE.html", help="write a one-page report with figures")


def _forecast(parser: argparse.ArgumentParser) -> None:
    results = _with_model(parser)
    results.add_argument("--steps", type=_whole(1, MOST_STEPS), required=True, metavar="N", help="samples to forecast")
    results.add_argument(
        "--future", metavar="FILE",
        help="a table of the coming inputs. Without it they come from the last rows of FILE that have no outputs, "
        "and after those from --hold-inputs",
    )  # fmt: skip


def _smooth(parser: argparse.ArgumentParser) -> None:
    _with_model(parser).add_argument("--states", action="store_true", help="give the states in place of the outputs")


def _study(parser: argparse.ArgumentParser) -> None:
    system = parser.add_mutually_exclusive_group()
    system.add_argument("--experiment", type=int, choices=(1, 2, 3, 4), metavar="K", help="1 to 4 (default: 1)")
    system.add_argument("--model", metavar="FILE", help="a file from fit --out or canonjax.save")
    parser.add_argument("--runs", type=_whole(2), default=1000, metavar="N", help="simulated records (default: 1000)")
    parser.add_argument(
        "--steps", type=_several(_whole(1)), default=[10_000], metavar="N[,N...]",
        help="samples in a record, or several lengths (default: 10000)",
    )  # fmt: skip
    parser.add_argument("--out", default="study", metavar="DIR", help="for the figures and table.csv (default: study)")
    parser.add_argument("--seed", type=_whole(0, 2**63 - 1), default=0, metavar="N", help="of the records (default: 0)")
    parser.add_argument("--method", default="em", metavar="NAME", help="em (default), em-plain, em-rowwise or gradient")
    parser.add_argument("--max-iter", type=_whole(0), metavar="N", help="the most iterations of a run")
    parser.add_argument(
        "--input-std", type=_several(_positive("a positive number")), metavar="S[,S...]",
        help="a model's inputs are white noise about their offsets, with these standard deviations (default: 1)",
    )  # fmt: skip
    parser.add_argument("--checkpoint", metavar="DIR", help="keep finished runs here, and resume from them")


def _with_model(parser: argparse.ArgumentParser) -> Any:
    parser.add_argument("model", metavar="MODEL", help="a file from fit --out or canonjax.save")
    _table(parser, "the saved names", "the saved names")
    results = parser.add_argument_group("results")
    level = _positive("a probability between 0 and 1, such as 0.95", below=1)
    results.add_argument("--level", type=level, default=0.95, metavar="P", help="of the intervals (default: 0.95)")
    results.add_argument("--out", metavar="TABLE", help="a .csv, .tsv or .xlsx file (default: CSV on standard output)")
    return results


def _table(parser: argparse.ArgumentParser, inputs: str, outputs: str) -> None:
    parser.add_argument("file", metavar="FILE", help="a table: CSV, TSV, blank-separated, .xlsx, .mat or .npy")
    columns = parser.add_argument_group("columns", _COLUMNS)
    columns.add_argument("--inputs", metavar="COLS", help=f"default: {inputs}")
    columns.add_argument("--outputs", metavar="COLS", help=f"default: {outputs}")
    columns.add_argument("--time", metavar="COLS", help='the time, or "none" to take the rows as they are')
    columns.add_argument("--resample", metavar="STEP", help="average over steps such as 0.5, 10s or 1h")
    columns.add_argument("--hold-inputs", action="store_true", help="fill a gap in an input with the value before it")
    reading = parser.add_argument_group("reading, where the file leaves it open")
    reading.add_argument("--encoding", default="utf-8", metavar="NAME", help="such as cp1252 (default: utf-8)")
    reading.add_argument("--decimal", choices=(".", ","), metavar="MARK", help="the decimal mark: . or ,")
    reading.add_argument("--header", type=_whole(0), metavar="ROW", help="the row of names, from 1, or 0 for none")
    reading.add_argument("--sheet", metavar="NAME", help="a worksheet, or a MATLAB variable")
    dates = reading.add_mutually_exclusive_group()
    dates.add_argument("--day-first", dest="dayfirst", action="store_const", const=True, help="01/02 is in February")
    dates.add_argument("--month-first", dest="dayfirst", action="store_const", const=False, help="01/02 is in January")


def _whole(least: int, most: float = math.inf) -> Callable[[str], int]:
    def convert(text: str) -> int:
        if not (text.strip().isdecimal() and least <= int(text) <= most):
            span = f"of at least {least}" if most == math.inf else f"from {least} to {most:,}"
            raise argparse.ArgumentTypeError(f"expected a whole number {span}, found {text!r}")
        return int(text)

    return convert


def _positive(expected: str, below: float = math.inf) -> Callable[[str], float]:
    def convert(text: str) -> float:
        with contextlib.suppress(ValueError):
            if 0 < float(text) < below:
                return float(text)
        raise argparse.ArgumentTypeError(f"expected {expected}; found {text!r}")

    return convert


def _several(convert: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    return lambda text: [convert(part) for part in text.split(",")]


def _delays(text: str) -> int | list[int]:
    delays = _several(_whole(0, MOST_STEPS))(text)
    return delays[0] if len(delays) == 1 else delays
