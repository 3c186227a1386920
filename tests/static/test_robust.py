import jax
import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linprog

from canonjax import static


def least_cost(K, y):
    """The optimum of the dual linear programme."""
    return -linprog(-y, A_eq=K.T, b_eq=np.zeros(K.shape[1]), bounds=(-1, 1)).fun


@pytest.mark.parametrize("kind", ["continuous", "quantised", "binary", "mostly exact"])
@given(seed=st.integers(0, 10**6), powers=st.lists(st.floats(-6, 6), min_size=4, max_size=4))
def test_reaches_the_optimum_of_the_linear_programme_in_any_units(kind, seed, powers):
    rng = np.random.default_rng(seed)
    K = np.column_stack([np.ones(60), rng.normal(size=(60, 2))])
    noise = rng.laplace(size=60) * (rng.random(60) < 0.3 if kind == "mostly exact" else 1)
    y = K @ rng.normal(size=3) + noise
    if kind == "quantised":
        K, y = K.round(), y.round()
    if kind == "binary":
        K, y = 1.0 * (K > 0), 1.0 * (y > 0)
    *columns, unit = 10.0 ** np.array(powers)
    params = np.asarray(static.least_absolute_values(K * columns, y * unit).params) * columns / unit
    assert abs(y - K @ params).sum() == pytest.approx(least_cost(K, y), abs=1e-10)


def test_matches_quantile_regression_however_far_an_outlier_lies(problem):
    problem.y[0] = 100.0
    reference = sm.QuantReg(problem.y, problem.K).fit(p_tol=1e-10)
    problem.y[0] = 1e18
    np.testing.assert_allclose(static.least_absolute_values(problem.K, problem.y).params, reference.params, atol=1e-5)


def test_error_bars_hold_for_any_noise(rng, assert_honest):
    K = rng.normal(size=400)
    fit = jax.jit(jax.vmap(lambda y: static.least_absolute_values(K, y)))
    for noise in (rng.normal(size=(1000, 400)), rng.standard_cauchy(size=(1000, 400))):
        assert_honest(fit(2 * K + noise), 2.0)


def test_gradient_matches_finite_differences(problem, rng):
    def slope(y):
        return static.least_absolute_values(problem.K, y).params[1]

    change = 1e-7 * rng.normal(size=60)
    gradient = np.asarray(jax.jit(jax.grad(slope))(problem.y))
    assert gradient @ change == pytest.approx(float(slope(problem.y + change)) - float(slope(problem.y)), rel=1e-6)


def test_dependent_columns_are_refused(problem):
    with pytest.raises(ValueError, match="K must have independent columns"):
        static.least_absolute_values(problem.K[:, [0, 1, 1]], problem.y)
