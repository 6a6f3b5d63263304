"""The network: the built-in one, the interface over users' own, and the scaling of its outputs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, Protocol, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logit, ndtri
from jaxtyping import Float
from scipy import special

from hvi._errors import require_choice
from hvi._jax.coordinates import apart, each
from hvi._jax.products import matmul
from hvi._jax.random import key_of, seed_of
from hvi._jax.static import Static
from hvi._model.parameters import Layout
from hvi._model.priors import Z95
from hvi._types import Array, Coordinates, Key, PyTree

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
KINDS = ("prior", "normal", "range", "none")
Inputs: TypeAlias = Float[Array, "n_in site"]
Keys: TypeAlias = jax.Array | None  # one for each site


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
            x = matmul(w, x)
            if b is not None:
                x = x + (b if x.ndim == 1 else b[:, None])
            x = ACTIVATIONS[name](x)
        return x


@dataclass(frozen=True)
class Scaling:
    """`zeta = loc + scale * h(output)`: h is the normal quantile for "normal", else identity.

    Attributes:
        linear: The outputs that skip that quantile, as they can in a fit from HVI.jl.
    """

    kind: str
    loc: tuple[float, ...]
    scale: tuple[float, ...]
    linear: tuple[int, ...] = ()

    @property
    def _is_linear(self) -> list[float]:
        return [float(k in self.linear) for k in range(len(self.loc))]

    @property
    def needs_unit_outputs(self) -> bool:
        return self.kind in ("normal", "range")

    def __call__(self, outputs: Float[Array, "out site"]) -> tuple[Coordinates, Coordinates]:
        """Split outputs into the site means and any real-valued extra outputs."""
        means, extra = apart(outputs[: len(self.loc)]), apart(outputs[len(self.loc) :])
        if self.kind == "normal":
            raw, means = means, each(lambda u: ndtri(_inside_unit(u)), means)
            if self.linear:
                means = each(
                    lambda u, z, c: jnp.where(c, u, z), raw, means, numbers=[self._is_linear]
                )
        if self.needs_unit_outputs:
            extra = each(lambda u: logit(_inside_unit(u)), extra)
        return each(lambda h, a, b: a + b * h, means, numbers=(self.loc, self.scale)), extra

    def raw_start(self, zeta: np.ndarray) -> np.ndarray:
        """The outputs, before any last logistic, that come nearest to `zeta`."""
        h = (zeta - np.array(self.loc)) / np.array(self.scale)
        if not self.needs_unit_outputs:
            return h
        if self.kind == "normal":
            h = np.where(self._is_linear, h, special.ndtr(h))
        return special.logit(np.clip(h, 0.05, 0.95))


def scaling_of(record: Mapping[str, Any]) -> Scaling:
    """The scaling whose fields a file holds."""
    return Scaling(record["kind"], *(tuple(record.get(k, ())) for k in ("loc", "scale", "linear")))


def _inside_unit(u: Array) -> Array:
    """A logistic rounds to 0 or 1 for large inputs, where its quantile would be infinite."""
    info = jnp.finfo(u.dtype)
    return jnp.clip(u, float(info.eps) ** 2, 1 - float(info.eps))


def build_scaling(kind: str, layout: Layout) -> Scaling:
    """The scaling of that kind through the priors' 5% and 95% quantiles."""
    require_choice("scaling", kind, KINDS)
    loc, scale = layout.loc, layout.scale
    if kind == "range":
        loc, scale = loc - Z95 * scale, 2 * Z95 * scale
    elif kind == "none":
        loc, scale = np.zeros_like(loc), np.ones_like(scale)
    return Scaling(kind, tuple(loc.tolist()), tuple(scale.tolist()))


class Network(Protocol):
    """The structure of a network, apart from its arrays. It can be hashed.

    `weights` are trained; `frozen` holds its other arrays.
    """

    @property
    def stochastic(self) -> bool:
        """Whether training needs a key for each site."""

    def apply(self, weights: PyTree, frozen: PyTree, x: Inputs, keys: Keys) -> Array:
        """Map (in, site) to (out, site). `keys` is None in prediction, which turns dropout off."""

    def module(self, weights: PyTree, frozen: PyTree) -> Any:
        """The user's module with these weights."""

    def penalised(self, weights: PyTree, frozen: PyTree) -> Any:
        """What `weight_penalty` is given."""

    def fan_in(self, shape: tuple[int, ...]) -> int:
        """The number of inputs to each unit of a weight array; 1 for a bias."""


class SplitNetwork(NamedTuple):
    network: Network
    weights: PyTree
    frozen: PyTree


class Predicted(NamedTuple):
    """The network's scaled outputs: an array (site,) for each coordinate, and any extra ones."""

    mean: Coordinates
    extra: Coordinates


@dataclass(frozen=True)
class Regression:
    """The map from a site's covariates, and the globals in `pbm_covars`, to its coordinates."""

    network: Network
    scaling: Scaling
    pbm_covars: tuple[int, ...]
    dtype: str

    def __call__(
        self,
        weights: PyTree,
        frozen: PyTree,
        xM: Float[Array, "covariate site"],
        zeta_P: Float[Array, " par_P"],
        keys: Keys = None,
    ) -> Predicted:
        if self.pbm_covars:
            extra = [jnp.broadcast_to(zeta_P[k], (1, xM.shape[1])) for k in self.pbm_covars]
            xM = jnp.concatenate([xM, *extra])
        outputs = self.network.apply(weights, frozen, xM, keys)
        return Predicted(*self.scaling(outputs.reshape(-1, xM.shape[1]).astype(self.dtype)))


def refuse_batch_norm(what: str) -> NoReturn:
    raise ValueError(
        f"g keeps running state ({what}), as batch norm does. That is not supported, because a "
        "site's parameters would depend on the other sites in its batch. Use layer norm instead."
    )


def over_sites(one_site: Callable[..., Array], x: Inputs, keys: Keys) -> Array:
    """Apply `one_site(x, key)` to each column of `x`."""
    return jax.vmap(one_site, in_axes=(1, None if keys is None else 0), out_axes=-1)(x, keys)


@dataclass(frozen=True)
class EquinoxNetwork:
    static: Static[PyTree]
    takes_key: bool
    stochastic: bool

    def module(self, weights: PyTree, frozen: PyTree) -> Any:
        return eqx.combine(weights, frozen, self.static.value)

    def penalised(self, weights: PyTree, frozen: PyTree) -> Any:
        return self.module(weights, frozen)

    def apply(self, weights: PyTree, frozen: PyTree, x: Inputs, keys: Keys) -> Array:
        g = self.module(weights, frozen)
        if type(g) is MLP:
            return g(x)
        g = eqx.nn.inference_mode(g, keys is None)
        if not self.takes_key:
            return over_sites(lambda row, _: g(row), x, None)
        fixed = key_of(np.zeros(2, np.uint32))
        return over_sites(lambda row, key: g(row, key=fixed if key is None else key), x, keys)

    def fan_in(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape[1:])
