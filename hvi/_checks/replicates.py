"""Findings from setting the observations beside replicates of them, at a sample of sites."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from hvi._checks.finding import Examined, Finding, Inspection
from hvi._data.arrays import Ids, streams_of
from hvi._data.batch import counted, site_sample
from hvi._devices.placement import fetch
from hvi._errors import listing
from hvi._predict.evaluate import USUAL_DRAWS
from hvi._predict.predict import observations_predictor
from hvi._predict.selection import select
from hvi._problem.problem import HybridProblem, with_state

# The sample has about so many observations, within these numbers of sites. It is held in memory.
_MOST_VALUES = 100_000
_FEWEST_SITES = 8
_MOST_SITES = 256

_LEVEL = 0.9  # of the intervals
_LEAST_COVERAGE = 0.8  # a share above this is near enough to the level, however sure it is
_STANDARD_ERRORS = 3  # a share this close to the level may be chance

# A site's miss must be so many times the worst of all replicates at all sites. Even where the
# noise has the tails of Student's t with 3 degrees of freedom, 1 study in 300 gets that far.
_BEYOND_REPLICATES = 1.5
# And so many times the median site's, so that a likelihood which is a little tight names nobody.
_BEYOND_OTHERS = 3.0
_FEWEST_TO_COMPARE = 3  # sites; the median of two is half the worse one's


class Stream(NamedTuple):
    """Observations, which are NaN where they do not count or are not predicted, and replicates."""

    observed: Float[np.ndarray, "site obs"]
    replicated: Float[np.ndarray, "draw site obs"]


class Replicates(NamedTuple):
    """A prediction of the sample. It has no streams if the likelihood cannot draw."""

    site_ids: Ids
    streams: dict[str, Stream]
    theta_P: Float[np.ndarray, "draw entry"]


def sample_of(prob: HybridProblem) -> Int[np.ndarray, " site"]:
    """The sites whose observations are replicated."""
    length = sum(y_o.shape[1] for y_o in streams_of(prob.require_data().y_o).values())
    return site_sample(
        prob.n_site, int(np.clip(_MOST_VALUES // length, _FEWEST_SITES, _MOST_SITES))
    )


def replicated(fit: Examined, prob: HybridProblem) -> Replicates:
    """Those of `prob`, which is the fit's problem or a variant of it."""
    selection = select(prob, i_sites=sample_of(prob))
    predictor = observations_predictor(fit.key, selection, USUAL_DRAWS, fit.gdevs)
    results = fetch(predictor.whole())
    streams = {}
    if prob.model.can_draw:
        for name, y_o in streams_of(selection.chunk(0, len(selection)).data.y_o).items():
            drawn = results.y_rep[name] if isinstance(results.y_rep, Mapping) else results.y_rep
            y_rep = drawn.reshape(-1, *y_o.shape)
            usable = counted(y_o, prob.model.process.warm_up) & np.isfinite(y_rep).all(axis=0)
            streams[name] = Stream(np.where(usable, np.asarray(y_o, float), np.nan), y_rep)
    return Replicates(selection.site_ids, streams, results.theta_P)


def replicates(fit: Examined) -> Replicates:
    """By the likelihood alone, so that learned errors hide no misfit."""
    return replicated(fit, with_state(fit.prob, model_error={}))


class LowCoverage(Inspection):
    """The intervals hold too few of the very observations that were fitted."""

    name = "coverage"

    def findings(self, fit: Examined) -> Iterator[Finding]:
        for name, stream in fit.once(replicates).streams.items():
            usable = ~np.isnan(stream.observed)
            if not usable.any():
                continue
            y_o = stream.observed[usable]
            y_rep = np.sort(stream.replicated[:, usable].T, axis=1)
            outside = round((1 - _LEVEL) / 2 * (y_rep.shape[1] - 1))
            share = np.mean((y_rep[:, outside] <= y_o) & (y_o <= y_rep[:, -1 - outside]))
            by_chance = _STANDARD_ERRORS * np.sqrt(_LEVEL * (1 - _LEVEL) / len(y_o))
            if share < min(_LEAST_COVERAGE, _LEVEL - by_chance):
                yield self.found(
                    f"The {_LEVEL:.0%} intervals hold only {share:.0%} of the observed {name!r}.",
                    "Estimate the noise with hvi.Likelihood, raise y_sd, or improve the model.",
                )


def misses(stream: Stream) -> Float[np.ndarray, "site obs"]:
    """|z| = |y - mean| / sd at the sites that are missed beyond doubt, and elsewhere 0.

    Half of the replicates give each mean and sd. The other half show how large a site's root mean
    square of z, and its largest |z|, can get by chance, whatever the shape of the likelihood.
    The first tells of a wrong mode, and the second of a typo in a long series.
    """
    first, second = np.array_split(stream.replicated, 2)
    mean = first.mean(axis=0, dtype=float)
    sd = first.std(axis=0, dtype=float)
    usable = ~np.isnan(stream.observed) & (sd > 0)
    counts = usable.sum(axis=1)
    if np.count_nonzero(counts) < _FEWEST_TO_COMPARE:
        return np.zeros(usable.shape)
    sd = np.where(usable, sd, np.inf)

    def scores(y: Float[np.ndarray, "site obs"]) -> Float[np.ndarray, "site obs"]:
        return np.where(usable, np.abs(y - mean) / sd, 0)

    def sizes(y: Float[np.ndarray, "site obs"]) -> Float[np.ndarray, "2 site"]:
        z = scores(y)
        return np.array([np.sqrt(np.sum(z**2, axis=1) / np.maximum(counts, 1)), z.max(axis=1)])

    by_chance = np.max([sizes(y) for y in second], axis=(0, 2))[:, None]
    observed = sizes(stream.observed)
    typical = np.median(observed[:, counts > 0], axis=1, keepdims=True)
    limit = np.maximum(_BEYOND_REPLICATES * by_chance, _BEYOND_OTHERS * typical)
    missed = np.any((observed > limit) & (typical <= by_chance), axis=0)
    return scores(stream.observed) * missed[:, None]


class MissedSites(Inspection):
    """The fit misses some sites' observations by far, and meets those of the others."""

    name = "misfit"

    def findings(self, fit: Examined) -> Iterator[Finding]:
        sample = fit.once(replicates)
        for name, stream in sample.streams.items():
            z = misses(stream)
            if not z.any():
                continue
            by_site = z.max(axis=1)
            worst_first = np.argsort(-by_site)[: np.count_nonzero(by_site)]
            yield self.found(
                f"The fit misses {name!r} at the site(s) "
                f"{listing(sample.site_ids[worst_first].tolist())} by far more than the likelihood "
                f"allows, while the other sites fit. At the first, row "
                f"{z[worst_first[0]].argmax()} (counted from 0) is {by_site.max():,.0f} sds off.",
                "Look for a typo or another unit in their data. If there is none, they may have "
                "stayed in a wrong mode: solve with another key, or from other starting values.",
            )
