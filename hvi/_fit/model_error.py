"""Learning the process model's own error, once a posterior has been fitted."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from typing import TypeVar

import numpy as np
from jaxtyping import Int

from hvi._checks.left_out import left_out, residuals_of
from hvi._checks.series import Series, of_series, series_in
from hvi._data.arrays import streams_of
from hvi._data.batch import site_sample
from hvi._devices.placement import Places
from hvi._devices.threads import one_blas_thread
from hvi._errors import warn
from hvi._model_error.learned import FEWEST, LearnedErrors, PooledErrors, SiteErrors, learned_from
from hvi._model_error.residuals import Residuals
from hvi._problem.failures import attempt
from hvi._problem.problem import HybridProblem, with_state

T = TypeVar("T")
Sites = Int[np.ndarray, " site"]

# The part that sites share is learned from a sample with about so many rows, which is held in
# memory, and within these numbers of sites.
_MOST_ROWS = 1 << 20
_FEWEST_SITES = 16
_MOST_SITES = 512


def _of_residuals(
    work: Callable[[str, Residuals], T],
    prob: HybridProblem,
    places: Places,
    at: Sites,
    names: Collection[str],
) -> Iterable[tuple[Sites, dict[str, T]]]:
    """`work` at each part of the sites `at`, on those of the streams that can be standardised."""

    def of_part(sites: Sites, streams: dict[str, Series]) -> tuple[Sites, dict[str, T]]:
        return sites, {
            name: work(name, residuals_of(streams[name], left_out(prob, sites, streams, name)))
            for name in names
            if streams[name].standardised is not None
        }

    return of_series(of_part, prob, places, at)


def _sample(prob: HybridProblem) -> Sites:
    """In the order of their ids, so that nothing depends on the data's own."""
    n_row = sum(y.shape[1] for y in streams_of(prob.require_data().y_o).values())
    most = int(np.clip(_MOST_ROWS // n_row, _FEWEST_SITES, _MOST_SITES))
    return np.argsort(prob.site_ids, kind="stable")[site_sample(prob.n_site, most)]


def _pooled(prob: HybridProblem, name: str, residuals: Residuals) -> PooledErrors | None:
    """None if they do not call for it. Errors that follow each other do, for the forecasts."""
    residuals = residuals.at(np.flatnonzero(residuals.left_out.any(axis=1)))
    if not len(residuals.counts) or np.median(residuals.counts) < FEWEST:
        return None
    if prob.model.observations[name].independent and not residuals.are_unlike_replicates():
        return None
    return learned_from(residuals)


def _with_sites(
    prob: HybridProblem, places: Places, errors: dict[str, LearnedErrors], at: Sites
) -> dict[str, LearnedErrors]:
    """`errors`, into which the parts of the sites `at` have been written."""
    if errors and len(at):
        each = _of_residuals(
            lambda name, residuals: errors[name].pooled.of_sites(residuals),
            prob,
            places,
            at,
            errors,
        )
        for sites, found in each:
            for name, own in found.items():
                errors[name].sites.put(sites, own)
    return errors


def _learned(prob: HybridProblem, places: Places) -> dict[str, LearnedErrors]:
    names = [name for name in series_in(prob) if prob.model.observations[name].can_draw]
    if not names:
        return {}
    sample = _sample(prob)
    parts = list(_of_residuals(lambda _, found: found, prob, places, np.sort(sample), names))
    by_id = np.argsort(np.argsort(sample))
    errors = {}
    for name in names:
        if all(name in found for _, found in parts):
            residuals = Residuals.joined([found[name] for _, found in parts]).at(by_id)
            pooled = _pooled(prob, name, residuals)
            if pooled is not None:
                has_y_unc = name in streams_of(prob.require_data().y_unc)
                errors[name] = LearnedErrors(pooled, SiteErrors.unknown(prob.n_site), has_y_unc)
                errors[name].sites.put(sample, pooled.of_sites(residuals))
    return _with_sites(prob, places, errors, np.setdiff1d(np.arange(prob.n_site), sample))


def _of_new_sites(prob: HybridProblem, places: Places) -> dict[str, LearnedErrors]:
    errors = {name: one.at_new_sites(prob.n_site) for name, one in prob.state.model_error.items()}
    return _with_sites(prob, places, errors, np.arange(prob.n_site))


def with_learned_errors(prob: HybridProblem, places: Places, sites_only: bool) -> HybridProblem:
    """A fitted problem with its errors. With `sites_only`, the part that sites share is held."""
    if prob.model_error is None or prob.state.stage != "posterior":
        return with_state(prob, model_error={})
    with one_blas_thread:
        errors = attempt(lambda: (_of_new_sites if sites_only else _learned)(prob, places))
    if errors is None:
        warn(
            "The model failed near the fitted parameters, so its own error was not learned, and "
            "y_rep has only the likelihood's noise. Run hvi.check to see where it fails."
        )
    return with_state(prob, model_error=errors or {})
