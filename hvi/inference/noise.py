"""Standard normal noise as a function of the key, the step, the particle and the site.

Each number is a hash of those four, so it does not depend on devices, hosts, batches or chunks.
"""

import enum
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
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
    """The Threefry-2x32 hash of counters `a` and `b` (Salmon et al. 2011).

    It equals JAX's own. That one is a loop on the CPU; written out, it fuses into one kernel.
    """
    keys = words[0], words[1], words[0] ^ words[1] ^ np.uint32(0x1BD11BDA)
    a, b = jnp.broadcast_arrays(_word(a) + keys[0], _word(b) + keys[1])
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            a = a + b
            b = a ^ ((b << np.uint32(bits)) | (b >> np.uint32(32 - bits)))
        a, b = a + keys[group % 3], b + (keys[(group + 1) % 3] + np.uint32(group))
    return a, b


def _word(counter: Any) -> Any:
    return jnp.asarray(counter).astype(np.uint32)


def substream(words: Any, stream: Stream, step: Any = 0) -> Any:
    """The two words of the key for one use and step."""
    return jnp.stack(threefry(words, int(stream), step))


def normals(words: Any, n_par: int, particles: Any, sites: Any, dtype: str) -> Any:
    """Noise (par, particle, site) for the given particle and site numbers."""
    if n_par == 0:
        return jnp.zeros((0, len(particles), len(sites)), dtype)
    slots = _word(particles) * np.uint32(n_par) + np.arange(n_par, dtype=np.uint32)[:, None]
    bits = threefry(words, slots[:, :, None], sites)[0]
    unused = np.uint32(9 if dtype == "float32" else 1)
    half = 2.0 ** (31 - int(unused))
    centred = ((bits >> unused).astype(np.int32).astype(dtype) - (half - 0.5)) * (1 / half)
    return math.sqrt(2) * jax.lax.erf_inv(centred)


def global_normals(words: Any, n_par: int, particles: Any, dtype: str) -> Any:
    """Noise (par, particle) that all sites share."""
    return normals(words, n_par, particles, _GLOBALS, dtype)[..., 0]
