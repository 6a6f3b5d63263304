"""Between problems and the records of the exchange format, in both directions."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import transforms as nt

from hvi._data.schema import Schema
from hvi._data.site_data import SiteData
from hvi._errors import listing, warn
from hvi._files import PathLike, replacing
from hvi._guide import approximations as ap
from hvi._guide.state import NetworkSpread, PopulationDraws, State
from hvi._jax.settings import own_settings
from hvi._model.adaptive import AdaptiveRegression, Features
from hvi._model.coordinate import Coordinate
from hvi._model.joint import Joint
from hvi._model.likelihood import NORMAL
from hvi._model.network import MLP, scaling_of
from hvi._model.parameters import Layout, Parameters
from hvi._model.priors import default_transform, entry_priors, normal_form
from hvi._model.splitting import is_module
from hvi._model.transforms import Transform
from hvi._population.covariance import sd_priors_by_label
from hvi._predict.draws import with_draws
from hvi._problem.alone import require_site_parameters
from hvi._problem.build import parameters_of
from hvi._problem.defaults import settled_if_unsolved
from hvi._problem.problem import HybridProblem, ProcessModel
from hvi._problem.results import Fit
from hvi._problem.weights import is_weighted
from hvi._storage.earlier_priors import with_half_cauchy_sds
from hvi._types import Array, Arrays, DefaultText, PyTree
from hvi.julia.exchange import Entry, Record, by_name, decode, encode, lack, named

LOC_SCALE = ("Cauchy", "Gumbel", "Laplace", "Logistic", "LogNormal", "Normal")
_PLAIN = {
    **dict.fromkeys(LOC_SCALE, ("loc", "scale")),
    **dict.fromkeys(("Gamma", "InverseGamma"), ("concentration", "rate")),
    **dict.fromkeys(("HalfCauchy", "HalfNormal"), ("scale",)),
    "Beta": ("concentration1", "concentration0"),
    "Exponential": ("rate",),
    "StudentT": ("df", "loc", "scale"),
    "Uniform": ("low", "high"),
    "Weibull": ("scale", "concentration"),
}
_TRUNCATED = (
    dist.LeftTruncatedDistribution,
    dist.RightTruncatedDistribution,
    dist.TwoSidedTruncatedDistribution,
)
_DRAWS = "index", "shift", "omega", "mean", "slope", "linearised"
_APPROXIMATIONS: dict[str, Any] = {
    "mean": ap.MeanHVIApproximation,
    "mean_var_sep": ap.MeanVarSepHVIApproximation,
    "mean_scaling": ap.MeanScalingHVIApproximation,
    "site_effects": ap.SiteEffectsApproximation,
}
_SHARED_EFFECTS: dict[str, Any] = {"groups": (), "spatial": None}  # with the values for none
# These leave the meaning of the fitted values alone. Any other part goes through `replace`.
_NEUTRAL = ("py", "penalty", "weight_penalty", "dtype", "n_batch", "test_data")
_BY_PARAMETER = ("priors", "transforms", "theta_fix")


def prior_record(prior: dist.Distribution) -> Record | None:
    """The family and parameters of a NumPyro prior, or None for another family."""
    family = type(prior).__name__
    if family in _PLAIN and type(prior) is getattr(dist, family):
        return {"family": family} | {k: float(getattr(prior, k)) for k in _PLAIN[family]}
    if type(prior) in _TRUNCATED and type(prior.base_dist) in (dist.Normal, dist.Cauchy):
        return {
            "family": "Truncated" + type(prior.base_dist).__name__,
            "loc": float(prior.base_dist.loc),
            "scale": float(prior.base_dist.scale),
            "low": float(getattr(prior, "low", -math.inf)),
            "high": float(getattr(prior, "high", math.inf)),
        }
    normal = normal_form("a parameter", prior)
    if normal is not None and normal[0] == Transform("logistic"):
        return {"family": "LogitNormal", "loc": normal[1], "scale": normal[2]}
    return None


def build_prior(record: Record) -> dist.Distribution:
    """The reverse of `prior_record`."""
    family = record["family"]
    values: dict[str, Any] = {k: np.float64(v) for k, v in record.items() if k != "family"}
    if family == "LogitNormal":
        return dist.TransformedDistribution(dist.Normal(**values), nt.SigmoidTransform())
    if family in ("TruncatedNormal", "TruncatedCauchy"):
        values = {name: value for name, value in values.items() if np.isfinite(value)}
    elif family not in _PLAIN:
        raise ValueError(f"The prior family {family!r} is unknown. Update hvi.")
    return getattr(dist, family)(**values, validate_args=False)


def as_problem(prob: Fit | HybridProblem) -> HybridProblem:
    """A problem, or the fitted problem of a fit or of a callback's `FitState`, for Julia."""
    probo = getattr(prob, "probo", prob)
    if not isinstance(probo, HybridProblem):
        raise TypeError(f"Give an hvi.HybridProblem or a fit, not {type(prob).__name__}.")
    return settled_if_unsolved(probo, site_effects=False)


def _on_host(value: Array | Arrays | None) -> Entry:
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


def _label(value: object) -> str:
    return getattr(value, "__name__", type(value).__name__)


def _parameter_record(
    p: Coordinate, start: float, prior: dist.Distribution | None, lacks: list[Record]
) -> Record:
    record = {"name": p.name, "start": float(start), "prior": prior and prior_record(prior)}
    if record["prior"] is None:
        lacks.append(lack("priors", f"a {_label(prior) if prior else 'joint'} prior", p.name))
    if p.transform.kind == "custom":
        lacks.append(lack("transforms", _label(p.transform.custom.value), p.name))
        return record
    kind, loc, scale = p.transform.kind, float(p.transform.loc), float(p.transform.scale)
    return record | {"transform": {"kind": kind, "loc": loc, "scale": scale}}


def _parameter_records(
    layout: Layout, starts: Mapping[str, Entry], priors: Mapping[str, Entry], lacks: list[Record]
) -> list[Record]:
    """One for each coordinate. Those of an array whose entries are tied are unconstrained."""
    records = []
    for p in layout.parameters:
        if isinstance(p, Joint):
            start, own = np.array(p.unconstrain(starts[p.name])), None
        else:
            start, own = np.ravel(starts[p.name]), entry_priors(priors[p.name], p.shape)
        for k, one in enumerate(p.coordinates):
            records.append(_parameter_record(one, start[k], own and own[k], lacks))
    return records


def _labels(layout: Layout, names: Iterable[str]) -> list[str]:
    return [layout.labels[k] for k in layout.positions(names, "The problem")]


def _network_record(g: PyTree, lacks: list[Record]) -> list[Record] | None:
    if type(g) is AdaptiveRegression:
        warn(
            "Julia has no layers for hvi's default g, so it gets an MLP with the same values. "
            "Beyond the fitted covariates it does not level off, and some of its weights are "
            "large. To train on in Julia, fit with an hvi.MLP as g."
        )
        g = g.as_mlp()
    if type(g) is not MLP:
        lacks.append(lack("g", f"a network of type {_label(g)}, not hvi.MLP"))
        return None
    return [
        {"weight": np.asarray(w).T, "bias": _on_host(b), "activation": activation}
        for w, b, activation in zip(g.weights, g.biases, g.activations, strict=True)
    ]


def _regression_record(g: PyTree) -> Record | None:
    """The default g itself, whose weights `spread` and `draws` are about."""
    if type(g) is not AdaptiveRegression:
        return None
    return jax.tree.map(np.asarray, {"weights": g.weights, **g.features._asdict()})


def _sd_prior_records(prob: HybridProblem, lacks: list[Record]) -> list[Record] | None:
    """None without site effects."""
    if not isinstance(prob.approx, ap.SiteEffectsApproximation):
        return None
    priors = sd_priors_by_label(prob.model.pars.M, prob.approx.sd_priors or {})
    records = [{"name": name, "prior": prior_record(prior)} for name, prior in priors.items()]
    if all(record["prior"] for record in records):
        return records
    lacks.append(lack("approx", "priors of Omega's sds"))
    return []


def _approximation_record(prob: HybridProblem) -> Record:
    kinds = {cls: kind for kind, cls in _APPROXIMATIONS.items()}
    if type(prob.approx) not in kinds:
        raise TypeError(f"The exchange format has no {_label(prob.approx)}. Use a built-in approx.")
    record = {"kind": kinds[type(prob.approx)], **vars(prob.approx)}
    for name in _SHARED_EFFECTS:
        record.pop(name, None)
    record.pop("sd_priors", None)
    if record.get("effects"):
        record["effects"] = _labels(prob.model.pars.M, record["effects"])
    if record.get("blocks"):
        record["blocks"] = [_labels(prob.model.pars.M, block) for block in record["blocks"]]
    return record


def _shared_effects(prob: HybridProblem) -> Record:
    """The entries of `_SHARED_EFFECTS` that the approximation uses."""
    return {k: none for k, none in _SHARED_EFFECTS.items() if getattr(prob.approx, k, None)}


def _left_out(prob: HybridProblem) -> list[str]:
    """What the format has no place for, each with what changes without it."""
    arrays, settings = prob.model.pars.both.arrays, prob.settings
    weight = prob.likelihood_weight
    tied = [p.name for p in prob.model.pars.both.parameters if isinstance(p, Joint)]
    texts = {
        f"the shapes of {listing(dict(arrays))}. Each entry becomes a parameter, named as in "
        "k[0], and f must take them so": arrays,
        f"the joint priors and transforms of {listing(tied)}. Their values are unconstrained, "
        "and f must transform them": tied,
        "the effects of groups= and spatial=. Without them, sites lose what they share with "
        "their group or neighbours, and new sites spread less": _shared_effects(prob),
        f"the networks {listing(prob.model.networks)} inside the process model. f must compute "
        "what they gave": prob.model.networks,
        "the variation in time of time_varying=. Without it, each parameter keeps its site's "
        "level": prob.model.varying,
        "window=. Without it, a further fit runs whole series": settings["window"],
        "the likelihood weights that the fit derived. Without them, a further fit counts each "
        "observation in full": isinstance(weight, DefaultText) and is_weighted(prob.built, weight),
        "the model's own error. Without it, replicates have only the likelihood's noise": (
            prob.state.model_error
        ),
    }
    return [text for text, used in texts.items() if used]


def _shared_values(prob: HybridProblem) -> Record:
    """`posterior` and `draws`, without those of inner networks and shared effects."""
    model, state, approx = prob.model, prob.state, prob.approx
    draws = state.draws and {name: getattr(state.draws, name) for name in _DRAWS}
    if shared := _shared_effects(prob):
        approx, draws = dataclasses.replace(approx, **shared), None
    known = {slot.name for latent in approx.latents(model.pars) for slot in latent.slots()}
    posterior = {name: np.asarray(a) for name, a in state.q.items() if name in known}
    if "slope_M" in posterior:
        posterior |= {"slope_origin": model.pars.M.loc, "slope_unit": model.pars.M.scale}
    return {"posterior": posterior, "draws": draws}


def problem_record(prob: HybridProblem, data: bool = True) -> Record:
    """`prob` without `f`, its other functions, which `lacks` lists, and what is `left_out`."""
    require_site_parameters(prob, "The exchange with Julia")
    model, state, settings = prob.model, prob.state, prob.settings
    lacks = [
        lack(name, f"the function {_label(settings[name])}")
        for name in ("penalty", "weight_penalty")
        if settings[name] is not None
    ]
    if any(py is not NORMAL for py in model.observations.values()):
        lacks.append(lack("py", f"the likelihood {_label(settings['py'])}"))
    by_default = isinstance(prob.likelihood_weight, DefaultText)
    if prob.likelihood_weight != 1 and not by_default:
        lacks.append(lack("likelihood_weight", f"the likelihood weight {prob.likelihood_weight!r}"))
    groups = {
        key: _parameter_records(layout, settings[key], prob.priors, lacks)
        for key, layout in (("theta_P", model.pars.P), ("theta_M", model.pars.M))
    }
    blocks = settings["cor_blocks"]
    return {
        "dtype": model.dtype,
        "stage": state.stage,
        "n_batch": prob.n_batch,
        "batch_size": prob.batch_size,
        **groups,
        "theta_fix": _on_host(prob.theta_fix),
        "pbm_covars": _labels(model.pars.P, settings["pbm_covars"]),
        "cor_blocks": blocks and [_labels(model.pars.both, block) for block in blocks],
        "network": _network_record(prob.g, lacks),
        "regression": _regression_record(prob.g),
        "scaling": vars(model.scaling) | {"linear": model.scaling.linear or None},
        "standardize": bool(settings["standardize"]),
        "x_mean": _on_host(state.x_mean),
        "x_sd": _on_host(state.x_sd),
        "approximation": _approximation_record(prob),
        "sd_priors": _sd_prior_records(prob, lacks),
        **_shared_values(prob),
        "rows": {name: np.asarray(a) for name, a in state.rows.items()},
        "spread": state.spread and jax.tree.map(np.asarray, state.spread._asdict()),
        "likelihood_weights": None if by_default else state.likelihood_weights,
        "schema": {name: named(value) for name, value in vars(prob.schema).items()},
        "site_ids": prob.site_ids,
        "train_data": data_record(prob.train_data) if data else None,
        "test_data": data_record(prob.test_data) if data else None,
        "lacks": lacks,
        "left_out": _left_out(prob),
    }


def _warn_of_left_out(record: Record, path: PathLike) -> None:
    for what in record.get("left_out", ()):
        warn(f"{str(path)!r} leaves out {what}. hvi.save keeps everything.")


@own_settings()
def save_exchange(path: PathLike, prob: Fit | HybridProblem) -> None:
    """Write a problem in the format that the Julia package HVIBridge reads.

    The file holds the data, priors and every fitted value. Functions, and a network other than
    `hvi.MLP`, are noted by name only; whoever reads the file is asked for them. A warning says
    what the format has no place for, such as groups and networks inside the process model.

    Args:
        path: The file.
        prob: The problem, or a fit.
    """
    record = problem_record(as_problem(prob))
    _warn_of_left_out(record, path)
    content = encode(record)
    with replacing(path) as partial:
        partial.write_bytes(content)


def _require_parts(lacks: list[Record], parts: Mapping[str, Any], source: str) -> None:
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


def _data(record: Record | SiteData | None) -> SiteData | None:
    if not isinstance(record, dict):
        return record
    fields = {k: v if k == "covariates" else by_name(v) for k, v in record.items()}
    if fields.get("y_sd") is not None:
        fields.pop("y_unc", None)
    return SiteData(fields.pop("xM", None), **fields)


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


def _g(record: Record) -> PyTree:
    own = record.get("regression")
    if own and record["approximation"]["kind"] == "site_effects":
        return AdaptiveRegression(own["weights"], Features(*(own[k] for k in Features._fields)))
    return record.get("network") and build_network(record["network"])


def _approximation(record: Record) -> ap.Approximation:
    arguments = dict(record["approximation"])
    kind = arguments.pop("kind")
    if kind == "site_effects" and record.get("sd_priors"):
        arguments["sd_priors"] = {p["name"]: build_prior(p["prior"]) for p in record["sd_priors"]}
    return _APPROXIMATIONS[kind](**arguments)


def _settings(record: Record) -> dict[str, Any]:
    estimated = record["theta_P"] + record["theta_M"]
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
        "g": _g(record),
        "approx": _approximation(record),
        "cor_blocks": blocks and [tuple(block) for block in blocks],
        "n_batch": record.get("n_batch"),
        "likelihood_weight": 1.0,
        **{k: record[k] for k in ("pbm_covars", "standardize", "dtype")},
        **{k: _data(record.get(k)) for k in ("train_data", "test_data")},
    }


def _state(record: Record, pars: Parameters, stage: str) -> State:
    spread = record.get("spread")
    return State(
        schema=_schema(record.get("schema")),
        site_ids=record.get("site_ids"),
        x_mean=record.get("x_mean"),
        x_sd=record.get("x_sd"),
        scaling=scaling_of(record["scaling"]),
        q=posterior_values(record, pars),
        rows=record["rows"],
        spread=NetworkSpread(**spread) if spread else None,
        stage=stage,
        draws=PopulationDraws(**record["draws"]) if record.get("draws") else None,
        likelihood_weights=record.get("likelihood_weights"),
    )


def build_problem(
    record: Record,
    source: str,
    f: ProcessModel,
    parts: Mapping[str, Any],
    convert: Callable[[HybridProblem], HybridProblem] | None = None,
) -> HybridProblem:
    """The problem of a record, completed or changed by `parts`.

    `convert` gets the problem once it is complete, and before the parts that change it.
    """
    _require_parts(record["lacks"], parts, source)
    settings, later, stage = _settings(record), dict(parts), record["stage"]
    stored = settings["transforms"]
    for name in _BY_PARAMETER:
        settings[name] = {**settings[name], **(later.pop(name, None) or {})}
    settings |= {name: later.pop(name) for name in _NEUTRAL if name in later}
    lacking = {entry["argument"] for entry in record["lacks"]} & {"approx", "likelihood_weight"}
    settings |= {name: later.pop(name) for name in lacking}
    if settings["g"] is None:
        settings["g"] = later.pop("g")
        if not is_module(settings["g"]) and stage != "start":
            stage = "restart"  # a factory cannot know the fitted weights
    if settings["transforms"] | stored != settings["transforms"]:
        later["transforms"] = settings["transforms"]
        settings["transforms"] = settings["transforms"] | stored
    pars = parameters_of(settings)
    if "sd_priors" not in record:
        settings["approx"] = with_half_cauchy_sds(settings["approx"], pars.M)
    state = _state(record, pars, stage)
    settings["transforms"] = {
        name: transform
        for name, transform in settings["transforms"].items()
        if name not in stored or transform != default_transform(name, settings["priors"][name])
    } or None
    prob = HybridProblem(f=f, scaling=record["scaling"]["kind"], state=state, **settings)
    if convert is not None:
        prob = convert(prob)
    return prob.replace(**later) if later else prob


@own_settings()
def load_exchange(path: PathLike, *, f: ProcessModel, **parts: object) -> HybridProblem:
    """Read a problem that `save_exchange`, or HVIBridge in Julia, wrote.

    Args:
        path: The file.
        f: The process model, as for `HybridProblem`.
        parts: Other arguments of `HybridProblem`. They supply what the file could not hold, or
            take the place of what it does. `priors`, `transforms` and `theta_fix` need only
            the names concerned.

    Returns:
        The problem, with the file's data and fitted values.
    """
    source = repr(str(path))
    record = decode(Path(path).read_bytes(), source)
    _warn_of_left_out(record, path)
    try:
        return with_draws(build_problem(record, source, f, parts))
    except KeyError as error:
        raise ValueError(f"{source} has no entry {error}. Write it from a problem.") from error
