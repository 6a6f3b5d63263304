"""Standard normal noise as a function of the key, the step, the particle and the site.

Each number is a hash of those four, so it does not depend on devices, hosts, batches or chunks.
"""

import enum
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import threefry2x32_p

_GLOBALS = np.full(1, 2**32 - 1, np.uint32)  # the site number under which the globals are drawn


class Stream(enum.IntEnum):
    """The independent uses of one key."""

    TRAINING = 0
    DROPOUT = 1
    FITTED_SITES = 2
    NEW_SITES = 3
    GLOBALS = 4
    NETWORK = 5
    OBSERVATIONS = 6
    SIMULATOR = 7


def threefry(words: Any, a: Any, b: Any) -> tuple[Any, Any]:
    """The two words of the Threefry hash of counters `a` and `b` under the key `words`."""
    parts = words[0], words[1], _word(a), _word(b)
    zeros = (parts[0] ^ parts[1] ^ parts[2] ^ parts[3]) & np.uint32(0)  # broadcasts under vmap too
    first, second = threefry2x32_p.bind(*(part + zeros for part in parts))
    return first, second


def _word(counter: Any) -> Any:
    return jnp.asarray(counter).astype(np.uint32)


def substream(words: Any, stream: Stream, step: Any = 0) -> Any:
    """The two words of the key for one use and step."""
    return jnp.stack(threefry(words, int(stream), step))


def substreams(words: Any, *streams: Stream) -> Any:
    """The keys of several uses, (use, 2). One hash for all compiles faster than one for each."""
    return jnp.stack(threefry(words, np.array(streams, np.uint32), 0), axis=1)


def normals(words: Any, n_par: int, particles: Any, sites: Any, dtype: str) -> Any:
    """Noise (par, particle, site) for the given particle and site numbers."""
    if n_par == 0:
        return jnp.zeros((0, len(particles), len(sites)), dtype)
    n_hash = (n_par + 1) // 2  # each gives two numbers
    slots = _word(particles)[None] * np.uint32(n_hash) + np.arange(n_hash, dtype=np.uint32)[:, None]
    bits = jnp.concatenate(threefry(words, slots[:, :, None], sites[None, None]))[:n_par]
    unused = np.uint32(9 if dtype == "float32" else 1)
    half = 2.0 ** (31 - int(unused))
    centred = ((bits >> unused).astype(np.int32).astype(dtype) - (half - 0.5)) * (1 / half)
    return math.sqrt(2) * jax.lax.erf_inv(centred)


def global_normals(words: Any, n_par: int, particles: Any, dtype: str) -> Any:
    """Noise (par, particle) that all sites share."""
    return normals(words, n_par, particles, _GLOBALS, dtype)[..., 0]
