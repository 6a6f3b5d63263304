"""Data, fitted values and a user's network as plain dicts and arrays, and back."""

from typing import Any

import jax
import numpy as np

from hvi._data.schema import Schema
from hvi._data.site_data import SiteData
from hvi._guide.state import NetworkSpread, State
from hvi._jax.random import is_key
from hvi._model.scaling import Scaling
from hvi._problem.build import Assembled
from hvi._types import PyTree

Record = dict[str, Any]

# The fields are spelled out, so that renaming an attribute cannot change the format unnoticed.
DATA_FIELDS = (
    *("xM", "xP", "y_o", "y_sd", "y_unc", "site_ids", "covariates", "categories"),
    *("obs_labels", "date_origins", "impute"),
)
SCHEMA_FIELDS = (
    *("n_covariate", "covariates", "categories", "drivers", "date_origins", "streams", "y_unc"),
)
STATE_FIELDS = ("site_ids", "x_mean", "x_sd", "q", "rows", "stage")
INFO_FIELDS = (
    *("reason", "converged", "steps", "skipped_steps", "epochs", "devices"),
    *("compile_seconds", "run_seconds", "message"),
)


def fields_of(value: object, names: tuple[str, ...]) -> Record:
    return {name: getattr(value, name) for name in names}


def data_record(data: SiteData | None) -> Record | None:
    if data is None:
        return None
    return fields_of(data, DATA_FIELDS) | ({} if data.y_sd is None else {"y_unc": None})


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
    return SiteData(**{name: record[name] for name in DATA_FIELDS} | noise)


def state_record(state: State) -> Record:
    return fields_of(state, STATE_FIELDS) | {
        "schema": fields_of(state.schema, SCHEMA_FIELDS),
        "scaling": fields_of(state.scaling, ("kind", "loc", "scale")),
        "spread": state.spread and fields_of(state.spread, ("index", "factor")),
    }


def build_state(record: Record) -> State:
    schema = {name: record["schema"][name] for name in SCHEMA_FIELDS}
    schema |= {k: tuple(schema[k]) for k in ("covariates", "streams") if schema[k] is not None}
    schema["categories"] = {name: tuple(levels) for name, levels in schema["categories"].items()}
    scaling, spread = record["scaling"], record["spread"]
    return State(
        schema=Schema(**schema),
        scaling=Scaling(scaling["kind"], tuple(scaling["loc"]), tuple(scaling["scale"])),
        spread=spread and NetworkSpread(spread["index"], spread["factor"]),
        **{name: record[name] for name in STATE_FIELDS},
    )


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
