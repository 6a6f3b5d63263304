"""Small matrices, factors and noise against NumPy's and SciPy's own results."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from hvi._sites import stacks
from hvi._sites.factor import Factors, Integrated, Normals, Scatter, floored
from hvi._sites.noise import balanced_normals, normals, site_keys

KEY = np.array([3, 4], np.uint32)


def in_numpy(function, *arguments):
    return function(*arguments)


def compiled(function, *arguments):
    with jax.enable_x64():
        return jax.device_get(jax.jit(function)(*arguments))


def positive_definite(size, n_site, seed=0):
    root = np.random.default_rng(seed).normal(size=(n_site, size, size))
    return root @ root.swapaxes(1, 2) + np.eye(size)


def sites_last(a):
    return np.moveaxis(a, 0, -1)


@pytest.mark.parametrize("run", [in_numpy, compiled])
@pytest.mark.parametrize("size", [3, 8])
def test_the_algebra_is_that_of_each_matrix(run, size):
    each = positive_definite(size, 4)

    def all_of(a):
        return stacks.times(a, a), stacks.cholesky(a), stacks.inverse(a), stacks.eigen(a)[0]

    wanted = each @ each, np.linalg.cholesky(each), np.linalg.inv(each), np.linalg.eigvalsh(each)
    for found, one in zip(run(all_of, sites_last(each)), wanted, strict=True):
        assert_allclose(found, sites_last(one), atol=1e-10)


def test_a_bad_matrix_raises_nothing_and_spoils_no_other():
    each = positive_definite(3, 3)
    each[0] *= -1
    each[1] = np.nan
    root = stacks.cholesky(sites_last(each))
    assert np.isnan(root[-1, -1, :2]).all()
    assert_allclose(root[..., 2], np.linalg.cholesky(each[2]))
    assert_allclose(stacks.eigen(sites_last(each))[0][:, 2], np.linalg.eigvalsh(each[2]))


def test_two_estimates_of_an_entry_are_weighted_by_their_precision():
    a = np.array([[5.0, 1.0], [9.0, 7.0]])[..., None]
    found = stacks.symmetrised(a, np.array([[1.0], [3.0]]))
    assert_allclose(found[..., 0], [[5, 3], [3, 7]])


def test_integrating_out_a_site_is_the_convolution_of_two_normals():
    """The factor is the density of y ~ N(u, C), so its integral is that of N(v, C + L L')."""
    rng = np.random.default_rng(0)
    noise = positive_definite(3, 1)[0]
    y, v = rng.normal(size=(2, 3))
    root = np.array([[0, 0], [1.5, 0], [-0.5, 0.7]])
    factors = Factors.around(y[:, None], np.zeros((3, 1)), np.linalg.inv(noise)[..., None])
    sites = Integrated(factors.precision, root[..., None])
    slope = factors.slope(v[:, None])
    gain, pull = sites.at(slope)
    omega = root @ root.T
    marginal = np.linalg.inv(noise + omega)
    log_factor = stats.multivariate_normal(v, noise).logpdf(y)
    assert_allclose(log_factor + gain, stats.multivariate_normal(v, noise + omega).logpdf(y))
    assert_allclose(pull[:, 0], marginal @ (y - v))
    assert_allclose(sites.precision()[..., 0], marginal)
    spread = positive_definite(3, 1, seed=1)[0]
    posterior = sites.posterior(slope, Normals(v[:, None], spread[..., None]))
    response = np.eye(3) - omega @ marginal
    assert_allclose(posterior.mean[:, 0], v + omega @ marginal @ (y - v))
    wanted = response @ omega + response @ spread @ response.T
    assert_allclose(posterior.covariance[..., 0], wanted)
    effects = root @ [0.3, -2.0]
    assert_allclose(Scatter.of(root[..., None]).neg_log_density(effects[:, None]), 2.045)


def test_a_floor_raises_only_what_lies_below_it_and_keeps_the_slope():
    precision = sites_last(np.array([np.diag([-3.0, 2.0]), np.diag([-0.1, 2.0])]))
    factors = Factors(precision, np.ones((2, 2)))
    centre = np.array([[1.0, 2.0], [3.0, 4.0]])
    found = floored(factors, centre, precision, 2 * np.eye(2), -0.5)
    assert_allclose(stacks.diagonal(found.precision), [[-0.125, -0.1], [2, 2]])
    assert_allclose(found.slope(centre), factors.slope(centre))


def test_noise_is_standard_normal_and_independent_between_sites_and_keys():
    identities = np.arange(4000, dtype=np.uint32)
    eps = normals(site_keys(KEY, identities), 2, 2).reshape(4, -1)
    again = normals(site_keys(KEY, identities, np.uint32(1)), 1, 1)[0]
    assert stats.kstest(eps.ravel(), "norm").pvalue > 0.01
    assert_allclose(np.corrcoef([*eps, *again, np.roll(eps[0], 1)]), np.eye(6), atol=0.06)


@pytest.mark.parametrize("size", [1, 3, 20])
def test_balanced_noise_is_normal_and_has_nearly_exact_moments(size):
    count = max(32, 2 * size)
    eps = balanced_normals(site_keys(KEY, np.arange(500, dtype=np.uint32)), size, count)
    assert stats.kstest(eps[0].ravel(), "norm").pvalue > 0.01
    assert_allclose(eps.sum(axis=1), 0, atol=1e-12)
    assert_allclose(np.sum(eps[:, 0] * eps[:, 1], axis=0) * (size > 1), 0, atol=1e-9)
    independent = np.sqrt(4 / (size * count))  # the sd of that mean square without strata
    assert np.mean(eps**2, axis=(0, 1)).std() < 0.5 * independent


def test_a_sites_noise_depends_on_neither_the_other_sites_nor_the_backend():
    def noise(identities):
        return balanced_normals(site_keys(KEY, identities), 3, 32)

    whole = noise(np.arange(6, dtype=np.uint32))
    assert_array_equal(noise(np.array([5, 2], np.uint32)), whole[..., [5, 2]])
    assert_allclose(compiled(noise, np.arange(6, dtype=np.uint32)), whole, atol=1e-12)
