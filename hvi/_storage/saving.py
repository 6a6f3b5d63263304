"""`save`: everything about a fit or problem that is not the user's code."""

import sys
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from hvi._files import PathLike
from hvi._jax.random import seed_of
from hvi._model.mlp import MLP
from hvi._model.network import split_network
from hvi._model.parameters import Parameter
from hvi._problem.problem import HybridProblem, precision_of
from hvi._problem.results import Fit
from hvi._storage.archive import write_archive
from hvi._storage.catalogue import SUPPLIED, is_supplied, record_of
from hvi._storage.probes import take_probe
from hvi._storage.records import (
    INFO_FIELDS,
    Record,
    data_record,
    fields_of,
    network_arrays,
    state_record,
)


def parameter_record(p: Parameter) -> Record:
    """What the fitted values of a parameter are relative to."""
    return {
        "transform": record_of(p.transform),
        "loc": p.loc,
        "scale": p.scale,
        "values": p.transform.on_host(p.loc + p.scale * np.array([-1.0, 0.0, 1.0])).tolist(),
    }


def _by_parameter(prob: HybridProblem, by_name: Mapping[str, object] | None) -> Record | None:
    """Priors or transforms. An unlisted one of a parameter that is not estimated is left out."""
    if by_name is None:
        return None
    estimated = prob.model.pars.both.labels
    records = {name: record_of(value) for name, value in by_name.items()}
    return {k: record for k, record in records.items() if k in estimated or not is_supplied(record)}


def _network_record(prob: HybridProblem) -> Record:
    """The current network, and for a built-in one also the one that a new fit starts from."""
    g, start = prob.g, prob.settings["g"]
    if type(g) is not MLP:
        return {"module": SUPPLIED, **network_arrays(prob.built)}
    if start is not None:
        sizes = g.weights[0].shape[1], g.weights[-1].shape[0]
        network, *arrays = split_network(start, prob.init_key, *sizes, prob.model.dtype)
        start = network.module(*arrays)
    return {"module": record_of(g), "start": record_of(start)}


def _settings_record(prob: HybridProblem) -> Record:
    s = prob.settings
    by_stream = isinstance(s["py"], Mapping)
    return {
        "theta_P": {name: float(value) for name, value in s["theta_P"].items()},
        "theta_M": {name: float(value) for name, value in s["theta_M"].items()},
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
        "priors": _by_parameter(prob, s["priors"]),
        "transforms": _by_parameter(prob, s["transforms"]),
        "approx": record_of(s["approx"]),
        "py": None if by_stream else record_of(s["py"]),
        "py_by_stream": {k: record_of(py) for k, py in s["py"].items()} if by_stream else None,
        "penalty": None if s["penalty"] is None else SUPPLIED,
        "weight_penalty": None if s["weight_penalty"] is None else SUPPLIED,
    }


def save(path: PathLike, fit_or_problem: Fit | HybridProblem, data: bool = True) -> None:
    """Write a fit or a problem to one file, for `hvi.load`.

    The file holds numbers and names, and no code. It appears only once it is complete, so a
    crash leaves an earlier file of that name as it was.

    Args:
        path: The file, by convention ending in .hvi.
        fit_or_problem: The result of `solve`, or a `HybridProblem`.
        data: Include the training and test data. Data on disk are copied block by block. Without
            them the file still predicts any sites that it is given.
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
    settings, network, pars = _settings_record(prob), _network_record(prob), prob.model.pars
    likelihoods = (settings["py_by_stream"] or {"": settings["py"]}).values()
    code = {"f", "g"} | {name for name in ("penalty", "weight_penalty") if settings[name]}
    code |= {"py"} if any(map(is_supplied, likelihoods)) else set()
    with precision_of(prob):
        probe = take_probe(prob, code)
    content = {
        "written_with": {name: sys.modules[name].__version__ for name in ("hvi", "jax", "numpyro")},
        "fit": fit and {"losses": fit.losses, "info": fields_of(fit.info, INFO_FIELDS)},
        "settings": settings,
        "parameters": {p.name: parameter_record(p) for p in pars.both},
        "network": network,
        "state": state_record(prob.state),
        "train_data": data_record(prob.train_data if data else None),
        "test_data": data_record(prob.test_data if data else None),
        "probe": probe,
    }
    write_archive(Path(path).expanduser(), content)
