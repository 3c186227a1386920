"""Starting points for forms whose basis no formula gives."""

import functools
import itertools

import jax
import numpy as np

from canonjax.compiling import hasty_jit
from canonjax.devices import on_host
from canonjax.estimate.realization import Realization
from canonjax.estimate.regularised import finite_or_identity
from canonjax.forms.layout import Layout
from canonjax.forms.patterns import MAX_SOLVED_ORDER, candidate_bases
from canonjax.model import Model
from canonjax.systems.concrete import as_concrete
from canonjax.systems.scales import state_weights
from canonjax.systems.similarity import scaled_condition

_POLE_STEPS = 15
_NUDGE = 1e-6
_VANISHED = 1e-25


def custom_basis(layout: Layout, found: Realization) -> np.ndarray:
    """T with x_form = T x, as near as the fixed entries tell."""
    n, F, H = layout.form.order, found.F, found.H
    if not np.isfinite(F).all():
        return np.eye(n)
    if n <= MAX_SOLVED_ORDER and (~layout.theta.free[:, :n]).all(1).any():
        model = as_concrete(Model(F, H, np.eye(n), np.diag(np.diagonal(found.Sigma_e)), found.B, found.D))
        for T in itertools.islice(candidate_bases(model, layout.form), 1, 2):
            # Where only T = 0 gives the fixed entries, rounding is all that is left of it.
            if scaled_condition(T) < 1e8 and np.abs(T).max() > _VANISHED * state_weights(model).max():
                return T
    T = np.eye(n)
    if not layout.theta.free[:n, :n].all():  # zeros in F: its modes, slowest first, come nearest
        poles, modes = np.linalg.eig(F)
        modes = np.where(poles.imag < 0, modes.imag, modes.real)[:, np.argsort(-np.abs(poles))]
        T = np.linalg.inv(modes) if scaled_condition(modes) < 1e6 else T
    driven = T @ (found.K @ found.Sigma_e @ found.K.T + 1e-3 * np.eye(n)) @ T.T
    fixed_Q = np.diagonal(layout.noise.fixed)[:n] if not layout.is_innovations else np.zeros(n)
    scales = np.where(fixed_Q > 0, np.sqrt(fixed_Q / np.diagonal(driven)), 1.0)
    seen, fixed_H = H @ np.linalg.inv(T), layout.theta.fixed[n:, :n]
    for row, state in np.argwhere((fixed_H != 0) & (seen != 0))[::-1]:
        scales[state] = seen[row, state] / fixed_H[row, state]
    return scales[:, None] * T


def plain_theta(layout: Layout, units: np.ndarray, variant: int) -> tuple[np.ndarray, np.ndarray]:
    """Theta with mild dynamics of the right size, different for each variant, and a covariance for the state.

    `units` has a row for each problem.
    """
    n, m, slots = layout.form.order, layout.outputs, layout.theta
    states = _state_scales(layout, units)
    shape = np.random.default_rng(variant).uniform(-1, 1, slots.fixed.shape)
    shape[:n] *= (0.1 if variant < 2 else 0.8) / n
    shape[range(n), range(n)] += (0.3, 0.9)[variant % 2] * np.linspace(1, 0.6, n)
    shape[n:, :n] = shape[n:, :n] * 0.2 + 0.5 if variant < 2 else shape[n:, :n]
    shape[n:, n:] = 0
    scaled = shape * np.hstack([states, units[:, :m]])[..., None] / np.hstack([states, units[:, m:]])[:, None]
    return slots.fill(slots.read(scaled)), states[..., None] ** 2 * np.eye(n)


def with_first_level(layout: Layout, theta: np.ndarray, first: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Theta with the offset that a fixed pole at 1 absorbs set to `first`, the outputs' first values."""
    n = layout.form.order
    shown = np.nan_to_num(theta[:, n:, :n] @ layout.absorbing / scales[..., None])
    missed = ((first - theta[:, n:, -1]) / scales)[..., None]
    theta[:, n:, -1] += scales * (shown @ np.linalg.pinv(shown, 1e-8) @ missed)[..., 0]
    return theta


def with_cycles_of(layout: Layout, theta: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Theta with the free entries of F moved until it has the complex poles of `target`, the most lasting first.

    A climb finds real poles, but seldom a narrow peak. This needs no basis, of which there is none where a pattern
    fixes a pole that the data only come near.
    """
    n, slots = layout.form.order, layout.theta
    if n > MAX_SOLVED_ORDER or not slots.free[:n, :n].any():
        return theta
    poles = np.linalg.eigvals(finite_or_identity(target)) + 0j
    weights = (poles.imag > 0) * np.minimum(np.abs(poles), 1) ** 16
    powers = weights[..., None] * poles[..., None] ** np.arange(n, -1, -1)
    powers = np.concatenate([powers.real, powers.imag], axis=1)
    values = slots.read(theta)
    sizes = np.abs(values)[:, None]
    for _ in range(_POLE_STEPS):
        coefficients, slopes = _characteristic(slots.fill(values)[:, :n, :n])
        slopes = slots.total(np.pad(slopes, [(0, 0), (0, 0), *((0, size - n) for size in slots.fixed.shape)]))
        step = -(np.linalg.pinv(np.nan_to_num(powers @ slopes * sizes), 1e-8) @ powers @ coefficients[..., None]).mT
        values = values + (sizes * step / np.maximum(np.abs(step).max(-1, keepdims=True) / 4, 1))[:, 0]
        sizes = np.maximum(sizes, np.abs(values)[:, None])
    return slots.fill(values)


def _characteristic(F: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The polynomial's coefficients, and their slopes in F, by Faddeev and LeVerrier's recursion."""
    unit = np.broadcast_to(np.eye(F.shape[-1]), F.shape)
    adjugate, coefficients, slopes = unit, [np.ones(len(F))], [0 * unit]
    for k in range(1, F.shape[-1] + 1):
        slopes.append(-adjugate.mT)
        coefficients.append(-np.linalg.trace(F @ adjugate) / k)
        adjugate = F @ adjugate + coefficients[-1][:, None, None] * unit
    return np.stack(coefficients, 1), np.stack(slopes, 1)


def _state_scales(layout: Layout, units: np.ndarray) -> np.ndarray:
    """Each state's size, passed down from the outputs along the fixed entries; else from a fixed Q or B."""
    n, m, fixed = layout.form.order, layout.outputs, np.abs(layout.theta.fixed)
    sizes = np.hstack([np.zeros((len(units), n)), units[:, :m]])
    for _ in range(n):
        for row, state in np.argwhere((fixed[:, :n] > 0) & (sizes[0, :, None] > 0) & (sizes[0, :n] == 0)):
            sizes[:, state] = sizes[:, row] / fixed[row, state]
    noise = 0 if layout.is_innovations else np.sqrt(np.diagonal(layout.noise.fixed)[:n])
    driven = (fixed[:n, n:] * units[:, None, m:]).sum(-1) + noise
    return np.where(sizes[:, :n] > 0, sizes[:, :n], np.where(driven > 0, driven, 1.0))


def scattered_guesses(layout: Layout, values: np.ndarray, variant: int, Sigma_e: np.ndarray) -> np.ndarray:
    """The values, with a physical form's first guesses scaled at random, more widely for later variants.

    Odd variants also size each noise to Sigma_e. Far too much or too little of one draws the dynamics to a plateau.
    """
    count = len(layout.own)
    changes = min(0.3 * variant, 1.2) * np.random.default_rng(variant).standard_normal(count)
    if variant % 2 and layout.form.positive:
        directions, shown = _noise_at_guesses(layout)
        excess = np.log(2 * shown / np.diagonal(Sigma_e, 0, 1, 2)[..., None]).max(1)
        changes = changes - np.nan_to_num(excess, posinf=0, neginf=0) @ directions
    values[:, :count] *= np.exp(changes)
    return values


@functools.lru_cache(maxsize=64)
def _noise_at_guesses(layout: Layout) -> tuple[np.ndarray, np.ndarray]:
    """For each noise, the change of the logarithms that scales it alone by e. Then its variance in each output."""
    n, own = layout.form.order, len(layout.own)
    guesses = np.pad(list(layout.own.values()), (0, len(layout.names) - own))
    nudged = guesses * (1 + _NUDGE * np.eye(own + 1, len(guesses)) * np.append(layout.is_logarithm, False)[:, None])
    with on_host():
        systems = hasty_jit(jax.vmap(layout.system_of_values, (0, None)))(nudged, np.ones(layout.outputs))
    theta, variances = np.asarray(systems.theta), np.diagonal(np.asarray(systems.noise), 0, 1, 2)
    keeps_dynamics = np.isclose(theta[:-1], theta[-1], rtol=1e-12, atol=0).all((1, 2))
    slopes = np.nan_to_num(np.log(variances[:-1] / variances[-1])) / _NUDGE * keeps_dynamics[:, None]
    rows = [theta[-1, n:, :n] @ np.linalg.matrix_power(theta[-1, :n, :n], k) for k in range(n)]
    gains = np.hstack([np.sum(np.square(rows), 0), np.eye(layout.outputs)])
    return np.linalg.pinv(slopes, 1e-4), gains * variances[-1]
