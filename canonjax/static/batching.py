"""How the estimators are compiled and batched."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.custom_batching import sequential_vmap

from canonjax.devices import platform


def looping_jit(function: Callable[..., Any]) -> Callable[..., Any]:
    """jit, with keyword arguments static. On a CPU, vmap becomes a compiled loop over the problems.

    jaxlib 0.10 can hang when batched LAPACK calls run side by side on few cores, as two QR factorisations do. A loop
    makes no batched call, and no problem waits for the iterations of a slower one.
    """

    @functools.cache
    def specialised(backend: str, **options: Any) -> Callable[..., Any]:
        plain = functools.partial(function, **options)
        if backend != "cpu":
            return jax.jit(plain)
        # sequential_vmap has no reverse mode, so derivatives go round it.
        looped = jax.custom_jvp(sequential_vmap(lambda *arrays: plain(*arrays)))
        looped.defjvp(lambda primals, tangents: jax.jvp(plain, primals, tangents))
        return jax.jit(looped)

    return lambda *arrays, **options: specialised(platform(), **options)(*arrays)
