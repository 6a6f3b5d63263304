"""Each series' predictions and residuals, at and around the centre of the sites' posteriors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from hvi._data.arrays import streams_of
from hvi._data.batch import Batch, parts
from hvi._devices.hosts import Hosts
from hvi._devices.placement import BY_SITE, Places
from hvi._devices.threads import n_core, on_cores, side_by_side
from hvi._guide.guide import Guide
from hvi._guide.latents import GLOBALS, SITES
from hvi._guide.state import Values
from hvi._jax.arrays import full_precision
from hvi._jax.loops.blocks import VECTOR
from hvi._jax.programs import program
from hvi._jax.random import key_of, normals_at, seed_of, seeds_at
from hvi._jax.trailing import map_trailing
from hvi._model.parameters import Zeta
from hvi._model.process import Result
from hvi._model_error.learned import FEWEST
from hvi._objective.loss import Objective, after_process, nLy_at_site
from hvi._objective.tiles import is_tiled
from hvi._predict.evaluate import Drawn, Visit, chunk_width, evaluate
from hvi._predict.selection import Chunk, Selection, select
from hvi._problem.model import Model, Outputs
from hvi._problem.problem import HybridProblem, values_of
from hvi._types import Array, Arrays

T = TypeVar("T")
ByRow: TypeAlias = Float[np.ndarray, "site obs"]
ByDirection: TypeAlias = Float[np.ndarray, "site obs direction"]

_LONG = 20  # a stream of so many rows is a series, also without dates
_NUMBERS_AT_ONCE = 1 << 19  # of all streams, for one core
_STEP = 0.5  # in posterior sds each way: wide enough for float32, and within the posterior
_MOST_GLOBALS = 16  # directions; of more globals, so many random ones stand for all
_SEED = seed_of(0)
_CENTRE, _DRAWN, _FIRST_STEP = range(3)  # the points


def series_in(prob: HybridProblem) -> list[str]:
    """The streams that are series: with dates, from a model with a state, or else long."""
    selection = select(prob, i_sites=slice(1))
    lengths = {name: y.shape[1] for name, y in streams_of(selection.data.y_o).items()}
    names = prob.model.observations
    rows = {name: lengths.get(name, max(lengths.values())) for name in names}

    def has_order(name: str) -> bool:
        return prob.model.process.has_state or selection.times(name, rows[name]) is not None

    return [k for k in names if rows[k] >= _LONG or (rows[k] >= FEWEST and has_order(k))]


def _directions(guide: Guide) -> tuple[int, int]:
    """How many there are of a site's own parameters, and of the globals."""
    sizes = {latent.name: latent.n_noise for latent in guide.latents}
    return sizes.get(SITES, 0), min(sizes.get(GLOBALS, 0), _MOST_GLOBALS)


@program()
def _around(guide: Guide, values: Values, batch: Batch) -> Zeta:
    """The posterior's centre, a draw from it, a step up each direction, and one down."""
    dtype = guide.g.dtype
    n_own, n_global = _directions(guide)
    steps = _STEP * np.eye(n_own + n_global)
    steps = np.hstack([np.zeros((len(steps), _FIRST_STEP)), steps, -steps])
    steps = np.pad(steps, ((0, 0), (0, -steps.shape[1] % VECTOR * (steps.shape[1] > VECTOR // 2))))
    chosen = {SITES: steps[:n_own], GLOBALS: steps[n_own:]}
    for latent in guide.latents:
        if latent.name == GLOBALS and latent.n_noise > n_global:
            axes = np.linalg.qr(np.random.default_rng(0).normal(size=(latent.n_noise, n_global)))[0]
            chosen[GLOBALS] = axes @ chosen[GLOBALS]
    chosen = {name: a.astype(dtype) for name, a in chosen.items()}
    noise = guide.noise(steps.shape[1], len(batch.number), chosen)
    for k, latent in enumerate(guide.latents):
        if latent.name in chosen:
            seeds = seeds_at(_SEED, batch.identity if latent.plate else 0, 1 + k)
            drawn = normals_at(seeds, 0, latent.n_noise, dtype, 0)
            noise[latent.name] = noise[latent.name].at[:, _DRAWN].set(drawn)
    return guide.draw(values, batch, noise)[0]


class _AtPoints(NamedTuple):
    """One stream, as (site, obs, point). The last three need a `Standardiser`.

    Attributes:
        slope: That of minus the log likelihood, in the predictions.
        replicated: The residuals of observations that are drawn at the centre, as one point.
    """

    y: Array
    slope: Array
    residuals: Array | None = None
    censored: Array | None = None
    replicated: Array | None = None


def _at_site(
    model: Model, theta: Arrays, x: Arrays, y: Outputs, y_o: Arrays, unc: Arrays, mask: Arrays
) -> dict[str, _AtPoints]:
    own = {name: y.by_name[name].reshape(a.shape) for name, a in y_o.items()}
    slopes = jax.grad(lambda y: sum(nLy_at_site(model, theta, x, y, y_o, unc, mask).values()))(own)
    found = {}
    for name, py in model.observations.items():
        found[name] = _AtPoints(own[name], slopes[name])
        maps = py.standardiser(own[name], unc.get(name), theta, x) if py.can_draw else None
        if maps is not None:
            censored = maps.censored and maps.censored(y_o[name])
            found[name] = _AtPoints(*found[name][:2], maps.residuals(y_o[name]), censored)
    return found


def _replicated(
    model: Model, seed: Array, theta: Arrays, x: Arrays, y: Arrays, unc: Arrays
) -> Arrays:
    found = {}
    for k, (name, y_pred) in enumerate(y.items()):
        py = model.observations[name]
        maps = py.standardiser(y_pred, unc.get(name), theta, x)
        assert maps is not None
        if maps.is_normal:  # a sampler would take several times as long to compile
            y_rep = maps.observations(normals_at(seed, k, len(y_pred), y_pred.dtype.name, 0))
        else:
            y_rep = py.draw(key_of(seeds_at(seed, k, 0)), y_pred, unc.get(name), theta, x)
        found[name] = maps.residuals(y_rep)
    return found


def _at_points(objective: Objective, zeta: Zeta, batch: Batch, y: Result) -> dict[str, _AtPoints]:
    model = objective.model
    with full_precision():
        found = after_process(objective, functools.partial(_at_site, model), zeta, batch, y)
        centres = {
            name: one.y[:, :1]
            for name, one in found.items()
            if one.residuals is not None and model.observations[name].independent
        }
        if centres:
            centre = jax.tree.map(lambda a: a[:, :1], zeta)
            seeds = seeds_at(_SEED, batch.identity[None], 0)
            arguments = seeds, *model.arguments(centre, batch), centres, batch.observed[1]
            each = map_trailing(functools.partial(_replicated, model), centre.shape, *arguments)
            found |= {name: found[name]._replace(replicated=a) for name, a in each.items()}
    return jax.tree.map(lambda a: jnp.moveaxis(a, -1, 0), found)


class Standardised(NamedTuple):
    """A series' standardised residuals: at the centre, at a draw, and those of a replicate."""

    centre: ByRow
    drawn: ByRow
    replicated: ByRow
    change: ByDirection
    censored: Bool[np.ndarray, "site obs"]


class Series(NamedTuple):
    """One stream at some sites. All but `y` is zero where nothing is seen.

    Attributes:
        times: Those of the rows, or None.
        y, slope: The predictions at the centre, and the slope of minus the log likelihood in them.
        change, bend: How those two change for one posterior sd along each direction.
        n_own: The directions of the site's own parameters, which come before the globals'.
    """

    seen: Bool[np.ndarray, "site obs"]
    times: ByRow | None
    y: ByRow
    slope: ByRow
    change: ByDirection
    bend: ByDirection
    n_own: int
    standardised: Standardised | None

    @property
    def clock(self) -> ByRow:
        """Its times, or else its rows' numbers."""
        times = np.arange(self.seen.shape[1], dtype=float) if self.times is None else self.times
        return np.broadcast_to(times, self.seen.shape)

    @property
    def order(self) -> Int[np.ndarray, "site obs"]:
        """Each site's rows that are seen, in the order of time; and then the others."""
        return np.argsort(np.where(self.seen, self.clock, np.inf), axis=1, kind="stable")


def _series(
    found: _AtPoints, mask: Bool[np.ndarray, "site obs"], times: ByRow | None, guide: Guide
) -> Series:
    n_own, n_global = _directions(guide)
    ups = slice(_FIRST_STEP, _FIRST_STEP + n_own + n_global)
    downs = slice(ups.stop, ups.stop + n_own + n_global)
    seen = mask & np.isfinite((found.y + found.slope)[..., : downs.stop].sum(axis=-1))
    if times is not None:
        seen &= ~np.isnan(times)

    def at(values: Array, point: int) -> ByRow:
        return np.where(seen, values[..., point], 0)

    def change(values: Array) -> ByDirection:
        return np.where(seen[..., None], values[..., ups] - values[..., downs], 0) / (2 * _STEP)

    standardised = None
    z = found.residuals
    if z is not None and np.isfinite(z[..., : downs.stop].sum(axis=-1)[seen]).all():
        replicated = np.zeros(seen.shape) if found.replicated is None else at(found.replicated, 0)
        censored = np.zeros_like(seen) if found.censored is None else seen & found.censored[..., 0]
        standardised = Standardised(at(z, _CENTRE), at(z, _DRAWN), replicated, change(z), censored)
    y = np.asarray(found.y[..., _CENTRE])
    slope = at(found.slope, _CENTRE)
    return Series(seen, times, y, slope, change(found.y), change(found.slope), n_own, standardised)


Work: TypeAlias = Callable[[Int[np.ndarray, " site"], dict[str, Series]], T]


def _of_series(work: Work[T], selection: Selection, places: Places) -> Iterator[T]:
    prob = selection.prob
    objective = Objective(prob.model, Places(places.M.for_network, places.P.one))
    guide = prob.model.guide
    values = guide.put(values_of(prob), objective.places.M)
    n_point = _FIRST_STEP + 2 * sum(_directions(guide))
    tiled = is_tiled(objective, selection.chunk(0, 2).batch, prob.n_site * n_point)

    def sampler(chunk: Chunk) -> Drawn:
        return Drawn(_around(guide, values, objective.places.M.put(chunk.batch.for_M, BY_SITE)))

    def of(visit: Visit) -> list[T]:
        chunk = visit.chunk
        compiled = visit.compiled(_at_points)
        unweighted = visit.batch._replace(tempering=None)  # so that one program serves all weights
        with visit.naming_sites():
            found = jax.device_get(compiled(visit.zeta, unweighted, visit.ahead()))

        def of_part(part: slice) -> T:
            sites = selection.of(chunk.part).of(part)
            streams = {}
            for name in prob.model.observations:
                own = jax.tree.map(lambda a: a[part], found[name])
                mask = chunk.batch.mask[name][:, part].T
                streams[name] = _series(own, mask, sites.times(name, mask.shape[1]), guide)
            return work(sites.positions, streams)

        at_a_site = sum(one.y[0].size for one in found.values())
        jobs = list(parts(chunk.n_site, max(_NUMBERS_AT_ONCE // at_a_site, 1)))
        with np.errstate(all="ignore"):
            return list(map(of_part, jobs)) if tiled else on_cores(of_part, jobs)

    visits = evaluate(selection, objective, sampler, chunk_width(selection, objective, 4 * n_point))
    for _, results in side_by_side(of, visits, n_core() if tiled else 1):
        yield from results


def of_series(
    work: Work[T], prob: HybridProblem, places: Places, at: Int[np.ndarray, " site"]
) -> Iterable[T]:
    """`work` on the positions and the streams of each part of the fitted sites `at`.

    It runs on several threads. Where processes share the sites, each gets the results of all.
    """
    hosts = Hosts.of(places)
    own = at[hosts.owns(at, prob.n_site)]
    return hosts.pooled(
        lambda: _of_series(work, select(prob, i_sites=own), places) if len(own) else ()
    )


def in_order(values: np.ndarray, order: Int[np.ndarray, "site obs"]) -> np.ndarray:
    """`values` (site, obs, ...) with each site's rows in its order."""
    return values[np.arange(len(order))[:, None], order]


def centred(values: ByDirection, seen: Bool[np.ndarray, "site obs"]) -> ByDirection:
    """Less their mean over the rows that are seen, and zero at the others."""
    means = values.sum(axis=1, dtype=float) / np.maximum(seen.sum(axis=1), 1)[:, None]
    return (values - means[:, None].astype(values.dtype)) * seen[..., None]
