"""The default optimiser of site effects: natural-gradient steps on each site's Gaussian.

A site moves only once an epoch, and a process model's parameters are often strongly correlated.
Adam then needs thousands of epochs to creep along the ridge, and leaves Omega and the intervals
too narrow. These steps are measured in the site's own covariance, S = L L', which makes their
speed the same for any correlation. With the loss's gradients written as d:

    m -= rate S dm          B -= rate S dB inv(S_P)          L <- L T, log T ~ -rate L' dL

Arrays have sites last.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from hvi._guide.families import Gaussian, Normal, correlated_pairs
from hvi._guide.state import step_unit
from hvi._guide.training import Push
from hvi._jax.coordinates import are_few, joined, product
from hvi._jax.packing import Packing
from hvi._model.parameters import Blocks, Parameters
from hvi._types import Array, Arrays

_MOMENTUM = 0.7  # Omega, the network and the globals all wait for the sites to follow
_MOST_SHIFT, _MOST_STRETCH = 0.05, 0.15  # far from the optimum a step is cut to these


def _times(a: Float[Array, "i k site"], b: Float[Array, "k j site"]) -> Float[Array, "i j site"]:
    """Each site's matrix product. That of small ones is in a form that fuses."""
    return jnp.sum(a[:, :, None] * b[None], axis=1) if are_few(a) else product(a, b)


def _within(step: Array, limit: Array, axes: int | tuple[int, ...]) -> Array:
    """`step`, shortened so that no entry passes `limit`, with its direction along `axes` kept."""
    return step / jnp.maximum(jnp.max(jnp.abs(step) / limit, axes, keepdims=True), 1)


def _values_of(L: Float[Array, "par par site"], blocks: Blocks) -> Arrays:
    if not (pairs := correlated_pairs(blocks)):
        rho = L[0, :0]
    elif are_few(L):
        rho = jnp.stack([L[j, i] / L[j, j] for j, i in pairs])
    else:
        diagonal = jnp.sum(L * np.eye(len(L), dtype=L.dtype)[:, :, None], axis=1, keepdims=True)
        below = jnp.divide(L, diagonal).at[tuple(np.transpose(pairs))]
        rho = below.get(unique_indices=True, mode="promise_in_bounds")
    return {"log_var": jnp.log(jnp.sum(L * L, axis=1)), "rho": rho}


class _State(NamedTuple):
    """A site's last moves of its mean and of L, and mu_P then. `seen` is 0 before the first."""

    shift: Float[Array, "par site"]
    stretch: Float[Array, "par par site"]
    mu_P: Float[Array, "par_P site"]
    seen: Float[Array, " site"]


@dataclass(frozen=True)
class NaturalGradient:
    """Steps packed rows.

    Attributes:
        rate: The share of a Newton step that a mean takes.
    """

    packing: Packing
    pars: Parameters
    rate: float = 0.3
    digest: str = "natural gradient"

    def init(self, packed: list[Array]) -> _State:
        """One site's state."""
        n_M, dtype = len(self.pars.M), packed[0].dtype
        return _State(*(jnp.zeros(s, dtype) for s in (n_M, (n_M, n_M), len(self.pars.P), ())))

    def current(self, packed: list[Array], state: _State, q: Arrays) -> list[Array]:
        """A batch's values, with the means moved along B as far as the globals have moved since.

        Sites that stayed behind would pull the globals back.
        """
        own = self.packing.unpack(packed)
        if "coupling" not in own or not self.pars.P:
            return packed
        moved = (q["mu_P"][:, None] - state.mu_P) * state.seen[None]
        own["mean"] = own["mean"] + jnp.sum(own["coupling"] * moved[None], axis=1)
        return self.packing.pack(own)

    def update(self, packed: list[Array], state: _State, push: Push) -> tuple[list[Array], _State]:
        gradient, factor, units, q = push
        own, slope, unit_of = map(self.packing.unpack, (packed, gradient, [units[0][:, None]]))
        blocks, n_M, n_P = self.pars.M.blocks, len(self.pars.M), len(self.pars.P)
        eye = jnp.eye(n_M, dtype=factor.dtype)[:, :, None]
        L = Gaussian()(self.pars.M, own).rows()
        room = jnp.sqrt(factor) + jnp.finfo(factor.dtype).eps

        def shift(name: str, columns: Array, rate: float) -> Array:
            unit = step_unit(own[name], unit_of[name]).reshape(columns.shape)
            step = -rate * factor * _times(L, _times(L.swapaxes(0, 1), columns))
            return _within(step, _MOST_SHIFT * room * unit, 0)

        # The rates fall with the size, because a few draws overstate the curvature along
        # themselves, and because blocks that each correct the same error overshoot together.
        rate = min(self.rate, 1.5 / len(blocks))
        velocity = _MOMENTUM * state.shift + shift("mean", slope["mean"][:, None], rate)[:, 0]
        new = {"mean": own["mean"] + velocity}
        if "coupling" in own:
            new["coupling"] = own["coupling"]
            if n_P:
                normal = Normal(q["log_var_P"], q["rho_P"], self.pars.P.blocks)
                columns = normal.score(normal.whiten(slope["coupling"].swapaxes(0, 1)))
                rate = 1 / (3 + n_P + len(blocks))
                new["coupling"] += shift("coupling", joined(columns).swapaxes(0, 1), rate)

        pull_back = jax.vjp(lambda L: _values_of(L, blocks), L)[1]
        (by_L,) = pull_back({name: slope[name] for name in ("log_var", "rho")})
        share = 0.5 * np.eye(n_M, dtype=L.dtype)  # the curvature along the diagonal is 2
        for entry in correlated_pairs(blocks):
            share[entry] = 1
        rate = 1 / (3 + max(map(len, blocks)))
        step = -rate * factor * share[:, :, None] * _times(L.swapaxes(0, 1), by_L)
        step = _MOMENTUM * state.stretch + _within(step, _MOST_STRETCH * room, (0, 1))
        new |= _values_of(_times(L, eye * jnp.exp(step) + (1 - eye) * step), blocks)
        mu_P = jnp.broadcast_to(q["mu_P"][:, None], state.mu_P.shape)
        return self.packing.pack(new), _State(velocity, step, mu_P, jnp.ones_like(state.seen))
