"""Whether a model's spin-up suits a problem, and the model without it."""

import dataclasses
from collections.abc import Mapping

import jax
import numpy as np
from jaxtyping import Bool, Float

from hvi._data.arrays import Ids
from hvi._data.batch import Batch
from hvi._devices.placement import host
from hvi._errors import listing
from hvi._jax.arrays import full_precision
from hvi._model.parameters import Zeta
from hvi._model.steady_state import no_steady_state
from hvi._problem.model import Model
from hvi._types import Arrays


def carrying_on(model: Model) -> Model:
    """`model` as it runs from the end of an earlier run, which is without a spin-up."""
    if not model.process.spin_up_steps:
        return model
    process = model.process.without_spin_up()
    return model.programs.get(
        (carrying_on, model), lambda: dataclasses.replace(model, process=process)
    )


def describe_unsettled(
    unsettled: Mapping[str, Bool[np.ndarray, "draw site"]], ids: Ids, when: str
) -> str:
    """Name the states that find no steady state, and their sites. Empty if there are none."""
    names = [name for name, flags in unsettled.items() if flags.any()]
    if not names:
        return ""
    sites = ids[np.any([unsettled[name] for name in names], axis=(0, 1))]
    return no_steady_state(names, f" at the site(s) {listing(sites.tolist())}, {when}")


def _unsettled(model: Model, zeta: Zeta, batch: Batch) -> Arrays:
    n_step = np.full(1, model.process.n_step(batch.shapes), np.int32)
    with full_precision():
        return model.course(zeta, batch, None, n_step)[1].unsettled


def unsettled_at(
    model: Model, zeta: Zeta, batch: Batch
) -> dict[str, Bool[np.ndarray, "draw site"]]:
    """For each state of any spin-up, where it finds no steady state."""
    if not model.process.spin_up_steps:
        return {}
    return jax.device_get(model.programs.jit(_unsettled, model)(*host().put((zeta, batch.for_f))))


def check_steady_state(
    model: Model, start: Float[np.ndarray, " par"], sample: Batch, ids: Ids
) -> None:
    """Raise unless the spin-up settles at the sites of `sample`, which come first in it.

    `start` holds the unconstrained start values of the globals, and then of the site parameters.
    """
    zeta_P, zeta_M = np.split(start.astype(model.dtype)[:, None], [len(model.pars.P)])
    zeta = Zeta(zeta_P, np.repeat(zeta_M[..., None], len(ids), 2))
    unsettled = unsettled_at(model, zeta, sample.for_f.take())
    when = f"with the start values {model.pars.both.describe(start)}"
    message = describe_unsettled(unsettled, ids, when)
    if message:
        raise ValueError(message)
