import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import as_numpy, draw, random_model, riccati

import canonjax as cj
from canonjax.kalman.long_runs import normals_at
from canonjax.kalman.roots import root
from canonjax.kalman.simulate import run_keys, simulate_runs
from canonjax.study.chunks import simulated_outputs

RNG = np.random.default_rng(0)
MODEL = random_model(RNG, r=2, correlated=True, x0=[1, 2, 3], y_offset=[5, -5], u_offset=[1, 0], delay=[0, 2])
U = RNG.standard_normal((6, 2))
KEY = jax.random.key(0)


def test_noise_and_first_state_have_the_models_law():
    runs, s = 20_000, as_numpy(MODEL)
    result = cj.simulate(MODEL.replace(P0_diffuse=1e9 * np.eye(3)), 6, key=KEY, u=U, runs=runs)
    x, y, drive = np.asarray(result.x), np.asarray(result.y), np.array([U[3, 0] - 1, U[1, 1]])
    w, v = x[:, 4] - x[:, 3] @ s.F.T - s.B @ drive, y[:, 3] - x[:, 3] @ s.H.T - s.D @ drive - s.y_offset
    none = np.zeros((3, 5))
    cov = np.block([[riccati(MODEL), none], [none.T, np.block([[s.Q, s.S], [s.S.T, s.R]])]])
    white = np.linalg.solve(np.linalg.cholesky(cov), np.c_[x[:, 0] - s.x0, w, v].T)
    assert np.abs(white.mean(1)).max() < 4.5 / np.sqrt(runs)
    assert np.abs(np.cov(white) - np.eye(8)).max() < 4.5 * np.sqrt(2 / runs)


def test_without_noise_it_is_the_systems_response():
    quiet = MODEL.replace(Q=np.zeros((3, 3)), R=np.zeros((2, 2)), S=None, P0=np.zeros((3, 3)))
    np.testing.assert_allclose(cj.simulate(quiet, 6, key=KEY, u=U).y, draw(quiet, 6, RNG, U), atol=1e-12)


def test_a_run_depends_only_on_its_key_and_inputs():
    three = cj.simulate(MODEL, 6, key=KEY, u=U, runs=3)
    np.testing.assert_array_equal(cj.simulate(MODEL, 6, key=jax.random.PRNGKey(0), u=U).y, three.y[0])
    np.testing.assert_array_equal(simulate_runs(MODEL, 6, run_keys(KEY, [2]), U).y[0], three.y[2])
    own = cj.simulate(MODEL, 6, key=KEY, u=np.stack([U, -U, U]), runs=3)
    assert [np.allclose(a, b) for a, b in zip(own.y, three.y, strict=True)] == [True, False, True]


def test_jit_vmap_and_grad():
    def total(scale, key):
        return cj.simulate(MODEL.replace(Q=scale * MODEL.Q, P0=np.eye(3)), 6, key=key, u=U).y.sum()

    keys = jax.random.split(KEY, 2)
    slopes = jax.jit(jax.vmap(jax.grad(total), (None, 0)))(2.0, keys)
    np.testing.assert_allclose(slopes, [(total(2 + 1e-5, k) - total(2 - 1e-5, k)) / 2e-5 for k in keys], rtol=1e-6)


def test_draws_by_position_are_jaxs_own():
    whole = jax.random.normal(KEY, (4, 50_000), np.float32).ravel()
    positions = np.arange(7, 200_000, 3, dtype=np.uint32)
    np.testing.assert_allclose(jax.jit(normals_at)(jax.random.key_data(KEY), positions), whole[positions], rtol=1e-12)


LONG = np.random.default_rng(1).standard_normal((2, 120_001, 2))


@pytest.mark.parametrize(
    ("generator", "partitionable"), [("threefry2x32", True), ("threefry2x32", False), ("rbg", True)]
)
def test_a_long_run_is_the_same_in_pieces_and_under_jit(generator, partitionable):
    with jax.threefry_partitionable(partitionable):
        keys = run_keys(jax.random.key(0, impl=generator), [0, 1])
        plain, traced = (
            simulate_runs(MODEL, 120_001, keys, LONG),
            jax.jit(lambda: simulate_runs(MODEL, 120_001, keys, LONG))(),
        )
    assert isinstance(plain.y, jax.Array)
    np.testing.assert_allclose(plain.y, traced.y, atol=1e-11, rtol=0)
    np.testing.assert_allclose(plain.x, traced.x, atol=1e-11, rtol=0)


def test_a_study_gets_the_same_long_runs():
    three = cj.simulate(MODEL, 120_001, key=KEY, u=LONG[0], runs=3)
    np.testing.assert_array_equal(simulated_outputs(MODEL, 120_001, KEY, range(1, 3), LONG[0]), three.y[1:])
    unstable = MODEL.replace(F=1.1 * np.eye(3), P0=np.eye(3))
    with pytest.raises(ValueError, match="overflows"):
        cj.simulate(unstable, 120_001, key=KEY, u=LONG[0])
    with pytest.raises(ValueError, match="overflows"):
        simulated_outputs(unstable, 120_001, KEY, range(2), LONG[0])


def test_frame_has_the_inputs_index():
    times = pd.date_range("2020-01-01", periods=6, freq="D")
    frame = cj.simulate(MODEL, 6, key=KEY, u=pd.DataFrame(U, times)).to_frame()
    assert frame.index.equals(times) and list(frame) == ["y1", "y2", "x1", "x2", "x3"]


@given(st.integers(0, 10**6), st.integers(0, 6))
def test_root_of_a_singular_covariance_in_any_units(seed, rank):
    rng = np.random.default_rng(seed)
    factor, units = rng.standard_normal((6, rank)), 10.0 ** rng.uniform(-6, 6, (6, 1))
    found = np.asarray(jax.jit(root)((units * factor) @ (units * factor).T)) / units
    np.testing.assert_allclose(found @ found.T, factor @ factor.T, atol=1e-9)


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        ("key must come from", {"key": 0}),
        ("expected a single key", {"key": jax.random.split(KEY)}),
        ("u is missing", {"u": None}),
        ("u has 5 rows", {"u": U[:5]}),
        ("u is nan in row 0", {"u": U * np.nan}),
        ("u holds 2 records", {"u": np.stack([U, U]), "runs": 3}),
        ("runs must be", {"runs": 0}),
        ("overflows", {"model": MODEL.replace(F=1e100 * np.eye(3), P0=np.eye(3))}),
    ],
)
def test_bad_input_is_named(message, changes):
    with pytest.raises(ValueError, match=message):
        cj.simulate(**({"model": MODEL, "steps": 6, "key": KEY, "u": U} | changes))


def test_a_very_wide_P0_is_drawn_from_in_full():
    first = cj.simulate(cj.Model(0.5, 1, 1, 1, P0=1e12), 1, key=jax.random.key(0), runs=2000).x
    np.testing.assert_allclose(np.std(first), 1e6, rtol=0.1)
