"""Arrays, priors, transforms and networks of Julia's packages, as a JLD2 file lays them out."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hvi.julia.exchange import Record
from hvi.julia.jld2 import Stored, Struct
from hvi.julia.jld2_layouts import require_known_fields
from hvi.julia.records import LOC_SCALE

HVI, BRIDGE = "HybridVariationalInference", "HVIBridge"
Layout = dict[str, np.ndarray]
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


class UnknownValueError(ValueError):
    """A Julia value for which hvi has no counterpart. The message is its type."""


def type_name(value: Stored) -> str:
    """What to call a value in a message."""
    return str(value.type) if isinstance(value, Struct) else type(value).__name__


def is_a(value: Stored, package: str, *names: str) -> bool:
    """Whether `value` has one of these types, from `package` or an extension of it.

    A struct of HVI.jl or HVIBridge that has it must have no unknown field.
    """
    if not isinstance(value, Struct) or value.type.short not in names:
        return False
    own = value.type.package
    matches = own == package or (own.startswith(package) and own.endswith("Ext"))
    if matches and package in (HVI, BRIDGE):
        require_known_fields(value)
    return matches


def entries_of(collection: Stored) -> list[Stored]:
    """The values of a tuple, a named tuple or a vector."""
    return list(collection.values() if isinstance(collection, dict) else collection)


def as_numbers(value: Stored) -> np.ndarray:
    """An array of numbers, or a wrapper of one, with its axes in Julia's order."""
    if isinstance(value, np.ndarray):
        return value.T
    if isinstance(value, range | tuple | list | int | float):
        if (array := np.array(value)).dtype.kind in "biuf":
            return array
    elif is_a(value, "ComponentArrays", "ComponentArray"):
        return as_numbers(value["data"])
    elif is_a(value, "LinearAlgebra", "Adjoint", "Transpose"):
        return np.atleast_2d(as_numbers(value["parent"]).T)
    elif is_a(value, "Base", "ReshapedArray"):
        return as_numbers(value["parent"]).reshape(value["dims"], order="F")
    elif is_a(value, "Base", "SubArray"):
        return _viewed(as_numbers(value["parent"]), value["indices"])
    elif is_a(value, "Base", "Slice"):
        return as_numbers(value["indices"])
    elif is_a(value, "Base", "StepRange"):
        return np.arange(value["start"], value["stop"] + np.sign(value["step"]), value["step"])
    elif is_a(value, "FillArrays", "Fill"):
        return np.full([len(axis) for axis in value["axes"]], value["value"])
    elif is_a(value, "StaticArraysCore", "SArray", "MArray"):
        size = value.type.parameters[0]
        sizes = size.parameters
        shape = sizes if size.short == "Tuple" else sizes[1:] * sizes[0]
        return as_numbers(value["data"]).reshape(shape, order="F")
    raise UnknownValueError(type_name(value))


def _viewed(parent: np.ndarray, indices: tuple[Stored, ...]) -> np.ndarray:
    view = parent.ravel(order="F") if len(indices) == 1 else parent
    for axis in reversed(range(len(indices))):
        view = np.take(view, as_numbers(indices[axis]).astype(int) - 1, axis)
    return view


def layout_of(axis: Struct) -> Layout:
    """The positions of each component along an axis of a ComponentArray, in its own shape."""
    if axis.type.short != "Axis":
        return {}
    layout = {}
    for name, index in axis.type.parameters[0].items():
        if not isinstance(index, Struct) or index.type.short != "ViewAxis":
            layout[name] = as_numbers(index).astype(int) - 1
            continue
        positions, _, inner = index.type.parameters
        layout[name] = as_numbers(positions).astype(int) - 1
        if inner.short == "ShapedAxis":
            layout[name] = layout[name].reshape(inner.parameters[0], order="F")
    return layout


def components(vector: Struct) -> dict[str, np.ndarray]:
    """A ComponentVector by name."""
    layout = layout_of(vector["axes"][0])
    return {name: np.asarray(as_numbers(vector)[at]) for name, at in layout.items()}


def inner_axis(vector: Struct, name: str) -> Struct | None:
    """The axis within one component of a ComponentVector, if it has that component and an axis."""
    index = vector["axes"][0].type.parameters[0].get(name)
    if not isinstance(index, Struct) or index.type.short != "ViewAxis":
        return None
    return Struct(index.type.parameters[2])


def inner_components(vector: Struct, name: str) -> dict[str, np.ndarray]:
    """A component that is itself a ComponentVector, by name. Empty if there is none."""
    axis = inner_axis(vector, name)
    if axis is None:
        return {}
    values = components(vector)[name]
    return {inner: np.asarray(values[at]) for inner, at in layout_of(axis).items()}


def prior_of(prior: Stored) -> Record:
    """The record of a prior from Distributions.jl."""
    if not isinstance(prior, Struct) or prior.type.package != "Distributions":
        raise UnknownValueError(type_name(prior))
    match prior.type.short, prior.values():
        case family, [loc, scale] if family in (*LOC_SCALE, "LogitNormal"):
            return {"family": family, "loc": loc, "scale": scale}
        case "Uniform", [low, high]:
            return {"family": "Uniform", "low": low, "high": high}
        case "Beta", [a, b]:
            return {"family": "Beta", "concentration1": a, "concentration0": b}
        case "Exponential", [scale]:
            return {"family": "Exponential", "rate": 1 / scale}
        case "Gamma", [shape, scale]:
            return {"family": "Gamma", "concentration": shape, "rate": 1 / scale}
        case "InverseGamma", [inverse, scale]:
            return {"family": "InverseGamma", "concentration": inverse.values()[0], "rate": scale}
        case "Weibull", [shape, scale]:
            return {"family": "Weibull", "concentration": shape, "scale": scale}
        case "TDist", [df]:
            return {"family": "StudentT", "df": df, "loc": 0.0, "scale": 1.0}
        case "AffineDistribution", [loc, scale, base] if is_a(base, "Distributions", "TDist"):
            return prior_of(base) | {"loc": loc, "scale": abs(scale)}
        case "Truncated", [base, low, high, *_] if is_a(base, "Distributions", "Normal", "Cauchy"):
            return prior_of(base) | {
                "family": "Truncated" + base.type.short,
                "low": -math.inf if low is None else low,
                "high": math.inf if high is None else high,
            }
    raise UnknownValueError(type_name(prior))


def _steps(b: Stored) -> list[Record]:
    """A bijector as a list of `loc + scale * kind(x)`, in the order in which they apply."""

    def step(kind: str, loc: Stored = 0.0, scale: Stored = 1.0) -> list[Record]:
        if not (isinstance(loc, int | float) and isinstance(scale, int | float)):
            raise UnknownValueError(f"{type_name(b)} with a vector of values")
        return [{"kind": kind, "loc": float(loc), "scale": float(scale)}]

    if is_a(b, "Base", "identity"):
        return []
    if is_a(b, HVI, "Exp") or is_a(b, "Base", "exp"):
        return step("exp")
    if is_a(b, HVI, "Logistic") or is_a(b, "LogExpFunctions", "logistic"):
        return step("logistic")
    if is_a(b, "Bijectors", "Shift"):
        return step("identity", loc=b["a"])
    if is_a(b, "Bijectors", "Scale"):
        return step("identity", scale=b["a"])
    if is_a(b, "Base", "ComposedFunction"):
        return _steps(b.field_or_parameter("inner", 1)) + _steps(b.field_or_parameter("outer", 0))
    if is_a(b, "Base", "Fix1", "Fix") and is_a(b.field_or_parameter("f", -2), "Base", "broadcast"):
        return _steps(b.field_or_parameter("x", -1))
    if is_a(b, "Bijectors", "Inverse") and is_a(
        b.field_or_parameter("orig", 0), "Bijectors", "Logit"
    ):
        low, high = b["orig"].values()
        return step("logistic", low, high - low)
    raise UnknownValueError(type_name(b))


def transform_of(bijector: Stored) -> Record:
    """The record of a bijector from the unconstrained scale."""
    record: Record = {"kind": "identity", "loc": 0.0, "scale": 1.0}
    plain = dict(record)
    for step in _steps(bijector):
        if step["kind"] != "identity" and record != plain:
            raise UnknownValueError(type_name(bijector))
        record = {
            "kind": record["kind"] if step["kind"] == "identity" else step["kind"],
            "loc": step["loc"] + step["scale"] * record["loc"],
            "scale": step["scale"] * record["scale"],
        }
    return record


class Dense(NamedTuple):
    n_out: int
    bias: bool
    activation: str


class Dropout(NamedTuple):
    """`factor` is what the layer multiplies by in prediction."""

    factor: float


Layer = Dense | Dropout | str  # a string is an activation on its own


def _activation(function: Struct) -> str:
    known = _ACTIVATIONS.get(function.type.package, {})
    if function.type.short not in known:
        raise UnknownValueError(f"the activation {function.type}")
    return known[function.type.short]


def _layers(layer: Stored) -> Iterator[Layer]:
    """The layers of a chain, from any of the three engines."""
    if is_a(layer, "SimpleChains", "SimpleChain"):
        for entry in layer.field_or_parameter("layers", 1):
            yield from _layers(entry)
    elif is_a(layer, "Lux", "Chain") or is_a(layer, "Flux", "Chain"):
        for entry in entries_of(layer["layers"]):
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


def _chain(app: Stored) -> Stored:
    if is_a(app, HVI, "SimpleChainsApplicator"):
        return app.field_or_parameter("m", 0)
    if is_a(app, HVI, "LuxApplicator"):
        return app["stateful_layer_test"]["model"]
    if is_a(app, HVI, "FluxApplicator", "PartricFluxApplicator"):
        return app["rebuild"]["model"]
    raise UnknownValueError(f"the applicator {type_name(app)}")


def flat_weights(stored: Stored) -> np.ndarray:
    """The network's weights as one vector. Those fresh from SimpleChains sit in a buffer."""
    if is_a(stored, "StrideArraysCore", "StrideArray", "StaticStrideArray"):
        stored = stored["data"]
    return as_numbers(stored)


def dense_layers(app: Stored, weights: np.ndarray, n_in: int) -> tuple[list[Record], bool]:
    """The records of the layers, and whether there was dropout between them.

    All three engines store each weight matrix column by column, followed by its bias.
    """
    layers: list[Record] = []
    used, factor, dropout = 0, 1.0, False
    for layer in _layers(_chain(app)):
        if isinstance(layer, Dropout):
            factor, dropout = factor * layer.factor, True
        elif isinstance(layer, str):
            if not layers or layers[-1]["activation"] != "identity" or factor != 1:
                raise UnknownValueError("an activation that does not follow a linear layer")
            layers[-1]["activation"] = layer
        else:
            middle = used + n_in * layer.n_out
            end = middle + layer.bias * layer.n_out
            if end > len(weights):
                raise UnknownValueError(f"a chain with more than its {len(weights)} weights")
            weight = factor * weights[used:middle].reshape(n_in, layer.n_out)
            bias = weights[middle:end] if layer.bias else None
            layers.append({"weight": weight, "bias": bias, "activation": layer.activation})
            used, n_in, factor = end, layer.n_out, 1.0
    if used != len(weights) or factor != 1 or not layers:
        raise UnknownValueError("a chain whose dense layers do not account for its output")
    return layers, dropout
