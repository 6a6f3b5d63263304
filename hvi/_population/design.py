"""How the effects that sites share reach them: v = ... + Z a, where Z is sparse.

An effect has values at some nodes, such as a group's levels or the knots of a field, and each site
adds a weighted sum of a few. A site lies in one level of a group, so that group's part of a
precision is block diagonal. The largest group is therefore kept apart and eliminated level by
level, and the other values are called dense.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse

from hvi._data.batch import parts
from hvi._population.terms import Blocks, Term
from hvi._sites.stacks import Vectors
from hvi._types import Array

SiteMatrices: TypeAlias = Float[np.ndarray, "point site coordinate coordinate"]
Values: TypeAlias = Float[np.ndarray, "point value column"]
MOST_DENSE = 8192  # values that a fit factors as one matrix, which then takes 0.5 GB
_MOST_CROSSED = 1 << 27  # dense values times all values, which take 1 GB
_NUMBERS_AT_ONCE = 1 << 21  # 16 MB


class Links(NamedTuple):
    """How some sites are tied to the nodes. `fresh` ones also have a part that no node sets."""

    node: Int[np.ndarray, "link site"]
    weight: Float[np.ndarray, "effect link site"]
    fresh: Bool[np.ndarray, " site"]

    def of(self, values: Float[Array, "effect node draw"]) -> Float[Array, "effect draw site"]:
        """The weighted sums, in NumPy or in compiled code."""
        each = zip(self.node, self.weight.swapaxes(0, 1), strict=True)
        return sum(values[:, node].swapaxes(1, 2) * weight[:, None] for node, weight in each)  # type: ignore[return-value]


class Effect(NamedTuple):
    """One shared effect, which adds to the coordinates `rows` of v."""

    term: Term
    rows: Int[np.ndarray, " effect"]
    links: Links
    n_node: int

    @property
    def positions(self) -> Int[np.ndarray, "effect node"]:
        return self.term.positions(self.n_node)

    @property
    def shape(self) -> tuple[int, int]:
        """Its number of blocks, and their size."""
        if self.term.by_node:
            return self.n_node, len(self.rows)
        return len(self.rows), self.n_node


def _require_room(n_value: int, n_dense: int) -> None:
    if n_dense > MOST_DENSE or n_dense * n_value > _MOST_CROSSED:
        raise ValueError(
            f"The groups and the spatial effect have {n_value:,} values, of which "
            f"{n_dense:,} lie outside the largest group. The limit is {MOST_DENSE:,} for "
            f"the second, and {_MOST_CROSSED:,} for their product. Give them fewer effects, "
            "merge levels, or lower Matern(n_knot=)."
        )


class Design:
    """Z, with a row for each site and coordinate. The values a end with the eliminated ones.

    A symmetric matrix over the values is kept as a `band`: its dense columns, and then for each
    eliminated value the row of its own level's block.

    Attributes:
        parts: Where each effect lies in a.
        last: The effect that is eliminated, if any is.
        n_dense: How many values the others have.
        block: The size of an eliminated block.
    """

    def __init__(self, effects: Sequence[Effect], size: int, n_site: int) -> None:
        self.effects = effects
        self.size = size
        self.n_site = n_site
        counts = [one.positions.size for one in effects]
        groups = [k for k, one in enumerate(effects) if one.term.by_node]
        self.last = max(groups, key=lambda k: counts[k], default=None)
        self.n_value = sum(counts)
        self.n_dense = self.n_value - (0 if self.last is None else counts[self.last])
        self.block = 1 if self.last is None else len(effects[self.last].rows)
        _require_room(self.n_value, self.n_dense)
        self.parts = []
        taken = 0
        for k, count in enumerate(counts):
            first = self.n_dense if k == self.last else taken
            self.parts.append(slice(first, first + count))
            taken += 0 if k == self.last else count
        self._link()
        self._repeated: dict[int, tuple[sparse.csr_array, sparse.csr_array]] = {}

    def _link(self) -> None:
        """Each site has the same slots. A slot adds one weighted value to one coordinate."""
        rows = []
        columns = []
        weights = []
        for one, part in zip(self.effects, self.parts, strict=True):
            for row, positions, of_row in zip(
                one.rows, one.positions, one.links.weight, strict=True
            ):
                for node, weight in zip(one.links.node, of_row, strict=True):
                    if weight.any():
                        rows.append(row)
                        columns.append(part.start + positions[node])
                        weights.append(weight)
        self._row = np.array(rows, int)
        self._column = np.array(columns, int).reshape(-1, self.n_site)
        self._weight = np.array(weights, float).reshape(-1, self.n_site)
        in_block = self.n_dense + (self._column - self.n_dense) % self.block
        self._band_column = np.where(self._column < self.n_dense, self._column, in_block)
        self.Z = self._matrix(self._column, self.n_value)
        self._transposed = self.Z.T.tocsr()

    def _matrix(self, columns: Int[np.ndarray, "slot site"], width: int) -> sparse.csr_array:
        rows = np.arange(self.n_site) * self.size + self._row[:, None]
        entries = self._weight.ravel(), (rows.ravel(), columns.ravel())
        matrix = sparse.csr_array(entries, (self.n_site * self.size, width))
        matrix.eliminate_zeros()
        return matrix

    @property
    def n_slot(self) -> int:
        return len(self._row)

    def __call__(self, values: Float[np.ndarray, " value"]) -> Vectors:
        """Z a."""
        return (self.Z @ values).reshape(self.n_site, self.size).T

    def moves(self, values: Values) -> Float[np.ndarray, "point site coordinate column"]:
        """Z a, for several."""
        n_point, _, n_column = values.shape
        flat = self.Z @ values.swapaxes(0, 1).reshape(self.n_value, n_point * n_column)
        return np.moveaxis(flat.reshape(self.n_site, self.size, n_point, n_column), 2, 0)

    def pull_back(self, slopes: Float[np.ndarray, "point site coordinate column"]) -> Values:
        """Z' times `slopes`."""
        n_point, _, _, n_column = slopes.shape
        if not self.n_value:
            return np.zeros((n_point, 0, n_column))
        flat = np.moveaxis(slopes, 0, 2).reshape(self.n_site * self.size, n_point * n_column)
        return (self._transposed @ flat).reshape(self.n_value, n_point, n_column).swapaxes(0, 1)

    def blocks(self, k: int, values: Values) -> Float[np.ndarray, "point block size column"]:
        """Effect k's part of a."""
        return values[:, self.parts[k]].reshape(len(values), *self.effects[k].shape, -1)

    def by_block(self, matrices: Sequence[Blocks], values: Values) -> Values:
        """Each effect's block diagonal matrix times its part of a."""
        n_point = max([len(values), *map(len, matrices)])
        result = np.zeros((n_point, *values.shape[1:]))
        for k, matrix in enumerate(matrices):
            product = matrix @ self.blocks(k, values)
            result[:, self.parts[k]] = product.reshape(n_point, -1, values.shape[-1])
        return result

    def gram(self, by_site: SiteMatrices) -> Float[np.ndarray, "point value band"]:
        """The band of Z'H Z, where H is block diagonal with these blocks."""
        n_point = len(by_site)
        width = self.n_dense + self.block
        if not self.n_value:
            return np.zeros((n_point, 0, width))
        if n_point not in self._repeated:
            left = sparse.block_diag([self._transposed] * n_point, "csr")
            right = sparse.vstack([self._matrix(self._band_column, width)] * n_point, "csr")
            self._repeated[n_point] = left, right
        left, right = self._repeated[n_point]
        blocks = by_site.reshape(-1, self.size, self.size)
        H = sparse.bsr_array((blocks, np.arange(len(blocks)), np.arange(len(blocks) + 1)))
        return (left @ (H.tocsr() @ right)).toarray().reshape(n_point, self.n_value, width)

    def at_sites(self, band: Float[np.ndarray, "point value band"]) -> SiteMatrices:
        """Each site's block of Z C Z', from C's band. It is changed."""
        # The result is a half plus its transpose, so whatever the band holds twice is halved.
        band[:, : self.n_dense, : self.n_dense] *= 0.5
        band[:, : self.n_dense, self.n_dense :] = 0
        band[:, self.n_dense :, self.n_dense :] *= 0.5
        half = np.zeros((len(band), self.n_site, self.size, self.size))
        at_once = max(_NUMBERS_AT_ONCE // (len(band) * self.n_slot**2), 1)
        for part in parts(self.n_site, at_once):
            gather = np.eye(self.size)[:, self._row] * self._weight[:, part].T[:, None]
            rows = self._column[:, part].T[:, :, None]
            columns = self._band_column[:, part].T[:, None]
            half[:, part] = gather @ band[:, rows, columns] @ gather.swapaxes(1, 2)
        return half + half.swapaxes(2, 3)
