"""What a fit learns of one stream's errors: a part that all sites share, and each site's own."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, UInt16
from scipy import special

from hvi._model_error.marginal import Level, Marginal, fitted_marginal
from hvi._model_error.residuals import Residuals
from hvi._model_error.variances import N_PICK, Wavelets, scales_for, shared_parts
from hvi._types import Array

FEWEST = 8  # observations at a typical site; fewer say nothing of errors through time
_PRIOR_ROWS = 8.0  # the belief that a site's errors have the usual size is worth so many
FURTHEST_SCORE = 5.0  # a typo counts as no more in the errors through time


class SiteErrors(NamedTuple):
    """Some sites' own parts. One without observations has the size NaN, and counts as new.

    Attributes:
        size: What its errors are multiplied by.
        mean, sd: The `Level` of its predictions.
        picks: Draws of its variances through time, as rows of the candidates.
    """

    size: Float[Array, " site"]
    mean: Float[Array, " site"]
    sd: Float[Array, " site"]
    picks: UInt16[Array, "site pick"]

    @staticmethod
    def unknown(n_site: int) -> SiteErrors:
        size, mean, sd = np.full((3, n_site), np.nan, np.float32)
        return SiteErrors(size, mean, sd, np.zeros((n_site, N_PICK), np.uint16))

    def at(self, sites: np.ndarray) -> SiteErrors:
        return SiteErrors(*(a[sites] for a in self))

    def put(self, sites: Int[np.ndarray, " site"], values: SiteErrors) -> None:
        for whole, part in zip(self, values, strict=True):
            whole[sites] = part


class PooledErrors(NamedTuple):
    """The part that all sites share.

    Attributes:
        size: The usual one of a standardised residual.
        step: The unit of the lags, in that of the stream's times. NaN if rows count instead.
        scales: The time scale of each term, in steps.
        candidates: Draws of a site's variances: of the white noise, and then of the terms.
        shared: The share of each of those that all sites have in common on a date.
        donors: Fitted sites, by the magnitude of their predictions. New sites borrow from them.
    """

    marginal: Marginal
    size: Float[Array, ""]
    step: Float[Array, ""]
    scales: Float[Array, " term"]
    candidates: Float[Array, "candidate 1+term"]
    shared: Float[Array, " 1+term"]
    donors: SiteErrors

    def of_sites(self, residuals: Residuals) -> SiteErrors:
        """The parts of the sites that have these residuals."""
        scores = _scores(self.marginal, float(self.size), residuals)
        times = _in_steps(residuals, float(self.step))
        wavelets = Wavelets.of(scores, times, residuals.counts, np.asarray(self.scales))
        return _site_errors(
            residuals, float(self.size), wavelets.picks(np.asarray(self.candidates))
        )


class LearnedErrors(NamedTuple):
    """Those of one stream, with a part for each fitted site.

    Attributes:
        has_y_unc: Whether the fitted data gave the noise, which a residual may then need.
    """

    pooled: PooledErrors
    sites: SiteErrors
    has_y_unc: bool

    def at_new_sites(self, n_site: int) -> LearnedErrors:
        return self._replace(sites=SiteErrors.unknown(n_site))


def _sizes(residuals: Residuals, usual: float) -> Float[np.ndarray, " site"]:
    """Each site's, shrunk to the usual one. It is the sd, if the residuals are normal."""
    total = np.sqrt(np.pi / 2) * np.abs(residuals.left_out).sum(axis=1, dtype=float)
    return (total + _PRIOR_ROWS * usual) / (residuals.counts + _PRIOR_ROWS)


def _site_errors(residuals: Residuals, usual: float, picks: np.ndarray) -> SiteErrors:
    size = np.where(residuals.counts > 0, _sizes(residuals, usual), np.nan)
    size, mean, sd = np.array([size, residuals.mean, residuals.sd], np.float32)
    return SiteErrors(size, mean, sd, picks)


def _in_steps(residuals: Residuals, step: float) -> Float[np.ndarray, "site obs"]:
    """Their times. A site whose clock is not the fit's goes by its own steps."""
    if np.isnan(step):
        return residuals.times / np.nan_to_num(residuals.step, nan=1)[:, None]
    return residuals.times / np.where(np.isnan(residuals.step), 1, step)[:, None]


def _scores(
    marginal: Marginal, usual: float, residuals: Residuals
) -> Float[np.ndarray, "site obs"]:
    """Their normal scores. A censored one gets its mean, -phi(bound) / Phi(bound)."""
    errors = residuals.left_out / _sizes(residuals, usual)[:, None]
    scores = marginal(np.moveaxis(residuals.features, -1, 0)).score(errors)
    scores = np.clip(scores, -FURTHEST_SCORE, FURTHEST_SCORE)
    bounds = scores[residuals.censored]
    scores[residuals.censored] = -np.sqrt(2 / np.pi) / special.erfcx(-bounds / np.sqrt(2))
    return scores


def _n_effective(errors: Float[np.ndarray, "site obs"], n_value: int) -> float:
    """n (1 - rho) / (1 + rho), as for a series whose neighbours have the correlation rho."""
    rho = max(np.vdot(errors[:, 1:], errors[:, :-1]) / np.vdot(errors, errors), 0)
    return float(n_value * (1 - rho) / (1 + rho))


def learned_from(residuals: Residuals) -> PooledErrors:
    """From sites that all have observations."""
    seen = residuals.seen
    by_site = np.sqrt(np.pi / 2) * np.abs(residuals.left_out).sum(axis=1) / residuals.counts
    usual = float(np.median(by_site))
    errors = residuals.left_out / _sizes(residuals, usual)[:, None]
    n_effective = _n_effective(errors, int(seen.sum()))
    read = residuals.features[seen].T
    marginal = fitted_marginal(read, errors[seen], residuals.censored[seen], n_effective)

    steps = residuals.step[~np.isnan(residuals.step)]
    step = float(np.median(steps)) if len(steps) else np.nan
    times = _in_steps(residuals, step)
    last = np.take_along_axis(times, residuals.counts[:, None] - 1, axis=1)
    scales = scales_for(float(np.median(last - times[:, :1])))
    scores = _scores(marginal, usual, residuals)
    wavelets = Wavelets.of(scores, times, residuals.counts, scales)
    candidates = wavelets.population()
    sites = _site_errors(residuals, usual, wavelets.picks(candidates))
    variances = candidates[sites.picks].mean(axis=(0, 1))
    return PooledErrors(
        marginal=marginal,
        size=np.array(usual),
        step=np.array(step),
        scales=scales,
        candidates=candidates,
        shared=shared_parts(scores[seen], times[seen], scales, variances),
        donors=sites.at(np.argsort(Level(sites.mean, sites.sd).magnitude, kind="stable")),
    )
