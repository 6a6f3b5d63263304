"""What holds for every public function that takes a problem."""

import inspect
import sys
import zipfile

import jax
import numpy as np
import pytest
import xarray as xr
from support.analysis_models import line_data
from support.common import (
    quietly,
    values,
)

import hvi

SOLVER, CPU = hvi.HybridPosteriorSolver(), [hvi.cpu_device()]
DRAWN = {"n_sample_pred": 400, "noise": True}


def saved(prob):
    hvi.save("saved.hvi", prob)
    with zipfile.ZipFile("saved.hvi") as archive:
        return np.array(b'"mu_P"' in archive.read("hvi.json"))


def exchanged(prob):
    hvi.julia.save_exchange("saved.hvix", prob)
    return np.fromfile("saved.hvix", np.uint8)


def plotted(prob):
    pyplot = pytest.importorskip("matplotlib.pyplot")
    figure = hvi.plot_covariate_effects(prob)
    pyplot.close(figure)
    return figure.axes[0].lines[0].get_ydata()


def refusal(call):
    """Without Julia, a call gets as far as saying what it lacks."""

    def run(prob):
        with pytest.raises((ImportError, TypeError), match="Julia") as caught:
            call(prob)
        return str(caught.value)

    return run


def placements(prob):
    return hvi.compare_placements(prob, SOLVER, [hvi.GDevs()], show=False).best.name


def validated(prob):
    return hvi.cross_validate(prob, key=0, k=2, epochs=1).pooled.rmse


def ensemble(prob):
    found = hvi.solve_ensemble(prob, SOLVER, key=0, n_member=2, devices=CPU, epochs=1)
    return [fit.losses for fit in found.fits]


def chains(prob):
    options = {"n_chain": 1, "n_warmup": 1, "n_sample": 8, "max_tree_depth": 2, "devices": CPU}
    return hvi.sample_hmc(0, prob, **options).theta_M


def mapped(prob):
    layers = dict.fromkeys(("x0", "x1"), (("lat", "lon"), np.eye(2, 3)))
    raster = xr.Dataset(layers, {"lat": [1.0, 2.0], "lon": [1.0, 2.0, 3.0]})
    cells = hvi.SiteData.from_xarray(
        raster, site=("lat", "lon"), covariates=list(layers), drivers=None, observed=None
    )
    return xr.load_dataset(hvi.predict_map(0, prob, cells, "map.nc")).to_dataarray().values


CALLS = {
    "check": lambda p: hvi.check(0, p).ok,
    "compare_placements": placements,
    "condition": lambda p: values(hvi.condition(0, p, line_data(seed=1))),
    "covariate_effects": hvi.covariate_effects,
    "cross_validate": validated,
    "elbo_components": lambda p: vars(hvi.elbo_components(0, p, gradient=True)),
    "explained_variance": hvi.explained_variance,
    "log_evidence": lambda p: hvi.log_evidence(0, p),
    "loo": lambda p: hvi.loo(0, p).pointwise,
    "pareto_k": lambda p: hvi.pareto_k(0, p, n_sample=10_000),
    "plot_covariate_effects": plotted,
    "predict_hvi": lambda p: hvi.predict_hvi(0, p, **DRAWN),
    "predict_map": mapped,
    "predict_point_hvi": hvi.predict_point_hvi,
    "predict_summary": lambda p: hvi.predict_summary(0, p, **DRAWN),
    "sample_hmc": chains,
    "sample_population": lambda p: hvi.sample_population(0, p).sd,
    "sample_posterior": lambda p: hvi.sample_posterior(0, p, n_sample_pred=400),
    "save": saved,
    "score": lambda p: hvi.score(0, p).crps,
    "simulate": lambda p: hvi.simulate(0, p).y_rep,
    "site_correlation": hvi.site_correlation,
    "site_effects_covariance": hvi.site_effects_covariance,
    "solve": lambda p: hvi.solve(p, SOLVER, key=0, epochs=2).losses,
    "solve_ensemble": ensemble,
    "summary": lambda p: hvi.summary(p).theta_M,
    "julia.predict_hvi": refusal(lambda p: hvi.julia.predict_hvi(0, p)),
    "julia.save_exchange": exchanged,
    "julia.solve": refusal(lambda p: hvi.julia.solve(p, SOLVER, key=0, epochs=1)),
    "julia.to_julia": refusal(lambda p: hvi.julia.to_julia(p)),
}


@pytest.fixture(autouse=True)
def _in_an_empty_folder_without_julia(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "juliacall", None)


def test_no_function_is_left_out():
    found = {
        prefix + name
        for prefix, module in (("", hvi), ("julia.", hvi.julia))
        for name in module.__all__
        if inspect.isfunction(function := getattr(module, name))
        and {"prob", "fit_or_problem"} & set(inspect.signature(function).parameters)
    }
    assert found - {"julia.from_julia"} == set(CALLS)  # that one takes a problem of HVI.jl


@pytest.mark.parametrize("name", CALLS)
def test_a_second_call_compiles_nothing(line_fit, name, compilations):
    quietly(CALLS[name], line_fit.probo)
    with compilations() as seen:
        quietly(CALLS[name], line_fit.probo)
    assert not seen


@pytest.mark.parametrize("name", CALLS)
def test_a_fit_stands_for_its_problem(line_fit, name):
    found, wanted = (quietly(CALLS[name], given) for given in (line_fit, line_fit.probo))
    jax.tree.map(np.testing.assert_array_equal, found, wanted)
