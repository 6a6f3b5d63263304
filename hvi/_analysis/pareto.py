"""Each site's Pareto k: how far its approximate posterior is from the exact one.

The method is that of Yao, Vehtari, Simpson and Gelman (2018), "Yes, but did it work?".
"""

import math
from contextlib import suppress

import jax
import numpy as np
from jaxtyping import Float

from hvi._data.site_data import SiteData
from hvi._devices.movers import GDevs
from hvi._devices.placement import places_of
from hvi._errors import require_count
from hvi._jax.settings import own_settings
from hvi._labelled import LabelledArray
from hvi._objective.loss import Objective
from hvi._predict.evaluate import evaluate_posterior
from hvi._predict.selection import NEW, observed_selection
from hvi._problem.alone import require_site_parameters, with_true_priors
from hvi._problem.problem import HybridProblem
from hvi._problem.results import Fit, problem_of
from hvi._types import Indices, Key

_FLAT = 1e-9  # log ratios that differ by less differ by rounding


def _site_tail_shape(log_ratios: Float[np.ndarray, " draw"]) -> float:
    from arviz_stats.base import array_stats  # slow to import

    n_tail = int(min(len(log_ratios) / 5, 3 * math.sqrt(len(log_ratios))))  # as in PSIS
    cutoff, largest = np.sort(log_ratios)[[-n_tail - 1, -1]]
    if not np.isfinite(largest):
        return math.nan if np.isnan(largest) else math.inf
    with np.errstate(under="ignore"):
        reach, ratios = largest - cutoff, np.exp(log_ratios - largest)
    if reach < _FLAT:
        return -math.inf
    # The fit fails on ties: of rounding in a flat tail, or of underflow beside one huge ratio.
    # Unless NumPy raises, some versions of ArviZ then return a small k that looks valid.
    with suppress(FloatingPointError, ValueError), np.errstate(all="raise", under="ignore"):
        k = array_stats.pareto_khat(ratios[None], r_eff=1, tail="right")
        if np.isfinite(k):
            return float(k)
    return -math.inf if reach < 1 else math.inf


def tail_shape(log_ratios: Float[np.ndarray, "draw site"]) -> Float[np.ndarray, " site"]:
    """Pareto k of each site's largest ratios, as PSIS estimates it."""
    return np.array([_site_tail_shape(column) for column in log_ratios.T])


@own_settings()
def pareto_k(
    key: Key,
    prob: Fit | HybridProblem,
    data: SiteData | None = None,
    *,
    sites: str = NEW,
    i_sites: Indices | None = None,
    n_sample: int = 2000,
    gdevs: GDevs | None = None,
) -> LabelledArray:
    """For each site, the tail index of `p(y_i, zeta_i) / q(zeta_i)` over draws from q.

    The globals, the network, Omega and any shared effects are held at their fitted centre. Letting
    them vary would mix the other sites' evidence into each site's ratios.

    Below 0.5 the approximation is good at that site, and above 0.7 it misses part of the exact
    posterior. -inf means that the ratios are flat, and NaN that the model gave NaN there.

    Args:
        key: An int seed or a JAX key.
        prob: A fit or a problem, fitted with `HybridPosteriorSolver`.
        data: Sites with observations. None means the fitted sites.
        sites: As in `predict_hvi`.
        i_sites: As in `predict_hvi`.
        n_sample: The number of draws, at least 100.
        gdevs: Where the network and the process model run.

    Returns:
        Pareto k, (site,), on the host.

    Examples:
        >>> import hvi
        >>> prob = hvi.examples.double_mm.problem()
        >>> k = hvi.pareto_k(0, prob, i_sites=range(5))
        >>> doubtful = k.coords["site"][k.data > 0.7]
    """
    problem, n_draw = problem_of(prob), require_count("n_sample", n_sample, 100)
    if problem.state.stage == "point":
        raise ValueError("A point fit has no posterior to check. Use HybridPosteriorSolver.")
    require_site_parameters(problem, "pareto_k")
    selection = observed_selection(problem, data, sites, i_sites)
    objective = Objective(with_true_priors(problem).model, places_of(gdevs))
    guide = objective.guide.sites_alone()
    shapes = []
    for visit in evaluate_posterior(key, selection, objective, n_draw, guide):
        noise = [visit.drawn.noise[latent.name] for latent in guide.latents if latent.plate]
        terms, own, noise = jax.tree.map(
            lambda a, n=visit.chunk.n_site: np.asarray(a, np.float64)[..., :n_draw, :n],
            (visit.terms(), visit.drawn.terms, noise),
        )
        neg_log_q = own.entropy + sum(0.5 * np.sum(eps**2, axis=0) for eps in noise)  # + a constant
        shapes.append(tail_shape(neg_log_q - terms.total - own.neg_log_prior))
    return LabelledArray(np.concatenate(shapes), ("site",), {"site": selection.site_ids})
