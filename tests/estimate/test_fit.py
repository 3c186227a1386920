"""Fits of the thesis's first system. The tests share its form, so that little is compiled."""

import jax
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import draw, random_model

import canonjax as cj
from canonjax.kalman.simulate import run_keys, simulate_runs

TRUTH, FORM = cj.thesis.experiment(1).model, cj.thesis.experiment(1).form
ADAM = optax.adam(optax.cosine_decay_schedule(0.03, 6000))  # at a constant rate Adam never settles


def record(seed, N=5000):
    return draw(TRUTH, N, np.random.default_rng(seed))


@pytest.fixture(scope="module")
def fit():
    return cj.fit(record(0), FORM)


def assert_fixed_entries_kept(model):
    for name in "FH":
        template = FORM.template(name, 2)
        assert (np.isnan(template) | (template == np.asarray(getattr(model, name)))).all()
    assert not np.any(model.S)


def test_the_default_fit_finds_the_system(fit):
    assert fit.converged and fit.status.startswith("converged")
    np.testing.assert_allclose(fit.loglik, cj.loglik(fit.model, record(0)), rtol=1e-12)
    np.testing.assert_allclose(fit.model.F, TRUTH.F, atol=0.25)
    np.testing.assert_allclose(cj.steady_state(fit.model).Sigma_e, cj.steady_state(TRUTH).Sigma_e, atol=0.25)
    assert_fixed_entries_kept(fit.model)
    assert dict(zip(fit.names, fit.params, strict=True))["F[2,1]"] == fit.model.F[2, 1]


def test_the_trace_rises_to_the_result(fit):
    assert len(fit.trace.loglik) == fit.iterations + 1
    assert np.diff(fit.trace.loglik).min() >= 0 and fit.trace.loglik[-1] == fit.loglik


def test_every_start_ends_at_the_same_maximum(fit):
    singular = TRUTH.replace(Q=np.diag([0, 0, 1.0]))
    far = TRUTH.replace(Q=1e3 * np.eye(3), R=1e-2 * np.eye(2))
    other_basis = cj.systems.transform(TRUTH, np.random.default_rng(0).standard_normal((3, 3)))
    for init in (TRUTH, singular, far, other_basis):
        assert cj.fit(record(0), FORM, init=init).loglik == pytest.approx(fit.loglik, abs=1e-4)


def test_autodiff_ends_at_the_same_maximum(fit):
    checked = cj.fit(record(0), FORM, method="gradient")
    assert checked.converged and checked.loglik == pytest.approx(fit.loglik, abs=1e-4)
    np.testing.assert_allclose(checked.model.F, fit.model.F, atol=1e-3)


@pytest.mark.slow
def test_a_long_flat_slope_is_not_taken_for_the_maximum():
    """On this record the local model promises under 1e-4 nat at a point from which 0.057 nat can be gained."""
    model, form, *_ = cj.thesis.experiment(3)
    y = simulate_runs(model, 10_000, run_keys(jax.random.key(103), [673])).y[0]
    fit = cj.fit(y, form)
    assert fit.converged
    assert cj.fit(y, form, init=fit.model, tol=0, max_iter=200).loglik < fit.loglik + 1e-3


@pytest.mark.slow
def test_any_optax_optimizer_can_be_passed(fit):
    checked = cj.fit(record(0), FORM, method="gradient", optimizer=ADAM, init=TRUTH, max_iter=6000)
    assert checked.loglik == pytest.approx(fit.loglik, abs=0.01)


@pytest.mark.slow
def test_an_optimizer_that_loses_ground_still_runs_to_the_end():
    ran = cj.fit(record(0), FORM, method="gradient", optimizer=ADAM, init=TRUTH, tol=0, max_iter=600)
    assert np.diff(ran.trace.loglik).min() < 0
    assert ran.iterations == 600 and "max_iter" in ran.status


@settings(max_examples=10)
@given(st.tuples(st.floats(-6, 6), st.floats(-6, 6)), st.floats(-1e4, 1e4))
def test_units_and_levels_do_not_matter(fit, exponents, level):
    scales = 10.0 ** np.array(exponents)
    scaled = cj.fit((record(0) + level) * scales, FORM)
    assert scaled.loglik + 5000 * np.log(scales).sum() == pytest.approx(fit.loglik, abs=1e-5)
    np.testing.assert_allclose(scaled.model.F, fit.model.F, atol=1e-5)
    np.testing.assert_allclose(scaled.model.y_offset / scales - level, fit.model.y_offset, atol=1e-5)


@pytest.mark.parametrize("seed", range(4))
def test_plain_em_never_lowers_the_likelihood_and_admits_stopping_short(seed):
    y = record(seed)
    plain = cj.fit(y, FORM, method="em-plain", max_iter=60, keep_path=True)
    assert np.diff(plain.trace.loglik).min() > 0
    assert_fixed_entries_kept(plain.trace.model)
    assert not plain.converged and "max_iter" in plain.status
    assert 0.2 < plain.remaining / (cj.fit(y, FORM).loglik - plain.loglik) < 5
    tenth = jax.tree.map(lambda leaf: leaf[10], plain.trace.model)
    np.testing.assert_allclose(cj.loglik(tenth, y), plain.trace.loglik[10], rtol=1e-12)


@pytest.mark.parametrize("method", ["em", "em-plain", "gradient"])
@pytest.mark.parametrize("count", [0, 3, 70])
def test_no_tolerance_runs_exactly_max_iter(method, count):
    ran = cj.fit(record(0), FORM, method=method, init=TRUTH, tol=0, max_iter=count)
    assert ran.iterations == count and len(ran.trace.loglik) == count + 1 and not ran.converged


def test_a_batch_equals_its_single_fits_and_a_bad_run_spoils_no_other():
    ys = [record(seed, 3000 + 500 * seed) for seed in range(5)]
    ys[1][7, 0], ys[3][:, 1] = np.inf, 4.0
    fits = cj.fit_batch(ys, FORM)
    assert fits.converged.tolist() == [True, False, True, False, True]
    assert fits[:0].stderr.F.shape == (0, 3, 3)
    assert "row 7" in fits.status[1] and "constant" in fits[3].status and np.isnan(fits.loglik[[1, 3]]).all()
    for i in (0, 2, 4):
        assert fits[i].loglik == pytest.approx(cj.fit(ys[i], FORM).loglik, abs=1e-5)
        assert (fits.trace.loglik[i, fits.iterations[i] :] == fits.loglik[i]).all()
    np.testing.assert_array_equal(cj.fit_batch(ys[4:], FORM).params[0], fits.params[4])
    again = cj.fit_batch(ys, FORM, init=fits.model)
    np.testing.assert_allclose(again.loglik, fits.loglik, atol=1e-4)


def test_a_new_record_length_compiles_nothing(fit, caplog):
    with jax.log_compiles():
        cj.fit(record(5, 7777), FORM)
    assert "Compiling" not in caplog.text


def test_later_changes_to_the_array_leave_the_fit_alone():
    y = record(0)
    kept = cj.fit(y, FORM)
    y[:] = 0
    np.testing.assert_array_equal(kept.records.y[0], record(0))


def spoiled(column):
    y = record(0, 200)
    y[:, 1] = column(y)
    return y


@pytest.mark.parametrize(
    ("y", "options", "cause"),
    [
        (record(0, 200).T, {}, "transposed"),
        (record(0, 200)[:, 0], {}, "indices"),
        (record(0, 8), {}, "too few samples"),
        (np.where(np.arange(200)[:, None] % 25, np.nan, record(0, 200)), {}, "too few samples"),
        (spoiled(lambda y: 3.0), {}, "constant"),
        (spoiled(lambda y: 2 * y[:, 0]), {}, "duplicates"),
        (spoiled(lambda y: np.inf), {}, "inf in row 0"),
        (spoiled(lambda y: np.nan), {}, "all missing"),
        (record(0, 200), {"u": np.r_[np.ones(50), np.nan, np.zeros(149)]}, "row 50"),
        (record(0, 200), {"u": np.ones(199)}, "199 rows"),
        (record(0, 200), {"method": "newton"}, "method must be one of"),
        (record(0, 200), {"start": "rest"}, "start must be one of"),
        (record(0, 200), {"tol": -1}, "tol"),
        (record(0, 200), {"max_iter": 2.5}, "max_iter"),
        (record(0, 200), {"optimizer": optax.adam(0.1)}, "gradient"),
        (record(0, 200), {"delay": [3]}, "delay"),
        (record(0, 200), {"init": cj.Model(0.5, 1, 1, 1)}, "init has 1 states"),
        (record(0, 200), {"init": "truth"}, "init must be"),
    ],
)
def test_bad_input_names_its_cause(y, options, cause):
    with pytest.raises(ValueError, match=cause):
        cj.fit(y, FORM, **options)


def test_a_batch_needs_several_records():
    with pytest.raises(ValueError, match="one record"):
        cj.fit_batch(record(0), FORM)


@pytest.mark.slow
def test_a_start_with_far_too_little_noise_is_no_spike():
    y = 1e7 * draw(cj.Model(0.9, 1, 1, 1), 300, np.random.default_rng(0))
    y[50:53] = np.nan
    inits = cj.Model(0.5, 1, 1, 1), cj.Model(0.9, 1, 1e14, 1e14)
    far, near = (cj.fit(y, cj.forms.custom(H=1), start="stationary", init=init) for init in inits)
    assert far.converged and far.loglik == pytest.approx(near.loglik, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("noise", "records", "N"), [("innovations", 5, 30), ("full", 1, 120)])
def test_an_estimated_first_state_reports_its_models_own_likelihood(noise, records, N):
    """Such fits often end with P0 far below the steady P, where a correction to the steady filter has no digits."""
    for seed in range(12):
        rng = np.random.default_rng(seed)
        truth = random_model(rng, 2, 1, P0=np.eye(2))
        ys = [draw(truth, N, rng) for _ in range(records)]
        fit = cj.fit(ys, cj.forms.type1([2], noise=noise), start="estimated")
        assert fit.loglik == pytest.approx(cj.loglik(fit.model, ys), abs=1e-2)
