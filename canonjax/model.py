"""The linear Gaussian state-space model."""

from collections.abc import Iterable
from typing import Any, Self

import jax
import numpy as np

from canonjax.arrays import Array, as_count, as_float, is_traced, namespace
from canonjax.precision import require_float64

# The axes of each array: n states, m outputs, r inputs.
AXES = {
    "F": "nn", "H": "mn", "Q": "nn", "R": "mm", "B": "nr", "D": "mr", "S": "nm",
    "x0": "n", "P0": "nn", "P0_diffuse": "nn", "u_offset": "r", "y_offset": "m",
}  # fmt: skip
_WORDS = {"n": "states", "m": "outputs", "r": "inputs"}
_ROUNDING = 1e-9


@jax.tree_util.register_pytree_with_keys_class
class Model:
    """A linear Gaussian state-space model. It is immutable, and a pytree.

        x[k+1] = F x[k] + B (u[k] - u_offset) + w[k]              cov([w; v]) = [[Q, S], [S', R]]
        y[k]   = H x[k] + D (u[k] - u_offset) + v[k] + y_offset   x[0] ~ N(x0, P0)

    Anything left out is zero, except `P0`: None starts the filter in its steady state. `P0_diffuse` is added to P0
    for inference, and left out of simulations. `dt` is the sampling time. Input j acts `delay[j]` samples late, and
    rests at its offset before the record begins. Leading axes on the arrays make a batch of models.
    """

    F: Array
    H: Array
    Q: Array
    R: Array
    B: Array
    D: Array
    S: Array
    x0: Array
    P0: Array | None
    P0_diffuse: Array
    u_offset: Array
    y_offset: Array
    dt: float | None
    _delay: tuple[int, ...]

    def __init__(
        self, F: Any, H: Any, Q: Any, R: Any, B: Any = None, D: Any = None, S: Any = None, x0: Any = None,
        P0: Any = None, P0_diffuse: Any = None, u_offset: Any = None, y_offset: Any = None,
        dt: float | None = None, delay: Any = None,
    ) -> None:  # fmt: skip
        require_float64()
        given = zip(AXES, (F, H, Q, R, B, D, S, x0, P0, P0_diffuse, u_offset, y_offset), strict=True)
        arrays = _shaped({name: as_float(name, value) for name, value in given if value is not None})
        _check_values(arrays)
        if dt is not None and not (np.ndim(dt) == 0 and 0 < as_float("dt", dt) < np.inf):
            raise ValueError(f"dt must be a positive number, found {dt!r}")
        self.__dict__.update(
            {"P0": None} | jax.device_put(arrays),
            dt=None if dt is None else float(dt),
            _delay=as_delay(delay, arrays["B"].shape[-1]),
        )

    @classmethod
    def unchecked(cls, dt: float | None = None, delay: Iterable[int] = (), **arrays: Any) -> Self:
        """A model from all its arrays, taken as they are: for results, which may hold NaN."""
        model = object.__new__(cls)
        model.__dict__.update(arrays, dt=dt, _delay=tuple(int(lag) for lag in delay))
        return model

    @property
    def order(self) -> int:
        return self.F.shape[-1]

    @property
    def n_outputs(self) -> int:
        return self.H.shape[-2]

    @property
    def n_inputs(self) -> int:
        return self.B.shape[-1]

    @property
    def delay(self) -> np.ndarray:
        return np.array(self._delay, dtype=int)

    def arrays(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in AXES}

    def replace(self, **changes: Any) -> Self:
        """A checked copy with some arguments changed."""
        arguments: dict[str, Any] = self.arrays() | {"dt": self.dt, "delay": self._delay}
        if not self.n_inputs:
            arguments |= dict.fromkeys(("B", "D", "u_offset", "delay"))
        return type(self)(**(arguments | changes))

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"a Model is immutable: use model.replace({name}=...)")

    def __repr__(self) -> str:
        shown = {name: value for name, value in self.arrays().items() if value is not None}
        if not is_traced(self):
            shown = {name: np.asarray(value) for name, value in shown.items() if name in "FHQR" or np.any(value)}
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
    if model.F.ndim != 2:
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
    """Every array at its full shape, with zeros for those left out."""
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
    shapes = {name: tuple(sizes[axis] for axis in axes) for name, axes in AXES.items()}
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
    full = {name: np.zeros(shape) for name, shape in shapes.items() if name != "P0"} | arrays
    return {name: namespace(a).array(namespace(a).broadcast_to(a, batch + shapes[name])) for name, a in full.items()}


def _check_values(arrays: dict[str, Array]) -> None:
    known = {name: value for name, value in arrays.items() if not is_traced(value)}
    for name, value in known.items():
        if not np.isfinite(value).all():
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
    if not matrix.any():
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
