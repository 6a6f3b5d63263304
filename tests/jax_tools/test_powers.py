"""The loss's quick powers against exact ones."""

import itertools

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend import core
from numpy.testing import assert_allclose
from support import internals


def quick(fn, *args):
    program = internals.with_quick_powers(jax.make_jaxpr(fn)(*args))
    assert " pow " not in str(program)
    return lambda *values: core.jaxpr_as_fun(program)(*values)[0]


def test_values_with_every_sign_and_zero():
    bases, exponents = [-3, -1, -0.5, 0, 1e-3, 1, 2.5, 900], [-3, -2, -0.4, 0, 0.7, 1, 2, 3]
    x, y = np.float32([*itertools.product(bases, exponents), (np.nan, 2)]).T
    with np.errstate(all="ignore"):
        assert_allclose(quick(jnp.power, x, y)(x, y), np.float64(x) ** y, rtol=3e-6)


def test_values_at_infinity_and_nan_are_jaxs():
    edges = [-np.inf, -3, -2, -1, -0.5, 0, 0.5, 1, 2, 3, np.inf, np.nan]
    x, y = np.float32(list(itertools.product(edges, edges))).T
    assert_allclose(quick(jnp.power, x, y)(x, y), jnp.power(x, y), rtol=3e-6)


@pytest.mark.parametrize(
    ("x", "y", "by_x", "by_y"),
    [
        (2.0, 0.0, 0.0, np.log(2)),
        (4.0, 1.5, 3.0, 8 * np.log(4)),
        (0.0, 1.0, 1.0, 0.0),
        (0.0, 2.5, 0.0, 0.0),
        (-2.0, 3.0, 12.0, -8 * np.log(2)),
    ],
)
def test_slopes(x, y, by_x, by_y):
    args = np.float32(x), np.float32(y)
    assert_allclose(jax.grad(quick(jnp.power, *args), (0, 1))(*args), [by_x, by_y], rtol=1e-6)


def in_a_loop(a, t):
    return jax.lax.scan(lambda pool, t: (0.5 * pool**0.8 + a**t,) * 2, a, t)[1].sum()


def beside_a_solver(a, t):
    term = diffrax.ODETerm(lambda _, y, rate: -rate * y)
    return diffrax.diffeqsolve(term, diffrax.Euler(), 0, 1, 0.25, t**a, a**0.3).ys.sum()


@pytest.mark.parametrize("fn", [in_a_loop, beside_a_solver])
def test_whole_models(fn):
    args = np.float32(1.7), np.float32([0.5, 1.0, 2.0])
    with jax.numpy_dtype_promotion("standard"):
        found, wanted = (jax.jit(jax.value_and_grad(f))(*args) for f in (quick(fn, *args), fn))
    assert_allclose(found, wanted, rtol=2e-6)


def test_float64_keeps_the_exact_power(x64):
    program = jax.make_jaxpr(jnp.power)(np.float64(2), np.float64(0.3))
    assert internals.with_quick_powers(program) is program
