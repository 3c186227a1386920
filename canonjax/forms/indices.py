"""The choice of a form's indices by conditioning, on NumPy arrays."""

from collections.abc import Sequence

import numpy as np

from canonjax.arrays import Array, as_count, as_float
from canonjax.forms.listing import count_structures, structures
from canonjax.systems.scales import deviations, nonzero
from canonjax.systems.structure import row_powers

_FEW_ENOUGH_TO_TRY_ALL = 500


def best_indices(F: Array, H: Array, state_cov: Array = None, output_var: Array = None) -> tuple[int, ...]:
    """The chain lengths of one system's best-conditioned Ljung form. See `ranked_indices`."""
    return ranked_indices(F, H, state_cov, output_var, count=1)[0][0]


def ranked_indices(
    F: Array, H: Array, state_cov: Array = None, output_var: Array = None, count: int = 5
) -> list[tuple[tuple[int, ...], float]]:
    """The few best chain lengths for Ljung's form, best first, each with its condition number.

    The number bounds both the form's free coefficients and how nearly its states depend on each other. Given
    `state_cov`, it depends on neither the basis nor the channels' units. Given the outputs' variances too, an output
    that is mostly noise counts for less. Where there are too many structures to try all, the best is a local one.
    """
    F, H, count = as_float("F", F), np.atleast_2d(as_float("H", H)), as_count("count", count)
    outputs, order = H.shape[-2:]
    given = {"F": (F, (order, order)), "H": (H, (outputs, order))}
    given |= {"state_cov": (state_cov, (order, order)), "output_var": (output_var, (outputs,))}
    for name, (array, shape) in given.items():
        if array is not None and np.shape(array) != shape:
            raise ValueError(f"{name} has shape {np.shape(array)}, expected {shape} for an H of shape {H.shape}")
    with np.errstate(all="ignore"):
        powers = _standardised_powers(F, H, state_cov, output_var)
        if count_structures(order, outputs) <= _FEW_ENOUGH_TO_TRY_ALL:
            conditions = {lengths: _condition(powers, lengths) for lengths in structures(order, outputs)}
        else:
            conditions = _descend(powers, _greedy_lengths(powers))
    return [(lengths, conditions[lengths]) for lengths in _ranked(conditions)[:count]]


def pick_chains(powers: np.ndarray, lengths: Sequence[int]) -> np.ndarray:
    """The rows h_i F^k for k < lengths[i], output by output, from the result of `row_powers`."""
    output, power = np.nonzero(np.arange(powers.shape[-3]) < np.array(lengths)[:, None])
    return powers[..., power, output, :]


def _standardised_powers(F: np.ndarray, H: np.ndarray, state_cov: Array, output_var: Array) -> np.ndarray:
    """The rows h_i F^k for k <= n, for states of unit covariance and outputs of unit variance."""
    powers = row_powers(F, H, len(F) + 1)
    if state_cov is not None and np.isfinite(state_cov).all():
        spread = nonzero(deviations(np.asarray(state_cov)))
        variances, axes = np.linalg.eigh(np.asarray(state_cov) / np.outer(spread, spread))
        powers = powers @ (spread[:, None] * axes * np.sqrt(np.maximum(variances, 1e-15)))
    size = np.linalg.norm(powers[0], axis=-1) if output_var is None else np.sqrt(np.asarray(output_var))
    return powers / nonzero(size)[:, None]


def _condition(powers: np.ndarray, lengths: tuple[int, ...]) -> float:
    """|inv(T)| |T and the rows that it must express|, in the Frobenius norm."""
    T, expressed = pick_chains(powers, lengths), powers[lengths, np.arange(len(lengths))]
    number = np.linalg.cond(T, "fro") * np.sqrt(1 + np.sum(expressed**2) / np.sum(T**2))
    return float(number) if np.isfinite(number) else np.inf


def _ranked(conditions: dict[tuple[int, ...], float]) -> list[tuple[int, ...]]:
    """Best first. Ties go to the earlier outputs, so that rounding does not decide them."""
    return sorted(sorted(conditions, reverse=True), key=lambda lengths: float(f"{conditions[lengths]:.6g}"))


def _greedy_lengths(powers: np.ndarray) -> tuple[int, ...]:
    """Lengthen, one state at a time, the chain whose next row adds most to those taken."""
    _, outputs, order = powers.shape
    lengths, unseen = np.zeros(outputs, dtype=int), np.eye(order)
    for _ in range(order):
        news = np.nan_to_num(powers[lengths, np.arange(outputs)] @ unseen)
        sizes = np.linalg.norm(news, axis=1)
        best = np.argmax(sizes >= (1 - 1e-6) * sizes.max())
        lengths[best] += 1
        direction = news[best] / (sizes[best] or 1)
        unseen = unseen - np.outer(direction, direction)
    return tuple(lengths.tolist())


def _descend(powers: np.ndarray, lengths: tuple[int, ...]) -> dict[tuple[int, ...], float]:
    """Move one state between two chains while that helps. Gives the condition of every structure tried."""
    conditions = {lengths: _condition(powers, lengths)}
    step = np.eye(len(lengths), dtype=int)
    for _ in range(sum(lengths)):
        moves = (lengths - step[np.flatnonzero(lengths), None] + step).reshape(-1, len(lengths))
        untried = {tuple(map(int, move)) for move in moves} - conditions.keys()
        conditions |= {move: _condition(powers, move) for move in untried}
        best = _ranked(conditions)[0]
        if best == lengths:
            break
        lengths = best
    return conditions
