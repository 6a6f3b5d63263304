"""One site, which has no population and takes the user's priors.

Its state holds the normal that stands for those priors as its population: g gives their centre, and
Omega stays at its start, which has their variances. New sites are drawn from that normal.
"""

from __future__ import annotations

import dataclasses

import numpy as np

from hvi._guide.guide import Guide
from hvi._guide.shared.effect import SharedEffect
from hvi._guide.site_effects.latents import SiteEffects
from hvi._guide.site_effects.population import Omega, omega_values
from hvi._guide.state import State

_ROUNDING = 1e-5  # of a log sd that has been through float32


def may_be_alone(guide: Guide) -> bool:
    """Whether it has site effects, and the user has said nothing of how the sites differ."""
    omega = guide.find(Omega)
    if omega is None or guide.all_of(SharedEffect):
        return False
    covariance = omega.covariance
    return 0 < covariance.n_sd == len(covariance.layout) and not covariance.sd_priors


def holds_priors(guide: Guide, state: State) -> bool:
    """Whether the state's Omega is that of the priors, and nothing that was learned."""
    omega = guide.find(Omega)
    if omega is None or not may_be_alone(guide):
        return False
    free = omega.covariance.of_values(omega_values(dict(state.q)))
    return np.allclose(free, omega.covariance.start, rtol=0, atol=_ROUNDING)


def is_alone(guide: Guide, state: State) -> bool:
    """Whether the state is that of one such site, or of sites that were conditioned on its fit."""
    assert state.site_ids is not None
    return (len(state.site_ids) == 1 or bool(state.conditioned)) and holds_priors(guide, state)


def under_users_priors(guide: Guide) -> Guide:
    """With no density of a population, so that stage P adds that of the user's priors."""
    latents = tuple(
        dataclasses.replace(one, learned=False) if isinstance(one, Omega | SiteEffects) else one
        for one in guide.latents
    )
    return dataclasses.replace(guide, latents=latents)
