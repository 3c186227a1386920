"""The result of a Monte Carlo study."""

import contextlib
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from canonjax.arrays import as_count
from canonjax.distributed import alone
from canonjax.estimate.result import Fit
from canonjax.kalman.inference import steady_state
from canonjax.model import Model
from canonjax.study.comparison import quantities, slope, statistics
from canonjax.study.cramer_rao import Bound
from canonjax.study.plan import Plan
from canonjax.tabulate import Table, as_html, as_text

_MOST_ITERATIONS_SHOWN = 60
_HEADER = ("", "truth", "mean", "bias", "+-", "spread", "bound", "ratio", "covered", "normal")
_LEGEND = (
    "+-: the bias's standard error. bound: Cramér-Rao. ratio: spread / bound. covered: by a run's own 95% interval. "
    "normal: p-value."
)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Study:
    """`print` it for a summary. Its fits hold their error bars, but not their records."""

    batches: tuple[Fit, ...]  # one for each of `steps`, as are the bounds
    bounds: tuple[Bound, ...]
    plan: Plan = field(metadata={"static": True})
    several: bool = field(metadata={"static": True})

    @property
    def steps(self) -> tuple[int, ...]:
        return self.plan.steps

    @property
    def fits(self) -> Any:
        """A batched `Fit`, or a list of them where `steps` was a list."""
        return list(self.batches) if self.several else self.batches[0]

    @property
    def bound(self) -> Any:
        """A `Bound`, or a list of them where `steps` was a list."""
        return list(self.bounds) if self.several else self.bounds[0]

    def counts(self) -> Any:
        """A pandas table with a row for each length. Only failed runs are left out of the statistics."""
        import pandas as pd

        return pd.DataFrame(list(map(_counts, self.batches)), pd.Index(self.steps, name="steps"))

    def table(self, level: float = 0.95) -> Any:
        """A pandas table, by length and name: each parameter, K and Sigma_e. NaN marks what is not determined.

        `ratio` is spread over bound, `coverage` the share of runs whose own interval holds the truth, `normality` the
        p-value of D'Agostino and Pearson's test, and `slope` that of log `rmse` against log `steps`.
        """
        import pandas as pd

        rows = [
            {"steps": steps, "name": quantity.name, **statistics(quantity, level), "slope": np.nan}
            for steps, fits, bound in zip(self.steps, self.batches, self.bounds, strict=True)
            for quantity in quantities(fits, bound)
        ]
        table = pd.DataFrame(rows).join(self.counts()[["unconverged", "failed"]], on="steps")
        for _, own in table.groupby("name"):
            table.loc[own.index, "slope"] = slope(own["steps"].to_numpy(), own["rmse"].to_numpy())
        return table.set_index(["steps", "name"])

    def distances(self, runs: int = 20) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Some iterations, and by matrix its Frobenius distance to the truth after each, shaped (runs, iterations).

        The first runs at the greatest length are fitted again, to keep their paths.
        """
        longest, runs = int(np.argmax(self.steps)), min(as_count("runs", runs), self.plan.runs)
        with alone():
            fits = self.plan.fit(self.steps[longest], range(runs), keep_path=True)
        count, truth = fits.trace.loglik.shape[1], self.bounds[longest].entries
        iterations = np.unique(np.geomspace(1, count, 2 * _MOST_ITERATIONS_SHOWN).round().astype(int)) - 1
        iterations = np.arange(count) if count <= _MOST_ITERATIONS_SHOWN else iterations
        path = jax.tree.map(lambda leaf: np.asarray(leaf)[:, iterations], fits.trace.model)
        arrays = {name: getattr(path, name) for name in "FHBDQRS"} | _predictors(path)
        return iterations, {
            name: np.linalg.norm(array - getattr(truth, name), axis=(-2, -1))
            for name, array in arrays.items()
            if name not in "BDS" or array.any()
        }

    def plot(self, kind: str | None = None, **options: Any) -> Any:
        """A matplotlib figure: "consistency" (the default), "histograms" or "convergence"."""
        from canonjax.plots.study import plot_study

        return plot_study(self, kind or "consistency", **options)

    def __repr__(self) -> str:
        counts = [_counts(fits) for fits in self.batches]
        totals = ", ".join(f"{sum(row[name] for row in counts)} {name}" for name in ("unconverged", "failed"))
        return f"Study({self.plan.runs} runs of {self.plan.form!r} at steps={list(self.steps)}, {totals})"

    def __str__(self) -> str:
        return as_text(self._tables())

    def _repr_html_(self) -> str:
        return as_html(self._tables())

    def _tables(self) -> list[Table]:
        table, tables = self.table(), []
        for steps, fits in zip(self.steps, self.batches, strict=True):
            rows, counts = table.loc[steps], _counts(fits)
            known, last = rows["bound"].notna(), steps == self.steps[-1] and len(self.steps) > 1
            title = (
                f"{len(fits):,} runs of {steps:,} steps, {self.plan.form!r} by {fits.method!r}: "
                f"{counts['converged']:,} converged, {counts['unconverged']:,} not, {counts['failed']:,} failed; "
                f"{counts['on_boundary']:,} on the boundary"
            )
            cells = [[name, *_cells(row), *[f"{row.slope:.2f}"] * last] for name, row in rows[known].iterrows()]
            notes = [] if known.all() else [f"Not determined by the data: {_by_matrix(list(rows.index[~known]))}."]
            notes += [f"The first failure: {fits[int(fits.failed.argmax())].status}."] if counts["failed"] else []
            tables.append(Table(title, [*_HEADER, *["slope"] * last], cells, " ".join(notes)))
        return [*tables, Table("", [], [], _LEGEND)]


def _counts(fits: Fit) -> dict[str, int]:
    return {
        "runs": len(fits), "converged": int(fits.converged.sum()),
        "unconverged": int((~fits.converged & ~fits.failed).sum()), "failed": int(fits.failed.sum()),
        "on_boundary": int(fits.on_boundary.sum()),
    }  # fmt: skip


def _cells(row: Any) -> list[str]:
    """The numbers, to the third digit of the bound."""
    places = 2 - int(np.floor(np.log10(row["bound"])))
    style = f".{max(places, 0)}f" if -4 < places < 8 else ".4g"
    styles = dict.fromkeys(("truth", "mean", "bias", "bias_stderr", "spread", "bound"), "z" + style)
    styles |= {"ratio": ".2f", "coverage": ".1%", "normality": ".2f"}
    return [format(row[name], style) if np.isfinite(row[name]) else "-" for name, style in styles.items()]


def _by_matrix(names: list[str]) -> str:
    """A few names as they are; of many, how many each matrix has."""
    if len(names) <= 8:
        return ", ".join(names)
    matrices = [name.partition("[")[0] for name in names]
    return ", ".join(f"{matrices.count(matrix)} of the entries of {matrix}" for matrix in dict.fromkeys(matrices))


def _predictors(path: Model) -> dict[str, np.ndarray]:
    """K and Sigma_e of each model, or NaN where it has no steady state."""
    K, Sigma_e = np.full_like(path.S, np.nan), np.full_like(path.R, np.nan)
    for place in np.ndindex(K.shape[:2]):
        with contextlib.suppress(ValueError):
            steady = steady_state(jax.tree.map(lambda leaf, place=place: leaf[place], path))
            K[place], Sigma_e[place] = steady.K, steady.Sigma_e
    return {"K": K, "Sigma_e": Sigma_e}
