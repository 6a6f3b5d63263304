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
    "OneKernel": "hvi._jax.loops.one_kernel.OneKernel",
    "InBlocks": "hvi._jax.loops.blocks.InBlocks",
    "equations": "hvi._jax.jaxpr.equations",
    "side_by_side": "hvi._devices.threads.side_by_side",
    "ELEMENTARY_FORMULAS": "hvi._jax.loops.elementary.FORMULAS",
    "default_transform": "hvi._model.priors.default_transform",
    "joined_rows": "hvi._data.joining.joined_rows",
    "follow": "hvi._jax.dependence.follow",
    "tail_shape": "hvi._analysis.pareto.tail_shape",
    "constants_left_out": "hvi._analysis.constants.constants_left_out",
    "at_odds_with_prior": "hvi._checks.conflict.at_odds_with_prior",
    "robust_scores": "hvi._checks.outliers.robust_scores",
    "furthest_by_chance": "hvi._checks.outliers.furthest_by_chance",
    "misses": "hvi._checks.replicates.misses",
    "Stream": "hvi._checks.replicates.Stream",
    "weighted_draws": "hvi._checks.tails.weighted_draws",
    "Evaluated": "hvi._checks.tails.Evaluated",
    "mixing": "hvi._chains.mixing.mixing",
    "warn_of_members": "hvi._chains.ensemble._warn",
    "summarise_on_host": "hvi._predict.summaries.on_host",
    "summarise_on_device": "hvi._predict.summaries.on_device",
    "build_from_record": "hvi._storage.catalogue.build",
    "record_of": "hvi._storage.catalogue.record_of",
    "CATALOGUE_PRIORS": "hvi._storage.catalogue._PRIORS",
    "ACTIVATIONS": "hvi._model.network.ACTIVATIONS",
    "NetworkSpread": "hvi._guide.state.NetworkSpread",
    "shared_interrupt": "hvi._devices.threads._shared_interrupt",
    # Replaced, so that a small input takes the way of a large one.
    "CHUNK_BYTES": "hvi._predict.evaluate._CHUNK_BYTES",
    "PREDICTED_BYTES": "hvi._predict.predict._CHUNK_BYTES",
    "HELD_BYTES": "hvi._predict.predict._HELD_BYTES",
    "LONG_BYTES": "hvi._predict.predict._LONG_BYTES",
    "MOST_SIMULATED_SITES": "hvi._analysis.predictive._MOST_SITES",
    "SCORED_AT_ONCE": "hvi._analysis.scores._NUMBERS_AT_ONCE",
    "SAVED_BLOCK_BYTES": "hvi._storage.archive._BLOCK_BYTES",
    "MOST_UNCERTAIN": "hvi._guide.site_effects.laplace._MOST_WEIGHTS",
    "MOST_IN_OUTPUT_LAYER": "hvi._guide.site_effects.laplace._MOST_IN_ONE_ARRAY",
    "FEW_STEPS": "hvi._fit.feeds._FEW_STEPS",
    "MOST_STEPS": "hvi._fit.feeds._MOST_STEPS",
    "LEVEL_STEPS": "hvi._fit.hooks._LEVEL_STEPS",
    "still_falling": "hvi._fit.hooks.still_falling",
    "find_scatter": "hvi._checks.variation.find_scatter",
    "host_memory": "hvi._devices.placement.host_memory",
    # Replaced, so that sites get the noise that earlier releases gave them.
    "identities": "hvi._predict.selection._identities",
    # Replaced, to spoil what a fit has found.
    "ready_for_visits": "hvi._fit.messages.visiting._ready",
    # Replaced, to stand for another machine.
    "CGROUP_MEMBERSHIP": "hvi._devices.memory._MEMBERSHIP",
    "CGROUP_MOUNT": "hvi._devices.memory._MOUNT",
    "accepted_cpu_options": "hvi._jax.tuning._accepted",
    "sites_cotangent": "hvi._fit.messages.likelihoods.cotangent",
    "results_at": "hvi._predict.predict.results_at",
    # Replaced, so that no test depends on a clock.
    "SECONDS_PER_RUN": "hvi._fit.loop._SECONDS_PER_RUN",
    "available_placements": "hvi._fit.placement.available_placements",
    "timed": "hvi._fit.placement._timed",
    "reviews_act": "hvi._fit.messages.trainer.Reviews.act",
    "trial_step": "hvi._fit.trials.GradientTrial.step",
}


def __getattr__(name):
    if name not in NAMES:
        raise AttributeError(name)
    return pkgutil.resolve_name(NAMES[name])


def patch(monkeypatch, name, value):
    monkeypatch.setattr(NAMES[name], value)


# A GPU, where there is none.


def emulate_kernels(monkeypatch):
    """Run the bodies of GPU kernels as plain JAX, a block of threads at a time."""
    from jax.experimental import pallas

    from hvi._jax.loops import kernels

    def constant(number):
        return jnp.full(kernels.THREADS, number)

    def launch(body, grid, inputs, outputs):
        def at_block(*refs):
            columns = pallas.ds(pallas.program_id(1) * kernels.THREADS, kernels.THREADS)
            body(kernels.ThreadBlock(pallas.program_id(0), columns, constant), *refs)

        return pallas.pallas_call(at_block, outputs, grid=grid, interpret=True)(*inputs)

    monkeypatch.setattr(kernels, "launch", launch)


def skip_trials(monkeypatch):
    """Use kernels untried, so that they can be lowered for a card that is not there."""
    monkeypatch.setattr(f"{NAMES['OneKernel']}._try", lambda *_: None)


def pretend_gpu(monkeypatch, free_bytes):
    """The second CPU device, which hvi then takes for a GPU with so much memory."""
    from hvi._devices.placement import Place

    device, memory = jax.devices("cpu")[1], Place.memory
    platform = property(lambda place: "gpu" if place.devices[0] == device else "cpu")
    monkeypatch.setattr(Place, "platform", platform)
    monkeypatch.setattr(Place, "memory", lambda p: free_bytes if device in p.devices else memory(p))
    emulate_kernels(monkeypatch)
    return device


# The model and the guide.


def fan_in(prob, array):
    return prob.model.network.fan_in(array.shape)


def covariance_factors(prob):
    """L of the globals, and of each fitted site."""
    from hvi._problem.problem import fitted_of

    fitted, n_P, n_M = fitted_of(prob), len(prob.theta_P), len(prob.theta_M)
    ((_, batch),) = fitted.chunks(np.arange(prob.n_site), prob.n_site)
    batch = batch._replace(rows=fitted.rows_at(batch.number))

    def drawn(eps_P, eps_M):
        noise = fitted.guide.noise(1, prob.n_site, {"P": eps_P[:, None], "M": eps_M[:, None]})
        zeta = fitted.guide.draw(fitted.values, batch, noise)[0]
        return zeta.P[:, 0], zeta.M[:, 0].T

    zeros = (np.zeros(n, prob.dtype) for n in (n_P, n_M))
    (L_P, _), (_, L_M) = jax.jit(jax.jacfwd(drawn, (0, 1)))(*zeros)
    return np.asarray(L_P), np.asarray(L_M)


# The steps of a fit.


def _particles(prob, solver, gdevs):
    from hvi._devices.placement import places_of
    from hvi._fit.solvers import particles_of

    return particles_of(solver, prob.model, places_of(gdevs))


def _seed(key):
    from hvi._jax.random import seed_of

    return seed_of(key)


def noise_of_a_pair(prob, key):
    """That of `elbo_components` with two draws, as its `eps`."""
    particles = _particles(prob, hvi.HybridPosteriorSolver(n_MC=2), None)
    noise = particles.noise(_seed(key), 0, 0, np.arange(prob.n_site, dtype=np.uint32))
    return np.asarray(noise["P"]).T, np.moveaxis(noise["M"], 0, -1)


def has_guard_against_errors(prob):
    """Whether each device of a mesh runs the model on its own, so that it can raise."""
    from hvi._objective.gradient import needs_guard

    mesh = hvi.device_mesh(jax.devices("cpu")[:2])
    objective = _particles(prob, hvi.HybridPosteriorSolver(), hvi.GDevs(mesh, mesh)).objective
    return needs_guard(objective, prob.prepare(prob.train_data))


def splits_stage_M(trial):
    """Whether a placement that is being timed has stage M on a mesh."""
    return bool(trial._fit.objective.places.M.split)


class Steps:
    """The first block of steps of a fit, as `solve` sets it up."""

    def __init__(self, prob, solver, gdevs=None):
        from hvi._fit.feeds import stored_feed
        from hvi._fit.gradient import GradientTrainer
        from hvi._fit.step import Clock

        particles = _particles(prob, solver, gdevs)
        feed = stored_feed(prob, particles, _seed(0))
        self._fit = GradientTrainer(prob, solver, particles, _seed(0), feed)
        self._block, self._clock = self._fit.make_block(0), Clock(0, 0, 1)

    def run_one(self):
        from hvi._fit.engines import Run

        self._fit.engine.run(self._fit.state, Run(self._fit.constants, self._block, self._clock))

    def held(self):
        """The arrays that stage M and stage P of a staged fit hold."""
        return (self._fit.state.carry, self._fit.constants, self._block.M), self._block.P

    def trained(self):
        """The arrays of the shared values, and those of their optimiser's state."""
        carry = self._fit.state.carry
        return jax.tree.leaves(carry.shared), jax.tree.leaves(carry.state)

    def wrapped_transfers(self, wrap):
        """A context in which arrays go between the stages by `wrap(send)`."""
        from hvi._fit import engines

        return mock.patch.object(engines, "send", wrap(engines.send))

    def noise(self):
        """The globals' noise, the first step's for the sites (par, particle, site), its weights."""
        batch, noise, _ = self._block.M
        return noise["P"], np.asarray(noise["M"])[0], np.asarray(batch.weight[0])

    def program(self):
        """The jitted run of fused steps, and its arguments."""
        fit, times = self._fit, np.array(self._clock, np.int32)
        return fit.engine.compiled({}), (
            fit.state.carry,
            fit.constants,
            self._block,
            times,
        )


def first_reads(prob, solver, gdevs):
    """The sites that this process reads from disk for the first step, and that step's batch."""
    from hvi._fit.feeds import stored_feed

    seen, load = [], hvi.SiteData.load

    def noted(data, which):
        seen.append(which.tolist())
        return load(data, which)

    with mock.patch(NAMES["MOST_STEPS"], 1):
        feed = stored_feed(prob, _particles(prob, solver, gdevs), _seed(0))
        with mock.patch.object(hvi.SiteData, "load", noted):
            feed.block(0)
            feed.close()
    return seen[0], feed.shuffle.sites(0, 1)[0].tolist()


def online_batches(prob, solver, simulator, n_site, gdevs):
    """The simulated arrays that stage M and stage P get for the first block of steps."""
    from hvi._fit.feeds import OnlineFeed

    block = OnlineFeed(prob, _particles(prob, solver, gdevs), _seed(0), simulator, n_site).block(0)
    return block.M, block.P


# Prediction and HMC.


def prediction_programs(predict):
    """The jitted functions that `predict()` calls, each with its arguments."""
    from hvi._jax.programs import Programs

    seen, jit = [], Programs.jit

    def watched(programs, fn, *static, **options):
        compiled = jit(programs, fn, *static, **options)
        if fn.__name__ not in ("_posterior_draws", "_results"):
            return compiled
        return lambda *args: seen.append((compiled, args)) or compiled(*args)

    with mock.patch.object(Programs, "jit", watched):
        predict()
    assert len(seen) == 2
    return seen


def program_arrays(work, devices):
    """`work()`, and the arguments and results of the programs that it runs on any of `devices`.

    Each is the program's name, the array's shape, and the shape of one device's part.
    """
    from hvi._jax.programs import Programs

    seen, jit = set(), Programs.jit

    def watched(programs, fn, *static, **options):
        compiled = jit(programs, fn, *static, **options)

        def call(*args):
            arrays = jax.tree.leaves((args, results := compiled(*args)))
            placed = [a for a in arrays if hasattr(a, "sharding")]  # a tracer has none
            if any(a.sharding.device_set & {*devices} for a in placed):
                seen.update((fn.__name__, a.shape, a.sharding.shard_shape(a.shape)) for a in placed)
                seen.update(
                    (fn.__name__, a.shape, a.shape) for a in arrays if type(a) is np.ndarray
                )
            return results

        return mock.Mock(wraps=compiled, side_effect=call)

    with mock.patch.object(Programs, "jit", watched):
        return work(), seen


def product_precisions(work):
    """For each of hvi's programs that `work()` runs, the precisions of its matrix products."""
    from jax.extend.core import jaxprs_in_params

    from hvi._jax.programs import Programs

    seen, jit = {}, Programs.jit

    def precisions(jaxpr):
        for eqn in jaxpr.eqns:
            if eqn.primitive.name == "dot_general":
                yield from eqn.params["precision"] or [None]
            for inner in jaxprs_in_params(eqn.params):
                yield from precisions(inner)

    def watched(programs, fn, *static, **options):
        compiled = jit(programs, fn, *static, **options)

        def call(*args):
            seen.setdefault(fn.__name__, set()).update(precisions(compiled.trace(*args).jaxpr))
            return compiled(*args)

        return mock.Mock(wraps=compiled, side_effect=call)

    with mock.patch.object(Programs, "jit", watched):
        work()
    return seen


def hmc_potentials(prob, count=5):
    """Some zeta (draw, variable), and the potential at each."""
    from hvi._chains.nuts import Whitened, target_of

    objective = _particles(prob, hvi.HybridPosteriorSolver(), None).objective

    @jax.jit
    def at(target, eps):
        whitened = Whitened(objective, target)
        zeta = jax.vmap(lambda e: jnp.concatenate([a.ravel() for a in whitened.zeta(e)]))(eps)
        return zeta, jax.vmap(whitened.potential)(eps)

    size = len(prob.theta_P) + len(prob.theta_M) * prob.n_site
    return jax.device_get(at(target_of(prob), np.random.default_rng(1).normal(size=(count, size))))


def process_gradient(prob, zeta_P, zeta_M):
    """The gradient of stage P's mean loss at these draws of all sites."""
    from hvi._devices.placement import host_places
    from hvi._model.parameters import Zeta
    from hvi._objective.gradient import cotangent
    from hvi._objective.loss import Objective
    from hvi._predict.selection import select

    batch = select(prob).chunk(0, prob.n_site, observed=True).batch.for_P
    weights = np.full(zeta_P.shape[1], 1 / zeta_P.shape[1], zeta_P.dtype)
    objective = Objective(prob.model, host_places())
    return cotangent(objective, Zeta(zeta_P, zeta_M), batch, weights)[1].zeta


def shaken(precision, push, eps, least):
    """A site's draw from the normal with these natural parameters, and its log Jacobian."""
    from hvi._guide.site_effects.latents import _shaken

    return _shaken(*(jnp.asarray(a, "f4") for a in (precision, push, eps, least)))


def draw_sizes_without_chains(monkeypatch):
    """Draw the sds and ranges of shared effects as a fit does that is too large for chains."""
    monkeypatch.setattr("hvi._population.draws.PLANS", ())


def long_run_variance(scores):
    from hvi._fit.tempering import autocovariances, long_run_variance

    return long_run_variance(autocovariances(scores))


def compile_the_sites_work(monkeypatch):
    """As a large fit does, and any on an accelerator."""
    monkeypatch.setattr("hvi._fit.messages.workers._WORTH_COMPILING", 0)
