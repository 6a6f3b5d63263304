"""The shapes that a block of unknowns can have around its centre.

They are written coordinate by coordinate, so that they fuse into few kernels.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from hvi._jax.arrays import full_precision, ranked
from hvi._model.parameters import Blocks, Layout
from hvi._types import Array, Arrays, Coordinates

_LOG_2PI = math.log(2 * math.pi)
_START_SD = 0.05  # as a share of the prior's


class Deviation(ABC):
    """A distribution around zero, as a map of standard normal noise (coordinate, ...)."""

    @abstractmethod
    def __call__(self, eps: Float[Array, "noise ..."]) -> list[Array]:
        """The deviation of each coordinate."""

    @abstractmethod
    def log_jacobian(self, eps: Float[Array, "noise ..."]) -> Any:
        """log |det| of that map's Jacobian. It broadcasts against one row of `eps`."""

    def entropy(self, eps: Float[Array, "noise ..."]) -> Any:
        """A term whose mean over the noise is the entropy."""
        return self.log_jacobian(eps) + 0.5 * len(eps) * (1 + _LOG_2PI)


class Family(ABC):
    """Makes a `Deviation` from named values, which are trained. It must be hashable."""

    @abstractmethod
    def starts(self, layout: Layout) -> dict[str, np.ndarray]:
        """The start of each value."""

    @abstractmethod
    def __call__(self, layout: Layout, values: Mapping[str, Coordinates]) -> Deviation:
        """The deviation at `values`. Where sites differ in one, it has a last axis of sites."""

    def n_noise(self, layout: Layout) -> int:
        return len(layout)

    def variances(self, layout: Layout, values: Arrays) -> Float[np.ndarray, " par"]:
        """Each coordinate's variance on the host; by default as if the map were linear."""
        steps = self(layout, values)(np.eye(self.n_noise(layout), dtype=np.float32))
        return np.array([np.sum(np.square(step, dtype=np.float64)) for step in steps])

    def carry_over(self, name: str, value: np.ndarray, old: Layout, new: Layout) -> Array | None:
        """A fitted value for another layout, or None to start afresh. Any sites come first."""
        return value if (old.meanings, old.blocks) == (new.meanings, new.blocks) else None

    def marginal(self) -> Family:
        """The same, with an entropy that leaves correlations out, as HVI.jl's does."""
        return self


@dataclass(frozen=True)
class _NoDeviation(Deviation):
    size: int

    def __call__(self, eps: Float[Array, "0 ..."]) -> list[Array]:
        return [jnp.zeros(eps.shape[1:], eps.dtype)] * self.size

    def log_jacobian(self, eps: Float[Array, "0 ..."]) -> float:
        return 0.0


@dataclass(frozen=True)
class PointMass(Family):
    """All mass at the centre."""

    def starts(self, layout: Layout) -> dict[str, np.ndarray]:
        return {}

    def __call__(self, layout: Layout, values: Mapping[str, Coordinates]) -> Deviation:
        return _NoDeviation(len(layout))

    def n_noise(self, layout: Layout) -> int:
        return 0


def correlated_pairs(blocks: Blocks) -> list[tuple[int, int]]:
    """The entries (row, column) of L that `rho` stands for, in its order."""
    return [(j, i) for block in blocks for k, j in enumerate(block) for i in block[:k]]


class Normal(Deviation):
    """N(0, L L'), where L = diag(sigma) U'.

    Within each block, `rho` fills a unit upper triangle column by column, and U is that matrix
    with its columns scaled to length one. The first axis of `log_var` and `rho` runs over
    coordinates and correlations; further axes (sites) broadcast.
    """

    def __init__(self, log_var: Coordinates, rho: Coordinates, blocks: Blocks) -> None:
        self.log_var = log_var
        self._off: dict[int, list[tuple[int, Array]]] = {j: [] for block in blocks for j in block}
        for k, (j, i) in enumerate(correlated_pairs(blocks)):
            self._off[j].append((i, rho[k]))
        self._norm2 = {j: 1.0 + sum(r * r for _, r in off) for j, off in self._off.items()}
        self.size = len(self._off)

    def _log_diagonal(self, j: int) -> Array:
        if not self._off[j]:
            return 0.5 * self.log_var[j]
        return 0.5 * (self.log_var[j] - jnp.log(self._norm2[j]))

    def __call__(self, eps: Coordinates) -> list[Array]:
        mixed = [
            sum((ranked(r, eps[i]) * eps[i] for i, r in self._off[j]), eps[j])
            for j in range(self.size)
        ]
        return [ranked(jnp.exp(self._log_diagonal(j)), e) * e for j, e in enumerate(mixed)]

    def log_jacobian(self, eps: Coordinates) -> Any:
        return sum(self._log_diagonal(j) for j in range(self.size))

    def score(self, eps: Coordinates) -> list[Array]:
        """The gradient of `neg_log_density` at L eps, which is inv(L') eps."""
        solved = [eps[j] for j in range(self.size)]
        for j in reversed(range(self.size)):
            for i, r in self._off[j]:
                solved[i] = solved[i] - ranked(r, solved[j]) * solved[j]
        return [s * ranked(jnp.exp(-self._log_diagonal(j)), s) for j, s in enumerate(solved)]

    def whiten(self, x: Coordinates) -> list[Array]:
        """The rows of inv(L) x."""
        eps: list[Array] = []
        for j in range(self.size):
            known = sum(r * eps[i] for i, r in self._off[j])
            eps.append(x[j] * jnp.exp(-self._log_diagonal(j)) - known)
        return eps

    def neg_log_density(self, x: Coordinates) -> Any:
        eps = self.whiten(x)
        return sum(0.5 * (e * e + _LOG_2PI) + self._log_diagonal(j) for j, e in enumerate(eps))

    def log_det_correlation(self) -> Any:
        return -sum(jnp.log(self._norm2[j]) for j in range(self.size) if self._off[j])

    def factor(self) -> Float[Array, "*site par par"]:
        """L."""
        if not self.size:
            return jnp.zeros((0, 0))
        eye = jnp.eye(self.size, dtype=self.log_var[0].dtype)
        rows = self(eye.reshape(eye.shape + (1,) * jnp.ndim(self.log_var[0])))
        return jnp.moveaxis(jnp.stack(jnp.broadcast_arrays(*rows)), (0, 1), (-2, -1))

    def covariance(self) -> Float[Array, "*site par par"]:
        L = self.factor()
        with full_precision():
            return L @ jnp.swapaxes(L, -1, -2)


@dataclass(frozen=True)
class Gaussian(Family):
    """A `Normal`, correlated within the layout's blocks."""

    def starts(self, layout: Layout) -> dict[str, np.ndarray]:
        """A narrow start, which also stays narrow under a vague prior."""
        widths = np.minimum(layout.scale, np.maximum(np.abs(layout.loc), 1.0))
        rho = np.zeros(len(correlated_pairs(layout.blocks)))
        return {"log_var": 2 * np.log(_START_SD * widths), "rho": rho}

    def __call__(self, layout: Layout, values: Mapping[str, Coordinates]) -> Normal:
        return Normal(values["log_var"], values["rho"], layout.blocks)

    def variances(self, layout: Layout, values: Arrays) -> Float[np.ndarray, " par"]:
        return np.exp(np.asarray(values["log_var"], np.float64))

    def carry_over(self, name: str, value: np.ndarray, old: Layout, new: Layout) -> Array:
        """The variances of the coordinates, and the correlations of the blocks, that remain."""
        was, now = (_entries(name, layout) for layout in (old, new))
        kept = np.array(np.broadcast_to(self.starts(new)[name], (*value.shape[:-1], len(now))))
        for k, entry in enumerate(now):
            if entry in was:
                kept[..., k] = value[..., was.index(entry)]
        return kept

    def marginal(self) -> Family:
        return _MarginalGaussian()


def _entries(name: str, layout: Layout) -> list[object]:
    """What each entry of a Gaussian's value is about."""
    meanings = layout.meanings
    if name == "log_var":
        return list(meanings)
    return [
        ([meanings[i] for i in block], k)
        for block in layout.blocks
        for k in range(len(correlated_pairs((block,))))
    ]


class _MarginalNormal(Normal):
    def log_jacobian(self, eps: Coordinates) -> Any:
        return sum(0.5 * self.log_var[j] for j in range(self.size))


class _MarginalGaussian(Gaussian):
    def __call__(self, layout: Layout, values: Arrays) -> Normal:  # type: ignore[override]
        return _MarginalNormal(values["log_var"], values["rho"], layout.blocks)
