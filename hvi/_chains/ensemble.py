"""Independent fits of one problem on several devices: their pooled draws and their disagreement."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from hvi._chains.mixing import variable_table
from hvi._data.batch import site_sample
from hvi._data.site_data import SiteData
from hvi._devices.movers import GDevs, Mover, local_devices
from hvi._devices.placement import host, places_of, require_room
from hvi._devices.threads import run_jobs
from hvi._errors import ConvergenceWarning, listing, require_count, warn
from hvi._files import PathLike
from hvi._fit.solve import solve
from hvi._fit.solvers import Solver
from hvi._jax.random import derive, member_seeds
from hvi._jax.settings import own_settings
from hvi._labelled import LabelledArray
from hvi._model.adaptive import AdaptiveNetwork
from hvi._model.network import MLP
from hvi._predict.predict import predict_hvi, predict_point_hvi, sample_posterior
from hvi._predict.selection import NEW
from hvi._problem.problem import HybridProblem, rebuilt
from hvi._problem.results import Fit, Prediction, runnable
from hvi._types import Array, Key, PyTree, Seed

if TYPE_CHECKING:
    import pandas as pd

_MOST_SITES, _DRAWS, _WORST_RATIO = 2048, 256, 1.0


def _is_labelled(node: object) -> bool:
    return isinstance(node, LabelledArray)


def _unconstrained(prob: HybridProblem, pred: Prediction) -> np.ndarray:
    """zeta (..., variable), in the order of `variable_table`."""
    pars = prob.model.pars
    columns = [zeta[..., None] for zeta in pars.P.inverse(np.asarray(pred.theta_P))]
    return np.concatenate(columns + pars.M.inverse(np.asarray(pred.theta_M)), axis=-1)


@dataclass(frozen=True, eq=False, repr=False)
class Ensemble:
    """The result of `solve_ensemble`.

    Attributes:
        fits: The fit of each member that gave one.
        members: The number of each of those members.
        errors: The exception of each member that failed, by its number.
    """

    fits: tuple[Fit, ...]
    members: tuple[int, ...]
    errors: dict[int, Exception]

    @own_settings()
    def predict(
        self, key: Key, data: SiteData | None = None, *, n_sample_pred: int = 200, **options: Any
    ) -> Prediction:
        """Pooled draws, taken from the members in turn. The coordinate `member` names each one's.

        Args:
            key: An int seed or a JAX key.
            data: As in `predict_hvi`.
            n_sample_pred: The number of draws, of all members together.
            options: Further arguments of `predict_hvi`.

        Returns:
            What `predict_hvi` does, with `y` (draw, site, obs), but without `entropy`.
        """
        count = require_count("n_sample_pred", n_sample_pred)
        fits, parts = self.fits[:count], list[Prediction]()
        each, seeds = -(-count // len(fits)), member_seeds(key, len(fits))[:, 0]
        for fit, own in zip(fits, seeds, strict=True):
            pred = predict_hvi(own, fit.probo, data, n_sample_pred=each, **options)
            parts.append(dataclasses.replace(pred, entropy=None))
            if len(parts) == 1:
                require_room(
                    f"Pooling {count:,} draws",
                    2 * len(fits) * sum(a.nbytes for a in jax.tree.leaves(pred)),
                    places_of(options.get("gdevs")).P.memory(),
                    "Ask for fewer draws or sites (n_sample_pred, i_sites).",
                )
        member = {"member": (("draw",), np.resize(self.members, count))}

        def pooled(*arrays: LabelledArray) -> LabelledArray:
            like, joined = arrays[0], _in_turn([a.data for a in arrays], count)
            return LabelledArray(joined, like.dims, like.coords, like.extra_coords | member)

        return jax.tree.map(pooled, *parts, is_leaf=_is_labelled)

    @own_settings()
    def disagreement(
        self, data: SiteData | None = None, *, sites: str = NEW, by_site: bool = False
    ) -> pd.DataFrame:
        """How far the members' posteriors lie apart, on the unconstrained scale.

        Args:
            data: As in `predict_hvi`.
            sites: As in `predict_hvi`.
            by_site: Give a row for each parameter at each site, not one for each parameter.

        Returns:
            A DataFrame in which `between` is the sd of the members' centres, `within` the root
            mean square of their own sds (NaN for point fits), and `ratio` the first over the
            second. A parameter's row has the medians over at most 2,048 sites, and the
            `worst_ratio` among them.
        """
        if len(self.fits) < 2:
            raise ValueError("Disagreement needs two fitted members or more, and there is one.")
        probs = [fit.probo for fit in self.fits]
        n_site = data.n_site if isinstance(data, SiteData) else probs[0].n_site
        which: dict[str, Any] = {
            "gdevs": GDevs(host().devices[0], host().devices[0]),
            "sites": sites,
            "i_sites": site_sample(n_site, n_site if by_site else _MOST_SITES),
        }
        centres = [predict_point_hvi(prob, data, **which) for prob in probs]
        between = np.std([_unconstrained(probs[0], pred) for pred in centres], axis=0, ddof=1)
        within = np.full_like(between, np.nan)
        if probs[0].state.stage == "posterior":
            drawn = (
                sample_posterior(k, prob, data, n_sample_pred=_DRAWS, **which)
                for k, prob in enumerate(probs)
            )
            within = np.sqrt(
                np.mean([_unconstrained(probs[0], d).var(0, ddof=1) for d in drawn], 0)
            )
        columns = {"between": between, "within": within, "ratio": between / within}
        table = variable_table(probs[0].model.pars, centres[0].theta_M.coords["site"], columns)
        if by_site:
            return table
        groups = table.drop(columns="site").groupby("par", sort=False)
        return groups.median().assign(worst_ratio=groups["ratio"].max())

    def overview(self) -> pd.DataFrame:
        """A DataFrame of how each member ended. `loss` is the mean of its last tenth of steps."""
        import pandas as pd

        def row(fit: Fit) -> dict[str, Any]:
            last = pd.Series(fit.losses[-max(len(fit.losses) // 10, 1) :], dtype=float)
            ending = {name: getattr(fit.info, name) for name in ("reason", "converged", "steps")}
            return ending | {"loss": last.mean(), "device": fit.info.devices["M"]}

        return pd.DataFrame(map(row, self.fits), pd.Index(self.members, name="member"))

    def __repr__(self) -> str:
        converged = sum(fit.info.converged for fit in self.fits)
        failed = f", {len(self.errors)} failed" if self.errors else ""
        return f"Ensemble({len(self.fits)} members, {converged} converged{failed})"


def _in_turn(arrays: list[Array], count: int) -> Array:
    joined = jnp.stack(arrays, axis=1)
    return joined.reshape(len(arrays) * len(arrays[0]), *joined.shape[2:])[:count]


def _redrawn(module: PyTree, seed: Seed) -> PyTree:
    """An `MLP` with first weights from this seed. Any other stays as it is."""
    if type(module) is not MLP:
        return module
    sizes = [module.weights[0].shape[1], *(w.shape[0] for w in module.weights)]
    biases = [None if b is None else np.zeros_like(b) for b in module.biases[:-1]]
    return MLP(MLP.create(seed, sizes).weights, (*biases, module.biases[-1]), module.activations)


def _restarted(prob: HybridProblem, seed: Seed) -> HybridProblem:
    """`prob` before any fit, with first weights from this key where its networks allow that."""
    g, inner = _redrawn(prob.settings["g"], seed), enumerate(prob.settings["networks"].items())
    networks = {name: _redrawn(one, np.asarray(derive(seed, k))) for k, (name, one) in inner}
    fitted: Any = {"q": {}, "rows": {}, "spread": None, "draws": None, "likelihood_weights": None}
    state = dataclasses.replace(
        prob.state, stage="start", inner_spread=None, model_error={}, **fitted
    )
    return rebuilt(prob, state, g=g, networks=networks, init_key=seed)


def _starts(prob: HybridProblem, seeds: np.ndarray) -> list[HybridProblem]:
    starts = [_restarted(prob, own) for own in seeds[:2]]
    pairs = zip(*(jax.tree.leaves(start.built.weights) for start in starts), strict=True)
    is_default = isinstance(prob.model.network, AdaptiveNetwork)  # its start does not matter
    if prob.schema.n_covariate and not is_default and all(np.array_equal(*pair) for pair in pairs):
        warn(
            "g cannot be given other first weights, so all members start from the same ones and "
            "will understate the disagreement. Pass a factory g(key, n_in, n_out), or "
            "restart=False."
        )
        return [prob] * len(seeds)
    return starts + [_restarted(prob, own) for own in seeds[2:]]


def _warn(ensemble: Ensemble, n_member: int) -> None:
    """Say what is missing, or where converged members disagree."""
    for k, error in ensemble.errors.items():
        cause = f"{type(error).__name__}: {error}"
        warn(f"Member {k} failed and is left out. {cause}", RuntimeWarning)
    if absent := sorted(set(range(n_member)) - {*ensemble.members, *ensemble.errors}):
        message = f"Ctrl-C came before member(s) {listing(absent)} gave a fit; they are left out."
        warn(message, ConvergenceWarning)
    if len(ensemble.fits) > 1 and all(fit.info.converged for fit in ensemble.fits):
        ratio = ensemble.disagreement()["ratio"]
        if len(apart := ratio[ratio > _WORST_RATIO]):
            warn(
                f"The members disagree on {listing(apart.index)} by up to {apart.max():.1f} times "
                "their own sd, so one fit's intervals are too narrow. Use the pooled draws, and "
                "look in overview() for members that ended at a higher loss.",
                ConvergenceWarning,
            )


@own_settings()
def solve_ensemble(
    prob: Fit | HybridProblem,
    solver: Solver,
    *,
    key: Key,
    n_member: int,
    devices: Sequence[Mover] | None = None,
    restart: bool = True,
    checkpoint: PathLike | None = None,
    **options: Any,
) -> Ensemble:
    """Fit a problem several times over, one member at a time on each device.

    Ctrl-C returns the members so far, and a member that fails does not stop the others. With a
    `HostModel` the members run one after the other, on the calling thread.

    Args:
        prob: The problem, or a fit.
        solver: As in `solve`.
        key: An int seed or a JAX key. A member's keys depend on this and its number alone.
        n_member: The number of fits.
        devices: Member k runs on `devices[k % len(devices)]`. The default is this process's
            GPUs, or else its CPU devices.
        restart: Start each member afresh, with its own first weights. False starts them all
            from the problem's current values, so that only their batches and noise differ.
        checkpoint: A folder, for one checkpoint file per member.
        options: Further arguments of `solve`, but not `gdevs`. A `callback` is called by every
            member, from that member's thread.

    Returns:
        The members' fits, which can be pooled and compared.
    """
    prob = runnable(prob)
    traceable = prob.model.process.traceable
    seeds, local = member_seeds(key, require_count("n_member", n_member, 2)), local_devices(devices)
    if "gdevs" in options:
        raise TypeError("solve_ensemble puts each member on one device. Pass devices=, not gdevs=.")
    inspect.signature(solve).bind(prob, solver, key=key, **options)
    starts = _starts(prob, seeds[:, 1]) if restart else [prob] * n_member
    if checkpoint is not None:
        Path(checkpoint).mkdir(parents=True, exist_ok=True)

    def member(k: int) -> Fit:
        device = local[k % len(local)]
        gdevs = GDevs(device, device if traceable else host().devices[0])
        saved = None if checkpoint is None else Path(checkpoint) / f"member_{k}.npz"
        return solve(starts[k], solver, key=seeds[k, 0], gdevs=gdevs, checkpoint=saved, **options)

    ended = run_jobs(member, n_member, min(len(local), n_member) if traceable else 1)
    fits = {k: fit for k, fit in ended.items() if isinstance(fit, Fit)}
    errors = {k: error for k, error in ended.items() if isinstance(error, Exception)}
    if not fits:
        raise next(iter(errors.values()), KeyboardInterrupt())
    ensemble = Ensemble(tuple(fits.values()), tuple(fits), errors)
    with contextlib.suppress(KeyboardInterrupt):  # a late Ctrl-C must not lose the fits
        _warn(ensemble, n_member)
    return ensemble
