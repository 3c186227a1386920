import numpy as np
import pytest
from reference import draw, random_model, riccati
from scipy.linalg import subspace_angles
from statsmodels.tsa.api import UnobservedComponents

import canonjax as cj
from canonjax.estimate.method import Limits
from canonjax.estimate.noise_starts import matched_noise, split_noise
from canonjax.estimate.problem import Problem
from canonjax.estimate.runs import Runs
from canonjax.estimate.scoring import Scoring
from canonjax.estimate.search import search
from canonjax.estimate.starts import stages_for
from canonjax.forms.layout import layout_of


def predictor(model):
    P = riccati(model)
    Sigma_e = np.asarray(model.H @ P @ model.H.T + model.R)
    return np.asarray(model.F @ P @ model.H.T) @ np.linalg.inv(Sigma_e), Sigma_e


def test_the_matched_noise_keeps_the_gain_with_no_cross_covariance():
    layout = layout_of(cj.forms.free(3), 1, 0, False, "steady")
    for seed in range(5):
        model = random_model(np.random.default_rng(seed), 3, 1)
        known = [part[None] for part in (np.vstack([model.F, model.H]), *predictor(model))]
        A = np.asarray(model.F - known[1][0] @ model.H)
        taps = np.array([np.eye(1), *(-model.H @ np.linalg.matrix_power(A, k) @ known[1][0] for k in range(40))])
        noise = matched_noise(layout, known[0], taps[None] / np.sqrt(known[2]), split_noise(layout, *known, 0.5))[0]
        K, Sigma_e = predictor(model.replace(Q=noise[:3, :3], R=noise[3:, 3:]))
        np.testing.assert_allclose(noise[:3, 3:], 0, atol=1e-12)
        np.testing.assert_allclose(Sigma_e, known[2][0], rtol=0.05)
        np.testing.assert_allclose(model.H @ K, model.H @ known[1][0], atol=0.05)


@pytest.mark.parametrize(("N", "inputs", "poles"), [(300, 0, (0.9, 0.5)), (50, 0, (0.9, 0.5)), (300, 1, (0.8, 0))])
def test_starts_for_many_outputs_and_few_samples_span_the_loadings_and_leave_the_true_noise(N, inputs, poles):
    """A factor that is white shows only in the second start, which needs no past."""
    rng, m = np.random.default_rng(N), 80
    model, u = random_model(rng, 2, m, inputs, F=np.diag(poles), Q=np.eye(2), R=np.eye(m)), rng.normal(size=(N, inputs))
    y = draw(model := model.replace(D=0 * model.D), N, rng, u)
    y[rng.random(y.shape) < 0.1] = np.nan
    layout = layout_of(cj.forms.free(2, noise="diagonal-R"), m, inputs, True, "diffuse")
    for start in stages_for(Scoring(layout), [Problem([y], [u], True, (0,) * inputs)])[0][not all(poles) :]:
        theta, noise = np.split(start([0])[0], [layout.theta.count])
        assert subspace_angles(layout.theta.fill(theta)[2:, :2], model.H).max() < 0.35
        assert np.median(layout.noise.fill(noise).diagonal()[2:]) == pytest.approx(1, abs=0.35)


@pytest.mark.slow
@pytest.mark.parametrize("gap", [np.s_[1], np.s_[1:300]])
def test_a_fixed_trend_reaches_the_exact_diffuse_maximum(gap):
    """The trend absorbs the offset, whose likeliest value is then the first level."""
    model = cj.Model([[1, 1], [0, 1]], [1, 0], np.diag([0.3, 0.003]), 1, x0=[100, 3])
    y = draw(model, 400, np.random.default_rng(0))
    y[gap] = np.nan
    fit = cj.fit(y, cj.forms.custom(model.F, model.H, Q="diagonal"))
    peer = UnobservedComponents(y[:, 0], "lltrend", use_exact_diffuse=True)
    assert fit.converged and fit.model.y_offset == pytest.approx(y[0], abs=3)
    assert peer.loglike(np.r_[fit.model.R[0], np.diag(fit.model.Q)]) > peer.fit(disp=False).llf - 1e-3


@pytest.mark.slow
def test_random_walks_with_a_singular_noise_reach_the_fit_from_the_truth():
    unit, rng = np.eye(6), np.random.default_rng(0)
    model, form = cj.Model(unit, unit, 0.05 * (unit + 0.5), 0.1 * unit), cj.forms.custom(unit, unit, R="scalar")
    for _ in range(3):
        y = np.where(rng.random((40, 6)) < 0.25, np.nan, draw(model.replace(P0=unit), 40, rng))
        fit, from_truth = cj.fit(y, form), cj.fit(y, form, init=model)
        assert fit.converged and fit.loglik > from_truth.loglik - 3e-4


def test_a_pattern_that_no_basis_gives_has_starts_of_the_datas_size():
    H = np.where(np.tri(15, 2), np.nan, 0)
    layout = layout_of(cj.forms.custom(np.eye(2), H, Q=np.eye(2), R="diagonal"), 15, 0, True, "diffuse")
    for rng in map(np.random.default_rng, range(4)):
        y = draw(cj.Model(np.eye(2), np.tril(rng.normal(size=(15, 2))), np.eye(2), np.eye(15), P0=np.eye(2)), 100, rng)
        for start in stages_for(Scoring(layout), [Problem([y], [y[:, :0]], True, ())])[0]:
            assert np.abs(start([0])).max() < 1e4


def test_equal_starts_are_climbed_once(monkeypatch):
    begun, layout = [], layout_of(cj.forms.custom(F=1, H=1), 1, 0, False, "steady")
    monkeypatch.setattr(Runs, "begin", lambda _, runs, x: begun.extend(runs))
    problems = [Problem([np.arange(9.0)[:, None]], [np.zeros((9, 0))], False, ())] * 2
    first, second, third = (lambda _, x=x: np.array(x)[:, None] * [1.0, 1] for x in ([1, 1], [1, 2], [3, 2]))
    search(Scoring(layout), problems, [[first, second], [third]], Limits(1e-3, 10))
    assert begun == [0, 3, 4, 2]


CYCLE = [[1, 0, 0], [0, np.nan, np.nan], [0, 1, 0]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "least"),
    [(cj.forms.custom(CYCLE, [[1, 1, 0]], Q=np.diag([np.nan, np.nan, 0])), 8), (cj.forms.free(3), 10)],
)
def test_a_cycle_beside_a_trend_is_found(form, least):
    model = cj.Model([[1, 0, 0], [0, 1.9, -0.95], [0, 1, 0]], [1, 1, 0], np.diag([0.3, 0.02, 0]), 1)
    records = [draw(model, 500, np.random.default_rng(seed)) for seed in range(10)]
    assert sum(cj.fit(y, form).loglik > cj.fit(y, form, init=model).loglik - 1 for y in records) >= least
