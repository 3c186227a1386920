"""The models that statsmodels' users bring, beside its own classes for them.

python benchmarks/time_series.py [filters] [fits] [factors]
"""

import itertools
import sys
import warnings
from functools import partial

import jax
import numpy as np
import pandas as pd
from kalman import CALLS, read, span, statsmodels_calls, timed
from statsmodels.tsa.api import SARIMAX, DynamicFactorMQ, UnobservedComponents
from timing import cold_and_warm, peak_gigabytes, row, seconds, table

import canonjax as cj

PEERS = {
    "ARMA(3, 1)": (partial(SARIMAX, order=(3, 0, 1)), [0.5, 0.2, -0.1, 0.4, 1]),
    "Trend and monthly seasons": (partial(UnobservedComponents, level="lltrend", seasonal=12), [1, 0.1, 0.001, 0.01]),
    "Airline": (partial(SARIMAX, order=(0, 1, 1), seasonal_order=(0, 1, 1, 12)), [-0.4, -0.6, 1]),
}


def record(model, N, gaps, seed=0):
    y = np.array(cj.simulate(model, N, key=jax.random.key(5 + seed)).y)
    return np.where(np.random.default_rng(seed).random(y.shape) < gaps, np.nan, y)


def filters(N=10_000):
    table("Model", "States", "Gaps", "`loglik`", "`kalman_filter`", "`rts_smoother`")
    for name, (kind, params) in PEERS.items():
        (peer := kind(np.zeros(N))).update(params)
        Q, n = peer["selection"] @ peer["state_cov"] @ peer["selection"].T, peer.k_states
        model = cj.Model(peer["transition"], peer["design"], Q, peer["obs_cov"], P0=1e3 * np.eye(n))
        for gaps in 0, 0.1:
            y = record(model, N, gaps)
            peers = statsmodels_calls(model, y)
            ratios = (timed(peers[call])[1] / timed(partial(read, call, model, y))[1] for call in CALLS)
            row(name, n, f"{gaps:.0%}", *(f"{ratio:.1f}" for ratio in ratios))
    print()


def structural(level, **more):
    """A form with the peer's own matrices, a model of that form, and the peer."""
    kind = partial(UnobservedComponents, level=level, **more)
    (peer := kind(np.zeros(100))).update([1, 0.1, 0.001, 0.02][: len(peer.start_params)])
    F, H, Q = peer["transition"], peer["design"], peer["selection"] @ peer["state_cov"] @ peer["selection"].T
    return cj.forms.custom(F, H, Q=np.where(Q, np.nan, 0)), cj.Model(F, H, Q, 1, P0=np.eye(len(F))), kind


def fits():
    """Both from their default starts, and without error bars. Each cell has the range over three records."""
    arma = cj.Model([[1.2, 1], [-0.5, 0]], [1, 0], np.outer([1, 0.4], [1, 0.4]), 0.1)
    cases = {
        "Local level": structural("llevel"),
        "Trend and monthly seasons": structural("lltrend", seasonal=12),
        "ARMA(2, 2)": (cj.forms.type3([2], noise="innovations"), arma, partial(SARIMAX, order=(2, 0, 2), trend="c")),
    }
    table("Model", "N = 150", "With 10% gaps", "N = 2,000", "With 10% gaps")
    for name, (form, model, kind) in cases.items():

        def ratio(y, form=form, kind=kind):
            _, own, fit = cold_and_warm(partial(cj.fit, y, form, progress=False), 1)
            assert fit.converged
            with warnings.catch_warnings(action="ignore"):
                return seconds(partial(kind(y).fit, disp=False, return_params=True))[0] / own

        sizes = itertools.product((150, 2000), (0, 0.1))
        row(name, *(span([ratio(record(model, *size, seed)) for seed in range(3)], ".1f") for size in sizes))
    print()


def factors():
    """statsmodels' EM stops at its default tolerance, which may be well short of the maximum."""
    table("Factors, outputs", "N", "statsmodels", "canonjax", "Ratio", "First fit", "Error bars")
    for n, m, N in (2, 12, 3000), (3, 40, 1000), (3, 100, 600), (5, 200, 500):
        rng = np.random.default_rng(1)
        F, H, R = np.diag(np.linspace(0.9, 0.4, n)), rng.standard_normal((m, n)), np.diag(rng.uniform(0.5, 2, m))
        y = record(cj.Model(F, H, np.eye(n), R), N, 0.1)
        cold, own, fit = cold_and_warm(partial(cj.fit, y, cj.forms.free(n, noise="diagonal-R"), progress=False), 1)
        with warnings.catch_warnings(action="ignore"):
            peer = DynamicFactorMQ(pd.DataFrame(y), factor_multiplicities=n, idiosyncratic_ar1=False)
            took = seconds(partial(peer.fit, disp=False, return_params=True))[0]
        assert fit.converged
        firsts = (f"{t:.0f} s" for t in (cold, seconds(partial(getattr, fit, "error_bars"))[0]))
        row(f"{n}, {m}", f"{N:,}", f"{took:.1f} s", f"{own:.2f} s", f"{took / own:.1f}", *firsts)
    print(f"\nPeak memory, the peer included: {peak_gigabytes():.1f} GB.\n")


if __name__ == "__main__":
    for part in sys.argv[1:] or ("filters", "fits", "factors"):
        {"filters": filters, "fits": fits, "factors": factors}[part]()
