"""A sampling time whose unit is known."""

from typing import Self

SAME_RATE = 0.01  # how far the steps of two records, or of a record and a model, may differ, relatively


class Step(float):
    """A `dt`, in any unit, whose length in `seconds` is known from dates. It is otherwise a plain number."""

    seconds: float

    def __new__(cls, dt: float, seconds: float | None = None) -> Self:
        step = super().__new__(cls, dt)
        step.seconds = float(seconds or dt)
        return step


def seconds_of(dt: float | None) -> float | None:
    return dt.seconds if isinstance(dt, Step) else None


def lasting(dt: float | None, seconds: float | None) -> float | None:
    """`dt` with this length, where both are known."""
    return Step(dt, seconds) if dt and seconds else dt
