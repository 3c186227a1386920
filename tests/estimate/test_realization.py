import numpy as np
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st
from reference import as_numpy, draw, random_model, riccati

from canonjax.estimate.normal_equations import NormalEquations, propagated
from canonjax.estimate.realization import (
    METHODS,
    Realization,
    output_offset,
    prediction_score,
    realize,
    refit_predictor,
)
from canonjax.estimate.windows import autoregression, horizons, record_moments, window_gram
from canonjax.kalman.lags import LagSums, compress


def innovations_form(model):
    s, P = as_numpy(model), riccati(model)
    Sigma_e = s.H @ P @ s.H.T + s.R
    K = (s.F @ P @ s.H.T + s.S) @ np.linalg.inv(Sigma_e)
    state_cov = scipy.linalg.solve_discrete_lyapunov(s.F, s.B @ s.B.T + K @ Sigma_e @ K.T)
    return Realization(s.F, s.B, s.H, s.D, K, Sigma_e, state_cov)


def exact_gram(form, width):
    """The covariance of a window of [y, u] under white inputs of unit variance."""
    (m, r), n = form.D.shape, len(form.F)
    sources = scipy.linalg.block_diag(form.state_cov, *[form.Sigma_e, np.eye(r)] * width)
    pick = np.eye(len(sources))
    x, rows = pick[:n], []
    for e, u in (np.split(block, [m]) for block in np.split(pick[n:], width)):
        rows += [form.H @ x + form.D @ u + e, u]
        x = form.F @ x + form.B @ u + form.K @ e
    return np.vstack(rows) @ sources @ np.vstack(rows).T


def responses(form):
    gain = np.hstack([form.K, form.B])
    return np.hstack([form.D, form.Sigma_e, *(form.H @ np.linalg.matrix_power(form.F, k) @ gain for k in range(8))])


def assert_sound(form):
    assert all(np.isfinite(array).all() for array in form)
    assert np.abs(np.linalg.eigvals(form.F - form.K @ form.H)).max() < 1
    np.linalg.cholesky(form.Sigma_e)


@given(st.lists(st.integers(1, 14), min_size=1, max_size=4), st.integers(1, 6), st.integers(0, 1), st.booleans())
def test_window_gram_matches_the_windows(lengths, width, constant, quiet_ends):
    rng = np.random.default_rng(lengths)
    records = [np.c_[rng.standard_normal((N, 2)) + 1, np.full(N, constant)] for N in [*lengths, 20]]
    for z in records:
        if quiet_ends and 2 < len(z) != 7:
            z[[0, -1], :2] = 0
    windows = np.array([z[k : k + width, :2].ravel() for z in records for k in range(len(z) - width + 1)])
    windows -= constant * windows.mean(0)
    expected = windows.T @ windows / len(windows)
    np.testing.assert_allclose(window_gram(compress(records, 6), width), expected, atol=1e-12)


@given(st.integers(1, 3), st.integers(1, 6), st.integers(0, 1))
def test_a_short_records_moments_are_those_from_its_lag_sums(p, width, constant):
    z = np.c_[np.random.default_rng(p).standard_normal((25, p)) + 1, np.full(25, constant)]
    mean, gram = record_moments(z, width)
    np.testing.assert_allclose(gram, window_gram(compress([z], width), width), atol=1e-12)
    np.testing.assert_allclose(mean[-p:], constant * z[width - 1 :, :p].mean(0), atol=1e-12)


@given(st.integers(1, 700), st.integers(1, 9), st.integers(1, 12), st.sampled_from([1, 3, 16]))
def test_propagation_matches_the_recursion(N, rows, n, lag):
    rng = np.random.default_rng([N, n])
    A, drive = 0.99 * np.linalg.qr(rng.standard_normal((n, n))).Q, rng.standard_normal((N, rows, n))
    expected = drive.copy()
    for k in range(lag, N):
        expected[k] += expected[k - lag] @ np.linalg.matrix_power(A, lag)
    np.testing.assert_allclose(propagated(drive, A, lag), expected, atol=1e-10)


def test_window_gram_takes_a_batch():
    rng = np.random.default_rng(0)
    summaries = [compress([np.c_[rng.standard_normal((N, 2)), np.ones(N)]], 6) for N in (30, 3, 50)]
    batch = LagSums(*map(np.stack, zip(*summaries, strict=True)))
    np.testing.assert_allclose(window_gram(batch, 5), [window_gram(one, 5) for one in summaries], atol=1e-14)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("n", "m", "r", "feedthrough"), [(3, 2, 0, True), (4, 2, 2, True), (2, 5, 1, False)])
def test_exact_moments_give_the_exact_system(method, n, m, r, feedthrough):
    model = random_model(np.random.default_rng(n), n, m, r, correlated=True)
    truth = innovations_form(model if feedthrough else model.replace(D=None))
    found = realize(exact_gram(truth, 38), m, r, n, 30, 6, method, feedthrough)
    np.testing.assert_allclose(responses(found), responses(truth), atol=1e-5)
    np.testing.assert_allclose(innovations_form_covariance(found), found.state_cov, atol=1e-5)
    assert feedthrough or not found.D.any()


def innovations_form_covariance(form):
    return scipy.linalg.solve_discrete_lyapunov(form.F, form.B @ form.B.T + form.K @ form.Sigma_e @ form.K.T)


@pytest.mark.parametrize("method", METHODS)
def test_degenerate_runs_are_regularised_and_spoil_no_other(method):
    good = exact_gram(innovations_form(random_model(np.random.default_rng(0), r=1)), 8)
    wave = np.sin(np.arange(24.0))
    bad = [0 * good, np.nan * good, good + np.inf, np.ones_like(good), -good, np.outer(wave, wave)]
    batch = realize(np.stack([good, *bad])[None], 2, 1, 3, 4, 4, method)
    assert_sound(batch)
    assert np.isfinite(prediction_score(batch, np.stack([good, *bad])[None])).all()
    for together, alone in zip(batch, realize(good, 2, 1, 3, 4, 4, method), strict=True):
        np.testing.assert_allclose(together[0, 0], alone, atol=1e-12)


@given(st.integers(0, 10**6), st.sampled_from(METHODS), st.sampled_from([0, 1e-16, 1e-8, 10]), st.integers(1, 6))
def test_the_predictor_is_always_stable(seed, method, noise, order):
    rng = np.random.default_rng(seed)
    model = random_model(rng, 3, 2, 1, radius=rng.choice([0.5, 1, 1.05]))
    u = rng.standard_normal((60, 1)) if seed % 2 else np.sin(np.arange(60.0))[:, None]
    z = np.c_[draw(model.replace(Q=noise * model.Q, R=noise * model.R), 60, rng, u), u, np.ones(60)]
    found = realize(window_gram(compress([z], 8), 8), 2, 1, order, 4, 4, method)
    assert_sound(found)
    assert_sound(refit_predictor(found, [z])[0])


def test_orders_are_ranked():
    truth = innovations_form(random_model(np.random.default_rng(2), 4, 2, 1))
    gram = exact_gram(truth, 30)
    scores = [prediction_score(realize(gram, 2, 1, order, 24, 6, "cca"), gram) for order in (1, 2, 4)]
    assert scores == sorted(scores)
    assert scores[-1] == pytest.approx(-np.linalg.slogdet(2 * np.pi * np.e * truth.Sigma_e)[1] / 2, abs=1e-8)


def test_output_offset_discounts_the_inputs_mean():
    truth = innovations_form(random_model(np.random.default_rng(3), 3, 2, 1))
    gain = truth.H @ np.linalg.solve(np.eye(3) - truth.F, truth.B) + truth.D
    mean = np.tile(np.r_[[1, -2] + 0.5 * gain[:, 0], 0.5], 40)
    np.testing.assert_allclose(output_offset(truth, mean), [1, -2], atol=1e-8)


@pytest.mark.parametrize("feedthrough", [True, False])
def test_refit_recovers_the_linear_part_from_records_not_at_rest(feedthrough):
    rng = np.random.default_rng(4)
    model = random_model(rng, 3, 2, 1, y_offset=[2, -1], x0=[30, -20, 10])
    model = model if feedthrough else model.replace(D=None)
    truth = innovations_form(model)
    inputs = [rng.standard_normal((N, 1)) for N in (2500, 2, 1400)]
    records = [np.c_[draw(model, len(u), rng, u), u, np.ones(len(u))] for u in inputs]
    A = truth.F - truth.K @ truth.H
    start = truth._replace(F=A, K=0 * truth.K, B=0 * truth.B, D=0 * truth.D, Sigma_e=np.eye(2))
    found, offset = refit_predictor(start, records, feedthrough)
    np.testing.assert_allclose(found.F - found.K @ found.H, A, atol=1e-12)
    np.testing.assert_allclose(responses(found), responses(truth), atol=0.05 * np.abs(responses(truth)).max())
    np.testing.assert_allclose(offset, [2, -1], atol=0.2)
    assert feedthrough or not found.D.any()
    assert refit_predictor(start, [records[0][:8]])[0] is start


@given(st.integers(1, 4), st.integers(1, 3), st.integers(0, 2), st.sampled_from([0, 0.5, 0.995]), st.booleans())
def test_normal_equations_solve_the_predictors_least_squares(n, m, r, radius, feedthrough):
    rng = np.random.default_rng([n, m, r])
    A = radius * np.linalg.qr(rng.standard_normal((n, n))).Q if radius else np.eye(n, k=1)
    H, root = np.eye(m, n) + 0.3 * rng.standard_normal((m, n)), np.tril(rng.random((m, m))) + np.eye(m)
    z = np.c_[rng.standard_normal((150, m + r)) + 1, np.ones(150)]
    slopes, rows = np.eye(n, n + n * (m + r)), []  # of the state, by [the first state, the gain]
    for sample in z:
        rows.append(np.hstack([H @ slopes, np.kron(np.eye(m), sample[m if feedthrough else -1 :])]))
        slopes = A @ slopes + np.hstack([np.zeros((n, n)), np.kron(np.eye(n), sample[:-1])])
    best = np.linalg.lstsq(np.vstack(np.linalg.solve(root, rows)), np.linalg.solve(root, z[:, :m].T).T.ravel())[0]
    theta, errors = NormalEquations(A, H, z, feedthrough)(root, best * 0)
    np.testing.assert_allclose(errors, z[:, :m] - np.array(rows) @ best, atol=1e-8)
    best[n : n + n * (m + r)] = best[n : n + n * (m + r)].reshape(n, -1).T.ravel()  # the gain, by columns
    np.testing.assert_allclose(theta, best[n:], atol=1e-6 * np.abs(best).max())


def test_refit_leaves_what_the_data_does_not_determine():
    rng = np.random.default_rng(5)
    model = random_model(rng, 3, 2, 1)
    truth, u = innovations_form(model), np.zeros((3000, 1))
    z = np.c_[draw(model, len(u), rng, u), u, np.ones(len(u))]
    with pytest.raises(np.linalg.LinAlgError):
        NormalEquations(truth.F - truth.K @ truth.H, truth.H, z, True)(np.eye(2), np.zeros(0))
    np.testing.assert_allclose(refit_predictor(truth, [z])[0].D, truth.D, atol=1e-10)


@pytest.mark.parametrize("lags", [1, 3])
def test_autoregression_finds_the_memory_and_the_entropy(lags):
    F, Sigma_e = np.eye(lags, k=1), np.array([[0.5]])
    F[-1, 0] = 0.8
    B, H, D, K = 0 * F[:, :1], np.eye(1, lags), np.array([[2.0]]), F[:, :1]
    state_cov = scipy.linalg.solve_discrete_lyapunov(F, K @ Sigma_e @ K.T)
    found = autoregression(exact_gram(Realization(F, B, H, D, K, Sigma_e, state_cov), 12), np.array(1e7), 1, 1, True)
    assert found.memory == lags
    assert found.ceiling == pytest.approx(-np.log(np.pi * np.e) / 2, abs=1e-5)


@given(st.integers(1, 60), st.integers(1, 700), st.integers(0, 5), st.integers(2, 10**5), st.integers(1, 50))
def test_horizons_hold_the_order_and_fit_the_data(order, m, r, length, records):
    pairs = horizons(order, m, r, length * records, length, records)
    assert len(set(pairs)) == len(pairs)
    assert pairs or length < 4 * -(-order // m) * (m + r + 1)
    for past, future in pairs:
        assert min(past, future) * m >= order
        assert records * (length - past - future + 1) > (past + future) * (m + r)
