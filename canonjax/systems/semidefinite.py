"""A small linear matrix inequality, solved by a barrier method."""

import numpy as np


def most_definite(base: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """Amounts a for which the lowest eigenvalue of base + sum(a * directions) is near its largest.

    The search ends once that eigenvalue is positive and at least half of what it can be, and else goes on to full
    precision. The matrices are symmetric, with entries of about 1.
    """
    size = len(base)
    if not len(directions):
        return np.zeros(0)
    # The last unknown is a floor under the eigenvalues, which is raised against the barrier log det.
    terms = np.concatenate([directions, -np.eye(size)[None]])
    extent = max(1.0, float(np.linalg.norm(base, 2)))
    point = np.append(np.zeros(len(directions)), -2 * extent)
    for weight in np.geomspace(1 / extent, 1e13, 16):
        point = _centre(base, terms, point, weight)
        if point[-1] > size / weight:
            break
    return point[:-1]


def _centre(base: np.ndarray, terms: np.ndarray, point: np.ndarray, weight: float) -> np.ndarray:
    """Damped Newton steps on weight * floor + log det. They stay inside, as the barrier is self-concordant."""
    import scipy.linalg

    rows, columns = np.triu_indices(len(base))
    for _ in range(50):
        values, axes = np.linalg.eigh(base + np.tensordot(point, terms, 1))
        if values[0] <= 0 or point[-1] > 1:
            break
        whitened = (axes / np.sqrt(values)).T @ terms @ (axes / np.sqrt(values))
        gradient = np.trace(whitened, axis1=1, axis2=2)
        gradient[-1] += weight
        # The Hessian is J' J. Its triangular root keeps the digits that a singular optimum needs.
        J = (whitened[:, rows, columns] * np.where(rows == columns, 1, np.sqrt(2))).T
        root = np.linalg.qr(np.vstack([J, 1e-6 * np.eye(len(point))]), mode="r")
        step = scipy.linalg.cho_solve((root, False), gradient)
        decrement = np.sqrt(abs(gradient @ step))
        point = point + step / (1 + decrement)
        if decrement < 0.1:
            break
    return point
