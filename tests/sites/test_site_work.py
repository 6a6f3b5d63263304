"""The search, the other starts and the visit, on likelihoods whose answers are known."""

import dataclasses
import itertools
from collections.abc import Callable

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

from hvi._sites import search, starts, visit
from hvi._sites.factor import Factors, Integrated, Normals, Scatter, frame_of
from hvi._sites.noise import site_keys
from hvi._sites.settings import Space
from hvi._sites.stacks import diagonal_matrix
from hvi._sites.work import Backend, Evaluation


@pytest.fixture(autouse=True)
def as_in_a_fit():
    with np.errstate(all="ignore"):
        yield


@dataclasses.dataclass
class Likelihood:
    """Its gradient is by a complex step, unless one is given."""

    value: Callable
    gradient: Callable | None = None

    def __call__(self, u):
        if self.gradient is not None:
            return Evaluation(u, self.value(u), self.gradient(u))
        steps = 1e-30j * np.eye(len(u))[..., None, None]
        gradient = np.array([self.value(u + step).imag * 1e30 for step in steps])
        return Evaluation(u, self.value(u + 0j).real, gradient)

    explore = __call__


def space_of(*has_effect, n_draw=32):
    size = len(has_effect)
    return Space(has_effect.count(False), has_effect, (0.0,) * size, (1.0,) * size, "f8", n_draw, 1)


def unit_scatter(space):
    return Scatter.of(np.eye(len(space))[:, list(space.has_effect), None])


def known(centres):
    return Normals(centres, np.zeros((len(centres), *centres.shape)))


def keys(step, n_site):
    return site_keys(np.array([0, step], np.uint32), np.arange(n_site, dtype=np.uint32))


def around(likelihood, u, steps):
    """At the points of `difference_points`, for one site."""
    frame = np.diag(steps)[..., None]
    points = np.array(u)[:, None, None] + np.hstack([0 * frame[:, :1], frame, -frame])
    return likelihood(points).cleaned(), frame


def quadratic(matrix):
    return Likelihood(lambda u: -0.5 * np.einsum("i...,ij,j...->...", u, matrix, u))


def test_differences_give_the_curvature_of_a_quadratic():
    matrix = np.array([[4.0, 1.0, -2.0], [1.0, 3.0, 0.5], [-2.0, 0.5, 6.0]])
    found = around(quadratic(matrix), [0.3, -1, 2], [0.01, 0.5, 2])
    assert_allclose(search.curvature(space_of(False, True, True), *found)[..., 0], matrix)


def test_a_negative_curvature_of_a_sites_own_effects_counts_by_its_size():
    found = around(quadratic(np.diag([-1.0, -3.0, 2.0])), [0, 0, 0], [1.0, 1.0, 1.0])
    curvature = search.curvature(space_of(False, True, True), *found)
    assert_allclose(curvature[..., 0], np.diag([-1, 3, 2]), atol=1e-12)


def test_a_wall_on_one_side_hardly_changes_the_curvature():
    wall = Likelihood(lambda u: -0.5 * u[0] ** 2 - np.exp(80 * (u[0] - 0.5)))
    assert search.curvature(space_of(True), *around(wall, [0.0], [1.0])).item() == pytest.approx(3)


def test_the_volume_gives_a_noise_its_lost_degrees_of_freedom():
    """Each effect that the observations pin down takes one away."""
    normal = Likelihood(lambda u: -5 * u[0] - 0.5 * np.exp(-2 * u[0]) * (u[1] ** 2 + u[2] ** 2))
    found = around(normal, [-3.0, 0, 0], [0.1, np.exp(-3), np.exp(-3)])[0]
    assert_allclose(search.volume_slope(space_of(False, True, True), found)[:, 0], [2, 0, 0])


def test_gradients_that_do_not_account_for_the_values_are_not_trusted():
    right = quadratic(np.eye(1))
    wrong = Likelihood(right.value, lambda u: -30 * u)
    trust = [search.smoothness(space_of(True), around(f, [0.5], [2.0])[0]) for f in (right, wrong)]
    assert_allclose(trust, [[1], [0]], atol=1e-4)
    slope = search.slope_by_values(space_of(True), *around(wrong, [0.5], [0.1]))
    assert_allclose(slope, [[-0.5]], rtol=0.01)


def searched(likelihood, space, start, n_step):
    """The factors and the modes under a standard normal, and the loss after each step."""
    modes = search.Modes.at(start)
    factors = Factors.around(start, 0 * start, diagonal_matrix(100 + 0 * start))
    losses = []
    for _ in range(n_step):
        arguments = factors, modes, known(0 * start), unit_scatter(space)
        factors, modes = search.newton_step(Backend(space), likelihood, *arguments)
        losses.append(modes.loss)
    return factors, modes, np.array(losses)


def test_newton_steps_cross_an_exponential_slope_and_never_raise_the_loss():
    """A count of 5 at the rate exp(3 z). The mode is a value of Lambert's W."""
    counts = Likelihood(lambda u: 15 * u[0] - np.exp(3 * u[0]))
    factors, modes, losses = searched(counts, space_of(True), np.array([[-6.0, 0.0, 9.0]]), 12)
    mode = 15 - special.lambertw(9 * np.exp(45)).real / 3
    assert_allclose(modes.u, mode, atol=1e-3)
    assert np.all(np.diff(losses, axis=0) <= 1e-12)
    assert_allclose(factors.precision, 9 * np.exp(3 * mode), rtol=0.1)
    z = np.linspace(-3, 3, 6001)
    evidence = np.log(
        np.trapezoid(np.exp(15 * z - np.exp(3 * z) - z**2 / 2), z) / np.sqrt(2 * np.pi)
    )
    found = search.laplace_losses(factors, modes, unit_scatter(space_of(True)))
    assert_allclose(-found, evidence, atol=0.05)


def test_a_site_with_nothing_finite_gets_no_factor_and_spoils_no_other():
    lost = Likelihood(lambda u: -0.5 * (u[0] - 2) ** 2 * np.array([1, np.nan]))
    factors, modes, _ = searched(lost, space_of(True), np.zeros((1, 2)), 2)
    assert_allclose(modes.u, [[1, 0]])
    assert_allclose([factors.precision.ravel(), factors.shift.ravel()], [[1, 0], [2, 0]])
    assert np.isinf(modes.loss[1])


def test_a_site_follows_a_global_along_a_valley():
    valley = Likelihood(lambda u: -5e3 * (u[0] + u[1] + 0.1 * u[0] ** 2) ** 2)
    space = space_of(False, True)
    factors, modes, _ = searched(valley, space, np.zeros((2, 1)), 3)
    others = np.array([[0.5, -0.3], [0, 0]])[..., None]
    arguments = factors, modes, np.zeros((2, 1)), others, unit_scatter(space)
    u, losses = search.follow(Backend(space), valley, *arguments)
    assert_allclose(u[..., 0], [[0.5, -0.3], [-0.525, 0.291]], atol=1e-3)
    assert_allclose(losses, 0.5 * u[1] ** 2, atol=0.01)


def test_a_bfgs_update_meets_the_secant_equation_or_changes_nothing():
    step = np.array([[1.0, 1.0], [2.0, 2.0]])
    rise = np.array([[0.5, -0.5], [3.0, -3.0]])
    found = starts.bfgs_update(np.eye(2)[..., None], step, rise)
    assert_allclose(found[..., 0] @ rise[:, 0], step[:, 0])
    assert_allclose(found[..., 0], found[..., 0].T)
    assert_allclose(found[..., 1], np.eye(2))


def test_other_starts_find_the_best_of_several_modes():
    bumpy = Likelihood(lambda u: 8 * np.cos(4 * (u[0] - 1)) - 2 * (u[0] - 1) ** 2)
    space = space_of(True)
    centres = np.zeros((1, 50))
    eta = starts.random_starts(space, keys(0, 50), centres, unit_scatter(space))
    arguments = eta, np.full((1, 1, 50), 100.0), centres, unit_scatter(space), 10
    found, loss = starts.descend(Backend(space), bumpy, *arguments)
    assert_allclose(found, 132 / 133, atol=1e-3)
    assert_allclose(loss, 0.5 * 132 / 133 - 8, atol=1e-3)


def test_the_power_lets_no_draw_outweigh_all_others_and_ignores_wild_ones():
    log_ratio = np.zeros((32, 3))
    log_ratio[0] = -1e30, 10 * np.log(32), -np.inf
    assert_allclose(visit.power_for(log_ratio, np.zeros((32, 3))), [1, 0.1, 1])


def test_both_estimates_give_the_moments_of_a_tilted_normal():
    """With r = eps / 2 - eps**2 / 2, the target is N(1/4, 1/2)."""
    eps = special.ndtri((np.arange(4000) + 0.5) / 4000)[None, :, None]
    weights = visit.normalised(0.5 * (eps - eps**2)[0])[0]
    by_values = visit.moments_by_values(eps, weights, np.full(weights.shape, 1 / 4000))
    by_gradients = visit.moments_by_gradients(eps, 0.5 - eps, weights)
    for moments in (by_values, by_gradients):
        assert_allclose(moments.marginals().ravel(), [0.25, -0.5], atol=1e-3)


def test_rough_gradients_give_way_to_the_values():
    tally = visit.Tally.empty(2, 1)._replace(roughness=np.diag([0.0, 6.0])[..., None])
    zeros = np.zeros((2, 2, 1))
    estimates = visit.Moments(np.ones((2, 1)), zeros), visit.Moments(np.zeros((2, 1)), zeros)
    frame = np.eye(2)[..., None]
    proposal = visit.Proposal(None, frame, frame, None, None)
    found = visit.blended(space_of(True, True), *estimates, tally, proposal)
    assert_allclose(found.mean[:, 0], [1, 0.25])


def test_a_move_gives_the_moments_of_a_mixture_and_is_bounded():
    proposal = visit.Proposal(np.zeros((1, 2)), np.ones((1, 1, 2)), np.ones((1, 1, 2)), None, None)
    target = visit.Moments(np.array([[0.8, 0.0]]), np.array([[[-0.4, -30.0]]]))
    nothing = Factors(np.zeros((1, 1, 2)), np.zeros((1, 2)))
    factors, share = visit.moved(space_of(True), nothing, proposal, target, np.full(2, 0.5))
    variance = 1 / (1 + factors.precision[0, 0])
    assert_allclose(variance, [0.5 * 1 + 0.5 * 0.6 + 0.25 * 0.8**2, 0.25])
    assert_allclose(variance * factors.shift[0], [0.4, 0])
    assert_allclose(share, [0.5, 0.025])


def visited(likelihood, n_site, n_visit, space=None):
    """The posterior under a standard normal, and the tally."""
    space = space or space_of(True)
    zeros = np.zeros((len(space), n_site))
    factors = Factors(diagonal_matrix(zeros), zeros)
    tally = visit.Tally.empty(len(space), n_site)
    above = known(zeros), unit_scatter(space), visit.Pace(*np.array([0.0, 1, 1]))
    for step in range(n_visit):
        arguments = keys(step, n_site), factors, tally, *above
        factors, tally = visit.visit(Backend(space), likelihood, *arguments)
    return Integrated(factors.precision, above[1].root).posterior(factors.shift, above[0]), tally


HARD = {
    "skewed": Likelihood(lambda u: -4 * np.log(1 + np.exp(-3 * u[0]))),
    "wild draws": Likelihood(lambda u: -np.exp(12 * (u[0] - 0.5))),
    "a step with no gradient": Likelihood(lambda u: -3.0 * (u[0] < 0), np.zeros_like),
    "not finite below a bound": Likelihood(lambda u: np.where(u[0] < 0, np.nan, 0), np.zeros_like),
    "noisy gradients": Likelihood(lambda u: -2 * (u[0] - 1) ** 2, lambda u: 300 * np.sin(1e6 * u)),
}


@pytest.mark.parametrize("name", HARD)
def test_visits_match_the_exact_moments(name):
    z = np.linspace(-8, 8, 16000)
    log = np.nan_to_num(HARD[name].value(z[None]), nan=-np.inf) - z**2 / 2
    weights = special.softmax(log)
    mean = weights @ z
    sd = np.sqrt(weights @ (z - mean) ** 2)
    posterior, tally = visited(HARD[name], 50, 64)
    assert_allclose(posterior.mean.mean(), mean, atol=0.08 * sd)
    assert_allclose(np.sqrt(posterior.covariance).mean(), sd, rtol=0.08)
    assert posterior.mean.std() < 0.1 * sd
    evidence = special.logsumexp(log) + np.log(1e-3 / np.sqrt(2 * np.pi))
    assert_allclose(-tally.loss.mean(), evidence, atol=0.05)


@pytest.mark.parametrize(
    ("value", "tolerance"),
    [
        (lambda u: -2 * (u[1] - 0.5 * u[0] ** 2) ** 2, 0.004),
        (lambda u: -4 * np.log(1 + np.exp(-3 * u[0])) + 0 * u[1], 0.001),
    ],
    ids=["curved", "skewed"],
)
def test_the_errors_of_many_sites_cancel(value, tolerance):
    """Omega follows their mean square, which a million sites know to a tenth of a per cent."""
    u = np.array(np.meshgrid(*[np.linspace(-7, 7, 701)] * 2))
    exact = np.sum(special.softmax(value(u) - np.sum(u**2, axis=0) / 2) * u[0] ** 2)
    space = dataclasses.replace(space_of(True, True), n_site=1_000_000)
    posterior, _ = visited(Likelihood(value), 3000, 32, space)
    assert_allclose(np.mean(posterior.mean[0] ** 2 + posterior.covariance[0, 0]), exact, tolerance)


def test_a_visit_counts_by_its_evidence_unless_the_earlier_one_is_out_of_date():
    tally = visit.Tally.empty(1, 4)._replace(clock=np.array([9.0, 9, 9, 0]))
    log_evidence = np.array([np.log(1.5), -40, 40, 0.3])
    shares = np.full(4, 0.25), np.ones(4)
    share, pooled = visit.pooled_by_evidence(space_of(True), tally, log_evidence, *shares)
    assert_allclose(share, [1 / 3, 1 / 7, 2 / 5, 1 / 4])
    assert_allclose(np.exp(pooled - log_evidence), [0.75, 1.75, 0.625, 1])


def test_a_gaussian_site_becomes_exact_and_settles():
    posterior, tally = visited(Likelihood(lambda u: -1.5 * (u[0] - 1) ** 2), 5, 24)
    assert_allclose([posterior.mean[0], posterior.covariance[0, 0]], [[0.75] * 5, [0.25] * 5], 1e-3)
    assert tally.settled(space_of(True)).all()


@pytest.mark.parametrize(("true_slope", "left"), [(0.0, 0.0), (5000.0, 5000.0)])
def test_a_steep_slope_in_a_global_stays_only_if_the_draws_bear_it_out(true_slope, left):
    space = space_of(False, True)
    likelihood = Likelihood(lambda u: true_slope * u[0] - 1.5 * u[1] ** 2)
    factors = Factors(np.diag([0.0, 3.0])[..., None], np.array([[5000.0], [0.0]]))
    centres = Normals(np.zeros((2, 1)), np.diag([0.01, 0.0])[..., None])
    above = centres, unit_scatter(space), visit.Pace(*np.array([0.0, 1, 1]))
    arguments = keys(0, 1), factors, visit.Tally.empty(2, 1), *above
    after = visit.visit(Backend(space), likelihood, *arguments)[0]
    assert_allclose(after.shift[:, 0], [left, 0], atol=1e-6)
    assert_allclose(after.precision, factors.precision, atol=1e-6)


@pytest.mark.parametrize("off", [0.5, 1.0, 2.0])
def test_mending_a_wrong_slope_in_a_global_gives_a_site_no_precision_there(off):
    """As among a million sites, which know it to 0.001. The slope would move it by `off` sds."""
    space = space_of(False, True)
    n_site = 20
    sd = 1e-3
    likelihood = Likelihood(lambda u: -1.5 * u[1] ** 2)
    precision = np.diag([0.0, 3.0])[..., None].repeat(n_site, axis=-1)
    factors = Factors(precision, np.outer([off / sd, 0], np.ones(n_site)))
    centres = Normals(np.zeros((2, n_site)), np.diag([sd**2, 0.0])[..., None].repeat(n_site, -1))
    above = centres, unit_scatter(space), visit.Pace(*np.array([0.0, 1, 1]))
    arguments = keys(0, n_site), factors, visit.Tally.empty(2, n_site), *above
    after = visit.visit(Backend(space), likelihood, *arguments)[0]
    assert_allclose(after.precision[0, 0], 0, atol=1)
    assert np.all(np.abs(after.shift[0]) < 0.5 * off / sd)


def test_a_shared_step_does_not_take_a_site_along_by_an_outdated_factor():
    space = space_of(False, True)
    precision = np.array([[100.0, -20], [-20, 9]])[..., None].repeat(2, axis=-1)
    modes = search.Modes.at(np.zeros((2, 2)))._replace(gain=np.array([0.0, 1e6]))
    centres = Normals(modes.u, np.diag([1e-4, 0.0])[..., None].repeat(2, axis=-1))
    factors = Factors(precision, np.zeros((2, 2)))
    frame = search.difference_points(space, factors, modes, centres, unit_scatter(space))[1]
    assert_allclose(frame[1, 0] / frame[0, 0], [20 / (9 + 1) / 1.1, 0], atol=0.01)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_a_sites_own_curvature_is_positive_wherever_its_shared_coordinates_stand(order):
    order = np.array(order)
    moved = np.ix_(order, order)
    space = space_of(*np.array([False, True, True])[order].tolist())
    saddle = np.array([[9.0, 4.0, -5.0], [4.0, 2.0, -4.0], [-5.0, -4.0, 1.0]])[moved]
    covariance = np.array([[1.0, -0.8, 0.5], [-0.8, 1.0, -0.3], [0.5, -0.3, 1.0]])[moved]
    frame = frame_of(space, Normals(np.zeros((3, 1)), covariance[..., None]))
    assert_allclose(frame[..., 0] @ frame[..., 0].T, covariance)
    own = np.flatnonzero(space.has_effect)
    assert not frame[order == 0][:, own].any()
    points = np.hstack([0 * frame[:, :1], frame, -frame])
    curvature = search.curvature(space, quadratic(saddle)(points).cleaned(), frame)[..., 0]
    assert np.linalg.eigvalsh(curvature[np.ix_(own, own)]).min() > 0
