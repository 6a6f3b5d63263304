"""Clusters of sites, against the definition of their loss and a closed form."""

import numpy as np
import numpyro.distributions as dist
import pytest
from support import toys
from support.common import as_fitted, quietly
from support.toys import assert_close

import hvi

LABELS = [*"aabbbbccc", None, None, "d"]
pytestmark = pytest.mark.filterwarnings("ignore:objective=.julia. has no coupling")
SIZES = np.array([2, 2, 4, 4, 4, 4, 3, 3, 3, 1, 1, 1])
SCALED = ("neg_log_prior", "neg_log_jac", "entropy", "loss_penalty")


def squares(y, theta, x):
    return theta["a"] ** 2


@pytest.mark.parametrize("objective", ["elbo", "julia", "point"])
def test_all_terms_of_a_site_but_its_likelihood_take_its_share(objective):
    prob = as_fitted(toys.problem(penalty=squares, likelihood_weight=0.5))
    eps_P, eps_M = toys.noise(prob)

    def terms(at, **options):
        eps = eps_P, eps_M[:, at]
        parts = quietly(
            hvi.elbo_components, 0, prob, i_sites=at, eps=eps, objective=objective, **options
        )
        return np.array([getattr(parts, name) for name in ("nLy", *SCALED)])

    sites = np.arange(12)
    alone, whole = np.array([terms([i]) for i in sites]), terms(sites)
    once = (alone.sum(axis=0) - whole) / 11
    wanted = once + (alone - once).T @ (1 / (2.5 * SIZES))
    wanted[0] = whole[0]
    assert_close(terms(sites, clusters=LABELS, cluster_rep=2.5), wanted, 1e-3, 1e-3)


def level(theta, x):
    return theta["a"] + 0 * x["t"]


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_site_is_as_certain_as_the_pooled_observations_make_it(on_disk, tmp_path):
    labels = np.repeat([0, 1], [2, 10])
    y_o = np.random.default_rng(0).normal(2.0 * labels[:, None], 1, (12, 3))
    data = hvi.SiteData(labels[:, None], {"t": np.ones((1, 3))}, y_o, y_sd=1, groups={"g": labels})
    if on_disk:
        hvi.write_sites(tmp_path / "sites", data)
        data = hvi.SiteData.open(tmp_path / "sites")
    prob = hvi.HybridProblem(
        f=level,
        train_data=data,
        theta_M={"a": 0.0},
        priors={"a": dist.Normal(0, 1)},
        approx=hvi.MeanVarSepHVIApproximation(),
    )
    fit = quietly(hvi.solve, prob, hvi.HybridPosteriorSolver(), key=0, clusters="g", cluster_rep=2)
    draws = np.asarray(hvi.sample_posterior(0, fit, n_sample_pred=4000).theta_M)[..., 0]
    precision = 1 + 2 * 3 * np.bincount(labels)
    mean = 2 * np.bincount(labels, y_o.sum(axis=1)) / precision
    assert_close(draws.std(axis=0), precision[labels] ** -0.5, 0.08, 0)
    assert_close(draws.mean(axis=0), mean[labels], 0, 0.03)


def test_a_checkpoint_belongs_to_its_clusters(tmp_path):
    prob, path = toys.problem(), tmp_path / "fit.ckpt"
    toys.solve(prob, checkpoint=path, clusters=LABELS)
    with pytest.raises(ValueError, match="does not match"):
        toys.solve(prob, checkpoint=path)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"clusters": [1, 2]}, "one value for each of the 12 sites"),
        ({}, {"clusters": "region"}, "groups are none"),
        ({}, {"cluster_rep": 0}, "positive number"),
        ({}, {"cluster_rep": 2, "simulator": print, "n_site": 9}, "need stored sites"),
        ({"approx": hvi.SiteEffectsApproximation()}, {"clusters": LABELS}, "groups="),
    ],
)
def test_refusals(changes, options, message):
    with pytest.raises(ValueError, match=message):
        toys.solve(toys.problem(**changes), **options)
