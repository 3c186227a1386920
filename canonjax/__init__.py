"""Maximum-likelihood identification of linear state-space models in canonical form."""

import importlib
from typing import Any

from canonjax import forms
from canonjax.model import Model
from canonjax.precision import enable_float64

enable_float64()

_HOMES = {
    "simulate": "kalman.simulate", "loglik": "kalman.inference", "kalman_filter": "kalman.inference",
    "rts_smoother": "kalman.inference", "steady_state": "kalman.inference", "forecast": "kalman.forecast",
    "to_form": "forms.basis", "subspace": "estimate.subspace", "fit": "estimate.fit", "fit_batch": "estimate.fit",
    "Fit": "estimate.result", "em_step": "estimate.em_step", "cross_check": "estimate.cross_check",
    "identify": "estimate.identify", "validate": "study.validate", "cramer_rao": "study.cramer_rao",
    "monte_carlo": "study.monte_carlo", "bootstrap": "study.bootstrap", "save": "io.saving", "load": "io.saving",
    "to_control": "io.exchange", "from_control": "io.exchange", "to_scipy": "io.exchange",
    "from_scipy": "io.exchange", "save_mat": "io.exchange", "read_table": "io.tables",
    "select_signals": "io.tables", "write_table": "io.tables",
}  # fmt: skip
_MODULES = {"static": "static", "thesis": "study.thesis", "systems": "systems", "plots": "plots"}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"canonjax.{_MODULES[name]}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"canonjax.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'canonjax' has no attribute {name!r}")


__all__ = ["Model", "forms"]
