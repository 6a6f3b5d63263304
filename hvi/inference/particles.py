"""The particles of a step: their chunks, weights and antithetic noise."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hvi.inference.noise import Stream, global_normals, normals, substream, threefry
from hvi.inference.objective import ZETA_AXES, Objective, Zeta


@dataclass(frozen=True)
class Particles:
    """`count` particles in chunks of `width`. Padding repeats the last one, and counts zero."""

    objective: Objective
    count: int
    width: int

    @staticmethod
    def of(objective: Objective, count: int, chunk: int | None = None) -> "Particles":
        width = objective.places.padded(min(chunk or count, count), "particles")
        return Particles(objective, count, width)

    @property
    def n_chunk(self) -> int:
        return -(-self.count // self.width)

    def _numbers(self, chunk: Any) -> Any:
        return np.arange(self.width, dtype=np.int32) + (chunk * self.width if self.n_chunk > 1 else 0)

    def weights(self, chunk: Any) -> Any:
        """What each particle of a chunk counts."""
        return (self._numbers(chunk) < self.count).astype(self.objective.model.dtype) / self.count

    def noise(self, words: Any, step: Any, chunk: Any, site: Any) -> Zeta:
        """A chunk's noise at some sites. Particle 2k + 1 has minus the noise of particle 2k."""
        model, place = self.objective.model, self.objective.places.M
        n_P, n_M = len(model.pars.P), len(model.pars.M)
        if self.objective.kind == "point":
            shapes = (n_P, self.width), (n_M, self.width, len(site))
            return Zeta(*(jnp.zeros(shape, model.dtype) for shape in shapes))
        words = substream(words, Stream.TRAINING, step)
        numbers = self._numbers(chunk)
        numbers = numbers if self.count % self.width == 0 else jnp.minimum(numbers, self.count - 1)
        sign = (1 - 2 * (numbers % 2)).astype(model.dtype)
        whole_pairs = self.count == self.width or (self.count % self.width, self.width % 2) == (0, 0)
        halved = whole_pairs and place.parts("particles") == 1
        pairs = numbers[:: 2 if halved else 1] // 2
        eps = Zeta(
            global_normals(words, n_P, pairs, model.dtype),
            normals(words, n_M, pairs, site, model.dtype),
        )
        eps = jax.lax.optimization_barrier(place.pin(eps, ZETA_AXES))
        if halved:
            eps = Zeta(*(jnp.repeat(e, 2, axis=1)[:, : self.width] for e in eps))
        return Zeta(eps.P * sign[None], eps.M * sign[None, :, None])

    def dropout_words(self, words: Any, step: Any, site: Any) -> Any:
        """A key (2, site) for each site, or None where the network needs none."""
        if not self.objective.model.network.stochastic:
            return None
        return jnp.stack(threefry(substream(words, Stream.DROPOUT, step), 0, site))
