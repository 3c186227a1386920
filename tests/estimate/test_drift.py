"""An integrator is fitted about the input at which it rests."""

import numpy as np
import pytest
from reference import draw

import canonjax as cj
from canonjax.estimate import drift

TANK = cj.Model(1.0, 1.0, 1e-4, 1e-2, B=0.1, u_offset=50.0)


def experiment(model, length, rng, excess):
    u = 50 + excess + rng.standard_normal((length // 10, 1)).repeat(10, axis=0)
    return draw(model.replace(x0=rng.normal(10, 1)), length, rng, u), u


def test_many_experiments():
    rng = np.random.default_rng(0)
    ys, us = map(list, zip(*(experiment(TANK, 200, rng, 0.5) for _ in range(5)), strict=True))
    fit = cj.fit(ys, cj.forms.ljung([1]), u=us)
    assert fit.converged and fit.start == "estimated"
    assert fit.model.u_offset[0] == pytest.approx(50, abs=0.03) and fit.model.Q[0, 0] < 2e-4


def tank(p):
    return cj.Model(1.0, 1.0, 1e-4, p["r"], B=1 / p["area"])


def test_a_pole_that_noise_hides_from_the_subspace_estimate(monkeypatch):
    form, truth = cj.forms.physical(tank, {"area": 5.0, "r": 0.5}, positive=("area", "r")), TANK.replace(R=1.0)
    found, original = [], drift._about_its_rest
    monkeypatch.setattr(drift, "_about_its_rest", lambda *given: found.append(given[-1]) or original(*given))
    for seed in range(6):
        y, u = experiment(truth, 500, np.random.default_rng(seed), 0.1)
        fit = cj.fit(y, form, u=u)
        rival = fit.model.replace(u_offset=50.0, B=0.1, R=1.0)
        assert fit.converged and fit.loglik > cj.loglik(rival, y, u)
        assert fit.model.u_offset[0] == pytest.approx(50, abs=0.03)
    assert any(values is not None for values in found)  # some were found only by their fit about the mean
