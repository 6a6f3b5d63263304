"""A covariance of effects as a point in free coordinates, with its prior.

The coordinates are one for each effect's sd, and then the `rho` of `families.Normal`. A last axis
runs over points. What a density needs works in NumPy and in compiled code alike.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from numpyro.distributions import Distribution
from scipy import special

from hvi._errors import listing
from hvi._jax.arrays import namespace
from hvi._model.densities import Points
from hvi._model.parameters import Blocks, Layout, parameter_of, require_prior
from hvi._model.priors import entry_priors, repeats_to
from hvi._model.transforms import Transform
from hvi._population.arrays import correlated_pairs
from hvi._population.shares import Shares
from hvi._sites.stacks import Matrices, Vectors, assigned, flip, times
from hvi._types import Array, Arrays, Seed

_LKJ = 2.0  # the shape of the correlations' prior; above 1, it keeps them away from 1 and -1


def constrained(transform: Transform, free: Array) -> Array:
    """`transform` in NumPy float64, or in compiled code."""
    return transform.on_host(free) if namespace(free) is np else transform(free)


@dataclass(frozen=True)
class Covariance:
    """How coordinates make Omega.

    Attributes:
        layout: The site parameters.
        effects: The positions of those that have an effect.
        sd_priors: The user's priors of some of their sds, named as the coordinates are.
        shares: Each other sd is exponential, and its mean square is its share of the variance of
            the parameter's prior. If the parameter stands outside the sharing, it is half-Cauchy,
            with that prior's sd as its scale.
    """

    layout: Layout
    effects: tuple[int, ...]
    sd_priors: Layout
    shares: Shares

    @cached_property
    def _blocks(self) -> Blocks:
        """By position among the effects."""
        own = ([self.effects.index(j) for j in b if j in self.effects] for b in self.layout.blocks)
        return tuple(tuple(block) for block in own if block)

    @cached_property
    def _pairs(self) -> tuple[np.ndarray, np.ndarray]:
        rows, columns = np.array(correlated_pairs(self._blocks), int).reshape(-1, 2).T
        return rows, columns

    @cached_property
    def _chosen(self) -> list[int]:
        """The effects that `sd_priors` is about, in its order."""
        return [self.effects.index(self.layout.labels.index(p.name)) for p in self.sd_priors]

    @cached_property
    def _transforms(self) -> list[Transform]:
        chosen = dict(zip(self._chosen, self.sd_priors, strict=True))
        return [chosen[k].transform if k in chosen else Transform("exp") for k in range(self.n_sd)]

    @property
    def n_sd(self) -> int:
        return len(self.effects)

    def __len__(self) -> int:
        """The number of coordinates."""
        return self.n_sd + len(self._pairs[0])

    def sd(self, omega: Vectors) -> Vectors:
        """Each effect's, (effect, point)."""
        each = [constrained(to, z) for to, z in zip(self._transforms, omega, strict=False)]
        return namespace(omega).stack(each) if each else omega[:0]

    def _unit_rows(self, omega: Vectors) -> Matrices:
        """The Cholesky factor of the correlations."""
        rows = np.repeat(np.eye(self.n_sd)[..., None], omega.shape[1], 2)
        rows = assigned(rows, self._pairs, omega[self.n_sd :])
        return rows / namespace(rows).sqrt((rows**2).sum(axis=1, keepdims=True))

    def root(self, omega: Points) -> Matrices:
        """The Cholesky factor of the effects' covariance, (effect, effect, point)."""
        return self.sd(omega)[:, None] * self._unit_rows(omega)

    def factor(self, omega: Points) -> Float[np.ndarray, "par effect point"]:
        """L, with L L' = Omega."""
        factor = np.zeros((len(self.layout), self.n_sd, omega.shape[1]))
        factor[list(self.effects)] = self.root(omega)
        return factor

    def matrix(self, omega: Points) -> Float[np.ndarray, "par par point"]:
        return times(factor := self.factor(omega), flip(factor))

    @cached_property
    def _spread_out(self) -> tuple[np.ndarray, np.ndarray]:
        """Where each effect lies among the parameters, and each correlation among all theirs."""
        every = correlated_pairs(self.layout.blocks)
        at = [
            every.index((self.effects[j], self.effects[i]))
            for j, i in zip(*self._pairs, strict=True)
        ]
        return np.eye(len(self.layout))[:, list(self.effects)], np.eye(len(every))[:, at]

    def values(self, omega: Float[Array, "free point"]) -> Arrays:
        """`log_var` and `rho`, also in compiled code. Without an effect, an sd is the prior's."""
        xp, (of_sd, of_rho) = namespace(omega), (a.astype(omega.dtype) for a in self._spread_out)
        rest = (2 * np.log(self.layout.scale) * (1 - of_sd.sum(axis=1))).astype(omega.dtype)
        return {
            "log_var": rest[:, None] + of_sd @ (2 * xp.log(self.sd(omega))),
            "rho": of_rho @ omega[self.n_sd :],
        }

    def of_values(self, values: Arrays) -> Float[np.ndarray, " free"]:
        """The reverse of `values` at one point. An sd is moved inside the bulk of its prior."""
        free = 0.5 * np.asarray(values["log_var"], float)[list(self.effects)]
        for k, p in zip(self._chosen, self.sd_priors, strict=True):
            ends = np.sort(p.transform.on_host(p.loc + p.scale * np.array([-4.0, 4.0])))
            free[k] = p.transform.inverse(np.clip(np.exp(free[k]), *ends))
        return np.concatenate([free, np.asarray(values["rho"], float) @ self._spread_out[1]])

    @property
    def start(self) -> Float[np.ndarray, " free"]:
        """With no correlation, and each sd at its own prior's centre or else the parameter's."""
        free = np.pad(np.log(self.layout.scale[list(self.effects)]), (0, len(self) - self.n_sd))
        free[self._chosen] = self.sd_priors.loc
        return free

    def mean(self, omega: Points) -> Float[np.ndarray, " free"]:
        """The point with the mean sds and correlations of these."""
        rows, sd = self._unit_rows(omega), self.sd(omega).mean(axis=1)
        factor = np.linalg.cholesky(times(rows, flip(rows)).mean(axis=-1))
        free = [to.inverse(value) for to, value in zip(self._transforms, sd, strict=True)]
        return np.concatenate([free, (factor / np.diag(factor)[:, None])[self._pairs]])

    @cached_property
    def _lkj(self) -> tuple[np.ndarray, np.ndarray]:
        """Under LKJ each row of rho is a multivariate t. Its power, and its number of entries."""
        power, width = np.zeros((2, self.n_sd))
        for block in self._blocks:
            power[list(block)], width[list(block)] = len(block) / 2 + _LKJ - 0.5, range(len(block))
        return power, width

    @cached_property
    def _default_priors(self) -> tuple[np.ndarray, np.ndarray, Float[np.ndarray, " sd"]]:
        """Which sds are exponential, which are half-Cauchy, and the scale of each."""
        at = list(self.effects)
        outside = np.array(self.shares.outside, bool)[at]
        chosen = np.isin(np.arange(self.n_sd), self._chosen)
        # An exponential's mean square is twice the square of its scale.
        factor = np.where(outside, 1, np.sqrt(self.shares.of_an_effect[at] / 2))
        return ~outside, outside & ~chosen, factor * self.layout.scale[at]

    def neg_log_default_priors(self, log_sd: Float[Array, "sd point"]) -> Float[Array, " point"]:
        """Minus the log density of the log of each sd that has no prior of the user's.

        With x an sd over its scale, an exponential gives x - log(x), and a half-Cauchy gives
        log(x + 1 / x) + log(pi / 2).
        """
        exponential, half_cauchy, scale = self._default_priors
        log_x = log_sd - np.log(scale[:, None], dtype=log_sd.dtype)
        light = log_x[np.flatnonzero(exponential)]
        heavy = log_x[np.flatnonzero(half_cauchy)]
        of_heavy = jnp.logaddexp(heavy, -heavy) + math.log(math.pi / 2)
        return jnp.sum(jnp.exp(light) - light, axis=0) + jnp.sum(of_heavy, axis=0)

    def neg_log_prior(self, omega: Float[Array, "free point"]) -> Float[Array, " point"]:
        """Minus the log density of the coordinates, in compiled code.

        Under LKJ a row of rho gives its power times log(1 + |row|**2).
        """
        dtype = omega.dtype
        power, width = self._lkj
        of_sds = self.neg_log_default_priors(omega[: self.n_sd])
        squares = np.eye(self.n_sd, dtype=dtype)[:, self._pairs[0]] @ omega[self.n_sd :] ** 2
        of_correlations = power.astype(dtype) @ jnp.log1p(squares)
        of_chosen = sum(self.sd_priors.prior_terms(omega[np.array(self._chosen, int)]))
        constant = special.gammaln(power - width / 2) - special.gammaln(power)
        constant += width / 2 * math.log(math.pi)
        return of_sds + of_correlations + of_chosen + float(constant.sum())

    def prior_draws(self, seed: Seed, rngs: Sequence[np.random.Generator], dtype: str) -> Points:
        """One point for each of `rngs`. The coordinates with `sd_priors` come from `seed`."""
        numbers, one = np.arange(len(rngs), dtype=np.uint32), np.zeros(1, np.uint32)
        chosen = np.asarray(self.sd_priors.draw_prior(seed, numbers, one, dtype))[..., 0].T
        return np.transpose(list(map(self._prior_draw, rngs, chosen)))

    def _prior_draw(self, rng: np.random.Generator, chosen: Float[np.ndarray, " sd"]) -> np.ndarray:
        """One point from the prior, given the coordinates that are drawn from `sd_priors`."""
        exponential, _, scale = self._default_priors
        heavy = np.abs(rng.standard_cauchy(self.n_sd))
        free = np.log(scale * np.where(exponential, rng.exponential(size=self.n_sd), heavy))
        free[self._chosen] = chosen
        (power, width), rows = self._lkj, self._pairs[0]
        spread = np.sqrt(rng.chisquare(2 * power - width))
        return np.concatenate([free, rng.standard_normal(len(rows)) / spread[rows]])


def sd_priors_by_label(layout: Layout, sd_priors: Mapping[str, object]) -> dict[str, object]:
    """The prior of one coordinate's sd goes before that of its whole array."""
    shapes = {p.name: p.free_shape for p in layout.parameters}
    by_label: dict[str, object] = {}
    for name, prior in sd_priors.items():
        at = layout.positions([name], "sd_priors", "parameters with an effect")
        labels, shape = [layout.labels[j] for j in at], shapes.get(name, ())
        suits = not isinstance(prior, Distribution) or repeats_to(prior, shape)
        if not (each := suits and entry_priors(require_prior(name, prior, shape), shape)):
            raise ValueError(
                f"sd_priors needs an independent prior for each of {listing(labels)}. Give "
                f"{name!r} one of a single number, such as HalfNormal(0.5), or of shape {shape}."
            )
        by_label |= {k: sd_priors.get(k, one) for k, one in zip(labels, each, strict=True)}
    return by_label


def covariance_of(
    layout: Layout,
    effects: Sequence[str] | None,
    sd_priors: Mapping[str, object] | None,
    shares: Shares | None = None,
) -> Covariance:
    """For the arguments of `SiteEffectsApproximation`. Without `shares` it is the only effect."""
    named = layout.positions(
        layout.names if effects is None else effects, "effects", "site parameters"
    )
    at = tuple(sorted(set(named)))
    names = [layout.labels[j] for j in at]
    by_label = sd_priors_by_label(layout, sd_priors or {})
    if unknown := [label for label in by_label if label not in names]:
        raise ValueError(
            f"sd_priors names {listing(unknown)}. Name parameters with an effect: {listing(names)}."
        )
    n_effect = tuple(int(label in names) for label in layout.labels)
    alone = Shares(n_effect, tuple(label in by_label for label in layout.labels))
    return Covariance(layout, at, positive_priors("sd_priors", by_label), shares or alone)


def positive_priors(title: str, priors: Mapping[str, object]) -> Layout:
    """Those of sds or other sizes, by name."""
    each = Layout(tuple(parameter_of(name, prior, None) for name, prior in priors.items()))
    if signed := [p.name for p in each if p.transform.on_host([-np.inf, np.inf]).min() < 0]:
        raise ValueError(
            f"The {title} of {listing(signed)} allow a negative value. Give a prior on positive "
            "numbers, such as HalfNormal(0.5)."
        )
    return each
