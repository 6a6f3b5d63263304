"""Networks that the process model calls. Their weights are one vector among the fitted values."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from hvi._jax.packing import Packing
from hvi._jax.static import Static
from hvi._model.network import Network, SplitNetwork
from hvi._types import Array, PyTree, Scalar


class Shifted(NamedTuple):
    """Stands for the network that is linearised at `weights`, and then moved by `shift`."""

    weights: Float[Array, " weight"]
    shift: Float[Array, " weight"]


@dataclass(frozen=True)
class InnerNetwork:
    """A module apart from its weights, each of which has the prior N(0, prior_sd**2 / fan_in).

    Attributes:
        key: The name of its weights in `State.q`.
        start: Its first weights, joined.
    """

    key: str
    network: Network
    frozen: Static[PyTree]
    packing: Packing
    prior_sd: float
    start: Static[np.ndarray] = field(repr=False)

    @staticmethod
    def of(key: str, split: SplitNetwork, prior_sd: float, dtype: str) -> InnerNetwork:
        if split.network.stochastic:
            raise ValueError(
                f"{key} has dropout, which only g may have. Its prior takes that place."
            )
        packing = Packing.of(split.weights, dtype)
        start = Static(np.asarray(packing.pack(split.weights)[0]))
        return InnerNetwork(key, split.network, Static(split.frozen), packing, prior_sd, start)

    @property
    def precision(self) -> Float[np.ndarray, " weight"]:
        each = [max(self.network.fan_in(shape), 1) for shape in self.packing.shapes]
        sizes = [int(np.prod(shape)) for shape in self.packing.shapes]
        return (np.repeat(each, sizes) / self.prior_sd**2).astype(self.packing.dtype)

    def neg_log_prior(self, weights: Float[Array, " weight"]) -> Scalar:
        """Up to a constant."""
        return 0.5 * jnp.sum(self.precision * weights * weights)

    def at(self, weights: Float[Array, " weight"] | Shifted) -> Weighted:
        if isinstance(weights, Shifted):
            return self.at(weights.weights).shifted(weights.shift)
        return Weighted(self.packing.unpack([weights]), self)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Weighted:
    """A network with weights, as a pytree of those alone. It is used as its module is."""

    _weights: PyTree
    _inner: InnerNetwork = dataclasses.field(metadata={"static": True})
    _shift: Float[Array, " weight"] | None = None

    @property
    def module(self) -> Any:
        return self._inner.network.module(self._weights, self._inner.frozen.value)

    def shifted(self, shift: Float[Array, " weight *trailing"]) -> Weighted:
        """Whose results are linear in this move of the weights."""
        return dataclasses.replace(self, _shift=shift)

    def _run(self, use: Callable[[Any], PyTree]) -> PyTree:
        """`use(module)`, plus its derivative along any shift."""

        def at(weights: PyTree) -> PyTree:
            module = Weighted(weights, self._inner).module
            return use(eqx.nn.inference_mode(module) if isinstance(module, eqx.Module) else module)

        if self._shift is None:
            return at(self._weights)
        weights = jax.lax.stop_gradient(self._weights)
        results = jax.jvp(at, (weights,), (self._inner.packing.unpack([self._shift]),))
        return jax.tree.map(lambda a, b: a + b if eqx.is_inexact_array(a) else a, *results)

    def _method(self, name: str, *args: PyTree, **kwargs: PyTree) -> Any:
        return self._run(lambda module: getattr(module, name)(*args, **kwargs))

    def __call__(self, *args: PyTree, **kwargs: PyTree) -> Any:
        return self._run(lambda module: module(*args, **kwargs))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("shape", "dtype", "aval", "sharding"):
            raise AttributeError(name)
        attribute = getattr(self.module, name)
        if self._shift is None or not callable(attribute) or inspect.isclass(attribute):
            return attribute
        return functools.partial(self._method, name)
