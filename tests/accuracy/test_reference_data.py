"""Default fits on real data and on the Julia tutorial's, against independent results."""

import runpy
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import real_problems
from numpy.testing import assert_allclose, assert_array_less

import hvi

pytestmark = pytest.mark.usefixtures("optimised")
SOLVER = hvi.HybridPosteriorSolver()


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("n_batch", "key"), [(20, 0), slow(20, 1), slow(20, 2), slow(5, 3), slow(200, 4), slow(800, 5)]
)
def test_double_mm_matches_quadrature(shared, n_batch, key):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        fit = hvi.solve(real_problems.tutorial(shared, n_batch=n_batch), SOLVER, key=key)
    pred = hvi.sample_posterior(0, fit.probo, n_sample_pred=4000)
    log_K2, sites = np.log(pred.theta_P).ravel(), np.log(pred.theta_M)
    assert abs(log_K2.mean() - 0.72185) < 0.5 * 0.00777
    assert_allclose(log_K2.std(), 0.00777, rtol=0.15)
    assert_allclose(np.median(sites.std(axis=0), axis=0), [0.0643, 0.175], rtol=0.1)
    assert_allclose(np.asarray(hvi.site_correlation(fit.probo))[0, 1], 0.959, atol=0.01)


@pytest.mark.slow
def test_warfarin_matches_monolix(shared):
    probo = hvi.solve(real_problems.warfarin(shared), SOLVER, key=0).probo
    drivers = dict.fromkeys(("time_h", "dose_mg"), np.ones((3, 1)))
    weights = hvi.SiteData([[-0.15], [0.0], [0.15]], drivers, covariates=["log_weight"])
    typical = np.asarray(hvi.predict_point_hvi(probo, weights).theta_M.sel(par=["V", "Cl"]))
    assert_array_less(abs(typical[1] - [8.061, 0.1336]), 2 * np.array([0.220, 0.0064]))
    exponents = np.log(typical[2] / typical[0]) / 0.3
    assert_array_less(abs(exponents - [0.899, 0.595]), 2 * np.array([0.140, 0.253]))
    monolix = pd.read_csv(shared / "data" / "warfarin_pk" / "reference_individual.csv")
    monolix = monolix.set_index("subject").loc[probo.site_ids, ["V_mean", "Cl_mean"]].to_numpy()
    means = hvi.sample_posterior(0, probo, n_sample_pred=1000).theta_M.sel(par=["V", "Cl"]).mean()
    apart = np.median(abs(np.asarray(means) / monolix - 1), axis=0)
    print(typical[1], exponents, apart)
    assert_array_less(apart, 0.05)


@pytest.mark.slow
def test_sites_with_several_modes_do_not_run_away(shared):
    """A lag time has a mode between any two samples, and single draws get large weights."""
    prob = real_problems.warfarin(shared, g=real_problems.linear)
    fits = [hvi.solve(prob, SOLVER, key=key) for key in range(1, 9)]
    noise = np.array([fit.theta_P["a"] for fit in fits if fit.info.converged])
    assert len(noise) >= 7
    assert_allclose(noise, 0.239, rtol=0.15)  # Monolix's


@pytest.mark.slow
def test_unsoda_cross_validation(shared):
    held_out, inside, fitted = [], [], []
    for train, test in real_problems.unsoda_folds(shared):
        fit = hvi.solve(real_problems.unsoda(train), SOLVER, key=0)
        print(f"{fit.info.steps} steps, {fit.info.compile_seconds + fit.info.run_seconds:.1f} s")
        pred = hvi.predict_hvi(0, fit.probo, test, n_sample_pred=400, noise=True)
        seen, (low, high) = ~np.isnan(test.y_o), np.quantile(pred.y_rep, [0.05, 0.95], axis=0)
        held_out.append((np.asarray(pred.y.mean()) - test.y_o)[seen])
        inside.append(((low <= test.y_o) & (test.y_o <= high))[seen])
        residuals = np.asarray(hvi.predict_hvi(0, fit.probo).y.mean()) - train.y_o
        fitted.append(residuals[~np.isnan(train.y_o)])
    rmse, rmse_fitted = (np.sqrt(np.mean(np.concatenate(e) ** 2)) for e in (held_out, fitted))
    coverage = np.concatenate(inside).mean()
    print(f"RMSE {rmse:.4f} held out and {rmse_fitted:.4f} fitted, coverage {coverage:.1%}")
    assert rmse <= 0.061
    assert 0.87 <= coverage <= 0.93
    assert rmse_fitted <= 0.014


@pytest.mark.slow
@pytest.mark.parametrize("key", [1, 2597619198])
def test_sites_that_only_bound_a_parameter_do_not_carry_g_away(shared, key):
    """A cluster of these soils says of the residual water content only that it is small."""
    soils = real_problems.unsoda_sites(shared)
    left_out = soils.groups["publication_id"].astype(int) % 5 == 4
    train, test = (soils.subset(np.flatnonzero(these)) for these in (~left_out, left_out))
    prob = real_problems.unsoda(soils, approx=hvi.SiteEffectsApproximation(groups=[]))
    fit = hvi.solve(prob.replace(train_data=train), SOLVER, key=key)
    assert fit.info.converged
    centres = hvi.predict_point_hvi(fit, sites="new").theta_M.sel(par="residual")
    assert np.min(centres) > 1e-4
    errors = np.asarray(hvi.predict_hvi(0, fit, test, sites="new").y.mean()) - test.y_o
    assert np.sqrt(np.nanmean(errors**2)) < 0.07


def test_cosore_names_the_rows_that_lack_a_driver(shared):
    with pytest.raises(ValueError, match=r"'tsoil_c'.*site 'd2019\w+' rows \d"):
        real_problems.cosore(shared, lambda days: days.site.notna())


@pytest.mark.slow
def test_cosore_names_the_rows_that_the_likelihood_rules_out(shared):
    prob = real_problems.cosore(shared, lambda days: days.tsoil_c.notna())
    with pytest.warns(hvi.NonFiniteWarning) as caught:
        fit = hvi.solve(prob, SOLVER, key=0)
    assert "left out" in fit.info.message
    site, row = np.argwhere(prob.train_data.y_o <= 0)[0]
    assert f"site '{prob.site_ids[site]}' rows {row}" in str(
        caught.pop(hvi.NonFiniteWarning).message
    )


@pytest.mark.slow
def test_cosore_fits_once_filtered(shared):
    prob = real_problems.cosore(shared, lambda days: days.tsoil_c.notna() & (days.suspect == 0))
    fit = hvi.solve(prob.replace(likelihood_weight=1), SOLVER, key=0)
    assert fit.info.converged
    assert fit.info.skipped_steps == 0
    assert_allclose(fit.theta_P["sd"], 0.456, rtol=0.02)  # least squares, site by site


@pytest.mark.slow
def test_intervals_cover_partly_explained_sites(monkeypatch):
    monkeypatch.setattr(sys, "path", [str(Path(__file__).parents[2] / "benchmarks"), *sys.path])
    from calibration import coverage

    approx = hvi.SiteEffectsApproximation()
    found = np.mean([coverage(50, seed, approx) for seed in range(10)], axis=0)
    print(found)
    assert_allclose(found, 0.9, atol=0.05)


@pytest.mark.parametrize("name", ["theoph", slow("toenail")])
def test_mixed_effects_data_are_not_fitted_silently_without_site_effects(shared, name):
    case = runpy.run_path(str(shared / "data" / "mixed_effects" / "cases.py"))[name]()
    theta_M, theta_P = ({k: float(p.icdf(0.5)) for k, p in of.items()} for of in (case.M, case.P))
    prob = hvi.HybridProblem(
        f=case.f,
        py=hvi.Likelihood(case.lik),
        train_data=hvi.SiteData(case.xM, case.xP, case.y),
        theta_M=theta_M,
        theta_P=theta_P,
        priors=case.M | case.P,
        approx=hvi.MeanHVIApproximation(),
    )
    with pytest.warns(hvi.SiteVariationWarning, match="scatters"):
        hvi.solve(prob, hvi.HybridPosteriorSolver(), key=0)
