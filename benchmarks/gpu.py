"""A GPU beside the same machine's cores: the thesis's systems at N = 10,000 in a batch, and one long record.

python benchmarks/gpu.py [--runs 10000] [--host-runs 256] [--experiments 1 2 3 4] [--parts batch record]

Without a GPU only the host is timed. Data start and end in the host's memory.
"""

import argparse
from functools import partial

import jax
import numpy as np
from timing import cold_and_warm, peak_gigabytes, row, seconds, table

import canonjax as cj
from canonjax.parallel import cores
from canonjax.study.chunks import simulated_outputs

HAS_GPU = jax.default_backend() != "cpu"
METHODS = {
    "to the maximum": {},
    "500 plain iterations": {"method": "em-plain", "start": "steady", "offset": False, "tol": 0, "max_iter": 500},
}


def on_cpu(call):
    with jax.default_device(jax.devices("cpu")[0]):
        return seconds(call)


def compiled_cases(k, given):
    """For each method: the call, the records, and the time of a first batch that compiles what they need."""
    system, runs = cj.thesis.experiment(k), given.runs if HAS_GPU else given.host_runs
    ys = simulated_outputs(system.model, 10_000, jax.random.key(k), range(runs), None)
    for name, options in METHODS.items():
        call = partial(cj.fit_batch, form=system.form, **options)
        on_cpu(partial(call, ys[: given.host_runs]))
        yield name, call, ys, HAS_GPU and seconds(partial(call, ys if options else ys[:2048]))[0]


def time_case(k, name, call, ys, first, host_runs):
    host, few = on_cpu(partial(call, ys[:host_runs]))
    cells = [k, name, f"{host / len(few) * 1e3:.1f} ms"]
    if HAS_GPU:
        warm, fits = seconds(partial(call, ys))
        same = np.abs(fits.loglik[: len(few)] - few.loglik) < 0.01
        cells += [f"{warm / len(ys) * 1e3:.2f} ms", f"{host / len(few) / (warm / len(ys)):.1f}x"]
        cells += [f"{same.sum()} of {len(few)}", f"{first:.0f} s"]
    row(*cells)


def print_memory():
    on_gpu = f", and {jax.devices()[0].memory_stats()['peak_bytes_in_use'] / 1e9:.1f} GB on the GPU" if HAS_GPU else ""
    print(f"\nPeak memory: {peak_gigabytes():.1f} GB on the host{on_gpu}.\n")


def batch(given):
    table("Experiment", "Fit", f"{cores()} cores, each", "GPU, each", "Ratio", "Agree to 0.01 nat", "First batch")
    for k in given.experiments:
        for case in compiled_cases(k, given):
            time_case(k, *case, given.host_runs)
    print_memory()


def record(_):
    table("Experiment 2, N = 1,000,000", "Call", "Host", "Parallel in time", "Compile")
    model = cj.thesis.experiment(2).model
    y = np.asarray(cj.simulate(model, 1_000_000, key=jax.random.key(0)).y)
    gappy = np.where(np.random.default_rng(0).random(y.shape) < 0.1, np.nan, y)
    for name, data in {"complete": y, "10% gaps": gappy}.items():
        for call in (cj.loglik, cj.rts_smoother):
            _, host, expected = cold_and_warm(partial(call, model, data, parallel=False), 1)
            cold, warm, found = cold_and_warm(partial(call, model, data, parallel=True), 1)
            np.testing.assert_allclose(*(getattr(own, "loglik", own) for own in (found, expected)), rtol=1e-10)
            row(name, call.__name__, f"{host * 1e3:.0f} ms", f"{warm * 1e3:.0f} ms", f"{cold - warm:.0f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=10_000)
    parser.add_argument("--host-runs", type=int, default=256)
    parser.add_argument("--experiments", type=int, nargs="+", default=[1, 2, 3, 4])
    parser.add_argument("--parts", nargs="+", choices=["batch", "record"], default=["batch", "record"])
    given = parser.parse_args()
    for part in given.parts:
        {"batch": batch, "record": record}[part](given)
