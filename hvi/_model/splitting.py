"""Taking a user's module apart into its structure and its weights, whatever its library."""

from __future__ import annotations

import inspect
import sys

import equinox as eqx
import jax
import numpy as np

from hvi._devices.placement import in_main_memory
from hvi._jax.random import key_of, seed_of
from hvi._jax.static import Static
from hvi._model.adaptive import AdaptiveRegression
from hvi._model.network import EquinoxNetwork, SplitNetwork, refuse_batch_norm
from hvi._types import Key, PyTree


def _split_equinox(g: eqx.Module) -> SplitNetwork:
    def holds(kind: type) -> bool:
        nodes = jax.tree.leaves(g, is_leaf=lambda node: isinstance(node, kind))
        return any(isinstance(node, kind) for node in nodes)

    if holds(eqx.nn.StateIndex):
        refuse_batch_norm("an eqx.nn.StateIndex")
    if not callable(g):
        raise TypeError("g has no __call__ method. Add one that maps one site's covariates.")
    weights, rest = eqx.partition(g, eqx.is_inexact_array)
    frozen, static = eqx.partition(rest, eqx.is_array)
    takes_key = "key" in inspect.signature(type(g).__call__).parameters
    stochastic = holds(eqx.nn.Dropout)
    if stochastic and not takes_key:
        raise ValueError("g has dropout but takes no key. Define __call__(self, x, *, key=None).")
    network = EquinoxNetwork(Static(static), takes_key, stochastic)
    return SplitNetwork(network, weights, frozen)


def _flax_base(api: str) -> tuple[type, ...]:
    flax = sys.modules.get(f"flax.{api}")  # whoever made such a module has imported Flax
    return () if flax is None else (flax.Module,)


def _is_flax(g: object, api: str) -> bool:
    return isinstance(g, _flax_base(api))


def is_module(g: object) -> bool:
    """Whether `g` is a network, as opposed to a factory of one."""
    return isinstance(g, eqx.Module) or _is_flax(g, "nnx") or _is_flax(g, "linen")


def is_unbound(g: PyTree) -> bool:
    """Whether `g` is a Linen module that has no weights yet."""
    return _is_flax(g, "linen") and g.scope is None


@in_main_memory()
def split_network(
    g: PyTree,
    init_key: Key,
    n_in: int,
    n_out: int,
    dtype: str,
    name: str = "g",
    lead: tuple[int, ...] = (),
) -> SplitNetwork:
    """Take a module, or a factory of one, apart. Its weights come to the host as `dtype`.

    `lead` is the shape of its input before the `n_in` features.
    """
    if not is_module(g):
        if isinstance(g, type) and issubclass(g, _flax_base("linen")):
            raise TypeError(f"{name} is the Linen class {g.__name__}. Pass an instance of it.")
        if callable(g):
            try:
                inspect.signature(g).bind(None, n_in, n_out)
            except TypeError:
                pass
            else:
                g = g(key_of(seed_of(init_key)), n_in, n_out)
        if not is_module(g):
            raise TypeError(
                f"{name} must be an Equinox, Flax NNX or Flax Linen module, or a function "
                f"{name}(key, n_in, n_out) that returns one. Got {type(g).__name__}."
            )
    if isinstance(g, AdaptiveRegression):
        network, weights, frozen = g.split(dtype)
    elif isinstance(g, eqx.Module):
        network, weights, frozen = _split_equinox(g)
    else:
        from hvi._model import flax_networks

        if _is_flax(g, "nnx"):
            network, weights, frozen = flax_networks.split_nnx(g)
        else:
            network, weights, frozen = flax_networks.split_linen(g, init_key, (*lead, n_in), dtype)
    return SplitNetwork(network, jax.tree.map(lambda w: np.array(w, dtype), weights), frozen)
