"""One unconstrained coordinate with its prior and transform, and arithmetic on many of them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jaxtyping import Float

from hvi._jax.coordinates import are_few, each, joined, total
from hvi._jax.random import key_of
from hvi._model.priors import (
    default_transform,
    mended,
    normal_form,
    normal_through,
    unconstrained_quantiles,
)
from hvi._model.transforms import Transform, Transforms, as_transform
from hvi._types import Array, Coordinates, PyTree, Seed

_MOST_TRIES = 10_000
# Priors whose parameters can be stacked, so that one density serves all of a kind.
_STACKABLE = (
    dist.Beta, dist.Cauchy, dist.Exponential, dist.Gamma, dist.HalfCauchy, dist.HalfNormal,
    dist.InverseGamma, dist.Laplace, dist.LeftTruncatedDistribution, dist.LogNormal,
    dist.LogUniform, dist.Normal, dist.RightTruncatedDistribution, dist.StudentT,
    dist.TwoSidedTruncatedDistribution, dist.Uniform, dist.Weibull, dist.ImproperUniform,
)  # fmt: skip


@dataclass(frozen=True)
class Coordinate:
    """One estimated number.

    `loc` and `scale` give the normal through its prior's 5% and 95% quantiles on the
    unconstrained scale. `prior` is None where that normal is the prior exactly. `skew` is how far
    the prior's median lies above `loc`.
    """

    name: str
    transform: Transform
    loc: float
    scale: float
    prior: Any = field(default=None, compare=False)
    skew: float = field(default=0.0, compare=False)

    def neg_log_prior(self, zeta: Array) -> Array:
        """Minus the prior's log density at theta = T(zeta)."""
        if self.prior is None:
            constant = math.log(self.scale * math.sqrt(2 * math.pi))
            z = (zeta - self.loc) * (1 / self.scale)
            return 0.5 * z * z + constant + self.transform.log_jacobian(zeta)
        prior = jax.tree.map(lambda a: np.asarray(a, zeta.dtype), self.prior)
        return -prior.log_prob(self.transform(zeta)).astype(zeta.dtype)

    def unconstrain(self, start: float) -> float:
        """zeta for a start value, which must lie inside the support."""
        natural = self.transform if self.prior is None else default_transform(self.name, self.prior)
        for what, onto in (("prior's support", natural), ("transform's range", self.transform)):
            if not np.isfinite(onto.inverse(start)):
                low, high = sorted(onto.on_host([-np.inf, np.inf]).tolist())
                raise ValueError(
                    f"The start {self.name} = {start} is outside its {what}, ({low:g}, {high:g}). "
                    "Choose a start strictly inside it, or change the prior or transform."
                )
        return float(self.transform.inverse(start))

    def prior_quantiles(self, tail: float) -> Float[np.ndarray, " 3"]:
        """theta at the prior's quantiles `tail`, 0.5 and `1 - tail`."""
        levels = tail, 0.5, 1 - tail
        if self.prior is None:
            zeta = [NormalDist(self.loc, self.scale).inv_cdf(level) for level in levels]
        else:
            zeta = unconstrained_quantiles(self.name, self.prior, self.transform, levels)
        return np.sort(self.transform.on_host(zeta))

    def draw_prior(self, dtype: str, seed: Seed) -> Float[Array, ""]:
        """zeta from `prior`. A transform that covers part of its support cuts it off there."""
        prior = jax.tree.map(lambda a: np.asarray(a, dtype), self.prior)
        return first_inside(
            lambda key: self.transform.traced_inverse(prior.sample(key)), (), dtype, seed
        )


def first_inside(
    draw: Callable[[jax.Array], Array], shape: tuple[int, ...], dtype: str, seed: Seed
) -> Float[Array, "..."]:
    """The first `draw(key)` that has no NaN."""

    def attempt(so_far: PyTree) -> tuple[Array, Array]:
        zeta = draw(jax.random.fold_in(key_of(seed), so_far[0]))
        return so_far[0] + np.int32(1), zeta.astype(dtype)

    def outside(so_far: PyTree) -> Array:
        return jnp.isnan(so_far[1]).any() & (so_far[0] < _MOST_TRIES)

    first: PyTree = np.int32(0), np.full(shape, np.nan, dtype)
    return jax.lax.while_loop(outside, attempt, first)[1]


@dataclass(frozen=True)
class _Unrolled:
    """A layout's arithmetic, coordinate by coordinate."""

    coordinates: tuple[Coordinate, ...]

    def theta(self, zeta: Coordinates) -> Coordinates:
        return [p.transform(zeta[k]) for k, p in enumerate(self.coordinates)]

    def prior_terms(self, zeta: Coordinates) -> tuple[Any, Any]:
        return (
            sum(p.neg_log_prior(zeta[k]) for k, p in enumerate(self.coordinates)),
            -sum(p.transform.log_jacobian(zeta[k]) for k, p in enumerate(self.coordinates)),
        )


@dataclass(frozen=True)
class _Batched:
    """The same on whole arrays, with one piece of program for each kind of prior or transform."""

    coordinates: tuple[Coordinate, ...]

    @property
    def _transforms(self) -> Transforms:
        return Transforms(tuple(p.transform for p in self.coordinates))

    def theta(self, zeta: Coordinates) -> Coordinates:
        return self._transforms(joined(zeta))

    def prior_terms(self, zeta: Coordinates) -> tuple[Any, Any]:
        zeta = joined(zeta)
        log_jacobian = self._transforms.log_jacobian(zeta)

        def normal(z: Array, jacobian: Array, loc: float, scale: float, counts: float) -> Array:
            z = (z - loc) * (counts / scale)
            return 0.5 * z * z + counts * (jnp.log(scale * math.sqrt(2 * math.pi)) + jacobian)

        numbers = [(p.loc, p.scale, float(p.prior is None)) for p in self.coordinates]
        terms = each(normal, zeta, log_jacobian, numbers=list(zip(*numbers, strict=True)))
        return total(terms) + self._other_priors(zeta), -total(log_jacobian)

    def _other_priors(self, zeta: Float[Array, "par ..."]) -> Any:
        """Minus the log density of the priors that are not normal in zeta."""
        kinds: dict[object, list[int]] = {}
        for k, p in enumerate(self.coordinates):
            if p.prior is not None:
                kind = jax.tree.structure(p.prior) if type(p.prior) in _STACKABLE else k
                kinds.setdefault(kind, []).append(k)

        def term(rows: list[int]) -> Array:
            own = tuple(self.coordinates[k] for k in rows)
            if len(own) == 1:
                return own[0].neg_log_prior(zeta[rows[0]])
            priors = jax.tree.map(lambda *a: np.array(a, zeta.dtype), *(p.prior for p in own))
            theta = _Batched(own).theta(zeta[np.array(rows)])
            log_density = jax.vmap(lambda prior, value: prior.log_prob(value))(priors, theta)
            return -jnp.sum(log_density, axis=0).astype(zeta.dtype)

        return sum(map(term, kinds.values()))


def arithmetic_of(coordinates: tuple[Coordinate, ...]) -> _Unrolled | _Batched:
    """Their transforms and priors, in the form that suits their number."""
    return (_Unrolled if are_few(coordinates) else _Batched)(coordinates)


def coordinate_of(name: str, prior: dist.Distribution, chosen: object) -> Coordinate:
    """For a prior of one number, and the transform that the user chose or None."""
    prior = mended(prior)
    transform = natural = default_transform(name, prior)
    if chosen is not None:
        transform = as_transform(name, chosen)
    normal = normal_form(name, prior)
    if normal is not None and normal[0] == transform:
        if not (math.isfinite(normal[1]) and 0 < normal[2] < math.inf):
            raise ValueError(f"The prior of {name!r} needs a finite mean and a positive sd.")
        return Coordinate(name, transform, normal[1], normal[2])
    low, median, high = unconstrained_quantiles(name, prior, transform)
    if not np.isfinite(natural.inverse(transform.on_host([low, high]))).all():
        raise ValueError(f"The transform of {name!r} leaves its prior's support. Use the default.")
    loc, scale = normal_through(low, high)
    return Coordinate(name, transform, loc, scale, prior, median - loc)
