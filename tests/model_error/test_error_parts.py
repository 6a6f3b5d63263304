"""The parts of the model's error, each against a closed form."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats

from hvi._jax.random import normals_at, seed_of, seeds_at
from hvi._model.standardising import standardiser_of
from hvi._model_error.marginal import Shape, fitted_marginal
from hvi._model_error.through_time import Process
from hvi._model_error.variances import Wavelets, shared_parts

SCALES = np.array([1.5, 8.0, 60.0])
VARIANCES = np.array([0.2, 0.4, 0.3, 0.1])


def covariance(times, variances=VARIANCES):
    lags = np.abs(times[:, None] - times)
    return variances[0] * np.eye(len(times)) + np.exp(-lags[..., None] / SCALES) @ variances[1:]


def uneven_times(rng, count):
    return np.cumsum(rng.choice([1.0, 1.0, 2.0, 17.0], count))


def process(n_lane=1):
    variances = np.broadcast_to(VARIANCES[:, None, None], (4, 1, n_lane))
    return Process(jnp.asarray(SCALES, "f4"), jnp.asarray(variances, "f4"))


def test_the_noise_is_normal_and_independent_over_seeds_counters_and_uses():
    lanes = np.arange(100, dtype=np.uint32)
    seeds = seeds_at(seed_of(0), lanes[:, None], lanes[None])
    each = [normals_at(seeds, row, 3, "float32", use) for row in range(4) for use in range(2)]
    noise = np.concatenate(each)
    assert stats.kstest(noise.ravel(), "norm").pvalue > 1e-3
    neighbours = noise[0, :-1, :-1], noise[0, 1:, :-1], noise[0, :-1, 1:]
    for rows in noise.reshape(len(noise), -1), np.reshape(neighbours, (3, -1)):
        assert_allclose(np.corrcoef(rows), np.eye(len(rows)), atol=0.04)
        assert_allclose(np.corrcoef(rows**2), np.eye(len(rows)), atol=0.04)


def test_steps_have_the_covariance_of_the_terms_at_any_lags():
    rng = np.random.default_rng(0)
    times = uneven_times(rng, 12)
    terms = jnp.zeros((3, 1, 20_000), "f4")
    scores = []
    for lag in np.diff(times, prepend=-np.inf).astype("f4"):
        noise = rng.standard_normal((4, 1, 20_000), "f4")
        terms, score = process(20_000).step(terms, np.full((1, 1), lag), noise)
        scores.append(score[0])
    assert_allclose(np.cov(scores), covariance(times), atol=0.03)


def test_the_smoother_is_the_gaussian_conditional_mean():
    rng = np.random.default_rng(1)
    times = uneven_times(rng, 40)
    values = rng.normal(size=40)
    seen = rng.uniform(size=40) < 0.6
    whole = covariance(times)
    signal = whole - VARIANCES[0] * np.eye(40)
    expected = signal[:, seen] @ np.linalg.solve(whole[np.ix_(seen, seen)], values[seen])
    lags = np.diff(times, prepend=-np.inf)
    rows = (a[:, None, None] for a in (lags.astype("f4"), values.astype("f4"), seen))
    assert_allclose(jax.jit(Process.smoothed)(process(), *rows).ravel(), expected, atol=1e-4)


@pytest.mark.parametrize("count", [1, 2, 7, 13])
def test_the_wavelets_expect_what_the_covariance_gives(count):
    """With the columns of a root of the covariance as series, mean squares add up to the truth."""
    times = uneven_times(np.random.default_rng(count), count)
    series = np.pad(np.linalg.cholesky(covariance(times)).T, ((0, 0), (0, 3)))
    padded = np.broadcast_to(np.pad(times, (0, 3)), series.shape)
    found = Wavelets.of(series, padded, np.full(count, count), SCALES)
    expected = found.expected[0] @ VARIANCES
    contrasts = np.flatnonzero(found.degrees[0, :-1])
    assert len(contrasts) == (count - 1).bit_length()
    assert_allclose(found.observed.sum(axis=0)[contrasts], expected[contrasts])
    assert_allclose(expected[-1], covariance(times).sum() / count)


def drawn_series(rng, times, n_site, variances=VARIANCES):
    root = np.linalg.cholesky(covariance(times, variances))
    return rng.normal(size=(n_site, len(times))) @ root.T


def test_sites_get_the_variances_of_their_own_kind():
    rng = np.random.default_rng(2)
    times = uneven_times(rng, 400)
    kinds = np.array([[0.9, 0.05, 0.03, 0.02], [0.1, 0.1, 0.4, 0.4]])
    series = np.vstack([drawn_series(rng, times, 20, kind) for kind in kinds])
    found = Wavelets.of(series, np.broadcast_to(times, series.shape), np.full(40, 400), SCALES)
    candidates = found.population()
    means = candidates[found.picks(candidates)].reshape(2, -1, 4).mean(axis=1)
    assert_allclose(means, kinds, atol=0.16)


@pytest.mark.parametrize("share", [0.0, 0.5])
def test_the_share_that_sites_have_in_common_is_found(share):
    rng = np.random.default_rng(3)
    times = np.arange(1500.0)
    series = np.sqrt(1 - share) * drawn_series(rng, times, 30)
    series += np.sqrt(share) * drawn_series(rng, times, 1)
    found = shared_parts(series.ravel(), np.tile(times, 30), SCALES, VARIANCES)
    assert found @ VARIANCES == pytest.approx(share, abs=0.07)


def test_a_shape_is_a_distribution_whose_scores_are_normal():
    shape = Shape(*jnp.array([0.3, -0.2, 0.4, -0.3]))
    scores = jnp.linspace(-4, 4, 17)
    assert_allclose(shape.score(shape.error(scores)), scores, atol=1e-5)
    errors = jnp.linspace(-30, shape.error(jnp.array(1.0)), 4001)
    density = np.exp(shape.log_likelihood(errors, False)) / np.sqrt(2 * np.pi)
    assert integrate.trapezoid(density, errors) == pytest.approx(stats.norm.cdf(1), abs=1e-3)
    assert np.exp(shape.log_likelihood(errors[-1], True)) == pytest.approx(stats.norm.cdf(1), 1e-4)


def test_the_network_learns_a_size_that_grows_also_from_censored_errors():
    rng = np.random.default_rng(4)
    read = rng.uniform(-1, 1, (6, 8000))
    errors = np.exp(0.7 * read[0]) * rng.normal(size=8000) + 0.5 * read[2]
    censored = errors < -1
    marginal = fitted_marginal(read, np.maximum(errors, -1), censored, 8000)
    assert np.std(marginal(read).score(errors)) == pytest.approx(1, abs=0.05)
    assert np.corrcoef(marginal(read).log_size, read[0])[0, 1] > 0.9


@pytest.mark.parametrize(
    "make",
    [
        lambda y: dist.Normal(y, 0.3),
        lambda y: dist.StudentT(2.0, y, 0.3),
        lambda y: dist.LogNormal(jnp.log(y), 0.3),
        lambda y: dist.Gamma(9.0, 9.0 / y),
        lambda y: dist.Beta(20 * y, 20 * (1 - y)),
        lambda y: dist.TruncatedNormal(y, 0.1, low=0.0),
    ],
)
def test_any_residual_is_a_possible_observation_and_comes_back(make):
    distribution = make(jnp.array([0.3, 0.5, 0.7]))
    maps = standardiser_of(distribution)
    residuals = jnp.array([-6.0, 0.5, 6.0])
    assert np.isfinite(distribution.log_prob(maps.observations(residuals))).all()
    assert_allclose(maps.residuals(maps.observations(residuals)), residuals, rtol=1e-3)
    quartiles = np.quantile(
        jax.vmap(maps.residuals)(distribution.sample(jax.random.key(0), (2000,))), [0.25, 0.75]
    )
    assert_allclose(quartiles, [-0.7, 0.7], atol=0.3)


def test_counts_and_censored_values_have_no_standardised_residuals():
    y = jnp.ones(3)
    censored = dist.LeftCensoredDistribution(dist.Normal(y, 1.0), y > 0)
    for distribution in dist.Poisson(y), dist.Bernoulli(0.5 * y), censored:
        assert standardiser_of(distribution) is None
