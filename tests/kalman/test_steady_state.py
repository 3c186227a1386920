import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import as_numpy, random_model, riccati

import canonjax as cj
from canonjax.linalg import marginal_stein


@given(st.integers(0, 10**6), st.floats(0.1, 1.5), st.booleans())
def test_matches_scipy(seed, radius, correlated):
    model = random_model(np.random.default_rng(seed), r=2, radius=radius, correlated=correlated)
    s, P, found = as_numpy(model), riccati(model), cj.steady_state(model)
    Sigma_e = s.H @ P @ s.H.T + s.R
    gains = np.array([s.F @ P @ s.H.T + s.S, P @ s.H.T]) @ np.linalg.inv(Sigma_e)
    for value, expected in zip(found, (P, *gains, Sigma_e), strict=True):
        np.testing.assert_allclose(value, expected, rtol=1e-9, atol=1e-9)


def test_slope_matches_differences():
    model = random_model(np.random.default_rng(0), r=2, correlated=True)
    slope = jax.jit(jax.grad(lambda a: cj.steady_state(model.replace(F=a * model.F)).P.sum()))(1.0)
    ahead, behind = (riccati(model.replace(F=a * np.asarray(model.F))).sum() for a in (1 + 1e-5, 1 - 1e-5))
    assert slope == pytest.approx((ahead - behind) / 2e-5, rel=1e-7)


def test_known_numbers_inside_jit():
    model = random_model(np.random.default_rng(1), r=2)
    y = u = np.ones((5, 2))
    found = jax.jit(lambda a: a * cj.steady_state(model).P.sum() + cj.loglik(model.replace(P0=np.eye(3)), y, u))(2.0)
    assert found == pytest.approx(2 * riccati(model).sum() + cj.loglik(model.replace(P0=np.eye(3)), y, u))


TURN = np.array([[0.6, 0.8, 0], [-0.8, 0.6, 0], [0, 0, 0.5]])


@pytest.mark.parametrize("scramble", [False, True])
@pytest.mark.parametrize(
    ("message", "changes"),
    [
        ("not detectable", {"F": np.diag([1.5, 0.5, 0.2]), "H": [[0, 1, 1], [0, 1, -1]]}),
        ("not detectable", {"F": np.diag([1.0, 0.5, 0.2]), "H": [[0, 1, 1], [0, 1, -1]]}),
        ("unit circle", {"F": np.diag([1.0, 0.5, 0.2]), "Q": np.diag([0, 1, 1])}),
        ("unit circle", {"F": TURN, "Q": np.diag([0, 0, 1])}),
        ("unit circle", {"F": [[1, 1, 0], [0, 1, 0], [0, 0, 0.5]], "Q": np.diag([0, 0, 1])}),
        ("Sigma_e is singular", {"H": [[1, 2, 3]] * 2, "R": np.ones((2, 2))}),
        ("Sigma_e is singular", {"Q": np.zeros((3, 3)), "R": np.zeros((2, 2))}),
    ],
)
def test_a_steady_state_that_does_not_exist(message, changes, scramble):
    rng = np.random.default_rng(2)
    model = random_model(rng, r=2, **changes)
    if scramble:
        s, T = as_numpy(model), rng.standard_normal((3, 3))
        model = model.replace(F=T @ s.F @ np.linalg.inv(T), H=s.H @ np.linalg.inv(T), Q=T @ s.Q @ T.T)
    with pytest.raises(ValueError, match=message):
        cj.steady_state(model)


def test_a_faint_random_walk_has_a_steady_state():
    model = random_model(np.random.default_rng(3), r=2, F=np.diag([1.0, 0.5, 0.2]), Q=np.diag([1e-14, 1, 1]))
    np.testing.assert_allclose(cj.steady_state(model).P[0, 0], riccati(model)[0, 0], rtol=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("k", [1, 2, 3, 4])
def test_the_thesis_printed_filters(k):
    experiment = cj.thesis.experiment(k)
    found = cj.steady_state(experiment.model)
    np.testing.assert_allclose(found.K, experiment.K, atol=1e-4)
    np.testing.assert_allclose(found.Sigma_e, experiment.Sigma_e, atol=1e-4)


@pytest.mark.parametrize("radius", [0.9, 1.0, 1 + 1e-7])
def test_a_mode_on_or_just_past_the_unit_circle_leaves_the_other_modes_sum_finite(radius):
    A, C = np.diag([radius, 0.5]), np.array([[0, 1.0], [1.0, 3.0]])
    expected = np.array([[0, 1 / (1 - 0.5 * radius)], [1 / (1 - 0.5 * radius), 4.0]])
    np.testing.assert_allclose(jax.jit(marginal_stein)(A, C), expected, rtol=1e-4 if radius > 1 else 1e-12)
