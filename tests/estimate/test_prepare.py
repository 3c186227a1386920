import numpy as np
import pytest
import scipy.signal
from hypothesis import given
from hypothesis import strategies as st

from canonjax.estimate.gaps import fill_gaps
from canonjax.estimate.prepare import scaled, scaled_pieces, scaling_of
from canonjax.estimate.screening import unfit_reason
from canonjax.records import Labels

RNG = np.random.default_rng(0)
A, B, C, U = RNG.standard_normal((4, 3000))
TENTH = np.where(np.arange(3000) % 10, np.nan, 0)


def reason(y, u=(), **options):
    y, u = np.column_stack(y), np.column_stack([np.zeros((len(y[0]), 0)), *u])
    return unfit_reason([y], [u], Labels.numbered(y.shape[1], u.shape[1]), **options)


@pytest.mark.parametrize(
    ("y", "u", "words"),
    [
        ([A, np.nan * A], [], "y2 of y is all missing"),
        ([0 * A + 0.1, B], [], "y1 of y is constant"),
        ([A, 3 + TENTH], [], "y2 of y is constant"),
        ([A], [0 * U + 1], "u1 of u is constant at 1, expected it to vary: leave it out, or pass offset=False"),
        ([A, B, A], [], "y3 of y duplicates y1"),
        ([A, 1e-6 * A + 5], [], "y2 of y duplicates y1"),
        ([A + TENTH, B + np.roll(TENTH, 1), A + TENTH], [], "y3 of y duplicates y1"),
        ([A, B, C, 1e6 + A - 3 * C], [], "y4 of y is a linear combination of y1, y3,"),
        ([A], [U, 2 * U], "u2 of u duplicates u1"),
        ([A, U], [U], "y2 of y duplicates u1"),
        ([A, np.r_[1, 2, np.nan * A[2:]]], [], "y2 of y has too few samples"),
        ([A[:4], B[:4]], [], "too few samples"),
        (list(np.c_[A, B]), [], "transposed"),
    ],
)
def test_the_cause_is_named(y, u, words):
    assert words in reason(y, u)


def test_hard_but_sound_data_passes():
    ramp = RNG.standard_normal(300_000).cumsum().cumsum()
    assert reason([ramp, ramp + RNG.standard_normal(len(ramp))]) is None
    assert reason([A, A + 1e-8 * B]) is None
    assert reason([1e6 + 1e-6 * A, 1e-6 * B]) is None
    assert reason([A + TENTH, B + np.roll(TENTH, 1)], [np.arange(3000) == 5]) is None
    assert reason([A], [0 * U + 1], offset=False) is None
    steps = [np.zeros((100, 1)), np.ones((100, 1))]
    assert unfit_reason([A[:100, None], B[:100, None]], steps, Labels.numbered(1, 1)) is None


def test_size_limits():
    assert "at most 500" in reason([A], order=501)
    wide = np.broadcast_to(0.0, (5000, 2501))
    assert "at most 2500" in unfit_reason([wide], [wide[:, :0]], Labels.numbered(2501, 0))


@given(st.integers(1, 60), st.sampled_from([1, 2, 3, 12, 80]), st.floats(0, 1))
def test_filling_keeps_what_was_measured(N, m, share):
    rng = np.random.default_rng(N)
    y = np.where(rng.random((N, m)) < share, np.nan, rng.standard_normal((N, m)))
    filled = fill_gaps(y, rng.standard_normal((N, 1)))
    assert np.isfinite(filled).all()
    np.testing.assert_array_equal(filled[~np.isnan(y)], y[~np.isnan(y)])


def test_a_slow_channel_is_filled_from_the_others_and_not_smoothed():
    slow = np.roll(A, 1) + 0.1 * B
    filled = fill_gaps(np.c_[A, slow + TENTH])[:, 1]
    assert np.std(filled - slow) < 0.2
    alone = fill_gaps((A + TENTH)[:, None])[:, 0]
    assert abs(np.corrcoef(alone[1:], alone[:-1])[0, 1]) < 0.3  # 0.98 after linear interpolation


def test_many_channels_that_all_have_gaps_are_filled_from_their_common_factors():
    rng = np.random.default_rng(0)
    whole = np.c_[A, B] @ rng.standard_normal((2, 30)) + 0.1 * rng.standard_normal((3000, 30))
    missing = rng.random(whole.shape) < 0.2
    assert np.std((fill_gaps(np.where(missing, np.nan, whole)) - whole)[missing]) < 0.2  # 0.14 is the least


def test_gaps_follow_a_smooth_channel_and_return_to_the_mean_of_a_rough_one():
    smooth, rough = scipy.signal.lfilter([1], [1, -1.8, 0.81], A) + 100, scipy.signal.lfilter([1], [1, -0.6], B) + 100
    y = np.c_[smooth, rough]
    y[5:1000:7] = y[1500:2500] = np.nan
    filled = fill_gaps(y)
    assert np.std((filled[:, 0] - smooth)[5:1000:7]) < 0.1 * smooth.std()
    assert smooth.min() < filled[:, 0].min() + 1 and filled[:, 0].max() - 1 < smooth.max()
    np.testing.assert_allclose(filled[1600:2400, 1], np.nanmean(y[:, 1]), atol=0.01)


@pytest.mark.parametrize("offset", [True, False])
def test_scaling(offset):
    ys = [1e3 + RNG.standard_normal((N, 2)) * [1, 50] for N in (20_000, 30)]
    us = [2 + RNG.standard_normal((len(y), 2)) for y in ys]
    ys[0][7, 1] = np.nan
    scaling = scaling_of(ys, us, offset)
    zs, with_gaps = (
        [scaled(*own, scaling, (0, 3), fill) for own in zip(ys, us, strict=True)] for fill in (True, False)
    )
    y, u = np.vstack(ys), np.vstack(us)
    np.testing.assert_allclose(scaling.y_mean, offset * np.nanmean(y, 0))
    np.testing.assert_allclose(scaling.u_mean, offset * u.mean(0))
    np.testing.assert_allclose(scaling.y_scale**2, np.nanmean((y - scaling.y_mean) ** 2, 0))
    np.testing.assert_allclose(zs[1][:, :2] * scaling.y_scale + scaling.y_mean, ys[1])
    np.testing.assert_allclose(zs[1][:, 3] * scaling.u_scale[1], np.r_[0, 0, 0, us[1][:-3, 1] - scaling.u_mean[1]])
    assert all(z.flags.c_contiguous and np.isfinite(z).all() and (z[:, -1] == offset).all() for z in zs)

    first, second, third = scaled_pieces(ys, us, scaling, (0, 3), overlap=5, fill=False)
    np.testing.assert_array_equal(np.vstack([first[:-5], second, third]), np.vstack(with_gaps))
    assert np.isnan(first[7, 1])


def test_a_few_values_are_too_few_wherever_they_lie():
    y = np.full((80, 1), np.nan)
    y[:12:3, 0] = [0.3, -1.0, 0.8, 2.0]
    assert "not missing: 4" in unfit_reason([y], [y[:, :0]], Labels.numbered(1, 0), order=2)
