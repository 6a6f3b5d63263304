"""Reading correlations and the population of sites off a fitted problem."""

from typing import Any

import jax
import numpy as np

from hvi._devices.place import host
from hvi._fit.laplace import OMEGA, covariance
from hvi._labelled import LabelledArray
from hvi._predict.means import network_means_at
from hvi._predict.selection import require_problem
from hvi._problem.problem import HybridProblem

_covariance = jax.jit(covariance, static_argnums=2)


def _matrix(prob: HybridProblem, values: Any) -> LabelledArray:
    names = prob.model.pars.names_M
    return LabelledArray(values, ("par", "par_2"), {"par": names, "par_2": names})


def site_correlation(prob: HybridProblem) -> LabelledArray:
    """The posterior correlation of a site's parameters given the globals, unconstrained.

    With site effects each site has its own, and this is their mean.
    """
    state, n_M = require_problem(prob).state, len(prob.model.pars.M)
    rho = state.rows["rho"].T if "rho" in state.rows else state.q["rho_M"][:, None]
    log_var = np.zeros((n_M, rho.shape[1]), rho.dtype)
    each = np.asarray(_covariance(*host().put((log_var, rho)), prob.model))
    return _matrix(prob, each.mean(axis=0, dtype=np.float64))


def site_effects_covariance(prob: HybridProblem) -> LabelledArray:
    """Omega: how sites scatter around the network's prediction, on the unconstrained scale."""
    if not require_problem(prob).model.site_effects:
        raise ValueError(
            "This problem has no site effects. Fit it with approx=hvi.SiteEffectsApproximation()."
        )
    values = host().put([prob.state.q[name] for name in OMEGA])
    return _matrix(prob, np.asarray(_covariance(*values, prob.model), np.float64))


def explained_variance(prob: HybridProblem) -> LabelledArray:
    """For each site parameter, the share of its variance among sites that covariates explain.

    It is `var(g(x)) / (var(g(x)) + Omega)` over the fitted sites, on the unconstrained scale.
    """
    left = np.diag(np.asarray(site_effects_covariance(prob)))
    means = network_means_at(prob, prob.require_data(), np.arange(prob.n_site))
    explained = means.var(axis=0, dtype=np.float64)
    return LabelledArray(explained / (explained + left), ("par",), {"par": prob.model.pars.names_M})
