"""Many records of one model, and a new model in every call, beside the faster way to do the same with a peer.

    python benchmarks/batches.py

Each cell has the peer's time over canonjax's, as the range over a given P0 and a diffuse start. On a stack of complete
records the peer is dynamax under jit and vmap, which shares the covariances too. Records with gaps of their own, and
new models, are beside statsmodels, whose one object is given the next record or matrices. Its P0 is ready made, while
a new diffuse model solves its own Riccati equation.
"""

import itertools
from functools import partial

import jax
import numpy as np
from kalman import CALLS, SIZES, dynamax_params, example, finished, read, span, statsmodels_calls, timed
from timing import row, table
from traced import CALLS as TRACED

import canonjax as cj

STARTS = "given", "diffuse"
STACKS = (8, 200), (100, 2000), (1000, 100)
LARGEST = 5e7  # records times samples times states squared


def ratio(peer, ours):
    return timed(peer)[1] / timed(ours)[1]


def stack(m, records, N, gaps=0.0):
    rng = np.random.default_rng(1)
    return np.where(rng.random((records, N, m)) < gaps, np.nan, rng.standard_normal((records, N, m)))


def on_a_stack(n, m, records, N, start):
    """The ratios of the three plain calls, and then of the three under jit and vmap."""
    model, y = example(n, m, 1, 0, start)[0], stack(m, records, N)
    plain, traced, params, centred = [], [], dynamax_params(model), y - model.y_offset
    for name, (ours, theirs) in zip(CALLS, (pair for title, pair in TRACED.items() if "`" in title), strict=True):
        peer = timed(partial(finished, jax.jit(jax.vmap(theirs, (None, 0))), params, centred))[1]
        plain.append(peer / timed(partial(read, name, model, y))[1])
        traced.append(peer / timed(partial(finished, jax.jit(jax.vmap(ours, (None, 0))), model, jax.device_put(y)))[1])
    return plain + traced


def with_their_own_gaps(n, m, start):
    model, y = example(n, m, 1, 0, start)[0], stack(m, 100, 200, 0.1)
    calls, centred = statsmodels_calls(model, y[0]), y - np.asarray(model.y_offset)

    def peer(name):
        for record in centred:
            calls[name].__self__.bind(record)
            calls[name]()

    return [ratio(partial(peer, name), partial(read, name, model, y)) for name in CALLS]


def of_a_new_model(n, m, N, start):
    model, y = example(n, m, N, 0, start)
    arrays = {name: np.array(array) for name, array in model.arrays().items() if np.any(array)}
    smoother = statsmodels_calls(model, y)["loglik"].__self__

    def peer():
        smoother["transition"], smoother["design"], smoother["state_cov"], smoother["obs_cov"] = map(arrays.get, "FHQR")
        return smoother.loglike()

    return ratio(peer, lambda: cj.loglik(cj.Model(**arrays), y))


def spans(cases):
    return [span(found, ".1f") for found in zip(*cases, strict=True)]


def main():
    names = ["`loglik`", "`kalman_filter`", "`rts_smoother`"]
    table("Records", "N", "States", *names, *(f"{name}, `vmap`" for name in names))
    for (records, N), (n, m) in itertools.product(STACKS, SIZES[::2]):
        if records * N * n * n <= LARGEST:
            jax.clear_caches()  # see `traced`
            row(f"{records:,}", f"{N:,}", n, *spans(on_a_stack(n, m, records, N, start) for start in STARTS))
    print()
    table("100 records of 200 with their own gaps: states", *names)
    for n, m in SIZES[::2]:
        row(n, *spans(with_their_own_gaps(n, m, start) for start in STARTS))
    print()
    table("`loglik` of a new model: states", "N = 100", "N = 1,000", "N = 10,000")
    for n, m in SIZES[::2]:
        row(n, *spans([of_a_new_model(n, m, N, start) for N in (100, 1000, 10_000)] for start in STARTS))


if __name__ == "__main__":
    main()
