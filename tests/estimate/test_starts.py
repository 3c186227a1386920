import numpy as np
import pytest
from reference import draw, random_model, riccati

import canonjax as cj
from canonjax.estimate.noise_starts import matched_noise, split_noise
from canonjax.forms.layout import layout_of


def predictor(model):
    P = riccati(model)
    Sigma_e = np.asarray(model.H @ P @ model.H.T + model.R)
    return np.asarray(model.F @ P @ model.H.T) @ np.linalg.inv(Sigma_e), Sigma_e


def test_the_matched_noise_keeps_the_gain_with_no_cross_covariance():
    layout = layout_of(cj.forms.free(3), 1, 0, False, "steady")
    for seed in range(5):
        model = random_model(np.random.default_rng(seed), 3, 1)
        known = [part[None] for part in (np.vstack([model.F, model.H]), *predictor(model))]
        A = np.asarray(model.F - known[1][0] @ model.H)
        taps = np.array([np.eye(1), *(-model.H @ np.linalg.matrix_power(A, k) @ known[1][0] for k in range(40))])
        noise = matched_noise(layout, known[0], taps[None] / np.sqrt(known[2]), split_noise(layout, *known, 0.5))[0]
        K, Sigma_e = predictor(model.replace(Q=noise[:3, :3], R=noise[3:, 3:]))
        np.testing.assert_allclose(noise[:3, 3:], 0, atol=1e-12)
        np.testing.assert_allclose(Sigma_e, known[2][0], rtol=0.05)
        np.testing.assert_allclose(model.H @ K, model.H @ known[1][0], atol=0.05)


CYCLE = [[1, 0, 0], [0, np.nan, np.nan], [0, 1, 0]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "least"),
    [(cj.forms.custom(CYCLE, [[1, 1, 0]], Q=np.diag([np.nan, np.nan, 0])), 8), (cj.forms.free(3), 10)],
)
def test_a_cycle_beside_a_trend_is_found(form, least):
    model = cj.Model([[1, 0, 0], [0, 1.9, -0.95], [0, 1, 0]], [1, 1, 0], np.diag([0.3, 0.02, 0]), 1)
    records = [draw(model, 500, np.random.default_rng(seed)) for seed in range(10)]
    assert sum(cj.fit(y, form).loglik > cj.fit(y, form, init=model).loglik - 1 for y in records) >= least
