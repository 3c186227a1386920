"""The inputs before a record are unknown, and must not bias a fit."""

import numpy as np
import pytest
import scipy.signal
from hypothesis import given
from hypothesis import strategies as st

import canonjax as cj
from canonjax.estimate.delays import aligned

FORM, DELAY, N = cj.forms.ljung([1]), 20, 400


def experiment(kind, pole, seed=0, level=40.0):
    """A plant of gain 2, whose record is cut from a longer run."""
    rng, total = np.random.default_rng(seed), N + 300
    moves = {
        "step": 10.0 * (np.arange(total) >= 360),
        "prbs": 5 * np.sign(rng.standard_normal(total // 10)).repeat(10),
        "white": 5 * rng.standard_normal(total),
    }[kind]
    pushes = 2 * (1 - pole) * np.r_[np.zeros(DELAY + 1), moves][:total] + 0.02 * rng.standard_normal(total)
    y = 2 * level + scipy.signal.lfilter([1], [1, -pole], pushes) + 0.02 * rng.standard_normal(total)
    return y[300:, None], level + moves[300:, None]


@pytest.mark.parametrize("pole", [0.6, 0.967])
@pytest.mark.parametrize("kind", ["step", "prbs", "white"])
def test_the_fit_is_that_of_the_record_shifted_by_hand(kind, pole):
    y, u = experiment(kind, pole)
    fit, shifted = cj.fit(y, FORM, u=u, delay=DELAY), cj.fit(y[DELAY:], FORM, u=u[:-DELAY])
    assert fit.converged and fit.observations == N - DELAY
    assert abs(fit.model.F[0, 0] - pole) < 3 * fit.stderr.F[0, 0] < 0.01
    assert fit.model.F[0, 0] == pytest.approx(shifted.model.F[0, 0], abs=0.05 * shifted.stderr.F[0, 0])
    assert fit.stderr.F[0, 0] == pytest.approx(shifted.stderr.F[0, 0], rel=0.01)
    assert fit.loglik == pytest.approx(cj.loglik(fit.model, y, u))
    assert cj.validate(fit).residual_variance[0] == pytest.approx(1, abs=0.05)


def test_the_model_of_a_step_test_rests_where_the_test_did():
    y, u = experiment("step", 0.967)
    fit = cj.fit(y, FORM, u=u, delay=DELAY)
    assert fit.model.u_offset[0] == 40 and fit.loglik > fit.trace.loglik[-1]


@pytest.mark.slow
def test_the_criterion_finds_the_delay_in_any_units():
    y, u = experiment("prbs", 0.6)
    plain, scaled = (np.array([cj.fit(c * y, FORM, u=u, delay=d).bic for d in (19, 20, 21)]) for c in (1, 1e6))
    assert plain[0] > plain[1] + 100 and plain[2] == pytest.approx(plain[1], abs=3)  # D makes up for one sample
    np.testing.assert_allclose(scaled - 2 * N * np.log(1e6), plain, atol=0.01)


@pytest.mark.slow
def test_a_batch_fits_each_run_alike_and_says_which_leave_too_little():
    (y, u), (other, late) = experiment("step", 0.967), experiment("step", 0.6)
    late[: N - 5] = 40
    fits = cj.fit_batch([y, other, y[50:65]], FORM, u=[u, late, u[50:65]], delay=DELAY)
    assert fits.loglik[0] == pytest.approx(cj.fit(y, FORM, u=u, delay=DELAY).loglik, abs=1e-3)
    assert "a delay of 20 leaves, channel u1 of u is constant" in fits.status[1] and "delay is 20" in fits.status[2]


@pytest.mark.slow
def test_step_tests_from_different_levels():
    ys, us = map(list, zip(*(experiment("step", 0.967, i, 40.0 + i) for i in range(5)), strict=True))
    fit = cj.fit(ys, FORM, u=us, delay=DELAY)
    assert fit.model.F[0, 0] == pytest.approx(0.967, abs=5e-4)
    assert fit.loglik == pytest.approx(cj.loglik(fit.model, ys, us))


@pytest.mark.slow
def test_step_tests_from_different_levels_with_no_process_noise_converge_quickly():
    """Each record fixes its own first state, which the information must allow for."""
    rng, pole = np.random.default_rng(0), 0.967
    us = [rng.uniform(30, 50) + rng.uniform(-10, 10) * (np.arange(N) >= 60) for _ in range(5)]
    ys = [
        2 * u[0] + scipy.signal.lfilter([0, 2 * (1 - pole)], [1, -pole], u - u[0]) + rng.normal(0, 0.05, N) for u in us
    ]
    fit = cj.fit(ys, FORM, u=us)
    assert fit.converged and fit.iterations < 50
    assert fit.model.R[0, 0] == pytest.approx(0.05**2, rel=0.1) and fit.model.Q[0, 0] < 1e-6


@given(st.lists(st.integers(0, 6), min_size=1, max_size=3), st.integers(9, 20))
def test_each_fitted_row_gets_measured_inputs(delay, length):
    times = np.arange(float(length))[:, None]
    (y,), (u,) = aligned([times], [times.repeat(len(delay), 1)], delay)
    np.testing.assert_array_equal(y, times[max(delay) :])
    np.testing.assert_array_equal(u, y - delay)


def test_an_early_step_of_a_quicker_input_is_kept():
    u = 1.0 + (np.arange(30)[:, None] >= [3, 12])
    (y,), (arriving,) = aligned([np.zeros((30, 1))], [u], (0, 8))
    assert len(y) == 30
    np.testing.assert_array_equal(arriving, 1.0 + (np.arange(30)[:, None] >= [3, 20]))
