"""Building a problem's model and start values from its settings."""

import dataclasses
import math
import numbers
from collections.abc import Mapping

import jax
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from hvi._data.arrays import SINGLE, as_array, streams_of
from hvi._data.batch import Batch, counted, parts, site_bytes, site_sample
from hvi._data.schema import Schema, covariate_moments, schema_of
from hvi._data.site_data import SiteData
from hvi._errors import listing, require_count
from hvi._guide.approximations import Approximation, SiteEffectsApproximation
from hvi._guide.guide import Guide
from hvi._guide.inner import InnerWeights
from hvi._guide.state import SITE, State
from hvi._jax.programs import Programs
from hvi._model.adaptive import AdaptiveRegression
from hvi._model.likelihood import Observation, as_observation
from hvi._model.network import Regression, build_scaling
from hvi._model.parameters import Layout, Parameters, build_parameters
from hvi._model.penalty import as_penalty
from hvi._model.process import as_process
from hvi._model.splitting import split_network
from hvi._problem.assembled import Assembled
from hvi._problem.checks import check_network, check_process, check_weight_penalty
from hvi._problem.gaps import check_gaps
from hvi._problem.inner import Settings, networks_of, varying_of, window_of
from hvi._problem.model import Model
from hvi._problem.networks import default_network, suits_features
from hvi._problem.spin_up import check_steady_state
from hvi._problem.user_code import use_present_code
from hvi._problem.weights import as_stored

_BYTES_PER_CHECK = 16 << 20
_SITES_SPUN_UP = 256  # as a problem is built; a fit and a prediction name any others that fail
_NO_PARAMETERS = Layout(())


def require_dtype(dtype: DTypeLike) -> str:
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


def parameters_of(s: Settings, known: Layout = _NO_PARAMETERS) -> Parameters:
    """The estimated parameters that the settings describe. `known` ones are not read again."""
    groups = {name: s[name] for name in ("theta_P", "theta_M", "theta_fix")}
    rest = s["priors"], s["transforms"], s["cor_blocks"], s["pbm_covars"]
    return build_parameters(groups, *rest, {p.name: p for p in known.parameters})


def schema_for(pars: Parameters, data: SiteData) -> Schema:
    """What a model reads of these data. Without site parameters it reads no covariates."""
    schema = schema_of(data)
    if pars.M:
        return schema
    return dataclasses.replace(schema, n_covariate=0, covariates=None, categories={})


def _require_unknowns(s: Settings, pars: Parameters) -> None:
    if not (pars.both or s["networks"]):
        raise ValueError(
            "theta_M and theta_P are both empty, so there is nothing to fit. Name a parameter in "
            "one of them, or give f a network with networks=."
        )
    if pars.pbm_covars and not pars.M:
        raise ValueError(
            "pbm_covars are inputs of the network that predicts the site parameters, and theta_M "
            "is empty. Leave pbm_covars out."
        )


def _is_positive(value: object) -> bool:
    return isinstance(value, numbers.Real) and 0 < float(value) < math.inf


def _check_types(s: Settings, state: State) -> None:
    for name in ("train_data", "test_data"):
        may_lack = name == "test_data" or state.schema is not None
        if not (isinstance(s[name], SiteData) or (s[name] is None and may_lack)):
            raise TypeError(f"{name} must be an hvi.SiteData, got {type(s[name]).__name__}.")
        if s[name] is not None and not streams_of(s[name].y_o):
            raise ValueError(f"{name} has no observations. Give it y_o.")
    for name in ("penalty", "weight_penalty"):
        if not (s[name] is None or callable(s[name])):
            raise TypeError(f"{name} must be a function or None, got {s[name]!r}.")
    if not isinstance(s["approx"], Approximation | None):
        raise TypeError(
            "approx must be an instance such as hvi.MeanHVIApproximation(), or None. Got "
            f"{s['approx']!r}."
        )
    weight = s["likelihood_weight"]
    if not (weight == "auto" if isinstance(weight, str) else _is_positive(weight)):
        raise ValueError(f'likelihood_weight must be a positive number or "auto", got {weight!r}.')
    if not (
        s["model_error"] is None
        or (isinstance(s["model_error"], str) and s["model_error"] == "auto")
    ):
        raise ValueError(f'model_error must be "auto" or None, got {s["model_error"]!r}.')
    if not _is_positive(s["network_prior_sd"]):
        raise ValueError(f"network_prior_sd must be positive, got {s['network_prior_sd']!r}.")
    if s["n_batch"] is not None:
        require_count("n_batch", s["n_batch"])


def _observations(py: object, streams: tuple[str, ...] | None) -> dict[str, Observation]:
    names = streams or (SINGLE,)
    by_stream = py if isinstance(py, Mapping) else dict.fromkeys(names, py)
    if set(by_stream) != set(names):
        raise ValueError(f"py has {listing(by_stream)}. Give one for each of {listing(names)}.")
    return {name: as_observation(by_stream[name]) for name in names}


def _start_values(
    model: Model, theta_P: Mapping[str, ArrayLike], state: State, n_site: int
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """`q` and `rows`: what `state` has, and the start of the rest."""
    q = {slot.name: slot.start for slot in model.guide.slots_on(None)}
    if "mu_P" not in state.q:
        q["mu_P"] = model.pars.P.unconstrain(theta_P)
    rows = {
        slot.name: np.broadcast_to(slot.start.astype(model.dtype), (n_site, *slot.start.shape))
        for slot in model.guide.slots_on(SITE)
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


def prepared(built: Assembled, data: SiteData, observed: bool = True) -> Batch:
    """In-memory data in the problem's layout, as a batch with sites first."""
    state = built.state
    assert state.x_mean is not None and state.x_sd is not None
    if (varying := built.model.varying) is not None:
        varying.require_complete(data.xP)
    batch = built.model.prepare(data, state.x_mean, state.x_sd, observed)
    batch = batch._replace(fixed=built.fixed)
    use_present_code(built, batch)
    return batch


def check_data(built: Assembled, data: SiteData, covariates: bool = True) -> None:
    """Raise unless `data`, which have observations, suit the model.

    Of data on disk, only the first sites are read. With `covariates=False` they need none.
    """
    schema = built.state.schema
    assert schema is not None
    schema = schema if covariates else dataclasses.replace(schema, n_covariate=0)
    first = schema.match(data.load(slice(3)))
    check_process(built.model, prepared(built, first), first.site_ids)
    if (varying := built.model.varying) is not None and not data.on_disk:
        varying.require_complete(data.xP)
    _check_missing(built, schema, data)


def _check_missing(built: Assembled, schema: Schema, data: SiteData) -> None:
    if data.on_disk:
        return
    if all(np.isnan(y).all() for y in streams_of(data.y_o).values()):
        raise ValueError("Every observation is missing (NaN). Check y_o.")
    for name, y_o in streams_of(data.y_o).items():
        built.model.observations[name].require_possible(name, y_o)
    if (warm_up := built.model.process.warm_up) and not any(
        counted(y, warm_up).any() for y in streams_of(data.y_o).values()
    ):
        raise ValueError(
            f"Every observation lies in the warm-up, the first {warm_up:,} steps. Shorten warm_up, "
            "or begin the drivers that much earlier."
        )
    if any(np.isnan(data.xP[name]).any() for name in schema.drivers):
        for part in parts(data.n_site, max(_BYTES_PER_CHECK // site_bytes(data.xP), 2)):
            check_gaps(built.model, built.fixed, schema.match(data.load(part)))


def _structure(model: Model) -> tuple[object, ...]:
    """What can differ between two models that were built from the same code."""
    guide = model.guide
    return (
        model.pars,
        guide.g,
        guide.latents,
        tuple(model.observations),
        model.varying,
        model.window,
    )


def assemble(
    s: Settings, state: State, known: Layout = _NO_PARAMETERS, previous: Model | None = None
) -> Assembled:
    """Check the settings `s`, and complete `state` with start values.

    `previous` is a model with the very same code. It is kept, with all that is compiled for it,
    if its structure is the same too.
    """
    _check_types(s, state)
    process, dtype = as_process(s["f"]), require_dtype(s["dtype"])
    pars, data = parameters_of(s, known), s["train_data"]
    _require_unknowns(s, pars)
    approx = s["approx"] or state.approx or SiteEffectsApproximation()
    start_M = pars.M.unconstrain(s["theta_M"])
    latents = tuple(approx.latents(pars))
    site_ids = state.site_ids if data is None else data.site_ids
    assert site_ids is not None
    schema = state.schema or schema_for(pars, data)
    x_mean, x_sd = state.x_mean, state.x_sd
    if x_mean is None or x_sd is None:
        x_mean, x_sd = np.zeros(schema.n_covariate), np.ones(schema.n_covariate)
        if s["standardize"] and schema.n_covariate:
            x_mean, x_sd = covariate_moments(data)
        elif not s["standardize"] and data is not None and data.impute:
            raise ValueError("Imputing covariates needs standardize=True. Or fill them yourself.")
    scaling = state.scaling or build_scaling(s["scaling"], pars.M)
    n_in = schema.n_covariate + len(pars.pbm_covars)
    n_out = sum(latent.n_output for latent in latents)
    g = s["g"] if pars.M else None  # with nothing to predict, the default one has no weights
    if g is None:
        g = default_network(s, pars, latents, n_in, scaling, start_M)
    elif isinstance(g, AdaptiveRegression) and not suits_features(s, pars):
        g = g.as_mlp()
    network, weights, frozen = split_network(g, s["init_key"], n_in, n_out, dtype)
    typed = {**s, "dtype": dtype}
    networks = networks_of(typed, process, pars)
    varying = varying_of(typed, process, pars, schema.n_covariate, state.inputs)
    if inner := (*networks.values(), *([varying.network] if varying else [])):
        latents = InnerWeights(inner), *latents
    guide = Guide(Programs(), latents, pars, Regression(network, scaling, pars.pbm_covars, dtype))
    penalties = as_penalty(s["penalty"]), s["weight_penalty"]
    code = process, _observations(s["py"], schema.streams), *penalties
    model = Model(guide, *code, networks, varying, window_of(s, process))
    if previous is not None and _structure(previous) == _structure(model):
        model = previous
    check_network(model, weights, frozen, n_in, n_out)
    check_weight_penalty(model, weights, frozen)
    fixed = {k: as_array(f"theta_fix[{k!r}]", v).astype(dtype) for k, v in s["theta_fix"].items()}
    if bad := [name for name, value in fixed.items() if np.isnan(value).any()]:
        raise ValueError(f"theta_fix has NaN for {listing(bad)}. Give each a value.")
    q, rows = _start_values(model, s["theta_P"], state, len(site_ids))
    whole = State(schema, site_ids, x_mean, x_sd, scaling, q, rows, state.spread, state.stage)
    state = dataclasses.replace(
        whole,
        domain=state.domain,
        checksums=state.checksums if data is None else None,
        approx=approx,
        draws=state.draws,
        inner_spread=state.inner_spread,
        likelihood_weights=as_stored(state.likelihood_weights, model.observations),
        model_error={k: one for k, one in state.model_error.items() if k in model.observations},
        conditioned=state.conditioned,
        made_up_site=state.made_up_site,
        inputs=varying.inputs if varying else None,
        structure=state.structure if data is None else model.guide.structure(data, state),
    )
    built = Assembled(model, weights, frozen, fixed | model.networks_at(q), state)
    for some in (data, s["test_data"]):
        if some is not None:
            check_data(built, some)
    if process.spin_up_steps and data is not None and state.stage == "start":
        tried = schema.match(data.load(site_sample(data.n_site, _SITES_SPUN_UP)))
        start = np.concatenate([q["mu_P"], start_M])
        check_steady_state(model, start, prepared(built, tried), tried.site_ids)
    if (window := model.window) and not window.warm_up and data is not None:
        sample = prepared(built, schema.match(data.load(slice(2)))).take()
        if process.has_state or model.longest_loop(sample):
            raise ValueError(
                "With window=, each window starts from the model's first state, so it needs a "
                "warm-up. Give the StepModel a warm_up; for a plain f, set the observations of "
                "that many first rows to NaN at all sites."
            )
    return built
