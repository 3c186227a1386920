"""Low-pass filters in companion form, whose states all but repeat each other, against the same by their modes."""

import jax
import numpy as np
import pytest
import scipy.linalg
import scipy.signal
from hypothesis import given
from hypothesis import strategies as st
from reference import random_model

import canonjax as cj
from canonjax.kalman.basis import better_basis, is_skewed
from canonjax.kalman.system import System

ORDER, NOISE = 6, 0.01


def low_pass(cutoff):
    """In companion form, by its modes, and the matrix that takes the modes to the companion's states."""
    poles = scipy.signal.butter(ORDER, cutoff, output="zpk")[1]
    gain, upper = np.prod(1 - poles).real, poles[poles.imag > 0]
    F, B, H = scipy.linalg.companion(np.poly(poles).real), gain * np.eye(ORDER, 1), np.eye(ORDER)[-1:]
    residues = np.array([gain / np.prod(pole - poles[poles != pole]) for pole in upper])
    modes = scipy.linalg.block_diag(*([[z.real, -z.imag], [z.imag, z.real]] for z in upper))
    pushes, T = residues.view(float)[:, None], (2 * upper.conj() ** np.arange(ORDER)[::-1, None]).view(float)
    return cj.Model(F, H, B @ B.T, NOISE, B=B), cj.Model(modes, T[-1:], pushes @ pushes.T, NOISE, B=pushes), T


def record(modal, gap=0):
    u = np.random.default_rng(0).standard_normal((300, 1))
    y = np.array(cj.simulate(modal, 300, key=jax.random.key(0), u=u).y)
    y[100 : 100 + gap] = np.nan
    return y, u


def close(found, expected, share=1e-5):
    np.testing.assert_allclose(found, expected, rtol=0, atol=share * np.abs(expected).max())


@given(st.floats(0.015, 0.2), st.sampled_from([0, 40]), st.sampled_from([1, 2.0**30]))
def test_plain_calls_are_as_right_as_by_the_modes(cutoff, gap, units):
    companion, modal, T = low_pass(cutoff)
    scales = np.diag(units ** (np.arange(ORDER) % 2))
    companion, T, (y, u) = cj.systems.transform(companion, scales), scales @ T, record(modal, gap)
    np.testing.assert_allclose(cj.loglik(companion, y, u), cj.loglik(modal, y, u), rtol=0, atol=1e-4)
    for call in cj.kalman_filter, cj.rts_smoother:
        found, expected = call(companion, y, u), call(modal, y, u)
        close(found.mean, expected.mean @ T.T)
        close(found.cov, T @ expected.cov @ T.T)
    close(found.lag_cov, T @ expected.lag_cov @ T.T)
    close(found.y_mean, expected.y_mean)
    close(*(cj.forecast(model, y, 50, u=u, u_future=u[:50]).cov for model in (companion, modal)))
    found, expected = cj.steady_state(companion), cj.steady_state(modal)
    close(np.hstack([found.K, found.filter_gain]), T @ np.hstack([expected.K, expected.filter_gain]))
    close(found.P, T @ expected.P @ T.T)


@pytest.mark.parametrize("cutoff", [0.03, 0.02, 0.01])
def test_the_innovations_variance_is_szegos(cutoff):
    poles = scipy.signal.butter(ORDER, cutoff, output="zpk")[1]
    circle = np.exp(1j * np.pi * (np.arange(20_000) + 0.5) / 20_000)[:, None]
    expected = np.exp(np.log(NOISE + np.abs(np.prod((1 - poles) / (circle - poles), 1)) ** 2).mean())
    companion = low_pass(cutoff)[0]
    np.testing.assert_allclose(cj.steady_state(companion).Sigma_e, expected, rtol=1e-6)
    traced = jax.jit(cj.steady_state)(companion).Sigma_e[0, 0]
    assert (np.isnan(traced) and cutoff < 0.03) or traced == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
def test_traced_calls_take_the_square_root_form():
    companion, modal = (model.replace(P0=np.zeros((ORDER, ORDER))) for model in low_pass(0.015)[:2])
    y, u = record(modal, 40)
    found, step = jax.jit(cj.loglik)(companion, y, u), 1e-6
    assert found == pytest.approx(cj.loglik(modal, y, u), abs=1e-4)
    ahead, behind = (cj.loglik(modal.replace(R=NOISE + change), y, u) for change in (step, -step))
    slope = jax.jit(jax.grad(cj.loglik))(companion, y, u).R[0, 0]
    assert slope == pytest.approx((ahead - behind) / (2 * step), rel=1e-4)


def test_a_filter_that_forgets_before_the_basis_costs_digits_is_not_sent_there():
    F = scipy.linalg.companion(np.poly([1, 1, 0.9, 0.9]))
    quick, slow = (System.of(cj.Model(F, np.eye(4)[:1], np.diag([1, 0, 0, 0]), R)) for R in (0.1, 1e14))
    assert is_skewed(slow) and not is_skewed(quick)


def test_a_cubic_trend_in_lags_keeps_its_four_poles_at_one():
    y = 100 * np.linspace(0, 1, 5000) ** 2 + np.random.default_rng(0).standard_normal(5000)
    T, none = scipy.linalg.pascal(4, "lower") * (-1.0) ** np.arange(4), np.zeros((4, 4))
    lags = cj.Model(scipy.linalg.companion(np.poly([1] * 4)), T[:1], none, 1, P0=none, P0_diffuse=1e4 * np.eye(4))
    differences = lags.replace(F=np.triu(np.ones((4, 4))), P0_diffuse=1e4 * T @ T.T)
    assert cj.loglik(lags, y) == pytest.approx(cj.loglik(differences, y), abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("cutoff", [0.02, 0.03, 0.035])
def test_a_fit_in_such_a_basis_does_not_claim_a_maximum(cutoff):
    companion, modal, _ = low_pass(cutoff)
    y, F, H, Q = record(modal)[0], companion.F, companion.H, companion.Q
    form = cj.forms.physical(lambda p: cj.Model(F, H, p["q"] * Q, p["r"]), {"q": 1, "r": NOISE}, positive=["q", "r"])
    fit = cj.fit(y, form, max_iter=100_000)
    assert not fit.converged and "repeat each other" in fit.status


@pytest.mark.parametrize("F", [[[2, -1], [1, 0]], [[1, 1e9], [0, 1]], [[0.6, 8e8], [-8e-10, 0.6]], [[3, 1], [-1, 3]]])
def test_trends_units_and_unstable_modes_are_no_skew(F):
    model = random_model(np.random.default_rng(0), 2, 1, F=F)
    assert better_basis(System.of(model))[1] is None and not is_skewed(System.of(model))
