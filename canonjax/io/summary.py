"""A fit in tables, for a terminal, a notebook or pandas."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from canonjax.arrays import as_count
from canonjax.estimate.result import Fit
from canonjax.estimate.status import Status
from canonjax.io.estimates import pole_estimates, why_no_error_bars
from canonjax.kalman.results import normal_quantile
from canonjax.tabulate import Table, as_html, as_text, listed

UNKNOWN = "not determined"
_MOST_COLUMNS = 6
_MOST_NAMES = 12
_BEST_CANDIDATES = 5


class Summary(str):
    """Text that a notebook shows as HTML."""

    tables: list[Table]

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return as_html(self.tables)


def summarize(fit: Fit, *, rows: int | None = 60, level: float = 0.95) -> Summary:
    """Each table has at most `rows` rows, and with None is whole. `level` is that of the intervals."""
    limit, reach = None if rows is None else as_count("rows", rows), normal_quantile(level)
    if fit.is_batch:
        tables = [_batch_facts(fit), *_across_runs(fit)]
    elif fit.failed:
        tables = [Table("Fit", [], [*_setting(fit), ("status", fit.status)])]
    elif reason := why_no_error_bars(fit) or (not fit.df and "the information matrix is zero or not finite"):
        values = [(name, f"{value:.6g}") for name, value in zip(*_estimated(fit), strict=True)]
        tables = [_facts(fit, reason), Table("Parameters", ["name", "estimate"], values), _poles(fit)]
    else:
        tables = [_facts(fit), _parameters(fit, level, reach), *_predictor(fit, limit is None), _poles(fit)]
    tables = [tables[0], *(_shortened(table, limit) for table in tables[1:]), *_candidates(fit)]
    summary = Summary(as_text(tables))
    summary.tables = tables
    return summary


def runs_frame(fit: Fit) -> Any:
    """A row for each run: how it ended, and its parameters."""
    import pandas as pd

    fields = ("converged", "status", "iterations", "loglik", "remaining")
    index = pd.Index(np.ravel(fit.run), name="run")
    ending = pd.DataFrame({name: np.ravel(getattr(fit, name)) for name in fields}, index)
    names = [f"{name} (parameter)" if name in fields else name for name in fit.names]
    return pd.concat([ending, pd.DataFrame(np.reshape(fit.params, (len(index), len(names))), index, names)], axis=1)


def _estimated(fit: Fit) -> tuple[list[str], np.ndarray]:
    """The names and values of the parameters, after those of u_offset if any run estimated it."""
    count = fit.model.n_inputs * bool(np.any(fit.u_offset_estimated))
    values = np.concatenate([np.asarray(fit.model.u_offset)[..., :count], fit.params], axis=-1)
    return [*(f"u_offset[{j}]" for j in range(count)), *fit.names], values


def _setting(fit: Fit) -> list[tuple[str, str]]:
    model, labels = fit.model, fit.labels
    delayed = [
        f"{name} (delay {lag})" if lag else name for name, lag in zip(labels.inputs, model.delay.tolist(), strict=True)
    ]
    facts = [("form", repr(fit.form)), ("order", str(model.order)), ("outputs", listed(labels.outputs, _MOST_NAMES))]
    facts.append(("inputs", listed(delayed, _MOST_NAMES) or "none"))
    if model.dt:
        facts.append(("sampling time", f"{model.dt:g}"))
    return [*facts, ("method", f"{fit.method}, {fit.start} start")]


def _facts(fit: Fit, no_error_bars: str | None = None) -> Table:
    facts = [*_setting(fit), ("status", fit.status), ("iterations", str(fit.iterations))]
    facts += [("values fitted", f"{fit.observations:,}"), ("log-likelihood", f"{fit.loglik:.3f}")]
    remarks = [("note", note) for note in fit.notes]
    if no_error_bars:
        return Table("Fit", [], facts + remarks, f"No error bars or criteria: {no_error_bars}.")
    facts += [("AIC", f"{fit.aic:.2f}"), ("BIC", f"{fit.bic:.2f}")]
    facts.append(("parameters", f"{len(_estimated(fit)[0])}, with {fit.df} degrees of freedom"))
    notes = [f"AIC and BIC leave out the {fit.start_cost:.3f} nats lost to the unknown start."] * bool(fit.start_cost)
    notes += ["The error bars hold at a maximum, and this fit has not reached one."] * (not fit.converged)
    if fit.on_boundary:
        notes.append(
            "The maximum is on the boundary (a variance is zero, or a covariance singular), where these error bars are "
            "only a guide: use cj.bootstrap."
        )
    return Table("Fit", [], facts + remarks, " ".join(notes))


def _parameters(fit: Fit, level: float, reach: float) -> Table:
    """Those of an innovations form's noise are in the tables of K and Sigma_e."""
    rows, (names, values) = [], _estimated(fit)
    errors = np.r_[fit.stderr.u_offset, fit.params_stderr][-len(names) :]
    for name, value, stderr in zip(names, values, errors, strict=True):
        if fit.layout.is_innovations and name.startswith(("K[", "Sigma_e[")):
            continue
        if np.isnan(stderr):
            rows.append((name, f"{value:.4g}", UNKNOWN, ""))
        else:
            ends = " to ".join(_rounded(value + side * reach * stderr, stderr) for side in (-1, 1))
            rows.append((name, _rounded(value, stderr), _rounded(stderr, stderr), ends))
    note = f"Where an entry is {UNKNOWN}, other values of it explain the data equally well."
    header = ["name", "estimate", "standard error", f"{100 * level:g}% interval"]
    return Table("Parameters", header, rows, "" if np.isfinite(errors).all() else note)


def _predictor(fit: Fit, whole: bool) -> list[Table]:
    entries, stderr, outputs = fit.entries, fit.stderr, fit.labels.outputs
    shown = outputs if whole else outputs[:_MOST_COLUMNS]
    note = f"The first {len(shown)} of {len(outputs)} columns: summary(rows=None) has all." * (shown != outputs)

    def matrix(title: str, name: str, names: Sequence[str]) -> Table:
        values, errors = (getattr(part, name)[:, : len(shown)] for part in (entries, stderr))
        rows = [(row, *map(_with_error, values[i], errors[i], strict=True)) for i, row in enumerate(names)]
        return Table(title, ["", *shown], rows, note)

    gain = matrix("Predictor gain K", "K", [f"x{i + 1}" for i in range(fit.model.order)])
    if not note:
        return [gain, matrix("Innovation covariance Sigma_e", "Sigma_e", outputs)]
    variances = map(_with_error, entries.Sigma_e.diagonal(), stderr.Sigma_e.diagonal(), strict=True)
    return [gain, Table("Diagonal of Sigma_e", ["output", "variance"], list(zip(outputs, variances, strict=True)))]


def _poles(fit: Fit) -> Table:
    (poles, has_bars), step, rows = pole_estimates(fit), fit.model.dt or 1.0, []
    for i in np.flatnonzero(poles.value.imag >= 0):
        pole, size = poles.value[i], poles.magnitude.value[i]
        parts = [(size, poles.magnitude.stderr[i]), (abs(poles.phase.value[i]) / step, poles.phase.stderr[i] / step)]
        parts[1] = parts[1] if pole.imag else (parts[1][0], 0.0)
        lasting = "0" if not size else f"{-step / np.log(size):.3g}" if size < 1 else "no decay"
        place = f"{pole.real:.4f} + {pole.imag:.4f}j" if pole.imag else f"{pole.real:.4f}"
        rows.append((place, *(_with_error(value, error if has_bars else 0.0) for value, error in parts), lasting))
    units = ("rad/time", "time") if fit.model.dt else ("rad/sample", "samples")
    header = ["pole", "magnitude", f"frequency ({units[0]})", f"time constant ({units[1]})"]
    return Table("Poles", header, rows, "A complex pole stands for its conjugate too." * bool(poles.value.imag.any()))


def _candidates(fit: Fit) -> list[Table]:
    frame = fit.candidates
    if frame is None or len(frame) < 2:
        return []
    if not fit.labels.inputs:
        frame = frame.drop(columns=["feedthrough", "delay"], errors="ignore")
    rows = [list(map(_cell, row)) for row in frame.head(_BEST_CANDIDATES).itertuples(index=False)]
    note = "These log-likelihoods leave out what the unknown start costs." * bool(fit.start_cost)
    return [Table(f"Candidates (the first {len(rows)} of {len(frame)})", list(map(str, frame.columns)), rows, note)]


def _cell(value: Any) -> str:
    if isinstance(value, tuple):
        return ", ".join(map(str, value))
    return f"{value:.2f}" if isinstance(value, float) else str(value)


def _batch_facts(fit: Fit) -> Table:
    endings = {
        Status.CONVERGED: "converged", Status.LIMIT: "stopped at max_iter", Status.STALLED: "stalled",
        Status.DIVERGED: "diverged", Status.BAD_START: "failed at the start", Status.BAD_DATA: "had bad data",
        Status.SKEWED: "lost in an ill-conditioned basis",
    }  # fmt: skip
    counts = Counter(endings[code] for code in np.ravel(fit.code).tolist())
    facts = [*_setting(fit), ("status", ", ".join(f"{count} {ending}" for ending, count in counts.most_common()))]
    if (sound := ~fit.failed).any():
        for name, values in (("iterations", fit.iterations[sound]), ("log-likelihood", fit.loglik[sound])):
            facts.append((name, f"median {np.median(values):.6g}, from {values.min():.6g} to {values.max():.6g}"))
    note = "fits[i].summary() has one run's error bars, and fits.to_frame() a row for each run."
    return Table(f"Fits of {np.size(fit.loglik)} runs", [], facts, note)


def _across_runs(fit: Fit) -> list[Table]:
    names, params = _estimated(fit)
    if len(params := params[~fit.failed]) < 2:
        return []
    columns = zip(names, params.mean(0), params.std(0, ddof=1), params.min(0), params.max(0), strict=True)
    rows = [(name, *(_rounded(value, values[1]) for value in values)) for name, *values in columns]
    note = "The spread of an entry that the data do not determine is arbitrary."
    return [Table(f"Parameters over {len(params)} runs", ["name", "mean", "spread", "least", "greatest"], rows, note)]


def _shortened(table: Table, limit: int | None) -> Table:
    if limit is None or len(table.rows) <= limit:
        return table
    note = f"The first {limit} of {len(table.rows)} rows: summary(rows=None) has all. {table.note}"
    return table._replace(rows=table.rows[:limit], note=note.strip())


def _with_error(value: float, stderr: float) -> str:
    if np.isnan(stderr):
        return UNKNOWN
    return f"{_rounded(value, stderr)} +/- {_rounded(stderr, stderr)}" if stderr else f"{value:.4g}"


def _rounded(value: float, stderr: float) -> str:
    """To the place of the standard error's second digit."""
    if not (0 < stderr < math.inf and math.isfinite(value)):
        return f"{value:.6g}"
    place = math.floor(math.log10(stderr)) - 1
    if -7 <= place <= 4:
        return f"{value:z.{max(-place, 0)}f}"
    digits = math.floor(math.log10(abs(value))) - place if value else 1
    return f"{value:.{min(max(digits, 1), 15)}e}"
