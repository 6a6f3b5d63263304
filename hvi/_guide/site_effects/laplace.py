"""The network's uncertainty under site effects: a Gaussian over its weights.

The network is linearised at its fitted weights, `g(x_i) + J_i delta`. With the sites' own values
integrated out, `delta` has the precision

    H = prior precision + sum_i J_i' W_i J_i,      W_i = inv(Omega) - inv(Omega) S_i inv(Omega)

where S_i is site i's posterior covariance. It serves twice. Draws of `delta` go into predictions.
And `log det H / 2`, which integrating over the weights adds to the loss, has a slope in Omega
(the Occam term). Without it Omega is too small by the share of the sites that g can memorise.

The globals' fitted Gaussian is conditional on the weights. The two are joined by the cross
precision `C = -sum_i J_i' inv(Omega) (B_i - G_i)`, where G_i is g's slope in the globals.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from hvi._data.batch import Batch, site_sample
from hvi._devices.placement import host
from hvi._errors import ConvergenceWarning, warn
from hvi._guide.families import Gaussian, Normal
from hvi._guide.guide import Fitted, Guide
from hvi._guide.site_effects.population import OMEGA, population
from hvi._guide.state import NetworkSpread, Values
from hvi._jax.arrays import full_precision
from hvi._jax.static import program
from hvi._model.parameters import Layout
from hvi._types import Array, Arrays, PyTree

_MOST_WEIGHTS, _MOST_IN_ONE_ARRAY = 1536, 4096
_SITES_FOR_SLOPE, _SITES_FOR_SPREAD, _SITES_PER_CHUNK = 1024, 16_384, 1024
_FAR_WIDER = 0.1  # a conditional variance, as a share of the prior's


def weight_precisions(guide: Guide, weights: PyTree, prior_sd: float) -> list[float]:
    """The prior precision of each array of weights."""
    fan_ins = (guide.g.network.fan_in(w.shape) for w in jax.tree.leaves(weights))
    return [prior_sd**-2 * max(fan_in, 1) for fan_in in fan_ins]


def uncertain_arrays(n_M: int, weights: PyTree) -> tuple[int, ...]:
    """Which arrays of weights get a distribution: the output layer, then others while they fit."""
    shapes = [w.shape for w in jax.tree.leaves(weights)]
    chosen, size = [], 0
    for k in sorted(range(len(shapes)), key=lambda k: (n_M not in shapes[k], -k)):
        limit = _MOST_IN_ONE_ARRAY if n_M in shapes[k] else _MOST_WEIGHTS
        if size + math.prod(shapes[k]) <= limit:
            chosen.append(k)
            size += math.prod(shapes[k])
    return tuple(sorted(chosen))


def jacobians(
    guide: Guide, index: tuple[int, ...], values: Values, xM: Float[Array, "covariate site"]
) -> Float[Array, "site par weight"]:
    """J, for the arrays of weights at `index`."""
    leaves, structure = jax.tree.flatten(values.weights)

    def means(varied: dict[int, Array], x: Array) -> Array:
        weights = jax.tree.unflatten(structure, [varied.get(k, w) for k, w in enumerate(leaves)])
        return guide.means(values._replace(weights=weights), x[:, None])[:, 0]

    with full_precision():
        slopes = jax.vmap(jax.jacrev(means), (None, 1))({k: leaves[k] for k in index}, xM)
    shape = xM.shape[1], len(guide.pars.M), -1
    return jnp.concatenate([slopes[k].reshape(shape) for k in index], axis=2)


@program(2)
def _linearised(guide: Guide, index: tuple[int, ...], values: Values, batch: Batch) -> PyTree:
    pars, q = guide.pars, values.q

    def omega(own: Arrays) -> Array:
        return population(pars.M, own).covariance()

    slopes = jax.jacfwd(omega)({key: q[key] for key in OMEGA.values()})
    S = Gaussian()(pars.M, batch.rows).covariance()
    moved = jnp.zeros((*S.shape[:2], len(pars.P)), S.dtype)
    if "coupling" in batch.rows:
        moved = jnp.moveaxis(batch.rows["coupling"], -1, 0)
    if pars.pbm_covars:
        G = jax.jacfwd(lambda z: guide.means(values._replace(q={"mu_P": z}), batch.xM).T)
        moved = moved - G(values.mu_P)
    L_P = Normal(q["log_var_P"], q["rho_P"], pars.P.blocks).factor()
    return jacobians(guide, index, values, batch.xM), S, moved, omega(q), slopes, L_P


class _Sites(NamedTuple):
    """Some sites in the linearised model: W_i = R_i' R_i, and `RJ` holds R_i J_i."""

    R: Float[np.ndarray, "site par par"]
    RJ: Float[np.ndarray, "site par weight"]
    cross: Float[np.ndarray, "weight par_P"]
    omega_slopes: dict[str, np.ndarray]
    L_P: Float[np.ndarray, "par_P par_P"]


def _sample(fitted: Fitted, index: tuple[int, ...], most: int) -> Iterator[_Sites]:
    """Chunks of at most `most` sites in all."""
    values = host().put(fitted.values)
    for count, batch in fitted.chunks(site_sample(fitted.n_site, most), _SITES_PER_CHUNK):
        parts = _linearised(
            fitted.guide, index, values, Batch(batch.xM, rows=fitted.rows_at(batch.number))
        )
        J, S, moved, omega, slopes, L_P = jax.tree.map(lambda a: np.asarray(a, np.float64), parts)
        whiten = np.linalg.inv(np.linalg.cholesky(omega + 1e-6 * np.diag(np.diag(omega))))
        left, axes = np.linalg.eigh(whiten @ S[:count] @ whiten.T)
        R = np.sqrt(1 - np.clip(left, 0, 1))[:, :, None] * (axes.swapaxes(1, 2) @ whiten)
        cross = -np.tensordot(J[:count], whiten.T @ whiten @ moved[:count], ((0, 1), (0, 1)))
        yield _Sites(R, R @ J[:count], cross, slopes, L_P)


def _factor(
    fitted: Fitted, prior_sd: float, index: tuple[int, ...], chunks: Iterable[_Sites], share: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """F with F F' = inv(H), C, and the globals' L. Each site in `chunks` stands for `share`."""
    from scipy.linalg import lapack

    arrays = jax.tree.leaves(fitted.values.weights)
    each = weight_precisions(fitted.guide, arrays, prior_sd)
    H = np.diag(np.concatenate([np.full(arrays[k].size, each[k]) for k in index]))
    C = np.zeros((len(H), len(fitted.guide.pars.P)))
    for chunk in chunks:
        C += share * chunk.cross
        stacked = chunk.RJ.reshape(-1, len(H))
        H += share * (stacked.T @ stacked)
    H[np.diag_indices_from(H)] *= 1 + 1e-12 * len(H)
    return lapack.dtrtri(np.linalg.cholesky(H), lower=True)[0].T, C, chunk.L_P


def _with_globals(
    F: np.ndarray, C: np.ndarray, L: np.ndarray, layout: Layout, converged: bool
) -> np.ndarray:
    """The factor of the weights' marginal covariance, with rows for the globals' shift below it."""
    U, overlap, Vt = np.linalg.svd(F.T @ C @ L, full_matrices=False)
    # What is left of the globals' precision is a difference of two estimates. It cannot be less
    # than the prior's.
    least = np.clip(np.sum(layout.whiten(L @ Vt.T) ** 2, axis=0), 1e-12, 1)
    left = np.maximum(1 - overlap**2, least)
    if converged and np.any((left == least) & (least < _FAR_WIDER)):
        warn(
            "The fit cannot tell a global from the network, so its interval is as wide as its "
            "prior. It may be too rough: solve again with the default optimisers, and leave "
            "epochs out. If that does not help, site parameters can stand in for that global.",
            ConvergenceWarning,
        )
    weights = F + (F @ U * (left**-0.5 - 1)) @ U.T
    return np.vstack([weights, -(L @ Vt.T * np.sqrt(1 / left - 1)) @ U.T])


def occam_slopes(fitted: Fitted, prior_sd: float) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """For each of Omega's values, the slope of `log det H / 2` and where it was taken."""
    index, q = uncertain_arrays(len(fitted.guide.pars.M), fitted.values.weights), fitted.state.q
    if not index:
        return {key: (np.zeros_like(q[key]), q[key]) for key in OMEGA.values()}
    share = max(fitted.n_site / _SITES_FOR_SLOPE, 1)
    (sites,) = _sample(fitted, index, _SITES_FOR_SLOPE)
    F = _factor(fitted, prior_sd, index, [sites], share)[0]
    WJF = sites.R.swapaxes(1, 2) @ (sites.RJ.reshape(-1, len(F)) @ F).reshape(sites.RJ.shape)
    by_omega = -0.5 * share * (WJF @ WJF.swapaxes(1, 2)).sum(axis=0)
    return {
        key: (np.einsum("ab,abk->k", by_omega, slope).astype(q[key].dtype), q[key])
        for key, slope in sites.omega_slopes.items()
    }


def network_spread(fitted: Fitted, prior_sd: float, converged: bool) -> NetworkSpread | None:
    """The uncertainty of the fitted network. Only a `converged` fit is warned of."""
    pars = fitted.guide.pars
    if not (index := uncertain_arrays(len(pars.M), fitted.values.weights)):
        return None
    chunks, share = _sample(fitted, index, _SITES_FOR_SPREAD), fitted.n_site / _SITES_FOR_SPREAD
    F, C, L_P = _factor(fitted, prior_sd, index, chunks, max(share, 1))
    if pars.P:
        F = _with_globals(F, C, L_P, pars.P, converged)
    return NetworkSpread(np.array(index), F.astype(fitted.guide.g.dtype))
