"""The priors of site effects in earlier files, where no terms shared a prior's variance."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpyro.distributions as dist

from hvi._guide.approximations import Approximation, SiteEffectsApproximation
from hvi._guide.shared.groups import Group
from hvi._model.parameters import Layout
from hvi._population.covariance import covariance_of


def with_half_cauchy_sds(approx: Approximation, layout: Layout) -> Approximation:
    """The same with those priors spelled out.

    Each sd was half-Cauchy. To name one of a parameter's sds gives all its others that prior too.
    """
    if not isinstance(approx, SiteEffectsApproximation):
        return approx
    shifted = approx.effects or None
    own = covariance_of(layout, approx.effects, approx.sd_priors).effects

    def spelled_out(term: Any, effects: Sequence[str] | None, named: Sequence[int] = ()) -> Any:
        covariance = covariance_of(layout, effects, term.sd_priors)
        priors = {
            layout.labels[j]: dist.HalfCauchy(float(layout.scale[j]), validate_args=False)
            for j in covariance.effects
            if j not in named and not covariance.shares.outside[j]
        }
        return dataclasses.replace(term, sd_priors=priors | (term.sd_priors or {}))

    def shared(term: Any) -> Any:
        whole = Group(term) if isinstance(term, str) else term
        changed = spelled_out(whole, whole.effects or shifted, own)
        return term if changed == whole else changed

    approx = spelled_out(approx, approx.effects)
    groups = [shared(group) for group in approx.groups]
    return dataclasses.replace(
        approx, groups=groups, spatial=approx.spatial and shared(approx.spatial)
    )
