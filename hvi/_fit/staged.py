"""Running the stages apart: M forward, P value and gradient, M backward.

Each is compiled on its own, because a move to another device is ignored inside compiled code.
Only zeta and its cotangent cross.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hvi._devices.place import BY_SITE, Place, fetch
from hvi._devices.tuning import step_options
from hvi._fit.feeds import Block, ForM, ForP, at_step
from hvi._fit.step import Carry, Clock, Constants, Stepper, Values
from hvi._objective.gradient import guarded_cotangent
from hvi._objective.loss import ZETA_AXES, Loss, Weights, Zeta
from hvi._objective.seam import poisoned, process_gradient, through_host
from hvi._problem.model import Given

_STEPS_AHEAD = 32  # how far Python may run ahead of the devices


class Stages(NamedTuple):
    """The compiled stages. `times` is a clock whose `start` is the step and `stop` the chunk."""

    forward: Any
    inputs: Any
    process: Any
    backward: Any
    finish: Any


@functools.lru_cache(maxsize=64)
def compiled_stages(stepper: Stepper) -> Stages:
    """The jitted stages of a step. `backward` serves all chunks but the last, `finish` that one."""
    objective = stepper.objective

    def stage_M(carry: Carry, constants: Constants, block: ForM, clock: Clock) -> Any:
        batch = at_step(block, clock.start)

        def of(values: Values) -> tuple[Zeta, Any]:
            step = clock.first + clock.start
            zeta, loss = stepper.forward(values, constants, batch, step, clock.stop)
            return objective.places.M.pin(zeta, ZETA_AXES), loss.total

        return jax.vjp(of, stepper.read(carry, batch)[0])

    def forward(carry: Carry, constants: Constants, block: ForM, times: Any) -> Zeta:
        return stage_M(carry, constants, block, Clock(*times))[0][0]

    def inputs(block: ForP, times: Any) -> tuple[Any, Weights]:
        clock = Clock(*times)
        batch = objective.places.P.pin(at_step(block, clock.start), BY_SITE)
        by_particle = objective.places.P.pin(stepper.particles.weights(clock.stop), ZETA_AXES.P)
        return batch.sites, Weights(by_particle, batch.weight)

    def process(given: Given, block: ForP, times: Any, zeta: Zeta, y: Any) -> Any:
        loss, zeta_bar, y_bar = process_gradient(objective, given, zeta, *inputs(block, times), y)
        return loss.total, poisoned(zeta_bar, loss.total), y_bar

    def backward(
        carry: Carry, constants: Constants, block: ForM, times: Any, zeta_bar: Zeta, sums: Any
    ) -> tuple[Any, Values]:
        (_, loss), pull_back = stage_M(carry, constants, block, Clock(*times))
        found = loss, pull_back((zeta_bar, jnp.ones_like(loss)))[0]
        return found if sums is None else jax.tree.map(jnp.add, sums, found)

    def finish(carry: Carry, constants: Constants, block: ForM, times: Any, *rest: Any) -> Any:
        clock, found = Clock(*times), backward(carry, constants, block, times, *rest)
        batch, step = at_step(block, clock.start), clock.first + clock.start
        return stepper.update(carry, constants, batch, clock, step, found)

    on_M, on_P = (
        functools.partial(jax.jit, compiler_options=step_options(place))
        for place in (objective.places.M, objective.places.P)
    )
    return Stages(
        on_M(forward),
        jax.jit(inputs),
        on_P(process),
        on_M(backward),
        on_M(finish, donate_argnums=0),
    )


@jax.jit
def _total_and_poisoned(loss: Loss, zeta_bar: Zeta) -> tuple[Any, Zeta]:
    return loss.total, poisoned(zeta_bar, loss.total)


def _sent(zeta: Zeta, place: Place) -> Zeta:
    """`zeta` for a stage at `place`. One CPU takes NumPy arrays faster than `device_put` works."""
    if place.split is None and place.devices[0].platform == "cpu":
        read = np.asarray if jax.process_count() == 1 else fetch
        return Zeta(read(zeta.P), read(zeta.M))
    return place.put(zeta, ZETA_AXES)


class Staged:
    """Runs steps where the stages have different devices, or the process model is on the host.

    `guarded` is for a process model on a mesh that can raise an error.
    """

    def __init__(
        self,
        stepper: Stepper,
        constants: Constants,
        given: Given,
        carry: Carry,
        guarded: bool = False,
    ) -> None:
        self._guarded = guarded
        self.carry, self.constants, self.given = carry, constants, given
        self._stepper, self._stages = stepper, compiled_stages(stepper)

    def forward(self, block: Block, times: Any) -> Zeta:
        """Stage M's draws."""
        return self._stages.forward(self.carry, self.constants, block.M, times)

    def to_P(self, zeta: Zeta) -> Zeta:
        return _sent(zeta, self._stepper.objective.places.P)

    def process(self, block: Block, times: Any, zeta: Zeta) -> tuple[Any, Zeta]:
        """Stage P's loss and cotangent."""
        if self._guarded:
            sites, weights = self._stages.inputs(block.P, times)
            found = guarded_cotangent(self._stepper.objective, self.given, zeta, sites, weights)
            return _total_and_poisoned(*found)
        rest = functools.partial(self._stages.process, self.given, block.P, times, zeta)
        if not self._stepper.objective.model.on_host:
            return rest(None)[:2]
        x = {name: np.asarray(a)[Clock(*times).start] for name, a in block.P.sites.x.items()}
        return through_host(self._stepper.objective, self.given, zeta, x, rest)

    def to_M(self, zeta_bar: Zeta) -> Zeta:
        return _sent(zeta_bar, self._stepper.objective.places.M)

    def backward(self, block: Block, times: Any, zeta_bar: Zeta, sums: Any) -> Any:
        """Add a chunk's gradient to `sums`. After the last chunk, update and give M's loss."""
        args = self.carry, self.constants, block.M, times, zeta_bar, sums
        if Clock(*times).stop + 1 < self._stepper.particles.n_chunk:
            return self._stages.backward(*args)
        self.carry, loss = self._stages.finish(*args)
        return loss

    def run(self, block: Block, clock: Clock, losses: list[np.ndarray]) -> None:
        """Advance `carry`, and append the losses of the steps taken, also if one of them raises."""
        pending: list[list[Any]] = []

        def collect() -> None:
            parts = np.array([[np.asarray(a) for a in step] for step in pending])
            pending.clear()
            losses.append(parts.sum(axis=1))

        try:
            for i in range(clock.start, clock.stop):
                sums, parts = None, []
                for chunk in range(self._stepper.particles.n_chunk):
                    times = np.array(clock._replace(start=i, stop=chunk), np.int32)
                    loss, zeta_bar = self.process(
                        block, times, self.to_P(self.forward(block, times))
                    )
                    sums = self.backward(block, times, self.to_M(zeta_bar), sums)
                    parts.append(loss)
                pending.append([*parts, sums])
                if len(pending) == _STEPS_AHEAD:
                    collect()
        finally:
            if pending:
                collect()
