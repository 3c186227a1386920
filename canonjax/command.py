"""Telling the command line from a program that uses the library."""

import os
import sys

# While Python imports the package for `python -m NAME`, the first argument is still "-m".
_PROGRAM = sys.orig_argv[-len(sys.argv)] if sys.argv[:1] == ["-m"] else "".join(sys.argv[:1])
IS_THE_COMMAND = os.path.basename(_PROGRAM) in ("canonjax", "canonjax.exe")
