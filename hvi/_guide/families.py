"""The shapes that a block of unknowns can have around its centre."""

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
from hvi._jax.coordinates import apart, are_few, each, joined, product, total, unit_triangle_inverse
from hvi._model.parameters import Blocks, Layout
from hvi._population.arrays import correlated_pairs
from hvi._types import Array, Arrays, Coordinates

_LOG_2PI = math.log(2 * math.pi)
_START_SD = 0.05  # as a share of the prior's


class Deviation(ABC):
    """A distribution around zero, as a map of standard normal noise (coordinate, ...)."""

    @abstractmethod
    def __call__(self, eps: Float[Array, "noise ..."]) -> Coordinates:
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

    def __call__(self, eps: Float[Array, "0 ..."]) -> Coordinates:
        return apart(jnp.zeros((self.size, *eps.shape[1:]), eps.dtype))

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


class Normal(Deviation):
    """N(0, L L'), where L = diag(sigma) U'.

    Within each block, `rho` fills a unit upper triangle column by column, and U is that matrix
    with its columns scaled to length one. The first axis of `log_var` and `rho` runs over
    coordinates and correlations; further axes (sites) broadcast.

    Making one gives the variant that suits its size.
    """

    def __new__(cls, log_var: Coordinates, rho: Coordinates, blocks: Blocks) -> Normal:
        return super().__new__(_UnrolledNormal if are_few(log_var) else _BatchedNormal)

    def __init__(self, log_var: Coordinates, rho: Coordinates, blocks: Blocks) -> None:
        self.log_var, self.size = log_var, len(log_var)

    def __call__(self, eps: Coordinates) -> Coordinates:
        """The rows of L eps."""
        raise NotImplementedError

    def log_jacobian(self, eps: Coordinates) -> Any:
        return total(self._log_diagonal())

    def _log_diagonal(self) -> Coordinates:
        """Of L."""
        raise NotImplementedError

    def whiten(self, x: Coordinates) -> Coordinates:
        """The rows of inv(L) x."""
        raise NotImplementedError

    def log_det_correlation(self) -> Any:
        raise NotImplementedError

    def neg_log_density(self, x: Coordinates) -> Any:
        def term(eps: Array, log_diagonal: Array) -> Array:
            return 0.5 * (eps * eps + _LOG_2PI) + ranked(log_diagonal, eps)

        return total(each(term, self.whiten(x), self._log_diagonal()))

    def factor(self) -> Float[Array, "*site par par"]:
        """L."""
        if not self.size:
            return jnp.zeros((0, 0))
        return jnp.moveaxis(self.rows(), (0, 1), (-2, -1))

    def rows(self) -> Float[Array, "par par *site"]:
        """L, with sites last."""
        raise NotImplementedError

    def inverse_rows(self) -> Float[Array, "par par *site"]:
        """inv(L), with sites last. It compiles faster than a call of LAPACK."""
        diagonal = joined(self._log_diagonal())
        eye = jnp.eye(self.size, dtype=diagonal.dtype)
        return joined(self.whiten(eye.reshape(eye.shape + (1,) * (diagonal.ndim - 1))))

    def covariance(self) -> Float[Array, "*site par par"]:
        L = self.factor()
        with full_precision():
            return L @ jnp.swapaxes(L, -1, -2)


def _stretched(x: Coordinates, log_factors: Coordinates) -> Coordinates:
    return each(lambda row, log_factor: ranked(jnp.exp(log_factor), row) * row, x, log_factors)


def _shrunk(x: Coordinates, log_factors: Coordinates) -> Coordinates:
    return _stretched(x, each(jnp.negative, log_factors))


class _UnrolledNormal(Normal):
    """Written entry by entry, so that it fuses into few kernels."""

    def __init__(self, log_var: Coordinates, rho: Coordinates, blocks: Blocks) -> None:
        super().__init__(log_var, rho, blocks)
        self._off: list[list[tuple[int, Array]]] = [[] for _ in range(self.size)]
        for k, (j, i) in enumerate(correlated_pairs(blocks)):
            self._off[j].append((i, rho[k]))
        self._norm2 = [1.0 + sum(r * r for _, r in off) for off in self._off]

    def _log_diagonal(self) -> list[Array]:
        return [
            0.5 * (self.log_var[j] - jnp.log(self._norm2[j]) if off else self.log_var[j])
            for j, off in enumerate(self._off)
        ]

    def __call__(self, eps: Coordinates) -> Coordinates:
        mixed = [
            sum((ranked(r, eps[i]) * eps[i] for i, r in off), eps[j])
            for j, off in enumerate(self._off)
        ]
        return _stretched(mixed, self._log_diagonal())

    def whiten(self, x: Coordinates) -> list[Array]:
        eps: list[Array] = []
        for scaled, off in zip(_shrunk(x, self._log_diagonal()), self._off, strict=True):
            eps.append(scaled - sum(ranked(r, eps[i]) * eps[i] for i, r in off))
        return eps

    def log_det_correlation(self) -> Any:
        return -sum(jnp.log(self._norm2[j]) for j, off in enumerate(self._off) if off)

    def rows(self) -> Float[Array, "par par *site"]:
        eye = jnp.eye(self.size, dtype=self.log_var[0].dtype)
        n_axis = max(map(jnp.ndim, (self.log_var[0], *self._norm2)))
        return joined(self(eye.reshape(eye.shape + (1,) * n_axis)))


class _BatchedNormal(Normal):
    """Written with whole matrices, so that its program is the same for any size."""

    def __init__(self, log_var: Coordinates, rho: Coordinates, blocks: Blocks) -> None:
        super().__init__(log_var := joined(log_var), rho, blocks)
        self._below: Array | None = None  # U' before its scaling, less the identity
        self._log_norm2 = jnp.zeros(self.size, log_var.dtype)
        if pairs := correlated_pairs(blocks):
            rho = joined(rho)
            zeros = jnp.zeros((self.size, self.size, *rho.shape[1:]), rho.dtype)
            self._below = zeros.at[tuple(np.transpose(pairs))].set(
                rho, unique_indices=True, mode="promise_in_bounds"
            )
            self._log_norm2 = jnp.log1p(jnp.sum(self._below * self._below, axis=1))

    def _log_diagonal(self) -> Coordinates:
        return each(lambda log_var, norm: 0.5 * (log_var - norm), self.log_var, self._log_norm2)

    def __call__(self, eps: Coordinates) -> Coordinates:
        if self._below is not None:
            eps = each(jnp.add, eps, product(self._below, eps))
        return _stretched(eps, self._log_diagonal())

    def whiten(self, x: Coordinates) -> Coordinates:
        x = _shrunk(x, self._log_diagonal())
        return x if self._below is None else product(unit_triangle_inverse(self._below), x)

    def log_det_correlation(self) -> Any:
        return -jnp.sum(self._log_norm2, axis=0)

    def rows(self) -> Float[Array, "par par *site"]:
        diagonal = joined(self._log_diagonal())
        unit = jnp.eye(self.size, dtype=diagonal.dtype)
        unit = unit.reshape(unit.shape + (1,) * (diagonal.ndim - 1))
        if self._below is not None:
            unit += jnp.expand_dims(self._below, range(2, 2 + unit.ndim - self._below.ndim))
        return jnp.exp(diagonal)[:, None] * unit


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


@dataclass(frozen=True)
class _MarginalNormal(Deviation):
    normal: Normal

    def __call__(self, eps: Coordinates) -> Coordinates:
        return self.normal(eps)

    def log_jacobian(self, eps: Coordinates) -> Any:
        return total(each(lambda log_var: 0.5 * log_var, self.normal.log_var))


class _MarginalGaussian(Gaussian):
    def __call__(self, layout: Layout, values: Arrays) -> Deviation:  # type: ignore[override]
        return _MarginalNormal(super().__call__(layout, values))
