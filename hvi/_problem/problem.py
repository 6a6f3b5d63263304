"""The hybrid problem: data, model and the values fitted so far."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from types import MappingProxyType
from typing import Any, TypeAlias, TypeVar, cast

import jax
import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from numpyro.distributions import Distribution

from hvi._data.batch import Batch
from hvi._data.schema import Schema
from hvi._data.site_data import SiteData
from hvi._errors import listing
from hvi._guide.approximations import Approximation
from hvi._guide.guide import Fitted
from hvi._guide.state import State, Values
from hvi._jax.settings import off_mesh, own_settings
from hvi._model.likelihood import Observation, neg_logden_indep_normal
from hvi._model.process import Process
from hvi._problem.assembled import Assembled
from hvi._problem.build import assemble, prepared
from hvi._problem.inner import Settings
from hvi._problem.model import Model
from hvi._problem.replace import replaced
from hvi._problem.weights import AUTO, weights_at
from hvi._types import Key, PyTree

ProcessModel: TypeAlias = Callable[..., Any] | Process
Py: TypeAlias = Callable[..., Any] | Observation
_NONE: Mapping[str, Any] = MappingProxyType({})
_DICTS = ("theta_P", "theta_M", "theta_fix", "priors")
_Init = TypeVar("_Init", bound=Callable[..., None])


def _or_changed_copy(init: _Init) -> _Init:
    """Let `HybridProblem(prob, **changes)` mean `prob.replace(**changes)`, as it does in Julia."""

    @functools.wraps(init)
    def either(self: HybridProblem, *given: object, **arguments: object) -> None:
        if not given:
            init(self, **arguments)
            return
        prob = getattr(given[0], "probo", given[0])
        if len(given) > 1 or not isinstance(prob, HybridProblem):
            raise TypeError(
                "HybridProblem takes its arguments by name, as in HybridProblem(f=..., "
                "train_data=..., theta_M=..., priors=...). Only a problem to change may come first."
            )
        vars(self).update(vars(prob.replace(**arguments)))

    return cast(_Init, either)


class HybridProblem:
    """A process-based model whose site parameters a network predicts, with data and priors.

    It cannot be changed; `replace` makes a changed copy, and `solve` a fitted one. Each
    argument is also an attribute. `g`, `networks`, `g_t` and `theta_P` hold their fitted values.
    As in Julia, `HybridProblem(prob, **changes)` is a changed copy too.

    Results list parameters in the order given here. A custom `g` starts from its own weights,
    whatever the values in `theta_M`. A network inside `f` or `py` is fitted only if it is in
    `networks`; `solve` warns of any other. If `f` raises, the error names the site.

    Args:
        f: The process model `f(theta, x)` of one site, with parameters and drivers by name. It
            returns an array or a dict, or a pair `(y, extra)` of such. Or a `StepModel`,
            `PopulationModel` or `HostModel`.
        train_data: The sites to fit. One site has no population, and takes `priors` as they are.
        theta_M: Start values of the parameters that vary by site: numbers or arrays. `{}` is the
            pooled model, which has only globals and uses neither covariates nor `g`.
        priors: A NumPyro distribution for each name in `theta_P` and `theta_M`. An array's has
            its shape, or is a prior of one number for each entry.
        theta_P: Start values of the parameters that all sites share.
        theta_fix: Values of the parameters that are not estimated.
        test_data: Held-out sites, for early stopping and diagnostics.
        n_batch: Sites per step. The default is a sixteenth of them, between 64 and 512.
        g: The network from one site's covariates to real outputs: an Equinox, Flax NNX or Flax
            Linen module, or a factory `g(key, n_in, n_out)`. Under site effects the default sets
            its own complexity. Otherwise it is a tanh `MLP` with two hidden layers of 4 x inputs.
        init_key: The key for the network's first weights.
        scaling: "prior" shifts and scales outputs by the normal through the prior's 5% and 95%
            quantiles. "normal" and "range" do so for a `g` that ends in (0, 1), as in HVI.jl.
            "none" takes the outputs as they are.
        transforms: By name, "exp", "logistic", "identity" or a NumPyro transform from the
            unconstrained scale. The default is the one onto the prior's support.
        py: `py(y_o, y_pred, y_unc)`, the negative log density per observation; a `Likelihood`
            or `JointLikelihood`; or a dict of those by stream.
        approx: The family of the approximate posterior. None means `SiteEffectsApproximation()`.
            It means `MeanHVIApproximation()` with the point solver, `method="gradient"`,
            `objective="julia"`, `omit_priors=True`, clusters, a simulator or `hvi.julia.solve`.
        cor_blocks: Tuples of names that may be correlated; a name in none stands alone. The
            default is one block of the globals and one of the site parameters.
        pbm_covars: Globals that the network sees after the covariates, unconstrained.
        penalty: `penalty(y_pred, theta, x)`, a number added to each site's loss, or a dict of
            named parts. Those are summed, unless one named "penalty" is their total. A fourth
            argument gets the site's observations, with NaN in the gaps.
        weight_penalty: `weight_penalty(g)`, a number added once. For a Linen network it gets
            the `params` dict.
        standardize: Centre and scale the covariates by the training sites' mean and sd.
        dtype: "float32" or "float64". Data are cast to it.
        likelihood_weight: What each site's log likelihood is multiplied by. Below 1 it allows for
            errors that are not independent. With "auto", `solve` derives one for each site and
            stream, which is 1 unless the residuals clearly say otherwise. The default is that for
            the streams that are series. It is 1 with the point solver, `objective="julia"`, a
            simulator or `hvi.julia.solve`.
        model_error: With "auto", `solve` learns the errors of each continuous series whose
            residuals call for it, and `y_rep` has those. None draws from the likelihood alone.
        networks: Modules by name, which are fitted too. In `f`, `theta[name]` calls one.
        time_varying: Site parameters that vary in time. A plain `f` gets each as a series, and a
            step of a `StepModel` its own value.
        g_t: The causal network that sets those, from (step, series and covariates) to (step,
            parameters): a module or a factory, as for `g`. The default is a small dense network
            of the covariates and of each series' running means.
        network_prior_sd: The weights of `networks` and `g_t` have the prior
            N(0, network_prior_sd**2 / fan_in).
        window: The steps, after the warm-up, that a visit to a site fits. None means all.
        state: Fitted values to start from, as importers of saved fits pass them.
    """

    f: ProcessModel
    train_data: SiteData | None
    test_data: SiteData | None
    theta_M: dict[str, Any]
    theta_P: dict[str, Any]
    theta_fix: dict[str, Any]
    priors: dict[str, Any]
    n_batch: int | None
    settings: Settings
    built: Assembled

    @_or_changed_copy
    @own_settings()
    def __init__(
        self,
        *,
        f: ProcessModel,
        train_data: SiteData | None,
        theta_M: Mapping[str, ArrayLike],
        priors: Mapping[str, Distribution],
        theta_P: Mapping[str, ArrayLike] = _NONE,
        theta_fix: Mapping[str, ArrayLike] = _NONE,
        test_data: SiteData | None = None,
        n_batch: int | None = None,
        g: PyTree = None,
        init_key: Key = 0,
        scaling: str = "prior",
        transforms: Mapping[str, Any] | None = None,
        py: Py | Mapping[str, Py] = neg_logden_indep_normal,
        approx: Approximation | None = None,
        cor_blocks: Sequence[Sequence[str]] | None = None,
        pbm_covars: Sequence[str] = (),
        penalty: Callable[..., Any] | None = None,
        weight_penalty: Callable[..., Any] | None = None,
        standardize: bool = True,
        dtype: DTypeLike = "float32",
        likelihood_weight: float | str = AUTO,
        model_error: str | None = "auto",
        networks: Mapping[str, PyTree] = _NONE,
        time_varying: Sequence[str] = (),
        g_t: PyTree = None,
        network_prior_sd: float = 1.0,
        window: int | None = None,
        state: State | None = None,
    ) -> None:
        arguments = {k: v for k, v in locals().items() if k not in ("self", "state", "__class__")}
        settings = _copied(arguments)
        self._adopt(settings, assemble(settings, state or State()))

    @own_settings()
    def _adopt(self, settings: Settings, built: Assembled) -> HybridProblem:
        model, mu_P = built.model, built.state.q["mu_P"]
        current = dict(settings, dtype=model.dtype, scaling=model.scaling.kind)
        if built.state.stage != "start":
            current["theta_P"] = model.pars.P.as_starts(mu_P)
        lease = model.programs.lease()
        vars(self).update(settings=MappingProxyType(current), built=built, _lease=lease)
        return self

    def __getattr__(self, name: str) -> Any:
        settings = vars(self).get("settings", _NONE)
        if name not in settings:
            raise AttributeError(f"A HybridProblem has no attribute {name!r}.")
        return _copied({name: settings[name]})[name]

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"A HybridProblem cannot be changed. Use prob.replace({name}=...).")

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *self.settings})

    def __getstate__(self) -> tuple[dict[str, Any], Assembled]:
        return dict(self.settings), self.built

    def __setstate__(self, saved: tuple[dict[str, Any], Assembled]) -> None:
        self._adopt(*saved)

    @own_settings()
    def replace(self, **changes: Any) -> HybridProblem:
        """A copy with some arguments changed, keeping every fitted value that still applies.

        The copy shares this problem's compiled code, unless a function, the network, `priors`,
        `transforms` or `approx` is named, or its structure differs.

        Args:
            changes: Arguments of `HybridProblem`. A warning names any other setting that has to
                change with them, and says if the fitted network is lost.

        Returns:
            The changed problem.
        """
        if unknown := [name for name in changes if name not in self.settings]:
            raise TypeError(f"replace has no {listing(unknown)}. Use {listing(self.settings, 30)}.")
        return adopted(*replaced(self.built, self.settings, _copied(changes)))

    def with_values(self, weights: PyTree, state: State) -> HybridProblem:
        """A copy with other fitted values. Nothing is checked.

        Args:
            weights: The network's trained arrays, shaped like `prob.built.weights`.
            state: The other values, shaped like `prob.state`.

        Returns:
            The changed problem.
        """
        fixed = self.built.fixed | self.model.networks_at(state.q)
        built = self.built._replace(weights=weights, fixed=fixed, state=state)
        return adopted(self.settings, built)

    @property
    def g(self) -> PyTree:
        """The network with its current weights. A Linen module comes bound to them."""
        return self.model.network.module(self.built.weights, self.built.frozen)

    @property
    def approx(self) -> Approximation:
        """The approximation that was named, or else the one that the last fit settled on."""
        assert self.state.approx is not None
        return self.state.approx

    @property
    def networks(self) -> dict[str, PyTree]:
        """The modules that `f` calls, with their current weights."""
        return {name: self.built.fixed[name].module for name in self.model.networks}

    @property
    def g_t(self) -> PyTree:
        """The network of the parameters that vary in time, with its current weights; or None."""
        network = self.model.varying and self.model.varying.network
        return network and network.at(self.state.q[network.key]).module

    @property
    def model(self) -> Model:
        """The problem's structure, without its numbers."""
        return self.built.model

    @property
    def state(self) -> State:
        """The fitted values other than the network's weights."""
        return self.built.state

    @property
    def schema(self) -> Schema:
        """The covariates, categories and drivers that the problem expects."""
        assert self.state.schema is not None
        return self.state.schema

    @property
    def site_ids(self) -> np.ndarray:
        """The ids of the fitted sites."""
        assert self.state.site_ids is not None
        return self.state.site_ids

    @property
    def n_site(self) -> int:
        """The number of fitted sites."""
        return len(self.site_ids)

    @property
    def batch_size(self) -> int:
        """`n_batch`, or its default, and at most the number of sites."""
        return batch_size_for(self.n_batch, self.n_site)

    def require_data(self) -> SiteData:
        """The training data, which a problem saved with `data=False` lacks."""
        if self.train_data is None:
            raise ValueError(
                "This problem has no training data, because it was saved without them. Pass data "
                "to predict, or attach them with prob.replace(train_data=...)."
            )
        return self.train_data

    def prepare(
        self, data: SiteData, observed: bool = True, at: np.ndarray | slice | None = None
    ) -> Batch:
        """Sites as the model sees them: matched by name, and scaled like the training sites.

        Args:
            data: Sites in memory.
            observed: Include their observations.
            at: Their positions among the fitted sites, if they are such.

        Returns:
            Arrays without NaN, with sites first: `xM` is (site, covariate).
        """
        batch = prepared(self.built, self.schema.match(data), observed)
        if not observed:
            return batch
        return batch._replace(
            tempering=weights_at(self.built, self.likelihood_weight, at, data.n_site)
        )

    def __repr__(self) -> str:
        pars = self.model.pars
        return (
            f"HybridProblem({self.n_site} sites, theta_P={list(pars.P.names)}, "
            f"theta_M={list(pars.M.names)}, approx={self.approx}, stage={self.state.stage!r})"
        )


def adopted(settings: Settings, built: Assembled) -> HybridProblem:
    """The problem that was assembled from these settings."""
    return object.__new__(HybridProblem)._adopt(settings, built)


def with_state(prob: HybridProblem, **changes: Any) -> HybridProblem:
    """With some parts of its state replaced. Nothing is checked."""
    return prob.with_values(prob.built.weights, dataclasses.replace(prob.state, **changes))


def rebuilt(prob: HybridProblem, state: State, **changes: Any) -> HybridProblem:
    """A problem with the code of `prob`, some other settings, and only the values in `state`."""
    settings = {**prob.settings, **changes}
    return adopted(settings, assemble(settings, state, prob.model.pars.both, prob.model))


def values_of(prob: HybridProblem) -> Values:
    """The shared values that drawing from the problem's guide needs."""
    return Values(prob.built.weights, prob.built.frozen, prob.model.guide.q_of(prob.state))


def fitted_of(prob: HybridProblem, data: SiteData | None = None) -> Fitted:
    """The problem's guide and values, with the covariates of `data` or of its training sites."""

    def covariates(positions: np.ndarray) -> np.ndarray:
        source = prob.require_data() if data is None else data
        return prob.prepare(source.load(positions), observed=False).xM

    return Fitted(prob.model.guide, values_of(prob), prob.state, covariates)


def precision_of(prob: HybridProblem) -> contextlib.AbstractContextManager[object]:
    """A context in which `prob` can be read, also after 64-bit mode has been turned off."""
    return jax.enable_x64() if prob.model.dtype == "float64" else contextlib.nullcontext()


def batch_size_for(n_batch: int | None, n_site: int) -> int:
    """`n_batch`, or its default for so many sites, and at most their number."""
    return min(n_batch or min(max(n_site // 16, 64), 512), n_site)


def _copied(settings: Settings) -> dict[str, Any]:
    """Copy the containers, so that the caller's later edits do not reach the problem."""
    copy = dict(settings)
    for name in (*_DICTS, "transforms"):
        if name == "transforms" and copy.get(name) is None:
            continue
        if name in copy:
            if not isinstance(copy[name], Mapping | None):
                raise TypeError(f"{name} must be a dict by parameter name, got {copy[name]!r}.")
            copy[name] = {key: off_mesh(value) for key, value in (copy[name] or {}).items()}
    for name in {"theta_P", "theta_M"} & set(copy):
        copy[name] = {
            key: deepcopy(start) if isinstance(start, list | np.ndarray) else start
            for key, start in copy[name].items()
        }
    if isinstance(copy.get("py"), Mapping):
        copy["py"] = dict(copy["py"])
    if isinstance(copy.get("cor_blocks"), list | tuple):
        copy["cor_blocks"] = [tuple(b) if isinstance(b, list) else b for b in copy["cor_blocks"]]
    if "networks" in copy:
        if not isinstance(copy["networks"], Mapping | None):
            raise TypeError('networks must be a dict of modules by name, such as {"et": module}.')
        copy["networks"] = dict(copy["networks"] or {})
    for name in {"pbm_covars", "time_varying"} & set(copy):
        names = copy[name] or ()
        copy[name] = (names,) if isinstance(names, str) else tuple(names)
    return copy
