"""Two uncertainties that a guide does not draw, and that only predictions need.

One is that of the inner networks' weights. The other is that of a covariate which a new site lacks.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from hvi._data.batch import Batch, Inner, padded
from hvi._devices.placement import Place, fetch
from hvi._guide.guide import Fitted
from hvi._jax.programs import program
from hvi._model.inner import Shifted
from hvi._predict.comparison import fitted_domain
from hvi._predict.selection import Chunk, Selection
from hvi._problem.model import Model
from hvi._problem.problem import HybridProblem, values_of
from hvi._types import Array, Arrays, Seed

Moves = Float[np.ndarray, "par draw site"]
# Each joins the key, so that these draws are independent of each other and of the guide's.
_OF_WEIGHTS = 1
_OF_COVARIATES = 2


@program()
def _drawn_drift(model: Model, weights: Array, shifts: Array, batch: Batch) -> Arrays:
    """(obs, draw, site), for shifts (weight, draw). Each draw holds a whole hidden layer."""
    varying = model.varying
    assert varying is not None

    def at(shift: Array) -> Arrays:
        return varying.drift(Shifted(weights, shift), batch.series, batch.xM)

    return jax.tree.map(lambda a: a.swapaxes(0, 1), jax.lax.map(at, shifts.T))


class InnerDraws(NamedTuple):
    """Draws of the inner networks' weights.

    Attributes:
        shifts: How far each network's lie from the fitted ones, (weight, draw).
        along: The same along the axes of the state's `InnerSpread`.
    """

    prob: HybridProblem
    shifts: dict[str, np.ndarray]
    along: Float[np.ndarray, "axis draw"]

    @staticmethod
    def of(prob: HybridProblem, seed: Seed, n_draw: int) -> InnerDraws | None:
        """None if the weights are a point. More draws only add to the first."""
        spread = prob.state.inner_spread
        if spread is None:
            return None
        rng = np.random.default_rng([*np.asarray(seed).tolist(), _OF_WEIGHTS])
        noise = rng.standard_normal((n_draw, len(spread.axes))).T
        along = spread.axes.T @ noise
        moves = spread.rest * noise + spread.axes @ ((spread.sds - spread.rest)[:, None] * along)
        shifts = (prob.model.inner_prior_sds[:, None] * moves).astype(prob.model.dtype)
        return InnerDraws(prob, prob.model.by_inner_network(shifts), spread.sds[:, None] * along)

    def of_fitted_sites(self, batch: Batch) -> Moves:
        """How far they follow."""
        assert self.prob.state.inner_spread is not None
        coupling = self.prob.state.inner_spread.coupling[batch.number]
        return np.moveaxis(coupling @ self.along, 0, -1)

    def at(self, selection: Selection, chunk: Chunk, place: Place, draws: slice) -> Inner:
        """For these draws: the shift of each network that `f` calls, and any drift."""
        model = self.prob.model
        shifts = {name: self.shifts[one.key][:, draws] for name, one in model.networks.items()}
        if model.varying is None:
            return Inner(shifts, None)
        key = model.varying.network.key

        def drift(read: Batch) -> Arrays:
            arguments = self.prob.state.q[key], self.shifts[key][:, draws], read
            return fetch(_drawn_drift(model, *place.one.put(arguments)))

        return Inner(shifts, selection.drift(chunk.part, chunk.batch, drift))


def of_missing_covariates(
    prob: HybridProblem, chunk: Chunk, seed: Seed, n_draw: int
) -> Moves | None:
    """g with a stand-in for what each site lacks, less g with the mean there; or None.

    The stand-ins vary as the fitted sites' covariates do.
    """
    if chunk.data.xM is None or not prob.schema.n_covariate:
        return None
    width = len(chunk.batch.number)
    missing = np.isnan(chunk.data.xM)[padded(chunk.n_site, width)]
    domain = fitted_domain(prob) if missing.any() else None
    if domain is None or domain.deviations is None:
        return None
    sites = np.flatnonzero(missing.any(axis=1))
    deviations = np.vstack([0 * domain.deviations[:1], domain.deviations]) / prob.state.x_sd

    def covariates(positions: np.ndarray) -> np.ndarray:
        row, site = np.divmod(positions, len(sites))
        xM = chunk.batch.xM.T[sites[site]] + missing[sites[site]] * deviations[row]
        return xM.astype(prob.model.dtype)

    g = Fitted(prob.model.guide, values_of(prob), prob.state, covariates)
    means = g.means(np.arange(len(deviations) * len(sites))).reshape(
        len(deviations), len(sites), -1
    )
    rng = np.random.default_rng([*np.asarray(seed).tolist(), _OF_COVARIATES])
    n_row = len(domain.deviations)
    rows = (rng.integers(n_row, size=(n_draw, 1)) + chunk.batch.identity[sites]) % n_row
    moves = np.zeros((means.shape[-1], n_draw, width))
    moves[..., sites] = np.moveaxis((means[1:] - means[0])[rows, np.arange(len(sites))], -1, 0)
    return moves
