"""`save` and `load`: all of a fit or problem but the user's code, which is joined to it again."""

import dataclasses
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hvi._errors import listing
from hvi._files import PathLike
from hvi._guide.state import State
from hvi._jax.random import seed_of
from hvi._jax.settings import own_settings
from hvi._model.adaptive import AdaptiveRegression
from hvi._model.entries import Parameter
from hvi._model.network import MLP
from hvi._model.splitting import split_network
from hvi._predict.draws import with_draws
from hvi._problem.build import parameters_of, require_dtype
from hvi._problem.problem import HybridProblem, ProcessModel, precision_of
from hvi._problem.replace import PARTS
from hvi._problem.results import Fit, FitInfo
from hvi._problem.user_code import use_present_code
from hvi._problem.weights import AUTO
from hvi._storage.archive import intact, read_archive, write_archive
from hvi._storage.catalogue import SUPPLIED, build, is_supplied, record_of
from hvi._storage.earlier_priors import with_half_cauchy_sds
from hvi._storage.records import (
    INFO_FIELDS,
    Record,
    build_data,
    build_state,
    data_record,
    differing,
    fields_of,
    network_arrays,
    state_record,
    take_probe,
    upgraded,
    with_arrays,
)
from hvi._storage.shapes import require_shapes
from hvi._types import DefaultText, PyTree

_AS_SAVED = (
    *("theta_P", "theta_M", "theta_fix", "n_batch", "scaling", "pbm_covars", "standardize"),
    *("dtype", "likelihood_weight", "model_error", "time_varying", "network_prior_sd", "window"),
)


def parameter_record(p: Parameter) -> Record:
    """What the fitted values of a parameter are relative to. An array has lists, by coordinate."""
    each = {
        "transform": [record_of(one.transform) for one in p.coordinates],
        "loc": [one.loc for one in p.coordinates],
        "scale": [one.scale for one in p.coordinates],
    }
    values = p.on_host([one.loc + one.scale * np.array([-1.0, 0.0, 1.0]) for one in p.coordinates])
    own = each | {"correlation": p.correlation} if p.shape else {k: a[0] for k, a in each.items()}
    return own | {"values": values.tolist()}


def _same_parameter(now: Record, was: Record) -> bool:
    """Whether two records agree, up to the error of a quadrature."""
    scale, span = np.array(was["scale"]), np.ptp(was["values"], axis=0)
    units: Record = {"loc": scale, "scale": scale, "values": span, "correlation": 1.0}
    return np.shape(now["loc"]) == scale.shape and all(
        np.allclose(now[k], was[k], 1e-6, 1e-3 * unit) for k, unit in units.items() if k in was
    )


def _starts(starts: Mapping[str, ArrayLike]) -> Record:
    arrays = {name: np.asarray(start, np.float64) for name, start in starts.items()}
    return {name: a if a.ndim else float(a) for name, a in arrays.items()}


def _by_parameter(prob: HybridProblem, by_name: Mapping[str, object] | None) -> Record | None:
    """Priors or transforms. An unlisted one of a parameter that is not estimated is left out."""
    if by_name is None:
        return None
    estimated = (*prob.model.pars.both.names, *prob.model.pars.both.entries)
    records = {name: record_of(value) for name, value in by_name.items()}
    return {k: record for k, record in records.items() if k in estimated or not is_supplied(record)}


def _network_record(prob: HybridProblem) -> Record:
    """The current network, and for a built-in one also the one that a new fit starts from."""
    g, start = prob.g, prob.settings["g"]
    if type(g) not in (MLP, AdaptiveRegression):
        return {"module": SUPPLIED, **network_arrays(prob.built)}
    if start is not None:
        n_in = prob.schema.n_covariate + len(prob.model.pars.pbm_covars)
        sizes = n_in, sum(latent.n_output for latent in prob.model.guide.latents)
        network, *arrays = split_network(start, prob.init_key, *sizes, prob.model.dtype)
        start = network.module(*arrays)
    return {"module": record_of(g), "start": record_of(start)}


def _settings_record(prob: HybridProblem) -> Record:
    s, weight = prob.settings, prob.likelihood_weight
    by_stream = isinstance(s["py"], Mapping)
    return {
        "theta_P": _starts(s["theta_P"]),
        "theta_M": _starts(s["theta_M"]),
        "theta_fix": {
            name: value if isinstance(value, int | float) else np.asarray(value)
            for name, value in s["theta_fix"].items()
        },
        "n_batch": None if s["n_batch"] is None else int(s["n_batch"]),
        "init_key": seed_of(s["init_key"]).tolist(),
        "scaling": s["scaling"],
        "cor_blocks": None if s["cor_blocks"] is None else list(s["cor_blocks"]),
        "pbm_covars": s["pbm_covars"],
        "standardize": bool(s["standardize"]),
        "dtype": s["dtype"],
        "likelihood_weight": weight if isinstance(weight, str) else float(weight),
        "weight_by_default": isinstance(weight, DefaultText),
        "model_error": s["model_error"],
        "networks": {name: record_of(module) for name, module in s["networks"].items()},
        "time_varying": s["time_varying"],
        "g_t": None if s["g_t"] is None else SUPPLIED,
        "network_prior_sd": float(s["network_prior_sd"]),
        "window": None if s["window"] is None else int(s["window"]),
        "priors": _by_parameter(prob, s["priors"]),
        "transforms": _by_parameter(prob, s["transforms"]),
        "approx": record_of(prob.approx),
        "approx_by_default": s["approx"] is None,
        "py": None if by_stream else record_of(s["py"]),
        "py_by_stream": {k: record_of(py) for k, py in s["py"].items()} if by_stream else None,
        "penalty": None if s["penalty"] is None else SUPPLIED,
        "weight_penalty": None if s["weight_penalty"] is None else SUPPLIED,
    }


@own_settings()
def save(path: PathLike, fit_or_problem: Fit | HybridProblem, data: bool = True) -> None:
    """Write a fit or a problem to one file, for `hvi.load`.

    The file holds numbers and names, and no code. It appears only once it is complete, so a
    crash leaves an earlier file of that name as it was.

    Args:
        path: The file, by convention ending in .hvi.
        fit_or_problem: The result of `solve`, or a `HybridProblem`.
        data: Include the training and test data. Data on disk are copied block by block. Without
            them the file holds no observation, and still predicts any sites that it is given.
    """
    fit = fit_or_problem if isinstance(fit_or_problem, Fit) else None
    prob = fit_or_problem if fit is None else fit.probo
    if not isinstance(prob, HybridProblem):
        raise TypeError(
            f"save takes a path and then a Fit or a HybridProblem, got {type(prob).__name__}. "
            "For draws, use hvi.to_netcdf."
        )
    if not isinstance(data, bool | np.bool_):
        raise TypeError(
            f"data must be True or False, got {type(data).__name__}. To save other data, first "
            "attach them with prob.replace(train_data=...)."
        )
    use_present_code(prob.built)
    settings, network, pars = _settings_record(prob), _network_record(prob), prob.model.pars
    likelihoods = (settings["py_by_stream"] or {"": settings["py"]}).values()
    code = {"f", "g"} | {name for name in ("penalty", "weight_penalty", "g_t") if settings[name]}
    code |= {"py"} if any(map(is_supplied, likelihoods)) else set()
    with precision_of(prob):
        probe = take_probe(prob, code)
    content = {
        "written_with": {name: sys.modules[name].__version__ for name in ("hvi", "jax", "numpyro")},
        "fit": fit and {"losses": fit.losses, "info": fields_of(fit.info, INFO_FIELDS)},
        "settings": settings,
        "parameters": {p.name: parameter_record(p) for p in pars.both.parameters},
        "network": network,
        "state": state_record(prob),
        "train_data": data_record(prob.train_data if data else None),
        "test_data": data_record(prob.test_data if data else None),
        "probe": probe,
    }
    write_archive(Path(path).expanduser(), content)


class _Joiner:
    """Takes each object from the file, or from the caller where the file could not hold it.

    Attributes:
        missing: What neither has.
        unused: What the caller gave although the saved problem had something else.
    """

    def __init__(self) -> None:
        self.missing: list[str] = []
        self.unused: list[str] = []

    def one(self, title: str, record: PyTree, supplied: object) -> Any:
        if is_supplied(record):
            self.missing += [title] if supplied is None else []
            return supplied
        saved = build(record)
        if title.startswith(("prior", "transform")):  # these are compared by their numbers later
            return saved if supplied is None else supplied
        self.unused += [title] if supplied is not None and supplied != saved else []
        return saved

    def several(self, title: str, records: Record | None, supplied: PyTree) -> Record | None:
        if records is None:
            return dict(supplied) if supplied else None
        each = supplied if isinstance(supplied, Mapping) else dict.fromkeys(records, supplied)
        return {k: self.one(f"{title}[{k!r}]", one, each.get(k)) for k, one in records.items()}


def _settings(content: Record, parts: Record, joiner: _Joiner) -> Record:
    """The arguments of `HybridProblem`, apart from `f`."""
    saved, module = content["settings"], content["network"]["module"]
    s = {name: saved[name] for name in _AS_SAVED}
    if saved["weight_by_default"]:
        s["likelihood_weight"] = AUTO
    s["init_key"] = np.array(saved["init_key"], np.uint32)
    s["cor_blocks"] = saved["cor_blocks"] and [tuple(block) for block in saved["cor_blocks"]]
    s["g"] = joiner.one("g", module, parts.get("g") if is_supplied(module) else None)
    if saved["py_by_stream"] is None:
        s["py"] = joiner.one("py", saved["py"], parts.get("py"))
    else:
        s["py"] = joiner.several("py", saved["py_by_stream"], parts.get("py"))
    given = {
        k: m for k, m in parts.get("networks", {}).items() if is_supplied(saved["networks"].get(k))
    }
    s["networks"] = joiner.several("networks", saved["networks"], given)
    for name in ("approx", "penalty", "weight_penalty", "g_t"):
        s[name] = joiner.one(name, saved[name], parts.get(name))
    for name in ("priors", "transforms"):
        s[name] = joiner.several(name, saved[name], parts.get(name))
    return s | {name: build_data(content[name]) for name in ("train_data", "test_data")}


def _pin_transforms(s: Record, saved: Record, named: set[str]) -> list[str]:
    """Keep each parameter's saved transform, and name the `named` ones that have changed."""
    for p in parameters_of(s).both.parameters:
        records = saved[p.name]["transform"]
        for one, was in zip(p.coordinates, records if p.shape else [records], strict=False):
            if not is_supplied(was) and record_of(one.transform) != was:
                s["transforms"] = (s["transforms"] or {}) | {one.name: build(was)}
    return [
        f"the prior or transform of {p.name}"
        for p in (parameters_of(s).both.parameters if named else ())
        if named & {p.name, *p.entries} and not _same_parameter(parameter_record(p), saved[p.name])
    ]


def _joined(s: Record, state: State, network: Record, g: PyTree) -> HybridProblem:
    """The problem with the saved network in it, and with the network that it started from."""
    prob = HybridProblem(**s, state=state)
    if is_supplied(network["module"]):
        built = with_arrays(prob.built, network)
    elif g is None:
        g, built = build(network["start"]), prob.built
    else:
        users = HybridProblem(**s | {"g": g}, state=state)
        built = with_arrays(users.built, network_arrays(prob.built))
    prob.__setstate__((dict(prob.settings, g=g), built))
    return prob


@own_settings()
def load(path: PathLike, *, f: ProcessModel, check: bool = True, **parts: Any) -> Any:
    """Read what `hvi.save` wrote: a `Fit` if a fit was saved, and else a `HybridProblem`.

    Nothing in the file is imported or executed. Its numbers come to the host, and can then be
    used on any device.

    Args:
        path: The file.
        f: The process model.
        check: Refuse code whose results differ from those that the file recorded. Pass False
            to load with code that was changed on purpose. Shapes are checked either way.
        parts: The rest of the user's code, if the problem had any; a missing one is an error.
            `g` is a network other than `hvi.MLP`, as a module with any weights or as a factory.
            `py`, `penalty`, `weight_penalty` and `approx` are as in `HybridProblem`. `priors`
            and `transforms` are dicts of those that the format has no record for. `networks` and
            `g_t` are given as `g` is.

    Returns:
        The `Fit` or the `HybridProblem`.
    """
    if unknown := [name for name in parts if name not in PARTS]:
        raise TypeError(
            f"load has no part {listing(unknown)}; it takes {listing(PARTS)}. Change anything "
            "else afterwards, with prob.replace."
        )
    parts = {name: part for name, part in parts.items() if part is not None}
    for name in ("priors", "transforms", "networks"):
        if not isinstance(parts.get(name, {}), Mapping):
            raise TypeError(f"{name} must be a dict by parameter name, got {parts[name]!r}.")
    content, joiner, title = read_archive(Path(path).expanduser()), _Joiner(), repr(str(path))
    with intact(path):
        s: Record = _settings(content := upgraded(content), parts, joiner) | {"f": f}
        state = build_state(content["state"], content["probe"])
        state = dataclasses.replace(state, approx=s["approx"])
        if content["settings"]["approx_by_default"]:  # so the next fit settles it again
            s["approx"] = None
        network, probe, fit = content["network"], content["probe"], content["fit"]
        parameters = {name: content["parameters"][name] for name in s["theta_P"] | s["theta_M"]}
        fit = fit and (fit["losses"], FitInfo(**{k: fit["info"][k] for k in INFO_FIELDS}))
    if joiner.missing:
        first = joiner.missing[0].partition("[")[0]
        raise ValueError(
            f"{title} was saved with its own {', '.join(joiner.missing)}, which a file cannot "
            f"hold. Pass the same again: hvi.load(path, f=..., {first}=...)."
        )
    if joiner.unused:
        raise ValueError(
            f"{title} was not saved with this {', '.join(joiner.unused)}. Leave it out, and "
            "change the loaded problem with prob.replace."
        )
    require_dtype(s["dtype"])
    try:
        wrong = _pin_transforms(
            s, parameters, {*parts.get("priors", ()), *parts.get("transforms", ())}
        )
        if content["version"] < 5:
            s["approx"] = with_half_cauchy_sds(s["approx"], parameters_of(s).M)
        prob = _joined(s, state, network, parts.get("g"))
        wrong += differing(prob, probe, {"f", *parts}) if check else []
    except (TypeError, ValueError, LookupError) as error:
        cause = (
            f"it asks for {error}, which does not exist." if isinstance(error, KeyError) else error
        )
        raise ValueError(
            f"The code given does not fit {title}: {cause} Pass the code that it was saved with."
        ) from error
    with intact(path):  # a value that the file lacks has just been given its start
        if absent := (set(prob.state.q) - set(state.q)) | (set(prob.state.rows) - set(state.rows)):
            raise KeyError(*sorted(absent))
        require_shapes(prob, state)
    if wrong and check:
        raise ValueError(
            f"The code given does not fit {title}: {' and '.join(wrong)} gave other results when "
            "it was saved. Pass the code that it was saved with, or check=False if the change "
            "is meant."
        )
    with intact(path):
        prob = with_draws(prob)
    return Fit(prob, *fit) if fit else prob
