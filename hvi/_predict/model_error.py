"""The model's own error in a prediction: what a chunk needs of it, and its draws in stage P."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, UInt32

from hvi._data.batch import padded
from hvi._devices.placement import BY_PARTICLE, BY_SITE, WHOLE
from hvi._jax.loops.scans import Looping
from hvi._jax.random import Stream, seeds_at
from hvi._jax.trailing import map_trailing
from hvi._model.likelihood import Observation, Series
from hvi._model.standardising import Standardiser
from hvi._model_error import drawing
from hvi._model_error.drawing import Carried, Latest, Observed, Source, Timeline
from hvi._model_error.learned import LearnedErrors, PooledErrors, SiteErrors
from hvi._predict.selection import Selection
from hvi._problem.model import Run
from hvi._problem.problem import HybridProblem
from hvi._types import Array, Arrays, PyTree, Seed

# A forecast carries on from so many observations. Earlier ones say little that these do not.
_LATEST = 64


def errors_in_use(prob: HybridProblem) -> dict[str, LearnedErrors]:
    return {} if prob.model_error is None else prob.state.model_error


class StreamInputs(NamedTuple):
    """One stream at a chunk, with sites last.

    Attributes:
        y_o: The observations, with NaN in the gaps, if they are to be used.
        latest: The last of them, if a later run may carry on.
    """

    pooled: PooledErrors
    sites: SiteErrors
    timeline: Timeline
    y_o: Float[Array, "obs 1 site"] | None
    latest: Latest | None

    @property
    def axes(self) -> PyTree:
        """How a mesh holds it."""
        timeline = jax.tree.map(lambda a: WHOLE if a.shape[-1] == 1 else BY_SITE, self.timeline)
        return StreamInputs._make([WHOLE, BY_SITE, timeline, BY_SITE, BY_SITE])


class ErrorInputs(NamedTuple):
    """All streams' at a chunk; and the seed and the numbers of the draws."""

    streams: dict[str, StreamInputs]
    seed: Seed
    draws: UInt32[Array, " draw"]

    @property
    def axes(self) -> PyTree:
        streams = {name: one.axes for name, one in self.streams.items()}
        return ErrorInputs._make([streams, WHOLE, BY_PARTICLE])


def _sites_last(values: np.ndarray) -> np.ndarray:
    """From (site, row) to (row, 1, site)."""
    return np.ascontiguousarray(values.T[:, None])


def _timeline(
    times: Float[np.ndarray, "site obs"],
    step: float,
    is_there: Bool[np.ndarray, "site obs"],
    warm_up: int,
) -> Timeline:
    """With sites first. Rows that are not there come last, and take no time."""
    times = np.where(is_there, times, np.nan)
    order = np.argsort(times, axis=1, kind="stable")
    times = np.take_along_axis(times, order, axis=1)
    lags = np.nan_to_num(np.diff(times, axis=1, prepend=times[:, :1] - step) / step)
    bits = np.nan_to_num(times).view(np.uint64)
    stamps = ((bits >> 32) ^ (bits * 0x9E3779B1)).astype(np.uint32)  # both halves count
    counted = ~np.isnan(times) & (order >= warm_up)
    return Timeline(order.astype(np.int32), lags, stamps, counted)


def _latest(timeline: Timeline, y_o: Float[np.ndarray, "site obs"] | None) -> Latest:
    """With sites first, as `timeline` has them."""
    elapsed = np.cumsum(timeline.lags, axis=1)
    places = np.argmax(elapsed == elapsed[:, -1:], axis=1)[:, None]
    seen = np.zeros(places.shape, bool)
    if y_o is not None:
        ordered = np.take_along_axis(y_o, np.asarray(timeline.order), axis=1)
        is_seen = timeline.counted & ~np.isnan(ordered)
        last = np.sort(np.where(is_seen, np.arange(y_o.shape[1]), -1), axis=1)[:, -_LATEST:]
        places = np.hstack([last, places])
        seen = np.hstack([last >= 0, seen])
    reached = np.where(places < 0, 0, np.take_along_axis(elapsed, places, axis=1))
    return Latest(places.astype(np.int32), np.diff(reached, axis=1, prepend=0), seen)


def stream_inputs(
    sites: Selection,
    name: str,
    is_there: Bool[np.ndarray, "site obs"],
    y_o: Float[np.ndarray, "site obs"] | None,
    warm_up: int,
    width: int,
    goes_on: bool,
) -> StreamInputs:
    """For `sites` padded to `width`. If a later run `goes_on` from them, it gets `latest`."""
    errors = sites.prob.state.model_error[name]
    dtype = sites.prob.model.dtype
    n_row = is_there.shape[1]
    step = float(errors.pooled.step)
    times = None if np.isnan(step) else sites.times(name, n_row)
    if times is None:
        times = np.arange(n_row, dtype=float)[None]
        step = 1.0
    timeline = _timeline(times, step, is_there, warm_up)
    latest = _latest(timeline, y_o) if goes_on else None
    own = SiteErrors.unknown(len(sites)) if sites.fitted is None else errors.sites.at(sites.fitted)
    index = padded(len(sites), width)

    def typed(a: np.ndarray) -> np.ndarray:
        return a.astype(dtype) if a.dtype.kind == "f" else a

    def by_site(a: np.ndarray) -> np.ndarray:
        return _sites_last(typed(a[index]))

    def once_if_alike(a: np.ndarray) -> np.ndarray:
        return _sites_last(typed(a[:1])) if np.all(a == a[:1]) else by_site(a)

    if np.all(timeline.order == np.arange(n_row)):
        timeline = timeline._replace(order=None)
    return StreamInputs(
        pooled=jax.tree.map(typed, errors.pooled),
        sites=jax.tree.map(lambda a: typed(a[index]).T, own),
        timeline=jax.tree.map(once_if_alike, timeline),
        y_o=None if y_o is None else by_site(y_o),
        latest=jax.tree.map(by_site, latest),
    )


def at_every_row(y_unc: Array | None, y_pred: Series, py: Observation, name: str) -> Array | None:
    """One site's `y_unc`, where one number stands for all rows."""
    if y_unc is not None and y_unc.shape in ((), (1,)):
        return jnp.broadcast_to(y_unc, y_pred.shape)
    if y_unc is not None and py.needs_y_unc and len(y_unc) != len(y_pred):
        raise ValueError(
            f"noise=True needs one y_sd for each of the {len(y_pred)} predictions of {name!r} "
            f"at a site, but the data have {len(y_unc)}. Give y_sd that length, or one number."
        )
    return y_unc


class StreamDraws:
    """The errors of one stream in a run, in compiled code. Arrays end in (draw, site)."""

    def __init__(
        self,
        name: str,
        py: Observation,
        inputs: StreamInputs,
        source: Source,
        start: Carried | None,
        mapped: Callable[..., PyTree],
    ) -> None:
        self._name = name
        self._py = py
        self._inputs = inputs
        self._source = source
        self._start = start or drawing.begun(inputs.pooled, inputs.sites, source)
        self._mapped = mapped
        self._last_terms: Array | None = None

    def _through(self, fn: Callable[[Standardiser, Series], PyTree], values: Array) -> PyTree:
        """`fn` of each lane's standardiser and its `values`."""

        def one_site(theta: Arrays, x: Arrays, unc: Arrays, y: Series, own: Series) -> PyTree:
            y_unc = at_every_row(unc.get(self._name), y, self._py, self._name)
            maps = self._py.standardiser(y, y_unc, theta, x)
            assert maps is not None
            return fn(maps, own)

        return self._mapped(one_site, self._source.y, values)

    def _observed(self, y_o: Float[Array, "obs 1 site"]) -> Observed:
        def observed(maps: Standardiser, y_o: Series) -> Observed:
            censored = maps.censored(y_o) if maps.censored else jnp.zeros(len(y_o), bool)
            return Observed(jnp.where(jnp.isnan(y_o), np.nan, maps.residuals(y_o)), censored)

        return self._through(observed, y_o)

    def replicated(self) -> Float[Array, "obs draw site"]:
        """Observations that know nothing of the run's own."""
        errors, self._last_terms = drawing.drawn(self._inputs.pooled, self._start, self._source)
        return self._through(lambda maps, own: maps.observations(own), errors)

    def filled(self) -> Float[Array, "obs draw site"]:
        """Observations given the run's own."""
        if self._inputs.y_o is None:
            return self.replicated()
        observed = self._observed(self._inputs.y_o)
        errors = drawing.filled(self._inputs.pooled, self._start, self._source, observed)
        return self._through(lambda maps, own: maps.observations(own), errors)

    def ended(self) -> Carried:
        """From a site's last observations. One with none goes on from any replicate of it."""
        pooled, _, _, y_o, latest = self._inputs
        assert latest is not None
        observed = None
        if y_o is not None:
            places = jnp.maximum(latest.places, 0)
            observed = jax.tree.map(
                lambda a: jnp.take_along_axis(self._source.in_order(a), places, axis=0),
                self._observed(y_o),
            )
        end = drawing.ended(pooled, self._start, self._source, latest, observed)
        if self._last_terms is None:
            return end
        is_seen = latest.seen.any(axis=0, keepdims=True)
        return end._replace(terms=jnp.where(is_seen, end.terms, self._last_terms))


def stream_draws(
    observations: dict[str, Observation],
    inputs: ErrorInputs,
    run: Run,
    unc: Arrays,
    identity: UInt32[Array, " site"],
    starts: dict[str, Carried],
    looping: Looping,
) -> dict[str, StreamDraws]:
    """Those of each stream that has inputs. `unc` ends in (1, site)."""
    shape = len(inputs.draws), len(identity)
    draws = inputs.draws[:, None]

    def mapped(fn: Callable[..., PyTree], *args: Array) -> PyTree:
        return map_trailing(fn, shape, run.theta, run.x, unc, *args, looping=looping)

    found = {}
    for k, (name, py) in enumerate(observations.items()):
        if name in inputs.streams:
            own = seeds_at(seeds_at(inputs.seed, Stream.OWN_ERRORS, k), draws, identity[None])
            shared = seeds_at(seeds_at(inputs.seed, Stream.SHARED_ERRORS, k), draws, 0)
            y = run.y.by_name[name]
            y = jnp.broadcast_to(y, (*y.shape[:-2], *shape)).reshape(-1, *shape)
            source = Source(inputs.streams[name].timeline, own, shared, y)
            found[name] = StreamDraws(
                name, py, inputs.streams[name], source, starts.get(name), mapped
            )
    return found
