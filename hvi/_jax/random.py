"""Keys, and standard normal noise as a function of the key, the step, the particle and the site.

Each number is a hash of those four, so it does not depend on devices, hosts, batches or chunks.
"""

from __future__ import annotations

import enum
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import threefry2x32_p
from jaxtyping import Float, Integer, UInt32

from hvi._types import Array, Count, Key, Seed

_NO_SITE = np.full(1, 2**32 - 1, np.uint32)  # the site number under which shared noise is drawn
_GOLDEN = np.uint32(0x9E3779B1)  # 2**32 over the golden ratio, which spreads counters evenly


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
    OWN_ERRORS = 8
    SHARED_ERRORS = 9


def seed_of(key: Key) -> UInt32[np.ndarray, "2"]:
    """The data of `key`. An int gives those of `jax.random.key(key)`."""
    if is_key(key):
        key = jax.random.key_data(key)  # type: ignore[arg-type]
    if type(key) is int:
        key = np.uint64(key % 2**64)
    if isinstance(key, np.ndarray | np.generic | jax.Array):
        data = np.asarray(key)
        if data.shape == () and data.dtype.kind in "iu":
            return np.array(divmod(int(data) % 2**64, 2**32), np.uint32)
        if data.shape in ((2,), (4,)) and data.dtype == np.uint32:
            return data.copy() if len(data) == 2 else np.random.SeedSequence(data).generate_state(2)
    raise TypeError(f"key must be an int seed or one JAX key, got {key!r}.")


def is_key(value: object) -> bool:
    return isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def key_of(seed: UInt32[Array, "... 2"]) -> jax.Array:
    return jax.random.wrap_key_data(seed, impl="threefry2x32")  # type: ignore[arg-type]


def member_seeds(key: Key, count: int) -> UInt32[np.ndarray, "member 2 2"]:
    """Two independent seeds for each member. A member's seeds do not depend on `count`."""
    children = np.random.SeedSequence(seed_of(key).tolist()).spawn(count)
    return np.array([child.generate_state(4).reshape(2, 2) for child in children])


def threefry(seed: Seed, a: Count, b: Count) -> tuple[jax.Array, jax.Array]:
    """Both halves of the Threefry hash of the counters `a` and `b`."""
    parts = seed[0], seed[1], _counter(a), _counter(b)
    zeros = (parts[0] ^ parts[1] ^ parts[2] ^ parts[3]) & np.uint32(0)  # broadcasts under vmap too
    first, second = threefry2x32_p.bind(*(part + zeros for part in parts))
    return first, second


def _counter(value: Count) -> jax.Array:
    return jnp.asarray(np.uint32(value) if isinstance(value, int) else value).astype(np.uint32)


def derive(seed: Seed, a: Count, b: Count = 0) -> UInt32[jax.Array, "2 ..."]:
    """An independent seed for each pair of counters, such as a `Stream` and a step."""
    return jnp.stack(threefry(seed, a, b))


def normals(
    seed: Seed,
    size: int,
    particles: Integer[Array, " particle"],
    sites: Integer[Array, " site"] | None,
    dtype: str,
) -> Float[jax.Array, "size particle *site"]:
    """Noise for these particle and site numbers. With `sites=None`, all sites share it."""
    if sites is None:
        return normals(seed, size, particles, _NO_SITE, dtype)[..., 0]
    if size == 0:
        return jnp.zeros((0, len(particles), len(sites)), dtype)
    n_hash = (size + 1) // 2  # each gives two numbers
    first = _counter(particles)[None] * np.uint32(n_hash)
    counters = first + np.arange(n_hash, dtype=np.uint32)[:, None]
    bits = jnp.concatenate(threefry(seed, counters[:, :, None], sites[None, None]))[:size]
    return _normal(bits, dtype)


def _mixed(bits: UInt32[Array, "..."]) -> UInt32[Array, "..."]:
    """A bijection in which each bit flips every other half of the time (Wellons's lowbias32)."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x7FEB352D)
    bits = (bits ^ (bits >> 15)) * np.uint32(0x846CA68B)
    return bits ^ (bits >> 16)


def seeds_at(seed: Seed, a: Count, b: Count) -> UInt32[jax.Array, "2 ..."]:
    """Like `derive`, by four rounds of a Feistel network of that bijection.

    On a CPU Threefry is a loop. That is slow inside a scan, and XLA in JAX 0.10 can abort on a
    program that has several small ones.
    """
    left, right = jnp.broadcast_arrays(_counter(a), _counter(b))
    for k in range(4):
        left, right = right, left ^ _mixed(right * _GOLDEN + seed[k % 2] + np.uint32(k))
    return jnp.stack([left, right])


def normals_at(
    seeds: UInt32[Array, "2 ..."], counter: Count, size: int, dtype: str, use: int
) -> Float[jax.Array, "size ..."]:
    """Noise of each seed, which is independent for each `counter` and each `use` of the seed."""
    first = _mixed(seeds[0] + _counter(counter) * _GOLDEN)
    numbers = (use << 28) + np.arange(size, dtype=np.uint32).reshape(-1, *[1] * first.ndim)
    return _normal(_mixed(first[None] ^ (seeds[1][None] + numbers * _GOLDEN)), dtype)


def _normal(bits: UInt32[Array, "..."], dtype: str) -> Float[jax.Array, "..."]:
    unused = np.uint32(9 if dtype == "float32" else 1)
    half = 2.0 ** (31 - int(unused))
    centred = ((bits >> unused).astype(np.int32).astype(dtype) - (half - 0.5)) * (1 / half)
    return math.sqrt(2) * jax.lax.erf_inv(centred)
