"""Each stream's predictions and residuals, at and around the centre of the sites' posteriors."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from hvi._data.batch import Batch, parts
from hvi._devices.placement import BY_SITE, Places
from hvi._devices.threads import n_core, on_cores, side_by_side
from hvi._guide.guide import Guide
from hvi._guide.latents import SITES
from hvi._guide.state import Values
from hvi._jax.arrays import full_precision
from hvi._jax.loops.blocks import VECTOR
from hvi._jax.static import program
from hvi._jax.tuning import tile_options
from hvi._model.parameters import Zeta
from hvi._model.process import Result
from hvi._objective.loss import Objective, after_process, nLy_at_site
from hvi._objective.tiles import is_tiled
from hvi._predict.evaluate import Drawn, Visit, chunk_width, evaluate
from hvi._predict.selection import Chunk, select
from hvi._problem.model import Outputs
from hvi._problem.problem import HybridProblem, values_of
from hvi._types import Arrays

T = TypeVar("T")
_NUMBERS_AT_ONCE = 1 << 19  # of a stream, for one core
_STEP = 0.5  # in posterior sds: wide enough for float32, and within the posterior


@program(2)
def _around(guide: Guide, n_step: int, values: Values, batch: Batch) -> Zeta:
    """The posterior's centre, a step up each of a site's first `n_step` axes, and one down."""
    steps = _STEP * np.eye(len(guide.pars.M), n_step, dtype=guide.g.dtype)
    eps = np.hstack([np.zeros((len(steps), 1), steps.dtype), steps, -steps])
    eps = np.pad(eps, ((0, 0), (0, -eps.shape[1] % VECTOR * (eps.shape[1] > VECTOR // 2))))
    return guide.draw(values, batch, guide.noise(eps.shape[1], len(batch.number), {SITES: eps}))[0]


def _residuals(objective: Objective, zeta: Zeta, batch: Batch, y: Result) -> Arrays:
    """By stream, (site, obs, point): predictions, and minus the log likelihood's slope in them."""

    def one_site(theta: Arrays, x: Arrays, y: Outputs, y_o: Arrays, *rest: Arrays) -> Arrays:
        own = {name: y.by_name[name].reshape(a.shape) for name, a in y_o.items()}
        slope = jax.grad(lambda y: nLy_at_site(objective.model, theta, x, y, y_o, *rest))(own)
        return {name: (own[name], slope[name]) for name in own}

    with full_precision():
        both = after_process(objective, one_site, zeta, batch, y)
    return jax.tree.map(lambda a: jnp.moveaxis(a, -1, 0), both)


class Series(NamedTuple):
    """One stream at some sites, with zeros where nothing is observed."""

    sites: slice
    seen: Float[np.ndarray, "obs 1 site"]
    y: Float[np.ndarray, "obs point site"]
    slope: Float[np.ndarray, "obs point site"]


def of_series(
    fn: Callable[[Series], T], prob: HybridProblem, places: Places, at: np.ndarray, n_step: int
) -> Iterator[T]:
    """`fn` of each stream at each part of the sites `at`. It runs on several threads."""
    objective = Objective(prob.model, Places(places.M.for_network, places.P.one))
    guide = prob.model.guide
    selection = select(prob, i_sites=at)
    values = guide.put(values_of(prob), objective.places.M)
    sample = selection.chunk(0, 2).batch
    tiled = is_tiled(objective, sample, len(at) * (1 + 2 * n_step))
    options = tile_options() if tiled else {}
    compiled = objective.programs.jit(_residuals, objective, compiler_options=options)

    def sampler(chunk: Chunk) -> Drawn:
        batch = objective.places.M.put(chunk.batch.for_M, BY_SITE)
        return Drawn(_around(guide, n_step, values, batch))

    def of(visit: Visit) -> list[T]:
        with visit.naming_sites():
            both = jax.device_get(compiled(visit.zeta, visit.batch, visit.ahead()))
        first = visit.chunk.part.start

        def of_part(job: tuple[str, slice]) -> T:
            name, part = job
            y, slope = (np.moveaxis(a[part, :, : 1 + 2 * n_step], 0, -1) for a in both[name])
            seen = visit.chunk.batch.mask[name][:, None, part]
            seen = seen & np.isfinite((y + slope).sum(axis=1, keepdims=True))
            y, slope = (np.where(seen, a, 0) for a in (y, slope))
            sites = slice(first + part.start, first + part.stop)
            return fn(Series(sites, seen.astype(float), y, slope))

        jobs = [
            (name, part)
            for name, (y, _) in both.items()
            for part in parts(visit.chunk.n_site, max(_NUMBERS_AT_ONCE // y[0].size, 1))
        ]
        return list(map(of_part, jobs)) if tiled else on_cores(of_part, jobs)

    visits = evaluate(
        selection, objective, sampler, chunk_width(selection, objective, 4 + 8 * n_step)
    )
    for _, results in side_by_side(of, visits, n_core() if tiled else 1):
        yield from results


def centred(
    values: Float[np.ndarray, "obs point site"], seen: Float[np.ndarray, "obs 1 site"]
) -> Float[np.ndarray, "obs point site"]:
    """Less their mean over the observed rows, and zero at the others."""
    return (values - values.sum(axis=0, dtype=float) / np.maximum(seen.sum(axis=0), 1)) * seen
