"""Latents: the blocks of unknowns that stage M draws, and the two that every guide has.

    zeta_P = mu_P + deviation,      zeta_i = g(x_i) + B (zeta_P - mu_P) + deviation_i

A draw is (coordinate, particle), and on the site plate (coordinate, particle, site).
"""

from __future__ import annotations

import dataclasses
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from hvi._data.batch import Batch
from hvi._data.site_data import SiteData
from hvi._guide.families import Family, Gaussian
from hvi._guide.sources import Shared, Source
from hvi._guide.state import SITE, Role, Slot, State, Structure, Values
from hvi._jax.arrays import ranked
from hvi._jax.coordinates import are_few, each, joined, product
from hvi._model.network import Keys, Predicted, Regression
from hvi._model.parameters import Parameters
from hvi._types import Array, Arrays, Coordinates, PyTree

GLOBALS, SITES = "P", "M"  # the latents whose draws the process model gets


class Owner(Protocol):
    """What a latent may read of the guide that it belongs to."""

    @property
    def latents(self) -> tuple[Latent, ...]: ...

    @property
    def pars(self) -> Parameters: ...

    @property
    def g(self) -> Regression: ...

    def means(self, values: Values, xM: Float[Array, "covariate site"]) -> Float[Array, "par site"]:
        """g(x), with the globals at their centre."""


@dataclass
class Trace:
    """One pass over the latents: what they read, and what they have drawn so far.

    Attributes:
        noise, draws: By latent.
        batch, predicted: On the site plate, the sites, and the network's outputs there with the
            globals at their centre.
        keys: Each site's key for dropout, or None to turn it off.
    """

    guide: Owner
    values: Values
    noise: Arrays
    draws: dict[str, Any]
    batch: Batch = dataclasses.field(default_factory=Batch)
    predicted: Predicted = dataclasses.field(default_factory=lambda: Predicted([], []))
    keys: Keys = None

    @cached_property
    def offset(self) -> Array | None:
        """What the other latents add to the network's prediction, if any does."""
        offsets = [a for latent in self.guide.latents if (a := latent.offset(self)) is not None]
        return sum(offsets[1:], offsets[0]) if offsets else None

    @cached_property
    def centre(self) -> Coordinates:
        """Where the covariates put each site, at each draw of the other latents."""
        weights, frozen, _ = self.values
        means = each(lambda mean: mean[None], self.predicted.mean)
        if self.guide.pars.pbm_covars and len(self.noise[GLOBALS]):
            means = jax.vmap(
                lambda zeta_P: self.guide.g(weights, frozen, self.batch.xM, zeta_P, self.keys).mean,
                in_axes=1,
                out_axes=-2,
            )(self.draws[GLOBALS])
        if self.offset is None:
            return means
        return each(
            jnp.add, means, jnp.broadcast_to(self.offset, (len(means), *self.offset.shape[1:]))
        )

    @property
    def moved(self) -> Coordinates:
        """Each global's distance from its centre, (particle,). Empty where they cannot move."""
        if not len(self.noise[GLOBALS]):
            return []
        return each(jnp.subtract, self.draws[GLOBALS], self.values.mu_P)


class Draw(NamedTuple):
    """A latent's value at each particle, and a term whose mean is its entropy."""

    value: Any = None
    entropy: Any = 0.0


class Latent:
    """One block of unknowns on one plate. It must be hashable. Each method has a default.

    Attributes:
        name: Its key among the noise and the draws.
        plate: None, or `SITE` for a block that each site has.
        n_noise: How many standard normal numbers one draw takes.
        n_output: How many outputs it needs of the network.
        replaces_priors: Its prior takes the place of the user's priors of the site parameters.
    """

    name: str
    plate: str | None = None
    replaces_priors = False

    @property
    def n_noise(self) -> int:
        return 0

    @property
    def n_output(self) -> int:
        return 0

    @property
    def is_shared(self) -> bool:
        """Whether several sites can have the same draw."""
        return self.plate is None

    @property
    def channel(self) -> int:
        """What is added to a `Stream`, so that this latent's noise is its own."""
        return zlib.crc32(self.name.encode()) >> 1 | 0x100

    def slots(self) -> tuple[Slot, ...]:
        return ()

    def places(self, data: SiteData, structure: Structure | None) -> np.ndarray | None:
        """What it reads of each site, if anything, such as the level of its group. Sites first."""
        return None

    def structure(self, data: SiteData, fitted: Structure | None) -> Structure | None:
        """What it keeps of the training sites: their "places", and whatever follows from them."""
        places = self.places(data, fitted)
        return None if places is None else {"places": places}

    def inputs(self, structure: Structure, places: np.ndarray, dtype: str) -> PyTree:
        """Its entry in `Batch.inputs` for the sites at `places`, with sites last."""
        return np.moveaxis(places.astype(dtype if places.dtype.kind == "f" else np.int32), 0, -1)

    def numbers(self, batch: Batch) -> Array:
        """On the site plate, sites with the same number get the same noise in a prediction."""
        return batch.identity

    def draw(self, trace: Trace) -> Draw:
        """A draw, from `trace.noise[self.name]`."""
        return Draw()

    def offset(self, trace: Trace) -> Array | None:
        """What its draw adds to the network's prediction, (par_M, particle, site) or less."""
        return None

    def neg_log_prior(self, trace: Trace) -> Any:
        """Of its draw and its values. The user's priors of theta belong to stage P."""
        return 0.0

    def reshaped(self, change: Callable[[Family], Family]) -> Latent:
        """The same with another family, if it has one."""
        return self

    def without_priors(self) -> Latent:
        """The same under `omit_priors`."""
        return self

    def carry_over(self, fitted: dict[str, np.ndarray], pars: Parameters) -> Arrays:
        """Those of its slots' fitted values that apply to other parameters, in their terms."""
        return {}

    def derived(self, state: State) -> Arrays:
        """Further entries of `q` that it needs outside a fit."""
        return {}

    def for_prediction(self, state: State) -> Latent:
        """The latent that draws predictions from this state."""
        return self


@dataclass(frozen=True)
class Block(Latent):
    """A latent whose coordinates are parameters of the process model."""

    pars: Parameters
    family: Family = dataclasses.field(default_factory=Gaussian)

    channel = 0

    def reshaped(self, change: Callable[[Family], Family]) -> Latent:
        return dataclasses.replace(self, family=change(self.family))


@dataclass(frozen=True)
class Globals(Block):
    """The parameters that all sites share."""

    name = GLOBALS

    @property
    def n_noise(self) -> int:
        return self.family.n_noise(self.pars.P)

    def slots(self) -> tuple[Slot, ...]:
        layout = self.pars.P
        shape = (Slot(f"{name}_P", start) for name, start in self.family.starts(layout).items())
        return Slot("mu_P", layout.loc, role=Role.LOCATION, unit=layout.scale), *shape

    def _values(self, q: Mapping[str, Array]) -> Arrays:
        return {name: q[f"{name}_P"] for name in self.family.starts(self.pars.P)}

    def variances(self, q: Mapping[str, Array]) -> np.ndarray:
        return self.family.variances(self.pars.P, self._values(q))

    def draw(self, trace: Trace) -> Draw:
        eps = trace.noise[GLOBALS]
        deviation = self.family(self.pars.P, self._values(trace.values.q))
        if not self.pars.P:
            return Draw(eps)
        return Draw(trace.values.mu_P[:, None] + joined(deviation(eps)), deviation.entropy(eps))

    def carry_over(self, fitted: dict[str, np.ndarray], pars: Parameters) -> Arrays:
        """The shape. The centre is carried with the start values, `theta_P`."""
        kept = {
            f"{name}_P": self.family.carry_over(name, fitted[f"{name}_P"], self.pars.P, pars.P)
            for name in self.family.starts(self.pars.P)
        }
        return {name: value for name, value in kept.items() if value is not None}


def coupled(zeta: Coordinates, coupling: Array, moved: Coordinates) -> Coordinates:
    """`zeta + B moved`, where `moved` (global, particle) is zeta_P - mu_P."""
    if len(moved) and not (are_few(zeta) and are_few(moved)):
        return each(jnp.add, zeta, product(coupling, joined(moved)[:, :, None]))
    for k in range(len(moved)):
        by_draw = moved[k][:, None]
        zeta = [z + ranked(coupling[j, k], by_draw) * by_draw for j, z in enumerate(zeta)]
    return zeta


@dataclass(frozen=True)
class Sites(Block):
    """Site parameters around the network's prediction.

    Attributes:
        sources: Where a site gets the family's values from. Those without one are `Shared`.
        coupling: Whether sites move with the globals, by B.
    """

    sources: tuple[Source, ...] = ()
    coupling: bool = True

    name, plate = SITES, SITE

    @property
    def n_noise(self) -> int:
        return self.family.n_noise(self.pars.M)

    @property
    def n_output(self) -> int:
        return len(self.pars.M) + sum(source.n_output(self.pars.M) for source in self.sources)

    def _sources(self) -> list[Source]:
        chosen = {source.name: source for source in self.sources}
        return [chosen.get(name, Shared(name)) for name in self.family.starts(self.pars.M)]

    def coupling_slots(self, plate: str | None) -> tuple[Slot, ...]:
        unit = self.pars.M.scale[:, None] / self.pars.P.scale
        return (Slot("coupling", np.zeros_like(unit), plate, Role.COUPLING, unit),) * self.coupling

    def slots(self) -> tuple[Slot, ...]:
        starts = self.family.starts(self.pars.M)
        shape = (slot for source in self._sources() for slot in source.slots(starts[source.name]))
        return *shape, *self.coupling_slots(None)

    def around(
        self, trace: Trace, centre: Coordinates, values: dict[str, Any], coupling: Array | None
    ) -> Draw:
        """A draw around `centre`, shaped by the family's `values`."""
        eps, deviation = trace.noise[SITES], self.family(self.pars.M, values)
        zeta = each(jnp.add, centre, deviation(eps))
        if coupling is not None:
            zeta = coupled(zeta, coupling, trace.moved)
        return Draw(zeta, deviation.entropy(eps))

    def draw(self, trace: Trace) -> Draw:
        layout, q, rows = self.pars.M, trace.values.q, trace.batch.rows
        values = {s.name: s(layout, q, rows, trace.predicted) for s in self._sources()}
        return self.around(trace, trace.centre, values, q["coupling"] if self.coupling else None)

    def derived(self, state: State) -> Arrays:
        return {k: a for source in self._sources() for k, a in source.derived(state.rows).items()}

    def carry_over(self, fitted: dict[str, np.ndarray], pars: Parameters) -> Arrays:
        old, new = self.pars.M, pars.M
        if old.meanings != new.meanings:
            return {}
        kept: dict[str, Any] = dict(fitted)
        for source in self._sources():
            kept[source.key] = self.family.carry_over(source.name, kept[source.key], old, new)
            kept |= source.carry_over(fitted, old, new)
        if self.pars.P.meanings != pars.P.meanings:
            kept["coupling"] = None
        return {name: value for name, value in kept.items() if value is not None}
