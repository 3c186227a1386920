"""Where work runs. A GPU takes wide batches. All else stays on the host, where a step of a loop costs far less."""

import contextlib
from typing import Any

import jax


def platform() -> str:
    """Of the device that new work goes to, which `jax.default_device` may have changed."""
    chosen = jax.default_device.value
    return getattr(chosen, "platform", chosen) or jax.default_backend()


def accelerators() -> list[Any]:
    """This process's GPUs or TPUs, or the one that the user has chosen. None if that is a CPU."""
    return [] if platform() == "cpu" else _chosen_devices()


def host_devices() -> list[Any]:
    if platform() == "cpu":
        return _chosen_devices()
    try:
        return jax.local_devices(backend="cpu")
    except RuntimeError:  # JAX_PLATFORMS leaves the CPU out
        return _chosen_devices()


def on_host() -> contextlib.AbstractContextManager:
    return contextlib.nullcontext() if platform() == "cpu" else jax.default_device(host_devices()[0])


def on_device(device: Any) -> contextlib.AbstractContextManager:
    """Naming the only device there is would make JAX compile everything a second time."""
    return (
        contextlib.nullcontext() if jax.local_devices() == [device] == _chosen_devices() else jax.default_device(device)
    )


def spare_bytes(device: Any) -> int:
    """How much of an accelerator's memory one kind of array may take."""
    return (device.memory_stats() or {}).get("bytes_limit", 1 << 30) // 5


def _chosen_devices() -> list[Any]:
    chosen = jax.default_device.value
    return [chosen] if hasattr(chosen, "platform") else jax.local_devices(backend=chosen)
