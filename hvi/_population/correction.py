"""What Gaussian factors miss of the sites' evidence, as a function of Omega.

A factor gets the first two moments of its site right, and so the slope of the site's evidence in
Omega. Its curvature and its skew take higher moments, which further draws measure.
"""

from __future__ import annotations

import numpy as np
from jaxtyping import Float, Int
from scipy import special

from hvi._population.density import Correction, Linearised
from hvi._population.population import Population
from hvi._population.terms import Hyper
from hvi._sites.factor import Factors, Integrated, Scatter
from hvi._sites.stacks import Vectors, flip, times
from hvi._sites.visit import Proposal, Sample, normalised
from hvi._sites.work import ByPoint, BySite

_LEAST_EFFECTIVE = 0.1  # a site whose weights leave a smaller share of its draws is left out
_MOST_ROUGHNESS = 4.0  # and so is one whose residual gradients have a greater mean square


def exact_weights(rows: Int[np.ndarray, " effect"], proposal: Proposal, sample: Sample) -> ByPoint:
    """The importance weights, or zeros at a site where they say too little."""
    weights = normalised(proposal.log_thinning + sample.log_ratio)[0]
    squares = np.where(weights > 0, sample.residual[rows], 0) ** 2
    smooth = np.sum(weights * squares, axis=1).mean(axis=0) <= _MOST_ROUGHNESS
    return weights * smooth * (_LEAST_EFFECTIVE * len(weights) * np.sum(weights**2, axis=0) <= 1)


def missed_slope(
    population: Population,
    hyper: Hyper,
    steps: Hyper,
    centres: Vectors,
    proposal: Proposal,
    sample: Sample,
) -> Float[np.ndarray, "sd site"]:
    """What each site's exact log evidence has beyond its factor's slope in each of Omega's sds.

    Under another Omega', a site's evidence changes by the factor E[N(u; Omega') / N(u; Omega)].
    A difference over `steps` of sqrt(3) posterior sds gives the mean slope under that posterior.
    """
    weights = exact_weights(population.rows, proposal, sample)
    plain = normalised(proposal.log_thinning)[0]
    effects = (proposal.mean - centres)[:, None] + times(proposal.frame, sample.eps)
    here = population.scatter(hyper).neg_log_density(effects)

    def missed(step: Hyper) -> BySite:
        log_ratio = here - population.scatter(hyper + step).neg_log_density(effects)
        exact, gaussian = (special.logsumexp(log_ratio, 0, b) for b in (weights, plain))
        return np.where(weights.any(axis=0), exact - gaussian, 0)

    each = np.diag(steps)[: len(population.rows)]
    return np.array([(missed(step) - missed(-step)) / (2 * step.sum()) for step in each])


def missed_curvature(
    model: Linearised,
    hyper: Hyper,
    scatter: Scatter,
    factors: Factors,
    centres: Vectors,
    proposal: Proposal,
    sample: Sample,
) -> tuple[Float[np.ndarray, "own own site"], Float[np.ndarray, "coordinate own site"]]:
    """The same for the curvature: in Omega, and across v and Omega.

    A change above a site moves its Gaussian posterior. The slope of the evidence is off by the mean
    of the residual gradient along that move, which is zero once the factor is fitted. The
    curvature is off by that term's covariance with the population's score.
    """
    rows = model.rows
    sites = Integrated(factors.precision, scatter.root)
    weights = exact_weights(rows, proposal, sample)
    residual = np.where(weights > 0, sample.residual, 0)
    by_centre = times(flip(sites.response()), flip(proposal.whiten), residual)
    effects = (proposal.mean - centres)[:, None] + times(proposal.frame, sample.eps)
    score = times(flip(scatter.whiten), scatter.whiten, effects)[rows]
    middle = 0.5 * (score + sites.at(factors.slope(centres))[1][rows, None])
    slopes = model.terms.slopes(0, hyper)[:, 0]

    def along_omega(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """a' (dOmega / dk) b, for each of Omega's coordinates k."""
        return np.tensordot(slopes, a[:, None] * b[None], 2)

    of_omega = 0.5 * along_omega(score, score)
    of_omega = weights * (of_omega - np.sum(weights * of_omega, axis=1, keepdims=True))
    own = times(along_omega(by_centre[rows], middle), flip(of_omega))
    return own, times(by_centre, flip(of_omega))


def _agreed(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The mean of two independent estimates, shrunk by the share of it that is noise."""
    mean = np.nan_to_num(0.5 * (a + b))
    return mean * np.clip(np.nan_to_num(np.sum(a * b) / np.sum(mean**2)), 0, 1)


def correction_of(
    model: Linearised,
    hyper: Hyper,
    slope: Float[np.ndarray, "2 sd"],
    own: Float[np.ndarray, "2 own own"],
    cross: Float[np.ndarray, "2 column own"],
) -> Correction:
    """From two independent sums of what is missed, of which `cross` has been carried to x."""
    others = model.terms.size - own.shape[-1]
    agreed = _agreed(*own)
    of_hyper = np.pad(0.5 * (agreed + agreed.T), (0, others))
    of_sds = np.pad(_agreed(*slope), (0, model.terms.size - slope.shape[1]))
    return Correction(hyper, -of_sds, -of_hyper, -np.pad(_agreed(*cross), ((0, 0), (0, others))))
