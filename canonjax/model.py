"""The linear Gaussian state-space model."""

import functools
from collections.abc import Iterable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from canonjax.arrays import Array, as_count, as_float, is_traced, is_transforming
from canonjax.precision import require_float64
from canonjax.step import Step

# The axes of each array: n states, m outputs, r inputs.
AXES = {
    "F": "nn", "H": "mn", "Q": "nn", "R": "mm", "B": "nr", "D": "mr", "S": "nm",
    "x0": "n", "P0": "nn", "P0_diffuse": "nn", "u_offset": "r", "y_offset": "m",
}  # fmt: skip
_WORDS = {"n": "states", "m": "outputs", "r": "inputs"}
_ROUNDING = 1e-9


def _on_device(name: str) -> Any:
    return functools.cached_property(lambda model: model._placed[name])


@jax.tree_util.register_pytree_with_keys_class
class Model:
    """A linear Gaussian state-space model. It is immutable, and a pytree.

        x[k+1] = F x[k] + B (u[k] - u_offset) + w[k]              cov([w; v]) = [[Q, S], [S', R]]
        y[k]   = H x[k] + D (u[k] - u_offset) + v[k] + y_offset   x[0] ~ N(x0, P0)

    Anything left out is zero, except `P0`: None starts the filter in its steady state. `P0_diffuse` is added to P0
    for inference, and left out of simulations. `dt` is the sampling time. Input j acts `delay[j]` samples late, and
    rests at its offset before the record begins. Leading axes on the arrays make a batch of models.
    """

    F: Array = _on_device("F")
    H: Array = _on_device("H")
    Q: Array = _on_device("Q")
    R: Array = _on_device("R")
    B: Array = _on_device("B")
    D: Array = _on_device("D")
    S: Array = _on_device("S")
    x0: Array = _on_device("x0")
    P0: Array | None = _on_device("P0")
    P0_diffuse: Array = _on_device("P0_diffuse")
    u_offset: Array = _on_device("u_offset")
    y_offset: Array = _on_device("y_offset")
    dt: float | None
    _delay: tuple[int, ...]
    _own: dict[str, Any] | None = None

    def __init__(
        self, F: Any, H: Any, Q: Any, R: Any, B: Any = None, D: Any = None, S: Any = None, x0: Any = None,
        P0: Any = None, P0_diffuse: Any = None, u_offset: Any = None, y_offset: Any = None,
        dt: float | None = None, delay: Any = None,
    ) -> None:  # fmt: skip
        require_float64()
        given = zip(AXES, (F, H, Q, R, B, D, S, x0, P0, P0_diffuse, u_offset, y_offset), strict=True)
        arrays = _shaped({name: as_float(name, value) for name, value in given if value is not None})
        if is_transforming():  # what is made from a model inside jit should be traced too
            arrays["F"] = jax.device_put(arrays["F"])
        if dt is not None and not (np.ndim(dt) == 0 and 0 < as_float("dt", dt) < np.inf):
            raise ValueError(f"dt must be a positive number, found {dt!r}")
        self.__dict__.update(
            _own=arrays,
            dt=dt if dt is None or isinstance(dt, Step) else float(dt),
            _delay=as_delay(delay, arrays["B"].shape[-1]),
        )

    @classmethod
    def unchecked(cls, dt: float | None = None, delay: Iterable[int] = (), **arrays: Any) -> Self:
        """A model from all its arrays, taken as they are: for results, which may hold NaN."""
        model = object.__new__(cls)
        model.__dict__.update(arrays, dt=dt, _delay=tuple(int(lag) for lag in delay))
        return model

    @classmethod
    def owning(cls, dt: float | None, delay: Iterable[int], **arrays: np.ndarray) -> Self:
        """As `unchecked`, but from copies that read back as JAX arrays, like a checked model's."""
        return cls.unchecked(dt, delay, _own={"P0": None} | {name: array.copy() for name, array in arrays.items()})

    @property
    def order(self) -> int:
        return self._shape("F")[-1]

    @property
    def n_outputs(self) -> int:
        return self._shape("H")[-2]

    @property
    def n_inputs(self) -> int:
        return self._shape("B")[-1]

    @property
    def delay(self) -> np.ndarray:
        return np.array(self._delay, dtype=int)

    @functools.cached_property
    def _placed(self) -> dict[str, Any]:
        """The arrays become JAX's when one is first read, as that takes longer than filtering a short record."""
        known = {name: array for name, array in self.held().items() if not is_traced(array)}
        with jax.core.eval_context(), jax.enable_x64(True):
            return self.held() | jax.device_put(known)

    def _shape(self, name: str) -> tuple[int, ...]:
        return (self._own or vars(self))[name].shape

    def arrays(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in AXES}

    def held(self) -> dict[str, Any]:
        """The arrays as they are kept, which may be NumPy's. For the package's own use: never write to them."""
        return self._own or {name: vars(self)[name] for name in AXES}

    def stamp(self) -> list[bytes]:
        """It changes if the numbers do, which only a write into a result's NumPy arrays can bring about."""
        return [] if self._own else [a.tobytes() for a in vars(self).values() if isinstance(a, np.ndarray)]

    def replace(self, **changes: Any) -> Self:
        """A checked copy with some arguments changed."""
        arguments: dict[str, Any] = self.held() | {"dt": self.dt, "delay": self._delay}
        if not self.n_inputs:
            arguments |= dict.fromkeys(("B", "D", "u_offset", "delay"))
        return type(self)(**(arguments | changes))

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"a Model is immutable: use model.replace({name}=...)")

    def __repr__(self) -> str:
        shown = {name: value for name, value in self.arrays().items() if value is not None}
        if not is_traced(self):
            known = {name: np.asarray(value) for name, value in shown.items()}
            shown = {name: value for name, value in known.items() if name in "FHQR" or value.any()}
        shown |= {"dt": self.dt} if self.dt else {}
        shown |= {"delay": self._delay} if any(self._delay) else {}
        lines = (f"  {name}=" + str(value).replace("\n", "\n" + " " * (len(name) + 3)) for name, value in shown.items())
        return "Model(\n" + ",\n".join(lines) + "\n)"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        leaves = [(jax.tree_util.GetAttrKey(name), value) for name, value in self.arrays().items()]
        return leaves, (self.dt, self._delay)

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], leaves: Iterable[Any]) -> Self:
        return cls.unchecked(*static, **dict(zip(AXES, leaves, strict=True)))


def require_one_model(model: Any, name: str = "model") -> None:
    """Refuse anything but a single, unbatched Model."""
    require_float64()
    if not isinstance(model, Model):
        hint = ": pass its .model" if hasattr(model, "model") else ""
        raise ValueError(f"{name} must be a canonjax.Model, found {type(model).__name__}{hint}")
    if len(model._shape("F")) != 2:
        raise ValueError(f"{name} is a batch of shape {model.F.shape[:-2]}, expected one model: use jax.vmap")


def as_delay(delay: Any, inputs: int) -> tuple[int, ...]:
    if delay is None:
        return (0,) * inputs
    lags = [as_count("delay", lag, least=0) for lag in np.ravel(delay).tolist()]
    if np.ndim(delay) == 0 and (inputs or not lags[0]):
        lags *= inputs
    if len(lags) != inputs:
        raise ValueError(f"delay has {len(lags)} entries, expected one for each of the {inputs} inputs")
    return tuple(lags)


def _shaped(given: dict[str, Array]) -> dict[str, Array]:
    """A checked copy of every array at its full shape, with zeros for those left out."""
    for name in "FHQR":
        if name not in given:
            raise ValueError(f"{name} is None, expected a matrix")
    # A number is a 1 x 1 matrix. A vector is one output's row of H or D, or one column of B or S.
    arrays = {
        name: value.reshape((-1, 1) if name in ("B", "S") else (1, -1)[-len(AXES[name]) :])
        if value.ndim < len(AXES[name])
        else value
        for name, value in given.items()
    }
    sizes = {"n": arrays["F"].shape[-1], "m": arrays["H"].shape[-2]}
    sizes["r"] = next((arrays[name].shape[-1] for name in ("B", "D") if name in arrays), 0)
    if not sizes["n"] or not sizes["m"]:
        raise ValueError(f"a model needs a state and an output; F has shape {given['F'].shape}, H {given['H'].shape}")
    shapes = _shapes(**sizes)
    for name, value in arrays.items():
        found = value.shape[-len(AXES[name]) :]
        if found != shapes[name]:
            flipped = found[::-1] == shapes[name] or (name in ("H", "B") and sizes["n"] in found)
            raise ValueError(
                f"{name} has shape {given[name].shape}, expected {shapes[name]}: "
                + " by ".join(_WORDS[axis] for axis in AXES[name])
                + (". Is it transposed?" if flipped else "")
            )
    leading = {name: value.shape[: -len(AXES[name])] for name, value in arrays.items()}
    if len(set(leading.values()) - {()}) > 1:
        raise ValueError(f"the arrays' leading axes differ: { {k: v for k, v in leading.items() if v} }")
    batch = max(leading.values())
    arrays = {name: _copied(value, batch + shapes[name]) for name, value in arrays.items()}
    _check_values(arrays)
    return {name: np.zeros(batch + shape) for name, shape in shapes.items()} | {"P0": None} | arrays


@functools.lru_cache
def _shapes(**sizes: int) -> dict[str, tuple[int, ...]]:
    return {name: tuple(sizes[axis] for axis in axes) for name, axes in AXES.items()}


def _copied(array: Array, shape: tuple[int, ...]) -> Array:
    if is_traced(array):
        return jnp.broadcast_to(array, shape)
    return (array if array.shape == shape else np.broadcast_to(array, shape)).copy()


def _check_values(arrays: dict[str, Array]) -> None:
    known = {name: value for name, value in arrays.items() if not is_traced(value)}
    for name, value in known.items():
        if np.count_nonzero(np.isfinite(value)) < value.size:
            at = np.argwhere(~np.isfinite(value))[0]
            raise ValueError(f"{name}{at.tolist()} is {value[tuple(at)]}, expected a finite number")
    for name in ("Q", "R", "P0", "P0_diffuse"):
        if name in known:
            check_covariance(name, known[name])
    if known.keys() >= {"Q", "R", "S"} and known["S"].any():
        joint = np.block([[known["Q"], known["S"]], [known["S"].mT, known["R"]]])
        check_covariance("S is too large for Q and R: [[Q, S], [S', R]]", joint)


def check_covariance(name: str, matrix: np.ndarray) -> None:
    """Symmetric and positive semidefinite up to rounding, whatever the units of each channel."""
    if _is_plainly_positive(matrix) or not matrix.any():
        return
    variances = np.abs(np.diagonal(matrix, axis1=-2, axis2=-1))
    scale = np.sqrt(np.maximum(variances, 1e-6 * variances.max(-1, keepdims=True)) + 1e-300)
    scaled = matrix / scale[..., :, None] / scale[..., None, :]
    if np.abs(scaled - scaled.mT).max() > 1e2 * _ROUNDING:
        gap = np.abs(matrix - matrix.mT).max()
        raise ValueError(f"{name} is not symmetric: it differs from its transpose by {gap:.3g}")
    if np.linalg.eigvalsh(scaled).min() < -_ROUNDING:
        lowest = np.linalg.eigvalsh(matrix).min()
        raise ValueError(f"{name} is not positive semidefinite: it has the eigenvalue {lowest:.3g}")


def _is_plainly_positive(matrix: np.ndarray) -> bool:
    """The usual case, and a quick one."""
    try:
        np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        return False
    return not np.count_nonzero(matrix != matrix.mT)
