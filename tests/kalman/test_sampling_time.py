import json
import pickle

import jax
import numpy as np
import pandas as pd
import pytest

import canonjax as cj
from canonjax import cli
from canonjax.frames import resample

pytestmark = pytest.mark.usefixtures("without_roots")

MODEL = cj.Model(0.9, 1, 0.1, 0.2, B=1, dt=60)
Y, U = np.random.default_rng(0).standard_normal((2, 40))
KEY = jax.random.key(0)
CALLS = {
    "loglik": cj.loglik,
    "filter": cj.kalman_filter,
    "smoother": cj.rts_smoother,
    "validate": cj.validate,
    "several": lambda model, y, u: cj.loglik(model, [y, y], [u, u]),
    "only u": lambda model, _, u: cj.loglik(model, Y, u),
    "forecast": lambda model, y, u: cj.forecast(model, y, 40, u=u, u_future=U),
    "u_future": lambda model, _, u: cj.forecast(model, Y, 40, u=U, u_future=u),
    "simulate": lambda model, _, u: cj.simulate(model, 40, key=KEY, u=u),
    "runs": lambda model, _, u: cj.simulate(model, 40, key=KEY, u=[U, u], runs=2),
    "cramer_rao": lambda model, _, u: cj.cramer_rao(model, cj.forms.ljung([1]), 40, u=u),
    "monte_carlo": lambda model, _, u: cj.monte_carlo(model, cj.forms.ljung([1]), 40, runs=2, key=KEY, u=u),
}


def dates(step):
    return pd.date_range("2024-01-01", periods=40, freq=step)


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(("index", "step"), [(dates("2min"), 120), (dates("s"), 1), (np.arange(40) * 62.0, 62)])
def test_another_step_is_refused(call, index, step):
    with pytest.raises(ValueError, match=rf"every {step}, but the model every 60 .*resample\(frame, 60\)"):
        CALLS[call](MODEL, pd.Series(Y, index), pd.Series(U, index))


@pytest.mark.parametrize(
    ("index", "dt"),
    [
        (dates("min"), 60),
        (dates("min"), 60.3),
        (dates("2min"), None),
        (dates("MS"), 1 / 12),
        (dates("B"), 1),
        (pd.RangeIndex(40), 60),
        (pd.RangeIndex(100, 140), 60),
        ([f"row {k}" for k in range(40)], 60),
        (60 * np.arange(40) + np.random.default_rng(1).uniform(-6, 6, 40), 60),
        ([0.0, 67.0], 60),
        (dates("D")[:1], 60),
    ],
)
def test_what_is_right_or_unknown_passes(index, dt):
    model, y, u = MODEL.replace(dt=dt), Y[: len(index)], U[: len(index)]
    assert cj.loglik(model, pd.Series(y, index), pd.Series(u, index)) == pytest.approx(cj.loglik(model, y, u))
    given, plain = (cj.simulate(model, len(u), key=KEY, u=one).y for one in (pd.Series(u, index), u))
    np.testing.assert_array_equal(given, plain)


def test_inputs_with_irregular_times_are_still_taken_in_order():
    u = pd.Series(U, np.arange(40.0) ** 2)
    np.testing.assert_array_equal(*(cj.simulate(MODEL, 40, key=KEY, u=one).y for one in (u, U)))


def test_resampling_turns_the_missing_samples_into_gaps():
    model, spread = cj.Model(0.9, 1, 0.1, 0.2, dt=60), np.c_[Y, np.nan * Y].ravel()[:-1]
    assert cj.loglik(model, resample(pd.Series(Y, dates("2min")), 60)) == pytest.approx(cj.loglik(model, spread))


DECAY = cj.forms.continuous(lambda p: cj.Model(-p["rate"], 1, 1, 1), {"rate": 1.0}, dt=1)


def fitted(index, form=DECAY):
    return cj.fit(pd.Series(Y, index), form, max_iter=1, tol=0)


def accepted(function, model):
    """The steps of dates that it takes."""

    def takes(step):
        try:
            function(model, pd.Series(U, dates(step)))
        except ValueError as error:
            assert "is sampled every" in str(error)
            return False
        return True

    return list(filter(takes, ("s", "min", "h", "2h", "D")))


@pytest.mark.slow
@pytest.mark.parametrize("step", ["s", "min", "h"])
def test_a_fit_of_dates_takes_only_their_step_whatever_the_unit_of_its_dt(step, tmp_path):
    fit = fitted(dates(step))
    cj.save(fit, tmp_path / "fit.json")
    cj.save(fit.model, tmp_path / "model.json")
    earlier = json.loads((tmp_path / "fit.json").read_text())
    del earlier["model"]["dt_seconds"]
    (tmp_path / "earlier.json").write_text(json.dumps(earlier))
    for own in (fit, cj.load(tmp_path / "fit.json"), cj.load(tmp_path / "earlier.json")):
        assert own.model.dt == 1 and accepted(cj.validate, own) == [step]
    for model in (fit.model, cj.load(tmp_path / "model.json"), pickle.loads(pickle.dumps(fit.model))):
        assert accepted(cj.loglik, model) == [step]
    assert cj.loglik(fit.model, pd.Series(U, np.arange(40.0))) == cj.loglik(fit.model, U)


@pytest.mark.slow
@pytest.mark.parametrize("step", [60, 3600])
def test_a_fit_takes_its_own_index_of_numbers_whatever_the_unit_of_its_dt(step):
    own, other = (pd.Series(U, unit * np.arange(40.0)) for unit in (step, 2 * step))
    model = fitted(step * np.arange(float(len(Y)))).model
    assert model.dt == 1 and cj.loglik(model, own) == cj.loglik(model, U)
    with pytest.raises(ValueError, match="is sampled every"):
        cj.loglik(model, other)


@pytest.mark.slow
def test_a_model_of_seconds_refuses_hours_and_days():
    form = cj.forms.ljung([1])
    model = fitted(dates("s"), form).model
    unknown = cj.em_step(model.replace(dt=1), form, Y)
    assert accepted(cj.loglik, model) == accepted(cj.loglik, cj.em_step(model, form, Y)) == ["s"]
    for other in (model.replace(R=2), cj.subspace(pd.Series(Y, dates("s")), 1)):
        assert accepted(cj.loglik, other) == ["s"]
    assert accepted(cj.loglik, unknown) == ["s", "h", "D"]


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("step", [3600, 86_400])
def test_an_index_of_numbers_has_no_other_unit(call, step):
    index = step * np.arange(40.0)
    with pytest.raises(ValueError, match=f"every {step}, but the model every 1 "):
        CALLS[call](MODEL.replace(dt=1), pd.Series(Y, index), pd.Series(U, index))


def test_the_command_line_guesses_no_unit(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(cli, "keep_compilation_cache", lambda: None)
    monkeypatch.chdir(tmp_path)
    pd.Series(U, dates("h"), name="y1").rename_axis("time").to_csv("hourly.csv")
    for saved, code in ((fitted(dates("h")), 0), (fitted(dates("s")), 1), (cj.Model(0.9, 1, 1, 1, dt=1), 1)):
        cj.save(saved, "saved.json")
        assert cli.main(["smooth", "saved.json", "hourly.csv"]) == code
        assert ("every 3600, but the model every 1 " in capsys.readouterr().err) == bool(code)


@pytest.mark.parametrize(("step", "dt"), [("h", 1), ("15min", 0.25), ("D", 1)])
def test_a_dt_in_hours_or_days_suits_dates(step, dt):
    model, y = cj.Model(0.9, 1, 1, 1, dt=dt), np.sin(np.arange(30))
    assert cj.loglik(model, pd.Series(y, pd.date_range("2024-01-01", periods=30, freq=step))) == cj.loglik(model, y)
