"""From a `HybridProblem` that HVI.jl saved with JLD2 to one of hvi."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from hvi._errors import listing, warn
from hvi._files import PathLike
from hvi._jax.settings import own_settings
from hvi._model.transforms import Transform, as_transform
from hvi._problem.problem import HybridProblem, ProcessModel
from hvi.julia.exchange import Record, lack, named
from hvi.julia.jld2 import Jld2File, Stored, Struct, open_jld2
from hvi.julia.jld2_layouts import READABLE, LayoutError, require_known, require_known_fields
from hvi.julia.jld2_random_effects import RANEF, read_random_effects
from hvi.julia.jld2_scalings import scaling_record, unwrap
from hvi.julia.jld2_values import (
    HVI,
    Layout,
    UnknownValueError,
    as_numbers,
    components,
    dense_layers,
    entries_of,
    flat_weights,
    inner_axis,
    is_a,
    layout_of,
    prior_of,
    transform_of,
    type_name,
)
from hvi.julia.records import build_problem
from hvi.julia.site_effects import with_site_effects

DriverShapes = Mapping[str, int | Sequence[int]]
# Julia's own spellings. Python would change some of these letters in an identifier.
_PHI_G, _PHI_Q = "\u03d5g", "\u03d5q"
_THETA_M, _THETA_FIX, _MU_P = "\u03b8M", "\u03b8Fix", "\u03bcP"
_LOG_VAR, _RHO = "log\u03c32_\u03b6", "\u03c1s"
_MEAN_APPROXIMATIONS = ("MeanHVIApproximation", "MeanHVIApproximationMat")
# Only the result of HybridPointSolverSite has one of these entries, or its part with the values.
_SITE_WISE_ENTRIES = ("h0_test", _PHI_Q + "I")
_SITE_WISE = (
    "the result of HVI.jl's site-wise solver, HybridPointSolverSite, which hvi cannot import: it "
    "has only unnamed vectors of values, and no problem that says what they mean"
)


def _problems(file: Jld2File) -> dict[str, Struct]:
    """The saved problems, also those in a named tuple such as the result of `solve`."""
    saved = {}
    for name in file.names():
        kind = file.type_of(name)
        if kind is not None and kind.short == "HybridProblem":
            saved[name] = file[name]
        elif kind is not None and kind.short == "NamedTuple":
            saved |= {f"{name}.{inner}": value for inner, value in file[name].items()}
    return {name: v for name, v in saved.items() if type_name(v) == f"{HVI}.HybridProblem"}


def _has_site_wise_result(file: Jld2File) -> bool:
    kinds = filter(None, map(file.type_of, file.names()))
    entries = [kind.parameters[0] for kind in kinds if kind.short == "NamedTuple"]
    return any(name in names for names in entries for name in _SITE_WISE_ENTRIES)


@contextmanager
def _saved_problem(path: PathLike, name: str | None) -> Iterator[Struct]:
    source = repr(str(path))
    try:
        with open_jld2(path) as file:
            problems = _problems(file)
            if name is not None:
                problems = {k: v for k, v in problems.items() if name in (k, k.rpartition(".")[0])}
            has_site_wise_result = _has_site_wise_result(file)
            if has_site_wise_result and not problems:
                raise ValueError(f"{source} holds {_SITE_WISE}. Fit the same data with hvi.solve.")
            if not problems:
                raise ValueError(
                    f"{source} holds {listing(file.names())}, but no HybridProblem"
                    f"{f' named {name!r}' if name else ''}. Save one in Julia with "
                    'jldsave("fit.jld2"; probo).'
                )
            if len(problems) > 1:
                raise ValueError(f"{source} holds the problems {listing(problems)}. Pass name=.")
            (prob,) = problems.values()
            if _PHI_Q not in prob:
                raise LayoutError(f"its HybridProblem has no field {_PHI_Q}, as in older commits")
            require_known_fields(prob)
            if has_site_wise_result:
                warn(
                    f"{source} also holds {_SITE_WISE}. That solver leaves its problem as it "
                    "was, so the imported one has none of the values that it fitted."
                )
            yield prob
    except LayoutError as error:
        raise ValueError(
            f"{source} cannot be read: {error}. {READABLE}. Build the problem with one of those "
            "commits, and save it again."
        ) from error
    except UnknownValueError as error:
        raise ValueError(
            f"{source} holds values of type {error} where hvi needs plain numbers. In Julia, "
            "convert them with Array(), use NaN for missing, and save the problem again."
        ) from error
    except (LookupError, TypeError, AttributeError, UnicodeError) as error:
        raise ValueError(
            f"{source} is damaged, or has another layout: {error!r}. {READABLE}. Save the "
            "problem again with one of those commits."
        ) from error
    except (OSError, RuntimeError) as error:
        if isinstance(error, FileNotFoundError | PermissionError | IsADirectoryError):
            raise
        raise ValueError(
            f"{source} cannot be read: {error}. It is cut short, or compressed with other than "
            "compress=true. Save it again."
        ) from error


def _scalars(layout: Layout) -> list[str]:
    if vectors := [name for name, at in layout.items() if at.ndim]:
        raise ValueError(
            f"The parameter(s) {listing(vectors)} are arrays, and hvi estimates numbers. In "
            "Julia, give each element its own name and prior, and save the problem again."
        )
    return list(layout)


def _parameters(
    prob: Struct, names: list[str], stacked: Struct, starts: np.ndarray, lacks: list[Record]
) -> list[Record]:
    bijectors: dict[int, Stored] = {}
    for bijector, positions in zip(stacked["bs"], stacked["ranges_in"], strict=True):
        bijectors |= dict.fromkeys(positions, bijector)
    records, priors = [], prob["priors"]
    for k, name in enumerate(names):
        entry: Record = {"name": name, "start": float(starts[k])}
        for key, read, value in (
            ("prior", prior_of, priors.get(name)),
            ("transform", transform_of, bijectors.get(k + 1)),
        ):
            try:
                entry[key] = read(value)
            except UnknownValueError as error:
                what = f"no {key}" if value is None else f"the {key} {error}"
                lacks.append(lack(key + "s", what, name))
        records.append(entry)
    return records


def _correlations(rho: np.ndarray, ends: list[int], names: list[str]) -> np.ndarray:
    """The values that HVI.jl really uses, which indexes blocks by count, not running count."""
    counts = [n * (n - 1) // 2 for n in np.diff([0, *ends]).tolist()]
    if np.count_nonzero(counts) < 2:
        return rho
    used = [rho[start:stop] for start, stop in itertools.pairwise([0, *counts])]
    works = [len(part) for part in used] == counts
    warn(
        f"HVI.jl misindexes the correlation blocks cor_ends={ends} of {listing(names)}. "
        + (
            "Later blocks reuse the values of an earlier one. They are imported as Julia uses "
            "them, and are free of each other in a further fit."
            if works
            else "It cannot sample with them. They are imported as stored."
        )
    )
    return np.concatenate(used) if works else rho


def _variance_scaling(approx: Struct, offsets: np.ndarray, names: list[str]) -> Record:
    """A log variance is a fixed base, plus a fitted offset where its index is not 0."""
    block_of = as_numbers(approx["idxs_repblocks"]).tolist()
    n_block = len(as_numbers(approx["scalingblocks_ends"]))
    if len(block_of) != len(names) or set(block_of) != set(range(1, n_block + 1)):
        raise ValueError(
            f"The blocks of MeanScalingHVIApproximation do not divide {listing(names)} among "
            "them. In Julia, let their ends rise to the number of site parameters."
        )
    blocks = [[names[j] for j in np.flatnonzero(np.equal(block_of, k + 1))] for k in range(n_block)]
    offset = np.insert(offsets, 0, 0)[as_numbers(approx["idxs_par0"])]
    return {
        "approximation": {"kind": "mean_scaling", "blocks": blocks},
        "posterior": {"log_var_M": as_numbers(approx[_LOG_VAR + "M_bases"]) + offset},
    }


def _variances(
    prob: Struct, stored: dict[str, np.ndarray], names: list[str], i_sites: np.ndarray
) -> Record:
    """The approximation, with its values for the sites' variances, which leave `stored`."""
    if "approx" not in prob or is_a(prob["approx"], HVI, *_MEAN_APPROXIMATIONS):
        level, slope = stored.pop(f"coef_{_LOG_VAR}Ms").reshape(2, len(names))
        line = {"slope_origin": np.zeros(len(names)), "slope_unit": np.ones(len(names))}
        q = {"log_var_M": level, "slope_M": slope, **line}
        return {"approximation": {"kind": "mean"}, "posterior": q}
    if is_a(prob["approx"], HVI, "MeanVarSepHVIApproximation"):
        rows = {"log_var": stored.pop(_LOG_VAR + "Ms").T[i_sites - 1]}
        return {"approximation": {"kind": "mean_var_sep"}, "posterior": {}, "rows": rows}
    if is_a(prob["approx"], HVI, "MeanScalingHVIApproximation"):
        return _variance_scaling(prob["approx"], stored.pop(_LOG_VAR + "M_offsets"), names)
    known = *_MEAN_APPROXIMATIONS, "MeanVarSepHVIApproximation", "MeanScalingHVIApproximation"
    raise ValueError(
        f"hvi cannot import the approximation {type_name(prob['approx'])}. In Julia, change to "
        f"one of {listing(known)}."
    )


def _posterior(prob: Struct, names: Mapping[str, list[str]], i_sites: np.ndarray) -> Record:
    stored, blocks = components(prob[_PHI_Q]), []
    record = _variances(prob, stored, names["M"], i_sites)
    require_known(_PHI_Q, stored, (_MU_P, _LOG_VAR + "P", _RHO + "P", _RHO + "M", RANEF))
    q = record["posterior"] | {"mu_P": stored[_MU_P], "log_var_P": stored[_LOG_VAR + "P"]}
    for group in "PM":
        ends = as_numbers(prob["cor_ends"][group]).tolist() or list(range(1, len(names[group]) + 1))
        q[f"rho_{group}"] = _correlations(stored[_RHO + group], ends, names[group])
        blocks += [names[group][a:b] for a, b in itertools.pairwise([0, *ends]) if b > a]
    return {"rows": {}, **record, "posterior": q, "cor_blocks": blocks}


def _process_parts(app: Stored, xP: Stored) -> tuple[dict[str, np.ndarray], Layout]:
    """The fixed parameters and the drivers' layout, as far as the file tells."""
    if is_a(app, HVI, "PBMPopulationApplicator"):
        matrix = app[_THETA_FIX + "m"]
        layout = layout_of(matrix["axes"][1])
        fixed = {name: np.asarray(as_numbers(matrix)[0][at]) for name, at in layout.items()}
    elif is_a(app, HVI, "PBMSiteApplicator", "PBMPopulationGlobalApplicator"):
        fixed = components(app[_THETA_FIX])
    else:
        has_names = is_a(xP, "ComponentArrays", "ComponentArray")
        return {}, layout_of(xP["axes"][0]) if has_names else {}
    interpreter = app["int_xP" if "int_xP" in app else "int_xPsite"]
    axes = interpreter["axes"] if "axes" in interpreter else interpreter.type.parameters[0]
    return fixed, layout_of(axes[0])


def _driver_layout(drivers: DriverShapes, n_row: int) -> Layout:
    shapes = {name: tuple(np.atleast_1d(shape).astype(int)) for name, shape in drivers.items()}
    ends = np.cumsum([0, *map(math.prod, shapes.values())])
    if ends[-1] != n_row:
        raise ValueError(f"drivers covers {ends[-1]} rows, but xP has {n_row}. Name them all.")
    rows = zip(shapes.items(), np.split(np.arange(n_row), ends[1:]), strict=False)
    return {name: positions.reshape(shape, order="F") for (name, shape), positions in rows}


def _data(batch: list[Stored], layout: Layout) -> Record | None:
    if len(batch) < 4 or not as_numbers(batch[2]).size:
        return None
    xM, xP, y_o, y_unc = (np.moveaxis(as_numbers(a), -1, 0) for a in batch[:4])
    ids = as_numbers(batch[4]) if len(batch) > 4 else None
    return {
        "xM": xM if xM.size else None,
        "xP": named({name: xP[:, at] for name, at in layout.items()}),
        "y_o": y_o.reshape(len(y_o), -1),
        "y_unc": y_unc.reshape(len(y_unc), -1),
        "impute": bool(np.isnan(xM).any()),
        "site_ids": ids if ids is not None and len(np.unique(ids)) == len(y_o) else None,
    }


def _network(
    prob: Struct, n_covariate: int, n_mean: int, n_factor: int, lacks: list[Record]
) -> Record:
    n_in = n_covariate + len(prob["pbm_covars"])
    wrappers, layers = unwrap(prob["g"], n_mean, n_factor), None
    try:
        weights = flat_weights(prob[_PHI_G])
        layers, dropout = dense_layers(wrappers.inner, weights, n_in)
    except UnknownValueError as error:
        hint = "hvi.julia.read_weights gives the weights"
        if n_factor and not wrappers.normal.any():
            hint += f"; let g end in the {n_factor} log factor(s) of the variances"
        lacks.append(lack("g", f"{error} ({hint})"))
    else:
        if dropout:
            warn(
                "The network's dropout layers are left out. Predictions are the same, but a "
                "further fit runs without dropout. To keep it, pass your own g."
            )
    return {
        "network": layers,
        "scaling": scaling_record(wrappers, layers),
        "standardize": wrappers.x_mean is not None,
        "x_mean": None if wrappers.x_mean is None else wrappers.x_mean[:n_covariate],
        "x_sd": None if wrappers.x_sd is None else wrappers.x_sd[:n_covariate],
    }


def _training_arrays(prob: Struct) -> list[Stored]:
    """xM, xP, y_o, y_unc and i_sites."""
    data = prob["train_dataloader"]["data"]
    if isinstance(data, Struct):
        raise LayoutError(f"its training data are a {type_name(data)}, not a tuple of arrays")
    return entries_of(data)


def _test_data(prob: Struct, layout: Layout, i_train: np.ndarray) -> Record | None:
    """Later commits mark a site as new by the index 0. Such sites get ids that no other has."""
    test = entries_of(prob["test_data"]) if "test_data" in prob else []
    if len(test) > 4 and not as_numbers(test[4]).any():
        test[4] = i_train.max() + 1 + np.arange(as_numbers(test[2]).shape[-1])
    return _data(test, layout)


def _record(prob: Struct, drivers: DriverShapes | None, transforms: Mapping[str, object]) -> Record:
    lacks: list[Record] = []
    phi_q = prob[_PHI_Q]
    axis_P = inner_axis(phi_q, _MU_P)
    names = {
        "P": _scalars(layout_of(axis_P)) if axis_P else [],
        "M": _scalars(layout_of(prob[_THETA_M]["axes"][0])),
    }
    mu_P = components(phi_q)[_MU_P]
    theta_P = _parameters(prob, names["P"], prob["transP"], mu_P, lacks) if len(mu_P) else []
    theta_M = _parameters(prob, names["M"], prob["transM"], as_numbers(prob[_THETA_M]), lacks)
    for p in theta_P:  # so far its start is on the unconstrained scale
        if "transform" in p:
            p["start"] = float(Transform(**p["transform"]).on_host(p["start"]))
        elif p["name"] in transforms:
            p["start"] = float(as_transform(p["name"], transforms[p["name"]]).on_host(p["start"]))
    if not is_a(prob["py"], HVI, "neg_logden_indep_normal"):
        lacks.append(lack("py", f"the likelihood {type_name(prob['py'])}"))
    if "penalty_computer" in prob and not is_a(
        prob["penalty_computer"], HVI, "ZeroPenaltyComputer"
    ):
        what = f"the penalty {type_name(prob['penalty_computer'])} (None leaves it out)"
        lacks.append(lack("penalty", what))
    train = _training_arrays(prob)
    i_sites = as_numbers(train[4])
    posterior = _posterior(prob, names, i_sites)
    n_factor = len(posterior["approximation"].get("blocks", ()))
    fixed, layout = _process_parts(prob["f_batch"], train[1])
    n_row = len(as_numbers(train[1]))
    if drivers is not None:
        layout = _driver_layout(drivers, n_row)
    elif n_row and not layout:
        what = f"{type_name(prob['f_batch'])}, which does not name the {n_row} rows of xP"
        lacks.append(lack("drivers", what))
    return {
        "dtype": as_numbers(phi_q).dtype.name,
        "stage": "posterior",
        "n_batch": prob["train_dataloader"]["batchsize"],
        "theta_P": theta_P,
        "theta_M": theta_M,
        "theta_fix": named(fixed),
        "pbm_covars": prob["pbm_covars"],
        "train_data": _data(train, layout),
        "test_data": _test_data(prob, layout, i_sites),
        **_network(prob, len(as_numbers(train[0])), len(theta_M), n_factor, lacks),
        **posterior,
        "random_effects": read_random_effects(prob, phi_q, names["M"], i_sites),
        "lacks": lacks,
    }


@own_settings()
def load_jld2(
    path: PathLike,
    *,
    f: ProcessModel,
    name: str | None = None,
    drivers: DriverShapes | None = None,
    **parts: Any,
) -> HybridProblem:
    """Read a `HybridProblem` that HVI.jl saved with JLD2. Julia is not needed.

    Args:
        path: The file.
        f: The process model, as for `HybridProblem`. The file holds only its name.
        name: The name that the problem was saved under, where the file holds several.
        drivers: The shape of each driver at one site, in the order of the rows of `xP`, such as
            `{"S1": 8, "depth": ()}`. Needed only where the file does not name those rows.
        parts: Other arguments of `HybridProblem`. They supply what hvi cannot rebuild, which
            the error lists, or take the place of what the file holds. `priors`, `transforms`
            and `theta_fix` need only the names concerned.

    Returns:
        The problem, with the file's data and fitted values. Random effects become site effects,
        and a warning says what that changes.
    """
    with _saved_problem(path, name) as prob:
        record = _record(prob, drivers, parts.get("transforms") or {})
    effects = record.pop("random_effects")
    convert = functools.partial(with_site_effects, effects=effects) if effects else None
    return build_problem(record, repr(str(path)), f, parts, convert)


def read_weights(path: PathLike, name: str | None = None) -> np.ndarray:
    """Read the network's weights from a JLD2 file, to fill a network of your own with.

    Args:
        path: The file.
        name: As in `load_jld2`.

    Returns:
        One vector (weight,), in Julia's order.
    """
    with _saved_problem(path, name) as prob:
        return flat_weights(prob[_PHI_G])
