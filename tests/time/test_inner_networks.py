"""Networks inside the process model, and parameters that vary in time."""

import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
import pytest
from flax import linen
from support.buckets import bucket_problem, by_loop, empty, rows, scanned, sites
from support.common import quietly

import hvi

POSTERIOR = hvi.HybridPosteriorSolver()


def true_stress(store):
    """The share of the demand that a store meets: a law that the fits are not told."""
    return 1 / (1 + np.exp(-(store - 12) / 3))


def evaporating(theta, state, x):
    store = state["store"] + x["rain"]
    et = x["pet"] * stress(theta["stress"], store)
    flow = theta["k"] * store
    return {"store": store - flow - et}, {"flow": flow}


def stress(network, store):
    return jax.nn.sigmoid(network(jnp.atleast_1d(store / 10 - 1))[0])


def flux_problem(n_site=16, n_day=300, **changes):
    rng = np.random.default_rng(0)
    rain = rng.exponential(5, (n_site, n_day)) * (rng.random((n_site, n_day)) < 0.4)
    pet, k = rng.uniform(0.5, 3, rain.shape), rng.lognormal(-2.5, 0.3, n_site)
    store, flow = np.zeros(n_site), np.zeros(rain.shape)
    for t in range(n_day):
        store = store + rain[:, t]
        flow[:, t] = k * store
        store = store - flow[:, t] - pet[:, t] * true_stress(store)
    data = hvi.SiteData(None, {"rain": rain, "pet": pet}, {"flow": rng.normal(flow, 0.05)}, 0.05)
    settings = {
        "f": hvi.StepModel(evaporating, empty, warm_up=10),
        "train_data": data,
        "theta_M": {"k": 0.1},
        "priors": {"k": dist.LogNormal(-2.0, 0.7)},
        "networks": {"stress": hvi.MLP.create(0, [1, 8, 1])},
        "approx": hvi.MeanHVIApproximation(),
    }
    return hvi.HybridProblem(**settings | changes)


@pytest.mark.slow
def test_a_network_recovers_a_withheld_flux_law(optimised):
    prob = flux_problem(approx=hvi.SiteEffectsApproximation())
    fit = hvi.solve(prob, POSTERIOR, key=0)
    stores = np.linspace(3, 25, 12, dtype="f4")
    before, after = ([stress(p.networks["stress"], s) for s in stores] for p in (prob, fit.probo))
    assert np.abs(np.array(before) - true_stress(stores)).max() > 0.3
    np.testing.assert_allclose(after, true_stress(stores), atol=0.03)


def test_weights_have_their_prior_unless_priors_are_omitted():
    unused = {"spare": hvi.MLP([np.full((1, 4), 2.0)], [np.full(1, 3.0)], ["identity"])}
    prob = bucket_problem(networks=unused, network_prior_sd=2.0)
    for omit, shrunk in ((False, (2 * (1 - 0.1 * 4 / 4), 3 * (1 - 0.1 / 4))), (True, (2, 3))):
        alg = optax.multi_transform(
            {"spare": optax.sgd(0.1), "rest": optax.set_to_zero()},
            {"g": "rest", "q": {"mu_P": "rest", "networks/spare": "spare"}},
        )
        fit = quietly(hvi.solve, prob, hvi.HybridPointSolver(alg, omit), key=0, epochs=1)
        spare = fit.probo.networks["spare"]
        np.testing.assert_allclose([spare.weights[0][0, 0], spare.biases[0][0]], shrunk, rtol=1e-6)


def test_the_gradient_of_the_loss_reaches_the_weights(x64):
    def at(bias):
        network = hvi.MLP([np.full((1, 1), 0.5)], [np.full(1, bias)], ["identity"])
        prob = flux_problem(3, 30, networks={"stress": network}, time_varying="k", dtype="float64")
        return hvi.elbo_components(0, prob, objective="point", gradient=True)

    slopes, differences = at(0.2).gradient["q"], (at(0.2 + 1e-5).total - at(0.2 - 1e-5).total)
    assert np.isclose(slopes["networks/stress"], differences / 2e-5, rtol=1e-6).sum() == 1
    assert np.any(slopes["g_t"])


def test_members_of_an_ensemble_start_from_their_own_weights():
    solver = hvi.HybridPointSolver(optax.sgd(0.0))
    ensemble = quietly(hvi.solve_ensemble, flux_problem(3, 30), solver, key=0, n_member=2, epochs=1)
    first, second = (fit.probo.networks["stress"].weights[0] for fit in ensemble.fits)
    assert np.abs(first - second).max() > 0.1


def linen_module():
    module = linen.Dense(1)
    return module.bind(module.init(jax.random.key(0), jnp.zeros(1)))


@pytest.mark.parametrize(
    "make",
    [
        lambda: hvi.MLP.create(0, [1, 3, 1]),
        lambda: eqx.nn.Linear(1, 1, key=jax.random.key(0)),
        linen_module,
    ],
)
def test_fitted_networks_are_saved_loaded_and_kept(make, tmp_path):
    prob = flux_problem(3, 30, networks={"stress": (module := make())})
    fit = quietly(hvi.solve, prob, hvi.HybridPointSolver(), key=0, epochs=70)
    y = hvi.predict_point_hvi(fit).y["flow"].data
    one = jnp.ones(1)
    assert abs(fit.probo.networks["stress"](one) - module(one)) > 1e-3
    hvi.save(path := tmp_path / "fit.hvi", fit)
    if not isinstance(module, hvi.MLP):
        with pytest.raises(ValueError, match=r"networks\['stress'\]"):
            hvi.load(path, f=prob.f)
    loaded = hvi.load(path, f=prob.f, networks={"stress": make()})
    np.testing.assert_array_equal(hvi.predict_point_hvi(loaded).y["flow"].data, y)
    assert fit.probo.replace(n_batch=2).networks["stress"](one) == loaded.probo.networks["stress"](
        one
    )
    assert fit.probo.replace(networks={"stress": module}).networks["stress"](one) == module(one)


def seasonal_sites(n_site=12, n_day=730):
    rng = np.random.default_rng(0)
    season = np.sin(2 * np.pi * np.arange(n_day) / 365)
    k = 1 / (1 + np.exp(1 - 0.3 * rng.normal(size=(n_site, 1)) - 0.8 * season))
    rain = rng.exponential(3, k.shape)
    flow = np.array([by_loop(a, 1.0, 1.1, b)[0] for a, b in zip(k, rain, strict=True)])
    xP = {"rain": rain, "temperature": 10 + 8 * season + 2 * rng.normal(size=k.shape)}
    dates = np.datetime64("2001-01-01") + np.arange(n_day)
    return hvi.SiteData(None, xP, {"flow": rng.normal(flow, 0.2)}, 0.2, obs_labels=dates), k


@pytest.mark.slow
def test_a_seasonal_parameter_is_recovered(optimised):
    data, k = seasonal_sites()
    prob = bucket_problem(data, time_varying="k", approx=hvi.SiteEffectsApproximation())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", hvi.AutocorrelationWarning)
        fit = hvi.solve(prob, POSTERIOR, key=0)
    theta_T = hvi.predict_hvi(0, fit, n_sample_pred=16).theta_T
    assert (
        theta_T.dims == ("draw", "site", "obs", "par") and theta_T.coords["obs"].dtype.kind == "M"
    )
    error = (theta_T.sel(par="k").mean().data - k)[:, 20:]
    assert np.sqrt(np.mean(error**2)) < 0.15 * k.std(axis=1).mean()


class Lagged(eqx.Module):
    weight: jax.Array
    shift: int = eqx.field(static=True)

    def __call__(self, inputs):
        return jnp.pad(inputs, ((2, 2), (0, 0)))[2 - self.shift :][: len(inputs)] @ self.weight


def lagged(shift):
    return lambda key, n_in, n_out: Lagged(jnp.full((n_in, n_out), 0.3), shift)


def test_the_drift_is_the_networks_output_and_a_step_gets_its_own_value(tmp_path):
    data = sites()[0]
    prob = bucket_problem(data, time_varying=["k"], g_t=lagged(1))
    pred, rain = hvi.predict_point_hvi(prob), data.xP["rain"]
    inputs = (rain[2] - rain.mean()) / rain.std() + (data.xM[2] - data.xM.mean()) / data.xM.std()
    k, lag = np.asarray(pred.theta_M)[2]
    k = 1 / (1 + (1 / k - 1) * np.exp(-0.3 * np.append(0, inputs[:-1])))
    np.testing.assert_allclose(pred.theta_T.data[2, :, 0], k, rtol=1e-5)
    np.testing.assert_allclose(pred.y["flow"].data[2], by_loop(k, lag, 1.0, rain[2])[0], rtol=1e-4)
    hvi.save(path := tmp_path / "problem.hvi", prob)
    loaded = hvi.load(path, f=prob.f, g_t=lagged(1))
    np.testing.assert_array_equal(hvi.predict_point_hvi(loaded).theta_T.data, pred.theta_T.data)
    with pytest.raises(ValueError, match="g_t gave other results"):
        hvi.load(path, f=prob.f, g_t=lagged(2))


def test_a_run_in_parts_keeps_what_the_network_has_read():
    data = sites()[0]
    prob, parts = bucket_problem(data, time_varying="k"), [None]
    for part in (slice(50), slice(50, 100), slice(100, None)):
        parts.append(hvi.predict_point_hvi(prob, rows(data, part), start=parts[-1]))
    whole = hvi.predict_point_hvi(prob)
    for get in (lambda pred: pred.theta_T.data, lambda pred: pred.y["flow"].data):
        joined = np.concatenate([get(part) for part in parts[1:]], axis=1)
        np.testing.assert_allclose(joined, get(whole), rtol=2e-5)


def runoff(theta, x):
    return {"flow": theta["gain"] * theta["lag"] * theta["k"] * x["rain"]}


def on_host(theta, x):
    return {"flow": (theta["gain"] * theta["lag"])[:, None] * theta["k"] * x["rain"]}


def on_host_vjp(theta, x, y_bar):
    each = y_bar["flow"] * on_host(theta, x)["flow"]
    return {"k": each / theta["k"]} | {k: each.sum(axis=1) / theta[k] for k in ("gain", "lag")}


def first_steps(prob, gdevs=None):
    solver = hvi.HybridPosteriorSolver(
        optax.chain(optax.clip_by_global_norm(0.01), optax.sgd(1.0)), n_MC=4
    )
    fitted = quietly(hvi.solve, prob, solver, key=0, epochs=3, gdevs=gdevs).probo
    return np.concatenate(
        [
            fitted.state.q[k] - prob.state.q[k]
            for k in sorted(prob.state.q)
            if "_" not in k or k == "g_t"
        ],
        None,
    )


def test_a_host_model_takes_the_same_steps():
    window = 5
    settings = {"time_varying": "k", "window": window, "likelihood_weight": 1}
    expected = first_steps(bucket_problem(data := sites(4, 12)[0], f=runoff, **settings))
    for f in (hvi.HostModel(on_host), hvi.HostModel(on_host, on_host_vjp)):
        found = first_steps(bucket_problem(data, f=f, **settings))
        np.testing.assert_allclose(found, expected, atol=1e-3 * np.abs(expected).max())


def test_all_placements_take_the_same_steps():
    prob = flux_problem(6, 60, time_varying="k")
    expected, mesh = first_steps(prob), hvi.device_mesh()
    for gdevs in (hvi.GDevs(hvi.cpu_device(1), hvi.cpu_device(2)), hvi.GDevs(mesh, mesh)):
        found = first_steps(prob, gdevs)
        np.testing.assert_allclose(found, expected, atol=1e-3 * np.abs(expected).max())


@pytest.mark.slow
def test_tiles_take_the_same_steps():
    prob = flux_problem(40, 500, time_varying="k")
    expected = first_steps(prob, hvi.GDevs(hvi.identity, hvi.device_mesh()))
    np.testing.assert_allclose(first_steps(prob), expected, atol=1e-3 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"time_varying": "gain"}, "Name site parameters"),
        ({"g_t": lagged(1)}, "goes with time_varying"),
        ({"time_varying": "k", "g_t": lagged(-1)}, "looks ahead"),
        ({"time_varying": "k", "g_t": eqx.nn.Linear(2, 1, key=jax.random.key(0))}, r"\(step, 2\)"),
        ({"networks": {"k": hvi.MLP.create(0, [1, 1])}}, "both a network and a parameter"),
        ({"networks": {"et": linen.Dense(1)}}, "module with weights"),
        (
            {"networks": {"et": hvi.MLP.create(0, [1, 1])}, "f": hvi.HostModel(on_host)},
            "cannot call",
        ),
        ({"window": 30, "f": hvi.StepModel(bucket_problem().f.step, empty)}, "needs a warm-up"),
        ({"window": 30, "f": scanned}, "needs a warm-up"),
        ({"window": 0}, "window must be a whole number"),
    ],
)
def test_faulty_settings_are_refused(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        bucket_problem(**changes)


def test_a_gap_in_a_series_that_only_the_network_reads_is_refused():
    data = sites()[0]
    spare = np.where(np.arange(131) == 7, np.nan, np.ones((6, 1)))
    with pytest.raises(ValueError, match="'spare' have gaps"):
        bucket_problem(data.replace(xP=data.xP | {"spare": spare}), time_varying="k")
