"""The posterior above the sites: draws of the globals, the network's weights and Omega.

The network is linearised at its mode. A point is `(x, omega)`, where x moves the `uncertain` values
of beta in units of their Laplace approximation. A joint Gaussian is fitted at the mode, and
Hamiltonian Monte Carlo then moves its draws to the density itself, where that is affordable.

A Gaussian message gets the first two moments of its site right, and so the slope of the site's
evidence in Omega. The curvature takes the third and fourth. `Curvature` measures what is missing.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Float

from hvi._data.batch import parts
from hvi._messages.algebra import Integrated, Messages, at_least
from hvi._messages.hamiltonian import Energy, Plan, hamiltonian
from hvi._messages.visit import Sample
from hvi._model.densities import Points
from hvi._stacks import apply, dot, flip, times

if TYPE_CHECKING:
    from hvi._messages.population import Above, Population

_NUMBERS_AT_ONCE = 1 << 17
LEAST_PIVOT = 0.6  # below it, a message widens its site's prior by more than it can be trusted to
LINEAR_WITHIN, LEAST_LEFT = (4.0, 1.0), 0.3  # the first for x and for omega
_MOST_OPERATIONS, _MOST_DIFFERENCES = 3e9, 128


_PLANS = Plan(128, 8, 32), Plan(64, 6, 16)
_GAUSSIAN_DRAWS = 2048


class Curvature(NamedTuple):
    """What the sites' exact likelihoods add to the Hessian of the log density, around `omega`."""

    omega: Float[np.ndarray, " free"]
    own: Float[np.ndarray, "free free"]
    cross: Float[np.ndarray, "value free"]


def missing_curvature(
    above: Above,
    now: Population,
    omega: np.ndarray,
    at: np.ndarray,
    messages: Messages,
    sample: Sample,
) -> Curvature:
    """The share of the sites `at`, from draws under the population `omega`.

    A change above a site moves its Gaussian posterior. The slope of its evidence is off by the
    mean of the residual gradient along that move, which is zero once the message is fitted. The
    curvature is off by that term's covariance with the population's score.
    """
    factor, z = above.factor(omega), slice(above.g.n_global, None)
    sites, centre = Integrated(messages.precision, factor), now.prior.mean[:, at]
    weights = sample.weights()[0]
    weights *= 1 / np.maximum(np.sum(weights**2, axis=0), 1e-300) >= 0.1 * len(weights)
    inverse = np.linalg.pinv(factor[..., 0])
    inverse = (inverse.T @ inverse)[..., None]
    by_v = times(flip(sites.response()), flip(sample.whiten), sample.residual)
    score = times(inverse, sample.u[z] - centre[z, None])
    middle = 0.5 * (score + sites.at(messages.slope(centre))[1][z, None])
    slopes = above.covariance.slopes(omega).reshape(len(omega), -1)

    def along_omega(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return (slopes @ (a[:, None] * b).reshape(len(a) ** 2, -1)).reshape(-1, *weights.shape)

    of_omega = 0.5 * along_omega(score, score)
    of_omega = (of_omega - np.sum(of_omega * weights, axis=1, keepdims=True)) * weights
    own = np.tensordot(along_omega(by_v[z], middle), of_omega, ((1, 2), (1, 2)))
    by_site, done = times(by_v, flip(of_omega)), 0
    cross = np.zeros((len(now.factor), len(omega)))
    for some, jacobian in above.g.slopes(now.beta, at):
        cross += np.tensordot(
            jacobian, by_site[..., done : (done := done + len(some))], ((0, 1), (2, 0))
        )
    return Curvature(omega, 0.5 * (own + own.T), now.factor.T @ cross)


class Density:
    """Minus the log density of points `(x, omega)`, under the messages."""

    def __init__(self, above: Above, now: Population, messages: Messages) -> None:
        self._above, self._now, self._messages = above, now, messages
        self._centre = now.beta[above.g.uncertain, None]
        self._slope = messages.slope(now.prior.mean)
        self._jacobian = np.concatenate(
            [
                np.moveaxis(jacobian @ now.factor, 0, -1)
                for _, jacobian in above.g.slopes(now.beta, np.arange(above.g.n_site))
            ],
            axis=-1,
        )
        # The weight penalty, and what is left of the search for the mode, tilt the density.
        self._tilt = np.zeros((len(now.factor), 1))
        start = np.concatenate([self._tilt[:, 0], now.omega])[:, None]
        self._tilt = -self(start)[1][: len(now.factor)]

    def __call__(self, points: Points) -> tuple[Float[np.ndarray, " point"], Points]:
        above, (x, omega) = self._above, np.split(points, [len(self._centre)])
        beta = self._centre + self._now.factor @ x
        total, by_beta = above.g.neg_log_prior(beta, above.g.uncertain)
        prior, by_omega = above.covariance.neg_log_prior(above.programs, omega)
        total, by_x = total + prior + dot(self._tilt, x), self._now.factor.T @ by_beta + self._tilt
        factor, slope = (
            above.covariance.factor(omega)[..., None],
            0 * above.covariance.matrix(omega),
        )
        size = len(self._slope) * len(omega[0])
        for part in parts(above.g.n_site, max(_NUMBERS_AT_ONCE // size, 1)):
            precision, jacobian = (
                self._messages.precision[..., None, part],
                self._jacobian[..., part],
            )
            sites, moved = Integrated(precision, factor), x.T @ jacobian
            start = self._slope[:, None, part]
            gain, pull = sites.at(there := start - apply(precision, moved))
            gain = np.where(sites.pivots.min(axis=0) > LEAST_PIVOT, gain, -np.inf)
            total -= np.sum(gain + 0.5 * dot(start + there, moved), axis=-1)
            by_x -= np.sum(jacobian @ pull.swapaxes(1, 2), axis=0)
            own = np.einsum("ips,jps->ijp", pull[sites.z], pull[sites.z])
            slope -= 0.5 * (own - sites.precision(sites.z).sum(axis=-1))
        return total, np.concatenate([by_x, by_omega + above.covariance.pull_back(omega, slope)])


def joint_precision(
    above: Above, now: Population, messages: Messages
) -> Float[np.ndarray, "point point"]:
    """The curvature of minus the log density at the centre, by differences in Omega.

    Where the correlations are very many, theirs is the expected curvature.
    """
    expected = above.information(now.omega, Integrated(messages.precision, above.factor(now.omega)))
    own, cross = expected.copy(), np.zeros((len(now.omega), len(now.factor)))
    count = len(own) if len(own) <= _MOST_DIFFERENCES else above.covariance.n_sd
    for k, step in enumerate(np.diag(0.02 * now.omega_sd)[:count]):
        ends = [above.omega_loss(now.omega + h, messages, now.prior) for h in (step, -step)]
        own[k] = (ends[0][1] - ends[1][1]) / (2 * step.sum())
        slope = (ends[1][3] - ends[0][3]) / (2 * step.sum())
        gradient = above.g.pull_back(now.beta, slope) - above.g.pull_back(now.beta, 0 * slope)
        cross[k] = now.factor.T @ gradient[above.g.uncertain]
    own[count:, :count] = own[:count, count:].T
    left = at_least(0.5 * (own + own.T) - cross @ cross.T, LEAST_LEFT * expected)
    return np.block([[np.eye(len(now.factor)), cross.T], [cross, left + cross @ cross.T]])


def corrected(density: Energy, added: np.ndarray, origin: Points, reach: np.ndarray) -> Energy:
    """With more curvature at `origin`. That is local, so it levels off past its `reach`."""

    def with_correction(points: Points) -> tuple[np.ndarray, Points]:
        energy, slope = density(points)
        bent = np.tanh((points - origin) / reach)
        pull = added @ (reach * bent)
        return energy + 0.5 * dot(pull, reach * bent), slope + pull * (1 - bent**2)

    return with_correction


def antithetic(rng: np.random.Generator, size: int, count: int) -> Points:
    """Standard normal draws, whose second half is minus the first."""
    half = rng.standard_normal((size, count // 2))
    return np.hstack([half, -half])


def draw_population(
    rng: np.random.Generator, above: Above, now: Population, messages: Messages, missing: Curvature
) -> Points:
    """Draws of `(x, omega)`."""
    n_x, precision = len(now.factor), joint_precision(above, now, messages)
    added = -np.block([[np.zeros((n_x, n_x)), missing.cross], [missing.cross.T, missing.own]])
    added = at_least(precision + added, LEAST_LEFT * precision) - precision
    factor = np.linalg.cholesky(np.linalg.inv(precision + added))
    centre = np.concatenate([np.zeros(n_x), now.omega])[:, None]
    n_par = len(above.covariance.layout)
    cost = above.g.n_site * n_par * (40 * n_par + 3 * n_par**2 + 0.2 * n_x) + 0.3 * len(factor) ** 2
    affordable = (plan for plan in _PLANS if cost * plan.n_gradient < _MOST_OPERATIONS)
    if (plan := next(affordable, None)) is None:
        return centre + factor @ antithetic(rng, len(factor), _GAUSSIAN_DRAWS)
    under_messages, origin = Density(above, now, messages), np.pad(missing.omega, (n_x, 0))[:, None]
    reach = np.repeat(LINEAR_WITHIN, [n_x, len(now.omega)])[:, None]
    return hamiltonian(rng, corrected(under_messages, added, origin, reach), centre, factor, plan)
