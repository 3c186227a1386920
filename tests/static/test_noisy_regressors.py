import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import least_squares

from canonjax import static

K_STD = np.array([0.0, 0.3, 0.5])


def test_total_least_squares_is_the_last_singular_vector_of_the_centred_scaled_data(problem):
    data, scales = np.column_stack([problem.K[:, 1:], problem.y]), np.array([0.3, 0.5, 0.8])
    normal = np.linalg.svd((data - data.mean(axis=0)) / scales)[2][-1] / scales
    expected = np.r_[data.mean(axis=0) @ normal, -normal[:2]] / normal[2]
    np.testing.assert_allclose(static.total_least_squares(problem.K, problem.y, K_STD, 0.8).params, expected)
    np.testing.assert_allclose(static.errors_in_variables(problem.K, problem.y, K_STD, 0.8).params, expected)


def test_exact_regressors_give_least_squares(problem):
    total, plain = static.total_least_squares(problem.K, problem.y, 0, 1), static.least_squares(problem.K, problem.y)
    np.testing.assert_allclose(total.params, plain.params)
    np.testing.assert_allclose(total.cov, plain.cov)


@pytest.mark.parametrize("estimator", [static.total_least_squares, static.errors_in_variables])
def test_exact_data_give_the_truth(problem, estimator):
    np.testing.assert_allclose(estimator(problem.K, problem.K @ problem.truth, K_STD, 1.0).params, problem.truth)


def test_errors_in_variables_maximises_the_full_likelihood_with_uneven_noise(problem, rng):
    K_std, y_std = K_STD * rng.uniform(0.3, 1.5, size=(60, 3)), np.sqrt(problem.variances)

    def residuals(unknowns):
        params, errors = unknowns[:3], unknowns[3:].reshape(60, 3)
        return np.r_[(problem.y - (problem.K - K_std * errors) @ params) / y_std, errors.ravel()]

    reference = least_squares(residuals, np.r_[problem.truth, np.zeros(180)], method="lm", ftol=1e-15, xtol=1e-15)
    estimate = static.errors_in_variables(problem.K, problem.y, K_std, y_std)
    np.testing.assert_allclose(estimate.params, reference.x[:3], atol=1e-6)


@pytest.mark.parametrize("estimator", [static.total_least_squares, static.errors_in_variables])
@given(powers=st.lists(st.floats(-6, 6), min_size=4, max_size=4), shift=st.floats(-1e6, 1e6))
def test_units_and_shifts_do_not_matter(problem, estimator, powers, shift):
    *columns, unit = 10.0 ** np.array(powers)
    plain = estimator(problem.K, problem.y, K_STD, 0.8)
    moved = estimator((problem.K + np.array([0, shift, 0])) * columns, problem.y * unit, K_STD * columns, 0.8 * unit)
    np.testing.assert_allclose((np.asarray(moved.params) * columns / unit)[1:], np.asarray(plain.params)[1:], rtol=1e-7)
    np.testing.assert_allclose((moved.stderr * columns / unit)[1:], plain.stderr[1:], rtol=1e-7)


def test_gradient_matches_finite_differences_with_two_exact_columns(problem, rng):
    def slope(K):
        return static.total_least_squares(K, problem.y, [0, 0.3, 0], 0.8).params[1]

    change = 1e-6 * rng.normal(size=(60, 3))
    difference = (float(slope(problem.K + change)) - float(slope(problem.K - change))) / 2
    assert np.vdot(jax.jit(jax.grad(slope))(problem.K), change) == pytest.approx(difference, rel=1e-6)


@pytest.mark.parametrize("estimator", [static.total_least_squares, static.errors_in_variables])
def test_bad_input_is_named(problem, estimator):
    K, y = problem.K, problem.y
    unrelated = 10 * np.linalg.svd(K)[0][:, 3]
    for arguments, message in [
        ((K, y, -1, 1), "K_std must be zero or positive"),
        ((K, y, [1, 1], 1), "K_std must have shape"),
        ((K, y, 0, 0), "y_std must be positive where K_std is zero"),
        ((K[:, [0, 1, 1]], y, K_STD, 1), "one best fit of finite slope"),
        ((K, unrelated, K_STD, 0.01), "one best fit of finite slope"),
    ]:
        with pytest.raises(ValueError, match=message):
            estimator(*arguments)
