"""Which fitted values survive a change of a problem's settings."""

import dataclasses

import jax
import numpy as np

from hvi._data.comparing import unchanged_sites
from hvi._data.schema import Schema
from hvi._data.site_data import SiteData
from hvi._errors import warn
from hvi._guide.alone import is_alone
from hvi._guide.approximations import Approximation, SiteEffectsApproximation
from hvi._guide.state import SITE, State
from hvi._model.adaptive import AdaptiveNetwork, AdaptiveRegression
from hvi._model.network import MLP
from hvi._model.parameters import Parameters
from hvi._model.splitting import is_module
from hvi._model_error.learned import LearnedErrors
from hvi._problem.assembled import Assembled
from hvi._problem.build import assemble, parameters_of, schema_for
from hvi._problem.checks import UnboundedOutputsError
from hvi._problem.inner import Settings
from hvi._problem.networks import suits_features
from hvi._problem.weights import Stored
from hvi._types import PyTree

# The settings beside `f` that can hold the user's code.
PARTS = (
    "g",
    "py",
    "penalty",
    "weight_penalty",
    "priors",
    "transforms",
    "approx",
    "networks",
    "g_t",
)
# Naming one of these says that it may compute something new, even if it is the same object.
_CODE = frozenset({"f", *PARTS})


def _same_covariates(old: Schema, new: Schema) -> bool:
    if old.covariates is None or new.covariates is None:
        return old.n_covariate == new.n_covariate

    def variables(schema: Schema) -> set[str]:
        levels = {f"{name}={k}" for name, ks in schema.categories.items() for k in ks}
        return set(schema.covariates or ()) - levels | set(schema.categories)

    return variables(old) == variables(new) and set(new.covariates) <= set(old.covariates)


def _resized(g: PyTree, n_M: int, n_out: int) -> PyTree:
    """A built-in network with fresh extra outputs and the same means, or None for another one."""

    def fit(a: np.ndarray | None) -> np.ndarray | None:
        return None if a is None else np.pad(a[:n_M], [(0, n_out - n_M)] + [(0, 0)] * (a.ndim - 1))

    if type(g) is AdaptiveRegression:
        return jax.tree.map(fit, g)
    if type(g) is not MLP:
        return None
    weights, biases = (*g.weights[:-1], fit(g.weights[-1])), (*g.biases[:-1], fit(g.biases[-1]))
    return MLP(weights, biases, g.activations)


def _kept_network(
    built: Assembled, old: Settings, new: Settings, pars: Parameters, schema: Schema
) -> PyTree:
    """The fitted network, if it still applies."""
    was = built.model.pars
    assert built.state.schema is not None
    fed = [[p.P.meanings[k] for k in p.pbm_covars] for p in (was, pars)]
    if (
        was.M.meanings != pars.M.meanings
        or fed[0] != fed[1]
        or not _same_covariates(built.state.schema, schema)
        or any(old[name] != new[name] for name in ("scaling", "standardize"))
        or (isinstance(built.model.network, AdaptiveNetwork) and not suits_features(new, pars))
    ):
        return None
    g = built.model.network.module(built.weights, built.frozen)
    n_was, n_out = (
        sum(latent.n_output for latent in latents)
        for latents in (built.model.guide.latents, new["approx"].latents(pars))
    )
    return g if n_was == n_out else _resized(g, len(pars.M), n_out)


def _centre(built: Assembled, pars: Parameters, theta_P: Settings, reset: bool) -> np.ndarray:
    """mu_P: as fitted where a global means what it did, and else at its start."""
    known = [] if reset else built.model.pars.P.meanings
    fitted, centre = dict(zip(known, built.state.q["mu_P"], strict=False)), list[float]()
    for p in pars.P.parameters:
        kept = all(meaning in fitted for meaning in p.meanings)
        centre += [fitted[m] for m in p.meanings] if kept else p.unconstrain(theta_P[p.name])
    return np.array(centre)


def _same_sites(
    ids: np.ndarray, old: SiteData | None, new: SiteData
) -> tuple[np.ndarray, np.ndarray]:
    """The old and the new positions of sites with the same id, covariates and observations."""
    _, at_old, at_new = np.intersect1d(ids.astype(str), new.site_ids.astype(str), False, True)
    if old is None:
        return at_old, at_new
    order = np.argsort(at_old)  # a store is read fastest in its own order
    same = order[unchanged_sites(old, at_old[order], new, at_new[order])]
    return at_old[same], at_new[same]


def _weights_by_site(state: State, old: SiteData | None, new: SiteData | None) -> Stored:
    """The likelihood weights of the same sites. Others get the median, as new sites do."""
    if state.likelihood_weights is None or new is None or new is old:
        return state.likelihood_weights
    assert state.site_ids is not None
    at_old, at_new = _same_sites(state.site_ids, old, new)

    def kept(weights: np.ndarray) -> np.ndarray:
        moved = np.full(new.n_site, np.median(weights))
        moved[at_new] = weights[at_old]
        return moved

    return jax.tree.map(kept, state.likelihood_weights)


def _errors_by_site(
    state: State, old: SiteData | None, new: SiteData | None
) -> dict[str, LearnedErrors]:
    """The learned errors, with the parts of the same sites. Others count as new."""
    if not state.model_error or new is None or new is old:
        return state.model_error
    assert state.site_ids is not None
    at_old, at_new = _same_sites(state.site_ids, old, new)
    kept = {}
    for name, errors in state.model_error.items():
        kept[name] = errors.at_new_sites(new.n_site)
        kept[name].sites.put(at_new, errors.sites.at(at_old))
    return kept


def _rows_by_site(
    rows: Settings, ids: np.ndarray, old: SiteData | None, new: SiteData, start: Settings
) -> dict[str, np.ndarray]:
    """Keep the rows of the same sites."""
    at_old, at_new = _same_sites(ids, old, new)
    kept = {}
    for name in set(rows) & set(start):
        kept[name] = np.array(np.broadcast_to(start[name], (new.n_site, *start[name].shape)))
        kept[name][at_new] = rows[name][at_old]
    return kept


def _with_inner(
    built: Assembled,
    state: State,
    old: Settings,
    new: Settings,
    changes: Settings,
    pars: Parameters,
) -> State:
    """Of the other networks' weights, keep those whose module and whose inputs are the same."""
    model, given = built.model, changes.get("networks", {})
    stale = {one.key for name, one in model.networks.items() if name in given}
    inputs = built.state.inputs if new["train_data"] is None else None
    if (varying := model.varying) is not None:
        meanings = [[m for m in p.M.meanings if m[0] in varying.labels] for p in (model.pars, pars)]
        assert state.schema is not None
        same = "g_t" not in changes and old["time_varying"] == new["time_varying"]
        same &= meanings[0] == meanings[1] and state.x_mean is built.state.x_mean
        if same and all(one.name in state.schema.drivers for one in varying.inputs):
            inputs = varying.inputs
        else:
            stale.add(varying.network.key)
            if state.trained and new["time_varying"] and "g_t" not in changes:
                warn("The fitted g_t does not suit the change, and starts afresh. Solve again.")
    q = {name: a for name, a in state.q.items() if name not in stale}
    state = dataclasses.replace(state, q=q, inputs=inputs)
    spread = built.state.inner_spread
    same_networks = list(old["networks"]) == list(new["networks"]) and not stale
    same_networks &= all(old[k] == new[k] for k in ("time_varying", "network_prior_sd"))
    if spread is None or state.draws is None or not same_networks:
        return state
    data = new["train_data"]
    if data is not None and data is not old["train_data"]:
        assert built.state.site_ids is not None
        at_old, at_new = _same_sites(built.state.site_ids, old["train_data"], data)
        coupling = np.zeros((data.n_site, *spread.coupling.shape[1:]))
        coupling[at_new] = spread.coupling[at_old]
        spread = spread._replace(coupling=coupling)
    return dataclasses.replace(state, inner_spread=spread)


def replaced(built: Assembled, old: Settings, changes: Settings) -> tuple[Settings, Assembled]:
    """The settings after `changes`, and the problem with every fitted value that still applies."""
    try:
        return _replaced(built, old, changes)
    except UnboundedOutputsError:
        if "g" not in changes or "scaling" in changes:
            raise
    warn(
        f'The new g leaves the range (0, 1) that scaling="{old["scaling"]}" needs, so the scaling '
        'is now "prior". Pass scaling="prior" if that is meant, or else end g with a sigmoid.'
    )
    return _replaced(built, old, {**changes, "scaling": "prior"})


def _replaced(built: Assembled, old: Settings, changes: Settings) -> tuple[Settings, Assembled]:
    settings = {**old, **changes}
    # Where the settings name no approximation, the one in use stays, unless None is asked for.
    default = SiteEffectsApproximation() if "approx" in changes else built.state.approx
    new = settings | {"approx": default if settings["approx"] is None else settings["approx"]}
    old = {**old, "approx": built.state.approx}
    data = new["train_data"]
    usable = data is None or (isinstance(data, SiteData) and data.y_o is not None)
    if not (usable and isinstance(new["approx"], Approximation)):
        return settings, assemble(new, State())  # which says what is wrong
    reread = "priors" in changes or "transforms" in changes
    pars = parameters_of(new) if reread else parameters_of(new, built.model.pars.both)
    state, g = _carry_over(built, old, new, changes, pars)
    state = _with_inner(built, state, old, new, changes, pars)
    state = dataclasses.replace(
        state, conditioned=built.state.conditioned, made_up_site=built.state.made_up_site
    )
    previous = built.model if _CODE.isdisjoint(changes) else None
    return settings, assemble(new if g is None else new | {"g": g}, state, pars.both, previous)


def _carry_over(
    built: Assembled, old: Settings, new: Settings, changes: Settings, pars: Parameters
) -> tuple[State, PyTree]:
    """The fitted state, and the fitted network or None."""
    state, data = built.state, new["train_data"]
    assert state.schema is not None
    pooling_changes = bool(pars.M) != bool(built.model.pars.M)
    same_layout = data is None or (data is old["train_data"] and not pooling_changes)
    schema = state.schema if same_layout else schema_for(pars, data)
    # One site has taught the network nothing, and its covariates are no basis for standardising.
    gains_sites = data is not None and data is not old["train_data"] and data.n_site > 1
    g = None
    if (
        state.trained
        and pars.M
        and built.model.pars.M
        and not (gains_sites and is_alone(built.model.guide, state))
        and "g" not in changes
        and not ("init_key" in changes and not is_module(old["g"]))
    ):
        g = _kept_network(built, old, new, pars, schema)
        if g is None:
            warn(
                "The fitted network does not suit the new parameters, covariates or scaling, so it "
                "starts afresh. Call solve again before predicting."
            )
    kept = State(schema=schema, site_ids=state.site_ids)
    if g is not None or (data is None and new["standardize"] == old["standardize"]):
        layout = {k: getattr(state.schema, k) for k in ("covariates", "categories")}
        layout["date_origins"] = schema.date_origins | state.schema.date_origins
        kept = State(dataclasses.replace(schema, n_covariate=state.schema.n_covariate, **layout))
        kept = dataclasses.replace(
            kept, site_ids=state.site_ids, x_mean=state.x_mean, x_sd=state.x_sd
        )
    # The scaling of a fit from Julia need not be the one that the priors would give. But if some
    # outputs skip its quantile, it suits only the network that it came with.
    for_one_network = "g" in changes and built.model.scaling.linear
    if {"scaling", "priors", "transforms", "theta_M"}.isdisjoint(changes) and not for_one_network:
        kept = dataclasses.replace(kept, scaling=state.scaling)
    if state.stage == "start":
        return kept, None
    q, rows = built.model.guide.carry_over(state, pars)
    q["mu_P"] = _centre(built, pars, new["theta_P"], "theta_P" in changes)
    same_family = new["approx"].shares_values_with(old["approx"])
    rows = rows if same_family else {}
    if rows and data is not None and data is not old["train_data"]:
        slots = [slot for latent in new["approx"].latents(pars) for slot in latent.slots()]
        starts = {slot.name: slot.start for slot in slots if slot.plate == SITE}
        assert state.site_ids is not None
        rows = _rows_by_site(rows, state.site_ids, old["train_data"], data, starts)
    has_nothing_to_lose = state.trained and not (pars.M or built.model.pars.M)
    if g is None and not has_nothing_to_lose:
        return dataclasses.replace(kept, q=q, rows=rows, stage="restart"), None
    spread = state.spread if same_family else None
    if spread and built.model.pars.P.meanings != pars.P.meanings:
        spread = spread.without_globals()
    stage = state.stage if same_family else "point"  # another family's shape is yet to be fitted
    fitted: PyTree = {"q": q, "rows": rows, "scaling": state.scaling, "spread": spread}
    fitted |= {"domain": state.domain, "checksums": state.checksums}
    if same_family and built.model.pars.M.blocks == pars.M.blocks:
        fitted["structure"] = state.structure
    layouts = [(p.P.meanings, p.M.meanings, p.M.blocks) for p in (built.model.pars, pars)]
    if new["approx"] == old["approx"] and layouts[0] == layouts[1]:
        fitted["draws"] = state.draws
    if new["likelihood_weight"] == old["likelihood_weight"]:
        fitted["likelihood_weights"] = _weights_by_site(state, old["train_data"], data)
    if stage == "posterior" and new["py"] == old["py"]:
        fitted["model_error"] = _errors_by_site(state, old["train_data"], data)
    return dataclasses.replace(kept, stage=stage, **fitted), g
