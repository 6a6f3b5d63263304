"""What a total adds up: one number for each draw, site and period, from a chunk's results."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from hvi._analysis.periods import PeriodRows
from hvi._analysis.quantity_code import Offer, Shapes, SiteFunction, trace_quantity
from hvi._data.batch import cast, padded, power_of_two_from
from hvi._data.schema import without_series
from hvi._errors import listing
from hvi._model.parameters import Layout
from hvi._predict.outputs import Results
from hvi._predict.selection import Chunk, Selection
from hvi._types import Array, Arrays


class Values(NamedTuple):
    """A quantity in each piece, and the pieces in which it was handed a NaN."""

    values: Float[np.ndarray, "draw piece"]
    read_gap: Bool[np.ndarray, " piece"]


class Quantity(ABC):
    """One site's number in one period.

    Attributes:
        shapes: Those of the outputs and states that it reads, at one site.
        adds_rows: Whether it is a sum over rows, and so grows with their number.
    """

    shapes: Shapes
    adds_rows: bool

    @property
    def leading(self) -> str:
        """The longest output that it reads. Periods are made of that one's rows."""
        return max(self.shapes, key=lambda name: self.shapes[name][:1])

    @property
    def n_row(self) -> int:
        """The rows of that output; 0 if it is one number."""
        return (*self.shapes[self.leading], 0)[0]

    @property
    def reads_rows(self) -> bool:
        """Whether it depends on which rows a site has."""
        return self.n_row > 0

    @abstractmethod
    def of_pieces(self, chunk: Chunk, results: Results, rows: PeriodRows) -> Values:
        """From results on the host, whose `y` is a dict and which have no padding of sites."""


class _Named(Quantity):
    """An output is summed over the rows. A state is a stock, and is taken after the last one."""

    def __init__(self, name: str, offer: Offer) -> None:
        if name not in offer.both:
            raise ValueError(
                f"quantity={name!r} is no output or state. Choose from {listing(offer.both, 30)}, "
                "or pass a function of (y, theta, x)."
            )
        self.shapes = {name: offer.both[name].shape}
        self.adds_rows = name in offer.outputs

    def of_pieces(self, chunk: Chunk, results: Results, rows: PeriodRows) -> Values:
        y = results.y[self.leading]
        if y.ndim != 3:
            y = y.reshape(*y.shape[:2], max(self.n_row, 1), -1).sum(axis=-1, dtype=float)
        if self.adds_rows:
            values = rows.reduced(y, "sum")
        else:
            last = rows.starts + rows.counts - 1
            values = y[:, rows.site[last], rows.row[last]].astype(float)
        return Values(values, np.zeros(len(rows.starts), bool))


def _by_parameter(layout: Layout, entries: Float[np.ndarray, "... entry"]) -> Arrays:
    """The reverse of `Layout.stacked`. A parameter's own axes come last."""
    theta = {}
    start = 0
    for parameter in layout.parameters:
        stop = start + math.prod(parameter.shape)
        theta[parameter.name] = entries[..., start:stop].reshape(
            *entries.shape[:-1], *parameter.shape
        )
        start = stop
    return theta


class _Function(Quantity):
    """The user's `quantity(y, theta, x)`, which sees only the rows of one piece.

    A run keeps only what it reads. Pieces of equal length are computed together.
    """

    def __init__(self, function: SiteFunction, offer: Offer, selection: Selection) -> None:
        model = selection.prob.model
        self._selection = selection
        traced = trace_quantity(function, offer, selection)
        self._traced = traced
        self.adds_rows = traced.gives_rows
        # One that reads no output is given one all the same, for the rows and their dates.
        stand_in = max(offer.main, key=lambda name: offer.outputs[name].shape[:1])
        self.shapes = {name: offer.both[name].shape for name in traced.y or [stand_in]}
        drivers = {name: selection.data.xP[name].shape[1:] for name in traced.x}
        series = model.process.series(drivers, self.n_row)
        self._y_series = [k for k, shape in self.shapes.items() if shape[:1] == (self.n_row,)]
        self._x_series = [name for name in series if drivers[name][0] == self.n_row]
        in_time = model.in_time.names if self.n_row == offer.n_step else ()
        self._theta_series = [name for name in traced.theta if name in in_time]
        over_pieces = jax.vmap(self._number, in_axes=(0, 0, 0, None))
        over_draws = jax.vmap(over_pieces, in_axes=(0, 0, None, None))
        self._compiled = jax.jit(over_draws, static_argnums=3)

    @property
    def reads_rows(self) -> bool:
        return self.n_row > 0 and bool(self._traced.y or self._x_series or self._theta_series)

    def _number(self, y: Arrays, theta: Arrays, x: Arrays, length: int) -> Float[Array, ""]:
        result = self._traced.call(y, theta, x)
        if result.shape not in ((), (1,), (length,)):
            raise ValueError(
                f"quantity must return one number, or one for each row, but gives the shape "
                f"{result.shape} for {length} rows. Reduce it, as with .sum()."
            )
        return result.sum()

    def _theta(self, results: Results) -> dict[str, Float[np.ndarray, "draw site ..."]]:
        model = self._selection.prob.model
        n_draw, n_site = results.theta_M.shape[:2]
        theta_P = results.theta_P[:, None]
        theta_P = np.broadcast_to(theta_P, (n_draw, n_site, theta_P.shape[-1]))
        theta = _by_parameter(model.pars.P, theta_P) | _by_parameter(model.pars.M, results.theta_M)
        if results.theta_T is not None:
            theta |= _by_parameter(model.in_time, results.theta_T)
        return {name: theta[name] for name in self._traced.theta}

    def _x(self, chunk: Chunk) -> dict[str, Shaped[np.ndarray, "1 site ..."]]:
        """With their gaps. The data may have further drivers than the model, such as a price."""
        data = self._selection.data
        further = {name: data.xP[name] for name in self._traced.x if name not in chunk.data.xP}
        positions = self._selection.positions[chunk.part]
        drivers = chunk.data.xP | without_series(data, further).load(positions).xP
        typed = {k: cast(drivers[k], self._selection.prob.model.dtype) for k in self._traced.x}
        return {k: np.broadcast_to(a, (1, chunk.n_site, *a.shape[1:])) for k, a in typed.items()}

    def of_pieces(self, chunk: Chunk, results: Results, rows: PeriodRows) -> Values:
        arguments = (
            (results.y, self._y_series),
            (self._theta(results), self._theta_series),
            (self._x(chunk), self._x_series),
        )
        counts = rows.counts
        values = np.empty((len(results.theta_M), len(counts)))
        read_gap = np.zeros(len(counts), bool)
        for length in np.unique(counts).tolist():
            pieces = np.flatnonzero(counts == length)
            # Each shape is compiled anew, so there are few numbers of pieces.
            index = padded(len(pieces), power_of_two_from(len(pieces)))
            starts = rows.starts[pieces[index]]
            sites = rows.site[starts]
            own_rows = rows.row[starts[:, None] + np.arange(length)]
            y, theta, x = (_cut(arrays, series, sites, own_rows) for arrays, series in arguments)
            found = self._compiled(y, theta, {name: a[0] for name, a in x.items()}, length)
            values[:, pieces] = np.asarray(found)[:, : len(pieces)]
            for a in (*(y[name] for name in self._traced.y), *x.values()):
                read_gap[pieces] |= np.isnan(a).any(axis=(0, *range(2, a.ndim)))[: len(pieces)]
        return Values(values, read_gap)


def _cut(
    arrays: Arrays,
    series: list[str],
    sites: Int[np.ndarray, " piece"],
    rows: Int[np.ndarray, "piece row"],
) -> dict[str, Shaped[np.ndarray, "draw piece ..."]]:
    """Arrays (draw, site, ...) at each piece's site. Those among `series` keep only its rows."""
    return {
        k: a[:, sites[:, None], rows] if k in series else a[:, sites] for k, a in arrays.items()
    }


def quantity_for(
    quantity: str | SiteFunction | None, offer: Offer, selection: Selection
) -> Quantity:
    """What users give as `quantity`."""
    if callable(quantity):
        return _Function(quantity, offer, selection)
    if isinstance(quantity, str):
        return _Named(quantity, offer)
    if quantity is not None:
        raise TypeError(
            "quantity must be the name of an output or state, or a function of (y, theta, x), got "
            f"{type(quantity).__name__}."
        )
    if len(offer.main) > 1:
        raise ValueError(
            f"The model has the outputs {listing(offer.main, 30)}. Name the one to sum, as in "
            f"quantity={offer.main[0]!r}, or pass a function of (y, theta, x)."
        )
    return _Named(offer.main[0], offer)
