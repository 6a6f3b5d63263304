"""Every use that the tests make of hvi's private modules.

Tests show what they can through the public API. The rest comes through here, and is imported
only when it is used, so that a moved name fails the tests that need it and no others.
"""

import pkgutil
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import hvi

# `internals.name` gives one of these, and `internals.patch` replaces it.
NAMES = {
    # Tested on their own.
    "map_trailing": "hvi._jax.trailing.map_trailing",
    "with_quick_powers": "hvi._jax.powers.with_quick_powers",
    "tail_shape": "hvi._analysis.pareto.tail_shape",
    "mixing": "hvi._chains.mixing.mixing",
    "warn_of_members": "hvi._chains.ensemble._warn",
    "with_network_spread": "hvi._fit.laplace.with_network_spread",
    "summarise_on_host": "hvi._predict.predict_summary.on_host",
    "summarise_on_device": "hvi._predict.predict_summary.on_device",
    "build_from_record": "hvi._storage.catalogue.build",
    "record_of": "hvi._storage.catalogue.record_of",
    "CATALOGUE_PRIORS": "hvi._storage.catalogue._PRIORS",
    "ACTIVATIONS": "hvi._model.mlp.ACTIVATIONS",
    "NetworkSpread": "hvi._guide.state.NetworkSpread",
    "shared_interrupt": "hvi._fit.interrupts.shared_interrupt",
    # Replaced, so that a small input takes the way of a large one.
    "CHUNK_BYTES": "hvi._predict.shares._CHUNK_BYTES",
    "SCORED_AT_ONCE": "hvi._analysis.scores._NUMBERS_AT_ONCE",
    "SAVED_BLOCK_BYTES": "hvi._storage.archive._BLOCK_BYTES",
    "FEW_STEPS": "hvi._fit.feeds._FEW_STEPS",
    "MOST_STEPS": "hvi._fit.feeds._MOST_STEPS",
    "LEVEL_STEPS": "hvi._fit.schedule._LEVEL_STEPS",
    "still_falling": "hvi._fit.schedule.still_falling",
    "host_memory": "hvi._devices.place.host_memory",
    # Replaced, so that no test depends on a clock.
    "chosen_placements": "hvi._fit.placements._chosen",
    "available_placements": "hvi._fit.placements.available_placements",
    "timed": "hvi._fit.placements._timed",
    "trial_step": "hvi._fit.placements._Trial.step",
}


def __getattr__(name):
    if name not in NAMES:
        raise AttributeError(name)
    return pkgutil.resolve_name(NAMES[name])


def patch(monkeypatch, name, value):
    monkeypatch.setattr(NAMES[name], value)


# The model and the guide.


def fan_in(prob, array):
    return prob.model.network.fan_in(array.shape)


def covariance_factors(prob):
    """L of the globals, and of each fitted site."""
    from hvi._guide.families import Gaussian

    built, pars, q = prob.built, prob.model.pars, prob.state.q
    xM = prob.prepare(prob.train_data, observed=False).xM.T
    means = prob.model.predict(built.weights, built.frozen, xM, q["mu_P"], None)
    rows = {name: a.T for name, a in prob.state.rows.items()} or None
    site = prob.approx.site_gaussian(pars, q, rows, means)
    of_P = Gaussian(q["log_var_P"], q["rho_P"], pars.blocks_P)
    return np.asarray(of_P.factor()), np.asarray(site.spread.factor())


# The steps of a fit.


def _particles(prob, solver, gdevs):
    from hvi._devices.place import places_of
    from hvi._fit.fitter import particles_of

    return particles_of(prob, solver, places_of(gdevs))


def _words(key):
    from hvi._jax.random import key_words

    return key_words(key)


def has_guard_against_errors(prob):
    """Whether steps on a mesh are preceded by a run that lets the model raise."""
    from hvi._fit.probe import may_raise

    return may_raise(prob, _particles(prob, hvi.HybridPosteriorSolver(), None).objective)


def splits_stage_M(trial):
    """Whether a placement that is being timed has stage M on a mesh."""
    return bool(trial._fitter.stepper.objective.places.M.split)


class Steps:
    """The first block of steps of a fit, as `solve` sets it up."""

    def __init__(self, prob, solver, gdevs=None):
        from hvi._fit.feeds import stored_feed
        from hvi._fit.fitter import Fitter
        from hvi._fit.schedule import NEVER
        from hvi._fit.step import Clock

        particles = _particles(prob, solver, gdevs)
        feed = stored_feed(prob, particles, _words(0))
        self._fitter = Fitter(prob, solver, particles, _words(0), feed.shared)
        self._engine, self._block = self._fitter.engine, self._fitter.with_noise(feed.block(0), 0)
        self._clock = Clock(0, 0, 1, NEVER, 1, False)

    def run_one(self):
        self._engine.run(self._block, self._clock, [])

    def held(self):
        """The arrays that stage M and stage P of a staged fit hold."""
        engine, block = self._engine, self._block
        return (engine.carry, engine.constants, block.M), (engine.given, block.P)

    def wrap_transfers(self, wrap):
        """Replace each of the two functions that send arrays between the stages by `wrap(it)`."""
        self._engine.to_P, self._engine.to_M = wrap(self._engine.to_P), wrap(self._engine.to_M)

    def noise(self):
        """The globals' noise, the first step's for the sites (par, particle, site), its weights."""
        eps = self._block.M.eps
        return eps.P, np.asarray(eps.M)[0], np.asarray(self._block.M.weight[0])

    def program(self):
        """The jitted run of fused steps, and its arguments."""
        from hvi._fit.fused import Fused, compiled_steps

        engine, times = self._engine, np.array(self._clock, np.int32)
        assert isinstance(engine, Fused)
        args = engine.carry, engine.constants, engine.given, self._block, times
        return compiled_steps(self._fitter.stepper), args


def first_reads(prob, solver, gdevs):
    """The sites that this process reads from disk for the first step, and that step's batch."""
    from hvi._fit.feeds import stored_feed

    seen, load = [], hvi.SiteData.load

    def noted(data, which):
        seen.append(which.tolist())
        return load(data, which)

    with mock.patch(NAMES["MOST_STEPS"], 1):
        feed = stored_feed(prob, _particles(prob, solver, gdevs), _words(0))
        with mock.patch.object(hvi.SiteData, "load", noted):
            feed.block(0)
            feed.close()
    return seen[0], feed.batches.sites(0, 1)[0].tolist()


def online_batches(prob, solver, simulator, n_site, gdevs):
    """The simulated arrays that stage M and stage P get for the first block of steps."""
    from hvi._fit.online import OnlineFeed

    block = OnlineFeed(prob, _particles(prob, solver, gdevs), _words(0), simulator, n_site).block(0)
    return block.M, block.P


# Prediction and HMC.


def prediction_programs(predict):
    """The jitted functions that `predict()` calls, each with its arguments."""
    from hvi._predict import draws, outputs

    seen = []

    def watched(compile_stage):
        def stage(*settings):
            def call(*args):
                seen.append((compile_stage(*settings), args))
                return compile_stage(*settings)(*args)

            return call

        return stage

    with (
        mock.patch.object(draws, "compiled_draws", watched(draws.compiled_draws)),
        mock.patch.object(outputs, "compiled_outputs", watched(outputs.compiled_outputs)),
    ):
        predict()
    assert len(seen) == 2
    return seen


def hmc_potentials(prob, count=5):
    """Some zeta (draw, variable), and the potential at each."""
    from hvi._chains.whitened import Whitened, target_of

    objective = _particles(prob, hvi.HybridPosteriorSolver(), None).objective

    @jax.jit
    def at(target, eps):
        whitened = Whitened(objective, target)
        zeta = jax.vmap(lambda e: jnp.concatenate([a.ravel() for a in whitened.zeta(e)]))(eps)
        return zeta, jax.vmap(whitened.potential)(eps)

    size = len(prob.theta_P) + len(prob.theta_M) * prob.n_site
    return jax.device_get(at(target_of(prob), np.random.default_rng(1).normal(size=(count, size))))
