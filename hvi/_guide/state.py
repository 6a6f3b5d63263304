"""The numbers that fitting sets, and the slots that describe them."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from hvi._data.domain import Domain
from hvi._data.schema import Schema
from hvi._devices.placement import BY_WEIGHT, WHOLE, Axes
from hvi._model.network import Scaling
from hvi._model.varying import Input
from hvi._model_error.learned import LearnedErrors
from hvi._types import Array, Arrays, PyTree

SITE = "site"
# What a latent keeps beside its slots: arrays by name, whose sizes follow from the fitted sites.
Structure: TypeAlias = dict[str, np.ndarray]


class Role(enum.Enum):
    """What a slot says about its latent. An objective fits only some of these."""

    LOCATION = enum.auto()
    SHAPE = enum.auto()
    COUPLING = enum.auto()


@dataclass(frozen=True, eq=False)
class Slot:
    """A trainable array.

    Attributes:
        name: Its key in `State.q`, or on the site plate in `State.rows`; or its path in `g`.
        start: Its first value, for one member of the plate. In a site's location, NaN stands for
            the network's prediction.
        plate: None, or `SITE` for an array that each site has, and that is split with the sites.
        unit: The cap on its `step_unit`.
        sharded: Off the site plate, whether `device_mesh(split="weights")` splits it, with its
            optimiser's state. Otherwise, or if it is small, each device holds all of it.
    """

    name: str
    start: np.ndarray
    plate: str | None = None
    role: Role = Role.SHAPE
    unit: np.ndarray | float = 1.0
    sharded: bool = False

    @property
    def axes(self) -> Axes:
        """How a mesh holds it."""
        return BY_WEIGHT if self.sharded else WHOLE


def weight_slots(weights: PyTree) -> PyTree:
    """A slot in place of each of the network's arrays."""
    return jax.tree.map_with_path(
        lambda path, w: Slot(jax.tree_util.keystr(path), w, role=Role.LOCATION, sharded=True),
        weights,
    )


def step_unit(value: Array, unit: Array) -> Array:
    """The unit that a default optimiser moves `value` in: its own size, between 1 and `unit`.

    Locations have their prior's width as the cap, so that neither a tight nor a vague prior needs
    another rate.
    """
    return jnp.minimum(unit, jnp.maximum(jnp.abs(value), 1))


class Values(NamedTuple):
    """The numbers that all sites share: the network's arrays, and the guide's by name."""

    weights: PyTree
    frozen: PyTree
    q: Arrays

    @property
    def mu_P(self) -> Float[Array, " par_P"]:
        """The centre of the globals."""
        return self.q["mu_P"]


class NetworkSpread(NamedTuple):
    """The network's uncertainty under site effects, as a Gaussian over some of its weights.

    Attributes:
        index: Which arrays of weights it covers, by their position in pytree order.
        factor: F, such that those weights, flattened and joined, have the covariance F F'.
            Any rows past a square one give the shift of each global that goes with them.
    """

    index: Int[np.ndarray, " array"]  # type: ignore[assignment]
    factor: Float[np.ndarray, "row weight"]

    def without_globals(self) -> NetworkSpread:
        return self._replace(factor=self.factor[: self.factor.shape[1]])


class InnerSpread(NamedTuple):
    """The Gaussian of the inner networks' weights, which are joined and in their prior sds.

    Attributes:
        axes, sds: Its principal directions, as far as the data inform them, and the sd along each.
        rest: The sd in all other directions.
        coupling: How far each fitted site's parameters follow a move along each axis.
    """

    axes: Float[np.ndarray, "weight axis"]
    sds: Float[np.ndarray, " axis"]
    rest: float
    coupling: Float[np.ndarray, "site par axis"]


class PopulationDraws(NamedTuple):
    """Joint draws of all that lies above the sites, under site effects. Draws are the last axis.

    Attributes:
        index: Which arrays of weights vary, by their position in pytree order.
        shift: How far the globals, and then those weights, lie from their fitted values.
        omega: Omega's free coordinates.
        mean, slope: g at the mean covariates, and its mean slope per sd of each covariate.
        linearised: Whether the network is taken as linear in its weights.
        structure: By latent, those arrays of its `Structure` that vary.
        divergence: With those, the log of their posterior over their prior, given all else.
    """

    index: Int[np.ndarray, " array"]  # type: ignore[assignment]
    shift: Float[np.ndarray, "value draw"]
    omega: Float[np.ndarray, "free draw"]
    mean: Float[np.ndarray, "par draw"]
    slope: Float[np.ndarray, "covariate par draw"]
    linearised: bool = True
    structure: dict[str, Structure] = {}  # noqa: RUF012  it is never changed
    divergence: Float[np.ndarray, " draw"] | None = None

    @property
    def n_draw(self) -> int:
        return self.omega.shape[-1]

    @property
    def omega_is_point(self) -> bool:
        """Whether Omega, or without it a shared effect, has coordinates that no draw varies."""
        free = self.omega
        if not len(free):
            free = np.vstack([free, *(one["hyper"] for one in self.structure.values())])
        return len(free) > 0 and not np.ptp(free, axis=-1).any()

    def at(self, draws: Int[np.ndarray, " draw"]) -> PopulationDraws:
        varying = self._replace(index=None, linearised=None)  # type: ignore[arg-type]
        taken = jax.tree.map(lambda a: a[..., draws], varying)
        return taken._replace(index=self.index, linearised=self.linearised)


@dataclass(frozen=True, eq=False)
class State:
    """Fitted values, as NumPy arrays. A part that is None or absent is started afresh.

    Attributes:
        schema: The layout of the training data.
        site_ids: The ids of the fitted sites.
        x_mean, x_sd: The network sees `(xM - x_mean) / x_sd`.
        scaling: The map from the network's outputs to the unconstrained scale.
        q: The shared values of the posterior: `mu_P`, `log_var_P` and `rho_P` for the globals,
            and those of the approximation.
        rows: The approximation's per-site values, with sites first.
        spread: The network's uncertainty, after a fit with site effects.
        stage: How far the problem has been fitted: "start", "point" or "posterior", or "restart"
            where fitted values are kept beside a network that is not.
        draws: The posterior above the sites, after a fit with site effects. `q` and `spread`
            hold its centre and a Gaussian approximation, which is all that there is during a fit,
            and all that some changes of the problem keep.
        likelihood_weights: Each site's, once `likelihood_weight="auto"` has derived them. With
            several streams, a dict of such.
        model_error: By stream, the errors that `model_error="auto"` has learned.
        domain: What the data were like that the network was fitted to.
        checksums: Those of the fitted sites' covariates, in a fit that was saved without them.
        approx: The approximation that the values belong to.
        inputs: How `g_t` reads the drivers, where parameters vary in time.
        structure: By latent, the levels of a group or the knots of a field, with their values.
        conditioned: After `condition`, whether its sites were "new" or "fitted" ones. All that
            lies above them has not seen the observations that it was given.
        inner_spread: The uncertainty of the inner networks, after a fit with site effects.
        made_up_site: After `load`, the site at which the file checked the user's code. It serves
            the next `save` where there are no data.
    """

    schema: Schema | None = None
    site_ids: np.ndarray | None = None
    x_mean: np.ndarray | None = None
    x_sd: np.ndarray | None = None
    scaling: Scaling | None = None
    q: dict[str, np.ndarray] = field(default_factory=dict)
    rows: dict[str, np.ndarray] = field(default_factory=dict)
    spread: NetworkSpread | None = None
    stage: str = "start"
    draws: PopulationDraws | None = None
    likelihood_weights: np.ndarray | dict[str, np.ndarray] | None = None
    domain: Domain | None = None
    checksums: np.ndarray | None = None
    approx: Any = None  # approximations are made of latents, which read a state
    inputs: tuple[Input, ...] | None = None
    structure: dict[str, Structure] = field(default_factory=dict)
    conditioned: str | None = None
    made_up_site: dict[str, PyTree] | None = None
    inner_spread: InnerSpread | None = None
    model_error: dict[str, LearnedErrors] = field(default_factory=dict)

    @property
    def trained(self) -> bool:
        """Whether the network has been fitted."""
        return self.stage in ("point", "posterior")
