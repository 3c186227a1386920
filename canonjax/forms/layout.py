"""A form bound to a problem's sizes: the map from free parameters to a system.

There are two vectors of parameters. The *values* are what users see: entries of the matrices, or physical
quantities. The *coordinates* are what the optimizers move: covariances appear there as square factors, so that every
point is a valid model and a singular Q or R is an ordinary one.
"""

import functools
from dataclasses import dataclass
from functools import cached_property

import jax.numpy as jnp
import numpy as np

from canonjax.arrays import Array, as_choice, namespace
from canonjax.forms.form import Form, require_form
from canonjax.forms.slots import Slots, all_free, covariance_entries, named
from canonjax.kalman.system import System
from canonjax.linalg import invert_positive, mm, powers, ridged, stein, symmetric
from canonjax.model import Model

STARTS = ("steady", "stationary", "diffuse", "estimated")
DIFFUSE_WIDTH = 1e4
_MANY_OUTPUTS = 10
_DEEPEST_FALL = 100  # of a positive parameter's logarithm from its first guess


@dataclass(frozen=True)
class Layout:
    """Systems made here have one more input than the user's: the constant 1, whose column of D is `y_offset`.

    Both vectors run through theta (a physical form's own parameters first), the noise, x0 and P0.
    """

    form: Form
    outputs: int
    inputs: int
    offset: bool
    start: str
    drift: bool = False  # whether a shift of the inputs' offset comes first among the parameters

    @cached_property
    def own(self) -> dict[str, float]:
        """The parameters that are no entries of a matrix, and their first guesses."""
        return {f"u_offset[{j}]": 0.0 for j in range(self.inputs * self.drift)} | dict(self.form.initial)

    @cached_property
    def theta(self) -> Slots:
        n, m = self.form.order, self.outputs
        level = all_free("y_offset", m) if self.offset else np.full(m, 0.0, dtype=object)
        constant = np.concatenate([np.full(n, 0.0, dtype=object), level])[:, None]
        if self.form.function:
            return Slots.of(np.hstack([np.full((n + m, n + self.inputs), 0.0, dtype=object), constant]))
        F, B, H, D = (named(name, self.form.entries(name, m, self.inputs)) for name in "FBHD")
        entries = np.hstack([np.block([[F, B], [H, D]]), constant])
        # Matrix by matrix reads better than row by row.
        order = Slots.of(np.concatenate([part.ravel() for part in (F, H, B, D, level)])).names
        slots = Slots.of(entries)
        places = {name: i for i, name in enumerate(order)}
        return Slots(slots.fixed, np.array([*map(places.get, slots.names), -1])[slots.index], order)

    @cached_property
    def noise(self) -> Slots:
        """The values of the noise: its covariance, or [K; Sigma_e] in the innovations form."""
        n, m = self.form.order, self.outputs
        if self.form.function:
            return Slots.of(np.full((n + m, n + m), 0.0, dtype=object))
        if self.is_innovations:
            return Slots.of(np.vstack([all_free("K", n, m), all_free("Sigma_e", m, m, symmetric=True)]))
        return Slots.of(covariance_entries(self.form, m))

    @cached_property
    def factor(self) -> Slots:
        """The coordinates of the noise: a square factor, or [K; a triangular factor of Sigma_e]."""
        free = self.noise.free
        if self.is_innovations:
            free = np.vstack([free[: self.form.order], np.tri(self.outputs, dtype=bool)])
        entries = np.where(free, all_free("L", *free.shape), 0.0)
        if not self.is_innovations:
            variances = np.flatnonzero(np.diagonal(free))
            entries[variances, variances] = [self.noise.names[i] for i in self.noise.index[variances, variances]]
        return Slots.of(entries)

    @property
    def is_innovations(self) -> bool:
        return self.form.noise == "innovations"

    @cached_property
    def is_wide(self) -> bool:
        """Whether the outputs are many, and each has a noise of its own: see `kalman.wide`."""
        n, m = self.form.order, self.outputs
        if self.is_innovations or m < max(2 * n, _MANY_OUTPUTS):
            return False
        return np.array_equal((self.noise.free | (self.noise.fixed != 0))[n:], np.eye(m, n + m, n))

    @property
    def offset_places(self) -> np.ndarray:
        """Of the outputs' offset, if there is one. They are the same among the values and the coordinates."""
        return len(self.own) + self.theta.count + np.arange(-self.outputs, 0)

    @cached_property
    def absorbing(self) -> np.ndarray:
        """As columns, the states that F's fixed entries keep as they are, if a diffuse start lets them be an offset."""
        n = self.form.order
        if self.form.function or not self.offset or self.start != "diffuse":
            return np.zeros((n, 0))
        unfixed = np.diag(self.theta.free[:n, :n].any(0))
        _, sizes, directions = np.linalg.svd(np.vstack([np.eye(n) - self.theta.fixed[:n, :n], unfixed]))
        return directions[sizes < 1e-13].T

    @cached_property
    def first_state(self) -> Slots:
        """The values of [x0; P0], where they are estimated."""
        n = self.form.order
        entries = np.vstack([all_free("x0", n), all_free("P0", n, n, symmetric=True)])
        return Slots.of(entries if self.start == "estimated" else np.full_like(entries, 0.0))

    @cached_property
    def names(self) -> tuple[str, ...]:
        """Of the values."""
        names = (*self.own, *self.theta.names, *self.noise.names, *self.first_state.names)
        if len(set(names)) < len(names):
            twice = next(name for name in names if names.count(name) > 1)
            raise ValueError(f"the name {twice!r} ties a covariance to a coefficient: use forms.physical for that")
        return names

    @property
    def size(self) -> int:
        """How many coordinates there are."""
        n = self.form.order
        return len(self.own) + self.theta.count + self.factor.count + (n + n * n) * (self.start == "estimated")

    def system_of_values(self, values: Array, variances: Array) -> System:
        """`variances` are the outputs' sample variances, which scale the diffuse start."""
        own, theta, noise, first = self._split(values, self.noise)
        covariance, first = self.noise.fill(noise), self.first_state.fill(first)
        if self.is_innovations:
            columns = self._innovation_columns(covariance)
            covariance = mm(columns, covariance[self.form.order :], columns.T)
        return self._assemble(own, theta, covariance, first[0], first[1:], variances)

    def system(self, coordinates: Array, variances: Array) -> System:
        own, theta, _, first = self._split(coordinates, self.factor)
        n, (root, first_root) = self.form.order, self.roots(coordinates)
        covariance = self._squared(root) + (0.0 if self.is_innovations else self.noise.fixed)
        x0 = first[:n] if self.start == "estimated" else jnp.zeros(n)
        return self._assemble(self._natural(own), theta, covariance, x0, mm(first_root, first_root.T), variances)

    def roots(self, coordinates: Array) -> tuple[Array, Array]:
        """Factors of the free parts of the noise's covariance and of P0."""
        n, (*_, factor, first) = self.form.order, self._split(coordinates, self.factor)
        root = self.factor.fill(factor)
        if self.is_innovations:
            root = mm(self._innovation_columns(root), root[n:])
        return root, first[n:].reshape(n, n) if self.start == "estimated" else jnp.zeros((n, n))

    def values(self, coordinates: Array, y_mean: Array) -> Array:
        """The values at these coordinates, for data from which `y_mean` was taken. Over any leading axes."""
        xp, n = namespace(coordinates, y_mean), self.form.order
        own, theta, factor, first = self._split(coordinates, self.factor)
        root = self.factor.fill(factor)
        noise = root @ root.mT
        if self.is_innovations:
            noise = xp.concatenate([root[..., :n, :], noise[..., n:, n:]], axis=-2)
        if self.start == "estimated":
            root = first[..., n:].reshape(*first.shape[:-1], n, n)
            first = self.first_state.read(xp.concatenate([first[..., None, :n], root @ root.mT], axis=-2))
        return self.uncentred(xp.concatenate([self._natural(own), theta, self.noise.read(noise), first], -1), y_mean)

    def uncentred(self, values: Array, y_mean: Array) -> Array:
        """The values with `y_mean` added to the outputs' offset."""
        if not self.offset:
            return values
        return values + y_mean @ np.eye(self.outputs, values.shape[-1], self.offset_places[0])

    def values_of(self, system: System) -> Array:
        """The values nearest to a system's, over any leading axes. A physical form's own are its first guesses."""
        xp, n, noise = namespace(system), self.form.order, system.noise
        if self.is_innovations:
            K = xp.linalg.solve(noise[..., n:, n:], noise[..., n:, :n]).mT
            noise = xp.concatenate([K, noise[..., n:, n:]], axis=-2)
        guesses = xp.zeros((*noise.shape[:-2], 1)) + np.array(list(self.own.values()))
        parts = [guesses, self.theta.read(system.theta), self.noise.read(noise)]
        if self.start == "estimated":
            parts.append(self.first_state.read(xp.concatenate([system.x0[..., None, :], system.P0], axis=-2)))
        return xp.concatenate(parts, axis=-1)

    def values_of_model(self, model: Model) -> np.ndarray:
        """The same for one model of NumPy arrays, which is in the form's basis."""
        system, level = System.of(model), np.concatenate([np.zeros(model.order), model.y_offset])
        return self.values_of(system._replace(theta=np.column_stack([system.theta, level])))

    def coordinates(self, values: Array) -> Array:
        """The inverse of `values`, for centred data."""
        xp, n = namespace(values), self.form.order
        own, theta, noise, first = self._split(values, self.noise)
        own = xp.where(self.is_logarithm, xp.log(xp.where(self.is_logarithm, own, 1.0)), own)
        covariance = self.noise.fill(noise) * self.noise.free
        if self.is_innovations:
            root = xp.concatenate([covariance[..., :n, :], _lower_root(covariance[..., n:, :])], axis=-2)
        else:
            root = _lower_root(covariance)
        if self.start == "estimated":
            first = self.first_state.fill(first)
            first = xp.concatenate([first[..., :1, :], _lower_root(first[..., 1:, :])], axis=-2)
            first = first.reshape(*first.shape[:-2], n + n * n)
        return xp.concatenate([own, theta, self.factor.read(root), first], axis=-1)

    @cached_property
    def prior(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The places among the values, the means and the standard deviations of the Gaussian priors."""
        places = [self.names.index(as_choice("a prior's name", name, self.names)) for name, *_ in self.form.prior]
        means, spreads = np.array([belief for _, *belief in self.form.prior]).reshape(-1, 2).T
        return np.array(places, dtype=int), means, spreads

    def _split(self, vector: Array, noise: Slots) -> list[Array]:
        edges = np.cumsum([0, len(self.own), self.theta.count, noise.count]).tolist()
        return [vector[..., first:last] for first, last in zip(edges, [*edges[1:], None], strict=True)]

    @property
    def is_logarithm(self) -> np.ndarray:
        """For the coordinates of `own`."""
        return np.array([name in self.form.positive for name in self.own], dtype=bool)

    def _natural(self, own: Array) -> Array:
        if not self.form.positive:
            return own
        # No step may end where the slopes underflow, as it could never return.
        xp, logarithms = namespace(own), own * self.is_logarithm
        least = np.log(np.where(self.is_logarithm, list(self.own.values()), 1.0)) - _DEEPEST_FALL
        return xp.where(self.is_logarithm, xp.exp(xp.where(logarithms > least, logarithms, np.nan)), own)

    def _squared(self, root: Array) -> Array:
        if not self.is_wide:
            return mm(root, root.T)
        # The slopes of the whole product would cost m³ for each parameter.
        n = self.form.order
        variances = jnp.eye(len(root)) * jnp.pad(root.diagonal()[n:] ** 2, (n, 0))
        return variances.at[:n, :n].set(mm(root[:n, :n], root[:n, :n].T))

    def _innovation_columns(self, stacked: Array) -> Array:
        return jnp.vstack([stacked[: self.form.order], jnp.eye(self.outputs)])

    def _assemble(self, own: Array, free: Array, noise: Array, x0: Array, P0: Array, variances: Array) -> System:
        system, shifts = System(jnp.asarray(self.theta.fill(free)), noise, x0, None, None), self.inputs * self.drift
        if self.form.function:
            given = System.of(self.form.model_at(own[shifts:]))
            system = system._replace(theta=system.theta + jnp.pad(given.theta, ((0, 0), (0, 1))), noise=given.noise)
        if self.drift:
            system = system._replace(
                theta=system.theta.at[:, -1].add(-system.theta[:, -1 - shifts : -1] @ own[:shifts])
            )
        return self.started(system._replace(P0=P0), variances)

    def started(self, system: System, variances: Array) -> System:
        """The system with the first state that `start` gives it."""
        n = self.form.order
        if self.start == "estimated":
            return system
        P0 = symmetric(stein(system.F, system.noise[:n, :n])) if self.start == "stationary" else None
        widening = _diffuse_covariance(system, variances) if self.start == "diffuse" else None
        return system._replace(P0=P0, widening=widening)


@functools.lru_cache(maxsize=256)
def layout_of(form: Form, outputs: int, inputs: int, offset: bool, start: str) -> Layout:
    """The layout, checked. Cached, as building its slots takes longer than a small fit."""
    require_form(form)
    layout = Layout(form, outputs, inputs, bool(offset), as_choice("start", start, STARTS))
    if form.function:
        model = form.model_at(guess for _, guess in form.initial)
        if (model.n_outputs, model.n_inputs) != (outputs, inputs):
            raise ValueError(
                f"the form's model has {model.n_outputs} outputs and {model.n_inputs} inputs, "
                f"but the data have {outputs} and {inputs}"
            )
    _ = layout.names, layout.prior
    return layout


def _diffuse_covariance(system: System, variances: Array) -> Array:
    """Far wider than any first state that the outputs' spread allows, in any basis and any units."""
    n = system.order
    seen = powers(system.F, n, system.H) / jnp.sqrt(variances)[:, None]
    information = jnp.tensordot(seen, seen, ((0, 1), (0, 1)))
    # A state that no output sees would make the inverse infinite.
    return DIFFUSE_WIDTH * symmetric(invert_positive(ridged(information, 1e-13))[0])


def _lower_root(covariance: Array) -> Array:
    """A Cholesky factor that allows singular matrices, and keeps their blocks."""
    xp, columns, rest = namespace(covariance), [], covariance
    for k in range(rest.shape[-1]):
        pivot = rest[..., k, k, None]
        sound = (pivot > 1e-15 * covariance[..., k, k, None]) & (np.arange(rest.shape[-1]) >= k)
        columns.append(xp.where(sound, rest[..., k] / xp.sqrt(xp.where(sound, pivot, 1.0)), 0.0))
        rest = rest - columns[-1][..., :, None] * columns[-1][..., None, :]
    return xp.stack(columns, axis=-1)
