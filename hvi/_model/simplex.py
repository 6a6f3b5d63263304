"""NumPyro's stick breaking, in logarithms.

NumPyro takes what is left of the stick as `1 - share`, which in float32 is 0 or at least 6e-8. A
Dirichlet with concentrations well under 1 has much of its mass below that.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from numpyro.distributions import transforms as nt

from hvi._types import Array


def _offsets(like: Float[Array, "... free"]) -> Float[np.ndarray, "... free"]:
    """They make the pieces equal at zeta = 0."""
    return np.broadcast_to(np.log(np.arange(like.shape[-1], 0, -1), dtype=like.dtype), like.shape)


def _log_pieces(zeta: Float[Array, "... free"]) -> Float[Array, "... entry"]:
    logits, none = zeta - _offsets(zeta), jnp.zeros_like(zeta[..., :1])
    left = jnp.concatenate([none, jnp.cumsum(jax.nn.log_sigmoid(-logits), axis=-1)], axis=-1)
    return left + jnp.concatenate([jax.nn.log_sigmoid(logits), none], axis=-1)


class Simplex(nt.StickBreakingTransform):
    """Each piece takes a share of the stick that is left. No piece is rounded to 0."""

    def __call__(self, x: Float[Array, "... free"]) -> Float[Array, "... entry"]:
        return jnp.exp(jnp.maximum(_log_pieces(x), float(np.log(np.finfo(x.dtype).tiny)) + 1))

    def _inverse(self, y: Float[Array, "... entry"]) -> Float[Array, "... free"]:
        rest = jnp.cumsum(y[..., :0:-1], axis=-1)[..., ::-1]
        return jnp.log(y[..., :-1]) - jnp.log(rest) + _offsets(rest)

    def log_abs_det_jacobian(
        self,
        x: Float[Array, "... free"],
        y: Float[Array, "... entry"],
        intermediates: object = None,
    ) -> Float[Array, "..."]:
        return jnp.sum(_log_pieces(x), axis=-1)
