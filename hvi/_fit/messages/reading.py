"""The sites' data as their likelihood takes them, a chunk at a time."""

import dataclasses

import numpy as np
from jaxtyping import Int, UInt32

from hvi._data.batch import BATCH_AXES, Batch, gathered, padded
from hvi._devices.placement import Places
from hvi._predict.selection import select
from hvi._problem.problem import HybridProblem

_MOST_TURNS = 1 << 24  # so that a number and a count of visits add up within 32 bits


class Reader:
    """Reads chunks of sites. The run of them that is `resident` is prepared only once."""

    def __init__(
        self, prob: HybridProblem, places: Places, resident: Int[np.ndarray, " site"] | None
    ) -> None:
        self._prob = prob
        self._places = places
        self._resident = resident
        if resident is not None:
            self._whole = self._prepared(resident, len(resident))

    def _prepared(self, positions: Int[np.ndarray, " site"], width: int) -> Batch:
        selection = select(self._prob, i_sites=positions)
        selection = dataclasses.replace(selection, place=self._places.M)
        batch = selection.chunk(0, width, True).batch
        # The number decides which window a site begins with, which must not depend on its position.
        for_P = batch.for_P._replace(drift=None, number=batch.identity % np.uint32(_MOST_TURNS))
        return for_P._replace(xM=batch.xM, series=batch.series)

    def __call__(
        self, width: int, key: bytes
    ) -> tuple[Batch, UInt32[np.ndarray, " site"], Int[np.ndarray, "stream site"]]:
        """The sites whose positions are in `key`, their identities, and how much they observe."""
        prob = self._prob
        index = np.frombuffer(key, np.intp)
        weight = (np.arange(width) < len(index)).astype(prob.model.dtype)
        if self._resident is None:
            positions, index = np.unique(index, return_inverse=True)
            batch = self._prepared(positions, width)
        else:
            index = index - self._resident[0]
            batch = self._whole
        batch = batch.map(lambda a: gathered(a, index[padded(len(index), width)]))
        counts = np.array([batch.mask[name].sum(axis=0) for name in prob.model.observations])
        for_P = batch.for_P._replace(weight=weight)
        if not prob.model.window:
            for_P = self._places.P.put(for_P, BATCH_AXES)
        return for_P._replace(xM=batch.xM, series=batch.series), batch.identity, counts
