"""What fitting and prediction return."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn, Protocol, TypeAlias

import jax
import numpy as np
from jaxtyping import Float

from hvi._jax.static import Static
from hvi._labelled import LabelledArray
from hvi._model.entries import Shape
from hvi._model.likelihood import Observation
from hvi._problem.build import require_dtype
from hvi._problem.problem import HybridProblem
from hvi._problem.user_code import use_present_code
from hvi._types import Arrays, PyTree, Seed


@dataclass(frozen=True)
class FitInfo:
    """How a fit went.

    Attributes:
        reason: Why it stopped: "converged", "epochs", "max_steps", "patience", "callback",
            "interrupted" or "non_finite".
        converged: Whether the loss had stopped falling, or the messages had settled.
        steps: The number of steps, skipped ones included.
        skipped_steps: The steps that changed nothing, as their loss or gradient was not finite.
        epochs: The number of whole epochs.
        devices: Where stage "M" and stage "P" ran.
        compile_seconds: The time to set up and compile, up to the end of the first step.
        run_seconds: The time of all later steps.
        message: What went wrong, if anything did.
        time_loop: How a process model's long loop over time ran, and why if not as one kernel.
    """

    reason: str
    converged: bool
    steps: int
    skipped_steps: int
    epochs: int
    devices: dict[str, str]
    compile_seconds: float
    run_seconds: float
    message: str = ""
    time_loop: str = ""


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """The result of `solve`. Its numbers are on the host.

    Attributes:
        probo: The problem with its fitted values, to predict from or to fit further.
        losses: The loss of each step; NaN for a skipped one.
        info: How the fit went.
    """

    probo: HybridProblem
    losses: np.ndarray
    info: FitInfo

    @property
    def theta_P(self) -> dict[str, Any]:
        """The global parameters at the centre of their posterior, T(mu_P)."""
        return self.probo.theta_P

    def __getitem__(self, index: object) -> NoReturn:
        """Python also comes here to unpack, as Julia's users are used to."""
        raise TypeError(
            "A Fit is not a tuple or a dict. Read its parts by name: fit.probo, fit.theta_P "
            "(Julia's θP), fit.losses and fit.info."
        )

    def __repr__(self) -> str:
        return repr(_page_of(self))

    def _repr_html_(self) -> str:
        return _page_of(self)._repr_html_()


class Page(Protocol):
    """What prints as text, and in a notebook as HTML."""

    def _repr_html_(self) -> str: ...


_page_of: Callable[[Fit], Page]


def print_fits_as(page_of: Callable[[Fit], Page]) -> None:
    """Say what a fit prints as. Its summary needs predictions, so a higher layer supplies it."""
    global _page_of
    _page_of = page_of


def problem_of(prob: Fit | HybridProblem) -> HybridProblem:
    """The problem of a fit, or the problem itself. It runs the user's code as that is now."""
    problem = prob.probo if isinstance(prob, Fit) else prob
    if not isinstance(problem, HybridProblem):
        raise TypeError(
            f"Expected a Fit or a HybridProblem, got {type(prob).__name__}. Where a function "
            "takes a key, that comes first."
        )
    use_present_code(problem.built)
    return problem


def runnable(prob: Fit | HybridProblem) -> HybridProblem:
    """`problem_of`, if JAX can run it right now."""
    if not isinstance(prob, Fit | HybridProblem):
        raise TypeError(
            f"prob must be an hvi.HybridProblem, got {type(prob).__name__}. A Fit will do too. "
            "Where a function takes a key, that comes first."
        )
    problem = problem_of(prob)
    require_dtype(problem.model.dtype)
    return problem


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class GroupDraws:
    """Draws of one group's effects, on the unconstrained scale.

    Attributes:
        sd: The sds between its levels, (draw, par). That of a parameter without an effect is 0.
        cor: Their correlations, (draw, par, par2).
        effect: What each fitted level adds to its sites, (draw, level, par).
    """

    sd: LabelledArray
    cor: LabelledArray
    effect: LabelledArray


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class SpatialDraws:
    """Draws of each site parameter's Matérn field. Without a field, both figures are 0.

    Attributes:
        sd: The field's sd on the unconstrained scale, (draw, par).
        range: Its range, in km or else in the coordinates' unit, (draw, par).
    """

    sd: LabelledArray
    range: LabelledArray


def _by_par(title: str, values: LabelledArray, of: str = "") -> dict[str, np.ndarray]:
    return {
        f"{title} {name}{of}": a
        for name, a in zip(values.coords["par"], np.asarray(values).T, strict=True)
    }


def _spread(sd: LabelledArray, cor: LabelledArray, of: str = "") -> dict[str, np.ndarray]:
    pairs, values = itertools.combinations(enumerate(sd.coords["par"]), 2), np.asarray(cor)
    return _by_par("sd", sd, of) | {
        f"cor {a}, {b}{of}": values[:, j, k] for (j, a), (k, b) in pairs
    }


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Population:
    """Draws of the population of sites, `N(g(x), Omega)`, on the unconstrained scale.

    Attributes:
        mean: g at the mean covariates, (draw, par).
        slope: Its mean derivative per sd of a covariate, (draw, covariate, par); or None. For a
            level of a category it is the mean difference from the first level, whose own is 0.
        sd: Omega's sds, (draw, par). That of a parameter without an effect is 0.
        cor: Omega's correlations, (draw, par, par2).
        groups: The effects of each group, by its name.
        spatial: The spatial effect, or None.
    """

    mean: LabelledArray
    slope: LabelledArray | None
    sd: LabelledArray
    cor: LabelledArray
    groups: dict[str, GroupDraws] = field(default_factory=dict)
    spatial: SpatialDraws | None = None

    def by_name(self) -> dict[str, np.ndarray]:
        """Each quantity's draws on the host, but for slopes, sds and correlations that are 0.

        Returns:
            Arrays (draw,), under names such as "mean K", "slope K ~ clay", "sd K", "cor K, r",
            "sd K | region" and "range K | space".
        """
        names, each = self.sd.coords["par"], _by_par("mean", self.mean)
        if self.slope is not None:
            slope = np.asarray(self.slope)
            covariates = self.slope.coords.get(
                "covariate", [f"xM[{k}]" for k in range(slope.shape[1])]
            )
            for (k, covariate), (j, name) in itertools.product(
                *map(enumerate, (covariates, names))
            ):
                if slope[:, k, j].any():  # that of a category's first level is 0
                    each[f"slope {name} ~ {covariate}"] = slope[:, k, j]
        spread = _spread(self.sd, self.cor)
        for name, group in self.groups.items():
            spread |= _spread(group.sd, group.cor, f" | {name}")
        if self.spatial is not None:
            spread |= _by_par("sd", self.spatial.sd, " | space")
            spread |= _by_par("range", self.spatial.range, " | space")
        return each | {name: draws for name, draws in spread.items() if draws.any()}


class Scoring(Static[tuple[dict[str, Observation], Arrays]]):
    """The likelihoods and fixed parameters behind a prediction. A pickle leaves this code out."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()

    def __deepcopy__(self, memo: object) -> "Scoring":
        return self


Read: TypeAlias = list[Float[np.ndarray, "obs series"]]  # all that `g_t` has read, for each site


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Earlier:
    """What a later run needs of a prediction, beside its draws and its state.

    Attributes:
        looked_back: The `past`, `last` and `errors` of a `Start`, with draws and sites first.
        n_step: How many steps lie behind it.
        ends: The last two dates of each site, or None.
        read: What `g_t` has read, or None.
        seed: That of its draws of the inner networks' weights, or None.
    """

    looked_back: tuple[PyTree, PyTree, PyTree]
    n_step: int = field(metadata={"static": True})
    ends: Static[np.ndarray | None] = field(metadata={"static": True})
    read: Static[Read | None] = field(metadata={"static": True})
    seed: Static[Seed | None] = field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Prediction:
    """Draws from the posterior, on the devices of `gdev_P`. A point prediction has no draw axis.

    Attributes:
        theta_P: The global parameters, (draw, par). An array's entries are "k[0]", "k[1]", ...
        theta_M: The site parameters, (draw, site, par).
        y: The process model's result, (draw, site, obs), or a dict of such where it returns one.
            It is NaN where it rests on missing drivers, and None from `sample_posterior`.
        entropy: The entropy of the posterior of the globals and these sites, unconstrained.
        y_rep: With `noise=True`, replicated observations, shaped like the observed part of `y`.
        population: The population at each draw, after a fit with site effects. A pooled model and
            one site have none.
        state: A `StepModel`'s state after each site's last step, as arrays (draw, site, ...).
        theta_T: The parameters that vary in time, (draw, site, obs, par), if there are any.
        extra: Where the process model returns `(y, extra)`, the second, laid out as `y` is.
        warm_up: The first rows of `y`, which scores leave out.
    """

    theta_P: LabelledArray
    theta_M: LabelledArray
    y: Any = None
    entropy: Any = None
    y_rep: Any = None
    population: Population | None = None
    _scoring: Scoring | None = field(default=None, repr=False, metadata={"static": True})
    state: Any = field(default=None, kw_only=True)
    theta_T: LabelledArray | None = field(default=None, kw_only=True)
    extra: Any = field(default=None, kw_only=True)
    _earlier: Earlier | None = field(default=None, kw_only=True, repr=False)
    warm_up: int = field(default=0, kw_only=True, metadata={"static": True})
    _arrays: tuple[tuple[str, Shape], ...] = field(
        default=(), kw_only=True, repr=False, metadata={"static": True}
    )

    def __getitem__(self, index: object) -> NoReturn:
        """Python also comes here to unpack, as Julia's users are used to."""
        raise TypeError(
            "A Prediction is not a tuple or a dict. Read its parts by name: pred.y, pred.theta_P "
            "(Julia's θsP), pred.theta_M (θsMs) and pred.entropy."
        )
