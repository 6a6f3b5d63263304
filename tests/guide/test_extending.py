"""A likelihood, a family and a latent that hvi does not have, against closed forms."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import hvi
from hvi.extend import (
    Approximation,
    Deviation,
    Draw,
    Family,
    Globals,
    Latent,
    Observation,
    Role,
    Sites,
    Slot,
)

SOLVER = hvi.HybridPosteriorSolver(n_MC=32)
LEVELS = [0.025, 0.5, 0.975]


@dataclasses.dataclass
class _Skewed(Deviation):
    """sd * sinh(asinh(eps) + skew), coordinate by coordinate."""

    log_sd: jax.Array
    skew: jax.Array

    def __call__(self, eps):
        return [
            jnp.exp(self.log_sd[j]) * jnp.sinh(jnp.arcsinh(e) + self.skew[j])
            for j, e in enumerate(eps)
        ]

    def log_jacobian(self, eps):
        return sum(
            self.log_sd[j] + jnp.log(jnp.cosh(jnp.arcsinh(e) + self.skew[j])) - jnp.log1p(e * e) / 2
            for j, e in enumerate(eps)
        )


@dataclasses.dataclass(frozen=True)
class SinhArcsinh(Family):
    def starts(self, layout):
        return {"log_sd": np.full(len(layout), -1.0), "skew": np.zeros(len(layout))}

    def __call__(self, layout, values):
        return _Skewed(values["log_sd"], values["skew"])


class SkewedApproximation(Approximation):
    def latents(self, pars):
        return Globals(pars, SinhArcsinh()), Sites(pars, SinhArcsinh(), coupling=False)


def counts_problem(approx):
    """One count in all, so the rate's posterior is Gamma(2, 5). `idle` keeps its Gamma(2, 1)."""
    return hvi.HybridProblem(
        f=lambda theta, x: theta["rate"] * x["exposure"],
        train_data=hvi.SiteData(None, {"exposure": np.ones((1, 1))}, [[0.0], [1.0], [0.0], [0.0]]),
        theta_P={"rate": 1.0},
        theta_M={"idle": 1.0},
        priors={"rate": dist.Gamma(1.0, 1.0), "idle": dist.Gamma(2.0, 1.0)},
        py=hvi.Likelihood(lambda y, unc, theta: dist.Poisson(y)),
        approx=approx,
    )


def quantile_errors(fit):
    """Of the log of the global and of a site's parameter, against the exact quantiles."""
    drawn = hvi.sample_posterior(1, fit, n_sample_pred=40_000)
    pairs = (drawn.theta_P.data[:, 0], 1 / 5), (drawn.theta_M.data[:, 0, 0], 1)
    return np.abs(
        [np.log(np.quantile(a, LEVELS) / stats.gamma(2, scale=s).ppf(LEVELS)) for a, s in pairs]
    )


@pytest.fixture(scope="module")
def skewed_fit():
    return hvi.solve(counts_problem(SkewedApproximation()), SOLVER, key=0)


def test_a_skewed_family_finds_the_tails_that_a_gaussian_misses(skewed_fit):
    gaussian = hvi.solve(counts_problem(hvi.MeanHVIApproximation()), SOLVER, key=0)
    assert quantile_errors(skewed_fit).max() < 0.2
    assert quantile_errors(gaussian)[:, 0].min() > 0.4
    assert set(skewed_fit.probo.state.q) == {"mu_P", "log_sd_P", "skew_P", "log_sd_M", "skew_M"}


def test_its_entropy_and_its_bound_are_nearly_the_exact_ones(skewed_fit):
    terms = hvi.elbo_components(0, skewed_fit, n_MC=20_000)
    assert terms.entropy == pytest.approx(5 * stats.loggamma(2).entropy(), abs=0.15)
    assert terms.total == pytest.approx(np.log(25), abs=0.05)  # the evidence is 1 / 5**2


def test_a_fit_with_it_is_printed_replaced_and_saved(skewed_fit, tmp_path):
    assert "not Gaussian" in repr(skewed_fit)
    prob = skewed_fit.probo
    hvi.save(tmp_path / "fit.hvi", prob)
    loaded = hvi.load(tmp_path / "fit.hvi", f=prob.f, py=prob.py, approx=SkewedApproximation())
    for other in (prob.replace(n_batch=2), loaded):
        np.testing.assert_equal(other.state.q, prob.state.q)


@dataclasses.dataclass(frozen=True)
class Censored(Observation):
    """A unit normal, recorded as zero where it is negative."""

    can_draw = True

    def pointwise(self, y_o, y_pred, y_unc, theta, x=None):
        normal = jax.scipy.stats.norm
        return -jnp.where(y_o > 0, normal.logpdf(y_o, y_pred), normal.logcdf(0, y_pred))

    def draw(self, key, y_pred, y_unc, theta, x):
        return jnp.maximum(y_pred + jax.random.normal(key, y_pred.shape), 0)


def test_a_censored_likelihood_matches_quadrature(tmp_path):
    y = np.maximum(np.random.default_rng(0).normal(-0.5, 1, (10, 3)), 0)
    y[0, 1], grid = np.nan, np.linspace(-3, 2, 500)
    prob = hvi.HybridProblem(
        f=lambda theta, x: theta["level"] * jnp.ones(3),
        train_data=hvi.SiteData(None, {}, y),
        theta_P={"level": 0.0},
        theta_M={"idle": 0.0},
        priors=dict.fromkeys(("level", "idle"), dist.Normal(0.0, 1.0)),
        py=Censored(),
    )
    hvi.save(tmp_path / "fit.hvi", hvi.solve(prob, SOLVER, key=0))
    fit = hvi.load(tmp_path / "fit.hvi", f=prob.f, py=Censored())
    pred = hvi.predict_hvi(0, fit, n_sample_pred=4000, noise=True)
    log = stats.norm.logpdf(y[y > 0, None], grid).sum(0) + np.sum(y == 0) * stats.norm.logsf(grid)
    weights = special.softmax(log - grid**2 / 2)
    mean, sd = weights @ grid, np.cov(grid, aweights=weights, ddof=0) ** 0.5
    level = np.asarray(pred.theta_P)
    np.testing.assert_allclose([level.mean(), level.std()], [mean, sd], atol=0.1 * sd)
    assert np.mean(np.asarray(pred.y_rep) == 0) == pytest.approx(
        weights @ stats.norm.sf(grid), abs=0.015
    )


N_GROUP, N_SITE, GROUP_SD, NOISE_SD = 4, 48, 0.5, 0.3


@dataclasses.dataclass(frozen=True)
class GroupEffects(Latent):
    """An effect for each group, with the prior N(0, GROUP_SD**2)."""

    name = "groups"
    n_noise = N_GROUP

    def slots(self):
        zeros = np.zeros(N_GROUP)
        return Slot("group_mean", zeros, role=Role.LOCATION), Slot("group_log_sd", zeros - 3)

    def places(self, data, structure):
        return data.groups["plot"].astype(int)

    def draw(self, trace):
        mean, log_sd = trace.values.q["group_mean"], trace.values.q["group_log_sd"]
        effects = mean[:, None] + jnp.exp(log_sd)[:, None] * trace.noise[self.name]
        return Draw(effects, jnp.sum(log_sd))

    def neg_log_prior(self, trace):
        return jnp.sum((trace.draws[self.name] / GROUP_SD) ** 2, axis=0) / 2

    def offset(self, trace):
        return trace.draws[self.name][trace.batch.inputs[self.name]].T[None]


class GroupedApproximation(hvi.MeanHVIApproximation):
    def latents(self, pars):
        return GroupEffects(), *super().latents(pars)


@pytest.fixture(scope="module")
def grouped():
    rng = np.random.default_rng(0)
    level = np.resize([-0.6, -0.1, 0.3, 0.7], N_SITE)
    observed = level[:, None] + NOISE_SD * rng.normal(size=(N_SITE, 1))
    return hvi.HybridProblem(
        f=lambda theta, x: theta["level"],
        train_data=hvi.SiteData(
            None, {}, observed, y_sd=NOISE_SD, groups={"plot": np.arange(N_SITE) % N_GROUP}
        ),
        theta_M={"level": 0.0},
        priors={"level": dist.Normal(0.0, 1.0)},
        approx=GroupedApproximation(),
        n_batch=24,
    )


@pytest.mark.filterwarnings("ignore::hvi.SiteVariationWarning")
def test_group_effects_get_their_conjugate_posterior(grouped):
    """An effect moves its sites, and so meets both their observations and their prior, N(0, 1)."""
    prob = hvi.solve(grouped, SOLVER, key=0).probo
    level = prob.g(np.zeros(0))[0]
    observed = prob.train_data.y_o.reshape(-1, N_GROUP)
    precision = len(observed) * (NOISE_SD**-2 + 1) + GROUP_SD**-2
    mean = np.sum((observed - level) / NOISE_SD**2 - level, axis=0) / precision
    np.testing.assert_allclose(prob.state.q["group_mean"], mean, atol=0.1 * precision**-0.5)
    np.testing.assert_allclose(np.exp(prob.state.q["group_log_sd"]), precision**-0.5, rtol=0.05)
    others = prob.train_data.subset(np.arange(N_GROUP)[::-1]).replace(site_ids=[*"abcd"])
    new = hvi.sample_posterior(1, prob, others, n_sample_pred=20_000).theta_M.data[..., 0]
    by_group = np.asarray(new).mean(axis=0)[::-1]
    np.testing.assert_allclose(by_group - by_group.mean(), mean - mean.mean(), atol=0.03)


def test_a_new_latent_runs_on_a_mesh_and_resumes(grouped, tmp_path, x64):
    grouped = grouped.replace(dtype="float64")

    def fitted(**options):
        with pytest.warns(hvi.ConvergenceWarning):
            return hvi.solve(grouped, SOLVER, key=0, epochs=5, **options).probo.state.q

    mesh, path = hvi.device_mesh(jax.devices("cpu")[:2], "particles"), tmp_path / "fit.ckpt"
    hvi.solve(grouped, SOLVER, key=0, epochs=5, checkpoint=path, callback=lambda s: s.epoch == 2)
    plain = fitted()
    assert np.all(plain["group_mean"] != 0)
    for other in (fitted(gdevs=hvi.GDevs(mesh, mesh)), fitted(checkpoint=path)):
        np.testing.assert_allclose(other["group_mean"], plain["group_mean"], rtol=1e-9)


def test_site_effects_take_no_further_latent(grouped):
    class Added(hvi.SiteEffectsApproximation):
        def latents(self, pars):
            return *super().latents(pars), GroupEffects()

    with pytest.raises(ValueError, match=r"only the built-in latents.*Add yours to"):
        hvi.solve(grouped.replace(approx=Added()), SOLVER, key=0)


def test_two_slots_of_one_name_are_refused(grouped):
    class Twice(GroupedApproximation):
        def latents(self, pars):
            return *super().latents(pars), GroupEffects()

    with pytest.raises(ValueError, match=r"named .*'group_mean'"):
        grouped.replace(approx=Twice())
