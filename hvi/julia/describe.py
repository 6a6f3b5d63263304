"""From a `HybridProblem` to a record of the exchange format."""

import dataclasses
from typing import Any

import jax
import numpy as np

from hvi._data.schema import Schema
from hvi._data.site_data import SiteData
from hvi._files import PathLike, replacing
from hvi._guide import approximations as ap
from hvi._model.likelihood import NORMAL
from hvi._model.mlp import MLP
from hvi._model.parameters import Parameter
from hvi._problem.problem import HybridProblem
from hvi.julia.exchange import Record, encode, lack, named
from hvi.julia.families import prior_record

APPROXIMATIONS: dict[str, Any] = {
    "mean": ap.MeanHVIApproximation,
    "mean_var_sep": ap.MeanVarSepHVIApproximation,
    "mean_scaling": ap.MeanScalingHVIApproximation,
    "site_effects": ap.SiteEffectsApproximation,
}


def as_problem(given: Any) -> HybridProblem:
    """A problem, or the fitted problem of a fit."""
    prob = given if isinstance(given, HybridProblem) else getattr(given, "probo", None)
    if not isinstance(prob, HybridProblem):
        raise TypeError(f"Give an hvi.HybridProblem or a fit, not {type(given).__name__}.")
    return prob


def _on_host(value: Any) -> Any:
    """Arrays as NumPy's, and dicts of them as named lists."""
    if isinstance(value, dict):
        return named({name: np.asarray(a) for name, a in value.items()})
    return None if value is None else np.asarray(value)


def data_record(data: SiteData | None) -> Record | None:
    """The record of some sites, which are read into memory for it."""
    if data is None:
        return None
    data = data.load() if data.on_disk else data
    arrays = ("xM", "xP", "y_o", "y_sd", "y_unc", "site_ids", "obs_labels")
    return {name: _on_host(getattr(data, name)) for name in arrays} | {
        "covariates": data.covariates,
        "categories": named(data.categories),
        "date_origins": named(data.date_origins),
        "impute": data.impute,
    }


def _schema_record(schema: Schema) -> Record:
    return {name: named(value) for name, value in vars(schema).items()}


def _label(value: Any) -> str:
    return getattr(value, "__name__", type(value).__name__)


def _parameter_record(p: Parameter, start: Any, prior: Any, lacks: list[Record]) -> Record:
    found = {"name": p.name, "start": float(start), "prior": prior_record(prior)}
    if found["prior"] is None:
        lacks.append(lack("priors", f"a {_label(prior)} prior", p.name))
    if p.transform.kind == "custom":
        lacks.append(lack("transforms", _label(p.transform.custom.value), p.name))
        return found
    kind, loc, scale = p.transform.kind, float(p.transform.loc), float(p.transform.scale)
    return found | {"transform": {"kind": kind, "loc": loc, "scale": scale}}


def _network_record(g: Any, lacks: list[Record]) -> list[Record] | None:
    if type(g) is not MLP:
        lacks.append(lack("g", f"a network of type {_label(g)}, not hvi.MLP"))
        return None
    return [
        {"weight": np.asarray(w).T, "bias": _on_host(b), "activation": activation}
        for w, b, activation in zip(g.weights, g.biases, g.activations, strict=True)
    ]


def _approximation_record(prob: HybridProblem) -> Record:
    kinds = {cls: kind for kind, cls in APPROXIMATIONS.items()}
    if type(prob.approx) not in kinds:
        raise TypeError(f"The exchange format has no {_label(prob.approx)}. Use a built-in approx.")
    return {"kind": kinds[type(prob.approx)], **dataclasses.asdict(prob.approx)}


def problem_record(prob: HybridProblem, data: bool = True) -> Record:
    """Everything about `prob` but its functions, which `lacks` lists, apart from `f`."""
    model, state, settings = prob.model, prob.state, prob.settings
    lacks = [
        lack(name, f"the function {_label(settings[name])}")
        for name in ("penalty", "weight_penalty")
        if settings[name] is not None
    ]
    if any(py is not NORMAL for py in model.observations.values()):
        lacks.append(lack("py", f"the likelihood {_label(settings['py'])}"))
    groups = {
        key: [_parameter_record(p, settings[key][p.name], prob.priors[p.name], lacks) for p in ps]
        for key, ps in (("theta_P", model.pars.P), ("theta_M", model.pars.M))
    }
    posterior = {name: np.asarray(a) for name, a in state.q.items()}
    if "slope_M" in posterior:
        posterior["slope_origin"] = model.pars.M.loc
        posterior["slope_unit"] = model.pars.M.scale
    scaling = model.scaling
    return {
        "dtype": model.dtype,
        "stage": state.stage,
        "n_batch": prob.n_batch,
        "batch_size": prob.batch_size,
        **groups,
        "theta_fix": _on_host(prob.theta_fix),
        "pbm_covars": settings["pbm_covars"],
        "cor_blocks": settings["cor_blocks"],
        "network": _network_record(prob.g, lacks),
        "scaling": {"kind": scaling.kind, "loc": scaling.loc, "scale": scaling.scale},
        "standardize": bool(settings["standardize"]),
        "x_mean": _on_host(state.x_mean),
        "x_sd": _on_host(state.x_sd),
        "approximation": _approximation_record(prob),
        "posterior": posterior,
        "rows": {name: np.asarray(a) for name, a in state.rows.items()},
        "spread": state.spread and jax.tree.map(np.asarray, state.spread._asdict()),
        "schema": _schema_record(prob.schema),
        "site_ids": prob.site_ids,
        "train_data": data_record(prob.train_data) if data else None,
        "test_data": data_record(prob.test_data) if data else None,
        "lacks": lacks,
    }


def save_exchange(path: PathLike, prob: Any) -> None:
    """Write a problem, or a fit's problem, in the format that the Julia package HVIBridge reads.

    The file holds the data, priors and every fitted value. Functions, and a network other than
    `hvi.MLP`, are noted by name only; whoever reads the file is asked for them.
    """
    content = encode(problem_record(as_problem(prob)))
    with replacing(path) as partial:
        partial.write_bytes(content)
