import itertools

import numpy as np
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st
from reference import random_model
from structured import scrambled

import canonjax as cj
from canonjax.forms import best_indices, count_structures, ranked_indices, structures


@given(st.integers(1, 5), st.integers(1, 4), st.booleans())
def test_structures_are_all_the_tuples_of_that_sum(order, outputs, allow_zero):
    candidates = itertools.product(range(order, -allow_zero, -1), repeat=outputs)
    expected = [lengths for lengths in candidates if sum(lengths) == order]
    assert structures(order, outputs, allow_zero=allow_zero) == expected
    assert count_structures(order, outputs, allow_zero=allow_zero) == len(expected)


def test_too_many_structures_are_refused():
    with pytest.raises(ValueError, match="the limit"):
        structures(50, 20)


@given(st.sampled_from([(1, 3), (2, 5), (5, 2), (9, 6)]), st.integers(0, 2**32))
def test_the_ranking_depends_on_neither_basis_nor_units(shape, seed):
    rng = np.random.default_rng(seed)
    model = random_model(rng, *shape)
    first, second = (ranked_indices(m.F, m.H, m.Q) for m in (model, scrambled(model, rng)))
    assert [lengths for lengths, _ in first] == [lengths for lengths, _ in second]
    assert [number for _, number in first] == pytest.approx([number for _, number in second])


def test_nearly_equal_outputs_do_not_both_get_states():
    F, H = np.diag([0.8, -0.7]), [[1, 1], [1, 1 + 1e-6]]
    ranking = ranked_indices(F, H, np.eye(2))
    assert ranking[-1][0] == (1, 1)
    assert ranking[-1][1] > 1e5 * ranking[0][1]


def test_an_output_that_is_mostly_noise_gets_no_state():
    assert best_indices([[0.5]], [[1e-4], [1]], [[1]], output_var=[1, 2]) == (0, 1)


def test_a_large_system_gets_a_form_that_keeps_its_accuracy():
    model = random_model(np.random.default_rng(0), 50, 20)
    lengths = best_indices(model.F, model.H, scipy.linalg.solve_discrete_lyapunov(model.F, model.Q))
    assert cj.systems.same_system(cj.to_form(model, cj.forms.ljung(np.cumsum(lengths))), model, tol=1e-9)


@pytest.mark.parametrize("value", [0, np.nan])
@pytest.mark.parametrize("outputs", [2, 8])
def test_a_hopeless_system_gets_an_infinite_condition(value, outputs):
    lengths, condition = ranked_indices(np.full((8, 8), value), np.ones((outputs, 8)), np.full((8, 8), value))[0]
    assert (sum(lengths), condition) == (8, np.inf)


def test_a_wrong_shape_is_named():
    with pytest.raises(ValueError, match=r"state_cov has shape \(2, 2\), expected \(3, 3\)"):
        best_indices(np.eye(3), np.ones((2, 3)), np.eye(2))
