"""The loss of each kind of model against its definition, written out in NumPy and SciPy."""

import core_cases as cases
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from core_cases import PRIORS, SD, assert_close
from scipy import stats

import hvi
from hvi._predict import shares
from hvi.examples import double_mm

pytestmark = pytest.mark.usefixtures("strict")
HALF_LOG_2PI = 0.5 * np.log(2 * np.pi)


def entropy(L):
    return stats.multivariate_normal(cov=L @ L.T).entropy()


def by_definition(prob, eps, log_var_of, fed=False):
    """nLy, the priors and the entropy of the linear model, for a covariate-only family."""
    q, data = prob.state.q, prob.train_data
    L_P = cases.factor(q["log_var_P"], q["rho_P"])
    means = cases.network_means(prob, extra=q["mu_P"] if fed else ())
    L = [cases.factor(v, q["rho_M"] if q["rho_M"].size else 0) for v in log_var_of(q, means)]
    nLy = prior = 0
    for eps_P, eps_M in zip(*eps, strict=True):
        c = q["mu_P"] + L_P @ eps_P
        zeta = cases.network_means(prob, extra=c if fed else ())
        zeta = zeta + np.einsum("ijk,ik->ij", L, eps_M)
        zeta += q.get("coupling", np.zeros((2, 1))) @ (c - q["mu_P"])
        y = cases.lines({"a": zeta[:, 0], "b": zeta[:, 1], "c": c}, data.xP)
        nLy -= np.sum(stats.norm(y, SD).logpdf(data.y_o) + HALF_LOG_2PI)
        for name, value in zip("abc", (*zeta.T, c), strict=True):
            prior -= stats.norm(*PRIORS[name]).logpdf(value).sum()
    return nLy / len(eps[0]), prior / len(eps[0]), entropy(L_P) + sum(map(entropy, L))


def linear_variance(q, means):
    return q["log_var_M"] + q["slope_M"] * (means - [1.0, -1.0]) / [1.5, 0.7]


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"approx": hvi.MeanHVIApproximation(coupling=False), "cor_blocks": []},
        {"pbm_covars": "c"},
        {"f": hvi.PopulationModel(cases.lines)},
        {"approx": hvi.MeanVarSepHVIApproximation()},
        {"approx": hvi.MeanScalingHVIApproximation()},
        {"approx": hvi.MeanScalingHVIApproximation([("b",)])},
    ],
    ids=["default", "independent", "pbm_covars", "population", "sepvar", "scaling", "two scales"],
)
def test_the_terms_match_their_definition(changes):
    prob = cases.as_fitted(cases.problem(**changes))

    def log_var_of(q, means):
        if isinstance(prob.approx, hvi.MeanScalingHVIApproximation):
            return q["log_var_M"] + cases.network_outputs(prob)[:, :1:-1]
        return prob.state.rows["log_var"] if prob.state.rows else linear_variance(q, means)

    eps = cases.noise(prob)
    nLy, prior, H = by_definition(prob, eps, log_var_of, fed="pbm_covars" in changes)
    found = hvi.elbo_components(0, prob, eps=eps)
    assert_close((found.nLy, found.neg_log_prior, found.entropy), (nLy, prior, H))
    assert_close(found.total, nLy + prior - H)


def test_the_gradient_matches_differences_of_the_definition():
    prob = cases.as_fitted(cases.problem())
    eps, start = cases.noise(prob), {"g": prob.built.weights, "q": prob.state.q}
    gradient = hvi.elbo_components(0, prob, eps=eps, gradient=True).gradient
    assert gradient.pop("rows") == {}
    rng = np.random.default_rng(0)
    direction = jax.tree.map(lambda a: rng.normal(size=a.shape), start)

    def total(h):
        at = jax.tree.map(lambda a, d: a + h * d, start, direction)
        moved = cases.with_state(prob, at["g"], q=at["q"])
        nLy, prior, H = by_definition(moved, eps, linear_variance)
        return nLy + prior - H

    slope = sum(jax.tree.leaves(jax.tree.map(np.vdot, gradient, direction)))
    assert_close(slope, (total(1e-6) - total(-1e-6)) / 2e-6)


def test_chunks_of_sites_add_up_to_the_whole(monkeypatch):
    prob = cases.as_fitted(cases.problem(approx=hvi.MeanVarSepHVIApproximation()))
    whole = hvi.elbo_components(0, prob, eps=cases.noise(prob), gradient=True)
    monkeypatch.setattr(shares, "_CHUNK_BYTES", 400)
    parts = hvi.elbo_components(0, prob, eps=cases.noise(prob), gradient=True)
    assert_close(vars(parts), vars(whole), atol=2e-3)


def test_draws_of_a_step_are_antithetic():
    prob = cases.as_fitted(cases.problem(penalty=lambda y, theta, x: theta["a"] + theta["c"]))
    theta = cases.centre(prob)[0]
    found = hvi.elbo_components(3, prob, n_MC=2).loss_penalty
    assert_close(found, np.sum(theta["a"] + theta["c"]), rtol=1e-5)


def test_penalties_omitted_priors_and_a_custom_likelihood():
    prob = cases.problem(
        f=lambda theta, x: {"y": cases.line(theta, x), "pool": theta["k"] * theta["a"]},
        theta_fix={"k": [1.0, 2.0]},
        py=lambda y_o, y_pred, y_unc: jnp.abs(y_o - y_pred) * y_unc,
        train_data=cases.sites(y_sd=None, y_unc=3.0),
        penalty=lambda y, theta, x: jnp.sum(y["pool"]) * x["t"][0],
        weight_penalty=lambda g: jnp.sum(g.weights[0] ** 2),
    )
    prob = cases.as_fitted(prob)
    (theta, y), data = cases.centre(prob), prob.train_data
    found = cases.point_loss(prob, omit_priors=True)
    assert_close(found.nLy, 3 * np.abs(data.y_o - y).sum())
    per_site = np.sum(3 * theta["a"] * data.xP["t"][:, 0])
    assert_close(found.loss_penalty, per_site + np.sum(prob.g.weights[0] ** 2))
    assert found.neg_log_prior == found.neg_log_jac == found.entropy == 0


@pytest.mark.parametrize("part", ["f", "py", "penalty", "weight_penalty"])
def test_a_new_problem_sees_a_functions_changed_variables(part):
    table = np.ones(5, "f4")

    def inner(y):
        return jax.lax.map(lambda a: a * float(table[0]), y)

    functions = {
        "f": lambda theta, x: inner(cases.line(theta, x)),
        "py": lambda y_o, y_pred, y_unc: table * y_pred,
        "penalty": lambda y, theta, x: theta["a"] ** int(table[0]),
        "weight_penalty": lambda g: float(table[0]),
    }
    before, again = (cases.problem(**{part: functions[part]}).model for _ in range(2))
    table = 2 * table
    assert before == again != cases.problem(**{part: functions[part]}).model


FAMILIES = {
    "lognormal": (dist.LogNormal(0.2, 0.5), stats.lognorm(0.5, scale=np.exp(0.2))),
    "gamma": (dist.Gamma(2.0, 3.0), stats.gamma(2, scale=1 / 3)),
    "beta": (dist.Beta(2.0, 5.0), stats.beta(2, 5)),
    "uniform": (dist.Uniform(-2.0, 3.0), stats.uniform(-2, 5)),
    "student": (dist.StudentT(3.0, 1.0, 2.0), stats.t(3, 1, 2)),
    "halfnormal": (dist.HalfNormal(2.0), stats.halfnorm(scale=2)),
    "halfcauchy": (dist.HalfCauchy(2.0), stats.halfcauchy(scale=2)),
    "exponential": (dist.Exponential(2.0), stats.expon(scale=0.5)),
    "inversegamma": (dist.InverseGamma(3.0, 2.0), stats.invgamma(3, scale=2)),
    "weibull": (dist.Weibull(2.0, 1.5), stats.weibull_min(1.5, scale=2)),
    "laplace": (dist.Laplace(100.0, 0.01), stats.laplace(100, 0.01)),
    "truncated": (
        dist.TruncatedNormal(1.0, 2.0, low=0.0, high=4.0),
        stats.truncnorm(-0.5, 1.5, 1, 2),
    ),
    "negative": (dist.TruncatedNormal(0.0, 1.0, high=0.0), stats.truncnorm(-np.inf, 0)),
    "loguniform": (dist.LogUniform(0.1, 10.0), stats.loguniform(0.1, 10)),
    "pareto": (dist.Pareto(2.0, 3.0), stats.pareto(3, scale=2)),
}


def drivers_only(theta, x):
    return x["t"]


def families():
    return cases.problem(
        f=drivers_only,
        theta_P={},
        theta_M={name: known.ppf(0.3) for name, (_, known) in FAMILIES.items()},
        priors={name: prior for name, (prior, _) in FAMILIES.items()},
        cor_blocks=[],
    )


def test_priors_of_many_families(compilations):
    # NumPyro's own code mixes types and ranks.
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        prob = families()
        theta = hvi.predict_point_hvi(prob).theta_M
        found = cases.point_loss(prob)
        with compilations() as seen:
            cases.point_loss(families())
    assert not seen
    expected = 0
    for p, (name, (_, known)) in zip(prob.model.pars.M, FAMILIES.items(), strict=True):
        ends = p.transform.on_host(p.loc + p.scale * stats.norm.ppf([0.05, 0.95]))
        assert_close(np.sort(known.cdf(ends)), np.array([0.05, 0.95]))
        at = np.asarray(theta.sel(par=name), float)
        assert np.abs(known.cdf(at) - 0.3).max() < 0.15, name  # near the start
        expected -= known.logpdf(at).sum()
        step = p.transform.on_host(0.3 + 1e-6) - p.transform.on_host(0.3 - 1e-6)
        assert_close(p.transform.slope(np.array(0.3)), step / 2e-6)
    assert_close(found.neg_log_prior, expected)


def test_an_improper_prior_is_refused():
    flat = dist.ImproperUniform(dist.constraints.positive, (), ())
    with pytest.raises(ValueError, match="Give a proper prior"):
        cases.problem(priors=cases.problem().priors | {"c": flat})


def test_the_jacobian_carries_priors_to_the_unconstrained_scale():
    softplus = dist.transforms.SoftplusTransform()
    priors = {"c": dist.Gamma(2.0, 3.0), "a": dist.Uniform(1.0, 4.0), "b": dist.Normal(0.0, 1.0)}
    prob = cases.problem(priors=priors, transforms={"c": softplus})
    found = hvi.elbo_components(0, prob, eps=jax.tree.map(np.zeros_like, cases.noise(prob)))
    a = np.asarray(hvi.predict_point_hvi(prob).theta_M.sel(par="a"))
    assert_close(found.neg_log_jac, -np.log((a - 1) * (4 - a) / 3).sum() - np.log(-np.expm1(-0.4)))


def test_lognormal_from_mode():
    prior = hvi.lognormal_from_mode(2.0, q95=7.0)
    assert np.exp(prior.loc - prior.scale**2) == pytest.approx(2.0)
    assert stats.lognorm(prior.scale, scale=np.exp(prior.loc)).ppf(0.95) == pytest.approx(7.0)


@pytest.mark.parametrize("scaling", ["prior", "normal", "range", "none"])
def test_scalings(scaling):
    last = "logistic" if scaling in ("normal", "range") else "identity"
    g = hvi.MLP([np.zeros((2, 2))], [np.array([0.4, -2.0])], [last])
    found = np.asarray(hvi.predict_point_hvi(cases.problem(g=g, scaling=scaling)).theta_M)[0]
    h, prior = g.biases[0], stats.norm([1.0, -1.0], [1.5, 0.7])
    u, low, high = stats.logistic.cdf(h), prior.ppf(0.05), prior.ppf(0.95)
    expected = {
        "prior": prior.ppf(stats.norm.cdf(h)),
        "normal": prior.ppf(u),
        "range": low + u * (high - low),
        "none": h,
    }
    assert_close(found, expected[scaling])


def test_julias_scalings_need_outputs_in_the_unit_interval():
    with pytest.raises(ValueError, match="End g with a sigmoid"):
        cases.problem(g=hvi.MLP.create(0, [2, 4, 2]), scaling="normal")


@pytest.mark.parametrize("scenario", double_mm.SCENARIOS)
def test_every_scenario_builds(scenario):
    prob = double_mm.problem(scenario)
    assert {*prob.theta_P, *prob.theta_M, *prob.theta_fix} == set(double_mm.TYPICAL)
    assert prob.n_site == {"few_sites": 100, "sites20": 20}.get(scenario, 800)
    assert prob.test_data.n_site == 60
