"""The curvature in Omega that Gaussian factors miss.

A factor gets the first two moments of its site right, and so the slope of the site's evidence in
Omega. The curvature takes the third and the fourth, which further draws measure.
"""

from __future__ import annotations

import numpy as np
from jaxtyping import Float

from hvi._population.density import Correction, Linearised
from hvi._population.terms import Hyper
from hvi._sites.factor import Factors, Integrated, Scatter
from hvi._sites.stacks import Vectors, flip, invert_lower, times
from hvi._sites.visit import Proposal, Sample, normalised

_LEAST_EFFECTIVE = 0.1  # a site whose weights leave a smaller share of its draws is left out
_MOST_ROUGHNESS = 4.0  # and so is one whose residual gradients have a greater mean square


def missed_at_sites(
    model: Linearised,
    hyper: Hyper,
    scatter: Scatter,
    factors: Factors,
    centres: Vectors,
    proposal: Proposal,
    sample: Sample,
) -> tuple[Float[np.ndarray, "own own site"], Float[np.ndarray, "coordinate own site"]]:
    """What each site's exact log evidence has beyond its factor's: in Omega, and in v and Omega.

    A change above a site moves its Gaussian posterior. The slope of the evidence is off by the mean
    of the residual gradient along that move, which is zero once the factor is fitted. The
    curvature is off by that term's covariance with the population's score.
    """
    rows = model.rows
    sites = Integrated(factors.precision, scatter.root)
    weights = normalised(proposal.log_thinning + sample.log_ratio)[0]
    weights *= _LEAST_EFFECTIVE * len(weights) * np.sum(weights**2, axis=0) <= 1
    residual = np.where(weights > 0, sample.residual, 0)
    weights *= np.sum(weights * residual**2, axis=1)[rows].mean(axis=0) <= _MOST_ROUGHNESS
    residual *= weights > 0
    by_centre = times(flip(sites.response()), flip(invert_lower(proposal.frame)), residual)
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
    own: Float[np.ndarray, "2 own own"],
    cross: Float[np.ndarray, "2 column own"],
) -> Correction:
    """From two independent sums of `missed_at_sites`, of which `cross` has been carried to x."""
    others = model.terms.size - own.shape[-1]
    agreed = _agreed(*own)
    of_hyper = np.pad(0.5 * (agreed + agreed.T), (0, others))
    return Correction(hyper, -of_hyper, -np.pad(_agreed(*cross), ((0, 0), (0, others))))
