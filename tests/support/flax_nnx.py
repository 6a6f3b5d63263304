"""Flax NNX, or None. It uses private parts of JAX, and so may not import with the newest."""

import pytest

try:
    from flax import nnx
except ImportError:
    nnx = None

Module = nnx.Module if nnx else object


def needing_nnx(*values):
    reason = "flax.nnx does not import with this JAX"
    return pytest.param(*values, marks=pytest.mark.skipif(nnx is None, reason=reason))
