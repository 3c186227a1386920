"""Telling the command line from a program that uses the library."""

import os
import sys


def is_the_command() -> bool:
    """Whether this process is `canonjax ...` or `python -m canonjax ...`."""
    program = sys.orig_argv[-len(sys.argv)] if sys.argv[:1] == ["-m"] else "".join(sys.argv[:1])
    return os.path.basename(program) in ("canonjax", "canonjax.exe")
