"""The likelihood, the filter and the smoother beside statsmodels and dynamax, in float64.

    python benchmarks/kalman.py [--full] [--lengths N ...]

Each size is timed from a given P0, and from a diffuse start like a default fit's, which the peers get as one matrix.
Times are the best of several warm calls; statsmodels keeps its default shortcut for a settled gain. dynamax is jitted,
and takes no gaps. canonjax copies a settled covariance to every sample only when that array is read, so it is timed
twice: with every array read, and as the call returns ("unread"). "First call" includes whatever had still to be
compiled, and "peak" is what NumPy allocated with every array read. The second table has the range of the ratios over
each kind of record.
"""

import argparse
import itertools
import time
import tracemalloc
from functools import partial

import jax
import numpy as np
import scipy.linalg
from dynamax.linear_gaussian_ssm import inference
from statsmodels.tsa.statespace import kalman_smoother
from timing import row, table

import canonjax as cj

CALLS = {"loglik": cj.loglik, "filter": cj.kalman_filter, "smoother": cj.rts_smoother}
COVARIANCES = {"loglik": [], "filter": ["cov", "predicted_cov"], "smoother": ["cov", "lag_cov"]}
SIZES = [(2, 1), (5, 2), (10, 4), (20, 5), (50, 10)]
# The most samples times states squared at which the peers' results fit in memory.
LARGEST = 3e7


def example(n, m, N, gaps, start="given"):
    rng = np.random.default_rng(0)
    F, shocks = rng.standard_normal((n, n)), rng.standard_normal((n, 2 * n))
    F *= 0.9 / np.abs(np.linalg.eigvals(F)).max()
    H = rng.standard_normal((m, n))
    first = {"P0": np.eye(n)}
    if start == "diffuse":
        seen = np.vstack([H @ np.linalg.matrix_power(F, k) for k in range(n)])
        first = {"P0_diffuse": 1e4 * n * np.linalg.inv(seen.T @ seen), "y_offset": np.full(m, 0.1)}
    y = rng.standard_normal((N, m))  # no method's time depends on the values
    y[rng.random(y.shape) < gaps] = np.nan
    return cj.Model(F, H, shocks @ shocks.T / (2 * n), np.eye(m), **first), y


def whole_prior(model):
    return np.array((cj.steady_state(model).P if model.P0 is None else model.P0) + model.P0_diffuse)


def statsmodels_calls(model, y):
    peer = kalman_smoother.KalmanSmoother(model.n_outputs, model.order)
    peer.bind(y - np.asarray(model.y_offset))
    names = {"design": model.H, "obs_cov": model.R, "transition": model.F, "state_cov": model.Q}
    for name, matrix in (names | {"selection": np.eye(model.order)}).items():
        peer[name] = np.array(matrix)
    peer.initialize_known(np.array(model.x0), whole_prior(model))
    states = kalman_smoother.SMOOTHER_STATE | kalman_smoother.SMOOTHER_STATE_COV
    peer.set_smoother_output(states | kalman_smoother.SMOOTHER_STATE_AUTOCOV)
    return {"loglik": peer.loglike, "filter": peer.filter, "smoother": peer.smooth}


def dynamax_params(model):
    P0 = jax.device_put(whole_prior(model))
    return inference.make_lgssm_params(model.x0, P0, model.F, model.Q, model.H, model.R)


def dynamax_loglik(params, y):
    return inference.lgssm_filter(params, y).marginal_loglik


def dynamax_calls(model, y):
    calls = {"loglik": dynamax_loglik, "filter": inference.lgssm_filter, "smoother": inference.lgssm_smoother}
    params, y = dynamax_params(model), y - model.y_offset
    return {name: partial(finished, jax.jit(call), params, y) for name, call in calls.items()}


def finished(call, *arguments):
    return jax.block_until_ready(call(*arguments))


def once(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def timed(call):
    """The first call's time, and the best of those that follow: for 0.1 s, or up to 2 s to make three."""
    first, times = once(call), [once(call)]
    while sum(times) < (2 if len(times) < 3 else 0.1):
        times.append(once(call))
    return first, min(times)


def peak_megabytes(call):
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def read(name, model, y):
    result = CALLS[name](model, y)
    return [getattr(result, field) for field in COVARIANCES[name]]


def compare(n, m, N, gaps, start="given", names=tuple(CALLS), with_peers=True, with_dynamax=True):
    """Prints a row for each call, and returns its ratios to the faster peer: with every array read, and unread."""
    (model, y), ratios = example(n, m, N, gaps, start), {}
    peers = [statsmodels_calls(model, y) if with_peers else None]
    peers.append(dynamax_calls(model, y) if with_peers and with_dynamax and not gaps else None)
    for name in names:
        first, unread = timed(partial(CALLS[name], model, y))
        ours = timed(partial(read, name, model, y))[1] if COVARIANCES[name] else unread
        theirs = [peer and timed(peer[name])[1] for peer in peers]
        times = (f"{t * 1e3:.3g}" if t else "" for t in (ours, unread, *theirs))
        ratios[name] = [min(filter(None, theirs)) / t for t in (ours, unread) if with_peers]
        cells = [n, m, f"{N:,}", f"{gaps:.0%}", start, name, *times, ", ".join(f"{x:.1f}" for x in ratios[name])]
        row(*cells, f"{first:.1f}", f"{peak_megabytes(partial(read, name, model, y)):.1f}")
    if with_peers:
        np.testing.assert_allclose(cj.loglik(model, y), peers[0]["loglik"](), rtol=1e-7)
    return ratios


def summarise(ratios):
    """`ratios` holds each call's under (states, N, gaps, start). Only long complete records leave much unread."""
    kinds = {}
    for (n, N, gaps, start), found in ratios.items():
        kind = bool(gaps), min(N, 10_000), n > 20, start if N == 100 else "either"
        kinds.setdefault(kind, {}).setdefault(n, []).append(found)
    print()
    table("Record", "States", "Start", "Target", "`loglik`", "`kalman_filter`", "`rts_smoother`")
    for (gaps, N, _, start), by_order in sorted(kinds.items()):
        cases, long = list(itertools.chain(*by_order.values())), N == 10_000 and not gaps
        record = f"{'10% gaps' if gaps else 'Complete'}, N {'from' if N == 10_000 else '='} {N:,}"
        for unread, label in enumerate([record, "The same, unread"][: 1 + long]):
            spans = [span([case[name][unread] for case in cases], ".1f") for name in CALLS]
            row(label, span(by_order, "d"), start, 10 if long else 2, *spans)


def through_a_dropout():
    """A triple integrator and a gap of 1,000 samples in 4,000 call for the square-root form."""
    print()
    table("In square-root form: states", "`loglik`", "`kalman_filter`", "`rts_smoother`")
    for n, m in (3, 1), *SIZES[2:]:
        model, y = example(n, m, 4000, 0)
        F = scipy.linalg.block_diag(np.eye(3) + np.eye(3, k=1), 0.5 * np.asarray(model.F)[3:, 3:])
        model, y[500:1500] = model.replace(F=F), np.nan
        peers = statsmodels_calls(model, y)
        row(n, *(f"{timed(peers[name])[1] / timed(partial(read, name, model, y))[1]:.2g}" for name in CALLS))


def span(values, style):
    return " to ".join(dict.fromkeys(format(end(values), style) for end in (min, max)))


def main(arguments=()):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--full", action="store_true", help="every size and length, which takes longer")
    parser.add_argument("--lengths", type=int, nargs="+", help="only these")
    given = parser.parse_args(arguments)
    full, lengths = given.full, given.lengths
    table("States", "Outputs", "N", "Gaps", "Start", "Call", "canonjax, ms", "Unread, ms", "statsmodels, ms",
          "dynamax, ms", "Ratios to the faster", "First call, s", "Peak, MB")  # fmt: skip
    lengths = lengths or ((100, 1000, 10_000, 100_000, 1_000_000) if full else (100, 10_000))
    cases = itertools.product(SIZES if full else SIZES[::2], lengths, (0, 0.1), ("given", "diffuse"))
    ratios = {(n, N, *rest): compare(n, m, N, *rest) for (n, m), N, *rest in cases if N * n * n <= LARGEST}
    if not full:
        compare(2, 1, 1_000_000, 0, names=["loglik"])
    for gaps in (0, 0.1):
        for n, m in (24, 1), (50, 2):
            compare(n, m, 1000, gaps)
        compare(5, 200, 1000, gaps, with_dynamax=False)
        compare(2, 1, 10_000_000, gaps, names=["loglik"], with_peers=False)
    summarise(ratios)
    through_a_dropout()


if __name__ == "__main__":
    main(None)
