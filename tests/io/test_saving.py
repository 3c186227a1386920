import dataclasses
import json
from pathlib import Path

import fitted
import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis.extra import numpy as arrays
from reference import random_model

import canonjax as cj
from canonjax.forms.layout import Layout
from canonjax.io import saving
from canonjax.io.encoding import decode_array, encode_array

FIXTURES = Path(__file__).parent / "saved"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.json"


def strict(text):
    return json.loads(text, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))


def again(obj, path, **options):
    cj.save(obj, path, **options)
    strict(path.read_text())
    return cj.load(path)


def bits(tree):
    return [(a.dtype, a.shape, a.tobytes()) for a in map(np.asarray, jax.tree.leaves(tree))]


@given(arrays.arrays(float, arrays.array_shapes(min_dims=0, min_side=0)))
def test_any_array_keeps_its_bits(array):
    array = np.where(np.isnan(array), np.copysign(np.nan, array), array)  # a NaN keeps its sign, not its payload
    assert bits(decode_array("array", strict(json.dumps(encode_array(array))))) == bits(array)


@pytest.mark.parametrize("options", [{}, {"r": 2, "correlated": True, "P0": np.eye(3), "dt": 0.1, "delay": [3, 0]}])
def test_models_and_batches_of_them(path, options):
    model = random_model(np.random.default_rng(0), **options)
    for saved in (model, jax.tree.map(lambda leaf: np.stack([leaf, 2 * np.asarray(leaf)]), model)):
        loaded = again(saved, path)
        assert bits(loaded) == bits(saved) and jax.tree.structure(loaded) == jax.tree.structure(saved)


def test_a_fit_keeps_all_but_its_data(path):
    table = pd.DataFrame({"order": [2, 1], "delay": [(0, 1), (2, 3)], "bic": [1.5, np.nan], "D": [True, False]})
    fit = fitted.single().with_source(candidates=table.assign(note=["best", None]), notes=("Look.", "Again."))
    loaded = again(fit, path)
    assert bits(loaded) == bits(fit) and bits(loaded.error_bars) == bits(fit.error_bars)
    assert (loaded.form, loaded.labels, loaded.status, loaded.bic) == (fit.form, fit.labels, fit.status, fit.bic)
    assert loaded.summary() == fit.summary() and loaded.notes == fit.notes
    pd.testing.assert_frame_equal(loaded.candidates, fit.candidates)
    text = path.read_text()
    assert not any(repr(value) in text for value in fit.records.y[0].ravel().tolist())
    with pytest.raises(ValueError, match="no longer holds its data"):
        _ = loaded.records
    cj.save(loaded, path)
    assert path.read_text() == text
    assert "No error bars" in again(fit, path, error_bars=False).summary()


def test_a_batch_with_a_failed_run_and_its_parts(path):
    fits = fitted.batch()
    for saved in (fits, fits[::-1], fits[1], fits[2]):
        loaded = again(saved, path)
        assert bits(loaded) == bits(saved) and bits(loaded.stderr) == bits(saved.stderr)
        assert np.all(loaded.status == saved.status)
    assert bits(again(fits, path)[2].cov) == bits(fits[2].cov)
    assert np.isnan(again(fits[1].model, path).F).all()


def test_grey_boxes_come_back_without_their_function(path):
    def function(p):
        return fitted.TRUTH.replace(R=p["r"], y_offset=None)

    physical = cj.forms.physical(function, dict.fromkeys("abcdefr", 1.0), positive="r", prior={"a": (0.0, 2.0)})
    custom = cj.forms.custom(F=[[0, 1], ["a", np.nan]], H=[1, 0], Q="diagonal", feedthrough=False)
    for form in (custom, physical):
        fit = fitted.single()
        fit = fit.with_error_bars(fit.error_bars).with_source(layout=Layout(form, 1, 1, True, "diffuse"))
        loaded = again(fit, path)
        assert dataclasses.replace(loaded.form, function=form.function) == form and loaded.names == fit.names
    assert "standard error" in loaded.summary() and bits(loaded.cov) == bits(fit.cov)
    with pytest.raises(ValueError, match="holds no code"):
        cj.fit(fitted.record()[0], loaded.form, u=fitted.record()[1])


def test_version_1_files_still_open():
    model, fit = cj.load(FIXTURES / "model-v1.json"), cj.load(FIXTURES / "fit-v1.json")
    assert bits(model) == bits(fitted.TRUTH) and model.dt == 60
    assert fit.form == fitted.FORM and fit.labels.outputs == (fitted.OUTPUT,) and fit.converged and fit.df == 8
    np.testing.assert_allclose(cj.loglik(fit.model, *fitted.record()), fit.loglik, rtol=1e-9)
    assert np.all(np.abs(fit.model.F - model.F) <= 4 * fit.stderr.F) and "Poles" in fit.summary()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda text: text[: len(text) // 2], "cut short"),
        (lambda text: "", "not a canonjax file"),
        (lambda text: "a,b\n1,2\n", "not a canonjax file"),
        (lambda text: '{"F": 1}', "not a canonjax file"),
        (lambda text: '{"a":' * 100_000, "not valid JSON"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "upgrade canonjax"),
        (lambda text: text.replace('"H"', '"h"'), "lacks 'H'"),
        (lambda text: text.replace("[[0.05]]", "[[-0.05]]"), "R is not positive"),
        (lambda text: text.replace("[[0.05]]", '[["NaN"]]'), "expected a finite"),
        (lambda text: text.replace("[[0.05]]", "[[null]]"), "R holds None"),
        (lambda text: text.replace("[[0.05]]", "[[0.05, 1]]"), "R holds entries of shape"),
    ],
)
def test_bad_files_are_named(path, change, words):
    path.write_text(change((FIXTURES / "model-v1.json").read_text()))
    with pytest.raises(ValueError, match=f"saved.json.*{words}"):
        cj.load(path)


def test_no_damaged_field_gives_another_error(path):
    document = strict((FIXTURES / "fit-v1.json").read_text())
    for part in (document, *(document[name] for name in ("model", "form", "trace", "error_bars"))):
        for key, value in list(part.items()):
            for wrong in (None, "x", [[1]], {}, -1):
                part[key] = wrong
                path.write_text(json.dumps(document))
                try:
                    assert repr(cj.load(path)).startswith("Fit(")
                except ValueError as error:
                    assert "saved.json" in str(error)
            part[key] = value


def test_a_refused_save_leaves_the_old_file(path, monkeypatch):
    path.write_text("precious")
    with pytest.raises(ValueError, match="Model or Fit"):
        cj.save(fitted.FORM, path)
    monkeypatch.setattr(saving, "MOST_BYTES", 5)
    with pytest.raises(ValueError, match="above the limit"):
        cj.save(fitted.TRUTH, path)
    with pytest.raises(ValueError, match="above the limit"):
        cj.load(path)
    assert path.read_text() == "precious" and list(path.parent.iterdir()) == [path]
