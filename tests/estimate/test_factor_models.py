"""Many outputs with independent noises and gaps: the wide E-step and error bars, against those for any noise."""

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import dense_posterior, draw, random_model

import canonjax as cj
from canonjax.compiling import small_jit
from canonjax.estimate import sensitivity
from canonjax.estimate.problem import Problem, Route
from canonjax.estimate.wide_sensitivity import are_wide
from canonjax.forms.layout import layout_of
from canonjax.kalman.estep.cut import Cut
from canonjax.kalman.estep.information import information
from canonjax.kalman.lags import compress
from canonjax.kalman.system import System

M = 10
FORM = cj.forms.custom(F=np.nan, Q=1, R="diagonal")
expect = small_jit(lambda route, system, records: route.expect(system, records, None), static_argnums=0)


def case(seed, N, gaps, n=2, r=1, precise=1.0, **more):
    rng = np.random.default_rng(seed)
    R = np.diag(rng.uniform(0.5, 2, M) * precise ** np.eye(M)[0])
    model, u = random_model(rng, n, M, r, R=R, **more), rng.standard_normal((N, r))
    y = draw(model, N, rng, u)
    y[rng.random(y.shape) < gaps] = np.nan
    return model, y, u


@given(st.integers(0, 10**6), st.integers(1, 20), st.sampled_from([0, 0.1, 0.9]), st.sampled_from([0, 100]))
def test_the_wide_e_step_has_the_dense_likelihood_and_its_slopes(seed, N, gaps, width):
    model, y, u = case(seed, 20, gaps, P0_diffuse=width * np.eye(2))
    z, system = np.hstack([y, u]), System.of(model)
    found = expect(Route("wide"), system, Cut.with_room([z, z[:N]], 8))

    def dense(model):
        return dense_posterior(model, y, u)[0] + dense_posterior(model, y[:N], u[:N])[0]

    np.testing.assert_allclose(found.loglik, dense(model), rtol=1e-9)
    score, rng = found.score, np.random.default_rng(seed)
    slopes = {"F": score.F, "B": score.B, "H": score.H, "D": score.D}
    changes = {name: rng.standard_normal(slope.shape) for name, slope in slopes.items()}
    slopes |= {"Q": score.noise[:2, :2], "R": score.noise[2:, 2:]}
    changes |= {"Q": np.array([[1, 0.4], [0.4, -2]]), "R": np.diag(rng.standard_normal(M))}
    ahead, behind = (
        dense(model.replace(**{name: getattr(model, name) + step * change for name, change in changes.items()}))
        for step in (1e-5, -1e-5)
    )
    slope = sum(np.vdot(slopes[name], change) for name, change in changes.items())
    np.testing.assert_allclose(slope, (ahead - behind) / 2e-5, rtol=1e-4, atol=1e-4)


@pytest.fixture
def routes(monkeypatch):
    taken, data = set(), Problem.data
    monkeypatch.setattr(Problem, "data", lambda problem, route: taken.add(route.kind) or data(problem, route))
    return taken


def assert_at_a_maximum(fit, y):
    """No variance gains by a change, on the plain filter's likelihood."""
    assert fit.converged and fit.loglik == pytest.approx(cj.loglik(fit.model, y), abs=1e-6)
    for change in np.vstack([0.01 * np.eye(M), -0.01 * np.eye(M)]):
        assert cj.loglik(fit.model.replace(R=fit.model.R * np.exp(change)), y) < fit.loglik + 1e-4


def test_a_fit_with_gaps_keeps_to_the_wide_route(routes):
    y = case(0, 300, 0.2, n=1, r=0)[1]
    assert_at_a_maximum(cj.fit(y, FORM), y)
    assert routes == {"wide"}


@pytest.mark.slow
def test_a_fit_leaves_it_where_a_noise_vanishes(routes):
    """The first output is the others' mean, and so explains them better than any factor with noise could."""
    y = case(0, 300, 0, n=1, r=0, H=np.ones((M, 1)))[1]
    y[:, 0], y[::7, 3] = y[:, 1:].mean(1) + 0.01 * y[::-1, 0], np.nan
    fit = cj.fit(y, FORM)
    assert_at_a_maximum(fit, y)
    assert fit.model.R[0, 0] < 1e-6 and routes == {"wide", "varying"}


@pytest.mark.parametrize("noise", ["full", "correlated", "innovations"])
def test_only_independent_noises_are_wide(noise):
    assert not layout_of(cj.forms.free(2, noise=noise), M, 0, True, "diffuse").is_wide


def wide_directions(rng):
    d_noise, d_P = rng.standard_normal((5, M + 2, 1)) * np.eye(M + 2), rng.standard_normal((5, 2, 2))
    d_noise[:, 0, 1] = d_noise[:, 1, 0] = rng.standard_normal(5)
    return System(rng.standard_normal((5, M + 2, 3)), d_noise, rng.standard_normal((5, 2)), d_P + d_P.mT, None)


def both_informations(monkeypatch, system, directions, records, noise_free=False):
    for wide in True, False:
        monkeypatch.setattr(sensitivity, "_repays_wide", lambda *_, wide=wide: wide)
        yield sensitivity.record_information(system, directions, records, noise_free)


@pytest.mark.parametrize(
    ("N", "gaps", "precise", "diffuse", "noise_free"),
    [(1, 0, 1, False, False), (1100, 0.2, 1, True, False), (40, 0.9, 0, True, False), (33, 0.3, 1e-9, False, True)],
)
def test_the_wide_information_is_the_general_one(monkeypatch, N, gaps, precise, diffuse, noise_free):
    rng, (model, y, u) = np.random.default_rng(N), case(N, N, gaps, precise=precise)
    system, z = System.of(model)._replace(P0=np.eye(2), widening=np.eye(2) if diffuse else None), np.hstack([y, u])
    wide, general = both_informations(monkeypatch, system, wide_directions(rng), [z, z[:7]], noise_free)
    np.testing.assert_allclose(wide, general, atol=1e-11 * general.max())


@small_jit
def both_quick_informations(system, directions, records):
    expected = Route("lags", 64).expect(system, records, None)
    return [information(system, expected, directions, wide) for wide in (True, False)]


@given(st.integers(0, 10**6), st.sampled_from([1, 1e-6]))
def test_the_quick_wide_information_is_the_general_one(seed, precise):
    model, y, u = case(seed, 100, 0, precise=precise, P0=np.eye(2))
    directions = wide_directions(np.random.default_rng(seed))
    wide, general = both_quick_informations(System.of(model), directions, compress([np.hstack([y, u])], 64))
    np.testing.assert_allclose(wide, general, atol=1e-11 * general.max())


@pytest.mark.parametrize("R", ["diagonal", "scalar", np.diag([2.0] + [np.nan] * (M - 1))])
def test_a_wide_forms_noise_is_the_square_of_its_factor(R):
    layout = layout_of(cj.forms.custom(F=np.full((2, 2), np.nan), Q="full", R=R), M, 0, False, "steady")
    x = np.random.default_rng(0).standard_normal(layout.size)
    root = layout.roots(x)[0]
    assert layout.is_wide
    np.testing.assert_allclose(layout.system(jnp.array(x), np.ones(M)).noise, root @ root.T + layout.noise.fixed)


def test_an_offset_that_a_random_walk_absorbs_has_no_wide_information(monkeypatch):
    H = np.c_[np.eye(M)[0], np.linspace(1, 2, M)]
    model, y, _ = case(0, 300, 0.2, r=0, F=np.diag([1, 0.5]), H=H)
    system = System.of(model.replace(D=np.zeros((M, 1))))._replace(P0=np.eye(2), widening=np.eye(2))
    offsets = np.eye(M + 2)[2:7, :, None] * np.eye(3)[2]
    directions = System(offsets, np.zeros((5, M + 2, M + 2)), np.zeros((5, 2)), np.zeros((5, 2, 2)), None)
    wide, general = both_informations(monkeypatch, system, directions, [np.c_[y, np.ones(300)]])
    assert not wide[0].any() and wide[1:, 1:].all()
    np.testing.assert_allclose(wide, general, rtol=1e-9)


def test_directions_that_correlate_the_noises_are_not_wide():
    for place in (0, 5), (4, 5):
        noise = np.zeros((1, M + 2, M + 2))
        noise[0][place] = noise[0][place[::-1]] = 1
        assert not are_wide(System(np.zeros((1, M + 2, 2)), noise, np.zeros((1, 2)), np.eye(2)[None], None))


def test_error_bars_that_would_exhaust_the_memory_are_refused():
    model = cj.Model(0.5, np.ones((800, 1)), 1, np.eye(800))
    with pytest.raises(ValueError, match="with 1 states and 800 outputs, error bars need 1 to 311"):
        cj.cramer_rao(model, FORM, 100)
