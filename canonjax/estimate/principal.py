"""Starts for many outputs, from their leading principal components."""

import numpy as np

from canonjax.estimate.realization import Realization, realize
from canonjax.estimate.regularised import finite_or_identity, solve

# For each entry of a window. The second keeps more components, so that its start sees a state that few outputs show.
_SAMPLES = {"cca": 25, "pbsid": 5}


def realize_by_components(
    gram: np.ndarray, samples: int, outputs: int, inputs: int, order: int, past: int, future: int, method: str,
    feedthrough: bool,
) -> Realization:  # fmt: skip
    """`realize` for one system, from as many components as the samples support: more would fit chance.

    The method "factors" takes the components themselves as the states.
    """
    width, gram = past + future, finite_or_identity(gram)
    kept = order if method == "factors" else max(samples // (_SAMPLES[method] * width) - inputs, 2 * order)
    if kept >= outputs:
        return realize(gram, outputs, inputs, order, past, future, method, feedthrough)
    variances, axes = np.linalg.eigh(gram[:outputs, :outputs])
    others, leading = np.split(axes, [-kept], axis=1)
    channels = np.block([[leading, np.zeros((outputs, inputs))], [np.zeros((inputs, kept)), np.eye(inputs)]])
    window = np.kron(np.eye(width), channels)
    gram = window.T @ gram @ window
    if method == "factors":
        found = _autoregression(gram, order, inputs)
    else:
        found = realize(gram, kept, inputs, order, past, future, method, feedthrough)
    noise = others * np.maximum(variances[:-kept], 1e-10 * variances[-1]) @ others.T
    Sigma_e = leading @ found.Sigma_e @ leading.T + noise
    return found._replace(H=leading @ found.H, D=leading @ found.D, K=found.K @ leading.T, Sigma_e=Sigma_e)


def _autoregression(gram: np.ndarray, n: int, r: int) -> Realization:
    """Of the first order (Doz, Giannone and Reichlin, 2011). It finds factors that the past hardly predicts, too."""
    now, following = slice(n + r), slice(n + r, 2 * n + r)
    theta = solve(gram[now, now], gram[now, following]).T
    F, Sigma_e = theta[:, :n], gram[following, following] - theta @ gram[now, following]
    return Realization(F, theta[:, n:], np.eye(n), np.zeros((n, r)), F, Sigma_e, gram[:n, :n])
