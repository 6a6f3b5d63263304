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

import dataclasses
import functools
import math
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hvi._devices.place import host
from hvi._errors import ConvergenceWarning
from hvi._guide.families import Gaussian
from hvi._guide.state import NetworkSpread
from hvi._objective.loss import full_precision, weight_precisions
from hvi._predict.means import covariate_chunks
from hvi._problem.model import Model
from hvi._problem.problem import HybridProblem

_MOST_WEIGHTS, _MOST_IN_ONE_ARRAY = 1536, 4096
_SITES_FOR_SLOPE, _SITES_FOR_SPREAD, _SITES_PER_CHUNK = 1024, 16_384, 1024
_FAR_WIDER = 0.1  # a conditional variance, as a share of the prior's
OMEGA = "log_var_omega", "rho_omega"


def uncertain_arrays(model: Model, weights: Any) -> tuple[int, ...]:
    """Which arrays of weights get a distribution: the output layer, then others while they fit."""
    shapes = [w.shape for w in jax.tree.leaves(weights)]
    chosen, size = [], 0
    for k in sorted(range(len(shapes)), key=lambda k: (len(model.pars.M) not in shapes[k], -k)):
        limit = _MOST_IN_ONE_ARRAY if len(model.pars.M) in shapes[k] else _MOST_WEIGHTS
        if size + math.prod(shapes[k]) <= limit:
            chosen.append(k)
            size += math.prod(shapes[k])
    return tuple(sorted(chosen))


def jacobians(
    model: Model, index: tuple[int, ...], weights: Any, frozen: Any, mu_P: Any, xM: Any
) -> Any:
    """J (site, par, weight) at covariates (covariate, site), for the arrays at `index`."""
    leaves, structure = jax.tree.flatten(weights)

    def means(varied: dict[int, Any], x: Any) -> Any:
        changed = jax.tree.unflatten(structure, [varied.get(k, w) for k, w in enumerate(leaves)])
        return jnp.concatenate(model.predict(changed, frozen, x[:, None], mu_P, None).mean)

    with full_precision():
        found = jax.vmap(jax.jacrev(means), (None, 1))({k: leaves[k] for k in index}, xM)
    shape = xM.shape[1], len(model.pars.M), -1
    return jnp.concatenate([found[k].reshape(shape) for k in index], axis=2)


def covariance(log_var: Any, rho: Any, model: Model) -> Any:
    """The covariance (..., par, par) of site parameters, from values with any sites last."""
    L = Gaussian(log_var, rho, model.pars.blocks_M).factor()
    with full_precision():
        return L @ jnp.swapaxes(L, -1, -2)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _linearised(
    model: Model, index: tuple[int, ...], weights: Any, frozen: Any, q: Any, rows: Any, xM: Any
) -> Any:
    values = q["log_var_omega"], q["rho_omega"], model
    omega, slopes = covariance(*values), jax.jacfwd(covariance, (0, 1))(*values)
    S = covariance(rows["log_var"].T, rows["rho"].T, model)
    moved = rows.get("coupling", jnp.zeros((*S.shape[:2], len(model.pars.P)), S.dtype))
    if model.pars.pbm_covars:
        G = jax.jacfwd(lambda z: jnp.stack(model.predict(weights, frozen, xM, z, None).mean, 1))
        moved = moved - G(q["mu_P"])
    L_P = Gaussian(q["log_var_P"], q["rho_P"], model.pars.blocks_P).factor()
    return jacobians(model, index, weights, frozen, q["mu_P"], xM), S, moved, omega, slopes, L_P


class _Sites(NamedTuple):
    """Some sites in the linearised model: W_i = R_i' R_i, and `RJ` holds R_i J_i."""

    R: np.ndarray
    RJ: np.ndarray
    cross: np.ndarray
    omega_slopes: Any
    L_P: np.ndarray


def _sample(prob: HybridProblem, index: tuple[int, ...], most: int) -> Any:
    """Chunks of at most `most` sites, taken at random with a fixed seed."""
    positions = np.sort(np.random.default_rng(0).permutation(prob.n_site)[:most])
    values = host().put((prob.built.weights, prob.built.frozen, prob.state.q))
    for part, xM in covariate_chunks(prob, prob.require_data(), positions, _SITES_PER_CHUNK):
        count = part.stop - part.start
        padded = positions[part][np.minimum(np.arange(xM.shape[1]), count - 1)]
        rows = {name: a[padded] for name, a in prob.state.rows.items()}
        found = _linearised(prob.model, index, *values, rows, xM)
        J, S, moved, omega, slopes, L_P = jax.tree.map(lambda a: np.asarray(a, np.float64), found)
        whiten = np.linalg.inv(np.linalg.cholesky(omega + 1e-6 * np.diag(np.diag(omega))))
        left, axes = np.linalg.eigh(whiten @ S[:count] @ whiten.T)
        R = np.sqrt(1 - np.clip(left, 0, 1))[:, :, None] * (axes.swapaxes(1, 2) @ whiten)
        cross = -np.tensordot(J[:count], whiten.T @ whiten @ moved[:count], ((0, 1), (0, 1)))
        yield _Sites(R, R @ J[:count], cross, slopes, L_P)


def _factor(prob: HybridProblem, index: tuple[int, ...], chunks: Any, n_used: int) -> Any:
    """F with F F' = inv(H), C, and the globals' L. The sites in `chunks` stand for all."""
    from scipy.linalg import lapack

    arrays = jax.tree.leaves(prob.built.weights)
    each = jax.tree.leaves(weight_precisions(prob.model, prob.built.weights))
    H = np.diag(np.concatenate([np.full(arrays[k].size, each[k]) for k in index]))
    C = np.zeros((len(H), len(prob.model.pars.P)))
    for chunk in chunks:
        C += prob.n_site / n_used * chunk.cross
        stacked = chunk.RJ.reshape(-1, len(H))
        H += prob.n_site / n_used * (stacked.T @ stacked)
    H[np.diag_indices_from(H)] *= 1 + 1e-12 * len(H)
    return lapack.dtrtri(np.linalg.cholesky(H), lower=True)[0].T, C, chunk.L_P


def _with_globals(
    F: np.ndarray, C: np.ndarray, L: np.ndarray, prior_sd: np.ndarray, warn: bool
) -> np.ndarray:
    """The factor of the weights' marginal covariance, with rows for the globals' shift below it."""
    U, overlap, Vt = np.linalg.svd(F.T @ C @ L, full_matrices=False)
    # What is left of the globals' precision is a difference of two estimates. It cannot be less
    # than the prior's.
    least = np.clip(np.sum((L @ Vt.T / prior_sd[:, None]) ** 2, axis=0), 1e-12, 1)
    left = np.maximum(1 - overlap**2, least)
    if warn and np.any((left == least) & (least < _FAR_WIDER)):
        warnings.warn(
            "The fit cannot tell a global from the network, so its interval is as wide as its "
            "prior. It may be too rough: solve again with the default optimisers, and leave "
            "epochs out. If that does not help, site parameters can stand in for that global.",
            ConvergenceWarning,
            stacklevel=4,
        )
    weights = F + (F @ U * (left**-0.5 - 1)) @ U.T
    return np.vstack([weights, -(L @ Vt.T * np.sqrt(1 / left - 1)) @ U.T])


def occam_slopes(prob: HybridProblem) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """For each of Omega's values, the slope of `log det H / 2` and where it was taken."""
    index, q = uncertain_arrays(prob.model, prob.built.weights), prob.state.q
    if not index:
        return {name: (np.zeros_like(q[name]), q[name]) for name in OMEGA}
    n_used = min(prob.n_site, _SITES_FOR_SLOPE)
    (sites,) = chunks = list(_sample(prob, index, n_used))
    F = _factor(prob, index, chunks, n_used)[0]
    WJF = sites.R.swapaxes(1, 2) @ (sites.RJ.reshape(-1, len(F)) @ F).reshape(sites.RJ.shape)
    by_omega = -0.5 * prob.n_site / n_used * (WJF @ WJF.swapaxes(1, 2)).sum(axis=0)
    return {
        name: (np.einsum("ab,abk->k", by_omega, slope).astype(q[name].dtype), q[name])
        for name, slope in zip(OMEGA, sites.omega_slopes, strict=True)
    }


def with_network_spread(prob: HybridProblem, warn: bool = False) -> HybridProblem:
    """`prob` with the uncertainty of its fitted network, if it has site effects."""
    index = uncertain_arrays(prob.model, prob.built.weights)
    if not (prob.model.site_effects and index):
        return prob
    n_used = min(prob.n_site, _SITES_FOR_SPREAD)
    F, C, L_P = _factor(prob, index, _sample(prob, index, n_used), n_used)
    if prob.model.pars.P:
        F = _with_globals(F, C, L_P, np.array([p.scale for p in prob.model.pars.P]), warn)
    spread = NetworkSpread(np.array(index), F.astype(prob.model.dtype))
    return prob.with_values(prob.built.weights, dataclasses.replace(prob.state, spread=spread))
