"""Maximum-likelihood identification of linear state-space models in canonical form."""

import importlib
from typing import TYPE_CHECKING, Any

from canonjax.command import IS_THE_COMMAND

if TYPE_CHECKING:
    from canonjax import forms, plots, static, systems
    from canonjax.estimate.cross_check import cross_check
    from canonjax.estimate.em_step import em_step
    from canonjax.estimate.fit import fit, fit_batch
    from canonjax.estimate.identification.identify import identify
    from canonjax.estimate.result import Fit
    from canonjax.estimate.subspace import subspace
    from canonjax.forms.basis import to_form
    from canonjax.io.exchange import from_control, from_scipy, save_mat, to_control, to_scipy
    from canonjax.io.saving import load, save
    from canonjax.io.tables import read_table, select_signals, write_table
    from canonjax.kalman.forecast import forecast
    from canonjax.kalman.inference import kalman_filter, loglik, rts_smoother, steady_state
    from canonjax.kalman.simulate import simulate
    from canonjax.model import Model
    from canonjax.study import thesis
    from canonjax.study.bootstrap import bootstrap
    from canonjax.study.cramer_rao import cramer_rao
    from canonjax.study.monte_carlo import monte_carlo
    from canonjax.study.validate import validate

if not IS_THE_COMMAND:  # which reads its options first, so that --help need not wait for JAX
    from canonjax.precision import enable_float64

    enable_float64()

# Everything is imported when it is first used, which keeps `import canonjax` quick.
_MODULES = {"forms": "forms", "plots": "plots", "static": "static", "systems": "systems", "thesis": "study.thesis"}
_NAMES = {
    "estimate.cross_check": ["cross_check"],
    "estimate.em_step": ["em_step"],
    "estimate.fit": ["fit", "fit_batch"],
    "estimate.identification.identify": ["identify"],
    "estimate.result": ["Fit"],
    "estimate.subspace": ["subspace"],
    "forms.basis": ["to_form"],
    "io.exchange": ["from_control", "from_scipy", "save_mat", "to_control", "to_scipy"],
    "io.saving": ["load", "save"],
    "io.tables": ["read_table", "select_signals", "write_table"],
    "kalman.forecast": ["forecast"],
    "kalman.inference": ["kalman_filter", "loglik", "rts_smoother", "steady_state"],
    "kalman.simulate": ["simulate"],
    "model": ["Model"],
    "study.bootstrap": ["bootstrap"],
    "study.cramer_rao": ["cramer_rao"],
    "study.monte_carlo": ["monte_carlo"],
    "study.validate": ["validate"],
}
_HOMES = {name: home for home, names in _NAMES.items() for name in names}
__all__ = [
    "Fit", "Model", "bootstrap", "cramer_rao", "cross_check", "em_step", "fit", "fit_batch", "forecast", "forms",
    "from_control", "from_scipy", "identify", "kalman_filter", "load", "loglik", "monte_carlo", "plots", "read_table",
    "rts_smoother", "save", "save_mat", "select_signals", "simulate", "static", "steady_state", "subspace", "systems",
    "thesis", "to_control", "to_form", "to_scipy", "validate", "write_table",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'canonjax' has no attribute {name!r}")
    module = importlib.import_module(f"canonjax.{(_MODULES | _HOMES)[name]}")
    return globals().setdefault(name, module if name in _MODULES else getattr(module, name))


def __dir__() -> list[str]:
    return list(__all__)
