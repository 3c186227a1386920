"""Makes code that JAX cannot differentiate well usable under grad."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from canonjax.arrays import Array


def with_derivatives_of(plain: Callable, quick: Callable) -> Callable:
    """`quick`, differentiated as `plain`, which gives the same values."""

    def tangents_of(primals: tuple, tangents: tuple) -> Any:
        leaves, tree = jax.tree.flatten(primals)
        changes = {i: leaf for i, leaf in enumerate(jax.tree.leaves(tangents)) if not isinstance(leaf, SymbolicZero)}

        def varied(own: dict[int, Array]) -> Any:
            return plain(*jax.tree.unflatten(tree, [own.get(i, leaf) for i, leaf in enumerate(leaves)]))

        return jax.jvp(varied, ({i: leaves[i] for i in changes},), (changes,))

    function = jax.custom_jvp(lambda *arguments: quick(*arguments))
    function.defjvp(tangents_of, symbolic_zeros=True)
    return function


def with_gradient(scalar: Callable, value_and_gradient: Callable) -> Callable:
    """`scalar`, differentiated by this gradient in its leading arguments. The others must be whole numbers."""

    def tangent_of(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
        value, gradient = value_and_gradient(*primals)
        pairs = zip(jax.tree.leaves(gradient), jax.tree.leaves(tangents[: len(gradient)]), strict=True)
        return value, sum(jnp.vdot(slope, change) for slope, change in pairs if not isinstance(change, SymbolicZero))

    function = jax.custom_jvp(lambda *arguments: scalar(*arguments))
    function.defjvp(tangent_of, symbolic_zeros=True)
    return function
