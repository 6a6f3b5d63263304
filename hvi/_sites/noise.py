"""Noise that is a function of a key and a site's identity, and the same in NumPy and in JAX.

So neither chunks, nor devices, nor the order of the sites change what a site draws. A hash picks
one of many quantiles, which is far quicker than a logarithm and a cosine in float64.
"""

from __future__ import annotations

import functools
from typing import Any, TypeAlias

import numpy as np
from jaxtyping import Float, UInt32
from scipy import special

from hvi._jax.arrays import namespace
from hvi._sites.stacks import dot
from hvi._sites.work import Points

Keys: TypeAlias = UInt32[Any, " site"]
_N_NORMAL = 1 << 14  # quantiles of the normal, which reach to 4 sds
_N_OFFSET = 1 << 8  # quantiles within one stratum of the radius
_GOLDEN = np.uint32(0x9E3779B9)  # an odd stride, which spreads counters over all 32 bits


def _mixed(bits: Any) -> Any:
    """MurmurHash3's finaliser: each bit of the input flips each of the output half of the time."""
    bits = (bits ^ (bits >> np.uint32(16))) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> np.uint32(13))) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> np.uint32(16))


def new_key(rng: np.random.Generator) -> UInt32[np.ndarray, "2"]:
    """One for `site_keys`."""
    return rng.integers(2**32, size=2, dtype=np.uint32)


def site_keys(
    key: UInt32[np.ndarray, "2"], identities: UInt32[np.ndarray, " site"], repeats: Any = 0
) -> Keys:
    """A key for each site. A site that stands several times has other `repeats` each time."""
    return _mixed(_mixed(_mixed(identities ^ key[0]) + key[1]) + repeats)


def _integers(keys: Keys, first: int, count: int, below: int) -> Any:
    """Those of the counters from `first` on, (count, site)."""
    counters = _mixed(np.arange(first + 1, first + count + 1, dtype=np.uint32) * _GOLDEN)
    return (_mixed(keys[None] ^ counters[:, None]) % np.uint32(below)).astype(np.int32)


def _midpoints(count: int) -> Float[np.ndarray, " quantile"]:
    return (np.arange(count) + 0.5) / count


@functools.cache
def _normal_quantiles() -> Float[np.ndarray, " quantile"]:
    return special.ndtri(_midpoints(_N_NORMAL))


@functools.cache
def _radius_quantiles(size: int, count: int) -> Float[np.ndarray, " quantile"]:
    """Of the length of a standard normal vector."""
    return np.sqrt(special.chdtri(size, 1 - _midpoints(count)))


def normals(keys: Keys, size: int, count: int) -> Points:
    """Independent standard normal vectors."""
    picks = _integers(keys, 0, size * count, _N_NORMAL)
    return namespace(keys).asarray(_normal_quantiles())[picks].reshape(size, count, len(keys))


def balanced_normals(keys: Keys, size: int, count: int) -> Points:
    """An even `count` of standard normal vectors, whose moments have little error.

    They come in opposite pairs, any `size` pairs in a row are orthogonal, and each pair has its
    own stratum of the lengths.
    """
    xp = namespace(keys)
    n_pair = count // 2
    in_frame = min(size, n_pair)
    n_frame = -(-n_pair // in_frame)
    raw = normals(keys, size, n_frame * in_frame).reshape(size, n_frame, in_frame, len(keys))
    directions: list[Points] = []
    for k in range(in_frame):
        vector = raw[:, :, k]
        if directions:
            earlier = xp.stack(directions, axis=1)
            vector = vector - (earlier * dot(earlier, vector[:, None])[None]).sum(axis=1)
        directions.append(vector / xp.sqrt(dot(vector, vector) + np.finfo(float).tiny)[None])
    # Neighbouring strata go to different frames, so that each frame has all lengths.
    units = xp.stack(directions, axis=2).reshape(size, -1, len(keys))[:, :n_pair]
    strata = np.argsort(np.argsort(np.arange(n_pair) % in_frame, kind="stable")).astype(np.int32)
    offsets = _integers(keys, size * n_frame * in_frame, n_pair, _N_OFFSET)
    quantiles = xp.asarray(_radius_quantiles(size, n_pair * _N_OFFSET))
    half = units * quantiles[_N_OFFSET * strata[:, None] + offsets][None]
    return xp.concatenate([half, -half], axis=1)
