import dataclasses

import fitted
import matplotlib.pyplot as plt
import numpy as np
import pytest
import scipy.signal
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from matplotlib.text import Text

import canonjax as cj
from canonjax.plots.figures import MOST_POINTS, as_png, choose, draw_series


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def texts(figure):
    return [text.get_text() for text in figure.findobj(Text)]


def test_the_overview_draws_awkward_names_as_they_are():
    figure = fitted.single().plot()
    assert as_png(figure).startswith(b"\x89PNG")  # as mathematics, the names would raise an error
    assert {fitted.OUTPUT, "when", "converged", "standardised residuals", "gain (dB)"} <= set(texts(figure))
    assert plt.gcf() is figure


def test_prediction_follows_the_time_index():
    (y, _), (measured, *_) = fitted.frames(), fitted.single().plot("prediction").axes[0].lines
    np.testing.assert_array_equal(measured.get_xdata(), y.index.to_numpy())
    np.testing.assert_array_equal(measured.get_ydata(), y.iloc[:, 0])


def test_bode_matches_scipy_and_its_band_the_error_bars():
    fit = fitted.single()
    gain, phase = fit.plot("bode").axes
    omega, decibels = gain.lines[0].get_data()
    numerator, denominator = scipy.signal.ss2tf(*(np.asarray(getattr(fit.model, name)) for name in "FBHD"))
    expected = scipy.signal.freqz(numerator[0], denominator, omega * 60)[1]
    np.testing.assert_allclose(decibels, 20 * np.log10(abs(expected)), atol=1e-8)
    np.testing.assert_allclose(phase.lines[0].get_ydata(), np.degrees(np.unwrap(np.angle(expected))), atol=1e-7)
    top = 20 * np.log10(fit.frequency_response(omega).magnitude.interval()[1].max())
    np.testing.assert_allclose(gain.collections[0].get_paths()[0].vertices[:, 1].max(), top)


def test_poles_have_their_intervals():
    fit = fitted.single()
    points, _, (across, _) = fit.plot("poles").axes[0].containers[0]
    np.testing.assert_allclose(np.sort_complex(points.get_xydata() @ [1, 1j]), np.sort(np.linalg.eigvals(fit.model.F)))
    np.testing.assert_allclose(across.get_segments()[0][:, 0], np.array(fit.poles().real.interval())[:, 0])


def test_batches_and_fits_without_data_show_what_they_can():
    assert {"2 of 3 runs converged", "poles of 2 runs"} <= set(texts(fitted.batch().plot()))
    bare = fitted.single().with_source(records=None)
    assert {"no error bars", "poles (no error bars)"} <= set(texts(bare.plot()))
    for fit, options, words in [
        (bare, {"kind": "residuals"}, "no longer holds"), (fitted.batch(), {"kind": "bode"}, "one run"),
        (fitted.batch()[1], {}, "no model"), (bare, {"kind": "pie"}, "kind must be"),
        (bare, {"outputs": "flow"}, "outputs is"), (fitted.single(), {"record": 1}, "record is 1"),
    ]:  # fmt: skip
        with pytest.raises(ValueError, match=words):
            fit.plot(**options)


def test_without_inputs_the_spectrum_is_drawn():
    fit = fitted.single()
    labels = dataclasses.replace(fit.labels, inputs=())
    series = dataclasses.replace(fit.with_source(records=None, labels=labels), model=cj.Model(F=0.5, H=1, Q=1, R=0))
    omega, decibels = series.plot("bode").axes[0].lines[0].get_data()
    np.testing.assert_allclose(decibels, -20 * np.log10(abs(np.exp(1j * omega) - 0.5)), atol=1e-9)


@given(st.integers(MOST_POINTS, 200_000), st.floats(0, 1))
def test_a_long_series_is_thinned_and_keeps_its_spike(length, place):
    values, at, axes = np.sin(np.arange(length)), int(place * (length - 1)), Figure().subplots()
    values[length // 2 : length // 2 + 500] = np.nan
    values[at] = 9.0
    draw_series(axes, np.arange(length), values)
    times, drawn = axes.lines[0].get_data()
    assert len(drawn) <= MOST_POINTS and times[np.nanargmax(drawn)] == at and np.isnan(drawn).any()


def test_many_channels_are_cut_with_a_note():
    names = tuple("abcdefgh")
    assert choose("outputs", None, names, 3) == ([0, 1, 2], "The first 3 of 8 outputs: choose others with outputs=. ")
    assert choose("outputs", ["h", 1], names, 3) == ([7, 1], "")


def test_a_notebook_shows_a_figure_once(monkeypatch):
    shown = []
    monkeypatch.setattr("IPython.display.display", lambda bundle, raw: shown.append(bundle))
    figure = fitted.single().plot("convergence")
    monkeypatch.setattr("matplotlib.get_backend", lambda: "inline")
    figure._ipython_display_()
    assert len(shown) == 1 and "image/png" in shown[0] and not plt.get_fignums()  # none is left for the cell's end
