"""Sites that a fit misses, posteriors without a population, and what `solve` has warned of."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special, stats
from support import hierarchy, internals
from support.common import with_state

import hvi


def names(fit):
    return [one.name for one in hvi.check(0, fit).findings]


def missed(observed, replicated):
    z = internals.misses(internals.Stream(observed, replicated))
    return np.flatnonzero(z.any(axis=1)).tolist()


NOISES = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "heavy tails": lambda rng, shape: rng.standard_t(2, shape),
    "rare counts": lambda rng, shape: rng.poisson(0.02, shape).astype(float),
}


@pytest.mark.parametrize("noise", NOISES.values(), ids=NOISES)
def test_no_site_is_missed_where_the_likelihood_is_right(noise):
    rng = np.random.default_rng(0)
    for _ in range(20):
        drawn = noise(rng, (201, 30, 20))
        assert not missed(drawn[0], drawn[1:])


def test_a_site_is_missed_as_a_whole_or_in_one_row_but_not_with_all_others():
    drawn = np.random.default_rng(0).normal(size=(201, 10, 500))
    observed = drawn[0].copy()
    observed[2] = 4 * np.sign(observed[2])
    observed[5, 100] = 15
    observed[8] = np.nan
    assert missed(observed, drawn[1:]) == [2, 5]
    assert not missed(5 * drawn[0], drawn[1:])


def test_a_typo_is_placed():
    data = hierarchy.sites(n_obs=12)
    y_o = np.array(data.y_o)
    y_o[4, 9] += 8
    fit = hvi.solve(hierarchy.problem(train_data=data.replace(y_o=y_o)), hierarchy.SOLVER, key=0)
    (finding,) = hvi.check(0, fit).findings
    assert finding.name == "misfit" and "site(s) 4 " in finding.cause and "row 9 " in finding.cause


def test_a_site_in_the_wrong_place_is_named():
    prob = hierarchy.fit().probo
    mean = prob.state.rows["mean"] + 5 * (np.arange(10) == 3)[:, None].astype(np.float32)
    findings = hvi.check(0, with_state(prob, rows=prob.state.rows | {"mean": mean})).findings
    assert ["site(s) 3 " in one.cause for one in findings if one.name == "misfit"] == [True]


def test_a_tail_that_the_gaussian_lacks_is_weighed():
    def exact(eps):
        tail = stats.laplace.logpdf(eps[0], scale=2) + stats.norm.logpdf(eps[1], 0.5 * eps[0], 0.5)
        return internals.Evaluated(3 + 2 * eps, tail)

    drawn = internals.weighted_draws(exact, (2, 128), np.random.default_rng(0))
    variances = drawn.z**2 @ special.softmax(drawn.log_weights)
    np.testing.assert_allclose(variances, [8, 2.25], rtol=0.2)


def one_site(**changes):
    data = hierarchy.sites(n_obs=12).load([0]).replace(xM=None)
    return hvi.solve(hierarchy.problem(train_data=data, **changes), hierarchy.SOLVER, key=0)


def test_one_site_with_a_gaussian_posterior_passes():
    assert not names(one_site())


def test_the_globals_of_one_site_are_weighed_too():
    def saturating(theta, x):
        return theta["a"] - jnp.tanh(theta["c"]) * x["t"]

    priors = hierarchy.problem().priors | {"c": dist.StudentT(4.0, 0.0, 1.0)}
    assert names(one_site(f=saturating, priors=priors)) == ["approximation"]


@pytest.mark.parametrize(("bend", "found"), [(jnp.asarray, []), (jnp.tanh, ["approximation"])])
def test_a_pooled_model_is_weighed_over_all_its_sites(bend, found):
    t = np.linspace(0, 2, 12).reshape(3, 4)
    y_o = 0.5 - t + 0.3 * np.random.default_rng(0).normal(size=t.shape)
    prob = hvi.HybridProblem(
        f=lambda theta, x: theta["a"] - bend(theta["c"]) * x["t"],
        train_data=hvi.SiteData(None, {"t": t}, y_o, y_sd=0.3),
        theta_P={"a": 0.0, "c": 0.0},
        theta_M={},
        priors={"a": dist.Normal(0.0, 2.0), "c": dist.StudentT(4.0, 0.0, 1.0)},
    )
    assert names(hvi.solve(prob, hierarchy.SOLVER, key=0)) == found


def test_sites_without_effects_of_their_own_pass():
    approx = hvi.SiteEffectsApproximation(effects=[])
    prob = hierarchy.problem(train_data=hierarchy.sites(sd=0.0), approx=approx)
    assert not names(hvi.solve(prob, hierarchy.SOLVER, key=0))


def test_what_a_fit_met_on_its_way_is_listed():
    fit = hierarchy.fit()
    info = dataclasses.replace(fit.info, skipped_steps=2, message="2 steps were not finite.")
    assert names(dataclasses.replace(fit, info=info)) == ["non_finite"]
    undrawn = with_state(fit.probo, draws=None)
    assert names(dataclasses.replace(fit, probo=undrawn)) == ["convergence"]
