"""A likelihood-ratio test of whether a site parameter scatters around the network's prediction.

Without scatter, site i sits at the prediction m_i. With it, one parameter has a random effect of
sd tau, which is summed out over a fixed grid:

    log ratio = sum_i log sum_k w_k(tau) p(y_i | m_i + u_k e_j) / p(y_i | m_i)

Where there is no scatter the ratio has mean 1, whatever the likelihood and however coarse the
grid. So it seldom gets large, and nothing is assumed of the residuals' distribution.

The fitted values would not do for the comparison. Each site's prior pulls on m_i, and an estimated
noise has absorbed both the sites' differences and the width of their posteriors. So the globals,
and a line through each parameter's m_i, are first set to their best values without scatter. Where
the result is in doubt, they are set again with it, which lets the noise fall.

Effects are measured in the sd that an average site's observations leave that parameter, by the
likelihood's curvature.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Bool, Float

from hvi._checks.memorising import roughness
from hvi._model.parameters import Parameters, Zeta

_ODDS = 1000.0  # the ratio that counts as evidence, for each parameter that is tried
_LEAST_SD = 0.5  # a smaller effect is within what a network gets wrong anyway
_SDS = 2.0 ** (np.arange(-8, 17) / 4)  # those that are tried, from 0.25 to 16, each 19% apart
# The nodes of the sum: close where a small effect has its mass, and far apart in the tails.
_STEPS = np.array([0.7, 1.4, 2.2, 3.2, 5.0, 8.0, 14.0, 25.0])
_GRID = np.concatenate([-_STEPS[::-1], [0.0], _STEPS])
_REACH = 4.0  # in the prior's sds; further out, a process model may fail or take very long
_MOST_ITERATIONS = 50  # of BFGS, each of which runs the model at all sites of the sample

_Moves = Float[np.ndarray, " move"]
_Sloped = tuple[float, _Moves]  # a loss and its gradient


class SiteLikelihood(Protocol):
    """Minus the log likelihood of some sites, at one zeta. Arrays have no axis of particles."""

    def values(self, zeta: Zeta) -> Float[np.ndarray, " site"]: ...

    def slopes(
        self, zeta: Zeta, weights: Float[np.ndarray, " site"]
    ) -> tuple[Float[np.ndarray, " site"], Zeta]:
        """The values, and the gradient of their weighted sum."""


class Scatter(NamedTuple):
    """The sd of one site parameter's effect, on the unconstrained scale, and where it shows."""

    position: int
    sd: float
    memorised: bool


def _weights(grid: Float[np.ndarray, " node"]) -> Float[np.ndarray, "sd node"]:
    """A normal density on the grid, for each of `_SDS` that it spans."""
    each = np.gradient(grid) * np.exp(-0.5 * (grid / _SDS[grid[-1] >= _SDS, None]) ** 2)
    return each / each.sum(axis=1, keepdims=True)


def _minimum(loss: Callable[[_Moves], _Sloped], start: _Moves) -> tuple[float, _Moves]:
    """The least finite loss that BFGS meets, and where. A unit should be about one sd."""
    from scipy import optimize

    seen = [(math.inf, start)]

    def guarded(x: _Moves) -> _Sloped:
        value, slope = loss(x)
        if math.isfinite(value):
            seen.append((value, x.copy()))
        if math.isfinite(value) and np.isfinite(slope).all():
            return value, slope
        return seen[-1][0] + 1e6, np.zeros_like(x)  # the line search backs off from this

    options = {"maxiter": _MOST_ITERATIONS, "gtol": 0.03}
    optimize.minimize(guarded, start, jac=True, method="BFGS", options=options)
    return min(seen, key=lambda pair: pair[0])


class _Comparison:
    """The two models. `x` moves the globals, and each parameter's mean and spread over sites."""

    def __init__(self, sites: SiteLikelihood, pars: Parameters, centre: Zeta, sd: Zeta) -> None:
        self.sites = sites
        self.centre = centre
        self.used: Bool[np.ndarray, " site"] = np.isfinite(sites.values(centre))
        self.used &= np.isfinite(np.asarray(sd.M)).all(axis=0)
        steps = 0.1 * np.asarray(sd.M)
        self.hessian = np.array([self._curvature(j, step) for j, step in enumerate(steps)])
        diagonal = np.abs(np.diagonal(self.hessian))
        curvature = diagonal.sum(axis=0) / np.maximum(np.count_nonzero(diagonal, axis=0), 1)
        self.unit = np.maximum(curvature, pars.M.scale**-2) ** -0.5
        self._grids = [_GRID[np.abs(_GRID) <= reach] for reach in _REACH * pars.M.scale / self.unit]
        n_used = max(int(self.used.sum()), 1)
        M = np.where(self.used, centre.M, 0)
        around = np.where(self.used, M - M.sum(axis=1, keepdims=True) / n_used, 0)
        length = np.linalg.norm(around, axis=1, keepdims=True)
        around /= np.where(length > 1e-3 * self.unit[:, None], length, np.inf)
        self._lines = self.unit[:, None] * np.stack([np.full_like(around, n_used**-0.5), around])
        self._sd_P = sd.P
        # The priors' widths keep what the observations do not inform near its fitted value.
        self._stiffness = np.concatenate([sd.P / pars.P.scale, *[self.unit / pars.M.scale] * 2])
        self._stiffness[len(sd.P) :] /= math.sqrt(n_used)
        self.start = np.zeros(len(self._stiffness))

    def _moved(self, zeta: Zeta, j: int, by: float | Float[np.ndarray, " site"]) -> Zeta:
        M = np.array(zeta.M)
        M[j] += by
        return Zeta(zeta.P, M)

    def _curvature(self, j: int, step: Float[np.ndarray, " site"]) -> Float[np.ndarray, "par site"]:
        """A row of each site's Hessian; zero where it is not known."""
        up, down = (
            self.sites.slopes(self._moved(self.centre, j, by), self.used)[1].M
            for by in (step, -step)
        )
        row = np.asarray(up - down) / (2 * step)
        return np.where(self.used & np.isfinite(row), row, 0)

    def zeta(self, x: _Moves) -> Zeta:
        P, M = np.split(x, [len(self._sd_P)])
        shift = np.einsum("aj,ajs->js", M.reshape(2, -1), self._lines)
        return Zeta(self.centre.P + self._sd_P * P, self.centre.M + shift)

    def _held(self, x: _Moves, value: float, slopes: list[Zeta]) -> _Sloped:
        """A loss with the priors' hold added, and its gradient in `x`."""
        P, M = (np.sum(part, axis=0) for part in zip(*slopes, strict=True))
        by_line = np.einsum("js,ajs->aj", np.where(np.isfinite(M), M, 0), self._lines)
        slope = np.concatenate([self._sd_P * P, by_line.ravel()]) + self._stiffness**2 * x
        return value + 0.5 * float(np.sum((self._stiffness * x) ** 2)), slope

    def without_scatter(self, x: _Moves) -> _Sloped:
        values, slope = self.sites.slopes(self.zeta(x), self.used)
        return self._held(x, float(values[self.used].sum()), [slope])

    def _nodes(self, j: int, x: _Moves) -> list[Zeta]:
        return [self._moved(self.zeta(x), j, u * self.unit[j]) for u in self._grids[j]]

    def best_sd(self, j: int, x: _Moves) -> tuple[float, float, Float[np.ndarray, "node site"]]:
        """Minus the log likelihood at the likeliest sd, that sd, and each node's share."""
        values = np.stack([self.sites.values(zeta) for zeta in self._nodes(j, x)])
        values = np.where(self.used, np.where(np.isfinite(values), values, np.inf), 0)
        least = values.min(axis=0)
        weights = _weights(self._grids[j])
        likelihoods = np.exp(least - values)
        by_site = weights @ likelihoods  # the widest sd weighs every node, so it cannot underflow
        totals = np.log(by_site).sum(axis=1)
        best = np.argmax(totals)
        shares = weights[best, :, None] * likelihoods / by_site[best]
        return least.sum() - totals[best], _SDS[best], shares * self.used

    def with_scatter(self, j: int, x: _Moves) -> _Sloped:
        value, _, shares = self.best_sd(j, x)
        slopes = [
            self.sites.slopes(zeta, np.where(share > 1e-9, share, 0))[1]
            for zeta, share in zip(self._nodes(j, x), shares, strict=True)
        ]
        return self._held(x, value, slopes)


def _own_sds(
    hessian: Float[np.ndarray, "par par site"], prior_sd: Float[np.ndarray, " par"]
) -> Float[np.ndarray, "par site"]:
    """What a site's own observations and prior leave of each parameter, with the others unknown."""
    scaled = hessian.T * np.outer(prior_sd, prior_sd)
    spectrum, basis = np.linalg.eigh((scaled + scaled.swapaxes(1, 2)) / 2)
    return (prior_sd * np.sqrt(np.sum(basis**2 / (1 + np.maximum(spectrum, 0))[:, None], -1))).T


def _around_prediction(models: _Comparison, enough: float) -> Scatter | None:
    null, x = _minimum(models.without_scatter, models.start)
    tried = [models.best_sd(j, x)[:2] for j in range(len(models.unit))]
    j = int(np.argmin([value for value, _ in tried]))
    value, tau = tried[j]
    log_ratio = float(models.sites.values(models.zeta(x))[models.used].sum()) - value
    # An estimated noise has absorbed part of the effect, so a doubtful one gets a refit.
    if tau > _LEAST_SD / 2 and log_ratio > 0 and (log_ratio < enough or tau < _LEAST_SD):
        value, x = _minimum(lambda x: models.with_scatter(j, x), x)
        log_ratio = null - value
        tau = models.best_sd(j, x)[1]
    if log_ratio >= enough and tau >= _LEAST_SD:
        return Scatter(j, float(tau * models.unit[j]), memorised=False)
    return None


def find_scatter(
    sites: SiteLikelihood,
    pars: Parameters,
    centre: Zeta,
    sd: Zeta,
    xM: Float[np.ndarray, "covariate site"] | None,
) -> Scatter | None:
    """The plainest scatter, if it is both beyond doubt and large enough to matter.

    `centre` and `sd` are the posterior's, with no axis of particles. With `xM`, scatter that the
    network has memorised is looked for too.
    """
    enough = math.log(_ODDS * len(pars.M))
    with np.errstate(all="ignore"):
        models = _Comparison(sites, pars, centre, sd)
        if models.used.sum() < 2:
            return None
        scatter = _around_prediction(models, enough)
        if scatter is not None or xM is None:
            return scatter
    sds = np.maximum(sd.M, _own_sds(models.hessian, pars.M.scale))
    log_ratios, effects = roughness(*(np.asarray(a)[:, models.used] for a in (xM, centre.M, sds))).T
    j = int(np.argmax(log_ratios))
    return Scatter(j, float(effects[j]), memorised=True) if log_ratios[j] >= enough else None
