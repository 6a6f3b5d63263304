"""The population's density, its gradient and its samplers, against dense algebra and quadrature.

Site i has y_i ~ N(u_i, C_i), with u = (a global, two site parameters). So with all effects
integrated out the observations are one normal, whose covariance is written out here.
"""

import dataclasses
import functools
from types import SimpleNamespace

import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, spatial, special, stats

from hvi._jax.programs import Programs
from hvi._model.parameters import Layout, parameter_of
from hvi._population.correction import missed_curvature, missed_slope
from hvi._population.covariance import covariance_of, positive_priors
from hvi._population.density import Conditional, Correction, Linearised
from hvi._population.design import Design, Effect, Links
from hvi._population.draws import split_normal
from hvi._population.hamiltonian import Plan, hamiltonian, stratified_normals, within_basin
from hvi._population.mode import scored
from hvi._population.population import Estimate
from hvi._population.shares import Shares
from hvi._population.terms import Exchangeable, MaternFields, Terms, matern
from hvi._sites.factor import Factors, Scatter
from hvi._sites.visit import Proposal, Sample

N_SITE, SIZE, N_X = 12, 3, 4
PROGRAMS = Programs()


def covariance(effects, shares=None):
    pars = tuple(parameter_of(name, dist.Normal(0.0, 2.0), None) for name in "ab")
    return covariance_of(Layout(pars, ((0, 1),)), effects, None, shares)


def group(n_level, effects, rows):
    node = np.arange(N_SITE)[None] % n_level
    links = Links(node, np.ones((len(rows), 1, N_SITE)), np.zeros(N_SITE, bool))
    return Effect(Exchangeable(covariance(effects)), np.array(rows), links, n_level)


def field(rng):
    knots = rng.uniform(size=(5, 2))
    ranges = positive_priors("range_prior", {"range": dist.LogNormal(-1.0, 1.0)})
    term = MaternFields(spatial.distance.cdist(knots, knots), covariance("b"), ranges, 1.5)
    node = rng.integers(5, size=(2, N_SITE))
    links = Links(node, rng.uniform(size=(1, 2, N_SITE)), np.zeros(N_SITE, bool))
    return Effect(term, np.array([2]), links, 5)


@functools.cache
def model(shared):
    """Around zero, and with the observations and their covariance."""
    rng = np.random.default_rng(0)
    effects = [group(3, "a", [1]), group(4, None, [1, 2]), field(rng)] if shared else []
    terms = Terms(PROGRAMS, [Exchangeable(covariance(None)), *(one.term for one in effects)])
    design = Design(effects, SIZE, N_SITE)
    roots = 0.4 * rng.normal(size=(N_SITE, SIZE, SIZE)) + np.eye(SIZE)
    noise = roots @ roots.swapaxes(1, 2)
    y = 2 * rng.normal(size=(SIZE, N_SITE))
    factors = Factors.around(y, 0 * y, np.moveaxis(np.linalg.inv(noise), 0, -1))
    J = rng.normal(size=(N_SITE, SIZE, N_X))
    above = (
        J,
        np.eye(N_X),
        np.zeros(N_X),
        np.zeros(design.n_value),
        Correction.none(N_X, terms.size),
    )
    linear = Linearised(terms, np.array([1, 2]), design, factors, factors.shift, *above)
    return linear, y.T.ravel(), linalg.block_diag(*noise)


def hypers(linear, count=3):
    return 0.4 * np.random.default_rng(1).normal(size=(linear.terms.size, count))


def dense(shared, hyper):
    """[J Z], the prior covariance of its unknowns, and that of y given those."""
    linear, _, noise = model(shared)
    own, *others = linear.terms.covariances(hyper[:, None])
    prior = np.eye(N_X + linear.design.n_value)
    for part, one, blocks in zip(linear.design.parts, linear.design.effects, others, strict=True):
        at = slice(N_X + part.start, N_X + part.stop)
        prior[at, at] = linalg.block_diag(*np.resize(blocks, (one.shape[0], *blocks.shape[2:])))
    whole = np.hstack([linear.J.reshape(-1, N_X), linear.design.Z.toarray()])
    return whole, prior, noise + np.kron(np.eye(N_SITE), np.pad(own[0, 0], (1, 0)))


each_model = pytest.mark.parametrize("shared", [False, True])


@each_model
def test_the_energy_is_minus_the_log_evidence(shared):
    linear, y, noise = model(shared)
    points = hypers(linear)
    wanted = []
    for hyper in points.T:
        whole, prior, given = dense(shared, hyper)
        wanted.append(stats.multivariate_normal(cov=whole @ prior @ whole.T + given).logpdf(y))
    at_zero = stats.multivariate_normal(cov=noise).logpdf(y)
    assert_allclose(Conditional(linear, points, points[:0]).energy, at_zero - np.array(wanted))


@each_model
def test_the_unknowns_have_the_posterior_of_a_linear_model(shared):
    linear, y, _ = model(shared)
    hyper = hypers(linear)[:, 0]
    whole, prior, given = dense(shared, hyper)
    wanted = np.linalg.inv(np.linalg.inv(prior) + whole.T @ np.linalg.solve(given, whole))
    here = linear.at(hyper)
    assert_allclose(here.mode[0, :, 0], wanted @ whole.T @ np.linalg.solve(given, y), atol=1e-9)
    root = here.system.coloured(np.eye(len(wanted))[None])[0]
    assert_allclose(root @ root.T, wanted, atol=1e-9)
    of_x = here.system.root_of_x[0]
    assert_allclose([of_x @ of_x.T, here.system.of_x[0]], [wanted[:N_X, :N_X]] * 2, atol=1e-9)
    by_site = whole.reshape(N_SITE, SIZE, -1)
    assert_allclose(here.at_sites[0], by_site @ wanted @ by_site.swapaxes(1, 2), atol=1e-9)


@each_model
def test_the_gradient_is_that_of_the_energy(shared):
    linear = model(shared)[0]
    rng = np.random.default_rng(2)
    size = linear.terms.size
    own = 0.1 * rng.normal(size=(size, size))
    correction = Correction(np.zeros(size), own[0], own + own.T, rng.normal(size=(N_X, size)))
    linear = dataclasses.replace(linear, correction=correction)

    def at(points):
        return Conditional(linear, points[1:], points[:1]).with_gradient()

    point = np.vstack([[[0.3]], hypers(linear, 1)])
    steps = 1e-5 * np.eye(len(point))
    wanted = (at(point + steps)[0] - at(point - steps)[0]) / 2e-5
    assert_allclose(np.vstack(at(point)[1:])[:, 0], wanted, atol=1e-5)


@each_model
def test_the_average_information_is_that_of_the_dense_model(shared):
    linear, y, _ = model(shared)
    hyper = hypers(linear)[:, 0]

    def marginal(hyper):
        whole, prior, given = dense(shared, hyper)
        return whole @ prior @ whole.T + given

    steps = 1e-6 * np.eye(len(hyper))
    precision = np.linalg.inv(marginal(hyper))
    pushes = np.array([(marginal(hyper + h) - marginal(hyper - h)) @ precision @ y for h in steps])
    information, response = linear.at(hyper).average_information()
    assert_allclose(information, 0.5 * pushes @ precision @ pushes.T / 4e-12, atol=1e-4)
    modes = [linear.at(hyper + h).mode[0, :, 0] - linear.at(hyper - h).mode[0, :, 0] for h in steps]
    assert_allclose(response, np.transpose(modes) / 2e-6, atol=1e-4)


def test_scoring_never_loses_and_ends_at_the_mode():
    linear = model(True)[0]
    now = Estimate(*[None] * len(Estimate._fields))._replace(hyper=5 * hypers(linear)[:, 0])
    here = linear.at(now.hyper)
    energies = [here.with_gradient()[0]]
    for _ in range(30):
        now, here, _ = scored(now, linear, here)
        energies.append(here.with_gradient()[0])
    assert np.all(np.diff(energies, axis=0) <= 0)
    assert np.abs(here.with_gradient()[2][:, 0] * now.hyper_sd).max() < 0.1


def test_factors_that_leave_no_posterior_raise_nothing():
    linear = model(True)[0]
    upwards = Factors(-linear.factors.precision, linear.factors.shift)
    with np.errstate(all="ignore"):
        here = dataclasses.replace(linear, factors=upwards).at(hypers(linear)[:, 0])
        assert not here.is_trusted.any()


@pytest.mark.parametrize(
    "shares, of_sds",
    [
        (None, stats.expon(scale=2 / np.sqrt(6))),
        (Shares((2, 2), (False, False)), stats.expon(scale=2 / np.sqrt(12))),
        (Shares((2, 2), (True, True)), stats.halfcauchy(scale=2)),
    ],
    ids=["alone", "beside a group", "outside the sharing"],
)
def test_the_default_priors_of_the_sds_and_their_correlation(shares, of_sds):
    terms = Terms(PROGRAMS, [Exchangeable(covariance(None, shares))])
    hyper = hypers(model(False)[0])
    sd = np.exp(hyper[:2])
    correlation = hyper[2] / np.hypot(1, hyper[2])
    wanted = np.sum(of_sds.logpdf(sd) + hyper[:2], axis=0)
    wanted += stats.beta(2, 2, -1, 2).logpdf(correlation) - 1.5 * np.log1p(hyper[2] ** 2)
    assert_allclose(terms.neg_log_prior(hyper)[0], -wanted)


@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5])
def test_the_matern_correlation_is_its_bessel_function(nu):
    z = np.sqrt(2 * nu) * np.array([0.1, 1.0, 3.0])
    wanted = 2 ** (1 - nu) / special.gamma(nu) * z**nu * special.kv(nu, z)
    assert_allclose(matern(nu, z / np.sqrt(2 * nu)), wanted)


def test_chains_draw_a_skewed_density_from_a_rough_start():
    """The logs of gamma variables."""
    shapes = np.array([[2.0], [30.0]])

    def density(points):
        return np.sum(np.exp(points) - shapes * points, axis=0), np.exp(points) - shapes

    root = np.diag(shapes[:, 0] ** -0.5)
    draws = hamiltonian(np.random.default_rng(0), density, np.log(shapes), root, Plan(64, 8, 64))
    sd = np.sqrt(special.polygamma(1, shapes[:, 0]))
    assert_allclose((draws.mean(axis=1) - special.digamma(shapes[:, 0])) / sd, 0, atol=0.05)
    assert_allclose(draws.std(axis=1), sd, rtol=0.06)


def test_the_split_normal_is_nearer_to_the_posterior_than_the_normal():
    linear = model(False)[0]
    now = Estimate(*[None] * len(Estimate._fields))._replace(hyper=np.zeros(3))
    here = linear.at(now.hyper)
    for _ in range(10):
        now, here, _ = scored(now, linear, here)
    noise = stratified_normals(np.random.default_rng(0), 3, 4000)
    wide = now.hyper[:, None] + 2 * now.hyper_sd[:, None] * noise
    energy = Conditional(linear, wide, wide[:0]).energy + linear.terms.neg_log_prior(wide)[0]
    exact = wide @ special.softmax(0.5 * np.sum(noise**2, axis=0) - energy)
    found = now.hyper + split_normal(linear, now.hyper, np.diag(now.hyper_sd**-2), noise).mean(1)
    assert np.linalg.norm(found - exact) < 0.5 * np.linalg.norm(now.hyper - exact)


def test_the_missed_slope_and_curvature_are_those_of_the_exact_evidence():
    """One site with a logistic likelihood, whose factor has matched its moments."""
    z = np.linspace(-14, 14, 8001)

    def log_evidence(log_likelihood, centre, log_sd):
        return special.logsumexp(log_likelihood + stats.norm.logpdf(z, centre, np.exp(log_sd)))

    exact = 4 * special.log_expit(z)
    weights = special.softmax(exact - z**2 / 8)
    mean = weights @ z
    variance = weights @ (z - mean) ** 2
    factors = Factors(np.full((1, 1, 1), 1 / variance - 0.25), np.full((1, 1), mean / variance))
    gaussian = factors.shift.item() * z - 0.5 * factors.precision.item() * z**2

    def missed(centre, step):
        return np.subtract(*(log_evidence(f, centre, np.log(2) + step) for f in (exact, gaussian)))

    h = 1e-3
    own = (missed(0, h) + missed(0, -h) - 2 * missed(0, 0)) / h**2
    cross = (missed(h, h) - missed(h, -h) - missed(-h, h) + missed(-h, -h)) / (4 * h**2)
    sd = np.sqrt(variance)
    eps = ((z - mean) / sd)[:, None]
    residual = sd * (4 * special.expit(-z) - factors.slope(z[None])[0])
    frame = np.full((1, 1, 1), sd)
    proposal = Proposal(np.full((1, 1), mean), frame, 1 / frame, -0.5 * eps**2, None)
    sample = Sample(eps[None], (exact - gaussian)[:, None], residual[None, :, None])
    terms = Terms(PROGRAMS, [Exchangeable(covariance("a"))])
    linear = dataclasses.replace(model(False)[0], terms=terms, rows=np.array([0]))
    above = linear, np.log([2.0]), Scatter.of(np.full((1, 1, 1), 2.0))
    found = missed_curvature(*above, factors, np.zeros((1, 1)), proposal, sample)
    assert_allclose(np.ravel(found), [own, cross], rtol=1e-3)
    population = SimpleNamespace(rows=[0], scatter=lambda h: Scatter.of(np.exp(h)[:, None, None]))
    steps = np.array([0.3])
    slope = missed_slope(population, np.log([2.0]), steps, np.zeros((1, 1)), proposal, sample)
    assert_allclose(slope, (missed(0, 0.3) - missed(0, -0.3)) / 0.6, rtol=1e-3)


def test_chains_keep_out_of_a_false_well_beyond_the_basin():
    def density(points):
        well = np.exp(4 * (np.minimum(points[0], 20) - 3))
        return 0.5 * points[0] ** 2 - well, points - 4 * well

    centre = np.zeros((1, 1))
    arguments = centre, np.array([[1.6]]), Plan(64, 8, 64)
    assert hamiltonian(np.random.default_rng(0), density, *arguments).max() > 3.1  # past the ridge
    draws = hamiltonian(np.random.default_rng(0), within_basin(density, centre), *arguments)
    assert draws.max() < 3.1
    assert_allclose(draws.std(), 1, rtol=0.05)
