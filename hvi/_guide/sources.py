"""Sources: where a site gets one of its family's values from."""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hvi._errors import listing
from hvi._guide.state import SITE, Slot
from hvi._jax.coordinates import chosen, each
from hvi._model.network import Predicted
from hvi._model.parameters import Layout
from hvi._types import Array, Arrays, Coordinates


@dataclass(frozen=True)
class Source(ABC):
    """The source of the family's value `name`."""

    name: str

    @property
    def key(self) -> str:
        """The slot that is shaped like the family's value."""
        return f"{self.name}_M"

    def slots(self, start: np.ndarray) -> tuple[Slot, ...]:
        return (Slot(self.key, start),)

    @abstractmethod
    def __call__(
        self, layout: Layout, q: Arrays, rows: Arrays | None, predicted: Predicted
    ) -> Coordinates:
        """The value at some sites, which are its last axis. `rows` is None at new sites."""

    def n_output(self, layout: Layout) -> int:
        """How many extra outputs it needs of the network."""
        return 0

    def derived(self, rows: dict[str, np.ndarray]) -> Arrays:
        """The entries of `q` that serve new sites."""
        return {}

    def carry_over(self, fitted: dict[str, np.ndarray], old: Layout, new: Layout) -> Arrays:
        """Those of its values that change with the priors."""
        return {}


class Shared(Source):
    """The same at all sites."""

    def __call__(
        self, layout: Layout, q: Arrays, rows: Arrays | None, predicted: Predicted
    ) -> Coordinates:
        return q[self.key]


class Table(Source):
    """Each fitted site has its own. New sites get the median of those."""

    @property
    def key(self) -> str:
        return self.name

    def slots(self, start: np.ndarray) -> tuple[Slot, ...]:
        return (Slot(self.key, start, SITE),)

    def __call__(
        self, layout: Layout, q: Arrays, rows: Arrays | None, predicted: Predicted
    ) -> Coordinates:
        return q[f"median_{self.key}"] if rows is None else rows[self.key]

    def derived(self, rows: dict[str, np.ndarray]) -> Arrays:
        return {f"median_{self.key}": np.median(rows[self.key], axis=0)}


class LinearInMean(Source):
    """Linear in the network's prediction, as measured from the prior's loc in its scale."""

    def slots(self, start: np.ndarray) -> tuple[Slot, ...]:
        return Slot(self.key, start), Slot("slope_M", np.zeros_like(start))

    def __call__(
        self, layout: Layout, q: Arrays, rows: Arrays | None, predicted: Predicted
    ) -> Coordinates:
        def line(level: Array, slope: Array, mean: Array, loc: float, per_scale: float) -> Array:
            return level + slope * ((mean - loc) * per_scale)

        priors = layout.loc.tolist(), (1 / layout.scale).tolist()
        return each(line, q[self.key], q["slope_M"], predicted.mean, numbers=priors)

    def carry_over(self, fitted: dict[str, np.ndarray], old: Layout, new: Layout) -> Arrays:
        slope = fitted["slope_M"]
        return {
            self.key: fitted[self.key] + slope * (new.loc - old.loc) / old.scale,
            "slope_M": slope * (new.scale / old.scale),
        }


@dataclass(frozen=True)
class FromNetwork(Source):
    """A shared value plus an extra output of the network: one for each block of names."""

    blocks: Sequence[Sequence[str]] | None = None

    def _block_of(self, layout: Layout) -> list[int]:
        named = [layout.names] if self.blocks is None else self.blocks
        blocks = [layout.positions(block, "blocks", "site parameters") for block in named]
        if len(taken := set[int]().union(*blocks)) < sum(map(len, blocks)):
            raise ValueError(f"blocks may name each of {listing(layout.names)} once at the most.")
        blocks += [(j,) for j in range(len(layout)) if j not in taken]
        return [next(k for k, b in enumerate(blocks) if j in b) for j in range(len(layout))]

    def n_output(self, layout: Layout) -> int:
        return max(self._block_of(layout), default=-1) + 1

    def __call__(
        self, layout: Layout, q: Arrays, rows: Arrays | None, predicted: Predicted
    ) -> Coordinates:
        if not layout:
            return q[self.key]
        return each(operator.add, q[self.key], chosen(predicted.extra, self._block_of(layout)))
