"""The constant that a user's own density leaves out, which a fit can do without and a rank cannot.

For minus a log density `py`, it is the log of the mass of one observation:

    c = log of the integral of exp(-py(y, y_pred, y_unc)) over y

or of the sum over the counts y. A whole density has c = 0, and adding c makes any other one whole.
That is the model which was fitted only if c does not depend on the prediction.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from hvi._data.batch import Batch
from hvi._devices.placement import host_places
from hvi._jax.programs import program
from hvi._jax.trailing import map_trailing
from hvi._model.likelihood import Mask, Observation, Series, Unc
from hvi._model.parameters import Zeta
from hvi._model.process import Result
from hvi._objective.loss import Objective
from hvi._predict.evaluate import evaluate_posterior
from hvi._predict.selection import select
from hvi._problem.model import Model, Outputs
from hvi._problem.problem import HybridProblem
from hvi._types import Array, Arrays

# The nodes lie at centre + unit * sinh(t), so each is 1% further from the centre than the last.
# They resolve any scale from the unit, a millionth of the observations' size, to 1e4 times it.
# A first pass around the observation finds the mode, which is the centre of the second.
_T = np.linspace(-24, 24, 4801)
_UNIT = 1e-6
_OTHER_PREDICTION = 0.8  # a factor below 1 leaves a rate positive, and a probability below 1
_TOLERANCE = 0.02  # in nats: a step in a density can lie anywhere between two nodes


def _log_masses(
    py: Observation, y_o: Series, y_pred: Series, unc: Unc, theta: Arrays, x: Arrays, mask: Mask
) -> Float[Array, "2 obs"]:
    """Of each observation, c as an integral and as a sum.

    Where errors depend on each other, all have that of the site's first observation on its own.
    """
    first = mask & (jnp.cumsum(mask) == 1)
    unit = _UNIT * (jnp.abs(y_o) + jnp.mean(jnp.abs(y_o)) + _UNIT)

    def log_density(y: Series) -> Series:
        if py.independent:
            logs = -py.pointwise(y, y_pred, unc, theta, x) - py.constant
        else:
            logs = jnp.broadcast_to(-py.score(y, y_pred, unc, theta, x, first), y.shape)
        return jnp.where(jnp.isfinite(logs), logs, -jnp.inf)

    def higher(best: Series, offset: Array) -> tuple[Series, None]:
        node = y_o + unit * offset
        return jnp.where(log_density(node) > log_density(best), node, best), None

    mode = jax.lax.scan(higher, y_o, np.sinh(_T).astype(y_o.dtype))[0]

    def added(total: jax.Array, node: tuple[Array, ...]) -> tuple[jax.Array, None]:
        offset, log_width, whole_offset = node
        log_unit = jnp.log(unit if py.independent else jnp.sum(jnp.where(first, unit, 0)))
        integrated = log_density(mode + unit * offset) + log_unit + log_width
        count = y_o + whole_offset
        summed = jnp.where(count >= 0, log_density(count), -jnp.inf)
        return jnp.logaddexp(total, jnp.stack([integrated, summed])), None

    nodes = np.sinh(_T), np.log(np.cosh(_T) * (_T[1] - _T[0])), np.arange(len(_T)) - len(_T) // 2
    nothing = jnp.full((2, len(y_o)), -jnp.inf, y_o.dtype)
    masses = jax.lax.scan(added, nothing, tuple(a.astype(y_o.dtype) for a in nodes))[0]
    if py.independent:
        return masses
    return jnp.broadcast_to(masses[:, jnp.argmax(first), None], masses.shape)


@program(2)
def _masses_at(
    model: Model, stream: str, zeta: Zeta, batch: Batch, y: Result
) -> Float[Array, "prediction 2 obs 1 site"]:
    """`_log_masses` at a draw's prediction, and at another one."""

    def one_site(
        theta: Arrays, x: Arrays, y: Outputs, y_o: Arrays, unc: Arrays, mask: Arrays
    ) -> Array:
        def at(y_pred: Series) -> Array:
            py = model.observations[stream]
            return _log_masses(py, y_o[stream], y_pred, unc.get(stream), theta, x, mask[stream])

        y_pred = y.by_name[stream].reshape(y_o[stream].shape)
        return jax.vmap(at)(jnp.stack([y_pred, _OTHER_PREDICTION * y_pred]))

    theta, x, outputs = model.run(zeta, batch, y)
    return map_trailing(one_site, zeta.M.shape[1:], theta, x, outputs, *batch.observed)


def _left_out(
    py: Observation,
    masses: Float[np.ndarray, "prediction 2 obs site"],
    y_o: Float[np.ndarray, "obs site"],
    seen: Bool[np.ndarray, "obs site"],
) -> Float[np.ndarray, " site"]:
    """Each site's sum of c over one stream. NaN if that cannot be known."""
    integrals, sums = masses[:, 0, seen], masses[:, 1, seen]
    counts = np.all((y_o[seen] >= 0) & (y_o[seen] == np.round(y_o[seen])))
    if np.all(np.abs(integrals) < _TOLERANCE) or (counts and np.all(np.abs(sums) < _TOLERANCE)):
        return np.zeros(seen.shape[1])
    if py.independent and np.all(np.abs(integrals[0] - integrals[1]) < _TOLERANCE):
        return np.where(seen, masses[0, 0], 0).astype(np.float64).sum(axis=0)
    return np.full(seen.shape[1], math.nan)


def constants_left_out(prob: HybridProblem) -> Float[np.ndarray, " site"]:
    """By how much each fitted site's log likelihood is too high. NaN if that cannot be known.

    A likelihood that can draw observations is a distribution, and so is whole.
    """
    total = np.zeros(prob.n_site)
    own = {name: py for name, py in prob.model.observations.items() if not py.can_draw}
    if not own:
        return total
    for visit in evaluate_posterior(0, select(prob), Objective(prob.model, host_places()), 1):
        batch = visit.chunk.batch
        sites = slice(visit.chunk.n_site)
        for name, py in own.items():
            weight = 1 if batch.tempering is None else batch.tempering[name][sites]
            masses = np.asarray(
                _masses_at(prob.model, name, visit.zeta, visit.batch, visit.ahead())
            )
            masses = masses[..., 0, sites]
            # A prediction that is not finite has no mass, and loo makes its own use of it.
            seen = batch.mask[name][:, sites] & np.isfinite(masses[0]).any(axis=0)
            with np.errstate(invalid="ignore"):
                left_out = _left_out(py, masses, batch.y[name][:, sites], seen)
            total[visit.chunk.part] += weight * left_out
    return total
