"""The last stretch to the maximum of the exact likelihood, in NumPy.

The prediction-error method ends a little short of it. From there `fit` may crawl for hundreds of iterations, above all
when the maximum has predictor poles on the unit circle, as overdifferenced or periodic noise gives. In the predictor's
own coordinates the same climb is short and cheap, and leaves `fit` only to confirm it.
"""

import numpy as np

from canonjax.estimate.identification.polish import LinearFit, Predictor, Stretches, accumulated
from canonjax.estimate.normal_equations import free_responses
from canonjax.estimate.regularised import triangular_root

_MOST_ROUNDS, _ROUND_LENGTH = 6, 20  # each round takes its coordinates from the curvature where it begins
_SMALL_SLOPE = 1e-4  # nats for each standard error
_SMALL_GAIN = 1e-6  # nats
_MOST_GROWTH = 3  # the logarithm of what an unstable predictor may grow by within a record
_TILTS = 3
_OFF_THE_CIRCLE = 1e-7  # a pole that is nearer has no steady state to speak of


def refine(start: Predictor, pieces: list[np.ndarray], feedthrough: bool) -> Predictor:
    """The maximum near `start`, for pieces z = [y, u, 1] with diffuse first states.

    Its `loglik` is up to a constant, and has the cost of those states taken off.
    """
    import scipy.optimize

    shortest = min(len(start.A), max(map(len, pieces)))  # a shorter piece would leave its first state open
    best, data, lowest = start, Stretches.of([z for z in pieces if len(z) >= shortest]), np.inf
    for _ in range(_MOST_ROUNDS):
        local = _Neighbourhood(best, data, feedthrough)
        options = {"maxiter": _ROUND_LENGTH, "maxcor": _ROUND_LENGTH, "gtol": _SMALL_SLOPE, "ftol": 0}
        found = scipy.optimize.minimize(local.cost, local.origin, jac=True, method="L-BFGS-B", options=options)
        gained = lowest - found.fun
        if gained > 0:
            best, lowest = local.predictor(found.x), found.fun
        if not gained > _SMALL_GAIN or np.abs(found.jac).max() <= _SMALL_SLOPE:
            break
    return best._replace(loglik=-lowest, start_cost=0.0)


class _Neighbourhood:
    """Minus the log-likelihood over A, H and Sigma_e, in coordinates that count standard errors from a centre."""

    def __init__(self, centre: Predictor, data: Stretches, feedthrough: bool) -> None:
        self.data, self.feedthrough, self.samples = data, feedthrough, data.inside.sum()
        self.centre, m = LinearFit(centre.A, centre.H, centre.Sigma_e, data, feedthrough), len(centre.H)
        self.moves, self.lower = self.centre.unit_moves(), np.tril_indices(m)
        self.spreads = data.z[:m, data.inside].std(1)[:, None]
        self.origin = np.zeros(len(self.moves) + len(self.lower[0]))
        self.cost_at_origin = np.inf

    def predictor(self, x: np.ndarray) -> Predictor:
        A, H, T = self._matrices(x)
        on_the_circle = (np.abs(np.abs(np.linalg.eigvals(A)) - 1) < _OFF_THE_CIRCLE).any()
        fit = self._fit(A * (1 - 2 * _OFF_THE_CIRCLE * on_the_circle), H, T)
        # About their mean, which a pole near 1 makes huge.
        state_cov = np.atleast_2d(np.cov(fit.states()[:, self.data.inside]))
        return fit.predictor()._replace(Sigma_e=fit.root @ fit.root.T, state_cov=state_cov)

    def cost(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        """With its slope. Out of bounds it is a bowl about the origin, so that a line search backs away."""
        A, H, T = self._matrices(x)
        longest = self.data.inside.shape[1]
        if x.any() and (np.abs(np.linalg.eigvals(A)).max() > np.exp(_MOST_GROWTH / longest) or min(T.diagonal()) <= 0):
            return self.cost_at_origin + x @ x, 2 * x
        fit = self._fit(A, H, T)
        cost, d_A, d_H, d_whitening = _cost_of_errors(fit)
        prior, prior_A, prior_H, _ = self._cost_of_prior(fit)
        if not x.any():
            self.cost_at_origin = cost + prior
        back = np.linalg.inv(fit.transform).T
        slope = np.vstack([fit.transform.T @ (d_A + prior_A), T.T @ (d_H + prior_H)]) @ back
        d_T = (d_whitening @ np.linalg.inv(T).T)[self.lower] / np.sqrt(2 * self.samples)
        return cost + prior, np.r_[np.tensordot(self.moves, slope, 2), d_T]

    def _matrices(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A and H as the centre has them, and the triangular T that whitens its outputs further."""
        (m, n), change = self.centre.H.shape, np.tensordot(x[: len(self.moves)], self.moves, 1)
        T = np.eye(m)
        T[self.lower] += x[len(self.moves) :] / np.sqrt(2 * self.samples)
        return self.centre.A + change[:n], self.centre.H + change[n:], T

    def _fit(self, A: np.ndarray, H: np.ndarray, T: np.ndarray) -> LinearFit:
        root = self.centre.root @ np.linalg.inv(T)
        fit = LinearFit(A, self.centre.root @ H, root @ root.T, self.data, self.feedthrough)
        for _ in range(_TILTS):
            fit.solve(self._cost_of_prior(fit)[-1])
        return fit

    def _cost_of_prior(self, fit: LinearFit) -> tuple[float, np.ndarray, np.ndarray, np.ndarray]:
        """And its slopes in A, H and the gain. The diffuse prior is as wide as the first n outputs of F allow."""
        (m, n), records = fit.H.shape, len(self.data.inside)
        K, scaling = fit.gain[:, :m] @ fit.root, fit.root / self.spreads
        F = fit.A + K @ fit.H
        narrowness, d_F, d_seen = _log_visibility(F, free_responses(F, scaling @ fit.H, n))
        d_gain = np.pad(d_F @ (fit.root @ fit.H).T, ((0, 0), (0, fit.gain.shape[1] - m)))
        return -records * narrowness, -records * d_F, -records * (K.T @ d_F + scaling.T @ d_seen), -records * d_gain


def _cost_of_errors(fit: LinearFit) -> tuple[float, np.ndarray, np.ndarray, np.ndarray]:
    """With the first states integrated out. And its slopes in A, H and a further whitening of the outputs."""
    (m, n), states, lengths = fit.H.shape, fit.states(), fit.data.inside.sum(1)
    firsts = (_log_visibility(fit.A, fit.responses.T[:length]) for length in lengths)
    first_cost, d_A, d_H = map(sum, zip(*firsts, strict=True))
    errors = fit.errors.reshape(m, -1)
    backwards = (fit.H.T @ errors).reshape(states.shape)[..., ::-1]
    later = accumulated(fit.A.T, backwards)[..., -2::-1]  # how each next state would lower the cost
    return (
        fit.errors @ fit.errors / 2 + first_cost + lengths.sum() * np.log(fit.root.diagonal()).sum(),
        d_A - later.reshape(n, -1) @ states[..., :-1].reshape(n, -1).T,
        d_H - errors @ states.reshape(n, -1).T,
        errors @ errors.T + d_H @ fit.H.T - lengths.sum() * np.eye(m),
    )


def _log_visibility(A: np.ndarray, responses: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
    """For responses H A^k and the sum W of their squares: log det W / 2, and its slopes in A and H."""
    rows = responses.reshape(-1, len(A))
    root = triangular_root(rows.T)
    half = np.linalg.inv(root)
    weighted = (rows @ half.T @ half).reshape(responses.shape)
    later = accumulated(A, weighted[::-1].T).T[::-1]
    d_A = np.tensordot(responses[:-1], later[1:], ((0, 1), (0, 1)))
    return np.log(np.abs(root.diagonal())).sum(), d_A, later[0]
