"""Conversion of the user's numbers to float64 arrays."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import find_top_trace

# A NumPy array, a JAX array or a tracer: much of the package is written for all three.
Array = Any

with jax.core.eval_context():
    _PLAIN = find_top_trace(())


def is_traced(*trees: Any) -> bool:
    """Whether any leaf is abstract, as under the user's jit, vmap or grad. Values cannot be checked then."""
    for tree in trees:
        if type(tree) is not np.ndarray:  # the usual case, and a quick one
            for leaf in jax.tree_util.tree_leaves(tree):
                if isinstance(leaf, jax.core.Tracer):
                    return True
    return False


def is_transforming() -> bool:
    """Whether this call is made inside the user's jit, vmap or grad, whatever its arguments."""
    return find_top_trace(()) is not _PLAIN


def namespace(*trees: Any) -> Any:
    """jax.numpy under a trace, else NumPy, which compiles nothing."""
    return jnp if is_traced(*trees) else np


def as_float(name: str, value: Any) -> Array:
    """A float64 NumPy array, or a tracer where the value is traced. Masked entries become NaN."""
    if type(value) is np.ndarray and value.dtype == np.float64:  # the usual case, and a quick one
        return value
    if isinstance(value, jax.core.Tracer):
        return jnp.asarray(value, dtype=float)
    try:
        array = np.asanyarray(value)
        if array.dtype.kind in "cmM":
            raise TypeError(f"its type is {array.dtype}")
        return np.asarray(np.ma.filled(array.astype(float, copy=False), np.nan))
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(value, dtype=float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of real numbers: {error}") from None


def as_count(name: str, value: Any, least: int = 1) -> int:
    """A whole number that is at least `least`."""
    number = np.asarray(value)
    if number.ndim or number.dtype.kind not in "iuf" or not (least <= number < np.inf and number % 1 == 0):
        raise ValueError(f"{name} must be a whole number of at least {least}, found {value!r}")
    return int(number)


def as_fraction(name: str, value: Any) -> float:
    if np.ndim(value) or not 0 < as_float(name, value) < 1:
        raise ValueError(f"{name} must be a number between 0 and 1, found {value!r}")
    return float(value)


def as_choice(name: str, value: Any, choices: Any) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; found {value!r}")
    return value


def shareable(*shape: int) -> np.ndarray:
    """An empty array that JAX can take without a copy, since it is aligned to 64 bytes."""
    memory = np.empty(math.prod(shape) + 8)
    return memory[-memory.ctypes.data % 64 // 8 :][: math.prod(shape)].reshape(shape)
