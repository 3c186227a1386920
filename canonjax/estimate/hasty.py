"""jax.jit for programs that run for far less time than they take to compile."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from canonjax.compiling import _accepted_options
from canonjax.devices import platform


def hasty_jit(function: Callable, **options: Any) -> Callable:
    """As `small_jit`, without LLVM's optimisations: it compiles in a third of the time, and runs a third as fast."""

    @functools.cache
    def jitted(backend: str) -> Callable:
        chosen = _accepted_options(backend)
        return jax.jit(function, compiler_options=chosen and chosen | {"xla_backend_optimization_level": 0}, **options)

    return functools.wraps(function)(lambda *arguments: jitted(platform())(*arguments))
