import dataclasses
import html
import pickle

import fitted
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from canonjax.io.summary import _rounded


def rows(summary, title):
    return {row[0]: row[1:] for table in summary.tables if table.title.startswith(title) for row in table.rows}


def with_bars(fit, **changes):
    return fit.with_error_bars(fit.error_bars._replace(**changes))


def test_the_text_holds_the_fit():
    fit = fitted.single()
    summary = fit.summary()
    assert isinstance(summary, str) and repr(summary) == str(summary) == pickle.loads(pickle.dumps(summary))
    for words in (fitted.OUTPUT, fitted.INPUT, fit.status, f"{fit.loglik:.3f}", f"{fit.aic:.2f}", f"{fit.bic:.2f}"):
        assert words in summary
    value, stderr, interval = rows(summary, "Parameters")["F[1,0]"]
    truth, error = float(fit.model.F[1, 0]), fit.stderr.F[1, 0]
    printed = [float(value), float(stderr), *map(float, interval.split(" to "))]
    np.testing.assert_allclose(printed, [truth, error, truth - 1.96 * error, truth + 1.96 * error], atol=0.06 * error)
    gain = [float(part) for part in rows(summary, "Predictor gain")["x2"][0].split("+/-")]
    np.testing.assert_allclose(gain, [fit.entries.K[1, 0], fit.stderr.K[1, 0]], atol=0.06 * fit.stderr.K[1, 0])
    pole = max(np.linalg.eigvals(fit.model.F), key=np.imag)
    ((_, frequency, lasting),) = rows(summary, "Poles").values()
    np.testing.assert_allclose(float(frequency.split()[0]), np.angle(pole) / 60, rtol=0.01)
    np.testing.assert_allclose(float(lasting), -60 / np.log(abs(pole)), rtol=0.01)


def test_html_escapes_names():
    page = fitted.single().summary()._repr_html_()
    assert "<table>" in page and "<b>" not in page and html.escape(fitted.OUTPUT) in page


def test_doubts_are_spelled_out():
    fit = fitted.single()
    assert not any(words in fit.summary() for words in ("not determined", "bootstrap", "has not reached"))
    unknown = with_bars(fit, params=np.where(np.arange(len(fit.names)), fit.params_stderr, np.nan))
    assert rows(unknown.summary(), "Parameters")[fit.names[0]][1:] == ("not determined", "")
    assert "cj.bootstrap" in with_bars(fit, on_boundary=np.True_).summary()
    assert "has not reached" in dataclasses.replace(fit, converged=np.False_).summary()
    bare = fit.with_source(records=None).summary()
    assert "No error bars" in bare and "Poles" in bare and "nan" not in bare


def test_notes_and_the_cost_of_the_start_are_shown():
    table = pd.DataFrame({"order": [2, 1], "feedthrough": False, "delay": [(3,), (3,)], "bic": [1.0, 2.0]})
    fit = fitted.single().with_source(notes=("Look <here>.",), candidates=table)
    summary = fit.summary()
    assert rows(summary, "Fit")["note"] == ("Look <here>.",) and "Look &lt;here&gt;." in summary._repr_html_()
    assert "Look <here>." in fit.with_source(records=None).summary()
    assert f"leave out the {fit.start_cost:.3f} nats" in summary and rows(summary, "Candidates")["2"][1] == "3"
    assert not any("+/-" in pole for pole in rows(summary, "Poles")) and "conjugate" in summary


def test_long_tables_are_cut():
    fit = fitted.single()
    assert len(rows(fit.summary(rows=2), "Parameters")) == 2 and "first 2 of 5 rows" in fit.summary(rows=2)
    assert "first" not in fit.summary(rows=None)
    with pytest.raises(ValueError, match="rows"):
        fit.summary(rows=0)


def test_a_batch_counts_its_failures():
    fits = fitted.batch()
    assert "2 converged, 1 had bad data" in fits.summary() and "nan" not in fits.summary()
    assert "row 7" in fits[1].summary()
    frame = fits.to_frame()
    assert frame.converged.tolist() == [True, False, True] and frame.status.tolist() == fits.status.tolist()
    np.testing.assert_array_equal(frame[list(fits.names)], fits.params)
    assert fits[2].to_frame().equals(frame.loc[[2]])


@given(st.floats(-1e6, 1e6), st.floats(1, 10), st.integers(-15, 15))
def test_rounding_keeps_the_digits_that_matter(ratio, digits, power):
    stderr = digits * 10.0**power
    assert abs(float(_rounded(ratio * stderr, stderr)) - ratio * stderr) <= 0.051 * stderr
