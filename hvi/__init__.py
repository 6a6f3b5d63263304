"""Hybrid variational inference: a network predicts the site parameters of a process-based model."""

import importlib
from typing import Any

from hvi._analysis.check import Check, check
from hvi._analysis.components import Components, elbo_components
from hvi._analysis.cross_validation import CrossValidation, cross_validate
from hvi._analysis.effects import covariate_effects, plot_covariate_effects
from hvi._analysis.evidence import Loo, compare, log_evidence, loo
from hvi._analysis.export import to_datatree, to_netcdf
from hvi._analysis.filling import fill_gaps
from hvi._analysis.maps import plot_map, predict_map
from hvi._analysis.parameter_table import parameter_table
from hvi._analysis.pareto import pareto_k
from hvi._analysis.plots import (
    plot_calibration,
    plot_loss,
    plot_observed_vs_predicted,
    plot_pairs,
    plot_sd_vs_mean,
)
from hvi._analysis.predictive import plot_predictive
from hvi._analysis.report import report
from hvi._analysis.scorecards import Scores, StreamScores
from hvi._analysis.scores import score, score_prediction
from hvi._analysis.series import plot_series
from hvi._analysis.summary import (
    Summary,
    explained_variance,
    site_correlation,
    site_effects_covariance,
    summary,
)
from hvi._analysis.totals import aggregate
from hvi._chains.ensemble import Ensemble, solve_ensemble
from hvi._chains.hmc import HMCInfo, HMCResult, sample_hmc
from hvi._checks.finding import Finding
from hvi._data.site_data import SiteData, write_sites
from hvi._data.splits import k_fold, split_sites
from hvi._devices.movers import GDevs, cpu_device, device_mesh, gpu_device, identity, to_cpu
from hvi._errors import (
    AutocorrelationWarning,
    ConvergenceWarning,
    DataWarning,
    DeviceWarning,
    NonFiniteWarning,
    SiteVariationWarning,
)
from hvi._fit.callbacks import FitState, callback_loss
from hvi._fit.placement import Placement, PlacementTimes, compare_placements
from hvi._fit.solve import condition, solve
from hvi._fit.solvers import HybridPointSolver, HybridPosteriorSolver
from hvi._guide.approximations import (
    MeanHVIApproximation,
    MeanScalingHVIApproximation,
    MeanVarSepHVIApproximation,
    SiteEffectsApproximation,
)
from hvi._guide.shared.field import Matern
from hvi._guide.shared.groups import Group
from hvi._labelled import LabelledArray, apply_preserve_axes
from hvi._model.likelihood import (
    JointLikelihood,
    Likelihood,
    ar1_likelihood,
    neg_logden_indep_normal,
)
from hvi._model.network import MLP
from hvi._model.priors import lognormal_from_mode
from hvi._model.process import HostModel, PopulationModel
from hvi._model.skewed import skewed_likelihood
from hvi._model.steady_state import SteadyState
from hvi._model.steps import StepModel
from hvi._predict.population import sample_population
from hvi._predict.predict import predict_hvi, predict_point_hvi, sample_posterior
from hvi._predict.simulate import Simulation, simulate
from hvi._predict.summaries import predict_summary
from hvi._problem.problem import HybridProblem
from hvi._problem.results import Fit, FitInfo, GroupDraws, Population, Prediction, SpatialDraws
from hvi._storage.files import load, save

__version__ = "0.1.0"

__all__ = [
    "MLP",
    "AutocorrelationWarning",
    "Check",
    "Components",
    "ConvergenceWarning",
    "CrossValidation",
    "DataWarning",
    "DeviceWarning",
    "Ensemble",
    "Finding",
    "Fit",
    "FitInfo",
    "FitState",
    "GDevs",
    "Group",
    "GroupDraws",
    "HMCInfo",
    "HMCResult",
    "HostModel",
    "HybridPointSolver",
    "HybridPosteriorSolver",
    "HybridProblem",
    "JointLikelihood",
    "LabelledArray",
    "Likelihood",
    "Loo",
    "Matern",
    "MeanHVIApproximation",
    "MeanScalingHVIApproximation",
    "MeanVarSepHVIApproximation",
    "NonFiniteWarning",
    "Placement",
    "PlacementTimes",
    "Population",
    "PopulationModel",
    "Prediction",
    "Scores",
    "Simulation",
    "SiteData",
    "SiteEffectsApproximation",
    "SiteVariationWarning",
    "SpatialDraws",
    "SteadyState",
    "StepModel",
    "StreamScores",
    "Summary",
    "aggregate",
    "apply_preserve_axes",
    "ar1_likelihood",
    "callback_loss",
    "check",
    "compare",
    "compare_placements",
    "condition",
    "covariate_effects",
    "cpu_device",
    "cross_validate",
    "device_mesh",
    "elbo_components",
    "explained_variance",
    "fill_gaps",
    "gpu_device",
    "identity",
    "k_fold",
    "load",
    "log_evidence",
    "lognormal_from_mode",
    "loo",
    "neg_logden_indep_normal",
    "parameter_table",
    "pareto_k",
    "plot_calibration",
    "plot_covariate_effects",
    "plot_loss",
    "plot_map",
    "plot_observed_vs_predicted",
    "plot_pairs",
    "plot_predictive",
    "plot_sd_vs_mean",
    "plot_series",
    "predict_hvi",
    "predict_map",
    "predict_point_hvi",
    "predict_summary",
    "report",
    "sample_hmc",
    "sample_population",
    "sample_posterior",
    "save",
    "score",
    "score_prediction",
    "simulate",
    "site_correlation",
    "site_effects_covariance",
    "skewed_likelihood",
    "solve",
    "solve_ensemble",
    "split_sites",
    "summary",
    "to_cpu",
    "to_datatree",
    "to_netcdf",
    "write_sites",
]


def __getattr__(name: str) -> Any:
    """Import the optional subpackages on first use."""
    if name in ("examples", "extend", "julia"):
        return importlib.import_module(f"hvi.{name}")
    raise AttributeError(f"module 'hvi' has no attribute {name!r}")
