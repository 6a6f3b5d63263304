"""The built-in dense network."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from hvi._errors import require_choice
from hvi._jax.random import seed_of
from hvi._types import Array, Key

ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "identity": lambda x: x,
    "tanh": jnp.tanh,
    "logistic": jax.nn.sigmoid,
    "relu": jax.nn.relu,
    "softplus": jax.nn.softplus,
    "swish": jax.nn.silu,
    "gelu": jax.nn.gelu,
    "elu": jax.nn.elu,
    "leakyrelu": jax.nn.leaky_relu,
}


class MLP(eqx.Module):
    """A dense network that hvi can save, load and exchange with Julia without the user's code.

    Attributes:
        weights: One (out, in) matrix per layer.
        biases: One vector per layer, or None for a layer without.
        activations: One name per layer: identity, tanh, logistic, relu, softplus, swish, gelu
            (the tanh form), elu or leakyrelu.
    """

    weights: tuple[Any, ...] = eqx.field(converter=tuple)
    biases: tuple[Any, ...] = eqx.field(converter=tuple)
    activations: tuple[str, ...] = eqx.field(static=True, converter=tuple)

    def __check_init__(self) -> None:
        if not len(self.weights) == len(self.biases) == len(self.activations):
            raise ValueError("An MLP needs one weight matrix, bias and activation per layer.")
        for name in self.activations:
            require_choice("An activation", name, tuple(ACTIVATIONS))

    @staticmethod
    def create(key: Key, sizes: Sequence[int], hidden: str = "tanh", last: str = "identity") -> MLP:
        """A network whose outputs start near zero.

        Args:
            key: An int seed or a JAX key.
            sizes: The number of inputs, and then the size of each layer.
            hidden: The activation of all layers but the last.
            last: The activation of the last layer.

        Returns:
            The network, with float32 weights (out, in) and biases (out,).

        Examples:
            >>> import hvi
            >>> g = lambda key, n_in, n_out: hvi.MLP.create(key, [n_in, 64, n_out])
            >>> [w.shape for w in g(0, 5, 2).weights]
            [(64, 5), (2, 64)]
        """
        rng = np.random.default_rng(seed_of(key))
        weights = [
            rng.normal(size=(n_out, n_in)) / np.sqrt(max(n_in, 1))
            for n_in, n_out in itertools.pairwise(sizes)
        ]
        weights[-1] *= 0.1
        return MLP(
            tuple(w.astype(np.float32) for w in weights),
            tuple(np.zeros(n, np.float32) for n in sizes[1:]),
            (hidden,) * (len(weights) - 1) + (last,),
        )

    def __call__(self, x: Float[Array, " n_in *site"]) -> Float[Array, " n_out *site"]:
        """Map inputs (in,) to outputs (out,), or (in, site) to (out, site)."""
        for w, b, name in zip(self.weights, self.biases, self.activations, strict=True):
            x = jnp.matmul(w, x)
            if b is not None:
                x = x + (b if x.ndim == 1 else b[:, None])
            x = ACTIVATIONS[name](x)
        return x
