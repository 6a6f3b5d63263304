"""Comparing models: leaving out one site at a time, and the evidence.

Both need each site's likelihood with its own parameters integrated out, at draws of all that lies
above the sites. Leaving a site out then reweights those draws (Vehtari, Gelman and Gabry 2017).
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import special

from hvi._analysis.constants import constants_left_out
from hvi._analysis.tables import Table, as_html, as_text
from hvi._data.arrays import refuse_sites
from hvi._data.comparing import same_observations
from hvi._devices.movers import GDevs
from hvi._devices.placement import host, places_of
from hvi._errors import listing, require_count, warn
from hvi._fit.solve import solve
from hvi._fit.solvers import HybridPosteriorSolver
from hvi._guide.shared.effect import SharedEffect
from hvi._guide.site_effects.joint import covariance_in, joint_of
from hvi._jax.random import seed_of
from hvi._jax.settings import own_settings
from hvi._labelled import LabelledArray
from hvi._model.densities import neg_log_prior
from hvi._objective.loss import Objective
from hvi._population.terms import Exchangeable, Term, Terms
from hvi._predict.draws import drawn_state, omega_is_point, shifted_positions, with_draws
from hvi._predict.integrals import ROUND, site_ratios
from hvi._predict.selection import select
from hvi._problem.features import regressor_of
from hvi._problem.problem import HybridProblem, adopted, with_state
from hvi._problem.results import Fit, runnable
from hvi._problem.weights import HELD, as_stored, weights_in
from hvi._types import Key

if TYPE_CHECKING:
    import pandas as pd

WORST_K = 0.7
_LEAST_DRAWS = 100
_SIMILAR_WEIGHTS = 0.1  # within this share, a posterior is a good proposal under other weights


@dataclass(frozen=True, eq=False, repr=False)
class Loo:
    """How well each site is predicted from all the others. Higher is better.

    Attributes:
        elpd: The sum of `pointwise`.
        se: Its standard error, from the scatter of the sites.
        pointwise: The log density of each site's observations, had it not been fitted, (site,).
        pareto_k: Above 0.7, that site's figure is unreliable, (site,).
    """

    elpd: float
    se: float
    pointwise: LabelledArray
    pareto_k: LabelledArray

    @property
    def doubtful(self) -> np.ndarray:
        """The ids of the sites whose figure is unreliable."""
        return self.pareto_k.coords["site"][~(self.pareto_k.data <= WORST_K)]

    def _page(self) -> tuple[str, list[Table], list[str]]:
        table = Table("", ["estimate", "se"], [("elpd", self.elpd, self.se)])
        notes = [_doubts(self.doubtful)] if len(self.doubtful) else []
        return f"Leaving out each of {self.pointwise.shape[0]:,} sites", [table], notes

    def __repr__(self) -> str:
        return as_text(*self._page())

    def _repr_html_(self) -> str:
        return as_html(*self._page())


def _doubts(sites: np.ndarray) -> str:
    return (
        f"Pareto k is above {WORST_K} at {len(sites):,} site(s), {listing(sites.tolist())}. The "
        "fit leans on them too much for their figures to be reliable. hvi.cross_validate refits."
    )


class _Integrals(NamedTuple):
    """Of a chunk of sites, the logs of `integrals.Ratios` averaged over each of two rounds."""

    joint: Float[np.ndarray, "2 draw site"]
    fitted: Float[np.ndarray, "2 draw site"]
    globals: tuple[Float[np.ndarray, "par_P draw"], float]


def _log_mean(logs: np.ndarray, axis: int = 0) -> np.ndarray:
    return special.logsumexp(logs, axis=axis) - math.log(logs.shape[axis])


def _integrals(
    key: Key, prob: HybridProblem, n_sample: int, gdevs: GDevs | None
) -> Iterator[_Integrals]:
    if prob.state.stage != "posterior":
        raise ValueError("This needs a posterior. Solve with hvi.HybridPosteriorSolver first.")
    unfitted = prob.model.guide.unfitted(prob.state, np.arange(prob.n_site))
    remedy = "Solve again, or condition the fit on them."
    refuse_sites(unfitted, prob.site_ids, "The data have changed since the fit", remedy)
    objective, rng = Objective(prob.model, places_of(gdevs)), np.random.default_rng(seed_of(key))
    n_draw = objective.places.padded(require_count("n_sample", n_sample, _LEAST_DRAWS), "particles")
    state = drawn_state(key, prob, n_draw)

    def chunks() -> Iterator[_Integrals]:
        guide = prob.model.guide
        for _, ratios in site_ratios(rng, select(prob), objective, guide, state, (n_draw, 2)):
            _, *logs, shared = zip(*ratios, strict=True)
            joint, fitted = (_log_mean(np.reshape(a, (2, ROUND, n_draw, -1)), 1) for a in logs)
            yield _Integrals(joint, fitted, shared[0])

    return chunks()


def _left_out(log_likelihood: Float[np.ndarray, " draw"]) -> tuple[float, float]:
    """One site's log predictive density, and its Pareto k."""
    from arviz_stats.base import array_stats  # slow to import

    log_weights, k = -log_likelihood, -math.inf if np.ptp(log_likelihood) < 1 else math.inf
    if not np.isfinite(log_likelihood).all():
        return float(_log_mean(log_likelihood)), math.inf
    with contextlib.suppress(ValueError):  # a flat tail
        log_weights, k = array_stats.psislw(log_likelihood, r_eff=1)
    return float(_log_mean(log_weights + log_likelihood) - _log_mean(log_weights)), float(k)


def _standard_error(values: np.ndarray) -> float:
    return float(math.sqrt(len(values)) * np.std(values, ddof=len(values) > 1))


def _unseen(log_likelihood: Float[np.ndarray, " draw"]) -> tuple[float, float]:
    """`_left_out` for a site that the draws have not seen. They need no weights, so k is -inf."""
    return float(_log_mean(log_likelihood)), -math.inf


def _totalled(pointwise: LabelledArray, k: LabelledArray) -> Loo:
    return Loo(float(pointwise.data.sum()), _standard_error(pointwise.data), pointwise, k)


def _require_separable(prob: HybridProblem) -> None:
    """Raise unless the population has seen all of a site's observations, or none of them."""
    shares_effects = prob.model.guide.all_of(SharedEffect)
    if prob.n_site == 1 and not prob.state.conditioned:
        raise ValueError(
            "Leaving out the only site leaves nothing to predict it from. Compare such fits by "
            "hvi.log_evidence, or hold out some of its rows with hvi.cross_validate(periods=...)."
        )
    if prob.state.conditioned == "fitted" or (prob.state.conditioned and shares_effects):
        raise ValueError(
            "After this condition, what the sites share has seen only a part of their "
            "observations, so no site can be left out of it. Solve again from this problem first, "
            "or score the new observations under the earlier fit with hvi.score."
        )


@own_settings()
def loo(
    key: Key, prob: Fit | HybridProblem, *, n_sample: int = 1000, gdevs: GDevs | None = None
) -> Loo:
    """Leave out one site at a time, with no refit, and predict all its observations.

    Only under site effects does the network have a posterior that can forget a site. Otherwise
    the figure is too good by what the network has memorised, and there is a warning. After
    `condition` on new sites, it is their density under the population, which has not seen them.

    Args:
        key: An int seed or a JAX key.
        prob: A fit or a problem, fitted with `HybridPosteriorSolver`.
        n_sample: The draws of all that sites share. The model runs 16 times a site at each.
        gdevs: Where the network and the process model run.

    Returns:
        `elpd` and its `se`, with `pointwise` (site,) and `pareto_k` (site,).
    """
    prob = runnable(prob)
    learned = prob.model.guide.replaces_priors
    _require_separable(prob)
    chunks = _integrals(key, prob, n_sample, gdevs)
    predicted = _unseen if prob.state.conditioned else _left_out
    memorises = bool(prob.model.pars.M) and not learned
    if not prob.state.conditioned and (memorises or omega_is_point(prob)):
        what = "Omega" if learned else "The network"
        remedy = "Solve again from this fit" if learned else "Use hvi.cross_validate"
        warn(f"{what} is a point that has seen every site, so this elpd is too high. {remedy}.")
    with np.errstate(all="ignore"):
        each = [
            predicted(site)
            for chunk in chunks
            for site in _log_mean(chunk.joint if learned else chunk.fitted).T
        ]
        pointwise, k = (
            LabelledArray(a, ("site",), {"site": prob.site_ids}) for a in np.array(each).T
        )
        result = _totalled(pointwise, k)
    if len(result.doubtful):
        warn(_doubts(result.doubtful))
    return result


def _require_comparable(probs: dict[str, HybridProblem]) -> None:
    """Raise unless all score the same observations, and nothing else that differs."""
    (first, like), *others = probs.items()
    for name, prob in others:
        data = like.require_data(), prob.require_data()
        warm_ups = like.model.process.warm_up, prob.model.process.warm_up
        if not same_observations(*data, warm_ups):
            if warm_ups[0] != warm_ups[1] and same_observations(*data):
                raise ValueError(
                    f"{name!r} has a warm-up of {warm_ups[1]:,} steps and {first!r} one of "
                    f"{warm_ups[0]:,}, so they score other observations. Give both the longer "
                    "warm_up, or set the observations in it to NaN for both."
                )
            raise ValueError(
                f"{name!r} and {first!r} differ in their sites or observations, so their "
                "densities cannot be compared. Fit the same ones, in the same order and units."
            )
        if prob.model.penalty != like.model.penalty:
            raise ValueError(
                f"{name!r} and {first!r} differ in their penalty. It is part of each site's log "
                "density and is not normalised, so its size would decide the ranks. Give all the "
                "same function or none, or compare them with hvi.cross_validate."
            )


def _constants(probs: dict[str, HybridProblem]) -> dict[str, Float[np.ndarray, " site"] | float]:
    """What each fit's likelihood leaves out. If all have the same one, that cancels."""
    first, *others = (prob.model.observations for prob in probs.values())
    if all(observations == first for observations in others):
        return dict.fromkeys(probs, 0.0)
    constants = {name: constants_left_out(prob) for name, prob in probs.items()}
    if unknown := [name for name, constant in constants.items() if np.isnan(constant).any()]:
        raise ValueError(
            f"The likelihood of {listing(unknown)} does not integrate to 1 over an observation, "
            "and the constant that it leaves out cannot be found. Give it all its terms, as "
            "hvi.Likelihood does. If it has them, as a censored one may, compare by hvi.loo."
        )
    return dict(constants)


def _under_one_weighting(
    key: Key, probs: dict[str, HybridProblem], gdevs: GDevs | None
) -> dict[str, HybridProblem]:
    """With the highest likelihood weight that any has, by site and stream.

    A worse model earns lower weights, under which its misfit would cost it less.
    """
    by_stream = [weights_in(p.built, p.likelihood_weight) for p in probs.values()]
    each = [[weights[name] for name in sorted(weights)] for weights in by_stream]
    highest = np.max(each, axis=0)
    weighted = {}
    for (name, prob), own in zip(probs.items(), each, strict=True):
        weighted[name] = prob
        if not np.array_equal(own, highest):
            streams = prob.model.observations
            held = as_stored(dict(zip(sorted(streams), highest, strict=True)), streams)
            settings = {"likelihood_weight": HELD, "model_error": None, "approx": prob.approx}
            built = with_state(prob, likelihood_weights=held).built
            weighted[name] = adopted({**prob.settings, **settings}, built)
        is_far = not np.allclose(own, highest, rtol=_SIMILAR_WEIGHTS, atol=0)
        if is_far and prob.state.stage == "posterior" and not prob.state.conditioned:
            solver = HybridPosteriorSolver()
            weighted[name] = solve(
                weighted[name], solver, key=key, gdevs=gdevs, progress=False
            ).probo
    return weighted


def _less(one: Loo, constants: Float[np.ndarray, " site"] | float) -> Loo:
    pointwise = LabelledArray(one.pointwise.data - constants, ("site",), one.pointwise.coords)
    return _totalled(pointwise, one.pareto_k)


@own_settings()
def compare(
    key: Key,
    fits: Mapping[str, Fit | HybridProblem],
    *,
    n_sample: int = 1000,
    gdevs: GDevs | None = None,
) -> pd.DataFrame:
    """Rank models of the same observations by `loo`.

    The fits must score the same observations, so their warm-ups must leave the same ones, and have
    the same penalty if any. Where their likelihoods differ, the constant that a plain function
    leaves out is found by integration, and put back. All are scored under the highest likelihood
    weights that any has. One whose own are clearly lower is first solved again under those.

    Args:
        key: An int seed or a JAX key.
        fits: The fits, by name.
        n_sample: As in `loo`.
        gdevs: As in `loo`.

    Returns:
        A DataFrame with a row for each fit, best first: `elpd` and its `se`; `elpd_diff` from the
        best and its `se_diff`; and the number of `doubtful` sites. A difference of less than two
        `se_diff` can be chance.
    """
    import pandas as pd

    if not (isinstance(fits, Mapping) and fits):
        raise TypeError('fits must be a dict of fits by name, such as {"simple": fit, ...}.')
    probs = {name: runnable(fit) for name, fit in fits.items()}
    _require_comparable(probs)
    if len(probs) > 1 and any(prob.model.penalty for prob in probs.values()):
        warn("Each elpd includes the penalty, which is not normalised and can sway the ranks.")
    probs = _under_one_weighting(key, probs, gdevs)
    constants = _constants(probs)
    each = {
        name: _less(loo(key, prob, n_sample=n_sample, gdevs=gdevs), constants[name])
        for name, prob in probs.items()
    }
    ranked = sorted(each, key=lambda name: -each[name].elpd)

    def row(one: Loo) -> tuple[float, ...]:
        difference = one.pointwise.data - each[ranked[0]].pointwise.data
        return one.elpd, one.se, difference.sum(), _standard_error(difference), len(one.doubtful)

    columns = ["elpd", "se", "elpd_diff", "se_diff", "doubtful"]
    return pd.DataFrame([row(each[name]) for name in ranked], pd.Index(ranked, name="fit"), columns)


def _population_terms(prob: HybridProblem) -> float:
    """The mean log prior of the globals, the weights, Omega and shared effects, plus entropy."""
    from scipy import stats  # slow to import

    draws = prob.state.draws
    guide = prob.model.guide
    g = regressor_of(prob, host())
    assert draws is not None
    omega = np.asarray(draws.omega, float)
    at = shifted_positions(g, draws.index.tolist())
    prior = g.neg_log_prior(g.start[at, None] + draws.shift, at, g.is_anchored(g.start))[0]
    constant = 0.5 * np.log(2 * np.pi / g.precision[at[g.n_global :] - g.n_global]).sum()
    factor = joint_of(guide, prob.state).factor
    normal = 0.5 * math.log(2 * math.pi * math.e)
    if draws.omega_is_point:  # it is given, and so has neither a prior nor an entropy
        entropy = np.linalg.slogdet(factor[: len(at), : len(at)])[1] + normal * len(at)
        return float(entropy - prior.mean() - constant)
    terms: list[Term] = [Exchangeable(covariance_in(guide))]
    entropy = np.linalg.slogdet(factor)[1] + normal * len(factor)
    free = omega
    for one in guide.all_of(SharedEffect):
        hyper = np.asarray(draws.structure[one.name]["hyper"], float)
        terms.append(one.term(prob.state.structure[one.name]))
        free = np.vstack([free, hyper])
    prior += Terms(guide.programs, terms).neg_log_prior(free)[0]
    if draws.divergence is not None:
        given_omega = np.diag(np.linalg.cholesky(np.atleast_2d(np.cov(free))))[len(omega) :]
        entropy += np.sum(np.log(given_omega) + normal) - draws.divergence.mean()
    # An sd that may be near zero is far from Gaussian, and has less entropy.
    skew = stats.differential_entropy(free, axis=1) - normal - np.log(free.std(axis=1))
    entropy += skew[skew < -0.02].sum()
    return float(entropy - prior.mean() - constant)


@own_settings()
def log_evidence(
    key: Key, prob: Fit | HybridProblem, *, n_sample: int = 1000, gdevs: GDevs | None = None
) -> float:
    """The log density of all observations under the model, with every parameter integrated out.

    It is the posterior mean of the log joint density, plus the posterior's entropy. It depends on
    the priors far more than `loo` does. Weights without a distribution stay as fitted, and
    `weight_penalty` is left out. Without site effects, the model's sites have the user's priors,
    and so does one site, which has no population.

    Args:
        key: An int seed or a JAX key.
        prob: A fit or a problem, fitted with `HybridPosteriorSolver`.
        n_sample: As in `loo`.
        gdevs: Where the network and the process model run.

    Returns:
        One number, in nats.
    """
    prob = with_draws(runnable(prob))
    total = 0.0
    if prob.state.conditioned:
        raise ValueError(
            "After condition, the population has not been fitted to these sites, so their evidence "
            "is not known. Solve again from this problem first, or use hvi.loo."
        )
    learned, chunks = prob.model.guide.replaces_priors, _integrals(key, prob, n_sample, gdevs)
    if omega_is_point(prob):
        warn(
            "Omega is a point in this fit, as are any shared effects. The evidence given those is "
            "too high. Solve again from this fit."
        )
    for chunk in chunks:
        # The log of a mean of few draws is too low, and twice as much so for half of them.
        whole, halves = _log_mean(chunk.joint), chunk.joint.mean(axis=0)
        total += np.where(np.isfinite(halves), 2 * whole - halves, whole).mean(axis=0).sum()
    if learned:
        return float(total + _population_terms(prob))
    zeta_P, entropy = chunk.globals
    prior = neg_log_prior(prob.model.programs, prob.model.pars.P, zeta_P)[0]
    return float(total + entropy - prior.mean())
