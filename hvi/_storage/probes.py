"""Recognising the user's code, which a file cannot hold, by its results at stored inputs."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from hvi._data.batch import Sites
from hvi._devices.place import host, places_of
from hvi._model.host import HostCall
from hvi._objective.loss import Objective, Zeta, full_precision, site_terms
from hvi._problem.gaps import run_at
from hvi._problem.model import Given, Model
from hvi._problem.problem import HybridProblem
from hvi._storage.records import Record

_POINTS, _SITES = 3, 64
_TOLERANCE = 2e-3  # leaves room for another processor, or another version of an ODE solver


def _typical_site(prob: HybridProblem) -> Record:
    """Entry by entry, the median of the first sites. Times stay in order, and counts whole."""
    ready = prob.prepare(prob.require_data().load(slice(_SITES)))

    def median(a: np.ndarray) -> np.ndarray:
        return np.sort(a, axis=0)[len(a) // 2, ..., None]

    x, y, unc = jax.tree.map(median, (ready.sites.x, ready.sites.y, ready.sites.unc))
    mask = {
        name: median(a) if median(a).any() else a.any(axis=0)[..., None]
        for name, a in ready.sites.mask.items()
    }
    return {"x": x, "y_o": y, "y_unc": unc, "mask": mask, "shared": ready.shared}


def _scattered(centre: Any, parameters: Any, rng: np.random.Generator) -> np.ndarray:
    """(par, point): values near `centre` on the unconstrained scale."""
    widths = np.array([0.3 * min(p.scale, 1.0) for p in parameters])[:, None]
    return np.asarray(centre)[:, None] + widths * rng.uniform(-1, 1, (len(widths), _POINTS))


@functools.partial(jax.jit, static_argnums=0)
def _network(model: Model, weights: Any, frozen: Any, x: Any) -> Any:
    with full_precision():
        penalty = model.weight_penalty.value or (lambda g: 0.0)
        outputs = model.network.apply(weights, frozen, x, None)
        return outputs, penalty(model.network.penalised(weights, frozen))


@functools.partial(jax.jit, static_argnums=0)
def _process(model: Model, zeta_P: Any, zeta_M: Any, x: Any, given: Given) -> Any:
    with full_precision():
        return run_at(model, zeta_P, zeta_M, x, given)


@functools.partial(jax.jit, static_argnums=0)
def _terms(objective: Objective, *args: Any) -> Any:
    with full_precision():
        terms = site_terms(objective, *args)
        return terms.nLy, terms.loss_penalty


def _of_network(prob: HybridProblem, probe: Record) -> Record:
    values = host().put((prob.built.weights, prob.built.frozen, probe["inputs"]))
    return dict(zip(("g", "weight_penalty"), _network(prob.model, *values), strict=True))


def _of_process(prob: HybridProblem, probe: Record) -> Record:
    given = Given(prob.built.fixed, probe["site"]["shared"])
    args = probe["zeta_P"], probe["zeta_M"], probe["site"]["x"], given
    if prob.model.on_host:
        return {"f": HostCall(prob.model, *args).y}
    return {"f": _process(prob.model, *host().put(args))}


def _of_terms(prob: HybridProblem, probe: Record) -> Record:
    """They are taken at the stored result of f, so that its rounding is not magnified."""
    site, zeta = probe["site"], Zeta(probe["zeta_P"], probe["zeta_M"])
    sites = Sites(site["x"], site["y_o"], site["y_unc"], site["mask"])
    args = Given(prob.built.fixed, site["shared"]), zeta, sites, probe["results"]["f"]
    found = _terms(Objective(prob.model, places_of(None)), *host().put(args))
    return dict(zip(("py", "penalty"), found, strict=True))


_MEASURES = (
    (("g", "weight_penalty"), _of_network),
    (("f",), _of_process),
    (("py", "penalty"), _of_terms),
)


def take_probe(prob: HybridProblem, parts: set[str]) -> Record:
    """Inputs, and the results there of the named parts, as far as they can be had."""
    pars, dtype, rng = prob.model.pars, prob.model.dtype, np.random.default_rng(0)
    n_in = prob.schema.n_covariate + len(pars.pbm_covars)
    starts = [p.unconstrain(prob.theta_M[p.name]) for p in pars.M]
    probe: Record = {
        "inputs": rng.normal(size=(n_in, 8)).astype(dtype),
        "zeta_P": _scattered(prob.state.q["mu_P"], pars.P, rng).astype(dtype),
        "zeta_M": _scattered(starts, pars.M, rng)[..., None].astype(dtype),
        "site": None if prob.train_data is None else _typical_site(prob),
        "results": {},
    }
    for names, measure in _MEASURES:
        # Without data, or where a model refuses the made-up site, the fit is still worth saving.
        with contextlib.suppress(Exception):
            if parts.intersection(names):
                probe["results"] |= jax.tree.map(np.asarray, measure(prob, probe))
    return probe


def agree(found: Any, saved: Any) -> bool:
    """Whether results match. Outputs that were added to a dict since do not count."""
    if isinstance(saved, Mapping) or isinstance(found, Mapping):
        both = isinstance(saved, Mapping) and isinstance(found, Mapping)
        return both and all(name in found and agree(found[name], saved[name]) for name in saved)
    found, saved = np.asarray(found, np.float64), np.asarray(saved, np.float64)
    floor = 0.05 * _TOLERANCE * np.abs(saved[np.isfinite(saved)]).max(initial=0)
    return found.shape == saved.shape and np.allclose(found, saved, _TOLERANCE, floor, True)


def differing(prob: HybridProblem, probe: Record, parts: set[str]) -> list[str]:
    """Those of the named parts whose results are not the stored ones."""
    saved, wrong = probe["results"], []
    for names, measure in _MEASURES:
        if asked := [name for name in names if name in parts and name in saved]:
            found = measure(prob, probe)
            wrong += [name for name in asked if not agree(found[name], saved[name])]
    return wrong
