"""Some rows of a batch's series: the first ones, or a window. Batches have sites last."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import jax
import numpy as np
from jaxtyping import Int

from hvi._data.batch import Batch
from hvi._jax.arrays import namespace
from hvi._model.process import Process
from hvi._model.varying import Excerpt, means_before
from hvi._types import Array, Count

Rows: TypeAlias = Callable[[Array], Array]


def n_row_of(process: Process, batch: Batch) -> int:
    """The rows that all observed streams and the drivers share, or 0 if they do not."""
    n_row, *others = {len(mask) for mask in batch.mask.values()}
    alike = not others and process.n_step(batch.shapes, n_row) == n_row
    return n_row if alike and process.series(batch.shapes, n_row) else 0


def _along_rows(process: Process, batch: Batch, of_site: Rows, shared: Rows) -> Batch:
    n_row = n_row_of(process, batch)
    series = process.series(batch.shapes, n_row)
    y, mask, drift = jax.tree.map(of_site, (batch.y, batch.mask, batch.drift))
    return batch._replace(
        x={k: of_site(a) if k in series else a for k, a in batch.x.items()},
        shared={k: shared(a) if k in series else a for k, a in batch.shared.items()},
        unc={k: of_site(a) if a.shape[:-1][:1] == (n_row,) else a for k, a in batch.unc.items()},
        y=y,
        mask=mask,
        drift=drift,
    )


def cropped(process: Process, batch: Batch, n_row: int) -> Batch:
    """The first rows."""
    return _along_rows(process, batch, lambda a: a[:n_row], lambda a: a[:n_row])


@dataclass(frozen=True)
class Window:
    """A site's rows after the warm-up are cut into windows, which its visits take in turn.

    A visit runs the model over one window and the warm-up before it. The window's likelihood
    counts as often as the site has windows.
    """

    length: int
    warm_up: int

    def counted(self, batch: Batch) -> Int[Array, " site"]:
        """The windows of each site, up to its last observation. This batch has sites first."""
        xp = namespace(*batch.mask.values())
        seen = functools.reduce(xp.logical_or, batch.mask.values())
        n_row = xp.where(seen.any(axis=1), seen.shape[1] - seen[:, ::-1].argmax(axis=1), 0)
        return xp.maximum(-(-(n_row - self.warm_up) // self.length), 1).astype(np.int32)

    def _rows(self, batch: Batch, visit: Count, n_row: int) -> tuple[Array, Array]:
        """The rows to run, (row, site), and which of them are the window's own."""
        xp = namespace(batch.n_window, batch.number, visit)
        first = (batch.number.astype(np.int32) + visit) % batch.n_window * self.length
        rows = np.arange(self.warm_up + self.length, dtype=np.int32)[:, None]
        rows = rows + xp.minimum(first, n_row - len(rows))[None]
        return rows, rows >= xp.where(first > 0, first + self.warm_up, 0)[None]

    def _taken(self, rows: Array, a: Array) -> Array:
        at = rows.reshape(len(rows), *[1] * (a.ndim - 2), -1)
        return namespace(rows, a).take_along_axis(a, at, axis=0)

    def for_M(self, batch: Batch, visit: Count) -> Batch:
        """The rows that `g_t` reads, with the running means of the whole series up to them."""
        if batch.series is None:
            return batch
        rows = self._rows(batch, visit, len(batch.series))[0]
        excerpt = Excerpt(self._taken(rows, batch.series), means_before(batch.series, rows[0]))
        return batch._replace(series=excerpt)

    def for_P(self, process: Process, batch: Batch, visit: Count) -> Batch:
        """Each site has its own rows, so the series that they shared become their own."""
        rows, own = self._rows(batch, visit, n_row := n_row_of(process, batch))
        series = process.series(batch.shapes, n_row)
        taken = functools.partial(self._taken, rows)
        batch = _along_rows(process, batch, taken, lambda a: taken(a[..., None]))
        return batch.tempered(batch.n_window.astype(batch.weight.dtype))._replace(
            x=batch.x | {k: a for k, a in batch.shared.items() if k in series},
            shared={k: a for k, a in batch.shared.items() if k not in series},
            mask={name: mask & own for name, mask in batch.mask.items()},
        )
