"""Records whose inputs move far while outputs are not measured. They must fit as well as calm ones."""

import numpy as np
import pytest
from dense import dense_gauss_newton, scaled_gap
from hypothesis import given
from hypothesis import strategies as st
from reference import draw, random_model
from scipy.stats import chi2

import canonjax as cj
from canonjax.compiling import small_jit
from canonjax.estimate import objective, runs
from canonjax.estimate.by_samples import Rows, information_along
from canonjax.estimate.identification.screen import Screen
from canonjax.estimate.identification.selection import Selection, Wanted
from canonjax.estimate.prepare import scaling_of
from canonjax.estimate.unwatched import between_blackouts, hidden_excess
from canonjax.kalman.system import System
from canonjax.records import as_records

FORM = cj.forms.custom(F=np.full((2, 2), np.nan), H=np.eye(2), Q="diagonal", R="diagonal", feedthrough=False)
PLANT = cj.Model([[0.7, 0.2], [-0.1, 0.5]], np.eye(2), 0.1 * np.eye(2), 0.2 * np.eye(2), B=[0.5, 0.9])
DYNAMICS = [f"F[{i},{j}]" for i in range(2) for j in range(2)] + ["B[0,0]", "B[1,0]"]


def record(level, off, model=PLANT, seed=0):
    """The input works about `level`, and is zero in the rows that are `off`."""
    rng = np.random.default_rng(seed)
    u = level + rng.standard_normal((600, 1))
    u[off] = 0
    y = draw(model.replace(u_offset=level), 600, rng, u)
    y[20] = np.nan
    return y, u


def dynamics(fit, values="params"):
    return getattr(fit, values)[[fit.names.index(name) for name in DYNAMICS]]


def assert_near_the_truth(fit, model):
    errors = dynamics(fit) - np.r_[np.ravel(model.F), np.ravel(model.B)]
    assert (np.abs(errors) < 4 * dynamics(fit, "params_stderr")).all()


@pytest.mark.parametrize("level", [50, 1000])
@pytest.mark.parametrize(("off", "gap", "kept"), [(slice(400, None), slice(300, None), slice(300)),
                                                  (slice(1, 200), slice(300), slice(300, None))])  # fmt: skip
def test_a_shutdown_before_or_after_the_outputs_changes_nothing(level, off, gap, kept):
    y, u = record(level, off)
    y[gap], y[320] = np.nan, np.nan
    fit, cut = cj.fit(y, FORM, u=u), cj.fit(y[kept], FORM, u=u[kept])
    assert fit.converged and fit.aic == pytest.approx(cut.aic, abs=0.01)
    np.testing.assert_allclose(dynamics(fit), dynamics(cut), atol=1e-3)
    np.testing.assert_allclose(dynamics(fit, "params_stderr"), dynamics(cut, "params_stderr"), rtol=1e-2)


@pytest.mark.parametrize("level", [50, 1000])
def test_a_shutdown_that_has_died_away_within_a_gap_changes_nothing(level):
    (y, u), (calm, still) = record(level, slice(160, 300)), record(0, slice(160, 300))
    y[150:450] = calm[150:450] = np.nan
    fit, expected = cj.fit(y, FORM, u=u), cj.fit(calm, FORM, u=still)
    assert fit.converged and fit.loglik == pytest.approx(expected.loglik, abs=0.01)
    np.testing.assert_allclose(dynamics(fit), dynamics(expected), atol=1e-3)


@pytest.mark.parametrize("level", [10, 50, pytest.param(1000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("seed", range(2))
def test_a_shutdown_that_one_sensor_misses(level, seed):
    y, u = record(level, slice(160, 300), seed=seed)
    y[150:450, 1] = np.nan
    fit = cj.fit(y, FORM, u=u)
    from_truth = cj.fit(y, FORM, u=u, init=PLANT.replace(u_offset=level))
    assert fit.converged and from_truth.converged and fit.loglik > from_truth.loglik - 1e-3
    assert_near_the_truth(fit, PLANT)


@pytest.mark.slow
@pytest.mark.parametrize("outputs", [1, slice(None)])
@pytest.mark.parametrize("level", [50, 1000, 10_000])
def test_a_larger_model_leaves_the_quick_information_when_that_misleads_it(monkeypatch, level, outputs):
    y, u = record(level, slice(160, 300))
    y[150:450, outputs] = np.nan
    from_truth = cj.fit(y, FORM, u=u, init=PLANT.replace(u_offset=level))
    monkeypatch.setattr(runs, "is_small", lambda _: False)
    fit = cj.fit(y, FORM, u=u)
    assert fit.converged and fit.loglik == pytest.approx(from_truth.loglik, abs=1e-3)
    assert fit.iterations < 200


@pytest.mark.slow
def test_the_largest_models_claim_no_maximum_that_a_shutdown_could_hide(monkeypatch):
    y, u = record(30_000, slice(160, 300))
    y[150:450, 1] = np.nan
    best = cj.fit(y, FORM, u=u).loglik
    monkeypatch.setattr(objective, "_LARGE", 0)
    fit = cj.fit(y, FORM, u=u, max_iter=1500)
    assert fit.loglik > best - (1e-3 if fit.converged else 1)


def settled_at(before, levels, seed=0):
    """The plant has rested at one level of its input, which then works about these."""
    rng = np.random.default_rng(seed)
    u = np.r_[np.full(100, before), levels + rng.standard_normal(len(levels))][:, None]
    return draw(PLANT, len(u), rng, u)[100:], u[100:]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("before", "runs", "gaps"),
    [
        pytest.param(200, np.s_[:300], [np.s_[290:, 0], np.s_[:290, 1]], id="one sensor takes over"),
        pytest.param(0, np.s_[:], [np.s_[:50, 1]], id="a start-up in the first row"),
        pytest.param(1000, np.r_[:2, 200:600], [np.s_[2:250]], id="a shutdown in the third row"),
        pytest.param(1000, np.s_[200:], [np.s_[1:250]], id="a shutdown in the first row"),
    ],
)
def test_a_first_state_far_from_where_an_output_is_measured(before, runs, gaps, seed):
    levels = np.zeros(600)
    levels[runs] = before or 1000
    y, u = settled_at(before, levels, seed)
    for gap in gaps:
        y[gap] = np.nan
    fit = cj.fit(y, FORM, u=u)
    assert fit.converged
    assert_near_the_truth(fit, PLANT)


@pytest.mark.slow
def test_a_step_from_rest_that_a_late_sensor_misses():
    """A wide first state would hide the second state from the first output, to save its cost."""
    slow = PLANT.replace(F=[[0.95, 0.03], [-0.02, 0.85]], B=[0.05, 0.15], Q=0.01 * np.eye(2), R=0.04 * np.eye(2))
    u = 100.0 * (np.arange(900)[:, None] >= 400)
    for seed in range(3):
        y = draw(slow, 900, np.random.default_rng(seed), u)[300:]
        y[:150, 1] = np.nan
        fit = cj.fit(y, FORM, u=u[300:])
        assert fit.converged and np.abs(fit.model.P0_diffuse).max() < 1e-6
        assert 0 < 2 * (fit.loglik - cj.loglik(slow, y, u[300:])) < chi2.ppf(0.999, len(fit.params))


@pytest.mark.slow
def test_identify_trusts_no_values_filled_into_a_start_up():
    y, u = settled_at(0, np.full(600, 100.0))
    y[:50, 1] = np.nan
    wanted = Wanted(None, False, (0,), "innovations", "bic", 6, 0, True, False)
    selection = Selection(Screen(as_records(y, u), True, None), wanted, lambda: None)
    selection.search()
    assert selection.best._replace(order=selection.best.order - 1) in selection.rivals(selection.best)
    assert cj.identify(y, u, order=2, delay=0, feedthrough=False).loglik > cj.fit(y, FORM, u=u).loglik - 1


@pytest.mark.slow
def test_without_an_offset_the_first_state_reaches_a_far_level():
    y, u = settled_at(3000, np.full(600, 3000.0))
    y[50, 1] = np.nan
    assert_near_the_truth(cj.fit(y, FORM, u=u, offset=False), PLANT)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("off", "gap", "other"), [(np.s_[:100], np.s_[:150, 1], 1000), (np.s_[160:300], np.s_[150:450], 2000)]
)
def test_a_shutdown_beside_a_record_that_runs_throughout(off, gap, other):
    levels = np.full(600, 1000.0)
    levels[off] = 0
    (y, u), (running, its_u) = settled_at(levels[0], levels), settled_at(other, np.full(600, other), 1)
    y[gap] = np.nan
    fit = cj.fit([y, running], FORM, u=[u, its_u])
    assert fit.converged and fit.iterations < 100
    assert_near_the_truth(fit, PLANT)


@given(st.integers(0, 10**6))
def test_records_at_constant_inputs_of_their_own_hide_no_move(seed):
    rng = np.random.default_rng(seed)
    ys = np.where(rng.random((3, 500, 2)) < 0.2, np.nan, rng.standard_normal((3, 500, 2)))
    assert hidden_excess(ys, rng.normal(0, 100, (3, 1, 1)).repeat(500, 1)).max() < 2


def test_an_input_that_rests_while_an_output_is_measured_hides_no_gain():
    u = 1.0 * (np.arange(600)[:, None] > 100)
    y = draw(PLANT, 600, np.random.default_rng(0), u)
    y[:150, 1] = np.nan
    assert 8 < hidden_excess([y], [u]).max() < 100


@pytest.mark.parametrize("size", [100, 300])
def test_a_cycle_that_is_always_measured_at_its_peak_keeps_its_mean(size):
    slow, rng = PLANT.replace(F=[[0.97, 0.02], [-0.01, 0.9]]), np.random.default_rng(0)
    u = size * np.cos(np.arange(900)[:, None] * np.pi / 3) + rng.standard_normal((900, 1))
    y, u = draw(slow, 900, rng, u)[300:], u[300:]
    y[np.arange(600) % 6 > 0] = np.nan
    fit = cj.fit(y, FORM, u=u)
    assert fit.converged and fit.model.u_offset == pytest.approx(u.mean(0))
    assert_near_the_truth(fit, slow)


def test_the_offset_is_that_of_the_measured_rows_unless_the_record_begins_elsewhere():
    y, u = record(50, slice(400, None))
    y[300:] = np.nan
    assert scaling_of([y], [u], True).u_mean == pytest.approx(u[:300].mean(0))
    for before in 0, 50:
        y, u = settled_at(before, 50.0 * (np.arange(600) >= 100))
        y[:150, 1] = np.nan
        assert scaling_of([y], [u], True).u_mean == (pytest.approx(u[150:].mean()) if before else np.median(u[:5]))


@pytest.mark.parametrize("y_offset", [0, 1e4])
def test_the_true_plant_is_a_good_start_for_a_start_up_with_a_late_output(y_offset):
    y, u = record(50, slice(100))
    y = draw(PLANT, 600, np.random.default_rng(1), u) + y_offset
    y[:150, 1] = np.nan
    fit = cj.fit(y, FORM, u=u, init=PLANT)
    assert fit.converged and fit.loglik == pytest.approx(cj.fit(y, FORM, u=u).loglik, abs=1e-3)


def test_validation_begins_where_the_fit_does():
    y, u = record(0, slice(0), PLANT.replace(x0=[30, 30]))
    blank = np.full((50, 2), np.nan)
    late = cj.validate(cj.fit([np.vstack([blank, y]), blank], FORM, u=[np.vstack([u[:50], u]), u[:50]]))
    cut = cj.validate(cj.fit(y, FORM, u=u))
    for name in ("prediction_fit", "simulation_fit", "residual_variance"):
        np.testing.assert_allclose(getattr(late, name), getattr(cut, name), rtol=1e-4)
    assert [own.shape for own in late.residuals] == [(650, 2), (50, 2)]


def test_an_unstable_plant_that_is_logged_late():
    rng, x, rows = np.random.default_rng(0), np.zeros(2), []
    for _ in range(800):
        y = x + 0.3 * rng.standard_normal(2)
        rows.append([*y, u := rng.standard_normal() - 0.8 * y[0]])
        x = np.array([1.2, 0.5]) * x + u + 0.3 * rng.standard_normal(2)
    y, u = np.hsplit(np.array(rows), [2])
    y[:300] = y[320] = np.nan
    fit, cut = cj.fit(y, FORM, u=u), cj.fit(y[300:], FORM, u=u[300:])
    assert fit.converged and fit.model.F[0, 0] == pytest.approx(1.2, abs=0.1)
    np.testing.assert_allclose([fit.loglik, fit.aic, *fit.params], [cut.loglik, cut.aic, *cut.params], rtol=1e-6)


def test_scattered_gaps_hide_no_move():
    y, u = record(1000, slice(160, 300))
    y[np.random.default_rng(0).random(y.shape) < 0.8] = np.nan
    assert hidden_excess([y], [u]).max() < 2
    y[150:450, 1] = np.nan
    assert (hidden_excess([y], [u]) > 8).tolist() == [True, False, True]


def test_starts_are_made_from_the_stretches_between_blackouts():
    y, u = record(1000, slice(160, 300))
    y[150:450, 1] = np.nan
    assert between_blackouts([y], [u]) is None
    y[155:400] = np.nan
    np.testing.assert_equal(between_blackouts([y], [u]), ([y[:155], y[400:]], [u[:155], u[400:]]))
    assert between_blackouts([y], [1.0 * (u == 0)]) is None


@pytest.mark.parametrize("wide", [False, True])
def test_the_information_along_records_is_the_dense_one(wide):
    rng = np.random.default_rng(0)
    model, z = random_model(rng, 2, 2, 1, P0=np.eye(2)), rng.standard_normal((30, 3))
    z[:, :2][rng.random((30, 2)) < 0.3] = np.nan
    system, names = System.of(model), ["F[0,1]", "H[1,0]", "R[1,1]"]
    theta, noise = np.zeros((3, 4, 3)), np.zeros((3, 4, 4))
    theta[0, 0, 1] = theta[1, 3, 0] = noise[2, 3, 3] = 1
    directions = System(theta, noise, np.zeros((3, 2)), np.zeros((3, 2, 2)), None)
    found = small_jit(information_along, static_argnums=4)(
        system, directions, system.P0, Rows(z, np.array([0, 12, 25])), wide
    )
    expected = sum(dense_gauss_newton(model, names, own[:, :2], own[:, 2:]) for own in (z[:12], z[12:25]))
    assert scaled_gap(found, expected) < 1e-6
