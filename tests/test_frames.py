import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from canonjax.frames import future_index, hold, resample
from canonjax.records import Labels, as_records

INDEXES = {
    "seconds": (pd.date_range("2024-01-01", periods=40, freq="2s"), 2.0),
    "nanoseconds": (pd.date_range("2024-01-01", periods=40, freq="250ns"), 2.5e-7),
    "hours over a clock change": (pd.date_range("2024-10-26 12:00", periods=40, freq="h", tz="Europe/Rome"), 3600.0),
    "days over a clock change": (pd.date_range("2024-03-20", periods=40, freq="D", tz="Europe/Rome"), 86400.0),
    "weeks": (pd.date_range("2024-01-01", periods=40, freq="W"), 604800.0),
    "business days": (pd.bdate_range("2024-01-01", periods=40), None),
    "month starts": (pd.date_range("2020-01-01", periods=40, freq="MS"), None),
    "month ends": (pd.date_range("2020-01-01", periods=40, freq="ME"), None),
    "business month ends": (pd.date_range("2020-01-01", periods=40, freq="BME"), None),
    "mid-months": (pd.date_range("2020-01-15", periods=40, freq=pd.DateOffset(months=1)), None),
    "quarters": (pd.date_range("2020-01-01", periods=40, freq="QE"), None),
    "years": (pd.date_range("1871-01-01", periods=40, freq="YS"), None),
    "durations": (pd.timedelta_range(0, periods=40, freq="10ms"), 0.01),
    "quarterly periods": (pd.period_range("2000Q1", periods=40, freq="Q"), None),
    "two-hour periods": (pd.period_range("2000-01-01", periods=40, freq="2h"), 7200.0),
    "float seconds": (pd.Index(np.arange(40) / 10), 0.1),
    "whole years": (pd.Index(np.arange(1871, 1911), name="year"), 1.0),
    "epoch nanoseconds": (pd.Index(1_700_000_000_000_000_001 + 1000 * np.arange(40)), 1000.0),
    "sample numbers": (pd.RangeIndex(40), None),
}


def series(index, name="level"):
    return pd.Series(np.arange(len(index), dtype=float), index, name=name)


@pytest.mark.parametrize("skipped", [[], [1, 7, 8, 9, 20]])
@pytest.mark.parametrize("kind", INDEXES)
def test_skipped_stamps_become_gaps_and_the_index_continues(kind, skipped):
    index, dt = INDEXES[kind]
    kept = np.delete(np.arange(35), skipped)
    records = as_records(pd.Series(kept, pd.Index(list(index[kept]), name=index.name), name="level"))
    assert_array_equal(records.y[0][:, 0], np.where(np.isin(np.arange(35), skipped), np.nan, np.arange(35)))
    assert list(records.index[0]) == list(index[:35])
    assert records.labels == Labels(("level",), (), dt)
    assert list(future_index(records.index[0], 5)) == list(index[35:])


@given(st.integers(0, 10**6), st.sampled_from([1e-6, 0.02, 1 / 3, 60.0, 1e6]), st.floats(0, 0.08), st.floats(0, 0.6))
def test_jitter_and_random_gaps_keep_every_sample_in_its_place(seed, step, jitter, lost):
    rng = np.random.default_rng(seed)
    kept = np.flatnonzero(rng.random(300) >= lost)
    records = as_records(pd.Series(kept, step * (1000 + kept + rng.uniform(-jitter, jitter, len(kept)))))
    assert_array_equal(np.flatnonzero(~np.isnan(records.y[0])), kept - kept[0])
    assert records.labels.dt == pytest.approx(step, rel=1e-3)


def test_jittered_dates_get_a_round_step():
    late = pd.to_timedelta(np.random.default_rng(0).integers(-900, 900, 100), unit="ms")
    assert as_records(series(pd.date_range("2024-01-01", periods=100, freq="min") + late)).labels.dt == 60


@pytest.mark.parametrize("convert", [lambda index: index.date, lambda index: index.strftime("%Y-%m-%d")])
def test_dates_kept_as_objects_or_text_count_as_dates(convert):
    index = pd.date_range("2024-01-01", periods=9).delete(3)
    assert np.isnan(as_records(series(pd.Index(convert(index)))).y[0][3, 0])


@pytest.mark.parametrize(
    ("times", "message"),
    [
        ([0, 1, 2, 3, 4, 5.4, 6, 7, 8, 9, 10], r"irregular: row 5 .*--resample"),
        (np.random.default_rng(0).exponential(size=200).cumsum(), "irregular"),
        (np.random.default_rng(0).integers(50, 150, 200).cumsum(), "irregular"),
        (np.r_[np.arange(100), 100 + 1.2 * np.arange(100)], "irregular: row 100"),
        ([0, 1, 2, 2, 3], "duplicated in row 3"),
        ([0, 1, 3, 2, 4], "goes back from 3 to 2 in row 3"),
        ([0, 1, np.nan, 3], "missing or infinite in row 2"),
        ([0, 1, 2, 3, 10**12], "limit.*row 4"),
        (pd.MultiIndex.from_product([[1, 2], [0, 1]]), "list of frames"),
    ],
)
def test_bad_stamps_are_refused_by_row(times, message):
    with pytest.raises(ValueError, match=message):
        as_records(series(times))


def test_gaps_in_inputs_are_refused_and_can_be_held():
    u = series([0.0, 0.5, 1.5, 2.0], "valve")
    with pytest.raises(ValueError, match=r"'valve'.*time 1.0, before row 2.*--hold-inputs.*ffill"):
        as_records(series(u.index), u)
    with pytest.raises(ValueError, match=r"'valve'.*in row 1"):
        as_records(np.zeros(3), pd.Series([1, None, 2], name="valve"))
    records = as_records(series(u.index), hold(u))
    assert_array_equal(np.c_[records.y[0], records.u[0]].T, [[0, 1, np.nan, 2, 3], [0, 1, 1, 2, 3]])
    assert np.isnan(as_records(series(u.index), u, check=False).u[0][2, 0])


@pytest.mark.parametrize("kind", INDEXES)
def test_outputs_are_aligned_with_inputs_by_time(kind):
    u = series(INDEXES[kind][0])
    records = as_records(u.iloc[2:12:3], u)
    assert_array_equal(records.u[0][:, 0], np.arange(2, 12))
    assert_array_equal(records.y[0][::3, 0], [2, 5, 8, 11])
    with pytest.raises(ValueError, match="different indexes"):
        as_records(u.iloc[1:], u.iloc[:-1])


def test_indexes_that_cannot_be_matched_are_refused():
    dates = pd.date_range("2024-01-01", periods=5)
    for y, u in [(range(5), dates), (dates, dates.tz_localize("UTC")), (range(4), range(5)), (list("ab"), list("ba"))]:
        with pytest.raises(ValueError, match="different indexes"):
            as_records(series(y), series(u))


def test_lists_match_columns_by_name_and_mix_with_arrays():
    frame = pd.DataFrame({"a": [1, 2, 3], "b": [4, 5, 6]})
    records = as_records([frame.to_numpy(), frame, frame[["b", "a"]]], pd.Series([7, 8, 9], name="c"))
    assert_array_equal(records.y, [frame.to_numpy()] * 3)
    assert records.several and records.labels == Labels(("a", "b"), ("c",))
    assert as_records(np.zeros((2, 3, 1)), [frame, frame]).labels == Labels(("y1",), ("a", "b"))
    with pytest.raises(ValueError, match=r"y\[1\] has the columns \['a', 'c'\]"):
        as_records([frame, frame.rename(columns={"b": "c"})])
    with pytest.raises(ValueError, match=r"record 1 is sampled every 0\.2"):
        as_records([series([0, 0.1, 0.2]), series([0, 0.2, 0.4])])


def test_calendar_steps_must_agree_and_be_known():
    months, quarters = (series(INDEXES[kind][0]) for kind in ("month ends", "quarters"))
    assert as_records([months, months.iloc[3:]]).lengths == [40, 37]
    with pytest.raises(ValueError, match="steps range from"):
        as_records([months, quarters])
    with pytest.raises(ValueError, match="single time"):
        future_index(pd.Index([0.5]), 2)


def test_nullable_columns_work():
    kinds = {"a": "Int64", "b": "Float32", "c": "boolean", "d": object}
    frame = pd.DataFrame({name: pd.array([1, pd.NA, 0], dtype=kind) for name, kind in kinds.items()})
    assert_array_equal(as_records(frame).y[0].T, [[1, np.nan, 0]] * 4)


@pytest.mark.parametrize(
    "column", [["1", "2"], pd.date_range("2024-01-01", periods=2), [1j, 2], pd.Categorical(["x", "y"])]
)
def test_other_columns_are_refused_by_name(column):
    with pytest.raises(ValueError, match="column 'odd'"):
        as_records(pd.DataFrame({"a": [1, 2], "odd": column}))


def test_a_frame_goes_with_traced_inputs():
    assert jax.eval_shape(lambda u: as_records(series([0.0, 0.5, 1.0]), u).u, np.zeros(3)).shape == (1, 3, 1)


@pytest.mark.parametrize("step", [0.1, "0.1", "100ms"])
def test_resampling_averages_each_interval(step):
    seconds = pd.Index([0.0, 0.04, 0.1, 0.3, 0.39])
    durations = pd.to_timedelta((seconds * 1000).round(), unit="ms")
    for index in (seconds, durations, pd.Timestamp("2024-01-01") + durations):
        records = as_records(resample(series(index), step))
        assert_array_equal(records.y[0][:, 0], [0.5, 2, np.nan, 3.5])
        assert records.labels.dt == 0.1


@pytest.mark.parametrize(
    ("step", "message"), [(0, "positive"), ("soon", "positive"), ("-1s", "positive"), ("1ns", "limit")]
)
def test_bad_resampling_steps_are_refused(step, message):
    for index in ([0.0, 1.0], pd.date_range("2024-01-01", periods=2)):
        with pytest.raises(ValueError, match=message):
            resample(series(index), step)


def test_hold_keeps_plain_labels_and_resample_refuses_text():
    assert hold(pd.Series([1.0, np.nan], ["a", "b"])).to_dict() == {"a": 1, "b": 1}
    for index in ([0.0, 1.0], pd.date_range("2024-01-01", periods=2, freq="s")):
        with pytest.raises(ValueError, match="column of text"):
            resample(pd.DataFrame({"level": [1.0, 2.0], "remark": ["x", "y"]}, index), 2)


@pytest.mark.parametrize("zone", ["Europe/Berlin", "Europe/London", "America/New_York", "Australia/Lord_Howe", "Japan"])
@pytest.mark.parametrize("hour", [0, 21])
@pytest.mark.parametrize(
    ("step", "dt"), [("D", 86400), ("W", 604800), ("B", None), ("MS", None), ("ME", None), ("BME", None), ("QS", None)]
)
def test_a_local_calendar_is_kept_in_utc(zone, hour, step, dt):
    index = pd.date_range(f"2010-03-01 {hour}:00", periods=61, freq=step, tz=zone).tz_convert("UTC")
    records = as_records(series(index[:59].delete(4)))
    if (zone, hour, step) == ("Japan", 0, "B"):  # Sunday to Thursday in UTC, with no change of the clocks to tell by
        assert records.labels.dt == 86400 and list(records.index[0]) == list(pd.date_range(index[0], index[58]))
        return
    assert records.labels.dt == dt and np.flatnonzero(np.isnan(records.y[0])).tolist() == [4]
    assert list(records.index[0].delete(4)) == list(index[:59].delete(4))
    assert abs(future_index(records.index[0], 2) - index[59:]).max() <= pd.Timedelta(hours=0 if step == "D" else 1)


@pytest.mark.parametrize("hours", [6, 12, 24])
@pytest.mark.parametrize("kept_as", ["Europe/Berlin", "UTC", None, "seconds"])
def test_set_hours_of_a_local_clock_keep_their_stamps(hours, kept_as):
    index = pd.date_range("2024-10-20", periods=40, freq=f"{hours}h").tz_localize("Europe/Berlin")
    index = pd.Index([int(t.timestamp()) for t in index]) if kept_as == "seconds" else index.tz_convert(kept_as)
    records = as_records(series(index))
    assert records.labels.dt == 3600 * hours and list(records.index[0]) == list(index)


@pytest.mark.parametrize("hours", [1, 5, 7, 23, 25])
def test_odd_steps_are_no_change_of_the_clocks(hours):
    index = pd.date_range("2024-03-25", periods=9, freq=f"{hours}h", tz="UTC")
    for kept in ([0, 1], [0, 1, 2], [0, 1, 2, 4, 5, 8]):
        assert as_records(series(pd.Index(list(index[kept])))).labels.dt == 3600 * hours


@pytest.mark.parametrize("hour", [0, 8, 14, 23])
@pytest.mark.parametrize("week", ["Sun Mon Tue Wed Thu", "Tue Wed Thu Fri Sat"])
def test_another_working_week_keeps_its_days(week, hour):
    index = pd.Index(list(pd.bdate_range("2024-01-02", periods=30, freq="C", weekmask=week, tz="UTC")))
    index += pd.Timedelta(hours=hour)
    records = as_records(series(index))
    assert records.labels.dt == 86400 and list(records.index[0]) == list(pd.date_range(index[0], index[-1]))
    assert list(records.index[0][~np.isnan(records.y[0][:, 0])]) == list(index)
