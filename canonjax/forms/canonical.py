"""The pseudo-canonical forms of Papadopoulos (2009), 3.2.3 and 3.3, and the form with every entry free."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from canonjax.arrays import as_count, as_float
from canonjax.forms.form import Form, Pattern

Prior = Mapping[str, tuple[float, float]] | None
MAX_ORDER = 500


def type1(indices: Sequence[int], *, noise: str = "full", feedthrough: bool = True, prior: Prior = None) -> Form:
    """Type I: a chain of states for each output, whose last row of F is free.

    An output with index 0 is a free combination of the outputs before it.
    """
    lengths = _as_indices(indices)
    F, H, firsts = _chains(lengths)
    for i, (first, length) in enumerate(zip(firsts, lengths, strict=True)):
        if length:
            F[first + length - 1] = np.nan
        else:
            H[i, np.any(H[:i] != 0, axis=0)] = np.nan
    return _canonical("type1", lengths, F, H, noise, feedthrough, prior)


def type2(indices: Sequence[int], *, noise: str = "full", feedthrough: bool = True, prior: Prior = None) -> Form:
    """Type II: a chain of states for each output, whose last column of F is free.

    As printed, the form leaves the basis partly free. The entries that parameter set A makes zero are fixed here,
    which describes the same systems, each in one way.
    """
    lengths = _as_indices(indices)
    F, H, firsts = _chains(lengths)
    F, H = F.T.copy(), np.zeros_like(H)
    for j in np.flatnonzero(lengths):
        last = firsts[j] + lengths[j] - 1
        H[j, last] = 1
        for i, (first, length) in enumerate(zip(firsts, lengths, strict=True)):
            F[first : first + min(length, lengths[j]), last] = np.nan
            if i > j and length < lengths[j]:
                H[i, last] = np.nan
    return _canonical("type2", lengths, F, H, noise, feedthrough, prior)


def type3(indices: Sequence[int], *, noise: str = "full", feedthrough: bool = True, prior: Prior = None) -> Form:
    """Type III: as Type I, but each chain depends only on itself and the chains before it.

    An output with index 0 is a free combination of the states of the outputs before it.
    """
    lengths = _as_indices(indices)
    F, H, firsts = _chains(lengths)
    for i, (first, length) in enumerate(zip(firsts, lengths, strict=True)):
        if length:
            F[first + length - 1, : first + length] = np.nan
        else:
            H[i, :first] = np.nan
    return _canonical("type3", lengths, F, H, noise, feedthrough, prior)


def ljung(rows: Sequence[int], *, noise: str = "full", feedthrough: bool = True, prior: Prior = None) -> Form:
    """Ljung's form, by the free rows of F, counted from 1: one for each output, the last being the order.

    A row that repeats the one before it (or a first row of 0) gives that output no state of its own and a free row
    of H, so that there may be more outputs than states.
    """
    ends = _as_indices(rows, "rows")
    lengths = tuple(np.diff(ends, prepend=0).tolist())
    if min(lengths) < 0:
        raise ValueError(f"rows must not decrease, found {ends}")
    F, H, _ = _chains(lengths)
    F[[end - 1 for end in ends if end]] = np.nan
    H[np.equal(lengths, 0)] = np.nan
    return _canonical("ljung", lengths, F, H, noise, feedthrough, prior)


def free(order: int, *, noise: str = "full", feedthrough: bool = True, prior: Prior = None) -> Form:
    """Every entry free. The data then determine the system, but not its basis."""
    return Form("free", as_order(order), noise, bool(feedthrough), prior=as_prior(prior))


def as_order(order: Any) -> int:
    if as_count("order", order) > MAX_ORDER:
        raise ValueError(f"the order is {order}, above the limit of {MAX_ORDER} states")
    return int(order)


def as_prior(prior: Prior) -> tuple[tuple[str, float, float], ...]:
    if prior is not None and not isinstance(prior, Mapping):
        raise ValueError(f"prior must map parameter names to (mean, standard deviation), found {prior!r}")
    for name, belief in (prior or {}).items():
        numbers = as_float(f"the prior on {name}", belief)
        if numbers.shape != (2,) or not np.isfinite(numbers).all() or numbers[1] <= 0:
            raise ValueError(f"the prior on {name} must be (mean, standard deviation > 0), found {belief!r}")
    return tuple((name, float(mean), float(spread)) for name, (mean, spread) in (prior or {}).items())


def _as_indices(indices: Any, name: str = "indices") -> tuple[int, ...]:
    lengths = tuple(as_count(f"each of the {name}", index, least=0) for index in np.ravel(indices).tolist())
    if not any(lengths):
        raise ValueError(f"{name} must give at least one state, found {indices!r}")
    return lengths


def _chains(lengths: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Shift registers of these lengths, each read at its first state, and where each begins."""
    order = as_order(sum(lengths))
    firsts = np.cumsum((0, *lengths[:-1]))
    F, H = np.zeros((order, order)), np.zeros((len(lengths), order))
    for i, (first, length) in enumerate(zip(firsts, lengths, strict=True)):
        F[first : first + length, first : first + length] = np.eye(length, k=1)
        H[i, first : first + min(length, 1)] = 1
    return F, H, firsts


def _canonical(
    kind: str, lengths: tuple[int, ...], F: np.ndarray, H: np.ndarray, noise: str, feedthrough: bool, prior: Prior
) -> Form:
    def pattern(matrix: np.ndarray) -> Pattern:
        return tuple(tuple(None if np.isnan(entry) else entry for entry in row) for row in matrix.tolist())

    patterns = (("F", pattern(F)), ("H", pattern(H)))
    return Form(kind, len(F), noise, bool(feedthrough), lengths, patterns, as_prior(prior))
