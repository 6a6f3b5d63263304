"""The estimated parameters: how they lie along one axis, and their correlation blocks."""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jaxtyping import Float, Integer
from numpy.typing import ArrayLike

from hvi._devices.placement import BY_DRAW, BY_PARTICLE
from hvi._errors import listing
from hvi._jax.random import Stream, derive, normals
from hvi._labelled import name_in
from hvi._model.coordinate import Coordinate, arithmetic_of
from hvi._model.entries import Parameter, Shape, entry_labels, independent_of, shape_of
from hvi._model.joint import joint_of
from hvi._model.priors import entry_priors, repeats_to
from hvi._model.transforms import is_entrywise
from hvi._types import Array, Arrays, Coordinates, Seed

Blocks = tuple[tuple[int, ...], ...]


class Zeta(NamedTuple):
    """Draws on the unconstrained scale: all that crosses from stage M to stage P."""

    P: Float[Array, "par_P particle"]
    M: Float[Array, "par_M particle site"]

    @property
    def shape(self) -> tuple[int, ...]:
        """(particle, site), also where `M` is a list of coordinates."""
        return self.M[0].shape if isinstance(self.M, Sequence) else self.M.shape[1:]


ZETA_AXES = Zeta(BY_PARTICLE, BY_DRAW)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Layout:
    """How named parameters lie along one flat axis of unconstrained coordinates, zeta.

    Its length, `labels`, `loc`, `scale` and iteration are by coordinate. On their own scale the
    parameters have `entries`, of which a simplex has one more.

    Attributes:
        blocks: The coordinates that may be correlated, by position.
    """

    parameters: tuple[Parameter, ...]
    blocks: Blocks = ()

    @cached_property
    def _coordinates(self) -> tuple[Coordinate, ...]:
        return tuple(one for p in self.parameters for one in p.coordinates)

    @cached_property
    def spans(self) -> tuple[tuple[Parameter, slice], ...]:
        """Each parameter, with where its coordinates lie."""
        ends = itertools.accumulate((len(p.coordinates) for p in self.parameters), initial=0)
        slices = itertools.starmap(slice, itertools.pairwise(ends))
        return tuple(zip(self.parameters, slices, strict=True))

    def __iter__(self) -> Iterator[Coordinate]:
        return iter(self._coordinates)

    def __len__(self) -> int:
        """The number of coordinates."""
        return len(self._coordinates)

    @property
    def names(self) -> tuple[str, ...]:
        """The name of each parameter: the keys of theta."""
        return tuple(p.name for p in self.parameters)

    @property
    def labels(self) -> tuple[str, ...]:
        """The name of each coordinate."""
        return tuple(one.name for one in self)

    @property
    def entries(self) -> tuple[str, ...]:
        """The name of each number of theta."""
        return tuple(label for p in self.parameters for label in p.entries)

    @property
    def arrays(self) -> tuple[tuple[str, Shape], ...]:
        """The name and shape of each parameter that is not one number."""
        return tuple((p.name, p.shape) for p in self.parameters if p.shape)

    @property
    def loc(self) -> Float[np.ndarray, " par"]:
        return np.array([one.loc for one in self])

    @property
    def scale(self) -> Float[np.ndarray, " par"]:
        return np.array([one.scale for one in self])

    def whiten(self, steps: Float[np.ndarray, "par column"]) -> Float[np.ndarray, "par column"]:
        """Steps in zeta, in units of the normal that stands for the priors."""
        steps = steps / self.scale[:, None]
        for p, at in self.spans:
            steps[at] = np.linalg.solve(np.linalg.cholesky(p.correlation), steps[at])
        return steps

    @cached_property
    def precision(self) -> Float[np.ndarray, "par par"]:
        """That of the same normal."""
        return (root := self.whiten(np.eye(len(self)))).T @ root

    @property
    def meanings(self) -> list[tuple[str, Hashable]]:
        """A fitted coordinate means the same in another layout only if this is the same there."""
        return [meaning for p in self.parameters for meaning in p.meanings]

    def positions(
        self, names: Iterable[str], what: str, among: str = "some of these"
    ) -> tuple[int, ...]:
        """The coordinates that whole names or labels stand for, in the order given.

        An error calls the user's argument `what`, and what it may name `among`.
        """
        names, every = list(names), range(len(self))
        known = {label: every[k : k + 1] for k, label in enumerate(self.labels)}
        known |= {p.name: every[at] for p, at in self.spans}
        unknown = [name for name in names if name not in known]
        for p in self.parameters:
            if tied := [name for name in unknown if name in p.entries]:
                raise ValueError(
                    f"{what} names {listing(tied)}, but the entries of {p.name!r} do not vary one "
                    f"by one. Name all of {p.name!r}, or its unconstrained coordinates: "
                    f"{listing(one.name for one in p.coordinates)}."
                )
        if unknown:
            choices = listing(dict.fromkeys((*self.names, *self.labels)), 30) or "there are none"
            raise ValueError(f"{what} names {listing(unknown)}. Name {among}: {choices}.")
        return tuple(k for name in names for k in known[name])

    def spans_of(self, labels: Iterable[str]) -> list[tuple[Parameter, slice]]:
        """Those of the parameters that have these coordinates, in their order."""
        owner = {one.name: span for span in self.spans for one in span[0].coordinates}
        return list({owner[label][0].name: owner[label] for label in labels}.values())

    def _entries(self, zeta: Coordinates) -> list[Sequence[Array]]:
        values = list(arithmetic_of(self._coordinates).theta(zeta))
        return [p.combine(values[at]) for p, at in self.spans]

    def constrain(self, zeta: Coordinates) -> Arrays:
        """theta by name. A parameter's own axes come first."""
        pairs = zip(self.parameters, self._entries(zeta), strict=True)
        return {p.name: p.shaped(entries) for p, entries in pairs}

    def stacked(self, zeta: Float[Array, "par ..."]) -> Float[Array, "... entry"]:
        """theta, in the order of `entries`."""
        if not self.parameters:
            return jnp.moveaxis(zeta, 0, -1)
        return jnp.stack([a for entries in self._entries(zeta) for a in entries], axis=-1)

    def on_host(self, zeta: Coordinates) -> dict[str, np.ndarray]:
        """theta by name in NumPy float64. A parameter's own axes come last."""
        return {p.name: p.on_host(zeta[at]) for p, at in self.spans}

    def by_entry(self, zeta: Coordinates) -> dict[str, np.ndarray]:
        """The same by the labels in `entries`."""
        values = (a for p, at in self.spans for a in p.entries_on_host(zeta[at]))
        return dict(zip(self.entries, values, strict=True))

    def as_starts(self, zeta: Float[np.ndarray, " par"]) -> dict[str, Any]:
        """The reverse of `unconstrain`: floats, and arrays."""
        return {name: a if a.ndim else float(a) for name, a in self.on_host(zeta).items()}

    def describe(self, zeta: Coordinates) -> str:
        """theta at one point, for a message."""
        return ", ".join(f"{label}={value:.4g}" for label, value in self.by_entry(zeta).items())

    def unconstrain(self, starts: Mapping[str, ArrayLike]) -> Float[np.ndarray, " par"]:
        """zeta for start values by name."""
        return np.array([z for p in self.parameters for z in p.unconstrain(starts[p.name])])

    def inverse(self, theta: Float[np.ndarray, "... entry"]) -> list[np.ndarray]:
        """The coordinates of what `stacked` gave, in NumPy float64.

        A value that was rounded onto an end of its range gets a coordinate that is far out.
        """
        ends = np.cumsum([len(p.entries) for p in self.parameters], dtype=int)
        parts = np.split(np.moveaxis(theta, -1, 0), ends)
        return [z for p, own in zip(self.parameters, parts, strict=False) for z in p.inverse(own)]

    def pull_back(self, zeta: Coordinates, theta_bar: Mapping[str, ArrayLike]) -> list[np.ndarray]:
        """The cotangent of each coordinate, given those of what `on_host` gives."""
        return [
            a for p, at in self.spans for a in p.pull_back(zeta[at], np.asarray(theta_bar[p.name]))
        ]

    def prior_terms(self, zeta: Coordinates) -> tuple[Any, Any]:
        """Minus the log prior of theta, and minus the log Jacobian of the transforms."""
        terms = arithmetic_of(self._coordinates).prior_terms(zeta)
        for p, at in self.spans:
            terms = p.with_joint_terms(terms, zeta, at)
        return terms

    def draw_prior(
        self, seed: Seed, draws: Integer[Array, " draw"], sites: Integer[Array, " site"], dtype: str
    ) -> Float[Array, "par draw site"]:
        """zeta from the priors, as a function of the seed and the numbers of draw and site."""
        eps, zeta = normals(seed, len(self), draws, sites, dtype), list[Array]()
        for p, at in self.spans:

            def seeds(k: int, first: int = at.start) -> Array:
                own = derive(seed, Stream.SIMULATOR, first + k)
                return derive(own, draws[:, None], sites[None])

            zeta.extend(p.draw_prior(eps[at], seeds, dtype))
        return jnp.stack(zeta) if zeta else eps


@dataclass(frozen=True)
class Parameters:
    """The global (P) and site (M) parameters. `pbm_covars` holds positions in P."""

    P: Layout
    M: Layout
    pbm_covars: tuple[int, ...]

    @property
    def both(self) -> Layout:
        """The globals, and then the site parameters."""
        return Layout((*self.P.parameters, *self.M.parameters))

    @property
    def names_P(self) -> tuple[str, ...]:
        return self.P.labels

    @property
    def names_M(self) -> tuple[str, ...]:
        return self.M.labels


def require_prior(name: str, prior: object, shape: Shape) -> dist.Distribution:
    """A continuous distribution of that shape, or one that can be repeated to it."""
    if not isinstance(prior, dist.Distribution):
        raise TypeError(
            f"The prior of {name!r} is {prior!r}. Give an instance from numpyro.distributions, "
            "such as LogNormal(0.0, 1.0)."
        )
    if prior.support.is_discrete:
        raise ValueError(f"The prior of {name!r} must be a continuous distribution.")
    if not repeats_to(prior, shape):
        raise ValueError(
            f"{name!r} {f'has shape {shape}' if shape else 'is one number'}, but its prior has "
            f"shape {prior.shape()}. Give the start and the prior the same shape. A prior of "
            "one number also serves each entry of an array."
        )
    return prior


def parameter_of(
    name: str,
    prior: object,
    chosen: object,
    shape: Shape = (),
    by_entry: Mapping[str, object] | None = None,
) -> Parameter:
    """`chosen` is the user's transform or None, and `by_entry` may hold those of single entries."""
    prior = require_prior(name, prior, shape)
    own = {
        k: by_entry[k] for k in entry_labels(name, shape) if by_entry and k in by_entry and shape
    }
    if (priors := entry_priors(prior, shape)) and is_entrywise(chosen):
        return independent_of(name, shape, priors, chosen, own)
    if own:
        raise ValueError(
            f"transforms names {listing(own)}, but the entries of {name!r} are transformed "
            f"together. Leave it out, or give one transform for all of {name!r}."
        )
    return joint_of(name, shape, prior, chosen)


def _with_blocks(
    P: Layout, M: Layout, cor_blocks: Sequence[Sequence[str]] | None
) -> tuple[Layout, Layout]:
    """A coordinate in no block stands alone."""
    in_P, in_M = range(len(P)), range(len(P), len(P) + len(M))
    both, blocks = Parameters(P, M, ()).both, list[tuple[int, ...]]()
    for block in [P.names, M.names] if cor_blocks is None else cor_blocks:
        if not isinstance(block, tuple | list):
            raise TypeError('cor_blocks must be a list of name tuples, such as [("a", "b")].')
        at = both.positions(
            block, f"The block {tuple(block)}", "only global or only site parameters"
        )
        if not (set(at) <= set(in_P) or set(at) <= set(in_M)):
            raise ValueError(
                f"The block {tuple(block)} must name only global parameters ({listing(P.names)}) "
                f"or only site parameters ({listing(M.names)}). Coupling links the two groups."
            )
        if len(set(at).difference(*blocks)) < len(at):
            raise ValueError(f"The block {tuple(block)} repeats a name. List each name once.")
        blocks += [tuple(sorted(at))] if at else []
    blocks += [(k,) for k in set(range(len(both))).difference(*blocks)]

    def within(layout: Layout, span: range) -> Layout:
        own = (tuple(k - span.start for k in block) for block in blocks if block[0] in span)
        return dataclasses.replace(layout, blocks=tuple(sorted(own)))

    return within(P, in_P), within(M, in_M)


def _check_names(
    both: Layout, fixed: Iterable[str], priors: Iterable[str], transforms: Iterable[str]
) -> None:
    """Raise where a setting is about an entry, and would be passed over."""
    own = (
        dict.fromkeys((p.name, *p.entries, *(c.name for c in p.coordinates)))
        for p in both.parameters
    )
    counts = Counter(itertools.chain(*own, fixed := list(fixed)))
    if twice := [label for label, count in counts.items() if count > 1]:
        raise ValueError(
            f"{listing(twice)} names both a parameter and an entry of an array. Rename it. To fix "
            "one entry, estimate a shorter array, and join the two in f."
        )
    arrays = dict(both.arrays)
    names = [*both.names, *fixed]
    if stray := [k for k in priors if k not in names and name_in(k) in arrays]:
        raise ValueError(
            f"priors names the entry {listing(stray)}. Give {name_in(stray[0])!r} one prior, with "
            "arrays as its arguments where the entries differ."
        )
    known = {*names, *both.entries}
    if unknown := [k for k in transforms if k not in known and name_in(k) not in fixed]:
        raise ValueError(f"transforms names {listing(unknown)}; parameters are {listing(names)}.")


def build_parameters(
    groups: Mapping[str, Mapping[str, Any]],
    priors: Mapping[str, Any],
    transforms: Mapping[str, Any] | None,
    cor_blocks: Sequence[Sequence[str]] | None,
    pbm_covars: Sequence[str],
    known: Mapping[str, Parameter],
) -> Parameters:
    """Check and combine `groups` (theta_P, theta_M, theta_fix) with their priors.

    Parameters that are `known` are taken as they are: some priors take a compilation to read.
    """
    owner: dict[str, str] = {}
    for group, values in groups.items():
        for name in values:
            if name in owner:
                raise ValueError(
                    f"{name!r} is in both {owner[name]} and {group}. Keep it in one of them."
                )
            owner[name] = group
    theta_P, theta_M = groups["theta_P"], groups["theta_M"]
    if absent := [name for name in (*theta_P, *theta_M) if name not in priors]:
        raise ValueError(
            f"There is no prior for {listing(absent)}. Add one to priors, such as "
            "hvi.lognormal_from_mode(mode, q95=...), or move the parameter to theta_fix."
        )
    transforms = transforms or {}

    def parameter(name: str, start: object) -> Parameter:
        shape = shape_of(name, start)
        if name in known and known[name].shape == shape:
            return known[name]
        return parameter_of(name, priors[name], transforms.get(name), shape, transforms)

    P, M = (Layout(tuple(itertools.starmap(parameter, s.items()))) for s in (theta_P, theta_M))
    _check_names(Parameters(P, M, ()).both, groups["theta_fix"], priors, transforms)
    fed = P.positions(pbm_covars, "pbm_covars", "only global parameters (theta_P) there")
    return Parameters(*_with_blocks(P, M, cor_blocks), fed)
