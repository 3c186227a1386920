"""`small_jit` as a decorator that leaves JAX's back end alone until the first call."""

import functools
from collections.abc import Callable
from typing import Any

from canonjax.compiling import small_jit


def compiled(**options: Any) -> Callable[[Callable], Callable]:
    def decorate(function: Callable) -> Callable:
        jitted = functools.cache(lambda: small_jit(function, **options))
        return functools.wraps(function)(lambda *arguments: jitted()(*arguments))

    return decorate
