"""Writing a file so that a failure never damages what was there."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any


@contextmanager
def atomic_write(path: str | os.PathLike[str], *, text: bool = False) -> Iterator[IO[Any]]:
    """An open file (binary, or UTF-8 with `text=True`) that replaces `path` only if the block ends without an error.

    A new file gets the usual permissions, an existing one keeps its own, and a link is written through.
    """
    mode, options = ("t", {"encoding": "utf-8", "newline": ""}) if text else ("b", dict[str, Any]())
    if os.path.exists(path) and not os.path.isfile(path):
        # A pipe or a device must not be replaced; a folder gets open's own error.
        with open(path, "w" + mode, **options) as file:
            yield file
        return
    target = Path(os.path.realpath(path))
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), os.fspath(path))
    draft = target.with_name(f".{secrets.token_hex(8)}.part")
    try:
        with open(draft, "x" + mode, **options) as file:
            if target.exists():
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except OSError as error:
        if error.filename == str(draft):
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        raise
    finally:
        if draft.exists():
            draft.unlink()
