import html
import io
import re

import fitted
import numpy as np
import pandas as pd
import pytest
from fitted import INPUT, OUTPUT

import canonjax as cj
from canonjax import cli


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """rig.csv with its saved fit, and no cache in the home folder."""
    monkeypatch.setattr(cli, "keep_compilation_cache", lambda: None)
    monkeypatch.chdir(tmp_path)
    table().to_csv("rig.csv")
    cj.save(fitted.single(), "fit.json")
    return tmp_path


def table():
    return pd.concat(fitted.frames()[::-1], axis=1)


def printed(capsys, line):
    assert cli.main(line.split()) == 0
    return pd.read_csv(io.StringIO(capsys.readouterr().out), index_col=0, parse_dates=True)


def assert_same(found, expected):
    assert list(found.columns) == list(expected.columns) and list(found.index) == list(expected.index)
    np.testing.assert_allclose(found, expected, rtol=1e-9)


def test_fit_prints_saves_and_reports(folder, capsys):
    table().to_csv("rig.csv", sep=";", decimal=",", encoding="utf-16", date_format="%d/%m/%Y %H:%M")
    options = "--order 2 --delay 0 --no-feedthrough --noise innovations --encoding utf-16 --day-first --decimal ,"
    options += " --max-order 3 --no-shrink"
    assert cli.main(f"fit rig.csv --inputs 2 --out new.json --report page.html {options}".split()) == 0
    out, fit, page = capsys.readouterr().out, cj.load("new.json"), (folder / "page.html").read_text("utf-8")
    assert "The time is column 1 (when)." in out and fit.summary() in out and "prediction fit" in out
    assert fit.labels == fitted.single().labels and abs(fit.loglik - fitted.single().loglik) < 0.01
    assert html.escape(OUTPUT) in page and "<b>" not in page and "<script" not in page
    assert re.findall(r'(?:src|href)="(.{15})', page) == ["data:image/png;"] * 5


def test_smooth_matches_channels_by_name(capsys):
    data = table().assign(other=1.0)[[OUTPUT, "other", INPUT]]
    data.iloc[40:45, 0] = np.nan
    data.to_csv("gaps.csv")
    smoothed = cj.rts_smoother(fitted.single().model, data[[OUTPUT]], data[[INPUT]])
    assert_same(printed(capsys, "smooth fit.json gaps.csv --level 0.8"), smoothed.to_frame(0.8))
    assert cli.main(["smooth", "fit.json", "gaps.csv", "--states", "--out", "states.xlsx"]) == 0
    assert_same(pd.read_excel("states.xlsx", index_col=0), smoothed.to_frame(states=True))


def test_forecast_takes_future_inputs_in_every_way(capsys):
    (y, u), model = fitted.frames(), fitted.single().model
    coming = pd.DataFrame({INPUT: [1.0, -2.0, 0.5]}, y.index[-3:] + pd.Timedelta(minutes=3))
    expected = cj.forecast(model, y, 3, u=u, u_future=coming).to_frame()
    coming.to_csv("timed.csv")
    coming.to_csv("bare.csv", index=False, header=False)
    pd.concat([table(), coming]).to_csv("longer.csv")
    cj.save(model, "model.json")
    for line in (
        "fit.json rig.csv --future timed.csv", "fit.json rig.csv --future bare.csv", "fit.json longer.csv",
        "model.json longer.csv --inputs 2",
    ):  # fmt: skip
        assert_same(printed(capsys, f"forecast {line} --steps 3"), expected)
    held = cj.forecast(model, y, 3, u=u, u_future=np.full(3, u.iloc[-1, 0])).to_frame()
    assert_same(printed(capsys, "forecast fit.json rig.csv --steps 3 --hold-inputs"), held)
    cj.save(late := model.replace(delay=3), "late.json")
    assert_same(
        printed(capsys, "forecast late.json rig.csv --steps 3 --inputs 2"), cj.forecast(late, y, 3, u=u).to_frame()
    )


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", "required: COMMAND"),
        ("fit rig.csv --order two", "--order: expected a whole number"),
        ("fit rig.csv --delay 1,-2", "--delay: expected"),
        ("fit rig.csv --noise pink", "--noise must be one of"),
        ("fit rig.csv --delay 2", "there are none"),
        ("fit rig.csv --day-first --month-first", "not allowed with"),
        ("fit rig.csv --encoding klingon", "klingon"),
        ("fit absent.csv --out fit.json", "absent.csv: No such file"),
        ("fit bad.csv --out fit.json", "row 4, column 2 (b)"),
        ("fit rig.csv --inputs flow", "no column 'flow'"),
        ("fit rig.csv --out ./rig.csv", "would overwrite rig.csv"),
        ("fit rig.csv --out link.json", "would overwrite rig.csv"),
        ("fit rig.csv --out bad.csv", "expected a .json file"),
        ("fit rig.csv --out same --report same", "which --out writes"),
        ("fit rig.csv --report absent/page.html", "there is no folder"),
        ("fit rig.csv --out rig.csv/fit.json", "cannot be written"),
        ("fit rig.csv --out .", "this is a folder"),
        ("smooth rig.csv fit.json", "rig.csv is not a canonjax file"),
        ("smooth absent.json rig.csv", "absent.json: No such file"),
        ("smooth fit.json rig.csv --out fit.json", "would overwrite fit.json"),
        ("smooth fit.json rig.csv --out table.pdf", "the extension of --out"),
        ("smooth fit.json rig.csv --level 95", "between 0 and 1"),
        ("smooth fit.json slow.csv", "sampled every 120, but the model every 60"),
        ("smooth fit.json renamed.csv", "is not among the columns"),
        ("study --steps 100,many", "--steps: expected a whole number"),
        ("study --model fit.json --input-std 0", "--input-std: expected a positive number"),
        ("study --model fit.json --input-std 1,2", "each of 1 inputs"),
        ("forecast fit.json rig.csv", "required: --steps"),
        ("forecast fit.json rig.csv --steps 2 --out bad.csv", "not known at step 1"),
        ("forecast fit.json rig.csv --steps 2 --future rig.csv", "which follow the record"),
    ],
)
def test_a_mistake_gives_one_line_and_changes_nothing(folder, capsys, monkeypatch, line, words):
    monkeypatch.setattr("canonjax.cli.fit.identify", lambda *_, **__: pytest.fail("the fit began"))
    (folder / "bad.csv").write_text("a,b\n1,2\n4,1\n2,oops\n7,3\n")
    (folder / "link.json").symlink_to("rig.csv")
    table()[::2].to_csv("slow.csv")
    table().set_axis(["a", "b"], axis=1).to_csv("renamed.csv")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert cli.main(line.split()) in (1, 2)
    (complaint,) = capsys.readouterr().err.splitlines()
    assert complaint.startswith("canonjax: error: ") and words in complaint
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_ctrl_c_ends_the_program_at_once_but_not_a_caller(monkeypatch):
    def interrupted(*_, **__):
        raise KeyboardInterrupt

    exits = []
    monkeypatch.setattr("canonjax.cli.fit.identify", interrupted)
    monkeypatch.setattr(cli, "exit_soon_after_interrupt", lambda: None)
    monkeypatch.setattr("os._exit", exits.append)
    monkeypatch.setattr("sys.argv", ["canonjax", "fit", "rig.csv"])
    assert cli.main(["fit", "rig.csv"]) == 130 and not exits
    cli.main()
    assert exits == [130]


@pytest.mark.parametrize("command", ["fit", "forecast", "smooth", "study"])
def test_each_command_has_help(capsys, command):
    assert cli.main([command, "--help"]) == 0
    assert "--out" in capsys.readouterr().out


def test_a_closed_pipe_is_quiet_and_the_fit_is_still_saved(folder, capsys, monkeypatch):
    class Closed(io.StringIO):
        def write(self, text):
            raise BrokenPipeError

    monkeypatch.setattr("canonjax.cli.fit.identify", lambda *_, **__: fitted.single())
    monkeypatch.setattr("sys.stdout", Closed())
    assert cli.main(["fit", "rig.csv", "--out", "new.json"]) == 141
    assert capsys.readouterr().err == "" and cj.load("new.json").converged
