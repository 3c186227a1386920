import numpy as np
import pytest
from reference import dense_posterior, draw, random_model

import canonjax as cj

N = 14


def close(found, expected, tol=1e-9):
    np.testing.assert_allclose(found, expected, rtol=tol, atol=tol)


def example(seed, start, gaps, N=N):
    rng = np.random.default_rng(seed)
    wide = rng.standard_normal((3, 3))
    starts = {
        "steady": {},
        "given": {"P0": wide.T @ wide},
        "diffuse": {"P0": np.zeros((3, 3)), "P0_diffuse": 50 * wide @ wide.T},
    }
    extras = {"x0": rng.standard_normal(3), "y_offset": [3, -1], "u_offset": [0.5, 1], "delay": [0, 2]}
    model = random_model(rng, 3, 2, 2, correlated=True, **extras, **starts[start])
    u = rng.standard_normal((N, 2))
    y = draw(model, N, rng, u)
    y[rng.random(y.shape) < gaps] = np.nan
    return model, y, u


@pytest.mark.parametrize("gaps", [0, 0.3])
@pytest.mark.parametrize("start", ["steady", "given", "diffuse"])
def test_matches_dense_gaussian(start, gaps):
    model, y, u = example(0, start, gaps)
    loglik, mean, cov = dense_posterior(model, y, u)
    k = np.arange(N)
    filtered, smoothed = cj.kalman_filter(model, y, u), cj.rts_smoother(model, y, u)
    close([cj.loglik(model, y, u), filtered.loglik, smoothed.loglik], [loglik] * 3)
    close(smoothed.mean, mean[:N])
    close(smoothed.cov, cov[k, :, k])
    close(smoothed.lag_cov, cov[k[1:], :, k[:-1]])
    for upto in range(1, N):
        _, mean, cov = dense_posterior(model, y, u, upto)
        close(filtered.mean[upto - 1], mean[upto - 1])
        close(filtered.cov[upto - 1], cov[upto - 1, :, upto - 1])
        close(filtered.predicted_mean[upto], mean[upto])
        close(filtered.predicted_cov[upto], cov[upto, :, upto])
