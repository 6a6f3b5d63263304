"""From the sites' factors and an estimate of the population to a problem's state.

A state holds each site's Gaussian under the fitted population. Its factor is that Gaussian over
the population's.
"""

from __future__ import annotations

import numpy as np
from scipy import linalg

from hvi._guide.site_effects.joint import covariance_in
from hvi._guide.site_effects.population import OMEGA
from hvi._guide.state import NetworkSpread, PopulationDraws
from hvi._model.densities import Points
from hvi._population.arrays import values_of
from hvi._population.covariates import Square
from hvi._population.draws import Draws
from hvi._population.population import Estimate, Population, at_least
from hvi._problem.problem import HybridProblem, with_state
from hvi._problem.regression import Regressor
from hvi._sites.factor import Factors, Integrated
from hvi._sites.stacks import flip, times

# Of the globals' variance given the weights, by Laplace's approximation, the share that is left
# where draws seem to leave less.
_LEAST_OWN = 0.1
_JITTER = 1e-12  # of a variance, so that a covariance that rounding has made singular has a root


def with_sites(
    prob: HybridProblem,
    population: Population,
    g: Regressor,
    now: Estimate,
    factors: Factors,
    order: np.ndarray,
) -> HybridProblem:
    """With each site's Gaussian given the globals and the weights.

    It is that with the shared effects at zero. In a draw, the site responds to all of them.
    """
    layout = prob.model.pars.M
    g = g.with_form(now.form)
    n = g.n_global
    sites = Integrated(factors.precision, population.scatter(now.hyper).root)
    alone = now.centres.mean - population.known.mean - population.design(now.values)
    mean = (alone + sites.effects(factors.slope(alone)))[n:]
    covariance = times(sites.root[n:], flip(sites.root[n:]))
    response = sites.response()[n:]
    coupling = response[:, :n]
    if prob.model.pars.pbm_covars:
        for at, slopes in g.slopes(now.beta, np.arange(g.n_site)):
            of_g = np.moveaxis(slopes[:, n:, :n], 0, -1)
            coupling[..., at] += times(response[:, n:][..., at], of_g)
    plain = np.flatnonzero(~population.space.own[n:, 0])
    response[plain] = 0
    if "coupling" not in prob.state.rows:
        covariance += times(coupling, now.centres.covariance[:n, :n], flip(coupling))
    covariance[plain, plain] = layout.scale[plain, None] ** 2
    rows = {"mean": mean, "coupling": coupling, "response": response[:, n + plain]}
    rows["unseen"] = now.unseen[n:]
    rows |= values_of(covariance, layout.blocks)
    back = np.argsort(order)
    rows = {k: np.moveaxis(rows[k], -1, 0).astype(prob.model.dtype)[back] for k in prob.state.rows}
    return with_state(prob, rows=rows, stage="posterior")


def _spread(
    index: tuple[int, ...], laplace: Square, of_globals: Square
) -> tuple[NetworkSpread | None, Square]:
    """That of the weights at `index`, and the covariance of the globals given those."""
    if not index:
        return None, of_globals
    n = len(of_globals)
    of_weights = laplace[n:, n:] + _JITTER * np.diag(np.diag(laplace)[n:])
    root = linalg.cholesky(of_weights, lower=True)
    pulled = linalg.solve_triangular(root, laplace[n:, :n], lower=True).T
    floor = _LEAST_OWN * (laplace[:n, :n] - pulled @ pulled.T)
    floor += _JITTER * np.diag(np.diag(laplace)[:n])
    given = at_least(of_globals - pulled @ pulled.T, floor)
    return NetworkSpread(np.array(index), np.vstack([root, pulled])), given


def with_population(
    prob: HybridProblem,
    population: Population,
    g: Regressor,
    now: Estimate,
    factors: Factors,
    omega: Points,
    draws: Draws | None,
) -> tuple[HybridProblem, Estimate]:
    """With the globals, the network and Omega; and the estimate at the mean of any draws.

    `omega` has its coordinates at those draws, or else at the estimate.
    """
    g = g.with_form(now.form)
    n = g.n_global
    dtype = prob.model.dtype
    covariance = covariance_in(prob.model.guide)
    index = g.index if population.fits_weights else ()
    laplace = population.covariance(now, factors)
    of_globals = laplace[:n, :n]
    drawn = None
    if draws is not None:
        moved = np.pad(draws.shift[:n].mean(axis=1), (0, len(now.beta) - n))
        now = population.at(now, now.beta + moved, now.values)
        shift = draws.shift - moved[g.uncertain, None]
        of_globals = shift[:n] @ shift[:n].T / shift.shape[1]
        lines = g.lines(now.beta, shift, linearised=True).astype(dtype)
        varied = (shift if index else shift[:n]).astype(dtype)
        drawn = PopulationDraws(
            np.array(index, int), varied, omega.astype(dtype), lines[0], lines[1:]
        )
    spread, of_globals = _spread(index, laplace, of_globals)
    q = {f"{name}_P": a for name, a in values_of(of_globals, prob.model.pars.P.blocks).items()}
    q["mu_P"] = now.beta[:n]
    for name, value in covariance.values(covariance.mean(omega)[:, None]).items():
        q[OMEGA[name]] = value[:, 0]
    prob = with_state(
        prob,
        q={name: q.get(name, value).astype(dtype) for name, value in prob.state.q.items()},
        spread=spread and spread._replace(factor=spread.factor.astype(dtype)),
        draws=drawn,
    )
    return g.put_in(prob, now.beta), now
