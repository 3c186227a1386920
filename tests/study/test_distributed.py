"""Two processes on the loopback address, and one with several devices. This file is also their program."""

import os
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest

import canonjax as cj
from canonjax.distributed import shared_map


def results(**options):
    model, form = cj.Model(0.7, 1.0, 1.0, 1.0), cj.forms.ljung([1])
    options |= {"method": "em-plain", "max_iter": 5, "init": model}  # the quickest to compile
    fits = cj.monte_carlo(model, form, 2000, runs=70, key=jax.random.key(3), **options).fits
    return np.column_stack([fits.params, fits.params_stderr, fits.loglik, fits.iterations])


def member(folder, number, address):
    jax.distributed.initialize(
        address, 2, number, coordinator_bind_address=address, cluster_detection_method="deactivate",
        initialization_timeout=120,
    )  # fmt: skip
    nested = shared_map(lambda i: (np.arange(i), number, shared_map(lambda _: number, "ab")), range(3))
    assert [(len(array), who, inner) for array, who, inner in nested] == [
        (0, 0, [0, 0]),
        (1, 1, [1, 1]),
        (2, 0, [0, 0]),
    ]
    with pytest.raises(ZeroDivisionError):
        shared_map(lambda i: 1 / i, [1, 0])
    with pytest.raises(ValueError, match="same call"):
        shared_map(abs, range(number))
    np.save(
        f"{folder}/{number}.npy",
        [results(chunk=25, checkpoint=f"{folder}/kept") for _ in ("fresh", "resumed")],
    )


def several_devices(folder):
    first, _ = jax.devices("cpu")
    with jax.default_device(first):
        alone = results()
    np.savez(f"{folder}/devices.npz", one=alone, two=results())
    model, y = cj.Model(0.5 * np.eye(2), [1, 2], np.eye(2), 1), np.sin(np.arange(40.0)).reshape(2, 20, 1)
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")), ("records",))
    sharded = jax.device_put(y, jax.NamedSharding(mesh, jax.P("records")))
    found = jax.jit(lambda y: cj.kalman_filter(model, y).mean)(sharded)
    np.testing.assert_allclose(found, cj.kalman_filter(model, y).mean, atol=1e-12)


def run_together(*commands, **variables):
    variables["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "true"  # these programs spend their time compiling
    children = [
        subprocess.Popen([sys.executable, __file__, *map(str, words)], env=os.environ | variables) for words in commands
    ]
    try:
        assert [child.wait(600) for child in children] == [0] * len(children)
    finally:
        for child in children:
            child.kill()


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    folder = tmp_path_factory.mktemp("devices")
    run_together((folder,), JAX_NUM_CPU_DEVICES="2")
    with np.load(folder / "devices.npz") as stored:
        return dict(stored)


def test_two_processes_give_one_process_results(tmp_path, one_process):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    run_together((tmp_path, 0, address), (tmp_path, 1, address))
    for number in (0, 1):
        np.testing.assert_array_equal(np.load(tmp_path / f"{number}.npy"), [one_process["one"]] * 2)


def test_several_devices_give_one_device_results(one_process):
    assert np.isfinite(one_process["one"]).all()
    np.testing.assert_array_equal(one_process["two"], one_process["one"])


if __name__ == "__main__":
    if len(sys.argv) > 2:
        member(sys.argv[1], int(sys.argv[2]), sys.argv[3])
    else:
        several_devices(sys.argv[1])
