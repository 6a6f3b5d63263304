"""Recognising the user's code, which a file cannot hold, by its results at stored inputs."""

import contextlib
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from hvi._data.batch import Batch
from hvi._devices.placement import host, places_of
from hvi._jax.arrays import full_precision
from hvi._jax.static import program
from hvi._model.network import Inputs
from hvi._model.parameters import Layout, Zeta
from hvi._objective.loss import Objective, site_terms
from hvi._problem.model import Model
from hvi._problem.problem import HybridProblem
from hvi._storage.records import Record
from hvi._types import Array, PyTree, Scalar

_POINTS, _SITES = 3, 64
_TOLERANCE = 2e-3  # leaves room for another processor, or another version of an ODE solver


def _typical_site(prob: HybridProblem) -> Record:
    """Entry by entry, the median of the first sites. Times stay in order, and counts whole."""
    batch = prob.prepare(prob.require_data().load(slice(_SITES)))

    def median(a: np.ndarray) -> np.ndarray:
        return np.sort(a, axis=0)[len(a) // 2, ..., None]

    x, y, unc = jax.tree.map(median, (batch.x, batch.y, batch.unc))
    mask = {
        name: median(a) if median(a).any() else a.any(axis=0)[..., None]
        for name, a in batch.mask.items()
    }
    return {"x": x, "y_o": y, "y_unc": unc, "mask": mask, "shared": batch.shared}


def _scattered(centre: np.ndarray, layout: Layout, rng: np.random.Generator) -> np.ndarray:
    """(par, point): values near `centre` on the unconstrained scale."""
    widths = 0.3 * np.minimum(layout.scale, 1.0)[:, None]
    return np.asarray(centre)[:, None] + widths * rng.uniform(-1, 1, (len(widths), _POINTS))


@program()
def _network(model: Model, weights: PyTree, frozen: PyTree, x: Inputs) -> tuple[Array, Scalar]:
    with full_precision():
        penalty = model.weight_penalty or (lambda g: jnp.zeros(()))
        outputs = model.network.apply(weights, frozen, x, None)
        return outputs, penalty(model.network.penalised(weights, frozen))


def _of_network(prob: HybridProblem, probe: Record) -> Record:
    values = host().put((prob.built.weights, prob.built.frozen, probe["inputs"]))
    return dict(zip(("g", "weight_penalty"), _network(prob.model, *values), strict=True))


def _arguments(prob: HybridProblem, probe: Record) -> tuple[Zeta, Batch]:
    site = probe["site"]
    observed = {"y": site["y_o"], "unc": site["y_unc"], "mask": site["mask"]}
    batch = Batch(x=site["x"], shared=site["shared"], fixed=prob.built.fixed, **observed)
    return Zeta(probe["zeta_P"], probe["zeta_M"]), batch


def _of_process(prob: HybridProblem, probe: Record) -> Record:
    return {"f": prob.model.evaluate(*_arguments(prob, probe)).result}


def _of_terms(prob: HybridProblem, probe: Record) -> Record:
    """They are taken at the stored result of f, so that its rounding is not magnified."""
    compiled = prob.model.programs.jit(site_terms, Objective(prob.model, places_of(None)))
    terms = compiled(*host().put((*_arguments(prob, probe), probe["results"]["f"])))
    return {"py": terms.nLy, "penalty": terms.loss_penalty}


_MEASURES = (
    (("g", "weight_penalty"), _of_network),
    (("f",), _of_process),
    (("py", "penalty"), _of_terms),
)


def take_probe(prob: HybridProblem, parts: set[str]) -> Record:
    """Inputs, and the results there of the named parts, as far as they can be had."""
    pars, dtype, rng = prob.model.pars, prob.model.dtype, np.random.default_rng(0)
    n_in = prob.schema.n_covariate + len(pars.pbm_covars)
    starts = pars.M.unconstrain(prob.theta_M)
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


def agree(now: PyTree, saved: PyTree) -> bool:
    """Whether results match. Outputs that were added to a dict since do not count."""
    if isinstance(saved, Mapping) or isinstance(now, Mapping):
        both = isinstance(saved, Mapping) and isinstance(now, Mapping)
        return both and all(name in now and agree(now[name], saved[name]) for name in saved)
    now, saved = np.asarray(now, np.float64), np.asarray(saved, np.float64)
    floor = 0.05 * _TOLERANCE * np.abs(saved[np.isfinite(saved)]).max(initial=0)
    return now.shape == saved.shape and np.allclose(now, saved, _TOLERANCE, floor, True)


def differing(prob: HybridProblem, probe: Record, parts: set[str]) -> list[str]:
    """Those of the named parts whose results are not the stored ones."""
    saved, wrong = probe["results"], []
    for names, measure in _MEASURES:
        if asked := [name for name in names if name in parts and name in saved]:
            now = measure(prob, probe)
            wrong += [name for name in asked if not agree(now[name], saved[name])]
    return wrong
