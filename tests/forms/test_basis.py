import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from reference import dense_posterior, random_model
from structured import in_wild_units, model_in, moved, random_basis, scrambled

import canonjax as cj
from canonjax.forms import Form, ljung, type1, type2, type3
from canonjax.forms.basis import basis_for
from canonjax.systems import transform

seeds = st.integers(0, 2**32 - 1)
indices = st.lists(st.integers(0, 3), min_size=1, max_size=3).filter(any)
makers = st.sampled_from([type1, type2, type3, lambda lengths: ljung(np.cumsum(lengths))])
forms = st.builds(lambda make, lengths: make(lengths), makers, indices)


def custom(order, **patterns):
    return Form("custom", order, patterns=tuple((k, tuple(map(tuple, v))) for k, v in patterns.items()))


def assert_fixed_entries(model, form):
    for name in "FHB":
        template = form.template(name, model.n_outputs, model.n_inputs)
        fixed = ~np.isnan(template)
        assert_array_equal(np.asarray(getattr(model, name))[fixed], template[fixed])


@given(forms, seeds)
def test_a_form_is_unique_under_a_change_of_basis(form, seed):
    rng, n = np.random.default_rng(seed), form.order
    model = model_in(form, rng, x0=rng.standard_normal(n), P0=np.eye(n), P0_diffuse=np.ones((n, n)))
    hidden = random_basis(rng, n) * 10 ** rng.uniform(-6, 6, (n, 1))
    found, T = cj.to_form(moved(model, hidden), form, return_transform=True)
    assert_allclose(T @ hidden, np.eye(n), atol=1e-8)
    for name, array in model.arrays().items():
        assert_allclose(getattr(found, name), array, atol=1e-8)
    assert_fixed_entries(found, form)


@given(indices, seeds)
def test_a_tour_of_the_forms_keeps_the_likelihood_and_the_impulse_response(lengths, seed):
    rng, n, m = np.random.default_rng(seed), sum(lengths), len(lengths)
    extras = {"x0": np.ones(n), "P0": np.eye(n), "y_offset": np.ones(m), "u_offset": [2], "dt": 0.5, "delay": 2}
    model = current = moved(model_in(type3(lengths), rng, **extras), random_basis(rng, n))
    y, u = rng.standard_normal((10, m)), rng.standard_normal((10, 1))
    set_a, best = cj.forms.parameter_set(model).indices, cj.forms.best_indices(model.F, model.H)
    for form in (type3(lengths), type1(set_a), type2(set_a), ljung(np.cumsum(best))):
        current = cj.to_form(current, form)
        assert_fixed_entries(current, form)
        assert current.dt == 0.5
        assert_allclose(dense_posterior(current, y, u)[0], dense_posterior(model, y, u)[0], rtol=1e-7)
        assert_allclose(cj.systems.impulse_response(current, 20), cj.systems.impulse_response(model, 20), atol=1e-7)


@given(forms, seeds)
def test_units_do_not_decide_whether_a_form_exists(form, seed):
    rng = np.random.default_rng(seed)
    model = scrambled(model_in(form, rng), rng)
    assert cj.systems.same_system(cj.to_form(model, form), model)
    generic = scrambled(random_model(rng, 4, 2), rng)
    for wrong in (type3((2, 2)), type2((3, 1)), type1((4, 0))):
        with pytest.raises(ValueError, match=r"other values.*\(2, 2\) for type1 and type2, and \(4, 0\) for type3"):
            cj.to_form(generic, wrong)


@given(forms, seeds)
def test_basis_for_takes_batches_of_noisy_estimates(form, seed):
    rng, n = np.random.default_rng(seed), form.order
    model, hidden = model_in(form, rng), np.array([[random_basis(rng, n) for _ in range(3)]] * 2)
    F, H = np.linalg.solve(hidden, np.asarray(model.F) @ hidden), np.asarray(model.H) @ hidden
    T = basis_for(form, F + 1e-6 * rng.standard_normal(F.shape), H + 1e-6 * rng.standard_normal(H.shape))
    assert_allclose(T, hidden, atol=1e-3)


@pytest.mark.parametrize("form", [type2((2, 1)), type3((2, 1)), cj.forms.free(3)])
def test_basis_for_survives_hopeless_members_of_a_batch(form):
    F = np.array([np.full((3, 3), value) for value in (0, np.nan, np.inf)])
    assert_array_equal(basis_for(form, F, np.ones((3, 2, 3))), [np.eye(3)] * 3)


def test_ljungs_form_of_the_thesis():
    form, x = ljung((3, 5, 9)), np.nan
    F = np.eye(9, k=1)
    F[[2, 4, 8]] = x
    assert_array_equal(form.template("F", 3), F)
    assert_array_equal(form.template("H", 3), np.eye(9)[[0, 3, 5]])
    assert_fixed_entries(cj.to_form(random_model(np.random.default_rng(0), 9, 3, 2), form), form)


def test_refusals_say_why():
    rng = np.random.default_rng(1)
    with pytest.raises(ValueError, match=r"not observable.*1 of its 2"):
        cj.to_form(scrambled(cj.Model(0.5 * np.eye(2), [1, 2], np.eye(2), 1), rng), type3((2,)))
    with pytest.raises(ValueError, match=r"dependent.*\(2, 2, 2\) for type3"):
        cj.to_form(scrambled(cj.thesis.experiment(2).model, rng), type3((6, 0, 0)))
    lags = cj.Model(0.99 * np.eye(8) + 0.01 * np.eye(8, k=1), np.eye(8)[0], np.eye(8), 1)
    with pytest.raises(ValueError, match="ill-conditioned"):
        cj.to_form(lags, type3((8,)))
    with pytest.raises(ValueError, match="has 3 states, expected the model's 8"):
        cj.to_form(lags, type3((3,)))
    with pytest.raises(ValueError, match="one for each output"):
        cj.to_form(lags, type3((4, 4)))
    with pytest.raises(ValueError, match="no basis changes D"):
        cj.to_form(random_model(rng, r=1), type1((2, 1), feedthrough=False))


def test_a_row_that_only_rounding_keeps_from_zero_is_no_state():
    rng = np.random.default_rng(2)
    model = moved(cj.Model(np.diag([0, 0.5]), np.eye(2), np.eye(2), np.eye(2)), random_basis(rng, 2))
    with pytest.raises(ValueError, match="dependent"):
        cj.to_form(model, type3((2, 0)))


def test_a_model_that_fits_comes_back_as_it_is():
    model = cj.Model([[0.5, 0], [0.1, 0.5]], [1, 1], np.eye(2), 1)
    assert cj.to_form(model, cj.forms.free(2)) is model
    assert cj.to_form(model, custom(2, F=[["a", 0.0], [None, "a"]])) is model


@given(seeds)
def test_custom_patterns_that_are_linear_in_the_basis(seed):
    rng = np.random.default_rng(seed)
    model = scrambled(random_model(rng, 3, 2, 1), rng)
    controller = custom(3, F=[[0.0, 0.0, None], [1.0, 0.0, None], [0.0, 1.0, None]], B=[[1.0], [0.0], [0.0]])
    reachable = custom(3, F=[[0.0, 1.0, 0.0], [0.0, 0.0, 1.0], [None] * 3], B=[[0.0], [0.0], [1.0]])
    measured = custom(3, H=[[1.0, 0.0, 0.0], [0.0, 1.0, 0.0]])
    for form in (controller, reachable, measured):
        found = cj.to_form(model, form)
        assert_fixed_entries(found, form)
        assert cj.systems.same_system(found, model)
    with pytest.raises(ValueError, match="does not fit the patterns"):
        cj.to_form(in_wild_units(random_model(rng, 2), rng), custom(2, F=[["a", 0.0], [0.0, "a"]]))


def test_transform():
    rng = np.random.default_rng(3)
    model, T = random_model(rng, r=1, correlated=True, P0=np.eye(3), x0=np.ones(3)), random_basis(rng, 3)
    for found in (transform(model, T), jax.jit(transform)(model, T)):
        jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-12), found, moved(model, T))
    with pytest.raises(ValueError, match="T is singular"):
        transform(model, np.arange(9).reshape(3, 3))
    with pytest.raises(ValueError, match=r"T has shape \(2, 2\)"):
        transform(model, np.eye(2))


def test_rounding_in_a_response_that_is_zero_is_no_reason_to_refuse():
    rng = np.random.default_rng(569647)
    model = moved(model_in(type3((1, 3, 1)), rng), random_basis(rng, 5))
    found = cj.to_form(cj.to_form(model, type3((1, 3, 1))), type1((1, 2, 2)))
    assert_allclose(cj.systems.spectrum(found, [0.1, 1, 3]), cj.systems.spectrum(model, [0.1, 1, 3]), rtol=1e-9)
