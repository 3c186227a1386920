"""What large models use in place of the information matrix, tried on small ones, where that matrix can check it."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import dense_posterior, draw

import canonjax as cj
from canonjax.estimate import objective
from canonjax.estimate.axes import assessment, move_along
from canonjax.estimate.kronecker import partition_of
from canonjax.estimate.problem import Problem, Route
from canonjax.forms.layout import layout_of
from canonjax.forms.slots import Slots, named

PATTERNS = {
    "full": [[None, None], [None, None], [None, None]],
    "with an offset": [[None, None, 0.0], [None, None, 0.0], [None, None, None]],
    "staircase": [[None, 0.0, 0.0], [None, None, 1.0], [None, None, None]],
    "tied": [["a", None, None], [0.0, None, None], [None, 0.0, "a"]],
    "all tied": [["a", 0.0], [0.0, "a"]],
}


@pytest.mark.parametrize("pattern", PATTERNS)
def test_the_blockwise_solution_is_that_of_the_dense_normal_equations(pattern):
    slots = Slots.of(named("X", np.array(PATTERNS[pattern], dtype=object)))
    solve = jax.jit(partition_of(slots).solve)
    slopes = np.array([(slots.index == k).ravel() for k in range(slots.count)], dtype=float)

    @given(st.integers(0, 2**32 - 1))
    def check(seed):
        rng = np.random.default_rng(seed)
        roots = (rng.standard_normal((k, 2 * k + 3)) * 10.0 ** rng.integers(-3, 4, (k, 1)) for k in slots.index.shape)
        left, right = (root @ root.T for root in roots)
        normal = slopes @ np.kron(left, right) @ slopes.T
        scale = np.sqrt(np.diagonal(normal))
        wanted = rng.standard_normal(slots.count)
        np.testing.assert_allclose(solve(left, right, normal @ (wanted / scale)) * scale, wanted, atol=1e-8)

    check()


def test_the_offsets_axes_have_about_unit_curvature_beside_a_slow_mode():
    model = cj.Model(0.9, [[1], [2], [-1]], 1, 0.1 * np.eye(3))
    y, layout = draw(model, 400, np.random.default_rng(0)), layout_of(cj.forms.free(1), 3, 0, True, "steady")
    data = Problem([y], [y[:, :0]], True, ()).data(route := Route("lags", 64))

    @jax.jit
    def steps(x):
        local = assessment(layout, data, x, *objective.expect_at(layout, route, data, x, model.Q), x, True)
        return jax.vmap(lambda v: move_along(layout, local.axes, v))(np.eye(len(x)))

    found = np.asarray(steps(layout.coordinates(layout.values_of_model(model))))
    assert np.linalg.matrix_rank(found) == layout.size
    for step in found[4:7, 4:7]:
        low, middle, high = (dense_posterior(model, y + sign * step)[0] for sign in (-1, 0, 1))
        assert 2 * middle - low - high == pytest.approx(1, abs=0.3)


def driven(seed, N):
    rng = np.random.default_rng(seed)
    model = cj.Model(
        [[0.5, 0.3], [-0.3, 0.4]], rng.standard_normal((3, 2)), np.eye(2), np.diag([1, 0.5, 2]), B=[[1.0], [0.5]]
    )
    u = rng.standard_normal((N, 1))
    return np.asarray(cj.simulate(model, N, key=jax.random.key(seed), u=u).y) * [1e-3, 1, 1e3] + 5, u


@pytest.mark.slow
def test_a_climb_in_a_free_basis_ends_at_the_canonical_maximum(monkeypatch):
    form, (y, u) = cj.forms.ljung([1, 2, 2], noise="innovations"), driven(0, 6000)
    usual = cj.fit(y, form, u=u)
    monkeypatch.setattr(objective, "_COSTLY", 0)
    fit = cj.fit(y, form, u=u)
    assert fit.converged and fit.trace.loglik[0] == pytest.approx(usual.loglik, abs=1e-4)
    assert usual.trace.loglik[0] < usual.loglik - 0.01
    np.testing.assert_allclose(fit.model.F, usual.model.F, atol=1e-3)


@pytest.mark.slow
def test_without_the_information_matrix_the_maximum_is_the_same(monkeypatch):
    form, y = cj.thesis.experiment(1).form, draw(cj.thesis.experiment(1).model, 5000, np.random.default_rng(0))
    usual = cj.fit(y, form)
    monkeypatch.setattr(objective, "_LARGE", 0)
    fit = cj.fit(y, form)
    assert fit.converged and fit.loglik == pytest.approx(usual.loglik, abs=1e-4)
    assert not cj.fit(y, form, max_iter=10).converged
