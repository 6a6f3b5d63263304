"""The priors of the population's effects. Each states only its density, and JAX differentiates it.

An effect's values are normal around zero. They fall into independent blocks of one size, whose
covariances a few hyperparameters set. The last axis of hyperparameters runs over points.
"""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from hvi._data.batch import padded, parts
from hvi._devices.placement import host
from hvi._jax.arrays import namespace
from hvi._jax.programs import Programs
from hvi._jax.random import Stream, derive
from hvi._jax.tuning import unoptimised_options
from hvi._model.densities import Points
from hvi._model.parameters import Layout
from hvi._population.covariance import Covariance, constrained
from hvi._types import Array, PyTree, Seed

Hyper: TypeAlias = Float[np.ndarray, " free"]
Blocks: TypeAlias = Float[Any, "point block size size"]
Ends: TypeAlias = tuple[tuple[int, int], ...]
# By smoothness, the coefficients of p in the correlation p(z) exp(-z).
MATERN_POLYNOMIALS = {0.5: (1.0,), 1.5: (1.0, 1.0), 2.5: (1.0, 1.0, 1 / 3)}
JITTER = 1e-6  # added to a field's correlations, so that close knots can be factored
_STEP = 1e-6  # of the differences that give a covariance's slopes for the curvature
_POINTS_AT_ONCE = 64  # in a compiled call, whose own cost is then a small part
_ENTRIES_AT_ONCE = 1 << 14  # in their hyperparameters and covariances, so that padding costs little
_FEW_ENTRIES = 32  # of one point; with so few, optimising takes longer than all calls of a fit
_STATIC = {"static": True}


class Term(ABC):
    """The prior of one effect. It is a pytree.

    Attributes:
        by_node: Whether each node is a block, and all have one covariance. Otherwise each
            parameter is a block, over all nodes.
    """

    by_node: ClassVar[bool] = True

    @property
    @abstractmethod
    def start(self) -> Hyper:
        """The hyperparameters before a fit."""

    @property
    @abstractmethod
    def n_effect(self) -> int:
        """The site parameters that it shifts."""

    @abstractmethod
    def covariances(self, hyper: Points) -> Blocks:
        """That of each block, or one for all. It works in NumPy and in compiled code."""

    @abstractmethod
    def neg_log_prior(self, hyper: Points) -> Float[Array, " point"]:
        """Minus the log density of the hyperparameters, in compiled code."""

    @abstractmethod
    def draw_hypers(self, seed: Seed, rngs: Sequence[np.random.Generator], dtype: str) -> Points:
        """Draws from that density."""

    @property
    def n_sd(self) -> int:
        """How many of the first hyperparameters set an sd."""
        return min(self.n_effect, len(self.start))

    def positions(self, n_node: int) -> Int[np.ndarray, "effect node"]:
        """Where each value lies, counting through the blocks in turn."""
        every = np.arange(self.n_effect * n_node)
        return every.reshape(self.n_effect, n_node, order="F" if self.by_node else "C")

    def draw_values(
        self, rng: np.random.Generator, hyper: Hyper, n_node: int
    ) -> Float[np.ndarray, "effect node"]:
        """From the prior."""
        roots = np.linalg.cholesky(self.covariances(hyper[:, None])[0])
        noise = rng.standard_normal(self.n_effect * n_node).reshape(-1, roots.shape[-1], 1)
        return (roots @ noise).ravel()[self.positions(n_node)]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Exchangeable(Term):
    """The effects of sites, or of a group's levels: each has values from N(0, Omega)."""

    covariance: Covariance = field(metadata=_STATIC)

    @property
    def start(self) -> Hyper:
        return self.covariance.start

    @property
    def n_effect(self) -> int:
        return self.covariance.n_sd

    def covariances(self, hyper: Points) -> Blocks:
        root = namespace(hyper).moveaxis(self.covariance.root(hyper), -1, 0)
        return (root @ root.swapaxes(1, 2))[:, None]

    def neg_log_prior(self, hyper: Points) -> Float[Array, " point"]:
        return self.covariance.neg_log_prior(hyper)

    def draw_hypers(self, seed: Seed, rngs: Sequence[np.random.Generator], dtype: str) -> Points:
        return self.covariance.prior_draws(seed, rngs, dtype)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Known(Term):
    """The same with a covariance that is not fitted."""

    covariance: Float[np.ndarray, "effect effect"]

    @property
    def start(self) -> Hyper:
        return np.zeros(0)

    @property
    def n_effect(self) -> int:
        return len(self.covariance)

    def covariances(self, hyper: Points) -> Blocks:
        shape = hyper.shape[1], 1, *self.covariance.shape
        return namespace(self.covariance).broadcast_to(self.covariance, shape)

    def neg_log_prior(self, hyper: Points) -> Float[Array, " point"]:
        return jnp.zeros(hyper.shape[1])

    def draw_hypers(self, seed: Seed, rngs: Sequence[np.random.Generator], dtype: str) -> Points:
        return np.zeros((0, len(rngs)))


def matern(nu: float, scaled: Any) -> Any:
    """The correlation p(z) exp(-z), where z is sqrt(2 nu) times the distance in ranges."""
    z = math.sqrt(2 * nu) * scaled
    polynomial = 0.0
    for coefficient in reversed(MATERN_POLYNOMIALS[nu]):
        polynomial = polynomial * z + coefficient
    return polynomial * namespace(z).exp(-z)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class MaternFields(Term):
    """A field for each effect. The hyperparameters are those of the sds, and then of the ranges."""

    distance: Float[np.ndarray, "node node"]
    sds: Covariance = field(metadata=_STATIC)
    range_prior: Layout = field(metadata=_STATIC)
    nu: float = field(metadata=_STATIC)

    by_node = False

    @property
    def start(self) -> Hyper:
        """With short ranges. A long one is a mode of its own, where a field is just a level."""
        short = self.range_prior.loc - self.range_prior.scale
        return np.concatenate([self.sds.start, short.repeat(self.n_effect)])

    @property
    def n_effect(self) -> int:
        return self.sds.n_sd

    def covariances(self, hyper: Points) -> Blocks:
        (of_range,) = self.range_prior
        sd = self.sds.sd(hyper[: self.n_effect]).T[..., None, None]
        length = constrained(of_range.transform, hyper[self.n_effect :]).T[..., None, None]
        jitter = JITTER * namespace(hyper).eye(len(self.distance))[None, None]
        return sd**2 * (matern(self.nu, self.distance[None, None] / length) + jitter)

    def neg_log_prior(self, hyper: Points) -> Float[Array, " point"]:
        of_ranges = sum(self.range_prior.prior_terms(hyper[None, self.n_effect :]))
        return self.sds.neg_log_prior(hyper[: self.n_effect]) + jnp.sum(of_ranges, axis=0)

    def draw_hypers(self, seed: Seed, rngs: Sequence[np.random.Generator], dtype: str) -> Points:
        draws = np.arange(len(rngs), dtype=np.uint32)
        effects = np.arange(self.n_effect, dtype=np.uint32)
        ranges = self.range_prior.draw_prior(derive(seed, Stream.SIMULATOR), draws, effects, dtype)
        return np.vstack([self.sds.prior_draws(seed, rngs, dtype), np.asarray(ranges[0]).T])


def _prior(ends: Ends, terms: Sequence[Term], hyper: Points) -> tuple[Array, Array]:
    def total(hyper: Points) -> Array:
        pairs = zip(terms, ends, strict=True)
        return jnp.sum(jnp.stack([term.neg_log_prior(hyper[a:b]) for term, (a, b) in pairs]), 0)

    prior, pull_back = jax.vjp(total, hyper)
    return prior, pull_back(jnp.ones_like(prior))[0]


def _pulled_back(ends: Ends, terms: Sequence[Term], hyper: Points, slopes: list[Blocks]) -> Array:
    def covariances(hyper: Points) -> list[Blocks]:
        return [term.covariances(hyper[a:b]) for term, (a, b) in zip(terms, ends, strict=True)]

    return jax.vjp(covariances, hyper)[1](slopes)[0]


class Terms:
    """Several terms, whose hyperparameters stand in turn in one vector.

    Attributes:
        parts: Where each term's lie.
    """

    def __init__(self, programs: Programs, each: Sequence[Term]) -> None:
        self.each = tuple(each)
        self._programs = programs
        ends = np.cumsum([0, *(len(term.start) for term in each)]).tolist()
        self._ends = tuple(itertools.pairwise(ends))
        self.parts = [slice(*pair) for pair in self._ends]
        self.size: int = ends[-1]

    @property
    def sds(self) -> Int[np.ndarray, " sd"]:
        """Which hyperparameters set an sd."""
        pairs = zip(self.each, self.parts, strict=True)
        return np.concatenate([part.start + np.arange(term.n_sd) for term, part in pairs])

    def covariances(self, hyper: Points) -> list[Blocks]:
        pairs = zip(self.each, self.parts, strict=True)
        return [term.covariances(hyper[part]) for term, part in pairs]

    def slopes(self, k: int, hyper: Hyper) -> Blocks:
        """Those of term k's covariances, with a point for each of its hyperparameters."""
        own = hyper[self.parts[k], None]
        moved = self.each[k].covariances(own + _STEP * np.eye(len(own)))
        return (moved - self.each[k].covariances(own)) / _STEP

    def _compiled(
        self, function: Callable[..., PyTree], hyper: Points, *slopes: list[Blocks]
    ) -> PyTree:
        """`function` in float64, always at the same number of points, so that it compiles once."""
        n_entry = len(hyper) + sum(a[0].size for a in jax.tree.leaves(slopes))
        width = int(np.clip(_ENTRIES_AT_ONCE // n_entry, 1, _POINTS_AT_ONCE))
        options = unoptimised_options() if n_entry <= _FEW_ENTRIES else {}
        compiled = self._programs.jit(function, self._ends, compiler_options=options)
        results = []
        with jax.enable_x64(), jax.default_device(host().devices[0]):
            for part in parts(hyper.shape[1], width):
                at = part.start + padded(part.stop - part.start, width)
                own = [[a[at] for a in each] for each in slopes]
                results.append(jax.device_get(compiled(self.each, hyper[:, at], *own)))
        return jax.tree.map(lambda *a: np.concatenate(a, -1)[..., : hyper.shape[1]], *results)

    def neg_log_prior(self, hyper: Points) -> tuple[Float[np.ndarray, " point"], Points]:
        """Minus the log density of the hyperparameters, and its gradient."""
        if not self.size:
            return np.zeros(hyper.shape[1]), hyper
        return self._compiled(_prior, hyper)

    def pull_back(self, hyper: Points, slopes: list[Blocks]) -> Points:
        """The gradient in the hyperparameters of what has these slopes in the covariances."""
        if not self.size:
            return hyper
        return self._compiled(_pulled_back, hyper, slopes)
