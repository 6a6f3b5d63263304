"""The particles of a step: their chunks, weights and antithetic noise."""

from __future__ import annotations

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jaxtyping import Int, UInt32

from hvi._guide.latents import Latent
from hvi._jax.arrays import namespace
from hvi._jax.random import Stream, derive, normals
from hvi._objective.loss import Objective, ParticleWeights
from hvi._types import Array, Arrays, Count, Seed


@dataclass(frozen=True)
class Particles:
    """`count` particles in chunks of `width`. Padding repeats the last one, and counts zero."""

    objective: Objective
    count: int
    width: int

    @staticmethod
    def of(objective: Objective, count: int, chunk: int | None = None) -> Particles:
        count = count if objective.draws else 1
        width = objective.places.padded(min(chunk or count, count), "particles")
        return Particles(objective, count, width)

    @property
    def n_chunk(self) -> int:
        return -(-self.count // self.width)

    def _numbers(self, chunk: Count) -> Int[Array, " particle"]:
        first = chunk * self.width if self.n_chunk > 1 else 0
        return np.arange(self.width, dtype=np.int32) + first

    def weights(self, chunk: Count) -> ParticleWeights:
        """What each particle of a chunk counts."""
        return (self._numbers(chunk) < self.count).astype(self.objective.model.dtype) / self.count

    @property
    def site_bytes(self) -> int:
        """The bytes of a step's noise at one site, where that is made ahead; else 0."""
        n_noise = sum(latent.n_noise for latent in self.objective.guide.latents if latent.plate)
        unit = np.dtype(self.objective.model.dtype).itemsize
        return (self.n_chunk == 1) * self.width * n_noise * unit

    def noise(self, seed: Seed, step: Count, chunk: Count, sites: Int[Array, " site"]) -> Arrays:
        """A chunk's noise by latent. Particle 2k + 1 gets minus that of particle 2k."""
        guide, dtype = self.objective.guide, self.objective.model.dtype
        numbers = self._numbers(chunk)
        numbers = namespace(numbers).minimum(numbers, self.count - 1)
        whole = self.count == self.width or (self.count % self.width, self.width % 2) == (0, 0)
        halved = whole and self.objective.places.M.parts("particles") == 1  # half gives the rest
        pairs = numbers[:: 2 if halved else 1] // 2

        def of(latent: Latent) -> Array:
            own = derive(seed, Stream.TRAINING + latent.channel, step)
            at = sites if latent.plate else None
            eps = normals(own, latent.n_noise, pairs, at, dtype)
            eps = jnp.repeat(eps, 2, axis=1)[:, : self.width] if halved else eps
            sign = (1 - 2 * (numbers % 2)).astype(dtype)
            return eps * sign.reshape(1, -1, *[1] * (eps.ndim - 2))

        drawn = {latent.name: of(latent) for latent in guide.latents if latent.n_noise}
        return guide.noise(self.width, len(sites), drawn)

    def dropout(
        self, seed: Seed, step: Count, sites: Int[Array, " site"]
    ) -> UInt32[Array, "2 site"] | None:
        """A seed for each site, or None where the network needs none."""
        if not self.objective.model.network.stochastic:
            return None
        return derive(derive(seed, Stream.DROPOUT, step), 0, sites)
