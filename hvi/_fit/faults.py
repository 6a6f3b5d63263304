"""Steps that are not finite: when to give up, and which sites and parameters are at fault."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hvi._data.batch import Sites
from hvi._data.batching import Batches
from hvi._devices.place import places_of
from hvi._errors import listing
from hvi._jax.trailing import map_trailing
from hvi._model.likelihood import JointLikelihood, per_observation
from hvi._objective.loss import Objective, Weights, Zeta
from hvi._objective.seam import cotangent, host_result
from hvi._predict.selection import Chunk, select
from hvi._predict.shares import chunk_width, site_shares
from hvi._problem.model import Given, Model
from hvi._problem.problem import HybridProblem

_IN_A_ROW, _IN_A_ROW_AT_A_SITE = 50, 20
_MOST_SUSPECTS, _DRAWS = 4096, 16


class SkippedSteps:
    """Follows the skipped steps, and notices when they keep coming."""

    def __init__(self, batches: Batches) -> None:
        self._batches, self._in_a_row = dataclasses.replace(batches), 0
        self._streaks: np.ndarray | None = None
        self._quiet_from = 0
        self.last: list[int] = []
        self.persistent = False

    def note(self, start: int, losses: np.ndarray) -> None:
        """Take in the losses of the steps from `start` on."""
        skipped = ~np.isfinite(losses)
        if not len(losses) or (start >= self._quiet_from and not skipped.any()):
            return
        if self._streaks is None:
            self._streaks = np.zeros(self._batches.n_site + 1, np.int32)  # the last is padding
        for k, sites in enumerate(self._batches.sites(start, start + len(losses))):
            self._in_a_row = self._in_a_row + 1 if skipped[k] else 0
            self._streaks[sites] = self._streaks[sites] + 1 if skipped[k] else 0
            if skipped[k]:
                self._streaks[-1] = 0
                self.last = [*self.last[-_IN_A_ROW:], start + k]
                self._quiet_from = start + k + 2 * self._batches.per_epoch
                self.persistent |= self._in_a_row >= _IN_A_ROW
                self.persistent |= bool(self._streaks[sites].max() >= _IN_A_ROW_AT_A_SITE)

    def suspects(self) -> np.ndarray:
        """The sites of the latest skipped steps."""
        sites = np.concatenate([self._batches.sites(k, k + 1)[0] for k in reversed(self.last)])
        return np.unique(sites[sites >= 0][:_MOST_SUSPECTS])


def _not_finite(values: Any, axis: Any) -> np.ndarray:
    with np.errstate(over="ignore", invalid="ignore"):
        return ~np.isfinite(np.square(values)).all(axis=axis)


@functools.partial(jax.jit, static_argnums=0)
def _bad_observations(model: Model, given: Given, zeta: Zeta, sites: Sites, y: Any) -> Any:
    """For each stream, (obs, site) flags of predictions or densities that are not finite."""
    shape, theta = zeta.M.shape[1:], model.theta(zeta.P, zeta.M, given)
    y = model.run(theta, model.drivers(sites.x, given), shape, loss=True) if y is None else y

    def one_site(y: Any, theta: Any, y_o: Any, unc: Any) -> Any:
        found = {}
        for name, py in model.py:
            each = model.outputs(y)[name].reshape(y_o[name].shape)
            if not isinstance(py.value, JointLikelihood):
                each += per_observation(py.value, y_o[name], each, unc.get(name), theta)
            found[name] = ~jnp.isfinite(each)
        return found

    observed = jax.tree.map(lambda a: a[..., None, :], (sites.y, sites.unc))
    flags = map_trailing(one_site, shape, y, theta, *observed)
    return {name: bad.any(axis=1) & sites.mask[name] for name, bad in flags.items()}


def _rows(objective: Objective, chunk: Chunk, zeta: Zeta, bad: np.ndarray) -> list[str]:
    """The observations at fault at the sites `bad` of a chunk."""
    y = host_result(objective, chunk.given, zeta, chunk.sites.x)
    args = objective.places.P.put((chunk.given, zeta, chunk.sites))
    flags = jax.device_get(_bad_observations(objective.model, *args, y))
    return [
        f"site {listing(chunk.data.site_ids[[i]].tolist())}"
        f"{f' {name!r}' if len(flags) > 1 else ''} rows {listing(np.flatnonzero(found[:, i]), 5)}"
        for i in bad
        for name, found in flags.items()
        if found[:, i].any()
    ]


def explain(prob: HybridProblem, objective: Objective, suspects: np.ndarray) -> str:
    """Name the sites and parameters among `suspects` whose loss or gradient is not finite."""
    objective = dataclasses.replace(objective, places=places_of(None))
    selection, pars, dtype = select(prob, i_sites=suspects), prob.model.pars, prob.model.dtype
    n_draw = 1 if objective.kind == "point" else _DRAWS
    width = chunk_width(selection, objective, n_draw)
    weights = Weights(np.full(n_draw, 1 / n_draw, dtype), np.ones(width, dtype))
    sites, rows, names, example = [], [], set(), ""
    for chunk, drawn, terms in site_shares(0, selection, objective, n_draw):
        zeta_bar = cotangent(objective, chunk.given, drawn.zeta, chunk.sites, weights)[1]
        zeta, zeta_bar, terms = jax.device_get((drawn.zeta, zeta_bar, terms))
        by_par = _not_finite(zeta_bar.M, 1)
        bad = np.flatnonzero(
            (by_par.any(axis=0) | ~np.isfinite(terms.total).all(axis=0))[: chunk.count]
        )
        sites += chunk.data.site_ids[bad].tolist()
        rows += _rows(objective, chunk, drawn.zeta, bad) if len(bad) else []
        flags = np.append(_not_finite(zeta_bar.P, 1), by_par.any(axis=1))
        names |= {p.name for p, flag in zip(pars.P + pars.M, flags, strict=True) if flag}
        if len(bad) and not example:
            draw = int(np.argmax(_not_finite(zeta_bar.M[:, :, bad[0]], 0)))
            at = zip(pars.P + pars.M, (*zeta.P[:, draw], *zeta.M[:, draw, bad[0]]), strict=True)
            example = ", ".join(f"{p.name}={p.transform.on_host(z):.4g}" for p, z in at)
    remedy = (
        "Check those sites' drivers and observations, and that f, py and the penalties and their "
        "derivatives are finite over the priors' whole support (log, sqrt and powers at 0 are "
        "the usual causes)."
    )
    every = (*pars.names_P, *pars.names_M)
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
