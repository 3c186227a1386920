import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from canonjax.kalman.lags import compress, lag_sums


def direct(records, lags):
    return np.array([sum(z[d:].T @ z[: max(len(z) - d, 0)] for z in records) for d in range(lags + 1)])


@given(
    lengths=st.lists(st.integers(1, 40) | st.integers(480, 700), min_size=1, max_size=3),
    channels=st.integers(1, 9),
    lags=st.sampled_from([1, 2, 5, 16, 33, 64, 128, 600]),
    level=st.sampled_from([None, 0.0, 1.0, -2.5]),
)
def test_compress_matches_direct_sums(lengths, channels, lags, level):
    rng = np.random.default_rng(lengths)
    records = [rng.standard_normal((N, channels)) + 0.3 for N in lengths]
    for z in records if level is not None else ():
        z[:, -1] = level
    summary = compress(records, lags)
    np.testing.assert_allclose(summary.sums, direct(records, lags), atol=1e-9)
    assert summary.samples == sum(lengths)
    for z, head, tail in zip(records, summary.head, summary.tail, strict=True):
        padding = np.zeros((lags, channels))
        np.testing.assert_array_equal(head, np.vstack([z, padding])[:lags])
        np.testing.assert_array_equal(tail, np.vstack([z[::-1], padding])[:lags])


@pytest.mark.parametrize("lags", [8, 128])
@pytest.mark.parametrize("N", [2**16 + 3, 140_000])
def test_a_long_record_is_summed_in_pieces(N, lags):
    z = np.c_[np.random.default_rng(0).standard_normal((N, 2)), np.ones(N)]
    np.testing.assert_allclose(compress([z], lags).sums, direct([z], lags), atol=1e-8)


def test_lag_sums_work_under_jit():
    z = np.random.default_rng(1).standard_normal((2, 50, 3))
    np.testing.assert_allclose(jax.jit(lag_sums, static_argnums=1)(z, 8), direct(z, 8), atol=1e-11)
