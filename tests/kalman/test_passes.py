"""The compiled passes over long records, against statsmodels: settling, pieces and large systems."""

import copy
import dataclasses
import os
import subprocess
import sys
import tracemalloc

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import as_numpy, draw, random_model, riccati
from statsmodels.tsa.statespace.kalman_smoother import KalmanSmoother

import canonjax as cj
from canonjax.compiling import plain_products
from canonjax.kalman import relay, stream
from canonjax.kalman.inversion import invert_in_blocks
from canonjax.kalman.observed import parts_of
from canonjax.kalman.pieces import solution_by_pieces
from canonjax.kalman.prior import known_start
from canonjax.kalman.segment import Segment, filtered
from canonjax.kalman.settled import SETTLED
from canonjax.kalman.system import System
from canonjax.parallel import cores, split


def close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-9)


def by_statsmodels(model, y):
    s, (m, n) = as_numpy(model), model.H.shape
    peer = KalmanSmoother(m, n, tolerance=0)
    peer.bind(np.ascontiguousarray(y))
    peer["design"], peer["obs_cov"], peer["transition"], peer["state_cov"] = s.H, s.R, s.F, s.Q
    peer["selection"] = np.eye(n)
    peer.initialize_known(s.x0, (riccati(model) if s.P0 is None else s.P0) + s.P0_diffuse)
    return peer.smooth()


def diffuse(rng, n, m, width=50, **changes):
    root = rng.standard_normal((n, n))
    return random_model(rng, n, m, **({"P0": np.eye(n), "P0_diffuse": width * root @ root.T / n} | changes))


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


@pytest.mark.slow
@pytest.mark.parametrize(("n", "m", "N"), [(41, 3, 900), (2, 140, 1000), (130, 2, 60)])
def test_large_systems(n, m, N):
    """Products in bands, many independent outputs, and a system too large for one kernel. The gaps fill the slots."""
    rng = np.random.default_rng(n)
    model = diffuse(rng, n, m, radius=0.5, R=np.diag(rng.uniform(0.5, 2, m)))
    y = draw(model, N, rng)
    y[N // 2 :][rng.random(y[N // 2 :].shape) < 0.3] = np.nan
    smoothed = check(model, y)[1]
    if m > n:  # the noises are independent, so a gap holds what the state says
        H, missing = np.asarray(model.H), np.isnan(y)
        close(smoothed.y_mean, np.where(missing, smoothed.mean @ H.T, y))
        close(smoothed.y_std**2, missing * ((H @ smoothed.cov * H).sum(-1) + np.diag(model.R)))


def test_the_matmul_precision_that_dynamax_sets_does_not_reach_a_pass():
    system = System.of(random_model(np.random.default_rng(0), 40, 2, P0=np.eye(40)))
    data = Segment(np.zeros((9, 2)), np.zeros((9, 0)), np.ones((9, 2), bool), 8)
    with jax.default_matmul_precision("float32"):
        usual, plain = (
            str(jax.make_jaxpr(jit(jax.numpy.matmul))(np.eye(40), np.eye(40))) for jit in (jax.jit, plain_products)
        )
        traced = str(jax.make_jaxpr(lambda system: solution_by_pieces(system, data, filtered).loglik)(system))
    assert "HIGHEST" in usual and "dot_general" in traced and "HIGHEST" not in plain + traced


KERNELS = """
import numpy as np, canonjax as cj
rng = np.random.default_rng(0)
model = cj.Model(0.5 * np.eye(6), rng.standard_normal((3, 6)), np.eye(6), np.eye(3), P0_diffuse=np.eye(6))
cj.rts_smoother(model, np.where(rng.random((5000, 3)) < 0.1, np.nan, 1.0))
"""


@pytest.mark.skipif(cores() < 2, reason="XLA splits no kernel on one core")
def test_a_pass_stays_one_kernel_on_several_cores():
    """Split up it gives the same result, several times slower. Only XLA's log shows it."""
    logging = {"TF_CPP_MIN_LOG_LEVEL": "0", "TF_CPP_VMODULE": "thunk_emitter=3", "JAX_PLATFORMS": "cpu"}
    log = subprocess.run([sys.executable, "-c", KERNELS], env=os.environ | logging, capture_output=True, text=True)
    assert log.returncode == 0 and "thunk_emitter" in log.stderr
    assert "as a call thunk" not in log.stderr


@pytest.fixture
def three_legs(monkeypatch):
    """Every record runs as three legs. Gives a list of the verdicts on their guesses."""
    verdicts = []
    monkeypatch.setattr(stream, "legs_of", lambda y, *_: (split(range(len(y)), len(y), 3), len(y) // 15))
    monkeypatch.setattr(stream, "agree", lambda *pair: verdicts.append(relay.agree(*pair)) or verdicts[-1])
    return verdicts


@pytest.mark.parametrize("gaps", [0, 0.2])
def test_legs_of_a_filter_that_forgets_run_once(three_legs, gaps):
    rng = np.random.default_rng(6)
    model, y = diffuse(rng, 2, 1, radius=0.6), rng.standard_normal((15_000, 1))
    y[rng.random(y.shape) < gaps] = np.nan
    smoothed = check(model, y)[1]
    close(smoothed.y_mean, np.where(np.isnan(y), smoothed.mean @ np.asarray(model.H).T, y))
    assert len(three_legs) == 12 and all(three_legs)


@given(st.integers(0, 10**6), st.floats(0.3, 1.0), st.sampled_from([1, 1e-3, 1e-8, 0]), st.integers(0, 1300))
def test_legs_join_exactly_however_slowly_the_filter_forgets(three_legs, seed, radius, noise, blind):
    rng = np.random.default_rng(seed)
    model = diffuse(rng, 2, 1, F=radius * np.array([[0.6, 0.8], [-0.8, 0.6]]), Q=noise * np.eye(2))
    y = draw(model.replace(x0=[5, -3]), 1500, rng)
    y[rng.integers(2) * blind // 2 : blind] = np.nan
    check(model, y)


def test_a_run_up_far_from_the_first_state_costs_the_likelihood_no_digits(three_legs):
    model = cj.Model([[1, 1], [0, 1]], [[1, 0]], np.eye(2), 1, P0=np.eye(2))
    y = np.array(cj.simulate(model, 3000, key=jax.random.key(0)).y)
    y[::10] = np.nan
    y[100:] += 1e3 * np.arange(2900)[:, None]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stream, "legs_of", lambda y, *_: ([range(len(y))], 0))
        whole = cj.loglik(model, y)
    assert cj.loglik(model, y) == pytest.approx(whole, abs=1e-6)
    assert three_legs == [True, True]


def test_a_fault_in_a_later_leg_is_raised(three_legs):
    y = np.zeros((3000, 1))
    y[1200:2900] = np.nan
    with pytest.raises(ValueError, match="too long a gap"):
        cj.loglik(cj.Model(3.0, 1.0, 1.0, 1.0), y)


def test_only_much_work_is_shared_among_the_cores(monkeypatch):
    monkeypatch.setattr(relay, "free_threads", lambda: 4)
    y, start = np.zeros((4000, 10)), known_start(System.of(diffuse(np.random.default_rng(0), 50, 10)))
    assert relay.legs_of(y, start, lambda _: np.eye(50))[0] == [range(4000)]
    y[:, 0] = np.nan
    assert relay.legs_of(y, start, lambda _: np.eye(50))[0] == [range(k, k + 1000) for k in range(0, 4000, 1000)]


@pytest.mark.parametrize(("noise", "legs"), [(1e-2, 3), (1e-5, 2), (1e-7, 1), (0, 1)])
def test_a_run_up_is_as_long_as_the_filter_remembers(monkeypatch, noise, legs):
    """A random walk is forgotten in about 32 / sqrt(noise) samples. No leg is tried that would have to run again."""
    verdicts, y = [], np.random.default_rng(0).standard_normal((40_000, 1))
    monkeypatch.setattr(relay, "_LEAST_WORK", 1)
    monkeypatch.setattr(relay, "free_threads", lambda: 3)
    monkeypatch.setattr(stream, "agree", lambda *pair: verdicts.append(relay.agree(*pair)) or verdicts[-1])
    y[::10], model = np.nan, cj.Model(1, 1, noise, 1, P0=1)
    close(cj.rts_smoother(model, y).mean, by_statsmodels(model, y).smoothed_state.T)
    assert verdicts == [True] * 2 * (legs - 1)


def test_a_slow_mode_is_not_taken_for_settled():
    """P changes by under 1e-12 a sample here, and has 1e-7 to go."""
    model = cj.Model(np.diag([1, 0.5]), [1, 1], np.diag([1e-11, 1]), 1)
    P = riccati(model)
    P[0, 0] *= 1 + 1e-7
    model, y = model.replace(P0=P), np.random.default_rng(0).standard_normal((20_000, 1))
    expected = by_statsmodels(model, y).predicted_state_cov[0, 0, :-1]
    assert abs(expected[-1] / expected[0] - 1) > 3e-9
    np.testing.assert_allclose(cj.kalman_filter(model, y).predicted_cov[:, 0, 0], expected, rtol=1e-10)


def settles(model, N):
    start = known_start(parts_of(model).system)
    return stream.through_passes(start, np.zeros((N, 1)), np.zeros((N, 0)), None, None).run == SETTLED


def skewed(model, condition, rng):
    """In another basis, from P0 = I."""
    left, right = (np.linalg.qr(rng.standard_normal((5, 5)))[0] for _ in range(2))
    s, T = as_numpy(model), left * np.geomspace(1, condition, 5) @ right
    inverse = np.linalg.inv(T)
    return cj.Model(T @ s.F @ inverse, s.H @ inverse, T @ s.Q @ T.T, s.R, P0=T @ T.T)


@pytest.mark.parametrize("units", [1, 1e6])
@pytest.mark.parametrize("innovations", [False, True])
def test_the_gain_settles(units, innovations):
    """Also where P itself tends to zero, and whatever the states' units."""
    F, H, K = np.array([[0.9, 0.3 * units], [0, 0.7]]), [1 / units, 1], np.array([[0.5 * units], [0.1]])
    noise = {"Q": K @ K.T, "S": K} if innovations else {"Q": np.diag([units**2, 1])}
    assert settles(cj.Model(F, H, R=1, P0=np.diag([units**2, 1]), **noise), 100)


@given(st.integers(0, 10**6))
def test_the_gain_settles_where_states_are_past_outputs(seed):
    """An ARMA model, in any units: those states' variances are zero but for rounding."""
    rng = np.random.default_rng(seed)
    F, units = np.eye(5, k=-1), 10.0 ** rng.uniform(-4, 4, 5)
    F[0], F[4] = rng.uniform(-0.5, 0.5, 5), 0
    shock = units * [1, 0, 0, 0, 1]
    model = cj.Model(units[:, None] * F / units, np.eye(5)[0] / units, np.outer(shock, shock), 0, P0=np.diag(units**2))
    y = draw(model, 100, rng)
    assert settles(model, 100)
    close(cj.kalman_filter(model, y).mean / units, by_statsmodels(model, y).filtered_state.T / units)


@pytest.mark.parametrize("seed", range(4))
def test_the_gain_settles_where_rounding_keeps_it_moving(seed):
    rng = np.random.default_rng(seed)
    model, y = random_model(rng, 5, 1, radius=0.7, P0=np.eye(5)), rng.standard_normal((600, 1))
    assert settles(skewed(model, 1000, rng), 600)
    np.testing.assert_allclose(cj.loglik(skewed(model, 1000, rng), y), by_statsmodels(model, y).llf, rtol=1e-8)


@pytest.mark.parametrize("seed", range(4))
def test_an_ill_conditioned_basis_keeps_its_digits(seed):
    rng = np.random.default_rng(seed)
    model, y = random_model(rng, 5, 2, P0=np.eye(5)), rng.standard_normal((100, 2))
    close(cj.loglik(skewed(model, 500, rng), y), by_statsmodels(model, y).llf)


@given(st.integers(0, 10**6), st.sampled_from([9, 16, 35]), st.sampled_from([1, 1e4, 1e8]))
def test_an_inverse_in_blocks_is_as_good_as_the_condition_allows(seed, size, condition):
    rng = np.random.default_rng(seed)
    axes, units = np.linalg.qr(rng.standard_normal((size, size)))[0], 2.0 ** rng.integers(-200, 200, size)
    values, scale = np.geomspace(1, condition, size), np.outer(units, units)
    matrix = axes * values @ axes.T
    inverse, logdet = jax.jit(invert_in_blocks)((matrix + matrix.T) / 2 * scale)
    np.testing.assert_allclose(inverse * scale, axes / values @ axes.T, rtol=0, atol=1e-14 * condition)
    np.testing.assert_allclose(logdet, np.log(values * units**2).sum(), rtol=1e-14, atol=1e-12 + 1e-15 * condition)
    assert np.isnan(jax.jit(invert_in_blocks)(matrix - 1.5 * np.eye(size))[1])


def test_a_steady_filter_stores_one_covariance():
    rng = np.random.default_rng(1)
    filtered = check(random_model(rng, 2, 1), rng.standard_normal((9000, 1)))[0]
    assert filtered.cov.strides[0] == filtered.predicted_cov.strides[0] == 0


def test_known_numbers_inside_jit():
    rng = np.random.default_rng(2)
    model, y = random_model(rng, 2, 1, P0=np.eye(2)), rng.standard_normal((50, 1))
    close(jax.jit(lambda weight: weight * cj.loglik(model, y))(2.0), 2 * by_statsmodels(model, y).llf)


@pytest.mark.parametrize("blind", [0, 4093, 4095, 4096, 4200, 4999])
def test_a_doubt_across_pieces(blind):
    """Nothing is measured at first, and the states neither fade nor get noise, so the doubt stays apart till then."""
    rng = np.random.default_rng(blind)
    model = diffuse(rng, 2, 1, F=[[0.6, 0.8], [-0.8, 0.6]], Q=np.zeros((2, 2)))
    y = draw(model.replace(x0=[5, -3]), 5000, rng)
    y[:blind] = np.nan
    smoothed, H = check(model, y)[1], np.asarray(model.H)
    close(smoothed.y_mean[:blind], smoothed.mean[:blind] @ H.T)
    close(smoothed.y_cov[:blind], H @ smoothed.cov[:blind] @ H.T + np.asarray(model.R))


@pytest.mark.slow
def test_a_very_wide_prior_is_resolved_after_a_gap():
    """Against least squares, where a plain filter has no digit left."""
    F, H, zeros = np.array([[0.6, 0.8], [-0.8, 0.6]]), np.array([[1.0, 0]]), np.zeros((2, 2))
    powers = np.array([np.linalg.matrix_power(F, k) for k in range(100)])
    y = H @ powers @ [1e3, -20] + 1e-3 * np.random.default_rng(0).standard_normal((100, 1))
    y[:40] = np.nan
    smoothed = cj.rts_smoother(cj.Model(F, H, zeros, 1e-6, P0=zeros, P0_diffuse=1e14 * np.eye(2)), y)
    design = (H @ powers)[40:, 0]
    close(smoothed.mean, powers @ np.linalg.lstsq(design, y[40:, 0])[0])
    close(smoothed.cov / 1e-6, powers @ np.linalg.inv(design.T @ design) @ powers.mT)


@pytest.mark.slow
@pytest.mark.parametrize(("call", "other"), [(cj.kalman_filter, "predicted_cov"), (cj.rts_smoother, "lag_cov")])
def test_settled_covariances_are_copied_only_when_read(call, other):
    rng = np.random.default_rng(3)
    model, y = diffuse(rng, 41, 3, radius=0.5), rng.standard_normal((3000, 3))
    y[1500] = np.nan
    call(model, y)
    tracemalloc.start()
    result = call(model, y)
    std, held = result.std, tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < result.cov.nbytes / 4
    np.testing.assert_array_equal(std, np.sqrt(np.diagonal(result.cov, 0, 1, 2)))
    assert result.cov is result.cov and type(getattr(result, other)) is np.ndarray


@pytest.mark.parametrize("call", [cj.kalman_filter, cj.rts_smoother])
@pytest.mark.parametrize("passed_on", [jax.jit(lambda result: result), dataclasses.replace, copy.deepcopy])
def test_a_result_is_whole_wherever_it_goes(call, passed_on):
    rng = np.random.default_rng(4)
    model, y = random_model(rng, 2, 1, P0=np.eye(2)), rng.standard_normal((5000, 1))
    found, expected = passed_on(call(model, y)), call(model, y[None])
    for mine, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(np.squeeze(mine), np.squeeze(theirs))


def test_a_model_of_numpy_arrays_may_change_between_calls():
    rng = np.random.default_rng(5)
    model, y = jax.tree.map(np.array, random_model(rng, 2, 1, P0=np.eye(2))), rng.standard_normal((50, 1))
    cj.loglik(model, y)
    model.R[:] = 7
    close(cj.loglik(model, y), by_statsmodels(model, y).llf)
