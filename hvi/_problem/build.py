"""Building a problem's model and start values from its settings."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from hvi._data.arrays import SINGLE, as_array, streams_of
from hvi._data.batch import Prepared, prepare
from hvi._data.schema import Schema, covariate_moments, schema_of
from hvi._data.site_data import SiteData
from hvi._errors import listing, require_count
from hvi._guide.approximations import Approximation, start_log_var
from hvi._guide.families import count_correlations
from hvi._guide.state import State
from hvi._jax.static import Keyed
from hvi._model.likelihood import JointLikelihood, Likelihood
from hvi._model.mlp import MLP
from hvi._model.network import split_network
from hvi._model.parameters import Parameters, build_parameters
from hvi._model.process import HostModel, PopulationModel
from hvi._model.scaling import Scaling, build_scaling
from hvi._problem.checks import check_network, check_process, check_weight_penalty
from hvi._problem.gaps import check_gaps
from hvi._problem.model import Model
from hvi._problem.stamps import Stamp

_SITES_PER_CHECK = 16_384


class Assembled(NamedTuple):
    model: Model
    weights: Any
    frozen: Any
    fixed: dict[str, Any]
    state: State


def require_dtype(dtype: Any) -> str:
    """The name of a float type that JAX can use right now."""
    try:
        name = np.dtype(dtype).name
    except TypeError:
        name = repr(dtype)
    if name not in ("float32", "float64"):
        raise ValueError(f'dtype must be "float32" or "float64", got {name}.')
    if name == "float64" and not jax.config.read("jax_enable_x64"):
        raise ValueError(
            'dtype="float64" needs JAX\'s 64-bit mode, which is off. Call '
            'jax.config.update("jax_enable_x64", True) first, or set JAX_ENABLE_X64=1.'
        )
    return name


def parameters_of(settings: Mapping[str, Any]) -> Parameters:
    """The estimated parameters that `settings` describe."""
    groups = {name: settings[name] for name in ("theta_P", "theta_M", "theta_fix")}
    return build_parameters(
        groups, *(settings[k] for k in ("priors", "transforms", "cor_blocks", "pbm_covars"))
    )


def _check_types(s: Mapping[str, Any], state: State) -> None:
    for name in ("train_data", "test_data"):
        may_lack = name == "test_data" or state.schema is not None
        if not (isinstance(s[name], SiteData) or (s[name] is None and may_lack)):
            raise TypeError(f"{name} must be an hvi.SiteData, got {type(s[name]).__name__}.")
        if s[name] is not None and not streams_of(s[name].y_o):
            raise ValueError(f"{name} has no observations. Give it y_o.")
    if not (callable(s["f"]) or isinstance(s["f"], PopulationModel | HostModel)):
        raise TypeError("f must be a function f(theta, x), a PopulationModel or a HostModel.")
    for name in ("penalty", "weight_penalty"):
        if not (s[name] is None or callable(s[name])):
            raise TypeError(f"{name} must be a function or None, got {s[name]!r}.")
    if not isinstance(s["approx"], Approximation):
        raise TypeError(
            f"approx must be an instance such as hvi.MeanHVIApproximation(), got {s['approx']!r}."
        )
    if s["n_batch"] is not None:
        require_count("n_batch", s["n_batch"])


def _likelihoods(py: Any, streams: tuple[str, ...] | None) -> tuple[tuple[str, Keyed], ...]:
    names = streams or (SINGLE,)
    by_stream = py if isinstance(py, Mapping) else dict.fromkeys(names, py)
    if set(by_stream) != set(names):
        raise ValueError(f"py has {listing(by_stream)}. Give one for each of {listing(names)}.")
    for one in by_stream.values():
        if not (isinstance(one, Likelihood | JointLikelihood) or callable(one)):
            raise TypeError("py must be a function, a Likelihood or a JointLikelihood.")
    return tuple((name, Keyed(by_stream[name])) for name in names)


def _default_network(key: Any, n_in: int, n_out: int, scaling: Scaling, start: Any) -> MLP:
    """Two tanh layers of 4 x inputs, whose outputs start near the start values."""
    hidden = [4 * n_in] * 2 if n_in else []
    last = "logistic" if scaling.needs_unit_outputs else "identity"
    g = MLP.create(key, [n_in, *hidden, n_out], last=last)
    bias = np.pad(scaling.raw_start(np.array(start)), (0, n_out - len(start)))
    return eqx.tree_at(lambda net: net.biases[-1], g, bias)


def _start_values(
    model: Model, theta_P: Mapping[str, Any], state: State, n_site: int
) -> tuple[dict[str, Any], dict[str, Any]]:
    """`q` and `rows`: what `state` has, and the start of the rest."""
    pars = model.pars
    q = {
        "mu_P": np.zeros(len(pars.P)),
        "log_var_P": start_log_var(pars.P),
        "rho_P": np.zeros(count_correlations(pars.blocks_P)),
        **model.approx.start_shared(pars),
    }
    if "mu_P" not in state.q:
        q["mu_P"] = np.array([p.unconstrain(theta_P[p.name]) for p in pars.P])
    rows = {
        name: np.broadcast_to(row.astype(model.dtype), (n_site, *row.shape))
        for name, row in model.approx.start_rows(pars).items()
    }
    for started, kept in ((q, state.q), (rows, state.rows)):
        for name, start in started.items():
            started[name] = np.asarray(kept.get(name, start), model.dtype)
            if started[name].shape != start.shape:
                raise ValueError(
                    f"The fitted {name!r} has shape {started[name].shape}, but this problem needs "
                    f"{start.shape}. Use the parameters and sites that it was fitted with."
                )
    return q, rows


def _first_sites(built: Assembled, schema: Schema, data: SiteData) -> Prepared:
    first = schema.match(data.load(slice(3)))
    return prepare(first, built.state.x_mean, built.state.x_sd, built.model.dtype)


def check_data(built: Assembled, data: SiteData, covariates: bool = True) -> None:
    """Raise unless `data`, which have observations, suit the model.

    Of data on disk, only the first sites are read. With `covariates=False` they need none.
    """
    schema = built.state.schema
    assert schema is not None
    schema = schema if covariates else dataclasses.replace(schema, n_covariate=0)
    check_process(built.model, built.fixed, _first_sites(built, schema, data), Stamp())
    _check_missing(built, schema, data)


def _check_missing(built: Assembled, schema: Schema, data: SiteData) -> None:
    if data.on_disk:
        return
    if all(np.isnan(y).all() for y in streams_of(data.y_o).values()):
        raise ValueError("Every observation is missing (NaN). Check y_o.")
    if any(np.isnan(data.xP[name]).any() for name in schema.drivers):
        for start in range(0, data.n_site, _SITES_PER_CHECK):
            part = data.load(slice(start, start + _SITES_PER_CHECK))
            check_gaps(built.model, built.fixed, schema.match(part))


def assemble(s: Mapping[str, Any], state: State) -> Assembled:
    """Check the settings `s`, and complete `state` with start values."""
    _check_types(s, state)
    dtype, pars, data = require_dtype(s["dtype"]), parameters_of(s), s["train_data"]
    start_M = [p.unconstrain(s["theta_M"][p.name]) for p in pars.M]
    schema = state.schema or schema_of(data)
    x_mean, x_sd = state.x_mean, state.x_sd
    if x_mean is None or x_sd is None:
        x_mean, x_sd = np.zeros(schema.n_covariate), np.ones(schema.n_covariate)
        if s["standardize"]:
            x_mean, x_sd = covariate_moments(data)
        elif data is not None and data.impute:
            raise ValueError("Imputing covariates needs standardize=True. Or fill them yourself.")
    scaling = state.scaling or build_scaling(s["scaling"], pars.M)
    n_in = schema.n_covariate + len(pars.pbm_covars)
    n_out = len(pars.M) + s["approx"].n_extra(pars)
    g = _default_network(s["init_key"], n_in, n_out, scaling, start_M) if s["g"] is None else s["g"]
    network, weights, frozen = split_network(g, s["init_key"], n_in, n_out, dtype)
    model = Model(
        pars=pars,
        network=network,
        scaling=scaling,
        approx=s["approx"],
        f=Keyed(s["f"]),
        py=_likelihoods(s["py"], schema.streams),
        penalty=Keyed(s["penalty"]),
        weight_penalty=Keyed(s["weight_penalty"]),
        dtype=dtype,
    )
    check_network(model, weights, frozen, n_in, n_out)
    stamp = Stamp()
    check_weight_penalty(model, weights, frozen, stamp)
    fixed = {k: as_array(f"theta_fix[{k!r}]", v).astype(dtype) for k, v in s["theta_fix"].items()}
    if bad := [name for name, value in fixed.items() if np.isnan(value).any()]:
        raise ValueError(f"theta_fix has NaN for {listing(bad)}. Give each a value.")
    site_ids = state.site_ids if data is None else data.site_ids
    assert site_ids is not None
    q, rows = _start_values(model, s["theta_P"], state, len(site_ids))
    state = State(schema, site_ids, x_mean, x_sd, scaling, q, rows, state.spread, state.stage)
    built = Assembled(model, weights, frozen, fixed, state)
    if data is not None:
        check_process(model, fixed, _first_sites(built, schema, data), stamp)
        built = built._replace(model=dataclasses.replace(model, stamp=str(stamp)))
        _check_missing(built, schema, data)
    if s["test_data"] is not None:
        check_data(built, s["test_data"])
    return built
