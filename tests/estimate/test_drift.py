"""An integrator is fitted about the input at which it rests."""

import dataclasses
import json

import jax
import numpy as np
import pytest
from reference import draw

import canonjax as cj
from canonjax.estimate import drift
from canonjax.estimate.intervals import delta_method
from canonjax.estimate.pool import stack
from canonjax.records import as_records
from canonjax.study.chunks import as_chunk, joined

TANK = cj.Model(1.0, 1.0, 1e-4, 1e-2, B=0.1, u_offset=50.0)


def experiment(model, length, rng, excess):
    u = 50 + excess + rng.standard_normal((length // 10, 1)).repeat(10, axis=0)
    return draw(model.replace(x0=rng.normal(10, 1)), length, rng, u), u


@pytest.mark.slow
def test_many_experiments():
    rng = np.random.default_rng(0)
    ys, us = map(list, zip(*(experiment(TANK, 200, rng, 0.5) for _ in range(5)), strict=True))
    fit = cj.fit(ys, cj.forms.ljung([1]), u=us)
    assert fit.converged and fit.start == "estimated"
    assert fit.model.u_offset[0] == pytest.approx(50, abs=0.03) and fit.model.Q[0, 0] < 2e-4


def tank(p):
    return cj.Model(1.0, 1.0, 1e-4, p["r"], B=1 / p["area"])


FORM = cj.forms.physical(tank, {"area": 5.0, "r": 0.5}, positive=("area", "r"))
STEP = 50.0 + (np.arange(500)[:, None] > 50)


@pytest.mark.slow
def test_a_pole_that_noise_hides_from_the_subspace_estimate(monkeypatch):
    truth = TANK.replace(R=1.0)
    found, original = [], drift._about_its_rest
    monkeypatch.setattr(drift, "_about_its_rest", lambda *given: found.append(given[-1]) or original(*given))
    for seed in range(6):
        y, u = experiment(truth, 500, np.random.default_rng(seed), 0.1)
        fit = cj.fit(y, FORM, u=u)
        rival = fit.model.replace(u_offset=50.0, B=0.1, R=1.0)
        assert fit.converged and fit.loglik > cj.loglik(rival, y, u)
        assert fit.model.u_offset[0] == pytest.approx(50, abs=0.03)
    assert any(values is not None for values in found)  # some were found only by their fit about the mean


def regression_covariance(model):
    """Of B and B u_offset after STEP: the level is a constant, plus B times the inputs' sum, less a ramp."""
    k = np.arange(len(STEP))
    X = np.c_[np.cumsum(STEP) - STEP[:, 0], -k, np.ones(len(k))]
    noise = float(model.Q[0, 0]) * np.minimum.outer(k, k) + float(model.R[0, 0]) * np.eye(len(k))
    return np.linalg.inv(X.T @ np.linalg.solve(noise, X))[:2, :2]


def regression_stderr(model):
    """Of B and u_offset."""
    B, u_offset = float(model.B[0, 0]), float(model.u_offset[0])
    slopes = np.array([[1, 0], [-u_offset / B, 1 / B]])
    return np.sqrt(np.diag(slopes @ regression_covariance(model) @ slopes.T))


def outflow(model):
    return (model.B @ model.u_offset)[0]


@pytest.fixture(scope="module")
def step_fit():
    return cj.fit(draw(TANK.replace(R=1.0), len(STEP), np.random.default_rng(0), STEP), FORM, u=STEP)


def test_error_bars_are_those_of_the_regression(step_fit):
    fit, expected = step_fit, regression_stderr(step_fit.model)
    assert fit.u_offset_estimated and fit.names == ("area", "r", "y_offset[0]") and fit.df == 3
    # The error bars' information about r is that of the record, which couples it slightly to the rest.
    np.testing.assert_allclose([fit.stderr.B[0, 0], fit.stderr.u_offset[0]], expected, rtol=1e-3)
    np.testing.assert_allclose(np.sqrt(fit.cov[0, 0]), expected[0] * fit.params[0] ** 2, rtol=1e-3)
    np.testing.assert_allclose(fit.delta(outflow).stderr ** 2, regression_covariance(fit.model)[1, 1], rtol=2e-3)
    assert "u_offset[0]" in fit.summary() and "4, with 3 degrees" in fit.summary()


def test_a_batch_in_which_only_some_runs_estimate_it(step_fit, tmp_path):
    known = step_fit.with_source(resting=frozenset())
    assert known.df == 2 and known.stderr.u_offset == 0 and "u_offset" not in known.summary()
    records = as_records([step_fit.records.y[0]] * 2, STEP)
    both = jax.tree.map(lambda leaf: np.array([leaf, leaf]), step_fit)
    both = dataclasses.replace(both, run=np.arange(2)).with_source(records=records, independent=True)
    chunks = [
        as_chunk(jax.tree.map(lambda leaf: np.array([leaf]), fit), i, True, stack([fit.error_bars]))
        for i, fit in enumerate((step_fit, known))
    ]
    cj.save(both, tmp_path / "fits.json")
    loaded = cj.load(tmp_path / "fits.json").with_source(layout=both.layout)
    for fits in (both, loaded, joined(chunks[::-1], 2, both.source, step_fit.model)):
        assert fits.u_offset_estimated.tolist() == [True, False] and fits.df.tolist() == [3, 2]
        np.testing.assert_allclose(fits.cov, [step_fit.cov, known.cov], rtol=1e-9)
        np.testing.assert_allclose(fits[0].stderr.u_offset, step_fit.stderr.u_offset, rtol=1e-9)
    np.testing.assert_allclose(delta_method(loaded, outflow).stderr[0], step_fit.delta(outflow).stderr, rtol=1e-9)


def test_a_file_keeps_it(step_fit, tmp_path):
    cj.save(step_fit, path := tmp_path / "fit.json", error_bars=False)
    assert "u_offset[0]" in cj.load(path).summary()
    cj.save(step_fit, path)
    np.testing.assert_array_equal(cj.load(path).error_bars.axes, step_fit.error_bars.axes)
    root = np.array(json.loads(path.read_text())["error_bars"]["axes"]["data"])[:, : step_fit.df]
    np.testing.assert_allclose((root @ root.T)[:2, :2], step_fit.cov[:2, :2], rtol=1e-9)


def test_a_study_and_a_bootstrap_count_it(step_fit, tmp_path):
    truth, key = TANK.replace(R=1.0), jax.random.key(0)
    study = cj.monte_carlo(truth, FORM, len(STEP), runs=2, key=key, u=STEP, checkpoint=tmp_path)
    bound, expected = study.bound, regression_stderr(truth)
    np.testing.assert_allclose([bound.stderr.B[0, 0], study.table().bound[500, "u_offset[0]"]], expected, rtol=1e-6)
    np.testing.assert_allclose(bound.information[0, 0] ** -0.5, bound.params_stderr[0], rtol=1e-6)
    assert bound.null_space.shape == (3, 1)

    (path,) = tmp_path.glob("*.npz")  # as it was written before the error bars counted the offset
    np.savez(path, **{name: array for name, array in dict(np.load(path)).items() if name != "resting"})
    again = cj.monte_carlo(truth, FORM, len(STEP), runs=2, key=key, u=STEP, checkpoint=tmp_path)
    assert again.fits.u_offset_estimated.all()

    runs = cj.bootstrap(step_fit, runs=2, key=key)
    assert runs.stderr.u_offset[0] == pytest.approx(np.std(runs.fits.model.u_offset, ddof=1))
