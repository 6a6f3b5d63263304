"""The families of priors that both languages know, with NumPyro's names for their parameters."""

import math
from typing import Any

import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import transforms as nt

from hvi._model.priors import normal_form
from hvi._model.transforms import Transform
from hvi.julia.exchange import Record

_PLAIN = {
    "Beta": ("concentration1", "concentration0"),
    "Cauchy": ("loc", "scale"),
    "Exponential": ("rate",),
    "Gamma": ("concentration", "rate"),
    "Gumbel": ("loc", "scale"),
    "HalfCauchy": ("scale",),
    "HalfNormal": ("scale",),
    "InverseGamma": ("concentration", "rate"),
    "Laplace": ("loc", "scale"),
    "Logistic": ("loc", "scale"),
    "LogNormal": ("loc", "scale"),
    "Normal": ("loc", "scale"),
    "StudentT": ("df", "loc", "scale"),
    "Uniform": ("low", "high"),
    "Weibull": ("scale", "concentration"),
}
_TRUNCATED = (
    dist.LeftTruncatedDistribution,
    dist.RightTruncatedDistribution,
    dist.TwoSidedTruncatedDistribution,
)


def prior_record(prior: Any) -> Record | None:
    """The family and parameters of a NumPyro prior, or None for another family."""
    family = type(prior).__name__
    if family in _PLAIN and type(prior) is getattr(dist, family):
        return {"family": family} | {k: float(getattr(prior, k)) for k in _PLAIN[family]}
    if type(prior) in _TRUNCATED and type(prior.base_dist) in (dist.Normal, dist.Cauchy):
        return {
            "family": "Truncated" + type(prior.base_dist).__name__,
            "loc": float(prior.base_dist.loc),
            "scale": float(prior.base_dist.scale),
            "low": float(getattr(prior, "low", -math.inf)),
            "high": float(getattr(prior, "high", math.inf)),
        }
    normal = normal_form("a parameter", prior)
    if normal is not None and normal[0] == Transform("logistic"):
        return {"family": "LogitNormal", "loc": normal[1], "scale": normal[2]}
    return None


def build_prior(record: Record) -> Any:
    """The reverse of `prior_record`."""
    family = record["family"]
    values: dict[str, Any] = {k: np.float64(v) for k, v in record.items() if k != "family"}
    if family == "LogitNormal":
        return dist.TransformedDistribution(dist.Normal(**values), nt.SigmoidTransform())
    if family in ("TruncatedNormal", "TruncatedCauchy"):
        values = {name: value for name, value in values.items() if np.isfinite(value)}
    elif family not in _PLAIN:
        raise ValueError(f"The prior family {family!r} is unknown. Update hvi.")
    return getattr(dist, family)(**values, validate_args=False)
