import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from statsmodels.sandbox.regression.gmm import IV2SLS

from canonjax import static


def assert_same(estimate, reference):
    np.testing.assert_allclose(estimate.params, reference.params, rtol=1e-10)
    np.testing.assert_allclose(estimate.cov, reference.cov_params(), rtol=1e-9)
    np.testing.assert_allclose(estimate.stderr, reference.bse, rtol=1e-9)


def test_least_squares_matches_statsmodels(problem):
    reference = sm.OLS(problem.y, problem.K).fit()
    assert_same(static.least_squares(problem.K, problem.y), reference)
    assert_same(static.maximum_likelihood(pd.DataFrame(problem.K), problem.y.tolist()), reference)


def test_least_squares_in_coloured_noise_has_the_sandwich_covariance(problem):
    solver = np.linalg.pinv(problem.K)
    estimate = static.least_squares(problem.K, problem.y, problem.cov)
    np.testing.assert_allclose(estimate.params, solver @ problem.y)
    np.testing.assert_allclose(estimate.cov, solver @ problem.cov @ solver.T)


def test_weighted_least_squares_matches_statsmodels(problem):
    K, y = problem.K, problem.y
    estimate = static.weighted_least_squares(K, y, problem.variances, relative=True)
    assert_same(estimate, sm.WLS(y, K, 1 / problem.variances).fit())
    assert_same(static.weighted_least_squares(K, y, problem.cov), sm.GLS(y, K, problem.cov).fit(cov_type="fixed scale"))


def test_instrumental_variables_match_statsmodels(problem, rng):
    instruments = np.column_stack([problem.K, problem.K[:, 1]]) + 0.5 * rng.normal(size=(60, 4))
    estimate = static.instrumental_variables(problem.K, problem.y, instruments)
    assert_same(estimate, IV2SLS(problem.y, problem.K, instruments).fit())


def test_bayes_conditions_the_joint_gaussian_even_with_dependent_columns(problem):
    K = problem.K[:, [0, 1, 1]]
    mean, prior = np.array([1.0, 0.0, -1.0]), np.eye(3) + 0.5
    gain = prior @ K.T @ np.linalg.inv(K @ prior @ K.T + problem.cov)
    estimate = static.bayes(K, problem.y, problem.cov, mean, prior)
    np.testing.assert_allclose(estimate.params, mean + gain @ (problem.y - K @ mean))
    np.testing.assert_allclose(estimate.cov, prior - gain @ K @ prior)


def test_accurate_where_the_normal_equations_are_singular(problem):
    K = problem.K + np.array([0, 1e8, 0])
    shifted, plain = static.least_squares(K, problem.y), static.least_squares(problem.K, problem.y)
    np.testing.assert_allclose(np.asarray(shifted.params)[1:], np.asarray(plain.params)[1:], rtol=1e-6)
    np.testing.assert_allclose(shifted.stderr[1:], plain.stderr[1:], rtol=1e-6)


@given(powers=st.lists(st.floats(-6, 6), min_size=4, max_size=4))
def test_units_do_not_matter(problem, powers):
    *columns, unit = 10.0 ** np.array(powers)
    plain = static.weighted_least_squares(problem.K, problem.y, problem.cov)
    scaled = static.weighted_least_squares(problem.K * columns, problem.y * unit, problem.cov * unit**2)
    np.testing.assert_allclose(np.asarray(scaled.params) * columns / unit, plain.params, rtol=1e-10)
    np.testing.assert_allclose(scaled.stderr * columns / unit, plain.stderr, rtol=1e-10)


def test_gradient_is_the_pseudo_inverse(problem):
    gradient = jax.jit(jax.grad(lambda y: static.least_squares(problem.K, y).params[1]))(problem.y)
    np.testing.assert_allclose(gradient, np.linalg.pinv(problem.K)[1], atol=1e-14)


def test_a_bad_run_of_a_batch_is_flagged_and_spares_the_others(problem):
    Ks, ys, variances = (np.stack([array] * 4) for array in (problem.K, problem.y, problem.variances))
    Ks[1, :, 2], ys[2, 5], variances[3, 0] = 3 * Ks[1, :, 1], np.nan, -1.0
    batch = jax.jit(jax.vmap(static.weighted_least_squares))(Ks, ys, variances)
    assert batch.ok.tolist() == [True, False, False, False]
    np.testing.assert_allclose(np.asarray(batch.params)[0], sm.WLS(ys[0], Ks[0], 1 / variances[0]).fit().params)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda K, y: static.least_squares(K[:, [0, 1, 1]], y), "K must have independent columns"),
        (lambda K, y: static.least_squares(K * [1, 0, 1], y), "K must have independent columns"),
        (lambda K, y: static.least_squares(K, np.r_[y[1:], np.nan]), "y must be finite, found nan at index 59"),
        (lambda K, y: static.least_squares(K.T, y), r"K must have a row for each of the 60 .* \(3, 60\)"),
        (lambda K, y: static.least_squares(K, K), "y must be a non-empty vector"),
        (lambda K, y: static.least_squares(K, y * 1j), "y must be a rectangular array of real numbers"),
        (lambda K, y: static.least_squares(K[:3], y[:3]), "at least 4 samples"),
        (lambda K, y: static.weighted_least_squares(K, y, 0.0), "variances in noise_cov must be positive"),
        (lambda K, y: static.weighted_least_squares(K, y, np.ones(3)), "noise_cov must have shape"),
        (lambda K, y: static.weighted_least_squares(K, y, np.ones((60, 60))), "noise_cov must be positive definite"),
        (lambda K, y: static.weighted_least_squares(K, y, np.tri(60)), "noise_cov must be symmetric"),
        (lambda K, y: static.bayes(K, y, 1.0, [0, 0], 1.0), "prior_mean must have shape"),
        (lambda K, y: static.instrumental_variables(K, y, K[:, :2]), "instruments must have 3 to 60 columns"),
        (lambda K, y: static.instrumental_variables(K, y, np.linalg.svd(K)[0][:, 1:5]), "must be correlated"),
        (lambda K, y: static.maximum_likelihood(K, y, "cauchy"), "noise must be one of"),
    ],
)
def test_bad_input_is_named(problem, call, message):
    with pytest.raises(ValueError, match=message):
        call(problem.K, problem.y)
