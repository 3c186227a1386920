"""Long simulations on a CPU, a piece at a time: the same numbers, without temporaries as long as the record.

Fresh memory costs more than the arithmetic, so only the result takes any. Nothing here can be traced.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from canonjax.arrays import Array
from canonjax.compiling import compiled, small_jit
from canonjax.kalman.kernel import row
from canonjax.kalman.roots import root
from canonjax.kalman.system import System
from canonjax.linalg import mm, mv

_FEWEST = 1 << 16  # draws in a run that goes in pieces
_PIECE = 1 << 18  # draws in one call
_BLOCK = 2048  # samples worked on at once, which stay in the cache


def draws_shape(sources: int, steps: int) -> tuple[int, int]:
    """Of a run's draws. XLA is fastest with an even number of long rows. The last column is for the first state."""
    return sources + sources % 2, 16 * (steps // 16 + 1)


def suits_pieces(keys: Array, sources: int, steps: int) -> bool:
    """Whether a run is long, and each draw depends only on its position, as with JAX's default generator."""
    is_default = jax.random.key_impl(keys) == "threefry2x32" and jax.threefry_partitionable.value
    return is_default and _FEWEST <= math.prod(draws_shape(sources, steps)) < 1 << 32


def fill_runs(
    system: System, y_offset: Array, keys: Array, inputs: np.ndarray, y: np.ndarray, x: np.ndarray | None = None
) -> None:
    """Write a run into each row of y, and of x if that is given."""
    sources, steps = len(system.noise), y.shape[1]
    block = min(_BLOCK, 16 * max(_PIECE // (16 * sources), 1))
    size = block * math.ceil(steps / block / math.ceil(steps * sources / _PIECE))
    rows = draws_shape(sources, steps)[1] * np.arange(sources + 1, dtype=np.uint32)
    for run, key in enumerate(np.asarray(jax.random.key_data(keys))[: len(y)]):
        state, noise = _begin(system, key, rows[1:] - 1)
        for first in range(0, steps, size):
            u = inputs[run % len(inputs), first : first + size]
            u = u if len(u) == size else np.concatenate([u, np.zeros((size - len(u), u.shape[1]))])
            blocks = u.reshape(size // block, block, u.shape[1])
            state, found = _piece(system.theta, noise, y_offset, key, rows[:-1] + first, state, blocks, x is not None)
            for whole, part in zip((y, x), found, strict=True):
                if whole is not None:
                    whole[run, first : first + size] = np.asarray(part).reshape(size, -1)[: steps - first]


def normals_at(key_data: Array, positions: Array) -> Array:
    """jax.random.normal(key, shape, float32).ravel()[positions] as float64, without drawing the rest."""
    from jax.extend.random import threefry2x32_p

    high, low = threefry2x32_p.bind(*key_data, jnp.zeros_like(positions), positions)
    uniform = ((high ^ low) >> 9).astype(jnp.float32) * np.float32(2**-22) + np.float32(2**-24 - 1)
    return (np.float32(np.sqrt(2)) * lax.erf_inv(uniform)).astype(float)


@small_jit
def _begin(system: System, key_data: Array, positions: Array) -> tuple[Array, Array]:
    """The first state, and a root of the noise's covariance."""
    return system.x0 + mv(root(system.P0), normals_at(key_data, positions[: system.order])), root(system.noise)


@compiled(static_argnums=7)
def _piece(
    theta: Array, noise: Array, y_offset: Array, key_data: Array, rows: Array, state: Array, u: Array, states: bool
) -> tuple:
    """The state after these blocks of inputs, their y and, with `states`, their x. `rows` locates the first draws."""
    n, columns = len(state), jnp.arange(u.shape[0] * u.shape[1], dtype=np.uint32).reshape(u.shape[:2])

    def block(first: Array, part: tuple[Array, Array]) -> tuple:
        pushes = (noise @ normals_at(key_data, rows[:, None] + part[0]) + mm(theta[:, n:], part[1].T)).T
        x = _recur_in_place(theta[:n, :n], jnp.concatenate([first[None], pushes[:, :n]]))
        return x[-1], (x[:-1] @ theta[n:, :n].T + pushes[:, n:] + y_offset, x[:-1] if states else None)

    return lax.scan(block, state, (columns, u))


def _recur_in_place(A: Array, rows: Array) -> Array:
    """rows[k + 1] += A rows[k], in turn. Nearly twice as quick as a scan, but very slow to differentiate."""

    def step(k: Array, rows: Array) -> Array:
        x, push = row(rows, k), row(rows, k + 1)
        return lax.dynamic_update_index_in_dim(rows, mv(A, x) + push, k + 1, 0, allow_negative_indices=False)

    return lax.fori_loop(0, len(rows) - 1, step, rows)
