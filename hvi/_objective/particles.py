"""The particles of a step: their chunks, weights and antithetic noise."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hvi._data.arrays import namespace
from hvi._devices.tuning import step_options
from hvi._jax.noise import Stream, global_normals, normals, substream, threefry
from hvi._objective.loss import ZETA_AXES, Objective, Zeta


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
        return np.arange(self.width, dtype=np.int32) + (
            chunk * self.width if self.n_chunk > 1 else 0
        )

    def weights(self, chunk: Any) -> Any:
        """What each particle of a chunk counts."""
        return (self._numbers(chunk) < self.count).astype(self.objective.model.dtype) / self.count

    @property
    def _halved(self) -> bool:
        """Whether each chunk holds whole pairs, so that half of its noise gives the rest."""
        whole = self.count == self.width or (self.count % self.width, self.width % 2) == (0, 0)
        return whole and self.objective.places.M.parts("particles") == 1

    @property
    def site_bytes(self) -> int:
        """The bytes of noise that a block holds for each step and site."""
        model = self.objective.model
        return (self.n_chunk == 1) * self.width * len(model.pars.M) * np.dtype(model.dtype).itemsize

    def _used(self, chunk: Any) -> Any:
        numbers = self._numbers(chunk)
        return namespace(numbers).minimum(numbers, self.count - 1)

    def _unsigned(self, words: Any, step: Any, chunk: Any, site: Any) -> Zeta:
        """The noise of the pairs that a chunk's particles belong to."""
        model, words = self.objective.model, substream(words, Stream.TRAINING, step)
        pairs = self._used(chunk)[:: 2 if self._halved else 1] // 2
        # Where each site has its own coupling, two pairs share their noise, with the globals'
        # turned round in the second. The site's noise then cancels in the coupling's gradient.
        fours = bool(model.site_effects and model.approx.coupling and model.pars.P)
        source = pairs // 2 if fours else pairs
        eps_P = global_normals(words, len(model.pars.P), source, model.dtype)
        if fours:
            eps_P = eps_P * (1 - 2 * (pairs % 2)).astype(model.dtype)[None]
        return Zeta(eps_P, normals(words, len(model.pars.M), source, site, model.dtype))

    def _signed(self, eps: Zeta, chunk: Any) -> Zeta:
        """Give particle 2k its pair's noise, and particle 2k + 1 minus that."""
        if self._halved:
            eps = Zeta(*(jnp.repeat(e, 2, axis=1)[:, : self.width] for e in eps))
        sign = (1 - 2 * (self._used(chunk) % 2)).astype(self.objective.model.dtype)
        return Zeta(eps.P * sign[None], eps.M * sign[None, :, None])

    def noise(self, words: Any, step: Any, chunk: Any, site: Any) -> Zeta:
        """A chunk's noise at some sites."""
        model = self.objective.model
        if self.objective.kind == "point":
            shapes = (len(model.pars.P), self.width), (len(model.pars.M), self.width, len(site))
            return Zeta(*(jnp.zeros(shape, model.dtype) for shape in shapes))
        return self._signed(self._unsigned(words, step, chunk, site), chunk)

    def dropout_words(self, words: Any, step: Any, site: Any) -> Any:
        """A key (2, site) for each site, or None where the network needs none."""
        if not self.objective.model.network.stochastic:
            return None
        return jnp.stack(threefry(substream(words, Stream.DROPOUT, step), 0, site))


@functools.lru_cache(maxsize=64)
def _compiled_noise(particles: Particles, small: bool) -> Any:
    place = particles.objective.places.M

    def noise(words: Any, first: Any, site: Any) -> Zeta:
        steps = first + jnp.arange(len(site), dtype=first.dtype)
        eps = jax.vmap(lambda step, site: particles.noise(words, step, 0, site))(steps, site)
        return place.pin(eps, ZETA_AXES)

    return jax.jit(noise, compiler_options=step_options(place, small))


def block_noise(particles: Particles, words: Any, first: Any, site: Any) -> Zeta:
    """The noise of a block's steps, from step `first` on. Made at once, it costs far less."""
    return _compiled_noise(particles, len(site) > 1)(words, first, site)
