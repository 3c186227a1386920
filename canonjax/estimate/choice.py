"""The choice among realizations from several horizons, with the refits that it takes."""

from typing import NamedTuple

import numpy as np

from canonjax.estimate.evidence import TELLING, Evidence
from canonjax.estimate.normal_equations import free_responses
from canonjax.estimate.predictor import MOST_SAMPLES, is_nearly_exact
from canonjax.estimate.realization import (
    Realization,
    covariance_score,
    error_map,
    error_score,
    offsets,
    refit_predictor,
)

_TRIAL = 400  # samples that tell the horizons apart on nearly exact data


class Choice(NamedTuple):
    found: Realization
    level: np.ndarray  # the outputs' offset
    source: int  # the index of the realization that it comes from
    led_throughout: bool  # whether that one was not seen to trail before the refits


class _Refit(NamedTuple):
    found: Realization
    level: np.ndarray
    score: float


def best_of(found: list[Realization], seen: Evidence, feedthrough: bool) -> Choice:
    """The best predictor, refitted to the data unless it is seen to match the best ARX model."""
    m, r = found[0].D.shape
    errors = [error_map(one, len(seen.gram) // (m + r)) for one in found]
    scores = np.array([error_score(one, seen.gram) for one in errors])
    rough = found[leader := int(scores.argmax())]
    chance = (2 * rough.H.size + rough.B.size + rough.D.size * feedthrough) / (2 * seen.windows)
    is_blurred = seen.blur > TELLING
    is_wanting = is_blurred or scores[leader] - chance < seen.ceiling - TELLING or is_nearly_exact(rough.Sigma_e)
    if seen.pieces and is_wanting:
        if is_blurred:
            refits = _refits_by_trial(found, scores, seen, feedthrough)
        else:  # with one output, what a refit gains by chance is much the same at every horizon
            refits = _refits_by_score(found, scores, seen, feedthrough, shared_gain=chance * (m == 1))
        best = max(refits, key=lambda i: refits[i].score)
        if (refit := refits[best]).found is not found[best]:
            grown = _with_growth(found[best], refit.found, seen.gram)
            return Choice(grown, refit.level, best, scores[best] >= scores[leader] - seen.blur)
    return Choice(rough, offsets(errors[leader], seen.mean, m + r, m), leader, True)


def _refits_by_score(
    found: list[Realization], scores: np.ndarray, seen: Evidence, feedthrough: bool, shared_gain: float
) -> dict[int, _Refit]:
    """Of the leader, and of those that trail by less than its refit gained, or than half of what that left."""
    leader = int(scores.argmax())
    first = _refitted(found[leader], seen.pieces, feedthrough)
    margin = max(first.score - scores[leader] - shared_gain, (seen.ceiling - first.score) / 2)
    rivals = [i for i, score in enumerate(scores) if i != leader and score + margin > scores[leader] + TELLING]
    return {leader: first} | {i: _refitted(found[i], seen.pieces, feedthrough) for i in rivals}


def _refits_by_trial(
    found: list[Realization], scores: np.ndarray, seen: Evidence, feedthrough: bool
) -> dict[int, _Refit]:
    """Of all, or of the one that refits best to the first samples: the data itself ranks what its moments cannot."""
    m, r = found[0].D.shape
    samples, kept = max(_TRIAL, 8 * len(found[0].F) * (m + r) // m), list(range(len(found)))
    if sum(map(len, seen.pieces)) * (len(found) - 1) > samples * len(found):  # a trial saves work
        winner = max(kept, key=lambda i: _refitted(found[i], seen.pieces, feedthrough, samples).score)
        # A quiet beginning may favour a horizon that plainly trails on the whole record.
        kept = [winner] if scores[winner] >= scores.max() - seen.blur else [winner, int(scores.argmax())]
    return {i: _refitted(found[i], seen.pieces, feedthrough) for i in kept}


def _refitted(rough: Realization, pieces: list[np.ndarray], feedthrough: bool, samples: int = MOST_SAMPLES) -> _Refit:
    found, level = refit_predictor(rough, pieces, feedthrough, samples)
    return _Refit(found, level, float(covariance_score(found.Sigma_e)))


def _with_growth(rough: Realization, refit: Realization, gram: np.ndarray) -> Realization:
    """A refit may greatly enlarge a state that hardly shows in the outputs. Its covariance must then follow."""
    F, B, H, D, K, *_ = rough
    change = np.concatenate([refit.K - K, refit.B - refit.K @ refit.D - B + K @ D], 1)
    moved = free_responses((F - K @ H).T, change.T, len(gram) // sum(D.shape))[::-1].reshape(-1, len(F)).T
    growth = np.vecdot(moved @ gram, moved)
    return refit._replace(state_cov=refit.state_cov + np.diag(growth.clip(0))) if growth.sum() > len(F) else refit
