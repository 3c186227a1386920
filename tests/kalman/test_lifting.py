"""The log-likelihood of many states and few outputs, in blocks of samples, against a dense Gaussian."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import dense_posterior, draw, random_model

import canonjax as cj
from canonjax.kalman import lifting

ORDER = 14  # with two outputs, a block has four samples
STARTS = [{}, {"P0": np.eye(ORDER)}, {"P0_diffuse": 1e3 * np.eye(ORDER)}]


@pytest.fixture(autouse=True)
def short_records_too(monkeypatch):
    monkeypatch.setattr(lifting, "_LEAST_WORK", 0)


def without_giving_way(function, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lifting, "streamed", None)
        return function(*arguments)


def case(seed, N, gaps, start):
    rng = np.random.default_rng(seed)
    more = {"x0": rng.standard_normal(ORDER), "y_offset": [1, 2], "u_offset": [1, 0], "delay": [0, 2]}
    model, u = random_model(rng, ORDER, 2, 2, correlated=True, **more, **start), rng.standard_normal((N, 2))
    y = draw(model, N, rng, u)
    y[1:][rng.random((N - 1, 2)) < gaps] = np.nan
    return model, y, u


@given(st.integers(0, 10**6), st.integers(3, 45), st.sampled_from([0, 0.4]), st.sampled_from(STARTS))
def test_blocks_give_the_dense_likelihood(seed, N, gaps, start):
    model, y, u = case(seed, N, gaps, start)
    np.testing.assert_allclose(without_giving_way(cj.loglik, model, y, u), dense_posterior(model, y, u)[0], rtol=1e-9)


def test_several_records_and_a_forecast_after_part_of_a_block():
    model, y, u = case(0, 30, 0.2, STARTS[1])
    expected = dense_posterior(model, y[:9], u[:9])[0] + dense_posterior(model, y, u)[0]
    np.testing.assert_allclose(without_giving_way(cj.loglik, model, [y[:9], y], [u[:9], u]), expected)
    y[-1], drive = np.nan, np.array([u[-1, 0] - 1, u[-3, 1]])
    predicted = model.H @ dense_posterior(model, y, u)[1][-2] + model.D @ drive + model.y_offset
    np.testing.assert_allclose(cj.forecast(model, y[:-1], 1, u=u[:-1], u_future=u[-1:]).mean[0], predicted)


def test_blocks_give_way_where_their_samples_all_but_predict_each_other():
    """An autoregression with clustered poles, whose likelihood from a known state is that of its residuals."""
    rng, coefficients = np.random.default_rng(0), np.poly(np.full(ORDER, 0.5))
    F, first = np.vstack([-coefficients[1:], np.eye(ORDER - 1, ORDER)]), np.eye(ORDER)[0]
    model = cj.Model(F, first, np.diag(first), 0, P0=np.diag(first))
    y = draw(model, 60, rng)
    residuals = np.convolve(y[:, 0], coefficients)[:60]
    with pytest.raises(TypeError):
        without_giving_way(cj.loglik, model, y)
    np.testing.assert_allclose(cj.loglik(model, y), -(residuals**2 + np.log(2 * np.pi)).sum() / 2, rtol=1e-9)
