"""cj.subspace beside SIPPY: time and peak memory, and held-out scores on measured records.

python benchmarks/subspace.py [--random COUNT] [--records FOLDER]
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
SHAPES = [  # samples, states, outputs, inputs
    (200, 2, 1, 1), (200, 20, 1, 1), (200, 6, 4, 2), (1000, 2, 1, 1), (1000, 4, 2, 2), (1000, 20, 1, 1),
    (1000, 10, 3, 2), (4000, 20, 6, 4), (10_000, 4, 2, 2),
]  # fmt: skip


def simulated(N, n=4, m=2, r=2):
    rng = np.random.default_rng(0)
    F = 0.9 * np.linalg.qr(rng.standard_normal((n, n)))[0]
    drive = rng.standard_normal((N, r + n))
    system = (F, np.c_[rng.standard_normal((n, r)), 0.3 * np.eye(n)], rng.standard_normal((m, n)), np.zeros((m, r + n)))
    return scipy.signal.dlsim((*system, 1), drive)[1] + 0.3 * rng.standard_normal((N, m)), drive[:, :r].copy(), n


def sippy(y, u, order, method):
    with contextlib.redirect_stdout(io.StringIO()):
        return system_identification(y.T, u.T, SIPPY_METHODS[method], SS_fixed_order=order, SS_D_required=True)


def best_time(call):
    times = []
    while len(times) < 9 and sum(times) < 0.3:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def peak_megabytes(call):
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    return peak


def both(y, u, order, method):
    return partial(cj.subspace, y, order, u=u, method=method), partial(sippy, y, u, order, method)


def speed(cases, methods):
    """Each cell is our milliseconds, and how many times longer SIPPY takes."""
    print(f"\n| Case | {' | '.join(methods)} |\n" + "|---" * (1 + len(methods)) + "|")
    ratios = []
    for name, data in cases:
        times = [list(map(best_time, both(*data, method))) for method in methods]
        ratios.append([theirs / ours for ours, theirs in times])
        cells = (f"{1e3 * ours:.1f} ms, {theirs / ours:.1f}x" for ours, theirs in times)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    for method, own in zip(methods, np.transpose(ratios), strict=True):
        print(f"{method}: median {np.median(own):.1f}x, worst {own.min():.1f}x, {sum(own < 2)} of {len(own)} under 2x")


def random_shapes(count):
    rng = np.random.default_rng(1)
    lengths, orders = np.exp(rng.uniform(np.log([200, 1]), np.log([20_000, 21]), (count, 2))).astype(int).T.tolist()
    return sorted(zip(lengths, orders, *rng.integers(1, [7, 5], (count, 2)).T.tolist(), strict=True))


def training_part(folder, name):
    y, u, order, split = read_record(folder, name)
    return y[:split], u[:split], order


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
    parser.add_argument("--random", type=int, metavar="COUNT", help="time this many random shapes instead")
    parser.add_argument("--methods", nargs="+", choices=list(SIPPY_METHODS), default=list(SIPPY_METHODS))
    parser.add_argument("--records", type=Path, help="folder with the DaISy records and the gas furnace")
    arguments = parser.parse_args()
    for call in both(*simulated(500), "cca"):
        call()  # imports are not counted
    if arguments.records:
        speed(((name, training_part(arguments.records, name)) for name in RECORDS), arguments.methods)
        quality(arguments.records, arguments.methods)
    else:
        shapes = random_shapes(arguments.random) if arguments.random else SHAPES
        speed(((" / ".join(map(str, shape)), simulated(*shape)) for shape in shapes), arguments.methods)
        ours, theirs = map(peak_megabytes, both(*simulated(100_000), "cca"))
        print(f"Peak memory at 100,000 samples: {ours:.1f} MB, SIPPY {theirs:.0f} MB")
