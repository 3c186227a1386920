"""One EM step against the textbook's, from the moments of a dense Gaussian."""

import jax
import numpy as np
import pytest
from reference import dense_posterior, draw, random_model

import canonjax as cj
from canonjax.estimate.em import m_step
from canonjax.forms.layout import layout_of
from canonjax.kalman.estep.by_varying import expect_from_scan
from canonjax.kalman.lags import Padded
from canonjax.kalman.system import System

FORM = cj.forms.type3((2, 0), noise="correlated")
N = 40


@pytest.fixture(scope="module")
def case():
    rng = np.random.default_rng(0)
    model = random_model(rng, 2, 2, 1, correlated=True, F=[[0, 1], [-0.3, 0.5]], H=[[1, 0], [0.4, 0.2]], P0=np.eye(2))
    u = rng.standard_normal((N, 1))
    y = draw(model.replace(F=[[0, 1], [0.2, 0.1]]), N, rng, u)
    _, mean, cov = dense_posterior(model, y, u)
    # The expected sum of v v' for v = [x[k+1]; y; x; u].
    rows = np.c_[mean[1:], y, mean[:-1], u]
    moments, states = rows.T @ rows, np.ix_([0, 1, 4, 5], [0, 1, 4, 5])
    moments[states] += sum(cov[[k + 1, k]][:, :, [k + 1, k]].reshape(4, 4) for k in range(N))
    return model, y, u, moments


def textbook_step(model, moments, weights):
    template = np.block([[FORM.template(name, 2, 1) for name in row] for row in ("FB", "HD")])
    free, theta = np.isnan(template).ravel(), np.nan_to_num(template)
    normal, right = np.kron(weights, moments[4:, 4:]), weights @ (moments[:4, 4:] - theta @ moments[4:, 4:])
    theta.flat[free] = np.linalg.solve(normal[np.ix_(free, free)], right.ravel()[free])
    residual = np.c_[np.eye(4), -theta]
    return theta, residual @ moments @ residual.T / N


def test_em_step_is_generalised_least_squares(case):
    model, y, u, moments = case
    after = System.of(cj.em_step(model, FORM, y, u))
    theta, noise = textbook_step(model, moments, np.linalg.inv(System.of(model).noise))
    np.testing.assert_allclose(after.theta, theta, atol=1e-9)
    np.testing.assert_allclose(after.noise, noise, atol=1e-9)
    np.testing.assert_array_equal(after.P0, model.P0)


@pytest.mark.slow
@pytest.mark.parametrize("P0", [None, np.eye(2)])
def test_em_step_on_records_of_different_lengths_does_not_depend_on_the_offsets(case, P0):
    model, y, u, _ = case
    ys, us, model = [y, y[:9]], [u, u[:9]], model.replace(P0=P0)
    plain = cj.em_step(model, FORM, ys, us)
    moved = cj.em_step(model.replace(u_offset=5, y_offset=[7, 7]), FORM, [y + 7 for y in ys], [u + 5 for u in us])
    for name in "FBHDQSR":
        np.testing.assert_allclose(getattr(moved, name), getattr(plain, name), atol=1e-10)
    assert cj.loglik(plain, ys, us) > cj.loglik(model, ys, us)


def test_the_rowwise_step_is_one_regression_a_row(case):
    model, y, u, moments = case
    layout, system = layout_of(FORM, 2, 1, False, "steady"), System.of(model)
    system = system._replace(theta=np.pad(system.theta, ((0, 0), (0, 1))), widening=None)

    @jax.jit
    def step(system):
        expected = expect_from_scan(system, Padded(np.c_[y, u, 0 * u][None], np.array([N]), None))
        return layout.system_of_values(m_step(layout, system, expected, expected.score, rowwise=True), None)

    after, (theta, noise) = step(system), textbook_step(model, moments, np.eye(4))
    np.testing.assert_allclose(after.theta[:, :-1], theta, atol=1e-9)
    np.testing.assert_allclose(after.noise, noise, atol=1e-9)


def test_em_step_rises_with_a_singular_noise_and_with_gaps(case):
    model, y, u, _ = case
    model, y = model.replace(Q=np.diag([0, 1.0]), S=None), np.where(np.arange(2 * N).reshape(N, 2) % 7, y, np.nan)
    logliks = [cj.loglik(model := cj.em_step(model, FORM, y, u), y, u) for _ in range(20)]
    assert np.diff(logliks).min() > 0


@pytest.mark.slow
def test_em_step_works_under_jit_vmap_and_grad():
    form, ys = cj.forms.free(1), np.random.default_rng(0).standard_normal((2, 12, 1))

    def pole_after(pole, y):
        return cj.em_step(cj.Model(pole, 1.0, 1.0, 1.0), form, y).F[0, 0]

    both = jax.jit(jax.vmap(jax.value_and_grad(pole_after), (None, 0)))
    np.testing.assert_allclose(both(0.5, ys)[1], (both(0.5 + 1e-6, ys)[0] - both(0.5 - 1e-6, ys)[0]) / 2e-6, rtol=1e-6)


def test_em_step_refuses_a_model_outside_the_form(case):
    model, y, u, _ = case
    with pytest.raises(ValueError, match="to_form"):
        cj.em_step(model.replace(F=0.5 * np.eye(2)), FORM, y, u)


@pytest.mark.slow
def test_a_batch_of_five_states_takes_the_steps_of_single_fits():
    """Its E-step keeps the batch last, and its M-step has too many coefficients for one dense system."""
    rng = np.random.default_rng(0)
    model, form = random_model(rng, 5, 2, 1, F=np.diag([0.5, 0.3, 0, -0.2, -0.4])), cj.forms.free(5)
    u = rng.standard_normal((300, 1))
    ys = np.array([draw(model, 300, rng, u) for _ in range(3)])
    options = {"u": u, "init": model, "method": "em-plain", "tol": 0, "max_iter": 10}
    fits, single = cj.fit_batch(ys, form, **options), cj.fit(ys[2], form, **options)
    np.testing.assert_allclose(fits.params[2], single.params, atol=1e-8)
    np.testing.assert_array_equal(fits.params[2], cj.fit_batch(ys[2:], form, **options).params[0])
    assert single.loglik == pytest.approx(cj.loglik(single.model, ys[2], u), abs=1e-6)
    assert (np.diff(single.trace.loglik) > 0).all()
