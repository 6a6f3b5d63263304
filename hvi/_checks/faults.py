"""Which sites, observations and parameters make a loss or its gradient not finite."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from hvi._data.batch import Batch
from hvi._devices.placement import host_places
from hvi._errors import listing
from hvi._jax.programs import program
from hvi._jax.trailing import map_trailing
from hvi._model.parameters import Zeta
from hvi._model.process import Result
from hvi._objective.gradient import cotangent
from hvi._objective.loss import Objective
from hvi._objective.particles import Particles
from hvi._predict.evaluate import Visit, evaluate_posterior
from hvi._predict.selection import select
from hvi._problem.model import Model, Outputs
from hvi._problem.problem import HybridProblem
from hvi._problem.spin_up import describe_unsettled, unsettled_at
from hvi._types import Array, Arrays

_DRAWS = 16  # enough to meet a fault that spoils many steps; rarer ones are told as such


def _not_finite(values: Array, axis: int) -> np.ndarray:
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray(~np.isfinite(np.square(values)).all(axis=axis))


@program()
def _bad_observations(model: Model, zeta: Zeta, batch: Batch, y: Result) -> Arrays:
    """For each stream, (obs, site) flags of predictions or densities that are not finite."""

    def one_site(theta: Arrays, x: Arrays, y: Outputs, y_o: Arrays, unc: Arrays) -> Arrays:
        flags: Arrays = {}
        for name, py in model.observations.items():
            y_pred = y.by_name[name].reshape(y_o[name].shape)
            flags[name] = ~jnp.isfinite(
                y_pred + py.pointwise(y_o[name], y_pred, unc.get(name), theta, x)
            )
        return flags

    theta, x, outputs = model.run(zeta, batch, y, loss=True)
    flags = map_trailing(one_site, zeta.M.shape[1:], theta, x, outputs, *batch.observed[:2])
    return {name: bad.any(axis=1) & batch.mask[name] for name, bad in flags.items()}


def _rows(visit: Visit, bad: np.ndarray) -> list[str]:
    """The observations at fault at the sites `bad` of a chunk."""
    model = visit.objective.model
    chunk = visit.chunk
    flags = jax.device_get(_bad_observations(model, visit.zeta, visit.batch, visit.ahead()))
    return [
        f"site {listing(chunk.data.site_ids[[i]].tolist())}"
        f"{f' {name!r}' if len(flags) > 1 else ''} rows {listing(np.flatnonzero(by_row[:, i]), 5)}"
        for i in bad
        for name, by_row in flags.items()
        if by_row[:, i].any()
    ]


def explain(prob: HybridProblem, objective: Objective, suspects: np.ndarray) -> str:
    """Name the sites and parameters among `suspects` whose loss or gradient is not finite."""
    objective = dataclasses.replace(objective, places=host_places())
    selection = select(prob, i_sites=suspects)
    pars = prob.model.pars
    particles = Particles.of(objective, _DRAWS)
    every = pars.both.labels
    sites = []
    rows = []
    names = set()
    example = ""
    cause = ""
    for visit in evaluate_posterior(0, selection, objective, particles.count):
        chunk = visit.chunk
        zeta_bar = cotangent(objective, visit.zeta, visit.batch, particles.weights(0))[1].zeta
        zeta, zeta_bar, terms = jax.device_get((visit.zeta, zeta_bar, visit.terms()))
        by_par = _not_finite(zeta_bar.M, 1)
        bad = np.flatnonzero(
            (by_par.any(axis=0) | ~np.isfinite(terms.total).all(axis=0))[: chunk.n_site]
        )
        sites += chunk.data.site_ids[bad].tolist()
        rows += _rows(visit, bad) if len(bad) else []
        flags = np.append(_not_finite(zeta_bar.P, 1), by_par.any(axis=1))
        names |= {name for name, flag in zip(every, flags, strict=True) if flag}
        if len(bad) and not example:
            draw = int(np.argmax(_not_finite(zeta_bar.M[:, :, bad[0]], 0)))
            example = pars.both.describe([*zeta.P[:, draw], *zeta.M[:, draw, bad[0]]])
        if len(bad) and not cause:
            unsettled = unsettled_at(prob.model, visit.zeta, visit.batch)
            unsettled = {name: by_site[:, bad] for name, by_site in unsettled.items()}
            cause = describe_unsettled(unsettled, chunk.data.site_ids[bad], "in some draws")
    remedy = cause or (
        "Check those sites' drivers and observations, and that f, py and the penalties and their "
        "derivatives are finite over the priors' whole support (log, sqrt and powers at 0 are "
        "the usual causes)."
    )
    involved = listing([name for name in every if name in names] or every, 30)
    if rows:
        shown = "; ".join(rows[:8]) + ("; ..." if len(rows) > 8 else "")
        remedy = f"The observations at fault, counted from 0 within a site: {shown}. {remedy}"
    if sites:
        return (
            f"The loss or its gradient is not finite at {len(sites):,} site(s), {listing(sites)}, "
            f"in the parameter(s) {involved}; at the first, with {example}. {remedy}"
        )
    return (
        f"It does not recur at the last good state, so rare draws of {involved}, weight_penalty "
        f"or the optimiser cause it. The last such steps used the site(s) "
        f"{listing(selection.site_ids.tolist())}. {remedy} A lower learning rate may help."
    )
