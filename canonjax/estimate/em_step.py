"""One EM iteration, for users' own loops."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from canonjax.arrays import Array, is_traced, namespace
from canonjax.estimate.em import m_step, require_m_step
from canonjax.forms.form import Form
from canonjax.forms.layout import Layout, layout_of
from canonjax.kalman.estep.by_filter import expect_from_filter
from canonjax.kalman.estep.by_varying import expect_from_scan
from canonjax.kalman.estep.cut import Cut
from canonjax.kalman.lags import Padded
from canonjax.kalman.observed import checked_records
from canonjax.kalman.system import System
from canonjax.model import Model
from canonjax.records import driving_inputs


def em_step(model: Model, form: Form, y: Any, u: Any = None) -> Model:
    """The model after one E-step and one generalised-least-squares M-step. It works under jit, vmap and grad.

    It keeps the model's offsets and first state.
    """
    records = checked_records(model, y, u)
    layout = layout_of(form, model.n_outputs, model.n_inputs, False, "steady")
    require_m_step(layout)
    _require_in_form(model, layout)
    xp, longest = namespace(records.y, records.u), max(records.lengths)
    y, u = (
        xp.stack([xp.pad(record, ((0, longest - len(record)), (0, 0))) for record in part])
        if isinstance(part, list)
        else part
        for part in (records.y, records.u)
    )
    gaps = is_traced(y) or bool(np.isnan(y).any())
    following = _step(layout, gaps, model, y, u, np.array(records.lengths))
    if not is_traced(following) and not np.isfinite(following.F).all() & np.isfinite(following.R).all():
        raise ValueError(
            "the model's likelihood is not finite: its innovations have a singular covariance, "
            "or it has P0=None and an unstable mode that the outputs do not show"
        )
    return following


def _require_in_form(model: Model, layout: Layout) -> None:
    if model.order != layout.form.order:
        raise ValueError(f"model has {model.order} states, expected the {layout.form.order} of {layout.form!r}")
    for name in "" if is_traced(model) else "FHBD":
        template = layout.form.template(name, layout.outputs, layout.inputs)
        if not (np.isnan(template) | np.isclose(template, getattr(model, name), atol=1e-12)).all():
            raise ValueError(f"model's {name} lacks the fixed entries of {layout.form!r}: convert it with to_form")


@functools.partial(jax.jit, static_argnums=(0, 1))
def _step(layout: Layout, gaps: bool, model: Model, y: Array, u: Array, lengths: Array) -> Model:
    seen, n, r = ~jnp.isnan(y), model.order, model.n_inputs
    u = driving_inputs(u, model.u_offset, model.delay)
    z = jnp.concatenate([jnp.where(seen, y, 0.0) - model.y_offset, u, jnp.zeros_like(y[..., :1])], axis=-1)
    system = System.of(model)
    system = system._replace(theta=jnp.pad(system.theta, ((0, 0), (0, 1))))
    data = Padded(z, lengths, seen if gaps else None)
    data = data._replace(z=jnp.where(data.inside[..., None], z, 0.0))
    varies = gaps or model.P0 is not None
    expected = expect_from_scan(system, data) if varies else expect_from_filter(system, Cut.of(data))
    after = layout.system_of_values(m_step(layout, system, expected, expected.score), None)
    arrays = {"F": after.F, "H": after.H, "B": after.B[:, :r], "D": after.D[:, :r]}
    arrays |= {"Q": after.noise[:n, :n], "S": after.noise[:n, n:], "R": after.noise[n:, n:]}
    return Model.unchecked(model.dt, model.delay, **(model.arrays() | arrays))
