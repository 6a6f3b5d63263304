"""A spatial effect: for each site parameter, an independent Matérn field.

The field is fitted at knots, which are all the sites' places unless those are too many. Knots are
then spread evenly, and every fitted site lies within their `reach`. There the field is defined as
an interpolation of the nearest knots, and Omega takes up whatever is finer.

Further out, a draw follows Matheron's rule: a draw f from the prior, plus the kriging of what the
knots' values differ from it. f is a sum of random waves, so neighbouring new sites are alike.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jaxtyping import Float, Int
from scipy.spatial import KDTree, distance

from hvi._data.arrays import refuse_sites
from hvi._data.batch import parts
from hvi._data.site_data import SiteData
from hvi._data.space import points_of
from hvi._devices.memory import host_memory
from hvi._devices.placement import require_room
from hvi._errors import listing, require_choice, require_count
from hvi._guide.latents import Latent, Trace
from hvi._guide.shared.effect import (
    Additions,
    SharedEffect,
    checked_choices,
)
from hvi._guide.state import State, Structure
from hvi._model.densities import Points
from hvi._model.parameters import Layout
from hvi._model.priors import Z95
from hvi._population.covariance import covariance_of, positive_priors
from hvi._population.design import MOST_DENSE, Links
from hvi._population.shares import Shares
from hvi._population.terms import JITTER, MATERN_POLYNOMIALS, MaternFields, Term, matern
from hvi._types import Array, Arrays

Places = Float[np.ndarray, "site 3"]
_AXES, _NEIGHBOURS, _WAVES = 3, 12, 16
_VALUES, _KNOTS = 2048, (64, 1500)  # by default: in all, and the least and most for one effect
_SMOOTH = 3  # a range, in reaches
_SHORTEST = 1e-6  # a range, as a share of the sites' extent; float32 cannot tell places nearer
_RESOLVED = 4  # from a distance, knots that lie so many times nearer to each other count as one
_SITES_AT_ONCE = 4096
# The float64 arrays that a fit holds at its peak, as measured: of each effect's pairs of knots, and
# of all pairs of values.
_ARRAYS_OF_PAIRS = 12
_ARRAYS_OF_VALUES = 5


@dataclass(frozen=True)
class Matern:
    """A spatial effect, which is alike at sites whose `coords` are near each other.

    Each site parameter gets its own field, with a posterior for its sd and its range. With
    z = sqrt(2 nu) distance / range, the correlation is exp(-z), times 1 + z for nu=1.5 or
    1 + z + z**2 / 3 for nu=2.5. So it is near 0.5 at one range, and 0.14 at two.

    Attributes:
        nu: The smoothness: 0.5, 1.5 or 2.5.
        effects: The site parameters that have a field. None means those with a site effect.
        sd_priors: As in `SiteEffectsApproximation`, for the fields' sds.
        range_prior: The prior of each range, in km or else in the coordinates' unit. The default
            is log-normal, with 90% between the distance of neighbours and that across all sites.
        n_knot: The most places at which the field is fitted. The default is 2,048 shared out
            among the effects, and from 64 to 1,500. Time grows with its cube. Knots times effects
            can be at most 8,192.
    """

    nu: float = 1.5
    effects: Sequence[str] | None = field(default=None, kw_only=True)
    sd_priors: Mapping[str, dist.Distribution] | None = field(
        default=None, hash=False, repr=False, kw_only=True
    )
    range_prior: dist.Distribution | None = field(
        default=None, hash=False, repr=False, kw_only=True
    )
    n_knot: int | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        require_choice("nu", self.nu, tuple(MATERN_POLYNOMIALS))
        if self.n_knot is not None:
            require_count("n_knot", self.n_knot, 2)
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
            The latent of the fields.
        """
        alone = dataclasses.replace(layout, blocks=tuple((j,) for j in range(len(layout))))
        sds = covariance_of(alone, self.effects or effects, self.sd_priors, shares)
        n_knot = self.n_knot or int(np.clip(_VALUES // sds.n_sd, *_KNOTS))
        return (Field(sds, float(self.nu), n_knot, _ranges(self.range_prior)),)


def _ranges(prior: dist.Distribution | None) -> Layout | None:
    return None if prior is None else positive_priors("range_prior", {"range": prior})


def _knots(places: Places, most: int) -> tuple[Places, float]:
    """Each one is the place furthest from those before it. And the furthest that is then left."""
    axes, chosen = np.ascontiguousarray(places.T), list[np.intp]()
    squares = np.full(len(places), np.inf)
    at = np.linalg.norm(places - places.mean(0), axis=1).argmin()
    while len(chosen) < most and squares[at] > 0:
        chosen.append(at)
        np.minimum(squares, sum((axis - axis[at]) ** 2 for axis in axes), out=squares)
        at = squares.argmax()
    return places[chosen], math.sqrt(squares[at])


def _neighbours(
    knots: Places, places: Places, reach: float
) -> tuple[Float[np.ndarray, "site neighbour"], Int[np.ndarray, "site neighbour"]]:
    """The distances to the knots that tell most about each place, and which those are.

    The nearest would all be plots of one cluster, if that is tight and some way off. So a place
    beyond the knots' `reach` takes them from the fewest first knots that leave out none but those
    which it could hardly tell from them. The first knots are spread most evenly.
    """
    ranks = range(1, min(_NEIGHBOURS, len(knots)) + 1)
    away, node = KDTree(knots).query(places, ranks)
    resolution = np.where(away[:, 0] > reach, away[:, 0] / _RESOLVED, 0)
    count = len(ranks)
    while count < len(knots) and resolution.any():
        first = KDTree(knots[:count])
        far = resolution > first.query(knots)[0].max()
        away[far], node[far] = first.query(places[far], ranks)
        resolution[far] = 0
        count += count // 3
    return away, node


@dataclass(frozen=True)
class Field(SharedEffect):
    """A place is a point in three dimensions, and the nodes are the knots.

    Its `Structure` also has the names of the "axes", the knots' "reach", and the 5% and 95%
    quantiles of the default prior of the ranges, "span".
    """

    nu: float
    n_knot: int
    range_prior: Layout | None

    name = "spatial"

    def places(self, data: SiteData, structure: Structure | None) -> Places:
        names = sorted(data.coords)
        if structure is not None and names != structure["axes"].tolist():
            raise ValueError(
                f"The spatial effect was fitted with the coords {listing(structure['axes'])}, and "
                f"these data have {listing(names) or 'none'}. Give them the same, with NaN for a "
                "site whose place is unknown."
            )
        if not 0 < len(names) <= _AXES:
            raise ValueError(
                f"A spatial effect needs one to three coordinates, and the data have {len(names)}. "
                'Give them coords={"lat": ..., "lon": ...}, or such as "x" and "y".'
            )
        points = points_of(data.coords)
        return np.pad(points, ((0, 0), (0, _AXES - points.shape[1])))

    def require_places(self, data: SiteData, places: Places, alone: bool) -> None:
        remedy = (
            "A spatial effect needs them at every fitted site. Fill them in, or leave those out."
        )
        refuse_sites(np.isnan(places[:, 0]), data.site_ids, "The coords are missing", remedy)
        if alone and not np.ptp(places, axis=0).any():
            raise ValueError(
                "All sites have the same coords, so a spatial effect cannot be told from their "
                "mean. Check the coords, or leave out spatial=."
            )

    def structure(self, data: SiteData, fitted: Structure | None) -> Structure:
        return super().structure(data, fitted) | {"axes": np.array(sorted(data.coords))}

    def _require_room(self, places: Places) -> None:
        """Raise if the knots would be too many, before any array of their pairs is made."""
        n_effect = self.covariance.n_sd
        n_knot = min(self.n_knot, len(np.unique(places, axis=0)))
        if n_effect * n_knot > MOST_DENSE:
            raise ValueError(
                f"The spatial effect would have {n_knot:,} knots for each of {n_effect} site "
                f"parameter(s), and at most {MOST_DENSE:,} values in all can be fitted. Set "
                f"Matern(n_knot={MOST_DENSE // n_effect}) or less, or name fewer effects."
            )
        n_pair = n_effect * n_knot**2
        needed = 8 * (_ARRAYS_OF_PAIRS * n_pair + _ARRAYS_OF_VALUES * n_effect * n_pair)
        what = f"A spatial effect with {n_knot:,} knots"
        require_room(what, needed, host_memory(), "Lower Matern(n_knot=).")

    def nodes_for(self, places: Places) -> Structure:
        self._require_room(places)
        knots, reach = _knots(places, self.n_knot)
        across = distance.pdist(knots).max()
        apart = np.median(KDTree(knots).query(knots, [2])[0])
        span = np.array([np.clip(apart, _SHORTEST * across, 0.25 * across), across])
        return {"nodes": knots, "reach": np.array(reach), "span": span}

    @property
    def n_hyper(self) -> int:
        """An sd and a range for each effect."""
        return 2 * self.covariance.n_sd

    def ranges(self, structure: Structure) -> Layout:
        """The prior of a range."""
        low, high = np.log(structure["span"])
        default = dist.LogNormal((low + high) / 2, (high - low) / (2 * Z95), validate_args=False)
        return self.range_prior or _ranges(default)  # type: ignore[return-value]

    def term(self, structure: Structure) -> Term:
        apart = distance.cdist(structure["nodes"], structure["nodes"])
        return MaternFields(apart, self.covariance, self.ranges(structure), self.nu)

    def shapes(self, hyper: Points) -> dict[str, np.ndarray]:
        of_sds, of_ranges = np.split(hyper, 2)
        lengths = np.exp(of_ranges)
        if self.range_prior is not None:
            lengths = self.range_prior.on_host([of_ranges])["range"]
        return {"sd": self.covariance.sd(of_sds), "range": lengths}

    def _kriging(
        self, structure: Structure, places: Places
    ) -> tuple[Links, Float[np.ndarray, "effect site"]]:
        """With the share of the field's variance that the knots leave."""
        knots, reach = structure["nodes"], float(structure["reach"])
        known = ~np.isnan(places[:, 0])
        within = reach * (1 + 1e-9)
        away, node = _neighbours(knots, np.where(known[:, None], places, knots[0]), within)
        on_knot = known & (away[:, 0] == 0)
        fresh = ~known | (away[:, 0] > within)
        weight = np.zeros((self.covariance.n_sd, *node.shape))
        weight[:, on_knot, 0], left = 1, np.ones(weight.shape[:2]) * ~on_knot
        fitted = np.maximum(self.shapes(structure["hyper"][:, None])["range"], _SMOOTH * reach)
        between = np.flatnonzero(known & ~on_knot)
        for at in (between[part] for part in parts(len(between), _SITES_AT_ONCE)):
            near = np.moveaxis(knots[node[at]], -1, 0)
            apart = np.sqrt(sum((axis[:, None] - axis[..., None]) ** 2 for axis in near))
            # Within reach all effects have one range, so that a fit's links never change.
            lengths = np.where(fresh[at], fitted, _SMOOTH * reach)[..., None]
            lengths = lengths if fresh[at].any() else lengths[:1]
            among = matern(self.nu, apart / lengths[..., None]) + JITTER * np.eye(node.shape[1])
            towards = matern(self.nu, away[at] / lengths)
            weight[:, at] = np.linalg.solve(among, towards[..., None])[..., 0]
            left[:, at] = np.maximum(1 - np.sum(weight[:, at] * towards, axis=-1), JITTER)
        return Links(node.T, weight.swapaxes(1, 2), fresh), left

    def links(self, structure: Structure, places: Places) -> Links:
        return self._kriging(structure, places)[0]

    def additions(self, structure: Structure, places: Places) -> Additions:
        fresh, node = self.links(structure, places).fresh, np.full(len(places), -1)
        knots, node[fresh] = np.unique(places[fresh], axis=0, return_inverse=True)
        scale = np.sqrt(self._kriging(structure, knots)[1])
        return Additions(
            knots, scale, lambda h: np.diag(self.shapes(h[:, None])["sd"][:, 0] ** 2), node
        )

    def inputs(self, structure: Structure, places: Places, dtype: str) -> Arrays:
        """A site whose place is unknown lies far from all knots."""
        away = np.nan_to_num(places - structure["nodes"][0], nan=100 * structure["span"][1])
        return super().inputs(structure, places, dtype) | {"point": away.T.astype(dtype)}

    def derived(self, state: State) -> Arrays:
        knots = state.structure[self.name]["nodes"]
        return super().derived(state) | {
            "knots": (knots - knots[0]).T.astype(state.q["mu_P"].dtype)
        }

    @property
    def n_noise(self) -> int:
        """A wave takes two amplitudes, and a frequency from a t with 2 nu degrees of freedom."""
        return _WAVES * self.covariance.n_sd * (2 + _AXES + round(2 * self.nu)) * self.varies

    def _waves(
        self, trace: Trace, points: Float[Array, "3 place"]
    ) -> Float[Array, "effect draw place"]:
        """A draw of the field from its prior."""
        own, eps = trace.draws[self.name], trace.noise[self.name]
        eps = eps.reshape(_WAVES, -1, *own["sd"].shape)

        def added(total: jax.Array, eps: Array) -> tuple[jax.Array, None]:
            (a, b), direction, spread = jnp.split(eps[..., None], [2, 2 + _AXES])
            unit = own["range"][..., None] * jnp.sqrt(jnp.mean(spread**2, axis=0) + 1e-12)
            phase = sum(k / unit * x[None, None] for k, x in zip(direction, points, strict=True))
            return total + a * jnp.cos(phase) + b * jnp.sin(phase), None

        zeros = jnp.zeros((*own["sd"].shape, points.shape[1]), eps.dtype)
        return jax.lax.scan(added, zeros, eps)[0] * own["sd"][..., None] / math.sqrt(_WAVES)

    def offset(self, trace: Trace) -> Array:
        if not self.n_noise:
            return super().offset(trace)
        links, points = self.links_in(trace), trace.batch.inputs[self.name]["point"]

        def unexplained() -> Array:
            at_knots = self._waves(trace, trace.values.q["knots"]).swapaxes(1, 2)
            return (self._waves(trace, points) - links.of(at_knots)) * links.fresh[None, None]

        shape = jax.eval_shape(unexplained)
        own = jax.lax.cond(
            links.fresh.any(), unexplained, lambda: jnp.zeros(shape.shape, shape.dtype)
        )
        return super().offset(trace) + self.spread_out(own)
