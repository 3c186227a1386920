"""Does the default fit end at the maximum? On the thesis's systems, and on random ones.

python benchmarks/reliability.py thesis [--runs 1000]
python benchmarks/reliability.py random [--cases 20] [--seed 0]
"""

import argparse
import time
from functools import partial

import jax
import numpy as np
from timing import row, table

import canonjax as cj

# states, outputs, inputs, noise
SHAPES = [
    (2, 1, 0, "full"), (3, 2, 1, "full"), (4, 1, 1, "innovations"), (6, 3, 0, "innovations"), (8, 2, 2, "innovations"),
    (12, 4, 1, "full"),
]  # fmt: skip
LENGTHS = (200, 2000, 100_000)


def thesis(runs, checked, experiments):
    """The autodiff fit and its polish, which are the slow part, run on the first `checked` realizations."""
    table("Experiment", "NaN", "Converged", "Reach the fit from the truth", "Reach all three", "Most a polish gains")
    for k in experiments:
        system = cj.thesis.experiment(k)
        ys = np.asarray(cj.simulate(system.model, 10_000, key=jax.random.key(100 + k), runs=runs).y)
        fits, from_truth = (cj.fit_batch(ys, system.form, init=init) for init in (None, system.model))
        few, autodiff = fits[:checked], partial(cj.fit_batch, ys[:checked], system.form, method="gradient")
        polished = autodiff(init=few.model, tol=0, max_iter=300).loglik
        best = np.nanmax([polished, from_truth.loglik[:checked], autodiff().loglik], axis=0)
        shares = fits.converged, fits.loglik > from_truth.loglik - 0.01, few.loglik > best - 0.01
        gain = np.max((polished - few.loglik)[few.converged])
        row(k, np.isnan(fits.loglik).sum(), *(f"{share.sum()} of {len(share)}" for share in shares), f"{gain:.1g}")


def random_system(rng, n, m, r):
    """Poles anywhere in the disc; in half of the systems the slowest is at 0.99, 0.999 or on the unit circle."""
    slowest, F = rng.choice([0, 0, 0, 0.99, 0.999, 1.0]), np.zeros((n, n))
    k = 0
    while k < n:
        radius = slowest if slowest and not k else rng.uniform(0.3, 0.95)
        if k + 1 < n and rng.random() < 0.7:
            angle = rng.uniform(0.1, 3)
            F[k : k + 2, k : k + 2] = radius * np.array(
                [[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]]
            )
            k += 2
        else:
            F[k, k] = radius * (1 if radius > 0.95 else rng.choice([-1, 1]))
            k += 1
    basis = np.linalg.qr(rng.standard_normal((n, n)))[0]
    H, root, decibels = rng.standard_normal((m, n)), rng.standard_normal((n, n)), rng.uniform(-10, 80)
    level = 10 ** (-decibels / 10)
    # With inputs, both noises are small beside the response to them. Without, the process noise is the signal.
    Q, R = root @ root.T / n * (level if r else 1), level * np.diag((H**2).sum(1))
    inputs = {"B": rng.standard_normal((n, r)), "D": rng.standard_normal((m, r))} if r else {}
    return cj.Model(basis @ F @ basis.T, H, Q, R, P0=np.eye(n), **inputs), slowest, decibels


def random_cases(seed, shape, cases, lengths):
    n, m, r, noise = SHAPES[shape]
    rows = np.cumsum([len(part) for part in np.array_split(range(n), m)])
    for case in range(cases):
        rng = np.random.default_rng([seed, shape, case])
        model, slowest, decibels = random_system(rng, n, m, r)
        N = lengths[case % len(lengths)]
        u = rng.standard_normal((N, r)) if r else None
        y = np.asarray(cj.simulate(model, N, key=jax.random.key(rng.integers(1 << 30)), u=u).y)
        form = cj.forms.ljung(rows, noise=noise) if shape % 2 == 0 else cj.forms.free(n, noise=noise)
        yield model.replace(P0=None), form, y, u, f"case {case}: N = {N}, slowest pole {slowest}, {decibels:.0f} dB"


def random(cases, seed, shapes, lengths, polishes, verbose):
    table("States, outputs, inputs, noise", "Cases", "Reach the fit from the truth", "Converged", "Falsely so")
    for shape in shapes:
        counts = np.zeros(3, int)
        for model, form, y, u, label in random_cases(seed, shape, cases, lengths):
            began = time.perf_counter()
            fit = cj.fit(y, form, u=u)
            seconds, truth = time.perf_counter() - began, cj.fit(y, form, u=u, init=model)
            polish = partial(cj.fit, y, form, u=u, init=fit.model, tol=0, max_iter=40)
            gain = max(polish(method=method).loglik for method in polishes) - fit.loglik
            counts += [fit.loglik > truth.loglik - 0.01, fit.converged, fit.converged and gain > 0.01]
            if verbose:
                gaps = f"truth {truth.loglik - fit.loglik:+.3f}, polish {gain:+.3f}"
                print(f"{label}: {gaps}, {fit.iterations} iterations, {seconds:.1f} s, {fit.status[:30]}", flush=True)
        row(", ".join(map(str, SHAPES[shape])), cases, *counts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("systems", choices=["thesis", "random"])
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--checked", type=int, default=1000)
    parser.add_argument("--experiments", type=int, nargs="+", default=[1, 2, 3, 4])
    parser.add_argument("--cases", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shapes", type=int, nargs="+", default=range(len(SHAPES)))
    parser.add_argument("--lengths", type=int, nargs="+", default=LENGTHS)
    parser.add_argument("--polishes", nargs="+", default=["em", "gradient"], help="40 more iterations by each")
    parser.add_argument("--verbose", action="store_true")
    given = parser.parse_args()
    if given.systems == "thesis":
        thesis(given.runs, given.checked, given.experiments)
    else:
        random(given.cases, given.seed, given.shapes, given.lengths, given.polishes, given.verbose)
