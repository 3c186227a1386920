"""`vmap` with the batch on the last axis, where it fills a CPU's vector registers however small the matrices are.

JAX's own rules move a batch to the front, so the function's jaxpr is evaluated here, one operation at a time. An
operation that has no rule below is left to `jax.vmap`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Literal

from canonjax.arrays import Array

_ENTRYWISE = {
    "abs", "add", "and", "convert_element_type", "div", "eq", "ge", "gt", "is_finite", "le", "log", "lt", "max", "min",
    "mul", "ne", "neg", "not", "or", "select_n", "sqrt", "stop_gradient", "sub",
}  # fmt: skip
_MOST_TERMS = 24  # XLA's code for a longer sum is several times slower


@dataclass
class _Lanes:
    """A value with one more axis than the jaxpr says, the last. Any other value is shared by the batch."""

    array: Array


def batch_last(function: Callable) -> Callable:
    """The same function of arrays, which under `vmap` keeps the batch last. It cannot be differentiated."""
    batchable = jax.custom_batching.custom_vmap(function)

    @functools.partial(jax.jit, static_argnums=(0, 1))  # a loop's batching asks for the same rule several times
    def for_batch(size: int, batched: tuple[bool, ...], arguments: tuple) -> Any:
        leaves, tree = jax.tree.flatten(arguments)
        pairs = list(zip(leaves, batched, strict=True))
        one = jax.tree.unflatten(tree, [jax.ShapeDtypeStruct(leaf.shape[own:], leaf.dtype) for leaf, own in pairs])
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*one)
        batch = _Batch(size)
        found = batch.run(jaxpr, [_Lanes(jnp.moveaxis(leaf, 0, -1)) if own else leaf for leaf, own in pairs])
        results = [jnp.moveaxis(batch.spread(value), -1, 0) for value in found]
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    @batchable.def_vmap
    def rule(size: int, batched: list, *arguments: Any) -> tuple:
        found = for_batch(size, tuple(jax.tree.leaves(batched)), arguments)
        return found, jax.tree.map(lambda _: True, found)

    return batchable


@dataclass
class _Batch:
    size: int

    def spread(self, value: Any) -> Array:
        """Its array with the lanes' axis, whether or not it is shared."""
        if isinstance(value, _Lanes):
            return value.array
        return jnp.broadcast_to(jnp.asarray(value)[..., None], (*jnp.shape(value), self.size))

    def run(self, closed: Any, arguments: Sequence[Any]) -> list[Any]:
        jaxpr = closed.jaxpr
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arguments], strict=True))

        def read(variables: Sequence[Any]) -> list[Any]:
            return [variable.val if isinstance(variable, Literal) else values[variable] for variable in variables]

        for equation in jaxpr.eqns:
            values.update(zip(equation.outvars, self._apply(equation, read(equation.invars)), strict=True))
        return read(jaxpr.outvars)

    def _apply(self, equation: Any, operands: list[Any]) -> list[Any]:
        primitive, params, differ = equation.primitive, equation.params, _differ(operands)

        def bind(*arrays: Array) -> list[Array]:
            found = primitive.bind(*arrays, **primitive.get_bind_params(params))
            return found if primitive.multiple_results else [found]

        if not any(differ):
            return bind(*operands)
        if (found := self._nested(primitive.name, params, operands)) is not None:
            return found
        shape = *equation.outvars[0].aval.shape, self.size
        if primitive.name in _ENTRYWISE:
            return [_Lanes(*bind(*(jnp.broadcast_to(self.spread(operand), shape) for operand in operands)))]
        if (array := self._rearranged(primitive.name, params, operands, shape)) is not None:
            return [_Lanes(array)]
        return list(map(_Lanes, jax.vmap(bind, [-1 if own else None for own in differ], -1)(*_bare(operands))))

    def _rearranged(self, name: str, params: dict, operands: list[Any], shape: tuple[int, ...]) -> Array | None:
        (first, *others), last = operands, len(shape) - 1
        match name:
            case "broadcast_in_dim":
                return lax.broadcast_in_dim(first.array, shape, (*params["broadcast_dimensions"], last))
            case "transpose":
                return lax.transpose(first.array, (*params["permutation"], last))
            case "reshape" | "squeeze" if name == "squeeze" or params["dimensions"] is None:
                return first.array.reshape(shape)
            case "concatenate":
                return lax.concatenate(list(map(self.spread, operands)), params["dimension"])
            case "dynamic_slice" if not any(_differ(others)):
                return lax.dynamic_slice(first.array, [*others, 0 * others[0]], shape, allow_negative_indices=False)
            case "gather" if not any(_differ(others)):
                axes, options = params["dimension_numbers"], {key: params[key] for key in ("mode", "fill_value")}
                axes = axes._replace(offset_dims=(*axes.offset_dims, last))
                return lax.gather(first.array, others[0], axes, (*params["slice_sizes"], self.size), **options)
            case "dot_general" if not params["dimension_numbers"][1][0]:
                a, b = map(self.spread, operands)
                summed = params["dimension_numbers"][0]
                return _product(a, b, *summed).reshape(shape) if a.size and b.size else jnp.zeros(shape, a.dtype)
        return None

    def _nested(self, name: str, params: dict, operands: list[Any]) -> list[Any] | None:
        match name:
            case "jit":
                return self.run(params["jaxpr"], operands)
            case "custom_jvp_call":
                return self.run(params["call_jaxpr"], operands)
            case "xla_metadata_value":  # it marks a call, which is no more
                return operands
            case "cond" if platforms := params.get("branches_platforms"):  # as in `jnp.diagonal`
                own = next(i for i, names in enumerate(platforms) if names is None or "cpu" in names)
                return self.run(params["branches"][own], operands[1:])
            case "while":
                return self._while(operands, **params)
            case "scan":
                return self._scan(operands, params["jaxpr"], params["length"], params["reverse"], params["ft_in"])
        return None

    def _while(
        self, operands: list[Any], cond_jaxpr: Any, body_jaxpr: Any, cond_nconsts: int, body_nconsts: int
    ) -> list[Any]:
        fixed = cond_nconsts + body_nconsts

        def goes_on(state: list[Array]) -> Array:
            return self.spread(*self.run(cond_jaxpr, [*operands[:cond_nconsts], *map(_Lanes, state)]))

        def step(state: list[Array]) -> list[Array]:
            due, following = goes_on(state), self.run(body_jaxpr, [*operands[cond_nconsts:fixed], *map(_Lanes, state)])
            return [jnp.where(due, self.spread(new), old) for new, old in zip(following, state, strict=True)]

        first = list(map(self.spread, operands[fixed:]))
        return list(map(_Lanes, lax.while_loop(lambda state: goes_on(state).any(), step, first)))

    def _scan(self, operands: list[Any], body: Any, length: int, reverse: bool, groups: Any) -> list[Any]:
        fixed, carried, _ = map(len, groups.unpack())
        state, differ = slice(fixed, fixed + carried), _differ(operands)
        for _ in range(carried):  # a counter stays shared, so that what it indexes needs no gather
            differ[state] = map(max, differ[state], _reached(body.jaxpr, differ)[:carried], strict=True)

        def held(values: Sequence[Any]) -> list[Array]:
            return [self.spread(value) if own else value for value, own in zip(values, differ[state], strict=True)]

        def step(now: list[Array], rows: list[Array]) -> tuple[list[Array], list[Array]]:
            found = self.run(body, [*operands[:fixed], *_marked([*now, *rows], differ[fixed:])])
            return held(found[:carried]), list(map(self.spread, found[carried:]))

        last, stacks = lax.scan(step, held(operands[state]), _bare(operands[state.stop :]), length, reverse)
        return [*_marked(last, differ[state]), *map(_Lanes, stacks)]


def _differ(values: Sequence[Any]) -> list[bool]:
    return [isinstance(value, _Lanes) for value in values]


def _bare(values: Sequence[Any]) -> list[Array]:
    return [value.array if isinstance(value, _Lanes) else value for value in values]


def _marked(arrays: Sequence[Array], differ: Sequence[bool]) -> list[Any]:
    return [_Lanes(array) if own else array for array, own in zip(arrays, differ, strict=True)]


def _reached(jaxpr: Any, sources: Sequence[bool]) -> list[bool]:
    """Which results may depend on these arguments."""
    found = {id(variable) for variable, own in zip(jaxpr.invars, sources, strict=True) if own}
    for equation in jaxpr.eqns:
        if found.intersection(map(id, equation.invars)):
            found.update(map(id, equation.outvars))
    return [id(variable) in found for variable in jaxpr.outvars]


def _product(a: Array, b: Array, of_a: Sequence[int], of_b: Sequence[int]) -> Array:
    """Summed over these axes, as (rows, columns, lanes). The barriers keep XLA from working out a factor again."""
    terms, lanes = math.prod(a.shape[axis] for axis in of_a), a.shape[-1]
    a = jnp.moveaxis(a, of_a, range(-1 - len(of_a), -1)).reshape(-1, terms, lanes)
    a, b = lax.optimization_barrier((a, jnp.moveaxis(b, of_b, range(len(of_b))).reshape(terms, -1, lanes)))
    spans = (slice(first, first + _MOST_TERMS) for first in range(0, terms, _MOST_TERMS))
    return functools.reduce(lax.add, (lax.optimization_barrier((a[:, own, None] * b[own]).sum(1)) for own in spans))
