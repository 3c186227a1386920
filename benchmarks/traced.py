"""The Kalman functions under jax.jit, and the log-likelihood's gradient, beside dynamax's under jax.jit.

    python benchmarks/traced.py

The model and the record are both arguments, and the gradient is in every array of the model. Each cell has dynamax's
time over canonjax's, as the range over a given P0 and a diffuse start. Compilation is the longest of each.
"""

import itertools
from functools import partial

import jax
from dynamax.linear_gaussian_ssm import inference
from kalman import SIZES, dynamax_loglik, dynamax_params, example, finished, span, timed
from timing import row, table

import canonjax as cj


def filtered(model, y):
    """What dynamax returns."""
    result = cj.kalman_filter(model, y)
    return result.loglik, result.mean, result.cov


CALLS = {
    "`loglik`": (cj.loglik, dynamax_loglik),
    "Its gradient": (jax.grad(cj.loglik), jax.grad(dynamax_loglik)),
    "`kalman_filter`": (filtered, inference.lgssm_filter),
    "`rts_smoother`": (cj.rts_smoother, inference.lgssm_smoother),
}


def main():
    table("N", "States", *CALLS, "Compilation, s")
    for N, (n, m) in itertools.product((100, 10_000), SIZES):
        jax.clear_caches()  # so many compiled programs would pass the system's limit on memory mappings
        ratios, firsts = {name: [] for name in CALLS}, []
        for start, (name, (ours, theirs)) in itertools.product(("given", "diffuse"), CALLS.items()):
            model, y = example(n, m, N, 0, start)
            mine = timed(partial(finished, jax.jit(ours), model, jax.device_put(y)))
            peers = timed(partial(finished, jax.jit(theirs), dynamax_params(model), y - model.y_offset))
            ratios[name].append(peers[1] / mine[1])
            firsts.append((mine[0] - mine[1], peers[0] - peers[1]))
        longest = ", ".join(f"{max(side):.1f}" for side in zip(*firsts, strict=True))
        row(f"{N:,}", n, *(span(found, ".1f") for found in ratios.values()), longest)


if __name__ == "__main__":
    main()
