"""`loo`, `compare`, `log_evidence`, `check`, and what ArviZ makes of the export."""

import pickle
import signal

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.scipy.special import gammaln
from numpy.testing import assert_allclose
from scipy import stats
from support import hierarchy, internals
from support.common import quietly, with_state
from support.hierarchy import SOLVER, exact, problem, sites

import hvi


def test_loo_matches_refitting_without_each_site():
    whole = exact(sites()).evidence
    expected = [whole - exact(sites(), np.arange(10) != i).evidence for i in range(10)]
    # The first site has a Pareto k near 0.9, which fewer draws can take for less than 0.7.
    found = quietly(hvi.loo, 0, hierarchy.fit(), n_sample=4000)
    trusted = found.pareto_k.data < 0.7
    assert trusted.sum() >= 8 and f"{found.elpd:.4g}" in repr(found)
    assert_allclose(found.pointwise.data[trusted], np.array(expected)[trusted], atol=0.15)
    assert found.se == pytest.approx(np.std(expected, ddof=1) * 10**0.5, rel=0.2)


def test_loo_flags_a_site_that_the_fit_leans_on():
    y = sites().y_o + 30 * (np.arange(10) == 4)[:, None]
    fit = hvi.solve(problem(train_data=sites().replace(y_o=y)), SOLVER, key=0)
    with pytest.warns(UserWarning, match="Pareto k is above 0.7.*cross_validate"):
        assert 4 in hvi.loo(0, fit).doubtful


@pytest.mark.parametrize("sd", [0.6, 0.0])
def test_the_evidence_matches_quadrature(sd):
    fit = hvi.solve(problem(train_data=sites(sd=sd)), SOLVER, key=0)
    assert hvi.log_evidence(0, fit) == pytest.approx(exact(sites(sd=sd)).evidence, abs=0.25)


def test_compare_ranks_the_true_model_first():
    priors = problem().priors | {"c": dist.Normal(1.0, 0.01)}
    wrong = hvi.solve(problem(priors=priors, theta_P={"c": 1.0}), SOLVER, key=0)
    table = quietly(hvi.compare, 0, {"wrong": wrong, "right": hierarchy.fit()})
    assert list(table.index) == ["right", "wrong"]
    assert table["elpd_diff"]["wrong"] < -2 * table["se_diff"]["wrong"] < 0
    with pytest.raises(ValueError, match="'other' and 'one' differ in their sites or observations"):
        hvi.compare(0, {"one": wrong, "other": wrong.probo.replace(train_data=sites(seed=1))})


def test_loo_of_conditioned_sites_is_their_density_under_the_population(tmp_path):
    new = sites(seed=1).replace(site_ids=100 + np.arange(10))
    y = np.asarray(hvi.predict_hvi(0, hierarchy.fit(), new, n_sample_pred=20_000).y)
    logs = stats.norm.logpdf(new.y_o, y, hierarchy.NOISE).sum(axis=2)
    hvi.save(tmp_path / "new.hvi", hvi.condition(0, hierarchy.fit(), new))
    conditioned = hvi.load(tmp_path / "new.hvi", f=hierarchy.line).replace(n_batch=10)
    assert_allclose(hvi.loo(0, conditioned).pointwise, np.log(np.exp(logs).mean(axis=0)), atol=0.15)
    with pytest.raises(ValueError, match="not been fitted to these sites"):
        hvi.log_evidence(0, conditioned)
    with pytest.raises(ValueError, match="seen only a part"):
        hvi.loo(0, with_state(conditioned, conditioned="fitted"))
    with pytest.raises(ValueError, match=r"data have changed since the fit.*condition"):
        hvi.loo(0, hierarchy.fit().probo.replace(train_data=new))
    assert quietly(hvi.solve, conditioned, SOLVER, key=0, epochs=2).probo.state.conditioned is None


def test_compare_looks_at_every_site():
    one = problem(train_data=sites(600))
    for site in range(0, 600, 100):
        y = sites(600).y_o + (np.arange(600) == site)[:, None]
        other = one.replace(train_data=sites(600).replace(y_o=y))
        with pytest.raises(ValueError, match="differ in their sites or observations"):
            hvi.compare(0, {"one": one, "other": other})


def test_compare_refuses_other_warm_ups_and_penalties():
    def stepped(warm_up):
        def step(theta, state, x):
            return state, hierarchy.line(theta, x)

        return problem(f=hvi.StepModel(step, lambda theta, x: 0.0, warm_up=warm_up))

    with pytest.raises(ValueError, match="'long' has a warm-up of 2 steps and 'short' one of 1"):
        hvi.compare(0, {"short": stepped(1), "long": stepped(2)})
    with pytest.raises(ValueError, match="differ in their penalty"):
        hvi.compare(0, {"one": problem(), "other": problem(penalty=lambda y, theta, x: 1.0)})


def test_compare_puts_back_the_constant_that_a_likelihood_leaves_out():
    whole = hierarchy.fit().probo
    squares = whole.replace(py=lambda y_o, y, unc: 0.5 * (y_o - y) ** 2 * jnp.exp(-unc))
    table = quietly(hvi.compare, 0, {"whole": whole, "squares": squares}, n_sample=100)
    assert_allclose(table["elpd_diff"], 0, atol=0.01)


def poisson(y_o, y, unc):
    return jnp.exp(y) - y_o * y


@pytest.mark.parametrize(
    ("py", "expected"),
    [
        (lambda y_o, y, unc: jnp.abs(y_o - y) / 0.01, 3 * np.log(0.02)),
        (lambda y_o, y, unc: poisson(y_o, y, unc) + gammaln(y_o + 1), 0),
        (poisson, np.nan),
        (hvi.JointLikelihood(lambda y_o, y, u, t, x, m: jnp.sum(m * np.pi * (y_o - y) ** 2)), 0),
        (hvi.JointLikelihood(lambda y_o, y, u, t, x, m: jnp.sum(m * (y_o - y) ** 2)), np.nan),
    ],
)
def test_the_constant_is_found_or_known_to_be_unknown(py, expected):
    counts = sites().replace(y_o=np.round(np.abs(sites().y_o)))
    fitted = hierarchy.fit().probo.replace(py=py)
    prob = hvi.HybridProblem(**fitted.settings | {"train_data": counts}, state=fitted.state)
    assert_allclose(internals.constants_left_out(prob), expected, atol=0.15)


@pytest.mark.parametrize(
    ("prior", "estimate", "sd", "at_odds"),
    [
        (dist.HalfNormal(10.0), 1e-4, 0.05, False),
        (dist.HalfNormal(10.0), 1e-4, 1.0, True),  # pressed against 0
        (dist.HalfNormal(10.0), 45.0, 0.05, True),
        (dist.Gamma(5.0, 1.0), 0.1, 0.05, True),
        (dist.Cauchy(0.0, 1.0), 30.0, 0.05, False),  # 1% of it lies beyond
    ],
)
def test_a_prior_is_doubted_by_its_own_tails(prior, estimate, sd, at_odds):
    prob = problem(priors=problem().priors | {"c": prior}, theta_P={"c": estimate})
    draws = estimate * np.exp(sd * np.array([[-1.0], [1.0]]))
    assert internals.at_odds_with_prior(prob, draws) == ["c"] * at_odds


def test_no_warning_of_a_fit_hides_another(usual_sigint):
    def ctrl_c(state):
        if state.step == 2:
            signal.raise_signal(signal.SIGINT)

    overflowing = sites().replace(y_o=sites().y_o + 1e30 * (np.arange(10) == 3)[:, None])
    for options, said in ({"epochs": 3}, "has not converged"), ({"callback": ctrl_c}, "Ctrl-C"):
        with pytest.warns(hvi.NonFiniteWarning), pytest.warns(hvi.ConvergenceWarning, match=said):
            fit = hvi.solve(problem(train_data=overflowing), SOLVER, key=0, **options)
        assert said in fit.info.message and "no finite likelihood" in fit.info.message


def test_check_passes_a_right_fit_and_names_what_is_wrong_with_others():
    def names(fit):
        findings = hvi.check(0, fit).findings
        assert all(one.cause.endswith(".") and one.remedy.endswith(".") for one in findings)
        return [one.name for one in findings]

    assert hvi.check(0, hierarchy.fit()).ok and names(problem()) == ["posterior"]
    assert "convergence" in names(quietly(hvi.solve, problem(), SOLVER, key=0, epochs=3))
    tight = problem(train_data=sites().replace(y_sd=0.05))
    assert names(hvi.solve(tight, SOLVER, key=0)) == ["coverage"]
    moved = sites().replace(y_o=sites().y_o + 12 * sites().xP["t"])
    found = hvi.check(0, hvi.solve(problem(train_data=moved), SOLVER, key=0))
    assert not found.ok and "put 'c' far outside the prior" in repr(found)


def test_the_evidence_of_a_fit_without_draws_is_that_given_its_omega():
    prob = with_state(hierarchy.fit().probo, draws=None)
    sd = np.sqrt(hvi.site_effects_covariance(prob).data[0, 0])
    given = hierarchy.exact(sites(), sd_prior=stats.lognorm(0.05, scale=sd))
    with pytest.warns(UserWarning, match="Omega is a point"):
        assert hvi.log_evidence(0, prob) == pytest.approx(given.evidence, abs=0.25)


def test_check_notices_sites_with_two_modes():
    def squared(theta, x):
        return theta["a"] ** 2 + theta["c"] * x["t"]

    priors = problem().priors | {"a": dist.Normal(0.0, 1.0)}
    data = sites(20).replace(y_o=0.8 + 0 * sites(20).y_o)
    approx = hvi.SiteEffectsApproximation(sd_priors={"a": dist.LogNormal(0.0, 0.01)})
    prob = problem(f=squared, priors=priors, train_data=data.replace(y_sd=0.3), approx=approx)
    fit = quietly(hvi.solve, prob, SOLVER, key=0)
    assert "approximation" in [one.name for one in hvi.check(0, fit).findings]


@pytest.mark.parametrize("gaps", [False, True])
def test_the_export_has_the_population_and_each_log_likelihood(gaps):
    arviz = pytest.importorskip("arviz_stats")
    y = np.where(gaps & (np.arange(30).reshape(10, 3) % 7 == 0), np.nan, sites().y_o)
    pred = hvi.to_cpu(hvi.predict_hvi(0, hierarchy.fit(), noise=True, n_sample_pred=400))
    tree = hvi.to_datatree(pred, sites().replace(y_o=y))
    expected = stats.norm.logpdf(y, np.asarray(pred.y), hierarchy.NOISE)[:, ~np.isnan(y)]
    assert_allclose(tree["log_likelihood"]["y"].data.reshape(400, -1), expected, atol=1e-4)
    assert_allclose(tree["posterior"]["sd a"][0], pred.population.sd.data[:, 0])
    in_sample = np.log(np.exp(expected).mean(axis=0)).sum()
    assert in_sample - 15 < quietly(arviz.loo, tree).elpd < in_sample
    flat, seen = hvi.to_datatree(pred, sites().replace(y_o=y), flat=True), ~np.isnan(y)
    assert_allclose(flat["observed_data"]["y"], y[seen])
    assert_allclose(flat["posterior_predictive"]["y"][0], pred.y_rep.data[:, seen])
    assert_allclose(flat["log_likelihood"]["y"][0], expected, atol=1e-4)
    assert flat["log_likelihood"]["y"].dims == ("chain", "draw", "observation")
    with pytest.raises(ValueError, match="Pass a prediction and its data"):
        hvi.to_datatree(pred, flat=True)
    assert "log_likelihood" not in hvi.to_datatree(pickle.loads(pickle.dumps(pred)), sites())


def test_the_summary_shows_the_population():
    table, truth = hvi.summary(hierarchy.fit()).population, exact(sites())
    assert table.coords["par"].tolist() == ["mean a", "slope a ~ x", "sd a"]
    assert_allclose(table.data[:, :2].T, [truth.mean[1:4], truth.sd[1:4]], rtol=0.1)
    assert "slope a ~ x" in repr(hierarchy.fit())
