"""Maps from observations to standardised residuals and back, in which errors can be learned."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpyro.distributions as dist
from jaxtyping import Bool, Float
from numpyro.distributions import constraints, transforms

from hvi._types import Array

Map = Callable[[Float[Array, " obs"]], Float[Array, " obs"]]

_LOCATION_SCALE = (
    *(dist.Normal, dist.StudentT, dist.Cauchy, dist.SoftLaplace, dist.Laplace),
    *(dist.AsymmetricLaplace, dist.Logistic, dist.Gumbel),
)


class Standardiser(NamedTuple):
    """The maps for one site's predictions. Every real residual must give a possible observation.

    Attributes:
        residuals: From observations to residuals that have a centre near 0 and a size near 1.
        observations: The way back.
        censored: Which observations say only that the residual is no larger. None means none.
        is_normal: Whether the residuals are standard normal under the likelihood, but for that.
    """

    residuals: Map
    observations: Map
    censored: Callable[[Float[Array, " obs"]], Bool[Array, " obs"]] | None = None
    is_normal: bool = False


def by_location_and_scale(location: Array, scale: Array, is_normal: bool) -> Standardiser:
    return Standardiser(
        lambda y: (y - location) / scale, lambda z: location + scale * z, is_normal=is_normal
    )


def _through(transform: transforms.Transform, inner: Standardiser | None) -> Standardiser | None:
    """For observations that are a transform of those which `inner` is for."""
    if inner is None or transform.domain.event_dim:
        return None
    return inner._replace(
        residuals=lambda y: inner.residuals(transform.inv(y)),
        observations=lambda z: transform(inner.observations(z)),
    )


def _by_moments(distribution: dist.Distribution) -> Standardiser | None:
    """Unconstrained, around the mean and with the sd that the delta method gives there."""
    try:
        onto = transforms.biject_to(distribution.support)
        mean = distribution.mean
        variance = distribution.var if hasattr(distribution, "var") else distribution.variance
    except NotImplementedError:
        return None
    centre = onto.inv(mean)
    scale = jnp.sqrt(variance) * jnp.exp(-onto.log_abs_det_jacobian(centre, mean))
    return _through(onto, by_location_and_scale(centre, scale, is_normal=False))


def standardiser_of(distribution: dist.Distribution) -> Standardiser | None:
    """That of a continuous distribution of numbers. None if it has no location or moments."""
    if isinstance(distribution, _LOCATION_SCALE):
        is_normal = isinstance(distribution, dist.Normal)
        return by_location_and_scale(distribution.loc, distribution.scale, is_normal)
    if isinstance(distribution, dist.ExpandedDistribution):
        return standardiser_of(distribution.base_dist)
    if isinstance(distribution, dist.TransformedDistribution):
        inner = standardiser_of(distribution.base_dist)
        for transform in distribution.transforms:
            inner = _through(transform, inner)
        return inner
    support = distribution.support
    if constraints.is_dependent(support) or support.is_discrete or support.event_dim:
        return None
    return _by_moments(distribution)
