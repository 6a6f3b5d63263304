"""From the network's outputs to site parameters on the unconstrained scale."""

from __future__ import annotations

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logit, ndtri
from jaxtyping import Float
from scipy import special

from hvi._errors import require_choice
from hvi._model.parameters import Layout
from hvi._model.priors import Z95
from hvi._types import Array

KINDS = ("prior", "normal", "range", "none")


@dataclass(frozen=True)
class Scaling:
    """`zeta = loc + scale * h(output)`: h is the normal quantile for "normal", else identity."""

    kind: str
    loc: tuple[float, ...]
    scale: tuple[float, ...]

    @property
    def needs_unit_outputs(self) -> bool:
        return self.kind in ("normal", "range")

    def __call__(self, outputs: Float[Array, "out site"]) -> tuple[list[Array], list[Array]]:
        """Split outputs into the site means and any real-valued extra outputs."""
        means, extra = list(outputs[: len(self.loc)]), list(outputs[len(self.loc) :])
        if self.kind == "normal":
            means = [ndtri(_inside_unit(u)) for u in means]
        if self.needs_unit_outputs:
            extra = [logit(_inside_unit(u)) for u in extra]
        return [a + b * h for a, b, h in zip(self.loc, self.scale, means, strict=True)], extra

    def raw_start(self, zeta: np.ndarray) -> np.ndarray:
        """The outputs, before any last logistic, that come nearest to `zeta`."""
        h = (zeta - np.array(self.loc)) / np.array(self.scale)
        if not self.needs_unit_outputs:
            return h
        return special.logit(np.clip(special.ndtr(h) if self.kind == "normal" else h, 0.05, 0.95))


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
