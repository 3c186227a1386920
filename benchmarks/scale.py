"""Cold starts and large problems. Each case runs in a new process, so its time includes compilation.

python benchmarks/scale.py [CASE ...]
"""

import os
import subprocess
import sys
from functools import partial

import jax
import numpy as np
from timing import cold_and_warm, peak_gigabytes, row, seconds, table


def random_model(n, m):
    import canonjax as cj

    rng = np.random.default_rng(0)
    F = np.linalg.qr(rng.standard_normal((n, n)))[0] * rng.uniform(0.6, 0.9, n)
    return cj.Model(F, rng.standard_normal((m, n)), np.eye(n), np.diag(rng.uniform(0.5, 2, m)))


def timed_fit(model, form, steps, runs=None):
    import canonjax as cj

    y = np.asarray(cj.simulate(model, steps, key=jax.random.key(0), runs=runs).y)
    took, fit = seconds(lambda: cj.fit(y, form))
    return took, f"{'converged' if fit.converged else 'not converged'} in {fit.iterations} iterations"


def importing():
    return seconds(lambda: __import__("canonjax") and None)[0], "beyond importing JAX"


def thesis(k, steps=10_000):
    import canonjax as cj

    return timed_fit(cj.thesis.experiment(k).model, cj.thesis.experiment(k).form, steps)


def many_states():
    import canonjax as cj

    rows = np.cumsum([3] * 10 + [2] * 10)
    return timed_fit(random_model(50, 20), cj.forms.ljung(rows, noise="innovations"), 20_000)


def many_outputs(m, steps, runs=None):
    import canonjax as cj

    return timed_fit(random_model(5, m), cj.forms.free(5, noise="diagonal-R"), steps, runs)


def study(k, runs):
    import canonjax as cj

    system = cj.thesis.experiment(k)
    took, result = seconds(lambda: cj.monte_carlo(system.model, system.form, 10_000, runs=runs, key=jax.random.key(0)))
    return took, f"{result.fits.converged.mean():.1%} converged"


def batch(cores):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    import canonjax as cj

    system = cj.thesis.experiment(2)
    ys = np.asarray(cj.simulate(system.model, 10_000, key=jax.random.key(0), runs=256).y)
    return cold_and_warm(partial(cj.fit_batch, ys, system.form), 1)[1], "warm"


CASES = {
    "import": ("`import canonjax`", importing),
    **{f"first{k}": (f"First fit, Experiment {k}", partial(thesis, k)) for k in (1, 2, 3, 4)},
    "long": ("Experiment 1, N = 10,000,000", partial(thesis, 1, 10_000_000)),
    "states": ("50 states, 20 outputs, N = 20,000", many_states),
    "outputs": ("5 states, 200 outputs, diagonal R, N = 10,000", partial(many_outputs, 200, 10_000)),
    "trials": ("300 trials of 100 samples and 40 channels", partial(many_outputs, 40, 100, 300)),
    "study": ("A study of 100,000 runs of Experiment 1", partial(study, 1, 100_000)),
    "one-core": ("256 fits of Experiment 2, one core", partial(batch, 1)),
    "two-cores": ("The same, two cores", partial(batch, 2)),
}


def main(names=CASES):
    table("Case", "Time", "Peak memory", "Note")
    for name in names:
        subprocess.run([sys.executable, __file__, "--here", name], check=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--here"]:
        label, case = CASES[sys.argv[2]]
        took, note = case()
        row(label, f"{took:.2f} s", f"{peak_gigabytes():.1f} GB", note)
    else:
        main(sys.argv[1:] or CASES)
