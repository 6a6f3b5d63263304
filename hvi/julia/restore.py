"""From a record of the exchange format to a `HybridProblem`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hvi._data.schema import Schema
from hvi._data.site_data import SiteData
from hvi._files import PathLike
from hvi._guide.state import NetworkSpread, State
from hvi._model.mlp import MLP
from hvi._model.network import is_module
from hvi._model.parameters import Parameters
from hvi._model.priors import default_transform
from hvi._model.scaling import Scaling
from hvi._model.transforms import Transform
from hvi._problem.build import parameters_of
from hvi._problem.problem import HybridProblem
from hvi.julia.describe import APPROXIMATIONS
from hvi.julia.exchange import Record, by_name, decode
from hvi.julia.families import build_prior

# These leave the meaning of the fitted values alone. Any other part goes through `replace`.
_NEUTRAL = ("py", "penalty", "weight_penalty", "dtype", "n_batch", "test_data")
_BY_PARAMETER = ("priors", "transforms", "theta_fix")


def require_parts(lacks: list[Record], parts: Mapping[str, Any], source: str) -> None:
    """Raise unless `parts` supplies everything that the record could not hold."""
    lines = []
    for entry in lacks:
        argument, name = entry["argument"], entry.get("parameter")
        if name is None and argument not in parts:
            lines.append(f"{entry['what']}: pass {argument}=...")
        elif name is not None and name not in (parts.get(argument) or {}):
            lines.append(f"{entry['what']} for {name!r}: pass {argument}={{{name!r}: ...}}")
    if lines:
        raise ValueError(
            f"{source} refers to what hvi cannot rebuild from it:\n- " + "\n- ".join(lines)
        )


def _data(record: Record | None) -> SiteData | None:
    if record is None:
        return None
    given: Record = {"xM": None} | {
        k: v if k == "covariates" else by_name(v) for k, v in record.items()
    }
    if given.get("y_sd") is not None:
        given.pop("y_unc", None)
    return SiteData(**given)


def _schema(record: Record | None) -> Schema | None:
    if record is None:
        return None
    names: Record = {
        k: tuple(record[k]) if record.get(k) else None for k in ("covariates", "streams")
    }
    return Schema(
        n_covariate=record["n_covariate"],
        categories={name: tuple(ks) for name, ks in by_name(record["categories"]).items()},
        **names,
        **{k: by_name(record[k]) for k in ("drivers", "date_origins", "y_unc")},
    )


def build_network(layers: list[Record]) -> MLP:
    """The dense network of a record."""
    return MLP(
        tuple(layer["weight"].T for layer in layers),
        tuple(layer.get("bias") for layer in layers),
        tuple(layer["activation"] for layer in layers),
    )


def posterior_values(record: Record, pars: Parameters) -> dict[str, np.ndarray]:
    """The shared values, with the variances' slope made relative to the priors of `pars`."""
    q = dict(record["posterior"])
    if "slope_M" in q:
        origin, unit = q.pop("slope_origin"), q.pop("slope_unit")
        loc, scale = pars.M.loc, pars.M.scale
        q["log_var_M"] = q["log_var_M"] + q["slope_M"] * ((loc - origin) / unit)
        q["slope_M"] = q["slope_M"] * (scale / unit)
    return q


def _settings(record: Record) -> dict[str, Any]:
    estimated = record["theta_P"] + record["theta_M"]
    approx = dict(record["approximation"])
    blocks = record.get("cor_blocks")
    return {
        **{k: {p["name"]: p["start"] for p in record[k]} for k in ("theta_P", "theta_M")},
        "theta_fix": {
            k: a if a.ndim else a.item() for k, a in by_name(record["theta_fix"]).items()
        },
        "priors": {p["name"]: build_prior(p["prior"]) for p in estimated if p.get("prior")},
        "transforms": {
            p["name"]: Transform(**p["transform"]) for p in estimated if p.get("transform")
        },
        "g": record.get("network") and build_network(record["network"]),
        "approx": APPROXIMATIONS[approx.pop("kind")](**approx),
        "cor_blocks": blocks and [tuple(block) for block in blocks],
        "n_batch": record.get("n_batch"),
        **{k: record[k] for k in ("pbm_covars", "standardize", "dtype")},
        **{k: _data(record.get(k)) for k in ("train_data", "test_data")},
    }


def _state(record: Record, pars: Parameters, stage: str) -> State:
    scaling, spread = record["scaling"], record.get("spread")
    return State(
        schema=_schema(record.get("schema")),
        site_ids=record.get("site_ids"),
        x_mean=record.get("x_mean"),
        x_sd=record.get("x_sd"),
        scaling=Scaling(scaling["kind"], tuple(scaling["loc"]), tuple(scaling["scale"])),
        q=posterior_values(record, pars),
        rows=record["rows"],
        spread=NetworkSpread(**spread) if spread else None,
        stage=stage,
    )


def build_problem(record: Record, source: str, f: Any, parts: Mapping[str, Any]) -> HybridProblem:
    """The problem of a record, completed or changed by `parts`."""
    require_parts(record["lacks"], parts, source)
    settings, later, stage = _settings(record), dict(parts), record["stage"]
    stored = settings["transforms"]
    for name in _BY_PARAMETER:
        settings[name] = {**settings[name], **(later.pop(name, None) or {})}
    settings |= {name: later.pop(name) for name in _NEUTRAL if name in later}
    if settings["g"] is None:
        settings["g"] = later.pop("g")
        if not is_module(settings["g"]) and stage != "start":
            stage = "restart"  # a factory cannot know the fitted weights
    if settings["transforms"] | stored != settings["transforms"]:
        later["transforms"] = settings["transforms"]
        settings["transforms"] = settings["transforms"] | stored
    state = _state(record, parameters_of(settings), stage)
    settings["transforms"] = {
        name: transform
        for name, transform in settings["transforms"].items()
        if name not in stored or transform != default_transform(name, settings["priors"][name])
    } or None
    prob = HybridProblem(f=f, scaling=record["scaling"]["kind"], state=state, **settings)
    return prob.replace(**later) if later else prob


def load_exchange(path: PathLike, *, f: Any, **parts: Any) -> HybridProblem:
    """Read a problem that `save_exchange`, or HVIBridge in Julia, wrote.

    Args:
        path: The file.
        f: The process model, as for `HybridProblem`.
        parts: Other arguments of `HybridProblem`. They supply what the file could not hold, or
            take the place of what it does. `priors`, `transforms` and `theta_fix` need only
            the names concerned.
    """
    source = repr(str(path))
    record = decode(Path(path).read_bytes(), source)
    try:
        return build_problem(record, source, f, parts)
    except KeyError as error:
        raise ValueError(f"{source} has no entry {error}. Write it from a problem.") from error
