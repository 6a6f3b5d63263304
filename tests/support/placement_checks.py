"""Checks of devices and meshes, run on virtual CPU devices in devices/ and on GPUs in gpu/.

They need 64-bit mode.
"""

import collections
import functools
import math
import re
from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import hvi
from support import internals
from support.common import (
    devices_for,
    devices_of,
    quietly,
    values,
)


def recorder(step):
    """An optimiser that moves nothing until `step`, and then sets the values to their gradient."""

    def update(gradient, count, values):
        change = jax.tree.map(lambda g, v: jnp.where(count == step, g - v, 0), gradient, values)
        return change, count + 1

    return optax.GradientTransformation(lambda _: jnp.zeros((), "int32"), update)


# The second step has the smaller batch, if sizes differ. A site counts only its own steps.
RECORDERS = {"alg": recorder(1), "alg_sites": recorder(0)}


def recording(n_MC=5, n_MC_chunk=None):
    return hvi.HybridPosteriorSolver(
        n_MC=n_MC, n_MC_chunk=n_MC_chunk, method="gradient", **RECORDERS
    )


def pool(theta, x):
    """A pool that fills and decays, as a scan from a constant."""

    def day(stock, supply):
        stock = stock / (1 + theta["k"]) + theta["gain"] * supply
        return stock, theta["scale"] * stock

    return jax.lax.scan(day, jnp.zeros(()), x["supply"])[1]


def checked_pool(theta, x):
    return eqx.error_if(pool(theta, x), x["supply"][0] < 0, "negative supply")


def ode_pool(theta, x, throw=True):
    import diffrax

    term = diffrax.ODETerm(lambda t, y, _: theta["gain"] * x["supply"][0] - theta["k"] * y)
    saveat = diffrax.SaveAt(ts=jnp.arange(1.0, 4.0))
    found = diffrax.diffeqsolve(
        term, diffrax.Heun(), 0, 3, 0.5, 0.0, saveat=saveat, max_steps=8, throw=throw
    )
    return theta["scale"] * found.ys


def linear(key, n_in, n_out):
    return hvi.MLP.create(key, [n_in, n_out])


def sites(n_site, seed=0):
    rng = np.random.default_rng(seed)
    supply, y = rng.uniform(0.5, 1.5, (2, n_site, 3))
    return hvi.SiteData(rng.normal(size=(n_site, 2)), {"supply": supply}, y, y_sd=0.5)


@functools.cache
def problem(n_site=11, n_batch=6, f=pool, effects=False):
    return hvi.HybridProblem(
        f=f,
        train_data=sites(n_site),
        theta_P={"scale": 1.0},
        theta_M={"k": 0.5, "gain": 0.6},
        priors={k: hvi.lognormal_from_mode(0.7, q95=2.0) for k in ("scale", "k", "gain")},
        approx=hvi.SiteEffectsApproximation() if effects else hvi.MeanHVIApproximation(),
        g=linear,
        n_batch=n_batch,
        dtype="float64",
    )


@functools.cache
def with_site_values(n_site, n_batch):
    """For a fit by gradients in which each site has a row of its own."""
    return problem(n_site, n_batch).replace(approx=hvi.MeanVarSepHVIApproximation())


def flat(tree):
    return np.concatenate([np.ravel(a) for a in jax.tree.leaves(tree)])


def assert_same(found, wanted, tolerance=1e-10):
    found, wanted = flat(found), flat(wanted)
    assert np.isfinite(wanted).all() and np.abs(wanted).max() > 0
    np.testing.assert_allclose(found, wanted, tolerance, 1e-3 * tolerance * np.abs(wanted).max())


def both(mover):
    return hvi.GDevs(mover, mover)


def gradient(prob, gdevs=None, n_MC=5, n_MC_chunk=None):
    """The loss and raw gradient of the second of an epoch's two real steps."""

    class Recorded(Exception):
        """Leaves the fit before it computes anything from its absurd values."""

    def leave(state):
        assert state.step == 2
        weights, q, rows = values(state.probo)
        raise Recorded(state.loss, (weights, q), rows or None)

    with pytest.raises(Recorded) as caught:
        solve_quietly(prob, recording(n_MC, n_MC_chunk), gdevs=gdevs, callback=leave)
    return caught.value.args


def compiled_steps(prob, gdevs, n_MC, n_MC_chunk=None, options=None):
    steps, args = internals.Steps(prob, recording(n_MC, n_MC_chunk), gdevs).program()
    return steps.lower(*args).compile(options)


@functools.cache
def gradient_on_host(prob, n_MC=5):
    return gradient(prob, n_MC=n_MC)


def check_gradient(prob, gdevs, n_MC=5, n_MC_chunk=None):
    there = gradient(prob, gdevs, n_MC, n_MC_chunk)
    for found, wanted in zip(there, gradient_on_host(prob, n_MC), strict=True):
        if wanted is not None:
            assert_same(found, wanted)


def check_only_zeta_crosses(gdevs):
    check_gradient(problem(), gdevs)
    steps, crossed = internals.Steps(problem(), recording(), gdevs), []
    M, P = devices_for(gdevs.gdev_M), devices_for(gdevs.gdev_P)
    assert [devices_of(held) for held in steps.held()] == [M, P]

    def watched(send):
        def method(zeta, place):
            crossed.append(([a.shape for a in jax.tree.leaves(zeta)], devices_of(zeta)))
            with jax.transfer_guard_device_to_device("allow"):
                return send(zeta, place)

        return method

    steps.run_one()
    with steps.wrapped_transfers(watched), jax.transfer_guard_device_to_device("disallow_explicit"):
        steps.run_one()
    zeta = [(1, 5), (2, 5, 6)]
    assert crossed == [(zeta, M), (zeta, P)]  # where the draws and their cotangent were computed
    assert [devices_of(held) for held in steps.held()] == [M, P]


def host_traffic(function, args, platform="cuda"):
    """Where a jitted function's code for a platform calls the host, or copies to it."""
    code = function.trace(*args).lower(lowering_platforms=(platform,)).as_text()
    assert "stablehlo.exponential" in code
    traffic = r"custom_call @\w*callback|stablehlo\.(?:infeed|outfeed|send|recv)|pinned_host"
    return re.findall(traffic, code)


def check_lowering(gdevs):
    def predict():
        hvi.predict_hvi(0, problem(), n_sample_pred=5, noise=True, gdevs=gdevs)

    steps = internals.Steps(problem(), recording(), gdevs).program()
    for function, args in (steps, *internals.prediction_programs(predict)):
        assert not host_traffic(function, args)


def solve_quietly(prob, solver, **options):
    return quietly(hvi.solve, prob, solver, **{"key": 0, "epochs": 2, "progress": False} | options)


def device_names(gdevs):
    """What `fit.info.devices` says of a placement."""

    def name(mover):
        names = ", ".join(sorted(f"{d.platform}:{d.id}" for d in devices_for(mover)))
        return f"{' and '.join(mover.splits)} over {names}" if hasattr(mover, "split") else names

    return {"M": name(gdevs.gdev_M), "P": name(gdevs.gdev_P)}


def fitted_values(fit):
    return fit.losses, *values(fit.probo)


def fits(gdevs):
    solvers = hvi.HybridPointSolver(), hvi.HybridPosteriorSolver(n_MC=5)
    return [solve_quietly(problem(), solver, gdevs=gdevs) for solver in solvers]


def predictions(prob, gdevs):
    options = {"n_sample_pred": 5, "gdevs": gdevs}
    return [
        hvi.predict_hvi(1, prob, noise=True, **options),
        hvi.sample_posterior(1, prob, **options),
        hvi.predict_point_hvi(prob, gdevs=gdevs),
        hvi.predict_summary(1, prob, noise=True, **options),
    ]


@functools.cache
def results_on_host():
    found = fits(None)
    return found, predictions(found[1].probo, None)


def check_every_call(gdevs, default_device):
    """Both solvers and all predictions give the host's results, and stray to no other device."""
    wanted_fits, wanted = results_on_host()
    with jax.default_device(default_device):
        found_fits, found = fits(gdevs), predictions(wanted_fits[1].probo, gdevs)
    for fit, reference in zip(found_fits, wanted_fits, strict=True):
        assert fit.info.devices == device_names(gdevs)
        assert_same(fitted_values(fit), fitted_values(reference), 1e-8)
    for prediction, reference in zip(found, wanted, strict=True):
        assert all(a.devices() == devices_for(gdevs.gdev_P) for a in jax.tree.leaves(prediction))
        assert_same(prediction, reference)
        assert devices_of(hvi.to_cpu(prediction)) == {hvi.cpu_device().device}


def check_components(gdevs):
    found, wanted = (
        hvi.elbo_components(0, problem(), n_MC=5, gdevs=g, gradient=True) for g in (gdevs, None)
    )
    assert_same(vars(found), vars(wanted))


def step_costs(compiled):
    """One device's floating-point operations and temporary bytes."""
    return np.array(
        [compiled.cost_analysis()["flops"], compiled.memory_analysis().temp_size_in_bytes]
    )


def check_mesh_shares_the_work(devices, split):
    """The gradient is the same, each device does its share, and no site table is sent around."""
    prob, n_MC = with_site_values(1021, 511), 63
    gdevs = both(hvi.device_mesh(devices, split))
    check_gradient(prob, gdevs, n_MC)
    # Fusion repeats cheap operations, more or less often with the shapes and XLA's version.
    unfused = {"xla_disable_hlo_passes": "fusion"}
    compiled = compiled_steps(prob, gdevs, n_MC, options=unfused)
    alone = step_costs(compiled_steps(prob, both(devices[0]), n_MC, options=unfused))
    assert (step_costs(compiled) < 1.25 * alone / len(devices)).all()
    sent = re.findall(r"= (.*) (?:all-reduce|all-gather|all-to-all)\S*\(", compiled.as_text())
    assert sent and not any("1021" in shapes for shapes in sent)


def wide(key, n_in, n_out, width=240):
    """No count of devices from 2 to 4 divides the longest axes of its large arrays."""
    return hvi.MLP.create(key, [n_in, width, width + 11, width, n_out])


@functools.cache
def wide_problem(effects=False):
    return problem(effects=effects).replace(g=wide)


def weight_bytes(prob):
    return sum(a.nbytes for a in jax.tree.leaves(prob.built.weights))


def bytes_by_device(arrays):
    held = collections.Counter()
    for shard in (shard for a in arrays for shard in a.addressable_shards):
        held[shard.device] += shard.data.nbytes
    return held


def check_mesh_shares_the_weights(devices, split):
    """The fit is the same, and each device holds and computes its share of the network."""
    prob = problem(47, 24).replace(g=functools.partial(wide, width=600))
    solver, gdevs = hvi.HybridPosteriorSolver(n_MC=5), both(hvi.device_mesh(devices, split))
    fit, alone = (solve_quietly(prob, solver, gdevs=g, epochs=10) for g in (gdevs, None))
    assert fit.info.devices == device_names(gdevs)
    assert_same(fitted_values(fit), fitted_values(alone), 1e-8)
    steps, share = internals.Steps(prob, solver, gdevs), weight_bytes(prob) / len(devices)
    steps.run_one()
    for arrays, copies in zip(steps.trained(), (1, 2), strict=True):  # Adam has two moments
        held = bytes_by_device(arrays)
        assert held.keys() == {*devices}
        assert all(1 <= size / (copies * share) < 1.05 for size in held.values())
    mesh, one = (
        function.lower(*args).compile()
        for function, args in (
            steps.program(),
            internals.Steps(prob, solver, both(devices[0])).program(),
        )
    )
    assert (step_costs(mesh) < 1.25 * step_costs(one) / len(devices)).all()
    sent = re.findall(r"= (.*) (?:all-\w+|collective|reduce-scatter)\S*\(", mesh.as_text())
    shapes = re.findall(r"\[([\d,]+)\]", "".join(sent))
    largest = max(math.prod(map(int, shape.split(","))) for shape in shapes)
    assert largest <= (611 + len(devices)) * prob.n_batch  # a layer's outputs, and never weights


def check_error_on_one_device(devices):
    gdevs, data = both(hvi.device_mesh(devices)), sites(11)
    supply = np.where(np.arange(11)[:, None] == 9, -1.0, data.xP["supply"])
    prob = problem(f=checked_pool).replace(train_data=data.replace(xP={"supply": supply}))
    for call in (
        lambda: solve_quietly(prob, recording(), gdevs=gdevs),
        lambda: hvi.predict_hvi(0, prob, n_sample_pred=5, gdevs=gdevs),
        lambda: hvi.elbo_components(0, prob, n_MC=5, gdevs=gdevs),
    ):
        with pytest.raises(Exception, match="negative supply"):
            call()
    check_gradient(problem(f=checked_pool), gdevs)  # the devices still work


def check_chunks_bound_memory(gdevs):
    prob = problem(96, 48)
    few, many = (compiled_steps(prob, gdevs, n_MC, n_MC_chunk=16) for n_MC in (16, 1024))
    assert step_costs(many)[1] <= 1.5 * step_costs(few)[1]
    assert_same(gradient(prob, gdevs, 1024, 16), gradient_on_host(prob, 1024))


def check_prediction_chunks(gdevs):
    options = {"n_sample_pred": 5, "noise": True}
    for predict in (hvi.predict_hvi, hvi.predict_summary):
        found = predict(0, problem(), gdevs=gdevs, chunk_size=4, **options)
        assert devices_of(found) == devices_for(gdevs.gdev_P if gdevs else hvi.identity)
        assert_same(found, predict(0, problem(), **options))


def check_auto():
    """A fit with "auto" takes the winner of the comparison, and gives the usual result."""
    solver = hvi.HybridPosteriorSolver(n_MC=5)
    found = hvi.compare_placements(problem(), solver)
    assert all(p.step > 0 and p.stage_M > 0 and p.stage_P > 0 for p in found.placements)
    with mock.patch(internals.NAMES["timed"], side_effect=AssertionError("timed again")):
        fit = solve_quietly(problem(), solver, gdevs="auto")
    assert fit.info.devices == device_names(found.best.gdevs)
    assert_same(fitted_values(fit), fitted_values(results_on_host()[0][1]), 1e-8)
    return found
