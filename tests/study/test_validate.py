import dataclasses

import fitted
import numpy as np
import pandas as pd
import pytest
import scipy.signal
import statsmodels.api as sm
from fitted import TRUTH, N
from hypothesis import given
from hypothesis import strategies as st
from reference import as_numpy, dense_posterior, riccati
from statsmodels.stats.diagnostic import acorr_ljungbox

import canonjax as cj
from canonjax.study.residuals import input_test, ljung_box
from canonjax.study.validate import _states


def percent(y, modelled):
    return 100 * (1 - np.linalg.norm(y - modelled) / np.linalg.norm(y - y.mean()))


def test_fits_and_tests_match_scipy_and_statsmodels():
    (y, u), s, P = fitted.record(), as_numpy(TRUTH), riccati(TRUTH)
    result = cj.validate(TRUTH, y, u)
    variance = s.H @ P @ s.H.T + s.R
    K = s.F @ P @ s.H.T / variance
    predictor = (s.F - K @ s.H, np.hstack([s.B, K]), s.H, np.zeros((1, 2)), 1)
    predicted = scipy.signal.dlsim(predictor, np.hstack([u, y - 5]))[1] + 5
    first = dense_posterior(TRUTH, y, u)[1][0]
    simulated = scipy.signal.dlsim((s.F, s.B, s.H, s.D, 1), u, x0=first)[1] + 5
    np.testing.assert_allclose(result.prediction_fit, percent(y, predicted), rtol=1e-9)
    np.testing.assert_allclose(result.simulation_fit, percent(y, simulated), rtol=1e-9)
    np.testing.assert_allclose(result.residual_variance, np.mean((y - predicted) ** 2) / variance[0], rtol=1e-9)

    errors = (y - predicted)[:, 0]
    np.testing.assert_allclose(result.whiteness.pvalue, acorr_ljungbox(errors, [20]).lb_pvalue, rtol=1e-8)
    regression = sm.OLS(errors, sm.add_constant(sm.tsa.lagmat(u, 20, original="in"))).fit()
    np.testing.assert_allclose(result.input_correlation.statistic, regression.fvalue, rtol=1e-8)
    np.testing.assert_allclose(result.input_correlation.pvalue, regression.f_pvalue, rtol=1e-8)


@pytest.mark.parametrize("missing", [0.0, 0.3])
@pytest.mark.parametrize("signal", ["slow", "sine"])
def test_a_right_model_is_rejected_one_time_in_twenty(missing, signal):
    rng, lags, trials = np.random.default_rng(0), 10, 4000
    residuals = np.where(rng.random((500, trials)) < missing, np.nan, rng.standard_normal((500, trials)))
    slow = scipy.signal.lfilter([1], [1, -0.98], rng.standard_normal(500))
    u = (slow if signal == "slow" else np.sin(0.3 * np.arange(500)))[:, None]
    against = input_test(residuals, u, lags)
    assert (against.df == (lags + 1 if signal == "slow" else 2)).all()
    for test in (ljung_box(residuals, lags), against):
        assert abs(np.mean(test.pvalue < 0.05) - 0.05) < 4 * np.sqrt(0.05 * 0.95 / trials)


@given(st.integers(-6, 6), st.integers(-6, 6), st.floats(-1e3, 1e3))
def test_units_change_no_p_value(output_power, input_power, shift):
    e, u = np.random.default_rng(1).standard_normal((2, 200, 2))
    scaled, moved = (e + shift) * 10.0**output_power, (u + shift) * 10.0**input_power
    np.testing.assert_allclose(ljung_box(scaled, 8).pvalue, ljung_box(e, 8).pvalue, rtol=1e-8)
    np.testing.assert_allclose(input_test(scaled, moved, 8).pvalue, input_test(e, u, 8).pvalue, rtol=1e-8)


def test_wrong_dynamics_noise_and_delay_are_found():
    y, u = fitted.record()
    assert cj.validate(TRUTH.replace(B=0.7 * TRUTH.B), y, u).input_correlation.pvalue < 1e-6
    assert cj.validate(TRUTH.replace(R=50.0), y, u).whiteness.pvalue < 1e-6
    y, u = fitted.record(model=TRUTH.replace(delay=40))
    assert cj.validate(TRUTH.replace(delay=40), y, u).simulation_fit > 80
    late = cj.validate(TRUTH.replace(delay=42), y, u).input_correlation
    assert late.pvalue < 1e-6
    assert 40 <= late.lags.flat[np.abs(late.correlation).argmax()] <= 44


def test_several_records_with_gaps_share_no_lag():
    (y1, u1), (y2, u2) = fitted.record(1), fitted.record(2)
    y1[50:80] = y2[::7] = np.nan
    both, swapped = cj.validate(TRUTH, [y1, y2], [u1, u2]), cj.validate(TRUTH, [y2, y1], [u2, u1])
    for name in ("whiteness", "input_correlation"):
        np.testing.assert_allclose(getattr(both, name).pvalue, getattr(swapped, name).pvalue, rtol=1e-9)
    np.testing.assert_allclose(both.residuals[1], cj.validate(TRUTH, y2, u2).residuals[0], atol=1e-9)
    y, predicted = np.vstack([y1, y2]), np.vstack(both.predicted)
    seen = ~np.isnan(y)
    np.testing.assert_allclose(both.prediction_fit, percent(y[seen], predicted[seen]))


def test_a_fit_is_not_blamed_for_a_record_that_starts_far_from_rest():
    fit, (y, u) = fitted.single(), fitted.record(3, TRUTH.replace(x0=[30.0, 30.0]))
    result = cj.validate(fit, y, u)
    assert np.flatnonzero(np.isnan(result.residuals[0])).tolist() == [0, 1]
    assert abs(result.residual_variance - 1) < 0.3
    np.testing.assert_array_equal(
        cj.validate(fit).prediction_fit, cj.validate(fit.model, *fitted.frames()).prediction_fit
    )
    assert fitted.OUTPUT in repr(cj.validate(fit))
    assert "<b>" not in cj.validate(fit)._repr_html_()


@pytest.mark.slow
def test_a_fits_channels_are_never_taken_for_each_other():
    y, u = fitted.record()
    model = TRUTH.replace(B=np.c_[TRUTH.B, [0, 0]], D=None, u_offset=None, delay=None)
    labels = dataclasses.replace(fitted.single().labels, inputs=("pump a", "pump b"))
    fit = dataclasses.replace(fitted.single(), model=model).with_source(labels=labels)
    swapped = pd.DataFrame({("pump", "b"): u[::-1, 0], ("pump", "a"): u[:, 0]})
    np.testing.assert_allclose(cj.validate(fit, y, swapped).prediction_fit, cj.validate(TRUTH, y, u).prediction_fit)
    with pytest.raises(ValueError, match="u has the columns"):
        cj.validate(fit, y, swapped.set_axis(["pump b", "Pump A"], axis=1))


@given(st.integers(0, 2**32), st.sampled_from([1, 3, 40, 200]), st.integers(1, 70))
def test_the_simulated_states_match_scipy_across_pieces(seed, n, steps):
    rng = np.random.default_rng(seed)
    F, x0, pushes = rng.standard_normal((n, n)) / (2 * n**0.5), rng.standard_normal(n), rng.standard_normal((steps, n))
    expected = scipy.signal.dlsim((F, np.eye(n), np.eye(n), 0 * F, 1), pushes, x0=x0)[2]
    np.testing.assert_allclose(_states(F, x0, pushes), expected, atol=1e-10 * np.abs(expected).max())


def test_what_cannot_be_measured_is_said():
    y, u = fitted.record()
    assert "not tested" in repr(cj.validate(TRUTH, y, 0 * u))
    assert "no data" in repr(cj.validate(TRUTH, np.nan * y, u))
    assert "diverges" in repr(cj.validate(TRUTH.replace(F=[[0, 1], [0, 20.0]]), y, u))


def test_bad_arguments():
    y, u = fitted.record()
    for arguments, options, words in [
        ((TRUTH,), {}, "y is missing"), ((TRUTH, y), {}, "u is missing"), ((TRUTH, y, u), {"lags": N + 1}, "lags is"),
        ((fitted.batch(), y, u), {}, "a batch"), ((fitted.batch()[1], y, u), {}, "failed"), ((y, y), {}, "Model"),
    ]:  # fmt: skip
        with pytest.raises(ValueError, match=words):
            cj.validate(*arguments, **options)
