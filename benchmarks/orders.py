"""How often cj.identify finds the true structure of random systems.

python benchmarks/orders.py [--cases 100]
"""

import argparse
import time

import numpy as np
import scipy.linalg
import scipy.signal

import canonjax as cj

# States, outputs, inputs, and whether there is a D. Few shapes, as each is compiled.
SHAPES = [(2, 1, 1, False), (3, 1, 1, True), (4, 2, 2, False), (5, 1, 1, False), (6, 2, 1, True), (7, 3, 2, False),
          (8, 2, 2, True)]  # fmt: skip
SAMPLES = 2000
NOISE = 0.1  # on each state and output, beside a largest Hankel singular value of 1
WEAKEST_STATE = 0.05  # the smallest Hankel singular value


def well_excited_system(rng, n, m, r):
    """F, B and H in a balanced basis, drawn until the input shows every state."""
    while True:
        F = rng.standard_normal((n, n))
        F *= rng.uniform(0.6, 0.95) / np.abs(np.linalg.eigvals(F)).max()
        B, H = rng.standard_normal((n, r)), rng.standard_normal((m, n))
        reached, seen = (scipy.linalg.solve_discrete_lyapunov(*pair) for pair in ((F, B @ B.T), (F.T, H.T @ H)))
        values = np.sqrt(np.abs(np.linalg.eigvals(reached @ seen)))
        if values.min() >= WEAKEST_STATE * values.max():
            root = np.linalg.cholesky(reached)
            squares, axes = np.linalg.eigh(root.T @ seen @ root)
            T, size = root @ axes * squares**-0.25, np.sqrt(values.max())
            return np.linalg.solve(T, F @ T), np.linalg.solve(T, B) / size, H @ T / size


def record(rng, n, m, r, feedthrough):
    F, B, H = well_excited_system(rng, n, m, r)
    D = 0.5 * rng.choice([-1, 1], (m, r)) * feedthrough
    drive = rng.standard_normal((SAMPLES, r + n))
    y = scipy.signal.dlsim((F, np.c_[B, NOISE * np.eye(n)], H, np.c_[D, np.zeros((m, n))], 1), drive)[1]
    return y + NOISE * rng.standard_normal(y.shape), drive[:, :r]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=100)
    cases, total = parser.parse_args(arguments).cases, np.zeros(5, dtype=int)
    print(
        "| States, outputs, inputs | Cases | True order | True D | No delay | Converged | Median, s |\n"
        + "|---" * 7
        + "|"
    )
    for first, (n, m, r, feedthrough) in enumerate(SHAPES[:cases]):
        outcomes, seconds = [], []
        for case in range(first, cases, len(SHAPES)):
            y, u = record(np.random.default_rng(case), n, m, r, feedthrough)
            began = time.perf_counter()
            fit = cj.identify(y, u)
            seconds.append(time.perf_counter() - began)
            found = fit.model.order == n, fit.form.feedthrough == feedthrough, not fit.model.delay.any()
            outcomes.append((True, *found, fit.converged))
        total += (counts := np.sum(outcomes, axis=0))
        print(f"| {n}, {m}, {r} | {' | '.join(map(str, counts))} | {np.median(seconds):.1f} |", flush=True)
    print(f"| all | {' | '.join(map(str, total))} | |")


if __name__ == "__main__":
    main()
