"""Starting points, from the data. Everything here is NumPy, batched over problems."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from canonjax.estimate.grey_starts import custom_basis, plain_theta, scattered_guesses, with_cycles_of, with_first_level
from canonjax.estimate.method import Method
from canonjax.estimate.noise_starts import matched_noise, split_noise
from canonjax.estimate.objective import is_costly
from canonjax.estimate.principal import realize_by_components
from canonjax.estimate.problem import LADDER, Problem
from canonjax.estimate.realization import Realization, output_offset, realize, refit_predictor
from canonjax.estimate.regularised import finite_or_identity, solve
from canonjax.estimate.search import Starter
from canonjax.estimate.windows import horizons, whitening_taps, window_moments, window_sums
from canonjax.forms.basis import basis_for
from canonjax.forms.layout import Layout
from canonjax.kalman.lags import LagSums
from canonjax.kalman.system import System
from canonjax.parallel import parallel_map

_TOGETHER = 256  # problems whose starts are made at once


class Recipe(NamedTuple):
    """How to make one start."""

    # A subspace method. A "plain" start takes only its scales from the data, and "cycles" its oscillations too.
    method: str = "cca"
    horizon: int = 0  # which of the horizons that the data support; for a plain start, which of its variants
    refit: bool = False
    shrink: float = 1.0  # scales the poles
    process: float = 0.5  # the share of the innovations put down to process noise, where S = 0
    radius: float = np.inf  # a bound on the poles
    matched: bool = False  # whether that split is then moved to match the data's spectrum


Stages = Sequence[Sequence[Recipe | None]]
_STAGES: Stages = (
    (Recipe(matched=True), Recipe("pbsid", 1, True, process=0.9, matched=True), Recipe("cca", 2, True, process=0.2)),
    (Recipe("cca", 1, True, matched=True), Recipe("pbsid", 2)),
    (Recipe("pbsid", 0, True, process=0.8), Recipe("cca", 3, True, matched=True), Recipe("pbsid", 3), Recipe("plain")),
)
# Where the past says little of the outputs, long horizons mostly fit chance, and lead to narrow, spurious peaks.
# The later starts are those that most often end elsewhere than the first two.
_WEAK_STAGES: Stages = (
    (Recipe(horizon=2), Recipe("plain"), None),
    (Recipe(horizon=2, matched=True), Recipe(matched=True)),
    (Recipe("plain", 9), Recipe("pbsid", 1, process=0.2), Recipe("plain", 10), None),
)
_FACTORS = Recipe("factors", process=0.9)
_PLAIN = [Recipe("plain", variant) for variant in range(8)]
_OWN_STAGES: dict[str, Stages] = {
    "custom": (
        (Recipe(), *_PLAIN[:2], Recipe(horizon=1, shrink=0.9, process=0.2), Recipe("cycles", 1, matched=True)),
        (*_PLAIN[2:], Recipe("cycles", 3, matched=True)),
    ),
    "physical": (_PLAIN[:2], _PLAIN[2:]),
}


def stages_for(method: Method, problems: Sequence[Problem]) -> list[list[Starter]]:
    """The starts to try, in stages. A method that cannot compare them takes the first that works."""
    form = method.layout.form
    usual, weak = (_OWN_STAGES.get(form.kind, stages) for stages in (_STAGES, _WEAK_STAGES))
    stages = [list(zip(*pair, strict=True)) for pair in zip(usual, weak, strict=True)]
    if method.layout.is_wide and form.kind != "physical":
        stages[0].insert(1, (_FACTORS, _FACTORS))
        if form.kind != "custom":  # the others are much like the first
            stages[:1] = stages[0][:2], stages[0][2:]
    if not method.reaches_maxima:
        # It would also be slow to leave a long memory that chance has put into its one start.
        stages = [[(one, other and other._replace(radius=0.7))] for stage in stages for one, other in stage]
    elif is_costly(method.layout):
        stages = stages[:1]
    return [[functools.partial(_starts, method.layout, problems, recipe) for recipe in stage] for stage in stages]


def _starts(
    layout: Layout, problems: Sequence[Problem], recipes: tuple[Recipe | None, ...], which: list[int]
) -> np.ndarray:
    """`recipes` are for the usual data, and for the weakly predictable. None gives a row of NaN."""
    watched = [problems[i].watched for i in which]
    kinds = [_recipe_and_horizon(layout, own, recipes[own.is_weakly_predictable]) for own in watched]
    values = np.full((len(which), len(layout.names)), np.nan)
    _by_kind(lambda kind, own: _group_starts(layout, own, *kind), watched, kinds, values)
    return values


def first_guess_of_poles(layout: Layout, problems: Sequence[Problem]) -> np.ndarray:
    def poles(pair: tuple[int, int], own: list[Problem]) -> np.ndarray:
        return np.linalg.eigvals(np.nan_to_num(_realization(layout, own, Recipe(), pair)[0].F))

    found = np.zeros((len(problems), layout.form.order), complex)
    _by_kind(poles, problems, [next(iter(_horizons(layout, problem)), None) for problem in problems], found)
    return found


def _by_kind(function: Callable, problems: Sequence[Problem], kinds: Sequence[Any], out: np.ndarray) -> None:
    """Fill the rows of `out` by function(kind, problems of that kind), on all cores. A kind of None is left out."""
    groups = defaultdict(list)
    for row, kind in enumerate(kinds):
        if kind is not None:
            groups[kind, len(problems[row].lengths)].append(row)

    def fill(rows: list[int]) -> None:
        with np.errstate(all="ignore"):
            out[rows] = function(kinds[rows[0]], [problems[row] for row in rows])

    parallel_map(fill, [rows[i : i + _TOGETHER] for rows in groups.values() for i in range(0, len(rows), _TOGETHER)])


def _recipe_and_horizon(layout: Layout, problem: Problem, recipe: Recipe | None) -> tuple | None:
    if recipe is None:
        return None
    pairs = _horizons(layout, problem)
    return recipe, pairs[recipe.horizon % len(pairs) * (recipe.method != "plain")] if pairs else None


def _horizons(layout: Layout, problem: Problem) -> list[tuple[int, int]]:
    lengths = problem.lengths
    widest = min(sorted(lengths)[len(lengths) // 2], LADDER[0])
    n, rest = layout.form.order, (layout.inputs, sum(lengths), widest, len(lengths))
    pairs = _known_horizons(n, layout.outputs, *rest)
    return pairs if pairs or not layout.is_wide else _known_horizons(n, 2 * n, *rest)[-1:]


_known_horizons = functools.lru_cache(maxsize=256)(horizons)


def _group_starts(
    layout: Layout, problems: Sequence[Problem], recipe: Recipe, pair: tuple[int, int] | None
) -> np.ndarray:
    n, m, count = layout.form.order, layout.outputs, len(problems)
    units = np.array([problem.units for problem in problems])
    if pair is None or recipe.method == "plain":
        errors = np.array([np.eye(m)] * count)
        if pair and (strong := [i for i, problem in enumerate(problems) if not problem.is_weakly_predictable]):
            errors[strong] = _realization(layout, [problems[i] for i in strong], Recipe(), pair)[0].Sigma_e
        Sigma_e = units[:, :m, None] * errors * units[:, None, :m]
        theta, state_cov = plain_theta(layout, units, recipe.horizon)
        K = np.zeros((count, n, m))
    elif recipe.method == "cycles":
        found = _in_units(_realization(layout, problems, recipe._replace(method="cca"), pair)[0], units, 1.0)
        theta, state_cov = plain_theta(layout, units, 1)
        theta, K, Sigma_e = with_cycles_of(layout, theta, found.F), np.zeros((count, n, m)), found.Sigma_e
    else:
        found, level = _realization(layout, problems, recipe, pair)
        theta, K, Sigma_e, state_cov = _in_form(layout, _in_units(found, units, recipe.shrink), level, units)
    if (radius := min(recipe.radius, 0.999 if layout.start == "stationary" else np.inf)) < np.inf:
        theta = _within(layout, theta, radius)
    noise = split_noise(layout, theta, K, Sigma_e, recipe.process)
    if recipe.matched and pair:
        taps = whitening_taps(_moments(problems, pair[0] + 1)[1], m, layout.inputs, pair[0])
        noise = matched_noise(layout, theta, taps / units[:, None, None, :m], noise)
    shift = _level_to_inputs(theta, units, n) if layout.drift else np.zeros((count, 0))
    if layout.absorbing.size and not layout.drift:
        first = np.array([problem.summary.head[:, :n, :m].mean((0, 1)) for problem in problems])
        theta = with_first_level(layout, theta, first * units[:, :m], units[:, :m])
    values = layout.values_of(System(theta, noise, np.zeros((count, n)), state_cov, None))
    values = scattered_guesses(layout, values, recipe.horizon, Sigma_e)
    values[:, : shift.shape[1]] = shift
    return values


def _level_to_inputs(theta: np.ndarray, units: np.ndarray, n: int) -> np.ndarray:
    """A shift of the inputs' offset that takes over theta's level, which is huge where it stands for a drift."""
    F, H, B, D, level = theta[:, :n, :n], theta[:, n:, :n], theta[:, :n, n:-1], theta[:, n:, n:-1], theta[:, n:, -1:]
    y, u = units[:, : H.shape[1], None], units[:, None, H.shape[1] : -1]
    static_gain = H @ solve(np.eye(n) - F, B) + D
    shift = -u.mT * (np.linalg.pinv(np.nan_to_num(static_gain * u / y), 1e-2) @ (level / y))
    level += static_gain @ shift
    return shift[..., 0]


def _realization(
    layout: Layout, problems: Sequence[Problem], recipe: Recipe, pair: tuple[int, int]
) -> tuple[Realization, np.ndarray]:
    """Subspace estimates for the standardised data, and the outputs' offsets."""
    n, m, r, feedthrough = layout.form.order, layout.outputs, layout.inputs, layout.form.feedthrough
    mean, gram = _moments(problems, sum(pair))
    task = m, r, n, *pair, recipe.method, feedthrough
    if layout.is_wide:
        each = (
            realize_by_components(own, sum(problem.lengths), *task) for own, problem in zip(gram, problems, strict=True)
        )
        found = Realization(*map(np.array, zip(*each, strict=True)))
    else:
        found = realize(gram, *task)
    for i, problem in enumerate(problems if recipe._replace(matched=False) == Recipe() else ()):
        if not problem.is_weakly_predictable:
            problem.expect_filter(found.F[i] - found.K[i] @ found.H[i], found.Sigma_e[i])
    level = output_offset(found, mean) if r and layout.offset else np.zeros((len(problems), m))
    for i, problem in enumerate(problems if recipe.refit and r else ()):
        one = Realization(*(part[i] for part in found))
        better, offset = refit_predictor(one, problem.standardised, feedthrough)
        if better is not one:
            level[i] = offset
            for part, new in zip(found, better, strict=True):
                part[i] = new
    return found, level


def _moments(problems: Sequence[Problem], width: int) -> tuple[np.ndarray, np.ndarray]:
    summary = LagSums(*map(np.array, zip(*(problem.summary for problem in problems), strict=True)))
    return window_moments(window_sums(summary, width))


def _in_units(found: Realization, units: np.ndarray, shrink: float) -> Realization:
    m = found.H.shape[-2]
    y, u = units[:, :m, None], units[:, None, m:-1]
    return found._replace(
        F=found.F * shrink, B=found.B / u, H=y * found.H, D=y * found.D / u, K=found.K / y.mT,
        Sigma_e=y * found.Sigma_e * y.mT,
    )  # fmt: skip


def _in_form(layout: Layout, found: Realization, level: np.ndarray, units: np.ndarray) -> tuple[np.ndarray, ...]:
    """Theta, K, Sigma_e and the state's covariance in the form's basis."""
    F, B, H, D, K, Sigma_e, *_ = found
    count, m, n = H.shape
    if layout.form.kind == "custom":
        T = np.array([custom_basis(layout, Realization(*one)) for one in zip(*found, strict=True)])
    else:
        T = basis_for(layout.form, F, H)
    inverse = solve(T, np.broadcast_to(np.eye(n), T.shape))
    level = (level * units[:, :m])[..., None]
    theta = np.block([[T @ F @ inverse, T @ B, np.zeros((count, n, 1))], [H @ inverse, D, level]])
    moment = np.eye(theta.shape[-1]) * np.concatenate([np.zeros((count, n)), units[:, m:] ** 2], axis=1)[:, None]
    moment[:, :n, :n] = T @ T.mT
    return with_fixed_entries(layout, theta, moment), T @ K, Sigma_e, moment[:, :n, :n]


def with_fixed_entries(layout: Layout, theta: np.ndarray, moment: np.ndarray) -> np.ndarray:
    """Theta with its fixed entries set. The free ones of each row make up for that, given the regressors' `moment`."""
    slots = layout.theta
    result = np.where(slots.free, theta, slots.fixed)
    lost = (theta - result) @ moment
    for row, free in enumerate(slots.free):
        if free.any() and lost[:, row].any():
            result[:, row, free] += solve(moment[:, free][..., free], lost[:, row, free, None])[..., 0]
    return result


def _within(layout: Layout, theta: np.ndarray, radius: float) -> np.ndarray:
    """The free entries of F shrunk until its poles lie within `radius`, if that can put them there."""
    n = layout.form.order
    for step in range(12):
        outside = np.abs(np.linalg.eigvals(finite_or_identity(theta[:, :n, :n]))).max(-1) > radius
        theta[outside, :n, :n] *= np.where(layout.theta.free[:n, :n], 1 - 2.0 ** (step - 11), 1)
    return theta
