"""NumPyro's NUTS over devices, in coordinates in which the fitted posterior is standard normal.

    zeta_P = mu_P + L_P eps_P,      zeta_i = m_i + B (zeta_P - mu_P) + L_i eps_i

The map is triangular with a constant diagonal, also where m_i depends on zeta_P. So its Jacobian
is a constant, and the potential of eps is stage P's loss at zeta. Arrays end in (1, site).
"""

from __future__ import annotations

import dataclasses
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from hvi._data.batch import Batch, take
from hvi._devices.hosts import Hosts
from hvi._devices.placement import WHOLE, Axes, Place
from hvi._devices.threads import deferred_interrupt
from hvi._fit.callbacks import ProgressBar
from hvi._guide.latents import GLOBALS, SITES
from hvi._guide.state import Values
from hvi._jax.programs import Programs, program
from hvi._jax.random import key_of
from hvi._model.parameters import Zeta
from hvi._objective.loss import Objective, stage_P
from hvi._predict.selection import select
from hvi._problem.problem import HybridProblem, fitted_of
from hvi._types import Array, PyTree, Scalar, Seed

_BY_CHAIN = Axes(particles=0)
_LONGEST_RUN, _SECONDS_PER_RUN = 32, 0.5  # how long Ctrl-C and the progress bar may have to wait
_START_SCALES = (1.0, 0.5, 0.25, 0.0)


class Target(NamedTuple):
    """The arrays of a fitted problem, with all of its sites. `shared` is for the coordinates."""

    values: Values
    batch: Batch
    shared: Any = None


def target_of(prob: HybridProblem) -> Target:
    fitted, batch = fitted_of(prob), select(prob).chunk(0, prob.n_site, observed=True).batch
    rows = {name: take(a) for name, a in fitted.started_rows(Hosts(1, 0)).items()}
    return Target(fitted.values, batch._replace(rows=rows))


class Coordinates(ABC):
    """Functions of a flat vector eps, of this `size`. Make it outside of any loop."""

    size: int

    @abstractmethod
    def kept(self, eps: Float[Array, " size"]) -> Float[Array, " value"]:
        """zeta, flat and with the globals first; and after it any further unknowns."""

    @abstractmethod
    def potential(self, eps: Float[Array, " size"]) -> Scalar:
        """Minus the log posterior density, up to a constant, in the type of `eps`."""


class Whitened(Coordinates):
    """Latents other than the globals and the sites stay at their centres."""

    def __init__(self, objective: Objective, target: Target) -> None:
        self._objective, self._target, guide = objective, target, objective.guide
        self._n_P, self._n_site = len(guide.pars.P), len(target.batch.number)
        self.size = self._n_P + len(guide.pars.M) * self._n_site
        shared, _ = guide.draw_shared(target.values, guide.noise(1, self._n_site, {}))
        self._trace = guide.trace_at(shared, target.batch)
        self.centre, self.slope = jax.linearize(self._drawn, jnp.zeros(self.size, guide.g.dtype))

    def _drawn(self, eps: Float[Array, " size"]) -> Zeta:
        guide, (of_P, of_M) = self._objective.guide, jnp.split(eps, [self._n_P])
        noise = {GLOBALS: of_P[:, None], SITES: of_M.reshape(-1, 1, self._n_site)}
        return guide.draw(*self._target[:2], guide.noise(1, self._n_site, noise))[0]

    def zeta(self, eps: Float[Array, " size"]) -> Zeta:
        """The parameters on the unconstrained scale."""
        guide, eps = self._objective.guide, eps.astype(self._objective.model.dtype)
        zeta = jax.tree.map(jnp.add, self.centre, self.slope(eps))
        if not guide.pars.pbm_covars:
            return zeta
        # The network is not linear in the globals. A shift by them leaves the Jacobian alone.
        of_P = jnp.where(np.arange(self.size) < self._n_P, eps, 0)
        return zeta._replace(M=self._drawn(of_P).M + self.slope(eps - of_P).M)

    def kept(self, eps: Float[Array, " size"]) -> Float[Array, " value"]:
        return jnp.concatenate([a.ravel() for a in self.zeta(eps)])

    def potential(self, eps: Float[Array, " size"]) -> Scalar:
        zeta, guide = self.zeta(eps), self._objective.guide
        total = stage_P(self._objective, zeta, self._target.batch, np.ones(1, guide.g.dtype)).total
        draws = self._trace.draws | {GLOBALS: zeta.P, SITES: list(zeta.M)}
        own = eps[self._n_P :].reshape(-1, 1, self._n_site).astype(guide.g.dtype)
        trace = dataclasses.replace(
            self._trace, draws=draws, noise=self._trace.noise | {SITES: own}
        )
        # A learned prior, which stage M holds in a fit.
        learned = sum(one.neg_log_prior(trace) for one in guide.latents if one.replaces_priors)
        return (total + jnp.sum(jnp.asarray(learned, total.dtype))).astype(eps.dtype)


@program()
def fitted_moments(objective: Objective, target: Target) -> tuple[Zeta, Zeta]:
    """The fitted posterior's means and sds, as far as it is linear in its noise."""
    whitened, model = Whitened(objective, target), objective.model
    # No site's noise reaches another site, so one direction serves a parameter at all sites.
    repeats = [1] * len(model.pars.P) + [len(target.batch.number)] * len(model.pars.M)
    directions = jnp.repeat(jnp.eye(len(repeats), dtype=model.dtype), np.array(repeats), axis=1)
    slopes = jax.vmap(whitened.slope)(directions)
    return whitened.centre, jax.tree.map(lambda a: jnp.sqrt(jnp.sum(a * a, axis=0)), slopes)


class Transitions(NamedTuple):
    """What is kept of each transition, as (chain, draw, ...). `zeta` is `Coordinates.kept`."""

    zeta: Any
    potential: Any
    diverging: Any
    n_step: Any
    accept_prob: Any
    step_size: Any
    energy: Any


@dataclass(frozen=True)
class Nuts:
    """The sampler's settings. `objective` is that of one device, and `place` holds the chains."""

    objective: Objective
    place: Place
    n_warmup: int
    target_accept: float
    max_tree_depth: int
    coordinates: Callable[[Objective, Target], Coordinates] = Whitened

    @property
    def programs(self) -> Programs:
        return self.objective.programs

    def kernel(
        self, whitened: Coordinates, seed: Seed, scale: Scalar | float
    ) -> tuple[Any, Callable[..., Any]]:
        """A chain's start, at a draw from the fit shrunk by `scale`, and the transition."""
        from numpyro.infer.hmc import hmc

        start, transition = hmc(potential_fn=whitened.potential, algo="NUTS")
        for_start, for_chain = jax.random.split(key_of(seed))
        state = start(
            scale * jax.random.normal(for_start, (whitened.size,)),
            self.n_warmup,
            step_size=whitened.size**-0.25,
            target_accept_prob=self.target_accept,
            trajectory_length=None,
            max_tree_depth=self.max_tree_depth,
            rng_key=for_chain,
        )
        return state._replace(rng_key=jax.random.key_data(state.rng_key)), transition


@program()
def _start(nuts: Nuts, target: Target, seeds: Array, scales: Array) -> Any:
    def on_device(target: Target, seeds: Array, scales: Array) -> Any:
        whitened = nuts.coordinates(nuts.objective, target)
        state = jax.lax.map(lambda args: nuts.kernel(whitened, *args)[0], (seeds, scales))
        return state._replace(adapt_state=state.adapt_state._replace(rng_key=None))

    return nuts.place.shard_map(on_device, (WHOLE, _BY_CHAIN, _BY_CHAIN), _BY_CHAIN)(
        target, seeds, scales
    )


@program()
def _advance(nuts: Nuts, target: Target, states: PyTree, count: Array) -> tuple[Any, Transitions]:
    """`count` transitions of every chain. A device takes its chains in turn, so none waits."""

    def on_device(target: Target, states: PyTree, count: Array) -> Any:
        whitened = nuts.coordinates(nuts.objective, target)
        transition = nuts.kernel(whitened, np.zeros(2, np.uint32), 0.0)[1]

        def kept(state: PyTree) -> Transitions:
            stats = state.potential_energy, state.diverging, state.num_steps, state.accept_prob
            return Transitions(
                whitened.kept(state.z), *stats, state.adapt_state.step_size, state.energy
            )

        def step(i: Array, so_far: tuple[Any, Transitions]) -> tuple[Any, Transitions]:
            state = transition(so_far[0]._replace(rng_key=key_of(so_far[0].rng_key)))
            state = state._replace(rng_key=jax.random.key_data(state.rng_key))
            return state, jax.tree.map(lambda a, new: a.at[i].set(new), so_far[1], kept(state))

        def one_chain(state: PyTree) -> Any:
            shapes = jax.eval_shape(kept, state)
            empty = jax.tree.map(lambda a: jnp.zeros((_LONGEST_RUN, *a.shape), a.dtype), shapes)
            return jax.lax.fori_loop(np.int32(0), count, step, (state, empty))

        return jax.lax.map(one_chain, states)

    return nuts.place.shard_map(on_device, (WHOLE, _BY_CHAIN, WHOLE), _BY_CHAIN)(
        target, states, count
    )


def _finite_start(nuts: Nuts, target: Target, seeds: np.ndarray) -> Any:
    """Each chain's start. One that is not finite moves towards the fit's centre."""
    scales = np.ones(len(seeds), jnp.result_type(float))
    for smaller in (*_START_SCALES[1:], None):
        states = _start(nuts, target, *nuts.place.put((seeds, scales), _BY_CHAIN))
        energy, slope = np.asarray(states.potential_energy), np.asarray(states.z_grad)
        good = np.isfinite(energy) & np.isfinite(slope).all(axis=1)
        if good.all():
            return states
        if smaller is not None:
            scales = np.where(good, scales, smaller).astype(scales.dtype)
    raise ValueError(
        "The posterior's density or its gradient is not finite at the centre of the fit, so no "
        "chain can start. Solve the problem again: that names the sites and parameters at fault."
    )


def run_chains(
    nuts: Nuts, target: Target, seeds: np.ndarray, n_sample: int, progress: bool | str
) -> Transitions:
    """One chain for each row of `seeds`, on the host. Ctrl-C gives the draws so far."""
    n_chain, parts = len(seeds), len(nuts.place.devices)
    seeds = seeds[np.minimum(np.arange(-(-n_chain // parts) * parts), n_chain - 1)]
    target = nuts.place.put(target)
    states, runs = _finite_start(nuts, target, seeds), []
    done, total, length, bar = 0, nuts.n_warmup + n_sample, 1, ProgressBar(progress, 0)
    with deferred_interrupt() as pressed:
        try:
            while done < total and not pressed.is_set():
                began, warm = time.perf_counter(), done >= nuts.n_warmup
                count = min(length, (total if warm else nuts.n_warmup) - done)
                states, kept = _advance(nuts, target, states, np.int32(count))
                kept = Transitions(*(np.asarray(a)[:n_chain, :count].copy() for a in kept))
                runs.append(kept if warm else Transitions(*(a[:, :0].copy() for a in kept)))
                done, pace = done + count, count / max(time.perf_counter() - began, 1e-9)
                length = int(np.clip(_SECONDS_PER_RUN * pace, 1, _LONGEST_RUN))
                bar.show(done, total, float(kept.potential[:, -1].mean()))
        except KeyboardInterrupt:
            if not runs:
                raise
        finally:
            bar.close()
    if not runs:
        raise KeyboardInterrupt
    return Transitions(*(np.concatenate(arrays, axis=1) for arrays in zip(*runs, strict=True)))
