"""What the effects of groups and of space have in common.

Such an effect has values at some nodes: a group's levels, or the knots of a field. Each site is
linked to a few nodes, and adds a weighted sum of their values to the network's prediction. The
values have a normal prior, whose covariance a few hyperparameters set.
"""

from __future__ import annotations

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from hvi._data.site_data import SiteData
from hvi._guide.families import Family, Gaussian
from hvi._guide.latents import Draw, Latent, Trace
from hvi._guide.state import State, Structure
from hvi._jax.arrays import namespace
from hvi._model.densities import Points
from hvi._population.covariance import Covariance
from hvi._population.design import Links
from hvi._population.terms import Hyper, Term
from hvi._types import Array, Arrays, Seed

AtNodes: TypeAlias = Float[np.ndarray, "effect node *draw"]


def checked_choices(
    effects: Sequence[str] | None,
    sd_priors: Mapping[str, object] | None,
    may_be_empty: bool = False,
) -> dict[str, Any]:
    """The arguments that every kind of effect takes, as they are kept."""
    names = (effects,) if isinstance(effects, str) else None if effects is None else tuple(effects)
    if names == () and not may_be_empty:
        raise ValueError(
            "effects is empty, so this group or field would shift nothing. Name a site parameter, "
            "or leave it out."
        )
    if not isinstance(sd_priors, Mapping | None):
        raise TypeError(f"sd_priors must be a dict by parameter name, got {sd_priors!r}.")
    return {"effects": names, "sd_priors": dict(sd_priors) if sd_priors else None}


@dataclass(frozen=True)
class SharedEffect(Latent, ABC):
    """Its `Structure` has the fitted sites' "places", the "nodes", their "value", and "hyper".

    Draws of the population have the last two, with a further axis of draws.

    Attributes:
        covariance: Which site parameters have this effect, and the priors of its sds.
        family: A point mass leaves out the noise of `fresh` sites.
        drawn: Whether the state's draws are used, in place of its centre.
    """

    covariance: Covariance
    family: Family = dataclasses.field(default_factory=Gaussian, kw_only=True)
    drawn: bool = dataclasses.field(default=False, kw_only=True)

    @abstractmethod
    def places(self, data: SiteData, structure: Structure | None) -> np.ndarray:
        """Raise if `data` lack them, or have others than the fitted `structure`."""

    @abstractmethod
    def nodes_for(self, places: np.ndarray) -> Structure:
        """The "nodes" that a fit to these sites has, and whatever else follows from them."""

    @abstractmethod
    def term(self, structure: Structure) -> Term:
        """The prior of the values at its nodes."""

    @abstractmethod
    def links(self, structure: Structure, places: np.ndarray) -> Links:
        """Those of any sites."""

    @abstractmethod
    def additions(self, structure: Structure, places: np.ndarray) -> Additions:
        """What takes up the `fresh` part of these sites, if they are to be fitted alone."""

    @abstractmethod
    def require_places(self, data: SiteData, places: np.ndarray, alone: bool) -> None:
        """Raise unless this effect can be fitted to these sites, `alone` or beside earlier ones."""

    @abstractmethod
    def shapes(self, hyper: Points) -> dict[str, np.ndarray]:
        """What compiled code needs of the hyperparameters, with points last."""

    def prior_draws(
        self, seed: Seed, rngs: Sequence[np.random.Generator], state: State, dtype: str
    ) -> Structure:
        """Its part of the population's draws, from the priors."""
        structure = state.structure[self.name]
        term = self.term(structure)
        hyper = term.draw_hypers(seed, rngs, dtype)
        values = [
            term.draw_values(rng, point, len(structure["nodes"]))
            for rng, point in zip(rngs, hyper.T, strict=True)
        ]
        return {"hyper": hyper, "value": np.stack(values, axis=-1)}

    def variances(self, hyper: Hyper) -> Float[np.ndarray, " par"]:
        """What it adds to those of a new site."""
        return np.asarray(self.spread_out(self.covariance.sd(hyper[:, None])[:, 0] ** 2))

    def values_at(self, structure: Structure, places: np.ndarray, values: AtNodes) -> AtNodes:
        """Values at the nodes of `structure`, carried to other places."""
        carried = self.links(structure, places).of(values.reshape(*values.shape[:2], -1))
        return np.swapaxes(carried, 1, 2).reshape(len(values), len(places), *values.shape[2:])

    def renewed(self, places: np.ndarray, fitted: Structure | None) -> Structure:
        """With the nodes that a fit to these sites has, and any `fitted` values carried there."""
        new = self.nodes_for(places) | {"places": places}
        if fitted is None:
            value = np.zeros((self.covariance.n_sd, len(new["nodes"])))
            return new | {"value": value, "hyper": self.term(new).start}
        value = self.values_at(fitted, new["nodes"], fitted["value"])
        return fitted | new | {"value": value}

    def structure(self, data: SiteData, fitted: Structure | None) -> Structure:
        places = self.places(data, fitted)
        if fitted is not None:
            return fitted | {"places": places}
        self.require_places(data, places, alone=True)
        return self.renewed(places, None)

    def inputs(self, structure: Structure, places: np.ndarray, dtype: str) -> Arrays:
        node, weight, fresh = self.links(structure, places)
        return {"node": node.astype(np.int32), "weight": weight.astype(dtype), "fresh": fresh}

    @property
    def n_hyper(self) -> int:
        return len(self.covariance)

    @property
    def varies(self) -> bool:
        return self.family.n_noise(self.covariance.layout) > 0

    def reshaped(self, change: Callable[[Family], Family]) -> Latent:
        return dataclasses.replace(self, family=change(self.family))

    def for_prediction(self, state: State) -> Latent:
        return dataclasses.replace(self, drawn=state.draws is not None)

    def derived(self, state: State) -> Arrays:
        own: Any = jax.tree.map(lambda a: a[..., None], state.structure[self.name])
        if self.drawn and state.draws is not None:
            own = state.draws.structure[self.name]
        arrays = self.shapes(np.asarray(own["hyper"], float)) | {"value": own["value"]}
        return {self.name: jax.tree.map(lambda a: a.astype(state.q["mu_P"].dtype), arrays)}

    def draw(self, trace: Trace) -> Draw:
        n_particle = trace.noise[self.name].shape[1]
        own = trace.values.q[self.name]
        return Draw(jax.tree.map(lambda a: jnp.broadcast_to(a, (*a.shape[:-1], n_particle)), own))

    def offset(self, trace: Trace) -> Array:
        return self.spread_out(self.links_in(trace).of(trace.draws[self.name]["value"]))

    def links_in(self, trace: Trace) -> Links:
        return Links(*(trace.batch.inputs[self.name][field] for field in Links._fields))

    def spread_out(self, effects: Float[Array, "effect ..."]) -> Float[Array, "par ..."]:
        """With zeros for the site parameters that lack this effect."""
        at = self.covariance.effects
        rows = range(len(self.covariance.layout))
        return namespace(effects).stack(
            [effects[at.index(j)] if j in at else 0 * effects[0] for j in rows]
        )


class Additions(NamedTuple):
    """New nodes. Each one's value is what the old ones give it, plus `scale` times an unknown.

    Attributes:
        covariance: That of the unknowns of one node.
        node: Each site's new node, or -1.
    """

    nodes: np.ndarray
    scale: Float[np.ndarray, "effect node"]
    covariance: Callable[[Hyper], Float[np.ndarray, "effect effect"]]
    node: Int[np.ndarray, " site"]
