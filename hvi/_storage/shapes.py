"""Whether the fitted arrays of a file agree in their shapes.

JAX clips an index that is out of range and NumPy broadcasts, so an array that has lost a row would
give other numbers and no error. Building the problem has already checked `q`, `rows` and `g`.
"""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike

from hvi._guide.shared.effect import SharedEffect
from hvi._guide.site_effects.joint import covariance_in
from hvi._guide.state import State
from hvi._model_error.learned import LearnedErrors
from hvi._model_error.variances import N_CANDIDATE, N_PICK
from hvi._problem.problem import HybridProblem


class _Expected(NamedTuple):
    name: str
    array: ArrayLike
    shape: tuple[int, ...]


def _n_weight(prob: HybridProblem, index: np.ndarray) -> int:
    arrays = jax.tree.leaves(prob.built.weights)
    return sum(arrays[k].size for k in index)


def _of_population(prob: HybridProblem, state: State) -> Iterator[_Expected]:
    n_global = len(prob.model.pars.P)
    if state.spread is not None:
        n_weight = _n_weight(prob, state.spread.index)
        n_row = n_weight + n_global * (len(state.spread.factor) > n_weight)
        yield _Expected("spread", state.spread.factor, (n_row, n_weight))
    draws = state.draws
    if draws is None:
        return
    by_par = len(prob.model.pars.M), draws.n_draw
    n_shift = n_global + _n_weight(prob, draws.index)
    n_free = len(covariance_in(prob.model.guide))
    yield _Expected("draws.shift", draws.shift, (n_shift, draws.n_draw))
    yield _Expected("draws.omega", draws.omega, (n_free, draws.n_draw))
    yield _Expected("draws.mean", draws.mean, by_par)
    yield _Expected("draws.slope", draws.slope, (prob.schema.n_covariate, *by_par))
    if draws.divergence is not None:
        yield _Expected("draws.divergence", draws.divergence, (draws.n_draw,))


def _of_effect(effect: SharedEffect, state: State, n_site: int) -> Iterator[_Expected]:
    own = state.structure[effect.name]
    shapes = {"value": (effect.covariance.n_sd, len(own["nodes"])), "hyper": (effect.n_hyper,)}
    yield _Expected(f"{effect.name} places", own["places"], (n_site, *own["nodes"].shape[1:]))
    for name, shape in shapes.items():
        yield _Expected(f"{effect.name} {name}", own[name], shape)
        if state.draws is not None:
            drawn = state.draws.structure[effect.name][name]
            yield _Expected(f"draws of {effect.name} {name}", drawn, (*shape, state.draws.n_draw))


def _of_errors(name: str, errors: LearnedErrors, n_site: int) -> Iterator[_Expected]:
    pooled = errors.pooled
    for sites, count in (errors.sites, n_site), (pooled.donors, len(pooled.donors.size)):
        yield from (_Expected(name, a, (count,)) for a in (sites.size, sites.mean, sites.sd))
        yield _Expected(name, sites.picks, (count, N_PICK))
    yield _Expected(name, pooled.candidates, (N_CANDIDATE, 1 + len(pooled.scales)))
    yield _Expected(name, pooled.shared, (1 + len(pooled.scales),))


def _expected(prob: HybridProblem, state: State) -> Iterator[_Expected]:
    by_site = (prob.n_site,)
    sizes = {
        "site_ids": (state.site_ids, by_site),
        "checksums": (state.checksums, by_site),
        "x_mean": (state.x_mean, (prob.schema.n_covariate,)),
        "x_sd": (state.x_sd, (prob.schema.n_covariate,)),
        "scaling.loc": (prob.model.scaling.loc, (len(prob.model.pars.M),)),
        "scaling.scale": (prob.model.scaling.scale, (len(prob.model.pars.M),)),
    }
    yield from (_Expected(name, a, shape) for name, (a, shape) in sizes.items() if a is not None)
    for weights in jax.tree.leaves(state.likelihood_weights):
        yield _Expected("likelihood_weights", weights, by_site)
    for name, errors in state.model_error.items():
        yield from _of_errors(f"model_error of {name!r}", errors, prob.n_site)
    if state.domain is not None:
        yield _Expected("domain.ranges", state.domain.ranges, (2, prob.schema.n_covariate))
    if state.inner_spread is not None:
        axes, sds, _, coupling = state.inner_spread
        yield _Expected("inner_spread.axes", axes, (len(prob.model.inner_prior_sds), len(sds)))
        yield _Expected(
            "inner_spread.coupling", coupling, (*by_site, len(prob.model.pars.M), len(sds))
        )
    yield from _of_population(prob, state)
    for effect in prob.model.guide.all_of(SharedEffect):
        yield from _of_effect(effect, state, prob.n_site)


def require_shapes(prob: HybridProblem, state: State) -> None:
    """Raise unless a file's `state` has the shapes that the problem built from it needs."""
    for name, array, shape in _expected(prob, state):
        if np.shape(array) != shape:
            raise ValueError(f"its {name} has shape {np.shape(array)}, where {shape} is needed")
