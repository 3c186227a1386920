import os
import subprocess
import sys

import canonjax as cj


def python(code, **environment):
    return subprocess.run([sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True)


def test_every_public_name_resolves():
    assert all(getattr(cj, name).__name__.endswith(name) for name in cj.__all__)


def test_importing_loads_no_heavy_library():
    code = "import sys, canonjax; print(sorted({'pandas', 'matplotlib', 'optax', 'scipy.linalg'} & set(sys.modules)))"
    assert python(code).stdout.strip() == "[]"


def test_float32_is_refused():
    assert "needs float64" in python("import canonjax; canonjax.Model(1, 1, 1, 1)", JAX_ENABLE_X64="0").stderr
