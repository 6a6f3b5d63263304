"""Fits with HVI.jl's random effects, against its point predictions and the moments of its draws."""

import re

import equinox as eqx
import numpy as np
import pytest
from julia_support import FIXTURES, expected, saturation
from scipy import special

import hvi
from hvi.julia import jld2_layouts, jld2_problem, jld2_random_effects, site_effects

FILE = FIXTURES / "ranef.jld2"
JULIA = expected("ranef")
WITH_EFFECTS = ["every", "some", "one", "vanished"]
N_DRAW = 20_000
# In sds. A mean of N_DRAW draws errs by 0.007 and a variance by 0.01, and hundreds are compared.
DRAWS_ERROR = 0.045
UNCONSTRAIN = {
    "a": np.log,
    "b": np.log,
    "c": special.logit,
    "d": lambda theta: special.logit((theta - 0.25) / 1.25),
    "e": lambda theta: theta,
}


def load(name, **parts):
    return hvi.julia.load_jld2(FILE, f=saturation, name=name, **parts)


def imported(name, **parts):
    with pytest.warns(UserWarning, match="imported as site effects"):
        return load(name, **parts)


def assert_points_are_julias(prob, wanted, sites):
    point = hvi.predict_point_hvi(prob, sites=sites)
    for name in ("theta_P", "theta_M", "y"):
        np.testing.assert_allclose(getattr(point, name), wanted[name], rtol=1e-5, atol=1e-6)


def drawn_moments(prob, sites):
    """At each site, those of the globals and its parameters on the unconstrained scale."""
    pred = hvi.predict_hvi(0, prob, sites=sites, n_sample_pred=N_DRAW)
    of_globals = np.repeat(np.array(pred.theta_P, float)[:, None], prob.n_site, axis=1)
    theta = np.concatenate([of_globals, np.array(pred.theta_M, float)], axis=2)
    names = [*prob.theta_P, *prob.theta_M]
    zeta = np.array([UNCONSTRAIN[name](theta[..., j]) for j, name in enumerate(names)])
    return zeta.mean(axis=1).T, np.array([np.cov(site) for site in np.moveaxis(zeta, -1, 0)])


def sds(covariance):
    return np.sqrt(np.diagonal(covariance, axis1=-2, axis2=-1))


def assert_same_covariance(found, wanted, error):
    sd = sds(wanted)
    assert np.max(np.abs(found - wanted) / (sd[..., None] * sd[..., None, :])) < error


def assert_draws_are_julias(prob, wanted, sites):
    mean, covariance = drawn_moments(prob, sites)
    assert np.max(np.abs(mean - wanted["mean"]) / sds(covariance)) < DRAWS_ERROR
    assert_same_covariance(covariance, np.array(wanted["covariance"]), DRAWS_ERROR)


def test_a_problem_without_random_effects_is_a_plain_fit():
    prob = load("none")
    assert isinstance(prob.approx, hvi.MeanHVIApproximation)
    for sites in ("fitted", "new"):
        assert_points_are_julias(prob, JULIA["none"][sites], sites)
        assert_draws_are_julias(prob, JULIA["none"][sites], sites)


@pytest.mark.parametrize("name", [*WITH_EFFECTS, "own_variances"])
def test_fitted_sites_keep_their_estimates_and_uncertainty(name):
    prob = imported(name)
    assert isinstance(prob.approx, hvi.SiteEffectsApproximation)
    assert_points_are_julias(prob, JULIA[name]["fitted"], "fitted")
    assert_draws_are_julias(prob, JULIA[name]["fitted"], "fitted")


@pytest.mark.parametrize("name", WITH_EFFECTS)
def test_new_sites_have_julias_mean_covariance_and_the_warning_gives_the_range(name):
    with pytest.warns(UserWarning, match="imported as site effects") as caught:
        prob = load(name)
    assert caught[0].filename == __file__
    wanted = JULIA[name]["new"]
    assert_points_are_julias(prob, wanted, "new")
    mean, covariance = drawn_moments(prob, "new")
    julias = np.array(wanted["covariance"])
    assert np.max(np.abs(mean - wanted["mean"]) / sds(covariance)) < DRAWS_ERROR
    assert_same_covariance(covariance.mean(axis=0), julias.mean(axis=0), DRAWS_ERROR)
    ratios = (sds(covariance) / sds(julias))[:, len(prob.theta_P) :]
    told = re.search(r"([\d.]+) to ([\d.]+) times", str(caught[0].message)).groups()
    assert [ratios.min(), ratios.max()] == pytest.approx(list(map(float, told)), abs=0.025)


def test_the_warning_names_what_else_changes():
    with pytest.warns(UserWarning, match="follow 'd' linearly.*estimates effects of 'a' too"):
        load("one")


def test_sites_are_found_by_their_ids_and_test_sites_are_new():
    prob = imported("some")
    assert prob.site_ids.tolist() == [3, 1, 2, 6, 5, 4]
    assert prob.test_data.site_ids.tolist() == [7, 8]
    assert prob.cor_blocks == [("d",), ("a", "b", "c", "e")]
    point = hvi.predict_point_hvi(prob, prob.train_data.load([4, 0]), sites="fitted")
    wanted = np.array(JULIA["some"]["fitted"]["theta_M"])[[4, 0]]
    np.testing.assert_allclose(point.theta_M, wanted, rtol=1e-5, atol=1e-6)


def test_sites_in_several_chunks_get_the_same_values(monkeypatch):
    whole = imported("own_variances").state
    monkeypatch.setattr(site_effects, "_SITES_PER_CHUNK", 4)
    for name, rows in imported("own_variances").state.rows.items():
        np.testing.assert_allclose(rows, whole.rows[name], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", ["some", "one"])
def test_an_import_survives_both_of_hvis_formats(name, tmp_path):
    prob = imported(name)
    hvi.save(tmp_path / "fit.hvi", prob)
    hvi.julia.save_exchange(tmp_path / "fit.hvix", prob)
    for back in (
        hvi.load(tmp_path / "fit.hvi", f=saturation),
        hvi.julia.load_exchange(tmp_path / "fit.hvix", f=saturation),
    ):
        for sites in ("fitted", "new"):
            draws = [hvi.sample_posterior(0, p, sites=sites).theta_M for p in (prob, back)]
            np.testing.assert_allclose(*draws, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", ["some", "one", "unsolved"])
@pytest.mark.filterwarnings("ignore::hvi.ConvergenceWarning")
def test_an_import_can_be_solved_further(name):
    def misfit(prob):
        return np.nanmean((np.array(hvi.predict_point_hvi(prob).y) - data.y_o) ** 2)

    prob = imported(name)
    data = prob.train_data
    fit = hvi.solve(prob, hvi.HybridPosteriorSolver(), key=0, epochs=30)
    assert misfit(fit) < 0.5 * misfit(prob)
    assert np.isfinite(hvi.predict_hvi(0, fit, prob.test_data).y).all()


def test_other_parts_change_the_fit_after_its_effects_are_in_place():
    data = imported("every").train_data.load([4, 0, 2])
    point = hvi.predict_point_hvi(imported("every", train_data=data))
    wanted = np.array(JULIA["every"]["fitted"]["theta_M"])[[4, 0, 2]]
    np.testing.assert_allclose(point.theta_M, wanted, rtol=1e-5)


def test_an_import_can_be_made_in_float64(x64):
    prob = imported("some", dtype="float64")
    assert {a.dtype.name for a in (prob.state.q | prob.state.rows).values()} == {"float64"}
    assert_points_are_julias(prob, JULIA["some"]["fitted"], "fitted")


class Wrapped(eqx.Module):
    inner: hvi.MLP

    def __call__(self, x):
        return self.inner(x)


@pytest.fixture
def unreadable_network(monkeypatch):
    """Gives the network of a problem as a user's module, which the import then has to ask for."""

    def refuse(*_):
        raise jld2_problem.UnknownValueError("a layer")

    def network(name):
        g = Wrapped(imported(name).g)
        monkeypatch.setattr(jld2_problem, "dense_layers", refuse)
        return g

    return network


def test_a_users_network_gets_the_effects(unreadable_network):
    prob = imported("every", g=unreadable_network("every"))
    assert_points_are_julias(prob, JULIA["every"]["fitted"], "fitted")


def test_a_users_network_with_factors_of_variances_is_refused(unreadable_network):
    unreadable_network("some")
    g = Wrapped(hvi.MLP([np.zeros((6, 2))], [None], ["logistic"]))
    with pytest.raises(ValueError, match=r"needs an hvi\.MLP as g"):
        load("some", g=g)


def test_effects_without_names_are_left_out_as_in_julia():
    with pytest.warns(UserWarning, match="does not say which parameters"):
        prob = load("forgotten")
    assert_points_are_julias(prob, JULIA["forgotten"]["fitted"], "fitted")


def test_a_site_without_a_row_of_effects_is_refused():
    with pytest.raises(ValueError, match=r"i_sites 7, but .* sites 1 to 6"):
        load("beyond")


def test_an_unknown_field_of_the_random_effects_is_refused(monkeypatch):
    monkeypatch.setitem(jld2_layouts._FIELDS, "RandomEffects", "parameters")
    with pytest.raises(ValueError, match=r"its RandomEffects has 'prior_Σ'.*903407f"):
        load("every")


def test_an_unknown_value_of_the_random_effects_is_refused(monkeypatch):
    monkeypatch.setattr(jld2_random_effects, "_CORRELATIONS", "other")
    with pytest.raises(ValueError, match=r"its ranef has 'coef_U'.*903407f"):
        load("every")


def test_the_result_of_the_site_wise_solver_is_refused_or_passed_over_with_a_warning():
    path = FIXTURES / "site_wise.jld2"
    with pytest.raises(ValueError, match=r"HybridPointSolverSite.*unnamed vectors.*hvi\.solve"):
        hvi.julia.load_jld2(path, f=saturation, name="result")
    with pytest.warns(UserWarning, match="none of the values that it fitted"):
        hvi.julia.load_jld2(path, f=saturation)
