"""The results printed in Schoukens's slides, by simulation. The same runs check the error bars."""

import jax
import numpy as np
import pytest

from canonjax import static

RUNS, SAMPLES, R0 = 1000, 400, 1000.0


def assert_tends_to(estimates, limit):
    """The mean is within four of its standard errors, plus the bias of order 1 / N that any ratio has."""
    values = np.asarray(estimates.params)
    assert abs(values.mean() - limit) < 4 * values.std() / RUNS**0.5 + values.var() / limit


@jax.jit
@jax.vmap
def three_estimators(u, i):
    return {method: static.resistance(u, i, method) for method in ("sa", "ls", "ev")}


def test_limits_of_the_three_resistor_estimators(rng, assert_honest):
    # Uniform noise keeps the current from zero, and gives mean(1 / i) in closed form.
    u, i = rng.normal(1.0, 0.2, (RUNS, SAMPLES)), rng.uniform(0.6, 1.4, (RUNS, SAMPLES)) / R0
    relative_variance = 0.4**2 / 3
    limits = {"ev": R0, "ls": R0 / (1 + relative_variance), "sa": R0 * np.log(1.4 / 0.6) / 0.8}
    for method, estimates in three_estimators(u, i).items():
        assert_tends_to(estimates, limits[method])
        assert_honest(estimates, limits[method])
    assert limits["sa"] == pytest.approx(R0 * (1 + relative_variance), rel=0.01)


def test_variance_formula_at_low_noise(rng):
    u, i = rng.normal(2.0, 0.04, (RUNS, SAMPLES)), rng.normal(0.002, 0.00006, (RUNS, SAMPLES))
    variance = static.resistance_variance(2.0, 0.002, 0.04, 0.00006, SAMPLES)
    assert variance == pytest.approx(R0**2 / SAMPLES * (0.02**2 + 0.03**2))
    for estimates in three_estimators(u, i).values():
        assert np.std(np.asarray(estimates.params)) == pytest.approx(variance**0.5, rel=0.1)
        assert estimates.stderr.mean() == pytest.approx(variance**0.5, rel=0.01)


def test_bad_readings_are_named():
    with pytest.raises(ValueError, match="i must not make the mean current zero"):
        static.resistance([1, 2, 3], [0.1, 0.2, -0.3])
    with pytest.raises(ValueError, match="same length"):
        static.resistance([1, 2, 3], [1, 2])
    with pytest.raises(ValueError, match="i0 must be non-zero"):
        static.resistance_variance(1, 0, 1, 1, 10)


@jax.jit
@jax.vmap
def noisy_current_estimators(u, i, second, u_std, i_std):
    return {
        "ls": static.least_squares(i, u),
        "eiv": static.errors_in_variables(i, u, i_std, u_std),
        "tls": static.total_least_squares(i, u, i_std[0], u_std[0]),
        "iv": static.instrumental_variables(i, u, second),
    }


def measure(rng, u_std, i_std):
    """Currents of mean square exactly 0.01^2, each read twice."""
    current = rng.normal(size=SAMPLES)
    current *= 0.01 / np.sqrt(np.mean(current**2))
    u_std, i_std = (np.broadcast_to(std, (RUNS, SAMPLES)) for std in (u_std, i_std))
    u, i, second = rng.normal(R0 * current, u_std), rng.normal(current, i_std), rng.normal(current, i_std)
    return u, i, noisy_current_estimators(u, i, second, u_std, i_std)


@pytest.mark.parametrize(("u_std", "i_std"), [(1.0, 0.001), (7.0, 0.007)])
def test_noise_on_the_current_biases_least_squares_only(rng, assert_honest, u_std, i_std):
    *_, estimates = measure(rng, u_std, i_std)
    assert_tends_to(estimates.pop("ls"), R0 / (1 + i_std**2 / 0.01**2))
    for consistent in estimates.values():
        assert_tends_to(consistent, R0)
        assert_honest(consistent, R0)


def test_errors_in_variables_with_uneven_noise(rng, assert_honest):
    *_, estimates = measure(rng, rng.uniform(1, 8, SAMPLES), rng.uniform(0.001, 0.008, SAMPLES))
    assert_tends_to(estimates["eiv"], R0)
    assert_honest(estimates["eiv"], R0)


def test_closed_form_of_errors_in_variables(rng):
    """The slides' formula, with the factor 2 that its denominator lacks in print."""
    u, i, estimates = measure(rng, 1.0, 0.001)
    gap, cross = np.sum(u**2 - (i / 0.001) ** 2, axis=1), np.sum(u * i, axis=1)
    closed = (gap + np.sqrt(gap**2 + 4 * (cross / 0.001) ** 2)) / (2 * cross)
    np.testing.assert_allclose(np.ravel(estimates["eiv"].params), closed, rtol=1e-10)


def test_two_voltmeters(rng, assert_honest):
    i, variances = rng.uniform(0, 0.01, 100), np.repeat([1.0, 9.0], 50)

    def both(u):
        return static.least_squares(i, u, variances), static.weighted_least_squares(i, u, variances)

    plain, weighted = jax.jit(jax.vmap(both))(rng.normal(R0 * i, variances**0.5, (RUNS, 100)))
    assert_honest(plain, R0)
    assert_honest(weighted, R0)
    np.testing.assert_allclose(weighted.cov, 1 / np.sum(i**2 / variances))
    # Equal shares of the samples make the ratio of the spreads sqrt(mean(variances) mean(1 / variances)) = 5 / 3.
    assert np.std(np.asarray(plain.params)) / np.std(np.asarray(weighted.params)) == pytest.approx(5 / 3, rel=0.1)


def test_each_noise_favours_its_own_likelihood(rng, assert_honest):
    i = rng.uniform(0, 0.01, SAMPLES)
    fit = jax.jit(jax.vmap(lambda u: {noise: static.maximum_likelihood(i, u, noise) for noise in draws}))
    draws = {"gaussian": rng.normal(size=(RUNS, SAMPLES)), "laplace": rng.laplace(size=(RUNS, SAMPLES))}
    for noise, values in draws.items():
        estimates = fit(R0 * i + values)
        assert min(estimates, key=lambda name: np.std(np.asarray(estimates[name].params))) == noise
        assert_honest(estimates[noise], R0)


def test_the_loaf_of_bread():
    weights = np.array([812.0, 790.0, 825.0])
    estimate = static.bayes(np.ones(3), weights, 20.0**2, 800.0, 10.0**2)
    precision = 3 / 20**2 + 1 / 10**2
    np.testing.assert_allclose(estimate.params, (weights.sum() / 20**2 + 800 / 10**2) / precision)
    np.testing.assert_allclose(estimate.cov, 1 / precision)


def test_design_on_4_to_5_correlates_slope_and_intercept():
    t = np.linspace(4, 5, 100)

    def loglik(params, y):
        return -((y - params[0] * t - params[1]) ** 2) / 2

    bound = static.cramer_rao(loglik, [1.0, 0.0], t[None], method="hessian")
    mean, square = t.mean(), np.mean(t**2)
    np.testing.assert_allclose(bound.cov, np.array([[1, -mean], [-mean, square]]) / (100 * (square - mean**2)))
    assert np.asarray(bound.cov)[0, 1] / bound.stderr.prod() == pytest.approx(-0.998, abs=5e-4)
