"""Flax NNX and Flax Linen networks behind the `Network` interface.

NNX is imported only where it is used: it breaks with a new JAX more often than Linen does.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen

from hvi._devices.placement import in_main_memory
from hvi._errors import listing
from hvi._jax.random import key_of, seed_of
from hvi._jax.static import Static
from hvi._model.network import Inputs, Keys, SplitNetwork, over_sites, refuse_batch_norm
from hvi._types import Array, Arrays, Key, PyTree, Seed

_TRAINING_FLAGS = {"train": True, "training": True, "is_training": True, "deterministic": False}


def _flags(g: PyTree) -> tuple[str, ...]:
    """The arguments by which a module's `__call__` is told that it is training."""
    return tuple(n for n in inspect.signature(type(g).__call__).parameters if n in _TRAINING_FLAGS)


def _mode(flags: tuple[str, ...], training: bool) -> dict[str, Any]:
    return {name: _TRAINING_FLAGS[name] == training for name in flags}


@dataclass(frozen=True)
class NNXNetwork:
    graph: Static
    weight_structure: Static
    flags: tuple[str, ...]
    takes_rngs: bool
    stochastic: bool

    def module(self, weights: PyTree, frozen: PyTree) -> Any:
        from flax import nnx

        leaves = jax.tree.leaves(weights)  # jnp.asarray would compile a program for each shape
        with in_main_memory():
            leaves = [jax.device_put(w) if isinstance(w, np.ndarray) else w for w in leaves]
        params = jax.tree.unflatten(self.weight_structure.value, leaves)
        return nnx.merge(self.graph.value, params, frozen, copy=True)

    def penalised(self, weights: PyTree, frozen: PyTree) -> Any:
        return self.module(weights, frozen)

    def apply(self, weights: PyTree, frozen: PyTree, x: Inputs, keys: Keys) -> Array:
        from flax import nnx

        def one_site(row: Array, key: Keys) -> Array:
            g = self.module(weights, frozen)
            options: dict[str, Any] = _mode(self.flags, key is not None)
            rngs = nnx.Rngs(key_of(np.zeros(2, np.uint32)) if key is None else key)
            for _, layer in list(nnx.iter_graph(g)):
                if isinstance(layer, nnx.Dropout):
                    layer.deterministic = key is None
                    layer.rngs = nnx.data(nnx.RngStream(rngs(), tag="dropout"))
            return g(row, **options, **({"rngs": rngs} if self.takes_rngs else {}))

        return over_sites(one_site, x, keys)

    def fan_in(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape[:-1])


def split_nnx(g: PyTree) -> SplitNetwork:
    from flax import nnx

    parts: Any = nnx.split(nnx.clone(g), nnx.Param, nnx.BatchStat, ...)
    graph, params, statistics, frozen = parts
    if jax.tree.leaves(statistics):
        refuse_batch_norm("nnx.BatchStat")
    network = NNXNetwork(
        Static(graph),
        Static(jax.tree.structure(params)),
        _flags(g),
        "rngs" in inspect.signature(type(g).__call__).parameters,
        any(isinstance(layer, nnx.Dropout) for _, layer in nnx.iter_graph(g)),
    )
    return SplitNetwork(network, nnx.to_pure_dict(params), frozen)


def _dropout_switch(training: bool, seen: list[Any]) -> Any:
    """A context in which every `linen.Dropout` follows `training`, however it was set up."""

    def intercept(
        call: Callable[..., Array],
        args: tuple[Array, ...],
        kwargs: Arrays,
        context: linen.module.InterceptorContext,
    ) -> Any:
        layer = context.module
        if not isinstance(layer, linen.Dropout) or context.method_name != "__call__":
            return call(*args, **kwargs)
        seen.append(layer)
        inputs = args[0] if args else kwargs["inputs"]
        if not training:
            return inputs
        object.__setattr__(layer, "deterministic", False)  # the layer is this call's own copy
        return call(inputs, rng=args[2] if len(args) > 2 else kwargs.get("rng"))

    return linen.intercept_methods(intercept)


@dataclass(frozen=True)
class LinenNetwork:
    definition: Static
    flags: tuple[str, ...]
    stochastic: bool

    def module(self, weights: PyTree, frozen: PyTree) -> Any:
        return self.definition.value.bind({"params": weights})

    def penalised(self, weights: PyTree, frozen: PyTree) -> Any:
        return weights

    def apply(self, weights: PyTree, frozen: PyTree, x: Inputs, keys: Keys) -> Array:
        def one_site(row: Array, key: Keys) -> Array:
            training = key is not None
            with _dropout_switch(training, []):
                return self.definition.value.apply(
                    {"params": weights},
                    row,
                    rngs={"params": key} if training else None,  # every stream falls back on it
                    **_mode(self.flags, training),
                )

        return over_sites(one_site, x, keys)

    def fan_in(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape[:-1])


def split_linen(g: linen.Module, init_key: Key, shape: tuple[int, ...], dtype: str) -> SplitNetwork:
    """A bound module keeps its weights; an unbound one is initialised from `init_key`."""
    bound = None
    if g.scope is not None:
        g, bound = g.unbind()
    dropouts: list[Any] = []

    def initialise(seed: Seed) -> PyTree:
        with _dropout_switch(False, dropouts):
            return g.init(key_of(seed), jnp.zeros(shape, dtype), **_mode(_flags(g), True))

    variables = jax.eval_shape(initialise, seed_of(init_key)) if shape[-1] or not bound else bound
    if others := [name for name in variables if name != "params"]:
        refuse_batch_norm(f"the collection {listing(others)}")
    variables = bound or jax.jit(initialise)(seed_of(init_key))
    weights = linen.meta.unbox(dict(variables.get("params", {})))
    return SplitNetwork(LinenNetwork(Static(g), _flags(g), bool(dropouts)), weights, None)
