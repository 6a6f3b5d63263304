"""The model above the sites, where groups or a spatial field tie them together.

The effects' values follow the network to their mode at each of its moves. The spread, and each
step of the hyperparameters, come from `collapsed`.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import linalg

from hvi._data.batch import parts
from hvi._guide.shared.effect import Additions, Hyper, Links, NodePrior, SharedEffect
from hvi._guide.site_effects.covariance import Covariance
from hvi._guide.state import PopulationDraws, State, Structure
from hvi._messages.algebra import Integrated, Messages, at_least
from hvi._messages.collapsed import Collapsed, draw_collapsed
from hvi._messages.linear import Design, Prior, Slopes, System, Term
from hvi._messages.population import Above, Follower, Held, Population, Shared, scoring_step
from hvi._messages.posterior import Curvature
from hvi._messages.visit import floored
from hvi._model.densities import Points
from hvi._stacks import Matrices, Vectors, apply

_LEAST_CURVATURE, _INFORMED = 0.05, 0.02  # both relative to the prior's
_MOST_SLOPES, _LEAST_COLUMNS = 1 << 25, 64
_QUICK, _FIRST_SD = 4e8, 0.5  # the first is the operations of a step that is taken at every visit
_CAVITY_DRAWS, _DRAWS_AT_ONCE, _ALIKE = 128, 256, 16


class _Effects(Follower):
    def __init__(
        self, design: Design, priors: Sequence[Prior], now: Shared, by_site: Matrices, pull: Vectors
    ) -> None:
        self._design, self._priors, self._now = design, priors, now
        self._by_site, self._pull = by_site, pull
        self.system = System(design.gram(by_site), priors)
        self._held = design.weighed(priors, now.values)

    def step(self, moved: Vectors) -> Float[np.ndarray, " value"]:
        slope = self._design.pull_back(self._pull - apply(self._by_site, moved)) - self._held
        return self.system.solve(slope[:, None])[:, 0]

    def __call__(self, moved: Vectors) -> tuple[Vectors, float]:
        step = self.step(moved)
        return self._design(step), step @ (
            self._held + 0.5 * self._design.weighed(self._priors, step)
        )

    def settled(self, moved: Vectors, share: float) -> Shared:
        values = self._now.values + share * self.step(moved)
        penalty = 0.5 * values @ self._design.weighed(self._priors, values)
        return self._now._replace(values=values, penalty=np.array(penalty))


class _Axes(NamedTuple):
    """Directions of the `uncertain` values, in which their prior is standard normal.

    Attributes:
        informed: Those that the sites say something about, with the Jacobian `J` of v in them.
        others: A factor of the covariance in the rest, which is taken as independent of all else.
    """

    informed: Float[np.ndarray, "value column"]
    others: Float[np.ndarray, "value value"]
    J: Slopes


def _tamed(above: Above, now: Population, messages: Messages) -> Messages:
    """Messages that nowhere bend upwards. Many that do can leave a level no posterior."""
    sites = Integrated(messages.precision, above.factor(now.omega))
    centre = sites.posterior(messages.slope(now.prior.mean), now.prior).mean
    return floored(
        messages, centre, slice(None), messages.precision, np.diag(above.pars.both.scale), 0
    )


def _widened(
    factor: np.ndarray, effects: Sequence[SharedEffect], hypers: Sequence[Hyper]
) -> np.ndarray:
    """A factor of the covariance with the effects' variances added."""
    added = sum(one.variances(hyper) for one, hyper in zip(effects, hypers, strict=True))
    return np.linalg.cholesky(factor @ factor.T + np.diag(added))


@dataclass(frozen=True)
class SharedAbove(Above):
    """`structures` hold the nodes of this fit, and the values that it starts from."""

    effects: tuple[SharedEffect, ...]
    structures: tuple[Structure, ...]

    @cached_property
    def node_priors(self) -> list[NodePrior]:
        return [one.prior(own) for one, own in zip(self.effects, self.structures, strict=True)]

    @cached_property
    def design(self) -> Design:
        each = zip(self.effects, self.structures, self.node_priors, strict=True)
        terms = [
            Term(self.rows_of(one), one.links(own, own["places"]), prior.position, prior.by_node)
            for one, own, prior in each
        ]
        return Design(terms, len(self.pars.both), self.g.n_site)

    def split(self, hyper: np.ndarray) -> list[np.ndarray]:
        """Each effect's own."""
        return np.split(hyper, np.cumsum([len(prior.start) for prior in self.node_priors])[:-1])

    @cached_property
    def _latest(self) -> dict[bytes, list[Prior]]:
        return {}

    def priors(self, hyper: Hyper) -> list[Prior]:
        """The latest are kept, since those of a field are costly and serve several visits."""
        if (key := hyper.tobytes()) not in self._latest:
            self._latest.clear()
            each = zip(self.node_priors, self.split(hyper), self.design.terms, strict=True)
            self._latest[key] = [
                Prior.of(p.covariances(own), term.shape[0]) for p, own, term in each
            ]
        return self._latest[key]

    def hyper_prior(self, points: Points) -> tuple[Float[np.ndarray, " point"], Points]:
        """Minus the log prior of `(omega, hyper)`, and its gradient."""
        omega, hyper = np.split(points, [len(self.covariance)])
        priors: list[Covariance | NodePrior] = [self.covariance, *self.node_priors]
        each = zip(priors, [omega, *self.split(hyper)], strict=True)
        totals, slopes = zip(*(p.neg_log_prior(self.programs, at) for p, at in each), strict=True)
        return np.sum(totals, axis=0), np.concatenate(slopes)

    def first_shared(self) -> Shared:
        values = np.zeros(self.design.n_value)
        for part, prior, own in zip(
            self.design.parts, self.node_priors, self.structures, strict=True
        ):
            values[part][prior.position] = own["value"]
        hyper = np.concatenate([own["hyper"] for own in self.structures], dtype=float)
        return Shared(values, hyper, np.full(len(hyper), _FIRST_SD), np.zeros(()))

    def offset(self, shared: Shared | None) -> Vectors:
        assert shared is not None
        return self.design(shared.values)

    def widest(self, now: Population, omega: np.ndarray) -> Float[np.ndarray, "par par"]:
        assert now.shared is not None
        return _widened(super().widest(now, omega), self.effects, self.split(now.shared.hyper))

    def neg_log_prior(self, now: Population) -> float:
        assert now.shared is not None
        return super().neg_log_prior(now) + float(now.shared.penalty)

    def follower(self, now: Population, by_site: Matrices, pull: Vectors) -> Follower:
        assert now.shared is not None
        return _Effects(self.design, self.priors(now.shared.hyper), now.shared, by_site, pull)

    def moved(self, now: Population, messages: Messages, held: bool) -> Population:
        try:
            return super().moved(now, messages, held)
        except np.linalg.LinAlgError:
            return super().moved(now, _tamed(self, now, messages), held)

    def _axes(self, now: Population, by_site: Matrices) -> _Axes:
        n, own = self.g.n_global, self.prior_precision(now.beta)
        unit = np.diag(np.pad(np.diag(own)[n:] ** -0.5, (n, 0)))  # x has a unit prior
        if n:
            prior = at_least(own[:n, :n], _LEAST_CURVATURE * self.pars.P.precision)
            unit[:n, :n] = np.linalg.cholesky(np.linalg.inv(prior))
        gained, axes = linalg.eigh(unit.T @ (self.precision(now.beta, by_site) - own) @ unit)
        most = max(_MOST_SLOPES // by_site[0].size, _LEAST_COLUMNS)
        count = min(np.sum(np.abs(gained) > _INFORMED), most)
        informed, others = np.split(np.argsort(-np.abs(gained)), [count])
        # Rounding can turn or flip eigenvectors, which must not change the draws of a key.
        rest = axes[:, others] / np.sqrt(1 + np.abs(gained[others])) @ axes[:, others].T
        axes = unit @ axes[:, informed] * np.copysign(1, axes[:, informed].sum(axis=0))
        J = np.zeros((self.g.n_site, len(by_site), count))
        for at, slopes in self.g.slopes(now.beta, np.arange(self.g.n_site)):
            J[at] = np.tensordot(slopes, axes, 1)
        return _Axes(axes, unit @ rest, J)

    def _collapsed(self, now: Population, messages: Messages) -> tuple[Collapsed, _Axes]:
        by_site = Integrated(messages.precision, self.factor(now.omega)).precision()
        whole = Collapsed(self, now, messages, (axes := self._axes(now, by_site)).J)
        with contextlib.suppress(np.linalg.LinAlgError):
            if whole.here.is_trusted:
                return whole, axes
        return Collapsed(self, now, _tamed(self, now, messages), axes.J), axes

    def _spread(
        self, now: Population, whole: Collapsed, axes: _Axes, rng: np.random.Generator
    ) -> Population:
        system, n = whole.here.system, self.g.n_global
        marginal = axes.informed @ system.of_x @ axes.informed.T + axes.others @ axes.others.T
        factor = self.factor_of(np.linalg.inv(marginal), now)
        covariance = system.at_sites()
        covariance[:n, :n] += (axes.others[:n] @ axes.others[:n].T)[..., None]
        now = now._replace(factor=factor, prior=now.prior._replace(covariance=covariance))
        return now._replace(scales=self.scales(now, whole.here.by_site, rng))

    def spread(self, now: Population, messages: Messages, rng: np.random.Generator) -> Population:
        return self._spread(now, *self._collapsed(now, messages), rng)

    def is_due(self, step: int) -> bool:
        quick = self.design.n_dense**3 + self.g.operations * len(self.g.sample) <= _QUICK
        return quick or int(np.log1p(step) * 8) != int(np.log1p(step + 1) * 8)

    def updated(
        self, now: Population, messages: Messages, rng: np.random.Generator, step: int, held: bool
    ) -> Population:
        now = self.moved(now, messages, held)
        if not self.is_due(step):
            return now
        whole, axes = self._collapsed(now, messages)
        now, n = self._spread(now, whole, axes, rng), len(now.omega)
        if held:
            return now
        information = whole.here.curvature()[0]
        point, sd = scoring_step(whole.point, whole.is_lower, whole.gradient, information)
        assert now.shared is not None
        shared = now.shared._replace(hyper=point[n:], hyper_sd=sd[n:])
        return now._replace(omega=point[:n], omega_sd=sd[:n], shared=shared)

    def drawn(
        self, rng: np.random.Generator, now: Population, messages: Messages, missing: Curvature
    ) -> Points:
        """Draws of `(x, omega, hyper, values, divergence)`."""
        whole, axes = self._collapsed(now, messages)
        points, unknowns = draw_collapsed(rng, whole, missing)
        x, moves, divergence = np.split(unknowns, [axes.J.shape[-1], -1])
        noise = rng.standard_normal((len(axes.others), x.shape[1]))
        shift = axes.informed @ x + axes.others @ noise
        x = linalg.solve_triangular(now.factor, shift, lower=True)
        return np.vstack([x, points, whole.values[:, None] + moves, divergence])

    def _by_effect(self, hyper: np.ndarray, values: np.ndarray) -> dict[str, Structure]:
        each = zip(
            self.effects, self.split(hyper), self.design.parts, self.node_priors, strict=True
        )
        return {
            one.name: {"hyper": own, "value": values[part][prior.position]}
            for one, own, part, prior in each
        }

    def completed(
        self, state: State, now: Population, messages: Messages, rest: Points | None
    ) -> State:
        assert now.shared is not None
        hyper, draws = now.shared.hyper, state.draws
        if rest is not None and draws is not None:
            hypers, values = np.split(rest[:-1].astype(draws.omega.dtype), [len(hyper)])
            draws = draws._replace(structure=self._by_effect(hypers, values), divergence=rest[-1])
            hyper = hypers.mean(axis=1, dtype=float)
        centres = zip(
            self._by_effect(hyper, now.shared.values).items(), self.structures, strict=True
        )
        structure = {name: own | centre for (name, centre), own in centres}
        return dataclasses.replace(state, structure=structure, draws=draws)


@dataclass(frozen=True)
class HeldShared(Held):
    """For new sites under a fitted population. Only the nodes that they add are fitted."""

    effects: tuple[SharedEffect, ...]
    structures: tuple[Structure, ...]
    draws: PopulationDraws

    @cached_property
    def _additions(self) -> list[Additions]:
        return [one.additions(own, own["places"]) for one, own in self._each]

    @property
    def _each(self) -> Iterator[tuple[SharedEffect, Structure]]:
        return zip(self.effects, self.structures, strict=True)

    @cached_property
    def _links(self) -> list[Links]:
        return [one.links(own, own["places"]) for one, own in self._each]

    @cached_property
    def _design(self) -> Design:
        """Each effect has one spare node, for the sites that add none."""
        terms = []
        for one, new in zip(self.effects, self._additions, strict=True):
            scale = np.pad(new.scale, ((0, 0), (0, 1)))
            links = Links(new.node[None] % scale.shape[1], scale[:, None, new.node], new.node < 0)
            terms.append(
                Term(self.rows_of(one), links, np.arange(scale.size).reshape(scale.T.shape).T, True)
            )
        return Design(terms, len(self.pars.both), self.g.n_site)

    def _priors(self, hypers: Sequence[Hyper]) -> list[Prior]:
        each = zip(self._additions, hypers, self._design.terms, strict=True)
        return [Prior.of(new.covariance(hyper)[None], term.shape[0]) for new, hyper, term in each]

    @property
    def _hypers(self) -> list[Hyper]:
        return [own["hyper"] for own in self.structures]

    def _of_old_nodes(self, values: Sequence[np.ndarray]) -> Slopes:
        total = np.zeros((self.g.n_site, len(self.pars.both), values[0].shape[-1]))
        for one, links, own in zip(self.effects, self._links, values, strict=True):
            total[:, self.rows_of(one)] += links.of(own).transpose(2, 0, 1)
        return total

    @cached_property
    def _known(self) -> Vectors:
        return self._of_old_nodes([own["value"][..., None] for own in self.structures])[..., 0].T

    def _moves(self, at: np.ndarray) -> Slopes:
        """How far some draws of the fitted population move each site's v."""
        draws = self.draws.at(at)
        total = self._of_old_nodes([draws.structure[one.name]["value"] for one in self.effects])
        for sites, slopes in self.g.slopes(self.g.start, np.arange(self.g.n_site)):
            total[sites] += slopes @ draws.shift
        return total - self._known.T[..., None]

    @cached_property
    def _uncertainty(self) -> Slopes:
        count = _CAVITY_DRAWS + 8 * self.g.n_global
        some = np.linspace(0, self.draws.n_draw - 1, count, dtype=int)
        return self._moves(some) / np.sqrt(len(some))

    def first_shared(self) -> Shared:
        return Shared(np.zeros(self._design.n_value), np.zeros(0), np.zeros(0), np.zeros(()))

    def offset(self, shared: Shared | None) -> Vectors:
        assert shared is not None
        return self._known + self._design(shared.values)

    def widest(self, now: Population, omega: np.ndarray) -> Float[np.ndarray, "par par"]:
        return _widened(super().widest(now, omega), self.effects, self._hypers)

    def _sites(self, now: Population, messages: Messages) -> tuple[Matrices, Vectors]:
        messages = _tamed(self, now, messages)
        sites = Integrated(messages.precision, self.factor(now.omega))
        return sites.precision(), sites.at(messages.slope(now.prior.mean))[1]

    def updated(
        self, now: Population, messages: Messages, rng: np.random.Generator, step: int, held: bool
    ) -> Population:
        assert now.shared is not None
        (by_site, pull), priors = self._sites(now, messages), self._priors(self._hypers)
        shared = _Effects(self._design, priors, now.shared, by_site, pull).settled(0 * pull, 1)
        covariance = System(self._design.gram(by_site, self._uncertainty), priors).at_sites()
        prior = now.prior._replace(mean=self.centres(now.beta, shared), covariance=covariance)
        return now._replace(shared=shared, prior=prior)

    def _unknowns(self, now: Population, messages: Messages) -> Float[np.ndarray, "value draw"]:
        """Those of the new nodes at each draw. A few draws in a row share their hyperparameters."""
        assert now.shared is not None
        by_site, pull = self._sites(now, messages)
        design, rng = self._design, np.random.default_rng(0)
        pull = pull + apply(by_site, design(now.shared.values))
        gram, each = design.gram(by_site), []
        for part in parts(self.draws.n_draw, _DRAWS_AT_ONCE):
            at = np.arange(part.start, part.stop)
            slopes = gram.pull_back(
                pull.T[..., None] - np.moveaxis(by_site, -1, 0) @ self._moves(at)
            )
            for few in parts(len(at), _ALIKE):
                drawn = self.draws.at(at[few][0]).structure
                system = System(
                    gram, self._priors([drawn[e.name]["hyper"].astype(float) for e in self.effects])
                )
                noise = rng.standard_normal(slopes[:, few].shape)
                each.append(system.coloured(system.whitened(slopes[:, few]) + noise))
        return np.hstack(each)

    def completed(
        self, state: State, now: Population, messages: Messages, rest: Points | None
    ) -> State:
        assert now.shared is not None
        unknowns = np.column_stack([now.shared.values, self._unknowns(now, messages)])
        centres, draws = {}, {}
        for k, ((one, own), new) in enumerate(zip(self._each, self._additions, strict=True)):
            drawn = self.draws.structure[one.name]
            old = np.concatenate([own["value"][..., None], drawn["value"]], axis=2)
            added = new.scale[..., None] * self._design.blocks(k, unknowns)[:-1].swapaxes(0, 1)
            values = np.concatenate([old, one.values_at(own, new.nodes, old) + added], axis=1)
            nodes = np.concatenate([own["nodes"], new.nodes])
            centres[one.name] = own | {"nodes": nodes, "value": values[..., 0]}
            draws[one.name] = drawn | {"value": values[..., 1:].astype(drawn["value"].dtype)}
        return dataclasses.replace(
            state, structure=centres, draws=self.draws._replace(structure=draws)
        )
