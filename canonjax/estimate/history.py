"""The iterations of many runs, as they come in round by round."""

import time

import numpy as np

from canonjax.estimate.rounds import Outcome


class History:
    """Where a run reports one iteration twice, as after a change of route, the later report holds."""

    def __init__(self, runs: int, span: int) -> None:
        self._began = np.zeros(runs)
        self._recent = np.full((runs, span + 1), np.nan)  # log-likelihoods, at the iteration modulo the width
        self._entries: list[tuple[np.ndarray, ...]] = []

    def begin(self, runs: np.ndarray) -> None:
        self._began[runs] = time.perf_counter()

    def add(self, outcome: Outcome) -> None:
        steps, length = outcome.steps, outcome.steps.loglik.shape[1]
        filled = np.where(outcome.state.point.objective > -np.inf, steps.filled, 0)
        rows, columns = np.nonzero(np.arange(length) >= length - filled[:, None])
        runs, iterations, logliks = outcome.runs[rows], steps.iteration[rows, columns], steps.loglik[rows, columns]
        began, ended = outcome.clock[rows].T
        seconds = ended - (ended - began) * (length - 1 - columns) / filled[rows] - self._began[runs]
        self._recent[runs, iterations % self._recent.shape[1]] = logliks
        self._entries.append((runs, iterations, logliks, seconds, steps.x[rows, columns]))

    def recent(self, runs: np.ndarray, iterations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log-likelihoods at these latest iterations, and `span` before them. NaN where there was none."""
        width = self._recent.shape[1]
        return self._recent[runs, iterations % width], self._recent[runs, (iterations + 1) % width]

    def of(self, runs: np.ndarray, iterations: np.ndarray, parameters: int) -> list[np.ndarray]:
        """These runs' log-likelihoods, seconds and parameters by iteration. A finished run repeats its last."""
        places = np.full(len(self._began), -1)
        places[runs] = np.arange(len(runs))
        shape = len(runs), iterations.max() + 1
        columns = [np.full(shape, np.nan), np.zeros(shape), np.full((*shape, parameters), np.nan)]
        for reported, at, *values in self._entries:
            wanted = (places[reported] >= 0) & (at <= iterations[places[reported]])
            for column, value in zip(columns, values, strict=True):
                column[places[reported[wanted]], at[wanted]] = value[wanted]
        held = np.arange(len(runs))[:, None], np.minimum(np.arange(shape[1]), iterations[:, None])
        return [column[held] for column in columns]
