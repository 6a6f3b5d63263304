"""Sampling a problem's exact posterior, to check the variational one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import Float

from hvi._chains.mixing import mixing, variable_table
from hvi._chains.nuts import (
    Nuts,
    Target,
    Transitions,
    Whitened,
    fitted_moments,
    run_chains,
    target_of,
)
from hvi._chains.population import WithPopulation, population_target, sampled_population
from hvi._devices.memory import host_memory
from hvi._devices.movers import GDevs, Mover, local_devices
from hvi._devices.placement import Place, Places, require_room
from hvi._devices.threads import deferred_interrupt
from hvi._errors import ConvergenceWarning, listing, require_choice, require_count, warn
from hvi._guide.state import PopulationDraws
from hvi._jax.random import member_seeds
from hvi._jax.settings import own_settings
from hvi._labelled import LabelledArray
from hvi._model.parameters import Zeta
from hvi._objective.loss import Objective
from hvi._predict.draws import posterior_draws
from hvi._predict.evaluate import Drawn, posterior_sampler
from hvi._predict.outputs import labelled, require_drawable
from hvi._predict.population import labelled_population
from hvi._predict.predict import Predictor
from hvi._predict.selection import Chunk, select
from hvi._problem.alone import with_true_priors
from hvi._problem.problem import HybridProblem
from hvi._problem.results import Fit, Prediction, runnable
from hvi._types import Key

if TYPE_CHECKING:
    import pandas as pd

_LEAST_DRAWS, _WORST_R_HAT, _LEAST_ESS, _COARSEST_ENERGY = 8, 1.05, 100, 0.1
_FITTED_DRAWS = 1000


@dataclass(frozen=True, eq=False, repr=False)
class HMCInfo:
    """How the chains ran. Arrays are on the host, and leave the warm-up out.

    Attributes:
        diverging: Whether each transition diverged, (chain, draw).
        n_step: Each transition's leapfrog steps, (chain, draw).
        accept_prob: Each transition's mean acceptance probability, (chain, draw).
        step_size: Each chain's step size, in sds of the fit as the warm-up rescaled them.
        devices: Where the chains ran.
        table: What `comparison(by_site=True)` copies.
        message: What is wrong with the chains; empty if nothing was found.
        energy: Each transition's Hamiltonian, (chain, draw).
    """

    diverging: np.ndarray
    n_step: np.ndarray
    accept_prob: np.ndarray
    step_size: np.ndarray
    devices: tuple[str, ...]
    table: pd.DataFrame
    message: str
    energy: np.ndarray | None = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class HMCResult(Prediction):
    """A `Prediction` whose draws are those of the chains, one chain after the other.

    The coordinate `chain` says which chain each draw is from. `entropy` is None.
    """

    info: HMCInfo = field(metadata={"static": True})

    @property
    def r_hat(self) -> float:
        """The largest R-hat of any parameter at any site."""
        return float(np.max(self.info.table["r_hat"].to_numpy()))

    @property
    def ess(self) -> float:
        """The smallest effective sample size, bulk or tail, of any parameter at any site."""
        return float(np.min(self.info.table[["ess_bulk", "ess_tail"]].to_numpy()))

    @property
    def divergences(self) -> int:
        """The number of transitions that diverged after the warm-up."""
        return int(self.info.diverging.sum())

    def comparison(self, by_site: bool = False) -> pd.DataFrame:
        """The fit against the chains on the unconstrained scale.

        Args:
            by_site: Give a row for each parameter at each site, not one for each parameter.

        Returns:
            A DataFrame in which `sd_ratio` is `vi_sd / hmc_sd`, and `shift` is
            `(vi_mean - hmc_mean) / hmc_sd`. A parameter's row has the median over sites, but the
            root mean square of `shift`, and the worst `r_hat`, `ess_bulk` and `ess_tail`.
        """
        if by_site:
            return self.info.table.copy()
        rules: dict[str, Any] = dict.fromkeys(self.info.table.columns[2:], "median")
        rules["shift"] = lambda a: np.sqrt(np.mean(a.to_numpy() ** 2))
        rules["r_hat"] = lambda a: a.max(skipna=False)
        rules["ess_bulk"] = rules["ess_tail"] = lambda a: a.min(skipna=False)
        return self.info.table.groupby("par", sort=False).agg(rules)

    def __repr__(self) -> str:
        n_chain, n_draw = self.info.diverging.shape
        return (
            f"HMCResult({n_chain} chain(s) of {n_draw:,} draws, r_hat <= {self.r_hat:.3f}, "
            f"ess >= {self.ess:.0f}, {self.divergences:,} divergences)"
        )


def _flat(zeta: Zeta) -> Float[np.ndarray, "draw variable"]:
    P, M = jax.device_get(zeta)
    return np.hstack([P.T, np.moveaxis(M, 1, 0).reshape(M.shape[1], -1)], dtype=float)


def _columns(
    draws: Float[np.ndarray, "chain draw variable"], vi_mean: np.ndarray, vi_sd: np.ndarray
) -> dict[str, np.ndarray]:
    mean, sd = draws.mean((0, 1), np.float64), draws.std((0, 1), np.float64, ddof=1)
    columns = {"vi_mean": vi_mean, "hmc_mean": mean, "vi_sd": vi_sd, "hmc_sd": sd}
    with np.errstate(divide="ignore", invalid="ignore"):
        columns |= {"sd_ratio": vi_sd / sd, "shift": (vi_mean - mean) / sd}
    return columns | mixing(draws)


def _table(prob: HybridProblem, nuts: Nuts, target: Target, draws: np.ndarray) -> pd.DataFrame:
    """With the population held. Parameters that then cannot move are left out."""
    moments = fitted_moments(nuts.objective, nuts.objective.places.M.put(target))
    columns = _columns(draws, *(_flat(zeta)[0] for zeta in moments))
    return variable_table(prob.model.pars, prob.site_ids, columns).query("vi_sd != 0")


def _table_with_population(
    key: Key, prob: HybridProblem, nuts: Nuts, draws: np.ndarray, population: PopulationDraws
) -> pd.DataFrame:
    import pandas as pd

    sampler = posterior_sampler(key, prob, nuts.objective, _FITTED_DRAWS, network=True)
    fitted = _flat(sampler(select(prob).chunk(0, prob.n_site)).zeta)
    columns = _columns(draws, fitted.mean(axis=0), fitted.std(axis=0))
    table = variable_table(prob.model.pars, prob.site_ids, columns)
    ours, theirs = (
        labelled_population(prob, some).by_name()
        for some in (population, posterior_draws(key, prob, _FITTED_DRAWS))
    )
    fitted = np.column_stack([theirs.get(name, np.zeros(_FITTED_DRAWS)) for name in ours])
    draws = np.column_stack(list(ours.values())).reshape(*draws.shape[:2], -1)
    columns = _columns(draws, fitted.mean(axis=0, dtype=float), fitted.std(axis=0, dtype=float))
    above = pd.DataFrame({"par": list(ours), "site": None, **columns})
    return pd.concat([table, above], ignore_index=True)


def _complaints(nuts: Nuts, kept: Transitions, table: pd.DataFrame, n_sample: int) -> str:
    """What speaks against trusting the chains, with remedies."""
    complaints, count = [], kept.diverging.size
    if kept.diverging.shape[1] < n_sample:
        complaints.append(f"Ctrl-C stopped the chains after {kept.diverging.shape[1]:,} draws.")
    if kept.diverging.any():
        complaints.append(
            f"{kept.diverging.sum():,} of {count:,} transitions diverged, so the draws may be "
            "biased. Raise target_accept, and check that f is smooth and finite over the priors."
        )
    if len(bad := table[~(table["r_hat"] <= _WORST_R_HAT)]):
        complaints.append(
            f"R-hat is above {_WORST_R_HAT} for {len(bad):,} value(s) of "
            f"{listing(bad['par'].unique())}, so the chains disagree. Raise n_warmup and "
            "n_sample, and look for several modes."
        )
    if len(bad := table[~(table[["ess_bulk", "ess_tail"]] >= _LEAST_ESS).all(axis=1)]):
        complaints.append(
            f"The effective sample size is below {_LEAST_ESS} for {len(bad):,} value(s) of "
            f"{listing(bad['par'].unique())}. Raise n_sample."
        )
    if (cut := np.sum(kept.n_step >= 2**nuts.max_tree_depth - 1)) > count / 10:
        complaints.append(
            f"{cut:,} of {count:,} transitions were cut short, which is slow but not wrong. "
            "Improve the fit, or raise max_tree_depth."
        )
    rounding = np.abs(kept.potential).max() * np.finfo(nuts.objective.model.dtype).eps
    if rounding > _COARSEST_ENERGY:
        complaints.append(
            f"The log density is so large that it is rounded by {rounding:.2g}. Use "
            'dtype="float64", or fewer sites.'
        )
    return " ".join(complaints)


def _predicted(predictor: Predictor, draws: np.ndarray) -> Prediction:
    """The labelled results at draws (chain, draw, variable)."""
    selection, flat = predictor.selection, draws.reshape(predictor.n_draw, -1)
    n_P = len(selection.prob.model.pars.P)
    by_site = flat[:, n_P:].reshape(len(flat), -1, len(selection)).swapaxes(0, 1)

    def stored(chunk: Chunk) -> Drawn:
        return Drawn(Zeta(flat[:, :n_P].T, by_site[..., chunk.batch.number]))

    predictor.sampler = stored
    chain = np.repeat(np.arange(len(draws)), draws.shape[1])
    return jax.tree.map(
        lambda a: LabelledArray(
            a.data, a.dims, a.coords, a.extra_coords | {"chain": (("draw",), chain)}
        ),
        labelled(selection, predictor.whole(), None, predictor.population()),
        is_leaf=lambda a: isinstance(a, LabelledArray),
    )


def _check_problem(prob: HybridProblem) -> None:
    if not prob.model.process.traceable:
        raise ValueError(
            "sample_hmc needs a process model that JAX can trace, because NUTS calls it inside "
            "compiled loops, and this is a HostModel. Write it in jax.numpy, or check the fit "
            "with hvi.solve_ensemble."
        )
    if prob.state.stage != "posterior":
        raise ValueError(
            "sample_hmc starts from a fitted posterior, and this problem has none. Solve it with "
            "hvi.HybridPosteriorSolver, and pass fit.probo."
        )


def _check_room(predictor: Predictor, place: Place) -> None:
    """Refuse before sampling what could not be returned after it."""
    prob, n_draw = predictor.selection.prob, predictor.n_draw
    what = f"Sampling {prob.n_site:,} sites with {n_draw:,} draws"
    remedy = (
        "Ask for fewer draws, pass outputs=False, or sample fewer sites with "
        "prob.replace(train_data=prob.train_data.subset(...))."
    )
    results = predictor.site_bytes * prob.n_site
    draws = n_draw * prob.n_site * len(prob.model.pars.M) * np.dtype(prob.model.dtype).itemsize
    on_cpu = place.platform == "cpu"
    require_room(what, 3 * draws + on_cpu * results, host_memory(), remedy)
    require_room(what, results, place.memory(), remedy)


@own_settings()
def sample_hmc(
    key: Key,
    prob: Fit | HybridProblem,
    *,
    n_chain: int = 4,
    n_warmup: int = 300,
    n_sample: int = 500,
    devices: Sequence[Mover] | None = None,
    target_accept: float = 0.8,
    max_tree_depth: int = 10,
    outputs: bool = True,
    noise: bool = False,
    progress: bool | str = "auto",
    population: bool = False,
) -> HMCResult:
    """Sample the globals and all fitted sites with NUTS. Ctrl-C returns the draws so far.

    The fit gives the start and the coordinates, and does not change what is sampled. Only with
    site effects does it enter: g and Omega, the sites' prior, are held at their fitted values,
    unless `population` is set. One site has no population, and takes the user's priors.

    Args:
        key: An int seed or a JAX key.
        prob: A fit, or a problem, fitted with `HybridPosteriorSolver`.
        n_chain: The number of chains. Each starts at its own draw from the fit.
        n_warmup: Each chain's transitions that tune the step size and scales, and are dropped.
        n_sample: Each chain's draws.
        devices: The devices to share the chains out over. The default is this process's GPUs,
            or else its CPU devices. The results are on the first.
        target_accept: The acceptance rate to tune for. A higher one gives fewer divergences.
        max_tree_depth: A transition takes fewer than `2 ** max_tree_depth` leapfrog steps.
        outputs: Give `y`, the process model's result at each draw.
        noise: Also draw replicated observations, `y_rep`.
        progress: As in `solve`.
        population: Under site effects, sample Omega and g's weights too. That checks the whole
            model. The result then has a `population`, and `comparison` has rows for it.

    Returns:
        The draws of all chains in a row: `theta_P` (draw, par), `theta_M` (draw, site, par), and
        any `y` and `y_rep` (draw, site, obs), with the chains' diagnostics.
    """
    _check_problem(prob := runnable(prob))
    n_chain, n_warmup = require_count("n_chain", n_chain), require_count("n_warmup", n_warmup)
    n_sample = require_count("n_sample", n_sample, _LEAST_DRAWS)
    require_choice("progress", progress, ("auto", True, False))
    if not (isinstance(target_accept, float | np.floating) and 0 < target_accept < 1):
        raise ValueError(f"target_accept must lie between 0 and 1, got {target_accept!r}.")
    if require_count("max_tree_depth", max_tree_depth) > 30:
        raise ValueError(f"max_tree_depth can be 30 at the most, got {max_tree_depth}.")
    if noise:
        require_drawable(prob, "noise=True")
    seeds, local = member_seeds(key, n_chain)[:, 0], local_devices(devices)
    local = local[: -(-n_chain // -(-n_chain // len(local)))]  # more would not end sooner
    first, gdevs = Place(local[:1]), GDevs(local[0], local[0])

    def predictor(n_draw: int) -> Predictor:
        return Predictor(
            key, select(prob), n_chain * n_draw, gdevs, run=outputs or noise, noise=noise
        )

    _check_room(predictor(n_sample), first)
    objective = Objective(with_true_priors(prob).model, Places(first, first))
    kind, target = population_target(prob) if population else (Whitened, target_of(prob))
    place = Place(local, ("particles",)) if len(local) > 1 else first
    nuts = Nuts(objective, place, n_warmup, float(target_accept), int(max_tree_depth), kind)
    kept = run_chains(nuts, target, seeds, n_sample, progress)
    if kept.zeta.shape[1] < _LEAST_DRAWS:
        raise KeyboardInterrupt
    with deferred_interrupt():  # a late Ctrl-C must not lose the draws
        n_zeta = len(prob.model.pars.P) + len(prob.model.pars.M) * prob.n_site
        (zeta, above), maker = np.split(kept.zeta, [n_zeta], axis=2), predictor(kept.zeta.shape[1])
        if isinstance(kind, WithPopulation):
            maker.draws = sampled_population(prob, kind, np.concatenate(above))
            table = _table_with_population(key, prob, nuts, zeta, maker.draws)
        else:
            table = _table(prob, nuts, target, zeta)
        names = tuple(str(Place((device,))) for device in local)
        message = _complaints(nuts, kept, table, n_sample)
        stats = kept.diverging, kept.n_step, kept.accept_prob, kept.step_size[:, -1]
        drawn = _predicted(maker, zeta)
    if message:
        warn(message, ConvergenceWarning)
    return HMCResult(**vars(drawn), info=HMCInfo(*stats, names, table, message, kept.energy))
