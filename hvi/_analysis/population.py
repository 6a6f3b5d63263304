"""Reading correlations and the population of sites off a fitted Gaussian guide."""

import jax
import numpy as np

from hvi._devices.placement import host
from hvi._guide.families import Normal
from hvi._guide.site_effects.population import Omega, omega_values
from hvi._labelled import LabelledArray
from hvi._model.parameters import Blocks
from hvi._problem.problem import HybridProblem, fitted_of
from hvi._problem.results import Fit, problem_of, runnable
from hvi._types import Array


@jax.jit(static_argnums=2)
def _covariance(log_var: Array, rho: Array, blocks: Blocks) -> Array:
    return Normal(log_var, rho, blocks).covariance()


def _matrix(prob: HybridProblem, values: np.ndarray) -> LabelledArray:
    names = prob.model.pars.names_M
    return LabelledArray(values, ("par", "par_2"), {"par": names, "par_2": names})


def site_correlation(prob: Fit | HybridProblem) -> LabelledArray:
    """The posterior correlation of a site's parameters given the globals, unconstrained.

    Args:
        prob: A fit, or a fitted problem.

    Returns:
        (par, par_2). With site effects each site has its own, and this is their mean.
    """
    prob = runnable(prob)
    state, layout = prob.state, prob.model.pars.M
    rho = state.rows["rho"].T if "rho" in state.rows else state.q["rho_M"][:, None]
    log_var = np.zeros((len(layout), rho.shape[1]), rho.dtype)
    each = np.asarray(_covariance(*host().put((log_var, rho)), layout.blocks))
    return _matrix(prob, each.mean(axis=0, dtype=np.float64))


def site_effects_covariance(prob: Fit | HybridProblem) -> LabelledArray:
    """Omega: how sites scatter around the network's prediction, on the unconstrained scale.

    Args:
        prob: A fit, or a problem, with site effects.

    Returns:
        The covariance, (par, par_2).
    """
    prob = runnable(prob)
    if not prob.model.guide.find(Omega):
        raise ValueError(
            "This problem has no site effects. Fit it with approx=hvi.SiteEffectsApproximation()."
        )
    values = host().put(omega_values(dict(prob.state.q)))
    omega = _covariance(values["log_var"], values["rho"], prob.model.pars.M.blocks)
    return _matrix(prob, np.asarray(omega, np.float64))


def explained_variance(prob: Fit | HybridProblem) -> LabelledArray:
    """For each site parameter, the share of its variance among sites that covariates explain.

    Args:
        prob: A fit, or a problem, with site effects.

    Returns:
        `var(g(x)) / (var(g(x)) + Omega)` over the fitted sites on the unconstrained scale, (par,).
    """
    prob = problem_of(prob)
    left = np.diag(np.asarray(site_effects_covariance(prob)))
    explained = fitted_of(prob).means(np.arange(prob.n_site)).var(axis=0, dtype=np.float64)
    return LabelledArray(explained / (explained + left), ("par",), {"par": prob.model.pars.names_M})
