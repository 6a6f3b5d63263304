"""The default `g` as a whole: its prior, its first features, and those that the sites call for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from hvi._model.adaptive import AdaptiveRegression, Features
from hvi._model.network import Scaling
from hvi._model.parameters import Layout
from hvi._population import mode
from hvi._population.complexity.adaptation import Complexity
from hvi._population.complexity.dictionary import Dictionary
from hvi._population.complexity.evidence import Evidence, Response, Shared
from hvi._population.complexity.selection import PriorOfFeatures, Sizes, Variances, selected
from hvi._population.population import Estimate, Population
from hvi._population.shares import Shares
from hvi._sites.factor import Factors

Covariates = Float[np.ndarray, "site covariate"]


@dataclass(frozen=True)
class DefaultPrior:
    """That of the default g. Features are found in the sds of the user's priors, around `centres`.

    Attributes:
        layout: The site parameters.
    """

    layout: Layout
    shares: Shares
    scaling: Scaling
    weight_prior_sd: float

    @property
    def centres(self) -> Float[np.ndarray, " par"]:
        return self.shares.centres(self.layout)

    def variances(self, has_covariates: bool) -> list[Variances]:
        of_mean, of_covariates = self.shares.of_g(has_covariates, self.weight_prior_sd)
        return list(map(Variances, of_mean, of_covariates))

    def network(
        self, each: Sequence[Features], weights: Float[np.ndarray, "out weight"]
    ) -> AdaptiveRegression:
        """From each parameter's features in those units, and their standard normal weights."""
        features = Features(*map(np.stack, zip(*each, strict=True)))
        features.loadings[:, 0, 0] += (self.centres - self.scaling.loc) / self.layout.scale
        rescaling = self.layout.scale / self.scaling.scale
        features.loadings[:] *= rescaling[:, None, None]
        features.loadings[:, 1:] /= self.weight_prior_sd
        features.trend[:] *= rescaling[:, None] / self.weight_prior_sd
        return AdaptiveRegression(self.weight_prior_sd * weights, features)

    def first(self, n_covariate: int, start: Float[np.ndarray, " par"]) -> AdaptiveRegression:
        """Before a fit: a level line at `start`, whose slopes share the covariates' variance."""
        sizes = Sizes.of(n_covariate, len(self.layout))
        linear = np.arange(sizes.n_linear)
        weights = np.zeros((len(self.layout), sizes.n_weight))
        each = []
        for variances in self.variances(n_covariate > 0):
            features = sizes.zeros(sizes.n_weight)
            features.loadings[1 + linear, linear] = np.sqrt(variances.covariates / len(linear))
            features.loadings[1, 0] = np.sqrt(variances.mean)
            each.append(features)
        of_means = [features.loadings[1, 0] for features in each]
        weights[:, 0] = (start - self.centres) / self.layout.scale / of_means
        return self.network(each, weights)

    def drawn(
        self, x: Covariates, rngs: Sequence[np.random.Generator]
    ) -> tuple[AdaptiveRegression, Float[np.ndarray, "weight draw"]]:
        """A network with weights of zero for sites like these; and draws of all its weights."""
        dictionary = Dictionary(x)
        prior = PriorOfFeatures(dictionary, Sizes.of(x.shape[1], len(self.layout)))
        variances = self.variances(len(dictionary.varying) > 0)
        weights = np.array([[prior.draw(rng, own) for own in variances] for rng in rngs])
        network = self.network([prior.features] * len(variances), np.zeros(weights.shape[1:]))
        return network, self.weight_prior_sd * weights.reshape(len(rngs), -1).T


class ChosenFeatures(Complexity):
    """Each parameter gets the features that its values at a `sample` of the sites call for."""

    def __init__(
        self, prior: DefaultPrior, sample: Int[np.ndarray, " site"], x: Covariates, dtype: str
    ) -> None:
        self._prior = prior
        self._sample = sample
        self._dictionary = Dictionary(x)
        self._dtype = dtype

    def adapted(self, population: Population, now: Estimate, factors: Factors) -> Estimate:
        prior = self._prior
        n = population.g.n_global
        if not now.descent.trainable[n:].any():
            return now
        now = population.at(now._replace(unseen=0 * now.unseen), now.beta, now.values)
        evidence = Evidence.of(population, now, factors, self._sample)
        shared = Shared(evidence)
        present = population.network(now).centres(now.beta)[0][n:, self._sample]
        present = (present - prior.centres[:, None]) / prior.layout.scale[:, None]
        sizes = Sizes.of(self._dictionary.x.shape[1], len(present))
        responses = [
            Response.of(shared, n + j, scale, evidence.own_variances[n + j], present[j])
            for j, scale in enumerate(prior.layout.scale)
        ]
        variances = prior.variances(len(self._dictionary.varying) > 0)
        features, weights, tails, unseen = zip(
            *selected(self._dictionary, responses, variances, sizes), strict=True
        )
        _, weights, form = prior.network(features, np.array(weights)).split(self._dtype)
        if not all(np.isfinite(a).all() for a in (weights, *form)):
            return now
        beta = np.concatenate([now.beta[:n], weights.ravel()])
        added = np.concatenate([np.zeros(n), prior.weight_prior_sd * np.ravel(tails)])
        moves = np.zeros(now.unseen.shape)
        moves[n:, self._sample] = prior.layout.scale[:, None] * np.nan_to_num(unseen)
        now = population.at(now._replace(form=form, tails=added, unseen=moves), beta, now.values)
        return mode.relinearised(population, now, factors, np.random.default_rng(0))
