"""What a file records: data, fitted values, a network's arrays, and the results of user's code.

A file cannot hold that code, so it is recognised by its results at stored inputs.
"""

import contextlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hvi._data.batch import Batch
from hvi._data.domain import Domain, Magnitude, covariate_checksums
from hvi._data.schema import Schema
from hvi._data.site_data import SiteData
from hvi._devices.placement import host, host_places
from hvi._guide.state import InnerSpread, NetworkSpread, PopulationDraws, State
from hvi._jax.arrays import full_precision
from hvi._jax.programs import program
from hvi._jax.random import is_key
from hvi._model.network import Inputs, scaling_of
from hvi._model.parameters import Layout, Zeta
from hvi._model.varying import Input
from hvi._model_error.learned import LearnedErrors, PooledErrors, SiteErrors
from hvi._model_error.marginal import Marginal
from hvi._objective.loss import Objective, site_terms
from hvi._predict.comparison import fitted_domain
from hvi._problem.assembled import Assembled
from hvi._problem.model import Model
from hvi._problem.problem import HybridProblem
from hvi._raster import Raster
from hvi._storage.made_up import Site, site_like, without_observations
from hvi._types import Array, PyTree, Scalar

Record = dict[str, Any]

# The fields are spelled out, so that renaming an attribute cannot change the format unnoticed.
DATA_FIELDS = (
    *("xM", "xP", "y_o", "y_sd", "y_unc", "site_ids", "covariates", "categories"),
    *("obs_labels", "date_origins", "impute", "groups", "coords"),
)
SCHEMA_FIELDS = (
    *("n_covariate", "covariates", "categories", "drivers", "date_origins", "streams", "y_unc"),
)
STATE_FIELDS = (
    "site_ids",
    "x_mean",
    "x_sd",
    "q",
    "rows",
    "stage",
    "likelihood_weights",
    "structure",
    "conditioned",
)
DRAW_FIELDS = ("index", "shift", "omega", "mean", "slope", "linearised", "structure", "divergence")
INNER_FIELDS = ("axes", "sds", "rest", "coupling")
MARGINAL_FIELDS = ("low", "high", "hidden", "hidden_bias", "output", "output_bias")
POOLED_ERROR_FIELDS = ("size", "step", "scales", "candidates", "shared")
SITE_ERROR_FIELDS = ("size", "mean", "sd", "picks")
INPUT_FIELDS = ("name", "width", "mean", "sd", "is_date")
INFO_FIELDS = (
    *("reason", "converged", "steps", "skipped_steps", "epochs", "devices"),
    *("compile_seconds", "run_seconds", "message", "time_loop"),
)
_POINTS, _SITES, _STEPS = 3, 64, 12
_TOLERANCE = 2e-3  # leaves room for another processor, or another version of an ODE solver


def fields_of(value: object, names: tuple[str, ...]) -> Record:
    return {name: getattr(value, name) for name in names}


def data_record(data: SiteData | None) -> Record | None:
    if data is None:
        return None
    record = fields_of(data, DATA_FIELDS) | {"raster": data.raster and data.raster.to_json()}
    return record | ({} if data.y_sd is None else {"y_unc": None})


def _compact(value: PyTree) -> PyTree:
    """Undo broadcasting, which `SiteData` does again without a copy."""
    if isinstance(value, dict):
        return {name: _compact(a) for name, a in value.items()}
    if type(value) is not np.ndarray or value.ndim != 2:
        return value
    return value[tuple(slice(None if step else 1) for step in value.strides)]


def build_data(record: Record | None) -> SiteData | None:
    if record is None:
        return None
    noise = {name: _compact(record[name]) for name in ("y_sd", "y_unc")}
    raster = Raster.from_json(text) if (text := record.get("raster")) else None
    return SiteData._restore(**{name: record[name] for name in DATA_FIELDS} | noise, raster=raster)


def _domain_record(domain: Domain | None) -> Record | None:
    if domain is None:
        return None
    magnitudes = {name: list(one) for name, one in domain.magnitudes.items()}
    fields = fields_of(domain, ("n_site", "ranges", "steps", "deviations"))
    return fields | {"magnitudes": magnitudes}


def _build_domain(record: Record | None) -> Domain | None:
    if record is None:
        return None
    magnitudes = {name: Magnitude(*numbers) for name, numbers in record["magnitudes"].items()}
    steps = record["steps"] and tuple(record["steps"])
    return Domain(record["n_site"], record["ranges"], magnitudes, steps, record["deviations"])


def errors_record(errors: LearnedErrors) -> Record:
    pooled = errors.pooled
    return fields_of(pooled, POOLED_ERROR_FIELDS) | {
        "marginal": fields_of(pooled.marginal, MARGINAL_FIELDS),
        "donors": fields_of(pooled.donors, SITE_ERROR_FIELDS),
        "sites": fields_of(errors.sites, SITE_ERROR_FIELDS),
        "has_y_unc": errors.has_y_unc,
    }


def build_errors(record: Record) -> LearnedErrors:
    marginal = Marginal(*(record["marginal"][k] for k in MARGINAL_FIELDS))
    donors, sites = (
        SiteErrors(*(record[part][k] for k in SITE_ERROR_FIELDS)) for part in ("donors", "sites")
    )
    arrays = {k: record[k] for k in POOLED_ERROR_FIELDS}
    pooled = PooledErrors(marginal=marginal, donors=donors, **arrays)
    return LearnedErrors(pooled, sites, record["has_y_unc"])


def state_record(prob: HybridProblem) -> Record:
    state = prob.state
    checksums = state.checksums
    if prob.train_data is not None:
        checksums = covariate_checksums(prob.schema, prob.train_data)
    return fields_of(state, STATE_FIELDS) | {
        "schema": fields_of(state.schema, SCHEMA_FIELDS),
        "domain": _domain_record(fitted_domain(prob)),
        "checksums": checksums,
        "scaling": fields_of(state.scaling, ("kind", "loc", "scale", "linear")),
        "spread": state.spread and fields_of(state.spread, ("index", "factor")),
        "draws": state.draws and fields_of(state.draws, DRAW_FIELDS),
        "inner_spread": state.inner_spread and fields_of(state.inner_spread, INNER_FIELDS),
        "model_error": {name: errors_record(one) for name, one in state.model_error.items()},
        "inputs": state.inputs and [fields_of(one, INPUT_FIELDS) for one in state.inputs],
    }


def build_state(record: Record, probe: Record) -> State:
    schema = {name: record["schema"][name] for name in SCHEMA_FIELDS}
    schema |= {k: tuple(schema[k]) for k in ("covariates", "streams") if schema[k] is not None}
    schema["categories"] = {name: tuple(levels) for name, levels in schema["categories"].items()}
    spread = record["spread"]
    inner = record["inner_spread"]
    return State(
        schema=Schema(**schema),
        domain=_build_domain(record["domain"]),
        checksums=record["checksums"],
        scaling=scaling_of(record["scaling"]),
        spread=spread and NetworkSpread(spread["index"], spread["factor"]),
        draws=record["draws"] and PopulationDraws(*(record["draws"][k] for k in DRAW_FIELDS)),
        inner_spread=inner and InnerSpread(*(inner[k] for k in INNER_FIELDS)),
        inputs=record["inputs"]
        and tuple(Input(*(one[k] for k in INPUT_FIELDS)) for one in record["inputs"]),
        model_error={name: build_errors(one) for name, one in record["model_error"].items()},
        made_up_site=without_observations(probe["site"]),
        **{name: record[name] for name in STATE_FIELDS},
    )


def _from_first_levels(slopes: np.ndarray, schema: Record) -> np.ndarray:
    """Slopes in the 0/1 columns of a category, as differences from its first level."""
    slopes = np.array(slopes)
    for name, levels in schema["categories"].items():
        at = [list(schema["covariates"]).index(f"{name}={level}") for level in levels]
        slopes[at] -= slopes[at[0]]
    return slopes


def upgraded(content: Record) -> Record:
    """A file's content, as the present version of the format has it."""
    if content["version"] < 2:
        content["state"] |= {"draws": None, "likelihood_weights": None}
        content["settings"]["likelihood_weight"] = 1.0
        if (approx := content["settings"]["approx"])["type"] == "SiteEffectsApproximation":
            approx |= {"effects": None, "sd_priors": None}
    if content["version"] < 3:
        content["state"]["inputs"] = None
        content["settings"] |= {"networks": {}, "time_varying": [], "g_t": None}
        content["settings"] |= {"network_prior_sd": 1.0, "window": None}
    if content["version"] < 4:
        content["state"]["structure"] = {}
        if draws := content["state"]["draws"]:
            draws |= {"structure": {}, "divergence": None}
        for data in filter(None, (content["train_data"], content["test_data"])):
            data |= {"groups": {}, "coords": {}}
        if (approx := content["settings"]["approx"])["type"] == "SiteEffectsApproximation":
            approx |= {"groups": [], "spatial": None}
    if content["version"] < 5:
        state = content["state"]
        state |= {"domain": None, "checksums": None, "conditioned": None, "inner_spread": None}
        content["settings"]["approx_by_default"] = False
        ranges = state["schema"].get("ranges")
        if ranges is not None and content["train_data"] is None:
            n_site = len(state["site_ids"])
            state["domain"] = {"n_site": n_site, "ranges": ranges, "magnitudes": {}}
            state["domain"] |= {"steps": None, "deviations": None}
        if content["settings"]["approx"]["type"] == "SiteEffectsApproximation":
            state["rows"]["unseen"] = np.zeros_like(state["rows"]["mean"])
        if state["draws"]:
            state["draws"]["slope"] = _from_first_levels(state["draws"]["slope"], state["schema"])
    if "model_error" not in content["state"]:
        content["state"]["model_error"] = {}
        content["settings"] |= {"model_error": "auto", "weight_by_default": False}
    if content["fit"]:
        content["fit"]["info"].setdefault("time_loop", "")
    return content


def _is_random_state(name: str, leaf: object) -> bool:
    """hvi draws dropout's keys itself, so a module's own keys and counters do not matter."""
    return is_key(leaf) or ("rngs" in name and "count" in name)


def _named(tree: PyTree) -> dict[int, tuple[str, Any]]:
    """The arrays worth keeping, with their names, by position among the leaves."""
    named = [(jax.tree_util.keystr(path), leaf) for path, leaf in jax.tree.leaves_with_path(tree)]
    return {k: pair for k, pair in enumerate(named) if not _is_random_state(*pair)}


def network_arrays(built: Assembled) -> Record:
    """A user's network's trained and other arrays, as (name, array) in pytree order."""
    return {
        group: [(name, np.asarray(leaf)) for name, leaf in _named(tree).values()]
        for group, tree in (("weights", built.weights), ("frozen", built.frozen))
    }


def _filled(tree: PyTree, saved: list[Any]) -> Any:
    (leaves, structure), named = jax.tree.flatten(tree), _named(tree)
    if len(named) != len(saved):
        raise ValueError(f"g has {len(named)} arrays, and the saved network has {len(saved)}.")
    for (k, (name, leaf)), (saved_name, array) in zip(named.items(), saved, strict=True):
        if np.shape(leaf) != array.shape:
            raise ValueError(
                f"g{name} has shape {np.shape(leaf)}, and the saved g{saved_name} {array.shape}."
            )
        leaves[k] = array.astype(leaf.dtype) if hasattr(leaf, "dtype") else array.item()
    return jax.tree.unflatten(structure, leaves)


def with_arrays(built: Assembled, saved: Record) -> Assembled:
    """`built` with the saved arrays in its network. They are matched by position."""
    return built._replace(
        weights=_filled(built.weights, saved["weights"]),
        frozen=_filled(built.frozen, saved["frozen"]),
    )


def _probed_site(prob: HybridProblem) -> Site | None:
    if prob.train_data is None:
        return prob.state.made_up_site
    return site_like(prob.prepare(prob.train_data.load(slice(_SITES))))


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


def _of_g_t(prob: HybridProblem, probe: Record) -> Record:
    varying, dtype = prob.model.varying, prob.model.dtype
    assert varying is not None
    xM = probe["inputs"][: prob.schema.n_covariate]
    shape = _STEPS, sum(one.width for one in varying.inputs), xM.shape[1]
    series = np.sin(np.arange(np.prod(shape))).reshape(shape).astype(dtype)
    return {"g_t": jax.jit(varying.drift)(prob.state.q[varying.network.key], series, xM)}


def _arguments(prob: HybridProblem, probe: Record) -> tuple[Zeta, Batch]:
    site = probe["site"]
    observed = {"y": site["y_o"], "unc": site["y_unc"], "mask": site["mask"]}
    batch = Batch(x=site["x"], shared=site["shared"], fixed=prob.built.fixed, **observed)
    return Zeta(probe["zeta_P"], probe["zeta_M"]), batch


def _of_process(prob: HybridProblem, probe: Record) -> Record:
    return {"f": prob.model.evaluate(*_arguments(prob, probe)).result}


def _of_terms(prob: HybridProblem, probe: Record) -> Record:
    """They are taken at the stored result of f, so that its rounding is not magnified."""
    compiled = prob.model.programs.jit(site_terms, Objective(prob.model, host_places()))
    terms = compiled(*host().put((*_arguments(prob, probe), probe["results"]["f"])))
    return {"py": terms.nLy, "penalty": terms.loss_penalty}


_MEASURES = (
    (("g", "weight_penalty"), _of_network),
    (("f",), _of_process),
    (("g_t",), _of_g_t),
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
        "site": _probed_site(prob),
        "results": {},
    }
    for names, measure in _MEASURES:
        # Without data, or where a model refuses the made-up site, the fit is still worth saving.
        with contextlib.suppress(Exception):
            if parts.intersection(names):
                probe["results"] |= jax.tree.map(np.asarray, measure(prob, probe))
    return probe


def agree(now: PyTree, saved: PyTree) -> bool:
    """Whether results match. Outputs that were added since, to a dict or as extra, do not count."""
    if isinstance(saved, list | tuple):
        return isinstance(now, tuple) and all(map(agree, now, saved))
    if isinstance(now, tuple):
        return agree(now[0], saved)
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
