"""The network's predictions at many sites, on the host's CPU, a chunk at a time."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hvi._data.site_data import SiteData
from hvi._devices.place import host
from hvi._objective.loss import full_precision
from hvi._problem.model import Model
from hvi._problem.problem import HybridProblem

_SITES_PER_CHUNK = 16_384


def covariate_chunks(
    prob: HybridProblem, data: SiteData, positions: np.ndarray, most: int = _SITES_PER_CHUNK
) -> Iterator[tuple[slice, np.ndarray]]:
    """Standardised covariates (covariate, site) of equal width, and which positions they cover.

    The last chunk repeats its last site up to that width.
    """
    width = min(most, len(positions))
    for start in range(0, len(positions), width):
        xM = prob.prepare(data.load(positions[start : start + width]), observed=False).xM
        padded = xM[np.minimum(np.arange(width), len(xM) - 1)]
        yield slice(start, start + len(xM)), np.ascontiguousarray(padded.T)


@functools.partial(jax.jit, static_argnums=0)
def _means(model: Model, weights: Any, frozen: Any, mu_P: Any, xM: Any) -> Any:
    with full_precision():
        return jnp.stack(model.predict(weights, frozen, xM, mu_P, None).mean, axis=1)


def network_means_at(prob: HybridProblem, data: SiteData, positions: np.ndarray) -> np.ndarray:
    """g(x) on the unconstrained scale, (site, par), with the globals at their mean."""
    values = host().put((prob.built.weights, prob.built.frozen, prob.state.q["mu_P"]))
    return np.concatenate(
        [
            np.asarray(_means(prob.model, *values, xM))[: part.stop - part.start]
            for part, xM in covariate_chunks(prob, data, positions)
        ]
    )
