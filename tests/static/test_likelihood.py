import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm

from canonjax import static


def test_logistic_regression_matches_statsmodels_in_awkward_units_and_separation_is_flagged(problem):
    K = problem.K * [1, 1e6, 1e-6]

    def fit(signs):
        return static.maximum_a_posteriori(lambda params: jax.nn.log_sigmoid(signs * (K @ params)), np.zeros(3))

    batch = jax.jit(jax.vmap(fit))(np.sign([problem.y, problem.K @ problem.truth]))
    reference = sm.Logit(problem.y > 0, problem.K).fit(disp=False)
    assert batch.ok.tolist() == [True, False]
    np.testing.assert_allclose(np.asarray(batch.params)[0] * [1, 1e6, 1e-6], reference.params, rtol=1e-8)
    np.testing.assert_allclose(batch.stderr[0] * [1, 1e6, 1e-6], reference.bse, rtol=1e-8)


def test_gamma_prior_on_a_poisson_rate_from_afar_with_its_gradient():
    def fit(total):
        estimate = static.maximum_a_posteriori(
            lambda rate: total * jnp.log(rate) - 10 * rate, 1e4, lambda rate: 2 * jnp.log(rate) - 3 * rate
        )
        return estimate.params[0], estimate

    gradient, estimate = jax.jit(jax.grad(fit, has_aux=True))(50.0)
    np.testing.assert_allclose([estimate.params[0], estimate.stderr[0], gradient], np.array([52, 52**0.5, 1]) / 13)


def test_a_maximum_on_a_kink_is_refused(problem):
    with pytest.raises(ValueError, match="no strict, smooth maximum"):
        static.maximum_a_posteriori(lambda level: -jnp.abs(problem.y[1:] - level) - level**2 / 100, 0.0)


def laplace(level, y):
    return -jnp.abs(y - level) / 2


def test_information_from_scores_holds_for_a_kinked_likelihood(rng):
    draws = rng.laplace(3.0, 2.0, size=(4096, 10))
    np.testing.assert_allclose(static.fisher_information(laplace, 3.0, draws), [[10 / 4]], rtol=0.1)
    with pytest.raises(ValueError, match="must be positive definite"):
        static.cramer_rao(laplace, 3.0, draws[:1], method="hessian")
    with pytest.raises(ValueError, match="must average to zero"):
        static.fisher_information(laplace, 4.0, draws)


def test_bound_on_a_gaussian_mean_and_deviation(rng):
    def loglik(params, data):
        return jax.scipy.stats.norm.logpdf(data["y"], params[0], params[1])

    bound = static.cramer_rao(loglik, [1.0, 2.0], {"y": rng.normal(1.0, 2.0, size=(4096, 50))})
    np.testing.assert_allclose(bound.stderr, [2 / 50**0.5, 2 / 100**0.5], rtol=0.05)


@pytest.mark.parametrize(
    ("draws", "message"),
    [
        (np.ones((1, 10)), "at least 100 experiments"),
        (3.0, "one first axis"),
        ((np.ones(200), np.ones(300)), "one first axis"),
        (np.full(200, np.nan), "draws must be finite"),
    ],
)
def test_bad_draws_are_named(draws, message):
    with pytest.raises(ValueError, match=message):
        static.fisher_information(laplace, 3.0, draws)
