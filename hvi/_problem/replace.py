"""Which fitted values survive a change of a problem's settings."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from hvi._data.schema import Schema, schema_of
from hvi._data.site_data import SiteData
from hvi._guide.approximations import Approximation, start_log_var
from hvi._guide.families import count_correlations
from hvi._guide.state import State
from hvi._model.mlp import MLP
from hvi._model.network import is_module
from hvi._model.parameters import Blocks, Parameter, Parameters
from hvi._problem.build import Assembled, parameters_of

Settings = Mapping[str, Any]


def _identities(group: tuple[Parameter, ...]) -> list[tuple[str, Any]]:
    """Values on the unconstrained scale mean the same only under the same transform."""
    return [(p.name, p.transform) for p in group]


def _same_covariates(old: Schema, new: Schema) -> bool:
    if old.covariates is None or new.covariates is None:
        return old.n_covariate == new.n_covariate

    def variables(schema: Schema) -> set[str]:
        levels = {f"{name}={k}" for name, ks in schema.categories.items() for k in ks}
        return set(schema.covariates or ()) - levels | set(schema.categories)

    return variables(old) == variables(new) and set(new.covariates) <= set(old.covariates)


def _resized(g: Any, n_M: int, n_out: int) -> Any:
    """An MLP with fresh extra outputs and the same means, or None for another network."""
    if type(g) is not MLP:
        return None

    def fit(a: Any) -> Any:
        return None if a is None else np.pad(a[:n_M], [(0, n_out - n_M)] + [(0, 0)] * (a.ndim - 1))

    weights, biases = (*g.weights[:-1], fit(g.weights[-1])), (*g.biases[:-1], fit(g.biases[-1]))
    return MLP(weights, biases, g.activations)


def _kept_network(
    built: Assembled, old: Settings, new: Settings, pars: Parameters, schema: Schema
) -> Any:
    """The fitted network, if it still applies."""
    was = built.model.pars
    assert built.state.schema is not None
    fed = [[_identities(p.P)[k] for k in p.pbm_covars] for p in (was, pars)]
    if (
        _identities(was.M) != _identities(pars.M)
        or fed[0] != fed[1]
        or not _same_covariates(built.state.schema, schema)
        or any(old[name] != new[name] for name in ("scaling", "standardize"))
    ):
        return None
    g = built.model.network.module(built.weights, built.frozen)
    if old["approx"].n_extra(was) == new["approx"].n_extra(pars):
        return g
    return _resized(g, len(pars.M), len(pars.M) + new["approx"].n_extra(pars))


def _correlations(
    rho: np.ndarray, was: list[Any], now: list[Any], blocks: tuple[Blocks, Blocks]
) -> Any:
    """The correlations of blocks that are unchanged, and zeros for the rest."""
    ends = np.cumsum([count_correlations((block,)) for block in blocks[0]], dtype=int)
    names = [tuple(was[i] for i in block) for block in blocks[0]]
    known = dict(zip(names, np.split(rho, ends, axis=-1), strict=False))
    parts = [
        known.get(tuple(now[i] for i in b), np.zeros((*rho.shape[:-1], count_correlations((b,)))))
        for b in blocks[1]
    ]
    return np.concatenate([rho[..., :0], *parts], axis=-1)


def _globals(q: Settings, was: Parameters, pars: Parameters, new: Settings, reset: bool) -> Any:
    before, after = _identities(was.P), _identities(pars.P)
    mean, log_var = np.zeros(len(after)), start_log_var(pars.P)
    for k, p in enumerate(pars.P):
        known = before.index(after[k]) if after[k] in before else None
        use_start = reset or known is None
        mean[k] = p.unconstrain(new["theta_P"][p.name]) if use_start else q["mu_P"][known]
        log_var[k] = log_var[k] if known is None else q["log_var_P"][known]
    rho = _correlations(q["rho_P"], before, after, (was.blocks_P, pars.blocks_P))
    return {"mu_P": mean, "log_var_P": log_var, "rho_P": rho}


def _site_values(values: Settings, was: Parameters, pars: Parameters) -> dict[str, Any]:
    """Shared or per-site values of the site parameters, which are the same ones."""
    names = _identities(pars.M)
    kept = {name: a for name, a in values.items() if not name.endswith("_P")}
    for name in [name for name in kept if name.startswith("rho")]:
        kept[name] = _correlations(kept[name], names, names, (was.blocks_M, pars.blocks_M))
    if _identities(was.P) != _identities(pars.P):
        kept.pop("coupling", None)
    if "slope_M" in kept:  # it is relative to the priors, which may have changed
        (loc, scale), (new_loc, new_scale) = (
            np.array([(p.loc, p.scale) for p in group.M]).T for group in (was, pars)
        )
        kept["log_var_M"] = kept["log_var_M"] + kept["slope_M"] * (new_loc - loc) / scale
        kept["slope_M"] = kept["slope_M"] * (new_scale / scale)
    return kept


def _rows_by_site(
    rows: Settings, ids: Any, old: SiteData | None, new: SiteData, start: Settings
) -> dict[str, Any]:
    """Keep the rows of sites with the same id, covariates and observations."""
    _, at_old, at_new = np.intersect1d(ids.astype(str), new.site_ids.astype(str), False, True)
    if old is not None and len(at_old) and not (old.on_disk or new.on_disk):
        same = np.ones(len(at_old), bool)
        ours, theirs = (jax.tree.leaves((d.xM, d.y_o)) for d in (old, new))
        for a, b in zip(ours, theirs, strict=False):
            width = min(a.shape[1], b.shape[1])
            pair = a[at_old, :width], b[at_new, :width]
            same &= np.isclose(*pair, rtol=1e-6, atol=0, equal_nan=True).all(axis=1)
        at_old, at_new = at_old[same], at_new[same]
    kept = {}
    for name in set(rows) & set(start):
        kept[name] = np.array(np.broadcast_to(start[name], (new.n_site, *start[name].shape)))
        kept[name][at_new] = rows[name][at_old]
    return kept


def carry_over(built: Assembled, old: Settings, changes: Settings) -> tuple[Settings, State, Any]:
    """The settings after `changes`, and the fitted state and network that still apply."""
    new = {**old, **({"scaling": "prior"} if "g" in changes else {}), **changes}
    state, was, data = built.state, built.model.pars, new["train_data"]
    if not isinstance(new["approx"], Approximation) or not isinstance(data, SiteData | None):
        return new, State(), None  # assembling says what is wrong
    if data is not None and data.y_o is None:
        return new, State(), None
    pars = parameters_of(new)
    assert state.schema is not None
    schema = state.schema if data is old["train_data"] or data is None else schema_of(data)
    g = None
    if (
        state.trained
        and "g" not in changes
        and not ("init_key" in changes and not is_module(old["g"]))
    ):
        g = _kept_network(built, old, new, pars, schema)
        if g is None and "scaling" not in changes:
            warnings.warn(
                "The fitted network does not suit the new parameters or covariates, so it starts "
                "afresh. Call solve again before predicting.",
                stacklevel=3,
            )
    kept = State(schema=schema, site_ids=state.site_ids)
    if g is not None or (data is None and new["standardize"] == old["standardize"]):
        layout = {k: getattr(state.schema, k) for k in ("covariates", "categories")}
        layout["date_origins"] = schema.date_origins | state.schema.date_origins
        kept = State(dataclasses.replace(schema, n_covariate=state.schema.n_covariate, **layout))
        kept = dataclasses.replace(
            kept, site_ids=state.site_ids, x_mean=state.x_mean, x_sd=state.x_sd
        )
    if state.stage == "start":
        return new, kept, None
    q, rows = _globals(state.q, was, pars, new, "theta_P" in changes), {}
    if _identities(was.M) == _identities(pars.M):
        q |= _site_values(state.q, was, pars)
        if type(new["approx"]) is type(old["approx"]):
            rows = _site_values(state.rows, was, pars)
        if rows and data is not None and data is not old["train_data"]:
            start = new["approx"].start_rows(pars)
            rows = _rows_by_site(rows, state.site_ids, old["train_data"], data, start)
    same_family = type(new["approx"]) is type(old["approx"])
    stage = state.stage if same_family else "point"  # another family's spread is yet to be fitted
    kept = dataclasses.replace(kept, q=q, rows=rows, stage="restart" if g is None else stage)
    if g is not None:
        spread = state.spread if same_family else None
        if spread and _identities(was.P) != _identities(pars.P):
            spread = spread._replace(factor=spread.factor[: spread.factor.shape[1]])
        kept = dataclasses.replace(kept, scaling=state.scaling, spread=spread)
    return new, kept, g
