"""Predicting from a problem's posterior in chunks of sites, with no second copy of the whole."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from hvi._data.batch import Batch, power_of_two_from
from hvi._data.site_data import SiteData
from hvi._devices.memory import host_memory
from hvi._devices.movers import GDevs
from hvi._devices.placement import BY_DRAW, WHOLE, Axes, Place, fetch, places_of, require_room
from hvi._devices.threads import n_core, side_by_side
from hvi._errors import listing, require_count, warn
from hvi._guide.state import PopulationDraws
from hvi._jax.random import derive, seed_of
from hvi._jax.settings import is_out_of_memory, own_settings
from hvi._model_error.drawing import N_CARRIED
from hvi._objective.gradient import awaited
from hvi._objective.loss import Mode, Objective
from hvi._objective.tiles import is_tiled
from hvi._predict.continuation import Continuation
from hvi._predict.draws import drawn_state, has_population
from hvi._predict.evaluate import (
    Drawn,
    Sampler,
    Visit,
    evaluate,
    even_width,
    posterior_sampler,
)
from hvi._predict.model_error import errors_in_use
from hvi._predict.outputs import (
    Plan,
    Results,
    Wanted,
    labelled,
    lengths,
    output_names,
    parameters_at,
    results_at,
)
from hvi._predict.passes import in_passes
from hvi._predict.population import labelled_population
from hvi._predict.selection import NEW, Chunk, Selection, select
from hvi._predict.widening import InnerDraws, of_missing_covariates
from hvi._problem.alone import lacks_population
from hvi._problem.checks import check_series, output_shapes
from hvi._problem.model import Outputs
from hvi._problem.problem import HybridProblem
from hvi._problem.results import Fit, Population, Prediction, Read
from hvi._types import Array, Count, Indices, Key

T = TypeVar("T")
_ALIGNMENT = 64  # a CPU device takes over such an array as it is
_CHUNK_BYTES = 24 << 20  # of a chunk's work on a CPU; wider ones leave the cache, and are slower
_HELD_BYTES = 128 << 20  # of one site's draws, beyond which a summary is made in passes
_LONG_BYTES, _MOST_PASSES = 1 << 10, 64  # the first is of one draw
_ERROR_COPIES = 1  # of a stream, that its learned errors take on their way
_ALL_OUTPUTS = Wanted()


def by_site(results: Results) -> Results:
    """The results that have a site axis."""
    return results._replace(theta_P=None)


def result_axes(place: Place, n_lead: int, n_site: int) -> Axes:
    """How (lead, site, ...) lies: split if that comes out even and this process sees it all."""
    even = n_lead % place.parts("particles") == 0 and n_site % place.parts("sites") == 0
    return Axes(particles=0, sites=1) if even and not place.spans_hosts else Axes()


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    return raw[-raw.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


def joined_on_host(
    parts: Iterable[tuple[slice, Results]], place: Place, n_lead: int, n_site: int
) -> Results:
    """Collect padded chunks in main memory, and move the whole to `place`."""
    whole: Any = None
    for part, results in parts:
        results = fetch(results)
        if whole is None:
            theta_P = results.theta_P[:n_lead]
            whole = jax.tree.map(
                lambda a: _aligned((n_lead, n_site, *a.shape[2:]), a.dtype), by_site(results)
            )
        for into, a in zip(jax.tree.leaves(whole), jax.tree.leaves(by_site(results)), strict=True):
            into[:, part] = a[:n_lead, : part.stop - part.start]
    return place.put(whole, result_axes(place, n_lead, n_site))._replace(theta_P=place.put(theta_P))


@functools.partial(jax.jit, static_argnums=(1, 2), keep_unused=True)
def _begun(results: Results, n_lead: int, n_site: int) -> Results:
    empty = jax.tree.map(
        lambda a: jnp.zeros((n_lead, n_site, *a.shape[2:]), a.dtype), by_site(results)
    )
    return empty._replace(theta_P=results.theta_P[:n_lead])


@functools.partial(jax.jit, static_argnums=3, donate_argnums=0)
def _written(whole: Results, results: Results, start: Count, count: int) -> Results:
    def write(into: Array, a: Array) -> Array:
        return jax.lax.dynamic_update_slice_in_dim(into, a[: len(into), :count], start, axis=1)

    return jax.tree.map(write, by_site(whole), by_site(results))._replace(theta_P=whole.theta_P)


def joined(
    parts: Iterable[tuple[slice, Results]], place: Place, n_lead: int, n_site: int
) -> Results:
    """The chunks' results for all sites, without padding, at `place`."""
    parts = iter(parts)
    part, results = next(parts)
    if (
        results.theta_M.shape[:2] == (n_lead, part.stop) == (n_lead, n_site)
        and not place.spans_hosts
    ):
        next(parts, None)  # lets the source finish
        return results
    parts = itertools.chain([(part, results)], parts)
    # A slice of a split axis would be copied to every device, and NumPy compiles nothing.
    if place.split is not None or place.platform == "cpu":
        return joined_on_host(parts, place, n_lead, n_site)
    whole = _begun(results, n_lead, n_site)
    for part, results in parts:
        start, count = np.int32(part.start), part.stop - part.start
        whole = _written(jax.block_until_ready(whole), results, start, count)
    return whole


class Predictor:
    """Draws and outputs for selected sites, a chunk at a time.

    Attributes:
        width: The sites in a chunk. It does not change the results.
        draw_bytes: The size of one draw of one site's results.
        site_bytes: The size of all its draws.
        sampler: Gives each chunk's draws. None draws from the fitted posterior.
        draws: With such a sampler, the population behind its draws.
        entropy: That of the globals and the sites, once all chunks have been made.
    """

    def __init__(
        self,
        key: Key,
        selection: Selection,
        n_draw: int,
        gdevs: GDevs | str | None,
        *,
        run: bool = True,
        noise: bool = False,
        kind: type[Objective] = Objective,
        chunk_size: int | None = None,
        wanted: Wanted = _ALL_OUTPUTS,
        start: Continuation | None = None,
    ) -> None:
        prob, places = selection.prob, places_of(gdevs)
        undriven = bool(prob.schema.drivers) and not selection.data.xP
        if not (run := run and not (undriven and wanted.outputs == () and not noise)):
            selection = dataclasses.replace(selection, data=prob.schema.for_network(selection.data))
        self.selection, self.n_draw, self._run = selection, n_draw, run
        self.sampler: Sampler | None = None
        self.draws: PopulationDraws | None = None
        self.objective = kind(prob.model, places)
        self._key = key
        self._start = start
        self._n_padded = places.padded(n_draw, "particles")
        wanted = wanted._replace(noise=noise, past=wanted.past and prob.model.process.has_state)
        self._plan = Plan(selection, wanted, seed_of(key), {}, prob.model.process.warm_up)
        if start is not None:
            self.sampler = functools.partial(start.drawn, self._n_padded)
            seed = np.asarray(derive(seed_of(key), start.n_step))
            self._plan = self._plan._replace(seed=seed, warm_up=0)
        self._inner_seed = start.seed if start else None
        if start is None and self.objective.draws and prob.state.inner_spread is not None:
            self._inner_seed = np.asarray(seed_of(key))
        sample = prob.prepare(first := selection.chunk(0, 3).data, observed=False)
        numbers = len(prob.model.pars.M.entries)
        if run:
            check_series(prob.model, sample, warmed_up=start is not None)
            y = output_shapes(prob.model, sample, first.site_ids)
            self._plan = self._plan._replace(n_rows=self._error_rows(y))
            numbers += self._numbers(sample, y)
        self._n_thread = 1
        if run and is_tiled(self.objective, sample.for_f.take(), n_draw * len(selection)):
            self._n_thread = n_core()
        unit = np.dtype(prob.model.dtype).itemsize
        self.draw_bytes, self.site_bytes = unit * numbers, unit * numbers * n_draw
        drivers = sum(a[0].size for a in sample.x.values())
        spread = prob.state.spread
        work = unit * ((drivers + 4 * len(prob.model.pars.M)) * n_draw)
        if has_population(prob):
            work += 4 * unit * len(prob.model.pars.M) ** 2 * n_draw
        work += _ERROR_COPIES * unit * n_draw * sum(self._plan.n_rows.values())
        work += 0 if spread is None else 2 * unit * len(spread.factor) * len(prob.model.pars.M)
        if chunk_size is None:
            work += self.site_bytes
            chunk_size = self.objective.sites_at_once(
                _CHUNK_BYTES // max(work, 1),
                lambda: work + (n_draw * prob.model.run_bytes(sample.for_f.take()) if run else 0),
            )
            chunk_size = min(chunk_size, power_of_two_from(-(-len(selection) // self._n_thread)))
        self.width = even_width(selection, self.objective, require_count("chunk_size", chunk_size))
        self.entropy: Array | None = None
        self._read: Read = []
        self._lengths: list[np.ndarray] = []

    def _error_rows(self, y: Outputs) -> dict[str, int]:
        """Those of each stream whose learned errors are drawn, or handed on to a later run."""
        wanted = self._plan.wanted
        errors = errors_in_use(self.selection.prob) if self.objective.draws else {}

        def is_drawn(name: str) -> bool:
            return wanted.noise and (wanted.outputs is None or name in wanted.outputs)

        names = [name for name in errors if wanted.past or is_drawn(name)]
        return {name: math.prod(y.by_name[name].shape) for name in names}

    def _numbers(self, sample: Batch, y: Outputs) -> int:
        """How many one run gives at one site."""
        model, course = self.selection.prob.model, None
        wanted = self._plan.wanted
        if model.process.has_state:
            course = model.at_one_site(model.whole_course, sample.for_f.take())[1]
        kept = wanted.of(y, course and course.states).by_name
        replicated = [a for name, a in kept.items() if name in model.observations]
        if wanted.noise and not replicated:
            raise ValueError(
                f"noise=True needs an observed stream among outputs: {listing(model.observations)}."
            )
        end = course and (course.end if wanted.past else course.end.state)
        results = kept, end, replicated if wanted.noise else None
        varying = len(model.in_time.entries) * sample.series.shape[1] if model.varying else 0
        carried = N_CARRIED * len(self._plan.n_rows) * wanted.past
        return varying + carried + sum(math.prod(a.shape) for a in jax.tree.leaves(results))

    @functools.cached_property
    def _inner(self) -> InnerDraws | None:
        """Draws of the inner networks' weights. A sampler of the caller's own has none."""
        if self._inner_seed is None or (self.sampler is not None and self._start is None):
            return None
        return InnerDraws.of(self.selection.prob, self._inner_seed, self._n_padded)

    def _posterior_sampler(self) -> Sampler:
        """Fitted sites follow the inner networks' draws, and new ones what they lack."""
        prob = self.selection.prob
        objective = self.objective
        sampler = posterior_sampler(
            self._key, prob, objective, self.n_draw, network=objective.draws
        )
        if not (objective.draws and has_population(prob)):
            return sampler

        def widened(chunk: Chunk) -> Drawn:
            drawn = sampler(chunk)
            if self.selection.fitted is None:
                moves = of_missing_covariates(prob, chunk, seed_of(self._key), self._n_padded)
            else:
                moves = self._inner and self._inner.of_fitted_sites(chunk.batch)
            if moves is None:
                return drawn
            moves = objective.places.M.put(moves.astype(prob.model.dtype), BY_DRAW)
            return drawn._replace(zeta=drawn.zeta._replace(M=drawn.zeta.M + moves))

        return widened

    def _results(self, visit: Visit, draws: slice | None = None) -> Results:
        if not self._run:
            return parameters_at(visit)
        start = self._start.at(self._n_padded, visit.chunk) if self._start else None
        if draws is not None:
            visit = visit._replace(zeta=jax.tree.map(lambda a: a[:, draws], visit.zeta))
            start = jax.tree.map(lambda a: a[..., draws, :], start)
        first = draws.start if draws else 0
        place = self.objective.places.M
        inner = self._inner and self._inner.at(
            self.selection, visit.chunk, place, draws or slice(None)
        )
        arguments = self._plan, visit, start, first, inner
        with visit.naming_sites():
            return jax.block_until_ready(awaited(self.objective, lambda: results_at(*arguments)))

    def __iter__(self) -> Iterator[tuple[Chunk, Results]]:
        return self.mapped(lambda results: results)

    def mapped(self, fn: Callable[[Results], T]) -> Iterator[tuple[Chunk, T]]:
        """Each chunk and `fn` of its padded results. After the last, `entropy` is set."""
        place = self.objective.places.P
        require_room(
            f"Working on {self.width:,} site(s) at once with {self.n_draw:,} draws",
            self.width * self.site_bytes // len(place.devices) * place.sharing,
            place.memory(),
            "Lower chunk_size or n_sample_pred.",
        )
        return self._visited(lambda visit: fn(self._results(visit)))

    def reduced(self, fn: Callable[[Results], Results]) -> Iterator[tuple[Chunk, Results]]:
        """`mapped`, for an `fn` of each number's own draws. It never holds all of a long series."""
        n_pass = -(-self.site_bytes // _HELD_BYTES)
        long = self.draw_bytes >= _LONG_BYTES and 1 < n_pass <= _MOST_PASSES
        if not long or self.objective.places.P.split is not None:
            return self.mapped(fn)
        width = max(self.n_draw // (4 * n_pass), 1)
        return self._visited(
            lambda visit: in_passes(
                functools.partial(self._results, visit), fn, self.n_draw, width, n_pass
            )
        )

    def _narrowing(self, work: Callable[[Visit], T]) -> Iterator[tuple[Visit, T]]:
        """`work` at each chunk. Where memory runs out, the rest is done in narrower ones."""
        places = self.objective.places
        sampler = self.sampler or self._posterior_sampler()
        first = 0
        while first < len(self.selection):
            visits = evaluate(self.selection, self.objective, sampler, self.width, False, first)
            try:
                for visit, done in side_by_side(work, visits, self._n_thread):
                    first = visit.chunk.part.stop
                    yield visit, done
            except Exception as error:
                half = places.padded(-(-self.width // 2), "sites")
                if not is_out_of_memory(error) or half == self.width or places.P.spans_hosts:
                    raise
                self.width = half

    def _visited(self, work: Callable[[Visit], T]) -> Iterator[tuple[Chunk, T]]:
        prob = self.selection.prob
        place = self.objective.places.P
        of_sites = 0.0
        for visit, done in self._narrowing(work):
            yield visit.chunk, done
            if self._run and self._plan.wanted.past:
                self._remember(visit.chunk)
            of_sites += float(visit.drawn.entropy[1])
        entropy = float(visit.drawn.entropy[0]) + of_sites
        self.entropy = place.put(np.asarray(entropy, prob.model.dtype))

    def _remember(self, chunk: Chunk) -> None:
        """What a later run needs to carry on at these sites."""
        rows = lengths(self.selection.prob, chunk)
        self._lengths.append(rows)
        if self.selection.prob.model.varying:
            self._read += [chunk.batch.series[:n_row, :, k] for k, n_row in enumerate(rows)]

    def population(self) -> Population | None:
        """That behind each draw, if there is one."""
        prob, draws = self.selection.prob, self.draws
        if lacks_population(prob):
            return None
        if self._start is not None:
            return self.objective.places.P.put(self._start.start.population)
        if self.sampler is None:
            draws = drawn_state(self._key, prob, self.n_draw).draws
        drawn = draws and labelled_population(prob, draws.at(np.arange(self.n_draw)))
        return self.objective.places.P.put(drawn)

    def parts(self) -> Iterator[tuple[slice, Results]]:
        """Each chunk's place in the selection, and its padded results."""
        return ((chunk.part, results) for chunk, results in self)

    def require_room(self, n_lead: int, remedy: str) -> None:
        """Refuse to keep `n_lead` draws or summaries of every site, if those cannot fit."""
        place, n_site = self.objective.places.P, len(self.selection)
        what = f"Predicting {n_site:,} sites with {self.n_draw:,} draws"
        size = self.draw_bytes * n_lead * n_site
        pieces = 1 if result_axes(place, n_lead, n_site) == WHOLE else len(place.devices)
        require_room(what, size // pieces * place.sharing, place.memory(), remedy)
        if place.split is not None and n_site > self.width:
            require_room(what, size, host_memory(), remedy)

    def whole(self) -> Results:
        """The outputs at all sites."""
        self.require_room(
            self.n_draw,
            "Use hvi.predict_summary, which keeps only summaries or writes to disk, or ask for "
            "fewer draws or sites (n_sample_pred, i_sites).",
        )
        return joined(self.parts(), self.objective.places.P, self.n_draw, len(self.selection))

    def labelled(self, results: Results, lead: tuple[str, ...] = ("draw",)) -> Prediction:
        """Its results as users get them. `lead` names the axes before the sites."""
        n_before, drawn = self._start.n_step if self._start else 0, lead == ("draw",)
        entropy = self.entropy if lead and self._start is None else None
        population = self.population() if drawn else None
        read = self._read or None
        if read and self._start and self._start.read:
            read = [np.concatenate(pair) for pair in zip(self._start.read, read, strict=True)]
        n_rows = np.concatenate(self._lengths) if self._lengths else None
        past = n_before, n_rows, read, self._inner and self._inner_seed
        return labelled(self.selection, results, entropy, population, lead, *past)


def posterior_predictor(
    key: Key,
    prob: Fit | HybridProblem,
    data: SiteData | None,
    sites: str,
    i_sites: Indices | None,
    n_draw: int,
    start: Prediction | None = None,
    **options: Any,
) -> Predictor:
    """The predictor of a public call, with a warning if there is no posterior to draw from."""
    if start is not None:
        earlier = Continuation(prob, start, data, i_sites)
        return Predictor(key, earlier.selection, earlier.n_draw, start=earlier, **options)
    selection = select(prob, data, sites, i_sites, runs_model=options.get("run", True))
    return selection_predictor(key, selection, require_count("n_sample_pred", n_draw), **options)


def selection_predictor(key: Key, selection: Selection, n_draw: int, **options: Any) -> Predictor:
    """The same for sites that have been selected."""
    warn_of_unfitted_values(selection, options.get("kind", Objective).draws)
    return Predictor(key, selection, n_draw, **options)


def observations_predictor(
    key: Key, selection: Selection, n_draw: int, gdevs: GDevs | str | None
) -> Predictor:
    """The fullest that the problem allows: with noise, with draws, or at a point.

    A `StepModel`'s other fluxes would take much memory, so it keeps only the observed streams.
    """
    prob = selection.prob
    wanted = Wanted(prob.schema.streams if prob.model.process.has_state else None)
    if prob.state.stage == "point":
        return selection_predictor(key, selection, 1, gdevs=gdevs, kind=Mode, wanted=wanted)
    noise = prob.model.can_draw
    return selection_predictor(key, selection, n_draw, gdevs=gdevs, noise=noise, wanted=wanted)


def warn_of_unfitted_values(selection: Selection, draws: bool) -> None:
    """A point fit leaves some, and so can `replace`."""
    state = selection.prob.state
    if state.stage == "restart":
        warn("This problem's network was changed, and has not been fitted since. Solve it again.")
    elif state.stage == "point" and draws:
        warn(
            "This problem has a point fit, so the spread of its draws is not fitted. Solve it with "
            "HybridPosteriorSolver, or use predict_point_hvi."
        )
    elif state.stage == "posterior" and selection.fitted is not None:
        unfitted = selection.prob.model.guide.unfitted(state, selection.fitted)
        if unfitted.any():
            warn(
                f"The site(s) {listing(selection.site_ids[unfitted].tolist())} were added or "
                "changed after the fit, so they are drawn as new ones. Solve again, or use "
                "hvi.condition."
            )


@own_settings()
def predict_hvi(
    key: Key,
    prob: Fit | HybridProblem,
    data: SiteData | None = None,
    *,
    sites: str = NEW,
    i_sites: Indices | None = None,
    n_sample_pred: int = 200,
    noise: bool = False,
    gdevs: GDevs | str | None = None,
    chunk_size: int | None = None,
    outputs: str | Sequence[str] | None = None,
    start: Prediction | None = None,
) -> Prediction:
    """Draw parameters from the posterior, and run the process model at each draw.

    Args:
        key: An int seed or a JAX key.
        prob: A fit, or a fitted problem.
        data: The sites to predict; their observations are not used. None means the fitted sites.
            A `DataWarning` says where they are unlike the training data, as in another unit.
        sites: Whether the sites in `data` are "new", or "fitted" ones, matched by id. Fitted
            sites may come without covariates; with others, they move by g(new) - g(old). Without
            `data`, "new" draws the training sites as if they had not been observed.
        i_sites: Positions, a mask or a slice, to predict only some of those sites. They get the
            same draws as in a prediction of all.
        n_sample_pred: The number of draws, which are independent.
        noise: Also draw replicated observations, `y_rep`.
        gdevs: Where the network and the process model run. Results stay with the latter.
            "auto" is a GPU if there is one.
        chunk_size: The sites computed at once. It bounds working memory and changes no draw.
        outputs: The outputs of `f`, or states of a `StepModel`, that `y` keeps. The default is
            all outputs. With `[]`, the data may come without drivers.
        start: An earlier prediction of a `StepModel`. The steps in `data` carry on from its last
            states, with its draws and no warm-up. Sites are matched by id.

    Returns:
        `theta_P` (draw, par), `theta_M` (draw, site, par), `y` and any `y_rep` (draw, site, obs),
        and the entropy. A `StepModel` also gives its last `state`.

    Examples:
        >>> import hvi
        >>> prob = hvi.examples.double_mm.problem("sites20")
        >>> hvi.predict_hvi(0, prob, n_sample_pred=50).y.sizes
        {'draw': 50, 'site': 20, 'obs': 8}
    """
    options = {"gdevs": gdevs, "noise": noise, "chunk_size": chunk_size}
    wanted = Wanted(output_names(outputs), past=True)
    predictor = posterior_predictor(
        key, prob, data, sites, i_sites, n_sample_pred, start, wanted=wanted, **options
    )
    return predictor.labelled(predictor.whole())


@own_settings()
def sample_posterior(
    key: Key,
    prob: Fit | HybridProblem,
    data: SiteData | None = None,
    *,
    sites: str = NEW,
    i_sites: Indices | None = None,
    n_sample_pred: int = 200,
    gdevs: GDevs | str | None = None,
    chunk_size: int | None = None,
) -> Prediction:
    """The parameter draws of `predict_hvi`, without running the process model or using drivers.

    Args:
        key: An int seed or a JAX key.
        prob: A fit, or a fitted problem.
        data: As in `predict_hvi`.
        sites: As in `predict_hvi`.
        i_sites: As in `predict_hvi`.
        n_sample_pred: As in `predict_hvi`.
        gdevs: As in `predict_hvi`.
        chunk_size: As in `predict_hvi`.

    Returns:
        `theta_P` (draw, par), `theta_M` (draw, site, par) and the entropy.
    """
    predictor = posterior_predictor(
        key,
        prob,
        data,
        sites,
        i_sites,
        n_sample_pred,
        gdevs=gdevs,
        run=False,
        chunk_size=chunk_size,
    )
    return predictor.labelled(predictor.whole())


@own_settings()
def predict_point_hvi(
    prob: Fit | HybridProblem,
    data: SiteData | None = None,
    *,
    sites: str = NEW,
    i_sites: Indices | None = None,
    gdevs: GDevs | str | None = None,
    outputs: str | Sequence[str] | None = None,
    start: Prediction | None = None,
) -> Prediction:
    """Parameters and outputs at the centre of the posterior, with no draw axis.

    New sites get T(g(x)). With site effects, fitted sites get their own centre.

    Args:
        prob: A fit, or a fitted problem.
        data: As in `predict_hvi`.
        sites: As in `predict_hvi`.
        i_sites: As in `predict_hvi`.
        gdevs: As in `predict_hvi`.
        outputs: As in `predict_hvi`.
        start: As in `predict_hvi`, from an earlier point prediction.

    Returns:
        `theta_P` (par,), `theta_M` (site, par) and `y` (site, obs).
    """
    if isinstance(start, Prediction) and "draw" in start.theta_M.dims:
        raise ValueError("start has draws. Carry on from it with predict_hvi.")
    wanted = Wanted(output_names(outputs), past=True)
    predictor = posterior_predictor(
        0, prob, data, sites, i_sites, 1, start, gdevs=gdevs, kind=Mode, wanted=wanted
    )
    return predictor.labelled(_first_draw(predictor.whole()), lead=())


@jax.jit
def _first_draw(results: Results) -> Results:
    return jax.tree.map(lambda a: a[0], results)
