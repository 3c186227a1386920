"""The information behind a fit's error bars, at known parameters."""

import numpy as np
import pytest
from dense import dense_fisher, dense_gauss_newton, scaled_gap
from reference import draw, random_model

import canonjax as cj
from canonjax.estimate.entries import linearise
from canonjax.estimate.error_bars import exact_information, quick_information
from canonjax.estimate.problem import Problem
from canonjax.estimate.sensitivity import record_information
from canonjax.estimate.uncertainty import RANK_TOLERANCE, scaled_spectrum
from canonjax.forms.layout import layout_of
from canonjax.kalman.system import System
from canonjax.study.truth import true_values
from canonjax.systems.concrete import as_concrete

FREE = cj.forms.free(2, noise="correlated")


def posed(start, lengths, gaps=0.0, **changes):
    """A model whose offsets are those that a fit would use, its records, and its linearisation."""
    rng = np.random.default_rng(1)
    us = [rng.standard_normal((N, 1)) for N in lengths]
    model = random_model(rng, 2, 2, 1, 0.5, True, delay=2, u_offset=np.concatenate(us).mean(0), **changes)
    ys = [np.where(rng.random((len(u), 2)) < gaps, np.nan, draw(model, len(u), rng, u)) for u in us]
    layout, problem = layout_of(FREE, 2, 1, True, start), Problem(ys, us, True, (2,))
    values = layout.uncentred(true_values(layout, as_concrete(model), np.zeros(0)), -problem.scaling.y_mean)
    return model, layout, problem, linearise(layout, values, problem.variances), list(zip(ys, us, strict=True))


@pytest.mark.parametrize(
    ("start", "lengths", "gaps", "changes"),
    [
        ("steady", [30], 0.3, {}),
        ("steady", [30], 0.0, {"F": [[1.0, 0.1], [0.0, 0.99]], "Q": 1e-3 * np.eye(2), "S": np.zeros((2, 2))}),
        ("estimated", [3, 9, 5, 1, 12, 7, 4], 0.0, {"x0": [1.0, -1.0], "P0": np.eye(2)}),
        ("estimated", [3, 9, 5, 8, 12, 7, 4], 0.05, {"x0": [1.0, -1.0], "P0": np.eye(2)}),
    ],
    ids=["gaps", "slow filter", "short records", "short records with gaps"],
)
def test_the_scan_matches_the_dense_gaussian(start, lengths, gaps, changes):
    model, layout, problem, point, records = posed(start, lengths, gaps, **changes)
    expected = sum(dense_gauss_newton(model, layout.names, y, u) for y, u in records)
    assert scaled_gap(exact_information(point, problem), expected) < 1e-6
    assert quick_information(layout, point, problem) is None


def test_a_diffuse_first_state_is_a_nuisance_of_each_record():
    model, layout, problem, point, records = posed("diffuse", [40, 25], 0.1, x0=[5.0, -3.0])
    count, expected = len(layout.names), 0
    for y, u in records:
        shift = cj.rts_smoother(model.replace(x0=np.zeros(2), P0_diffuse=1e9 * np.eye(2)), y, u).mean[0]
        joint = dense_gauss_newton(model.replace(x0=shift), [*layout.names, "x0[0]", "x0[1]"], y, u)
        cross = joint[count:, :count]
        expected += joint[:count, :count] - cross.T @ np.linalg.solve(joint[count:, count:], cross)
    assert scaled_gap(exact_information(point, problem), expected) < 1e-6


def test_the_lag_sums_match_the_scan_and_neither_fixes_the_basis():
    _, layout, problem, point, _ = posed("diffuse", [3000], x0=[50.0, -30.0])
    quick, exact = quick_information(layout, point, problem), exact_information(point, problem)
    assert scaled_gap(quick, exact) < 1e-10
    for matrix in (quick, exact):
        assert (np.abs(scaled_spectrum(matrix)[0]) < RANK_TOLERANCE / 10).sum() == 4 + 3


def test_a_huge_first_state_leaves_the_rank_alone():
    _, _, problem, point, _ = posed("diffuse", [300], x0=[5e5, -3e5])
    assert (np.abs(scaled_spectrum(exact_information(point, problem))[0]) < RANK_TOLERANCE / 10).sum() == 4 + 3


@pytest.mark.parametrize("Q", [0.0, 1e-9, 1e-4])
def test_a_trend_with_hardly_any_noise_keeps_an_error_bar_on_its_variance(Q):
    model, N = cj.Model(1, 1, Q, 1, P0=np.sqrt(Q + Q * Q / 4) + Q / 2), 100
    bound = cj.cramer_rao(model, cj.forms.custom(F=[[1]], H=[[1]]), N, start="diffuse", offset=True)
    dense = dense_fisher(model, ["Q[0,0]", "R[0,0]", "P0[0,0]"], np.zeros((N, 0)))
    assert bound.names == ("y_offset[0]", "Q[0,0]", "R[0,0]") and bound.rank == 2
    np.testing.assert_allclose(bound.params_stderr, [np.nan, *np.sqrt(np.diag(np.linalg.inv(dense)))[:2]], rtol=1e-4)


def test_precise_outputs_that_outnumber_the_states_cost_the_information_no_digits():
    """Moving H out of its range tells ever more as R vanishes. What is left for H's scale has a limit."""
    rng = np.random.default_rng(0)
    H = rng.standard_normal((4, 2))
    theta = np.zeros((2, 6, 2))
    theta[:, 2:] = rng.standard_normal((4, 2))
    theta[0, 2:] += H
    directions = System(theta, np.zeros((2, 6, 6)), np.zeros((2, 2)), np.zeros((2, 2, 2)), None)

    def left_for_the_scale(noise):
        system = System.of(cj.Model(0.5 * np.eye(2), H, np.eye(2), noise * np.eye(4), P0=np.eye(2)))
        return 1 / np.linalg.inv(record_information(system, directions, [np.zeros((50, 4))]))[0, 0]

    assert left_for_the_scale(1e-10) == pytest.approx(left_for_the_scale(1e-5), rel=1e-3)
