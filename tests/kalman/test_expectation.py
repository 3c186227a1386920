import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import dense_posterior, draw, random_model

import canonjax as cj
from canonjax.compiling import small_jit
from canonjax.estimate.objective import fault, first_guess
from canonjax.estimate.problem import Problem, Route
from canonjax.estimate.status import Status
from canonjax.kalman.estep.by_varying import expect_from_scan
from canonjax.kalman.estep.cut import Cut
from canonjax.kalman.estep.power_sums import sums_of_whole
from canonjax.kalman.lags import Padded
from canonjax.kalman.system import System

pytestmark = pytest.mark.usefixtures("without_roots")

expect = small_jit(
    lambda route, system, records: route.expect(system, records, first_guess(system, np.nan * system.F), True),
    static_argnums=0,
)
SCAN = small_jit(lambda system, data: expect_from_scan(system, data, informed=True))


def system_of(model, problem):
    system = System.of(model)
    level = np.r_[np.zeros(model.order), model.y_offset - problem.scaling.y_mean]
    return system._replace(theta=np.c_[system.theta, level])


def problem_of(ys, us=None, offset=False):
    us = us or [y[:, :0] for y in ys]
    return Problem(ys, us, offset, (0,) * us[0].shape[1])


def by_first_trusted_route(system, problem):
    route = problem.route(0)
    while (verdict := fault(found := expect(route, system, problem.data(route).records))) != Status.RUNNING:
        route = problem.route(np.inf if verdict == Status.CANCELS else route.lags + 1)
    return route, found


def by_scan(system, problem):
    return SCAN(system, problem.data(Route("varying", piece=0)).records)


def assert_same_e_step(found, reference):
    """The score is a difference of sums, so it is judged against their size."""
    np.testing.assert_allclose(found.loglik, reference.loglik, rtol=1e-9)
    moment, N = np.asarray(reference.second_moment), reference.signals.samples
    regressors = np.sqrt(np.diag(moment)) + 1e-300
    np.testing.assert_allclose(
        *(e.second_moment / regressors / regressors[:, None] for e in (found, reference)), atol=1e-9
    )
    size = N * np.abs(reference.steady.weight).max() * max(1, np.abs(reference.steady.K).max()) ** 2
    size = max(size, np.abs(reference.score.noise).max())
    np.testing.assert_allclose(found.score.noise / size, reference.score.noise / size, atol=1e-9)
    np.testing.assert_allclose(*(e.score.theta / regressors / np.sqrt(size) for e in (found, reference)), atol=1e-9)


def assert_same_power_sums(found, reference):
    for own, expected in zip(found.signals, reference.signals, strict=True):
        np.testing.assert_allclose(own, expected, atol=1e-9 * np.abs(expected).max())


def in_pieces(z, lengths, size=24):
    return Cut.with_room([own[:N] for own, N in zip(z, lengths, strict=True)], size)


def innovations(F, K):
    K = np.reshape(K, (-1, 1))
    return cj.Model(F, np.eye(1, len(F)), K @ K.T, 1.0, S=K)


def observer(poles):
    F = np.eye(len(poles), k=1)
    F[:, 0] = -np.poly(poles)[1:].real
    return F


def hard_cases():
    ar = observer(0.8 * np.exp(1j * np.pi * np.r_[1:7, -6:0] / 7.3))
    return {
        "slow filter": (cj.Model([[1.0, 0], [0, 0.5]], [[1.0, 1]], np.diag([1e-4, 1e-3]), 1.0), 70_000, "lags"),
        "AR(12)": (innovations(ar, ar[:, 0]), 1000, "lags"),
        "eightfold pole": (innovations(np.eye(8, k=1), -observer([0.5] * 8)[:, 0]), 5000, None),
        "double integrator": (cj.Model([[1.0, 1], [0, 1]], [[1.0, 0]], np.eye(2), 1.0), 40_000, "filter"),
        "20 samples": (cj.Model([[0.5, 1], [0, 0.3]], [[1.0, 0]], np.eye(2), 1.0), 20, "filter"),
        "level of 1e6": (cj.Model([[0.5, 1], [0, 0.3]], [[1.0, 0]], np.eye(2), 1.0, y_offset=1e6), 40_000, "lags"),
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", hard_cases())
def test_the_chosen_route_matches_the_scan(name):
    model, N, kind = hard_cases()[name]
    y = draw(model, N, np.random.default_rng(0))
    problem = problem_of([y], offset=name == "level of 1e6")
    system = system_of(model, problem)
    route, found = by_first_trusted_route(system, problem)
    assert kind in (route.kind, None)
    assert_same_e_step(found, by_scan(system, problem))


def never_forgetting():
    return {
        "constant level": cj.Model([[1.0, 0], [0, 0.5]], [[1.0, 1]], np.diag([0, 1.0]), 1.0),
        "straight line": cj.Model([[1.0, 1], [0, 1]], [[1.0, 0]], np.zeros((2, 2)), 1.0),
        "pure tone": cj.Model([[0.6, 0.8], [-0.8, 0.6]], [[1.0, 0]], np.zeros((2, 2)), 1.0),
        "differenced noise": innovations(np.eye(2, k=1), [-1.0, 0]),
        "zero at 0.9999": innovations(np.eye(2, k=1), [-0.9999, 0]),
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", never_forgetting())
@pytest.mark.parametrize("start", [{"P0_diffuse": 1e4 * np.eye(2)}, {"P0": 3 * np.eye(2)}], ids=["diffuse", "given"])
def test_the_steady_filter_is_exact_though_it_never_forgets(name, start):
    model, rng = never_forgetting()[name].replace(**start), np.random.default_rng(0)
    ys = [draw(model.replace(x0=[1, 0.1]), N, rng) for N in (255, 1, 130)]
    problem = problem_of(ys)
    system = system_of(model, problem)
    found = expect(Route("filter"), system, problem.data(Route("filter")).records)
    np.testing.assert_allclose(found.loglik, cj.loglik(model, ys), rtol=1e-9)
    assert_same_e_step(found, by_scan(system, problem))


@given(st.integers(0, 2**32), st.lists(st.integers(1, 64), min_size=2, max_size=2), st.floats(0.1, 1.2))
def test_the_steady_filter_matches_a_dense_gaussian_at_any_lengths(seed, lengths, radius):
    rng = np.random.default_rng(seed)
    model = random_model(rng, 3, 2, 1, radius=radius, correlated=True, P0_diffuse=10 * np.eye(3))
    z = rng.standard_normal((2, 64, 3)) * (np.arange(64) < np.c_[lengths])[..., None]
    found = expect(Route("filter"), System.of(model), in_pieces(z, lengths))
    reference = SCAN(System.of(model), Padded(z, np.array(lengths)))
    assert_same_e_step(found, reference)
    assert_same_power_sums(found, reference)
    if radius < 1:  # the dense covariance of an unstable system is too ill-conditioned
        dense = sum(dense_posterior(model, own[:N, :2], own[:N, 2:])[0] for own, N in zip(z, lengths, strict=True))
        np.testing.assert_allclose(found.loglik, dense, rtol=1e-10)


@given(st.integers(0, 2**32), st.integers(1, 64), st.sampled_from([0, 0.02, 0.5]), st.sampled_from([0, 10, 1e8]))
def test_the_passes_match_the_scan_whatever_the_gaps(seed, length, gaps, width):
    rng = np.random.default_rng(seed)
    system = System.of(random_model(rng, 3, 2, 1, correlated=True, P0_diffuse=width * np.eye(3)))
    lengths = np.array([64, max(length, 20 * (width > 10))])  # so wide a prior must be narrowed by the record
    seen = (rng.random((2, 64, 2)) >= gaps) & (np.arange(64) < np.c_[lengths])[..., None]
    z = rng.standard_normal((2, 64, 3)) * np.dstack([seen, np.arange(64) < np.c_[lengths]])
    found = expect(
        Route("varying"), system, in_pieces(np.dstack([np.where(seen, z[..., :2], np.nan), z[..., 2]]), lengths)
    )
    reference = SCAN(system, Padded(z, lengths, seen))
    assert_same_e_step(found, reference)
    np.testing.assert_allclose(*(e.score.widening * max(width, 1) for e in (found, reference)), atol=1e-9)
    np.testing.assert_allclose(found.first.logdet, reference.first.logdet, atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("lengths", [(300, 100), (101, 264), (1, 199)])
def test_the_passes_gather_the_power_sums_of_complete_records_as_the_scan_does(lengths):
    rng = np.random.default_rng(0)
    system = System.of(random_model(rng, 3, 2, 1, correlated=True))
    data = Padded(rng.standard_normal((2, 300, 3)), np.array(lengths))
    data = data._replace(z=data.z * data.inside[..., None])
    found = expect(Route("varying"), system, in_pieces(data.z, lengths, 100))  # no whole number of blocks
    assert_same_power_sums(found, SCAN(system, data))


def test_records_past_the_least_room_are_cut_whole():
    z = np.random.default_rng(0).standard_normal((1000, 2))
    for N in (256, 257, 1000):
        cut = Cut.with_room([z[:N], z[:3]], 2)
        for own, length in zip(cut.z.swapaxes(0, 1).reshape(2, -1, 2), (N, 3), strict=True):
            np.testing.assert_array_equal(own, np.pad(z[:length], ((0, len(own) - length), (0, 0))))
        assert (len(cut.z), cut.used) == (128 if N == 256 else 1024, -(-N // 2))


@given(st.integers(0, 2**32), st.lists(st.integers(1, 150), min_size=2, max_size=2))
def test_power_sums_of_whole_records_hold_every_pair_of_samples(seed, lengths):
    rng = np.random.default_rng(seed)
    A = 0.99 * np.linalg.qr(rng.standard_normal((3, 3)))[0]
    z = rng.standard_normal((2, 150, 4)) * (np.arange(150) < np.c_[lengths])[..., None]
    found = POWER_SUMS(A, Padded(z, np.array(lengths)))
    if max(lengths) > 50:  # else it may be shrunk
        np.testing.assert_array_equal(found.A, A)
    powers = np.array([np.linalg.matrix_power(found.A, d) for d in range(150)])
    lagged = np.array([np.einsum("rka,rkb->ab", z[:, d + 1 :], z[:, : 149 - d]) for d in range(150)])
    np.testing.assert_allclose(found.lagged, np.einsum("dij,dab->iajb", powers, lagged), atol=1e-10)
    for i, N in enumerate(lengths):
        for end, rows in ((found.head, z[i, :N]), (found.tail, z[i, :N][::-1])):
            np.testing.assert_allclose(end[i], np.einsum("da,dij->aij", rows, powers[:N]), atol=1e-10)


@pytest.fixture(scope="module", params=["diffuse", "given"])
def experiments(request):
    rng = np.random.default_rng(1)
    first = {"P0_diffuse": 100 * np.eye(3)} if request.param == "diffuse" else {"P0": np.eye(3), "x0": [1, 2, 3]}
    model = random_model(rng, 3, 2, 1, radius=0.5, correlated=True, **first)
    us = [rng.standard_normal((N, 1)) for N in (100, 70)]
    return model, [draw(model, len(u), rng, u) for u in us], us


def test_lag_sums_of_several_records_match_the_scan_and_a_dense_gaussian(experiments):
    model, ys, us = experiments
    problem = problem_of(ys, us)
    system = system_of(model, problem)
    route, found = by_first_trusted_route(system, problem)
    assert route == Route("lags", 64)
    assert_same_e_step(found, by_scan(system, problem))
    dense = sum(dense_posterior(model, y, u)[0] for y, u in zip(ys, us, strict=True))
    np.testing.assert_allclose(found.loglik, dense, rtol=1e-11)


@pytest.mark.slow
@pytest.mark.parametrize("experiments", ["diffuse"], indirect=True)
@pytest.mark.parametrize("gaps", [False, True])
def test_the_score_is_the_gradient_of_loglik(experiments, gaps):
    model, ys, us = experiments
    ys = [np.where(gaps & (np.random.default_rng(2).random(y.shape) < 0.2), np.nan, y) for y in ys]
    problem = problem_of(ys, us)
    score = by_first_trusted_route(system_of(model, problem), problem)[1].score
    slope = GRADIENT(model, ys, us)
    pairs = [(score.F, slope.F), (score.H, slope.H), (score.B[:, :1], slope.B), (score.D[:, :1], slope.D)]
    pairs += [(2 * score.noise[:3, :3], slope.Q + slope.Q.T), (2 * score.noise[3:, 3:], slope.R + slope.R.T)]
    for found, expected in [*pairs, (2 * score.noise[:3, 3:], slope.S), (score.x0, slope.x0)]:
        np.testing.assert_allclose(found, expected, rtol=1e-8, atol=1e-8)


# The filter's gradient is by autodiff, and shares nothing with the score.
GRADIENT = small_jit(jax.grad(lambda *case: cj.kalman_filter(*case).loglik))
POWER_SUMS = small_jit(lambda A, signals: sums_of_whole(A, signals, informed=True))


def test_many_records_get_little_spare_room():
    cut = Cut.with_room([np.ones((520, 1))] * 3000, 512)
    assert cut.z.nbytes < 1e9 and cut.used == 2 and cut.z[:2].sum() == 520 * 3000
