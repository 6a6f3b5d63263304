"""Loops over time as GPU kernels, against `jax.vmap` of the same function."""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose

import hvi
from hvi.examples import carbon_pools, gr4j, hbv
from support import buckets, internals
from support.common import quietly

FUSED = {"one GPU kernel for all steps"}
N_STEP = 50


def example(module, values):
    """The model of one site, and arguments of which some are shared among draws or sites."""

    def arguments(rng, n_draw, n_site):
        theta = {k: v * rng.uniform(0.9, 1.1, (n_draw, n_site)) for k, v in values.items()}
        first = next(iter(theta))
        theta[first] = theta[first][:, :1]
        drivers = module.synthetic(0, 2, 400).xP
        x = {k: np.resize(a[:, 100 : 100 + N_STEP], (n_site, N_STEP)) for k, a in drivers.items()}
        return theta, {name: a.T[:, None] for name, a in x.items()}

    return lambda theta, x: module.model(theta, x, varying=()), arguments


def of_step(step, n_state=()):
    """The same for a step that reads a number `a`, a vector `v`, a series `s`, and `rain`."""

    def arguments(rng, n_draw, n_site):
        shapes = {"a": (n_draw, n_site), "v": (3, n_draw, 1), "s": (N_STEP, n_draw, n_site)}
        theta = {name: rng.uniform(0.2, 0.9, shape) for name, shape in shapes.items()}
        return theta, {"rain": rng.exponential(size=(N_STEP, 1, n_site))}

    def model(theta, x):
        def day(state, now):
            return step(theta["a"], theta["v"], state, *now)

        first = jnp.full(n_state, theta["a"]), np.int32(0), np.False_
        return jax.lax.scan(day, first, (theta["s"], x["rain"]))

    return model, arguments


def layers(a, v, state, s, rain):
    water, count, wet = state
    mixing = jnp.outer(v, v[::-1]) / 4 + jnp.eye(3) * s / 4
    water = (mixing @ water).at[0].add(rain).at[2].set(water[:2].sum() / 3)
    water = jnp.roll(water, 1) / 2 + jnp.cumsum(v) * water.max() / 10 + jnp.diff(v, prepend=a)
    return (water, count, wet), {"profile": jnp.stack([water, v]), "any": jnp.any(water > rain)}


def regimes(a, v, state, s, rain):
    store, count, was_wet = state
    store = jax.lax.cond(was_wet, lambda: store * a, lambda: store * s + v[1]) + rain
    store = jax.lax.fori_loop(0, 3, lambda k, x: x - v[0] * x / (4 + k), store)
    season = jax.lax.switch(count % 3, [lambda: a, lambda: s, lambda: v.prod()])
    debt = jnp.where(was_wet, -2, -count) // 2
    return (store, count + 1, rain > 1), (store * season, 2.0, a * debt)


def forgetful(a, v, state, s, rain):
    return (jnp.zeros_like(a), np.int32(1), np.True_), state[0] + rain * s


def day_length(a, v, state, s, rain):
    hours = jnp.arccos(-jnp.tan(a) * jnp.tan(0.4 * jnp.sin(7 * rain % 3))) + jnp.floor(3 * rain)
    store = jnp.log1p(state[0] ** s) + jax.nn.softplus(hours - 2) + jnp.sqrt(v[2]) / s**3
    return (store, *state[1:]), jnp.expm1(-store * 1e-4) * 1e4


MODELS = {
    "hbv": example(hbv, hbv.START),
    "gr4j": example(gr4j, gr4j.START),
    "carbon_pools": example(carbon_pools, carbon_pools.START | carbon_pools.GLOBALS),
    "layers": of_step(layers, (3,)),
    "regimes": of_step(regimes),
    "forgetful": of_step(forgetful),
    "day_length": of_step(day_length),
}


def by_vmap(model, shape, theta, x):
    full = jax.tree.map(lambda a: jnp.broadcast_to(a, (*a.shape[:-2], *shape)), (theta, x))
    return jax.vmap(jax.vmap(model, -1, -1), -2, -2)(*full)


def with_gradient(run):
    def loss(theta, x):
        results = run(theta, x)
        floats = [a for a in jax.tree.leaves(results) if a.dtype.kind == "f"]
        return sum(jnp.sum(jnp.log1p(a**2)) for a in floats), results

    return jax.jit(jax.grad(loss, has_aux=True))


def prepared(case, device, shape=(3, 130), dtype=np.float32, looping=None):
    """The model on lanes by default as a GPU runs it, its arguments, and its `Looping`."""
    model, arguments = case
    looping = looping or internals.OneKernel(device)
    with jax.default_device(jax.devices("cpu")[0]):
        values = arguments(np.random.default_rng(0), *shape)
    values = jax.device_put(jax.tree.map(lambda a: np.asarray(a, dtype), values), device)

    def run(theta, x):
        return internals.map_trailing(model, shape, theta, x, looping=looping)

    return run, values, looping


def check_against_vmap(case, device, shape=(3, 130), dtype=np.float32, looping=None):
    """Values and gradients. It returns what ran."""
    run, values, looping = prepared(case, device, shape, dtype, looping)
    found = with_gradient(run)(*values), jax.jit(run)(*values)
    on_cpu = jax.device_put(values, jax.devices("cpu")[0])
    expected = with_gradient(lambda *a: by_vmap(case[0], shape, *a))(*on_cpu)
    for a, b in zip(*map(jax.tree.leaves, (found, (expected, expected[1]))), strict=True):
        a, b = np.asarray(a, float), np.asarray(b, float)
        assert np.isfinite(b).all()
        assert_allclose(a, b, atol=1e-4 * np.abs(b).max())
    return looping.notes


UNARY = (
    "abs acos asin atan ceil cos cosh erf exp exp2 expm1 floor is_finite log log1p logistic neg "
    "rsqrt sign sin sinh sqrt square tan tanh"
)
BINARY = "add atan2 div eq ge gt le lt max min mul ne pow rem sub"
SPECIAL = np.float32([np.nan, -np.inf, -2.5, -1, -0.375, -1e-6, 0, 1e-9, 0.5, 1, 1.5, 20, np.inf])


def check_operations(device):
    """Each elementary operation gives XLA's value, also at zero, infinity and NaN."""

    def step(_, pair):
        x, y = pair
        results = {name: getattr(jax.lax, name)(x) for name in UNARY.split()}
        results |= {name: getattr(jax.lax, name)(x, y) for name in BINARY.split()}
        results |= {f"power {n}": x**n for n in (-3, -1, 0, 1, 5)}
        return None, results | {"round": jnp.round(x), "clip": jax.lax.clamp(np.float32(0), x, y)}

    def model(x, y):
        return jax.lax.scan(step, None, (x, y))[1]

    x = np.resize(SPECIAL, N_STEP)[:, None, None]
    y = np.broadcast_to(SPECIAL, (N_STEP, 1, len(SPECIAL)))
    shape = 1, len(SPECIAL)
    looping = internals.OneKernel(device)
    run = jax.jit(lambda *a: internals.map_trailing(model, shape, *a, loss=False, looping=looping))
    found = run(*jax.device_put((x, y), device))
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(lambda *a: by_vmap(model, shape, *a))(x, y)
    assert looping.notes == FUSED
    tiny = np.finfo(np.float32).tiny  # a CPU takes what is smaller for zero
    slack = {"rem": 1e-5}  # its error is that of the dividend
    differing = [
        name
        for name, a in jax.device_get(found).items()
        if not np.allclose(
            a, np.asarray(expected[name]), 1e-5, slack.get(name, tiny), equal_nan=True
        )
    ]
    assert differing == [], differing


def check_fit(device):
    """A default fit of a stepped model, and what follows it, agree with those on the CPU."""
    prob = buckets.bucket_problem(
        buckets.sites(lengths=[131, 90, 131, 131, 70, 131])[0], approx=None
    )
    prob = prob.replace(likelihood_weight="auto")
    gdevs = hvi.GDevs(device, device)
    solver = hvi.HybridPosteriorSolver()
    on_cpu, on_gpu = (hvi.solve(prob, solver, key=0, gdevs=one) for one in (None, gdevs))
    assert on_gpu.info.converged
    assert {on_gpu.info.time_loop} == FUSED
    assert "CPU kernel" in on_cpu.info.time_loop
    expected = hvi.predict_hvi(0, on_cpu, noise=True)
    gaps = np.asarray(hvi.predict_hvi(0, on_gpu).theta_M.mean() - expected.theta_M.mean())
    assert np.abs(gaps / np.asarray(expected.theta_M).std(axis=0)).max() < 0.3
    found = hvi.predict_hvi(0, on_cpu, noise=True, gdevs=gdevs)
    assert found.y["flow"].data.devices() == {device}
    assert_allclose(found.y_rep["flow"], expected.y_rep["flow"], rtol=1e-3, atol=1e-3)
    scores = [hvi.score(0, on_cpu, gdevs=one).crps for one in (None, gdevs)]
    assert_allclose(*map(jax.tree.leaves, scores), rtol=1e-3)


def check_hmc(device):
    """NUTS runs the kernels inside loops of its own."""
    fit = hvi.solve(buckets.bucket_problem(approx=None), hvi.HybridPosteriorSolver(), key=0)
    chains = hvi.sample_hmc(0, fit, n_chain=2, n_warmup=60, n_sample=60, devices=[device])
    expected = np.asarray(hvi.predict_hvi(0, fit).theta_M)
    found = np.asarray(chains.theta_M)
    assert np.abs((found.mean(axis=0) - expected.mean(axis=0)) / expected.std(axis=0)).max() < 1


def check_narrowing(device, monkeypatch):
    """A fit and a prediction that run out of memory go on in narrower calls, to the same result."""
    prob = buckets.bucket_problem(buckets.sites(n_site=12)[0], approx=None)
    gdevs = hvi.GDevs(device, device)

    def results():
        fit = hvi.solve(prob, hvi.HybridPosteriorSolver(), key=0, gdevs=gdevs)
        return hvi.predict_hvi(0, fit, gdevs=gdevs).y["flow"]

    def within_memory(name, n_site_of):
        run = getattr(internals, name)

        def limited(*arguments):
            if n_site_of(*arguments) > 4:
                too_much = jnp.broadcast_to(jax.device_put(np.float32(1), device), (1 << 22,) * 2)
                too_much.block_until_ready()
            return run(*arguments)

        internals.patch(monkeypatch, name, limited)

    expected = results()
    within_memory("sites_cotangent", lambda objective, zeta, *_: zeta.M.shape[-1])
    within_memory("results_at", lambda prob, visit, *_: visit.zeta.M.shape[-1])
    assert_allclose(results(), expected, rtol=0.02, atol=0.02)


def check_resume(device, path):
    """A checkpoint from the CPU is taken up on the device, whose last bits differ."""
    prob = hbv.problem(hbv.synthetic(0, 8, 600))
    solver = hvi.HybridPosteriorSolver()
    hvi.solve(prob, solver, key=0, checkpoint=path, callback=lambda state: state.step == 3)
    seen = []
    options = {"checkpoint": path, "callback": lambda state: seen.append(state.step)}
    fit = hvi.solve(prob, solver, key=0, gdevs=hvi.GDevs(device, device), **options)
    assert seen[0] == 4
    assert fit.info.converged


def _with_a_network():
    def day(theta, state, x):
        stress = jax.nn.sigmoid(theta["law"](jnp.atleast_1d(state["store"] / 10))[0])
        return buckets.day(theta | {"gain": 2 * stress}, state, x)

    f = hvi.StepModel(day, buckets.empty, buckets.routed)
    networks = {"law": hvi.MLP.create(0, [1, 8, 1])}
    priors = {name: buckets.PRIORS[name] for name in ("k", "lag")}
    return buckets.bucket_problem(f=f, networks=networks, theta_P={}, priors=priors, approx=None)


def _grouped():
    data = buckets.sites()[0].replace(groups={"region": np.arange(6) // 2})
    return buckets.bucket_problem(data, approx=hvi.SiteEffectsApproximation(groups=["region"]))


PROBLEMS = {
    "network": _with_a_network,
    "groups": _grouped,
    "time_varying": lambda: buckets.bucket_problem(time_varying="k", approx=None),
    "windows": lambda: buckets.bucket_problem(window=60, approx=None),
    "gradients": buckets.bucket_problem,
    "carbon_pools": lambda: carbon_pools.problem(carbon_pools.synthetic(0, 6, 400)),
}


def check_first_steps(name, gdevs):
    """The steps of a fit and a prediction are the CPU's, and run as kernels."""
    prob = PROBLEMS[name]()
    solver = hvi.HybridPosteriorSolver()
    on_cpu, on_gpu = (
        quietly(hvi.solve, prob, solver, key=0, epochs=6, gdevs=one) for one in (None, gdevs)
    )
    assert {on_gpu.info.time_loop} == FUSED
    assert_allclose(on_gpu.losses[0], on_cpu.losses[0], rtol=1e-3)
    assert_allclose(on_gpu.losses, on_cpu.losses, rtol=0.05)
    expected, found = (hvi.predict_hvi(0, on_cpu, gdevs=one).y for one in (None, gdevs))
    for name, y in found.items():
        assert_allclose(y, expected[name], rtol=1e-3, atol=1e-3)
