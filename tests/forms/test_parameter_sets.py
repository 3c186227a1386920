import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from structured import moved, random_basis, scrambled

import canonjax as cj
from canonjax.forms import ParameterSet, parameter_set


def model_of(F, H):
    return cj.Model(F, H, np.eye(len(F)), np.eye(len(H)))


def test_set_a_of_the_thesis_example():
    found = parameter_set(model_of([[0, -1, 0], [1, 0, 1], [1, 1, 0]], [[1, 1, 0], [1, 1, 0]]))
    assert found.indices == (3, 0)
    assert found.coefficients == pytest.approx({(1, 1, 0): -1, (1, 1, 1): 0, (1, 1, 2): 0, (2, 1, 0): 1})


def test_types_1_and_2_of_the_thesis_examples():
    numbers = ParameterSet("A", (3, 0), {(1, 1, 0): -1, (2, 1, 0): 0.7})
    assert_array_equal(np.vstack(numbers.matrices()), [[0, 1, 0], [0, 0, 1], [-1, 0, 0], [1, 0, 0], [0.7, 0, 0]])
    assert_allclose(np.vstack(numbers.matrices("type2")), [[0, 0, -1], [1, 0, 0], [0, 1, 0], [0, 0, 1], [0, 0, 0.7]])
    F, H = ParameterSet("A", (1, 2), {(1, 1, 0): 2, (1, 2, 0): 3, (2, 1, 0): 4, (2, 2, 0): 5, (2, 2, 1): 6}).matrices()
    assert_array_equal(F, [[2, 3, 0], [0, 0, 1], [4, 5, 6]])
    assert_array_equal(H, [[1, 0, 0], [0, 1, 0]])


def test_type_3_of_the_thesis_example():
    # Printed with p = (2, 0, 0), the key (2, 2, 1) and a last row of H that disagree with its own F.
    first = {(1, 1, 0): -0.3, (1, 1, 1): 0.7, (2, 1, 0): 0.6, (2, 1, 1): 0.6}
    third = {(3, 1, 0): 0.3, (3, 1, 1): 0.5, (3, 3, 0): 0.4, (3, 3, 1): 0.4}
    F, H = ParameterSet("B", (2, 0, 2), first | third).matrices()
    assert_array_equal(F, [[0, 1, 0, 0], [-0.3, 0.7, 0, 0], [0, 0, 0, 1], [0.3, 0.5, 0.4, 0.4]])
    assert_array_equal(H, [[1, 0, 0, 0], [0.6, 0.6, 0, 0], [0, 0, 1, 0]])


@given(st.sampled_from("AB"), st.lists(st.integers(0, 3), min_size=1, max_size=3).filter(any), st.integers(0, 2**32))
def test_a_set_is_invariant_independent_and_complete(kind, indices, seed):
    rng = np.random.default_rng(seed)
    numbers = ParameterSet(kind, indices, {k: rng.uniform(-1, 1) for k in ParameterSet(kind, indices, {}).coefficients})
    for form in ("type1", "type2", "type3"):
        F, H = numbers.matrices(form)
        for i, index in enumerate(indices):
            terms = [c * H[j - 1] @ np.linalg.matrix_power(F, k) * (row == i + 1)
                     for (row, j, k), c in numbers.coefficients.items()]  # fmt: skip
            assert_allclose(sum(terms), H[i] @ np.linalg.matrix_power(F, index), atol=1e-8)
    model = model_of(*numbers.matrices())
    found = parameter_set(moved(model, random_basis(rng, model.order)), kind)
    assert found.coefficients == pytest.approx(numbers.coefficients, abs=1e-8)
    assert found.indices == parameter_set(scrambled(model, rng), kind).indices == tuple(indices)


@pytest.mark.parametrize("indices", [(2, 2, 2), (3, 0, 1), (1, 3, 2)])
def test_types_2_and_3_have_one_free_entry_for_each_coefficient(indices):
    for kind, name in (("A", "type2"), ("B", "type3")):
        numbers = ParameterSet(kind, indices, {})
        assert sum(np.isnan(numbers.form(name).template(a, 3)).sum() for a in "FH") == len(numbers.coefficients)


def test_refusals():
    with pytest.raises(ValueError, match=r"has the key \(1, 2, 1\)"):
        ParameterSet("A", (1, 2), {(1, 2, 1): 1})
    with pytest.raises(ValueError, match="expected a finite number"):
        ParameterSet("A", (1,), {(1, 1, 0): np.nan})
    with pytest.raises(ValueError, match="not observable"):
        parameter_set(model_of(np.eye(2), [[1, 1]]))
