import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from dense import dense_fisher, scaled_gap, with_values
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import random_model

import canonjax as cj
from canonjax.study import fisher

FREE = cj.forms.free(2, noise="correlated")


def plant(seed=0, **changes):
    rng = np.random.default_rng(seed)
    return random_model(rng, n=2, m=2, r=1, correlated=True, **changes), rng.standard_normal((400, 1))


@pytest.mark.slow
@pytest.mark.parametrize(("k", "rank", "count"), [(1, 14, 15), (2, 33, 39), (3, 18, 18), (4, 40, 46)])
def test_ranks_of_the_thesis_systems(k, rank, count):
    model, form, *_ = cj.thesis.experiment(k)
    bound = cj.cramer_rao(model, form, 10_000)
    assert (bound.rank, len(bound.names), bound.null_space.shape) == (rank, count, (count, count - rank))
    for name in ("F", "H", "R", "K", "Sigma_e"):
        assert np.isfinite(getattr(bound.stderr, name)).all()
    assert np.isnan(bound.stderr.Q).any() == (rank < count)
    assert np.abs(bound.information @ bound.null_space).max(initial=0) < 1e-9 * np.abs(bound.information).max()


def test_bounds_of_the_first_experiment():
    model, form, K, Sigma_e = cj.thesis.experiment(1)
    bound = cj.cramer_rao(model, form, 10_000)
    np.testing.assert_allclose(bound.stderr.F[2], [0.0311, 0.0345, 0.0612], atol=1e-4)
    np.testing.assert_allclose(bound.stderr.H[1], [0.0181, 0.0379, 0.0397], atol=1e-4)
    assert not bound.stderr.F[:2].any()
    np.testing.assert_allclose(bound.entries.K, K, atol=1e-4)
    np.testing.assert_allclose(np.diag(bound.stderr.Sigma_e), np.diag(Sigma_e) * np.sqrt(2 / 10_000), rtol=1e-3)
    np.testing.assert_allclose(np.sqrt(np.diag(bound.cov)), bound.params_stderr)
    assert "not determined: Q[1,1]" in repr(bound)
    assert jax.tree.map(np.asarray, bound).rank == 14


@pytest.mark.parametrize(
    ("changes", "steps"),
    [
        ({"delay": 3, "u_offset": [0.5], "x0": [1.0, -2.0]}, 25),
        ({"P0": [[2.0, 0.5], [0.5, 1.0]]}, 25),
        ({"F": [[1.0, 1.0], [0.0, 1.0]], "P0": np.zeros((2, 2))}, 25),
        ({"F": [[1.05, 0.2], [0.0, -0.5]]}, 25),
        ({"Q": [[1.0, 0.0], [0.0, 0.0]], "S": np.zeros((2, 2))}, 25),
        ({}, 2),
        ({"F": [[0.1, 0.05], [0.0, -0.1]], "Q": 0.01 * np.eye(2), "S": np.zeros((2, 2))}, 100),
    ],
    ids=["delay", "known P0", "double integrator", "unstable", "singular Q", "two samples", "extrapolated"],
)
def test_information_matches_the_dense_gaussian(changes, steps):
    model, u = plant(**changes)
    bound = cj.cramer_rao(model, FREE, steps, u=u[:steps], offset=True)
    assert scaled_gap(bound.information, dense_fisher(model, bound.names, u[:steps])) < 1e-6


def test_pieces_of_a_long_record_join(monkeypatch):
    model, u = plant(F=[[1.0, 0.3], [0.0, 0.9]], P0=np.eye(2))
    steps = fisher._PIECE + 2
    u = np.resize(u, (steps, 1))
    before, at, after = (
        cj.cramer_rao(model, FREE, N, u=u[:N], offset=True).information for N in steps - np.r_[3, 2, 1]
    )
    beyond = cj.cramer_rao(model, FREE, steps, u=u, offset=True)
    noise = [i for i, name in enumerate(beyond.names) if name[0] in "QRS"]
    assert scaled_gap((after - at)[np.ix_(noise, noise)], (at - before)[np.ix_(noise, noise)]) < 1e-8
    np.testing.assert_allclose((beyond.information - after)[0, 0], (at - before)[0, 0], rtol=0.2)
    monkeypatch.setattr(fisher, "MOST_WORK", 100)
    with pytest.raises(ValueError, match="steps is too large"):
        cj.cramer_rao(model, FREE, steps, u=u, offset=True)


def test_a_free_basis_hides_the_entries_but_not_the_poles_or_the_response():
    model, u = plant()
    bound, omega = cj.cramer_rao(model, FREE, 400, u=u, offset=True), np.array([0.1, 1.0])
    assert len(bound.names) - bound.rank == 4 + 3  # the basis, and the split of the noise
    assert np.isnan(bound.stderr.F).all() and np.isnan(bound.stderr.K).all() and np.isfinite(bound.stderr.D).all()
    cov = np.linalg.pinv(bound.information, rcond=1e-11)

    def expected(function):
        steps = 1e-6 * np.eye(len(cov))
        ends = [[function(with_values(model, bound.names, side * step)) for step in steps] for side in (1, -1)]
        slopes = np.reshape(np.subtract(*ends) / 2e-6, (len(cov), -1))
        return np.sqrt(np.diag(slopes.T @ cov @ slopes))

    def gain(s):
        return np.array([s.H @ np.linalg.solve(np.exp(1j * w) * np.eye(2) - s.F, s.B) + s.D for w in omega])

    response = bound.frequency_response(omega)
    np.testing.assert_allclose(response.magnitude.stderr.ravel(), expected(lambda s: np.abs(gain(s))), rtol=1e-5)
    np.testing.assert_allclose(response.phase.stderr.ravel(), expected(lambda s: np.angle(gain(s))), rtol=1e-5)
    sizes = expected(lambda s: -np.sort(-np.abs(scipy.linalg.eigvals(s.F))))
    np.testing.assert_allclose(bound.poles().magnitude.stderr, sizes, rtol=1e-5)
    trace_and_entry = bound.delta(lambda model: jnp.array([jnp.trace(model.F), model.F[0, 0]])).stderr
    np.testing.assert_allclose(trace_and_entry, [expected(lambda s: np.trace(s.F))[0], np.nan], rtol=1e-5)


def test_the_delta_method_takes_plain_arguments_and_sees_changed_constants():
    def scaled_pulse(model, steps):
        return factor * cj.systems.impulse_response(model, steps)

    model, u = plant()
    bound = cj.cramer_rao(model, FREE, 400, u=u, offset=True)
    for factor in (1.0, 3.0):
        pulse = bound.delta(scaled_pulse, 2)
        np.testing.assert_allclose(pulse.value, factor * np.array([model.D, np.dot(model.H, model.B)]))
        np.testing.assert_allclose(pulse.stderr[0], factor * bound.stderr.D)


@settings(max_examples=12)
@given(st.integers(0, 100), st.lists(st.integers(-6, 6), min_size=5, max_size=5))
def test_units_change_neither_the_rank_nor_the_bounds(seed, powers):
    (s, u), scales = plant(seed), 10.0 ** np.array(powers)
    x, y, v = scales[:2, None], scales[2:4, None], scales[4]
    rescaled = cj.Model(
        x * s.F / x.T, y * s.H / x.T, x * s.Q * x.T, y * s.R * y.T, x * s.B / v, y * s.D / v, x * s.S * y.T
    )
    plain, scaled = (cj.cramer_rao(m, FREE, 400, u=w, offset=True) for m, w in ((s, u), (rescaled, u * v)))
    assert plain.rank == scaled.rank and (plain.determined == scaled.determined).all()
    np.testing.assert_allclose(scaled.stderr.D, plain.stderr.D * y / v, rtol=1e-5)
    np.testing.assert_allclose(scaled.stderr.Sigma_e, plain.stderr.Sigma_e * y * y.T, rtol=1e-5)


def test_experiments_add_and_a_silent_input_determines_nothing():
    model, u = plant()
    one = cj.cramer_rao(model, FREE, 30, u=u[:30], offset=True)
    for options in ({"u": u[:30], "experiments": 3}, {"u": [u[:30]] * 3}):
        assert (
            scaled_gap(cj.cramer_rao(model, FREE, 30, offset=True, **options).information, 3 * one.information) < 1e-12
        )
    assert np.isnan(cj.cramer_rao(model, FREE, 30, u=0 * u[:30], offset=True).stderr.D).all()


def test_a_physical_form_with_a_prior_against_the_closed_form():
    def autoregression(p):
        return cj.Model(jnp.exp(-1 / p["tau"]), 1.0, p["sigma"] ** 2, 0.0)

    form = cj.forms.physical(autoregression, {"tau": 1, "sigma": 1}, positive=["tau", "sigma"], prior={"tau": (3, 0.1)})
    truth, N = {"tau": 3.0, "sigma": 2.0}, 10**9
    a = np.exp(-1 / 3)
    for model in (truth, autoregression(truth)):
        bound = cj.cramer_rao(model, form, 1000)
        np.testing.assert_allclose(bound.params, [3, 2])
        variances = np.cumsum(a ** (2 * np.arange(999)))  # of y[k] / sigma, from a start at rest
        np.testing.assert_allclose(np.diag(bound.information), [variances.sum() * (a / 9) ** 2 + 100, 2000 / 4])
    assert cj.cramer_rao(truth, form, N).stderr.F.item() == pytest.approx(np.sqrt((1 - a * a) / N), rel=1e-4)
    with pytest.raises(ValueError, match="no parameters were found"):
        cj.cramer_rao(cj.Model(0.5, 2.0, 1.0, 0.0), form, 1000)
    with pytest.raises(ValueError, match="model gives the parameters"):
        cj.cramer_rao({"tau": 1.0}, form, 1000)


def test_a_form_made_again_sees_the_new_value_of_a_constant():
    def autoregression(p):
        return cj.Model(p["a"], gain, p["q"], 0.0)

    truth, forms = {"a": 0.5, "q": 2.0}, []
    for gain in (1.0, 5.0, 5.0):
        forms.append(cj.forms.physical(autoregression, truth))
        assert cj.cramer_rao(truth, forms[-1], 10).entries.Sigma_e.item() == pytest.approx(2 * gain**2)
    assert forms[0] != forms[1] == forms[2]


def test_bad_input_is_refused():
    model, u = plant()
    for message, arguments, options in (
        ("steps must be", (model, FREE, 0), {"u": u}),
        ("u has 400 rows", (model, FREE, 30), {"u": u}),
        ("u", (model, FREE, 30), {}),
        ("form must come from", (model, "free", 400), {"u": u}),
        ("model must be", (np.eye(2), FREE, 400), {"u": u}),
        ("start must be", (model, FREE, 400), {"u": u, "start": "zero"}),
        ("S does not fit", (model, cj.forms.free(2), 400), {"u": u}),
        ("not finite", (model.replace(F=np.diag([9.0, 0.5])), FREE, 400), {"u": u, "offset": True}),
    ):
        with pytest.raises(ValueError, match=message):
            cj.cramer_rao(*arguments, **options)
