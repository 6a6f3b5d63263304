"""Comparing new data with what was fitted. Every call that takes new data does so, once.

A mismatch is most often another unit. But users also extrapolate on purpose, so it is a warning.
"""

from __future__ import annotations

import dataclasses
import datetime
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.spatial import KDTree

from hvi._data.arrays import Ids, lookup
from hvi._data.comparing import site_blocks
from hvi._data.dates import UNEVEN
from hvi._data.domain import (
    Domain,
    Magnitude,
    covariate_checksums,
    covariates_by_block,
    domain_of,
    series_of,
)
from hvi._data.lazy import Positions
from hvi._data.schema import without_series
from hvi._data.site_data import SiteData
from hvi._errors import DataWarning, listing, warn
from hvi._guide.shared.field import Field
from hvi._problem.alone import lacks_population
from hvi._problem.build import prepared
from hvi._problem.problem import HybridProblem

_FAR = 20  # standard deviations of a covariate
_FALSE_ALARMS = 0.01  # how often sites like the fitted ones may be said to lie outside them
_MANY_SITES = 10  # so many outside, and a majority, are worth a word even if chance explains it
# One side's typical driver is so many times the other's greatest. Kelvin against Celsius gives 7.
_OTHER_UNIT = 5
_ENOUGH_VALUES = 30  # fewer new ones can all be small by chance, as the rain of a dry week is


class Outside(NamedTuple):
    """The sites that are unlike any fitted one, and what is worth saying of them."""

    sites: Bool[np.ndarray, " site"]
    doubts: list[str]


def fitted_domain(prob: HybridProblem) -> Domain | None:
    """That which the fit kept, or else that of its training data."""
    if prob.state.domain is None and prob.train_data is not None:
        return domain_of(prob.schema, prob.train_data)
    return prob.state.domain


def compare_with_fit(
    prob: HybridProblem, data: SiteData, positions: Positions, runs_model: bool
) -> None:
    """Warn of what is unlike the training data at these sites. Drivers count if the model runs."""
    domain = fitted_domain(prob) if prob.state.trained else None
    if domain is None:
        return
    for doubt in outside_of_fit(prob, domain, data, positions).doubts:
        warn(doubt, DataWarning)
    if not runs_model:
        return
    series = series_of(data, positions)
    # Through time, sites have their weather in common, so that more of them say no more.
    enough = _ENOUGH_VALUES * (len(series.steps) if prob.model.process.has_state else 1)
    _compare_drivers(domain.magnitudes, series.magnitudes, enough)
    if domain.steps is not None:
        other = is_other_step(series.steps, *domain.steps)
        if other.any() and _steps_through_time(prob, data):
            ids = data.site_ids[positions][other]
            warn_of_other_step(ids, series.steps[other][0], "the fit", domain.steps[0])


def outside_of_fit(
    prob: HybridProblem, domain: Domain, data: SiteData, positions: Positions
) -> Outside:
    """Which sites lie outside the fitted range of a covariate, or far from a spatial field."""
    sites = without_series(data).subset(positions)
    outside, doubts = _compare_covariates(prob, domain, sites)
    for field in prob.model.guide.all_of(Field) if sites.coords else ():
        far = _far_from_field(prob, field, sites)
        outside |= far
        if 2 * far.sum() > len(far):
            doubts.append(
                "Most sites lie further from the fitted ones than those lie from each other, so "
                "the spatial effect says nothing about them. Check that the coords have the units "
                "and the reference system of the training data."
            )
    return Outside(outside, doubts)


def _compare_covariates(prob: HybridProblem, domain: Domain, sites: SiteData) -> Outside:
    outside = np.zeros(sites.n_site, bool)
    if sites.xM is None or lacks_population(prob):  # it then reads no covariates
        return Outside(outside, [])
    schema, state = prob.schema, prob.state
    names = np.array(schema.covariates or range(schema.n_covariate))
    # Single precision, so that a site is inside however its covariates were stored.
    low, high = domain.ranges.astype(np.float32)
    # No fitted site lies more than sqrt(n) standard deviations from their mean.
    reach = max(_FAR, domain.n_site**0.5) * np.asarray(state.x_sd) if prob.standardize else np.inf
    n_outside = np.zeros(len(names), int)
    far_sites = np.zeros(sites.n_site, bool)
    far_covariates = np.zeros(len(names), bool)
    for part, x in covariates_by_block(schema, sites):
        beyond = (x.astype(np.float32) < low) | (x.astype(np.float32) > high)
        outside[part] = beyond.any(axis=1)
        n_outside += beyond.sum(axis=0)
        far = np.abs(x - state.x_mean) > reach
        far_sites[part] = far.any(axis=1)
        far_covariates |= far.any(axis=0)

    doubts = []
    if far_sites.any():
        doubts.append(
            f"The covariate(s) {listing(names[far_covariates].tolist())} at the site(s) "
            f"{listing(sites.site_ids[far_sites].tolist())} lie far outside those that were "
            "fitted, so the network can only guess there. Check their units, and leave out a "
            "covariate that hardly varied in the fit."
        )
    mostly = _are_mostly_outside(n_outside, sites.n_site, domain.n_site) & ~far_covariates
    if mostly.any():
        doubts.append(
            f"At most sites, the covariate(s) {listing(names[mostly].tolist())} lie outside those "
            "that were fitted, so the network can only guess there. Check their units."
        )
    return Outside(outside, doubts)


def _are_mostly_outside(
    n_outside: Int[np.ndarray, " covariate"], n_new: int, n_fitted: int
) -> Bool[np.ndarray, " covariate"]:
    """Whether most new sites are outside the fitted range, and more than chance would put there.

    Of m sites like the n fitted ones, the number outside their range is beta-binomial, with the
    parameters m, 2 and n - 1.
    """
    if not (2 * n_outside > n_new).any():
        return np.zeros(len(n_outside), bool)
    from scipy import stats  # slow to import, and seldom needed

    chance = stats.betabinom.sf(np.minimum(n_outside, _MANY_SITES) - 1, n_new, 2, n_fitted - 1)
    unlikely = chance * len(n_outside) < _FALSE_ALARMS
    return (2 * n_outside > n_new) & (unlikely | (n_outside >= _MANY_SITES))


def _far_from_field(
    prob: HybridProblem, field: Field, sites: SiteData
) -> Bool[np.ndarray, " site"]:
    """Which sites lie further from every knot than the knots' whole extent."""
    structure = prob.state.structure[field.name]
    places = field.places(sites, structure)
    placed = ~np.isnan(places).any(axis=1)
    far = np.zeros(sites.n_site, bool)
    far[placed] = KDTree(structure["nodes"]).query(places[placed])[0] > structure["span"][1]
    return far


def _compare_drivers(fitted: dict[str, Magnitude], new: dict[str, Magnitude], enough: int) -> None:
    def dwarfs(large: Magnitude, small: Magnitude) -> bool:
        return large.typical > _OTHER_UNIT * small.greatest > 0

    for name in (name for name in fitted if name in new):
        smaller = dwarfs(fitted[name], new[name]) and new[name].count >= enough
        if smaller or dwarfs(new[name], fitted[name]):
            warn(
                f"The driver {name!r} is typically {new[name].typical:.3g} in size here, and was "
                f"{fitted[name].typical:.3g} in the fit. Check that its unit is the same.",
                DataWarning,
            )


def _steps_through_time(prob: HybridProblem, data: SiteData) -> bool:
    """Whether the model's rates can be per row. Otherwise it may be run at any times."""
    model = prob.model
    if model.process.has_state or model.varying is not None:
        return True
    first = dataclasses.replace(prob.schema, n_covariate=0).match(data.load(slice(2)))
    return model.longest_loop(prepared(prob.built, first, observed=False).for_f.take()) > 0


def is_other_step(
    steps: Float[np.ndarray, " site"], shortest: float | np.ndarray, longest: float | np.ndarray
) -> Bool[np.ndarray, " site"]:
    return (UNEVEN * steps < shortest) | (steps > UNEVEN * longest)


def warn_of_other_step(ids: Ids, seconds: float, other: str, others_seconds: float) -> None:
    now, before = (datetime.timedelta(seconds=round(s)) for s in (seconds, others_seconds))
    warn(
        f"At the site(s) {listing(ids.tolist())} the rows are {now} apart, and those of {other} "
        f"were {before} apart. A rate that is per row means something else here. Resample the "
        "drivers, unless the model reads the time step.",
        DataWarning,
    )


def warn_of_fitted_sites(prob: HybridProblem, data: SiteData, positions: Positions) -> None:
    """Warn if sites that are taken as new are fitted ones."""
    at, known = lookup(prob.site_ids, data.site_ids[positions])
    if not known.any():
        return
    # Numbers may be shared by chance, above all the default ones. Then the data decide.
    counted = any(np.array_equal(a, np.arange(len(a))) for a in (prob.site_ids, data.site_ids))
    by_chance = data.site_ids.dtype.kind in "iuf" and (counted or not known.all())
    if by_chance and not _are_the_same(prob, at[known], data, positions[known]):
        return
    warn(
        f"The site(s) {listing(data.site_ids[positions][known].tolist())} were fitted, but are "
        'treated as new, so what their own observations showed is not used. Pass sites="fitted" '
        'to use it, or sites="new" if that is meant.',
        DataWarning,
    )


def _are_the_same(prob: HybridProblem, at: Positions, data: SiteData, positions: Positions) -> bool:
    """Whether all of these sites have the covariates, or else the data, of the fitted ones `at`."""
    stored = prob.train_data
    if stored is None:
        return prob.schema.n_covariate > 0 and not has_moved(prob, at, data, positions).any()

    def marks(sites: SiteData) -> list[np.ndarray]:
        if prob.schema.n_covariate:
            return [] if sites.xM is None else [prob.schema.covariates_of(sites)]
        if data.y_o is not None:
            return jax.tree.leaves(sites.y_o)
        return [sites.xP[name] for name in sorted(stored.xP) if name in sites.xP]

    for part in site_blocks(data, len(at)):
        was = marks(stored.load(at[part]))
        now = marks(data.load(positions[part]))
        if not was or [a.shape for a in was] != [a.shape for a in now]:
            return False
        if not all(
            np.allclose(a, b, atol=0, equal_nan=True) for a, b in zip(was, now, strict=True)
        ):
            return False
    return True


def has_moved(
    prob: HybridProblem, at: Positions, data: SiteData, positions: Positions
) -> Bool[np.ndarray, " site"]:
    """For a fit without its data: which sites may lack the covariates of the fitted ones `at`."""
    if prob.state.checksums is None or data.xM is None:
        return np.ones(len(at), bool)
    sites = without_series(data).subset(positions)
    return covariate_checksums(prob.schema, sites) != prob.state.checksums[at]
