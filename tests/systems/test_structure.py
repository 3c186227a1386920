import control
import numpy as np
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from reference import as_numpy, dense_posterior, random_model
from structured import in_wild_units, moved, random_basis, scrambled

import canonjax as cj
from canonjax import systems

seeds = st.integers(0, 2**32)


def padded(rng, n, m):
    """n states that matter, then two that nothing moves, then two that no output shows."""
    s = as_numpy(random_model(rng, n + 4, m, 2, correlated=True))
    F, H, B, Q, S = (np.array(a) for a in (s.F, s.H, s.B, s.Q, s.S))
    idle = slice(n, n + 2)
    F[idle, :n] = F[: n + 2, n + 2 :] = H[:, n + 2 :] = B[idle] = Q[idle] = Q[:, idle] = S[idle] = 0
    return cj.Model(0.9 * F / np.abs(np.linalg.eigvals(F)).max(), H, Q, s.R, B, s.D, S)


def test_matrices_and_gramians_match_python_control():
    model = random_model(np.random.default_rng(0), 4, 2, 3)
    s = as_numpy(model)
    assert_allclose(systems.observability_matrix(model), control.obsv(s.F, s.H))
    assert_allclose(systems.controllability_matrix(model), control.ctrb(s.F, s.B))
    assert_allclose(systems.observability_gramian(model), control.dlyap(s.F.T, s.H.T @ s.H))
    for by, drive in (("inputs", s.B @ s.B.T), ("noise", s.Q), ("both", s.B @ s.B.T + s.Q)):
        assert_allclose(systems.controllability_gramian(model, by), control.dlyap(s.F, (drive + drive.T) / 2))
    with pytest.raises(ValueError, match="pole of modulus 1;"):
        systems.observability_gramian(cj.Model(1, 1, 1, 1))


def test_controllability_by_inputs_and_by_noise():
    model = cj.Model(np.diag([0.5, 0.2]), [1, 1], np.diag([0, 1]), 1, B=[1, 0])
    assert [systems.is_controllable(model, by) for by in ("auto", "inputs", "noise", "both")] == [False] * 3 + [True]
    assert systems.is_controllable(cj.thesis.experiment(1).model)
    assert not systems.is_controllable(cj.thesis.experiment(1).model, "inputs")


@given(st.integers(1, 6), st.integers(1, 3), st.sampled_from([in_wild_units, scrambled]), st.booleans(), seeds)
def test_hidden_states_are_found_in_any_basis_and_units(n, m, hide, noisy, seed):
    rng = np.random.default_rng(seed)
    model = padded(rng, n, m)
    model = hide(model if noisy else model.replace(Q=0 * np.eye(n + 4), R=0 * np.eye(m), S=None), rng)
    assert not systems.is_observable(model)
    assert not systems.is_controllable(model, "both")
    reduced = systems.minimal(model)
    assert reduced.order == n
    assert systems.is_observable(reduced)
    assert systems.is_controllable(reduced, "both")
    assert systems.minimal(reduced) is reduced
    assert systems.same_system(reduced, model)


@pytest.mark.parametrize(
    ("start", "order"), [({}, 3), ({"x0": np.ones(7)}, 5), ({"P0": np.eye(7)}, 5), ({"P0_diffuse": np.eye(7)}, 5)]
)
def test_minimal_keeps_the_likelihood(start, order):
    rng = np.random.default_rng(1)
    model = moved(padded(rng, 3, 2).replace(delay=(1, 0), y_offset=(1, 2), **start), random_basis(rng, 7))
    y, u = rng.standard_normal((2, 12, 2))
    assert systems.minimal(model).order == order
    assert_allclose(dense_posterior(systems.minimal(model), y, u)[0], dense_posterior(model, y, u)[0], rtol=1e-10)


def test_the_steady_start_moves_an_unstable_mode_that_gets_no_noise():
    model = cj.Model(np.diag([1.5, 0.5, 0.2]), [1, 1, 1], np.diag([0, 1, 0]), 1)
    y = np.random.default_rng(2).standard_normal((8, 1))
    reduced = systems.minimal(model)
    assert_allclose(systems.poles(reduced), [1.5, 0.5])
    # SciPy's balancing of the Riccati equation fails where rounding stands in for a zero of Q.
    P = scipy.linalg.solve_discrete_are(reduced.F.T, reduced.H.T, reduced.Q, reduced.R, balanced=False)
    assert_allclose(dense_posterior(reduced.replace(P0=P), y)[0], dense_posterior(model, y)[0])


def test_white_noise_keeps_one_idle_state():
    reduced = systems.minimal(cj.Model(0.5 * np.eye(3), np.zeros(3), np.eye(3), 2))
    assert (reduced.F.item(), reduced.H.item(), reduced.R.item()) == (0, 0, 2)
