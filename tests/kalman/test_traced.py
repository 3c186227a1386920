"""The passes under jit, vmap and grad, against a dense Gaussian, plain calls and differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.flatten_util import ravel_pytree
from reference import dense_posterior, draw, random_model

import canonjax as cj
from canonjax.kalman import forward_pass

pytestmark = pytest.mark.usefixtures("without_roots")

N = 100


@pytest.fixture(autouse=True)
def short_pieces(monkeypatch):
    """Of 32 samples, so that these records have several."""
    monkeypatch.setattr(forward_pass, "_SLOT_NUMBERS", 0)


def close(found, expected, tolerance=1e-9):
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


def case(seed, width=30.0, gaps=0.1, blind=0, **changes):
    rng = np.random.default_rng(seed)
    first = {"P0": np.eye(4), "P0_diffuse": width * np.eye(4), "x0": rng.standard_normal(4)}
    model = random_model(rng, 4, 2, 1, radius=rng.uniform(0.2, 0.99), correlated=True, **(first | changes))
    u = rng.standard_normal((N, 1))
    y = draw(model, N, rng, u)
    y[(rng.random(y.shape) < gaps) | (np.arange(N) < blind)[:, None]] = np.nan
    return model, y, u


cases = st.builds(
    case, st.integers(0, 10**6), st.sampled_from([0.0, 30.0, 1e4]), st.sampled_from([0, 0.01, 0.3]),
    st.sampled_from([0, 25, 26, 60]),
)  # fmt: skip


def everything(model, y, u):
    filtered, smoothed = cj.kalman_filter(model, y, u), cj.rts_smoother(model, y, u)
    arrays = [smoothed.mean, smoothed.cov, smoothed.lag_cov, smoothed.y_mean, smoothed.y_cov]
    return cj.loglik(model, y, u), arrays, jax.tree.leaves(filtered)


EVERYTHING, GRADIENT = jax.jit(everything), jax.jit(jax.value_and_grad(cj.loglik, (0, 1, 2)))


@given(cases)
def test_values_under_jit(case):
    found, (loglik, mean, _) = EVERYTHING(*case), dense_posterior(*case)
    close(found[0], loglik)
    close(found[1][0], mean[:-1], 1e-7)
    jax.tree.map(close, found, everything(*case))


@given(cases, st.integers(0, 10**6))
def test_the_gradient_matches_differences(case, seed):
    """In every array of the model, in y and in u."""
    numbers, rebuilt = ravel_pytree(case)
    model, dy, du = rebuilt(np.random.default_rng(seed).standard_normal(len(numbers)))
    squares = {name: getattr(model, name) @ getattr(model, name).T for name in ("Q", "R", "P0")}
    arrays = model.arrays() | squares | {"P0_diffuse": case[0].P0_diffuse @ squares["P0"] @ case[0].P0_diffuse / 1e4}
    change = ravel_pytree((cj.Model.unchecked(None, model.delay, **arrays), dy, du))[0]
    value, gradient = GRADIENT(*case)
    ahead, behind = (cj.loglik(*jax.tree.map(np.asarray, rebuilt(numbers + h * change))) for h in (1e-6, -1e-6))
    close(value, cj.loglik(*case))
    np.testing.assert_allclose(ravel_pytree(gradient)[0] @ change, (ahead - behind) / 2e-6, rtol=1e-6, atol=1e-4)


@pytest.mark.slow
def test_second_derivatives_and_forward_mode_from_a_steady_start():
    model, y, u = case(0, gaps=0, P0=None)

    def loglik(scales):
        return cj.loglik(model.replace(F=scales[0] * model.F, Q=scales[1] * model.Q), y, u)

    at, steps = np.array([0.9, 1.5]), 1e-5 * np.eye(2)
    slope = jax.jit(jax.jacfwd(loglik))
    close(slope(at), [(loglik(at + h) - loglik(at - h)) / 2e-5 for h in steps], 1e-6)
    close(jax.jit(jax.hessian(loglik))(at), [(slope(at + h) - slope(at - h)) / 2e-5 for h in steps], 1e-6)


@pytest.mark.slow
def test_the_moments_are_differentiable_in_the_data_alone():
    model, y, u = case(1)
    change = np.random.default_rng(0).standard_normal(y.shape)
    slope = jax.jit(jax.grad(lambda y: cj.rts_smoother(model, y, u).mean.sum()))(y)
    ahead, here = (cj.rts_smoother(model, y + h * change, u).mean.sum() for h in (1, 0))
    close(jnp.vdot(slope, change), ahead - here)


@pytest.mark.slow
def test_a_batch_of_models_on_records_of_different_lengths():
    models, (_, y, u) = [case(seed)[0] for seed in (2, 3)], case(4)
    ys, us = [y, y[:70]], [u, u[:70]]

    def results(model, ys):
        smoothed = cj.rts_smoother(model, ys, us)
        return smoothed.lag_cov, smoothed.mean, cj.forecast(model, ys, 2, u=us, u_future=np.ones((2, 1))).mean

    def with_gradient(model, ys):
        return results(model, ys), jax.grad(cj.loglik)(model, ys, us).F

    found = jax.jit(jax.vmap(with_gradient, (0, None)))(jax.tree.map(lambda *own: jnp.stack(own), *models), ys)
    for i, model in enumerate(models):
        ended = np.where(np.arange(N)[:, None] < 70, y, np.nan)
        slope = sum(GRADIENT(model, own, u)[1][0].F for own in (y, ended))
        jax.tree.map(lambda mine, theirs, i=i: close(mine[i], theirs), found, (results(model, ys), slope))


@pytest.mark.slow
def test_a_single_sample():
    model, y, u = case(5, gaps=0)
    smoothed = jax.jit(cj.rts_smoother)(model, y[:1], u[:1])
    close(smoothed.mean, dense_posterior(model, y[:1], u[:1])[1][:1])
    assert smoothed.lag_cov.shape == (0, 4, 4)


@pytest.mark.slow
@pytest.mark.parametrize(("n", "m"), [(24, 1), (9, 16)])
def test_the_largest_kernels_with_a_constant_model_and_one_piece(n, m):
    rng = np.random.default_rng(n)
    model, y = random_model(rng, n, m, P0=np.eye(n)), rng.standard_normal((20, m))
    y[3:6, 0] = np.nan

    def results(y):
        smoothed = cj.rts_smoother(model, y)
        return smoothed.mean, smoothed.y_mean, smoothed.y_cov

    assert "xla_cpu_small_call" in jax.jit(results).lower(y).as_text()
    jax.tree.map(close, jax.jit(results)(y), results(y))


def test_a_model_made_inside_jit_gives_traced_results():
    def pick(k):
        model = cj.Model(0.5 * np.eye(2), [1, 1], np.diag([1, 2]), 1)
        return cj.steady_state(model).K[k] if repr(model) and repr(outside) else None

    outside = cj.Model(0.5, 1, 1, 1)
    close(jax.jit(pick)(1), pick(1))
