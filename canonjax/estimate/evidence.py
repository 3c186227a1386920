"""What subspace identification takes from the records: the moments of a window as wide as their memory needs."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from canonjax.estimate.predictor import MOST_SAMPLES
from canonjax.estimate.prepare import Scaling, scaled, scaled_pieces
from canonjax.estimate.windows import WindowSums, autoregression, record_moments, window_moments, window_sums
from canonjax.kalman.lags import compress
from canonjax.records import Records

TELLING = 0.01  # nats a sample that are worth more work
# Complete windows, for each number in one, that make it better to skip the gaps than to fill them.
_ENOUGH_WINDOWS = 10
_LEAST_REACH = 10  # the data's memory is first judged at this horizon, or at the usual one if that is shorter
_MARGIN = 10  # a horizon is long enough at twice that memory, or at this many samples more
_FEW_CHANNELS = 12

Pairs = list[tuple[int, int]]  # horizons, as (past, future)


class Evidence(NamedTuple):
    mean: np.ndarray  # of a window
    gram: np.ndarray
    windows: int
    ceiling: float  # the best ARX model's score
    blur: float  # by how much rounding may have lowered it, and any score near it
    pairs: Pairs  # those worth trying on it
    pieces: list[np.ndarray]  # the data itself, if it is short enough to refit on


class Observations:
    """Standardised records z = [y, u, 1]. Long ones are read in pieces."""

    def __init__(self, records: Records, scaling: Scaling, delay: Sequence[int], feedthrough: bool) -> None:
        self.records, self.scaling, self.delay, self.feedthrough = records, scaling, delay, feedthrough
        self.m, self.r, self.samples = len(scaling.y_mean), len(scaling.u_mean), sum(records.lengths)
        self.has_gaps = any(np.isnan(y.sum()) for y in records.y)
        self.is_short = self.samples <= MOST_SAMPLES
        is_small = self.is_short and len(records) == 1 and not self.has_gaps and self.m + self.r <= _FEW_CHANNELS
        self.whole = [scaled(records.y[0], records.u[0], scaling, delay, fill=False)] if is_small else []

    def evidence(self, pairs: Pairs) -> Evidence:
        """From the narrowest of these horizons' windows that holds the data's memory, or else from the widest."""
        least = min(pairs[0][0], _LEAST_REACH)
        # Gaps are costly to fill, so that is done once.
        reach = max(pairs) if self.has_gaps else min(pair for pair in pairs if pair[0] >= least)
        while True:
            reach = max(pair for pair in pairs if pair[0] < 1.5 * reach[0])  # a near one may save another pass
            mean, gram, windows, pieces = self._moments({sum(pair) for pair in pairs if pair <= reach})
            memory, ceiling, blur = autoregression(gram, windows, self.m, self.r, self.feedthrough)
            needed = memory + min(memory, _MARGIN)
            enough = min((pair for pair in pairs if pair[0] >= needed), default=max(pairs))
            if enough <= reach:
                served = [pair for pair in pairs if pair <= enough and sum(pair) * (self.m + self.r) <= len(gram)]
                return Evidence(mean, gram, windows, ceiling, blur, served, pieces)
            reach = enough

    def _moments(self, widths: set[int]) -> tuple[np.ndarray, np.ndarray, int, list[np.ndarray]]:
        """The mean, covariance and number of the widest windows that the gaps allow, and the pieces to refit on.

        Windows with a gap are skipped, which keeps the estimate consistent. Only if too few are left are gaps filled.
        """
        p, widest = self.m + self.r, max(widths)
        if self.whole:
            return *record_moments(self.whole[0], widest), self.samples - widest + 1, self.whole
        skipping = [(width, False) for width in sorted(widths, reverse=True) if self.has_gaps]
        for width, fill in [*skipping, (widest, True)]:
            pieces = list(self._pieces(width, fill)) if self.is_short else []
            total = _summed(pieces or self._pieces(width, fill), width, p + 1)
            if total.windows >= _ENOUGH_WINDOWS * width * p:
                break
        return *window_moments(total), int(total.windows), pieces

    def _pieces(self, width: int, fill: bool) -> Iterator[np.ndarray]:
        for z in scaled_pieces(self.records.y, self.records.u, self.scaling, self.delay, width - 1, fill):
            if fill:
                yield z
            else:
                gaps = np.r_[-1, np.flatnonzero(np.isnan(z).any(1)), len(z)]
                yield from (z[gaps[i] + 1 : gaps[i + 1]] for i in np.flatnonzero(np.diff(gaps) > width))


def _summed(pieces: Iterable[np.ndarray], width: int, channels: int) -> WindowSums:
    parts = (window_sums(compress([z], width), width) for z in pieces)
    products, count, _ = next(parts, None) or (np.zeros((width * channels, width * channels)), np.zeros(()), width)
    for part in parts:
        products += part.products
        count = count + part.windows
    return WindowSums(products, count, width)
