"""One regression for most tests, so that each estimator compiles once."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest


@pytest.fixture(autouse=True, scope="module")
def quick_compilation():
    """These tests spend their time compiling, not running."""
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def problem():
    """An intercept and two regressors, with an AR(1) noise covariance of uneven variances."""
    rng = np.random.default_rng(1)
    K = np.column_stack([np.ones(60), rng.normal(size=(60, 2))])
    truth = np.array([0.5, 2.0, -1.0])
    deviations = rng.uniform(0.3, 2.0, 60)
    cov = 0.6 ** abs(np.subtract.outer(np.arange(60), np.arange(60))) * np.outer(deviations, deviations)
    y = K @ truth + np.linalg.cholesky(cov) @ rng.normal(size=60)
    return SimpleNamespace(K=K, y=y, truth=truth, cov=cov, variances=deviations**2)


@pytest.fixture
def assert_honest():
    """Over the runs of a batch, the error bars match the spread and the 95% intervals hold the truth."""

    def check(estimates, truth):
        params, stderr = np.asarray(estimates.params), estimates.stderr
        assert estimates.ok.all()
        np.testing.assert_allclose(np.sqrt(np.mean(stderr**2, axis=0)), params.std(axis=0), rtol=0.1)
        np.testing.assert_allclose(np.mean(abs(params - truth) < 1.96 * stderr, axis=0), 0.95, atol=0.03)

    return check
