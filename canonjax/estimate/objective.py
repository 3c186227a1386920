"""The function that every method maximises, its score from the E-step, and its curvature."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from canonjax.arrays import Array
from canonjax.estimate.by_samples import information_along
from canonjax.estimate.problem import Data, Route
from canonjax.estimate.status import Status
from canonjax.forms.layout import Layout
from canonjax.kalman.estep.expectation import Expectation
from canonjax.kalman.estep.information import information, visibility
from canonjax.kalman.system import System, innovation_covariance
from canonjax.linalg import invert_positive, mm, ridged, sandwich

# Nats that a shortcut may cost before a run moves to a slower route.
_TRUNCATION = 1e-7
_ROUNDING = 1e-6
# The information overstates the curvature of a long, flat slope. So a remaining gain above this share of `tol` is
# believed only once the steps have stopped gaining.
CERTAIN = 0.02
# Damping below this share of the metric only keeps undetermined directions still.
LEAST_DAMPING = 1e-10
_ABSORBED = 1e-5  # the share of the metric that an absorbed offset keeps, so that rounding cannot move it
_NEGLIGIBLE_SLOPE = 1e-10  # nats
_STEEPEST = 2  # of a variance's slopes, for each sample: the data alone give at most a half
# By `_information_size`. At the first a step with the information matrix takes about a third of a second.
_COSTLY, _LARGE = 2.5e6, 2.5e7
_SMALL = 1e5  # up to this, it is quickly summed sample by sample


class Curvature(NamedTuple):
    """A local model of the objective in the coordinates."""

    matrix: Array  # minus the Hessian, approximately; positive semidefinite
    metric: Array  # the length of a step, free of basis and units
    nudge: Array  # added to the gradient, it moves a collapsed factor that ought to grow
    hidden: Array  # the nats that such factors could gain, which their gradient does not show


class Bends(NamedTuple):
    """What the maps from factors to covariances add to the curvature of each of a factor's columns."""

    noise: Array
    first_state: Array
    nudge: Array  # these two as in `Curvature`
    hidden: Array


def fault(expected: Expectation, margin: float = 1.0) -> Array:
    """RUNNING if the E-step can be trusted, else what is wrong with its route."""
    truncated = ~(expected.truncation * expected.signals.samples < _TRUNCATION / margin) | ~jnp.isfinite(
        expected.loglik
    )
    cancelled = jnp.where(expected.rounding < _ROUNDING / margin**0.5, Status.RUNNING.value, Status.CANCELS.value)
    return jnp.where(truncated, Status.FORGETS_SLOWLY.value, cancelled)


def expect_at(
    layout: Layout, route: Route, data: Data, x: Array, guess: Array, informed: bool = False
) -> tuple[System, Expectation]:
    system = layout.system(x, data.variances)
    return system, route.expect(system, data.records, first_guess(system, guess), informed)


def first_guess(system: System, P: Array) -> Array:
    """For the Riccati equation: the last P, or Q where there is none yet."""
    return jnp.where(jnp.isfinite(P).all(), P, system.noise[: len(P), : len(P)])


def log_prior(layout: Layout, data: Data, x: Array) -> Array:
    return -jnp.sum(_prior_errors(layout, data, x) ** 2) / 2 if layout.form.prior else jnp.zeros(())


def score(layout: Layout, data: Data, x: Array, expected: Expectation) -> Array:
    """The E-step's score, carried to the coordinates, with the prior's."""
    _, pull_back = jax.vjp(lambda x: (layout.system(x, data.variances), log_prior(layout, data, x)), x)
    return pull_back((expected.score, jnp.ones(())))[0]


def _information_size(layout: Layout) -> int:
    """How many numbers the information matrix is built from. It is 0 for a physical form, which always needs that."""
    n, m = layout.form.order, layout.outputs
    return 0 if layout.form.function else layout.size * (n + m) * (2 * n + m + layout.inputs)


def is_small(layout: Layout) -> bool:
    return _information_size(layout) < _SMALL


def is_costly(layout: Layout) -> bool:
    """Whether a climb may take minutes, so that few are made."""
    return _information_size(layout) > _COSTLY


def is_large(layout: Layout) -> bool:
    """Whether the information matrix costs too much to build."""
    return _information_size(layout) > _LARGE


def curvature(layout: Layout, data: Data, x: Array, system: System, expected: Expectation) -> Curvature:
    """The information matrix, plus the bend of the map from factors to covariances, which holds a boundary.

    The metric is the information's part at lag 0, which stands for EM's complete-data information but stays finite
    where the noise is singular.
    """
    n, m, N = system.order, layout.outputs, expected.signals.samples
    seen, square, factor = visibility(system, expected), expected.square, layout.factor
    bent = bends(layout, x, expected, seen)
    blocks = [_flat(jnp.zeros((len(layout.own),) * 2)), _flat(layout.theta.gram(seen, square[:-m, :-m]))]
    if layout.is_innovations:
        gain = jnp.kron(seen[:n, :n], N * innovation_covariance(system, expected.steady.P))
        weight = jnp.pad(expected.steady.weight, (n, 0))
        blocks += [_flat(gain), _flat(N * factor.gram(weight, jnp.eye(m))[n * m :, n * m :])]
    elif factor.count:
        blocks.append((factor.gram(bent.noise, jnp.eye(n + m)), factor.gram(N * seen, jnp.eye(n + m))))
    if layout.start == "estimated":
        W = len(expected.first.r) * expected.first.W
        blocks += [_flat(W), (jnp.kron(bent.first_state, jnp.eye(n)), jnp.kron(W, jnp.eye(n)))]
    matrix, metric = map(_block_diagonal, zip(*blocks, strict=True))

    along = jax.linearize(lambda x: layout.system(x, data.variances)._replace(widening=None), x)[1]
    directions = jax.vmap(along)(jnp.eye(len(x)))
    if data.rows is None:
        matrix += information(system, expected, directions, layout.is_wide)
    else:
        matrix += information_along(system, directions, expected.steady.P, data.rows, layout.is_wide)
    if layout.absorbing.size:
        matrix, metric = _with_absorbed_offset(layout, system, expected, matrix, metric)
    if layout.form.prior:
        slopes = jax.jacfwd(lambda x: _prior_errors(layout, data, x))(x)
        matrix += slopes.T @ slopes
    if layout.form.positive:
        bend, hidden = _bend_of_logarithms(score(layout, data, x, expected), jnp.diagonal(matrix), layout.is_logarithm)
        matrix, bent = matrix + jnp.diag(bend), bent._replace(hidden=bent.hidden + hidden)
    if layout.own:
        metric += jnp.diag(jnp.diagonal(matrix) * (np.arange(len(x)) < len(layout.own)))
    return Curvature(matrix, metric, bent.nudge, bent.hidden)


def _with_absorbed_offset(
    layout: Layout, system: System, expected: Expectation, matrix: Array, metric: Array
) -> tuple[Array, Array]:
    """An offset that a fixed pole at 1 absorbs is a shift of the first state, which a diffuse start hardly tells.

    The quick information and the metric overstate that many times, and the climb along it would crawl.
    """
    states, places = layout.absorbing, np.eye(layout.size)[:, layout.offset_places]
    shown = system.H @ states
    pull = shown.T @ expected.steady.weight
    shifts = invert_positive(ridged(pull @ shown, 1e-13))[0] @ pull @ places.T
    rest = jnp.eye(layout.size) - places @ shown @ shifts
    told = len(expected.first.r) * sandwich((states @ shifts).T, expected.first.W)
    return sandwich(rest.T, matrix) + told, sandwich(rest.T, metric) + _ABSORBED * metric


def bends(layout: Layout, x: Array, expected: Expectation, seen: Array) -> Bends:
    n, slots, (root, first_root) = layout.form.order, layout.noise, layout.roots(x)
    noise, first_state, noise_nudge, first_nudge = 0 * seen, None, jnp.zeros(layout.factor.count), jnp.zeros(0)
    hidden = jnp.zeros(())
    if layout.factor.count and not layout.is_innovations:
        slope = (slots.fill(slots.read(expected.score.noise)) - slots.fixed) * slots.free
        scale = seen * (slots.free | np.eye(len(seen), dtype=bool))
        # As a random walk's noise vanishes, the steady P's slope grows without bound, and would freeze the factor.
        steepest = _STEEPEST if layout.absorbing.size else np.inf
        noise, nudge, hidden = _bend(root, slope, scale, expected.signals.samples, steepest)
        noise_nudge = layout.factor.total(nudge)
    if layout.start == "estimated":
        first_state, nudge, more = _bend(first_root, expected.score.P0, seen[:n, :n], len(expected.first.r))
        first_nudge, hidden = jnp.pad(nudge.ravel(), (n, 0)), hidden + more
    nudge = jnp.concatenate([jnp.zeros(len(layout.own) + layout.theta.count), noise_nudge, first_nudge])
    return Bends(noise, first_state, nudge, hidden)


def _flat(metric: Array) -> tuple[Array, Array]:
    """The bend and the metric of coordinates that are no factors."""
    return jnp.zeros_like(metric), metric


def _block_diagonal(blocks: tuple[Array, ...]) -> Array:
    edges = np.cumsum([0, *map(len, blocks)])
    return jnp.vstack(
        [jnp.pad(block, ((0, 0), (edges[i], edges[-1] - edges[i + 1]))) for i, block in enumerate(blocks)]
    )


def damped_root(matrix: Array, metric: Array, damping: Array) -> Array:
    """The Cholesky factor of the damped matrix, or NaN if that is not positive."""
    damped = matrix + damping * metric
    return lax.linalg.cholesky(ridged(damped, 1e-14, jnp.abs(jnp.diagonal(damped))), symmetrize_input=False)


def divide(root: Array, vector: Array, transposed: bool = False) -> Array:
    return lax.linalg.triangular_solve(root, vector, left_side=True, lower=True, transpose_a=transposed)


def least_damped_root(model: Curvature, damping: float = LEAST_DAMPING) -> Array:
    """The factor with this damping, or with as little more as rounding allows."""

    def retry(state: tuple[Array, Array]) -> tuple[Array, Array]:
        return 10 * state[0], damped_root(model.matrix, model.metric, state[0])

    def failed(state: tuple[Array, Array]) -> Array:
        return ~jnp.isfinite(state[1][-1, -1]) & (state[0] < 1e6)

    return lax.while_loop(failed, retry, (jnp.asarray(damping, float), jnp.full_like(model.matrix, jnp.nan)))[1]


def _bend(
    root: Array, slope: Array, scale: Array, count: Array, steepest: float = np.inf
) -> tuple[Array, Array, Array]:
    """For a covariance root root' with this slope: its part of the curvature, the nudge and the hidden gain.

    Measured against `scale`, variances lie between 0 and 1. Where the slope is negative the factor is pulled to zero
    and the bend is exact. Where it is positive the true bend has the wrong sign, and a small one stands in.
    """
    half = lax.linalg.cholesky(ridged(scale, 1e-12))
    inverse = divide(half, jnp.eye(len(half)))
    slopes, axes = jnp.linalg.eigh(sandwich(inverse, slope))
    up, down, columns = jnp.maximum(slopes, 0), jnp.clip(-slopes, 0, steepest * count), mm(half, axes)
    bend = 2 * mm(columns * (down + 0.2 * up), columns.T)
    nudge = 1e-6 * mm(columns * up, axes.T)
    room = jnp.maximum(1e-3 - jnp.sum(mm(columns.T, root) ** 2, axis=1), 0)
    return bend, nudge, jnp.sum(up * jnp.minimum(room, 1e3 * up / count))


def _bend_of_logarithms(slope: Array, information: Array, which: np.ndarray) -> tuple[Array, Array]:
    """For the coordinates that are logarithms of positive parameters: their bend, and the hidden gain.

    A falling one's bend is exact, and holds it once its slope is negligible. A rising one's makes the step end where
    one in the parameter itself would: no further, which would overshoot, and no nearer, however far it has fallen.
    """
    which = np.pad(which, (0, len(slope) - len(which)))
    rising = which & (slope > 0) & (information > 0)
    growth = jnp.where(rising, slope / information, 0.0)
    steps = jnp.log1p(growth)
    bend = jnp.where(growth > 1e-8, slope / steps - information, jnp.abs(slope) + _NEGLIGIBLE_SLOPE)
    return jnp.where(which, bend, 0.0), jnp.sum(slope * (growth - steps)) / 2


def _prior_errors(layout: Layout, data: Data, x: Array) -> Array:
    places, means, spreads = layout.prior
    return (layout.values(x, data.y_mean)[places] - means) / spreads
