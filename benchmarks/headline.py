"""The thesis's four systems, N = 10,000, float64: an EM iteration beside dynamax, and the maximum beside statsmodels.

python benchmarks/headline.py [iteration] [maximum] [gaps]
"""

import contextlib
import sys
import time
from functools import partial

import jax
import numpy as np
from peer_model import FormModel
from timing import cold_and_warm, peak_gigabytes, row, seconds, table

import canonjax as cj

N = 10_000
PATIENCE = 150  # seconds, after which statsmodels is stopped short and the ratios are lower bounds
SYSTEMS = {k: cj.thesis.experiment(k) for k in (1, 2, 3, 4)}


def simulated(system, runs, steps=N):
    return np.asarray(cj.simulate(system.model, steps, key=jax.random.key(7), runs=runs).y)


def dynamax_iteration(system, ys):
    """Compilation, and seconds for an iteration and realization, of dynamax's E-step and M-step under jit and vmap."""
    from dynamax.linear_gaussian_ssm import LinearGaussianSSM

    peer, truth = LinearGaussianSSM(system.model.order, ys.shape[-1]), system.model
    params, properties = peer.initialize(
        dynamics_weights=truth.F, dynamics_covariance=truth.Q, emission_weights=truth.H, emission_covariance=truth.R
    )

    def iteration(y):
        statistics, _ = jax.vmap(partial(peer.e_step, params))(y[None], None)
        return peer.m_step(params, properties, statistics, None)[0]

    cold, warm, result = cold_and_warm(partial(jax.jit(jax.vmap(iteration)), jax.device_put(ys)))
    assert result.dynamics.weights.dtype == np.float64
    return cold - warm, warm / len(ys)


def own_iteration(system, ys, iterations=500):
    """The same from whole calls of fit_batch: the difference between two lengths of run, and all of the longer one."""
    run = partial(cj.fit_batch, ys, system.form, method="em-plain", start="steady", offset=False, tol=0)
    cold, short, _ = cold_and_warm(partial(run, max_iter=49))
    long = min(seconds(partial(run, max_iter=49 + iterations))[0] for _ in range(3))
    return cold - short, (long - short) / iterations / len(ys), long / (49 + iterations) / len(ys)


def iteration():
    table("Experiment", "dynamax", "canonjax", "Ratio", "With start and compression", "Compile: dynamax, canonjax")
    for k, system in SYSTEMS.items():
        ys = simulated(system, 128)
        (peer_compile, peer), (compiling, own, whole) = dynamax_iteration(system, ys[:16]), own_iteration(system, ys)
        times = f"{peer * 1e3:.1f} ms", f"{own * 1e6:.1f} µs", f"{peer / own:.0f}x", f"{peer / whole:.0f}x"
        row(k, *times, f"{peer_compile:.1f} s, {compiling:.1f} s")
    short, long = (own_iteration(SYSTEMS[1], simulated(SYSTEMS[1], 16, steps), 5000)[1] for steps in (N, 100 * N))
    print(f"\nAn iteration at N = 1,000,000 costs {long / short:.2f} times one at N = 10,000.\n")


class Arrived(Exception):
    pass


def statsmodels_seconds(system, y, peak):
    """Until BFGS first comes within 0.01 nat of `peak`, or of its own maximum if that is another.

    It starts from canonjax's subspace estimate, and neither that nor the checks of its progress are counted.
    """
    start = cj.fit(y, system.form, method="em-plain", start="steady", offset=False, tol=0, max_iter=0).model
    peer = FormModel(y, *(system.form.template(name, y.shape[1]) for name in "FH"))
    path, clock = [], [time.perf_counter()]

    def check(params):
        took = time.perf_counter() - clock[0]
        path.append((took, peer.loglike(peer.transform_params(params))))
        clock[0] = time.perf_counter()
        if abs(path[-1][1] - peak) < 0.01 or sum(took for took, _ in path) > PATIENCE:
            raise Arrived

    with contextlib.suppress(Arrived):
        peer.maximise(peer.params_of(start.F, start.H, start.Q, start.R), gtol=1e-7, callback=check)
    took, logliks = np.transpose(path)
    if took.sum() > PATIENCE or abs(logliks[-1] - peak) < 0.01:
        return min(took.sum(), PATIENCE)
    return took[: 1 + np.argmax(logliks > logliks.max() - 0.01)].sum()


def maximum():
    """statsmodels and the single fit get the first realization. canonjax runs with its defaults."""
    table("Experiment", "statsmodels", "In a batch of 128", "Ratio", "One fit", "Ratio", "Compile")
    for k, system in SYSTEMS.items():
        ys = simulated(system, 128)
        cold, batch, fits = cold_and_warm(partial(cj.fit_batch, ys, system.form), 1)
        single, each = cold_and_warm(partial(cj.fit, ys[0], system.form))[1], batch / len(ys)
        peer = statsmodels_seconds(system, ys[0], cj.fit(ys[0], system.form, start="stationary", offset=False).loglik)
        times = f"{each * 1e3:.1f} ms", f"{peer / each:.0f}x", f"{single * 1e3:.0f} ms", f"{peer / single:.0f}x"
        row(k, f"{'over ' * int(peer >= PATIENCE)}{peer:.1f} s", *times, f"{cold - batch:.0f} s")
        assert fits.converged.mean() > 0.99
    print(f"\nPeak memory, peers included: {peak_gigabytes():.1f} GB.\n")


def gaps():
    table("Experiment, 10% gaps", "statsmodels", "canonjax", "Ratio")
    y = simulated(SYSTEMS[1], 1)[0].copy()
    y[np.random.default_rng(0).random(y.shape) < 0.1] = np.nan
    _, own, fit = cold_and_warm(partial(cj.fit, y, SYSTEMS[1].form, start="stationary", offset=False), 1)
    peer = statsmodels_seconds(SYSTEMS[1], y, fit.loglik)
    row(1, f"{peer:.1f} s", f"{own:.2f} s", f"{peer / own:.0f}x")


if __name__ == "__main__":
    for part in sys.argv[1:] or ("iteration", "maximum", "gaps"):
        {"iteration": iteration, "maximum": maximum, "gaps": gaps}[part]()
