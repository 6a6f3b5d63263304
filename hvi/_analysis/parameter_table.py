"""What the data have taught about each parameter: its prior beside its posterior."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import special

from hvi._analysis.summary import require_level
from hvi._data.batch import site_sample
from hvi._devices.placement import fetch, host, host_places
from hvi._errors import require_count
from hvi._jax.random import seed_of
from hvi._jax.settings import own_settings
from hvi._model.coordinate import Coordinate
from hvi._model.entries import Parameter
from hvi._model.joint import Joint
from hvi._model.priors import TAILS, normal_through
from hvi._objective.loss import Objective
from hvi._predict.evaluate import prior_draws
from hvi._predict.predict import posterior_predictor
from hvi._predict.selection import NEW, select
from hvi._problem.problem import HybridProblem
from hvi._problem.results import Fit, runnable
from hvi._types import Indices, Key

if TYPE_CHECKING:
    import pandas as pd

_MOST_SITES = 512  # their median is that of all sites, to 6% of the sd between sites
_NUMBERS_AT_ONCE = 1 << 20  # of the draws, or the correlations, of a chunk of sites
_PRIOR_DRAWS = 20_000  # for tied entries; they give a 5% quantile to 0.015 sd
_LEAST_DRAWS = 100  # with fewer, chance alone often passes for a trade-off
_LEAST_CORRELATION = 0.2  # a weaker one accounts for under 4% of a parameter's variance


class _Prior(NamedTuple):
    """That of one entry.

    Attributes:
        quantiles: The lower end of its interval, its median and the upper end, in its own units.
        rescaled: From its own units to the scale on which variances are compared.
        sd: On that scale, that of the normal with the same 90% interval.
    """

    quantiles: Float[np.ndarray, " 3"]
    rescaled: Callable[[np.ndarray], np.ndarray]
    sd: float

    def share_left(self, ends: Float[np.ndarray, "2 site"]) -> float:
        """Of its variance, at the median site, given each one's posterior 90% interval."""
        low, high = self.rescaled(ends)
        return float(np.median(normal_through(low, high)[1] ** 2) / self.sd**2)


def _exact_prior(one: Coordinate, tail: float) -> _Prior:
    def rescaled(theta: np.ndarray) -> np.ndarray:
        return Parameter(one.name, (), (one,)).inverse(theta[None])[0]

    return _Prior(one.prior_quantiles(tail), rescaled, one.scale)


def _drawn_prior(theta: Float[np.ndarray, " draw"], tail: float) -> _Prior:
    sd = normal_through(*np.quantile(theta, TAILS))[1]
    return _Prior(np.quantile(theta, [tail, 0.5, 1 - tail]), np.asarray, sd)


def _priors(key: Key, prob: HybridProblem, tail: float) -> list[_Prior]:
    """For each entry. Tied entries have no coordinate each, and their priors are drawn."""
    layout = prob.model.pars.both
    drawn = {}
    if any(isinstance(p, Joint) for p in layout.parameters):
        arguments = host().put((seed_of(key), np.zeros(1, np.uint32)))
        zeta = fetch(prior_draws(Objective(prob.model, host_places()), _PRIOR_DRAWS, *arguments))
        drawn = layout.by_entry(np.concatenate([zeta.P, zeta.M[..., 0]]))
    priors = []
    for p in layout.parameters:
        if isinstance(p, Joint):
            priors += [_drawn_prior(drawn[entry], tail) for entry in p.entries]
        else:
            priors += [_exact_prior(one, tail) for one in p.coordinates]
    return priors


def _draws_by_chunk(
    key: Key, prob: HybridProblem, i_sites: Indices | None, n_draw: int
) -> Iterator[Float[np.ndarray, "site entry draw"]]:
    """The globals and then a site's own parameters, at some sites after the others."""
    pars = prob.model.pars
    positions = select(prob, i_sites=i_sites).positions
    positions = positions[site_sample(len(positions), _MOST_SITES if pars.M else 1)]
    n_entry = len(pars.both.entries)
    width = max(_NUMBERS_AT_ONCE // (n_entry * max(n_draw, n_entry)), 1)
    predictor = posterior_predictor(
        key, prob, None, NEW, positions, n_draw, gdevs=None, run=False, chunk_size=width
    )
    for chunk, results in predictor:
        theta_P, theta_M = fetch((results.theta_P, results.theta_M))
        theta_M = theta_M[:n_draw, : chunk.n_site].transpose(1, 2, 0)
        theta_P = np.broadcast_to(theta_P[:n_draw].T, (chunk.n_site, theta_P.shape[1], n_draw))
        yield np.concatenate([theta_P, theta_M], axis=1, dtype=np.float64)


def _correlations(
    theta: Float[np.ndarray, "site entry draw"],
) -> Float[np.ndarray, "site entry entry"]:
    """Those of the draws' normal scores, which no transform changes. A constant has none."""
    n_draw = theta.shape[-1]
    normal = special.ndtri((np.arange(n_draw) + 0.5) / n_draw)
    scores = np.empty_like(theta)
    np.put_along_axis(scores, theta.argsort(axis=-1), normal / np.linalg.norm(normal), axis=-1)
    scores[np.ptp(theta, axis=-1) == 0] = 0
    return scores @ scores.swapaxes(1, 2)


class _Posterior(NamedTuple):
    """Statistics of the draws at each site.

    Attributes:
        correlation: The mean size over sites, so that opposite signs do not cancel. It has the
            sign of the mean, and is 0 on the diagonal.
    """

    quantiles: Float[np.ndarray, "entry level site"]
    correlation: Float[np.ndarray, "entry entry"]


def _posterior(
    chunks: Iterator[Float[np.ndarray, "site entry draw"]], levels: Sequence[float]
) -> _Posterior:
    parts = []
    signed = np.zeros(())
    size = np.zeros(())
    for theta in chunks:
        parts.append(np.quantile(theta, levels, axis=-1).transpose(2, 0, 1))
        correlations = _correlations(theta)
        signed = signed + correlations.sum(axis=0)
        size = size + np.abs(correlations).sum(axis=0)
    quantiles = np.concatenate(parts, axis=-1)
    correlation = np.copysign(size / quantiles.shape[-1], signed)
    np.fill_diagonal(correlation, 0)
    return _Posterior(quantiles, correlation)


def _require_posterior(prob: HybridProblem) -> None:
    if prob.state.stage != "posterior":
        raise ValueError(
            "parameter_table needs a posterior, and this problem is unsolved or has a point fit. "
            "Solve it with hvi.HybridPosteriorSolver()."
        )
    if not prob.model.pars.both:
        raise ValueError(
            "This problem fits only networks, so parameter_table has nothing to list. Predict "
            "their outputs to see what they have learned."
        )


@own_settings()
def parameter_table(
    key: Key,
    fit: Fit | HybridProblem,
    *,
    level: float = 0.9,
    i_sites: Indices | None = None,
    n_sample_pred: int = 4000,
) -> pd.DataFrame:
    """Each parameter's prior and posterior, how much was learned, and what it trades off with.

    A site parameter's row is that of a typical site: each number is found at each site, and the
    table has their median. Beyond 512 sites, a fixed sample stands for all. The share left is

        (width of the posterior's 90% interval / width of the prior's) ** 2

    on the unconstrained scale. For normals that is the ratio of their variances, and it also
    exists for a prior with heavy tails. Tied entries, as of a simplex, keep their own scale.

    Args:
        key: An int seed or a JAX key.
        fit: A fit, or a fitted problem, with its training data.
        level: The probability of the central intervals.
        i_sites: Positions, a mask or a slice, to describe only some of the fitted sites.
        n_sample_pred: The number of draws.

    Returns:
        A row for each parameter or entry of an array. The columns are its "kind", "global" or
        "site"; "prior median", "prior 5%" and "prior 95%"; the posterior's "median", "5%" and
        "95%"; "variance left"; and "trades off with", the parameter with which it has the largest
        "correlation". The last two are missing where that is under 0.2 in size.
    """
    import pandas as pd

    prob = runnable(fit)
    level = require_level(level)
    n_draw = require_count("n_sample_pred", n_sample_pred, _LEAST_DRAWS)
    _require_posterior(prob)
    tail = (1 - level) / 2
    pars = prob.model.pars
    entries = pars.both.entries
    chunks = _draws_by_chunk(key, prob, i_sites, n_draw)
    posterior = _posterior(chunks, (tail, 0.5, 1 - tail, *TAILS))

    def columns(quantiles: Float[np.ndarray, " 3"], prefix: str = "") -> dict[str, float]:
        low, median, high = quantiles
        return {
            f"{prefix}median": median,
            f"{prefix}{100 * tail:.6g}%": low,
            f"{prefix}{100 * (1 - tail):.6g}%": high,
        }

    rows = []
    for k, prior in enumerate(_priors(key, prob, tail)):
        shown, ends = np.split(posterior.quantiles[k], [-len(TAILS)])
        partner = np.abs(posterior.correlation[k]).argmax()
        correlation = posterior.correlation[k, partner]
        trades_off = abs(correlation) >= _LEAST_CORRELATION
        rows.append(
            {
                "kind": "global" if k < len(pars.P.entries) else "site",
                **columns(prior.quantiles, "prior "),
                **columns(np.median(shown, axis=-1)),
                "variance left": prior.share_left(ends),
                "trades off with": entries[partner] if trades_off else None,
                "correlation": correlation if trades_off else np.nan,
            }
        )
    table = pd.DataFrame(rows, pd.Index(entries, name="parameter"))
    return table.astype({"trades off with": "str"})
