"""From one value a site and covariate to the matrix `xM`, and the policy for missing values."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hvi._data.dates import DEFAULT_ORIGIN, as_days
from hvi._data.notices import warn
from hvi._errors import listing, require_choice

MAX_LEVEL_CELLS = 250_000_000  # 2 GB of 0/1 columns


def is_missing(values: np.ndarray) -> np.ndarray:
    """Where numbers, dates or texts are missing."""
    return values == "" if values.dtype.kind in "OU" else np.isnan(values)


def named(argument: str, value: Any) -> dict[str, str]:
    """One name, several, or a mapping from new names to names, as that mapping."""
    if value is None:
        return {}
    if isinstance(value, Mapping):
        return {name: str(column) for name, column in value.items()}
    names = [value] if isinstance(value, str) else [str(name) for name in value]
    if repeated := sorted({name for name in names if names.count(name) > 1}):
        raise ValueError(f"{argument} repeats {listing(repeated)}. Name each once.")
    return dict(zip(names, names, strict=True))


def sd_by_stream(sd: Any, streams: Mapping[str, str]) -> dict[str, Any]:
    """The `sd` argument as a name or a number for each stream that has one."""
    if not isinstance(sd, Mapping):
        by_stream = {} if sd is None else dict.fromkeys(streams or ["y"], sd)
    elif streams and (unknown := [name for name in sd if name not in streams]):
        raise ValueError(f"sd names {listing(unknown)}, but the streams are {listing(streams)}.")
    else:
        by_stream = dict(sd)
    if any(np.ndim(value) or value is None for value in by_stream.values()):
        raise ValueError("sd must be a name, a number, or a dict of these by stream.")
    return by_stream


def check_policy(
    missing: str, impute: bool, categorical: Sequence[str], covariates: Mapping[str, str]
) -> None:
    """Refuse options for covariates that contradict each other."""
    require_choice("missing_covariates", missing, ("error", "drop"))
    if impute and missing == "drop":
        raise ValueError('Pass impute=True or missing_covariates="drop", not both.')
    if unknown := [c for c in categorical if c not in (*covariates, *covariates.values())]:
        raise ValueError(f"categorical names {listing(unknown)}. Add them to covariates too.")


def sites_to_keep(
    columns: Mapping[str, np.ndarray], ids: np.ndarray, missing: str, impute: bool, where: str
) -> np.ndarray:
    """A mask of sites after the policy for missing covariates. `where` places the first gap."""
    gaps = {name: gap for name, values in columns.items() if (gap := is_missing(values)).any()}
    if impute or not gaps:
        return np.ones(len(ids), bool)
    keep = ~np.any(list(gaps.values()), axis=0)
    detail = "; ".join(f"{name!r} at {listing(ids[gap].tolist(), 5)}" for name, gap in gaps.items())
    found = f"{(~keep).sum():,} of {len(ids):,} sites lack covariates{where}: {detail}."
    if not keep.any():
        raise ValueError(f"{found} Fill them in, leave those covariates out, or pass impute=True.")
    if missing == "error":
        raise ValueError(
            f'{found} Fill them in, or pass missing_covariates="drop" to leave those sites out, '
            "or impute=True to use the training sites' mean."
        )
    warn(f"{found} These sites are left out.")
    return keep


def encode(columns: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """`xM`, `covariates` and `categories`. Texts become one 0/1 column for each level."""
    if not columns:
        return {"xM": None}
    blocks, names, categories = [], [], {}
    for name, values in columns.items():
        if values.dtype.kind in "OU":
            values = values.astype(str)
            levels = np.unique(values[values != ""])
            if len(levels) * len(values) > MAX_LEVEL_CELLS:
                raise ValueError(
                    f"Covariate {name!r} has {len(levels):,} levels at {len(values):,} sites, "
                    f"past the limit of {MAX_LEVEL_CELLS:,} cells. Merge levels or leave it out."
                )
            if len(levels):
                categories[name] = tuple(levels.tolist())
                names += [f"{name}={level}" for level in categories[name]]
                blocks.append(np.where((values == "")[:, None], np.nan, values[:, None] == levels))
                continue
            values = np.full(len(values), np.nan)
        names.append(name)
        blocks.append(as_days(values, DEFAULT_ORIGIN) if values.dtype.kind in "Mm" else values)
    return {"xM": np.column_stack(blocks), "covariates": names, "categories": categories}
