"""The estimated parameters: their names, priors, transforms and correlation blocks."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jaxtyping import Float, Integer
from numpy.typing import ArrayLike

from hvi._devices.placement import BY_DRAW, BY_PARTICLE
from hvi._errors import listing
from hvi._jax.coordinates import are_few, each, joined, total
from hvi._jax.random import Stream, derive, key_of, normals
from hvi._model.priors import Z95, default_transform, normal_form, unconstrained_quantiles
from hvi._model.transforms import Transform, Transforms, as_transform
from hvi._types import Array, Arrays, Coordinates, PyTree, Seed

Blocks = tuple[tuple[int, ...], ...]
_MOST_TRIES = 10_000
# Priors whose parameters can be stacked, so that one density serves all of a kind.
_STACKABLE = (
    dist.Beta, dist.Cauchy, dist.Exponential, dist.Gamma, dist.HalfCauchy, dist.HalfNormal,
    dist.InverseGamma, dist.Laplace, dist.LeftTruncatedDistribution, dist.LogNormal,
    dist.LogUniform, dist.Normal, dist.RightTruncatedDistribution, dist.StudentT,
    dist.TwoSidedTruncatedDistribution, dist.Uniform, dist.Weibull,
)  # fmt: skip


class Zeta(NamedTuple):
    """Draws on the unconstrained scale: all that crosses from stage M to stage P."""

    P: Float[Array, "par_P particle"]
    M: Float[Array, "par_M particle site"]


ZETA_AXES = Zeta(BY_PARTICLE, BY_DRAW)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Parameter:
    """One estimated parameter.

    `loc` and `scale` give the normal through its prior's 5% and 95% quantiles on the
    unconstrained scale. `prior` is None where that normal is the prior exactly.
    """

    name: str
    transform: Transform
    loc: float
    scale: float
    prior: Any = field(default=None, compare=False)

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
        if np.ndim(start) or np.asarray(start).dtype.kind not in "iuf":
            raise ValueError(
                f"The start of {self.name!r} must be one number, got {start!r}. Name each "
                "element of a vector as a parameter of its own."
            )
        natural = self.transform if self.prior is None else default_transform(self.name, self.prior)
        for what, onto in (("prior's support", natural), ("transform's range", self.transform)):
            if not np.isfinite(onto.inverse(start)):
                low, high = sorted(onto.on_host([-np.inf, np.inf]).tolist())
                raise ValueError(
                    f"The start {self.name} = {start} is outside its {what}, ({low:g}, {high:g}). "
                    "Choose a start strictly inside it, or change the prior or transform."
                )
        return float(self.transform.inverse(start))

    def draw_prior(self, dtype: str, seed: Seed) -> Float[Array, ""]:
        """zeta from `prior`. A transform that covers part of its support cuts it off there."""
        prior = jax.tree.map(lambda a: np.asarray(a, dtype), self.prior)

        def attempt(so_far: PyTree) -> tuple[Array, Array]:
            theta = prior.sample(jax.random.fold_in(key_of(seed), so_far[0]))
            return so_far[0] + np.int32(1), self.transform.traced_inverse(theta).astype(dtype)

        def outside(so_far: PyTree) -> Array:
            return jnp.isnan(so_far[1]) & (so_far[0] < _MOST_TRIES)

        first: PyTree = np.int32(0), np.array(np.nan, dtype)
        return jax.lax.while_loop(outside, attempt, first)[1]


@dataclass(frozen=True)
class _Unrolled:
    """A layout's arithmetic, parameter by parameter."""

    parameters: tuple[Parameter, ...]

    def theta(self, zeta: Coordinates) -> Coordinates:
        return [p.transform(zeta[k]) for k, p in enumerate(self.parameters)]

    def prior_terms(self, zeta: Coordinates) -> tuple[Any, Any]:
        return (
            sum(p.neg_log_prior(zeta[k]) for k, p in enumerate(self.parameters)),
            -sum(p.transform.log_jacobian(zeta[k]) for k, p in enumerate(self.parameters)),
        )


@dataclass(frozen=True)
class _Batched:
    """The same on whole arrays, with one piece of program for each kind of prior or transform."""

    parameters: tuple[Parameter, ...]

    @property
    def _transforms(self) -> Transforms:
        return Transforms(tuple(p.transform for p in self.parameters))

    def theta(self, zeta: Coordinates) -> Coordinates:
        return self._transforms(joined(zeta))

    def prior_terms(self, zeta: Coordinates) -> tuple[Any, Any]:
        zeta = joined(zeta)
        log_jacobian = self._transforms.log_jacobian(zeta)

        def normal(z: Array, jacobian: Array, loc: float, scale: float, counts: float) -> Array:
            z = (z - loc) * (counts / scale)
            return 0.5 * z * z + counts * (jnp.log(scale * math.sqrt(2 * math.pi)) + jacobian)

        numbers = [(p.loc, p.scale, float(p.prior is None)) for p in self.parameters]
        terms = each(normal, zeta, log_jacobian, numbers=list(zip(*numbers, strict=True)))
        return total(terms) + self._other_priors(zeta), -total(log_jacobian)

    def _other_priors(self, zeta: Float[Array, "par ..."]) -> Any:
        """Minus the log density of the priors that are not normal in zeta."""
        kinds: dict[object, list[int]] = {}
        for k, p in enumerate(self.parameters):
            if p.prior is not None:
                kind = jax.tree.structure(p.prior) if type(p.prior) in _STACKABLE else k
                kinds.setdefault(kind, []).append(k)

        def term(rows: list[int]) -> Array:
            own = tuple(self.parameters[k] for k in rows)
            if len(own) == 1:
                return own[0].neg_log_prior(zeta[rows[0]])
            priors = jax.tree.map(lambda *a: np.array(a, zeta.dtype), *(p.prior for p in own))
            theta = _Batched(own).theta(zeta[np.array(rows)])
            log_density = jax.vmap(lambda prior, value: prior.log_prob(value))(priors, theta)
            return -jnp.sum(log_density, axis=0).astype(zeta.dtype)

        return sum(map(term, kinds.values()))


@dataclass(frozen=True)
class Layout:
    """How named parameters lie along one flat axis of unconstrained coordinates, zeta.

    Attributes:
        blocks: The coordinates that may be correlated, by position.
    """

    parameters: tuple[Parameter, ...]
    blocks: Blocks = ()

    def __iter__(self) -> Iterator[Parameter]:
        return iter(self.parameters)

    def __len__(self) -> int:
        """The number of coordinates."""
        return len(self.parameters)

    @property
    def labels(self) -> tuple[str, ...]:
        """The name of each coordinate."""
        return tuple(p.name for p in self)

    @property
    def loc(self) -> Float[np.ndarray, " par"]:
        return np.array([p.loc for p in self])

    @property
    def scale(self) -> Float[np.ndarray, " par"]:
        return np.array([p.scale for p in self])

    @property
    def meanings(self) -> list[tuple[str, Transform]]:
        """A fitted coordinate means the same in another layout only if this is the same there."""
        return [(p.name, p.transform) for p in self]

    @property
    def _form(self) -> _Unrolled | _Batched:
        return (_Unrolled if are_few(self) else _Batched)(self.parameters)

    def constrain(self, zeta: Coordinates) -> Arrays:
        """theta by name."""
        return dict(zip(self.labels, self._form.theta(zeta), strict=True))

    def stacked(self, zeta: Float[Array, "par ..."]) -> Float[Array, "... par"]:
        """theta, in the order of `labels`."""
        if not self.parameters:
            return jnp.moveaxis(zeta, 0, -1)
        return jnp.stack(self._form.theta(zeta), axis=-1)

    def on_host(self, zeta: Coordinates) -> dict[str, np.ndarray]:
        """`constrain` in NumPy float64."""
        return {p.name: p.transform.on_host(zeta[k]) for k, p in enumerate(self)}

    def unconstrain(self, starts: Mapping[str, float]) -> Float[np.ndarray, " par"]:
        """zeta for start values by name."""
        return np.array([p.unconstrain(starts[p.name]) for p in self])

    def inverse(self, theta: Float[np.ndarray, "... par"]) -> list[np.ndarray]:
        """The coordinates of what `stacked` gave, in NumPy float64."""
        return [p.transform.inverse(theta[..., k]) for k, p in enumerate(self)]

    def pull_back(self, zeta: Coordinates, theta_bar: Mapping[str, ArrayLike]) -> list[np.ndarray]:
        """The cotangent of each coordinate, named those of theta, in NumPy."""
        return [
            np.asarray(theta_bar[p.name]) * p.transform.slope(np.asarray(zeta[k]))
            for k, p in enumerate(self)
        ]

    def prior_terms(self, zeta: Coordinates) -> tuple[Any, Any]:
        """Minus the log prior of theta, and minus the log Jacobian of the transforms."""
        return self._form.prior_terms(zeta)

    def draw_prior(
        self, seed: Seed, draws: Integer[Array, " draw"], sites: Integer[Array, " site"], dtype: str
    ) -> Float[Array, "par draw site"]:
        """zeta from the priors, as a function of the seed and the numbers of draw and site."""
        eps, zeta = normals(seed, len(self), draws, sites, dtype), list[Array]()
        for k, p in enumerate(self):
            if p.prior is None:
                zeta.append(p.loc + p.scale * eps[k])
            else:
                seeds = derive(derive(seed, Stream.SIMULATOR, k), draws[:, None], sites[None])
                one = functools.partial(p.draw_prior, dtype)
                zeta.append(jax.vmap(jax.vmap(one, 1), 1)(seeds))
        return jnp.stack(zeta) if zeta else eps


@dataclass(frozen=True)
class Parameters:
    """The global (P) and site (M) parameters. `pbm_covars` holds positions in P."""

    P: Layout
    M: Layout
    pbm_covars: tuple[int, ...]

    @property
    def both(self) -> Layout:
        """The globals, and then the site parameters."""
        return Layout((*self.P, *self.M))

    @property
    def names_P(self) -> tuple[str, ...]:
        return self.P.labels

    @property
    def names_M(self) -> tuple[str, ...]:
        return self.M.labels


def parameter_of(name: str, prior: object, chosen: object) -> Parameter:
    if not isinstance(prior, dist.Distribution):
        raise TypeError(
            f"The prior of {name!r} is {prior!r}. Give an instance from numpyro.distributions, "
            "such as LogNormal(0.0, 1.0)."
        )
    if prior.shape() != () or prior.support.is_discrete:
        raise ValueError(f"The prior of {name!r} must be a continuous distribution of one number.")
    transform = natural = default_transform(name, prior)
    if chosen is not None:
        transform = as_transform(name, chosen)
    normal = normal_form(name, prior)
    if normal is not None and normal[0] == transform:
        if not (math.isfinite(normal[1]) and 0 < normal[2] < math.inf):
            raise ValueError(f"The prior of {name!r} needs a finite mean and a positive sd.")
        return Parameter(name, transform, normal[1], normal[2])
    low, high = unconstrained_quantiles(name, prior, transform)
    if not np.isfinite(natural.inverse(transform.on_host([low, high]))).all():
        raise ValueError(f"The transform of {name!r} leaves its prior's support. Use the default.")
    loc, scale = (low + high) / 2, (high - low) / (2 * Z95)
    return Parameter(name, transform, loc, scale, prior)


def _blocks(names: Sequence[str], cor_blocks: Sequence[Sequence[str]] | None) -> Blocks:
    """The blocks within one group, by position. A parameter in no block stands alone."""
    if cor_blocks is None:
        return (tuple(range(len(names))),) if names else ()
    named = [tuple(sorted(names.index(n) for n in b)) for b in cor_blocks if b and b[0] in names]
    alone = [(i,) for i in range(len(names)) if not any(i in block for block in named)]
    return tuple(sorted(named + alone))


def _check_blocks(
    cor_blocks: Sequence[Sequence[str]] | None,
    theta_P: Mapping[str, Any],
    theta_M: Mapping[str, Any],
) -> None:
    seen: set[str] = set()
    for block in cor_blocks or ():
        if not isinstance(block, tuple | list):
            raise TypeError('cor_blocks must be a list of name tuples, such as [("a", "b")].')
        if not (set(block) <= set(theta_P) or set(block) <= set(theta_M)):
            raise ValueError(
                f"The block {tuple(block)} must name only global parameters ({listing(theta_P)}) "
                f"or only site parameters ({listing(theta_M)}). Coupling links the two groups."
            )
        if seen & set(block) or len(set(block)) < len(block):
            raise ValueError(f"The block {tuple(block)} repeats a name. List each name once.")
        seen |= set(block)


def build_parameters(
    groups: Mapping[str, Mapping[str, Any]],
    priors: Mapping[str, Any],
    transforms: Mapping[str, Any] | None,
    cor_blocks: Sequence[Sequence[str]] | None,
    pbm_covars: Sequence[str],
    known: Mapping[str, Parameter],
) -> Parameters:
    """Check and combine `groups` (theta_P, theta_M, theta_fix) with their priors.

    Parameters that are `known` are taken as they are: some priors take a compilation to read.
    """
    owner: dict[str, str] = {}
    for group, values in groups.items():
        for name in values:
            if name in owner:
                raise ValueError(
                    f"{name!r} is in both {owner[name]} and {group}. Keep it in one of them."
                )
            owner[name] = group
    theta_P, theta_M = groups["theta_P"], groups["theta_M"]
    if not theta_M:
        raise ValueError("theta_M is empty. Name at least one parameter that varies by site.")
    if absent := [name for name in (*theta_P, *theta_M) if name not in priors]:
        raise ValueError(
            f"There is no prior for {listing(absent)}. Add one to priors, such as "
            "hvi.lognormal_from_mode(mode, q95=...), or move the parameter to theta_fix."
        )
    if unknown := [name for name in transforms or {} if name not in owner]:
        raise ValueError(f"transforms names {listing(unknown)}; parameters are {listing(owner)}.")
    if unknown := [name for name in pbm_covars if name not in theta_P]:
        raise ValueError(
            f"pbm_covars names {listing(unknown)}. Name only global parameters (theta_P) there."
        )
    _check_blocks(cor_blocks, theta_P, theta_M)

    def layout(names: list[str]) -> Layout:
        parameters = (
            known.get(name) or parameter_of(name, priors[name], (transforms or {}).get(name))
            for name in names
        )
        return Layout(tuple(parameters), _blocks(names, cor_blocks))

    P, M = layout(list(theta_P)), layout(list(theta_M))
    return Parameters(P, M, tuple(P.labels.index(name) for name in pbm_covars))
