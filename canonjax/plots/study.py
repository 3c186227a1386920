"""Figures of a Monte Carlo study."""

from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator, NullFormatter, PercentFormatter

from canonjax.arrays import as_choice
from canonjax.plots.figures import DATA, MODEL, SECOND, Z95, label, new_figure, say
from canonjax.study.comparison import Quantity, quantities
from canonjax.study.result import Study

_MOST_NAMES = 80
_MOST_HISTOGRAMS = 24
_MATRICES = ("F", "H", "B", "D", "Q", "R", "S", "K", "Sigma_e")


def plot_study(study: Study, kind: str = "consistency", **options: Any) -> Any:
    """All kinds take `figure=`. The first two take `names=`, and "convergence" takes `runs=`."""
    kinds: dict[str, Any] = {"consistency": _consistency, "histograms": _histograms, "convergence": _convergence}
    return kinds[as_choice("kind", kind, kinds)](study, **options)


def _consistency(study: Study, names: Any = None, figure: Any = None) -> Any:
    """For each quantity its bias, spread and coverage, and with several lengths how its error falls."""
    shown, note = _chosen(study, names, _MOST_NAMES)
    names, table, several = [quantity.name for quantity in shown], study.table(), len(study.steps) > 1
    figure = new_figure(10 + 3.5 * several, max(3.6, 1.6 + 0.19 * len(names)), figure)
    panels, chance = figure.subplots(1, 3 + several), Z95 / np.sqrt(study.plan.runs)
    for i, steps in enumerate(sorted(study.steps)):
        rows = table.loc[steps].reindex(names)
        for axes, values in zip(panels, (rows["bias"] / rows["bound"], rows["ratio"], rows["coverage"]), strict=False):
            axes.plot(values.to_numpy(), range(len(names)), "o", markersize=4, color=f"C{i}", label=f"N = {steps:,}")
    for axes, title, target, width in zip(
        panels, ("bias / bound", "spread / bound", "coverage of 95% intervals"), (0, 1, 0.95),
        (chance, chance / np.sqrt(2), chance * np.sqrt(0.95 * 0.05)), strict=False,
    ):  # fmt: skip
        axes.axvspan(target - width, min(target + width, 1 if target == 0.95 else np.inf), color="0.9", zorder=0)
        axes.axvline(target, color="0.3", linewidth=0.8, zorder=1)
        axes.set(title=title, yticks=range(len(names)), yticklabels=[], ylim=(max(len(names), 1) - 0.4, -0.6))
        axes.grid(axis="y", color="0.93")
        axes.set_axisbelow(True)
    panels[0].set_yticks(range(len(names)), names, parse_math=False, fontsize=8)
    panels[2].xaxis.set_major_formatter(PercentFormatter(1))
    if several:
        panels[1].legend(fontsize=8)
        _error_against_length(panels[3], table, names, sorted(study.steps))
    _title(figure, study, f"Grey: where chance alone puts 95% of the points. {note}")
    return figure


def _error_against_length(axes: Any, table: Any, names: list[str], steps: list[int]) -> None:
    for name in names:
        rows = table.xs(name, level="name").reindex(steps)
        axes.loglog(steps, rows["rmse"] / rows["bound"].iloc[-1], color=DATA, linewidth=0.7)
    axes.loglog(steps, np.sqrt(steps[-1] / np.array(steps)), "--", color="black", label="slope -0.5")
    axes.set(title="error against length", xlabel="N", ylabel="rms error / bound at the greatest N")
    axes.set_xticks(steps, [f"{length:,}" for length in steps])
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.legend(fontsize=8)


def _histograms(study: Study, names: Any = None, figure: Any = None) -> Any:
    """The estimates at the greatest length, under the normal density that the bound predicts."""
    shown, note = _chosen(study, names, _MOST_HISTOGRAMS)
    figure, panels = _grid(len(shown), 6 if len(shown) > 12 else 4, (2.3, 1.8), figure)
    for axes, quantity in zip(panels, shown, strict=False):
        z = np.linspace(-4, 4, 101)
        ends = np.quantile(quantity.estimates, [0.005, 0.995])
        span = min(ends[0], quantity.truth - 4 * quantity.bound), max(ends[1], quantity.truth + 4 * quantity.bound)
        bins = int(np.clip(np.sqrt(len(quantity.estimates)), 10, 40))
        axes.hist(quantity.estimates, bins, range=span, density=True, color=MODEL, alpha=0.55)
        density = np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi) / quantity.bound
        axes.plot(quantity.truth + z * quantity.bound, density, color="black", linewidth=1)
        axes.axvline(quantity.truth, color=SECOND, linewidth=1)
        axes.set_yticks([])
        axes.xaxis.set_major_locator(MaxNLocator(3))
        label(axes.set_title, quantity.name, fontsize=10)
    if not shown:
        say(panels[0], "nothing is determined")
    _title(figure, study, f"Estimates at N = {max(study.steps):,}, with the truth and the bound's density. {note}")
    return figure


def _convergence(study: Study, runs: int = 20, figure: Any = None) -> Any:
    """The figures of Papadopoulos (2009): each matrix's Frobenius distance to the truth, by iteration."""
    (iterations, distances), longest = study.distances(runs), int(np.argmax(study.steps))
    stderr, fitted = study.bounds[longest].stderr, study.batches[longest].stderr
    names = [name for name in _MATRICES if name in distances and np.any(getattr(stderr, name))]
    figure, panels = _grid(len(names), 3, (3.7, 2.7), figure)
    for axes, name in zip(panels, names, strict=False):
        paths = distances[name][np.isfinite(distances[name][:, -1])]
        limit = np.linalg.norm(getattr(stderr, name))
        known = np.isfinite(limit) and np.isfinite(getattr(fitted, name)).all((1, 2)).mean() > 0.5
        if len(paths):
            axes.plot(iterations, paths.T, color=DATA, linewidth=0.6, alpha=0.6)
            axes.plot(iterations, np.sqrt(np.mean(paths**2, axis=0)), color=MODEL, linewidth=2, label="rms of the runs")
        if known:
            axes.axhline(limit, color="black", linestyle="--", linewidth=1, label="Cramér-Rao bound")
        axes.set(title=name + ("" if known else " (not determined)"), xlabel="iteration", ylim=(0, None))
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    if panels[0].get_legend_handles_labels()[0]:
        panels[0].legend(fontsize=8)
    shown = len(distances["F"])
    _title(figure, study, f"Frobenius distance to the truth in the first {shown} runs, at N = {max(study.steps):,}.")
    return figure


def _chosen(study: Study, names: Any, most: int) -> tuple[list[Quantity], str]:
    """The quantities to draw, at the greatest length, and a note if that leaves some out."""
    longest = int(np.argmax(study.steps))
    known = {q.name: q for q in quantities(study.batches[longest], study.bounds[longest]) if q.determined}
    if names is not None:
        names = [names] if isinstance(names, str) else list(names)
        if not 0 < len(names) <= _MOST_NAMES:
            raise ValueError(f"names holds {len(names)} names, expected 1 to {_MOST_NAMES}")
        return [known[as_choice("each of names", name, known)] for name in names], ""
    note = f"The first {most} of {len(known)}: choose others with names=." if len(known) > most else ""
    return list(known.values())[:most], note


def _grid(count: int, columns: int, panel: tuple[float, float], figure: Any) -> tuple[Any, list[Any]]:
    rows = -(-max(count, 1) // columns)
    figure = new_figure(columns * panel[0], rows * panel[1] + 0.7, figure)
    return figure, [figure.add_subplot(rows, columns, i + 1) for i in range(max(count, 1))]


def _title(figure: Any, study: Study, remark: str) -> None:
    plan = study.plan
    what = f"{plan.runs:,} runs of {plan.form!r} by {plan.options['method']!r}"
    figure.suptitle(f"{what}\n{remark.strip()}", fontsize=11, parse_math=False)
