"""Whether two models are the same system."""

import numpy as np

from canonjax.arrays import as_fraction
from canonjax.model import Model
from canonjax.systems.concrete import as_concrete
from canonjax.systems.reduction import essential_part
from canonjax.systems.response import frequency_response, poles, spectrum
from canonjax.systems.scales import nonzero, output_scale

SAME = 1e-6
# Radians a sample. They are irrational, so that no delay or seasonal pole falls in step with them.
_ANGLES = np.pi * (np.arange(24) + np.sqrt(0.5)) / np.sqrt(577)
_BESIDE_A_POLE = 0.01 * np.sqrt(1.1)


def same_system(first: Model, second: Model, *, tol: float = SAME) -> bool:
    """Whether two models have the same frequency response and noise spectrum, to the relative tolerance.

    Their bases, orders, splits of the noise, first states and offsets may differ. Their `dt` may not, if both have one.
    """
    first, second, tol = as_concrete(first, "first"), as_concrete(second, "second"), as_fraction("tol", tol)
    if first.D.shape != second.D.shape or (first.dt and second.dt and abs(first.dt / second.dt - 1) > tol):
        return False
    # A spectrum cannot tell a pole from its mirror image in the unit circle. Repeated poles have few exact digits.
    return response_gap(first, second) <= tol and bool(abs(_growth(first) - _growth(second)) <= tol ** (1 / 3))


def response_gap(first: Model, second: Model) -> float:
    """The largest relative difference in frequency response or spectrum, on a grid and beside the slowest poles."""
    slowest = np.concatenate([poles(first)[:12], poles(second)[:12]])
    angles = np.concatenate([_ANGLES, np.angle(slowest[slowest.imag >= 0]) + _BESIDE_A_POLE])
    scale = output_scale(first)[:, None]
    gains, spectra = [], []
    for model in (first, second):
        dt = model.dt or 1.0
        gains.append(frequency_response(model, angles / dt) / scale)
        spectra.append(spectrum(model, angles / dt) / dt / scale / scale.T)
    # The floors keep rounding in an entry that should be zero from counting as a difference.
    gain = np.abs(gains).max(axis=0)
    gain = nonzero(gain + 1e-3 * gain.max(axis=(0, 1)))
    power = np.abs(np.diagonal(spectra, axis1=-2, axis2=-1)).max(axis=0)
    spread = np.sqrt(nonzero(power + 1e-8 * power.max(axis=0) + 1e-16 * power.max()))
    gain_gap = np.abs(gains[0] - gains[1]) / gain
    spectrum_gap = np.abs(spectra[0] - spectra[1]) / spread[:, :, None] / spread[:, None, :]
    return float(np.maximum(gain_gap.max(initial=0), spectrum_gap.max()))


def _growth(model: Model) -> float:
    """The sum of log |pole| over the unstable poles that the inputs or the noise move and the outputs show."""
    T, inverse = essential_part(model, model.B, [model.Q])
    return float(np.log(np.maximum(np.abs(np.linalg.eigvals(T @ model.F @ inverse)), 1)).sum())
