import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from reference import as_numpy, dense_posterior, random_model, riccati
from structured import moved, random_basis, scrambled

import canonjax as cj
from canonjax import systems

seeds = st.integers(0, 2**32)


def test_the_innovations_form_of_a_thesis_system_has_the_printed_numbers():
    experiment = cj.thesis.experiment(1)
    s = as_numpy(systems.innovations_form(experiment.model))
    assert_allclose(s.R, experiment.Sigma_e, atol=1e-4)
    assert_allclose(s.S @ np.linalg.inv(s.R), experiment.K, atol=1e-4)
    assert_allclose(s.Q, s.S @ np.linalg.solve(s.R, s.S.T), atol=1e-12)


@given(st.sampled_from([0.5, 0.95, 1.1]), st.sampled_from(["steady", "wide", "diffuse"]), seeds)
def test_both_forms_keep_the_likelihood(radius, start, seed):
    rng = np.random.default_rng(seed)
    model = random_model(rng, r=1, radius=radius, x0=np.ones(3))
    wide = riccati(model) + 100 * np.eye(3)
    model = model.replace(
        **{"steady": {}, "wide": {"P0": wide}, "diffuse": {"P0": 0 * wide, "P0_diffuse": wide}}[start]
    )
    y, u = rng.standard_normal((8, 2)), rng.standard_normal((8, 1))
    innovations = systems.innovations_form(model)
    uncorrelated = systems.uncorrelated_form(innovations)
    assert not np.any(uncorrelated.S)
    for form in (innovations, uncorrelated):
        assert_allclose(dense_posterior(form, y, u)[0], dense_posterior(model, y, u)[0], rtol=1e-8)


@given(st.sampled_from(["Q", "R"]), seeds)
def test_singular_noise_is_recovered_in_any_units(singular, seed):
    rng = np.random.default_rng(seed)
    direction = rng.standard_normal((3, 1))
    model = random_model(rng, r=1, **({"Q": direction @ direction.T} if singular == "Q" else {"R": np.zeros((2, 2))}))
    innovations = scrambled(systems.innovations_form(model), rng)
    found = systems.uncorrelated_form(innovations).replace()  # replace checks the covariances
    assert not np.any(found.S)
    assert systems.same_system(found, innovations)


def test_an_arma_model_has_an_uncorrelated_form_only_if_its_zero_allows():
    def arma(theta):  # y[k] = 0.8 y[k-1] + e[k] + theta e[k-1]; a noisy AR(1) has R = -theta / 0.8
        return cj.Model(0.8, 1, (0.8 + theta) ** 2, 1, S=0.8 + theta)

    assert_allclose(systems.uncorrelated_form(arma(-0.4)).R, 0.5)
    assert_allclose(systems.uncorrelated_form(arma(0)).R, 0, atol=1e-12)
    with pytest.raises(ValueError, match="no form with S = 0"):
        systems.uncorrelated_form(arma(0.01))


def test_a_first_state_that_the_form_cannot_express_is_reported():
    model = random_model(np.random.default_rng(0), r=1, P0=np.zeros((3, 3)))
    with pytest.warns(UserWarning, match="likelihood changes"):
        assert systems.same_system(systems.innovations_form(model), model)


@given(seeds)
def test_same_system_sees_through_the_basis_but_not_through_small_changes(seed):
    rng = np.random.default_rng(seed)
    model = random_model(rng, r=1, dt=0.5)
    s, units = as_numpy(model), (10 ** rng.uniform(-6, 6, 2), 10 ** rng.uniform(-6, 6, 1))

    def same(other):
        return systems.same_system(*(moved(m, random_basis(rng, 3), *units) for m in (model, other)))

    assert same(systems.innovations_form(model))
    for name in "FHQRBD":
        assert not same(model.replace(**{name: getattr(s, name) * 1.001}))
    assert not same(model.replace(delay=1))
    assert not same(model.replace(dt=1))
    assert not systems.same_system(model, random_model(rng))


def test_a_pole_is_not_its_mirror_image():
    stable, unstable = cj.Model(0.5, 1, 1, 1), cj.Model(2, 1, 4, 1)
    assert_allclose(systems.spectrum(stable, [0.3, 2]), systems.spectrum(unstable, [0.3, 2]))
    assert not systems.same_system(stable, unstable)


def test_same_system_with_poles_on_the_unit_circle():
    trend = cj.Model([[1, 1], [0, 1]], [1, 0], np.diag([0, 1]), 1, B=[0, 1])
    assert systems.same_system(trend, moved(trend, random_basis(np.random.default_rng(0), 2)))
    assert not systems.same_system(trend, trend.replace(R=1.001))
