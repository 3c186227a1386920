"""One estimation problem, and the cheapest route by which its E-step is exact."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from canonjax.arrays import Array
from canonjax.estimate.by_samples import Rows
from canonjax.estimate.prepare import Scaling, scaled, scaling_of
from canonjax.estimate.unwatched import MOST_EXCESS, between_blackouts, hidden_excess
from canonjax.kalman.estep.by_filter import expect_from_filter
from canonjax.kalman.estep.by_lags import expect_from_lags
from canonjax.kalman.estep.by_varying import expect_from_passes, expect_from_scan
from canonjax.kalman.estep.cut import PIECE, Cut
from canonjax.kalman.estep.expectation import Expectation
from canonjax.kalman.forward_pass import room_for
from canonjax.kalman.lags import LagSums, Padded, compress
from canonjax.kalman.pieces import kind_of
from canonjax.kalman.segment import filled, smoothed
from canonjax.kalman.system import System

# Each rung is compiled once for a form, whatever the records' length.
LADDER = (64, 256, 1024, 4096)
# Past the first, a rung repays its compilation where the records have this many samples for each lag.
_SAMPLES_A_LAG = 16
_FAR_LEVEL = 10  # standard deviations
_LONG = 4096  # samples
# So many records gain by pieces as short as they are and, if complete, by sharing their varying gains in one scan.
_MANY_RECORDS = 8
_LEAST_ROOM = 1 << 18  # numbers, so that most lengths of `Rows` are compiled as one


class Route(NamedTuple):
    kind: str  # "lags", "filter", "varying" or its shortcut "wide": see canonjax.kalman.estep
    lags: int = 0
    piece: int = PIECE  # samples; 0 for records that are padded whole, as differentiation needs
    by_samples: bool = False  # whether the information is summed sample by sample

    @property
    def is_exact(self) -> bool:
        """Whether it takes no shortcut, so that a point it cannot evaluate is itself at fault."""
        return self.kind in ("filter", "varying")

    def expect(self, system: System, records: Any, guess: Array, informed: bool = False) -> Expectation:
        """Only if `informed` is the result sure to serve for the information matrix."""
        if self.kind == "lags":
            return expect_from_lags(system, records, guess)
        if self.kind == "filter":
            return expect_from_filter(system, records if self.piece else Cut.of(records), informed)
        if self.piece:
            return expect_from_passes(system, records, informed, self.kind == "wide")
        return expect_from_scan(system, records, informed)


class Data(NamedTuple):
    """What a compiled step needs. The records are centred, but keep their units, as a form's fixed entries do."""

    records: Any  # LagSums, Cut or Padded, by the route
    variances: Array
    y_mean: Array
    rows: Rows | None = None  # only where the information must be summed sample by sample


class Survey(NamedTuple):
    """What a pass over complete records has found already."""

    scaling: Scaling
    variances: np.ndarray
    summary: LagSums
    is_weakly_predictable: bool


class Problem:
    """The records of one system."""

    def __init__(
        self, ys: Sequence[np.ndarray], us: Sequence[np.ndarray], offset: bool, delay: Sequence[int],
        u_offset: np.ndarray | None = None, survey: Survey | None = None,
    ) -> None:  # fmt: skip
        self.ys, self.us, self.offset, self.delay, self.lengths = ys, us, offset, delay, [len(y) for y in ys]
        self.is_surveyed = bool(survey)
        if survey:
            self.scaling, self.variances, self.summary, self.is_weakly_predictable = survey
        else:
            self.scaling = scaling_of(ys, us, offset)
            self.variances = (self.scaling if offset else scaling_of(ys, us, True)).y_scale ** 2
        # These scale a diffuse start, which without an offset must reach the outputs' level.
        self.start_variances = np.maximum(self.variances, (self.scaling.y_scale / _FAR_LEVEL) ** 2)
        if u_offset is not None:
            self.scaling = self.scaling._replace(u_mean=u_offset)
        self.units = np.concatenate([self.scaling.y_scale, self.scaling.u_scale, [1.0]])
        missing = 0 if survey else sum(int(np.isnan(y).sum()) for y in ys)
        self.has_gaps, self.observations = missing > 0, sum(self.lengths) * len(self.variances) - missing
        self.is_long = sum(self.lengths) > _LONG
        self.first_route = self.route(0)
        self.cancels = False  # whether the records are so predictable that their lag sums would lose digits
        self._data: dict[Any, Data] = {}

    def about(self, u_offset: np.ndarray) -> Problem:
        moved = Problem(self.ys, self.us, self.offset, self.delay, u_offset)
        moved.start_variances = self.start_variances
        return moved

    @cached_property
    def standardised(self) -> list[np.ndarray]:
        """With gaps filled."""
        return [scaled(y, u, self.scaling, self.delay) for y, u in zip(self.ys, self.us, strict=True)]

    @cached_property
    def summary(self) -> LagSums:
        """Of the standardised records."""
        return compress(self.standardised, LADDER[0])

    @cached_property
    def is_weakly_predictable(self) -> bool:
        return bool(weakly_predictable(self.summary.sums, self.summary.samples, len(self.variances)))

    @cached_property
    def overstatement(self) -> float:
        """About how far the quick information may be too large, as it takes every sample as measured."""
        return float(hidden_excess(self.ys, self.us).max()) if self.has_gaps else 1.0

    @property
    def watched(self) -> Problem:
        """What starts are made from: values filled into a gap that hides a large move would mislead them."""
        return (self.overstatement > MOST_EXCESS and self._between_blackouts) or self

    @cached_property
    def _between_blackouts(self) -> Problem | None:
        parts = between_blackouts(self.ys, self.us)
        return parts and Problem(*parts, self.offset, self.delay, self.scaling.u_mean)

    def route(self, lags: float) -> Route:
        """The cheapest route for a filter that forgets within `lags`."""
        if self.has_gaps:
            return Route("varying")
        most = min(max(sum(self.lengths) / len(self.lengths) / _SAMPLES_A_LAG, LADDER[0]), *self.lengths)
        return next((Route("lags", rung) for rung in LADDER if lags <= rung <= most), Route("filter"))

    def route_along(self, system: System, varies: bool, differentiable: bool, wide: bool) -> Route:
        """Along the records, for systems of this shape. With `varies` the filter varies, even without gaps."""
        records, varies = len(self.ys), varies or self.has_gaps
        many = records >= _MANY_RECORDS
        if differentiable or (many and varies and not self.has_gaps):
            return Route("varying" if varies else "filter", piece=0)
        wide = wide and self.has_gaps
        # The steady filter takes the records side by side, and the passes take them in turn.
        piece = max(PIECE >> (records - 1).bit_length(), 64)
        if varies:
            piece = room_for(PIECE, kind_of(system), smoothed if wide else filled)
        piece = min(piece, padded_length(max(self.lengths))) if many else piece
        return Route("wide" if wide else "varying" if varies else "filter", piece=piece)

    def expect_filter(self, A: np.ndarray, Sigma_e: np.ndarray) -> None:
        """Begin runs on the route that this predictor of the standardised data needs, and compile no other."""
        self.cancels = 2e-16 * sum(self.lengths) > 1e-6 * np.diagonal(Sigma_e).min()
        # Many states lengthen the memory, whatever the poles.
        self.first_route = self.route(np.inf if self.cancels else lags_needed(A) + len(A) * self.is_long)

    def data(self, route: Route) -> Data:
        key = route[1:]
        if key not in self._data:
            records = self._compressed(route.lags) if route.kind == "lags" else self._whole(route.piece)
            self._data[key] = Data(
                records, self.start_variances, self.scaling.y_mean, self._rows() if route.by_samples else None
            )
        return self._data[key]

    def _rows(self) -> Rows:
        z = np.concatenate(self.centred())
        spare = max(padded_length(len(z)), _LEAST_ROOM // z.shape[1]) - len(z)
        return Rows(np.pad(z, ((0, spare), (0, 0))), np.cumsum([0, *self.lengths]))

    def centred(self) -> list[np.ndarray]:
        """The records z in their own units, with NaN in the gaps."""
        pairs = zip(self.ys, self.us, strict=True)
        return [scaled(y, u, self.scaling, self.delay, fill=False) * self.units for y, u in pairs]

    def _compressed(self, lags: int) -> LagSums:
        return in_units(self.summary if lags == LADDER[0] else compress(self.standardised, lags), self.units)

    def _whole(self, piece: int) -> Cut | Padded:
        if piece:
            return Cut.with_room(self.centred(), piece)
        length, m = padded_length(max(self.lengths)), len(self.variances)
        z = np.stack([np.pad(z, ((0, length - len(z)), (0, 0))) for z in self.centred()])
        data = Padded(np.nan_to_num(z), np.array(self.lengths))
        return data._replace(seen=~np.isnan(z[..., :m]) & data.inside[..., None]) if self.has_gaps else data


def in_units(summary: LagSums, units: np.ndarray) -> LagSums:
    """Over any leading axes."""
    row = units[..., None, None, :]
    return LagSums(summary.sums * (row * row.mT), summary.head * row, summary.tail * row, summary.samples)


def weakly_predictable(sums: np.ndarray, samples: float, outputs: int) -> np.ndarray:
    """Whether the outputs' squared correlations with the past, less what chance gives, sum to under a half each."""
    correlations = sums[..., 1:, :outputs, :-1] / samples
    terms = correlations.shape[-3] * correlations.shape[-1]
    return ((correlations**2).sum((-3, -1)) - terms / samples).max(-1) < 0.5


def lags_needed(A: np.ndarray) -> float:
    """By the spectral radius alone, which is a guess: the E-step checks it."""
    radius = np.abs(np.linalg.eigvals(A)).max() if np.isfinite(A).all() else 0.0
    return np.inf if radius >= 1 else np.log(1e-12) / np.log(max(radius, 0.1))


def padded_length(length: int) -> int:
    """Few lengths, so that few scans are compiled: powers of two, and for long records the quarters between them."""
    step = 1 << max((length - 1).bit_length() - (0 if length <= 1024 else 3 if length > 4096 else 2), 5)
    return -(-length // step) * step
