"""Recognising the same numbers although their last bits differ, as on another kind of processor.

A sketch holds, for each block of numbers x, a fixed random projection `w . x` and the length `|x|`.
Rounding moves the projection by about `eps |x|`, and a changed number by about its change.
"""

from typing import NamedTuple

import jax
import numpy as np

from hvi._jax.shards import is_sharded
from hvi._jax.signatures import digest_of
from hvi._types import PyTree

_BLOCK = 1 << 14  # numbers; a change in one is noticed from about 1e-4 of their typical size
_FLOATS = np.dtype(np.float32), np.dtype(np.float64)
_ROUNDING = 8 * float(np.finfo(np.float32).eps)  # float64 data may have been computed in float32


class Sketch(NamedTuple):
    """It is stored as JSON.

    Attributes:
        form: The digest of all that must be equal: shapes, texts, whole numbers, missing values.
    """

    form: str
    projections: list[float]
    lengths: list[float]

    def matches(self, other: "Sketch") -> bool:
        if self.form != other.form:
            return False
        gaps = np.abs(np.subtract(self.projections, other.projections))
        return bool(np.all(gaps <= _ROUNDING * np.array(self.lengths)))


def sketch_of(parts: PyTree, unit: float) -> Sketch:
    """That of a tree of texts, numbers and arrays.

    A number below `unit` counts as having its rounding error, since it may be a difference.
    """
    rng = np.random.RandomState(0)  # its stream never changes
    weights = rng.choice([-1, 1], _BLOCK) * rng.uniform(0.5, 1.5, _BLOCK)
    form = []
    projections = []
    lengths = []
    for leaf in jax.tree.leaves(parts, is_sharded):
        if not (isinstance(leaf, float) or getattr(leaf, "dtype", np.dtype(int)) in _FLOATS):
            form.append(digest_of(leaf))
            continue
        numbers = np.ravel(leaf)
        form.append(str(np.shape(leaf)))
        for start in range(0, len(numbers), _BLOCK):
            block = numbers[start : start + _BLOCK].astype(float)
            finite = np.isfinite(block)
            form.append(digest_of(np.flatnonzero(~finite)))
            block[~finite] = 0
            projections.append(float(block @ weights[: len(block)]))
            lengths.append(float(np.linalg.norm(np.maximum(np.abs(block), unit))))
    return Sketch(digest_of(*form), projections, lengths)
