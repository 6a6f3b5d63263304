"""The objects that a file can name. Loading builds these, from numbers, and nothing else.

Each is recorded as `{"type": name, argument: value, ...}`, by the public arguments of its
constructor, so that a file outlives changes inside NumPyro. Entries may be added, never changed.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints
from numpyro.distributions import transforms as nt

from hvi._guide import approximations
from hvi._guide.shared.field import Matern
from hvi._guide.shared.groups import Group
from hvi._model.adaptive import AdaptiveRegression
from hvi._model.likelihood import JointLikelihood, ar1_likelihood, neg_logden_indep_normal
from hvi._model.network import MLP
from hvi._model.skewed import Skewed, SkewedAR1
from hvi._model.transforms import Transform

SUPPLIED = {"type": "supplied"}  # stands for an object that the caller of `load` must give

_PRIORS = {
    "AsymmetricLaplace": "loc scale asymmetry",
    "Beta": "concentration1 concentration0",
    "BetaProportion": "mean concentration",
    "Cauchy": "loc scale",
    "Chi2": "df",
    "Dirichlet": "concentration",
    "Exponential": "rate",
    "FoldedDistribution": "base_dist",
    "Gamma": "concentration rate",
    "Gompertz": "concentration rate",
    "Gumbel": "loc scale",
    "HalfCauchy": "scale",
    "HalfNormal": "scale",
    "Independent": "base_dist reinterpreted_batch_ndims",
    "InverseGamma": "concentration rate",
    "Kumaraswamy": "concentration1 concentration0",
    "Laplace": "loc scale",
    "LeftTruncatedDistribution": "base_dist low",
    "LeftTruncatedGamma": "base_dist low",
    "LogNormal": "loc scale",
    "LogUniform": "low high",
    "Logistic": "loc scale",
    "Normal": "loc scale",
    "Pareto": "scale alpha",
    "RightTruncatedDistribution": "base_dist high",
    "RightTruncatedGamma": "base_dist high",
    "SoftLaplace": "loc scale",
    "StudentT": "df loc scale",
    "TransformedDistribution": "base_dist transforms",
    "TwoSidedTruncatedDistribution": "base_dist low high",
    "TwoSidedTruncatedGamma": "base_dist low high",
    "Uniform": "low high",
    "Weibull": "scale concentration",
}
_TRANSFORMS = {
    "AffineTransform": "loc scale domain",
    "ComposeTransform": "parts",
    "ExpTransform": "domain",
    "IdentityTransform": "",
    "OrderedTransform": "",
    "PowerTransform": "exponent",
    "SigmoidTransform": "",
    "SoftplusTransform": "",
    "StickBreakingTransform": "",
}
_APPROXIMATIONS = {
    "MeanHVIApproximation": "coupling",
    "MeanScalingHVIApproximation": "coupling blocks",
    "MeanVarSepHVIApproximation": "coupling",
    "SiteEffectsApproximation": "coupling weight_prior_sd effects sd_priors groups spatial",
}
_DOMAINS = ("real", "positive", "nonnegative", "unit_interval", "ordered_vector")


class _Entry(NamedTuple):
    kind: type
    arguments: list[str]
    build: Callable[..., Any]


def _prior_builder(kind: type) -> Callable[..., Any]:
    """Arguments go by position, since NumPyro names some of them unlike its attributes."""
    return lambda *args: kind(*args, validate_args=False)


def _by_name(kind: type, arguments: str) -> _Entry:
    names = arguments.split()
    return _Entry(kind, names, lambda *args: kind(**dict(zip(names, args, strict=True))))


_ENTRIES = {
    **{
        name: _Entry(kind, arguments.split(), _prior_builder(kind))
        for name, arguments in _PRIORS.items()
        if (kind := getattr(dist, name, None)) is not None
    },
    **{name: _by_name(getattr(nt, name), args) for name, args in _TRANSFORMS.items()},
    **{k: _by_name(getattr(approximations, k), args) for k, args in _APPROXIMATIONS.items()},
    "ExpandedDistribution": _Entry(
        dist.ExpandedDistribution,
        ["base_dist", "batch_shape"],
        lambda base, shape: dist.ExpandedDistribution(base, tuple(shape)),
    ),
    "MultivariateNormal": _by_name(dist.MultivariateNormal, "loc scale_tril"),
    "greater_than": _by_name(constraints.greater_than, "lower_bound"),
    "greater_than_eq": _by_name(constraints.greater_than_eq, "lower_bound"),
    "less_than": _by_name(constraints.less_than, "upper_bound"),
    "interval": _by_name(constraints.interval, "lower_bound upper_bound"),
    "Transform": _by_name(Transform, "kind loc scale"),
    "Skewed": _by_name(Skewed, "sd power growth offset"),
    "SkewedAR1": _by_name(SkewedAR1, "sd power growth offset rho time"),
    "Group": _by_name(Group, "name effects sd_priors"),
    "Matern": _by_name(Matern, "nu effects sd_priors range_prior n_knot"),
    "MLP": _by_name(MLP, "weights biases activations"),
    "AdaptiveRegression": _by_name(AdaptiveRegression, "weights features"),
}
_NAMES = {entry.kind: name for name, entry in _ENTRIES.items()}
_CONSTANTS = {name: getattr(constraints, name) for name in _DOMAINS}
_CONSTANTS["neg_logden_indep_normal"] = neg_logden_indep_normal


class _Unlisted(Exception):
    """An object, or a part of it, is not in the catalogue."""


def _record(value: Any) -> Any:
    if isinstance(value, str | bool | int | float | np.generic | None):
        return value
    if isinstance(value, np.ndarray | jax.Array):
        return np.asarray(value)[()]
    if isinstance(value, list | tuple):
        return [_record(item) for item in value]
    if isinstance(value, dict):
        return {"type": "dict", "items": _record(list(value.items()))}
    for name, constant in _CONSTANTS.items():
        if value is constant:
            return {"type": name}
    if type(value) is JointLikelihood:
        arguments = {name: getattr(value.fn, name, None) for name in ("rho", "sd", "time")}
        named: Any = {k: v if isinstance(v, str) else None for k, v in arguments.items()}
        if value == ar1_likelihood(**named):
            return {"type": "ar1_likelihood", **named}
    if type(value) not in _NAMES or (type(value) is Transform and value.kind == "custom"):
        raise _Unlisted
    name = _NAMES[type(value)]
    return {"type": name} | {k: _record(getattr(value, k)) for k in _ENTRIES[name].arguments}


def record_of(value: object) -> Any:
    """The record of a prior, transform, approximation, likelihood or network; or `SUPPLIED`."""
    try:
        return _record(value)
    except _Unlisted:
        return SUPPLIED


def is_supplied(record: object) -> bool:
    return isinstance(record, dict) and record["type"] == SUPPLIED["type"]


def build(record: object) -> Any:
    """The reverse of `record_of`."""
    if isinstance(record, list):
        return [build(item) for item in record]
    if not isinstance(record, dict):
        return record
    name = record["type"]
    if name in _CONSTANTS:
        return _CONSTANTS[name]
    if name == "dict":
        return dict(build(record["items"]))
    if name == "ar1_likelihood":
        return ar1_likelihood(record["rho"], sd=record["sd"], time=record["time"])
    if name not in _ENTRIES:
        raise ValueError(f"it names {name!r}, which this hvi or its NumPyro does not know")
    return _ENTRIES[name].build(*(build(record[k]) for k in _ENTRIES[name].arguments))
