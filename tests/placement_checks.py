"""Checks of devices and meshes, run on virtual CPU devices in scale/ and on GPUs in gpu/.

They need 64-bit mode.
"""

import functools
import re
import warnings
from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import hvi
from hvi._devices.place import places_of
from hvi._fit.feeds import stored_feed
from hvi._fit.fitter import Fitter, particles_of
from hvi._fit.fused import Fused, compiled_steps
from hvi._fit.schedule import NEVER
from hvi._fit.step import Clock
from hvi._jax.random import key_words

# Moves nothing, and keeps the raw gradient as its state.
RECORDER = optax.GradientTransformation(
    lambda values: jax.tree.map(jnp.zeros_like, values),
    lambda gradient, state, values=None: (jax.tree.map(jnp.zeros_like, gradient), gradient),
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


def flat(tree):
    return np.concatenate([np.ravel(a) for a in jax.tree.leaves(tree)])


def assert_same(found, wanted, tolerance=1e-10):
    found, wanted = flat(found), flat(wanted)
    assert np.isfinite(wanted).all() and np.abs(wanted).max() > 0
    np.testing.assert_allclose(found, wanted, tolerance, 1e-3 * tolerance * np.abs(wanted).max())


def devices_of(tree):
    return {device for a in jax.tree.leaves(tree) for device in a.devices()}


def both(mover):
    return hvi.GDevs(mover, mover)


class Steps:
    """The real steps of a fit whose optimisers record the gradient."""

    def __init__(self, prob, gdevs=None, n_MC=5, n_MC_chunk=None):
        solver = hvi.HybridPosteriorSolver(RECORDER, n_MC, n_MC_chunk, alg_sites=RECORDER)
        self.places = places_of(gdevs)
        particles, words = particles_of(prob, solver, self.places), key_words(0)
        self.feed = feed = stored_feed(prob, particles, words)
        self.fitter = Fitter(prob, solver, particles, words, feed.shared)
        self.engine, self.block = self.fitter.engine, self.fitter.with_noise(feed.block(0), 0)

    def gradient(self, step=1):
        """The loss and raw gradient of a step. Step 1 has the smaller batch, if sizes differ."""
        losses, (j, i) = [], divmod(step, self.feed.length)
        block = self.fitter.with_noise(self.feed.block(j), step - i) if j else self.block
        self.engine.run(block, Clock(step - i, i, i + 1, NEVER, 1, False), losses)
        carry, own = self.fitter.snapshot(), self.fitter.stepper.row_size
        return losses[0], carry.state, None if carry.table is None else carry.table[:, own:]

    def program(self):
        """The jitted run of fused steps, and its arguments."""
        engine, times = self.engine, np.array(Clock(0, 0, 1, NEVER, 1, False), np.int32)
        assert isinstance(engine, Fused)
        args = engine.carry, engine.constants, engine.given, self.block, times
        return compiled_steps(self.fitter.stepper), args

    def compiled(self):
        steps, args = self.program()
        return steps.lower(*args).compile()


@functools.cache
def gradient_on_host(prob, n_MC=5):
    return Steps(prob, n_MC=n_MC).gradient()


def check_gradient(prob, gdevs, n_MC=5, n_MC_chunk=None):
    steps = Steps(prob, gdevs, n_MC, n_MC_chunk)
    for found, wanted in zip(steps.gradient(), gradient_on_host(prob, n_MC), strict=True):
        if wanted is not None:
            assert_same(found, wanted)
    return steps


def check_only_zeta_crosses(gdevs):
    steps = check_gradient(problem(), gdevs)
    M, P, engine = set(steps.places.M.devices), set(steps.places.P.devices), steps.engine
    assert devices_of((engine.carry, engine.constants, steps.block.M)) == M
    assert devices_of((engine.given, steps.block.P)) == P
    crossed = []

    def watched(send):
        def method(zeta):
            crossed.append(([a.shape for a in zeta], devices_of(zeta)))
            with jax.transfer_guard_device_to_device("allow"):
                return send(zeta)

        return method

    engine.to_P, engine.to_M = watched(engine.to_P), watched(engine.to_M)
    with jax.transfer_guard_device_to_device("disallow_explicit"):
        steps.gradient()
    zeta = [(1, 5), (2, 5, 6)]
    assert crossed == [(zeta, M), (zeta, P)]  # where the draws and their cotangent were computed
    assert devices_of(engine.carry) == M


def check_no_host_traffic(function, args):
    """A jitted function lowers for CUDA, and its code never calls or copies to the host."""
    code = jax.export.export(function, platforms=["cuda"])(*args).mlir_module()
    assert "stablehlo.exponential" in code
    assert not re.search(r"custom_call @\w*callback|stablehlo\.(infeed|outfeed|send|recv)", code)
    assert "pinned_host" not in code


def check_lowering(gdevs):
    from hvi._predict import draws, outputs

    check_no_host_traffic(*Steps(problem(), gdevs).program())
    seen = []

    def exported(compile_stage):
        def stage(*settings):
            def call(*args):
                seen.append(compile_stage)
                check_no_host_traffic(compile_stage(*settings), args)
                return compile_stage(*settings)(*args)

            return call

        return stage

    with (
        mock.patch.object(draws, "compiled_draws", exported(draws.compiled_draws)),
        mock.patch.object(outputs, "compiled_outputs", exported(outputs.compiled_outputs)),
    ):
        hvi.predict_hvi(0, problem(), n_sample_pred=5, noise=True, gdevs=gdevs)
    assert len(set(seen)) == 2


def solve_quietly(prob, solver, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", hvi.ConvergenceWarning)
        return hvi.solve(prob, solver, **{"key": 0, "epochs": 2, "progress": False} | options)


def fitted_values(fit):
    return fit.losses, fit.probo.built.weights, fit.probo.state.q, fit.probo.state.rows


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
    (wanted_fits, wanted), places = results_on_host(), places_of(gdevs)
    with jax.default_device(default_device):
        found_fits, found = fits(gdevs), predictions(wanted_fits[1].probo, gdevs)
    for fit, reference in zip(found_fits, wanted_fits, strict=True):
        assert fit.info.devices == {"M": str(places.M), "P": str(places.P)}
        assert_same(fitted_values(fit), fitted_values(reference), 1e-8)
    for prediction, reference in zip(found, wanted, strict=True):
        assert all(a.devices() == set(places.P.devices) for a in jax.tree.leaves(prediction))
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
    prob, n_MC = problem(1021, 511, effects=True), 63
    steps = check_gradient(prob, both(hvi.device_mesh(devices, split)), n_MC)
    compiled = steps.compiled()
    alone = step_costs(Steps(prob, both(devices[0]), n_MC).compiled())
    assert (step_costs(compiled) < 1.25 * alone / len(devices)).all()
    sent = re.findall(r"= (.*) (?:all-reduce|all-gather|all-to-all)\S*\(", compiled.as_text())
    assert sent and not any("1021" in shapes for shapes in sent)


def check_error_on_one_device(devices):
    gdevs, data = both(hvi.device_mesh(devices)), sites(11)
    supply = np.where(np.arange(11)[:, None] == 9, -1.0, data.xP["supply"])
    prob = problem(f=checked_pool).replace(train_data=data.replace(xP={"supply": supply}))
    for call in (
        lambda: solve_quietly(prob, hvi.HybridPosteriorSolver(RECORDER, 5), gdevs=gdevs),
        lambda: hvi.predict_hvi(0, prob, n_sample_pred=5, gdevs=gdevs),
        lambda: hvi.elbo_components(0, prob, n_MC=5, gdevs=gdevs),
    ):
        with pytest.raises(Exception, match="negative supply"):
            call()
    check_gradient(problem(f=checked_pool), gdevs)  # the devices still work


def check_chunks_bound_memory(gdevs):
    prob = problem(96, 48)
    few, many = (Steps(prob, gdevs, n_MC, n_MC_chunk=16) for n_MC in (16, 1024))
    assert step_costs(many.compiled())[1] <= 1.5 * step_costs(few.compiled())[1]
    assert_same(many.gradient(), gradient_on_host(prob, 1024))


def check_prediction_chunks(gdevs):
    options = {"n_sample_pred": 5, "noise": True}
    for predict in (hvi.predict_hvi, hvi.predict_summary):
        found = predict(0, problem(), gdevs=gdevs, chunk_size=4, **options)
        assert devices_of(found) == set(places_of(gdevs).P.devices)
        assert_same(found, predict(0, problem(), **options))


def check_auto():
    """A fit with "auto" takes the winner of the comparison, and gives the usual result."""
    solver = hvi.HybridPosteriorSolver(n_MC=5)
    found = hvi.compare_placements(problem(), solver)
    assert all(p.step > 0 and p.stage_M > 0 and p.stage_P > 0 for p in found.placements)
    with mock.patch("hvi._fit.placements._timed", side_effect=AssertionError("timed again")):
        fit = solve_quietly(problem(), solver, gdevs="auto")
    best = places_of(found.best.gdevs)
    assert fit.info.devices == {"M": str(best.M), "P": str(best.P)}
    assert_same(fitted_values(fit), fitted_values(results_on_host()[0][1]), 1e-8)
    return found
