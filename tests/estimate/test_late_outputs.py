"""Records whose first rows have gaps, under the default start."""

import functools

import jax
import numpy as np
import pytest
from reference import draw

import canonjax as cj

FORM = cj.forms.custom(F=[[np.nan, 0], [0, np.nan]], H=np.eye(2), Q="diagonal", R="diagonal")


@functools.cache
def records():
    model = cj.Model(np.diag([0.9, 0.7]), np.eye(2), np.eye(2), 0.5 * np.eye(2))
    ys = np.array(cj.simulate(model, 400, key=jax.random.key(0), runs=4).y)[:, 100:]
    ys[:, 150] = np.nan
    return ys


@pytest.mark.parametrize("rows", [1, 20, 500])
def test_rows_before_the_first_output_change_nothing(rows):
    y = records()[0]
    padded = np.vstack([np.full((rows, 2), np.nan), y])
    clean, fit = cj.fit(y, FORM), cj.fit(padded, FORM)
    assert fit.converged and fit.loglik == pytest.approx(cj.loglik(fit.model, padded), abs=1e-8)
    for name in ("params", "params_stderr", "aic", "bic"):
        np.testing.assert_allclose(getattr(fit, name), getattr(clean, name), rtol=1e-6)


def test_a_record_without_outputs_changes_nothing():
    y = records()[0]
    np.testing.assert_allclose(cj.fit([np.full((30, 2), np.nan), y], FORM).params, cj.fit(y, FORM).params, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 5, 30])
def test_an_output_that_begins_late_has_the_pole_of_the_stationary_likelihood(rows):
    for y in records().copy():
        y[:rows, 1] = np.nan
        fit, exact = cj.fit(y, FORM), cj.fit(y, FORM, start="stationary")
        assert fit.converged and fit.loglik == pytest.approx(cj.loglik(fit.model, y), abs=1e-8)
        assert abs(fit.model.F - exact.model.F)[1, 1] < 0.25 * fit.stderr.F[1, 1]


@pytest.mark.slow
@pytest.mark.parametrize("rows", [5, 10])
def test_late_outputs_that_alone_show_a_mode_beside_many_early_ones(rows):
    H = np.repeat(np.eye(2), [4, 2], axis=0)
    form = cj.forms.custom(F=[[np.nan, 0], [0, np.nan]], H=H, Q="diagonal", R="diagonal")
    for seed in range(4):
        y = draw(cj.Model(np.diag([0.5, 0.8]), H, np.eye(2), np.eye(6)), 150, np.random.default_rng(seed))[40:]
        y[:rows, 4:] = np.nan
        fit, exact = cj.fit(y, form), cj.fit(y, form, start="stationary")
        assert fit.converged and abs(fit.model.F - exact.model.F)[1, 1] < 0.03


@pytest.mark.slow
def test_a_slow_transient_keeps_the_usual_width():
    """The first output has covered a tenth of its way, so its first state lies 36 standard deviations out."""
    y = records()[0].copy()
    y[:, 0] = np.exp(-np.arange(300) / 3000) + 1e-5 * np.random.default_rng(0).standard_normal(300)
    y[0, 1] = np.nan
    model = cj.fit(y, FORM).model
    assert 1 / (1 - model.F[0, 0]) == pytest.approx(3000, rel=0.01)
    assert model.P0_diffuse[0, 0] == pytest.approx(1e4 * np.nanvar(y[:, 0]) / 2, rel=0.01)


def test_an_input_that_moves_only_before_the_first_output_is_refused():
    y, u = records()[0, :, 0].copy(), np.arange(300.0).clip(0, 5)
    y[:10] = np.nan
    with pytest.raises(ValueError, match="in the rows from the first output on"):
        cj.fit(y, cj.forms.free(1), u=u)
