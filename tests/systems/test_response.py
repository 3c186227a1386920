import control
import jax
import numpy as np
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from reference import as_numpy, draw, random_model
from structured import scrambled

import canonjax as cj
from canonjax import systems

seeds = st.integers(0, 2**32)


def state_space(model):
    s = as_numpy(model)
    return control.ss(s.F, s.B, s.H, s.D, model.dt or 1)


def test_poles_and_frequency_response_match_python_control():
    model, omega = random_model(np.random.default_rng(0), 5, 2, 3, dt=0.1), np.linspace(0, 30, 7)
    assert_allclose(np.poly(systems.poles(model)), np.poly(state_space(model).poles()))
    assert np.all(np.diff(np.abs(systems.poles(model))) <= 0)
    expected = np.moveaxis(state_space(model)(np.exp(0.1j * omega)), -1, 0)
    assert_allclose(systems.frequency_response(model, omega), expected)
    assert_allclose(systems.frequency_response(model, omega[2]), expected[2])


def test_delays_act_as_in_a_simulation():
    rng = np.random.default_rng(1)
    model = random_model(rng, 3, 2, 2, radius=0.5, Q=np.zeros((3, 3)), R=np.zeros((2, 2)), dt=2.0, delay=(3, 0))
    response = systems.impulse_response(model, 64)
    for j in range(2):
        assert_allclose(response[:, :, j], draw(model, 64, rng, np.outer(np.eye(64)[0], np.eye(2)[j])), atol=1e-14)
    omega = 2 * np.pi * np.fft.fftfreq(64, d=2.0)
    assert_allclose(systems.frequency_response(model, omega), np.fft.fft(response, axis=0), atol=1e-12)
    assert not systems.impulse_response(model, 2)[:, :, 0].any()


def test_the_spectrum_is_the_transform_of_the_covariances():
    model = random_model(np.random.default_rng(2), radius=0.5, correlated=True, dt=0.25)
    s = as_numpy(model)
    P = scipy.linalg.solve_discrete_lyapunov(s.F, s.Q)
    covariances = np.fft.ifft(systems.spectrum(model, 2 * np.pi * np.fft.fftfreq(64, d=0.25)), axis=0) / 0.25
    assert_allclose(covariances[0], s.H @ P @ s.H.T + s.R, atol=1e-12)
    assert_allclose(covariances[2], s.H @ s.F @ (s.F @ P @ s.H.T + s.S), atol=1e-12)


def test_responses_can_be_differentiated():
    model = random_model(np.random.default_rng(3), r=2, correlated=True, delay=(1, 0), dt=0.5)
    F, direction = np.asarray(model.F), np.arange(9.0).reshape(3, 3) / 9

    def responses(F):
        m = model.replace(F=F)
        omega = [0.1, 2.0]
        return (systems.poles(m), systems.impulse_response(m, 5), systems.frequency_response(m, omega),
                systems.spectrum(m, omega))  # fmt: skip

    values, slopes = jax.jit(lambda F: jax.jvp(responses, (F,), (direction,)))(F)
    for value, slope, at, up, down in zip(
        values, slopes, *(responses(F + h * direction) for h in (0, 1e-6, -1e-6)), strict=True
    ):
        assert_allclose(value, at, atol=1e-12)
        assert_allclose(slope, (up - down) / 2e-6, rtol=1e-6, atol=1e-7)


def test_refusals():
    walk = cj.Model(1, 1, 1, 1, B=1)
    with pytest.raises(ValueError, match="pole on the unit circle"):
        systems.spectrum(walk, [0, 1])
    with pytest.raises(ValueError, match="omega holds NaN"):
        systems.frequency_response(walk, [np.nan])
    with pytest.raises(ValueError, match="the limit"):
        systems.impulse_response(walk, 10**10)
    with pytest.raises(ValueError, match=r"model\.F holds NaN"):
        systems.poles(jax.tree.map(lambda a: np.asarray(a) * np.nan, walk))


@given(st.integers(1, 3), st.booleans(), seeds)
def test_zeros_of_square_systems_match_python_control_in_any_units(m, feedthrough, seed):
    rng = np.random.default_rng(seed)
    model = random_model(rng, 5, m, m, **({} if feedthrough else {"D": None}))
    expected = np.sort(np.abs(state_space(model).zeros()))[: 5 if feedthrough else 5 - m]
    assert_allclose(np.abs(systems.zeros(scrambled(model, rng)))[::-1], expected, rtol=1e-7)


def test_zeros_that_all_outputs_share():
    rng = np.random.default_rng(4)
    F = scipy.linalg.companion(np.poly([0.9, 0.5, -0.4, 0.1, 0.7]))
    # The root 0.7 cancels a pole, and 0.3 and -0.8 each belong to one output only.
    H = np.array([[0, *np.poly([2, 0.7, 0.3])], [0, *np.poly([2, 0.7, -0.8])]])
    tall = cj.Model(F, H, np.eye(5), np.eye(2), B=np.eye(5)[0])
    wide = cj.Model(F.T, np.eye(5)[0], np.eye(5), 1, B=H.T)
    for model in (tall, wide):
        assert_allclose(systems.zeros(scrambled(model, rng)), [2])
    assert systems.zeros(random_model(rng, 4, 3, 2)).size == systems.zeros(random_model(rng)).size == 0
