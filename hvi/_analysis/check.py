"""One call that says whether a fit can be trusted, and if not, why and what to do."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from hvi._analysis.conflict import at_odds_with_prior
from hvi._analysis.pairing import interval, on_host, paired
from hvi._analysis.tables import as_html, as_text
from hvi._data.batch import site_sample
from hvi._devices.movers import GDevs
from hvi._devices.placement import places_of
from hvi._errors import listing
from hvi._fit.residuals import site_variation
from hvi._fit.tempering import autocorrelation
from hvi._jax.random import seed_of
from hvi._jax.settings import own_settings
from hvi._objective.loss import Objective
from hvi._predict.draws import at_centre
from hvi._predict.integrals import site_ratios
from hvi._predict.predict import predict_hvi
from hvi._predict.selection import select
from hvi._problem.problem import HybridProblem
from hvi._problem.results import Fit, runnable
from hvi._types import Key

_MOST_SITES, _DRAWS, _MOST_VALUES = 256, 128, 100_000
_WORST_SHIFT, _WORST_RATIO, _MOST_OFF = 0.7, 1.6, 0.1  # in sds; of sds; as a share of the sites
_LEAST_EFFECTIVE = 0.4  # the share of the draws that their weights leave, with one parameter
_LEVEL = 0.9
_COVERAGE = 0.8  # the least share that intervals of that level may hold


class Finding(NamedTuple):
    """Something that speaks against a fit.

    Attributes:
        name: Its kind: "posterior", "convergence", "non_finite", "structure",
            "site_variation", "autocorrelation", "approximation", "coverage" or "prior".
        cause: What is wrong.
        remedy: What to do about it.
    """

    name: str
    cause: str
    remedy: str


@dataclass(frozen=True, repr=False)
class Check:
    """The result of `check`. It prints in plain words.

    Attributes:
        findings: What speaks against the fit.
    """

    findings: tuple[Finding, ...]

    @property
    def ok(self) -> bool:
        """Whether nothing does."""
        return not self.findings

    def _page(self) -> tuple[str, list, list[str]]:
        heading = "Nothing was found against this fit." if self.ok else "Do not trust this fit yet."
        return heading, [], [f"- {one.cause} {one.remedy}" for one in self.findings]

    def __repr__(self) -> str:
        return as_text(*self._page())

    def _repr_html_(self) -> str:
        return as_html(*self._page())


def _of_warning(name: str, text: str | None) -> Iterator[Finding]:
    """A warning's last sentence is its remedy."""
    if text:
        cause, remedy = re.split(r"(?<=\.) (?=[A-Z](?!.*\. [A-Z]))", text, maxsplit=1)
        yield Finding(name, cause, remedy)


def _of_latents(prob: HybridProblem) -> Iterator[Finding]:
    for doubt in prob.model.guide.doubts(prob.state):
        yield from _of_warning("structure", doubt)


def _of_course(fit: Fit | HybridProblem) -> Iterator[Finding]:
    if isinstance(fit, Fit) and not fit.info.converged and fit.info.reason != "patience":
        cause = f"The fit stopped by {fit.info.reason!r} before it had converged."
        yield Finding("convergence", cause, "Solve again from it, and leave epochs out.")


def _of_sites(key: Key, prob: HybridProblem, objective: Objective) -> Iterator[Finding]:
    """Importance sampling corrects each site's mean and sd. It should have little to correct."""
    selection = select(prob, i_sites=site_sample(prob.n_site, _MOST_SITES))
    guide, rng = prob.model.guide.sites_alone(), np.random.default_rng(seed_of(key))
    shape, lost, off = (objective.places.padded(_DRAWS, "particles"), 2), [], []
    for chunk, ratios in site_ratios(
        rng, selection, objective, guide, at_centre(prob.state), shape
    ):
        eps, logs, *_ = zip(*ratios, strict=True)
        draws, log = np.concatenate(eps, axis=1), np.concatenate(logs)
        weights, failed = special.softmax(log, axis=0), np.isinf(log).mean(axis=0) > 0.05
        shift = np.sum(weights * draws, axis=1)
        sd = np.sqrt(np.sum(weights * (draws - shift[:, None]) ** 2, axis=1))
        good = (np.abs(shift) < _WORST_SHIFT) & (np.abs(np.log(sd)) < np.log(_WORST_RATIO))
        effective = 1 / (len(weights) * np.sum(weights**2, axis=0))
        good &= effective > _LEAST_EFFECTIVE ** np.sqrt(len(draws))
        lost += chunk.data.site_ids[failed].tolist()
        off += chunk.data.site_ids[~good.all(axis=0) & ~failed].tolist()
    if lost:
        cause = f"The likelihood is not finite at the site(s) {listing(lost)}."
        yield Finding(
            "non_finite", cause, "Check their data, and that f is finite over the priors."
        )
    # Where the network sets a site's centre, a shift is just its noise.
    if len(off) > _MOST_OFF * len(selection) and prob.model.guide.locates_sites:
        cause = (
            f"At {len(off):,} of {len(selection):,} sites, such as {listing(off, 3)}, the exact "
            "posterior is far from the fitted Gaussian."
        )
        remedy = "Sample it with hvi.sample_hmc, or give the parameters tighter priors."
        yield Finding("approximation", cause, remedy)


def _of_predictions(key: Key, prob: HybridProblem, gdevs: GDevs | None) -> Iterator[Finding]:
    data, noisy = prob.require_data(), prob.model.can_draw
    length = sum(mask.shape[1] for mask in prob.prepare(data.load(slice(1))).mask.values())
    at = site_sample(prob.n_site, int(np.clip(_MOST_VALUES // length, 8, _MOST_SITES)))
    pred = predict_hvi(key, prob, i_sites=at, noise=noisy, gdevs=gdevs)
    for name, stream in paired(pred, data).items() if noisy else ():
        y_o, _, y_rep, _ = stream.at(stream.predicted()[1])
        assert y_rep is not None
        if not len(y_o):
            continue
        low, high = interval(y_rep, _LEVEL)
        share = np.mean((low <= y_o) & (y_o <= high))
        if share < min(_COVERAGE, _LEVEL - 3 * np.sqrt(_LEVEL * (1 - _LEVEL) / len(y_o))):
            cause = f"The {_LEVEL:.0%} intervals hold only {share:.0%} of the observed {name!r}."
            remedy = "Estimate the noise with hvi.Likelihood, raise y_sd, or improve the model."
            yield Finding("coverage", cause, remedy)
    if far := at_odds_with_prior(prob, on_host(pred.theta_P)):
        cause = f"The data put {listing(far)} far outside the prior."
        yield Finding(
            "prior", cause, "Check the units, and the prior, which pulls on the estimate."
        )


@own_settings()
def check(key: Key, prob: Fit | HybridProblem, *, gdevs: GDevs | None = None) -> Check:
    """Say whether to trust a fit.

    It looks at convergence, sites that are not finite or that the covariates do not explain,
    correlated residuals, how well a Gaussian suits each site, the coverage of the observations, and
    globals at odds with their prior. Of many sites it takes a sample. It cannot see a distant mode.

    Args:
        key: An int seed or a JAX key.
        prob: A fit, or a fitted problem, with its training data. Only a fit knows if it converged.
        gdevs: Where the network and the process model run.

    Returns:
        `ok`, and the `findings`, each with its `cause` and `remedy`.
    """
    fit, prob = prob, runnable(prob)
    if prob.state.stage != "posterior":
        cause = "No posterior has been fitted, so there is no uncertainty."
        return Check((Finding("posterior", cause, "Solve with hvi.HybridPosteriorSolver()."),))
    objective = Objective(prob.model, places_of(gdevs))
    with np.errstate(all="ignore"):
        findings = (
            *_of_course(fit),
            *_of_latents(prob),
            *_of_warning("site_variation", site_variation(prob, objective)),
            *_of_warning("autocorrelation", autocorrelation(prob)),
            *_of_sites(key, prob, objective),
            *_of_predictions(key, prob, gdevs),
        )
    return Check(findings)
