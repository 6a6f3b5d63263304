"""Stage P for prediction: parameters, outputs and replicated observations at draws of zeta."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hvi._data.arrays import streams_of
from hvi._data.batch import cast, fill_gaps, sites_last
from hvi._devices.place import BY_DRAW, BY_SITE, WHOLE, Axes
from hvi._jax.noise import Stream, substream, threefry
from hvi._jax.random import as_key
from hvi._jax.trailing import map_trailing
from hvi._model.likelihood import can_draw, draw_observations, neg_logden_indep_normal
from hvi._objective.loss import ZETA_AXES, Objective, Zeta, full_precision
from hvi._objective.seam import host_result
from hvi._predict.selection import Chunk
from hvi._problem.gaps import undetermined
from hvi._problem.model import Given, Model
from hvi._problem.problem import HybridProblem

_FIRST = Axes(particles=0, sites=1)


class Outputs(NamedTuple):
    """A chunk's results with stage P: `theta_P` is (draw, par), the rest (draw, site, ...)."""

    theta_P: Any
    theta_M: Any
    y: Any
    y_rep: Any


class _PerSite(NamedTuple):
    number: Any
    x: dict[str, Any]
    unknown: dict[str, Any]
    unc: dict[str, Any] | None


def _replicate(model: Model, words: Any, y: Any, theta: Any, x: Any, unc: Any) -> dict[str, Any]:
    """One draw of one site's observations, by stream."""
    found = {}
    for k, (name, py) in enumerate(model.py):
        key, y_pred = (
            as_key(jnp.stack(threefry(words, k, 0))),
            jnp.atleast_1d(model.outputs(y)[name]),
        )
        own = unc.get(name)
        if own is not None and own.shape in ((), (1,)):
            own = jnp.broadcast_to(own, y_pred.shape)
        elif own is not None and py.value is neg_logden_indep_normal and len(own) != len(y_pred):
            raise ValueError(
                f"noise=True needs one y_sd for each of the {len(y_pred)} predictions of {name!r} "
                f"at a site, but the data have {len(own)}. Give y_sd that length, or one number."
            )
        drawn = draw_observations(py.value, key, y_pred, own, theta, x)
        found[name] = drawn.reshape(model.outputs(y)[name].shape)
    return found


@functools.lru_cache(maxsize=64)
def compiled_outputs(objective: Objective, run: bool) -> Any:
    """The jitted stage. With `run=False` it gives the parameters alone."""
    model, place = objective.model, objective.places.P

    def at_sites(given: Given, zeta: Zeta, sites: _PerSite, words: Any, y: Any) -> Any:
        shape, theta = zeta.M.shape[1:], model.theta(zeta.P, zeta.M, given)
        theta_M = jnp.stack([theta[name] for name in model.pars.names_M], axis=-1)
        if not run:
            return theta_M, None, None
        x, y_rep = model.drivers(sites.x, given), None
        y = model.run(theta, x, shape) if y is None else y
        if sites.unc is not None:
            unc = {name: a[..., None, :] for name, a in sites.unc.items()}
            y_rep = map_trailing(
                functools.partial(_replicate, model), shape, words, y, theta, x, unc, loss=False
            )

        def finished(outputs: dict[str, Any]) -> Any:
            for name in set(outputs) & set(sites.unknown):
                outputs[name] = jnp.where(sites.unknown[name][..., None, :], jnp.nan, outputs[name])
            moved = {name: jnp.moveaxis(a, (-2, -1), (0, 1)) for name, a in outputs.items()}
            return moved if isinstance(y, Mapping) else next(iter(moved.values()))

        return theta_M, finished(model.outputs(y)), y_rep and finished(y_rep)

    def outputs(given: Given, zeta: Zeta, sites: _PerSite, words: Any, y: Any) -> Outputs:
        each = None
        if sites.unc is not None:
            draws = np.arange(zeta.M.shape[1], dtype=np.uint32)[:, None]
            each = jnp.stack(
                threefry(substream(words, Stream.OBSERVATIONS), draws, sites.number[None])
            )
        with full_precision():
            found = place.spread(at_sites, (WHOLE, ZETA_AXES, BY_SITE, BY_DRAW, BY_DRAW), _FIRST)(
                given, zeta, sites, each, y
            )
        theta_P = [p.transform(zeta.P[k]) for k, p in enumerate(model.pars.P)]
        return Outputs(jnp.stack(theta_P, axis=1) if theta_P else zeta.P.T, *found)

    return jax.jit(outputs, keep_unused=True)


def _noise_levels(prob: HybridProblem, chunk: Chunk) -> dict[str, np.ndarray]:
    """Each stream's `y_unc` with sites first: the data's, or else the training data's one value."""
    given, found = streams_of(chunk.data.y_unc), {}
    for name, py in prob.model.py:
        if not can_draw(py.value):
            raise ValueError(
                "noise=True needs a likelihood that can draw observations: the default one, an "
                "hvi.Likelihood, or an hvi.JointLikelihood with sample=."
            )
        own = given.get(
            name,
            given.get("y") if len(given) == 1 and not isinstance(chunk.data.y_unc, dict) else None,
        )
        if own is None and name in prob.schema.y_unc:
            own = np.array(prob.schema.y_unc[name])
        if own is None and py.value is neg_logden_indep_normal:
            raise ValueError(
                f"noise=True needs the noise of {name!r} at these sites, since it was not one "
                "number in the training data. Give the data y_sd."
            )
        if own is not None:
            own = cast(np.asarray(own), prob.model.dtype)
            own = own if own.ndim > 1 else np.broadcast_to(own, (chunk.count, *own.shape))
            own = np.broadcast_to(own, (chunk.count, *own.shape[1:]))
            own = fill_gaps(own, np.isfinite(own))
            # One sd a site suits predictions of any length, whatever that of the unused y_o.
            level = chunk.data.y_sd is not None and own.ndim == 2 and (own == own[:, :1]).all()
            found[name] = own[:, 0] if level else own
    return found


def outputs_at(
    prob: HybridProblem,
    objective: Objective,
    chunk: Chunk,
    zeta: Zeta,
    run: bool = True,
    noise_words: Any = None,
) -> Outputs:
    """Move `zeta` to stage P, and give its results. `noise_words` is the key for `y_rep`."""
    place, padded = objective.places.P, np.minimum(np.arange(len(chunk.number)), chunk.count - 1)
    zeta = place.put(zeta, ZETA_AXES)
    unknown = undetermined(prob.model, prob.built.fixed, chunk.data) if run else {}
    unc = None if noise_words is None else _noise_levels(prob, chunk)
    per_site = sites_last(jax.tree.map(lambda a: a[padded], (unknown, unc)))
    sites = place.put(_PerSite(chunk.number, chunk.sites.x if run else {}, *per_site), BY_SITE)
    y = host_result(objective, chunk.given, zeta, chunk.sites.x) if run else None
    given, words = place.put((chunk.given, noise_words))
    return compiled_outputs(objective, run)(given, zeta, sites, words, y)
