"""A function of one site gives the same at trailing axes as under `jax.vmap`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import internals
from support.toys import assert_close

TABLE = np.float32([0.5, 1.5, 4.0, 2.0])


def plain(a, c, t, grid):
    """`a` varies by particle and site, `c` by particle, `t` by site and `grid` by neither."""
    return {
        "arithmetic": a * jnp.exp(-c * t) / (1 + t**2) + 2.0**a + jnp.abs(a) ** c,
        "choice": jnp.where(t > 1, a, jnp.maximum(c, t)) + jnp.clip(a, 0.7, 1.2),
        "outer": (t[:, None] * grid * a).sum(axis=0) + grid.T[0].max() * c,
        "joined": jnp.concatenate([t[::-1], jnp.stack([a, c, 1.0]), TABLE]),
        "shifted": jnp.cumsum(jnp.diff(t * a, prepend=c)) + jnp.roll(t, 1) * jnp.arange(4.0),
        "parts": jnp.split(t * c, 2)[1] + jnp.pad(t[1:2], (1, 0), constant_values=a),
        "looked up": jnp.asarray(TABLE)[(2 * a).astype("i4")] * c + (a * t)[jnp.array([2, 0])],
        "reshaped": (a * grid).reshape(3, 4).mean(axis=1) * jnp.any(t > a),
        "constant": jnp.ones(2),
        "given": c,
    }


def with_a_loop(a, c, t, grid):
    return jax.lax.scan(lambda pool, rain: (c * pool + a * rain,) * 2, grid[0, 0], t)[1]


@pytest.mark.parametrize("fn", [plain, with_a_loop])
@pytest.mark.parametrize("shape", [(4, 4), (1, 3)])
def test_values_and_gradients(fn, shape):
    rng = np.random.default_rng(0)
    shapes = shape, (shape[0], 1), (4, 1, shape[1]), (4, 3, 1, 1)
    args = [rng.uniform(0.2, 1.8, s).astype("f4") for s in shapes]

    def by_vmap(*args):
        full = (jnp.broadcast_to(a, a.shape[:-2] + shape) for a in args)
        return jax.vmap(jax.vmap(fn, -1, -1), -1, -1)(*full)

    def with_gradient(mapped):
        found, pull_back = jax.vjp(mapped, *args)
        return found, pull_back(found)

    trailing = jax.jit(lambda: with_gradient(lambda *a: internals.map_trailing(fn, shape, *a)))()
    assert_close(trailing, jax.jit(lambda: with_gradient(by_vmap))())
