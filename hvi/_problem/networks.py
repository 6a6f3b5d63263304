"""The network `g` of a problem that was given none."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Float

from hvi._guide.latents import Latent
from hvi._guide.site_effects.population import Omega
from hvi._guide.site_effects.weights import NetworkWeights
from hvi._model.network import MLP, Scaling
from hvi._model.parameters import Parameters
from hvi._population.complexity.features import DefaultPrior
from hvi._problem.inner import Settings
from hvi._types import Key

_HIDDEN_LAYERS = 2  # as in HybridVariationalInference.jl


def suits_features(s: Settings, pars: Parameters) -> bool:
    """Whether the settings allow an `AdaptiveRegression`.

    It is linear in its weights, reads only covariates, and has no layers for a penalty to read.
    """
    is_plain = s["weight_penalty"] is None and not pars.pbm_covars
    return bool(pars.M) and is_plain and s["scaling"] in ("prior", "none")


def default_prior(latents: Sequence[Latent], scaling: Scaling) -> DefaultPrior:
    """That of an `AdaptiveRegression` under these site effects."""
    (covariance,) = (one.covariance for one in latents if isinstance(one, Omega))
    (prior_sd,) = (one.prior_sd for one in latents if isinstance(one, NetworkWeights))
    return DefaultPrior(covariance.layout, covariance.shares, scaling, prior_sd)


def deep_network(
    key: Key, n_in: int, n_out: int, scaling: Scaling, start: Float[np.ndarray, " par"]
) -> MLP:
    """Tanh layers of 4 x inputs, whose outputs start near the start values."""
    hidden = [4 * n_in] * _HIDDEN_LAYERS if n_in and n_out else []
    last = "logistic" if scaling.needs_unit_outputs else "identity"
    g = MLP.create(key, [n_in, *hidden, n_out], last=last)
    bias = np.pad(scaling.raw_start(start), (0, n_out - len(start)))
    return eqx.tree_at(lambda net: net.biases[-1], g, bias)


def default_network(
    s: Settings,
    pars: Parameters,
    latents: Sequence[Latent],
    n_in: int,
    scaling: Scaling,
    start: Float[np.ndarray, " par"],
) -> Any:
    """An `AdaptiveRegression` under site effects, where the settings allow; and else a deep one."""
    n_out = sum(latent.n_output for latent in latents)
    site_effects = any(isinstance(latent, Omega) for latent in latents)
    if site_effects and suits_features(s, pars) and n_out == len(start):
        return default_prior(latents, scaling).first(n_in, start)
    return deep_network(s["init_key"], n_in, n_out, scaling, start)
