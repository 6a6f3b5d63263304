"""Each site's Pareto k: how far its approximate posterior is from the exact one.

The method is that of Yao, Vehtari, Simpson and Gelman (2018), "Yes, but did it work?".
"""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from hvi._analysis.summary import problem_of
from hvi._data.site_data import SiteData
from hvi._devices.movers import GDevs
from hvi._devices.place import places_of
from hvi._errors import require_count
from hvi._labelled import LabelledArray
from hvi._objective.loss import Objective
from hvi._predict.shares import observed_selection, site_shares
from hvi._problem.problem import HybridProblem
from hvi._problem.results import Fit

_NO_VARIANCE = -1e4  # a log variance whose sd is exactly 0 in floating point
_FLAT = 1e-9  # log ratios that differ by less differ by rounding


def _shape_of_excesses(x: np.ndarray) -> np.ndarray:
    """The shape of a generalised Pareto distribution, for each sorted column of `x`.

    Given b = k / sigma, the likeliest k is mean(log(1 + b x)). Zhang and Stephens (2009) average
    b over quantiles of a prior, weighted by that profile likelihood.
    """
    n = len(x)
    n_grid = 30 + math.isqrt(n)
    steps = np.sqrt(n_grid / (np.arange(n_grid) + 0.5)) - 1
    grid = steps[:, None] / (3 * x[round(n / 4 + 1e-9) - 1]) - 1 / x[-1]
    shapes = np.stack([np.log1p(b * x).mean(axis=0) for b in grid])
    profile = n * (np.log(grid / shapes) - shapes)
    weights = np.exp(profile - profile.max(axis=0))
    return np.log1p((weights * grid).sum(axis=0) / weights.sum(axis=0) * x).mean(axis=0)


def tail_shape(log_ratios: np.ndarray) -> np.ndarray:
    """Pareto k of the largest ratios in each column of (draw, site), as PSIS estimates it."""
    n_tail = int(min(len(log_ratios) / 5, 3 * math.sqrt(len(log_ratios))))
    top = np.sort(log_ratios, axis=0)[-n_tail - 1 :]
    with np.errstate(all="ignore"):
        ratios = np.exp(top - top[-1])
        k = _shape_of_excesses(ratios[1:] - ratios[0])
        k = (n_tail * k + 10 * 0.5) / (n_tail + 10)  # a prior worth ten draws, at 0.5
        reach = top[-1] - top[0]
    # The fit fails on ties: of rounding in a flat tail, or of underflow beside one huge ratio.
    k = np.where(np.isfinite(k), k, np.where(reach < 1, -np.inf, np.inf))
    return np.where(np.isnan(top[-1]), np.nan, np.where(reach < _FLAT, -np.inf, k))


def pareto_k(
    key: Any,
    prob: Fit | HybridProblem,
    data: SiteData | None = None,
    *,
    sites: str = "new",
    i_sites: Any = None,
    n_sample: int = 2000,
    gdevs: GDevs | None = None,
) -> LabelledArray:
    """For each site, the tail index of `p(y_i, zeta_i) / q(zeta_i)` over draws from q.

    The globals, the network and Omega are held at their fitted centre. All sites share them, so
    letting them vary would mix the other sites' evidence into each site's ratios.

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
    """
    problem, n_draw = problem_of(prob), require_count("n_sample", n_sample, 100)
    if problem.state.stage == "point":
        raise ValueError("A point fit has no posterior to check. Use HybridPosteriorSolver.")
    q = problem.state.q | {"log_var_P": np.full_like(problem.state.q["log_var_P"], _NO_VARIANCE)}
    held = problem.with_values(problem.built.weights, dataclasses.replace(problem.state, q=q))
    selection, found = observed_selection(held, data, sites, i_sites), []
    for share in site_shares(key, selection, Objective(held.model, places_of(gdevs)), n_draw):
        terms, eps, learned = jax.tree.map(
            lambda a, n=share.chunk.count: np.asarray(a, np.float64)[..., :n_draw, :n],
            (share.terms, share.drawn.eps.M, share.drawn.terms.neg_log_prior),
        )
        neg_log_joint = terms.total + (0 if learned is None else learned)
        found.append(tail_shape(0.5 * np.sum(eps**2, axis=0) - neg_log_joint))
    return LabelledArray(np.concatenate(found), ("site",), {"site": selection.site_ids})
