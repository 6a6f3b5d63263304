"""Running both stages on the same devices: many steps in one compiled loop."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hvi.devices.tuning import step_options
from hvi.inference.feeds import Block
from hvi.inference.objective import Weights, stage_P
from hvi.inference.step import Carry, Clock, Constants, Stepper, Values, at_step
from hvi.model.spec import Given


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
def compiled_steps(stepper: Stepper) -> Any:
    """The jitted run of steps. It gives the new carry, and a loss for each step of the block."""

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

    options = step_options(stepper.objective.places.M)
    return jax.jit(steps, donate_argnums=0, compiler_options=options)


class Fused:
    """Runs steps where both stages share their devices."""

    def __init__(self, stepper: Stepper, constants: Constants, given: Given, carry: Carry) -> None:
        self.carry, self.constants, self.given = carry, constants, given
        self._steps = compiled_steps(stepper)

    def run(self, block: Block, clock: Clock, losses: list[np.ndarray]) -> None:
        """Advance `carry`, and append the steps' losses to `losses`."""
        times = np.array(clock, np.int32)
        self.carry, found = self._steps(self.carry, self.constants, self.given, block, times)
        losses.append(np.asarray(found)[clock.start : clock.stop])
