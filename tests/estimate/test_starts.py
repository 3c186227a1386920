import numpy as np
from reference import random_model, riccati

import canonjax as cj
from canonjax.estimate.noise_starts import matched_noise, split_noise
from canonjax.estimate.realization import Realization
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
        target = Realization(*[None] * len(Realization._fields))
        target = target._replace(F=known[0][:, :3], H=known[0][:, 3:], K=known[1], Sigma_e=known[2])
        noise = matched_noise(layout, known[0], target, split_noise(layout, *known, 0.5))[0]
        K, Sigma_e = predictor(model.replace(Q=noise[:3, :3], R=noise[3:, 3:]))
        np.testing.assert_allclose(noise[:3, 3:], 0, atol=1e-12)
        np.testing.assert_allclose(Sigma_e, known[2][0], rtol=0.05)
        np.testing.assert_allclose(model.H @ K, model.H @ known[1][0], atol=0.05)
