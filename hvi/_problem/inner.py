"""Building and checking what a problem's settings add to its process model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from hvi._data.arrays import streams_of
from hvi._data.site_data import SiteData
from hvi._errors import listing, require_count
from hvi._model.inner import InnerNetwork
from hvi._model.parameters import Parameters
from hvi._model.process import Process
from hvi._model.splitting import is_module, is_unbound, split_network
from hvi._model.varying import Input, RunningMeans, Varying, inputs_of
from hvi._problem.rows import Window

Settings = Mapping[str, Any]  # the arguments of HybridProblem
NETWORKS, G_T = "networks/", "g_t"  # in the names of their weights
_TRIED_STEPS, _SITES_FOR_WARM_UP = 24, 512


def networks_of(s: Settings, process: Process, pars: Parameters) -> dict[str, InnerNetwork]:
    """Those of `networks=`, by name."""
    if s["networks"] and not process.traceable:
        raise ValueError(
            "A HostModel cannot call networks, which JAX differentiates. Write f in JAX, or let a "
            "network set its parameters with time_varying=."
        )
    if taken := [k for k in s["networks"] if k in (*pars.both.names, *s["theta_fix"])]:
        raise ValueError(f"{listing(taken)} names both a network and a parameter. Rename one.")
    networks = {}
    for name, module in s["networks"].items():
        if not is_module(module) or is_unbound(module):
            raise TypeError(
                f"networks[{name!r}] must be a module with weights: an hvi.MLP, an Equinox or Flax "
                "NNX module, or a Flax Linen one that is bound, as by module.bind(variables)."
            )
        split = split_network(module, 0, 0, 0, s["dtype"])
        networks[name] = InnerNetwork.of(
            f"{NETWORKS}{name}", split, s["network_prior_sd"], s["dtype"]
        )
    return networks


def _shapes(data: SiteData) -> dict[str, tuple[int, ...]]:
    return {name: a.shape[1:] for name, a in data.xP.items()}


def _require_causal(varying: Varying, n_covariate: int) -> None:
    dtype, n_series = varying.network.packing.dtype, sum(one.width for one in varying.inputs)
    rng, half = np.random.default_rng(0), _TRIED_STEPS // 2
    series = np.repeat(rng.normal(size=(_TRIED_STEPS, n_series, 1)), 2, axis=2).astype(dtype)
    series[half:, :, 1] = rng.normal(size=(half, n_series))
    weights = varying.network.start.value  # a layer that starts at zero would hide all before it
    weights = (weights + 0.1 * rng.normal(size=len(weights))).astype(dtype)
    try:
        drift = jax.jit(varying.drift)(weights, series, np.zeros((n_covariate, 2), dtype))
    except Exception as error:
        raise ValueError(
            f"g_t must map one site's inputs, (step, {n_series + n_covariate}), to (step, "
            f"{len(varying.labels)}), for any number of steps. It fails: {error}"
        ) from error
    early = np.array([a[:half] for a in drift.values()])
    if not np.allclose(early[..., 0], early[..., 1], 1e-4, 1e-6):
        raise ValueError(
            "g_t looks ahead: its output at a step changes with later inputs, which a forecast "
            "does not have. Use a recurrent network, or convolutions that are padded on the left."
        )


def varying_of(
    s: Settings,
    process: Process,
    pars: Parameters,
    n_covariate: int,
    inputs: tuple[Input, ...] | None,
) -> Varying | None:
    """That of `time_varying=`. `inputs` are those of a fitted network."""
    if not (names := s["time_varying"]):
        if s["g_t"] is not None:
            raise ValueError("g_t goes with time_varying=, the parameters that it sets.")
        return None
    at = pars.M.positions(names, "time_varying", "site parameters, each once")
    if len(set(at)) < len(at):
        raise ValueError(f"time_varying is {listing(names)}. Name site parameters, each once.")
    if inputs is None:
        shapes = _shapes(data := s["train_data"])
        n_row = max(y.shape[1] for y in streams_of(data.y_o).values())
        if not (series := process.series(shapes, process.n_step(shapes, n_row))):
            raise ValueError(
                f"time_varying needs a driver with an entry for each of the {n_row:,} rows, "
                "for its network to read. The date will do."
            )
        inputs = inputs_of(data, series)
    n_series, g_t = sum(one.width for one in inputs), s["g_t"]
    n_in = n_series + n_covariate
    g_t = RunningMeans.create(s["init_key"], n_series, n_in, len(at)) if g_t is None else g_t
    split = split_network(g_t, s["init_key"], n_in, len(at), s["dtype"], "g_t", (_TRIED_STEPS,))
    scales = tuple(min(float(pars.M.scale[k]), 1.0) for k in at)
    network = InnerNetwork.of(G_T, split, s["network_prior_sd"], s["dtype"])
    varying = Varying(tuple(pars.M.labels[k] for k in at), scales, inputs, network)
    if s["g_t"] is not None:
        _require_causal(varying, n_covariate)
    return varying


def window_of(s: Settings, process: Process) -> Window | None:
    """That of `window=`. A model without a warm-up of its own takes the rows before any is seen."""
    if s["window"] is None or (data := s["train_data"]) is None:
        return None
    if process.spin_up_steps:
        raise ValueError(
            "window= does not go with a spin-up, since each window would start in balance with "
            "its own first rows. Leave window out."
        )
    length, streams = require_count("window", s["window"]), streams_of(data.y_o)
    shapes, (n_row, *others) = _shapes(data), {y.shape[1] for y in streams.values()}
    if others or process.n_step(shapes, n_row) != n_row or not process.series(shapes, n_row):
        raise ValueError(
            "window= needs drivers and observed streams with the same rows. Give each one entry "
            "for each step, with NaN where nothing is observed."
        )
    if not (warm_up := process.warm_up):
        seen = (~np.isnan(y) for y in streams_of(data.load(slice(_SITES_FOR_WARM_UP)).y_o).values())
        warm_up = int(np.any([a.any(axis=0) for a in seen], axis=0).argmax())
    return Window(length, warm_up) if warm_up + length < n_row else None
