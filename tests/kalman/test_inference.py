"""The filter and the smoother against the dense joint Gaussian and statsmodels, by every route.

Nearly all share one shape, 3 states, 2 outputs and 2 inputs, since compiling is most of the time.
"""

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st
from reference import as_numpy, dense_posterior, draw, random_model
from statsmodels.tsa.statespace.kalman_smoother import KalmanSmoother

import canonjax as cj

pytestmark = pytest.mark.usefixtures("without_roots")

STARTS = ["steady", "given", "diffuse"]


def close(found, expected, tol=1e-9):
    np.testing.assert_allclose(found, expected, rtol=tol, atol=tol)


def example(seed, start="steady", gaps=0.0, N=14, correlated=True, **changes):
    rng = np.random.default_rng(seed)
    wide = rng.standard_normal((3, 3))
    first = {
        "steady": {},
        "given": {"P0": wide.T @ wide},
        "diffuse": {"P0": 0 * wide, "P0_diffuse": 50 * wide @ wide.T},
    }
    extras = {"x0": rng.standard_normal(3), "y_offset": [3, -1], "u_offset": [0.5, 1], "delay": [0, 2]}
    model = random_model(rng, 3, 2, 2, correlated=correlated, **(extras | first[start] | changes))
    u = rng.standard_normal((N, 2))
    y = draw(model, N, rng, u)
    y[rng.random(y.shape) < gaps] = np.nan
    return model, y, u


def check_smoother(result, model, y, u):
    loglik, mean, cov = dense_posterior(model, y, u)
    k = np.arange(len(y))
    close(result.loglik, loglik)
    close(result.mean, mean[k])
    close(result.cov, cov[k, :, k])
    close(result.lag_cov, cov[k[1:], :, k[:-1]])


def check_filter(result, model, y, u):
    s = as_numpy(model)
    for k in range(len(y)):
        loglik, mean, cov = dense_posterior(model, y, u, k + 1)
        close(result.mean[k], mean[k])
        close(result.cov[k], cov[k, :, k])
        if k + 1 < len(y):
            close(result.predicted_mean[k + 1], mean[k + 1])
            close(result.predicted_cov[k + 1], cov[k + 1, :, k + 1])
    close(result.loglik, loglik)
    close(result.predicted_mean[0], s.x0)
    close(result.innovations, y - result.predicted_mean @ s.H.T - inputs_of(model, u) @ s.D.T - s.y_offset)


def inputs_of(model, u):
    late = [np.r_[np.zeros(lag), u[:, j] - float(model.u_offset[j])][: len(u)] for j, lag in enumerate(model.delay)]
    return np.stack(late, axis=1)


def dense_outputs(model, y, u):
    """Each output's mean and covariance, from a model that keeps the last output as a state."""
    s, (m, n) = as_numpy(model), model.H.shape
    P0 = (np.asarray(cj.steady_state(model).P) if s.P0 is None else s.P0) + s.P0_diffuse
    wider = model.replace(
        F=np.block([[s.F, np.zeros((n, m))], [s.H, np.zeros((m, m))]]), H=np.c_[s.H, np.zeros((m, m))],
        Q=np.block([[s.Q, s.S], [s.S.T, s.R]]), S=np.r_[s.S, s.R], B=np.r_[s.B, s.D], x0=np.r_[s.x0, np.zeros(m)],
        P0=scipy.linalg.block_diag(P0, np.zeros((m, m))), P0_diffuse=None,
    )  # fmt: skip
    _, mean, cov = dense_posterior(wider, y, u)
    k = np.arange(1, len(y) + 1)
    return mean[k, n:] + s.y_offset, cov[k, n:, k, n:]


def by_statsmodels(model, y, u):
    s, drive = as_numpy(model), inputs_of(model, u)
    peer = KalmanSmoother(2, 3, tolerance=0)
    peer.bind(np.ascontiguousarray(y))
    peer["design"], peer["obs_cov"], peer["transition"], peer["state_cov"] = s.H, s.R, s.F, s.Q
    peer["selection"], peer["state_intercept"] = np.eye(3), s.B @ drive.T
    peer["obs_intercept"] = s.D @ drive.T + s.y_offset[:, None]
    P0 = scipy.linalg.solve_discrete_are(s.F.T, s.H.T, s.Q, s.R) if s.P0 is None else s.P0
    peer.initialize_known(s.x0, P0 + s.P0_diffuse)
    return peer.smooth()


def check_against_statsmodels(model, y, u, tol=1e-9, **options):
    peer = by_statsmodels(model, y, u)
    filtered, smoothed = cj.kalman_filter(model, y, u, **options), cj.rts_smoother(model, y, u, **options)
    close([cj.loglik(model, y, u, **options), filtered.loglik, smoothed.loglik], [peer.llf] * 3, tol)
    close(filtered.mean, peer.filtered_state.T, tol)
    close(filtered.cov, peer.filtered_state_cov.T, tol)
    close(filtered.predicted_mean, peer.predicted_state.T[:-1], tol)
    close(filtered.predicted_cov, peer.predicted_state_cov.T[:-1], tol)
    close(smoothed.mean, peer.smoothed_state.T, tol)
    close(smoothed.cov, peer.smoothed_state_cov.T, tol)
    close(smoothed.lag_cov, peer.smoothed_state_autocov.transpose(2, 0, 1)[:-1], tol)


@given(
    st.integers(0, 10**6),
    st.sampled_from(STARTS),
    st.sampled_from([0, 0.3, 0.8]),
    st.integers(1, 12),
    st.sampled_from([0.5, 1.0, 1.2]),
)
def test_dense_gaussian(seed, start, gaps, N, radius):
    model, y, u = example(seed, start, gaps, N, radius=radius)
    smoothed = cj.rts_smoother(model, y, u)
    check_filter(cj.kalman_filter(model, y, u), model, y, u)
    check_smoother(smoothed, model, y, u)
    mean, cov = dense_outputs(model, y, u)
    close(smoothed.y_mean, mean)
    close(smoothed.y_cov, cov)


@pytest.mark.parametrize("start", STARTS)
@pytest.mark.parametrize("gaps", ["none", "scattered", "rows", "block", "slow channel", "first", "rare"])
def test_statsmodels(start, gaps):
    model, y, u = example(1, start, 0.1 * (gaps == "scattered"), 2500 + 3000 * (gaps in ("rare", "block")), False)
    rows = {"rows": slice(3, None, 7), "block": slice(2200, 2500), "first": slice(150), "rare": [2300, -1]}
    y[rows.get(gaps, [])] = np.nan
    y[(np.arange(len(y)) % 10 > 0) & (gaps == "slow channel"), 1] = np.nan
    check_against_statsmodels(model, y, u)


def test_gaps_are_filled_across_pieces():
    model, y, u = example(2, "diffuse", N=3000)
    y[[5, 125, 126, 127, 2990], 0] = np.nan
    smoothed = cj.rts_smoother(model, y, u)
    mean, cov = dense_outputs(model, y[:190], u[:190])
    close(smoothed.y_mean[:130], mean[:130])
    close(smoothed.y_cov[:130], cov[:130])
    assert np.array_equal(smoothed.y_std > 0, np.isnan(y))
    close(smoothed.y_mean[~np.isnan(y)], y[~np.isnan(y)])


TREND = {"F": [[1, 1, 0], [0, 1, 0], [0, 0, 0.5]], "H": [[1, 0, 1], [0.3, 1, -1]], "B": np.zeros((3, 2))}
HARD = {
    "no R": {"R": np.zeros((2, 2))},
    "no Q": {"Q": np.zeros((3, 3))},
    "no Q, unstable": {"Q": np.zeros((3, 3)), "radius": 1.01},
    "fixed trend": TREND | {"Q": np.diag([0, 0, 1.0])},
    "slow": TREND | {"Q": np.diag([1e-4, 1e-9, 1.0])},
    "hidden walk": {"F": np.diag([1, 0.5, 0.2]), "H": [[0, 1, 1], [0, 1, -1]]},
}


@pytest.mark.parametrize("gaps", [0, 0.1])
@pytest.mark.parametrize("case", HARD)
def test_singular_noise_and_slow_modes(case, gaps):
    start = {"P0": np.zeros((3, 3)), "P0_diffuse": 20 * np.eye(3)} if case != "hidden walk" else {"P0": np.eye(3)}
    model, y, u = example(3, "steady", gaps, 500 if "unstable" in case else 1500, False, **HARD[case], **start)
    check_against_statsmodels(model, y, u)


@pytest.mark.parametrize("N", [100, 400])
def test_a_very_wide_prior_gives_least_squares(N):
    """Without process noise the filter is a regression on the first state, here at a level of 1e6 and 1e20 wide."""
    F, H = np.array([[1, 1, 0], [0, 1, 0], [0, 0, -1.0]]), np.array([[1, 0, 1], [1, 0, 1.0]])
    zeros = np.zeros((3, 3))
    model = cj.Model(F, H, zeros, 1e-4 * np.eye(2), B=zeros[:, :2], P0=zeros, P0_diffuse=1e16 * np.eye(3))
    powers, u = np.array([np.linalg.matrix_power(F, k) for k in range(N)]), np.zeros((N, 2))
    y = H @ powers @ [1e6, 30, -5] + 1e-2 * np.random.default_rng(0).standard_normal((N, 2))
    filtered, smoothed = cj.kalman_filter(model, y, u), cj.rts_smoother(model, y, u)
    close(filtered.cov[0] / 1e16, [[0.5, 0, -0.5], [0, 1, 0], [-0.5, 0, 0.5]], 1e-6)
    for k in (2, 3, 20, N - 1):
        design = (H @ powers[: k + 1]).reshape(-1, 3)
        first, squares = np.linalg.lstsq(design, y[: k + 1].ravel())[:2]
        cov = 1e-4 * np.linalg.inv(design.T @ design)
        close(filtered.mean[k] - powers[k] @ first, 0, 1e-6)
        np.testing.assert_allclose(np.diag(filtered.cov[k]), np.diag(powers[k] @ cov @ powers[k].T), rtol=1e-7)
    close(smoothed.mean - powers @ first, 0, 1e-6)
    np.testing.assert_allclose(smoothed.std[0] ** 2, np.diag(cov), rtol=1e-6)
    cost = 2 * N * np.log(2e-4 * np.pi) + squares[0] / 1e-4 + first @ first / 1e16 - np.linalg.slogdet(cov / 1e16)[1]
    close(smoothed.loglik, -cost / 2, 1e-8)


@pytest.mark.parametrize("start", STARTS)
def test_units_do_not_matter(start):
    model, y, u = example(4, start, N=700)
    y[650:660, 0] = np.nan
    s, states, outputs = as_numpy(model), np.array([[1e6], [1], [1e-6]]), np.array([[1e-6], [1e6]])
    scaled = model.replace(
        F=states * s.F / states.T, H=outputs * s.H / states.T, B=states * s.B, D=outputs * s.D, x0=states[:, 0] * s.x0,
        Q=states * s.Q * states.T, R=outputs * s.R * outputs.T, S=states * s.S * outputs.T,
        P0=None if s.P0 is None else states * s.P0 * states.T, P0_diffuse=states * s.P0_diffuse * states.T,
        y_offset=outputs[:, 0] * s.y_offset,
    )  # fmt: skip
    for call in (cj.kalman_filter, cj.rts_smoother):
        plain, found = call(model, y, u), call(scaled, y * outputs.T, u)
        close(found.loglik, plain.loglik - 10 * np.log(1e6))
        close(found.mean / states.T, plain.mean)
        close(found.cov / states / states.T, plain.cov)


def test_several_records():
    model, y, u = example(5, "given", 0.1, 900)
    cuts = np.cumsum([1, 3, 300, *range(5, 25)])
    ys, us = np.split(y, cuts), np.split(u, cuts)
    for y_given, u_given in ((ys, us), (y[:400].reshape(20, 20, 2)[:3], u[:60].reshape(3, 20, 2))):
        together = cj.rts_smoother(model, y_given, u_given)
        alone = [cj.rts_smoother(model, *record) for record in zip(y_given, u_given, strict=True)]
        close(together.loglik, sum(one.loglik for one in alone))
        for i, one in enumerate(alone):
            for name in ("mean", "cov", "lag_cov"):
                close(getattr(together, name)[i], getattr(one, name))
        assert len(together.to_frame(states=True).loc[2]) == len(y_given[2])


def test_many_complete_records():
    model, y, u = example(5, "given", N=600)
    ys, us = y.reshape(20, 30, 2), u.reshape(20, 30, 2)
    close(cj.loglik(model, ys, us), sum(dense_posterior(model, *record)[0] for record in zip(ys, us, strict=True)))


@pytest.mark.parametrize("case", [{}, HARD["no R"], HARD["no Q, unstable"], HARD["fixed trend"]])
def test_parallel_in_time(case):
    model, y, u = example(6, "given", 0.2, 15, correlated=not case, **case)
    check_filter(cj.kalman_filter(model, y, u, parallel=True), model, y, u)
    check_smoother(cj.rts_smoother(model, y, u, parallel=True), model, y, u)


def test_jit_and_vmap():
    cases = [example(seed, "diffuse", 0.2, 6) for seed in (7, 8)]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *cases)
    results = jax.jit(jax.vmap(lambda *case: (cj.kalman_filter(*case), cj.rts_smoother(*case))))(*stacked)
    for i, case in enumerate(cases):
        filtered, smoothed = jax.tree.map(lambda leaf, i=i: np.asarray(leaf)[i], results)
        check_filter(filtered, *case)
        check_smoother(smoothed, *case)


@pytest.mark.slow
def test_grad_matches_differences():
    model, y, u = example(9, P0_diffuse=5 * np.eye(3))
    other = example(10, P0_diffuse=np.diag([1.0, 2, 3]))[0]
    slope = jax.jit(jax.grad(cj.loglik))
    for record in (y, np.where(np.arange(14)[:, None] == 3, np.nan, y)):
        moved = (jax.tree.map(lambda a, b, h=h: np.asarray(a) + h * np.asarray(b), model, other) for h in (1e-6, -1e-6))
        ahead, behind = (dense_posterior(varied, record, u)[0] for varied in moved)
        along = sum(map(np.vdot, jax.tree.leaves(slope(model, record, u)), jax.tree.leaves(other), strict=True))
        close(along, (ahead - behind) / 2e-6, 1e-6)


@pytest.mark.parametrize("start", STARTS)
def test_forecast_continues_the_record(start):
    model, y, u = example(11, start, 0.2)
    y[9:] = np.nan
    mean, cov = dense_outputs(model, y, u)
    found = cj.forecast(model, y[:9], 5, u=u[:9], u_future=u[9:])
    close(found.mean, mean[9:])
    close(found.cov, cov[9:])
    close(found.interval(0.9).upper, mean[9:] + 1.6448536269514722 * np.sqrt(np.diagonal(cov[9:], 0, 1, 2)))
    late = model.replace(delay=5)
    close(cj.forecast(late, y[:9], 5, u=u[:9]).mean, dense_outputs(late, y, u)[0][9:])


def test_frames_keep_names_and_times():
    model, y, u = example(12)
    times = pd.date_range("2020-01-01", periods=14, freq="h")
    y, u = pd.DataFrame(y, times, ["level", "flow"]), pd.DataFrame(u, times, ["pump", "valve"])
    smoothed = cj.rts_smoother(model, y.drop(times[4]), u)
    frame = jax.tree.map(lambda leaf: leaf, smoothed).to_frame()
    assert list(frame)[:5] == ["level", "level_std", "level_lower", "level_upper", "flow"]
    assert list(frame.index[frame.flow_std > 0]) == [times[4]]
    ahead = cj.forecast(model, y[:9], 5, u=u[:9], u_future=u[9:][["valve", "pump"]]).to_frame()
    assert ahead.index.equals(times[9:])
    close(ahead[["level", "flow"]], cj.forecast(model, y.values[:9], 5, u=u.values[:9], u_future=u.values[9:]).mean)


def test_bad_input_is_named():
    model, y, u = example(13, correlated=False)
    twins = model.replace(H=[[1, 0.3, 2]] * 2, R=np.ones((2, 2)))
    hidden = model.replace(F=np.diag([1.5, 0.5, 0.2]), H=[[0, 1, 1], [0, 1, -1]])
    for message, call in [
        ("u is missing", lambda: cj.loglik(model, y)),
        ("no inputs", lambda: cj.loglik(cj.Model(0.5, 1, 1, 1), y[:, 0], u)),
        ("u has 1 channels", lambda: cj.loglik(model, y, u[:, 0])),
        ("transposed", lambda: cj.loglik(model, y.T, u.T)),
        ("y is inf", lambda: cj.kalman_filter(model, y * np.inf, u)),
        ("Sigma_e is singular", lambda: cj.loglik(twins, y, u)),
        ("Sigma_e is singular", lambda: cj.rts_smoother(twins.replace(P0=np.eye(3)), y, u)),
        ("not detectable", lambda: cj.loglik(hidden, y, u)),
        ("not detectable", lambda: cj.loglik(hidden.replace(P0=np.eye(3)), *np.zeros((2, 1000, 2)))),
        ("u_future is missing", lambda: cj.forecast(model, y, 3, u=u)),
        ("u_future has 14 rows", lambda: cj.forecast(model, y, 3, u=u, u_future=u)),
        ("steps must be", lambda: cj.forecast(model, y, 0, u=u)),
        ("level must be", lambda: cj.kalman_filter(model, y, u).interval(95)),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.slow
def test_many_outputs():
    rng = np.random.default_rng(14)
    model = random_model(rng, 2, 16, R=np.diag(rng.uniform(0.1, 2, 16)))
    y = draw(model, 8, rng)
    y[rng.random(y.shape) < 0.3] = y[3] = np.nan
    check_smoother(cj.rts_smoother(model, y), model, y, None)
    close(cj.loglik(model, np.stack([y] * 8)), 8 * dense_posterior(model, y)[0])


@pytest.mark.parametrize("name", ["P0", "P0_diffuse"])
def test_a_very_wide_prior_on_an_undetermined_first_state(name):
    model, y, u = example(15, N=1, correlated=False, **({"P0": np.eye(3)} | {name: 1e20 * np.eye(3)}))
    H = np.asarray(model.H)
    close(cj.loglik(model, y, u), -np.linalg.slogdet(2e20 * np.pi * H @ H.T)[1] / 2)
    close(cj.rts_smoother(model, y, u).cov[0] / 1e20, np.eye(3) - np.linalg.pinv(H) @ H)
