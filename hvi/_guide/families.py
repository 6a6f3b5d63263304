"""Small Gaussians with block correlations, written element by element so that they fuse."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from hvi._model.parameters import Blocks

_LOG_2PI = math.log(2 * math.pi)


def correlated_pairs(blocks: Blocks) -> list[tuple[int, int]]:
    """The entries (row, column) of L that `rho` stands for, in its order."""
    return [(j, i) for block in blocks for k, j in enumerate(block) for i in block[:k]]


def count_correlations(blocks: Blocks) -> int:
    """The number of free values behind the correlations of `blocks`."""
    return len(correlated_pairs(blocks))


def ranked(values: Any, like: Any) -> Any:
    """`values` with leading axes of length 1, up to the rank of `like`. Scalars stay scalars."""
    missing = jnp.ndim(like) - jnp.ndim(values)
    return values[(None,) * missing] if missing > 0 and jnp.ndim(values) else values


class Gaussian:
    """A zero-mean Gaussian with covariance L L', where L = diag(sigma) U'.

    Within each block, `rho` fills a unit upper triangle column by column, and U is that matrix
    with its columns scaled to length one. The first axis of `log_var` and `rho` runs over
    parameters and correlations; further axes (sites) broadcast.
    """

    def __init__(self, log_var: Any, rho: Any, blocks: Blocks) -> None:
        self.log_var = log_var
        self._off: dict[int, list[tuple[int, Any]]] = {j: [] for block in blocks for j in block}
        for k, (j, i) in enumerate(correlated_pairs(blocks)):
            self._off[j].append((i, rho[k]))
        self._norm2 = {j: 1.0 + sum(r * r for _, r in off) for j, off in self._off.items()}
        self.size = len(self._off)

    def _log_diagonal(self, j: int) -> Any:
        if not self._off[j]:
            return 0.5 * self.log_var[j]
        return 0.5 * (self.log_var[j] - jnp.log(self._norm2[j]))

    def scale(self, eps: Any) -> list[Any]:
        """The rows of L eps."""
        mixed = [
            sum((ranked(r, eps[i]) * eps[i] for i, r in self._off[j]), eps[j])
            for j in range(self.size)
        ]
        return [ranked(jnp.exp(self._log_diagonal(j)), e) * e for j, e in enumerate(mixed)]

    def slope(self, eps: Any) -> list[Any]:
        """The gradient of `neg_log_density` at L eps, which is inv(L') eps."""
        solved = [eps[j] for j in range(self.size)]
        for j in reversed(range(self.size)):
            for i, r in self._off[j]:
                solved[i] = solved[i] - ranked(r, solved[j]) * solved[j]
        return [s * ranked(jnp.exp(-self._log_diagonal(j)), s) for j, s in enumerate(solved)]

    def whiten(self, x: Sequence[Any]) -> list[Any]:
        """The rows of inv(L) x."""
        eps: list[Any] = []
        for j in range(self.size):
            known = sum(r * eps[i] for i, r in self._off[j])
            eps.append(x[j] * jnp.exp(-self._log_diagonal(j)) - known)
        return eps

    def neg_log_density(self, x: Sequence[Any]) -> Any:
        """Minus the log density at `x`, a sequence with one entry per parameter."""
        eps = self.whiten(x)
        return sum(0.5 * (e * e + _LOG_2PI) + self._log_diagonal(j) for j, e in enumerate(eps))

    def log_det_correlation(self) -> Any:
        return -sum(jnp.log(self._norm2[j]) for j in range(self.size) if self._off[j])

    def entropy(self, marginal: bool = False) -> Any:
        """The entropy. `marginal` leaves the correlations out, as HVI.jl does."""
        halves = (
            0.5 * self.log_var[j] if marginal else self._log_diagonal(j) for j in range(self.size)
        )
        return sum(halves) + 0.5 * self.size * (1 + _LOG_2PI)

    def factor(self) -> Any:
        """L as an array of shape (..., parameter, parameter)."""
        if not self.size:
            return jnp.zeros((0, 0))
        eye = jnp.eye(self.size, dtype=self.log_var[0].dtype)
        rows = self.scale(eye.reshape(eye.shape + (1,) * jnp.ndim(self.log_var[0])))
        return jnp.moveaxis(jnp.stack(jnp.broadcast_arrays(*rows)), (0, 1), (-2, -1))
