"""Structures are checked on the NumPy search, which compiles nothing. Whole fits share a few shapes."""

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import scipy.signal
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import dense_posterior, draw
from statsmodels.tsa.arima.model import ARIMA

import canonjax as cj
from canonjax.estimate.fit import confirm
from canonjax.estimate.identification import finalists
from canonjax.estimate.identification.polish import Stretches, polish
from canonjax.estimate.identification.screen import Screen, Structure
from canonjax.estimate.identification.selection import Selection, Wanted
from canonjax.records import as_records

NOTHING_FIXED = Wanted(None, None, None, "innovations", "bic", 20, 100, True, None)
POLES = np.sort_complex(np.roots([1, -1.5, 0.7]))


def searched(y, u=None, **fixed):
    wanted = NOTHING_FIXED._replace(**fixed)
    selection = Selection(Screen(as_records(y, u), True, wanted.order), wanted, lambda: None)
    selection.search()
    return selection


def poles(model):
    return np.sort_complex(np.linalg.eigvals(model.F))


def second_order(N=2000, seed=0, delay=0, noise=0.3):
    """Cut from the middle of a longer run."""
    u, e = np.random.default_rng(seed).standard_normal((2, N + 50))
    y = scipy.signal.lfilter([0] * (delay + 1) + [1, 0.5], [1, -1.5, 0.7], u)
    return (y + noise * scipy.signal.lfilter([1, -1, 0.2], [1, -1.5, 0.7], e))[50:], u[50:]


def two_by_two(seed, noise=0.3, colour=0.0, delay=(0, 0), feedthrough=False, N=1500):
    rng = np.random.default_rng(seed)
    F = scipy.linalg.block_diag([[0.8, 0.3], [-0.3, 0.8]], [[0.2, 0.7], [-0.7, 0.2]])
    B, H = (1.5 * np.linalg.qr(rng.standard_normal((4, 2)))[0] for _ in "BH")
    D = feedthrough * np.array([[0.5, -0.4], [0.3, 0.6]])
    model = cj.Model(F, H.T, noise**2 * np.eye(4), noise**2 * np.eye(2), B=B, D=D, delay=delay)
    u = scipy.signal.lfilter([1], [1, -colour], rng.standard_normal((N + 50, 2)), axis=0)
    return draw(model, N + 50, rng, u)[50:], u[50:]


def closed_loop(N, D=0.0, lag=0):
    """u[k] = reference - gain y[k - lag]. The plant has a D, or the controller no lag, never both."""
    reference, e = np.random.default_rng(1).standard_normal((2, N))
    F, B, K, x = np.array([[1.5, 1], [-0.7, 0]]), np.array([1, 0.5]), np.array([0.5, -0.5]), np.zeros(2)
    y, u = np.zeros((2, N))
    for k in range(N):
        y[k] = x[0] + e[k]
        u[k] = reference[k] - (0.08 if lag else 0.2) * y[k - lag]
        y[k] += D * u[k]
        x = F @ x + B * u[k] + K * e[k]
    return y, u


@pytest.fixture(scope="module")
def labelled():
    y, u = second_order()
    index = pd.date_range("2020-01-01", periods=len(y), freq="2s")
    y, u = pd.DataFrame({"level": y}, index), pd.DataFrame({"valve": u}, index)
    return y, u, cj.identify(y, u)


def test_the_result_is_a_true_fit_in_ljung_form(labelled):
    y, u, fit = labelled
    assert fit.form == cj.forms.ljung([2], noise="innovations", feedthrough=False)
    assert fit.converged
    assert fit.loglik == pytest.approx(float(cj.loglik(fit.model, y, u)), abs=1e-6)
    assert (fit.labels.outputs, fit.labels.inputs, fit.model.dt) == (("level",), ("valve",), 2)
    assert fit.records.index[0].equals(y.index)
    values = dict(zip(fit.names, fit.params, strict=True))
    np.testing.assert_allclose(list(values.values())[:4], [*fit.model.F[1], *fit.model.B[:, 0]])
    np.testing.assert_allclose(fit.model.F, [[0, 1], [-0.7, 1.5]], atol=0.02)


def test_the_table_is_ranked_and_led_by_the_fit(labelled):
    y, _, fit = labelled
    table = fit.candidates
    assert table.bic.is_monotonic_increasing
    assert {1, 2, 3} <= set(table.order)
    assert tuple(table.iloc[0][["order", "feedthrough", "delay", "fitted"]]) == (2, False, (0,), True)
    assert table.parameters[0] == len(fit.params)
    assert table.bic[0] == pytest.approx(len(fit.params) * np.log(len(y)) - 2 * (fit.loglik + fit.start_cost))
    assert fit.notes == ()


@settings(max_examples=3)
@given(st.integers(-6, 6), st.integers(-6, 6))
def test_units_change_nothing(labelled, y_power, u_power):
    y, u, fit = labelled
    other = cj.identify((y + 7) * 10.0**y_power, (u - 3) * 10.0**u_power)
    assert other.form == fit.form
    np.testing.assert_allclose(other.model.F, fit.model.F, atol=1e-5)
    assert other.loglik + len(y) * y_power * np.log(10) == pytest.approx(fit.loglik, abs=1e-3)


@pytest.mark.slow
def test_closed_loop_data_gives_the_plant():
    fit = cj.identify(*closed_loop(40_000), order=2)
    assert not fit.form.feedthrough
    np.testing.assert_allclose(poles(fit.model), POLES, atol=0.01)
    np.testing.assert_allclose(fit.model.B[:, 0], [1, 2], atol=0.03)
    assert "feedback" in fit.notes[0]


def test_a_record_that_begins_in_motion_is_fitted_without_its_first_rows():
    y, u = second_order(N=500, delay=9, noise=0.001)
    fit = cj.identify(y, u)
    assert (fit.model.order, fit.model.delay.tolist(), fit.observations) == (2, [9], 491)
    np.testing.assert_allclose(poles(fit.model), POLES, atol=1e-4)
    assert fit.loglik == pytest.approx(float(cj.loglik(fit.model, y, u)))
    assert "first 9 rows" in fit.notes[0]
    assert fit.bic == pytest.approx(fit.candidates.bic[0], abs=np.log(500) + 1)  # which counts the delay too


@pytest.mark.parametrize("step", [3, 20, 75, 200])
def test_the_dead_time_of_a_step_test_is_found_wherever_the_step_is(step):
    pole, u = np.exp(-1 / 30), 10.0 * (np.arange(400) >= step)
    y = scipy.signal.lfilter([0] * 11 + [2 * (1 - pole)], [1, -pole], u)
    assert searched(20 + y + 0.1 * np.random.default_rng(0).standard_normal(400), 40 + u).best == (1, False, (10,))


@pytest.mark.slow
def test_a_short_record_is_shrunk_and_says_so():
    y, u = second_order(N=64)
    fit = cj.identify(y, u, order=2, delay=0)
    assert {name[0] for name, *_ in fit.form.prior} == set("FHBK")
    assert "shrink=False" in fit.notes[0]
    assert fit.loglik == pytest.approx(dense_posterior(fit.model, y[:, None], u[:, None])[0], abs=1e-4)
    np.testing.assert_allclose(poles(fit.model), POLES, atol=0.05)


def test_polishing_reaches_the_arma_estimate_of_statsmodels():
    y = scipy.signal.lfilter([1, 0.6], [1, -0.7], np.random.default_rng(0).standard_normal(1500))
    found = polish(np.array([[0.3]]), np.eye(1), np.eye(1), Stretches.of([np.c_[y, np.ones(len(y))]]), False)
    _, ar, ma, variance = ARIMA(y, order=(1, 0, 1)).fit().params
    ours = [(found.A + found.gain @ found.H).item(), -found.A.item(), found.Sigma_e.item()]
    np.testing.assert_allclose(ours, [ar, ma, variance], atol=5e-3)


def overdifferenced(seed, N):
    """Two outputs whose noise has a zero at 1, so that the likelihood tends to peak on the unit circle."""
    y, u = two_by_two(seed, N=N + 1)
    return np.diff(y, axis=0), np.diff(u, axis=0)


@settings(max_examples=4)
@given(st.integers(0, 1000), st.booleans(), st.sampled_from([[], [50]]))
def test_no_small_change_raises_the_dense_likelihood_of_a_refined_estimate(seed, feedthrough, cuts):
    ys, us = (np.split(signal, cuts) for signal in overdifferenced(seed, 120))
    selection = searched(ys, us, order=3, feedthrough=feedthrough, delay=(0, 0))
    start = selection.screen.model(selection.best, selection.screen.refined(selection.best, 0, False))
    root = np.linalg.cholesky(start.R)
    best = {name: np.asarray(getattr(start, name)) for name in ("F", "H", "B", "D", "y_offset")}
    best["noise"] = np.vstack([np.linalg.solve(root, start.S.T).T, root])

    def dense_loglik(F, H, noise, **arrays):
        seen = np.vstack([H @ np.linalg.matrix_power(F, k) / np.vstack(ys).std(0)[:, None] for k in range(3)])
        joint, P0 = noise @ noise.T, 1e4 * np.linalg.inv(seen.T @ seen)
        model = cj.Model(F, H, joint[:3, :3], joint[3:, 3:], S=joint[:3, 3:], P0=P0, u_offset=start.u_offset, **arrays)
        return sum(dense_posterior(model, y, u)[0] for y, u in zip(ys, us, strict=True))

    rng, top = np.random.default_rng(0), dense_loglik(**best)
    for name in sorted(best.keys() - (set() if feedthrough else {"D"})):
        step = 1e-3 * rng.standard_normal(best[name].shape)
        up, down = (dense_loglik(**best | {name: best[name] + sign * step}) - top for sign in (1, -1))
        assert up + down < 0 and (up - down) ** 2 / (-8 * (up + down)) < 1e-3  # the nats left along this line


def test_a_maximum_on_the_unit_circle_is_only_confirmed_by_the_fit():
    y, u = second_order(noise=0.0)
    y = y + np.diff(scipy.signal.lfilter([1], [1, -1.5, 0.7], np.random.default_rng(1).standard_normal(len(y) + 1)))
    fit = cj.identify(y, u, order=2)
    model = jax.tree.map(np.asarray, fit.model)
    assert np.abs(np.linalg.eigvals(model.F - model.S / model.R @ model.H)).max() > 0.995
    assert fit.converged
    assert fit.trace.loglik[-1] - fit.trace.loglik[0] < 1e-3
    np.testing.assert_allclose(poles(model), POLES, atol=0.02)


@pytest.mark.parametrize(
    ("noise", "colour", "feedthrough"), [(0.3, 0, False), (0.003, 0, False), (0.3, 0.9, False), (0.3, 0.5, True)]
)
@pytest.mark.parametrize("delay", [(15, 8), (0, 0)])
def test_order_delays_and_feedthrough_are_found(noise, colour, feedthrough, delay):
    assert searched(*two_by_two(0, noise, colour, delay, feedthrough)).best == (4, feedthrough, delay)


@pytest.mark.parametrize(("D", "lag"), [(0.0, 0), (0.5, 1), (0.0, 1)])
def test_feedback_is_not_taken_for_feedthrough(D, lag):
    assert searched(*closed_loop(3000, D, lag)).best == (2, bool(D), (0,))


def test_gaps_several_experiments_and_no_inputs():
    y, u = two_by_two(1, delay=(6, 0))
    holed = np.where(np.random.default_rng(0).random(y.shape) < 0.1, np.nan, y)
    assert searched(holed, u).best == (4, False, (6, 0))
    assert searched(np.split(y, [200, 900]), np.split(u, [200, 900])).best == (4, False, (6, 0))
    y, u = second_order(N=6000)
    assert searched(y.reshape(200, 30, 1), u.reshape(200, 30, 1)).best == (2, False, (0,))
    assert searched(y).best == (2, False, ())


def with_gaps(y, gaps):
    """Measured at every so many samples, or with this share missing at random."""
    lost = np.arange(len(y)) % gaps > 0 if gaps > 1 else np.random.default_rng(0).random(y.shape) < gaps
    holed = y.copy()
    holed[lost] = np.nan
    return holed


def slowly_sampled(seed, gaps, delays=(7,), switching=False, N=1000):
    rng = np.random.default_rng(seed)
    u = rng.standard_normal((len(delays), N))
    if switching:
        u = np.where(u > 1.4, -1.0, 1.0).cumprod(1)
    parts = (scipy.signal.lfilter([0] * (d + 1) + [1, 0.5], [1, -1.5, 0.7], x) for d, x in zip(delays, u, strict=True))
    return with_gaps(0.1 * sum(parts) + 0.1 * rng.standard_normal(N), gaps), u.T


@pytest.mark.parametrize(
    ("gaps", "delays", "switching"), [(5, (7,), False), (0.7, (20,), False), (3, (12,), True), (3, (3, 15), False)]
)
@pytest.mark.parametrize("seed", [1, 2])
def test_many_gaps_bring_no_wrong_delay_spare_states_or_feedback(seed, gaps, delays, switching):
    selection = searched(*slowly_sampled(seed, gaps, delays, switching))
    assert selection.best == (2, False, delays)
    assert selection.feedback is None


@pytest.mark.parametrize("seed", [0, 1])
def test_a_resonance_that_rings_at_the_start_of_a_record_with_gaps_adds_no_states(seed):
    rng = np.random.default_rng(seed)
    u = scipy.signal.lfilter([1], [1, -0.95], rng.standard_normal(600))
    x = scipy.signal.lfilter([0, 0, 0, 1], [1, -1.6, 0.96], u) + 60 * np.real((0.8 + 0.32**0.5 * 1j) ** np.arange(600))
    assert searched(with_gaps(x + 0.3 * rng.standard_normal(600), 0.15), u).best.order == 2


def test_feedback_is_found_among_gaps():
    y, u = closed_loop(3000)
    selection = searched(with_gaps(y, 0.2), u, order=2)
    assert selection.feedback
    assert selection.best == (2, False, (0,))


@pytest.mark.slow
def test_exact_fits_overrule_the_delay_that_filled_the_gaps(monkeypatch):
    y, u = slowly_sampled(4, 5)
    search = Selection.search

    def search_one_early(selection):
        search(selection)
        right, found = selection.best, selection.screen.found
        early = right._replace(delay=(6,))
        found[early] = found[early]._replace(loglik=found[right].loglik + 1)

    monkeypatch.setattr(Selection, "search", search_one_early)
    fit = cj.identify(y, u, order=2, feedthrough=False)
    assert fit.model.delay.tolist() == [7]
    onward = cj.fit(y, cj.forms.free(2, noise="innovations", feedthrough=False), u=u, init=fit.model)
    # The gaps leave K open, along a ridge that still rises a little, so the fit may rightly say it has not converged.
    assert not fit.converged or onward.trace.loglik[-1] - fit.trace.loglik[-1] < 0.01
    assert {(6,), (7,)} <= set(fit.candidates.delay[fit.candidates.fitted])
    assert "first 7 rows" in fit.notes[0]
    assert not any("feedback" in note for note in fit.notes)
    np.testing.assert_allclose(poles(fit.model), POLES, atol=0.03)


@pytest.mark.slow
def test_a_winner_that_stops_short_among_gaps_is_fitted_afresh(monkeypatch):
    monkeypatch.setattr(finalists, "confirm", lambda *given, **options: confirm(*given, **options | {"max_iter": 1}))
    y, u = slowly_sampled(1, 0.3, N=400)
    fit = cj.identify(y, u, order=2, feedthrough=False, delay=7)
    assert fit.converged and fit.loglik == pytest.approx(cj.fit(y, fit.form, u=u, delay=7).loglik, abs=0.01)


def test_too_few_measured_samples_give_no_delay():
    assert searched(*slowly_sampled(0, 100), order=1).best.delay == (0,)


def test_many_channels_are_screened_without_polishing():
    rng = np.random.default_rng(0)
    model = cj.Model(np.diag([0.9, -0.7, 0.5]), rng.standard_normal((30, 3)), np.eye(3), np.eye(30))
    selection = searched(draw(model, 3000, rng), max_order=6)
    assert not selection.screen.polishes
    assert selection.best == (3, False, ())
    np.testing.assert_allclose(poles(selection.screen.model(selection.best)), [-0.7, 0.5, 0.9], atol=0.05)


def test_what_is_given_is_kept():
    y, u = second_order(delay=4)
    assert set(searched(y, u, order=3, feedthrough=True, delay=(2,)).screen.found) == {(3, True, (2,))}
    assert searched(y, u, delay=(0,), max_order=3).best.order == 3
    assert searched(y, u, max_delay=2).best.delay <= (2,)


def test_criteria_and_the_count_of_parameters():
    y, u = two_by_two(0, N=300)
    structure = Structure(4, True, (0, 0))
    selection = searched(y, u, order=4, criterion="aicc")
    assert selection.parameters(structure) == 33
    assert selection.penalty(structure) == pytest.approx(2 * 33 + 2 * 33 * 34 / (600 - 34))
    assert searched(y, u, order=4, criterion="aic").penalty(structure) == 66
    assert searched(y, u, order=4, noise="diagonal").parameters(structure) == 33 - 11 + 6


def test_only_an_inexact_screen_asks_for_rivals():
    y, u = second_order()
    exact, restricted = searched(y, u), searched(y, u, noise="full")
    assert exact.rivals(exact.best) == []
    assert restricted.rivals(restricted.best) == [(3, False, (0,))]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"criterion": "mdl"}, "criterion"),
        ({"noise": "pink"}, "noise"),
        ({"order": 0}, "order"),
        ({"order": 5, "max_order": 3}, "max_order=3"),
        ({"order": 40}, "too few samples"),
        ({"delay": [1, 2]}, "delay has 2 entries"),
        ({"delay": 100}, "delay is 100"),
        ({"max_delay": 10**6}, "max_delay"),
        ({"feedthrough": "yes"}, "feedthrough must be"),
        ({"noise": "diagonal", "shrink": True}, "shrink"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        cj.identify(*second_order(N=100), **options)


def test_bad_data_is_named():
    y, u = second_order(N=100)
    with pytest.raises(ValueError, match="constant"):
        cj.identify(y, np.ones_like(u))
    with pytest.raises(ValueError, match="traced"):
        jax.jit(cj.identify)(y)
