"""The command line."""

import gc
import os
import sys
from collections.abc import Sequence

from canonjax.cli.arguments import parse
from canonjax.cli.process import INTERRUPTED, exit_soon_after_interrupt, keep_compilation_cache, plain_warnings
from canonjax.tabulate import printable

_CLOSED_PIPE = 141  # what a shell reports for a program that SIGPIPE ended
_OBJECTS_BETWEEN_COLLECTIONS = 50_000  # importing and tracing make many objects, and little garbage


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. Without `argv` it is the program, and Ctrl-C ends the process."""
    if argv is None:
        exit_soon_after_interrupt()
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        return _run(sys.argv[1:] if argv is None else list(argv))
    except KeyboardInterrupt:
        if argv is None:  # an orderly exit would wait for XLA's compiler, and then crash in it
            _abandon_unwritable_output()
            os._exit(INTERRUPTED)
        return INTERRUPTED
    except BrokenPipeError:
        return _CLOSED_PIPE
    except OSError as error:
        return _complain(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except MemoryError:
        return _complain("out of memory: use fewer rows, fewer channels or a lower order")
    except ValueError as error:
        return _complain(str(error))
    finally:
        if argv is None:
            _abandon_unwritable_output()
            gc.freeze()  # or Python would search all of JAX for garbage as it exits


def _run(argv: list[str]) -> int:
    try:
        arguments = parse(argv)
    except SystemExit as stop:  # after the help, or a line about a wrong option
        return int(stop.code or 0)
    from canonjax.precision import enable_float64  # JAX is slow to import

    enable_float64()
    keep_compilation_cache()
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # a channel's name may hold what the terminal cannot show
            stream.reconfigure(errors="backslashreplace")
    with plain_warnings():
        arguments.run(arguments)
    print(end="", flush=True)
    return 0


def _complain(message: str) -> int:
    print(f"canonjax: error: {printable(message)}", file=sys.stderr)
    return 1


def _abandon_unwritable_output() -> None:
    """Otherwise Python tries again as it exits, and prints the error."""
    try:
        print(end="", flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
