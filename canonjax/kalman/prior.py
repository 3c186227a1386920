"""The prior on the first state, split into a part that is safe to filter and a widening that is kept apart."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from canonjax.kalman.faults import hidden_pole, is_singular, why_no_steady_state
from canonjax.kalman.riccati import steady_gain
from canonjax.kalman.settled import Settled, memory
from canonjax.kalman.system import Gain, System, innovation_covariance
from canonjax.linalg import mm, powers


def with_prior(system: System) -> System:
    """The system with P0 filled in, and as much of the widening moved into it as is the size of the noise.

    That share keeps Sigma_e regular and the filter stable where P0 alone would not, as with P0 = 0 and R or Q zero.
    """
    if system.P0 is None:
        system = system._replace(P0=traced_steady_gain(system).P)
    return system if system.widening is None else _share_widening(system)


@jax.jit
def _share_widening(system: System) -> System:
    n, P0, widening = system.order, jnp.asarray(system.P0), jnp.asarray(system.widening)
    reach = mm(system.H, powers(system.F, n))
    wide, narrow = ((mm(reach, cov) * reach).sum(-1) for cov in (widening, system.noise[:n, :n]))
    noise = jnp.diagonal(innovation_covariance(system, P0)) + narrow.cumsum(0)
    excess = lax.stop_gradient(jnp.max(jnp.where(noise > 0, wide / noise, 0.0)))
    share = 1 / jnp.maximum(excess, 1.0)
    return system._replace(P0=P0 + share * widening, widening=(1 - share) * widening)


def known_start(system: System) -> tuple[System, Settled | None]:
    """`with_prior` on the host, and the filter if it starts settled. The last few systems' are remembered."""
    arrays = (None if part is None else np.asarray(part) for part in system)
    return _known_start(tuple(None if part is None else (part.shape, part.tobytes()) for part in arrays))


@functools.lru_cache(maxsize=8)
def _known_start(key: tuple) -> tuple[System, Settled | None]:
    system = System(*(None if part is None else np.frombuffer(part[1]).reshape(part[0]) for part in key))
    settled = None
    if system.P0 is None:
        gain = known_steady_gain(system)
        system = system._replace(P0=gain.P)
        if system.widening is None and (samples := memory(gain.A)):
            settled = Settled(system, gain, samples)
    elif _is_vague(system):
        whole = system.P0 if system.widening is None else system.P0 + system.widening
        system = system._replace(P0=0 * whole, widening=whole)
    if system.widening is not None:
        started = with_prior(system)
        widening = np.asarray(started.widening)
        system = system._replace(P0=np.asarray(started.P0), widening=widening if widening.any() else None)
    return system, settled


def _is_vague(system: System) -> bool:
    """Whether P0 itself is too wide to filter accurately."""
    n, H = system.order, system.H
    noise = (H @ system.noise[:n, :n] * H).sum(1) + np.diagonal(system.noise)[n:]
    return bool(np.any(((H @ system.P0 * H).sum(1) > 1e5 * noise) & (noise > 0)))


def known_steady_gain(system: System) -> Gain:
    """The steady gain on the host, or a ValueError that says why there is none."""
    with jax.core.eval_context():
        gain = Gain(*map(np.asarray, traced_steady_gain(system)))
    n, H = system.order, system.H
    variances = (H @ gain.P * H).sum(1) + np.diagonal(system.noise)[n:]
    if not np.isfinite(gain.logdet) or is_singular(gain.weight, variances).any():
        raise ValueError(why_no_steady_state(system))
    if not np.abs(np.linalg.eigvals(gain.A)).max() < 1 - 1e-6 and hidden_pole(system) is not None:
        raise ValueError(why_no_steady_state(system))
    return gain


def traced_steady_gain(system: System) -> Gain:
    """One compiled solver for a shape, whatever the start."""
    return _steady_gain(system._replace(P0=None, widening=None))


_steady_gain = jax.jit(steady_gain)
