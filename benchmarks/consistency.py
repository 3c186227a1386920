"""Whether the error bars are honest: spread against the Cramér-Rao bound, coverage, and error against length.

python benchmarks/consistency.py [--runs 1000] [--systems 1:10000,40000 ...] [--repeats 60] [--experiments 200 2000]
"""

import argparse

import jax
import numpy as np

import canonjax as cj
from canonjax.study.comparison import slope

SYSTEMS = ["1:10000,40000", "2:10000,160000,640000", "3:10000,160000,640000", "4:10000,160000,640000"]
PLANT = cj.Model([[0, 1], [-0.5, 1.1]], [1, 0], np.diag([0.3, 0.5]), 0.4, B=[1.0, 0.5])
PLANT_FORM = cj.forms.type3((2,), noise="diagonal", feedthrough=False)
SHORT = 30


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def heading(title, *names):
    print(f"\n### {title}\n")
    row(*names)
    row(*["---"] * len(names))


def span(values, style):
    return f"{np.min(values):{style}} to {np.max(values):{style}}"


def thesis_system(k, lengths, runs):
    """The range, over the determined entries of F, H, K and Sigma_e. The slope is from the length before."""
    model, form, *_ = cj.thesis.experiment(k)
    study = cj.monte_carlo(model, form, lengths, runs=runs, key=jax.random.key(k))
    table, counts = study.table(), study.counts()
    table = table[table.index.get_level_values("name").str.match(r"(F|H|K|Sigma_e)\[") & table["bound"].notna()]
    for before, steps in zip([None, *lengths], lengths, strict=False):
        own = table.loc[steps]
        within = own["ratio"].between(0.9, 1.1) & own["coverage"].between(0.92, 0.98)
        pair = np.array([before, steps])
        slopes = before and [slope(pair, table["rmse"][:, name][pair].to_numpy()) for name in own.index]
        row(
            k, f"{steps:,}", f"{within.sum()} of {len(own)}", span(own["ratio"], ".2f"), span(own["coverage"], ".1%"),
            span(slopes, ".2f") if slopes else "", *counts.loc[steps, ["on_boundary", "unconverged", "failed"]],
        )  # fmt: skip


def against_truth(case, fits):
    """Over the free entries of F, B, K and Sigma_e."""

    def flat(entries):
        return np.concatenate([entries.F[1], entries.B[:, 0], entries.K[:, 0], entries.Sigma_e[0]])

    truth = flat(cj.cramer_rao(PLANT, PLANT_FORM, 1, u=np.zeros(1)).entries)
    errors, stderr = np.array([(flat(fit.entries) - truth, flat(fit.stderr)) for fit in fits]).swapaxes(0, 1)
    typical = np.sqrt(np.mean(stderr**2, axis=0))
    row(
        case, len(fits), f"{np.abs(errors.mean(0) / typical).max():.2f} ± {len(fits) ** -0.5:.2f}",
        f"{np.sqrt(np.mean((errors / stderr) ** 2)):.2f}", f"{np.mean(np.abs(errors) <= 1.96 * stderr):.1%}",
        sum(not fit.converged for fit in fits),
    )  # fmt: skip


def short_experiments(count, first_state, repeats):
    model = PLANT.replace(P0=np.zeros((2, 2))) if first_state == "at rest" else PLANT.replace(P0=9 * np.eye(2))
    fits = []
    for seed in range(repeats):
        u = np.random.default_rng(seed).standard_normal((count, SHORT, 1))
        y = cj.simulate(model, SHORT, key=jax.random.key(seed), u=u, runs=count).y
        fits.append(cj.fit(y, PLANT_FORM, u=u))
    against_truth(f"{count:,} experiments of {SHORT} samples, {first_state}", fits)


def gaps_and_delay(repeats, steps=1000):
    rng = np.random.default_rng(0)
    u = rng.standard_normal((steps, 1))
    ys = cj.simulate(PLANT.replace(delay=3, y_offset=10.0), steps, key=jax.random.key(0), u=u, runs=repeats).y
    ys = np.where(rng.random(ys.shape) < 0.3, np.nan, ys)
    against_truth(f"{steps:,} samples, 30% missing, delay 3", list(cj.fit_batch(ys, PLANT_FORM, u=u, delay=3)))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=1000, help="for each thesis system and length")
    parser.add_argument("--systems", nargs="*", default=SYSTEMS, metavar="K:N,N", help="experiments, with lengths")
    parser.add_argument("--repeats", type=int, default=60, help="fits of 200 short records; 0 skips these and gaps")
    parser.add_argument("--experiments", nargs="*", type=int, default=[200, 2000], help="short records in one fit")
    arguments = parser.parse_args(argv)
    if arguments.systems:
        heading(
            f"The thesis's systems, {arguments.runs:,} runs", "Experiment", "N", "entries on target", "spread / bound",
            "coverage", "slope", "on the boundary", "unconverged", "failed",
        )  # fmt: skip
    for k, _, lengths in (system.partition(":") for system in arguments.systems):
        thesis_system(int(k), sorted(map(int, (lengths or "10000").split(","))), arguments.runs)
    if arguments.repeats:
        heading(
            "Short records and gaps", "Case", "fits", "largest bias / error bar", "rms error / error bar", "coverage",
            "unconverged",
        )  # fmt: skip
        for count in arguments.experiments:
            for first_state in ("at rest", "at random"):
                short_experiments(count, first_state, max(2, arguments.repeats * 200 // count))
        gaps_and_delay(3 * arguments.repeats)


if __name__ == "__main__":
    main()
