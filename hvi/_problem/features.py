"""The default `g` in a fit. It is linear in its weights, so its features are worked out once."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from functools import cached_property

import numpy as np
from jaxtyping import Float, Int

from hvi._data.batch import parts, site_sample
from hvi._devices.placement import Place
from hvi._model.adaptive import AdaptiveNetwork, Features
from hvi._model.network import Scaling
from hvi._population.complexity.adaptation import Complexity
from hvi._population.complexity.features import ChosenFeatures
from hvi._population.covariates import Beta
from hvi._problem.networks import default_prior
from hvi._problem.problem import HybridProblem, adopted
from hvi._problem.regression import Covariates, Regressor
from hvi._sites.stacks import Vectors

_UNITS_AT_ONCE = 1 << 18  # which stay in a core's cache
_SITES_FOR_FEATURES = 4096  # these fix any shape to a few percent of the sites' scatter


class _Table:
    """The features at some covariates, on the unconstrained scale.

    Their linear parts are kept as loadings, and only those that bend have a value for each site.
    """

    def __init__(self, features: Features, scaling: Scaling, xM: Covariates) -> None:
        loadings = np.asarray(features.loadings) * np.array(scaling.scale)[:, None, None]
        loadings[:, 0, 0] += scaling.loc
        self._linear, of_units = np.split(loadings, [features.n_linear], axis=2)
        near = features.levelled(xM)
        self._x = np.vstack([np.ones(xM.shape[1]), near])
        is_bending = np.asarray(of_units.any(axis=(0, 2)))
        is_bending[-1] |= np.any(features.trend)
        self._bending = np.flatnonzero(is_bending)
        of_units = of_units[:, self._bending].astype(xM.dtype)
        self._bent = np.zeros((*of_units.shape[:2], xM.shape[1]))
        directions, offsets = np.asarray(features.directions), np.asarray(features.offsets)
        if len(self._bending):
            for part in parts(xM.shape[1], max(_UNITS_AT_ONCE // offsets.size, 1)):
                units = np.tanh(directions @ near[:, part] + offsets[..., None])
                self._bent[..., part] = of_units @ units
            trend = np.asarray(features.trend) * np.array(scaling.scale)[:, None]
            self._bent[:, -1] += trend @ (xM - near)

    def summed(self, weights: Float[np.ndarray, " weight"]) -> Float[np.ndarray, "par site"]:
        every = np.insert(weights.reshape(len(self._linear), 1, -1), 0, 1, axis=2)
        straight = (every @ self._linear)[:, 0] @ self._x
        return straight + (every[..., self._bending] @ self._bent)[:, 0]

    def pull_back(self, slope: Float[np.ndarray, "par site"]) -> Float[np.ndarray, " weight"]:
        """The gradient in the weights of what has this slope in `summed`."""
        every = self._linear @ (slope @ self._x.T)[..., None]
        every[:, self._bending] += self._bent @ slope[..., None]
        return every[:, 1:].ravel()

    def jacobian(self, sites: Int[np.ndarray, " site"]) -> Float[np.ndarray, "site par weight"]:
        every = self._linear @ self._x[:, sites]
        every[:, self._bending] += self._bent[..., sites]
        n_par, n_feature, _ = every.shape
        blocks = np.zeros((len(sites), n_par, n_par, n_feature - 1))
        blocks[:, range(n_par), range(n_par)] = np.moveaxis(every[:, 1:], -1, 0)
        return blocks.reshape(len(sites), n_par, -1)


class FeatureRegressor(Regressor):
    """Runs in NumPy, with nothing to compile. The form is the `Features`."""

    def __init__(self, prob: HybridProblem, place: Place, order: np.ndarray | None = None) -> None:
        super().__init__(prob, place, order)
        self.form = prob.built.frozen

    def _formed(self, form: Features) -> Regressor:
        other = copy.copy(self)
        other.form = form
        vars(other).pop("_table", None)
        return other

    def complexity(self) -> Complexity:
        model = self._model
        prior = default_prior(model.guide.latents, model.scaling)
        sample = site_sample(self.n_site, _SITES_FOR_FEATURES)
        return ChosenFeatures(prior, sample, self.xM.T[sample].astype(float), model.dtype)

    def put_in(self, prob: HybridProblem, beta: Beta) -> HybridProblem:
        built = super().put_in(prob, beta).built
        return adopted(prob.settings, built._replace(frozen=self.form))

    @cached_property
    def _table(self) -> _Table:
        return _Table(self.form, self._model.scaling, self.xM)

    def _table_at(self, xM: Covariates) -> _Table:
        return self._table if xM is self.xM else _Table(self.form, self._model.scaling, xM)

    def _means(self, betas: list[Beta], xM: Covariates) -> Iterator[tuple[Vectors, float]]:
        table = self._table_at(xM)
        return ((table.summed(beta[self.n_global :]), 0.0) for beta in betas)

    def _pulled_back(self, beta: Beta, slope: Vectors) -> Beta:
        return np.concatenate([np.zeros(self.n_global), self._table.pull_back(slope)])

    def _jacobians(
        self, beta: Beta, chunks: list[np.ndarray], xM: Covariates
    ) -> Iterator[Float[np.ndarray, "site par value"]]:
        table = self._table_at(xM)
        return (np.pad(table.jacobian(at), ((0, 0), (0, 0), (self.n_global, 0))) for at in chunks)


def regressor_of(prob: HybridProblem, place: Place, order: np.ndarray | None = None) -> Regressor:
    """The arguments are those of `Regressor`."""
    is_default = isinstance(prob.model.network, AdaptiveNetwork)
    return (FeatureRegressor if is_default else Regressor)(prob, place, order)
