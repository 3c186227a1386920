"""Work spread over the cores and over JAX's devices, by threads: XLA and NumPy release the interpreter's lock."""

import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import jax

Item = TypeVar("Item")
Result = TypeVar("Result")

_worker = threading.local()


class Cancelled(Exception):
    """Ends a worker whose caller has been interrupted."""


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def parallel_map(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """The results in order. Inside another parallel_map it runs in place, as the cores are taken."""
    if len(items) < 2 or hasattr(_worker, "cancelled"):
        return [_unless_cancelled(function, item) for item in items]
    chosen = jax.default_device.value
    devices = [chosen] if chosen else jax.local_devices()
    cancelled, turns = threading.Event(), itertools.cycle(devices)

    def enlist() -> None:
        _worker.cancelled, _worker.device = cancelled, next(turns)

    def work(item: Item) -> Result:
        with jax.default_device(_worker.device if len(jax.local_devices()) > 1 else None):
            return _unless_cancelled(function, item)

    pool = ThreadPoolExecutor(min(len(items), max(cores(), len(devices))), initializer=enlist)
    try:
        with single_threaded_blas():
            return list(pool.map(work, items))
    finally:
        cancelled.set()
        pool.shutdown(wait=False, cancel_futures=True)


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """On small matrices BLAS's own threads only spin, and take the cores from the work."""
    if hasattr(_worker, "cancelled"):
        yield
    else:
        with _thread_pools().limit(limits=1, user_api="blas"):
            yield


@functools.cache
def _thread_pools() -> Any:
    import scipy.linalg  # noqa: F401  (JAX's LAPACK, which must be loaded to be found)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


def _unless_cancelled(function: Callable[[Item], Result], item: Item) -> Result:
    if hasattr(_worker, "cancelled") and _worker.cancelled.is_set():
        raise Cancelled
    return function(item)
