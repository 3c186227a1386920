"""cj.subspace beside SIPPY: time and peak memory, and held-out scores on measured records.

python benchmarks/subspace.py [--records FOLDER]
"""

import argparse
import contextlib
import io
import time
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import scipy.signal
from records import RECORDS, held_out_score, read_record
from sippy_unipi import system_identification

import canonjax as cj

SIPPY_METHODS = {"cca": "CVA", "n4sid": "N4SID", "moesp": "MOESP", "pbsid": "PARSIM-K"}


def simulated(N, n=4, m=2, r=2):
    rng = np.random.default_rng(0)
    F = 0.9 * np.linalg.qr(rng.standard_normal((n, n)))[0]
    drive = rng.standard_normal((N, r + n))
    system = (F, np.c_[rng.standard_normal((n, r)), 0.3 * np.eye(n)], rng.standard_normal((m, n)), np.zeros((m, r + n)))
    return scipy.signal.dlsim((*system, 1), drive)[1] + 0.3 * rng.standard_normal((N, m)), drive[:, :r].copy(), n


def sippy(y, u, order, method):
    with contextlib.redirect_stdout(io.StringIO()):
        return system_identification(y.T, u.T, SIPPY_METHODS[method], SS_fixed_order=order, SS_D_required=True)


def measure(call):
    """The best time of up to five calls, and the peak of NumPy's allocations in MB."""
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    times = []
    while len(times) < 5 and sum(times) < 2:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times), peak


def speed(lengths, methods):
    y, u, order = simulated(500)
    cj.subspace(y, order, u=u), sippy(y, u, order, "cca")  # imports are not counted
    print("| N | Method | ms | ms, horizon=20 | SIPPY ms | Faster | MB | SIPPY MB |\n" + "|---" * 8 + "|")
    for N in lengths:
        y, u, order = simulated(N)
        for method in methods:
            ours, our_peak = measure(partial(cj.subspace, y, order, u=u, method=method))
            fixed = measure(partial(cj.subspace, y, order, u=u, method=method, horizon=20))[0]  # SIPPY's horizon
            theirs, their_peak = measure(partial(sippy, y, u, order, method))
            times = f"{1e3 * ours:.0f} | {1e3 * fixed:.0f} | {1e3 * theirs:.0f} | {theirs / ours:.1f}x"
            print(f"| {N:,} | {method} | {times} | {our_peak:.1f} | {their_peak:.0f} |", flush=True)


def quality(folder, methods):
    """Fit on the first 70% of each record; score the one-step errors on the rest, in nats a row."""
    print(f"\n| Record | Order | {' | '.join(methods)} |\n" + "|---" * (2 + len(methods)) + "|")
    for name in RECORDS:
        y, u, order, split = read_record(folder, name)
        models = (cj.subspace(y[:split], order, u=u[:split], method=method) for method in methods)
        scores = [held_out_score(model, y, u, split) for model in models]
        print(f"| {name} | {order} | {' | '.join(f'{score:.3f}' for score in scores)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="*", default=[1000, 10_000, 100_000])
    parser.add_argument("--methods", nargs="+", choices=list(SIPPY_METHODS), default=list(SIPPY_METHODS))
    parser.add_argument("--records", type=Path, help="folder with the DaISy records and the gas furnace")
    arguments = parser.parse_args()
    speed(arguments.lengths, arguments.methods)
    if arguments.records:
        quality(arguments.records, arguments.methods)
