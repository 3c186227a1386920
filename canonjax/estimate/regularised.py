"""Batched NumPy factorisations that never raise, and in which one degenerate matrix leaves the others alone."""

import numpy as np

# White noise added to each channel, as a share of its variance: just above the rounding in a Gram matrix.
RIDGE = 1e-14


def finite_or_identity(matrix: np.ndarray) -> np.ndarray:
    sound = np.abs(matrix).max((-1, -2), keepdims=True) < 1e100
    return matrix if sound.all() else np.where(sound, matrix, np.eye(matrix.shape[-1]))


def cholesky(matrix: np.ndarray, ridge: float = RIDGE) -> np.ndarray:
    """The lower factor, with the least ridge that each matrix of the batch needs."""
    ridged = matrix.copy()
    variances = np.einsum("...ii->...i", ridged)  # a view that can be written
    floor = np.where(np.abs(variances) > 1e-100, np.abs(variances), 1.0)
    variances += ridge * floor
    try:
        return np.linalg.cholesky(ridged)
    except np.linalg.LinAlgError:
        if matrix.ndim > 2:
            return np.stack([cholesky(one) for one in matrix])
        return cholesky(matrix, 10 * ridge) if ridge < 1 else np.diag(np.sqrt(floor))


def solve(matrix: np.ndarray, right: np.ndarray) -> np.ndarray:
    """np.linalg.solve, except that a singular matrix gets least squares and leaves the rest of the batch alone."""
    try:
        return np.linalg.solve(matrix, right)
    except np.linalg.LinAlgError:
        if matrix.ndim > 2:
            return np.stack([solve(*pair) for pair in zip(matrix, right, strict=True)])
        return np.linalg.pinv(finite_or_identity(matrix)) @ right


def upper_factor(matrix: np.ndarray) -> np.ndarray:
    """The R of a QR factorisation."""
    return np.asarray(np.linalg.qr(matrix, mode="r"))


def triangular_root(rows: np.ndarray) -> np.ndarray:
    """An invertible lower-triangular L with L L' = rows rows', without forming that product."""
    floor = RIDGE * (np.linalg.norm(rows, axis=-1, keepdims=True) + RIDGE) * np.eye(rows.shape[-2])
    return upper_factor(np.concatenate([rows, floor], axis=-1).mT).mT
