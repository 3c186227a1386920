"""The route of large batches. Without a GPU, the CPU stands in for the accelerator."""

import chex
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import canonjax as cj
from canonjax import devices
from canonjax.estimate import batch, rounds, survey
from canonjax.estimate.pool import DevicePool, Pool, stack, zero_rows
from canonjax.estimate.problem import Problem, Route
from canonjax.linalg import recurrence_in_blocks

MODEL, FORM = cj.Model(0.7, 1.0, 1.0, 1.0, B=0.5, y_offset=3.0, delay=2), cj.forms.ljung([1])


@pytest.fixture
def accelerator(monkeypatch):
    device = jax.devices()[0]
    monkeypatch.setattr(devices, "accelerators", lambda: [device])
    monkeypatch.setattr(batch, "FEWEST_ON_ACCELERATOR", 20)
    monkeypatch.setattr(rounds, "_WIDEST", 32)
    monkeypatch.setattr(rounds, "_RUNS_A_CORE", 12 / rounds.cores())
    return device


def records(runs, steps=500):
    u = np.random.default_rng(0).normal(2.0, 5.0, (runs, steps, 1))
    return np.array(cj.simulate(MODEL, steps, key=jax.random.key(0), u=u, runs=runs).y), u


@pytest.mark.slow
@pytest.mark.parametrize(("method", "delay"), [("em", 0), ("em", 2), ("em-plain", 0)])
def test_a_wide_batch_gives_the_fits_of_the_host(accelerator, monkeypatch, method, delay):
    ys, u = records(25)
    u = np.roll(u, 2 - delay, axis=1)
    ys[3], ys[7, 5], u[11] = 1.0, np.inf, 0.0
    wide, advance = [], rounds.Rounds._on_accelerator
    monkeypatch.setattr(rounds.Rounds, "_on_accelerator", lambda *given: wide.append(1) or advance(*given))
    options = {"u": u, "delay": delay, "method": method} | ({} if method == "em" else {"max_iter": 60, "tol": 0})
    fits = cj.fit_batch(ys, FORM, **options)
    monkeypatch.setattr(batch, "FEWEST_ON_ACCELERATOR", 1000)
    expected = cj.fit_batch(ys, FORM, **options)
    assert wide
    assert np.flatnonzero(fits.failed).tolist() == [3, 7, 11]
    assert fits.source.reasons == expected.source.reasons
    np.testing.assert_array_equal(fits.code, expected.code)
    np.testing.assert_allclose(fits.loglik, expected.loglik, rtol=0, atol=1e-6)
    np.testing.assert_allclose(fits.params, expected.params, atol=1e-4)
    if not delay:
        np.testing.assert_array_equal(fits.trace.loglik[:, -1], fits.loglik)


@pytest.mark.parametrize("offset", [True, False])
def test_a_survey_finds_what_the_host_does(monkeypatch, offset):
    ys, u = records(7)
    ys[2, 9], ys[4] = np.nan, 3 * u[4] + 1
    monkeypatch.setattr(survey, "_PIECE_VALUES", 3 * 500 * 2)
    surveys = survey.surveys_of(ys, u, offset, (2,))
    assert [i for i, found in enumerate(surveys) if not found] == [2, 4]
    for i in (0, 3, 5, 6):
        problem = Problem(ys[i : i + 1], u[i : i + 1], offset, (2,))
        expected = problem.scaling, problem.variances, problem.summary, problem.is_weakly_predictable
        chex.assert_trees_all_close(tuple(surveys[i]), expected, rtol=1e-11, atol=1e-10)


@pytest.mark.parametrize("lags", [64, 256])
def test_data_stacked_on_a_device_is_that_of_each_problem(monkeypatch, lags):
    ys, u = records(7)
    monkeypatch.setattr(survey, "_PIECE_VALUES", 3 * 500 * 2)
    surveys, route = survey.surveys_of(ys, u, True, (2,)), Route("lags", lags)
    problems = [Problem(ys[i : i + 1], u[i : i + 1], True, (2,), survey=surveys[i]) for i in (6, 0, 3, 2)]
    expected = stack([Problem(own.ys, own.us, True, (2,)).data(route) for own in problems])
    chex.assert_trees_all_close(survey.stacked_data(problems, route), expected, rtol=1e-11, atol=1e-9)


@given(st.lists(st.tuples(st.booleans(), st.lists(st.integers(0, 9), min_size=1, unique=True)), max_size=4))
def test_a_pool_on_a_device_holds_what_one_on_the_host_does(changes):
    like = {"a": np.zeros(2), "b": np.int64(0)}
    pools = Pool(zero_rows(like, 10)), DevicePool(like, 10, jax.devices()[0])
    for k, (alike, rows) in enumerate(changes):
        rows = np.array(rows)
        for pool in pools:
            if alike:
                pool.fill(rows, {"a": np.full(2, k + 0.5), "b": np.int64(k)})
            else:
                pool.store(rows, {"a": np.outer(rows, [k, 1.0]), "b": rows + k})
    np.testing.assert_equal(*(pool.fetch(np.arange(10)[::-1]) for pool in pools))


@pytest.mark.parametrize("steps", [0, 1, 15, 16, 50])
def test_a_recurrence_in_blocks_is_the_plain_one(steps):
    rng = np.random.default_rng(steps)
    A, drive, states = rng.normal(0, 0.6, (3, 3)), rng.normal(size=(steps, 1, 3)), [rng.normal(size=(1, 3))]
    for push in drive:
        states.append(states[-1] @ A.T + push)
    np.testing.assert_allclose(jax.jit(recurrence_in_blocks)(A, states[0], drive), states, rtol=1e-10, atol=1e-12)
