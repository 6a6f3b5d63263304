"""Groups and a spatial field, in a linear model whose exact posterior is a sum over a grid.

y_ij = a_i + c t_ij + noise,   a_i = mean + slope x_i + groups' effects + field + sd e_i
"""

import functools
import itertools
from types import SimpleNamespace

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import spatial, special, stats
from support import hierarchy, internals
from support.common import quietly
from support.hierarchy import C_SD, LOC, NOISE, SCALE, SOLVER, sample
from support.toys import assert_same

import hvi

pytestmark = pytest.mark.filterwarnings("error::hvi.ConvergenceWarning")

N_FITTED, N_NEW, WIDTH = 16, 6, 0.6
SIZE = dist.LogNormal(-0.7, WIDTH)  # the prior of each sd and range
LABELS = {
    "region": [*"aaaabbbbccccdddd", "a", "d", "z", "z", None, None],
    "plot": [*"eeffgghhiijjkkll", "e", "m", "n", "o", None, None],
    "year": [*"123" * 5, "1", "2", "4", "4", "1", "3", None],
}
CASES = {
    "nested": ("plot", "region"),
    "crossed": ("region", "year"),
    "spatial": ("space",),
}
each_case = pytest.mark.parametrize("case", CASES)


@functools.cache
def sites():
    """The fitted ones, and then new ones. Of those one is near, two far together, one nowhere."""
    data, rng = hierarchy.sites(N_FITTED + N_NEW, sd=0.3), np.random.default_rng(1)
    places = 2 * rng.random((N_FITTED + N_NEW, 2))
    places[3], places[-6], places[-5] = places[2], places[0] + 0.05, places[1]
    places[-4:] = [6, 6], [6, 6.1], [np.nan] * 2, [1, 1]
    shared = np.sin(2 * np.nan_to_num(places[:, 0])) + np.repeat([1, -1, 0, 0.5, 1, 0], 4)[:-2]
    coords = dict(zip("xy", places.T, strict=True))
    return data.replace(y_o=data.y_o + 0.6 * shared[:, None], groups=LABELS, coords=coords)


def fitted_sites():
    return sites().load(np.arange(N_FITTED))


def new_sites():
    return sites().load(np.arange(N_FITTED, N_FITTED + N_NEW))


def approximation(*names, **field):
    sd = {"sd_priors": {"a": SIZE}}
    return hvi.SiteEffectsApproximation(
        groups=[hvi.Group(name, **sd) for name in names if name != "space"],
        spatial=hvi.Matern(**{"range_prior": SIZE} | sd | field) if "space" in names else None,
        **sd,
    )


def problem(case, **changes):
    defaults = {"train_data": fitted_sites(), "approx": approximation(*CASES[case])}
    return hierarchy.problem(**defaults | changes)


@functools.cache
def fit(case):
    return hvi.solve(problem(case), SOLVER, key=0)


def shared_covariance(case, sizes):
    """Over all sites, for each row of `sizes`."""
    own = np.eye(sites().n_site)
    if case == "spatial":
        apart = spatial.distance.cdist(*[np.column_stack(list(sites().coords.values()))] * 2)
        z = 3**0.5 * np.nan_to_num(apart, nan=1e3) * (1 - own) / sizes[:, 1, None, None]
        return sizes[:, 0, None, None] ** 2 * (1 + z) * np.exp(-z)
    same = [[[a and a == b for b in LABELS[name]] for a in LABELS[name]] for name in CASES[case]]
    return np.tensordot(sizes**2, np.maximum(np.array(same, bool), own), 1)


@functools.cache
def exact(case, seen=tuple(range(N_FITTED))):
    """Of c, the logs of the three sizes, and all sites: means, covariances and the evidence."""
    data, seen, n = sites(), np.array(seen), sites().n_site
    x = (data.xM - fitted_sites().xM.mean()) / fitted_sites().xM.std()
    grid = np.array(list(itertools.product(steps := np.linspace(-4.2, 4.2, 13), repeat=3)))
    sizes = np.exp(logs := SIZE.loc + WIDTH * grid)
    prior = np.zeros((len(grid), 1 + n, 1 + n))
    prior[:, 0, 0] = C_SD**2
    prior[:, 1:, 1:] = SCALE**2 * (1 + x @ x.T) + sizes[:, 0, None, None] ** 2 * np.eye(n)
    prior[:, 1:, 1:] += shared_covariance(case, sizes[:, 1:])
    design = np.column_stack([data.xP["t"][seen].ravel(), np.eye(n)[seen.repeat(3)]])
    marginal = design @ prior @ design.T + NOISE**2 * np.eye(len(design))
    inverse, residual = np.linalg.inv(marginal), data.y_o[seen].ravel() - LOC
    gain = prior @ design.T @ inverse
    log = -0.5 * (inverse @ residual @ residual + np.linalg.slogdet(2 * np.pi * marginal)[1])
    log += np.sum(stats.norm.logpdf(grid) + np.log(steps[1] - steps[0]), axis=1)
    means = np.hstack([logs, gain @ residual + np.r_[0, [LOC] * n]])
    weights = special.softmax(log)
    covariance = np.cov(means.T, aweights=weights, ddof=0)
    covariance[3:, 3:] += np.tensordot(weights, prior - gain @ design @ prior, 1)
    return SimpleNamespace(
        mean=weights @ means, covariance=covariance, evidence=special.logsumexp(log)
    )


def draws_of(pred):
    above = pred.population
    sizes = [above.sd, *(above.groups[name].sd for name in sorted(above.groups))]
    sizes += [above.spatial.sd, above.spatial.range] if above.spatial else []
    return np.hstack([*map(np.log, sizes), pred.theta_P, np.asarray(pred.theta_M)[..., 0]])


def assert_exact(pred, truth, at, gap=0.15, ratio=0.1):
    at = np.r_[:4, 4 + np.asarray(at)]
    draws, covariance = draws_of(pred), truth.covariance[np.ix_(at, at)]
    sd = np.sqrt(np.diag(covariance))
    assert_allclose((draws.mean(axis=0) - truth.mean[at]) / sd, 0, atol=gap)
    assert_allclose(draws.std(axis=0) / sd, 1, atol=ratio)
    assert_allclose(np.corrcoef(draws.T), covariance / np.outer(sd, sd), atol=gap)


@each_case
def test_the_population_and_the_sites_match_quadrature(case):
    assert_exact(sample(fit(case)), exact(case), range(N_FITTED))


@each_case
def test_new_sites_borrow_from_their_groups_and_neighbours(case):
    assert_exact(sample(fit(case), data=new_sites()), exact(case), N_FITTED + np.arange(N_NEW))


@pytest.mark.parametrize("case", ["crossed", "spatial"])
def test_the_model_runs_no_more_often_than_without_them(case):
    plain = hvi.solve(problem(case, approx=approximation()), SOLVER, key=0)
    assert fit(case).info.steps <= 1.2 * plain.info.steps


@pytest.mark.parametrize("case", ["crossed", "spatial"])
def test_a_new_site_does_not_depend_on_the_chunks(case):
    options = {"data": new_sites(), "n_sample_pred": 8}
    whole, split = (hvi.sample_posterior(0, fit(case), chunk_size=n, **options) for n in (None, 2))
    assert_allclose(np.asarray(whole.theta_M), np.asarray(split.theta_M), atol=1e-4)


@each_case
def test_the_evidence_matches_quadrature(case):
    assert hvi.log_evidence(0, fit(case)) == pytest.approx(exact(case).evidence, abs=0.4)


@pytest.mark.parametrize("case", ["crossed", "spatial"])
def test_loo_matches_refitting_without_a_site(case):
    found = quietly(hvi.loo, 0, fit(case))
    trusted = np.flatnonzero(found.pareto_k.data < 0.5)[:3]
    left = [exact(case, tuple(np.delete(range(N_FITTED), i))).evidence for i in trusted]
    assert len(trusted) == 3
    assert_allclose(found.pointwise.data[trusted], exact(case).evidence - np.array(left), atol=0.2)


@pytest.mark.parametrize("case", ["crossed", "spatial"])
def test_new_sites_are_conditioned_on_their_observations(case):
    at = N_FITTED + np.arange(4)
    pred = sample(hvi.condition(0, fit(case), sites().load(at)))
    truth = exact(case, tuple(range(N_FITTED + 4)))
    sd, draws = np.sqrt(np.diag(truth.covariance))[4 + at], np.asarray(pred.theta_M)[..., 0]
    # The population is held, where the exact posterior learns a little from these four too.
    assert_allclose((draws.mean(axis=0) - truth.mean[4 + at]) / sd, 0, atol=0.35)
    assert_allclose(draws.std(axis=0) / sd, 1, atol=0.12)


@pytest.mark.parametrize("case", ["crossed", "spatial"])
def test_the_prior_is_simulated(case):
    sim = hvi.simulate(0, problem(case), n_set=500)
    logs, a = np.split(np.delete(draws_of(sim), 3, axis=1), [3], axis=1)
    x = (fitted_sites().xM - fitted_sites().xM.mean()) / fitted_sites().xM.std()
    above, sizes = sim.population, np.exp(logs.astype(float))
    a = a - above.mean.data - above.slope.data[..., 0] * x.T
    covariance = shared_covariance(case, sizes[:, 1:])[:, :N_FITTED, :N_FITTED]
    factor = np.linalg.cholesky(covariance + sizes[:, 0, None, None] ** 2 * np.eye(N_FITTED))
    standard = [*(logs.T - SIZE.loc) / WIDTH, np.linalg.solve(factor, a[..., None]).ravel()]
    assert min(stats.kstest(draws, "norm").pvalue for draws in standard) > 0.001
    assert_allclose(np.corrcoef(logs.T), np.eye(3), atol=0.15)


@pytest.mark.slow
def test_a_fit_is_saved_and_resumed(tmp_path):
    case = "spatial"
    options = {"key": 0, "checkpoint": tmp_path / "fit.ckpt"}
    hvi.solve(problem(case), SOLVER, callback=lambda state: state.step == 30, **options)
    hvi.save(tmp_path / "fit.hvi", fit(case), data=False)
    loaded = hvi.load(tmp_path / "fit.hvi", f=hierarchy.line)
    for other in (loaded, hvi.solve(problem(case), SOLVER, **options)):
        assert_same(*(draws_of(sample(one, data=new_sites())) for one in (other, fit(case))))


@pytest.mark.slow
def test_a_fit_goes_on_with_more_sites():
    case = "crossed"
    grown = fit(case).probo.replace(train_data=sites().load(np.arange(N_FITTED + 4)))
    pred = sample(hvi.solve(grown, SOLVER, key=1))
    sd = np.sqrt(np.diag((truth := exact(case, tuple(range(N_FITTED + 4)))).covariance))[:-2]
    assert_allclose((draws_of(pred).mean(axis=0) - truth.mean[:-2]) / sd, 0, atol=0.2)


@pytest.mark.parametrize("case", ["crossed", "spatial"])
def test_the_normal_that_large_fits_draw_from_is_nearly_exact(case, monkeypatch):
    internals.draw_sizes_without_chains(monkeypatch)
    pred = sample(hvi.solve(problem(case), SOLVER, key=0))
    assert_exact(pred, exact(case), range(N_FITTED), gap=0.25, ratio=0.2)


def along_a_line(length, n_knot):
    """A fit of 300 sites whose sizes are all but known, and the exact posterior of the sites."""
    data, rng = hierarchy.sites(300), np.random.default_rng(0)
    z = 3**0.5 * np.abs(np.subtract.outer(*[km := rng.uniform(0, 100, 300)] * 2)) / length
    x = (data.xM - data.xM.mean()) / data.xM.std()
    prior = SCALE**2 * (1 + x @ x.T) + (1 + z) * np.exp(-z) + 0.2**2 * np.eye(300)
    y = rng.normal(rng.multivariate_normal([LOC] * 300, prior)[:, None], NOISE, (300, 3))
    data = data.replace(xP={"t": 0 * y}, y_o=y, coords={"km": km})
    small, one, long = (dist.LogNormal(np.log(size), 0.01) for size in (0.2, 1, length))
    field = hvi.Matern(sd_priors={"a": one}, range_prior=long, n_knot=n_knot)
    approx = hvi.SiteEffectsApproximation(sd_priors={"a": small}, spatial=field)
    covariance = np.linalg.inv(np.linalg.inv(prior) + 3 / NOISE**2 * np.eye(300))
    mean = LOC + covariance @ (y - LOC).sum(axis=1) / NOISE**2
    return (
        hvi.solve(problem("spatial", train_data=data, approx=approx), SOLVER, key=0),
        mean,
        covariance,
    )


@pytest.mark.slow
def test_a_field_on_fewer_knots_than_sites_is_nearly_exact():
    found, mean, covariance = along_a_line(20, n_knot=30)
    draws, sd = np.asarray(sample(found).theta_M)[..., 0], np.sqrt(np.diag(covariance))
    assert_allclose((draws.mean(axis=0) - mean) / sd, 0, atol=0.3)
    assert_allclose(draws.std(axis=0) / sd, 1, atol=0.1)


@pytest.mark.slow
def test_too_few_knots_are_named():
    with pytest.warns(UserWarning, match=r"range of 'a' is as short as 4.*Raise Matern\(n_knot"):
        found = along_a_line(4, n_knot=16)[0]
    assert "structure" in [one.name for one in hvi.check(0, found).findings]


def test_levels_are_matched_whatever_their_case():
    shouted = {name: np.char.upper(labels) for name, labels in new_sites().groups.items()}
    preds = [
        sample(fit("nested"), data=new_sites().replace(groups=g))
        for g in (shouted, new_sites().groups)
    ]
    assert_same(*(np.asarray(pred.theta_M)[:, 0] for pred in preds))


def test_coordinates_in_another_unit_are_named():
    in_metres = {name: 1000 * values for name, values in new_sites().coords.items()}
    with pytest.warns(hvi.DataWarning, match="spatial effect says nothing.*coords"):
        sample(fit("spatial"), data=new_sites().replace(coords=in_metres))


def test_the_results_name_the_levels_and_sizes():
    assert "sd a | region" in repr(fit("nested")) and "range a | space" in repr(fit("spatial"))
    assert hvi.check(0, fit("nested")).ok and hvi.check(0, fit("spatial")).ok
    pred = hvi.predict_hvi(0, fit("nested"))
    effect = pred.population.groups["region"].effect
    assert effect.coords["level"].tolist() == [*"abcd"]
    assert effect.sel(level="a").data.mean() > 0 > effect.sel(level="b").data.mean()
    assert "sd a | plot" in hvi.to_datatree(pred)["posterior"]


def test_the_summary_counts_the_shared_uncertainty_of_a_site():
    sd = np.median(np.sqrt(np.diag(exact("nested").covariance))[4 : 4 + N_FITTED])
    found = hvi.summary(fit("nested")).theta_M.sel(stat="posterior sd")
    assert_allclose(found.data, sd, rtol=0.05)


@each_case
def test_pareto_k_finds_gaussian_sites_right(case):
    k = hvi.pareto_k(0, fit(case)).data  # the ratios are all but flat, so each k is noisy
    assert np.median(k) < 0.25 and k.max() < 0.7


@pytest.mark.slow
def test_whole_groups_are_held_out():
    folds = hvi.cross_validate(problem("nested"), key=0, k=2, groups="region")
    levels = [set(one.probo.train_data.groups["region"]) for one in folds.fits]
    assert not levels[0] & levels[1] and np.isfinite(np.asarray(folds.prediction.theta_M)).all()


def changed(case, **changes):
    return problem(case, train_data=fitted_sites().replace(**changes))


def too_many_levels():
    groups = dict.fromkeys(LABELS, np.arange(9000))
    return problem("nested", train_data=hierarchy.sites(9000).replace(groups=groups))


ONE_PLACE, ONE_GAP = np.ones(N_FITTED), np.where(np.arange(N_FITTED) == 5, np.nan, range(N_FITTED))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: changed("nested", groups=dict.fromkeys(LABELS, ONE_PLACE)), "only one level"),
        (
            lambda: changed("nested", groups=dict.fromkeys(LABELS, ONE_GAP)),
            "'plot' is missing.*5",
        ),
        (lambda: changed("nested", groups=None), "has the group 'plot', and these data do not"),
        (lambda: changed("spatial", coords={"x": ONE_PLACE}), "same coords"),
        (lambda: changed("spatial", coords={"x": ONE_GAP}), "coords are missing.*5"),
        (lambda: changed("spatial", coords=None), "needs one to three coordinates"),
        (lambda: changed("spatial", coords={"lat": 91 * ONE_PLACE, "lon": ONE_PLACE}), "90"),
        (lambda: sample(fit("spatial"), data=new_sites().replace(coords=None)), "with NaN for"),
        (lambda: sample(fit("nested"), data=new_sites().replace(groups=None)), "label it None"),
        (lambda: approximation("region", "region"), "twice"),
        (lambda: hvi.solve(too_many_levels(), SOLVER, key=0), "The limit is 8,192.*merge levels"),
        (lambda: hvi.Matern(nu=2), "nu must be one of"),
        (lambda: problem("spatial", approx=approximation("space", effects="c")), "Name site"),
        (
            lambda: problem("spatial", approx=approximation("space", range_prior=dist.Normal())),
            "allow a negative value",
        ),
        (
            lambda: hvi.solve(
                problem("nested"), hvi.HybridPosteriorSolver(method="gradient"), key=0
            ),
            "Leave out method=",
        ),
        (lambda: hvi.sample_hmc(0, fit("nested"), population=True), "cannot sample groups"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_placements_can_be_compared():
    cpus = jax.devices("cpu")
    candidates = [hvi.GDevs(), hvi.GDevs(cpus[0], cpus[1])]
    times = hvi.compare_placements(fit("nested"), SOLVER, candidates, show=False)
    assert all(0 < placement.step < np.inf for placement in times.placements)
