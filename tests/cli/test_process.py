import os
import signal
import subprocess
import sys

import jax
import numpy as np
import pytest
import scipy.signal
from reference import dense_posterior

import canonjax as cj
from canonjax.cli import process

# The command stands for a compilation: it ignores KeyboardInterrupt, and never ends.
STUCK = """
import signal, sys, time
from canonjax import cli

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
assert cli.main(["--help"]) == cli.main(["fit", "--help"]) == 0
print("slow imports:", [name for name in ("pandas", "matplotlib", "optax") if name in sys.modules])

def stuck(argv):
    while True:
        try:
            print("working", flush=True)
            time.sleep(100)
        except KeyboardInterrupt:
            pass

cli._run = stuck
cli.main()
"""


@pytest.mark.skipif(os.name != "posix", reason="sends a POSIX signal")
def test_help_imports_little_and_ctrl_c_ends_even_a_deaf_command():
    with subprocess.Popen([sys.executable, "-c", STUCK], stdout=subprocess.PIPE, text=True) as child:
        try:
            assert next(line for line in child.stdout if line.startswith("slow")) == "slow imports: []\n"
            assert child.stdout.readline() == "working\n"
            child.send_signal(signal.SIGINT)
            assert child.wait(60) == 130
        finally:
            child.kill()


@pytest.mark.parametrize("arguments", [["--help"], ["study", "--help"], ["fit", "--order", "x"]])
def test_help_and_usage_errors_do_not_import_jax(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "canonjax", *arguments]
    imported = {
        line.split("|")[-1].strip()
        for line in subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    }
    assert "canonjax.cli" in imported and not {"jax", "numpy"} & imported


def test_a_program_that_imports_the_library_still_gets_float64(tmp_path):
    (tmp_path / "mine.py").write_text("import canonjax, jax.numpy as jnp; print(jnp.zeros(1).dtype)")
    paths = os.pathsep.join([str(tmp_path), *sys.path])
    environment = {name: value for name, value in os.environ.items() if name != "JAX_ENABLE_X64"}
    command = [sys.executable, "-m", "mine", "canonjax"]
    assert subprocess.check_output(command, env=environment | {"PYTHONPATH": paths}, text=True) == "float64\n"


def test_the_program_fits_in_float64(tmp_path):
    y = scipy.signal.lfilter([1], [1, -0.8], np.random.default_rng(0).standard_normal(300))
    np.save(tmp_path / "y.npy", y)
    command = [sys.executable, "-m", "canonjax", "fit", tmp_path / "y.npy", "--out", tmp_path / "fit.json"]
    subprocess.run(command, env=os.environ | {"XDG_CACHE_HOME": str(tmp_path)}, check=True, capture_output=True)
    fit = cj.load(tmp_path / "fit.json")
    assert fit.converged
    assert fit.loglik == pytest.approx(dense_posterior(fit.model, y[:, None])[0], abs=1e-6)


def test_hasty_compilation_ends_with_its_block():
    with pytest.raises(ValueError), process.hasty_compilation():
        assert jax.config.values["jax_disable_most_optimizations"]
        raise ValueError
    assert not jax.config.values["jax_disable_most_optimizations"]


@pytest.fixture
def settings(monkeypatch, tmp_path):
    """What the command would set, with JAX itself left alone."""

    class Config(dict):
        jax_enable_compilation_cache, jax_compilation_cache_dir = True, None
        update = dict.__setitem__

    monkeypatch.setattr(jax, "config", Config())
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)
    monkeypatch.delenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return jax.config


def test_the_cache_is_a_private_folder(settings, tmp_path):
    process.keep_compilation_cache()
    folder = tmp_path / "canonjax"
    assert settings == {"jax_compilation_cache_dir": str(folder), "jax_persistent_cache_min_compile_time_secs": 0}
    assert os.name != "posix" or not folder.stat().st_mode & 0o077


def test_the_users_settings_are_kept(settings, tmp_path, monkeypatch):
    settings.jax_enable_compilation_cache = False
    process.keep_compilation_cache()
    settings.jax_enable_compilation_cache = True
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "own"))
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "3")
    process.keep_compilation_cache()
    assert not settings and not list(tmp_path.iterdir())


def test_an_unwritable_folder_means_no_cache(settings, tmp_path):
    (tmp_path / "canonjax").write_text("a file is in the way")
    process.keep_compilation_cache()
    assert not any(settings.values())
