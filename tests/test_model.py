import copy
import pickle

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import canonjax as cj
from canonjax.model import require_one_model

BASE = {"F": [[0.5, 1], [0, 0.2]], "H": [1, 0], "Q": np.eye(2), "R": 2}


def test_what_is_left_out_is_zero():
    model = cj.Model(**BASE, B=[0, 1])
    assert (model.order, model.n_outputs, model.n_inputs, model.P0, model.dt) == (2, 1, 1, None, None)
    for name, shape in {
        "D": (1, 1),
        "S": (2, 1),
        "x0": (2,),
        "P0_diffuse": (2, 2),
        "u_offset": (1,),
        "delay": (1,),
    }.items():
        assert getattr(model, name).shape == shape and not np.any(getattr(model, name))
    assert model.R.dtype == np.float64 and cj.Model(**BASE).B.shape == (2, 0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"H": [[1], [0]]}, "H has shape .*transposed"),
        ({"F": np.ones((2, 3))}, "F has shape"),
        ({"R": None}, "R is None"),
        ({"F": [[np.nan, 0], [0, 0]]}, r"F\[0, 0\] is nan"),
        ({"F": np.eye(2) * 1j}, "real numbers"),
        ({"Q": [[1, 0.5], [0, 1]]}, "Q is not symmetric"),
        ({"Q": [[1, 2], [2, 1]]}, "Q is not positive semidefinite"),
        ({"P0": -np.eye(2)}, "P0 is not positive"),
        ({"S": [2, 0]}, "S is too large"),
        ({"dt": 0}, "dt must be"),
        ({"dt": "soon"}, "dt must be"),
        ({"B": [0, 1], "delay": 1.5}, "delay must be"),
        ({"B": [0, 1], "delay": [1, 2]}, "delay has 2 entries"),
        ({"F": np.zeros((3, 2, 2)), "R": np.ones((4, 1, 1))}, "leading axes"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        cj.Model(**BASE | changes)


@given(st.integers(0, 1000), st.lists(st.integers(-6, 6), min_size=3, max_size=3))
def test_singular_covariances_pass_in_any_units(seed, powers):
    root = np.random.default_rng(seed).standard_normal((3, 1)) * 10.0 ** np.array(powers)[:, None]
    assert_array_equal(cj.Model(np.eye(3), np.ones(3), root @ root.T, 0).Q, root @ root.T)


def test_a_model_is_immutable_and_owns_its_arrays():
    Q = np.eye(2)
    model = cj.Model(**BASE | {"Q": Q})
    Q[0, 0] = 7
    with pytest.raises(AttributeError, match="replace"):
        model.R = 3
    changed = model.replace(B=[0, 1], delay=2)
    assert np.asarray(model.Q)[0, 0] == 1 and (model.n_inputs, changed.n_inputs, changed.delay[0]) == (0, 1, 2)


def test_a_model_survives_transformations_and_copying():
    model = cj.Model(**BASE, B=[0, 1], dt=0.1, delay=3)
    batch = jax.jit(jax.vmap(lambda R: model.replace(R=R)))(np.arange(3.0))
    assert_array_equal(batch.R, np.arange(3.0).reshape(3, 1, 1))
    with pytest.raises(ValueError, match="batch"):
        require_one_model(batch)
    assert jax.jit(jax.grad(lambda model: -model.R.sum()))(model).R == -1
    for twin in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert repr(twin) == repr(model) and "delay=(3,)" in repr(twin)


def test_arrays_read_back_as_jax_arrays_wherever_they_are_first_read():
    inside, narrow = cj.Model(**BASE), cj.Model(**BASE)
    jax.jit(lambda x: inside.F @ x)(np.ones(2))
    with jax.enable_x64(False):
        assert narrow.F.dtype == np.float64
    for array in jax.tree.leaves((inside, narrow)):
        assert isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer)


def test_a_write_into_a_results_arrays_is_seen_by_the_next_call():
    model, y = jax.tree.map(np.array, cj.Model(**BASE)), np.arange(5.0)
    before = cj.loglik(model, y)
    model.R[...] *= 3
    assert before != cj.loglik(model, y) == cj.loglik(cj.Model(**BASE).replace(R=model.R), y)
