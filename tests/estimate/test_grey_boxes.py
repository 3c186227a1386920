"""Fits with known structure, against statsmodels, printed figures and closed forms."""

import warnings

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
import statsmodels.api as sm
from reference import draw

import canonjax as cj

nan = np.nan


def quietly(peer):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return peer.fit(disp=False, maxiter=500)


def test_the_nile_has_the_variances_of_durbin_and_koopman():
    flow = sm.datasets.nile.load_pandas().data["volume"].to_numpy()
    fit = cj.fit(flow, cj.forms.custom(F=1, H=1))
    assert fit.converged
    np.testing.assert_allclose([fit.model.R[0, 0], fit.model.Q[0, 0]], [15099, 1469.1], rtol=1e-3)


@pytest.mark.parametrize("gaps", ["none", "scattered", "block"])
def test_an_arma_reaches_statsmodels(gaps):
    spots = sm.datasets.sunspots.load_pandas().data["SUNACTIVITY"].to_numpy()
    missing = {"none": [], "scattered": np.arange(3, 300, 7), "block": np.arange(100, 160)}[gaps]
    spots = spots - spots.mean()
    spots[missing] = nan
    fit = cj.fit(spots, cj.forms.custom(F=[[nan, 1], [nan, 0]], H=[1, 0], R=0), start="stationary", offset=False)
    peer = quietly(sm.tsa.SARIMAX(spots, order=(2, 0, 1)))
    assert fit.converged and fit.loglik > peer.llf - 1e-4
    assert fit.loglik == pytest.approx(cj.loglik(fit.model, spots), abs=1e-8)
    np.testing.assert_allclose(fit.model.F[:, 0], peer.arparams, atol=2e-3)


@pytest.mark.slow
def test_a_dynamic_factor_model_reaches_statsmodels():
    table = sm.datasets.macrodata.load_pandas().data[["realgdp", "realcons", "realinv", "realdpi"]]
    growth = np.diff(np.log(table.to_numpy()), axis=0)
    growth = (growth - growth.mean(0)) / growth.std(0)
    fit = cj.fit(growth, cj.forms.custom(F=nan, Q=1, R="diagonal"), start="stationary", offset=False)
    assert fit.converged and fit.model.Q[0, 0] == 1
    assert fit.loglik > quietly(sm.tsa.DynamicFactor(growth, k_factors=1, factor_order=1)).llf - 1e-4


@pytest.mark.slow
def test_tied_entries_stay_tied_and_plain_em_agrees():
    form = cj.forms.custom(F=[["a", 0.2], [0, "a"]], H=np.eye(2), Q="scalar", R=[[0.5, 0], [0, nan]])
    truth = cj.Model([[0.7, 0.2], [0, 0.7]], np.eye(2), 2 * np.eye(2), np.diag([0.5, 1]))
    y = draw(truth, 3000, np.random.default_rng(0))
    fit, plain = (cj.fit(y, form, method=method) for method in ("em", "em-plain"))
    assert fit.names == ("a", "y_offset[0]", "y_offset[1]", "Q", "R[1,1]")
    assert (
        fit.model.F[0, 0] == fit.model.F[1, 1] and fit.model.Q[0, 0] == fit.model.Q[1, 1] and fit.model.R[0, 0] == 0.5
    )
    np.testing.assert_allclose(fit.params, [0.7, 0, 0, 2, 1], atol=0.25)
    assert plain.converged and plain.loglik == pytest.approx(fit.loglik, abs=2e-4)


@pytest.mark.slow
def test_a_plant_that_integrates_is_fitted_about_its_resting_input():
    truth = cj.Model(1.0, 1.0, 1e-6, 1e-6, B=0.5, u_offset=3.0)
    rng = np.random.default_rng(0)
    u = 3.3 + rng.standard_normal((300, 1))
    y = draw(truth, 300, rng, u)
    fit = cj.fit(y, cj.forms.type3([1]), u=u)
    assert fit.converged and fit.loglik == pytest.approx(cj.loglik(fit.model, y, u), abs=1e-6)
    np.testing.assert_allclose([fit.model.F[0, 0], fit.model.B[0, 0], fit.model.u_offset[0]], [1, 0.5, 3], atol=2e-3)


def spring(p):
    F = jnp.array([[0, 1], [-p["stiffness"], -p["damping"]]])
    return cj.Model(F, [[1, 0]], jnp.diag(jnp.array([0, p["q"]])), p["r"], B=[0, 1])


def test_a_continuous_model_with_a_prior_ends_at_the_posterior_mode():
    truth, rng = {"stiffness": 4.0, "damping": 0.8, "q": 0.3, "r": 0.001}, np.random.default_rng(0)
    u = rng.standard_normal((1500, 1)).repeat(2, axis=0)
    y = draw(cj.forms.discretize(spring(truth), 0.2), 3000, rng, u)
    guesses = {"stiffness": 2.0, "damping": 2.0, "q": 1.0, "r": 0.01}
    form = cj.forms.continuous(spring, guesses, 0.2, positive=guesses, prior={"damping": (0.5, 0.02)})
    fit = cj.fit(y, form, u=u, start="steady", offset=False)
    assert fit.converged and fit.model.dt == 0.2 and fit.names == tuple(truth)

    def minus_log_posterior(logs):
        p = dict(zip(truth, np.exp(logs), strict=True))
        return ((p["damping"] - 0.5) / 0.02) ** 2 / 2 - float(cj.loglik(cj.forms.discretize(spring(p), 0.2), y, u))

    mode = scipy.optimize.minimize(minus_log_posterior, np.log(list(truth.values())), method="Nelder-Mead")
    np.testing.assert_allclose(fit.params, np.exp(mode.x), rtol=1e-3)


def heater(p):
    return cj.Model(jnp.exp(-1 / p["tau"]), 1, p["q"], p["r"], B=p["gain"] * (1 - jnp.exp(-1 / p["tau"])))


HEATER = {"tau": 50.0, "gain": 2.0, "q": 1e-4, "r": 1e-3}


@pytest.mark.slow
@pytest.mark.parametrize("noises", [(1e-4, 1e-3), (1e-5, 1e-4), (1e-9, 1e-8), (1e-20, 1e-4), (1e-3, 1e-20)])
def test_positive_parameters_neither_overshoot_nor_stick_at_zero(noises):
    """A step test, whose mean is far from its operating point. At the maximum a noise may be zero."""
    truth, u = HEATER | dict(zip("qr", noises, strict=True)), 10.0 * (np.arange(500) >= 50)[:, None]
    y = draw(heater(truth), 500, np.random.default_rng(1), u) + 20
    fit = cj.fit(y, cj.forms.physical(heater, HEATER, positive=HEATER), u=u)
    same = cj.fit(y, cj.forms.custom(H=1, D=0), u=u, init=heater(truth).replace(y_offset=20))
    assert fit.converged and (fit.params[:4] > 0).all()
    assert fit.loglik == pytest.approx(same.loglik, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["em", "gradient"])
def test_a_guess_of_far_too_much_noise_does_not_strand_the_dynamics(method):
    form = cj.forms.physical(heater, HEATER, positive=HEATER)
    for seed in range(6):
        rng = np.random.default_rng(seed)
        truth, u = HEATER | {"tau": 20.0, "q": 1e-10, "r": 1e-11}, 1e-4 * rng.standard_normal((500, 1))
        fit = cj.fit(draw(heater(truth), 500, rng, u), form, u=u, method=method)
        assert fit.converged
        np.testing.assert_allclose(fit.params[:2], [20, 2], rtol=0.5)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["em", "gradient"])
def test_noises_that_are_guessed_in_the_wrong_ratio_reach_the_maximum(method):
    form = cj.forms.physical(heater, HEATER, positive=HEATER)
    for seed in range(4):
        rng = np.random.default_rng(seed)
        truth, u = heater(HEATER | {"tau": 5.0, "q": 1e4, "r": 1e2}), 100 * rng.standard_normal((500, 1))
        y = draw(truth, 500, rng, u)
        best = cj.fit(y, cj.forms.custom(H=1, D=0), u=u, init=truth)
        assert cj.fit(y, form, u=u, method=method).loglik == pytest.approx(best.loglik, abs=1e-3)


@pytest.mark.parametrize("speed", [1e-3, 1, 1e4, 3e5, 1e9])
def test_sampling_matches_the_matrix_exponential(speed):
    A, B, density = np.array([[-speed, 1], [0, -0.5]]), np.array([[0.0], [2]]), np.diag([1.0, 3])
    sampled = cj.forms.discretize(cj.Model(A, [[1, 0]], density, 1, B=B), 0.7)
    fast, slow = np.exp(0.7 * A.diagonal())
    F = np.array([[fast, (slow - fast) / (speed - 0.5)], [0, slow]])
    stationary = scipy.linalg.solve_continuous_lyapunov(A, -density)
    np.testing.assert_allclose(sampled.F, F, atol=1e-12)
    np.testing.assert_allclose(sampled.B, np.linalg.solve(A, (F - np.eye(2)) @ B), atol=1e-11)
    np.testing.assert_allclose(sampled.Q, stationary - F @ stationary @ F.T, atol=1e-10)
    np.testing.assert_allclose(sampled.Q[0, 0], (stationary - F @ stationary @ F.T)[0, 0], rtol=1e-9)


@pytest.mark.slow
def test_many_short_experiments_share_an_estimated_first_state():
    truth = cj.Model([[0, 1], [-0.5, 1.2]], [[1, 0]], 0.2 * np.eye(2), 0.3, B=[1, 0.5], x0=[3, -2], P0=np.eye(2))
    rng = np.random.default_rng(0)
    us = [rng.standard_normal((25 + i % 8, 1)) for i in range(400)]
    ys = [
        draw(truth.replace(x0=truth.x0 + rng.standard_normal(2)), len(u) + 2, rng, np.r_[[[0], [0]], u][: len(u) + 2])[
            :-2
        ]
        for u in us
    ]
    fit = cj.fit(ys, cj.forms.type3([2]), u=us, offset=False, delay=2)
    assert fit.converged and fit.start == "estimated" and fit.model.delay.tolist() == [2]
    assert fit.loglik == pytest.approx(cj.loglik(fit.model, ys, us), abs=1e-7)
    np.testing.assert_allclose(fit.model.F, truth.F, atol=0.03)
    np.testing.assert_allclose(fit.model.x0, truth.x0, atol=0.25)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: cj.forms.custom(R="diagonal"), "order"),
        (lambda: cj.forms.custom(F=np.eye(2), H=[[1, 0, 0]]), "shape"),
        (lambda: cj.forms.custom(F=np.eye(2), Q=[[nan, 1], [1, nan]]), "wholly"),
        (lambda: cj.forms.custom(F=np.eye(2), Q=[[1, 2], [2, 1]]), "semidefinite"),
        (lambda: cj.forms.custom(F=1, Q=1, noise="innovations"), "cannot be given"),
        (lambda: cj.forms.custom(F=np.inf), "finite"),
        (lambda: cj.forms.physical(spring, {"stiffness": 1, "damping": 1, "q": 1, "r": -1}, positive="r"), "positive"),
        (lambda: cj.forms.discretize(cj.Model(-1, 1, 1, 1), -0.1), "dt must be"),
        (lambda: cj.forms.free(1, prior={"F[0,0]": ("low", 1)}), "the prior on F"),
        (lambda: cj.forms.free(2, noise="white"), "noise must be one of"),
        (lambda: cj.fit(np.arange(50) % 7, cj.forms.free(1, prior={"G": (0, 1)})), "prior"),
        (lambda: cj.fit(np.arange(50) % 7, cj.forms.free(1, prior={"F[0,0]": (0, 1)}), method="em-plain"), "M-step"),
    ],
)
def test_bad_forms_name_their_cause(make, cause):
    with pytest.raises(ValueError, match=cause):
        make()
