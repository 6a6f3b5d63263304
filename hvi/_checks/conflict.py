"""Global parameters whose estimates are at odds with their priors.

An estimate is, if it lies far out in a tail of its prior. A tail that ends at a bound can be where
the density is greatest, as near 0 under a half-normal, and a small value there is no surprise. It
counts only if the posterior is pressed against that bound.
"""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Float
from scipy import special

from hvi._checks.finding import Examined, Finding, Inspection
from hvi._checks.replicates import replicates
from hvi._errors import listing
from hvi._model.coordinate import Coordinate
from hvi._model.densities import neg_log_prior
from hvi._problem.problem import HybridProblem

_FAR = 3.5  # in sds of a normal prior; another has a tail of the same mass beyond it
# Nodes in units of the prior's scale: close near its centre, and far out for heavy tails.
_NODES = np.sinh(np.linspace(-10, 10, 2001))
_LOW_DENSITY = np.log(0.5)  # relative to that at the prior's centre
_PRESSED = 0.5  # the prior's pull, in posterior sds: against a bound it is about 1


def _is_at_odds(prob: HybridProblem, k: int, one: Coordinate, sd: float) -> bool:
    """For the coordinate k, given the estimates of the others. `sd` is its posterior's."""
    estimate = np.asarray(prob.state.q["mu_P"], np.float64)
    if one.prior is None:
        return bool(abs(estimate[k] - one.loc) > _FAR * one.scale)
    nodes = one.loc + one.scale * _NODES
    ends = np.array([one.loc, estimate[k]])
    points = np.repeat(estimate[:, None], len(ends) + len(nodes), axis=1)
    points[k] = np.concatenate([ends, nodes])
    neg_logs, slopes = neg_log_prior(prob.model.programs, prob.model.pars.P, points)
    at_ends, at_nodes = np.split(np.where(np.isfinite(neg_logs), -neg_logs, -np.inf), [len(ends)])
    below = special.softmax(at_nodes + np.log(np.gradient(nodes)))[nodes < estimate[k]].sum()
    if min(below, 1 - below) > special.ndtr(-_FAR):
        return False
    at_centre, at_estimate = at_ends - np.log(np.abs(one.transform.slope(ends)))
    return bool(at_estimate - at_centre < _LOW_DENSITY or abs(slopes[k, 1]) * sd > _PRESSED)


def at_odds_with_prior(prob: HybridProblem, theta_P: Float[np.ndarray, "draw entry"]) -> list[str]:
    """The labels of those globals, given draws of them all."""
    layout = prob.model.pars.P
    sds = [float(np.std(zeta)) for zeta in layout.inverse(theta_P)]
    return [one.name for k, one in enumerate(layout) if _is_at_odds(prob, k, one, sds[k])]


class PriorConflict(Inspection):
    """A global's estimate is at odds with its prior."""

    name = "prior"

    def findings(self, fit: Examined) -> Iterator[Finding]:
        far = at_odds_with_prior(fit.prob, fit.once(replicates).theta_P)
        if far:
            yield self.found(
                f"The data put {listing(far)} far outside the prior.",
                "Check the units, and the prior, which pulls on the estimate.",
            )
