import tracemalloc

import numpy as np
import pytest
import scipy.signal
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import as_numpy, dense_posterior, draw, random_model, riccati

import canonjax as cj
from canonjax.estimate.realization import METHODS
from canonjax.records import driving_inputs


def log_error(model, y, u):
    """Half the log determinant of the one-step errors' second moment, once the filter has settled."""
    s, P = as_numpy(model), riccati(model)
    K = (s.F @ P @ s.H.T + s.S) @ np.linalg.inv(s.H @ P @ s.H.T + s.R)
    drive = driving_inputs(u, s.u_offset, model.delay)
    target, A, x = y - s.y_offset - drive @ s.D.T, s.F - K @ s.H, s.x0
    errors = np.empty_like(y)
    for k, push in enumerate(target @ K.T + drive @ s.B.T):
        errors[k], x = target[k] - s.H @ x, A @ x + push
    return np.linalg.slogdet(errors[200:].T @ errors[200:])[1] / 2


def loss(found, truth, y, u):
    """Nats a sample by which a model predicts worse than the truth."""
    return log_error(found, y, u) - log_error(truth, y, u)


def experiment(seed, N, n=3, m=2, r=1, noise=1.0, u=None, **changes):
    rng = np.random.default_rng(seed)
    model = random_model(rng, n, m, r, **changes)
    model = model.replace(Q=noise * model.Q, R=noise * model.R)
    u = rng.standard_normal((N, r)) if u is None else u
    return model, draw(model, N, rng, u), u


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("N", [1500, 5000])
@pytest.mark.parametrize(("noise", "radius"), [(10, 0.8), (1e-8, 0.8), (1e-2, 1.0)])
def test_predicts_as_well_as_the_truth(method, N, noise, radius):
    truth, y, u = experiment(1, N, noise=noise, radius=radius, y_offset=[5, -3])
    assert loss(cj.subspace(y, 3, u=u, method=method), truth, y, u) < 0.02


@pytest.mark.parametrize("method", METHODS)
def test_swept_sine(method):
    u = scipy.signal.chirp(np.arange(2000), 0.001, 2000, 0.3)[:, None]
    truth, y, u = experiment(2, 2000, n=4, noise=1e-6, u=u)
    assert loss(cj.subspace(y, 4, u=u, method=method), truth, y, u) < 0.05


@pytest.mark.parametrize("noise", [1e-7, 1e-9])
def test_noise_below_the_rounding_of_the_lag_sums_is_still_resolved(noise):
    u, e = np.random.default_rng(0).standard_normal((2, 2000))
    y = scipy.signal.lfilter([0, 1], [1, -0.5], u + noise * e)
    assert np.sqrt(cj.subspace(y, 1, u=u).R[0, 0]) == pytest.approx(noise, rel=0.2)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("order", [3, 4, 5])
@pytest.mark.parametrize(("N", "idle"), [(500, 0), (1500, 0), (1500, 600)])
def test_at_140_db_no_single_horizon_beats_the_default(method, order, N, idle):
    # The windows' moments are rounded too coarsely to rank the horizons, or to show what a refit gains.
    u, e = np.random.default_rng(order).standard_normal((2, N, 1))
    u[:idle] = 0
    plant = scipy.signal.cheby1(order, 3, 0.15, output="sos")
    y, noise = (scipy.signal.sosfilt(plant, signal, axis=0) for signal in (u, e))
    y += 1e-7 * (noise + 0.1 * e)
    default, *fixed = (
        cj.loglik(cj.subspace(y, order, u=u, method=method, horizon=horizon), y, u) / N
        for horizon in (None, order + 1, 2 * order + 2, 4 * order + 4)
    )
    assert default > max(fixed) - 0.05


def test_a_short_record_gets_the_longest_horizon_if_it_needs_it():
    # A fourth-order filter in white noise, whose predictor has a very long memory.
    u, e = np.random.default_rng(0).standard_normal((2, 3000, 1))
    y = scipy.signal.sosfilt(scipy.signal.cheby1(4, 3, 0.03, output="sos"), u, axis=0) + 0.01 * e
    default, shorter = (log_error(cj.subspace(y, 4, u=u, horizon=horizon), y, u) for horizon in (None, 20))
    assert default < shorter - 0.02


def test_the_model_passes_the_checks_that_it_is_spared():
    _, y, u = experiment(10, 300)
    found = cj.subspace(y, 3, u=u)
    for name, array in found.replace().arrays().items():
        assert type(getattr(found, name)) is type(array)
        np.testing.assert_array_equal(getattr(found, name), array)


def test_a_long_memory_gets_a_long_horizon():
    truth = cj.Model(0.995, 1, 0.003, 1)
    y = draw(truth, 20_000, np.random.default_rng(3))
    found, short = (loss(cj.subspace(y, 1, horizon=horizon), truth, y, y[:, :0]) for horizon in (None, 6))
    assert found < short / 2


@pytest.mark.slow
@given(st.integers(0, 10**6), st.integers(1, 6), st.sampled_from([0.95, 1.0]), st.sampled_from([300, 5000]))
@settings(max_examples=100)
def test_on_clean_data_the_offsets_and_first_state_cost_no_likelihood(seed, n, pole, N):
    rng = np.random.default_rng(seed)
    F = np.diag([pole, *rng.uniform(-0.9, 0.9, n - 1)])
    _, y, u = experiment(seed, N, n, 2, 2, noise=10 ** rng.uniform(-15, -5), F=F)
    found = cj.subspace(y, n, u=u)
    promised = -np.linalg.slogdet(2 * np.pi * np.e * found.R)[1] / 2
    assert cj.loglik(found, y, u) / N > promised - 1


def test_double_integrator():
    truth = cj.Model([[1, 1], [0, 1]], [[1, 0]], np.eye(2), 1)
    y = draw(truth, 10_000, np.random.default_rng(3))
    assert loss(cj.subspace(y, 2), truth, y, y[:, :0]) < 0.01


@pytest.mark.parametrize(("n", "m"), [(50, 20), (5, 200), (2, 6)])
def test_large_models_on_fresh_data(n, m):
    truth, y, u = experiment(4, 6000, n, m, 0)
    parameters = 2 * n * m
    assert loss(cj.subspace(y[:5000], n), truth, y[5000:], u[5000:]) < 0.02 + 3 * parameters / 5000


def test_pbsid_is_consistent_under_feedback():
    # x[k+1] = 1.1 x + u + 0.7 e and y = x + e, held by u = -0.6 y + a weak reference.
    e, reference = np.random.default_rng(5).standard_normal((2, 200_000)) * [[1], [0.5]]
    x = scipy.signal.lfilter([0, 1], [1, -0.5], reference + 0.1 * e)
    y = x + e
    s = as_numpy(cj.subspace(y, 1, u=reference - 0.6 * y, method="pbsid", feedthrough=False))
    found = [s.F, s.H @ s.B, s.H @ s.S / s.R, s.R, s.D]
    np.testing.assert_allclose(np.ravel(found), [1.1, 1, 0.7, 1, 0], atol=0.02)


@pytest.mark.parametrize("kind", ["scattered", "heavy", "tenth", "block"])
def test_gaps(kind):
    truth, y, u = experiment(6, 3000, noise=0.1)
    chance, k = np.random.default_rng(0).random(y.shape), np.arange(len(y))[:, None]
    gaps = {"scattered": chance < 0.1, "heavy": chance < 0.4, "tenth": k % [1, 10] > 0, "block": abs(k - 900) < 500}
    assert loss(cj.subspace(np.where(gaps[kind], np.nan, y), 3, u=u), truth, y, u) < 0.1


def test_several_records_with_delays_and_no_offsets():
    truth, y, u = experiment(7, 1000, r=2, noise=0.01, delay=(4, 0))
    rng = np.random.default_rng(0)
    us = [rng.standard_normal((N, 2)) for N in [3, *range(40, 140)]]
    ys = [draw(truth, len(one), rng, one) for one in us]
    found = cj.subspace(ys, 3, u=us, delay=(4, 0), offset=False)
    assert found.delay.tolist() == [4, 0]
    assert not np.any(found.y_offset) and not np.any(found.u_offset)
    assert loss(found, truth, y, u) < 0.02


def test_innovations_form_with_a_first_state_that_suits_a_record_not_at_rest():
    truth, y, u = experiment(8, 600, noise=1e-6)
    found = cj.subspace(y[100:], 3, u=u[100:], horizon=(8, 5))
    s = as_numpy(found)
    np.testing.assert_allclose(s.Q, s.S @ np.linalg.solve(s.R, s.S.T), atol=1e-15)
    known = dense_posterior(truth.replace(P0=np.eye(3)), y[100:130], u[100:130])[0]
    assert dense_posterior(found, y[100:130], u[100:130])[0] > known - 10


@settings(max_examples=8)
@given(st.lists(st.floats(-6, 6), min_size=3, max_size=3), st.sampled_from(METHODS), st.booleans())
def test_units_and_levels_do_not_matter(exponents, method, gaps):
    _, y, u = experiment(9, 300)
    y[::7, 0] += np.nan if gaps else 0
    a, b = np.split(10.0 ** np.array(exponents), [2])
    plain = as_numpy(cj.subspace(y, 3, u=u, method=method))
    scaled = as_numpy(cj.subspace((y + 1e3) * a, 3, u=(u - 50) * b, method=method))
    np.testing.assert_allclose(scaled.H @ scaled.F @ scaled.B * b / a[:, None], plain.H @ plain.F @ plain.B, atol=1e-6)
    np.testing.assert_allclose(scaled.R / np.outer(a, a), plain.R, atol=1e-6)
    np.testing.assert_allclose(scaled.y_offset / a - 1e3, plain.y_offset, atol=1e-6)


def test_memory_does_not_follow_the_length():
    y = np.random.default_rng(0).standard_normal((1_000_000, 2))
    cj.subspace(y[:5000], 2)
    tracemalloc.start()
    cj.subspace(y, 2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < y.nbytes / 4


@given(st.integers(1, 40), st.integers(1, 3), st.integers(1, 5), st.sampled_from(METHODS), st.floats(0, 0.6))
def test_a_short_record_gives_a_model_or_says_why_not(N, m, order, method, share):
    rng = np.random.default_rng(N)
    y = np.where(rng.random((N, m)) < share, np.nan, rng.standard_normal((N, m)))
    try:
        assert cj.subspace(y, order, method=method).order == order
    except ValueError as error:
        assert any(words in str(error) for words in ("too few", "transposed", "all missing", "constant"))


Y = np.random.default_rng(0).standard_normal((200, 2))


@pytest.mark.parametrize(
    ("y", "options", "words"),
    [
        (Y.T, {}, "transposed"),
        (Y[:9], {"order": 4}, "too few samples for order 4"),
        (Y, {"horizon": 60}, "too few samples for order 2 and horizon 60"),
        (Y, {"order": 5, "horizon": 2}, "horizon must be a whole number of at least 3"),
        (Y, {"horizon": (2, 3, 4)}, "horizon must be a number or a pair"),
        (Y * [1, 0], {}, "y2 of y is constant"),
        (Y[:, [0, 0]], {}, "duplicates y1"),
        (Y, {"order": 0}, "order must be"),
        (Y, {"method": "cva"}, "method must be one of"),
        (Y[:, 0], {"u": Y[:, 1], "delay": 300}, "delay is 300"),
    ],
)
def test_errors_name_the_cause(y, options, words):
    with pytest.raises(ValueError, match=words):
        cj.subspace(y, **({"order": 2} | options))


@given(
    st.integers(0, 10**6),
    st.sampled_from([300, 5000]),
    st.sampled_from([1, 3, 20, -1, -3, -20]),
    st.sampled_from(METHODS),
)
def test_an_input_that_moves_only_near_an_end(seed, N, step, method):
    rng = np.random.default_rng(seed)
    u = np.column_stack([rng.standard_normal(N), np.arange(N) >= step % N])
    y = scipy.signal.lfilter([0, 1, 0.5], [1, -1.5, 0.7], u.sum(1) - u[0, 1]) + 0.1 * rng.standard_normal(N)
    model = cj.subspace(y, 2, u=u, method=method)
    np.testing.assert_allclose(np.poly(model.F), [1, -1.5, 0.7], atol=0.03)
    assert model.R[0, 0] < 4 * 0.1**2
