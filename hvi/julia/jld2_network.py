"""HVI.jl's model applicators, and the dense chains of SimpleChains, Lux and Flux inside them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from hvi.julia.exchange import Record
from hvi.julia.jld2 import Struct
from hvi.julia.jld2_values import HVI, UnknownValueError, as_numbers, is_a, type_name

_ACTIVATIONS = {
    "Base": {"identity": "identity", "tanh": "tanh", "tanh_fast": "tanh"},
    "LogExpFunctions": {"logistic": "logistic", "log1pexp": "softplus", "softplus": "softplus"},
    "SLEEFPirates": {"tanh_fast": "tanh", "sigmoid_fast": "logistic"},
    "VectorizationBase": {"relu": "relu"},
    "NNlib": {
        **{name: name for name in ("relu", "softplus", "swish", "gelu", "elu", "leakyrelu")},
        **dict.fromkeys(("\N{GREEK SMALL LETTER SIGMA}", "sigmoid_fast"), "logistic"),
        "tanh_fast": "tanh",
        "gelu_tanh": "gelu",
    },
}


class Dense(NamedTuple):
    n_out: int
    bias: bool
    activation: str


class Dropout(NamedTuple):
    """`factor` is what the layer multiplies by in prediction."""

    factor: float


Layer = Dense | Dropout | str  # a string is an activation on its own


class Unwrapped(NamedTuple):
    """An applicator without the wrappers that hvi knows, and what those do."""

    inner: Any
    normal: bool
    loc: np.ndarray
    scale: np.ndarray
    x_mean: np.ndarray | None = None
    x_sd: np.ndarray | None = None


def unwrap(app: Any, n_out: int) -> Unwrapped:
    """Gather the scalings around a network into `loc + scale * h(output)`."""
    found = Unwrapped(app, False, np.zeros(n_out), np.ones(n_out))
    while True:
        app = found.inner
        if is_a(app, "HVIBridge", "StandardizingApplicator") and found.x_mean is None:
            mean, sd = as_numbers(app["mean"]), as_numbers(app["sd"])
            found = found._replace(inner=app["app"], x_mean=mean, x_sd=sd)
            continue
        if found.normal:
            return found
        if is_a(app, HVI, "NormalScalingModelApplicator"):
            _, loc, scale = app.values()
            found = found._replace(normal=True)
        elif is_a(app, HVI, "RangeScalingModelApplicator"):
            loc, scale = app["offset"], app["width"]
        elif is_a(app, HVI, "MagnitudeModelApplicator"):
            loc, scale = 0.0, app["multiplier"]
        else:
            return found
        found = found._replace(
            inner=app["app"],
            loc=found.loc + found.scale * as_numbers(loc).ravel(),
            scale=found.scale * as_numbers(scale).ravel(),
        )


def _activation(function: Struct) -> str:
    known = _ACTIVATIONS.get(function.type.package, {})
    if function.type.short not in known:
        raise UnknownValueError(f"the activation {function.type}")
    return known[function.type.short]


def _entries(layers: Any) -> Any:
    return layers.values() if isinstance(layers, dict) else layers


def _layers(layer: Any) -> Iterator[Layer]:
    """The layers of a chain, from any of the three engines."""
    if is_a(layer, "SimpleChains", "SimpleChain"):
        for entry in layer.field_or_parameter("layers", 1):
            yield from _layers(entry)
    elif is_a(layer, "Lux", "Chain") or is_a(layer, "Flux", "Chain"):
        for entry in _entries(layer["layers"]):
            yield from _layers(entry)
    elif is_a(layer, "SimpleChains", "TurboDense"):
        width = layer.field_or_parameter("outputdim", 1)
        width = width.type.parameters[0] if isinstance(width, Struct) else width
        activation = _activation(layer.field_or_parameter("f", 2))
        yield Dense(width, bool(layer.type.parameters[0]), activation)
    elif is_a(layer, "Lux", "Dense"):
        bias = layer["use_bias"].type.short == "True"
        yield Dense(layer["out_dims"], bias, _activation(layer["activation"]))
    elif is_a(layer, "Flux", "Dense"):
        weight, bias, activation = layer.values()
        yield Dense(len(as_numbers(weight)), isinstance(bias, np.ndarray), _activation(activation))
    elif is_a(layer, "SimpleChains", "Dropout"):
        yield Dropout(1 - layer["p"] / (2**32 - 1))
    elif is_a(layer, "Lux", "Dropout") or is_a(layer, "Flux", "Dropout"):
        yield Dropout(1.0)
    elif is_a(layer, "SimpleChains", "Activation"):
        yield _activation(layer.field_or_parameter("f", 0))
    elif not is_a(layer, "Lux", "NoOpLayer"):
        raise UnknownValueError(f"the layer {type_name(layer)}")


def _chain(app: Any) -> Any:
    if is_a(app, HVI, "SimpleChainsApplicator"):
        return app.field_or_parameter("m", 0)
    if is_a(app, HVI, "LuxApplicator"):
        return app["stateful_layer_test"]["model"]
    if is_a(app, HVI, "FluxApplicator", "PartricFluxApplicator"):
        return app["rebuild"]["model"]
    raise UnknownValueError(f"the applicator {type_name(app)}")


def flat_weights(stored: Any) -> np.ndarray:
    """The network's weights as one vector. Those fresh from SimpleChains sit in a buffer."""
    if is_a(stored, "StrideArraysCore", "StrideArray", "StaticStrideArray"):
        stored = stored["data"]
    return as_numbers(stored)


def dense_layers(app: Any, weights: np.ndarray, n_in: int) -> tuple[list[Record], bool]:
    """The records of the layers, and whether there was dropout between them.

    All three engines store each weight matrix column by column, followed by its bias.
    """
    found: list[Record] = []
    used, factor, dropout = 0, 1.0, False
    for layer in _layers(_chain(app)):
        if isinstance(layer, Dropout):
            factor, dropout = factor * layer.factor, True
        elif isinstance(layer, str):
            if not found or found[-1]["activation"] != "identity" or factor != 1:
                raise UnknownValueError("an activation that does not follow a linear layer")
            found[-1]["activation"] = layer
        else:
            middle = used + n_in * layer.n_out
            end = middle + layer.bias * layer.n_out
            if end > len(weights):
                raise UnknownValueError(f"a chain with more than its {len(weights)} weights")
            weight = factor * weights[used:middle].reshape(n_in, layer.n_out)
            bias = weights[middle:end] if layer.bias else None
            found.append({"weight": weight, "bias": bias, "activation": layer.activation})
            used, n_in, factor = end, layer.n_out, 1.0
    if used != len(weights) or factor != 1 or not found:
        raise UnknownValueError("a chain whose dense layers do not account for its output")
    return found, dropout


def scaling_record(wrappers: Unwrapped, layers: list[Record] | None) -> Record:
    """An affine scaling is "range" after a logistic, and "prior" after anything else."""
    if wrappers.normal:
        kind = "normal"
    elif not wrappers.loc.any() and (wrappers.scale == 1).all():
        kind = "none"
    else:
        kind = "range" if layers and layers[-1]["activation"] == "logistic" else "prior"
    return {"kind": kind, "loc": wrappers.loc.tolist(), "scale": wrappers.scale.tolist()}
