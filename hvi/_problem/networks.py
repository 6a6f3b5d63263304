"""The network `g` of a problem that was given none."""

from collections.abc import Sequence

import equinox as eqx
import numpy as np
from jaxtyping import Float

from hvi._guide.latents import Latent
from hvi._model.network import MLP, Scaling
from hvi._types import Key

DEEP = 2  # hidden layers, as in HybridVariationalInference.jl
# With so many inputs or more, and at most so many sites for each, the network is linear.
_MANY_INPUTS = 8
_SITES_PER_INPUT = 10


def n_hidden_layers(latents: Sequence[Latent], n_in: int, n_site: int) -> int:
    """None, where site effects would be fitted with a network far too large for the sites.

    The weights then go to their mode, where a prior shrinks a deep network to a few directions.
    With enough sites those are the ones that matter. With few, it finds hardly any effect.
    """
    site_effects = any(latent.replaces_priors for latent in latents)
    few_sites = n_in >= _MANY_INPUTS and n_site <= _SITES_PER_INPUT * n_in
    return 0 if site_effects and few_sites else DEEP


def default_network(
    key: Key,
    n_in: int,
    n_out: int,
    scaling: Scaling,
    start: Float[np.ndarray, " par"],
    n_layer: int,
) -> MLP:
    """Tanh layers of 4 x inputs, whose outputs start near the start values."""
    hidden = [4 * n_in] * n_layer if n_in and n_out else []
    last = "logistic" if scaling.needs_unit_outputs else "identity"
    g = MLP.create(key, [n_in, *hidden, n_out], last=last)
    bias = np.pad(scaling.raw_start(start), (0, n_out - len(start)))
    return eqx.tree_at(lambda net: net.biases[-1], g, bias)
