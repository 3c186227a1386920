"""A fit's poles and frequency response, with 95% error bars."""

from typing import Any

import numpy as np

from canonjax.estimate.intervals import ComplexEstimate
from canonjax.estimate.result import Fit
from canonjax.io.estimates import pole_estimates, response_estimates
from canonjax.plots.figures import DATA, MODEL, SECOND, Z95, label
from canonjax.systems.response import poles

MOST_RUNS = 2000
_FREQUENCIES = 256


def draw_poles(axes: Any, fit: Fit) -> None:
    circle = np.exp(2j * np.pi * np.linspace(0, 1, 201))
    axes.plot(circle.real, circle.imag, color=DATA, linewidth=0.8)
    axes.axhline(0, color="0.88", linewidth=0.6, zorder=0)
    axes.axvline(0, color="0.88", linewidth=0.6, zorder=0)
    if fit.is_batch:
        matrices = np.asarray(fit.model.F)[~fit.failed][:MOST_RUNS]
        values, title = np.linalg.eigvals(matrices).ravel(), f"poles of {len(matrices)} runs"
        axes.plot(values.real, values.imag, ".", color=MODEL, markersize=3, alpha=0.5)
    else:
        estimate, has_bars = pole_estimates(fit)
        values, title = estimate.value, "poles, with 95% intervals" if has_bars else "poles (no error bars)"
        _draw_pole_bars(axes, estimate, has_bars)
    reach = 1.1 * np.abs(values).max(initial=1.0)
    axes.set(xlim=(-reach, reach), ylim=(-reach, reach), aspect="equal", xlabel="real", ylabel="imaginary")
    axes.locator_params(nbins=5)
    axes.set_title(title, fontsize="medium")


def _draw_pole_bars(axes: Any, estimate: ComplexEstimate, has_bars: bool) -> None:
    values, unknown = estimate.value, np.isnan(estimate.stderr) & has_bars
    widths = {"xerr": Z95 * estimate.real.stderr[~unknown], "yerr": Z95 * estimate.imag.stderr[~unknown]}
    known = values[~unknown]
    axes.errorbar(known.real, known.imag, **widths if has_bars else {}, fmt="x", color=MODEL, elinewidth=0.8)
    if unknown.any():
        axes.plot(values[unknown].real, values[unknown].imag, "o", color=SECOND, mfc="none", label="not determined")
        axes.legend(loc="upper left", fontsize="small")


def draw_bode(figure: Any, fit: Fit, outputs: list[int], inputs: list[int]) -> None:
    """Gain above phase for each output and input. Without inputs, the spectrum of each output."""
    omega, labels = _frequencies(fit), fit.labels
    estimate, has_bars = response_estimates(fit, omega)
    rows = len(outputs) * (2 if inputs else 1)
    heights = [1.5, 1] * len(outputs) if inputs else None
    grid = figure.subplots(rows, max(len(inputs), 1), sharex=True, height_ratios=heights, squeeze=False)
    for row, i in enumerate(outputs):
        if not inputs:
            _draw_size(grid[row, 0], omega, estimate, i, i, 10)
            grid[row, 0].set_ylabel("spectrum (dB)")
            label(grid[row, 0].set_title, labels.outputs[i], fontsize="medium")
        for gain, phase, j in zip(*grid[2 * row : 2 * row + 2], inputs, strict=True) if inputs else ():
            _draw_size(gain, omega, estimate, i, j, 20)
            _draw_phase(phase, omega, estimate, i, j, fit.model.delay[j] * (fit.model.dt or 1.0))
            label(gain.set_title, f"{labels.inputs[j]} → {labels.outputs[i]}", 36, fontsize="medium")
            grid[2 * row, 0].set_ylabel("gain (dB)")
            grid[2 * row + 1, 0].set_ylabel("phase (°)")
    unit = "rad/time" if fit.model.dt else "rad/sample"
    for axes in grid[-1]:
        axes.set(xscale="log", xlim=omega[[0, -1]], xlabel=f"frequency ({unit})")
    figure.supxlabel("shaded: 95% intervals" if has_bars else "no error bars", fontsize="small", color="0.4")


def _frequencies(fit: Fit) -> np.ndarray:
    """From below the slowest pole to the Nyquist frequency, with a point at each resonance."""
    values = poles(fit.model)
    speeds = np.abs(np.log(values[values != 0]))
    lowest = np.clip(speeds[speeds > 1e-7].min(initial=1.0) / 10, 1e-6, 0.03)
    peaks = np.angle(values[(values.imag > 0) & (np.angle(values) > lowest)])[: _FREQUENCIES // 2] * (1 - 1e-6)
    angles = np.concatenate([np.geomspace(lowest, np.pi * (1 - 1e-4), _FREQUENCIES - len(peaks)), peaks])
    return np.sort(angles) / (fit.model.dt or 1.0)


def _draw_size(axes: Any, omega: np.ndarray, estimate: ComplexEstimate, i: int, j: int, per_decade: int) -> None:
    size, stderr = (part[:, i, j] for part in estimate.magnitude)
    size = np.where(size > 0, size, np.nan)
    bounds = (np.maximum(size + side * Z95 * stderr, 1e-6 * size) for side in (-1, 1))
    _draw_band(axes, omega, per_decade * np.log10([size, *bounds]), margin=per_decade / 2)


def _draw_phase(axes: Any, omega: np.ndarray, estimate: ComplexEstimate, i: int, j: int, delay: float) -> None:
    """A delay turns the phase faster than the grid can follow, so it is taken out for the unwrapping."""
    angle, stderr = (part[:, i, j] for part in estimate.phase)
    angle, width = np.unwrap(angle + omega * delay) - omega * delay, np.minimum(Z95 * stderr, np.pi)
    _draw_band(axes, omega, np.degrees([angle, angle - width, angle + width]), margin=30)


def _draw_band(axes: Any, omega: np.ndarray, curves: np.ndarray, margin: float) -> None:
    """The line sets the scale, as a band may be boundless where the gain is nearly zero."""
    line, low, high = curves
    axes.plot(omega, line, color=MODEL, linewidth=1.2)
    axes.fill_between(omega, low, high, color=MODEL, alpha=0.25, linewidth=0)
    axes.grid(color="0.92")
    if np.isfinite(line).any():
        axes.set_ylim(np.nanmin(line) - margin, np.nanmax(line) + margin)
