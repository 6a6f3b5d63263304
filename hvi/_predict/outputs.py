"""Stage P for prediction: parameters, outputs and replicated observations, and their labels."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from hvi._data.batch import BATCH_AXES, Batch, Inner, cast, padded, take, without_gaps
from hvi._data.trials import padding_of
from hvi._devices.placement import BY_DRAW, BY_PARTICLE, BY_SITE, Axes, fetch
from hvi._errors import NonFiniteWarning, listing, warn
from hvi._jax.arrays import full_precision
from hvi._jax.programs import program
from hvi._jax.random import Stream, derive, key_of
from hvi._jax.static import Static
from hvi._jax.trailing import map_trailing
from hvi._labelled import LabelledArray, on_raster
from hvi._model.parameters import ZETA_AXES, Zeta
from hvi._model.process import Result, Start, named_states
from hvi._objective.loss import Objective
from hvi._predict.evaluate import Visit
from hvi._predict.model_error import (
    ErrorInputs,
    StreamDraws,
    at_every_row,
    stream_draws,
    stream_inputs,
)
from hvi._predict.selection import Chunk, Selection
from hvi._problem.gaps import STATE, undetermined
from hvi._problem.model import EXTRA, Model, Outputs, Run
from hvi._problem.problem import HybridProblem
from hvi._problem.results import Earlier, Population, Prediction, Read, Scoring
from hvi._problem.spin_up import carrying_on, describe_unsettled
from hvi._types import Array, Arrays, PyTree, Seed

_FIRST = Axes(particles=0, sites=1)


class Results(NamedTuple):
    """A prediction without labels: `theta_P` is (draw, par), the rest (draw, site, ...)."""

    theta_P: Any
    theta_M: Any
    y: Result = None
    y_rep: Result = None
    theta_T: Any = None
    end: Start | None = None


class Wanted(NamedTuple):
    """What a prediction keeps of a run.

    Attributes:
        outputs: The names of outputs and states; None for all outputs, as `f` returns them.
        past: Whether a later run can start from it.
        noise: Whether it has replicated observations.
        filled: Whether those are the data's own where there are any, and elsewhere follow them.
    """

    outputs: tuple[str, ...] | None = None
    past: bool = False
    noise: bool = False
    filled: bool = False

    def of(self, y: Outputs, states: PyTree = None) -> Outputs:
        if self.outputs is None:
            return y
        known = named_states(states) | y.by_name
        if unknown := [name for name in self.outputs if name not in known]:
            raise ValueError(f"outputs names {listing(unknown)}. Choose from {listing(known, 30)}.")
        return Outputs({name: known[name] for name in self.outputs}, lone=False)


def output_names(outputs: str | Sequence[str] | None) -> tuple[str, ...] | None:
    if outputs is None:
        return None
    names = (outputs,) if isinstance(outputs, str) else outputs
    if not isinstance(names, Collection) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"outputs must be a list of names, got {outputs!r}.")
    return tuple(dict.fromkeys(names))


def require_drawable(prob: HybridProblem, what: str) -> None:
    """Raise unless observations can be drawn from the problem's likelihood."""
    if not prob.model.can_draw:
        raise ValueError(
            f"{what} needs a likelihood that can draw observations: the default one, an "
            "hvi.Likelihood, or an hvi.JointLikelihood with sample=."
        )


def _replicate(
    model: Model, seed: Seed, theta: Arrays, x: Arrays, y: Arrays, unc: Arrays
) -> Arrays:
    """One draw of one site's observations of the streams in `y`, from their likelihoods."""
    drawn = {}
    for k, (name, py) in enumerate(model.observations.items()):
        if name in y:
            y_pred = jnp.atleast_1d(y[name])
            y_unc = at_every_row(unc.get(name), y_pred, py, name)
            y_rep = py.draw(key_of(derive(seed, k)), y_pred, y_unc, theta, x)
            drawn[name] = y_rep.astype(y_pred.dtype).reshape(y[name].shape)
    return drawn


@program()
def _parameters(objective: Objective, zeta: Zeta) -> Results:
    pars = objective.model.pars
    theta_M = objective.places.P.pin(pars.M.stacked(zeta.M), _FIRST)
    return Results(pars.P.stacked(zeta.P), theta_M)


class _Extras(NamedTuple):
    """What a chunk's run needs beside its batch.

    Attributes:
        unknown, unknown_end: Masks of what rests on missing drivers, by name.
        length: Each site's steps before any padding.
        seeds: Those of the replicated observations, if any are wanted.
        y: A result that was made ahead.
        drift, shifts: Each draw's, and its shift of the networks that `f` calls; or None.
        errors: The `ErrorInputs` of the streams that have learned errors.
        y_o: By stream, the observations whose gaps are to be filled.
    """

    unknown: Any
    unknown_end: Any
    length: Any
    start: Any
    seeds: Any
    y: Any
    drift: Any
    shifts: Any
    errors: Any
    y_o: Any

    @property
    def axes(self) -> _Extras:
        errors = self.errors and self.errors.axes
        return _Extras._make([*[BY_SITE] * 3, *[BY_DRAW] * 4, BY_PARTICLE, errors, BY_SITE])


def _masked(by_name: Arrays, unknown: Arrays, prefix: str = "") -> Arrays:
    def masked(a: Array, mask: Array | None) -> Array:
        return (
            a if mask is None or a.dtype.kind != "f" else jnp.where(mask[..., None, :], jnp.nan, a)
        )

    return {name: masked(a, unknown.get(prefix + name)) for name, a in by_name.items()}


def _masked_state(state: PyTree, unknown: Arrays) -> PyTree:
    leaves = _masked(named_states(state), unknown, STATE).values()
    return jax.tree.unflatten(jax.tree.structure(state), leaves)


def _replicated(
    objective: Objective,
    wanted: Wanted,
    run: Run,
    names: Collection[str],
    unc: Arrays,
    extras: _Extras,
    errors: dict[str, StreamDraws],
) -> Arrays:
    """The replicated observations of the streams among `names`."""
    model = objective.model
    y = {name: run.y.by_name[name] for name in model.observations if name in names}
    plain = {name: a for name, a in y.items() if name not in errors}
    one_site = functools.partial(_replicate, model)
    arguments = extras.seeds, run.theta, run.x, plain, unc
    shape = extras.seeds.shape[1:]
    drawn = map_trailing(one_site, shape, *arguments, loss=False, looping=objective.looping)
    for name in y.keys() & errors.keys():
        rows = errors[name].filled() if wanted.filled else errors[name].replicated()
        drawn[name] = rows.astype(y[name].dtype).reshape(*y[name].shape[:-2], *shape)
    drawn = _masked(drawn, extras.unknown)
    for name in y.keys() & extras.y_o.keys():
        y_o = extras.y_o[name].reshape(*y[name].shape[:-2], 1, -1)
        drawn[name] = jnp.where(jnp.isnan(y_o), drawn[name], y_o.astype(drawn[name].dtype))
    return drawn


class _Flags(NamedTuple):
    """Those of a `Course` that say whether a run can be trusted, each as (draw, site)."""

    joins: Array
    unsettled: Arrays


def _on_device(
    objective: Objective, wanted: Wanted, zeta: Zeta, batch: Batch, extras: _Extras
) -> tuple[Results, _Flags | None]:
    model = objective.model
    looping = objective.looping
    if extras.shifts is not None:
        batch = batch._replace(shifts=extras.shifts, drift=extras.drift)
    states = end = flags = y_rep = theta_T = None
    if model.process.has_state:
        start = extras.start and extras.start._replace(errors=None)
        run, course = model.course(zeta, batch, start, extras.length, looping)
        states = _masked_state(course.states, extras.unknown)
        flags = _Flags(course.joins, course.unsettled)
        end = course.end if wanted.past else Start(course.end.state)
        end = end._replace(state=_masked_state(end.state, extras.unknown_end))
    else:
        run = model.run(zeta, batch, extras.y, looping=looping)
    y = wanted.of(
        dataclasses.replace(run.y, by_name=_masked(run.y.by_name, extras.unknown)), states
    )
    unc = {name: a[..., None, :] for name, a in batch.unc.items()}
    errors = {}
    if extras.errors is not None:
        starts = (extras.start and extras.start.errors) or {}
        arguments = extras.errors, run, unc, batch.identity, starts, looping
        errors = stream_draws(model.observations, *arguments)
    if wanted.noise:
        drawn = _replicated(objective, wanted, run, y.by_name, unc, extras, errors)
        y_rep = Outputs(drawn, y.lone).result
    if end is not None and wanted.past and errors:
        end = end._replace(errors={name: one.ended() for name, one in errors.items()})
    if model.varying:
        series = (run.theta[name] for name in model.in_time.names)
        theta_T = jnp.concatenate([a.reshape(len(a), -1, *a.shape[-2:]) for a in series], axis=1)
    results = Results(None, None, y.result, y_rep, theta_T, end), flags
    results = jax.tree.map(lambda a: jnp.moveaxis(a, (-2, -1), (0, 1)), results)
    return results[0]._replace(theta_M=model.pars.M.stacked(zeta.M)), results[1]


def _results(
    objective: Objective, wanted: Wanted, zeta: Zeta, batch: Batch, extras: _Extras
) -> tuple[Results, _Flags | None]:
    """`extras.seeds` is one seed for all draws and sites here, and the first draw's number."""
    if extras.seeds is not None:
        seed, first = extras.seeds
        draws = first + np.arange(zeta.M.shape[1], dtype=np.uint32)[:, None]
        seeds = derive(derive(seed, Stream.OBSERVATIONS), draws, batch.identity[None])
        extras = extras._replace(seeds=seeds)
    with full_precision():
        on_device, axes = (
            functools.partial(_on_device, objective, wanted),
            (ZETA_AXES, BATCH_AXES, extras.axes),
        )
        results, flags = objective.places.P.shard_map(on_device, axes, _FIRST)(zeta, batch, extras)
    if flags is not None:
        unsettled = {name: a.any(axis=0, keepdims=True) for name, a in flags.unsettled.items()}
        flags = _Flags(flags.joins.all(), unsettled)
    return results._replace(theta_P=objective.model.pars.P.stacked(zeta.P)), flags


def _of_stream(by_stream: PyTree, name: str) -> Array | None:
    """A stream's part of the data's `y_o` or `y_unc`. One array serves them all."""
    return by_stream.get(name) if isinstance(by_stream, Mapping) else by_stream


def _noise_levels(prob: HybridProblem, chunk: Chunk) -> Arrays:
    """Each stream's `y_unc` with sites first: the data's, or else the training data's one value."""
    levels = {}
    for name in prob.model.observations:
        own = _of_stream(chunk.data.y_unc, name)
        if own is None and name in prob.schema.y_unc:
            own = np.array(prob.schema.y_unc[name])
        if own is not None:
            own = cast(np.asarray(own), prob.model.dtype)
            own = own if own.ndim > 1 else np.broadcast_to(own, (chunk.n_site, *own.shape))
            own = np.broadcast_to(own, (chunk.n_site, *own.shape[1:]))
            own = without_gaps(own, np.isfinite(own))
            # One sd a site suits predictions of any length, whatever that of the unused y_o.
            level = chunk.data.y_sd is not None and own.ndim == 2 and (own == own[:, :1]).all()
            levels[name] = own[:, 0] if level else own
    return levels


def _require_noise(prob: HybridProblem, levels: Arrays) -> None:
    require_drawable(prob, "noise=True")
    for name, py in prob.model.observations.items():
        if py.needs_y_unc and name not in levels:
            raise ValueError(
                f"noise=True needs the noise of {name!r} at these sites, since it was not one "
                "number in the training data. Give the data y_sd."
            )


def lengths(prob: HybridProblem, chunk: Chunk) -> Int[np.ndarray, " site"]:
    """Each site's steps before its padding."""
    process, shapes = prob.model.process, chunk.batch.shapes
    series = {name: chunk.data.xP[name] for name in process.series(shapes, 0)}
    own = {name: a for name, a in series.items() if len(a) == chunk.n_site} or series
    padding = padding_of(own, (chunk.n_site, n_step := process.n_step(shapes)))
    return np.broadcast_to(n_step - padding.sum(axis=1, dtype=np.int32), chunk.n_site)


def parameters_at(visit: Visit) -> Results:
    return _parameters(visit.objective, visit.zeta)


class Plan(NamedTuple):
    """What all chunks of a prediction have in common.

    Attributes:
        seed: That of all noise in the observations.
        n_rows: Those of each stream whose learned errors it draws, or hands on to a later run.
        warm_up: The first rows, whose observations do not count.
    """

    selection: Selection
    wanted: Wanted
    seed: Seed
    n_rows: dict[str, int]
    warm_up: int


def _observations(prob: HybridProblem, chunk: Chunk) -> Arrays:
    """Those that the chunk's data have, by the problem's streams."""
    names = prob.model.observations
    usable = isinstance(chunk.data.y_o, Mapping) or len(names) == 1
    each = {name: _of_stream(chunk.data.y_o, name) for name in names if usable}
    return {name: np.asarray(a, prob.model.dtype) for name, a in each.items() if a is not None}


def _error_inputs(plan: Plan, chunk: Chunk, unc: Arrays, draws: np.ndarray) -> ErrorInputs | None:
    prob = plan.selection.prob
    process = prob.model.process
    observed = _observations(prob, chunk) if plan.wanted.past or plan.wanted.filled else {}
    streams = {}
    for name, n_row in plan.n_rows.items():
        is_there = np.ones((chunk.n_site, n_row), bool)
        if process.has_state and n_row == process.n_step(chunk.batch.shapes):
            is_there = np.arange(n_row) < lengths(prob, chunk)[:, None]
        y_o = observed.get(name)
        lacks_noise = prob.state.model_error[name].has_y_unc and name not in unc
        if y_o is not None and (lacks_noise or y_o.shape != is_there.shape):
            y_o = None
        arguments = is_there, y_o, plan.warm_up, len(chunk.batch.number), plan.wanted.past
        streams[name] = stream_inputs(plan.selection.of(chunk.part), name, *arguments)
    return ErrorInputs(streams, plan.seed, draws) if streams else None


def _warn_of_unsettled(chunk: Chunk, unsettled: dict[str, np.ndarray]) -> None:
    at_sites = {name: flags[:, : chunk.n_site] for name, flags in unsettled.items()}
    message = describe_unsettled(at_sites, chunk.data.site_ids, "in draws that are therefore NaN")
    if message:
        warn(message, NonFiniteWarning)


def results_at(
    plan: Plan, visit: Visit, start: Start | None, first: int, inner: Inner | None
) -> Results:
    """The parameters and outputs of the draws from number `first` on."""
    prob = plan.selection.prob
    wanted = plan.wanted
    chunk, place = visit.chunk, visit.objective.places.P
    index = padded(chunk.n_site, len(chunk.batch.number))
    model = prob.model if start is None else carrying_on(prob.model)
    unknown = undetermined(model, prob.built.fixed, chunk.data)
    at_end = {}
    length = None
    if prob.model.process.has_state:
        length = lengths(prob, chunk)
        last = np.arange(chunk.n_site), np.maximum(length - 1, 0)
        at_end = {name: mask[last] for name, mask in unknown.items() if name.startswith(STATE)}
    unc = _noise_levels(prob, chunk) if wanted.noise or plan.n_rows else {}
    if wanted.noise:
        _require_noise(prob, unc)
    draws = np.arange(first, first + visit.zeta.M.shape[1], dtype=np.uint32)
    errors = _error_inputs(plan, chunk, unc, draws)
    errors = errors and place.put(errors, errors.axes)
    y_o = _observations(prob, chunk) if wanted.filled else {}
    *by_site, unc, y_o = place.put(
        jax.tree.map(lambda a: take(a, index), (unknown, at_end, length, unc, y_o)), BY_SITE
    )
    seeds = place.put((plan.seed, np.uint32(first))) if wanted.noise else None
    drift = shifts = None
    if inner is not None:
        visit = visit._replace(chunk=chunk._replace(batch=chunk.batch._replace(drift=inner.drift)))
        drift, shifts = place.put((inner.drift, inner.networks), (BY_DRAW, BY_PARTICLE))
    start = place.put(start, BY_DRAW)
    extras = _Extras._make([*by_site, start, seeds, visit.ahead(), drift, shifts, errors, y_o])
    compiled = visit.compiled(_results, wanted)
    results, flags = compiled(visit.zeta, visit.batch._replace(unc=unc), extras)
    if flags is not None and flags.unsettled:
        _warn_of_unsettled(chunk, fetch(flags.unsettled))
    if start is not None and flags is not None and not fetch(flags.joins):
        raise ValueError(
            "This run cannot carry on from start, because finish uses more than the steps that a "
            "prediction keeps. If it looks further back, raise StepModel(memory=...) and predict "
            "again. Sums over all steps belong in the state, and it must not look ahead."
        )
    return results


def _output(selection: Selection, name: str, values: Array, lead: tuple[str, ...]) -> LabelledArray:
    n_own = values.ndim - len(lead) - 1
    dims = (*lead, "site", *(f"obs_{k}" if k else "obs" for k in range(n_own)))
    coords, extra = {"site": selection.site_ids}, on_raster(selection.data.raster)
    if n_own and (labels := selection.labels(name, values.shape[len(lead) + 1])) is not None:
        if labels.ndim == 1:
            coords["obs"] = labels
        else:
            extra["obs_label"] = (("site", "obs"), labels)
    return LabelledArray(values, dims, coords, extra)


def _state(selection: Selection, values: Array, lead: tuple[str, ...]) -> LabelledArray:
    own = (f"state_{k}" for k in range(values.ndim - len(lead) - 1))
    coords, extra = {"site": selection.site_ids}, on_raster(selection.data.raster)
    return LabelledArray(values, (*lead, "site", *own), coords, extra)


def _varying(selection: Selection, values: Array, lead: tuple[str, ...]) -> LabelledArray:
    rows = _output(selection, next(iter(selection.prob.model.observations)), values, lead)
    coords = rows.coords | {"par": np.array(selection.prob.model.in_time.entries)}
    return LabelledArray(values, (*rows.dims[:-1], "par"), coords, rows.extra_coords)


def _earlier(
    selection: Selection,
    end: Start,
    n_before: int,
    n_rows: Int[np.ndarray, " site"],
    read: Read | None,
    seed: Seed | None,
) -> Earlier:
    shapes = {name: selection.data.xP[name].shape[1:] for name in selection.prob.schema.drivers}
    n_step = selection.prob.model.process.n_step(shapes)
    dates = selection.dates
    ends = None
    if dates is not None and n_step > 1:
        # A site's state is that after its last drivers, which may end before the dates do.
        n_dated = n_step - (~np.isnat(dates))[:, ::-1].argmax(axis=1)
        last = np.maximum(np.minimum(n_dated, n_rows) - 1, 1)
        ends = np.take_along_axis(dates, last[:, None] + [-1, 0], axis=1)
    return Earlier(
        (end.past, end.last, end.errors),
        n_before + n_step,
        Static(ends),
        Static(read),
        Static(seed),
    )


def labelled(
    selection: Selection,
    results: Results,
    entropy: Array | None = None,
    population: Population | None = None,
    lead: tuple[str, ...] = ("draw",),
    n_before: int = 0,
    n_rows: Int[np.ndarray, " site"] | None = None,
    read: Read | None = None,
    seed: Seed | None = None,
) -> Prediction:
    """Label results for the selected sites.

    `lead` names the axes before the sites, and `n_before` counts the steps of earlier runs. With
    `n_rows`, the steps that each site has run, a later run can carry on from the result.
    `read` and `seed` are as in `Earlier`.
    """
    end = results.end
    model, pars = selection.prob.model, selection.prob.model.pars

    y, extra = results.y if isinstance(results.y, tuple) else (results.y, None)

    def outputs(y: Result, lone: str = next(iter(model.observations))) -> Any:
        if isinstance(y, Mapping):
            return {name: _output(selection, name, a, lead) for name, a in y.items()}
        return None if y is None else _output(selection, lone, y, lead)

    earlier = None
    if end and n_rows is not None:
        earlier = _earlier(selection, end, n_before, n_rows, read, seed)
    site_coords = {"site": selection.site_ids, "par": pars.M.entries}
    return Prediction(
        theta_P=LabelledArray(
            results.theta_P, (*lead, "par"), {"par": np.array(pars.P.entries, str)}
        ),
        theta_M=LabelledArray(
            results.theta_M, (*lead, "site", "par"), site_coords, on_raster(selection.data.raster)
        ),
        y=outputs(y),
        extra=outputs(extra, EXTRA),
        entropy=entropy,
        y_rep=outputs(results.y_rep),
        population=population,
        _scoring=Scoring((model.observations, selection.prob.built.fixed)),
        _arrays=pars.both.arrays,
        theta_T=None if results.theta_T is None else _varying(selection, results.theta_T, lead),
        state=end and jax.tree.map(lambda a: _state(selection, a, lead), end.state),
        _earlier=earlier,
        warm_up=0 if n_before else model.process.warm_up,
    )
