"""Omega as a point in free coordinates, with its prior, in NumPy float64.

The coordinates are one for each effect's sd, and then the `rho` of `families.Normal`. A last axis
runs over points.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Float
from numpyro.distributions import Distribution
from scipy import special

from hvi._errors import listing
from hvi._guide.families import correlated_pairs
from hvi._jax.arrays import namespace
from hvi._jax.static import Programs
from hvi._model.densities import Points, neg_log_prior
from hvi._model.parameters import Blocks, Layout, parameter_of, require_prior
from hvi._model.priors import entry_priors, repeats_to
from hvi._model.transforms import Transform
from hvi._stacks import Matrices, flip, times
from hvi._types import Array, Arrays, Seed

_LKJ = 2.0


@dataclass(frozen=True)
class Covariance:
    """How coordinates make Omega.

    Attributes:
        layout: The site parameters.
        effects: The positions of those that have an effect.
        sd_priors: The user's priors of some of their sds, named as the coordinates are. The
            others are half-Cauchy, with the scale of the parameter's own prior.
    """

    layout: Layout
    effects: tuple[int, ...]
    sd_priors: Layout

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

    def sd(self, omega: Points) -> Float[np.ndarray, "effect point"]:
        return np.array([to.on_host(z) for to, z in zip(self._transforms, omega, strict=False)])

    def _unit_rows(self, omega: Points) -> Matrices:
        """The Cholesky factor of the correlations."""
        rows = np.repeat(np.eye(self.n_sd)[..., None], omega.shape[1], 2)
        rows[self._pairs] = omega[self.n_sd :]
        return rows / np.linalg.norm(rows, axis=1, keepdims=True)

    def factor(self, omega: Points) -> Float[np.ndarray, "par effect point"]:
        """L, with L L' = Omega."""
        factor = np.zeros((len(self.layout), self.n_sd, omega.shape[1]))
        factor[list(self.effects)] = self.sd(omega)[:, None] * self._unit_rows(omega)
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
        pairs = zip(self._transforms, omega, strict=False)
        sd = xp.stack([to.on_host(z) if xp is np else to(z) for to, z in pairs])
        rest = (2 * np.log(self.layout.scale) * (1 - of_sd.sum(axis=1))).astype(omega.dtype)
        return {
            "log_var": rest[:, None] + of_sd @ (2 * xp.log(sd)),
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
        """Each sd at its prior's median, with no correlation."""
        free = np.pad(np.log(self.layout.scale[list(self.effects)]), (0, len(self) - self.n_sd))
        free[self._chosen] = self.sd_priors.loc
        return free

    def pull_back(self, omega: Points, slope: Float[np.ndarray, "par par point"]) -> Points:
        """The gradient in the coordinates, of a function with this symmetric one in Omega."""
        by_factor = 2 * times(slope, self.factor(omega))[list(self.effects)]
        rows = self._unit_rows(omega)
        along = np.sum(by_factor * rows, axis=1)
        shrunk = self.sd(omega) * np.einsum("ii...->i...", rows)
        by_rho = (by_factor - along[:, None] * rows) * shrunk[:, None]
        stretch = [to.slope(z) for to, z in zip(self._transforms, omega, strict=False)]
        return np.concatenate([along * stretch, by_rho[self._pairs]])

    def slopes(self, omega: Float[np.ndarray, " free"]) -> Float[np.ndarray, "free par par"]:
        """The derivative of Omega in each coordinate."""
        n = len(self.layout)
        units = np.eye(n * n).reshape(n, n, -1)
        points = np.repeat(omega[:, None], n * n, 1)
        return self.pull_back(points, 0.5 * (units + flip(units))).reshape(-1, n, n)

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

    def _default_prior(self, omega: Float[Array, "free point"]) -> tuple[Array, Array, Array]:
        """Minus its log density; the log of each sd over its scale; and 1 + each row of rho²."""
        xp, (power, width), kind = namespace(omega), self._lkj, omega.dtype
        default = ~np.isin(np.arange(self.n_sd), self._chosen)
        ratio = omega[: self.n_sd] - np.log(self.layout.scale[list(self.effects), None], dtype=kind)
        norm = 1 + np.eye(self.n_sd, dtype=kind)[:, self._pairs[0]] @ omega[self.n_sd :] ** 2
        constant = special.gammaln(power - width / 2) - special.gammaln(power)
        constant += width / 2 * math.log(math.pi) + default * math.log(math.pi / 2)
        total = default.astype(kind) @ xp.logaddexp(ratio, -ratio) + power.astype(kind) @ xp.log(
            norm
        )
        return total + float(constant.sum()), ratio, norm

    def traced_prior(self, omega: Float[Array, "free point"]) -> Float[Array, " point"]:
        """`neg_log_prior` in compiled code."""
        chosen = self.sd_priors.prior_terms(omega[np.array(self._chosen, int)])
        return self._default_prior(omega)[0] + sum(chosen)

    def prior_draws(self, seed: Seed, rngs: Sequence[np.random.Generator], dtype: str) -> Points:
        """One point for each of `rngs`. The coordinates with `sd_priors` come from `seed`."""
        numbers, one = np.arange(len(rngs), dtype=np.uint32), np.zeros(1, np.uint32)
        chosen = np.asarray(self.sd_priors.draw_prior(seed, numbers, one, dtype))[..., 0].T
        return np.transpose(list(map(self._prior_draw, rngs, chosen)))

    def _prior_draw(self, rng: np.random.Generator, chosen: Float[np.ndarray, " sd"]) -> np.ndarray:
        """One point from the prior, given the coordinates that are drawn from `sd_priors`."""
        free = np.log(
            self.layout.scale[list(self.effects)] * np.abs(rng.standard_cauchy(self.n_sd))
        )
        free[self._chosen] = chosen
        (power, width), rows = self._lkj, self._pairs[0]
        spread = np.sqrt(rng.chisquare(2 * power - width))
        return np.concatenate([free, rng.standard_normal(len(rows)) / spread[rows]])

    def neg_log_prior(
        self, programs: Programs, omega: Points
    ) -> tuple[Float[np.ndarray, " point"], Points]:
        """Minus the log density of the coordinates, and its gradient."""
        total, ratio, norm = self._default_prior(omega)
        by_sd, rows = np.tanh(ratio), self._pairs[0]
        chosen, by_sd[self._chosen] = neg_log_prior(programs, self.sd_priors, omega[self._chosen])
        by_rho = 2 * self._lkj[0][rows, None] * omega[self.n_sd :] / norm[rows]
        return np.asarray(total) + chosen, np.concatenate([by_sd, by_rho])


def _by_coordinate(layout: Layout, sd_priors: Mapping[str, object]) -> dict[str, object]:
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
    layout: Layout, effects: Sequence[str] | None, sd_priors: Mapping[str, object] | None
) -> Covariance:
    """For the arguments of `SiteEffectsApproximation`."""
    named = layout.positions(
        layout.names if effects is None else effects, "effects", "site parameters"
    )
    at = tuple(sorted(set(named)))
    names, by_label = [layout.labels[j] for j in at], _by_coordinate(layout, sd_priors or {})
    if unknown := [label for label in by_label if label not in names]:
        raise ValueError(
            f"sd_priors names {listing(unknown)}. Name parameters with an effect: {listing(names)}."
        )
    return Covariance(layout, at, positive_priors("sd_priors", by_label))


def positive_priors(title: str, priors: Mapping[str, object]) -> Layout:
    """Those of sds or other sizes, by name."""
    each = Layout(tuple(parameter_of(name, prior, None) for name, prior in priors.items()))
    if signed := [p.name for p in each if p.transform.on_host([-np.inf, np.inf]).min() < 0]:
        raise ValueError(
            f"The {title} of {listing(signed)} allow a negative value. Give a prior on positive "
            "numbers, such as HalfNormal(0.5)."
        )
    return each
