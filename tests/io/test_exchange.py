import sys
from types import SimpleNamespace

import control
import numpy as np
import pytest
import scipy.io
import scipy.signal
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from reference import as_numpy, draw, random_model, riccati

import canonjax as cj
from canonjax.records import Labels


def plant(**changes):
    return random_model(np.random.default_rng(0), r=2, correlated=True, **changes)


def gain_and_variance(model):
    s, P = as_numpy(model), riccati(model)
    variance = s.H @ P @ s.H.T + s.R
    return (s.F @ P @ s.H.T + s.S) @ np.linalg.inv(variance), variance


@given(st.tuples(st.integers(0, 6), st.integers(0, 6)))
def test_exports_respond_as_the_delayed_model_does(delay):
    rng = np.random.default_rng(1)
    model = random_model(rng, r=2, Q=np.zeros((3, 3)), R=np.zeros((2, 2)), delay=delay, dt=0.5)
    u = rng.standard_normal((30, 2))
    y = draw(model, 30, rng, u)
    assert_allclose(scipy.signal.dlsim(cj.to_scipy(model), u)[1], y, atol=1e-12)
    assert_allclose(control.forced_response(cj.to_control(model), inputs=u.T).outputs.T, y, atol=1e-12)


@pytest.mark.parametrize("dt", [None, 1.0, 0.25])
@pytest.mark.parametrize("library", ["control", "scipy"])
def test_round_trip(library, dt):
    model = plant(dt=dt)
    back = getattr(cj, f"from_{library}")(getattr(cj, f"to_{library}")(model), model.Q, model.R, S=model.S)
    assert back.dt == dt
    for name in "FHBDQRS":
        assert_array_equal(getattr(back, name), getattr(model, name))


def test_names_and_innovations_are_carried():
    fit = SimpleNamespace(model=plant(delay=[0, 2]), labels=Labels(("level", "p.1"), ("pump", "valve"), 2.0))
    system = cj.to_control(fit, noise=True)
    assert system.input_labels == ["pump", "valve", "e_level", "e_p_1"]
    assert (system.output_labels, system.dt) == (["level", "p_1"], 2.0)
    assert_allclose(system.B[:, 2:], np.vstack([gain_and_variance(fit.model)[0], np.zeros((2, 2))]), atol=1e-10)
    assert_array_equal(system.D[:, 2:], np.eye(2))


def test_a_model_without_inputs_makes_the_round_trip():
    with pytest.raises(ValueError, match="noise=True"):
        cj.to_control(cj.Model(0.5, 1, 1, 1))
    model = random_model(np.random.default_rng(0))
    for there, back in [(cj.to_control, cj.from_control), (cj.to_scipy, cj.from_scipy)]:
        returned = back(there(model), model.Q, model.R)
        assert returned.n_inputs == 0
        assert_array_equal(returned.H, model.H)


@pytest.mark.parametrize(
    ("convert", "system"),
    [(cj.from_control, control.tf([2], [1, 2])), (cj.from_scipy, scipy.signal.lti([2], [1, 2]))],
)
def test_continuous_time_is_sampled_only_on_request(convert, system):
    with pytest.raises(ValueError, match=r"continuous.*dt="):
        convert(system)
    s = as_numpy(convert(system, Q=0.5, dt=0.1))
    assert_allclose([s.F.item(), (s.H @ s.B).item(), s.Q.item(), s.R.item()], [np.exp(-0.2), 1 - np.exp(-0.2), 0.5, 0])


def test_wrong_arguments_are_named(monkeypatch):
    with pytest.raises(ValueError, match=r"own sampling time 0\.5"):
        cj.from_scipy(cj.to_scipy(plant(dt=0.5)), dt=1)
    with pytest.raises(ValueError, match="found str"):
        cj.from_control("plant")
    with pytest.raises(ValueError, match="limit"):
        cj.to_scipy(plant(delay=10**6))
    monkeypatch.setitem(sys.modules, "control", None)
    with pytest.raises(ImportError, match="pip install control"):
        cj.to_control(plant())


def test_the_mat_file_speaks_both_languages(tmp_path):
    model = plant(dt=0.5, delay=[3, 0], y_offset=[1, 2])
    cj.save_mat(model, tmp_path / "plant.mat")
    saved = scipy.io.loadmat(tmp_path / "plant.mat", squeeze_me=True)
    expected = {"A": model.F, "C": model.H, "Ts": 0.5, "InputDelay": [3, 0], "y_offset": [1, 2]}
    expected |= dict(zip(["K", "NoiseVariance"], gain_and_variance(model), strict=True))
    for name, value in (expected | {name: getattr(model, name) for name in "FHBDQRS"}).items():
        assert_allclose(saved[name], value, atol=1e-10)
    assert list(saved["InputName"]) == ["u1", "u2"]


def test_a_model_with_no_steady_state_is_saved_without_a_gain(tmp_path):
    with pytest.warns(UserWarning, match="K and NoiseVariance"):
        cj.save_mat(cj.Model(2, 0, 1, 1, P0=1), tmp_path / "hidden.mat")
    saved = scipy.io.loadmat(tmp_path / "hidden.mat")
    assert "K" not in saved and saved["Ts"] == -1


@pytest.mark.parametrize("unit", [1e-4, 1, 1e4])
def test_a_matrix_of_transfer_functions_is_sampled(unit):
    lags = unit * np.array([[16.7, 21.0], [10.9, 0.01]])
    gains = np.array([[12.8e-6, -18.9], [6.6, -19.4e6]])
    model = cj.from_control(control.tf(gains[..., None], np.stack([lags, 1 + 0 * lags], -1)), dt=unit)
    z, poles = np.exp(0.3j), np.exp(-unit / lags)
    assert model.order == 4
    assert_allclose(cj.to_control(model)(z), gains * (1 - poles) / (z - poles), rtol=1e-9)


@pytest.mark.parametrize("dt", [0, 0.5])
def test_a_matrix_of_transfer_functions_keeps_shared_poles_once(dt):
    s = as_numpy(plant())
    system = control.ss(s.F, s.B, s.H, s.D, dt)
    model = cj.from_control(control.tf(system), dt=0.5)
    assert (model.order, model.dt) == (3, 0.5)
    assert_allclose(cj.to_control(model)(1j), (system if dt else system.sample(0.5))(1j), rtol=1e-8)


def test_a_matrix_of_transfer_functions_may_hold_zeros_and_gains():
    transfer = control.tf([[[0], [2]], [[1, 0], [1]]], [[[1], [1]], [[1, -0.5], [1, -1]]], True)
    model = cj.from_control(transfer)
    assert (model.order, model.dt) == (2, None)
    assert_allclose(cj.to_control(model)(1j), transfer(1j), atol=1e-12)
