"""`batch_last` against JAX's own vmap."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

from canonjax.batch_last import batch_last
from canonjax.linalg import invert_positive, powers, solve, stein


def halved_until_small(a, b):
    return lax.while_loop(lambda now: jnp.abs(now[1]).max() > 0.01, lambda now: (now[0] + 1, now[1] @ b / 9), (0, a))


def swapped_along_a_scan(a, b):
    """What begins as shared comes to differ only at a later step."""
    return lax.scan(lambda now, row: ((now[1], now[2], row), now[0]), (b[0],) * 3, a, reverse=True)


FUNCTIONS = {
    "products": lambda a, b: (a @ b, a[0] @ b, a[0] @ b[0], jnp.tensordot(a, b, ((0, 1), (1, 0))), a[:, :0] @ b[:0]),
    "stacked products": lambda a, b: jnp.stack([a, b]) @ jnp.stack([b, a]),
    "rearranging": lambda a, b: (jnp.block([[a.T, b], [b[::-1], a]]).reshape(4, 9), jnp.pad(a, 1).at[0, 1:4].add(b[0])),
    "indexing": lambda a, b: (a.diagonal(), a[np.array([2, 0])], a[:, np.array([[1, 0]])], b[a[0].argmax()]),
    "branches": lambda a, b: lax.cond(a[0, 0] > 0, lambda: jnp.sin(a), lambda: jnp.where(a > b, 1.0, b)),
    "loops": lambda a, b: (halved_until_small(a, b), swapped_along_a_scan(a, b), powers(a, 4, b)),
    "solvers": lambda a, b: (solve(a, b), stein(a / 4, b), invert_positive(jnp.kron(a @ a.T, b @ b.T) + jnp.eye(9))),
}


@pytest.mark.parametrize("axes", [(0, 0), (0, None)])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_it_gives_what_vmap_does(name, axes):
    a, b = np.random.default_rng(0).standard_normal((2, 5, 3, 3))
    function, b = FUNCTIONS[name], b[0] if axes[1] is None else b
    found, expected = (jax.jit(jax.vmap(own, axes))(a, b) for own in (batch_last(function), function))
    chex.assert_trees_all_equal_shapes(found, expected)
    chex.assert_trees_all_close(found, expected, rtol=1e-11, atol=1e-13)


@settings(max_examples=8)
@given(st.integers(1, 7), st.integers(1, 60), st.integers(1, 7), st.integers(1, 17))
def test_a_product_of_any_size_is_numpys(rows, terms, columns, lanes):
    rng = np.random.default_rng(terms)
    a, b = rng.standard_normal((lanes, rows, terms)), rng.standard_normal((lanes, terms, columns))
    np.testing.assert_allclose(jax.vmap(batch_last(lambda a, b: a @ b))(a, b), a @ b, atol=1e-12)
