"""Cold starts and large problems. Each case runs in a new process, so its time includes compilation.

python benchmarks/scale.py [CASE ...]
"""

import contextlib
import os
import subprocess
import sys
from functools import partial

import jax
import numpy as np
from timing import peak_gigabytes, row, seconds, table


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


def many_states(n, m, noise, steps=20_000):
    import canonjax as cj

    rows = np.cumsum([len(part) for part in np.array_split(range(n), m)])
    form = cj.forms.ljung(rows, noise=noise) if noise == "innovations" else cj.forms.free(n, noise=noise)
    return timed_fit(random_model(n, m), form, steps)


def many_outputs(m, steps, runs=None):
    import canonjax as cj

    return timed_fit(random_model(5, m), cj.forms.free(5, noise="diagonal-R"), steps, runs)


def study(k, runs):
    import canonjax as cj

    system = cj.thesis.experiment(k)
    took, result = seconds(lambda: cj.monte_carlo(system.model, system.form, 10_000, runs=runs, key=jax.random.key(0)))
    return took, f"{result.fits.converged.mean():.1%} converged"


def simulated_share(k, steps, runs):
    """Of a warm study. Without `k`, a plant with 3 states, 2 outputs and 2 inputs."""
    import canonjax as cj
    from canonjax.study import plan

    rng, key, spent, simulate = np.random.default_rng(0), jax.random.key(0), [], plan.simulated_outputs
    if k:
        model, form, u = cj.thesis.experiment(k).model, cj.thesis.experiment(k).form, None
    else:
        model = random_model(3, 2).replace(B=rng.standard_normal((3, 2)))
        form, u = cj.forms.ljung([2, 3]), rng.standard_normal((steps, 2))

    def timed(*arguments):
        took, ys = seconds(partial(simulate, *arguments))
        spent.append(took)
        return ys

    plan.simulated_outputs = timed
    for _ in range(2):
        spent.clear()
        took = seconds(partial(cj.monte_carlo, model, form, steps, runs=runs, key=key, u=u))[0]
    return took, f"warm, {sum(spent) / took:.0%} of it simulation"


def batch(k, runs):
    """The two settings take turns, so that a slow spell of the machine hits both."""
    import canonjax as cj

    system, cores = cj.thesis.experiment(k), sorted(os.sched_getaffinity(0))
    ys = np.asarray(cj.simulate(system.model, 10_000, key=jax.random.key(0), runs=runs).y)

    def on(count):
        for thread in os.listdir("/proc/self/task"):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), cores[:count])
        return seconds(partial(cj.fit_batch, ys, system.form))[0]

    on(2)
    one, two = np.min([(on(1), on(2)) for _ in range(2)], axis=0)
    return two, f"warm, {one / two:.2f} times as fast as on one"


CASES = {
    "import": ("`import canonjax`", importing),
    **{f"first{k}": (f"First fit, Experiment {k}", partial(thesis, k)) for k in (1, 2, 3, 4)},
    "long": ("Experiment 1, N = 10,000,000", partial(thesis, 1, 10_000_000)),
    "states": ("50 states, 20 outputs, N = 20,000: Ljung, innovations", partial(many_states, 50, 20, "innovations")),
    "short": ("The same, N = 3,000", partial(many_states, 50, 20, "innovations", 3000)),
    "free": ("N = 20,000, free, with full Q and R", partial(many_states, 50, 20, "full")),
    "outputs": ("5 states, 200 outputs, diagonal R, N = 10,000", partial(many_outputs, 200, 10_000)),
    "trials": ("300 trials of 100 samples and 40 channels", partial(many_outputs, 40, 100, 300)),
    "more-trials": ("3,000 such trials", partial(many_outputs, 40, 100, 3000)),
    "study": ("A study of 100,000 runs of Experiment 1", partial(study, 1, 100_000)),
    **{
        f"share{k}-{N}": (
            f"A study of {runs} runs of {f'Experiment {k}' if k else 'a plant with inputs'}, N = {N:,}",
            partial(simulated_share, k, N, runs),
        )
        for k, N, runs in (
            (1, 10_000, 1024),
            (1, 40_000, 416),
            (1, 160_000, 104),
            *((k, 640_000, 36) for k in (1, 2, 3, 4, 0)),
        )
    },
    **{
        f"cores{k}": (f"{runs} fits of Experiment {k} on two cores", partial(batch, k, runs))
        for k, runs in ((1, 2048), (2, 256), (3, 512), (4, 256))
    },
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
