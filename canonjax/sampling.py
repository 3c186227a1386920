"""The regular grid behind a pandas index: its step, and where each stamp falls on it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from canonjax.calendars import DAY, HOUR, calendar_unit, clock_changes, from_local_calendar, length_in_seconds
from canonjax.step import SAME_RATE, Step, lasting, seconds_of

JITTER = 0.25  # how far an interval may be from a whole number of steps, in steps
_DRIFT = 0.005  # how far a clock may wander from its mean rate, as a share of the record
_FREE_ROWS, _MOST_GROWTH = 100_000, 20

# Names a row, given its position: a file's rows are numbered otherwise than a frame's.
Locate = Callable[[int], str]


def row_from_zero(position: int) -> str:
    return f"row {position} (from 0)"


@dataclass(frozen=True)
class Grid:
    """Equally spaced stamps that hold an index."""

    rows: np.ndarray  # where each given stamp falls
    stamps: Callable[[int], pd.Index]  # the grid's first so many stamps
    dt: float | None  # a `Step` in seconds for dates and durations; None for calendar steps and plain counting

    def __len__(self) -> int:
        return int(self.rows[-1]) + 1

    @property
    def index(self) -> pd.Index:
        return self.stamps(len(self))


def as_times(index: pd.Index) -> pd.Index | None:
    """The index as dates, durations, periods or NumPy numbers; None where it holds plain labels."""
    if isinstance(index, pd.MultiIndex):
        raise ValueError(
            f"the index has {index.nlevels} levels, expected one of times: pass several experiments as a list of "
            "frames, or use reset_index(drop=True) to take the rows as they are"
        )
    if isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex | pd.PeriodIndex | pd.RangeIndex):
        return index
    if index.inferred_type in ("integer", "floating", "mixed-integer-float", "integer-na"):
        return index.astype("int64" if index.inferred_type == "integer" and not index.hasnans else float)
    if index.inferred_type == "string" and not index.str.match(r"\d{4}-\d\d").all():
        return None
    if index.inferred_type in ("date", "datetime", "string"):
        first = pd.Timestamp(index.dropna()[0])
        return pd.to_datetime(index, format="ISO8601", utc=first.tz is not None)
    return None


def regular_grid(index: pd.Index, locate: Locate = row_from_zero) -> Grid:
    """Skipped stamps and small jitter are accepted. Plain labels count as consecutive samples."""
    times = as_times(index)
    if times is None:
        return Grid(np.arange(len(index)), pd.RangeIndex, None)
    if not _is_plainly_in_order(times):
        _check_order(times, locate)

    def describe(position: int) -> str:
        return f"{locate(position)} at {times[position]}"

    if isinstance(times, pd.DatetimeIndex):
        grid = _steadied(_date_grid, times, from_local_calendar(times).astype("timedelta64[s]"), describe)
    elif isinstance(times, pd.PeriodIndex):
        grid = _period_grid(times, describe)
    elif isinstance(times, pd.TimedeltaIndex):
        grid = _clock_grid(times, describe)
    else:
        grid = _steadied(_number_grid, times, _unix_clock_changes(times), describe)
    if len(grid) > len(times):
        widest = describe(int(np.diff(grid.rows, prepend=0).argmax()))
        check_growth(len(grid), len(times), f"the widest gap ends in {widest}. Correct it, or split the record")
    dt = grid.dt if times.dtype.kind in "if" else lasting(grid.dt, grid.dt)
    return Grid(grid.rows, lambda count: grid.stamps(count).rename(index.name), dt)


def check_growth(rows: float, samples: int, advice: str) -> None:
    if rows > max(_FREE_ROWS, _MOST_GROWTH * samples):
        raise ValueError(
            f"a regular grid would have {rows:,.0f} rows for {samples:,} samples, "
            f"more than the limit of {_MOST_GROWTH} times as many: {advice}"
        )


def check_step(name: str, step: float | None, samples: int, dt: float) -> None:
    """Refuse a record whose step is not the model's `dt`. Jitter leaves a short record's step in more doubt.

    Dates must keep the step of the dates that the model was fitted to. Without such, the unit of `dt` is unknown: it
    may be seconds, hours or days. One in minutes cannot be told from another rate.
    """
    expected = [float(dt), seconds_of(dt) or dt]
    if isinstance(step, Step):
        expected = [seconds] if (seconds := seconds_of(dt)) else [dt, HOUR * dt, DAY * dt]
    allowed = np.clip(2 * JITTER / max(samples - 1, 1), SAME_RATE, JITTER)
    if step and samples > 1 and all(abs(step / own - 1) > allowed for own in expected):
        raise ValueError(
            f"{name} is sampled every {step:g}, but the model every {expected[0]:g} (dates count in seconds): resample "
            f"it with canonjax.frames.resample(frame, {expected[0]:g}) or --resample {expected[0]:g}. If only the unit "
            f"differs, use model.replace(dt={step:g}) or --time none"
        )


def step_of(index: pd.Index) -> float | None:
    """None where the index shows no regular step."""
    try:
        return regular_grid(index).dt
    except ValueError:
        return None


def check_stamped(times: pd.Index, locate: Locate) -> None:
    unknown = ~np.isfinite(times) if times.dtype.kind == "f" else times.isna()
    if unknown.any():
        raise ValueError(f"the time is missing or infinite in {locate(int(unknown.argmax()))}, expected a finite time")


def _is_plainly_in_order(times: pd.Index) -> bool:
    """pandas remembers these of an index."""
    return times.dtype.kind != "f" and times.is_monotonic_increasing and times.is_unique and not times.hasnans


def _check_order(times: pd.Index, locate: Locate) -> None:
    check_stamped(times, locate)
    if (stalled := times[1:] <= times[:-1]).any():
        at = int(stalled.argmax()) + 1
        if times[at] == times[at - 1]:
            raise ValueError(
                f"the time {times[at]} is duplicated in {locate(at)}: remove one of the rows, or average them by "
                "resampling (--resample STEP)"
            )
        raise ValueError(
            f"the time goes back from {times[at - 1]} to {times[at]} in {locate(at)}: sort the rows by time, or give "
            "separate experiments as separate records"
        )


def _count_steps(ticks: np.ndarray, describe: Locate) -> np.ndarray:
    """Each tick's number of steps from the first. The step is the usual interval, or a common shorter one."""
    intervals, faults = np.diff(ticks), []
    if not len(intervals):
        return np.zeros(1, dtype=int)
    for guess in np.quantile(intervals, [0.5, 0.2], method="lower"):
        step = intervals[np.abs(intervals / guess - 1) < 0.45].mean()
        counts = np.maximum(np.rint(intervals / step), 1)
        rows = np.concatenate([[0], counts.cumsum()])
        step = ticks[-1] / rows[-1]
        misfit = np.abs(intervals / step - counts)
        drift = np.abs(ticks / step - rows)[1:]
        if misfit.max() > JITTER:
            faults.append(int(np.argmax(misfit > max(JITTER, misfit.max() / 2))))
        elif drift.max() > JITTER + _DRIFT * len(ticks):
            faults.append(int(drift.argmax()))
        else:
            return np.minimum(rows, 2.0**62).astype(int)
    raise ValueError(
        f"the sampling is irregular: {describe(faults[0] + 1)} does not keep the record's step. "
        "Resample it first (--resample STEP, or canonjax.frames.resample)"
    )


def _fit_line(ticks: np.ndarray, rows: np.ndarray, unit: float = 1.0) -> tuple[float, float]:
    """The grid's start and step. The step is the roundest number of units that the jitter allows."""
    if len(ticks) == 1:
        return 0.0, unit
    centred = rows - rows.mean()
    step = (centred * ticks).sum() / (centred * centred).sum()
    slack = np.ptp(ticks - step * rows) / 2 / rows[-1] + 1e-12 * step
    rounded = (float(f"{step / size:.{digits}e}") * size for digits in range(17) for size in (unit, 1.0))
    step = next(candidate for candidate in rounded if abs(candidate - step) <= slack)
    return float(np.median(ticks - step * rows)), step


def _steadied(find: Callable[[pd.Index, Locate], Grid], times: pd.Index, moves: np.ndarray, describe: Locate) -> Grid:
    """The grid of the times less their `moves`. A stamp that was not given moves as the last one before it."""
    if not moves.any():
        return find(times, describe)
    zone = getattr(times, "tz", None)
    grid = find((times.tz_convert(None) if zone and zone.utcoffset(None) is None else times) - moves, describe)

    def stamps(count: int) -> pd.Index:
        moved = grid.stamps(count) + moves[np.searchsorted(grid.rows, np.arange(count), side="right") - 1]
        return moved.tz_localize("UTC").tz_convert(zone) if zone and not moved.tz else moved

    return Grid(grid.rows, stamps, grid.dt)


def _unix_clock_changes(times: pd.Index) -> np.ndarray:
    """Seconds since 1970, or their thousandths, show a change of the clocks as dates in UTC do."""
    for unit in (1, 10**3, 10**6, 10**9) if len(times) > 2 else ():
        if 1e8 < times[0] / unit < times[1] / unit - 2 * HOUR < times[-1] / unit < 1e10:
            return unit * clock_changes(times.to_numpy() / unit)
    return np.zeros(1)


def _number_grid(times: pd.Index, describe: Locate) -> Grid:
    values = times.to_numpy()
    ticks = (values - values[0]).astype(float)
    if isinstance(times, pd.RangeIndex) and len(times) > 1:  # the usual case, and a quick one
        rows, shift, step = np.arange(len(times)), 0.0, float(times.step)
    else:
        rows = _count_steps(ticks, describe)
        shift, step = _fit_line(ticks, rows)
    dt = step if len(times) > 1 else None
    if values.dtype.kind == "i" and step % 1 == 0:
        first, stride = int(values[0]) + round(shift), int(step)
        counting = stride == 1 and times.name is None
        return Grid(rows, lambda count: pd.RangeIndex(first, first + count * stride, stride), None if counting else dt)

    def stamps(count: int) -> pd.Index:
        # Rounding far below the step gives 0.3 rather than 0.30000000000000004.
        line = np.round(values[0] + shift + step * np.arange(count), 9 - int(np.floor(np.log10(step))))
        given = (rows < count) & (np.abs(ticks - shift - step * rows) < 1e-6 * step)
        line[rows[given]] = values[given]
        return pd.Index(line)

    return Grid(rows, stamps, dt)


def _clock_grid(times: pd.Index, describe: Locate) -> Grid:
    """Dates or durations whose step is a fixed number of seconds."""
    ticks = ((times - times[0]) / pd.Timedelta(seconds=1)).to_numpy()
    rows = _count_steps(ticks, describe)
    rough = ticks[-1] / max(rows[-1], 1)
    shift, step = _fit_line(ticks, rows, next((unit for unit in (DAY, HOUR, 60) if rough > 0.9 * unit), 1))
    first, interval = times[0] + _duration(shift), _duration(step)
    make = pd.date_range if isinstance(times, pd.DatetimeIndex) else pd.timedelta_range
    return Grid(rows, lambda count: make(first, periods=count, freq=interval), step if len(times) > 1 else None)


def _duration(seconds: float) -> pd.Timedelta:
    # Nanoseconds span only 292 years, so use them only where they are needed.
    nanoseconds = round(seconds * 1e9)
    return (
        pd.Timedelta(nanoseconds, "ns")
        if nanoseconds % 1000
        else pd.Timedelta(np.timedelta64(nanoseconds // 1000, "us"))
    )


def _period_grid(times: pd.PeriodIndex, describe: Locate) -> Grid:
    ordinals = _number_grid(pd.Index(times.astype("int64").to_numpy()), describe)
    stride = int(np.diff(ordinals.stamps(2))[0])
    seconds = length_in_seconds(times.freq.base)
    return Grid(
        ordinals.rows,
        lambda count: pd.PeriodIndex.from_ordinals(np.rint(ordinals.stamps(count)).astype("int64"), freq=times.freq),
        seconds and seconds * stride,
    )


def _date_grid(times: pd.DatetimeIndex, describe: Locate) -> Grid:
    step, rows = times.freq, np.arange(len(times))
    if step is None and (calendar := calendar_unit(times.tz_localize(None))):
        make_step, ordinals = calendar
        rows = _count_steps((ordinals - ordinals[0]).astype(float), describe)
        stride = (ordinals[-1] - ordinals[0]) // rows[-1]
        step = make_step(int(stride)) if np.array_equal(ordinals - ordinals[0], stride * rows) else None
    if step is None and (inferred := pd.DatetimeIndex(times, freq="infer").freq):
        whole = pd.date_range(times[0], periods=len(times), freq=inferred)
        step, rows = whole.freq if (whole == times).all() else None, np.arange(len(times))
    if step is None:
        return _clock_grid(times, describe)
    return Grid(rows, lambda count: pd.date_range(times[0], periods=count, freq=step), length_in_seconds(step))
