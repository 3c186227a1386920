"""One small problem and its fits, shared by the tests of results so that it is compiled once."""

import functools

import numpy as np
import pandas as pd
from reference import draw

import canonjax as cj

N = 300
FORM = cj.forms.ljung((2,), noise="innovations", feedthrough=False)
OUTPUT, INPUT = "level <b>$\\bad$ & co", "_pump $x^$"
TRUTH = cj.Model(
    F=[[0, 1], [-0.6, 1.3]], H=[[1, 0]], Q=0.02 * np.eye(2), R=0.05, B=[[0.5], [0.9]], y_offset=5.0, dt=60.0
)


def record(seed=0, model=TRUTH):
    """Outputs and a coloured input."""
    rng = np.random.default_rng(seed)
    u = np.convolve(rng.standard_normal(N + 2), [0.6, 0.6, 0.6], "valid")[:, None]
    return draw(model, N, rng, u), u


def frames(seed=0):
    index = pd.date_range("2024-03-01", periods=N, freq="min", name="when")
    y, u = record(seed)
    return pd.DataFrame(y, index, [OUTPUT]), pd.DataFrame(u, index, [INPUT])


@functools.cache
def single():
    y, u = frames()
    return cj.fit(y, FORM, u=u)


@functools.cache
def batch():
    """Three runs, of which the middle one has bad data."""
    ys, us = (np.array(part) for part in zip(*map(record, range(3)), strict=True))
    ys[1, 7] = np.inf
    return cj.fit_batch(ys, FORM, u=us)
