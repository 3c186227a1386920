import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from canonjax.io.tables import read_table, select_signals
from canonjax.records import as_records

LOG = "Time (s),Pump,valve,Level [m],site\n0,1,5,0.5,a\n0.5,0,3,0.2,a\n1,1,4,0.7,b\n1.5,0,9,0.1,b\n"


@pytest.fixture
def select(tmp_path):
    def select(text, **options):
        (tmp_path / "log.csv").write_text(text)
        return select_signals(read_table(tmp_path / "log.csv"), **options)

    return select


@pytest.mark.parametrize("inputs", ["pump, VALVE", "2,3", "2-3", ["Pump", 3]])
@pytest.mark.parametrize("outputs", [None, "level", 4])
def test_columns_by_name_number_or_range(select, inputs, outputs):
    y, u, notes = select(LOG, inputs=inputs, outputs=outputs)
    labels = as_records(y, u).labels
    assert (labels.outputs, labels.inputs, labels.dt) == (("Level [m]",), ("Pump", "valve"), 0.5)
    assert_array_equal(u["valve"], [5, 3, 4, 9])
    assert "The time is column 1 (Time (s))." in notes


@pytest.mark.parametrize(
    ("names", "cells", "dt"),
    [
        ("", "1.0e0|2.0e0|3.0e0|4.0e0", 1),
        (",", "0|1|2|3", 1),
        ("no name of note,", "10|20|30|40", 10),
        ("row,t,", "1,0|2,0.1|3,0.2|4,0.3", 0.1),
        ("date,clock,", "2024-01-31,23:58|2024-01-31,23:59|2024-02-01,00:00|2024-02-01,00:01", 60),
        ("clock,", "23:59:58|23:59:59|00:00:00|00:00:01", 1),
        ("year,quarter,", "1959,3|1959,4|1960,1|1960,2", None),
        ("date,", "20240130|20240131|20240201|20240202", 86400),
        ("date,", "45321|45321.5|45322|45322.5", 43200),
    ],
)
def test_a_clock_is_never_a_signal(select, names, cells, dt):
    rows = [f"{cell},{value}\n" for cell, value in zip(cells.split("|"), [0.5, 0.2, 0.7, 0.1], strict=True)]
    y, u, _ = select((names and names + "y\n") + "".join(rows))
    assert_array_equal(y, [[0.5], [0.2], [0.7], [0.1]])
    assert u is None and as_records(y).labels.dt == dt


def test_a_rising_signal_is_not_a_clock(select):
    curve = 100 - 80 * np.exp(-np.arange(30) / 50)
    y, _, _ = select("T,t_oven,gdp\n" + "".join(f"{value},{value + 1},{value + 2}\n" for value in curve))
    assert y.shape == (30, 3)
    assert select("1,5\n2,3\n3,4\n", outputs="1-2")[0].shape == (3, 2)
    assert select("t,y\n1,5\n2,3\n7.3,4\n", time="none")[0].shape == (3, 1)


def test_gaps_in_inputs_name_the_files_row_and_can_be_held(select):
    text = "Rig 7\n\nt,u,y\n0,1,5\n1,2,0\n3,4,7\n4,,8\n5,6,9\n"
    with pytest.raises(ValueError, match=r"'u'.*time 2, before row 6.*--hold-inputs"):
        select(text, inputs="u")
    y, u, _ = select(text, inputs="u", hold_inputs=True)
    assert_array_equal(np.c_[y, u].T, [[5, 0, np.nan, 7, 8, 9], [1, 2, 2, 4, 4, 6]])


def test_irregular_times_name_the_files_row_and_can_be_resampled(select):
    text = "time,y\n0,1\n1,2\n2,3\n2.4,5\n4,6\n5,0\n"
    with pytest.raises(ValueError, match=r"row 5 at 2\.4.*--resample"):
        select(text)
    assert_array_equal(select(text, resample="1")[0]["y"], [1, 2, 4, np.nan, 6, 0])


def test_a_row_without_values_is_a_gap_only_among_outputs(select):
    text = "a,b\n5,2\n,\n3,4\n8,1\n"
    assert_array_equal(select(text)[0]["b"], [2, np.nan, 4, 1])
    assert_array_equal(select(text, inputs="a")[0]["b"], [2, 4, 1])


def test_a_frame_keeps_its_own_time_index():
    index = pd.date_range("2024-01-01", periods=3, name="day")
    assert select_signals(pd.DataFrame({"y": [3, 1, 2]}, index))[0].index.equals(index)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": "pmup"}, "inputs: there is no column 'pmup'.*Pump"),
        ({"outputs": "0"}, "numbers from 1 to 5"),
        ({"outputs": "3-9"}, "numbers from 1 to 5"),
        ({"inputs": "2", "outputs": "pump"}, "chosen twice"),
        ({"outputs": "site"}, r"row 2, column 5 \(site\): found 'a'"),
        ({"time": "site"}, "time: expected"),
        ({"inputs": "2-4"}, "no column of numbers is left"),
    ],
)
def test_wrong_choices_are_explained(select, options, message):
    with pytest.raises(ValueError, match=message):
        select(LOG, **options)


def test_an_index_never_replaces_a_column():
    table = pd.DataFrame({"time": [0, 0.5, 1, 2], "level": [3.0, 1, 4, 1]}, list("abcd"))
    assert select_signals(table)[0].index.tolist() == [0, 0.5, 1, 1.5, 2]
    days = pd.date_range("2024-01-01", periods=4)
    y = select_signals(table.set_axis(days), outputs="time")[0]
    assert y["time"].tolist() == [0, 0.5, 1, 2] and y.index.tolist() == days.tolist()
    with pytest.raises(ValueError, match="2 levels"):
        select_signals(table.set_index("time", append=True))
