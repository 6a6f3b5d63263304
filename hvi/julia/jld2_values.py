"""Arrays, priors and transforms of Julia's packages, as they are laid out in a JLD2 file."""

import math
from typing import Any

import numpy as np

from hvi.julia.exchange import Record
from hvi.julia.jld2 import Struct

HVI = "HybridVariationalInference"
Layout = dict[str, np.ndarray]


class UnknownValueError(ValueError):
    """A Julia value for which hvi has no counterpart. The message is its type."""


def type_name(value: Any) -> str:
    """What to call a value in a message."""
    return str(value.type) if isinstance(value, Struct) else type(value).__name__


def is_a(value: Any, package: str, *names: str) -> bool:
    """Whether `value` has one of these types, from `package` or an extension of it."""
    if not isinstance(value, Struct) or value.type.short not in names:
        return False
    own = value.type.package
    return own == package or (own.startswith(package) and own.endswith("Ext"))


def as_numbers(value: Any) -> np.ndarray:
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
        shape = (
            size.parameters if size.short == "Tuple" else size.parameters[1:] * size.parameters[0]
        )
        return as_numbers(value["data"]).reshape(shape, order="F")
    raise UnknownValueError(type_name(value))


def _viewed(parent: np.ndarray, indices: tuple[Any, ...]) -> np.ndarray:
    found = parent.ravel(order="F") if len(indices) == 1 else parent
    for axis in reversed(range(len(indices))):
        found = np.take(found, as_numbers(indices[axis]).astype(int) - 1, axis)
    return found


def layout_of(axis: Struct) -> Layout:
    """The positions of each component along an axis of a ComponentArray, in its own shape."""
    if axis.type.short != "Axis":
        return {}
    found = {}
    for name, index in axis.type.parameters[0].items():
        if not isinstance(index, Struct) or index.type.short != "ViewAxis":
            found[name] = as_numbers(index).astype(int) - 1
            continue
        positions, _, inner = index.type.parameters
        found[name] = as_numbers(positions).astype(int) - 1
        if inner.short == "ShapedAxis":
            found[name] = found[name].reshape(inner.parameters[0], order="F")
    return found


def components(vector: Struct) -> dict[str, np.ndarray]:
    """A ComponentVector by name."""
    layout = layout_of(vector["axes"][0])
    return {name: np.asarray(as_numbers(vector)[at]) for name, at in layout.items()}


def prior_of(prior: Any) -> Record:
    """The record of a prior from Distributions.jl."""
    if not isinstance(prior, Struct) or prior.type.package != "Distributions":
        raise UnknownValueError(type_name(prior))
    match prior.type.short, prior.values():
        case (
            (
                "Normal"
                | "LogNormal"
                | "LogitNormal"
                | "Cauchy"
                | "Laplace"
                | "Logistic"
                | "Gumbel"
            ) as family,
            [loc, scale],
        ):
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


def _steps(b: Any) -> list[Record]:
    """A bijector as a list of `loc + scale * kind(x)`, in the order in which they apply."""

    def step(kind: str, loc: Any = 0.0, scale: Any = 1.0) -> list[Record]:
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


def transform_of(bijector: Any) -> Record:
    """The record of a bijector from the unconstrained scale."""
    found: Record = {"kind": "identity", "loc": 0.0, "scale": 1.0}
    plain = dict(found)
    for step in _steps(bijector):
        if step["kind"] != "identity" and found != plain:
            raise UnknownValueError(type_name(bijector))
        found = {
            "kind": found["kind"] if step["kind"] == "identity" else step["kind"],
            "loc": step["loc"] + step["scale"] * found["loc"],
            "scale": step["scale"] * found["scale"],
        }
    return found
