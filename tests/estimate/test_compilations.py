import itertools

import jax
import numpy as np
import pytest
import scipy.signal

import canonjax as cj


@pytest.fixture
def compiled():
    """The names of the functions that XLA is asked for, whether or not a cache on disk has them."""
    names = []

    def listen(event, _, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.parametrize(
    ("zeros", "gaps", "start", "lengths"),
    [
        ([-0.3], 0, "auto", (11_000, 15_000, 25_000)),
        ([-0.3], 0.1, "auto", (150, 300, 700, 1500, 50_000)),
        ([-0.3, 0.9, 0.9999], 0, "auto", (150, 700, 5000, 10_000)),
        ([0.9999], 0, "estimated", (150, 300, 700, 1500, 4000)),
    ],
    ids=["lag sums", "gaps", "short records of any memory", "estimated start"],
)
def test_a_new_length_compiles_nothing(compiled, zeros, gaps, start, lengths):
    form = cj.forms.ljung([1], noise="innovations", prior={"F[0,0]": (0.5, 1.23)})  # no other test has compiled it
    rng, counts = np.random.default_rng(0), []
    for zero, N in itertools.product(zeros, lengths):
        truth = cj.Model(0.5, 1, (0.5 - zero) ** 2, 1, S=0.5 - zero)
        y = scipy.signal.lfilter([1, -zero], [1, -0.5], rng.standard_normal(N))
        y[rng.random(N) < gaps] = np.nan
        compiled.clear()
        fit = cj.fit(y, form, init=truth, start=start, offset=False, max_iter=0)
        by_fit = len(compiled)
        assert np.isfinite(fit.stderr.F).all()
        counts.append(by_fit if lengths[0] == N else len(compiled))  # a remembered start has error bars of its own
        assert fit.loglik == pytest.approx(cj.loglik(fit.model, y), rel=1e-9)
    assert counts[0] and not any(counts[1:]), counts


def test_validation_compiles_nothing_at_a_new_length(compiled):
    model, rng = cj.Model(0.5, 1, 1, 1, B=1), np.random.default_rng(0)
    for N in (700, 900):
        compiled.clear()
        cj.validate(model, *rng.standard_normal((2, N)))
    assert not compiled
