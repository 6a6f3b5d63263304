"""The default `g` under site effects: a regression on features that the fit chooses."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from hvi._jax.arrays import full_precision, namespace
from hvi._model.network import MLP, Inputs, Keys, SplitNetwork
from hvi._types import Array, PyTree

# tanh(u / 128) * 128 is within 0.02% of u, up to u = 3. A power of two adds no rounding.
_FLAT = 1 / 128
# As a share of a covariate's fitted range, how far beyond it an effect goes on in the end. That is
# about one sd of a normal covariate, and more where the tails are heavy.
_REACH = 0.25


class Features(NamedTuple):
    """Each output's features. They are sums of its basis: 1, the covariates x, and its units.

        unit = tanh(directions x + offsets)

    The first feature has the weight 1. The others are scaled so that all their weights have one
    normal prior around zero.

    The basis reads x as `levelled` gives it, so it levels off beyond the fitted sites. Whether an
    effect does is not known. So the last weight also multiplies trend'(x - levelled x).

    Attributes:
        bounds: The lowest and the highest value of each covariate. All outputs have the same.
        trend: The slopes with which the fitted function would go on.
    """

    directions: Float[Array, "out unit covariate"]
    offsets: Float[Array, "out unit"]
    loadings: Float[Array, "out feature basis"]
    bounds: Float[Array, "out 2 covariate"]
    trend: Float[Array, "out covariate"]

    def levelled(self, x: Float[Array, "covariate site"]) -> Float[Array, "covariate site"]:
        """x within the bounds. An excess e over them becomes r tanh(e / r), with the reach r."""
        xp = namespace(x, self.bounds)
        low, high = self.bounds[0, :, :, None]
        within = xp.clip(x, low, high)
        reach = _REACH * (high - low)
        return within + reach * xp.tanh((x - within) / xp.where(reach > 0, reach, 1))

    @property
    def n_linear(self) -> int:
        """How many of the basis come before the units."""
        return 1 + self.directions.shape[-1]


class AdaptiveRegression(eqx.Module):
    """A weighted sum of features of the covariates, for each output."""

    weights: Float[Array, "out weight"]
    features: Features = eqx.field(converter=Features._make)

    def _coefficients(self) -> list[Array]:
        """Those of 1, of the covariates and of the units, each as (out, term)."""
        loadings = jnp.asarray(self.features.loadings)
        with full_precision():
            summed = loadings[:, 0] + jnp.einsum("ow,owb->ob", self.weights, loadings[:, 1:])
        return list(jnp.split(summed, [1, self.features.n_linear], axis=1))

    def __call__(self, x: Float[Array, " covariate *site"]) -> Float[Array, " out *site"]:
        """Map inputs (in,) to outputs (out,), or (in, site) to (out, site)."""
        if x.ndim == 1:
            return self(x[:, None])[:, 0]
        of_one, of_x, of_units = self._coefficients()
        directions, offsets, *_, trend = self.features
        near = self.features.levelled(x)
        with full_precision():
            units = jnp.tanh(jnp.tensordot(directions, near, 1) + offsets[..., None])
            beyond = (self.weights[:, -1:] * trend) @ (x - near)
            return of_one + of_x @ near + jnp.einsum("ou,ous->os", of_units, units) + beyond

    def as_mlp(self) -> MLP:
        """The same within the bounds, with one hidden layer. A flat unit carries each line."""
        of_one, of_x, of_units = map(np.asarray, self._coefficients())
        directions, offsets, *_ = map(np.asarray, self.features)
        out, unit = np.nonzero(of_units)
        outputs = np.eye(len(of_one), dtype=of_one.dtype)
        hidden = np.vstack([_FLAT * of_x, directions[out, unit]])
        last = np.hstack([outputs / _FLAT, outputs[:, out] * of_units[out, unit]])
        biases = np.pad(offsets[out, unit], (len(of_one), 0)), of_one[:, 0]
        return MLP((hidden, last), biases, ("tanh", "identity"))

    def split(self, dtype: str) -> SplitNetwork:
        features = Features(*(np.asarray(a, dtype) for a in self.features))
        return SplitNetwork(AdaptiveNetwork(), self.weights, features)


@dataclass(frozen=True)
class AdaptiveNetwork:
    """Its structure. The features are frozen: no optimiser moves them."""

    stochastic: bool = dataclasses.field(default=False, init=False)

    def module(self, weights: PyTree, frozen: PyTree) -> Any:
        return AdaptiveRegression(weights, frozen)

    def penalised(self, weights: PyTree, frozen: PyTree) -> Any:
        return self.module(weights, frozen)

    def apply(self, weights: PyTree, frozen: PyTree, x: Inputs, keys: Keys) -> Array:
        return self.module(weights, frozen)(x)

    def fan_in(self, shape: tuple[int, ...]) -> int:
        """The features are already scaled."""
        return 1
