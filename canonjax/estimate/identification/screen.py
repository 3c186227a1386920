"""Candidate structures for a set of records, each estimated and scored in NumPy."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from canonjax.estimate.gaps import fill_gaps, redraw_gaps
from canonjax.estimate.identification.polish import Predictor, Stretches, polish
from canonjax.estimate.identification.refine import refine
from canonjax.estimate.identification.responses import responses
from canonjax.estimate.identification.timing import feedback_among_gaps, first_lags, moves_early
from canonjax.estimate.prepare import standardise
from canonjax.estimate.realization import Realization, output_offset, prediction_score, realize, with_linear_part
from canonjax.estimate.subspace import as_model
from canonjax.estimate.unwatched import MOST_EXCESS, hidden_excess
from canonjax.estimate.windows import horizons, window_moments, window_sums
from canonjax.kalman.lags import compress
from canonjax.model import Model
from canonjax.records import Records, driving_inputs

MOST_VALUES = 12_000  # of y, where candidates are polished
_MOST_UNPOLISHED_VALUES = 1_000_000
_MOST_POLISHED_PARAMETERS = 600
_HIGH_ORDER = 12  # stands in for an order that is not yet known
_LONG_RECORD_PIECES = 4
_QUICK_STARTS, _QUICK_STEPS = 3, 6
_ENOUGH_AGREEING, _AGREEMENT = 3, 0.5  # starts, and nats
_SAME_PEAK, _NEAR_THE_TOP = 0.05, 3.0  # nats
_MOST_PEAKS, _FREQUENCIES = 3, 6
_REDRAW_LAGS = 8
_FEW_GAPS, _MANY_GAPS = 0.005, 0.05  # shares of all the outputs, and of any one
_BASELINE = 16  # rows before a step, without which a delay would pass for the first state

Start = tuple[np.ndarray, np.ndarray, np.ndarray]  # A, H and Sigma_e


class Structure(NamedTuple):
    order: int
    feedthrough: bool
    delay: tuple[int, ...]


class Screen:
    """The standardised data, or an affordable part of it, on which all the candidates are compared."""

    def __init__(self, records: Records, offset: bool, order: int | None) -> None:
        self.m, self.r, self.dt = len(records.labels.outputs), len(records.labels.inputs), records.labels.dt
        parameters = (order or _HIGH_ORDER) * (2 * self.m + self.r) + self.m * self.r
        self.polishes = parameters <= _MOST_POLISHED_PARAMETERS
        budget = (MOST_VALUES if self.polishes else _MOST_UNPOLISHED_VALUES) // self.m
        spans = _spread(records.lengths, max(budget, 40 * (self.m + self.r)))
        ys, us = ([signal[i][span] for i, span in spans] for signal in (records.y, records.u))
        self.pieces, self.scaling = standardise(ys, us, offset)
        self.missing = [np.isnan(y) for y in ys]
        self.samples = sum(int(np.isfinite(y).sum()) for y in records.y) / self.m
        self.share = sum(map(len, ys)) / sum(records.lengths)
        gaps = np.concatenate(self.missing).mean(0)
        self.measured = 1 - float(gaps.mean())  # the share of y's values
        self.has_gaps = bool(gaps.mean() > _FEW_GAPS)
        self.is_rough = not self.polishes or self.has_gaps
        self.is_sparse = bool(self.r and self.polishes and gaps.max() > _MANY_GAPS)
        self.is_misled = self.has_gaps and bool(hidden_excess(ys, us).max() > MOST_EXCESS)  # by values filled in
        self.may_have_feedback = bool(self.r) and (not self.has_gaps or feedback_among_gaps(self.pieces, self.missing))
        # An output-error model is biased under feedback. In open loop, a redraw among many gaps invents states.
        self._redraws = self.may_have_feedback or not self.is_sparse
        self.found: dict[Structure, Predictor] = {}
        self.skipped, self.longest_delay, self._rested = 0, 0, False
        self._windows: dict[tuple[tuple[int, ...], int], tuple[np.ndarray, np.ndarray]] = {}

    @property
    def lengths(self) -> list[int]:
        return [len(z) - self.skipped for z in self.pieces if len(z) > self.skipped]

    def first_lags(self, reach: int, given: tuple[int, ...] | None) -> tuple[int, ...]:
        """At which each input acts. The responses that show this among many gaps also fill them anew."""
        if not self.is_sparse:
            return first_lags(self.pieces, self.m, reach) if reach and given is None else (0,) * self.r
        lags, driven = responses(self.pieces, self.missing, reach, given)
        if not self._redraws:
            for z, missing, part in zip(self.pieces, self.missing, driven, strict=True):
                z[:, : self.m] = part + fill_gaps(np.where(missing, np.nan, z[:, : self.m] - part))
        return lags

    def expect_delays(self, likely: tuple[int, ...], longest: int) -> None:
        """Leave out the first rows, which depend on inputs from before the record, and redraw the gaps."""
        self._rested = moves_early(self.pieces, self.m, _BASELINE)
        for z, missing in zip(self.pieces, self.missing, strict=True):
            if missing.any() and self._redraws:
                redrawn = redraw_gaps(self._delayed(z, likely), missing, _REDRAW_LAGS)
                z[len(z) - len(redrawn) :, : self.m] = redrawn[:, : self.m]
        self.skipped, self.longest_delay = 0 if self._rested else longest, longest

    def horizons(self, order: int) -> list[tuple[int, int]]:
        lengths = self.lengths
        return horizons(order, self.m, self.r, sum(lengths), int(np.median(lengths)), len(lengths))

    def estimate(self, structure: Structure, near: Predictor | None, to_beat: float | None = None) -> Predictor:
        """Quickly; or, given a likelihood `to_beat`, from several starts. `near` is a similar one's estimate."""
        pieces = self._prepared(structure.delay, self.skipped)
        if not self.polishes:
            self.found[structure] = self.found.get(structure) or self._unpolished(structure, pieces)
            return self.found[structure]
        data, known = Stretches.of(pieces), self.found.get(structure)
        resized = [_resized(one, structure.order) for one in (known, near) if one]
        starts = itertools.chain(resized, self._subspace_starts(structure, pieces))
        if to_beat is None:
            found = _quickly_polished(starts, data, structure.feedthrough)
        else:
            found = _polished_until_agreed(starts, data, structure.feedthrough, to_beat, repeats=int(known is not None))
        self.found[structure] = _best([found, known] if known else [found])
        return self.found[structure]

    def refined(self, structure: Structure, first: int, thorough: bool) -> Predictor:
        """The exact maximum for the rows from `first` on: the one near the estimate, or the best from many starts."""
        pieces, known = self._prepared(structure.delay, first), self.found[structure]
        peaks = [known]
        if thorough:
            data, starts = Stretches.of(pieces), self._subspace_starts(structure, pieces)
            starts = itertools.chain([_resized(known, structure.order)], starts, _with_other_poles(known))
            peaks = _highest_distinct([polish(*start, data, structure.feedthrough) for start in starts])
        return _best([refine(peak, pieces, structure.feedthrough) for peak in peaks])

    def model(self, structure: Structure, estimate: Predictor | None = None) -> Model:
        """The candidate's estimate, or this one, in the user's units."""
        A, H, gain, direct, Sigma_e, state_cov, *_ = estimate or self.found[structure]
        D = direct[:, :-1] if structure.feedthrough else np.zeros((self.m, self.r))
        blank = Realization(A, gain, H, D, gain, Sigma_e, state_cov)
        return as_model(
            *with_linear_part(blank, A, gain, D, direct[:, -1], Sigma_e), self.scaling, self.dt, structure.delay
        )

    def short_memory_model(self, structure: Structure) -> Model:
        """The subspace estimate of the shortest horizon, which has the least room to follow the noise."""
        pair, (order, feedthrough, delay) = min(self.horizons(structure.order), key=sum), structure
        mean, gram = self._moments(delay, self._prepared(delay, self.skipped), sum(pair))
        found = realize(gram, self.m, self.r, order, *pair, "cca", feedthrough)
        return as_model(found, output_offset(found, mean), self.scaling, self.dt, delay)

    def _prepared(self, delay: tuple[int, ...], first: int) -> list[np.ndarray]:
        return [self._delayed(z, delay)[first:] for z in self.pieces if len(z) > first]

    def _delayed(self, z: np.ndarray, delay: tuple[int, ...]) -> np.ndarray:
        before = z[0, self.m : -1] * self._rested
        return np.hstack([z[:, : self.m], before + driving_inputs(z[:, self.m : -1], before, delay), z[:, -1:]])

    def _moments(self, delay: tuple[int, ...], pieces: list[np.ndarray], width: int) -> tuple[np.ndarray, np.ndarray]:
        if (delay, width) not in self._windows:
            self._windows = dict(list(self._windows.items())[-8:])
            self._windows[delay, width] = window_moments(window_sums(compress(pieces, width), width))
        return self._windows[delay, width]

    def _realizations(self, structure: Structure, pieces: list[np.ndarray]) -> Iterator[Realization]:
        for pair in self.horizons(structure.order):
            gram = self._moments(structure.delay, pieces, sum(pair))[1]
            for method in ("cca", "pbsid"):
                yield realize(gram, self.m, self.r, structure.order, *pair, method, structure.feedthrough)

    def _subspace_starts(self, structure: Structure, pieces: list[np.ndarray]) -> Iterator[Start]:
        return ((one.F - one.K @ one.H, one.H, one.Sigma_e) for one in self._realizations(structure, pieces))

    def _unpolished(self, structure: Structure, pieces: list[np.ndarray]) -> Predictor:
        """The better of two subspace estimates, scored on windows of the same width for every order."""
        mean, gram = self._moments(structure.delay, pieces, max(map(sum, self.horizons(1))))
        found = list(itertools.islice(self._realizations(structure, pieces), 2))
        scores = [float(prediction_score(one, gram)) for one in found]
        best = found[int(np.argmax(scores))]
        F, B, H, D, K, Sigma_e, state_cov = best
        A, offset = F - K @ H, output_offset(best, mean)
        level = offset - H @ np.linalg.solve(np.eye(len(A)) - A, K @ offset)
        direct = np.c_[D[:, : self.r * structure.feedthrough], level]
        return Predictor(A, H, np.c_[K, B - K @ D], direct, Sigma_e, state_cov, sum(self.lengths) * max(scores), 0.0)


def _best(results: list[Predictor]) -> Predictor:
    return max(results, key=lambda one: one.objective)


def _quickly_polished(starts: Iterator[Start], data: Stretches, feedthrough: bool) -> Predictor:
    first = _best([polish(*start, data, feedthrough, 0) for start in itertools.islice(starts, _QUICK_STARTS)])
    return polish(first.A, first.H, first.Sigma_e, data, feedthrough, _QUICK_STEPS)


def _polished_until_agreed(
    starts: Iterator[Start], data: Stretches, feedthrough: bool, to_beat: float, repeats: int
) -> Predictor:
    """The first `repeats` starts are earlier results, so their agreement says nothing."""
    results: list[Predictor] = []
    for start in starts:
        bar = max([to_beat, *(one.objective for one in results)])
        results.append(polish(*start, data, feedthrough, to_beat=bar))
        if sum(one.objective > _best(results).objective - _AGREEMENT for one in results[repeats:]) >= _ENOUGH_AGREEING:
            break
    return _best(results)


def _highest_distinct(results: list[Predictor]) -> list[Predictor]:
    ranked = sorted(results, key=lambda one: -one.objective)
    lower = [one for above, one in itertools.pairwise(ranked) if one.objective < above.objective - _SAME_PEAK]
    return [ranked[0], *(one for one in lower if one.objective > ranked[0].objective - _NEAR_THE_TOP)][:_MOST_PEAKS]


def _with_other_poles(predictor: Predictor) -> Iterator[Start]:
    """The two least used states replaced by a resonance, at each of a few frequencies."""
    n = len(predictor.A)
    if n > 2:
        A, H, Sigma_e = _resized(predictor, n - 2)
        for angle in np.pi * (np.arange(_FREQUENCIES) + 0.5) / _FREQUENCIES:
            other, c, s = np.pad(A, (0, 2)), np.cos(angle), np.sin(angle)
            other[-2:, -2:] = 0.9 * np.array([[c, s], [-s, c]])
            yield other, np.c_[H, np.linalg.cholesky(Sigma_e)[:, [0, -1]]], Sigma_e


def _resized(predictor: Predictor, order: int) -> Start:
    """With the least used states cut off (balanced truncation), or with new ones added."""
    A, H, extra = predictor.A, predictor.H, order - len(predictor.A)
    if extra < 0:
        kept = np.linalg.eigh(predictor.state_cov)[1][:, -order:]
        A, H = kept.T @ A @ kept, H @ kept
        A /= max(np.abs(np.linalg.eigvals(A)).max() / 0.999, 1)
    elif extra:
        A = np.pad(A, (0, extra)) + np.diag(np.r_[np.zeros(len(A)), np.linspace(0.6, -0.4, extra)])
        H = np.c_[H, np.sqrt(predictor.Sigma_e.diagonal())[:, None].repeat(extra, 1)]
    return A, H, predictor.Sigma_e


def _spread(lengths: list[int], budget: int) -> list[tuple[int, slice]]:
    """Stretches of the records, of about `budget` samples in all, spread evenly over them."""
    if sum(lengths) <= budget:
        return [(i, slice(None)) for i in range(len(lengths))]
    size = budget // _LONG_RECORD_PIECES
    spans = [
        (i, first, min(first + size, N))
        for i, N in enumerate(lengths)
        for first in range(0, max(N - size // 2, 1), size)
    ]
    count = min(max(round(len(spans) * budget / sum(last - first for _, first, last in spans)), 1), len(spans))
    picked = (spans[k] for k in np.linspace(0, len(spans) - 1, count).round().astype(int))
    return [(i, slice(first, last)) for i, first, last in picked]
