"""The search for the structure with the lowest criterion: a scan of the orders, then a descent among neighbours."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from canonjax.estimate.identification.screen import Screen, Structure
from canonjax.estimate.identification.timing import feedback_within_sample
from canonjax.forms.canonical import free
from canonjax.forms.slots import Slots, covariance_entries
from canonjax.records import as_records

CRITERIA = ("bic", "aic", "aicc")

_PATIENCE = 3  # orders in a row that fail to improve
_MOST_CONTROLLER_STATES = 8
_DOUBT = 2  # the factor by which a rough screen may misjudge a gain
_CLOSE = 30  # in the criterion: how far filled gaps may set back the right delay
_DELAY_SLACK = 2  # how far past the regressions' guess a delay may move


class Wanted(NamedTuple):
    """What the user fixed. None is to be found."""

    order: int | None
    feedthrough: bool | None
    delay: tuple[int, ...] | None
    noise: str
    criterion: str
    max_order: int
    max_delay: int
    offset: bool
    shrink: bool | None


class Selection:
    """The candidates compared so far, and the rule that ranks them."""

    def __init__(self, screen: Screen, wanted: Wanted, each_candidate: Callable[[], object]) -> None:
        self.screen, self.wanted, self.samples, self._each_candidate = screen, wanted, screen.samples, each_candidate
        free_to_drop = screen.r and wanted.feedthrough is None
        self.seed = self._seed()
        self.feedback = _price_of_feedthrough(screen) if free_to_drop else None
        self.moves_delays = wanted.delay is None and (any(self.seed.delay) or screen.is_sparse)
        slack = _DELAY_SLACK * self.moves_delays
        screen.expect_delays(self.seed.delay, max(self.seed.delay, default=0) + slack)

    def parameters(self, structure: Structure) -> int:
        """How many the data determine. A delay that was searched for counts as one."""
        n, m, r = structure.order, self.screen.m, self.screen.r
        noise = n * m + m * (m + 1) // 2
        if self.wanted.noise != "innovations":
            noise = min(noise, Slots.of(covariance_entries(free(n, noise=self.wanted.noise), m)).count)
        delays = int(np.count_nonzero(structure.delay)) * (self.wanted.delay is None)
        return n * (m + r) + m * r * structure.feedthrough + m * self.wanted.offset + noise + delays

    def penalty(self, structure: Structure) -> float:
        """What the criterion adds to -2 log-likelihood."""
        count, values = self.parameters(structure), self.samples * self.screen.m
        each = {"bic": np.log(self.samples), "aic": 2, "aicc": 2 * values / max(values - count - 1, 1e-9)}
        uses_present_input = structure.feedthrough and 0 in structure.delay
        return count * each[self.wanted.criterion] + (self.feedback or 0.0) * uses_present_input

    def loglik(self, structure: Structure) -> float:
        """Filled values only echo the measured ones, so they must not add to the evidence."""
        return self.screen.measured * self.screen.found[structure].loglik

    def score(self, structure: Structure) -> float:
        return self.penalty(structure) - 2 * self.loglik(structure)

    @property
    def best(self) -> Structure:
        return min(self.screen.found, key=self.score)

    def allows(self, structure: Structure) -> bool:
        wanted, (order, feedthrough, delay) = self.wanted, structure
        affordable = 1 <= order <= wanted.max_order and 3 * self.parameters(structure) <= self.samples * self.screen.m
        return (
            (order == self.seed.order or (wanted.order is None and affordable))
            and (feedthrough == self.seed.feedthrough or (wanted.feedthrough is None and self.screen.r > 0))
            and (
                delay == self.seed.delay
                or (self.moves_delays and max(delay) <= min(self.screen.longest_delay, wanted.max_delay))
            )
            and bool(self.screen.horizons(order))
        )

    def search(self) -> None:
        if not self.allows(self.seed):
            raise ValueError(
                f"y has too few samples for order {self.seed.order} and {self.screen.m + self.screen.r} channels: "
                f"{sum(self.screen.lengths)}, in records of about {int(np.median(self.screen.lengths))}. "
                "Lower the order, use fewer channels, or call fit with a form of your own"
            )
        self.scan_orders()
        self._descend()

    def scan_orders(self) -> Structure:
        structure, previous = self.seed, None
        while self.allows(structure) and (not previous or structure.order <= self.best.order + _PATIENCE):
            previous = self.screen.estimate(structure, previous)
            structure = structure._replace(order=structure.order + 1)
            self._each_candidate()
        return self.best

    def _descend(self) -> None:
        tried: set[Structure] = set()
        while untried := [
            one for one in (self.best, *self._neighbours(self.best)) if one not in tried and self.allows(one)
        ]:
            structure, best = untried[0], self.best
            near = None if structure == best else self.screen.found[best]
            to_beat = (self.penalty(structure) - self.score(best)) / 2 / self.screen.measured
            self.screen.estimate(structure, near, to_beat)
            tried.add(structure)
            self._each_candidate()

    @property
    def restricts_noise(self) -> bool:
        """The screen knows only the innovations form, which is as general as correlated noise."""
        return self.wanted.noise not in ("innovations", "correlated")

    @property
    def is_exact(self) -> bool:
        return not (self.screen.is_rough or self.screen.share < 1 or self.restricts_noise)

    def rivals(self, best: Structure) -> list[Structure]:
        """The neighbours that might win on exact fits to all the data."""
        if self.is_exact:
            return []
        others = [best._replace(order=best.order + step) for step in ((-1, 1) if self.screen.is_sparse else (-1, 1, 2))]
        if not self.feedback:  # the price of D holds only for the screen's own data
            others.append(best._replace(feedthrough=not best.feedthrough))
        retimed = list(filter(self.allows, self._retimed(best))) if self.screen.has_gaps else []
        others = list(filter(self.allows, others))
        for one in {*others, *retimed} - self.screen.found.keys():
            self.screen.estimate(one, self.screen.found[best])
        close = [one for one in retimed if one != best and self.score(one) < self.score(best) + _CLOSE]
        close += [one for one in retimed if self.screen.is_misled and sum(one.delay) < sum(best.delay)]
        return list(dict.fromkeys([*close, *(one for one in others if self._may_beat(one, best))]))

    def _retimed(self, structure: Structure) -> Iterator[Structure]:
        """Filled gaps favour the delays that filled them, so exact fits decide among those nearby."""
        n, feedthrough, delay = structure
        for moved in [*np.eye(len(delay), dtype=int), 1]:
            yield from (structure._replace(delay=_moved(delay, step * moved)) for step in (-1, 1))
        if feedthrough and any(delay):
            yield Structure(n, False, _moved(delay, -1))

    def _may_beat(self, rival: Structure, best: Structure) -> bool:
        more, price = self.parameters(rival) - self.parameters(best), self.penalty(rival) - self.penalty(best)
        gain = 2 * (self.loglik(rival) - self.loglik(best))
        if more < 0:
            doubted = self.screen.is_rough or self.restricts_noise
            return self.screen.is_misled or (doubted and gain > _DOUBT**2 * price)
        # What chance alone would gain does not grow with the data; the rest does.
        hoped = (gain - more + np.sqrt(2 * more)) / self.screen.share * (_DOUBT if self.screen.is_rough else 1)
        return bool(hoped > price) or (self.restricts_noise and rival.order == best.order + 1)

    def _seed(self) -> Structure:
        """Where the search begins: the widest of the structures that the regressions suggest."""
        wanted, screen = self.wanted, self.screen
        feedthrough, delay = wanted.feedthrough is not False and screen.r > 0, wanted.delay
        reach = min(wanted.max_delay, int(np.median(screen.lengths)) // 5)
        lags = screen.first_lags(reach, delay) if screen.r else ()
        if delay is None:
            # A first lag of 1 needs no delay: it is D = 0.
            delay = _moved(lags, 0 if feedthrough and 1 < max(lags) <= reach else -1)
        return Structure(wanted.order or 1, feedthrough, delay)

    def _neighbours(self, structure: Structure) -> Iterator[Structure]:
        n, feedthrough, delay = structure
        # Delay d without D is delay d + 1 with D, and a state can stand in for a sample of delay.
        yield Structure(n, not feedthrough, _moved(delay, -1 if feedthrough else 1))
        yield Structure(n, not feedthrough, delay)
        yield from (structure._replace(order=n + step) for step in (-1, 1, -2))
        for j in range(len(delay)):
            for step, more in ((-1, 0), (1, 0), (1, -1), (-delay[j], 0), (-1, 1)):
                yield Structure(n + more, feedthrough, _moved(delay, step * (np.arange(len(delay)) == j)))
        if any(delay) and feedthrough:  # after a step, D stands in for the first few samples of a slow rise
            yield from (Structure(n, False, _moved(delay, -step)) for step in (2, 3, 4))
        if any(delay):
            yield from (Structure(n, direct, (0,) * len(delay)) for direct in (False, True))


def _price_of_feedthrough(screen: Screen) -> float | None:
    """Under feedback, what y[k] gains in BIC for a controller that explains u[k]. None in open loop.

    A D would claim the same correlation for the plant, so it is believed only if it makes plant and controller
    together simpler.
    """
    by_regression = feedback_within_sample(screen.pieces, screen.m) if screen.may_have_feedback else None
    if not by_regression:
        return by_regression
    swapped = as_records([z[:, screen.m : -1] for z in screen.pieces], [z[:, : screen.m] for z in screen.pieces])
    scores = []
    for direct in (False, True):
        wanted = Wanted(None, direct, (0,) * screen.m, "innovations", "bic", _MOST_CONTROLLER_STATES, 0, True, False)
        controller = Selection(Screen(swapped, True, None), wanted, lambda: None)
        scores.append(controller.score(controller.scan_orders()) if controller.allows(controller.seed) else 0.0)
    return screen.measured * max(by_regression, scores[0] - scores[1])


def _moved(delay: tuple[int, ...], step: int | np.ndarray) -> tuple[int, ...]:
    return tuple(np.maximum(np.array(delay, dtype=int) + step, 0).tolist())
