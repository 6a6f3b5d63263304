"""One Gaussian over all that lies above the sites, read off a state.

Its coordinates are the globals, the network's uncertain weights, and Omega's free coordinates. The
weights are those of the Laplace approximation, since draws are too few for so many.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import linalg

from hvi._guide.guide import Guide
from hvi._guide.site_effects.population import Omega, omega_values
from hvi._guide.state import State
from hvi._population.arrays import factor_of
from hvi._population.covariance import Covariance


def covariance_in(guide: Guide, purpose: str = "This") -> Covariance:
    if (latent := guide.find(Omega)) is None:
        raise ValueError(
            f"{purpose} needs site effects, and this problem has none. Fit it with "
            "approx=hvi.SiteEffectsApproximation()."
        )
    return latent.covariance


class Joint(NamedTuple):
    """`centre + factor eps`, where the globals and the weights count from their fitted values.

    Attributes:
        index: Which arrays of weights it covers.
        n_shift: How many globals and weights there are.
    """

    index: tuple[int, ...]  # type: ignore[assignment]
    n_shift: int
    centre: Float[np.ndarray, " value"]
    factor: Float[np.ndarray, "value value"]


def joint_of(guide: Guide, state: State, omega_sd: float = 0.0) -> Joint:
    """Where Omega is a point in the state, its coordinates get the sd `omega_sd`."""
    q, n, spread, draws = state.q, len(guide.pars.P), state.spread, state.draws
    omega = covariance_in(guide).of_values(omega_values(dict(q)))
    given = np.asarray(spread.factor, float) if spread else np.zeros((0, 0))
    size = given.shape[1]
    pulled = np.vstack([given[size:], np.zeros((n + size - len(given), size)), given[:size]])
    pulled = np.pad(pulled, ((0, len(omega)), (0, 0)))
    rest, centre = np.r_[:n, n + size : len(pulled)], np.pad(omega, (n + size, 0))
    own = factor_of(q["log_var_P"], q["rho_P"], guide.pars.P.blocks)
    own = linalg.block_diag(own, omega_sd * np.eye(len(omega)))
    if draws is not None and not draws.omega_is_point:
        points = np.vstack([draws.shift, draws.omega]).astype(float)
        left = points[rest] - pulled[rest] @ np.linalg.solve(given[:size], points[n : n + size])
        own, centre = np.linalg.cholesky(np.atleast_2d(np.cov(left))), points.mean(axis=1)
    factor = np.zeros((len(pulled),) * 2)
    factor[:, n : n + size], factor[np.ix_(rest, rest)] = pulled, own
    return Joint(
        tuple(np.asarray(spread.index).tolist()) if spread else (), n + size, centre, factor
    )
