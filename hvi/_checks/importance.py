"""Findings from importance sampling, which corrects the fitted Gaussian toward the posterior.

It should have little to correct. Draws eps are in units of the Gaussian's sds, from its mean.
With weights w that sum to 1, the exact posterior has

    mean = sum w eps,      variance = sum w (eps - mean)^2

and the weights leave the share 1 / (n sum w^2) of the n draws.

Sites are weighed one by one, with all above them at its centre. One site, or a model without site
parameters, has no such levels. There all unknowns are weighed together, the globals included.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy import special

from hvi._checks.finding import Examined, Finding, Inspection
from hvi._checks.tails import PLAIN_ROUNDS, Evaluated, weighted_draws
from hvi._data.batch import Batch, site_sample
from hvi._devices.placement import BY_SITE, Places, fetch
from hvi._errors import listing
from hvi._guide.approximations import has_site_effects
from hvi._guide.guide import Guide
from hvi._guide.latents import GLOBALS, SITES
from hvi._guide.state import Values
from hvi._jax.programs import program
from hvi._jax.random import seed_of
from hvi._model.densities import neg_log_prior
from hvi._objective.loss import Objective
from hvi._predict.draws import at_centre
from hvi._predict.evaluate import Drawn, chunk_width, visit_at
from hvi._predict.integrals import site_ratios
from hvi._predict.selection import select
from hvi._problem.alone import lacks_population
from hvi._problem.problem import HybridProblem
from hvi._types import Arrays

_MOST_SITES = 256  # each runs the model at two or three thousand draws
_DRAWS = 128  # in one run of the model
_MOST_LOST = 0.05  # the share of a site's draws that may have no finite likelihood
_MOST_OFF = 0.1  # the share of sites that may be off; among hundreds, a few always are


class Tolerance(NamedTuple):
    """How much importance sampling may change.

    Attributes:
        shift: Of a mean, in sds.
        ratio: Of an sd, either way.
        effective: The least share of the draws that their weights leave, with one unknown. With k
            unknowns it is this to the power of sqrt(k).
    """

    shift: float
    ratio: float
    effective: float


# Errors at single sites average out in what a study reports.
_OF_A_SITE = Tolerance(shift=0.7, ratio=1.6, effective=0.4)
# Here nothing averages out. The skew of a bounded parameter still passes: in posteriordb's GARCH
# it widens an sd by 1.17. Even an exact Gaussian leaves few draws, since most go into the tails.
_OF_THE_WHOLE = Tolerance(shift=0.4, ratio=1.22, effective=0.1)


class Weighed(NamedTuple):
    """What importance sampling found.

    Attributes:
        lost: The ids of the sites whose likelihood is not finite at too many draws.
        off: Those of the others whose posterior is far from its Gaussian.
        n_site: How many sites were weighed one by one.
        whole_is_off: Whether the posterior of all unknowns together is far from its Gaussian.
    """

    lost: list[object]
    off: list[object]
    n_site: int = 0
    whole_is_off: bool = False


def is_near(
    eps: Float[np.ndarray, "unknown draw *site"],
    log_weights: Float[np.ndarray, " draw *site"],
    tolerance: Tolerance,
) -> Bool[np.ndarray, " *site"]:
    """Whether the weighted draws still have means of about 0, and sds of about 1."""
    weights = special.softmax(log_weights, axis=0)
    shift = np.sum(weights * eps, axis=1)
    sd = np.sqrt(np.sum(weights * (eps - shift[:, None]) ** 2, axis=1))
    effective = 1 / (len(weights) * np.sum(weights**2, axis=0))
    near = (np.abs(shift) < tolerance.shift) & (np.abs(np.log(sd)) < np.log(tolerance.ratio))
    return near.all(axis=0) & (effective > tolerance.effective ** np.sqrt(len(eps)))


def _site_by_site(fit: Examined) -> Weighed:
    prob = fit.prob
    objective = fit.objective
    selection = select(prob, i_sites=site_sample(prob.n_site, _MOST_SITES))
    guide = prob.model.guide.sites_alone()
    rng = np.random.default_rng(seed_of(fit.key))
    shape = objective.places.padded(_DRAWS, "particles"), 2
    found = Weighed([], [], len(selection))
    state = at_centre(prob.state)
    for chunk, ratios in site_ratios(rng, selection, objective, guide, state, shape):
        eps, logs, *_ = zip(*ratios, strict=True)
        log_weights = np.concatenate(logs)
        failed = np.isinf(log_weights).mean(axis=0) > _MOST_LOST
        near = is_near(np.concatenate(eps, axis=1), log_weights, _OF_A_SITE)
        found.lost.extend(chunk.data.site_ids[failed].tolist())
        found.off.extend(chunk.data.site_ids[~near & ~failed].tolist())
    return found


@program()
def _drawn_together(guide: Guide, values: Values, batch: Batch, eps: Arrays) -> Drawn:
    """Draws of the globals and the sites, at this noise of each."""
    noise = guide.noise(_DRAWS, len(batch.number), eps)
    zeta, shared, by_site = guide.draw(values, batch, noise)
    return Drawn(zeta, terms=by_site, entropy=(shared.entropy, 0.0))


class _WholePosterior:
    """The exact posterior of all unknowns together, in the fitted Gaussian's frame.

    Attributes:
        size: The number of unknowns.
        lost: For each call so far, the share of its draws that had no finite likelihood, by site.
    """

    def __init__(self, fit: Examined) -> None:
        prob = fit.prob
        places = fit.objective.places
        state = at_centre(prob.state)
        self._objective = Objective(prob.model, Places(places.M.for_network, places.P.one))
        place = self._objective.places.M
        self._guide = prob.model.guide.for_prediction(state)
        values = Values(prob.built.weights, prob.built.frozen, self._guide.q_of(state))
        self._values = self._guide.put(values, place)
        selection = dataclasses.replace(select(prob), place=place)
        width = chunk_width(selection, self._objective, _DRAWS)
        self._chunks = list(selection.chunks(width, observed=True))
        sizes = {one.name: one.n_noise for one in self._guide.latents}
        self._n_global = sizes[GLOBALS]
        self.size = sizes[GLOBALS] + sizes[SITES]
        self.lost: list[Float[np.ndarray, " site"]] = []

    def at(self, eps: Float[np.ndarray, "unknown draw"]) -> Evaluated:
        """log p(y | zeta) + log p(zeta) + log |d zeta / d eps|, with the user's prior p(zeta)."""
        model = self._objective.model
        place = self._objective.places.M
        of_globals, of_site = np.split(eps.astype(model.dtype), [self._n_global])
        noise = place.put({GLOBALS: of_globals, SITES: of_site})
        misfits = []
        for chunk in self._chunks:
            batch = place.put(chunk.batch.for_M, BY_SITE)
            drawn = _drawn_together(self._guide, self._values, batch, noise)
            terms = fetch(visit_at(self._objective, chunk, drawn).terms())
            misfits.append((terms.nLy + terms.loss_penalty)[:, : chunk.n_site])
        misfit = np.hstack(misfits).astype(float)
        self.lost.append(np.mean(~np.isfinite(misfit), axis=0))
        # Only a lone site has parameters here, so any chunk's draws stand for all.
        drawn = fetch(drawn)
        assert drawn.terms is not None
        log_density = drawn.entropy[0] + drawn.terms.entropy[:, 0] - misfit.sum(axis=1)
        zeta = drawn.zeta.P, drawn.zeta.M[..., 0]
        for layout, points in zip((model.pars.P, model.pars.M), zeta, strict=True):
            if len(layout):
                log_density -= neg_log_prior(model.programs, layout, points.astype(float))[0]
        log_density = np.where(np.isfinite(log_density), log_density, -np.inf)
        return Evaluated(np.vstack(zeta).astype(float), log_density)


def _all_together(fit: Examined) -> Weighed:
    """Each draw needs the likelihood of all sites, so where they are many, nothing is weighed."""
    prob = fit.prob
    if prob.n_site > _MOST_SITES:
        return Weighed([], [])
    posterior = _WholePosterior(fit)
    if not posterior.size:
        return Weighed([], [])
    rng = np.random.default_rng(seed_of(fit.key))
    drawn = weighted_draws(posterior.at, (posterior.size, _DRAWS), rng)
    # Later draws go where the fitted posterior does not, and may well find the model's limits.
    failed = np.mean(posterior.lost[:PLAIN_ROUNDS], axis=0) > _MOST_LOST
    is_off = not failed.any() and not is_near(drawn.z, drawn.log_weights, _OF_THE_WHOLE)
    return Weighed(prob.site_ids[failed].tolist(), [], whole_is_off=is_off)


def _has_one_level(prob: HybridProblem) -> bool:
    """Whether the unknowns are the globals and at most one site's, under the user's priors."""
    if lacks_population(prob):
        return not (prob.model.pars.M and prob.state.conditioned)
    return prob.n_site == 1 and not has_site_effects(prob.model.guide)


def weighed(fit: Examined) -> Weighed:
    return _all_together(fit) if _has_one_level(fit.prob) else _site_by_site(fit)


class NotFinite(Inspection):
    """The likelihood is not finite at draws from the posterior, or was not during the fit."""

    name = "non_finite"

    def findings(self, fit: Examined) -> Iterator[Finding]:
        lost = fit.once(weighed).lost if fit.prob.state.stage == "posterior" else []
        info = fit.info
        if lost:
            yield self.found(
                f"The likelihood is not finite at the site(s) {listing(lost)}.",
                "Check their data, and that f is finite over the priors.",
            )
        elif info is not None and info.message:
            # Only a fit that was cut short has a message for any other reason.
            cut_short = not info.converged and info.reason in ("epochs", "max_steps", "interrupted")
            if info.skipped_steps or not cut_short:
                yield self.found(info.message, "Mend that, and solve again.")


class FarFromGaussian(Inspection):
    """The exact posterior is far from the fitted Gaussian."""

    name = "approximation"

    def findings(self, fit: Examined) -> Iterator[Finding]:
        found = fit.once(weighed)
        remedy = "Sample it with hvi.sample_hmc, or give the parameters tighter priors."
        if found.whole_is_off:
            yield self.found("The exact posterior is far from the fitted Gaussian.", remedy)
        # Where the network sets a site's centre, a shift is just its noise.
        if len(found.off) > _MOST_OFF * found.n_site and fit.prob.model.guide.locates_sites:
            yield self.found(
                f"At {len(found.off):,} of {found.n_site:,} sites, such as "
                f"{listing(found.off, 3)}, the exact posterior is far from the fitted Gaussian.",
                remedy,
            )
