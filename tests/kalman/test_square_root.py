"""Records on which the covariance recursions lose their digits, against those recursions in 80-digit arithmetic."""

import decimal
from decimal import Decimal

import jax
import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from jax.flatten_util import ravel_pytree
from reference import draw, random_model

import canonjax as cj
from canonjax.kalman import square_root, stream, swing
from canonjax.kalman.faults import NotFinite
from canonjax.kalman.segment import Segment
from canonjax.kalman.system import System

N = 120
exact = np.vectorize(lambda value: Decimal(float(value)), otypes=[object])


@pytest.fixture(autouse=True)
def many_digits():
    with decimal.localcontext(prec=80):
        yield


def exact_filter(arrays, y):
    """The state is [x; v], so that each output is a measurement of its own. Also each sample's moments."""
    F, H, Q, R = (arrays[name] for name in "FHQR")
    (m, n), loglik, moments = H.shape, Decimal(0), []
    x, P, rows = arrays["x0"], arrays["P0"] + arrays["P0_diffuse"], np.hstack([H, exact(np.eye(m))])
    for sample in y:
        mean, cov = np.concatenate([x, 0 * H[:, 0]]), np.block([[P, 0 * H.T], [0 * H, R]])
        for row, value in zip(rows[~np.isnan(sample)], exact(sample[~np.isnan(sample)].tolist() or [0]), strict=False):
            variance, error = row @ cov @ row, value - row @ mean
            loglik -= (Decimal(np.log(2 * np.pi)) + variance.ln() + error**2 / variance) / 2
            mean, cov = mean + cov @ row * error / variance, cov - np.outer(cov @ row, cov @ row) / variance
        moments.append((x, P, mean[:n], cov[:n, :n]))
        x, P = F @ mean[:n], F @ cov[:n, :n] @ F.T + Q
        P = (P + P.T) / 2
    return loglik, moments


def exact_smoother(F, moments):
    """Rauch, Tung and Striebel's, for two states."""
    found = [(*moments[-1][2:], None)]
    for (*_, mean, cov), (x, P, *_) in zip(moments[-2::-1], moments[:0:-1], strict=True):
        gain = cov @ F.T @ np.array([[P[1, 1], -P[0, 1]], [-P[1, 0], P[0, 0]]]) / (P[0, 0] * P[1, 1] - P[0, 1] ** 2)
        later, its_cov, _ = found[-1]
        found.append((mean + gain @ (later - x), cov + gain @ (its_cov - P) @ gain.T, its_cov @ gain.T))
    means, covs, lag_covs = zip(*found[::-1], strict=True)
    return np.array(means, float), np.array(covs, float), np.array(lag_covs[:-1], float)


def exact_arrays(model):
    return {name: exact(array) for name, array in model.arrays().items() if array.size}


def case(seed, pole=1.6, gap=30, lead=20, noise=1.0, prior=1.0):
    """The unstable mode lies along no axis, and the noise drives one direction."""
    rng = np.random.default_rng(seed)
    basis = np.eye(2) + rng.uniform(0.3, 0.6, (2, 2)) * [[0, 1], [-1, 0]]
    F, shock = basis @ [[pole, 1], [0, 0.5]] @ np.linalg.inv(basis), np.round(basis @ [1, 1] * 8) / 8
    model = cj.Model(F, rng.standard_normal((3, 2)), np.outer(shock, shock), noise * np.eye(3), P0=prior * np.eye(2))
    y = rng.standard_normal((N, 3)) * noise**0.5
    y[lead : lead + gap] = y[lead + gap : lead + gap + 2, 0] = np.nan
    return model, y


cases = st.builds(
    case, st.integers(0, 10**6), st.just(1.6), st.sampled_from([0, 8, 14, 20, 30, 40]), st.sampled_from([0, 20, 78]),
    st.sampled_from([1.0, 1e-3]), st.sampled_from([1.0, 1e14]),
)  # fmt: skip


def everything(model, y, **options):
    filtered, smoothed = cj.kalman_filter(model, y, **options), cj.rts_smoother(model, y, **options)
    return cj.loglik(model, y, **options), filtered.mean, filtered.cov, smoothed.mean, smoothed.cov, smoothed.lag_cov


def assert_right(found, model, y):
    """In standard deviations."""
    arrays = exact_arrays(model)
    loglik, moments = exact_filter(arrays, y)
    filtered = [np.array([sample[i] for sample in moments], float) for i in (2, 3)]
    *smoothed, lag_cov = exact_smoother(arrays["F"], moments)
    np.testing.assert_allclose(found[0], float(loglik), rtol=0, atol=1e-4)
    for (mean, cov), (true_mean, true_cov) in ((found[1:3], filtered), (found[3:5], smoothed)):
        std = np.sqrt(np.diagonal(true_cov, 0, 1, 2))[..., None]
        assert np.abs((mean - true_mean) / std[..., 0]).max() < 1e-4
        assert np.abs((cov - true_cov) / std / std.mT).max() < 1e-4
    assert np.abs((found[5] - lag_cov) / std[1:] / std[:-1].mT).max() < 1e-4


EVERYTHING, LOGLIK, GRADIENT = map(jax.jit, (everything, cj.loglik, jax.value_and_grad(cj.loglik)))


@given(cases)
def test_a_gap_over_which_a_mode_grows_and_a_wide_start_cost_no_digits(case):
    model, y = case
    if model.P0[0, 0] > 1 and np.isnan(y[0]).all():  # the two together are past the range of the roots
        model = model.replace(P0=np.eye(2))
    assert_right(everything(model, y), model, y)
    assert_right(EVERYTHING(model, y), model, y)


@pytest.mark.slow
def test_a_track_is_smoothed_through_a_long_dropout():
    model = cj.Model([[1, 1], [0, 1]], [1, 0], [[1 / 3, 1 / 2], [1 / 2, 1]], 1e-4, P0=np.eye(2))
    y = np.random.default_rng(0).standard_normal((3040, 1))
    y[20:-20] = np.nan
    assert_right(everything(model, y), model, y)


@pytest.mark.parametrize("noise", [1e-7, 1e-11])
def test_precise_outputs_that_outnumber_the_states(noise):
    model = case(0, pole=0.9, noise=noise)[0].replace(Q=np.eye(2))
    y = draw(model, N, np.random.default_rng(1))
    assert_right(everything(model, y), model, y)


@pytest.mark.slow
@pytest.mark.parametrize("noise", [1e-6, 1e-10, 1e-14])
def test_precise_outputs_that_predict_each_other_only_after_the_first_sample(noise):
    model = cj.Model([[0.5, 0.2], [1, 0]], np.eye(2), [[1, 2], [2, 4]], noise * np.eye(2), P0=np.eye(2))
    y = np.array(cj.simulate(model, N, key=jax.random.key(0)).y)
    assert_right(everything(model, y), model, y)


def test_only_the_records_that_need_it_leave_a_collection():
    model, y = case(0)
    records = [y] * 4 + [case(0, gap=2)[1]] * 4
    smoothed = cj.rts_smoother(model, records)
    for record, cov in zip(records, smoothed.cov, strict=True):
        np.testing.assert_allclose(cov, cj.rts_smoother(model, record).cov, rtol=1e-9)
    np.testing.assert_allclose(smoothed.loglik, sum(cj.loglik(model, record) for record in records))


@pytest.mark.slow
def test_the_parallel_recursions_give_way_too():
    model, y = case(1)
    np.testing.assert_allclose(cj.loglik(model, y, parallel=True), float(exact_filter(exact_arrays(model), y)[0]))


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, {"pole": 0.9, "gap": 0, "noise": 1e-6}])
def test_the_gradient_holds_where_a_noise_is_zero(changes):
    model, y = case(2, **changes)
    gradient, arrays = GRADIENT(model, y)[1], exact_arrays(model)
    step, base = Decimal("1e-30"), exact_filter(arrays, y)[0]
    for name in ("F", "H", "Q", "R", "x0", "P0", "P0_diffuse"):
        direction = np.random.default_rng(0).standard_normal(arrays[name].shape)
        direction = direction if name in "FH" else direction + direction.T
        slope = (exact_filter(arrays | {name: arrays[name] + step * exact(direction)}, y)[0] - base) / step
        np.testing.assert_allclose(np.vdot(getattr(gradient, name), direction), float(slope), rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("noise", [1e-2, 1e-4])
def test_a_wide_P0_on_two_sensors_of_one_state(noise):
    """Their weighted mean is one sensor, and their difference is pure noise."""
    F, Q, P0 = [[1, 0.1, 0], [0, 1, 0.1], [0, 0, 0.9]], np.diag([1e-4, 1e-4, 1e-2]), 1e6 * np.eye(3)
    both = cj.Model(F, [[1, 0, 0], [1, 0, 0]], Q, noise * np.diag([1, 2.0]), P0=P0)
    y = draw(both, N, np.random.default_rng(0))
    expected = cj.loglik(cj.Model(F, [1, 0, 0], Q, noise * 2 / 3, P0=P0), y @ [2 / 3, 1 / 3])
    expected += scipy.stats.norm.logpdf(y @ [1, -1], scale=np.sqrt(3 * noise)).sum()
    np.testing.assert_allclose(LOGLIK(both, y), expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("width", [1e16, 1e20])
def test_the_gradient_where_the_record_leaves_the_first_state_undetermined(width):
    """One sample then costs half the log determinant of H H'."""
    rng = np.random.default_rng(6)
    model = random_model(rng, 4, 2, correlated=True, P0=np.eye(4), P0_diffuse=width * np.eye(4))
    y = draw(model, N, rng)
    y[1:] = np.nan
    np.testing.assert_allclose(GRADIENT(model, y)[1].H, -np.linalg.pinv(model.H).T, rtol=1e-5, atol=1e-5)


def test_a_gap_past_the_range_of_the_roots_is_refused():
    model, y = case(0, gap=80)
    with pytest.raises(ValueError, match="too long a gap"):
        cj.loglik(model, y)
    assert np.isnan(EVERYTHING(model, y)[0])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_a_singular_sigma_e_is_refused_by_the_roots_too(seed):
    rng = np.random.default_rng(seed)
    F, H, shock, twice = 0.4 * rng.standard_normal((2, 2)), rng.standard_normal((2, 2)), rng.random(2), [[1], [3.1]]
    none, unit = np.zeros((2, 2)), np.eye(2)
    for H_, Q, R, P0 in [
        (H, np.outer(shock, shock), none, unit), (H, np.diag([1, 0]), none, unit), (H, none, none, unit),
        (H, unit, none, none), (H[0] * twice, unit, 0.7 * np.outer(twice, twice), unit),
    ]:  # fmt: skip
        model = cj.Model(F, H_, Q, R, P0=P0)
        for y in (draw(model, 30, rng), np.zeros((30, 2))):
            with pytest.raises(ValueError, match="Sigma_e is singular"):
                cj.loglik(model, y)
            assert np.isnan(LOGLIK(model, y))


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_an_output_without_variance_that_is_never_seen_changes_nothing():
    y = np.column_stack([np.random.default_rng(0).standard_normal(30), np.full(30, np.nan)])
    smoothed = cj.rts_smoother(cj.Model(0.5, [[1], [0]], 1, np.diag([1, 0]), P0=1), y)
    np.testing.assert_allclose(smoothed.loglik, cj.loglik(cj.Model(0.5, 1, 1, 1, P0=1), y[:, 0]))


@pytest.mark.slow
def test_second_derivatives_are_right_or_nan():
    y = np.random.default_rng(0).standard_normal((30, 1))
    bend = jax.jit(jax.hessian(lambda F, P0: cj.loglik(cj.Model(F, 1, 1, 1, P0=P0), y)))
    np.testing.assert_allclose(bend(0.7, 1e11), bend(0.7, 1e7), rtol=1e-4)
    assert np.isnan(bend(0.7, 1e17))


@pytest.mark.slow
def test_a_long_record_whose_gradient_keeps_only_some_states(monkeypatch):
    model, y = case(2)
    system, data = System.of(model), Segment(np.nan_to_num(y), np.zeros((N, 0)), ~np.isnan(y), N - 1)
    monkeypatch.setattr(square_root, "_MOST_KEPT", 0)
    found = jax.jit(jax.value_and_grad(lambda system: square_root.solution_by_roots(system, data, None).loglik))(system)
    value, slope = GRADIENT(model, np.where(np.arange(N)[:, None] < N - 1, y, np.nan))
    np.testing.assert_allclose(found[0], value)
    np.testing.assert_allclose(found[1].F, slope.F, rtol=1e-6)


@pytest.mark.slow
def test_the_roots_agree_with_the_passes_on_inputs_offsets_and_correlated_noise(monkeypatch):
    rng = np.random.default_rng(0)
    model = random_model(rng, 3, 2, 1, correlated=True, x0=np.ones(3), P0_diffuse=1e3 * np.eye(3), y_offset=[1, 2])
    u = rng.standard_normal((50, 1))
    y = np.where(rng.random((50, 2)) < 0.3, np.nan, draw(model, 50, rng, u))

    def results():
        smoothed, forecast = cj.rts_smoother(model, y, u), cj.forecast(model, y, 2, u=u, u_future=u[:2])
        found = cj.kalman_filter(model, y, u), smoothed.mean, smoothed.lag_cov, smoothed.y_mean, smoothed.y_cov
        return ravel_pytree((found, forecast))[0]

    def lost(*_):
        raise NotFinite

    expected = results()
    monkeypatch.setattr(stream, "through_passes", lost)
    np.testing.assert_allclose(results(), expected, rtol=1e-9, atol=1e-9)


@pytest.mark.slow
def test_a_rise_from_a_known_start_is_no_swing():
    extremes, variances = swing.no_extremes(1), np.array([[1e-20], [1.0], [3.0], [1.0]])
    for variance in variances:
        extremes = swing.extremes_after(extremes, variance, 1 / variance, True, True)
    np.testing.assert_allclose(extremes[:, 0], [3, 3, 1])
    y = np.array([[0.0], [1], [np.nan], [3], [1]])
    bend = jax.jit(jax.hessian(lambda Q: cj.loglik(cj.Model(1, 1, Q, 1e-14, P0=0), y)))(1.0)
    np.testing.assert_allclose(bend, 3 / 2 - (1 + 4 / 2 + 4))  # of three independent steps
