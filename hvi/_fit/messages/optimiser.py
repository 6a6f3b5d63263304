"""The user's optimiser, `alg`, in a fit by messages. It moves the weights of the networks.

It sees the tree `{"g": weights, "q": {...}}` of a fit by gradients. `g` and the inner networks
step at different times, so each has its own optimiser state, and zeros as the other's gradient.
"""

from __future__ import annotations

from dataclasses import dataclass

import jax
import numpy as np

from hvi._devices.placement import fetch, host
from hvi._fit.messages.inner import Training, Weights
from hvi._guide.training import Optimiser, Push
from hvi._jax.programs import Programs
from hvi._population.covariates import Beta, Network
from hvi._population.population import Descent, Loss
from hvi._types import Array, PyTree

_STEPS = 8  # of g, before each search for its mode


def _update(
    optimiser: Optimiser, values: list[Array], state: PyTree, gradient: list[Array], factor: Array
) -> tuple[list[Array], PyTree]:
    return optimiser.update(values, state, Push(gradient, factor, []))


@dataclass(frozen=True)
class UsersOptimiser:
    """Steps one part of the tree at a time, on the host.

    Attributes:
        values: The whole tree, as the fit begins with it.
    """

    programs: Programs
    optimiser: Optimiser
    values: PyTree

    def _first_state(self) -> PyTree:
        return fetch(self.optimiser.init(host().put(self.optimiser.packing.pack(self.values))))

    def _step(
        self, values: PyTree, gradient: PyTree, state: PyTree, factor: float
    ) -> tuple[PyTree, PyTree]:
        packing = self.optimiser.packing
        arguments = packing.pack(values), state, packing.pack(gradient), np.float32(factor)
        update = self.programs.jit(_update, self.optimiser)
        packed, state = fetch(update(*host().put(arguments)))
        return packing.unpack(packed), state

    def _zeros(self) -> PyTree:
        return jax.tree.map(np.zeros_like, self.values)

    def start(self, weights: Weights) -> Training:
        """For the inner networks."""
        return Training(weights, self._first_state())

    def stepped(self, training: Training, gradient: Weights, left: float) -> Training:
        """One step of the inner networks, at the share `left` of the learning rate."""
        zeros = self._zeros()
        values, state = self._step(
            self.values | {"q": self.values["q"] | training.weights},
            zeros | {"q": zeros["q"] | gradient},
            training.state,
            left,
        )
        return Training({name: values["q"][name] for name in training.weights}, state)

    def first_descent(self, g: Network, beta: Beta) -> Descent:
        return Descent(self._first_state(), np.arange(len(beta)) < g.n_global)

    def descend(self, g: Network, loss: Loss, beta: Beta, descent: Descent) -> tuple[Beta, Descent]:
        """Some steps of g's weights, and the best beta among them: no learning rate does harm."""
        state = descent.state
        trainable = descent.trainable.copy()
        best = beta
        least, gradient = loss(beta)
        for _ in range(_STEPS):
            before = g.split(beta)[1]
            slopes = self._zeros() | {"g": g.split(gradient)[1]}
            values, state = self._step(self.values | {"g": before}, slopes, state, 1.0)
            no_globals = np.zeros(g.n_global)
            change = g.joined(no_globals, values["g"]) - g.joined(no_globals, before)
            trainable |= change != 0
            beta = beta + change
            total, gradient = loss(beta)
            if total < least:
                best = beta
                least = total
        return best, Descent(state, trainable)
