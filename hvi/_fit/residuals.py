"""A rough measure of how much there is left for the network to memorise."""

import numpy as np
from jaxtyping import Float

from hvi._checks.variation import factor_at, sigma_visits
from hvi._objective.gradient import cotangent
from hvi._objective.loss import Objective
from hvi._problem.problem import HybridProblem


def site_misfit(prob: HybridProblem, objective: Objective) -> Float[np.ndarray, " site"]:
    """How far sites' own observations would move them, in posterior sds, as a mean square.

    At a site whose posterior is right, the loss has no slope in the site's mean. The network cannot
    meet every site's mean, and the slope that is left gives that distance. If the covariates
    explain the sites it is just the noise, with a mean square of at most 1.
    """
    misfits = [np.zeros(0)]
    weights = np.ones(2 * len(prob.model.pars.M), prob.model.dtype)
    for visit in sigma_visits(prob, objective):
        slope = np.asarray(cotangent(visit.objective, visit.zeta, visit.batch, weights)[1].zeta.M)
        with np.errstate(all="ignore"):
            distance = np.sum(factor_at(visit) * slope.mean(axis=1, keepdims=True), axis=0)
            misfits.append(np.mean(distance**2, axis=0)[: visit.chunk.n_site])
    return np.concatenate(misfits)
