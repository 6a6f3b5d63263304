"""The natural-gradient steps of site effects. Whole fits are checked in `tests/accuracy`."""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose

from hvi._fit.natural import NaturalGradient
from hvi._jax.packing import Packing
from hvi.examples import double_mm

PARS = double_mm.problem("sites20").model.pars
ROW = {"mean": [1, 2], "log_var": [0, 0], "rho": [0], "coupling": [[1, 2], [3, 4]]}
ROW = {name: np.float32(value) for name, value in ROW.items()}
STEPS = NaturalGradient(Packing.of(ROW, "float32"), PARS)
Q = {"mu_P": np.float32([5, 6]), "log_var_P": np.zeros(2, "f4"), "rho_P": np.zeros(1, "f4")}


def test_a_site_follows_the_globals_move_since_its_last_step(strict):
    (values,) = STEPS.packing.pack(ROW)
    packed, state = jax.tree.map(lambda a: a[..., None], ([values], STEPS.init([values])))

    def mean(state, q):
        return STEPS.packing.unpack(STEPS.caught_up(packed, state, q))["mean"][:, 0]

    assert_allclose(mean(state, Q), [1, 2])  # it has not been stepped yet
    flat, caps = [0 * packed[0]], [np.ones_like(values)]
    state = STEPS.update(packed, state, flat, jnp.float32(1), caps, Q)[1]
    later = Q | {"mu_P": Q["mu_P"] + np.float32([0.1, -0.2])}
    assert_allclose(mean(state, later), [1 + 0.1 - 0.4, 2 + 0.3 - 0.8], rtol=1e-5)
