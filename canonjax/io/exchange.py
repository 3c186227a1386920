"""Models to and from python-control and scipy.signal, and to MATLAB."""

import os
import warnings
from typing import Any

import numpy as np

from canonjax.arrays import as_float
from canonjax.io.atomic import atomic_write
from canonjax.kalman.inference import steady_state
from canonjax.model import Model, require_one_model
from canonjax.records import Labels
from canonjax.systems.concrete import as_concrete
from canonjax.systems.reduction import essential_part

MAX_SHIFT_STATES = 5_000

Matrices = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]


def to_control(model: Any, *, noise: bool = False) -> Any:
    """A model or a fit as python-control's StateSpace, from u - u_offset to y - y_offset.

    Delays become extra states, after the model's own. `noise=True` adds the innovations as last inputs, one an output.
    """
    control = _import_control()
    model, labels = _unwrap(model)
    inputs = [*labels.inputs, *(f"e_{name}" for name in labels.outputs if noise)]
    # python-control keeps the dot for naming a subsystem's signals.
    inputs, outputs = ([name.replace(".", "_") for name in names] for names in (inputs, labels.outputs))
    if not inputs and 1 in (model.order, model.n_outputs):
        raise ValueError("python-control needs an input for this model: noise=True makes inputs of its innovations")
    return control.StateSpace(*_system(model, noise), model.dt or True, inputs=inputs, outputs=outputs)


def to_scipy(model: Any, *, noise: bool = False) -> Any:
    """The same system as `to_control` gives, as a scipy.signal.StateSpace."""
    import scipy.signal

    model, _ = _unwrap(model)
    return scipy.signal.StateSpace(*_system(model, noise), dt=model.dt or True)


def from_control(system: Any, Q: Any = None, R: Any = None, *, dt: float | None = None, **options: Any) -> Model:
    """A Model from python-control's StateSpace or TransferFunction.

    A continuous-time system is sampled every `dt`, its inputs held. Q and R are covariances per sample: a number is
    that times the identity, and None is zero. Other options (S, x0, delay, ...) go to Model.
    """
    control = _import_control()
    if not isinstance(system, control.StateSpace | control.TransferFunction):
        raise ValueError(
            f"system must be python-control's StateSpace or TransferFunction, found {type(system).__name__}"
        )
    try:
        system = control.ss(system)
    except control.ControlMIMONotImplemented:  # it needs Slycot for this
        system = _realized(system, control)
    return _from_system(system, True if system.dt is None else system.dt, Q, R, dt, options)


def from_scipy(system: Any, Q: Any = None, R: Any = None, *, dt: float | None = None, **options: Any) -> Model:
    """A Model from any scipy.signal.lti or dlti system. The arguments are those of `from_control`."""
    import scipy.signal

    if not isinstance(system, scipy.signal.lti | scipy.signal.dlti):
        raise ValueError(f"system must be a scipy.signal.lti or dlti, found {type(system).__name__}")
    return _from_system(system.to_ss(), system.dt or 0, Q, R, dt, options)


def save_mat(model: Any, path: str | os.PathLike[str]) -> None:
    """Write a model or a fit as a MATLAB file: the Model's arrays, and those that `idss` and `ss` take."""
    import scipy.io

    model, labels = _unwrap(model)
    contents = {name: np.asarray(value) for name, value in model.arrays().items() if value is not None}
    contents |= {"A": contents["F"], "C": contents["H"], "Ts": np.array(model.dt or -1.0)}
    contents |= {"InputDelay": model.delay.astype(float)}
    contents |= {"InputName": np.array(labels.inputs, object), "OutputName": np.array(labels.outputs, object)}
    try:
        steady = steady_state(model)
    except ValueError as error:
        warnings.warn(f"K and NoiseVariance are left out of {os.fspath(path)}: {error}", stacklevel=2)
    else:
        contents |= {"K": np.asarray(steady.K), "NoiseVariance": np.asarray(steady.Sigma_e)}
    with atomic_write(path) as file:
        scipy.io.savemat(file, contents, oned_as="column")


def _import_control() -> Any:
    try:
        import control
    except ImportError:
        raise ImportError("this needs python-control: pip install control. to_scipy works without it") from None
    return control


def _realized(transfer: Any, control: Any) -> Any:
    """A matrix of transfer functions in state space: entry by entry, and then without the states that they share."""
    import scipy.linalg

    m, r = transfer.noutputs, transfer.ninputs
    entries = control.append(*(control.ss(transfer[i, j]) for i in range(m) for j in range(r)))
    spread, summed = np.tile(np.eye(r), (m, 1)), np.repeat(np.eye(m), r, axis=1)
    B, C, D = entries.B @ spread, summed @ entries.C, summed @ entries.D @ spread
    if not entries.nstates:
        return control.ss(entries.A, B, C, D, transfer.dt)
    A, (sizes, _) = scipy.linalg.matrix_balance(entries.A, permute=False, separate=True)
    whole = control.ss(A, B / sizes[:, None], C * sizes, D, transfer.dt)
    return _without_shared_states(whole, control)


def _without_shared_states(whole: Any, control: Any) -> Any:
    A, D, m = whole.A, whole.D, whole.noutputs
    poles = np.linalg.eigvals(A)
    rate = np.abs(poles).max() or 1.0  # keeps the unit of time out of the ranks
    scaled = as_concrete(Model(A / rate, whole.C, 0 * A, np.zeros((m, m)), whole.B, D))
    points = np.exp(1j) * np.append(np.abs(poles[poles != 0]), rate)
    points = np.append(points, 1 + points / rate / 100) if whole.dt else points
    expected = whole(points, squeeze=False)
    for tol in (1e-8, 1e-10, 1e-12):  # a state goes only if every entry responds as before
        T, inverse = essential_part(scaled, whole.B, [], tol)
        if 0 < len(T) < len(A):
            reduced = control.ss(T @ A @ inverse, T @ whole.B, whole.C @ inverse, D, whole.dt)
            error, size = np.abs(reduced(points, squeeze=False) - expected), np.abs(expected).max(-1, keepdims=True)
            if (error <= 1e-8 * np.where(size > 0, size, size.max())).all():
                return reduced
    return whole


def _unwrap(source: Any) -> tuple[Model, Labels]:
    model, labels = getattr(source, "model", source), getattr(source, "labels", None)
    require_one_model(model)
    labels = labels or Labels.numbered(model.n_outputs, model.n_inputs)
    return model.replace(dt=model.dt or labels.dt), labels


def _system(model: Model, noise: bool) -> Matrices:
    A, B, C, D = _with_shift_states(model)
    if not noise:
        return A, B, C, D
    K = np.pad(steady_state(model).K, ((0, len(A) - model.order), (0, 0)))
    return A, np.hstack([B, K]), C, np.hstack([D, np.eye(len(C))])


def _with_shift_states(model: Model) -> Matrices:
    """The delays as chains of states that hold u_j[k - 1], ..., u_j[k - delay[j]]."""
    n, extra = model.order, int(model.delay.sum())
    if extra > MAX_SHIFT_STATES:
        raise ValueError(f"the delays need {extra:,} states, more than the limit of {MAX_SHIFT_STATES:,}: use save_mat")
    size = n + extra
    kept = [*range(n), *range(size, size + model.n_outputs)]
    whole = np.zeros((size + model.n_outputs, size + model.n_inputs))  # [[A, B], [C, D]]
    whole[kept, :n] = np.vstack([model.F, model.H])
    gains, first = np.vstack([model.B, model.D]), n
    for j, lag in enumerate(model.delay):
        chain = [size + j, *range(first, first + lag)]
        whole[chain[1:], chain[:-1]] = 1
        whole[kept, chain[-1]] = gains[:, j]
        first += lag
    return whole[:size, :size], whole[:size, size:], whole[size:, :size], whole[size:, size:]


def _from_system(system: Any, own_dt: Any, Q: Any, R: Any, dt: Any, options: dict[str, Any]) -> Model:
    """`own_dt` is 0 for continuous time, and True for discrete time with no stated step."""
    import scipy.signal

    n, m = len(system.A), len(system.C)
    Q, R = (_covariance(name, value, size) for name, value, size in (("Q", Q, n), ("R", R, m)))
    model = Model(system.A, system.C, Q, R, system.B, system.D, dt=dt, **options)
    if own_dt is True:
        return model
    if own_dt:
        if model.dt and not np.isclose(model.dt, own_dt, rtol=1e-9, atol=0):
            raise ValueError(f"dt is {dt}, expected the system's own sampling time {own_dt}: leave dt out")
        return model.replace(dt=own_dt)
    if dt is None:
        raise ValueError("system is in continuous time, expected discrete time: pass dt= to sample it")
    F, B, *_ = scipy.signal.cont2discrete((system.A, system.B, system.C, system.D), model.dt, method="zoh")
    return model.replace(F=F, B=B)


def _covariance(name: str, value: Any, size: int) -> np.ndarray:
    matrix = as_float(name, 0 if value is None else value)
    return matrix if matrix.ndim else matrix * np.eye(size)
