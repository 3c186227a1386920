"""Poles, impulse and frequency response, and spectrum. All work under jit, vmap and grad."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from canonjax.arrays import Array, as_count, as_float, is_traced, namespace
from canonjax.model import Model, require_one_model
from canonjax.systems.concrete import as_concrete

MAX_IMPULSE_ENTRIES = 100_000_000
_ENTRIES_AT_ONCE = 2**20


def poles(model: Model) -> Array:
    """The eigenvalues of F, the largest first; of a complex pair, the upper one first."""
    xp, model = _prepared(model)
    values = xp.linalg.eigvals(model.F).astype(complex)
    return values[xp.lexsort((-values.imag, -values.real, -xp.abs(values)))]


def impulse_response(model: Model, steps: int) -> Array:
    """The outputs after a pulse of height 1 at sample 0, delays included, with shape (steps, outputs, inputs)."""
    xp, model = _prepared(model)
    steps = as_count("steps", steps)
    if steps * max(model.order, model.n_outputs) * max(model.n_inputs, 1) > MAX_IMPULSE_ENTRIES:
        raise ValueError(f"steps is {steps}, which needs more than the limit of {MAX_IMPULSE_ENTRIES:,} entries")
    states = model.B[None]
    if xp is np:
        states = np.repeat(states, steps, axis=0)
        for k in range(1, steps if model.n_inputs else 0):
            states[k] = model.F @ states[k - 1]
    else:
        states = jax.lax.scan(lambda x, _: (model.F @ x, x), xp.asarray(model.B), length=steps)[1]
    undelayed = xp.concatenate([xp.zeros_like(model.D)[None], model.D[None], model.H @ states])
    age = np.maximum(np.arange(steps)[:, None, None] - model.delay + 1, 0)
    return xp.take_along_axis(undelayed, age, axis=0)


def frequency_response(model: Model, omega: Any) -> Array:
    """The complex gain from inputs to outputs, delays included, with shape (*omega.shape, outputs, inputs).

    `omega` is in radians per unit of time, or per sample where the model has no `dt`.
    """
    xp, model = _prepared(model, omega)
    return _over_frequencies(
        model, omega, lambda angle, seen: (seen @ model.B + model.D) * xp.exp(-1j * angle * model.delay)
    )


def spectrum(model: Model, omega: Any) -> Array:
    """The two-sided spectral density of the outputs' noise, with shape (*omega.shape, outputs, outputs).

    It is dt times the sum of cov(y[t + k], y[t]) exp(-i omega k dt), so that its integral over omega / (2 pi), from
    minus to plus the Nyquist frequency, is the covariance. With poles on or outside the unit circle it is only formal.
    """
    _, model = _prepared(model, omega)

    def density(_: Array, seen: Array) -> Array:
        half = seen @ (model.Q @ seen.conj().mT / 2 + model.S) + model.R / 2
        return (half + half.conj().mT) * (model.dt or 1.0)

    return _over_frequencies(model, omega, density)


def as_frequencies(omega: Any) -> Array:
    omega = as_float("omega", omega)
    if not is_traced(omega) and not np.isfinite(omega).all():
        raise ValueError("omega holds NaN or infinity, expected finite frequencies")
    return omega


def _prepared(model: Model, *others: Any) -> tuple[Any, Model]:
    require_one_model(model)
    return namespace(model, others), model if is_traced(model) else as_concrete(model)


def _over_frequencies(model: Model, omega: Any, result: Callable[[Array, Array], Array]) -> Array:
    """result(angle, H inv(z I - F)) at each z = exp(i angle), a bounded number of frequencies at a time."""
    xp, omega = namespace(model, omega), as_frequencies(omega)
    angles = omega.reshape(-1, 1, 1) * (model.dt or 1.0)
    chunk = max(1, _ENTRIES_AT_ONCE // model.F.size if xp is np else len(angles))
    parts = []
    for start in range(0, max(len(angles), 1), chunk):
        angle = angles[start : start + chunk]
        try:
            seen = xp.linalg.solve(xp.exp(1j * angle) * xp.eye(model.order) - model.F.T, model.H.T[None] + 0j).mT
        except np.linalg.LinAlgError:
            raise ValueError(
                "omega holds the frequency of a pole on the unit circle (0 for an integrator), where the response is "
                "infinite: leave that frequency out"
            ) from None
        parts.append(result(angle, seen))
    return xp.concatenate(parts).reshape(omega.shape + parts[0].shape[1:])
