"""The effects of groups: each level of a group has values from N(0, Sigma), its own covariance."""

from __future__ import annotations

import dataclasses
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import jax.numpy as jnp
import numpy as np
from jaxtyping import Shaped
from numpyro.distributions import Distribution

from hvi._data.arrays import lookup, refuse_sites
from hvi._data.batch import Batch
from hvi._data.schema import spelt_as
from hvi._data.site_data import SiteData
from hvi._devices.memory import host_memory
from hvi._devices.placement import require_room
from hvi._errors import listing
from hvi._guide.families import Family
from hvi._guide.latents import Latent, Trace
from hvi._guide.shared.effect import (
    Additions,
    SharedEffect,
    checked_choices,
)
from hvi._guide.state import SITE, Structure
from hvi._model.densities import Points
from hvi._model.parameters import Layout
from hvi._population.covariance import covariance_of
from hvi._population.design import Links
from hvi._population.shares import Shares
from hvi._population.terms import Exchangeable, Term
from hvi._types import Array, Arrays

# At its very end a fit holds, as measured, six float64 arrays of 1,024 draws of each value.
_BYTES_PER_VALUE = 6 * 8 * 1024


@dataclass(frozen=True)
class Group:
    """An effect for each level of one of the data's `groups`, where its name alone will not do.

    Attributes:
        name: The group's key in `SiteData.groups`.
        effects: The site parameters that differ between its levels. None means those that have a
            site effect.
        sd_priors: As in `SiteEffectsApproximation`, for the sds between its levels.
    """

    name: str
    effects: Sequence[str] | None = None
    sd_priors: Mapping[str, Distribution] | None = field(default=None, hash=False, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise TypeError(f'A group is named by a text, such as "region", got {self.name!r}.')
        vars(self).update(checked_choices(self.effects, self.sd_priors))

    def latents(
        self, layout: Layout, effects: Sequence[str] | None, shares: Shares | None = None
    ) -> tuple[Latent, ...]:
        """Its part of the guide.

        Args:
            layout: The site parameters.
            effects: Those of them that have a site effect.
            shares: How all effects share the priors' variances. None makes this the only one.

        Returns:
            The latents of the fitted levels and of the others.
        """
        covariance = covariance_of(layout, self.effects or effects, self.sd_priors, shares)
        return (fitted := GroupEffect(covariance, self.name)), NewLevels(fitted)


@dataclass(frozen=True)
class GroupEffect(SharedEffect):
    """The levels that were fitted. A place is a label, and the nodes are the labels in order."""

    group: str

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"group {self.group}"

    def places(self, data: SiteData, structure: Structure | None) -> Shaped[np.ndarray, " site"]:
        if self.group not in data.groups:
            others = f", only {listing(data.groups)}" if data.groups else ""
            raise ValueError(
                f"The approximation has the group {self.group!r}, and these data do not{others}. "
                f"Give them groups={{{self.group!r}: labels}}. To predict a site whose group is "
                "unknown, label it None."
            )
        labels = data.groups[self.group]
        if structure is None:
            return labels
        levels, at = np.unique(labels, return_inverse=True)
        return np.array(spelt_as(structure["nodes"].tolist(), levels.tolist()))[at]

    def require_places(self, data: SiteData, places: np.ndarray, alone: bool) -> None:
        remedy = "Give each a label, one of its own if it stands alone, or leave them out."
        refuse_sites(places == "", data.site_ids, f"The group {self.group!r} is missing", remedy)
        if alone and len(levels := np.unique(places)) < 2:
            raise ValueError(
                f"The group {self.group!r} has only one level, {listing(levels)}, whose effect "
                "cannot be told from the mean of all sites. Leave it out of groups=."
            )

    def nodes_for(self, places: np.ndarray) -> Structure:
        levels = np.unique(places)
        needed = _BYTES_PER_VALUE * self.covariance.n_sd * len(levels)
        what = f"The posterior of the group {self.group!r}, with {len(levels):,} levels,"
        require_room(what, needed, host_memory(), "Merge levels, or give the group fewer effects.")
        return {"nodes": levels}

    def term(self, structure: Structure) -> Term:
        return Exchangeable(self.covariance)

    def links(self, structure: Structure, places: np.ndarray) -> Links:
        node, known = lookup(structure["nodes"], places)
        return Links(node[None], np.tile(known, (self.covariance.n_sd, 1, 1)).astype(float), ~known)

    def additions(self, structure: Structure, places: np.ndarray) -> Additions:
        fresh = self.links(structure, places).fresh
        term = self.term(structure)
        levels, node = np.unique(places[fresh]), np.full(len(places), -1)
        node[fresh] = np.searchsorted(levels, places[fresh])
        scale = np.ones((self.covariance.n_sd, len(levels)))
        return Additions(levels, scale, lambda hyper: term.covariances(hyper[:, None])[0, 0], node)

    def inputs(self, structure: Structure, places: np.ndarray, dtype: str) -> Arrays:
        labels, at = np.unique(places, return_inverse=True)
        codes = np.array([zlib.crc32(label.encode()) for label in labels], np.uint32)
        return super().inputs(structure, places, dtype) | {"code": codes[at]}

    def shapes(self, hyper: Points) -> dict[str, np.ndarray]:
        return {"factor": self.covariance.factor(hyper)}


@dataclass(frozen=True)
class NewLevels(Latent):
    """Levels that were not fitted. Their sites share a draw from the prior."""

    fitted: GroupEffect

    plate, is_shared = SITE, True

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"new {self.fitted.name}"

    @property
    def n_noise(self) -> int:
        return self.fitted.covariance.n_sd * self.fitted.varies

    def reshaped(self, change: Callable[[Family], Family]) -> Latent:
        return dataclasses.replace(self, fitted=self.fitted.reshaped(change))  # type: ignore[arg-type]

    def numbers(self, batch: Batch) -> Array:
        """The code of no label is zero, and such a site is a level of its own."""
        code = batch.inputs[self.fitted.name]["code"]
        return jnp.where(code == 0, batch.identity, code)

    def offset(self, trace: Trace) -> Array | None:
        if not self.n_noise:
            return None
        factor, eps = trace.draws[self.fitted.name]["factor"], trace.noise[self.name]
        return jnp.einsum(
            "jed,eds->jds", factor, eps * self.fitted.links_in(trace).fresh[None, None]
        )
