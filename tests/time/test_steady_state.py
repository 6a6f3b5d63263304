"""A spin-up against closed forms and against repeating the rows in NumPy, and its errors."""

import dataclasses
import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from support import internals
from support.common import quietly

import hvi

CYCLE, N_STEP, N_SITE = 60, 150, 6
SEASON = 1 + 0.5 * np.sin(2 * np.pi * np.arange(N_STEP) / CYCLE)
INFLOW = SEASON * np.random.default_rng(0).lognormal(0, 0.2, (N_SITE, N_STEP))


def pool(theta, state, x):
    """Its output is the state before the step, so the first is the start."""
    new = state["soil"] + theta["gain"] * x["inflow"] - state["soil"] / theta["tau"]
    return {"soil": new}, {"stock": state["soil"]}


def empty(theta, x):
    return {"soil": 0.0}


POOL = hvi.StepModel(pool, empty, spin_up=hvi.SteadyState(["soil"], CYCLE))


def exact(tau, inflow):
    """The start s = A s + b, where A and b are those of one cycle. `tau` may be a series."""
    kept = 1 - 1 / np.broadcast_to(np.asarray(tau, float), np.shape(inflow))[..., :CYCLE]
    later = np.cumprod(kept[..., ::-1], axis=-1)[..., ::-1]
    return np.sum(inflow[..., :CYCLE] * later / kept, axis=-1) / (1 - later[..., 0])


def start_of(change, guess, steps=12, names=None, **options):
    """The first state of a model in which a step adds `change(state, inflow)`."""

    def step(theta, state, x):
        return jax.tree.map(jnp.add, state, change(state, x["inflow"])), state

    spin_up = hvi.SteadyState(names or list(guess), steps, **options)
    y = hvi.StepModel(step, lambda theta, x: guess, spin_up=spin_up)({}, {"inflow": INFLOW[0, :12]})
    return {name: np.asarray(a[0]) for name, a in y.items()}


def by_repeating(change, guess, n_cycle):
    state = guess
    for inflow in np.tile(INFLOW[0, :12], n_cycle):
        state = {name: state[name] + a for name, a in change(state, inflow).items()}
    return state


@functools.cache
def problem():
    tau = np.random.default_rng(1).lognormal(np.log(4000), 0.3, N_SITE)
    stock = jax.vmap(POOL)({"tau": tau, "gain": np.ones(N_SITE)}, {"inflow": INFLOW})["stock"]
    noisy = np.asarray(stock) + np.random.default_rng(2).normal(0, 200, stock.shape)
    data = hvi.SiteData(None, {"inflow": INFLOW}, {"stock": noisy}, y_sd=200.0)
    prior = dist.LogNormal(np.log(3000), 1.0)
    settings = {"theta_M": {"tau": 3000.0}, "theta_fix": {"gain": 1.0}, "priors": {"tau": prior}}
    return hvi.HybridProblem(f=POOL, train_data=data, **settings), tau


@pytest.mark.parametrize("steps", [1, 365])
def test_a_pool_of_4000_steps_starts_within_a_thousandth_under_a_constant_inflow(steps):
    model = dataclasses.replace(POOL, spin_up=hvi.SteadyState("soil", steps))
    inflow = np.linspace(0.5, 2, 16)
    theta = {"tau": np.full(16, 4000.0), "gain": inflow}
    stock = jax.vmap(model, (0, None))(theta, {"inflow": np.ones(365)})["stock"]
    assert stock.dtype == np.float32
    np.testing.assert_allclose(stock[:, 0], 4000 * inflow, rtol=1e-3)


def test_the_start_and_its_gradient_are_the_closed_form():
    def start(tau):
        return POOL({"tau": tau, "gain": 1.0}, {"inflow": INFLOW[0]})["stock"][0]

    tau = np.array([2.0, 40.0, 4000.0])
    value, slope = jax.vmap(jax.value_and_grad(start))(tau)
    up, at, down = ([exact(k * one, INFLOW[0]) for one in tau] for k in (1.0001, 1, 0.9999))
    np.testing.assert_allclose(value, at, rtol=1e-3)
    np.testing.assert_allclose(slope, np.subtract(up, down) / (0.0002 * tau), rtol=1e-3)


def test_the_number_of_runs_does_not_grow_with_the_turnover_time():
    calls = []

    def counted(theta, state, x):
        jax.debug.callback(lambda: calls.append(1))
        return pool(theta, state, x)

    run = jax.jit(lambda tau: dataclasses.replace(POOL, step=counted)({"tau": tau, "gain": 1.0}, x))
    x = {"inflow": INFLOW[0, :CYCLE]}
    for tau in (10.0, 4000.0, 100_000.0):
        calls.clear()
        jax.block_until_ready(run(tau))
        jax.effects_barrier()
        assert len(calls) <= 5 * CYCLE


NONLINEAR = {
    "quadratic loss from nothing": (lambda s, u: {"c": u - 1e-5 * s["c"] ** 2}, {"c": 0.0}),
    "steep loss from nothing": (lambda s, u: {"c": u - (s["c"] / 300) ** 4}, {"c": 0.0}),
    "saturating loss from above": (lambda s, u: {"c": u - 3 * s["c"] / (50 + s["c"])}, {"c": 3e3}),
    "away from an unstable point": (
        lambda s, u: {"c": 0.01 * u * s["c"] * (1 - s["c"] / 70)},
        {"c": 0.01},
    ),
    "a bucket that has to fill first": (
        lambda s, u: {"c": u - 0.1 * (s["c"] - 900) * (s["c"] > 900)},
        {"c": 0.0},
    ),
    "a guess that is far too high": (
        lambda s, u: {"c": 1e-6 * u - 1e-2 * s["c"] ** 2},
        {"c": 50.0},
    ),
    "through zero": (lambda s, u: {"c": 0.01 * (-5 * u - s["c"])}, {"c": 10.0}),
    "one pool drains": (
        lambda s, u: {"a": -0.01 * s["a"], "b": u + 0.01 * s["a"] - 0.003 * s["b"]},
        {"a": 5.0, "b": 0.0},
    ),
    "microbes": (
        lambda s, u: {
            "c": u - 0.3 * s["b"] * s["c"] / (200 + s["c"]) + 0.02 * s["b"],
            "b": 0.4 * 0.3 * s["b"] * s["c"] / (200 + s["c"]) - 0.02 * s["b"],
        },
        {"c": 100.0, "b": 1.0},
    ),
    "layers": (
        lambda s, u: {
            "c": u * np.array([1, 0.1, 0]) + (np.eye(3, k=-1) / 2 - np.eye(3)) @ s["c"] / 99
        },
        {"c": np.zeros(3)},
    ),
}


@pytest.mark.parametrize("name", NONLINEAR)
def test_it_ends_where_repeating_the_rows_does(name):
    change, guess = NONLINEAR[name]
    found = start_of(change, guess)
    for state, expected in by_repeating(change, guess, 6000).items():
        np.testing.assert_allclose(found[state], expected, rtol=2e-4, atol=1e-5)


THICKNESS = 1.7 ** np.arange(10)
EXCHANGE = np.diff(np.eye(10), axis=0)
CONDUCTION = -0.2 * (EXCHANGE.T @ EXCHANGE + np.diag(np.eye(10)[0])) / THICKNESS[:, None]
SIGNED = {
    "soil layers that freeze": (CONDUCTION, -0.6 * np.eye(10)[0], np.full(10, 5.0)),
    "soil layers that thaw": (CONDUCTION, 0.4 * np.eye(10)[0], np.full(10, -10.0)),
    "a damped swing": (np.array([[0, 0.1], [-0.05, -0.01]]), np.array([0, 0.15]), np.zeros(2)),
}


@pytest.mark.parametrize("name", SIGNED)
def test_states_may_cross_zero_on_their_way(name):
    rates, source, guess = SIGNED[name]
    found = start_of(lambda s, u: {"c": rates @ s["c"] + source}, {"c": guess})
    np.testing.assert_allclose(found["c"], np.linalg.solve(rates, -source), atol=0.01)


def test_a_pool_does_not_leap_to_a_false_balance_below_zero():
    """Its uptake is saturated at the guess and at -2,000, where Newton's step leads."""

    def change(s, u):
        return {"c": 1 - 1e-3 * s["c"] - 3 * s["c"] / (5 + s["c"]), "cold": -1 - s["cold"] / 9}

    found = start_of(change, {"c": 1e4, "cold": -1.0})
    np.testing.assert_allclose(found["c"], np.roots([1e-3, 2.005, -5]).max(), rtol=1e-3)


def test_other_states_start_as_init_says_and_then_moves_the_start():
    def change(s, u):
        return {"fast": u - s["fast"] / 20, "slow": s["fast"] / 20 - s["slow"] / 300, "total": u}

    guess = {"fast": 1.0, "slow": 0.0, "total": 0.0}
    found = start_of(change, guess, names="slow", then=lambda s, _: s | {"slow": s["slow"] / 2})
    assert found["fast"] == 1 and found["total"] == 0
    np.testing.assert_allclose(found["slow"], by_repeating(change, guess, 600)["slow"] / 2, 1e-4)


def test_a_step_may_have_a_backward_rule_of_its_own():
    loss = jax.custom_vjp(lambda c: c / 50)
    loss.defvjp(lambda c: (c / 50, None), lambda _, bar: (bar / 50,))
    found = start_of(lambda s, u: {"c": 1 - loss(s["c"])}, {"c": 0.0})
    np.testing.assert_allclose(found["c"], 50, 1e-4)


def test_float64_finds_a_pool_that_float32_cannot(x64):
    stock = POOL({"tau": 1e9, "gain": 1.0}, {"inflow": INFLOW[0]})["stock"]
    np.testing.assert_allclose(stock[0], exact(1e9, INFLOW[0]), 1e-5)


@pytest.mark.parametrize(
    "change",
    [lambda c, u: u, lambda c, u: 0.01 * c, lambda c, u: u - c / (1 + c) / 2, lambda c, u: 0],
)
def test_a_state_with_no_balance_is_named(change):
    with pytest.raises(ValueError, match=r"no steady state for 'peat'\. "):
        start_of(
            lambda s, u: {"peat": change(s["peat"], u), "fine": u - s["fine"] / 9},
            {"peat": 1.0, "fine": 0.0},
        )


def test_bad_settings_say_what_to_give():
    prob = problem()[0]
    for states in ([], 3, [1]):
        with pytest.raises(ValueError, match="needs the names of states"):
            hvi.SteadyState(states, 5)
    with pytest.raises(ValueError, match="steps must be a whole number"):
        hvi.SteadyState("soil", 0)
    with pytest.raises(TypeError, match="then must be a function"):
        hvi.SteadyState("soil", 5, 0.8)
    with pytest.raises(TypeError, match="goes in init"):
        hvi.StepModel(pool, empty, spin_up=empty)
    for spin_up, message in {
        hvi.SteadyState("sol", 5): "names 'sol', and init gives the states 'soil'",
        hvi.SteadyState("soil", 151): "first 151 steps, and the series has 150",
        hvi.SteadyState("soil", 5, lambda state, theta: {}): "then got a state of",
    }.items():
        with pytest.raises(ValueError, match=message):
            prob.replace(f=dataclasses.replace(POOL, spin_up=spin_up))
    with pytest.raises(ValueError, match="window= does not go with a spin-up"):
        prob.replace(window=30)


def test_a_problem_and_a_prediction_name_the_sites_with_no_balance():
    def frozen(theta, state, x):
        return pool(theta | {"tau": theta["tau"] / x["thaw"]}, state, x)

    prob = problem()[0]
    model = dataclasses.replace(POOL, step=frozen)
    thawed, one_frozen = (
        prob.train_data.replace(xP={"inflow": INFLOW, "thaw": thaw})
        for thaw in (np.ones(N_SITE), 1.0 * (np.arange(N_SITE) != 4))
    )
    settings = {"f": model, "theta_M": {"tau": 3000.0}, "theta_fix": {"gain": 1.0}}
    with pytest.raises(ValueError, match=r"'soil' at the site\(s\) 4, with .* tau=3000"):
        hvi.HybridProblem(train_data=one_frozen, priors=prob.priors, **settings)
    prob = hvi.HybridProblem(train_data=thawed, priors=prob.priors, **settings)
    with pytest.warns(hvi.NonFiniteWarning, match=r"'soil' at the site\(s\) 4,"):
        stock = hvi.predict_point_hvi(prob, one_frozen).y["stock"].data
    np.testing.assert_array_equal(np.isnan(stock).any(axis=1), np.arange(N_SITE) == 4)


@pytest.mark.parametrize("n_draw", [3, 20])
def test_each_draw_starts_in_its_own_balance(n_draw):
    pred = hvi.predict_hvi(0, problem()[0], n_sample_pred=n_draw)
    inflow = np.broadcast_to(INFLOW, (n_draw, *INFLOW.shape))
    expected = exact(np.asarray(pred.theta_M), inflow)
    np.testing.assert_allclose(pred.y["stock"].data[..., 0], expected, rtol=1e-3)


def test_a_scenario_that_changes_the_spin_up_says_so():
    prob, _ = problem()
    today = prob.train_data
    options = {"against": today, "relative": True, "n_sample_pred": 4}

    def change(inflow):
        scenario = today.replace(xP={"inflow": inflow})
        return np.asarray(hvi.aggregate(0, prob, scenario, "stock", sites="fitted", **options))

    with pytest.warns(hvi.DataWarning, match="'inflow' during the spin-up"):
        np.testing.assert_allclose(change(2 * INFLOW), 1, rtol=1e-3)
    with pytest.warns(hvi.DataWarning, match="'inflow' during the spin-up"):
        change(INFLOW[:1])  # which all sites share
    with warnings.catch_warnings(action="error", category=hvi.DataWarning):
        later = change(INFLOW * (1 + (np.arange(N_STEP) >= CYCLE)))
    assert np.all((later > 0) & (later < 0.1))


def test_a_forecast_skips_it_even_if_short_and_ragged():
    prob = problem()[0]
    past = hvi.predict_hvi(0, prob, n_sample_pred=3)
    coming = np.full((N_SITE, 5), 9.0)
    coming[0, 3:] = np.nan
    data = hvi.SiteData(None, {"inflow": coming})
    stock = quietly(hvi.predict_hvi, 0, prob, data, start=past).y["stock"].data
    np.testing.assert_array_equal(stock[..., 0], past.state["soil"].data)
    with pytest.raises(ValueError, match="first 60 steps, and the series has 5"):
        quietly(hvi.predict_hvi, 0, prob, data)


def test_a_gap_matters_only_if_the_spin_up_or_an_observed_row_reads_it():
    prob = problem()[0]
    y_o = {"stock": np.where(np.arange(N_STEP) < 10, prob.train_data.y_o["stock"], np.nan)}

    def with_gap(row):
        inflow = INFLOW.copy()
        inflow[2, row] = np.nan
        return prob.replace(train_data=hvi.SiteData(None, {"inflow": inflow}, y_o, y_sd=200.0))

    with_gap(CYCLE)
    with pytest.raises(ValueError, match="'inflow' are missing"):
        with_gap(CYCLE - 1)


def test_it_reads_the_first_rows_of_a_parameter_that_varies_in_time():
    tau = 300 * SEASON**2
    stock = POOL({"tau": tau, "gain": 1.0}, {"inflow": INFLOW[0]})["stock"]
    np.testing.assert_allclose(stock[0], exact(tau, INFLOW[0]), 1e-4)


def test_a_fit_finds_the_turnover_times_on_the_fast_path_and_is_saved(tmp_path):
    prob, tau = problem()
    fit = hvi.solve(prob, hvi.HybridPosteriorSolver(), key=0)
    assert fit.info.time_loop == "one CPU kernel for each block of steps"
    pred = hvi.predict_hvi(0, fit)
    np.testing.assert_allclose(pred.theta_M.mean().data[:, 0], tau, rtol=0.02)
    # The stock is proportional to tau, so 150 errors of 200 leave this much of it unknown.
    sd = 200 / np.sqrt(N_STEP) / INFLOW[:, :CYCLE].mean(axis=1)
    np.testing.assert_allclose(pred.theta_M.std().data[:, 0], sd, rtol=0.25)
    hvi.save(tmp_path / "fit.hvi", fit)
    loaded = hvi.load(tmp_path / "fit.hvi", f=POOL)
    np.testing.assert_array_equal(hvi.predict_hvi(0, loaded).y["stock"].data, pred.y["stock"].data)
    with pytest.raises(ValueError, match=r"\bf\b"):
        hvi.load(tmp_path / "fit.hvi", f=dataclasses.replace(POOL, spin_up=None))


def test_a_fit_with_a_parameter_that_varies_in_time_starts_in_balance():
    varying = problem()[0].replace(time_varying=["tau"])
    fit = quietly(hvi.solve, varying, hvi.HybridPointSolver(), key=0, epochs=30)
    pred = hvi.predict_point_hvi(fit)
    tau = np.asarray(pred.theta_T)[..., 0]
    assert np.ptp(tau, axis=1).min() > 1
    np.testing.assert_allclose(pred.y["stock"].data[:, 0], exact(tau, INFLOW), rtol=1e-3)


def test_gradients_pass_through_nonlinear_pools_in_an_array():
    def layers(theta, state, x):
        lost = theta["k"] * state["c"] ** 2
        inflow = jnp.stack([x["inflow"], theta["share"] * lost[0]])
        return {"c": state["c"] + inflow - lost}, state["c"][1]

    def exact_start(theta):
        return jnp.sqrt(2 * theta["share"] / theta["k"][1])

    model = hvi.StepModel(layers, lambda *_: {"c": jnp.zeros(2)}, spin_up=hvi.SteadyState("c", 50))
    theta = {"k": np.array([1e-3, 1e-6]), "share": 0.3}
    found = jax.grad(lambda theta: model(theta, {"inflow": np.full(50, 2.0)})[0])(theta)
    expected = jax.grad(exact_start)(theta)
    np.testing.assert_allclose(found["share"], expected["share"], rtol=2e-3)
    np.testing.assert_allclose(found["k"] * theta["k"], expected["k"] * theta["k"], 2e-3, 0.5)


def test_a_fit_names_a_state_that_some_draws_leave_with_no_balance():
    def stalling(theta, state, x):
        return pool(
            theta | {"tau": jnp.where(theta["tau"] > 3500, jnp.inf, theta["tau"])}, state, x
        )

    prob = problem()[0].replace(
        f=dataclasses.replace(POOL, step=stalling), approx=hvi.MeanHVIApproximation()
    )
    with pytest.warns(hvi.NonFiniteWarning, match="no steady state for 'soil'"):
        hvi.solve(prob, hvi.HybridPosteriorSolver(), key=0, epochs=300)


def test_a_network_inside_the_process_is_fitted_through_the_start():
    def with_network(theta, state, x):
        gain = jnp.exp(theta["net"](jnp.atleast_1d(x["inflow"]))[0])
        return pool({"tau": 4000.0, "gain": gain}, state, x)

    stock = exact(4000.0, 1.5 * INFLOW)[:, None] * np.where(np.arange(N_STEP), np.nan, 1)
    prob = hvi.HybridProblem(
        f=dataclasses.replace(POOL, step=with_network),
        train_data=hvi.SiteData(None, {"inflow": INFLOW}, {"stock": stock}, y_sd=20.0),
        theta_M={},
        priors={},
        networks={"net": hvi.MLP.create(0, [1, 1])},
    )
    fit = quietly(hvi.solve, prob, hvi.HybridPosteriorSolver(), key=0)
    np.testing.assert_allclose(hvi.predict_point_hvi(fit).y["stock"].data[:, 0], stock[:, 0], 0.02)


@pytest.mark.slow
def test_a_gpu_keeps_its_kernel_and_a_mesh_its_results(monkeypatch):
    prob, tau = problem()
    expected = hvi.predict_hvi(0, prob, n_sample_pred=4).y["stock"].data
    mesh = hvi.GDevs(hvi.identity, hvi.device_mesh())
    found = hvi.predict_hvi(0, prob, n_sample_pred=4, gdevs=mesh).y["stock"].data
    np.testing.assert_allclose(found, expected, rtol=1e-3)
    device = internals.pretend_gpu(monkeypatch, 1 << 30)
    fit = hvi.solve(prob, hvi.HybridPosteriorSolver(), key=0, gdevs=hvi.GDevs(device, device))
    assert fit.info.time_loop == "one GPU kernel for all steps"
    np.testing.assert_allclose(hvi.predict_point_hvi(fit).theta_M.data[:, 0], tau, rtol=0.02)


def test_it_changes_no_rank_or_type_silently(strict):
    stock = POOL({"tau": 40.0, "gain": 1.0}, {"inflow": INFLOW[0]})["stock"]
    np.testing.assert_allclose(stock[0], exact(40.0, INFLOW[0]), 1e-4)


def test_a_short_cycle_is_fitted_on_the_fast_path_too():
    monthly = dataclasses.replace(POOL, spin_up=hvi.SteadyState("soil", 12))
    prob = problem()[0].replace(f=monthly)
    fit = quietly(hvi.solve, prob, hvi.HybridPosteriorSolver(), key=0)
    assert fit.info.time_loop == "one CPU kernel for each block of steps"
    # A slow pool holds its mean inflow times its turnover time.
    tau = prob.train_data.y_o["stock"].mean(axis=1) / INFLOW[:, :12].mean(axis=1)
    np.testing.assert_allclose(hvi.predict_point_hvi(fit).theta_M.data[:, 0], tau, rtol=0.01)
