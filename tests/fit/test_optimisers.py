"""Users' optimisers do what Optax says they do, however their values are packed."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import toys
from support.common import (
    as_fitted,
    values,
    with_state,
)
from support.toys import assert_close, assert_same

import hvi

# Noisy data give gradients small enough for plain steps.
PROB = as_fitted(toys.problem(train_data=toys.sites(y_sd=3.0), n_batch=12))


def stateless(fn):
    return optax.stateless(lambda gradient, _: jax.tree.map(lambda u: -0.01 * fn(u), gradient))


def through_python(rate):
    return stateless(lambda u: jax.pure_callback(lambda a: np.float32(rate) * a, u, u))


def by_ndim(tree):
    return jax.tree.map(lambda a: a.ndim > 1, tree)


ELEMENTWISE = {
    "adam": lambda: optax.adam(0.02),
    "another rate": lambda: optax.adam(0.021),
    "another memory": lambda: optax.adam(0.02, b2=0.99),
    "nesterov": lambda: optax.adam(0.02, nesterov=True),
    "another state": lambda: optax.chain(optax.adam(0.02)),
    "adamw": lambda: optax.adamw(0.02, weight_decay=0.1),
    "sgd": lambda: optax.sgd(0.02),
    "rmsprop": lambda: optax.rmsprop(0.02),
    "another start": lambda: optax.rmsprop(0.02, initial_scale=0.2),
    "clip": lambda: optax.chain(optax.clip(0.5), optax.sgd(0.02)),
    "cosine": lambda: optax.adam(optax.cosine_decay_schedule(0.02, 5)),
    "longer cosine": lambda: optax.adam(optax.cosine_decay_schedule(0.02, 6)),
}
OTHERS = {
    "global norm": lambda: optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.02)),
    "block norm": lambda: optax.chain(optax.clip_by_block_rms(0.5), optax.sgd(0.02)),
    "lamb": lambda: optax.lamb(0.02),
    "adafactor": lambda: optax.adafactor(0.02, min_dim_size_to_factor=2),
    "mask by rank": lambda: optax.adamw(0.02, weight_decay=0.1, mask=by_ndim),
    "mask g": lambda: optax.adamw(0.02, weight_decay=0.1, mask={"g": True, "q": False}),
    "mask q": lambda: optax.adamw(0.02, weight_decay=0.1, mask={"g": False, "q": True}),
    "groups": lambda: optax.multi_transform(
        {"net": optax.adam(0.02), "rest": optax.sgd(0.1)}, {"g": "net", "q": "rest"}
    ),
    "by size": lambda: stateless(lambda u: u / u.size),
    "by count": lambda: stateless(lambda u: u / len(u)),
    "reversed": lambda: stateless(lambda u: u[::-1]),
    "centred": lambda: stateless(lambda u: u - u.mean()),
    "table": lambda: optax.sgd(lambda step: jnp.array([0.1, 0.2, 0.3])[step]),
    "another table": lambda: optax.sgd(lambda step: jnp.array([0.1, 0.2, 0.4])[step]),
    "noise": lambda: optax.add_noise(0.1, 0.5, key=0),
    "other noise": lambda: optax.add_noise(0.1, 0.5, key=1),
    "every 2": lambda: optax.MultiSteps(optax.sgd(0.1), 2),
    "every 3": lambda: optax.MultiSteps(optax.sgd(0.1), 3),
}
PYTHON = {"python": lambda: through_python(0.1), "other python": lambda: through_python(0.2)}


def by_hand(alg, prob, n_step):
    """Full-batch steps of the point solver, with Optax called on the named values."""

    @jax.jit
    def step(gradient, state, params):
        change, state = alg.update(gradient, state, params)
        return optax.apply_updates(params, change), state

    params = {"g": prob.built.weights, "q": {"mu_P": prob.state.q["mu_P"]}}
    state = jax.jit(alg.init)(params)
    for _ in range(n_step):
        found = toys.point_loss(prob, gradient=True).gradient
        gradient = {"g": found["g"], "q": {"mu_P": found["q"]["mu_P"]}}
        params, state = jax.device_get(step(gradient, state, params))
        prob = with_state(prob, params["g"], q=prob.state.q | params["q"])
    return prob


def assert_steps_as_by_hand(alg):
    fit = toys.solve(PROB, hvi.HybridPointSolver(alg), epochs=3)
    assert_close(values(fit.probo), values(by_hand(alg, PROB, 3)))


@pytest.mark.parametrize(
    "alg",
    [
        ELEMENTWISE["cosine"](),
        optax.chain(optax.clip_by_global_norm(1.0), OTHERS["mask by rank"](), OTHERS["groups"]()),
    ],
    ids=["packed", "named"],
)
def test_a_fit_takes_the_steps_that_optax_takes(alg):
    assert_steps_as_by_hand(alg)


@pytest.mark.slow
@pytest.mark.parametrize("name", ELEMENTWISE | OTHERS | PYTHON)
def test_no_optimiser_is_taken_for_one_that_the_problem_had_before(name):
    assert_steps_as_by_hand((ELEMENTWISE | OTHERS | PYTHON)[name]())


def test_each_site_has_its_own_optimiser_and_step_count(strict):
    def count(gradient, steps, _):
        moved = {name: jnp.zeros_like(a) for name, a in gradient.items()}
        return moved | {"log_var": moved["log_var"] + 0.01 * (steps + 1).astype("f4")}, steps + 1

    own = optax.GradientTransformation(lambda _: jnp.zeros((), "i4"), count)
    solver = hvi.HybridPosteriorSolver(optax.set_to_zero(), n_MC=2, alg_sites=own)
    prob = toys.problem(approx=hvi.MeanVarSepHVIApproximation(), n_batch=5)
    prob = prob.replace(train_data=toys.sites(13))  # batches of 5, 4 and 4
    fitted = toys.solve(prob, solver).probo
    assert_same(values(fitted)[:2], values(prob)[:2])
    assert_close(fitted.state.rows["log_var"], prob.state.rows["log_var"] + 0.1, rtol=1e-6)


def test_a_sites_optimiser_cannot_hold_a_key():
    solver = hvi.HybridPosteriorSolver(alg_sites=OTHERS["noise"]())
    with pytest.raises(ValueError, match="alg_sites cannot hold a random key"):
        toys.solve(toys.problem(approx=hvi.MeanVarSepHVIApproximation()), solver)
