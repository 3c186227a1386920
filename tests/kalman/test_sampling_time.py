import jax
import numpy as np
import pandas as pd
import pytest

import canonjax as cj
from canonjax.frames import resample

MODEL = cj.Model(0.9, 1, 0.1, 0.2, B=1, dt=60)
Y, U = np.random.default_rng(0).standard_normal((2, 40))
KEY = jax.random.key(0)
CALLS = {
    "loglik": cj.loglik,
    "filter": cj.kalman_filter,
    "smoother": cj.rts_smoother,
    "validate": cj.validate,
    "several": lambda model, y, u: cj.loglik(model, [y, y], [u, u]),
    "only u": lambda model, _, u: cj.loglik(model, Y, u),
    "forecast": lambda model, y, u: cj.forecast(model, y, 40, u=u, u_future=U),
    "u_future": lambda model, _, u: cj.forecast(model, Y, 40, u=U, u_future=u),
    "simulate": lambda model, _, u: cj.simulate(model, 40, key=KEY, u=u),
    "runs": lambda model, _, u: cj.simulate(model, 40, key=KEY, u=[U, u], runs=2),
    "cramer_rao": lambda model, _, u: cj.cramer_rao(model, cj.forms.ljung([1]), 40, u=u),
    "monte_carlo": lambda model, _, u: cj.monte_carlo(model, cj.forms.ljung([1]), 40, runs=2, key=KEY, u=u),
}


def dates(step):
    return pd.date_range("2024-01-01", periods=40, freq=step)


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(("index", "step"), [(dates("2min"), 120), (dates("s"), 1), (np.arange(40) * 62.0, 62)])
def test_another_step_is_refused(call, index, step):
    with pytest.raises(ValueError, match=rf"every {step}, but the model every 60 .*resample\(frame, 60\)"):
        CALLS[call](MODEL, pd.Series(Y, index), pd.Series(U, index))


@pytest.mark.parametrize(
    ("index", "dt"),
    [
        (dates("min"), 60),
        (dates("min"), 60.3),
        (dates("2min"), None),
        (dates("MS"), 1 / 12),
        (dates("B"), 1),
        (pd.RangeIndex(40), 60),
        (pd.RangeIndex(100, 140), 60),
        ([f"row {k}" for k in range(40)], 60),
        (60 * np.arange(40) + np.random.default_rng(1).uniform(-6, 6, 40), 60),
        ([0.0, 67.0], 60),
        (dates("D")[:1], 60),
    ],
)
def test_what_is_right_or_unknown_passes(index, dt):
    model, y, u = MODEL.replace(dt=dt), Y[: len(index)], U[: len(index)]
    assert cj.loglik(model, pd.Series(y, index), pd.Series(u, index)) == pytest.approx(cj.loglik(model, y, u))
    given, plain = (cj.simulate(model, len(u), key=KEY, u=one).y for one in (pd.Series(u, index), u))
    np.testing.assert_array_equal(given, plain)


def test_inputs_with_irregular_times_are_still_taken_in_order():
    u = pd.Series(U, np.arange(40.0) ** 2)
    np.testing.assert_array_equal(*(cj.simulate(MODEL, 40, key=KEY, u=one).y for one in (u, U)))


def test_resampling_turns_the_missing_samples_into_gaps():
    model, spread = cj.Model(0.9, 1, 0.1, 0.2, dt=60), np.c_[Y, np.nan * Y].ravel()[:-1]
    assert cj.loglik(model, resample(pd.Series(Y, dates("2min")), 60)) == pytest.approx(cj.loglik(model, spread))


def test_a_fit_in_another_unit_is_validated_on_data_like_its_own():
    form = cj.forms.continuous(lambda p: cj.Model(-p["rate"], 1, 1, 1), {"rate": 1.0}, dt=1)  # in hours
    fit = cj.fit(pd.Series(Y, dates("h")), form, max_iter=1, tol=0)
    assert cj.validate(fit, pd.Series(U, dates("h"))).records.labels.dt == 3600
    with pytest.raises(ValueError, match="every 7200, but the model every 3600"):
        cj.validate(fit, pd.Series(U, dates("2h")))


@pytest.mark.parametrize(("step", "dt"), [("h", 1), ("15min", 0.25), ("D", 1)])
def test_a_dt_in_hours_or_days_suits_dates(step, dt):
    model, y = cj.Model(0.9, 1, 1, 1, dt=dt), np.sin(np.arange(30))
    assert cj.loglik(model, pd.Series(y, pd.date_range("2024-01-01", periods=30, freq=step))) == cj.loglik(model, y)
