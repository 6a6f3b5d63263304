"""Running both stages on the same devices: many steps in one compiled loop."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hvi._devices.tuning import is_small, step_options
from hvi._fit.feeds import Block, at_step
from hvi._fit.step import Carry, Clock, Constants, Stepper, Values
from hvi._objective.loss import Weights, stage_P
from hvi._problem.model import Given


def _gradient(
    stepper: Stepper, values: Values, constants: Constants, given: Given, batch: Block, step: Any
) -> tuple[Any, Values]:
    @jax.value_and_grad
    def of_chunk(values: Values, chunk: Any) -> Any:
        zeta, loss_M = stepper.forward(values, constants, batch.M, step, chunk)
        weights = Weights(stepper.particles.weights(chunk), batch.P.weight)
        return loss_M.total + stage_P(stepper.objective, given, zeta, batch.P.sites, weights).total

    if stepper.particles.n_chunk == 1:
        return of_chunk(values, 0)
    nothing = jnp.zeros((), stepper.objective.model.dtype), jax.tree.map(jnp.zeros_like, values)
    return jax.lax.fori_loop(
        np.int32(0),
        np.int32(stepper.particles.n_chunk),
        lambda chunk, sums: jax.tree.map(jnp.add, sums, of_chunk(values, chunk)),
        nothing,
    )


@functools.lru_cache(maxsize=64)
def _steps_of(stepper: Stepper) -> Any:
    def steps(carry: Carry, constants: Constants, given: Given, block: Block, times: Any) -> Any:
        clock = Clock(*times)

        def one_step(i: Any, so_far: tuple[Carry, Any]) -> tuple[Carry, Any]:
            carry, batch, step = so_far[0], at_step(block, i), clock.first + i
            values = stepper.read(carry, batch.M)[0]
            found = _gradient(stepper, values, constants, given, batch, step)
            carry, loss = stepper.update(carry, constants, batch.M, clock, step, found)
            return carry, jax.lax.dynamic_update_index_in_dim(
                so_far[1], loss, i, 0, allow_negative_indices=False
            )

        losses = jnp.zeros(len(block.M.site), stepper.objective.model.dtype)
        done = jax.lax.fori_loop(clock.start, clock.stop, one_step, (carry, losses))
        return stepper.objective.places.M.pin(done)

    return steps


@functools.lru_cache(maxsize=64)
def compiled_steps(stepper: Stepper, small: bool = False) -> Any:
    """The jitted run of steps. It gives the new carry, and a loss for each step of the block."""
    options = step_options(stepper.objective.places.M, small)
    return jax.jit(_steps_of(stepper), donate_argnums=0, compiler_options=options)


class Fused:
    """Runs steps where both stages share their devices."""

    def __init__(self, stepper: Stepper, constants: Constants, given: Given, carry: Carry) -> None:
        self.carry, self.constants, self.given = carry, constants, given
        self._stepper, self._steps = stepper, None

    def run(
        self,
        block: Block,
        clock: Clock,
        losses: list[np.ndarray],
        meanwhile: Callable[[], Any] = lambda: None,
    ) -> None:
        """Advance `carry`, and append the steps' losses. `meanwhile` is called as they run."""
        args = self.carry, self.constants, self.given, block, np.array(clock, np.int32)
        if self._steps is None:  # both ways of compiling share one trace
            small = is_small(compiled_steps(self._stepper, True).trace(*args).jaxpr)
            self._steps = compiled_steps(self._stepper, small)
        self.carry, found = self._steps(*args)
        try:
            meanwhile()
        finally:
            losses.append(np.asarray(found)[clock.start : clock.stop])
