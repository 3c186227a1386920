"""The choice among realizations from several horizons, with the refits that it takes."""

from typing import NamedTuple

import numpy as np

from canonjax.estimate.evidence import Evidence
from canonjax.estimate.normal_equations import free_responses
from canonjax.estimate.predictor import MOST_SAMPLES, is_nearly_exact
from canonjax.estimate.realization import Realization, covariance_score, error_map, error_score, offsets, refit_predictor
from canonjax.estimate.regularised import RIDGE, cholesky, divide

_TELLING = 0.01  # nats a sample that are worth a refit
_TRIAL = 400  # samples that tell the horizons apart on nearly exact data


class Choice(NamedTuple):
    found: Realization
    level: np.ndarray  # the outputs' offset
    index: int  # of the realization that it comes from
    first_index: int  # of the best before any refit


class _Refit(NamedTuple):
    found: Realization
    level: np.ndarray
    score: float


def best_of(found: list[Realization], seen: Evidence, feedthrough: bool) -> Choice:
    """The best predictor, refitted to the data unless it is seen to match the best ARX model."""
    m, r = found[0].D.shape
    errors = np.array([error_map(one, len(seen.gram) // (m + r)) for one in found])
    scores = error_score(errors, seen.gram)
    rough = found[leader := int(scores.argmax())]
    chance = (2 * rough.H.size + rough.B.size + rough.D.size * feedthrough) / (2 * seen.windows)
    if seen.pieces and (scores[leader] - chance < seen.ceiling - _TELLING or is_nearly_exact(rough.Sigma_e)):
        is_blurred = _blur(errors[leader], rough.Sigma_e) > _TELLING
        first = _best_on_trial(found, seen.pieces, feedthrough) if is_blurred else leader
        refits = {first: _refitted(found[first], seen.pieces, feedthrough)}
        if refits[first].found is not found[first]:
            margin = 0.0 if is_blurred else _margin(scores[leader], refits[first].score, seen.ceiling, chance * (m == 1))
            rivals = [i for i, score in enumerate(scores) if i != first and score + margin > scores[leader] + _TELLING]
            refits |= {i: _refitted(found[i], seen.pieces, feedthrough) for i in rivals}
            best = max(refits, key=lambda i: refits[i].score)
            return Choice(_with_growth(found[best], refits[best].found, seen.gram), refits[best].level, best, first)
    return Choice(rough, offsets(errors[leader], seen.mean, m + r, m), leader, leader)


def _margin(before: float, after: float, ceiling: float, shared: float) -> float:
    """By how much another horizon may trail and still overtake: what the refit gained, or half of what it left.

    With one output, the part that is gained by chance is `shared` by all horizons.
    """
    return max(after - before - shared, (ceiling - after) / 2)


def _blur(errors: np.ndarray, Sigma_e: np.ndarray) -> float:
    """The nats a sample by which the rounding of the window's moments may move the score of this `error_map`."""
    whitened = divide(cholesky(Sigma_e), errors)
    return RIDGE * float(np.vdot(whitened, whitened)) / 2


def _best_on_trial(found: list[Realization], pieces: list[np.ndarray], feedthrough: bool) -> int:
    """Which refits best to the first samples. Errors on the data itself rank what the moments cannot."""
    if len(found) == 1:
        return 0
    m, r = found[0].D.shape
    samples = max(_TRIAL, 8 * len(found[0].F) * (m + r) // m)
    return int(np.argmax([_refitted(one, pieces, feedthrough, samples).score for one in found]))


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
