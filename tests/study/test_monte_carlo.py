"""Studies, bootstraps and fits' error bars, all on one small form so that it compiles once."""

import dataclasses

import jax
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import canonjax as cj
from canonjax.cli import study as command
from canonjax.cli.arguments import parse
from canonjax.estimate.uncertainty import ErrorBars
from canonjax.study import monte_carlo, plan
from canonjax.systems.concrete import as_concrete
from canonjax.systems.similarity import about_input

MODEL, FORM, KEY, STEPS = cj.Model(0.7, 1.0, 1.0, 1.0), cj.forms.ljung([1]), jax.random.key(0), 2000
AS_SIMULATED = {"start": "steady", "offset": False}


def small_study(**options):
    return cj.monte_carlo(MODEL, FORM, STEPS, **{"runs": 12, "key": KEY} | options)


def assert_same(one, other):
    def leaves(fits):
        return jax.tree.leaves((dataclasses.replace(fits, trace=fits.trace.loglik), fits.error_bars))

    for a, b in zip(leaves(one.fits), leaves(other.fits), strict=True):
        np.testing.assert_array_equal(a, b)


@pytest.fixture(scope="module")
def study():
    return cj.monte_carlo(MODEL, FORM, [STEPS, 4 * STEPS], runs=1000, key=KEY)


@pytest.fixture(scope="module")
def fits():
    ys = np.array(cj.simulate(MODEL, STEPS, key=KEY, runs=12).y)
    ys[5, 7] = np.inf
    return cj.fit_batch(ys, FORM, **AS_SIMULATED)


def test_the_estimator_attains_the_bound(study):
    table = study.table()
    assert list(table.loc[STEPS].index) == ["F[0,0]", "Q[0,0]", "R[0,0]", "K[0,0]", "Sigma_e[0,0]"]
    assert table["ratio"].between(0.9, 1.1).all() and table["coverage"].between(0.92, 0.98).all()
    assert table["slope"].between(-0.6, -0.4).all()
    assert (table["bias"].abs() < 4 * table["bias_stderr"]).loc[4 * STEPS].all()
    assert study.counts()["converged"].tolist() == [1000, 1000]


def test_the_table_is_that_of_the_fits(study):
    fits, row = study.fits[0], study.table(0.5).loc[STEPS, "F[0,0]"]
    F = np.asarray(fits.model.F).ravel()
    lower, upper = (end.F.ravel() for end in fits.interval(0.5))
    expected = [F.mean() - 0.7, F.std(ddof=1), np.mean((lower <= 0.7) & (upper >= 0.7)), study.bound[0].stderr.F.item()]
    np.testing.assert_allclose(row[["bias", "spread", "coverage", "bound"]], expected)
    assert "1,000 converged" in str(study) and "Sigma_e[0,0]" in study._repr_html_()


def test_runs_are_those_of_simulate_whatever_the_chunk(fits):
    whole = small_study()
    assert_same(whole, small_study(chunk=5))
    np.testing.assert_array_equal(whole.fits.params[:5], fits.params[:5])
    np.testing.assert_array_equal(whole.fits[3].cov, fits[3].cov)


def test_a_large_study_keeps_less_of_each_run(monkeypatch):
    whole = small_study()
    monkeypatch.setattr(monte_carlo, "_MOST_TRACES", 5)
    monkeypatch.setattr(monte_carlo, "_MOST_COVARIANCE_ENTRIES", 5)
    lean = small_study()
    pd.testing.assert_frame_equal(lean.table(), whole.table())
    np.testing.assert_array_equal(lean.fits.trace.loglik, whole.fits.trace.loglik[:, [0, -1]])
    with pytest.raises(ValueError, match="too large to keep"):
        _ = lean.fits.cov


def test_failed_and_unconverged_runs_are_counted(monkeypatch):
    simulate = plan.simulated_outputs

    def spoiled(model, steps, key, runs, u):
        return np.where((np.array(runs) == 7)[:, None, None], np.inf, simulate(model, steps, key, runs, u))

    monkeypatch.setattr(plan, "simulated_outputs", spoiled)
    study = small_study(chunk=5, max_iter=0)
    assert study.counts().loc[STEPS, ["converged", "unconverged", "failed"]].tolist() == [0, 11, 1]
    assert "inf in row 0" in study.fits[7].status and "1 failed" in str(study)
    assert study.table()["mean"].notna().all()


def test_a_stopped_study_resumes(tmp_path, monkeypatch):
    fitted, done = monte_carlo._fitted, []

    def stopping(plan, steps, runs):
        if len(done) == 2 and runs.start == 8:
            raise KeyboardInterrupt
        done.append(runs)
        return fitted(plan, steps, runs)

    whole = small_study()
    monkeypatch.setattr(monte_carlo, "_fitted", stopping)
    with pytest.raises(KeyboardInterrupt):
        small_study(chunk=4, checkpoint=tmp_path)
    damaged = tmp_path / f"steps-{STEPS}-runs-0-3.npz"
    damaged.write_bytes(damaged.read_bytes()[:500])
    assert_same(small_study(chunk=2, checkpoint=tmp_path), whole)
    assert [run for span in done[2:] for run in span] == [0, 1, 2, 3, 8, 9, 10, 11]
    done.clear()
    assert_same(small_study(checkpoint=tmp_path), whole)
    assert not done
    for other in ({"key": jax.random.key(1)}, {"runs": 13}, {"tol": 1e-3}, {"init": MODEL}):
        with pytest.raises(ValueError, match="different study"):
            small_study(checkpoint=tmp_path, **other)
    (tmp_path / "study.txt").unlink()
    with pytest.raises(ValueError, match="holds other files"):
        small_study(checkpoint=tmp_path)


def test_the_start_and_offsets_follow_the_simulation():
    def chosen(u=None, **changes):
        options = plan.make_plan(MODEL.replace(**changes), FORM, 50, 2, KEY, u, {}).options
        return options["start"], options["offset"]

    assert chosen() == ("steady", False)
    assert chosen(P0=1 / 0.51, y_offset=3.0) == ("stationary", True)
    assert chosen(P0=0.0) == chosen(x0=1.0) == ("diffuse", False)
    u, model = np.linspace(0, 4, 50)[:, None], MODEL.replace(B=1.0, D=0.5, u_offset=1.0)
    moved = about_input(as_concrete(model), u.mean(0))
    np.testing.assert_allclose([moved.y_offset, moved.x0], [[1 / 0.3 + 0.5], [-1 / 0.3]])


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("runs must be", {"runs": 1}), ("above the limit", {"runs": 10**9}), ("key must", {"key": 0}),
        ("chunk must", {"chunk": 0}), ("method must", {"method": "newton"}), ("found 'tolerance'", {"tolerance": 1}),
        ("checkpoint must", {"checkpoint": 3}), ("u", {"u": np.zeros(STEPS)}),
    ],
)  # fmt: skip
def test_bad_input_is_refused(message, options):
    with pytest.raises(ValueError, match=message):
        small_study(**options)


def test_figures_show_the_study(study):
    iterations, distances = study.distances(3)
    np.testing.assert_allclose(distances["F"][:, -1], np.abs(study.fits[1].model.F[:3, 0, 0] - 0.7))
    np.testing.assert_allclose(
        distances["K"][:, -1], np.abs(study.fits[1].entries.K[:3] - study.bound[1].entries.K).ravel()
    )
    panels = study.plot("convergence", runs=3, figure=Figure()).axes
    assert [axes.get_title() for axes in panels] == ["F", "Q", "R", "K", "Sigma_e"]
    np.testing.assert_array_equal(panels[0].lines[0].get_xydata().T, [iterations, distances["F"][0]])
    ratios = study.plot(figure=Figure()).axes[1].lines[0].get_xdata()
    np.testing.assert_array_equal(ratios, study.table().loc[STEPS, "ratio"])
    with pytest.raises(ValueError, match="each of names"):
        study.plot("histograms", names=["F[9,9]"])


def test_the_command_studies_a_saved_model(tmp_path, capsys):
    cj.save(MODEL, tmp_path / "model.json")
    words = ["study", "--model", str(tmp_path / "model.json"), "--runs", "12", "--steps", str(STEPS), "--out"]
    command.run(parse([*words, str(tmp_path / "out")]))
    assert str(small_study()) in capsys.readouterr().out
    np.testing.assert_allclose(pd.read_csv(tmp_path / "out/table.csv")["mean"], small_study().table()["mean"])
    assert sorted(path.stem for path in tmp_path.glob("out/*.png")) == ["consistency", "convergence", "histograms"]
    with pytest.raises(NotADirectoryError):
        command.run(parse([*words, str(tmp_path / "model.json/out")]))


def test_a_batch_has_each_runs_error_bars(fits):
    alone = jax.tree.map(lambda leaf: leaf, fits)[3]
    np.testing.assert_array_equal(fits.stderr.K[3], alone.stderr.K)
    np.testing.assert_allclose(fits.poles().real.stderr[:, 0], fits.stderr.F[:, 0, 0])
    assert fits.df.tolist() == [3] * 5 + [0] + [3] * 6 and np.isnan(fits.stderr.F[5]).all()
    assert not alone.stderr.H.any() and not alone.on_boundary
    np.testing.assert_allclose([alone.aic, alone.bic], -2 * alone.loglik + 3 * np.array([2, np.log(STEPS)]))
    with pytest.raises(ValueError, match="level must"):
        alone.interval(95)


def test_error_bars_outlive_the_data(fits):
    for fit in (fits[3], fits[[9, 2]]):
        bare = fit.with_source(records=None)
        with pytest.raises(ValueError, match="no longer holds its data"):
            _ = bare.stderr
        kept = jax.tree.map(np.array, bare.with_error_bars(ErrorBars(**fit.error_bars._asdict())))
        np.testing.assert_array_equal(kept.cov, fit.cov)
    np.testing.assert_array_equal(kept[1].poles().stderr, fits[2].poles().stderr)


def test_the_bootstrap_agrees_inside_and_respects_the_boundary(fits):
    inside = cj.bootstrap(fits[0], runs=300, key=KEY)
    np.testing.assert_allclose(inside.params_stderr, fits[0].params_stderr, rtol=0.15)
    np.testing.assert_allclose(inside.stderr.K, fits[0].stderr.K, rtol=0.15)
    assert inside.stderr.H == 0

    noiseless = cj.fit_batch(cj.simulate(MODEL.replace(R=0.0), STEPS, key=KEY, runs=12).y, FORM, **AS_SIMULATED)
    np.testing.assert_array_equal(noiseless.on_boundary, noiseless.model.R[:, 0, 0] < 1e-3)
    edge = noiseless[int(noiseless.on_boundary.argmax())]
    lower, upper = cj.bootstrap(edge, runs=100, key=KEY).interval()
    assert edge.interval().lower.R < 0 <= lower.R < 1e-4 < upper.R
    for bad in (fits, fits[5], MODEL):
        with pytest.raises(ValueError, match="one fit that has a model"):
            cj.bootstrap(bad, key=KEY)


def test_the_offset_follows_the_inputs_mean_whatever_the_units_of_the_states():
    model = cj.Model([[0.5, 1e6], [0, 0.5]], [[1, 0]], np.eye(2), 1, B=[0, 1e-6])
    np.testing.assert_allclose(about_input(as_concrete(model), np.ones(1)).y_offset, [4], rtol=1e-6)
