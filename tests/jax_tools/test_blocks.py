"""On a CPU, a block of steps stays one kernel whatever ordinary operations the step has."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import special
from support import internals
from support import kernel_checks as checks


def functions(a, v, state, s, rain):
    terms = [jnp.arccosh(2 + a), jnp.arcsinh(s), jnp.arctanh(a), jnp.cbrt(v[2] * rain + 1)]
    terms += [jnp.sinh(s), jnp.arctan2(a, rain), jnp.round(rain), jnp.log2(v[0]), jnp.arcsin(s)]
    terms += [special.digamma(a), special.erfinv(s), special.gammaln(v[1])]
    return (a * state[0] + sum(terms), *state[1:]), state[0]


def indices(a, v, state, s, rain):
    k = (rain > 1).astype(int)
    terms = [v[k], v.at[k].set(s).prod(), jnp.argmax(jnp.stack([rain, 1.0])) * s]
    terms += [jnp.interp(rain, jnp.arange(3.0), v), v.at[k].add(s).max()]
    return (a * state[0] + sum(terms), *state[1:]), state[0]


def matrices(a, v, state, s, rain):
    """Products of every form. Some are the same at each step, and one of those is an output."""
    rates = 0.1 * jnp.tril(jnp.outer(v, v)) @ jnp.diag(jnp.sqrt(v))
    pools = jnp.stack([state[0], s, rain])
    stacked = jnp.stack([rates, rates.T * s])
    flows = jnp.einsum("bij,bj->ib", stacked, jnp.stack([pools, v]))
    both = jnp.einsum("bij,ib->j", stacked, flows)
    kept = np.ones((2, 3), "f4") @ both
    return (a * state[0] + jnp.tanh(kept[0] + pools @ v), *state[1:]), (both, rates, jnp.exp(a))


CASES = {name: checks.MODELS[name] for name in ("layers", "regimes", "day_length")}
CASES |= {step.__name__: checks.of_step(step) for step in (functions, indices, matrices)}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("shape", [(16, 2), pytest.param((3, 16), marks=pytest.mark.slow)])
def test_values_and_gradients(optimised, name, shape):
    notes = checks.check_against_vmap(
        CASES[name], jax.devices("cpu")[0], shape, np.float32, internals.InBlocks()
    )
    assert notes == {"one CPU kernel for each block of steps"}


@pytest.mark.skipif("jax_custom_jvp3" not in jax.config.values, reason="this JAX has no such rules")
def test_the_coming_form_of_derivative_rules():
    jax.config.update("jax_custom_jvp3", True)
    try:
        test_values_and_gradients(None, "day_length", (16, 2))
    finally:
        jax.config.update("jax_custom_jvp3", False)


def test_what_is_the_same_at_each_step_is_worked_out_once():
    def step(a, v, state, s, rain):
        return (jnp.arctan(a) * state[0] + jnp.sinh(s), *state[1:]), state[0]

    device = jax.devices("cpu")[0]
    run, values, _ = checks.prepared(
        checks.of_step(step), device, (16, 1), looping=internals.InBlocks()
    )
    program = jax.jit(run).trace(*values).lojax.jaxpr
    scans = [eqn for eqn in internals.equations(program) if eqn.primitive.name == "scan"]
    in_loops = {
        eqn.primitive.name for scan in scans for eqn in internals.equations(scan.params["jaxpr"])
    }
    assert "sinh" in in_loops
    assert "atan" not in in_loops


def test_a_length_that_no_block_divides(optimised):
    """Its padding must not reach the results, or put a `pad` in the gradient, which is slow."""
    n_step = 1823  # a prime

    def model(theta, x):
        def step(state, rain):
            state = theta["a"] * state + rain
            return state, (state, state > 2)

        return jax.lax.scan(step, 0 * theta["a"], x["rain"])

    def arguments(rng, n_draw, n_site):
        rain = rng.exponential(size=(n_step, 1, n_site))
        return {"a": rng.uniform(0.1, 0.9, (n_draw, n_site))}, {"rain": rain}

    setup = (model, arguments), jax.devices("cpu")[0], (64, 2), np.float32, internals.InBlocks()
    assert checks.check_against_vmap(*setup) == {"one CPU kernel for each block of steps"}
    run, values, _ = checks.prepared(*setup)
    gradient = checks.with_gradient(run).trace(*values).lojax.jaxpr
    pads = [eqn for eqn in internals.equations(gradient) if eqn.primitive.name == "pad"]
    assert not any(n_step in eqn.invars[0].aval.shape for eqn in pads)
