"""What the benchmarks share."""

import resource
import time

import jax


def seconds(call):
    began = time.perf_counter()
    result = jax.block_until_ready(call())
    return time.perf_counter() - began, result


def cold_and_warm(call, repeats=3):
    """The first call's time, which includes compilation, the best of the next ones, and the result."""
    cold, result = seconds(call)
    return cold, min(seconds(call)[0] for _ in range(repeats)), result


def peak_gigabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def table(*columns):
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
