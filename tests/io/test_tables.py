import datetime
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
import scipy.io
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from canonjax.io import binary
from canonjax.io.tables import read_table, select_signals, write_table

VALUES = [[1.5, 1200.25], [-2.5, np.nan], [3.0, 4.125]]
PLAIN = "u,y\n1.5,1200.25\n-2.5,\n3,4.125\n"
SPELLINGS = {
    "plain": PLAIN,
    "bare CR": PLAIN.replace("\n", "\r"),
    "doubled CR": PLAIN.replace("\n", "\r\r\n"),
    "BOM": "\ufeff" + PLAIN,
    "tabs": PLAIN.replace(",", "\t"),
    "bars": PLAIN.replace(",", " | "),
    "blanks": "  u    y\n 1.5  1200.25 \n-2.5 \t NaN\n 3.0D0 4.125",
    "decimal commas": "sep=;\nu;y\n1,5;1.200,25\n-2,5;n/a\n3;4,125\n",
    "blanks and decimal commas": "u y\n1,5 1200,25\n-2,5 NA\n3 4,125\n",
    "quoted decimal commas": 'u,y\n"1,5","1200,25"\n"-2,5",\n3,"4,125"\n',
    "thousands": 'u,y\n1.5,"1,200.25"\n(2.5),#N/A\n3,4.125\n',
    "units in the cells": "u,y\n1.5 V,1200.25%\n\u22122.5 V,-\n3 V,4.125%\n",
    "titles": "Test rig 7\nDate,2024-01-05\nRate,100\n\n" + PLAIN,
    "units row": PLAIN.replace("y\n", "y\nV,degC\n"),
    "group names": "Drive,Sensor\n" + PLAIN,
    "comments": "# rig 7\nu,y\n1.5,1200.25\n% restarted, twice\n\n-2.5,\n3,4.125\n# end",
    "header in a comment": "# rig 7\n# u y\n1.5 1200.25\n-2.5 nan\n3 4.125\n",
    "trailing separators": PLAIN.replace("\n", ",\n") + ",,\n,,\n",
    "trailing separators on the data only": "u,y\n1.5,1200.25,\n-2.5,,\n3,4.125,\n",
    "trailing separator on the header only": PLAIN.replace("y\n", "y,\n"),
    "totals": PLAIN + "Total,1204.375\nExported by the logger\n",
    "names and units in comments": "#u y\n#m/s degC\n1.5 1200.25\n-2.5 nan\n3 4.125\n",
    "header in a comment under a title": "Rig\n" + "#" + PLAIN,
    "Ctrl-Z": PLAIN + "\x1a",
    "wrapped header": PLAIN.replace("u,", '"u\n",'),
}


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "log.CSV").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_table(tmp_path / "log.CSV", **options)

    return read


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_table(read, spelling):
    table = read(SPELLINGS[spelling])
    assert list(table.columns) == ["u", "y"]
    assert_array_equal(table.to_numpy(dtype=float), VALUES)


@pytest.mark.parametrize("top", ["", "0,1\n", "Run number seven\n", "# Source: rig\n"])
def test_a_table_without_names_loses_no_row(read, top):
    table = read(top + "NaN,NaN\n" * (not top) + "1.5,\n2.5,1.5\n3.5,0.5\n")
    assert list(table.columns) == ["column 1", "column 2"]
    assert_array_equal(table["column 1"], [np.nan] * (not top) + [1.5, 2.5, 3.5])


def test_remarks_may_be_left_out_of_rows_and_names_may_hold_blanks(read):
    assert read("u,y,remark\n1,2\n3,4,valve opened\n5,6\n")["y"].tolist() == [2, 4, 6]
    assert list(read("Flow rate   Tank level\n0.5 0.25\n0.1 0.3\n").columns) == ["Flow rate", "Tank level"]
    assert list(read('"u" "y"\n"1" 0.5 0.25\n"2" 0.1 0.3\n').columns) == ["column 1", "u", "y"]
    assert read("0,1\n0.1,0.5\n0.2,0.25\n")["column 2"].tolist() == [1, 0.5, 0.25]


def test_a_column_that_starts_late_is_kept(read):
    for top in ("", "u,y\n"):
        table = read(top + "0.5,\n" * 400 + "0.5,2.5\n")
        assert table.shape == (401, 2) and table.iloc[-1, 1] == 2.5


@pytest.mark.parametrize(
    "spelling",
    [
        "%Y-%m-%dT%H:%M:%S",
        "%Y/%m/%d %H:%M",
        "%d/%m/%Y %H:%M",
        "%m/%d/%y %I:%M:%S %p",
        "%d.%m.%Y %H:%M",
        "%d-%b-%Y %H:%M",
    ],
)
def test_dates_are_settled_by_regular_sampling(read, spelling):
    times = pd.date_range("2024-02-03 09:00", periods=9, freq="6h")
    assert list(read("when;y\n" + "".join(f"{time:{spelling}};1.5\n" for time in times))["when"]) == list(times)


@pytest.mark.parametrize(
    "cells", ["2024-01 2024-04", "2024Q1 2024Q2", "2024M01 2024M04", "Jan-24 Apr-24", "01/2024 04/2024"]
)
def test_months_and_quarters(read, cells):
    table = read("when,y\n" + "".join(f"{cell},1.5\n" for cell in cells.split()))
    assert list(table["when"]) == [pd.Timestamp("2024-01-01"), pd.Timestamp("2024-04-01")]


def test_changing_offsets_from_utc_are_applied(read):
    table = read("when,y\n2024-10-27 02:30+02:00,1\n2024-10-27 02:30+01:00,2\n")
    assert list(table["when"]) == list(pd.date_range("2024-10-27 00:30", periods=2, freq="h", tz="UTC"))


@pytest.mark.parametrize(
    ("text", "message", "options", "first"),
    [
        (
            "d,y\n01/02/2024,1\n01/03/2024,2\n",
            "row 2.*'01/02/2024'.*--day-first",
            {"dayfirst": True},
            pd.Timestamp("2024-02-01"),
        ),
        ("u;y\n1.234;5\n987;6\n", "row 2.*'1.234'.*--decimal", {"decimal": ","}, 1234),
        ("u\ty\n1,234\t5\n987\t6\n", "row 2.*'1,234'.*--decimal", {"decimal": ","}, 1.234),
        ("u\ty\n1.234\t5\n987\t6\n", "row 2.*'1.234'.*--decimal", {"decimal": "."}, 1.234),
        ("y\n1,5\n2,25\n", "row 2.*'1,5'.*--decimal", {"decimal": ","}, 1.5),
        ("°C\n1.5\n".encode("cp1252"), "--encoding", {"encoding": "cp1252"}, 1.5),
        ("y\n1.5\n".encode("utf-16"), "--encoding", {"encoding": "utf-16"}, 1.5),
        ("t,450,500.5\n0.5,1,2\n1.5,3,4\n", "row 1, column 1", {"header": 1}, 0.5),
    ],
)
def test_what_is_ambiguous_is_asked_for(read, text, message, options, first):
    with pytest.raises(ValueError, match=message):
        read(text)
    assert read(text, **options).iloc[0, 0] == first


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("u,y\n1,oops\n3,4\n5,6\n", r"row 2, column 2 \(y\).*'oops'"),
        ("# note\nu,y\n\n" + "1,2\n" * 400 + "3,4..5\n5,6\n", r"row 404, column 2 \(y\)"),
        ("u,y\n1,2\n3,4\n5,sensor fault\n", r"row 4, column 2 \(y\)"),
        ("y\n#DIV/0!\n3\n4\n", r"row 2, column 1 \(y\)"),
        ("u;y\n1,5;2\n1.5;3\n", r"row 3, column 1 \(u\).*decimal mark"),
        ("u y z\n1 2 3\n4 5\n6 7 8\n", r"row 3, column 3 \(z\)"),
        ("u,y\n1,2\n3,4\n5", r"row 4, column 2 \(y\)"),
        ("u,y\n1,2\n3,4,5\n6,7\n", "row 3, column 3"),
        ("u,y\n" + "1,2\n" * 400 + "3,4,5,6,7\n", "row 402, column 3"),
        ('u,y\n1,2\n3,"4\n5,6\n', "row 3 opens a quotation"),
        ("d,y\n2024-02-28,1\n2024-02-30,2\n", r"row 3, column 1 \(d\)"),
        ("d,y\n13/01/2024,1\n14/01/2024,1\n01/15/2024,2\n", r"row 4, column 1 \(d\)"),
        ("u,y\n", "no rows of numbers"),
        ("", "no rows of numbers"),
        ("1," * 6000, "limit of 5,000"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_files_get_one_line_that_says_where(read, text, message):
    with pytest.raises(ValueError, match=rf"log\.CSV: .*{message}") as error:
        read(text)
    assert "\n" not in str(error.value)


@given(st.text('0123456789,;.-: \t\n"#ex/', max_size=40))
def test_any_text_gives_signals_or_a_value_error(tmp_path_factory, text):
    (path := tmp_path_factory.getbasetemp() / "any.csv").write_text(text)
    try:
        y, _, _ = select_signals(read_table(path))
    except ValueError as error:
        assert "\n" not in str(error)
    else:
        assert y.size and not np.isinf(y.to_numpy()).any()


def test_a_workbook_with_a_cover_a_title_and_numbers_as_text(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes on the run"])
    sheet = book.create_sheet("Data")
    rows = [[datetime.time(9, k), *row] for k, row in enumerate([[1.5, "1,200.25"], [-2.5, None], [3, 4.125]])]
    for row in [["Rig 7"], [], ["clock", "u", "y"], [None, "V", "K"], *rows, ["Total", 2]]:
        sheet.append(row)
    book.save(path := tmp_path / "run.XLSX")
    y, _, notes = select_signals(read_table(path))
    assert_array_equal(y, VALUES)
    assert y.index[1] == pd.Timedelta("9h1min") and "'Data'" in notes[0]
    sheet["B6"] = "broken"
    book.save(path)
    with pytest.raises(ValueError, match=r"row 6, column 2 \(u\)"):
        read_table(path)
    with pytest.raises(ValueError, match="no sheet 'Run'"):
        read_table(path, sheet="Run")


def test_matlab_and_numpy_files(tmp_path):
    u, y = np.array(VALUES).T
    simulink = {"out": {"signals": np.array([(u,), (y,)], dtype=[("values", object)])}}
    for contents in ({"u": u, "y": y, "Ts": 0.1}, {"data": VALUES}, {"z": {"u": u, "y": y}, "poles": [1, 2]}, simulink):
        scipy.io.savemat(tmp_path / "run.mat", contents, do_compression=True)
        assert_array_equal(read_table(tmp_path / "run.mat"), VALUES)
    for array in (VALUES, [u, y], np.rec.fromarrays([u, y], names="u,y"), np.array(VALUES, ">f4")):
        np.save(tmp_path / "run.npy", array)
        assert_array_equal(read_table(tmp_path / "run.npy"), VALUES)


def test_pickles_bombs_and_damaged_files_are_refused(tmp_path, monkeypatch):
    np.save(tmp_path / "objects.npy", np.array([{}, 1], dtype=object))
    with zipfile.ZipFile(tmp_path / "bomb.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", bytes(20_000_000))
    scipy.io.savemat(tmp_path / "bomb.mat", {"z": {"y": np.zeros(10_000)}}, do_compression=True)
    monkeypatch.setattr(binary, "MAX_BYTES", 50_000)
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(2**30 + 1)
    cases = {
        "objects.npy": "objects",
        "bomb.xlsx": "limit",
        "bomb.mat": "limit",
        "huge.csv": "limit",
        "no.csv": "No such",
    }
    for name in ("text.xlsx", "text.mat", "text.npy"):
        (tmp_path / name).write_text(PLAIN)
        cases[name] = "cannot be read"
    for name, message in cases.items():
        with pytest.raises(ValueError, match=message):
            read_table(tmp_path / name)


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".XLSX"])
@pytest.mark.parametrize("zone", [None, "Europe/Rome"])
def test_written_tables_read_back_and_hold_no_formulas(tmp_path, suffix, zone):
    index = pd.date_range("2024-01-01", periods=3, freq="h", tz=zone)
    write_table(pd.DataFrame(VALUES, index, ["=A1+B1", "@y"]), path := tmp_path / f"out{suffix}")
    y, _, _ = select_signals(read_table(path))
    assert list(y.columns) == ["=A1+B1", "@y"] and list(y.index) == list(index)
    assert_allclose(y, VALUES, rtol=1e-15)
    if suffix == ".XLSX":
        assert [cell.data_type for cell in openpyxl.load_workbook(path).active[1]] == ["s"] * 3
    else:
        assert "'=A1+B1" in path.read_text() and "'@y" in path.read_text()


def test_every_index_level_is_written_and_any_kind_of_number_stays_one(tmp_path):
    index = pd.MultiIndex.from_tuples([(10, "a"), (20, "b")], names=["steps", "name"])
    numbers = {"count": pd.array([1, None], "Int64"), "size": pd.array([1.5, 2], "Float32")}
    frame = pd.DataFrame(numbers | {"delay": [[1, 2], [3]]}, index)
    write_table(frame, tmp_path / "out.xlsx")
    rows = list(openpyxl.load_workbook(tmp_path / "out.xlsx").active.values)
    assert rows[1:] == [(10, "a", 1, 1.5, "[1, 2]"), (20, "b", None, 2, "[3]")]
    write_table(frame, tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text().split()[0] == ",".join(rows[0]) == "steps,name,count,size,delay"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r\r\n", "\n\n"])
@pytest.mark.parametrize("top", [[], ["y"], ["", "Rig 7", "", "y", ""]])
def test_blank_lines_inside_a_single_column_are_gaps(read, top, newline):
    table = read(newline.join([*top, "1.5", "", "", "2.5", "0.5", " ", "4.5", "", "", ""]))
    assert_array_equal(select_signals(table)[0].iloc[:, 0], [1.5, np.nan, np.nan, 2.5, 0.5, np.nan, 4.5])
    assert read(newline.join([*top, "1.5", "2.5", "3.5", ""])).iloc[:, 0].tolist() == [1.5, 2.5, 3.5]


def test_a_comment_in_a_single_column_is_no_gap_and_rows_keep_their_numbers(read):
    assert_array_equal(read("y\n1\n# again\n2\n\n3\n")["y"], [1, 2, np.nan, 3])
    with pytest.raises(ValueError, match=r"row 7, column 1 \(y\)"):
        read("y\n1\n# again\n2\n\n3\n4..5\n6\n")


@pytest.mark.parametrize(
    ("above", "names", "below"),
    [
        ("Plant,North,Run A", "time,flow l/min,valve %", ""),
        ("Plant,North,Run A", "speed m/s,Temp (°C),valve%", ""),
        ("Plant,North,Run A", "t/s,Q/(l/min),T/°C", ""),
        ("Plant,North,Run A", "t,V,A", ""),
        ("Date,2024-01-05,Run A", "time,V,A", ""),
        ("Plant,North,Run A", "time,flow l/min,valve %", "s,l/min,%"),
        ("", "time,flow,valve", "s,litres a minute,part open"),
        ("TOA5,Mast,CR1000", "TIMESTAMP,wind,gust", "TS,meters/second,degrees\n,WVc,Max"),
        ("", "coal,water,heat", "t/h,wt%,deg C/min"),
        ("", "rate,damp,load", "kg m/s,% RH,mg N/l"),
        ("", "k,flow,salt", "-,cu ft/s,mass%"),
        ("", "light,oil,oxygen", "umol m-2/s,gal (US)/min,at%"),
        ("", "when,flow,valve", "date,l/min,%"),
        ("", "when,pressure,speed", "date,kPa,rpm"),
        ("", "when,pressure,speed", "time,kPa,rpm"),
        ("", "k,coal,ash", "-,t,t"),
        ("", "date,coal,ash", "UTC,t,t"),
        ("", "coal,flow,valve", "t,l/min,%"),
        ("", "stamp,voltage,current", "time,V,A"),
        ("Plant,North,Run A", "time,Zulauf l/min,Ventil %", ""),
        ("Time series,North,Run A", "time,flow l/min,valve %", ""),
        ("Time series,North,Run A", "day,rain,flow", ""),
    ],
)
def test_names_are_told_from_titles_and_units(read, above, names, below):
    table = read(f"{above}\n{names}\n{below}\n0,1.5,2\n1,2.5,3\n")
    assert list(table.columns) == names.split(",") and len(table) == 2


def test_tonnes_are_no_time(read):
    assert list(read("mass,force,length\nt,N,m\n3,1.5,2\n1,2.5,3\n").columns) == ["mass", "force", "length"]


def test_a_remark_above_names_that_look_like_units(read):
    assert list(read("# Motor test\n# V A\n1.5 2\n2.5 3\n").columns) == ["V", "A"]


def test_blanks_in_a_date_do_not_part_a_table_of_tabs(read):
    table = read("Rig 7\nDatum\ty\n30. 1. 2024\t1.5\n31. 1. 2024\t2.5\n")
    assert table.to_dict("list") == {"Datum": list(pd.date_range("2024-01-30", periods=2)), "y": [1.5, 2.5]}


def test_units_under_a_header_whose_first_name_is_blank(read):
    assert list(read(",flow,valve\n-,l/min,%\n0,1.5,2\n1,2.5,3\n").columns) == ["column 1", "flow", "valve"]
