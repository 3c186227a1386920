"""Records that share their gaps go side by side. Each must get what it gets alone, or from a dense Gaussian."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import dense_posterior, draw, random_model

import canonjax as cj
from canonjax.kalman import collection, pieces, stream
from canonjax.parallel import split

pytestmark = pytest.mark.usefixtures("without_roots")


def close(found, expected, tolerance=1e-9):
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


def case(seed, count, N, gaps=0.0, width=1e4, n=3, m=2, **changes):
    rng = np.random.default_rng(seed)
    first = {"P0_diffuse": width * np.eye(n), "x0": rng.standard_normal(n), "y_offset": rng.standard_normal(m)}
    model = random_model(rng, n, m, 1, **({"correlated": True} | first | changes))
    y, u = rng.standard_normal((count, N, m)), rng.standard_normal((count, N, 1))
    y[:, rng.random((N, m)) < gaps] = np.nan
    return model, y, u


def everything(model, y, u):
    filtered, smoothed = cj.kalman_filter(model, y, u), cj.rts_smoother(model, y, u)
    ahead = cj.forecast(model, y, 2, u=u, u_future=np.ones((2, 1)))
    arrays = [filtered.mean, filtered.cov, filtered.predicted_mean, filtered.predicted_cov, filtered.innovations]
    arrays += [smoothed.mean, smoothed.cov, smoothed.lag_cov, smoothed.y_mean, smoothed.y_cov, ahead.mean, ahead.cov]
    return [cj.loglik(model, y, u), filtered.loglik, smoothed.loglik], arrays


def check(found, model, y, u):
    alone = [everything(model, *record) for record in zip(y, u, strict=True)]
    close(found[0], np.sum([own[0] for own in alone], 0))
    for i, (_, arrays) in enumerate(alone):
        for together, own in zip(found[1], arrays, strict=True):
            assert len(together) == len(y)
            close(together[i], own)


@given(
    st.integers(0, 10**6), st.integers(4, 24), st.sampled_from([1, 2, 33, 128, 129]), st.sampled_from([0, 0.02, 0.4])
)
def test_a_stack(seed, count, N, gaps):
    model, y, u = case(seed, count, N, gaps)
    check(everything(model, y, u), model, y, u)


def test_against_a_dense_gaussian():
    model, y, u = case(0, 5, 20, 0.2, 30.0)
    smoothed, dense = cj.rts_smoother(model, y, u), [dense_posterior(model, *own) for own in zip(y, u, strict=True)]
    close(smoothed.loglik, sum(own[0] for own in dense))
    close(smoothed.mean, [own[1][:-1] for own in dense], 1e-7)


@pytest.mark.parametrize("as_list", [False, True])
@pytest.mark.parametrize("threads", [False, True])
def test_groups_and_single_records_keep_their_order(monkeypatch, as_list, threads):
    monkeypatch.setattr(collection, "repays_threads", lambda *_: threads)
    model, y, u = case(1, 23, 40)
    y[1::2, 5, 0], y[4, 7], y[[6, 8], 39] = np.nan, np.nan, np.nan
    if as_list:
        y, u = ([own[: 30 if i % 5 == 0 else 40] for i, own in enumerate(part)] for part in (y, u))
    check(everything(model, y, u), model, y, u)


@pytest.mark.slow
@pytest.mark.parametrize("as_list", [False, True])
def test_many_short_records_with_gaps_of_their_own(as_list):
    """Beside some that share theirs, and in a list some longer ones."""
    model, y, u = case(7, 150, 40 if as_list else 31)
    rng = np.random.default_rng(0)
    y[5:][rng.random(y[5:].shape) < 0.3] = np.nan
    if as_list:
        lengths = [*[31] * 5, 40, 32, 1, *rng.integers(15, 32, 142)]
        y, u = ([own[:N] for own, N in zip(part, lengths, strict=True)] for part in (y, u))
    check(everything(model, y, u), model, y, u)


def test_long_records_in_pieces_and_legs(monkeypatch):
    monkeypatch.setattr(stream, "legs_of", lambda y, *_: (split(range(len(y)), len(y), 3), len(y) // 15))
    model, y, u = case(2, 9, 7000, 0.001)
    check(everything(model, y, u), model, y, u)


@pytest.mark.slow
def test_many_records_of_many_independent_outputs_from_a_steady_start():
    model, y, u = case(3, 130, 12, 0.1, 0.0, 2, 140, correlated=False, R=np.eye(140))
    smoothed = cj.rts_smoother(model, y, u)
    close(smoothed.mean, [cj.rts_smoother(model, *own).mean for own in zip(y, u, strict=True)])
    close(smoothed.loglik, sum(cj.loglik(model, *own) for own in zip(y, u, strict=True)))


def test_records_that_share_their_gaps_share_their_covariances():
    model, y, u = case(4, 20, 50, 0.1)
    cov = cj.rts_smoother(model, y, u).cov
    assert cov.shape == (20, 50, 3, 3) and np.shares_memory(cov[0], cov[19]) and not cov.flags.writeable


def test_a_fault_in_any_lane_is_raised():
    model, y, u = case(5, 12, 10)
    y[10, 3] = 1e200
    with pytest.raises(ValueError, match="too large"):
        cj.loglik(model, y, u)
    y[10, 3] = np.inf
    with pytest.raises(ValueError, match="record 10: y is inf"):
        cj.loglik(model, y, u)


@pytest.fixture(scope="module")
def traced():
    """In three pieces."""

    def results(model, y, u):
        smoothed, filtered = cj.rts_smoother(model, y, u), cj.kalman_filter(model, y, u)
        return smoothed.mean, smoothed.lag_cov, filtered.mean, filtered.cov, cj.loglik(model, y, u)

    def slopes(F, R, y, u, model):
        return jax.grad(lambda F, R, y, u: cj.loglik(model.replace(F=F, R=R), y, u), range(4))(F, R, y, u)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pieces, "_ROW_NUMBERS", 0)
        yield results, jax.jit(jax.vmap(results, (None, 0, 0))), slopes


@pytest.mark.slow
@given(st.integers(0, 10**6), st.sampled_from([0, 0.2]), st.sampled_from([0.0, 1e4]), st.booleans())
def test_vmap_over_records(traced, seed, gaps, width, one_differs):
    (results, batched, _), (model, y, u) = traced, case(seed, 5, 40, gaps, width)
    y[3, 20] = np.nan if one_differs else y[3, 20]
    for found, *alone in zip(
        batched(model, y, u), *(results(model, *own) for own in zip(y, u, strict=True)), strict=True
    ):
        close(found, alone)


@pytest.mark.slow
def test_the_gradient_of_a_stack_matches_differences(traced):
    model, y, u = case(6, 5, 40, 0.1, 0.0)
    rng, slopes = np.random.default_rng(0), jax.jit(lambda *at: traced[2](*at, model))
    for differs in (False, True):
        y[2, 10] = np.nan if differs else y[2, 10]
        at = np.asarray(model.F), np.asarray(model.R), y, u
        steps = rng.standard_normal((3, 3)), at[1], rng.standard_normal(y.shape), rng.standard_normal(u.shape)
        ends = ([part + h * step for part, step in zip(at, steps, strict=True)] for h in (1e-6, -1e-6))
        ahead, behind = (cj.loglik(model.replace(F=F, R=R), y, u) for F, R, y, u in ends)
        close(sum(map(np.vdot, slopes(*at), steps, strict=True)), (ahead - behind) / 2e-6, 1e-6)


@pytest.mark.slow
def test_a_known_model_inside_jit_is_checked_and_keeps_a_wide_P0_exact():
    model = cj.Model([[1, 1], [0, 1]], [1, 0], 1e-4 * np.eye(2), 1e-4, P0=1e16 * np.eye(2))
    y = draw(model.replace(P0=np.eye(2)), 30, np.random.default_rng(0))
    close(jax.jit(lambda y: cj.loglik(model, y))(y), cj.loglik(model, y))
    with pytest.raises(ValueError, match="not detectable"):
        jax.jit(functools.partial(cj.loglik, cj.Model(np.diag([0.5, 2]), [1, 0], np.eye(2), 1)))(y)
