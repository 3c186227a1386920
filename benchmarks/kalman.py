"""The likelihood, the filter and the smoother beside statsmodels and dynamax, in float64.

    python benchmarks/kalman.py [--full]

All start from the same given P0. Times are the best of several warm calls that return every array; statsmodels keeps
its default shortcut for a settled gain. dynamax is jitted, and takes no gaps. "First call" includes whatever had still
to be compiled, and "peak" is what NumPy allocated in one call. "Writing" is the time that NumPy takes just to fill new
memory of the result's size. The last table has the range of the ratios over each kind of record.
"""

import argparse
import itertools
import time
import tracemalloc
from functools import partial

import jax
import numpy as np
from dynamax.linear_gaussian_ssm import inference
from statsmodels.tsa.statespace import kalman_smoother

import canonjax as cj

CALLS = {"loglik": cj.loglik, "filter": cj.kalman_filter, "smoother": cj.rts_smoother}
SIZES = [(2, 1), (5, 2), (10, 4), (20, 5), (50, 10)]
# The most samples times states squared at which the peers' results fit in memory.
LARGEST = 3e7


def example(n, m, N, gaps):
    rng = np.random.default_rng(0)
    F, shocks = rng.standard_normal((n, n)), rng.standard_normal((n, 2 * n))
    F *= 0.9 / np.abs(np.linalg.eigvals(F)).max()
    model = cj.Model(F, rng.standard_normal((m, n)), shocks @ shocks.T / (2 * n), np.eye(m), P0=np.eye(n))
    y = rng.standard_normal((N, m))  # no method's time depends on the values
    y[rng.random(y.shape) < gaps] = np.nan
    return model, y


def statsmodels_calls(model, y):
    peer = kalman_smoother.KalmanSmoother(model.n_outputs, model.order)
    peer.bind(y.copy())
    names = {"design": model.H, "obs_cov": model.R, "transition": model.F, "state_cov": model.Q}
    for name, matrix in (names | {"selection": np.eye(model.order)}).items():
        peer[name] = np.array(matrix)
    peer.initialize_known(np.array(model.x0), np.array(model.P0))
    states = kalman_smoother.SMOOTHER_STATE | kalman_smoother.SMOOTHER_STATE_COV
    peer.set_smoother_output(states | kalman_smoother.SMOOTHER_STATE_AUTOCOV)
    return {"loglik": peer.loglike, "filter": peer.filter, "smoother": peer.smooth}


def dynamax_calls(model, y):
    params = inference.make_lgssm_params(model.x0, model.P0, model.F, model.Q, model.H, model.R)
    calls = {
        "loglik": lambda params, y: inference.lgssm_filter(params, y).marginal_loglik,
        "filter": inference.lgssm_filter,
        "smoother": inference.lgssm_smoother,
    }
    return {name: partial(jax.jit(call), params, jax.device_put(y)) for name, call in calls.items()}


def once(call):
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def timed(call):
    """The first call's time, and the best of those that follow within a tenth of a second."""
    first, times = once(call), [once(call)]
    while sum(times) < 0.1:
        times.append(once(call))
    return first, min(times)


def peak_megabytes(call):
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def writing_seconds(result):
    numbers = sum(np.size(leaf) for leaf in jax.tree.leaves(result))
    return timed(partial(np.ones, numbers))[1]


def compare(n, m, N, gaps, names=tuple(CALLS), with_peers=True, with_dynamax=True):
    """Prints a row for each call, and returns its ratio to the faster peer."""
    (model, y), ratios = example(n, m, N, gaps), {}
    peers = [statsmodels_calls(model, y) if with_peers else None]
    peers.append(dynamax_calls(model, y) if with_peers and with_dynamax and not gaps else None)
    for name in names:
        call = partial(CALLS[name], model, y)
        first, ours = timed(call)
        theirs = [peer and timed(peer[name])[1] for peer in peers]
        cells = [n, m, f"{N:,}", f"{gaps:.0%}", name, *(f"{t * 1e3:.3g}" if t else "" for t in (ours, *theirs))]
        if with_peers:
            ratios[name] = min(filter(None, theirs)) / ours
        cells += [f"{ratios[name]:.1f}" if with_peers else "", f"{first:.1f}", f"{peak_megabytes(call):.1f}"]
        cells.append("" if name == "loglik" else f"{writing_seconds(call()) * 1e3:.3g}")
        print("|", " | ".join(map(str, cells)), "|", flush=True)
    if with_peers:
        np.testing.assert_allclose(cj.loglik(model, y), peers[0]["loglik"](), rtol=1e-7)
    return ratios


def summarise(ratios):
    """`ratios` holds each call's ratio under (states, N, gaps)."""
    kinds = {}
    for (n, N, gaps), found in ratios.items():
        length = f"N = {N:,}" if N < 10_000 else "N from 10,000"
        kinds.setdefault((bool(gaps), min(N, 10_000), n > 10, length), {}).setdefault(n, []).append(found)
    print("\n| Record | States | Target | `loglik` | `kalman_filter` | `rts_smoother` |\n" + "|---" * 6 + "|")
    for (gaps, N, _, length), by_order in sorted(kinds.items()):
        cases = list(itertools.chain(*by_order.values()))
        cells = [
            f"{'10% gaps' if gaps else 'Complete'}, {length}",
            span(by_order, "d"),
            2 if gaps or N < 10_000 else 10,
        ]
        cells += [span([case[name] for case in cases], ".1f") for name in CALLS]
        print("|", " | ".join(map(str, cells)), "|")


def span(values, style):
    return " to ".join(dict.fromkeys(format(end(values), style) for end in (min, max)))


def main(arguments=()):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--full", action="store_true", help="every size and length, which takes longer")
    full = parser.parse_args(arguments).full
    print("| States | Outputs | N | Gaps | Call | canonjax, ms | statsmodels, ms | dynamax, ms | Ratio to the faster "
          "| First call, s | Peak, MB | Writing, ms |\n" + "|---" * 12 + "|")  # fmt: skip
    lengths = (100, 1000, 10_000, 100_000, 1_000_000) if full else (100, 10_000)
    cases = itertools.product(SIZES if full else SIZES[::2], lengths, (0, 0.1))
    ratios = {(n, N, gaps): compare(n, m, N, gaps) for (n, m), N, gaps in cases if N * n * n <= LARGEST}
    if not full:
        compare(2, 1, 1_000_000, 0, names=["loglik"])
    compare(5, 200, 10_000, 0, names=["loglik"], with_dynamax=False)
    compare(5, 200, 1000, 0.1, names=["loglik"])
    for gaps in (0, 0.1):
        compare(2, 1, 10_000_000, gaps, names=["loglik"], with_peers=False)
    summarise(ratios)


if __name__ == "__main__":
    main(None)
