"""A long record's legs, run side by side on the cores.

A recursion that forgets needs only a run-up to find its state at a leg's beginning. That guess is then compared with
where the leg before ended, and a leg whose guess was wrong runs again, so the result never rests on forgetting.
"""

from collections.abc import Callable, Sequence

import numpy as np

from canonjax.kalman.passes import Kind
from canonjax.parallel import free_threads, parallel_map, split

# Tuning: a leg's fewest samples, the least work that repays its thread (about 3 ms), and the run-up's limits.
_SHORTEST_LEG = 400
_LEAST_WORK = 3e7
_MOST_LEGS = 16  # they share the interpreter between pieces
_RUN_UP = 96, 4096
_SETTLING = 40  # samples, as a rule
# The shares of a standard deviation, and of a variance, by which a guess may be off.
_MEAN, _COV = 1e-11, 1e-12


def legs_of(y: np.ndarray, kind: Kind) -> list[range]:
    N = len(y)
    if N < 2 * _SHORTEST_LEG:
        return [range(N)]
    count = int(min(_work(y, kind) / _LEAST_WORK, N / _SHORTEST_LEG, _MOST_LEGS))
    return split(range(N), N, min(count, free_threads())) if count > 1 else [range(N)]


def repays_threads(calls: int, y: np.ndarray, kind: Kind) -> bool:
    """Whether so many records like this one do. A short call is mostly Python, which threads cannot share."""
    work = _work(y, kind)
    return work > _LEAST_WORK / 20 and calls * work > 2 * _LEAST_WORK


def _work(y: np.ndarray, kind: Kind) -> float:
    """In tenths of a nanosecond, roughly."""
    N, size = len(y), kind.n + kind.m
    unsettled = N if np.isnan(y[:: max(N // 256, 1)]).any() else min(N, _SETTLING)
    means = 100 + size**2 / 2 + sum(kind.lanes) * (5 + size * (size + 8) / 4)
    return N * means + unsettled * (300 + kind.n * size**2 / 2)


def run_up(leg: range) -> int:
    """How many samples."""
    return int(np.clip(len(leg) // 12, *_RUN_UP))


def relay(
    legs: Sequence[range], state: np.ndarray, run: Callable[[range, np.ndarray], np.ndarray],
    guess: Callable[[range], np.ndarray], joined: Callable[..., np.ndarray | None],
) -> np.ndarray:  # fmt: skip
    """The state after the last leg. `joined(true state, guess, its ending)` is the true ending, or None if unknown."""
    if len(legs) == 1:
        return run(legs[0], state)

    def attempt(leg: range) -> tuple[np.ndarray, np.ndarray] | None:
        try:
            guessed = state if leg is legs[0] else guess(leg)
            return guessed, run(leg, guessed)
        except ValueError:  # raised again below, unless only the guess was at fault
            return None

    for leg, tried in zip(legs, parallel_map(attempt, legs), strict=True):
        ending = tried and (tried[1] if leg is legs[0] else joined(state, *tried))
        state = run(leg, state) if ending is None else ending
    return state


def agree(truth: Sequence[np.ndarray], guess: Sequence[np.ndarray], floor: np.ndarray | float) -> bool:
    """Whether two (mean, covariance) differ only by rounding. `floor` is added to the variances to judge that."""
    (mean, cov), scale = truth, np.sqrt(np.abs(truth[1].diagonal()) + floor)
    same_mean = np.abs(mean.T - guess[0].T) <= _MEAN * scale + 1e-14 * np.abs(mean.T)
    return bool(same_mean.all() and (np.abs(cov - guess[1]) <= _COV * scale * scale[:, None]).all())
