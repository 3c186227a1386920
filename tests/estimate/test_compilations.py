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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("zero", "gaps", "start", "longest"),
    [(-0.3, 0, "auto", 20_000), (-0.3, 0.1, "auto", 50_000), (0.9999, 0, "auto", 4000), (0.9999, 0, "estimated", 4000)],
    ids=["lag sums", "gaps", "long memory", "estimated start"],
)
def test_a_new_length_compiles_nothing(compiled, zero, gaps, start, longest):
    """From 4,096 samples on, a long memory first tries more lags, which is a route of its own."""
    form = cj.forms.ljung([1], noise="innovations", prior={"F[0,0]": (0.5, 1.23)})  # no other test has compiled it
    truth, rng, counts = cj.Model(0.5, 1, (0.5 - zero) ** 2, 1, S=0.5 - zero), np.random.default_rng(0), []
    for N in (150, 300, 700, 1500, longest):
        y = scipy.signal.lfilter([1, -zero], [1, -0.5], rng.standard_normal(N))
        y[rng.random(N) < gaps] = np.nan
        compiled.clear()
        fit = cj.fit(y, form, init=truth, start=start, offset=False, max_iter=0)
        assert np.isfinite(fit.stderr.F).all()
        counts.append(len(compiled))
        assert fit.loglik == pytest.approx(cj.loglik(fit.model, y), rel=1e-9)
    assert counts[0] and not any(counts[1:]), counts


def test_validation_compiles_nothing_at_a_new_length(compiled):
    model, rng = cj.Model(0.5, 1, 1, 1, B=1), np.random.default_rng(0)
    for N in (700, 900):
        compiled.clear()
        cj.validate(model, *rng.standard_normal((2, N)))
    assert not compiled
