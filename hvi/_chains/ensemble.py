"""Independent fits of one problem on several devices: their pooled draws and their disagreement."""

import contextlib
import dataclasses
import inspect
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hvi._data.site_data import SiteData
from hvi._devices.memory import require_room
from hvi._devices.movers import GDevs, identity
from hvi._devices.place import places_of
from hvi._errors import ConvergenceWarning, listing, require_count
from hvi._files import PathLike
from hvi._fit.solve import solve
from hvi._fit.solvers import Solver
from hvi._fit.workers import local_devices, member_words, run_jobs
from hvi._labelled import LabelledArray
from hvi._model.mlp import MLP
from hvi._predict.predict import predict_hvi, predict_point_hvi, sample_posterior
from hvi._predict.selection import require_problem
from hvi._predict.variables import variable_table
from hvi._problem.problem import HybridProblem
from hvi._problem.results import Fit, Prediction

_MOST_SITES, _DRAWS, _WORST_RATIO = 2048, 256, 1.0


def _is_labelled(node: Any) -> bool:
    return isinstance(node, LabelledArray)


def _unconstrained(prob: HybridProblem, found: Prediction) -> np.ndarray:
    """zeta (..., variable), in the order of `variable_table`."""
    pars, theta_P, theta_M = prob.model.pars, np.asarray(found.theta_P), np.asarray(found.theta_M)
    columns = [p.transform.inverse(theta_P[..., k, None]) for k, p in enumerate(pars.P)]
    columns += [p.transform.inverse(theta_M[..., j]) for j, p in enumerate(pars.M)]
    return np.concatenate(columns, axis=-1)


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

    def predict(
        self, key: Any, data: SiteData | None = None, *, n_sample_pred: int = 200, **options: Any
    ) -> Prediction:
        """Pooled draws, taken from the members in turn. The coordinate `member` names each one's.

        The arguments are those of `predict_hvi`. `entropy` is None.
        """
        count = require_count("n_sample_pred", n_sample_pred)
        fits, parts = self.fits[:count], list[Prediction]()
        each, words = -(-count // len(fits)), member_words(key, len(fits))[:, 0]
        for fit, own in zip(fits, words, strict=True):
            found = predict_hvi(own, fit.probo, data, n_sample_pred=each, **options)
            parts.append(dataclasses.replace(found, entropy=None))
            if len(parts) == 1:
                require_room(
                    f"Pooling {count:,} draws",
                    2 * len(fits) * sum(a.nbytes for a in jax.tree.leaves(found)),
                    places_of(options.get("gdevs")).P.memory(),
                    "Ask for fewer draws or sites (n_sample_pred, i_sites).",
                )
        member = {"member": (("draw",), np.resize(self.members, count))}

        def pooled(*arrays: LabelledArray) -> LabelledArray:
            like, joined = arrays[0], _in_turn([a.data for a in arrays], count)
            return LabelledArray(joined, like.dims, like.coords, like.extra_coords | member)

        return jax.tree.map(pooled, *parts, is_leaf=_is_labelled)

    def disagreement(
        self, data: SiteData | None = None, *, sites: str = "new", by_site: bool = False
    ) -> Any:
        """How far the members' posteriors lie apart, on the unconstrained scale, as a DataFrame.

        `between` is the sd of the members' centres, `within` the root mean square of their own
        sds (NaN for point fits), and `ratio` the first over the second. There is one row a
        parameter, with the medians over at most 2,048 sites and the `worst_ratio` among them; or
        with `by_site` one row for every site. `data` and `sites` are as in `predict_hvi`.
        """
        if len(self.fits) < 2:
            raise ValueError("Disagreement needs two fitted members or more, and there is one.")
        probs = [fit.probo for fit in self.fits]
        n_site = data.n_site if isinstance(data, SiteData) else probs[0].n_site
        chosen = np.random.default_rng(0).permutation(n_site)[: None if by_site else _MOST_SITES]
        which: dict[str, Any] = {"sites": sites, "i_sites": np.sort(chosen)}
        centres = [predict_point_hvi(prob, data, **which) for prob in probs]
        between = np.std([_unconstrained(probs[0], found) for found in centres], axis=0, ddof=1)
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

    def overview(self) -> Any:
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


def _in_turn(arrays: list[Any], count: int) -> Any:
    joined = jnp.stack(arrays, axis=1)
    return joined.reshape(len(arrays) * len(arrays[0]), *joined.shape[2:])[:count]


def _restarted(prob: HybridProblem, words: np.ndarray) -> HybridProblem:
    """`prob` before any fit, with first weights from this key where its network allows that."""
    g = prob.settings["g"]
    if type(g) is MLP:
        sizes = [g.weights[0].shape[1], *(w.shape[0] for w in g.weights)]
        biases = [None if b is None else np.zeros_like(b) for b in g.biases[:-1]]
        g = MLP(MLP.create(words, sizes).weights, (*biases, g.biases[-1]), g.activations)
    state = dataclasses.replace(prob.state, q={}, rows={}, spread=None, stage="start")
    return HybridProblem(**{**prob.settings, "g": g, "init_key": words}, state=state)


def _starts(prob: HybridProblem, words: np.ndarray) -> list[HybridProblem]:
    starts = [_restarted(prob, own) for own in words[:2]]
    pairs = zip(*(jax.tree.leaves(start.built.weights) for start in starts), strict=True)
    if prob.schema.n_covariate and all(np.array_equal(*pair) for pair in pairs):
        warnings.warn(
            "g cannot be given other first weights, so all members start from the same ones and "
            "will understate the disagreement. Pass a factory g(key, n_in, n_out), or "
            "restart=False.",
            stacklevel=3,
        )
        return [prob] * len(words)
    return starts + [_restarted(prob, own) for own in words[2:]]


def _warn(ensemble: Ensemble, n_member: int) -> None:
    """Say what is missing, or where converged members disagree."""
    for k, error in ensemble.errors.items():
        cause = f"{type(error).__name__}: {error}"
        warnings.warn(f"Member {k} failed and is left out. {cause}", RuntimeWarning, stacklevel=3)
    if absent := sorted(set(range(n_member)) - {*ensemble.members, *ensemble.errors}):
        message = f"Ctrl-C came before member(s) {listing(absent)} gave a fit; they are left out."
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    if len(ensemble.fits) > 1 and all(fit.info.converged for fit in ensemble.fits):
        ratio = ensemble.disagreement()["ratio"]
        if len(apart := ratio[ratio > _WORST_RATIO]):
            warnings.warn(
                f"The members disagree on {listing(apart.index)} by up to {apart.max():.1f} times "
                "their own sd, so one fit's intervals are too narrow. Use the pooled draws, and "
                "look in overview() for members that ended at a higher loss.",
                ConvergenceWarning,
                stacklevel=3,
            )


def solve_ensemble(
    prob: HybridProblem,
    solver: Solver,
    *,
    key: Any,
    n_member: int,
    devices: Sequence[Any] | None = None,
    restart: bool = True,
    checkpoint: PathLike | None = None,
    **options: Any,
) -> Ensemble:
    """Fit a problem several times over, one member at a time on each device.

    Ctrl-C returns the members so far, and a member that fails does not stop the others. With a
    `HostModel` the members run one after the other, on the calling thread.

    Args:
        prob: The problem.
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
    """
    require_problem(prob)
    words, found = member_words(key, require_count("n_member", n_member, 2)), local_devices(devices)
    if "gdevs" in options:
        raise TypeError("solve_ensemble puts each member on one device. Pass devices=, not gdevs=.")
    inspect.signature(solve).bind(prob, solver, key=key, **options)
    starts = _starts(prob, words[:, 1]) if restart else [prob] * n_member
    if checkpoint is not None:
        Path(checkpoint).mkdir(parents=True, exist_ok=True)

    def member(k: int) -> Fit:
        device = found[k % len(found)]
        gdevs = GDevs(device, identity if prob.model.on_host else device)
        saved = None if checkpoint is None else Path(checkpoint) / f"member_{k}.npz"
        return solve(starts[k], solver, key=words[k, 0], gdevs=gdevs, checkpoint=saved, **options)

    ended = run_jobs(member, n_member, 1 if prob.model.on_host else min(len(found), n_member))
    fits = {k: fit for k, fit in ended.items() if isinstance(fit, Fit)}
    errors = {k: error for k, error in ended.items() if k not in fits}
    if not fits:
        raise next(iter(errors.values()), KeyboardInterrupt())
    ensemble = Ensemble(tuple(fits.values()), tuple(fits), errors)
    with contextlib.suppress(KeyboardInterrupt):  # a late Ctrl-C must not lose the fits
        _warn(ensemble, n_member)
    return ensemble
