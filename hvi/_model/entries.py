"""A named parameter: a number, or an array with entries such as "k[0]" or "k[0,1]"."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, NamedTuple

import jax
import numpy as np
import numpyro.distributions as dist
from jaxtyping import Float, UInt32
from numpy.typing import ArrayLike

from hvi._jax.coordinates import joined
from hvi._model.coordinate import Coordinate, coordinate_of
from hvi._model.transforms import entry_transforms
from hvi._types import Array, Coordinates

Shape = tuple[int, ...]
Seeds = Callable[[int], UInt32[Array, "2 draw site"]]  # for a parameter's coordinate of that number
FAR = 200.0  # on the unconstrained scale


def entry_labels(name: str, shape: Shape) -> tuple[str, ...]:
    """In row-major order. A number's label is its name."""
    if not shape:
        return (name,)
    return tuple(f"{name}[{','.join(map(str, index))}]" for index in np.ndindex(shape))


def shape_of(name: str, start: object) -> Shape:
    """That of a start value."""
    try:
        array = np.asarray(start)
    except ValueError:  # rows of unequal lengths
        array = np.empty(0)
    if array.dtype.kind not in "iuf" or not array.size:
        raise ValueError(
            f"The start of {name!r} must be a number or an array of numbers, got {start!r}."
        )
    return array.shape


class Statistics(NamedTuple):
    """Of a parameter's entries, on their own scale."""

    mean: Float[np.ndarray, "entry ..."]
    sd: Float[np.ndarray, "entry ..."]
    quantiles: Float[np.ndarray, "entry ... level"]


@dataclass(frozen=True)
class Parameter:
    """A number, or an array with independent priors. Each entry is one coordinate's transform.

    Methods take and give coordinates and entries as flat sequences of arrays that broadcast.
    `Joint` is the variant whose entries are tied.
    """

    name: str
    shape: Shape
    coordinates: tuple[Coordinate, ...]

    @property
    def entries(self) -> tuple[str, ...]:
        return entry_labels(self.name, self.shape)

    @property
    def free_shape(self) -> Shape:
        """The shape of its coordinates."""
        return self.shape

    @property
    def correlation(self) -> Float[np.ndarray, "par par"]:
        """That of its coordinates under the prior."""
        return np.eye(len(self.coordinates))

    @property
    def meanings(self) -> list[tuple[str, Hashable]]:
        return [(one.name, one.transform) for one in self.coordinates]

    def combine(self, values: Sequence[Array]) -> Sequence[Array]:
        """The entries, from what the coordinates' own transforms give."""
        return values

    def shaped(self, entries: Sequence[Array]) -> Float[Array, "..."]:
        """As one array, with its own axes first."""
        if not self.shape:
            return entries[0]
        return (flat := joined(list(entries))).reshape(self.shape + flat.shape[1:])

    def constrain(self, zeta: Sequence[Array]) -> Float[Array, "..."]:
        """theta, with its own axes first."""
        pairs = zip(self.coordinates, zeta, strict=True)
        return self.shaped(self.combine([one.transform(z) for one, z in pairs]))

    def with_joint_terms(
        self, terms: tuple[Any, Any], zeta: Coordinates, at: slice
    ) -> tuple[Any, Any]:
        """`Layout.prior_terms`, with what its coordinates, `zeta[at]`, do not give one by one."""
        return terms

    def draw_prior(
        self, eps: Float[Array, "par draw site"], seeds: Seeds, dtype: str
    ) -> Sequence[Array]:
        """zeta from its prior, by standard normal noise where that will do."""
        return [
            one.loc + one.scale * eps[k]
            if one.prior is None
            else jax.vmap(jax.vmap(functools.partial(one.draw_prior, dtype), 1), 1)(seeds(k))
            for k, one in enumerate(self.coordinates)
        ]

    def entries_on_host(self, zeta: Coordinates) -> Sequence[np.ndarray]:
        """In NumPy float64."""
        return [one.transform.on_host(z) for one, z in zip(self.coordinates, zeta, strict=True)]

    def on_host(self, zeta: Coordinates) -> Float[np.ndarray, "..."]:
        """theta in NumPy float64, with its own axes last."""
        return last_axes(self.entries_on_host(zeta), self.shape)

    def pull_back(self, zeta: Coordinates, bar: Float[np.ndarray, "..."]) -> Sequence[np.ndarray]:
        """The coordinates' cotangents, given that of `on_host`."""
        triples = zip(self.coordinates, zeta, flat_first(bar, self.shape), strict=True)
        return [own * one.transform.slope(np.asarray(z)) for one, z, own in triples]

    def inverse(self, entries: Float[np.ndarray, "entry ..."]) -> Sequence[np.ndarray]:
        """zeta. A value that was rounded onto or past an end of its range stays at that end."""

        def one_entry(one: Coordinate, value: np.ndarray) -> np.ndarray:
            to = one.transform
            zeta, end = to.inverse(value), FAR * np.sign((value - to.on_host(0.0)) * to.scale)
            return np.where(np.isfinite(zeta), zeta, end)

        return list(map(one_entry, self.coordinates, entries))

    def unconstrain(self, start: ArrayLike) -> Sequence[float]:
        """zeta for a start value, which must lie inside the support."""
        pairs = zip(self.coordinates, np.ravel(start), strict=True)
        return [one.unconstrain(value) for one, value in pairs]

    def statistics(
        self,
        centre: Float[np.ndarray, "par ..."],
        covariance: Float[np.ndarray, "par par ..."],
        levels: Sequence[float] = (),
    ) -> Statistics:
        """For a normal zeta, by Gauss-Hermite quadrature. `levels` are two equal tails, or none."""
        nodes, weights = np.polynomial.hermite_e.hermegauss(64)
        weights, sd = weights / weights.sum(), np.sqrt(np.einsum("ii...->i...", covariance))
        theta, ends = (
            np.array(self.entries_on_host(centre[..., None] + sd[..., None] * steps))
            for steps in (nodes, np.array([NormalDist().inv_cdf(level) for level in levels]))
        )
        mean = theta @ weights
        return Statistics(mean, np.sqrt((theta - mean[..., None]) ** 2 @ weights), np.sort(ends))


def last_axes(values: Coordinates, shape: Shape) -> Float[np.ndarray, "..."]:
    """A flat sequence of arrays as one, which ends in `shape`."""
    stacked = np.stack(np.broadcast_arrays(*values), axis=-1)
    return stacked.reshape(stacked.shape[:-1] + shape)


def flat_first(array: Float[np.ndarray, "..."], shape: Shape) -> list[np.ndarray]:
    """The reverse of `last_axes`."""
    return [array[(..., *index)] for index in np.ndindex(shape)]


def independent_of(
    name: str,
    shape: Shape,
    priors: Sequence[dist.Distribution],
    chosen: object,
    by_entry: Mapping[str, object],
) -> Parameter:
    """With a prior for each entry. A transform in `by_entry` overrides the `chosen` one."""
    read: dict[tuple[int, int], Coordinate] = {}  # some priors take a compilation to read
    coordinates, transforms = [], entry_transforms(name, chosen, shape)
    for label, prior, shared in zip(entry_labels(name, shape), priors, transforms, strict=True):
        transform = by_entry.get(label, shared)
        if (key := (id(prior), id(transform))) not in read:
            read[key] = coordinate_of(label, prior, transform)
        coordinates.append(dataclasses.replace(read[key], name=label))
    return Parameter(name, shape, tuple(coordinates))
