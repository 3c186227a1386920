"""Progress bars for long work."""

import sys
from typing import Any

from tqdm import tqdm


def progress_bar(description: str, total: int | None, unit: str, show: bool | None = None) -> Any:
    """By default it appears after two seconds, in a terminal or a notebook, and leaves nothing behind."""
    watched = show or (show is None and (sys.stderr.isatty() or "ipykernel" in sys.modules))
    return tqdm(desc=description, total=total, unit=unit, disable=not watched, delay=0 if show else 2, leave=False)
