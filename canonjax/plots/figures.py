"""What all the plots share: the figure, plain labels, and long series."""

import io
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from canonjax.kalman.results import normal_quantile
from canonjax.tabulate import printable

DATA, MODEL, SECOND = "0.55", "C0", "C1"
MOST_POINTS = 4000
MOST_CHANNELS = 40
Z95 = normal_quantile(0.95)


class Plot(Figure):
    """A pyplot figure that a notebook shows once, whether or not it is the value of the cell."""

    def _ipython_display_(self) -> None:
        import matplotlib.pyplot as plt
        from IPython.display import display

        display({"image/png": as_png(self), "text/plain": repr(self)}, raw=True)
        if "inline" in matplotlib.get_backend():  # it shows every open figure when the cell ends
            plt.close(self)


def new_figure(width: float, height: float, figure: Any = None) -> Any:
    """A new pyplot figure of this size in inches, or the caller's own. A whole figure of theirs takes the size."""
    if figure is None:
        import matplotlib.pyplot as plt

        return plt.figure(figsize=(width, height), layout="constrained", FigureClass=Plot)
    if isinstance(figure, Figure):
        figure.set_size_inches(width, height)
    return figure


def as_png(figure: Figure) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=100)
    return image.getvalue()


def label(setter: Any, text: Any, longest: int = 28, **options: Any) -> None:
    """Call `axes.set_title` or the like with the user's text, which is never read as mathematics."""
    text = printable(str(text))
    text = text if len(text) <= longest else f"{text[: longest - 9]}…{text[-8:]}"
    setter(text, parse_math=False, usetex=False, **options)


def say(axes: Any, message: str) -> None:
    """A message in place of a plot."""
    axes.text(0.5, 0.5, message, ha="center", va="center", color="0.4", transform=axes.transAxes)
    axes.set(xticks=[], yticks=[])


def draw_series(axes: Any, times: np.ndarray, values: np.ndarray, **style: Any) -> None:
    """A line with breaks at its gaps. A long one keeps the extremes of each stretch, so no spike is lost."""
    if len(values) > MOST_POINTS:
        width = -(-2 * len(values) // MOST_POINTS)
        stretches = np.pad(values, (0, -len(values) % width), constant_values=np.nan).reshape(-1, width)
        gaps = np.isnan(stretches)
        ends = np.where(gaps, np.inf, stretches).argmin(1), np.where(gaps, -np.inf, stretches).argmax(1)
        kept = (np.sort(ends, axis=0) + width * np.arange(len(stretches))).T.ravel()
        times, values = times[kept], values[kept]
    axes.plot(times, values, **{"linewidth": 0.9} | style)
    seen = np.pad(~np.isnan(values), 1)
    if (alone := seen[1:-1] & ~seen[:-2] & ~seen[2:]).any():
        axes.plot(times[alone], values[alone], ".", markersize=3, color=style.get("color"))


def choose(role: str, chosen: Any, names: tuple[str, ...], most: int) -> tuple[list[int], str]:
    """The positions of the channels to draw, by default the first few, and a note if that leaves some out."""
    if chosen is None:
        note = f"The first {most} of {len(names)} {role}: choose others with {role}=. " if len(names) > most else ""
        return list(range(min(len(names), most))), note
    chosen = [chosen] if np.ndim(chosen) == 0 else list(chosen)
    places = [names.index(item) if item in names else item for item in chosen]
    if not 0 < len(places) <= MOST_CHANNELS or any(place not in range(len(names)) for place in places):
        raise ValueError(
            f"{role} is {chosen!r}, expected 1 to {MOST_CHANNELS} positions from 0, or names among {list(names[:30])}"
        )
    return [int(place) for place in places], ""
