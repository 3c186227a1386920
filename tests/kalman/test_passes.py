"""The compiled passes over long records, against statsmodels: settling, pieces and large systems."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import as_numpy, draw, random_model, riccati
from statsmodels.tsa.statespace.kalman_smoother import KalmanSmoother

import canonjax as cj
from canonjax.kalman.forward_pass import forward_pass
from canonjax.kalman.observed import parts_of
from canonjax.kalman.prior import known_start
from canonjax.kalman.settled import SETTLED


def close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-9)


def by_statsmodels(model, y):
    s, (m, n) = as_numpy(model), model.H.shape
    peer = KalmanSmoother(m, n, tolerance=0)
    peer.bind(np.ascontiguousarray(y))
    peer["design"], peer["obs_cov"], peer["transition"], peer["state_cov"] = s.H, s.R, s.F, s.Q
    peer["selection"] = np.eye(n)
    peer.initialize_known(s.x0, riccati(model) if s.P0 is None else s.P0)
    return peer.smooth()


def check(model, y):
    peer, filtered, smoothed = by_statsmodels(model, y), cj.kalman_filter(model, y), cj.rts_smoother(model, y)
    close([cj.loglik(model, y), filtered.loglik, smoothed.loglik], [peer.llf] * 3)
    close(filtered.mean, peer.filtered_state.T)
    close(filtered.cov, peer.filtered_state_cov.T)
    close(filtered.predicted_cov, peer.predicted_state_cov.T[:-1])
    close(filtered.innovations, y - peer.forecasts.T)
    close(smoothed.mean, peer.smoothed_state.T)
    close(smoothed.cov, peer.smoothed_state_cov.T)
    close(smoothed.lag_cov, peer.smoothed_state_autocov.transpose(2, 0, 1)[:-1])
    return filtered, smoothed


@given(
    st.integers(0, 10**6),
    st.sampled_from([129, 4095, 4096, 4097, 8200]),
    st.lists(st.sampled_from([0, 1, 40, 41, 100, 4094, 4095, 4096, 4097, 4130, -30, -2, -1]), max_size=4),
    st.sampled_from([None, np.eye(2)]),
)
def test_gaps_anywhere_among_the_pieces(seed, N, gaps, P0):
    rng = np.random.default_rng(seed)
    model, y = random_model(rng, 2, 1, P0=P0), rng.standard_normal((N, 1))
    y[np.array(gaps, int) % N] = np.nan
    check(model, y)


@pytest.mark.parametrize(("n", "m", "N"), [(41, 3, 900), (2, 70, 1000), (130, 2, 60)])
def test_large_systems(n, m, N):
    """Products in bands, many independent outputs, and a system too large for one kernel. The gaps fill the slots."""
    rng = np.random.default_rng(n)
    model = random_model(rng, n, m, radius=0.5, R=np.diag(rng.uniform(0.5, 2, m)), P0=np.eye(n))
    y = draw(model, N, rng)
    y[N // 2 :][rng.random(y[N // 2 :].shape) < 0.3] = np.nan
    smoothed = check(model, y)[1]
    if m > n:  # the noises are independent, so a gap holds what the state says
        H, missing = np.asarray(model.H), np.isnan(y)
        close(smoothed.y_mean, np.where(missing, smoothed.mean @ H.T, y))
        close(smoothed.y_std**2, missing * ((H @ smoothed.cov * H).sum(-1) + np.diag(model.R)))


def test_a_slow_mode_is_not_taken_for_settled():
    """P changes by under 1e-12 a sample here, and has 1e-7 to go."""
    model = cj.Model(np.diag([1, 0.5]), [1, 1], np.diag([1e-11, 1]), 1)
    P = riccati(model)
    P[0, 0] *= 1 + 1e-7
    model, y = model.replace(P0=P), np.random.default_rng(0).standard_normal((20_000, 1))
    expected = by_statsmodels(model, y).predicted_state_cov[0, 0, :-1]
    assert abs(expected[-1] / expected[0] - 1) > 3e-9
    np.testing.assert_allclose(cj.kalman_filter(model, y).predicted_cov[:, 0, 0], expected, rtol=1e-10)


@pytest.mark.parametrize("units", [1, 1e6])
@pytest.mark.parametrize("innovations", [False, True])
def test_the_gain_settles(units, innovations):
    """Also where P itself tends to zero, and whatever the states' units."""
    F, H, K = np.array([[0.9, 0.3 * units], [0, 0.7]]), [1 / units, 1], np.array([[0.5 * units], [0.1]])
    noise = {"Q": K @ K.T, "S": K} if innovations else {"Q": np.diag([units**2, 1])}
    start = known_start(parts_of(cj.Model(F, H, R=1, P0=np.diag([units**2, 1]), **noise)).system)
    progress = forward_pass(start.kind, None)(np.r_[128, start.progress[1:], start.matrices, np.zeros(128)])[0]
    assert progress[1] == SETTLED


@pytest.mark.parametrize("seed", range(4))
def test_an_ill_conditioned_basis_keeps_its_digits(seed):
    rng = np.random.default_rng(seed)
    model, y = random_model(rng, 5, 2, P0=np.eye(5)), rng.standard_normal((100, 2))
    left, right = (np.linalg.qr(rng.standard_normal((5, 5)))[0] for _ in range(2))
    s, T = as_numpy(model), left * np.geomspace(1, 500, 5) @ right
    inverse = np.linalg.inv(T)
    skewed = cj.Model(T @ s.F @ inverse, s.H @ inverse, T @ s.Q @ T.T, s.R, P0=T @ T.T)
    close(cj.loglik(skewed, y), by_statsmodels(model, y).llf)


def test_a_steady_filter_stores_one_covariance():
    rng = np.random.default_rng(1)
    filtered = check(random_model(rng, 2, 1), rng.standard_normal((9000, 1)))[0]
    assert filtered.cov.strides[0] == filtered.predicted_cov.strides[0] == 0


def test_known_numbers_inside_jit():
    rng = np.random.default_rng(2)
    model, y = random_model(rng, 2, 1, P0=np.eye(2)), rng.standard_normal((50, 1))
    close(jax.jit(lambda weight: weight * cj.loglik(model, y))(2.0), 2 * by_statsmodels(model, y).llf)
