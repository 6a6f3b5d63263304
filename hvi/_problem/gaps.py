"""Which outputs of the model rest on drivers that are missing, and so are made up.

Following the gaps through the traced model gives the outputs that they can reach. Trial fills
then show which of those they do change. What is reached and never changes is in doubt: the gap's
effect may have faded, or may hide behind a threshold. Padding only needs the trials, since all that
counts is whether the rows that `f` gets there enter an earlier output.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
from jaxtyping import Bool

from hvi._data.arrays import streams_of
from hvi._data.batch import Batch, counted, prepare, prepare_drivers
from hvi._data.site_data import SiteData
from hvi._data.trials import Gaps, gaps_of, padding_of
from hvi._devices.placement import host
from hvi._errors import DataWarning, listing, warn
from hvi._jax.arrays import full_precision
from hvi._jax.dependence import Opaque, follow
from hvi._jax.jaxpr import calls_python, literals, operations
from hvi._jax.trailing import map_trailing
from hvi._model.parameters import Zeta
from hvi._model.process import named_states
from hvi._problem.failures import attempt, naming_sites
from hvi._problem.model import Model
from hvi._types import Arrays

Masks: TypeAlias = dict[str, Bool[np.ndarray, "site ..."]]
Part: TypeAlias = Callable[[Model, Zeta, Batch], Arrays]
STATE = "\0"  # before a state's name, which may also be that of an output
# Longer padding moves an adaptive solver's last step, so there its effect is judged leniently.
_ROUNDING, _SOLVER_ERROR = 1e-6, 5e-3
# In units of the priors' widths: typical with no special value, and then far to either side.
_SHIFTS = np.array([[0.37, 2.1, -2.1, 1.3], [0.37, 2.1, -2.1, -1.3]])


def _outputs(model: Model, zeta: Zeta, batch: Batch) -> Arrays:
    return model.run(zeta, batch).y.by_name


def _with_states(model: Model, zeta: Zeta, batch: Batch) -> Arrays:
    n_step = np.full(1, model.process.n_step(batch.shapes), np.int32)
    run, course = model.course(zeta, batch, None, n_step)
    return run.y.by_name | {STATE + k: a for k, a in named_states(course.states).items()}


def _scores(model: Model, zeta: Zeta, batch: Batch) -> Arrays:
    """The likelihoods that read drivers, at predictions that rest on none."""

    def one_site(theta: Arrays, x: Arrays, y_o: Arrays, unc: Arrays, mask: Arrays) -> Arrays:
        return {
            k: py.score(y_o[k], 1.1 * y_o[k] + 0.01, unc.get(k), theta, x, mask[k])
            for k, py in model.observations.items()
            if py.reads_drivers
        }

    theta, x, _ = model.run(zeta, batch, batch.y)
    return map_trailing(one_site, zeta.M.shape[1:], theta, x, *batch.observed, loss=False)


def _followed(
    model: Model, part: Part, zeta: Zeta, batch: Batch, marks: Arrays
) -> tuple[Arrays, Arrays | None]:
    """The results, and which the marked drivers reach; None if that cannot be known."""
    unmarked = jax.tree.map(lambda _: None, (zeta, batch))
    x, shared = ({k: marks.get(k) for k in some} for some in (batch.x, batch.shared))
    marked = unmarked[0], unmarked[1]._replace(x=x, shared=shared)
    with full_precision():
        with contextlib.suppress(Opaque):
            return follow(lambda args: part(model, *args), (zeta, batch), marked)
        return part(model, zeta, batch), None


class MissingDriverError(ValueError):
    """An observed value rests on a gap."""


class Dependence(NamedTuple):
    """By output, with sites first: what `rests` on a gap, and what else is `in_doubt`."""

    rests: Masks
    in_doubt: Masks


class _Subject:
    """A part of the model at some sites, to be run with one fill after another.

    Attributes:
        adapts: Whether it may choose its own steps, as an adaptive solver does.
        sturdy: Whether no value can make it raise or run on for ever.
        constants: Its own numbers, among which are its thresholds and class codes.
    """

    def __init__(self, model: Model, part: Part, batch: Batch, data: SiteData) -> None:
        self._model, self._part, self._batch, self._data = model, part, batch, data
        self._ahead = part is _outputs and not model.process.traceable
        self.adapts, self.sturdy, self.constants = True, False, np.zeros(0)
        if not self._ahead:
            args = self._arguments({}, 1)
            program = model.programs.jit(_followed, model, part).trace(*args, {}).jaxpr
            self.adapts = "while" in operations(program)
            self.sturdy = not (self.adapts or calls_python(program))
            numbers = [*literals(program), *(a.ravel()[:8] for a in jax.tree.leaves(batch.fixed))]
            self.constants = np.hstack([np.zeros(0), *numbers])

    def _arguments(self, fills: Arrays, n_draw: int) -> tuple[Zeta, Batch]:
        model, pars = self._model, self._model.pars.both
        shifts = _SHIFTS[np.arange(len(pars)) % 2, :n_draw]
        zeta = (pars.loc[:, None] + shifts * np.minimum(pars.scale, 1)[:, None]).astype(model.dtype)
        zeta_P, zeta_M = np.split(zeta, [len(model.pars.P)])
        x = prepare_drivers(self._data.xP | fills, model.dtype).take()
        batch = self._batch._replace(x=x.x, shared=x.shared)
        return host().put((Zeta(zeta_P, np.repeat(zeta_M[..., None], len(self._data), 2)), batch))

    def as_filled(self, marks: Masks) -> tuple[Arrays, Masks | None]:
        """With the usual fills, which the model must take."""
        with naming_sites(self._model, lambda: (*self._arguments({}, 1), self._data.site_ids)):
            return self({}, marks)

    def __call__(self, fills: Arrays, marks: Masks) -> tuple[Arrays, Masks | None]:
        """Its results, as (site, ..., draw), and those that the marked entries reach."""
        model, reached = self._model, None
        args = self._arguments(fills, _SHIFTS.shape[1] if marks and self.sturdy else 1)
        if self._ahead:
            y = model.evaluate(*args).by_name
        else:
            laid_out = {k: a[0] if len(a) == 1 else np.moveaxis(a, 0, -1) for k, a in marks.items()}
            y, reached = model.programs.jit(_followed, model, self._part)(*args, laid_out)
        y, reached = jax.tree.map(lambda a: np.moveaxis(np.asarray(a), -1, 0), (y, reached))
        return y, jax.tree.map(lambda a: a.any(axis=-1), reached)


def _at_site(mask: Bool[np.ndarray, "site ..."]) -> Bool[np.ndarray, " site"]:
    return np.asarray(mask.reshape(len(mask), -1).any(axis=1))


def _changes(
    subject: _Subject,
    usual: Arrays,
    trials: Iterable[tuple[Arrays, float]],
    marks: Masks,
    lenient: bool,
) -> Iterator[Masks]:
    """For each trial, the results that it moves by more than its distance times a rounding."""
    bounds = {}
    for name, y in usual.items():
        size = np.where(np.isfinite(y), np.abs(y), 0)
        largest = size.max(axis=tuple(range(1, y.ndim)), keepdims=True, initial=0)
        bounds[name] = _SOLVER_ERROR * largest if lenient else _ROUNDING * size
    for fills, distance in trials:
        if (other := attempt(functools.partial(subject, fills, marks))) is None:
            continue  # a value that the model refuses shows nothing
        yield {
            k: np.any(np.isfinite(y) & ~np.isclose(usual[k], y, 0, distance * bounds[k]), -1)
            for k, y in other[0].items()
        }


def _dependence(subject: _Subject, gaps: Gaps) -> Dependence:
    real = gaps.interior | gaps.ends
    usual, reached = subject.as_filled(real.where)
    rests = {name: np.zeros(y.shape[:-1], bool) for name, y in usual.items()}
    for some, at_end in ((gaps.interior, False), (gaps.ends, True)):
        trials = some.trials(subject.constants if subject.sturdy else None)
        for moved in _changes(subject, usual, trials, real.where, at_end and subject.adapts):
            for name, mask in rests.items():
                mask |= moved[name] if reached is None else moved[name] & reached[name]
            if reached is not None and all((rests[k] == reached[k]).all() for k in rests):
                break
    gappy = functools.reduce(np.logical_or, map(_at_site, real.where.values()), np.zeros(1, bool))
    if reached is None:  # all is in doubt at a site where no fill had any effect
        gappy = gappy & ~np.any([_at_site(mask) for mask in rests.values()], axis=0)
        reached = {name: np.ones_like(mask) for name, mask in rests.items()}
    for moved in _changes(subject, usual, gaps.padding.few_trials(), real.where, subject.adapts):
        for name, mask in rests.items():
            mask |= moved[name]
    return Dependence(rests, {k: ((reached[k] & ~mask).T & gappy).T for k, mask in rests.items()})


def _of_outputs(
    model: Model, fixed: Arrays, data: SiteData, gaps: Gaps, part: Part = _outputs
) -> Dependence:
    subject = _Subject(model, part, Batch(fixed=fixed), data)
    found = _dependence(subject, gaps)
    for name, mask in found.rests.items():
        if mask.ndim > 1:  # padding is padding, whatever f makes of it
            mask |= padding_of(data.xP, mask.shape)
            found.in_doubt[name] &= ~mask
    return found


def _places(data: SiteData, bad: Bool[np.ndarray, "site ..."], what: str) -> str:
    """Name the missing drivers at the sites with a `bad` entry, and those entries."""
    sites = np.flatnonzero(_at_site(bad))
    drivers = [k for k, a in data.xP.items() if np.isnan(a if len(a) == 1 else a[sites]).any()]
    where = "; ".join(
        listing([data.site_ids[i].item()])
        + (f" rows {listing(np.unique(np.nonzero(bad[i])[0]), 5)}" if bad.ndim > 1 else "")
        for i in sites[:5]
    )
    return (
        f"The driver(s) {listing(drivers)} are missing (NaN) where {bad.sum():,} "
        f"{what.format(sites=f'{len(sites):,} site(s)')}: site {where}"
        f"{'; ...' if len(sites) > 5 else ''} (rows count from 0 within a site)."
    )


def _warn_of_doubt(data: SiteData, masks: Iterable[Bool[np.ndarray, "site ..."]]) -> None:
    for bad in filter(np.any, masks):
        warn(
            f"{_places(data, bad, 'value(s) at {sites} may depend on them')} None of the values "
            "that were tried in the gaps changed these, so the last valid one stands in. Fill the "
            "gaps to be sure.",
            DataWarning,
        )
        return


def undetermined(model: Model, fixed: Arrays, data: SiteData) -> Masks:
    """For each output and each `STATE`, where it rests on a gap. Empty without gaps."""
    if (gaps := gaps_of(data.xP)) is None:
        return {}
    found = _of_outputs(
        model, fixed, data, gaps, _with_states if model.process.has_state else _outputs
    )
    _warn_of_doubt(data, found.in_doubt.values())
    return found.rests


def check_gaps(model: Model, fixed: Arrays, data: SiteData) -> None:
    """Raise if a missing driver changes an observed value, and warn if it may."""
    if (gaps := gaps_of(data.xP)) is None:
        return
    warm_up = model.process.warm_up
    seen = {name: counted(y, warm_up) for name, y in streams_of(data.y_o).items()}
    rests, in_doubt = (
        [masks[name].reshape(mask.shape) & mask for name, mask in seen.items()]
        for masks in _of_outputs(model, fixed, data, gaps)
    )
    what = "observed value(s) at {sites} depend on them"
    if not any(map(np.any, rests)) and any(py.reads_drivers for py in model.observations.values()):
        batch = prepare(data.replace(xM=None), np.zeros(0), np.ones(0), model.dtype, True, warm_up)
        batch = batch.take()
        subject = _Subject(model, _scores, batch._replace(fixed=fixed), data)
        scores = _dependence(subject, gaps)
        rests, what = list(scores.rests.values()), "likelihood(s) at {sites} read them"
        in_doubt += scores.in_doubt.values()
    for bad in filter(np.any, rests):
        raise MissingDriverError(
            f"{_places(data, bad, what)} Fill the gaps, drop those rows, or set those "
            "observations to NaN."
        )
    _warn_of_doubt(data, in_doubt)
