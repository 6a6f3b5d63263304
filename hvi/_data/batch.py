"""Sites as the objective takes them, and which of them each step or chunk gets."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from hvi._data.arrays import streams_of
from hvi._data.rounding import doubt_rounding
from hvi._data.site_data import SiteData
from hvi._devices.placement import BY_SITE, WHOLE
from hvi._jax.arrays import namespace
from hvi._types import Array, Arrays, PyTree

Index: TypeAlias = Int[Array, "*step site"] | slice
_SITES_PER_SHUFFLE = 1 << 15


class Inner(NamedTuple):
    """What fitted networks give the process model beside zeta: `networks` by name, and `drift`."""

    networks: Any
    drift: Any


class Batch(NamedTuple):
    """Some sites, in one dtype and without NaN. A part that is not needed is None.

    `prepare` gives sites first, as data have them. `take` puts them last, as the stages want them.

    Attributes:
        xM: The standardised covariates.
        number: The number under which each site's values are kept, and a fit draws its noise.
        rows: The sites' own values of the guide, by name. None at new sites.
        weight: What each site counts in the loss. One that only pads counts zero.
        x: The drivers that differ between sites, by name.
        y, unc, mask: By stream, the observations, their `y_unc`, and where there is one.
        shared, fixed: The drivers that all sites share, and the parameters that are not
            estimated, with the networks that `f` calls. These two have no site axis.
        tempering: By stream, what each site's log likelihood is multiplied by. None is 1.
        series: What the network of the parameters that vary in time reads, (obs, series).
        drift: What it adds to each of those on the unconstrained scale, (obs,). None is nothing.
            In a prediction it may be (obs, particle).
        n_window: How many windows each site's rows make.
        inputs: By latent, what it reads of these sites, such as the level of their group.
        identity: A number made from each site's id, under which a prediction draws its noise.
        xM_fitted: The covariates that fitted sites had in the fit, if `xM` has others.
        shifts: In a prediction's run, each particle's move of the networks that `f` calls.
    """

    xM: Any = None
    number: Any = None
    rows: Any = None
    weight: Any = None
    x: Any = None
    y: Any = None
    unc: Any = None
    mask: Any = None
    shared: Any = None
    fixed: Any = None
    tempering: Any = None
    series: Any = None
    drift: Any = None
    n_window: Any = None
    inputs: Any = None
    identity: Any = None
    xM_fitted: Any = None
    shifts: Any = None

    @property
    def for_M(self) -> Batch:
        """The part that stage M reads."""
        own = Batch(
            self.xM, self.number, self.rows, self.weight, series=self.series, inputs=self.inputs
        )
        own = own._replace(identity=self.identity, xM_fitted=self.xM_fitted)
        return own if self.series is None else own._replace(n_window=self.n_window)

    @property
    def for_P(self) -> Batch:
        """The part that stage P reads."""
        return self._replace(xM=None, rows=None, series=None, inputs=None, xM_fitted=None)

    @property
    def for_f(self) -> Batch:
        """The part that the process model reads."""
        return Batch(x=self.x, shared=self.shared, fixed=self.fixed, drift=self.drift)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of a batch with sites last, each driver's shape at one site."""
        return {k: a.shape for k, a in self.shared.items()} | {
            k: a.shape[:-1] for k, a in self.x.items()
        }

    @property
    def by_site(self) -> Batch:
        """The part that has a site axis."""
        return self._replace(shared=None, fixed=None)

    @property
    def observed(self) -> tuple[Arrays, Arrays, Arrays]:
        """Of a batch with sites last, `y`, `unc` and `mask` with an axis for the particles."""
        return jax.tree.map(lambda a: a[..., None, :], (self.y, self.unc, self.mask))

    def tempered(self, factor: Float[Array, " site"]) -> Batch:
        """With each site's log likelihood multiplied by this too."""
        before = self.tempering or dict.fromkeys(self.mask, 1)
        return self._replace(tempering={name: factor * a for name, a in before.items()})

    def with_inner(self, inner: Inner | None) -> Batch:
        if inner is None:
            return self
        return self._replace(fixed=self.fixed | inner.networks, drift=inner.drift)

    def map(self, fn: Callable[[Any], Any]) -> Batch:
        """With `fn` applied to each array that has a site axis."""
        return jax.tree.map(fn, self.by_site)._replace(shared=self.shared, fixed=self.fixed)

    def take(self, index: Index = slice(None)) -> Batch:
        """Of a batch with sites first, those at `index`, as (*step, ..., site)."""
        return self.map(lambda a: take(a, index))


BATCH_AXES = Batch(*[BY_SITE] * len(Batch._fields))._replace(shared=WHOLE, fixed=WHOLE)
INNER_AXES = Inner(WHOLE, BY_SITE)


def take(values: Shaped[Array, "all ..."], index: Index = slice(None)) -> Array:
    """The rows at `index`, as (*step, ..., site)."""
    xp = namespace(values)
    rows = values[index] if xp is np else values.at[index].get(mode="promise_in_bounds")  # type: ignore[union-attr]
    return xp.moveaxis(rows, rows.ndim - values.ndim, -1)


def gathered(values: Shaped[np.ndarray, "... all"], index: Int[np.ndarray, " site"]) -> np.ndarray:
    """Some sites of an array with sites last, in a time that does not grow with the other sites.

    `np.take` would first copy all of an array that is not contiguous.
    """
    return np.ascontiguousarray(values[..., index])


def by_particle(drift: Float[Array, "obs *particle site"]) -> Float[Array, "obs particle site"]:
    return drift if drift.ndim == 3 else drift[:, None]


def site_bytes(tree: PyTree) -> int:
    """The bytes that one site takes in arrays with sites first."""
    return sum(a.dtype.itemsize * math.prod(a.shape[1:]) for a in jax.tree.leaves(tree))


def padded(count: int, width: int) -> Int[np.ndarray, " width"]:
    """The positions up to `count`, with the last one repeated up to `width`."""
    return np.minimum(np.arange(width), count - 1)


def power_of_two_from(count: int) -> int:
    """The least that is not below `count`. Padded to that, few counts need a program each."""
    return 1 << (count - 1).bit_length()


def parts(count: int, width: int) -> Iterator[slice]:
    """`count` positions, `width` at a time."""
    return (slice(start, min(start + width, count)) for start in range(0, count, width))


def site_sample(n_site: int, most: int) -> Int[np.ndarray, " site"]:
    """The sorted positions of all sites, or of a fixed random sample of `most`."""
    return np.sort(np.random.default_rng(0).permutation(n_site)[:most])


@dataclass
class Shuffle:
    """Which sites each step uses: a function of the seed and the step alone.

    The batches use every site once an epoch, and differ in size by at most one.
    """

    n_site: int
    n_batch: int
    seed: tuple[int, ...]
    _group: tuple[int, np.ndarray] | None = field(default=None, repr=False)

    @property
    def per_epoch(self) -> int:
        """The number of steps in an epoch."""
        return -(-self.n_site // self.n_batch)

    @property
    def width(self) -> int:
        """The size of the largest batch."""
        return -(-self.n_site // self.per_epoch)

    @property
    def _epochs_per_group(self) -> int:
        return max(1, _SITES_PER_SHUFFLE // self.n_site)

    def _shuffled(self, group: int) -> np.ndarray:
        """The batches of a few whole epochs, shuffled together to save calls."""
        cached = self._group
        if cached is None or cached[0] != group:
            order = np.tile(np.arange(self.n_site, dtype=np.int32), (self._epochs_per_group, 1))
            if self.per_epoch > 1:
                np.random.default_rng([*self.seed, group]).permuted(order, axis=1, out=order)
            order = np.pad(
                order, ((0, 0), (0, self.width * self.per_epoch - self.n_site)), constant_values=-1
            )
            by_step = order.reshape(-1, self.width, self.per_epoch).transpose(0, 2, 1)
            cached = self._group = (group, by_step.reshape(-1, self.width))
        return cached[1]

    def sites(self, start: int, stop: int) -> Int[np.ndarray, "step site"]:
        """The sites of steps `start` to `stop`. -1 pads a smaller batch."""
        size = self._epochs_per_group * self.per_epoch
        return np.concatenate(
            [
                self._shuffled(group)[max(start - group * size, 0) : stop - group * size]
                for group in range(start // size, -(-stop // size))
            ]
        )


def neighbours(valid: Bool[Array, "site row ..."]) -> tuple[Array, Array]:
    """For each entry, the position on axis 1 of the last valid one and of the next (-1: none)."""
    xp = namespace(valid)
    length = valid.shape[1]
    position = np.arange(length, dtype=np.int32).reshape((1, length) + (1,) * (valid.ndim - 2))

    def last(flags: Array) -> Array:
        marked = xp.where(flags, position, -1)
        return np.maximum.accumulate(marked, axis=1) if xp is np else jax.lax.cummax(marked, 1)

    from_end = last(valid[:, ::-1])[:, ::-1]
    return last(valid), xp.where(from_end < 0, -1, length - 1 - from_end)


def without_gaps(values: Shaped[Array, "site ..."], valid: Bool[Array, "site ..."]) -> Array:
    """Replace each invalid entry by the last valid one of its site, or else by the next.

    A site with no valid entry takes the first one of any site, or 1.
    """
    xp = namespace(values, valid)
    if values.size == 0 or (xp is np and valid.all()):
        return values
    anywhere = xp.where(valid.any(), values.ravel()[valid.argmax()], 1).astype(values.dtype)
    if values.ndim == 1:
        return xp.where(valid, values, anywhere)
    before, after = neighbours(valid)
    source = xp.where(before < 0, after, before)
    return xp.where(source < 0, anywhere, xp.take_along_axis(values, xp.maximum(source, 0), 1))


def cast(values: Array, dtype: str) -> Array:
    """Cast numbers to `dtype`; flags stay flags."""
    if values.dtype.kind == "b":
        return values
    with np.errstate(over="raise"):
        try:
            return values.astype(dtype)
        except FloatingPointError:
            raise ValueError(
                f'The data hold values too large for {dtype}. Rescale them, or use dtype="float64".'
            ) from None


def prepare_drivers(drivers: Arrays, dtype: str) -> Batch:
    """Fill the gaps of drivers, and part the per-site ones from the shared ones."""
    typed = {name: cast(a, dtype) for name, a in drivers.items()}
    filled = {name: without_gaps(a, ~namespace(a).isnan(a)) for name, a in typed.items()}
    return Batch(
        x={name: a for name, a in filled.items() if a.shape[0] != 1},
        shared={name: a[0] for name, a in filled.items() if a.shape[0] == 1},
    )


def counted(y_o: Float[Array, "site obs"], warm_up: int) -> Bool[Array, "site obs"]:
    """Where there is an observation that is fitted."""
    seen = ~namespace(y_o).isnan(y_o)
    return seen & (np.arange(y_o.shape[1]) >= warm_up)[None] if warm_up else seen


def prepare(
    data: SiteData,
    x_mean: Float[Array, " covariate"],
    x_sd: Float[Array, " covariate"],
    dtype: str,
    observed: bool = True,
    warm_up: int = 0,
) -> Batch:
    """Prepare in-memory or traced data, with the observations after the `warm_up` or with none."""
    if data.xM is None:
        xM = np.zeros((data.n_site, 0), dtype)
    else:
        xp = namespace(data.xM, x_mean)
        xM = ((xp.where(xp.isnan(data.xM), x_mean, data.xM) - x_mean) / x_sd).astype(dtype)
    batch = prepare_drivers(data.xP, dtype)._replace(xM=xM, y={}, unc={}, mask={})
    for name, driver in data.xP.items():
        doubt_rounding(f"Driver {name!r}", driver, dtype)
    for name, y_o in streams_of(data.y_o if observed else None).items():
        batch.mask[name] = mask = counted(y_o, warm_up)
        batch.y[name] = without_gaps(cast(y_o, dtype).astype(dtype), mask)
        doubt_rounding(f"Stream {name!r}", y_o, dtype)
        if (y_unc := streams_of(data.y_unc).get(name)) is not None:
            usable = namespace(y_unc).isfinite(y_unc)
            usable = usable & mask if y_unc.shape == y_o.shape else usable
            batch.unc[name] = without_gaps(cast(y_unc, dtype), usable)
    return batch
