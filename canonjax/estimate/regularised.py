"""Batched factorisations that never raise, and in which one degenerate matrix leaves the others alone.

A single matrix goes straight to LAPACK: when it is small, NumPy's wrappers take longer than the work.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

# White noise added to each channel, as a share of its variance: just above the rounding in a Gram matrix.
RIDGE = 1e-14


@functools.cache
def scipy_linalg() -> Any:
    """Its BLAS has threads of its own, which hold up NumPy's: work under `single_threaded_blas`."""
    import scipy.linalg

    return scipy.linalg


def identity(size: int) -> np.ndarray:
    """np.eye, for reading only. Small ones are shared."""
    return _shared_identity(size) if size <= 64 else np.eye(size)


@functools.cache
def _shared_identity(size: int) -> np.ndarray:
    matrix = np.eye(size)
    matrix.flags.writeable = False
    return matrix


def product_for(matrix: np.ndarray) -> Callable[..., np.ndarray]:
    """The matrix product, for loops. On small single matrices `dot` takes a third of the time of `@`."""
    return np.ndarray.dot if matrix.ndim == 2 else np.matmul


def finite_or_identity(matrix: np.ndarray) -> np.ndarray:
    if np.vdot(matrix, matrix) < 1e200:
        return matrix
    return np.where(np.abs(matrix).max((-1, -2), keepdims=True) < 1e100, matrix, np.eye(matrix.shape[-1]))


def cholesky(matrix: np.ndarray, ridge: float = RIDGE) -> np.ndarray:
    """The lower factor, with the least ridge that each matrix of the batch needs."""
    ridged, size = matrix.copy(), matrix.shape[-1]
    variances = ridged.reshape(*matrix.shape[:-2], size * size)[..., :: size + 1]
    floor = np.abs(variances)
    floor = np.where(floor > 1e-100, floor, 1.0)
    variances += ridge * floor
    if matrix.ndim == 2:
        upper, failed = scipy_linalg().lapack.dpotrf(ridged.T, overwrite_a=True)
        if not failed:
            return upper.T
        return cholesky(matrix, 10 * ridge or RIDGE) if ridge < 1 else np.diag(np.sqrt(floor))
    try:
        return np.linalg.cholesky(ridged)
    except np.linalg.LinAlgError:
        return np.stack([cholesky(one) for one in matrix])


def solve(matrix: np.ndarray, right: np.ndarray) -> np.ndarray:
    """np.linalg.solve, except that a singular matrix gets least squares and leaves the rest of the batch alone."""
    if matrix.ndim == right.ndim == 2 and right.size:
        *_, solution, failed = scipy_linalg().lapack.dgesv(matrix, right)
        return np.linalg.pinv(finite_or_identity(matrix)) @ right if failed else solution
    try:
        return np.linalg.solve(matrix, right)
    except np.linalg.LinAlgError:
        return np.stack([solve(*pair) for pair in zip(matrix, right, strict=True)])


def divide(lower: np.ndarray, right: np.ndarray, transposed: bool = False) -> np.ndarray:
    """Solve with an invertible lower-triangular matrix, or with its transpose."""
    if lower.ndim == 2:
        return scipy_linalg().blas.dtrsm(1.0, lower.T, right.T, side=1, trans_a=transposed).T
    return np.linalg.solve(lower.mT if transposed else lower, right)


def upper_factor(matrix: np.ndarray) -> np.ndarray:
    """The R of a QR factorisation."""
    if matrix.ndim == 2 and 0 < (size := matrix.shape[1]) <= len(matrix):
        return scipy_linalg().lapack.dtpqrt(0, min(size, 8), np.zeros((size, size)), matrix)[0]
    return np.asarray(np.linalg.qr(matrix, mode="r"))


def inverse_of(lower: np.ndarray) -> np.ndarray:
    """The inverse of an invertible lower-triangular matrix."""
    return scipy_linalg().lapack.dtrtri(lower.T)[0].T if lower.ndim == 2 else np.linalg.inv(lower)


def orthonormal(columns: np.ndarray) -> np.ndarray:
    """The Q of a QR factorisation of tall matrices."""
    if columns.ndim == 2:
        lapack = scipy_linalg().lapack
        return lapack.dorgqr(*lapack.dgeqrf(columns)[:2], overwrite_a=True)[0]
    return np.linalg.qr(columns).Q


def triangular_root(rows: np.ndarray) -> np.ndarray:
    """An invertible lower-triangular L with L L' = rows rows', without forming that product."""
    floor = identity(rows.shape[-2]) * (RIDGE * np.sqrt(np.vecdot(rows, rows)) + RIDGE**2)[..., None]
    if rows.ndim == 2:
        return scipy_linalg().lapack.dtpqrt(0, min(len(rows), 8), floor.T, rows.T, overwrite_a=True)[0].T
    return upper_factor(np.concatenate([rows, floor], axis=-1).mT).mT
