"""canonjax computes in float64."""

import os

import jax


def enable_float64() -> None:
    """Switch JAX to float64, unless the user has made the choice in the environment."""
    if "JAX_ENABLE_X64" not in os.environ:
        jax.config.update("jax_enable_x64", True)


def require_float64() -> None:
    if jax.dtypes.canonicalize_dtype("float64") != "float64":
        raise ValueError(
            "canonjax needs float64, but JAX has it switched off: unset JAX_ENABLE_X64, "
            'or call jax.config.update("jax_enable_x64", True)'
        )
