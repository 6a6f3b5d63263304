"""The ways to run steps: both stages in one compiled loop, or each stage on its own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from hvi._data.batch import BATCH_AXES, Batch
from hvi._devices.placement import BY_PARTICLE, WHOLE, Place, fetch
from hvi._fit.feeds import Block, Steps
from hvi._fit.step import Active, Carry, Clock, Constants, Stepper, TrainState
from hvi._jax.programs import program
from hvi._jax.shards import opened
from hvi._jax.tuning import loop_options, step_options
from hvi._model.parameters import Zeta
from hvi._model.process import Crossing
from hvi._objective.gradient import cotangent, needs_guard, run_ahead
from hvi._objective.loss import Loss, ParticleWeights, process_gradient, stage_P
from hvi._objective.tiles import is_tiled
from hvi._types import Array, Count, PyTree, Scalar

_WORTH_PIECES = 1 << 22  # operations; leaving the compiled loop costs a step about 2 ms
_STEPS_AHEAD = 32  # how far Python may run ahead of the devices


class Run(NamedTuple):
    """Some steps of one block. `meanwhile` may be called while the devices work."""

    constants: Constants
    block: Block
    clock: Clock
    meanwhile: Callable[[], object] = lambda: None


class Engine(Protocol):
    def run(self, state: TrainState, run: Run) -> None:
        """Advance `state` by the run's steps."""


def engine_for(stepper: Stepper, sample: Batch, width: int) -> Engine:
    """The fastest engine that can run steps on `width` sites like those of `sample`."""
    objective, n_lane = stepper.objective, width * stepper.particles.width
    model, batch = objective.model, sample.for_f.take()
    work = n_lane * model.longest_loop(batch) * model.n_operation(batch)
    in_tiles = is_tiled(objective, batch, n_lane) and work >= _WORTH_PIECES
    if needs_guard(objective, sample) or in_tiles:
        return Piecewise(stepper)
    together = objective.places.M == objective.places.P and objective.model.process.traceable
    return Fused(stepper) if together else Staged(stepper)


def _steps(
    stepper: Stepper, plain: bool, carry: Carry, constants: Constants, block: Block, times: Array
) -> tuple[Carry, Array]:
    """The new carry, and a loss for each step of the block. `plain` steps end at a skipped one."""
    clock, particles, objective = Clock(*times), stepper.particles, stepper.objective

    def one_step(so_far: PyTree) -> PyTree:
        carry, i = opened(so_far[0]), so_far[2]
        (for_M, noise), for_P, step = block.M.at(i), block.P.at(i)[0], clock.first + i
        active, for_P = stepper.read(carry, for_M)[0], stepper.for_P(for_P, step)

        @jax.value_and_grad
        def of_chunk(active: Active, chunk: Count) -> Scalar:
            (zeta, inner, _), loss = stepper.forward(active, constants, for_M, noise, step, chunk)
            batch, weights = for_P.with_inner(inner), particles.weights(chunk)
            return loss.total + stage_P(objective, zeta, batch, weights, plain=plain).total

        if particles.n_chunk == 1:
            loss, gradient = of_chunk(active, 0)
        else:
            loss, gradient = jax.lax.fori_loop(
                np.int32(0),
                np.int32(particles.n_chunk),
                lambda chunk, sums: jax.tree.map(jnp.add, sums, of_chunk(active, chunk)),
                (jnp.zeros((), objective.model.dtype), jax.tree.map(jnp.zeros_like, active)),
            )
        carry, loss = stepper.update(carry, constants, for_M, clock, step, loss, gradient)
        losses = jax.lax.dynamic_update_index_in_dim(
            so_far[1], loss, i, 0, allow_negative_indices=False
        )
        return carry, losses, jnp.where(jnp.isnan(loss), clock.stop, i + 1) if plain else i + 1

    losses = jnp.zeros(len(block.M.batch.number), objective.model.dtype)
    start = stepper.pinned(carry), losses, clock.start
    carry, losses, _ = jax.lax.while_loop(lambda so_far: so_far[2] < clock.stop, one_step, start)
    return stepper.pinned(carry), objective.places.M.pin(losses)


class Fused:
    """Runs many steps in one compiled loop, where both stages share their devices.

    The gradient with strong zeros costs up to a third more than JAX's own. So it takes only the
    steps that the plain one would skip, or all steps if the fit's first is such.
    """

    def __init__(self, stepper: Stepper) -> None:
        self._stepper, self._plain = stepper, True
        self._steps: dict[bool, Any] = {}

    def compiled(self, options: dict[str, Any], plain: bool = True) -> Any:
        """The jitted run of steps. All ways of compiling share one trace."""
        return self._stepper.programs.jit(
            _steps, self._stepper, plain, donate_argnums=0, compiler_options=options
        )

    def _run(self, state: TrainState, run: Run, plain: bool) -> int:
        """Take the run's steps, `plain` ones only up to one that fails. Say how many."""
        args = state.carry, run.constants, run.block, np.array(run.clock, np.int32)
        if plain not in self._steps:
            traced = self.compiled({}, plain).trace(*args).jaxpr
            platform = self._stepper.objective.places.M.platform
            options = self._stepper.programs.get(traced, lambda: loop_options(platform, traced))
            self._steps[plain] = self.compiled(options, plain)
        state.carry, losses = self._steps[plain](*args)
        try:
            run.meanwhile()
        finally:
            losses = np.asarray(losses)[run.clock.start : run.clock.stop]
            failed = np.flatnonzero(np.isnan(losses) & plain)
            state.record(losses := losses[: failed[0]] if len(failed) else losses)
        return len(losses)

    def run(self, state: TrainState, run: Run) -> None:
        start, stop = run.clock.start, run.clock.stop
        while start < stop:
            clock = run.clock._replace(start=start)
            if (start := start + self._run(state, run._replace(clock=clock), self._plain)) < stop:
                self._plain = clock.first + start > 0
                clock = clock._replace(start=start, stop=start + 1)
                start += self._run(state, run._replace(clock=clock), False)


# In the stages, `times` is a clock whose `start` is the step and `stop` the chunk of particles.


def _stage_M(
    stepper: Stepper, carry: Carry, constants: Constants, steps: Steps, times: Array
) -> Any:
    clock = Clock(*times)
    batch, noise = steps.at(clock.start)

    def of(active: Active) -> tuple[Crossing, Scalar]:
        step = clock.first + clock.start
        sent, loss = stepper.forward(active, constants, batch, noise, step, clock.stop)
        return stepper.objective.places.M.pin(sent, sent.axes), loss.total

    return jax.vjp(of, stepper.read(carry, batch)[0])


def _forward(
    stepper: Stepper, carry: Carry, constants: Constants, steps: Steps, times: Array
) -> Crossing:
    return _stage_M(stepper, carry, constants, steps, times)[0][0]


def step_arguments(
    stepper: Stepper, carry: Carry, constants: Constants, block: Block, clock: Clock
) -> tuple[Zeta, Batch]:
    """What the process model gets in the first step of a run, with all its particles."""
    forward = stepper.programs.jit(_forward, stepper)
    chunks = [clock._replace(stop=chunk) for chunk in range(stepper.particles.n_chunk)]
    draws = [forward(carry, constants, block.M, np.array(times, np.int32)) for times in chunks]
    zeta = jax.tree.map(lambda *a: np.concatenate(a, axis=1), *(sent.zeta for sent in draws))
    batch = _compiled_inputs(stepper, block.P, np.array(chunks[0], np.int32))[0]
    return zeta, batch.with_inner(fetch(draws[0].inner))


def _inputs(stepper: Stepper, steps: Steps, times: Array) -> tuple[Batch, ParticleWeights]:
    clock, place = Clock(*times), stepper.objective.places.P
    batch = stepper.for_P(steps.at(clock.start)[0], clock.first + clock.start)
    return place.pin((batch, stepper.particles.weights(clock.stop)), (BATCH_AXES, BY_PARTICLE))


def _poisoned(loss: Loss, slopes: Crossing) -> tuple[Scalar, Crossing]:
    """The cotangent is NaN if the loss is not finite, so that the loss need not cross."""
    M = jnp.where(jnp.isfinite(loss.total), slopes.zeta.M, jnp.nan)
    return loss.total, slopes._replace(zeta=slopes.zeta._replace(M=M))


def _process(
    stepper: Stepper, steps: Steps, times: Array, sent: Crossing
) -> tuple[Scalar, Crossing]:
    batch, weights = _inputs(stepper, steps, times)
    batch = batch.with_inner(sent.inner)
    return _poisoned(*process_gradient(stepper.objective, sent.zeta, batch, weights, sent.y))


def _backward(
    stepper: Stepper,
    carry: Carry,
    constants: Constants,
    steps: Steps,
    times: Array,
    slopes: Crossing,
    sums: PyTree,
) -> tuple[Scalar, Active]:
    (_, loss), pull_back = _stage_M(stepper, carry, constants, steps, times)
    own = loss, pull_back((slopes, jnp.ones_like(loss)))[0]
    sums = own if sums is None else jax.tree.map(jnp.add, sums, own)
    return stepper.objective.places.M.pin(sums, (WHOLE, stepper.active_axes))


def _finish(
    stepper: Stepper, carry: Carry, constants: Constants, steps: Steps, times: Array, *rest: PyTree
) -> tuple[Carry, Scalar]:
    clock, sums = Clock(*times), _backward(stepper, carry, constants, steps, times, *rest)
    batch, step = steps.at(clock.start)[0], clock.first + clock.start
    return stepper.update(carry, constants, batch, clock, step, *opened(sums))


def send(sent: Crossing, place: Place) -> Crossing:
    """For a stage at `place`. One CPU takes NumPy arrays faster than `device_put` works."""
    if place.split is None and place.platform == "cpu":
        return jax.tree.map(np.asarray, sent) if jax.process_count() == 1 else fetch(sent)
    return place.put(sent, sent.axes)


class Staged:
    """Runs M forward, P's value and gradient, and M backward, one after the other.

    Each is compiled on its own, because a move to another device is ignored inside compiled code,
    and a host model cannot be called there. Only a `Crossing` and its cotangent cross.
    """

    def __init__(self, stepper: Stepper) -> None:
        self._stepper, self._places = stepper, stepper.objective.places

        def compiled(fn: Callable[..., Any], place: Place, **options: int) -> Any:
            tuned = step_options(place.platform)
            return stepper.programs.jit(fn, stepper, compiler_options=tuned, **options)

        self.forward = compiled(_forward, self._places.M)
        self._process = compiled(_process, self._places.P)
        self._backward = compiled(_backward, self._places.M)
        self._finish = compiled(_finish, self._places.M, donate_argnums=0)

    def process(self, steps: Steps, times: Array, sent: Crossing) -> tuple[Scalar, Crossing]:
        """Stage P's loss and cotangents."""

        def on_host() -> Batch:
            if self._stepper.objective.model.window:
                return _compiled_inputs(self._stepper, steps, times)[0].with_inner(sent.inner)
            x = {k: np.asarray(a)[times[1]] for k, a in steps.batch.x.items()}
            return steps.batch._replace(x=x).with_inner(sent.inner)

        y, pull_back = run_ahead(self._stepper.objective, sent.zeta, on_host)
        loss, slopes = self._process(steps, times, sent._replace(y=y))
        return loss, pull_back(slopes)

    def backward(
        self, state: TrainState, constants: Constants, steps: Steps, times: Array, *rest: PyTree
    ) -> PyTree:
        """Add a chunk's gradient to the sums. After the last chunk, update and give M's loss."""
        if Clock(*times).stop + 1 < self._stepper.particles.n_chunk:
            return self._backward(state.carry, constants, steps, times, *rest)
        state.carry, loss = self._finish(state.carry, constants, steps, times, *rest)
        return loss

    def run(self, state: TrainState, run: Run) -> None:
        """The steps taken count also if a later one raises."""
        (constants, block, clock, _), pending = run, list[list[Any]]()

        def collect() -> None:
            parts = np.array([[np.asarray(a) for a in step] for step in pending])
            pending.clear()
            state.record(parts.sum(axis=1))

        try:
            for i in range(clock.start, clock.stop):
                sums, parts = None, []
                for chunk in range(self._stepper.particles.n_chunk):
                    times = np.array(clock._replace(start=i, stop=chunk), np.int32)
                    sent = self.forward(state.carry, constants, block.M, times)
                    loss, slopes = self.process(block.P, times, send(sent, self._places.P))
                    slopes = send(slopes, self._places.M)
                    sums = self.backward(state, constants, block.M, times, slopes, sums)
                    parts.append(loss)
                pending.append([*parts, sums])
                if len(pending) == _STEPS_AHEAD:
                    collect()
        finally:
            if pending:
                collect()


_compiled_inputs, _compiled_poisoned = program()(_inputs), jax.jit(_poisoned)


class Piecewise(Staged):
    """Stage P runs as several programs: a CPU's tiles, or one on each device of a guarded mesh."""

    def process(self, steps: Steps, times: Array, sent: Crossing) -> tuple[Scalar, Crossing]:
        batch, weights = _compiled_inputs(self._stepper, steps, times)
        arguments = sent.zeta, batch.with_inner(sent.inner), weights
        return _compiled_poisoned(*cotangent(self._stepper.objective, *arguments))
