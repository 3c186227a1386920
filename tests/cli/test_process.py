import os
import signal
import subprocess
import sys

import jax
import pytest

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
