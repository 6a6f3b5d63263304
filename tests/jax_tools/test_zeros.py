"""Gradients with strong zeros, inside hand-written rules and ODE solvers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from hvi._jax.zeros import with_strong_zeros

HILL = 0.7


def slope(fn, at):
    return jax.jit(jax.grad(with_strong_zeros(lambda varied, rest: fn(varied))))(at, None)


def with_rule(fn, pull_back):
    """`fn`, whose gradient is `pull_back(k, bar)`."""
    own = jax.custom_vjp(fn)
    own.defvjp(lambda k: (fn(k), k), lambda k, bar: (pull_back(k, bar),))
    return own


def roots(k):
    return jnp.sqrt(k * jnp.arange(2.0)).sum()


ROOTS_INSIDE = {
    "jit": jax.jit(roots),
    "checkpoint": jax.checkpoint(roots),
    "cond": lambda k: jax.lax.cond(k > 0, roots, jnp.sin, k),
    "scan": lambda k: jax.lax.scan(lambda y, t: (y + jnp.sqrt(k * t), y), 0.0, jnp.arange(2.0))[0],
    "product": lambda k: jnp.sqrt(jnp.array([[1.0], [jnp.nan]]) @ k[None])[0],
    "convolution": lambda k: jnp.sqrt(jnp.convolve(jnp.array([1.0, jnp.nan]), k[None]))[0],
}


@pytest.mark.parametrize("name", ROOTS_INSIDE)
def test_what_jax_differentiates_itself(name):
    assert slope(ROOTS_INSIDE[name], 4.0) == 0.25


def test_a_while_loop_in_a_hand_written_rule():
    def pull_back(k, bar):
        def trip(carry):
            t, total = carry
            return t + 1, total + jax.vjp(lambda k: jnp.sqrt(k * t), k)[1](bar)[0]

        return jax.lax.while_loop(lambda carry: carry[0] < 2, trip, (0.0, 0.0))[1]

    fn = with_rule(roots, pull_back)
    assert np.isnan(jax.grad(fn)(4.0))
    assert slope(fn, 4.0) == 0.25


@pytest.mark.parametrize("kind", ["jvp", "vjp"])
def test_a_function_with_its_own_rule_inside_a_rule(kind):
    if kind == "jvp":
        times = jax.custom_jvp(lambda a, b: a * b)
        times.defjvp(lambda at, dot: (at[0] * at[1], at[0] * dot[1] + dot[0] * at[1]))
    else:
        times = jax.custom_vjp(lambda a, b: a * b)
        times.defvjp(lambda a, b: (a * b, (a, b)), lambda at, bar: (bar * at[1], bar * at[0]))
    root = with_rule(jnp.sqrt, lambda k, bar: times(bar, 0.5 / jnp.sqrt(k)))
    found = slope(lambda k: root(k)[1], jnp.array([0.0, 4.0]))
    assert_allclose(found, [0, 0.25])


def test_forward_work_that_a_rule_repeats_is_left_alone():
    """A solver that rejected a step for a NaN must reject it again."""

    def pull_back(k, bar):
        def trip(carry):
            count, state, bar = carry
            state, bar = jax.jit(lambda state, bar: (state + 0, bar + 0))(state, bar)
            return count + 1, state, jnp.where(jnp.isnan(state / state), bar, 2 * bar)

        return jax.lax.while_loop(lambda carry: carry[0] < 2, trip, (0, k, bar))[2]

    assert slope(with_rule(lambda k: k, pull_back), 0.0) == 1


def test_an_infinite_slope_spoils_only_what_it_reaches():
    weights = jnp.array([[0.0, 1.0], [2.0, 0.0]])
    found = slope(lambda k: jnp.sqrt(weights @ k).sum(), jnp.array([2.0, 0.0]))
    assert found[0] == 0.5
    assert not np.isfinite(found[1])


def test_a_written_zero():
    assert slope(lambda k: jnp.sqrt(0.0 * k) + k, 3.0) == 1


def test_a_hill_term_at_time_zero_in_diffrax():
    diffrax = pytest.importorskip("diffrax")
    dt = 0.25

    def end(ec50):
        term = diffrax.ODETerm(lambda t, y, _: (t / ec50) ** HILL - y)
        return diffrax.diffeqsolve(term, diffrax.Euler(), 0, 1, dt, 0.5, max_steps=8).ys[0]

    ec50 = np.array([0.8, 1.5], np.float32)
    steps = np.arange(4)
    added = np.sum(dt * (dt * steps) ** HILL * (1 - dt) ** steps[::-1])
    found = slope(lambda ec50: jax.vmap(end)(ec50).sum(), ec50)
    assert_allclose(found, -HILL * added * ec50 ** (-HILL - 1), rtol=1e-5)


@pytest.mark.parametrize("name", ["Bosh3", pytest.param("Tsit5", marks=pytest.mark.slow)])
def test_a_hill_term_of_a_state_at_zero_under_adaptive_steps(name):
    """The level is k t, so the effect at t = 1 is k**HILL / (1 + HILL)."""
    diffrax = pytest.importorskip("diffrax")

    def effect(k):
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, y, _: jnp.stack([k, y[0] ** HILL])),
            getattr(diffrax, name)(),
            t0=0,
            t1=1,
            dt0=0.1,
            y0=jnp.zeros(2),
            stepsize_controller=diffrax.PIDController(1e-5, 1e-6),
            max_steps=128,
        )
        return solution.ys[0, 1]

    assert_allclose(slope(effect, 2.0), HILL * 2 ** (HILL - 1) / (1 + HILL), rtol=1e-3)
