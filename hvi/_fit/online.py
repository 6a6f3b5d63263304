"""Training on fresh sites from a simulator, which runs compiled on stage P's devices."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hvi._data.arrays import streams_of
from hvi._data.batch import Sites, prepare
from hvi._data.batching import Batches
from hvi._data.schema import Schema
from hvi._data.site_data import SiteData
from hvi._devices.place import BY_SITE, Place
from hvi._errors import require_count
from hvi._fit.faults import explain
from hvi._fit.feeds import Block, ForM, ForP, block_length, site_bytes
from hvi._fit.probe import require_step_room
from hvi._jax.noise import Stream, substream
from hvi._jax.random import as_key
from hvi._jax.static import Keyed
from hvi._objective.loss import Objective, full_precision
from hvi._objective.particles import Particles
from hvi._problem.build import check_data
from hvi._problem.problem import HybridProblem, batch_size_for

Simulator = Callable[[Any, int], SiteData]
_SITES_AT_ONCE = 4096  # bounds the simulator's working memory
_UNUSED_STEP = np.uint32(2**32 - 1)  # no fit gets this far
_UNTRACEABLE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


@dataclass
class FreshBatches(Batches):
    """Batches in which no site comes twice. `n_site` is that of one batch.

    `seed` shuffles nothing; processes compare it, to see that they run the same fit.
    """

    steps_per_epoch: int = 1

    @property
    def per_epoch(self) -> int:
        return self.steps_per_epoch

    @property
    def width(self) -> int:
        return self.n_batch

    def sites(self, start: int, stop: int) -> np.ndarray:
        """All are -1, since no site can be followed from step to step."""
        return np.full((stop - start, 1), -1, np.int32)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _simulated(simulator: Keyed, n: int, words: Any, step: Any) -> SiteData:
    """The sites of one step."""
    with full_precision():
        data = simulator.value(as_key(substream(words, Stream.SIMULATOR, step)), n)
    if not isinstance(data, SiteData):
        raise TypeError(f"simulator must return an hvi.SiteData, not {type(data).__name__}.")
    if data.n_site != n or data.y_o is None or data.on_disk:
        raise ValueError(
            f"simulator(key, {n}) returned {data}. It must return exactly n sites in memory, "
            "with observations y_o."
        )
    return data


@dataclass(frozen=True)
class _Plan:
    """All that the compiled block depends on, apart from arrays. `layout` stands for `schema`."""

    simulator: Keyed
    n_batch: int
    width: int
    length: int
    at_once: int
    dtype: str
    place: Place
    layout: str
    schema: Schema = field(compare=False)


def _malformed(data: SiteData) -> Any:
    """Whether a batch has a fault that preparing it would hide."""
    found = [jnp.isnan(data.xM).any()] if data.xM is not None and not data.impute else []
    for name, y in streams_of(data.y_o).items():
        unc = streams_of(data.y_unc).get(name)
        if unc is not None and unc.shape == y.shape:
            found.append((~jnp.isnan(y) & ~jnp.isfinite(unc)).any())
    return functools.reduce(jnp.logical_or, found, jnp.asarray(False))


@functools.partial(jax.jit, static_argnums=0)
def _block(plan: _Plan, words: Any, moments: Any, weight: Any, first: Any) -> Block:
    """The block from step `first` on, all on stage P's devices."""
    site = np.arange(plan.width, dtype=np.int32)
    site[plan.n_batch :] = 0

    def laid_out(a: Any) -> Any:
        full = jnp.broadcast_to(a, (plan.n_batch, *a.shape[1:]))
        return jnp.moveaxis(full[site] if plan.width > plan.n_batch else full, 0, -1)

    def one_step(step: Any) -> Block:
        data = plan.schema.match(_simulated(plan.simulator, plan.n_batch, words, step))
        ready = prepare(data, moments[0], moments[1], plan.dtype)
        # A driver that a batch's sites share may still change from step to step.
        x = ready.sites.x | {name: a[None] for name, a in ready.shared.items()}
        xM, sites = jax.tree.map(laid_out, (ready.xM, Sites(x, *ready.sites[1:])))
        counted = jnp.where(np.arange(plan.width) < plan.n_batch, weight, 0)
        counted = jnp.where(_malformed(data), jnp.nan, counted)  # so that the step is skipped
        return plan.place.pin(Block(ForM(xM, site, counted), ForP(sites, counted)), BY_SITE)

    steps = first + jnp.arange(plan.length, dtype=first.dtype)
    grouped = jax.lax.map(jax.vmap(one_step), steps.reshape(-1, plan.at_once))
    block = jax.tree.map(lambda a: a.reshape(plan.length, *a.shape[2:]), grouped)
    return plan.place.pin(block, BY_SITE)


class OnlineFeed:
    """Fresh sites at every step. A step's batch is a function of the key and the step alone.

    Attributes:
        n_site: The nominal number of sites, which sets a batch's weight and an epoch's length.
    """

    def __init__(
        self, prob: HybridProblem, particles: Particles, words: Any, simulator: Any, n_site: Any
    ) -> None:
        _check_arguments(prob, simulator, n_site)
        self.n_site, self._places = require_count("n_site", n_site), particles.objective.places
        n_batch = batch_size_for(prob.n_batch, self.n_site)
        seed, per_epoch = (*words.tolist(), self.n_site), -(-self.n_site // n_batch)
        self.batches: Batches = FreshBatches(n_batch, n_batch, seed, None, per_epoch)
        self.shared: dict[str, Any] = {}
        self._simulator, self._words = Keyed(simulator), words
        first = self._checked_first(prob)
        ready = prob.prepare(first)
        n_bytes = site_bytes((ready.xM, ready.sites)) + sum(a.nbytes for a in ready.shared.values())
        width = self._places.padded(n_batch, "sites")
        require_step_room(prob, particles, ready, width)
        most = block_length(n_bytes + particles.site_bytes, width)
        at_once = int(np.clip(_SITES_AT_ONCE // n_batch, 1, most))
        self.length = most - most % at_once
        dtype, schema = prob.model.dtype, dataclasses.replace(prob.schema, y_unc={})
        sizes = n_batch, width, self.length, at_once
        self._plan = _Plan(self._simulator, *sizes, dtype, self._places.P, repr(schema), schema)
        weight = 1 if particles.objective.kind == "julia" else self.n_site / n_batch
        kind = np.result_type(dtype if first.xM is None else first.xM.dtype, np.float32)
        moments = [np.asarray(a, kind)[None] for a in (prob.state.x_mean, prob.state.x_sd)]
        self._values = self._places.P.put((words, moments, np.asarray(weight, dtype)))

    def _checked_first(self, prob: HybridProblem) -> SiteData:
        """The first batch, after all the checks that stored data get."""
        try:
            first = self.sites(0)
            check_data(prob.built, first)
        except _UNTRACEABLE as error:
            raise TypeError(
                "JAX cannot trace the simulator. Use jax.random and jax.numpy in it. One that "
                "must stay as it is can write its sites with hvi.write_sites, to train from disk."
            ) from error
        except ValueError as error:
            raise ValueError(f"The simulator's first batch cannot be used. {error}") from error
        return first

    def sites(self, step: Any, n: int | None = None) -> SiteData:
        """A step's batch on the host, checked as any `SiteData` is. `n` asks for another size."""
        words = jax.device_put(self._words, self._places.P.devices[self._places.P.local[0]])
        data = _simulated(self._simulator, n or self.batches.n_batch, words, np.uint32(step))
        return jax.tree.map(np.asarray, data).replace()

    def block(self, j: int) -> Block:
        block = _block(self._plan, *self._values, np.uint32(j * self.length))
        return block._replace(M=self._places.M.put(block.M, BY_SITE))

    def close(self) -> None:
        """Nothing runs in the background."""

    def on_fresh_sites(self, prob: HybridProblem, n: int = 512) -> HybridProblem | None:
        """`prob` with simulated sites that no step uses, or None if those are malformed."""
        try:
            return prob.replace(train_data=prob.schema.match(self.sites(_UNUSED_STEP, n)))
        except ValueError:  # the fit has skipped such batches, and has said so
            return None

    def explain(self, prob: HybridProblem, objective: Objective, step: int) -> str:
        """Say why a skipped step was not finite."""
        where = f"The last was step {step:,}, whose simulated sites count from 0. "
        try:
            prob = prob.replace(train_data=prob.schema.match(self.sites(step)))
        except ValueError as error:
            return f"{where}{error}"
        return where + explain(prob, objective, np.arange(prob.n_site))


def _check_arguments(prob: HybridProblem, simulator: Any, n_site: Any) -> None:
    if simulator is None:
        raise ValueError("n_site goes with simulator=. Stored data have their own number of sites.")
    if not callable(simulator):
        raise TypeError(f"simulator must be a function (key, n) -> SiteData, got {simulator!r}.")
    if n_site is None:
        raise ValueError(
            "A simulator needs n_site, the number of sites that the posterior stands for. It "
            "weighs the likelihood against the globals' priors, and sets the length of an epoch."
        )
    if prob.state.rows:
        raise ValueError(
            f"{type(prob.approx).__name__} has values for each site, and a simulator never shows "
            "a site twice. Use MeanHVIApproximation or MeanScalingHVIApproximation, or store "
            "the simulated sites (hvi.write_sites) and train on those."
        )
