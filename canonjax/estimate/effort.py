"""Kinds of `small_jit` that trade a program's speed for that of its compilation."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from canonjax.compiling import _accepted_options
from canonjax.devices import platform


def _with_options(function: Callable, *, changes: dict[str, Any], **options: Any) -> Callable:
    @functools.cache
    def jitted(backend: str) -> Callable:
        usual = _accepted_options(backend)
        return jax.jit(function, compiler_options=usual and usual | changes, **options)

    return functools.wraps(function)(lambda *arguments: jitted(platform())(*arguments))


# With this XLA calls Eigen for each small product, at 0.3 microseconds a call, instead of writing code for it.
_BY_EIGEN = {"xla_cpu_multi_thread_eigen": True}

# From about 8 states on, that code takes over a third of the compilation and saves a tenth of the run.
lean_jit = functools.partial(_with_options, changes=_BY_EIGEN)
# For a program that hardly runs: it compiles in a third of the time or less, and runs a third as fast.
hasty_jit = functools.partial(_with_options, changes=_BY_EIGEN | {"xla_backend_optimization_level": 0})
