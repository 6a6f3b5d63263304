"""The population that a problem has: one that is learned, one that is held, or the user's prior.

Each kind says how the population is built from the problem's state, and written back to it.
"""

from __future__ import annotations

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import optimize

from hvi._data.batch import parts
from hvi._fit.messages.amendments import UsersPrior
from hvi._fit.messages.result import with_population, with_sites
from hvi._fit.messages.workers import Amendment
from hvi._guide.alone import holds_priors, may_be_alone
from hvi._guide.shared.effect import SharedEffect
from hvi._guide.site_effects.joint import covariance_in
from hvi._guide.site_effects.population import omega_values
from hvi._guide.state import PopulationDraws, Structure
from hvi._population.complexity.adaptation import Complexity, Fixed
from hvi._population.covariates import Beta
from hvi._population.design import Design, Effect, Links
from hvi._population.draws import Draws
from hvi._population.population import Estimate, NoOptimiser, Optimiser, Population
from hvi._population.system import Prior, Slopes, System
from hvi._population.terms import Exchangeable, Hyper, Known, Term, Terms
from hvi._problem.problem import HybridProblem, with_state
from hvi._problem.regression import Regressor
from hvi._sites.factor import Factors, Normals
from hvi._sites.settings import Space

_CAVITY_DRAWS = 128  # of a held population, and eight for each global, which give its spread
_SITES_AT_ONCE = 4096
_DRAWS_AT_ONCE = 256
_ALIKE = 16  # so many draws in a row share the hyperparameters of the nodes that new sites add


class Start(NamedTuple):
    beta: Beta
    values: Float[np.ndarray, " value"]
    hyper: Hyper


class Kind(ABC):
    """A problem's population, with its sites in this `order`.

    Attributes:
        is_drawn: Whether the fit ends by drawing it.
        amendments: What the sites' likelihoods need under it.
    """

    population: Population
    start: Start
    is_drawn = True
    amendments: tuple[Amendment, ...] = ()

    def __init__(self, prob: HybridProblem, space: Space, g: Regressor, order: np.ndarray) -> None:
        self.prob = prob
        self.space = space
        self.g = g
        self.order = order
        self.covariance = covariance_in(prob.model.guide)
        self.omega = self.covariance.of_values(omega_values(dict(prob.state.q)))
        self.effects = prob.model.guide.all_of(SharedEffect)

    def complexity(self) -> Complexity:
        return Fixed()

    def _rows_of(self, effect: SharedEffect) -> np.ndarray:
        return self.g.n_global + np.array(effect.covariance.effects, int)

    def _population(
        self, own: Term, shared: Sequence[Effect], movable: np.ndarray, optimiser: Optimiser
    ) -> Population:
        size = len(self.space)
        terms = Terms(self.prob.model.programs, [own, *(one.term for one in shared)])
        design = Design(shared, size, self.g.n_site)
        nothing = Normals(np.zeros((size, 1)), np.zeros((size, size, 1)))
        parts = terms, design, movable, nothing, np.zeros(size), optimiser
        return Population(self.space, self.g, *parts)

    def _users_prior(self, beta: Beta) -> UsersPrior:
        """For a population that only stands for the priors, with the weights in `beta`."""
        centre = self.g.centres(beta)[0][self.g.n_global :, :1]
        return UsersPrior(self.prob.model.programs, self.prob.model.pars.M, centre)

    @abstractmethod
    def problem(self, estimate: Estimate, factors: Factors, draws: Draws | None) -> HybridProblem:
        """The problem with these values."""


class Learned(Kind):
    """Everything above the sites is fitted to them."""

    def __init__(
        self,
        prob: HybridProblem,
        space: Space,
        g: Regressor,
        order: np.ndarray,
        optimiser: Optimiser,
    ) -> None:
        super().__init__(prob, space, g, order)
        self._structures = []
        shared = []
        for one in self.effects:
            fitted = prob.state.structure[one.name]
            one.require_places(prob.require_data(), fitted["places"], alone=True)
            structure = one.renewed(fitted["places"], fitted)
            links = one.links(structure, structure["places"][order])
            n_node = len(structure["nodes"])
            shared.append(Effect(one.term(structure), self._rows_of(one), links, n_node))
            self._structures.append(structure)
        movable = np.ones(len(g.start), bool)
        self.population = self._population(
            Exchangeable(self.covariance), shared, movable, optimiser
        )
        design = self.population.design
        values = np.zeros(design.n_value)
        for part, effect, structure in zip(design.parts, shared, self._structures, strict=True):
            values[part][effect.positions] = structure["value"]
        hyper = np.concatenate([self.omega, *(one["hyper"] for one in self._structures)])
        self.start = Start(g.start, values, hyper)

    def complexity(self) -> Complexity:
        return self.g.complexity()

    def _by_effect(self, hyper: np.ndarray, values: np.ndarray) -> dict[str, Structure]:
        design = self.population.design
        hypers = self.population.terms.parts[1:]
        each = zip(self.effects, hypers, design.parts, design.effects, strict=True)
        return {
            one.name: {"hyper": hyper[of_hyper], "value": values[of_values][effect.positions]}
            for one, of_hyper, of_values, effect in each
        }

    def problem(self, estimate: Estimate, factors: Factors, draws: Draws | None) -> HybridProblem:
        own = self.population.terms.parts[0]
        hyper = estimate.hyper
        omega = hyper[own, None]
        if draws is not None:
            omega = draws.hyper[own]
            hyper = np.concatenate([self.covariance.mean(omega), draws.hyper[own.stop :].mean(1)])
        prob, centre = with_population(
            self.prob, self.population, self.g, estimate, factors, omega, draws
        )
        prob = with_sites(
            prob, self.population, self.g, centre._replace(hyper=hyper), factors, self.order
        )
        centres = zip(
            self._by_effect(hyper, estimate.values).items(), self._structures, strict=True
        )
        structure = {name: fitted | new for (name, new), fitted in centres}
        prob = with_state(prob, structure=structure)
        if draws is None or prob.state.draws is None or not self.effects:
            return prob
        dtype = prob.model.dtype
        drawn = self._by_effect(draws.hyper.astype(dtype), draws.values.astype(dtype))
        whole = prob.state.draws._replace(structure=drawn, divergence=draws.divergence)
        return with_state(prob, draws=whole)


class Alone(Kind):
    """One site has no population. It takes the user's priors, and new sites their normal."""

    def __init__(self, prob: HybridProblem, space: Space, g: Regressor, order: np.ndarray) -> None:
        super().__init__(prob, space, g, order)
        layout = prob.model.pars.M
        movable = np.arange(len(g.start)) < g.n_global
        own = Known(np.diag(layout.scale**2))
        self.population = self._population(own, (), movable, NoOptimiser())
        self.omega = self.covariance.start
        self.start = Start(self._centred(), np.zeros(0), np.zeros(0))
        self.amendments = (self._users_prior(self.start.beta),)

    def _centred(self) -> Beta:
        """With weights that put every site's centre at that of the priors.

        One site says nothing of the covariates. At weights of zero a network ignores them, and
        only its last bias is left to move.
        """
        n = self.g.n_global
        loc = np.array(self.space.loc)[:, None]
        precision = self.space.own * np.array(self.space.scale)[:, None] ** -2.0

        def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
            beta = np.concatenate([self.g.start[:n], weights])
            centre, penalty = self.g.centres(beta)
            slope = precision * (centre - loc)
            return 0.5 * np.sum(slope * (centre - loc)) + penalty, self.g.pull_back(beta, slope)[n:]

        zeros = np.zeros(len(self.g.start) - n)
        weights = optimize.minimize(loss, zeros, jac=True, method="L-BFGS-B").x
        return np.concatenate([self.g.start[:n], weights])

    def problem(self, estimate: Estimate, factors: Factors, draws: Draws | None) -> HybridProblem:
        omega = self.omega[:, None].repeat(1 if draws is None else draws.shift.shape[1], 1)
        prob, centre = with_population(
            self.prob, self.population, self.g, estimate, factors, omega, draws
        )
        return with_sites(prob, self.population, self.g, centre, factors, self.order)


class Held(Kind):
    """A fitted population stays as it is under new sites. Only nodes that they add are fitted."""

    is_drawn = False

    def __init__(self, prob: HybridProblem, space: Space, g: Regressor, order: np.ndarray) -> None:
        super().__init__(prob, space, g, order)
        assert prob.state.draws is not None
        self._draws: PopulationDraws = prob.state.draws
        self._structures = [prob.state.structure[one.name] for one in self.effects]
        self._links = []
        self._additions = []
        shared = []
        variances = np.zeros(len(space))
        for one, structure in zip(self.effects, self._structures, strict=True):
            one.require_places(prob.require_data(), structure["places"], alone=False)
            places = structure["places"][order]
            new = one.additions(structure, places)
            self._links.append(one.links(structure, places))
            self._additions.append(new)
            # Each effect has one spare node, for the sites that add none.
            scale = np.pad(new.scale, ((0, 0), (0, 1)))
            links = Links(new.node[None] % scale.shape[1], scale[:, None, new.node], new.node < 0)
            term = Known(new.covariance(structure["hyper"]))
            shared.append(Effect(term, self._rows_of(one), links, scale.shape[1]))
            variances[g.n_global :] += one.variances(structure["hyper"])
        own = Known(Exchangeable(self.covariance).covariances(self.omega[:, None])[0, 0])
        population = self._population(own, shared, np.zeros(len(g.start), bool), NoOptimiser())
        centres = [structure["value"][..., None] for structure in self._structures]
        self._known = self._of_old_nodes(centres, np.arange(g.n_site), 1)[..., 0].T
        known = Normals(self._known, self._uncertainty())
        self.population = dataclasses.replace(population, known=known, variances=variances)
        self.start = Start(g.start, np.zeros(population.design.n_value), np.zeros(0))
        if self._draws.omega_is_point and holds_priors(prob.model.guide, prob.state):
            self.amendments = (self._users_prior(g.start),)

    def _of_old_nodes(self, values: Sequence[np.ndarray], sites: np.ndarray, n_draw: int) -> Slopes:
        total = np.zeros((len(sites), len(self.space), n_draw))
        for one, links, own in zip(self.effects, self._links, values, strict=True):
            some = Links(*(a[..., sites] for a in links))
            total[:, self._rows_of(one)] += some.of(own).transpose(2, 0, 1)
        return total

    def _moves(self, at: np.ndarray, sites: np.ndarray) -> Slopes:
        """How far the fitted population's draws `at` move the v of these sites."""
        draws = self._draws.at(at)
        values = [draws.structure[one.name]["value"] for one in self.effects]
        total = self._of_old_nodes(values, sites, len(at)) - self._known.T[sites, :, None]
        n_varied = len(draws.shift)
        each = [
            slopes[..., :n_varied] @ draws.shift for _, slopes in self.g.slopes(self.g.start, sites)
        ]
        return total + np.concatenate(each)

    def _uncertainty(self) -> Float[np.ndarray, "coordinate coordinate site"]:
        count = _CAVITY_DRAWS + 8 * self.g.n_global
        at = np.linspace(0, self._draws.n_draw - 1, count, dtype=int)
        each = []
        for part in parts(self.g.n_site, _SITES_AT_ONCE):
            moves = self._moves(at, np.arange(part.start, part.stop))
            each.append(np.einsum("sjd,skd->jks", moves, moves) / count)
        return np.concatenate(each, axis=-1)

    def _new_nodes(self, estimate: Estimate, factors: Factors) -> Float[np.ndarray, "value draw"]:
        """The unknowns of the nodes that the sites add, at each draw of the population."""
        design = self.population.design
        model, here = self.population.conditional(estimate, factors)
        pull = here.first_pull[0]
        pull = pull + here.by_site[0] @ design(estimate.values).T[..., None]
        rng = np.random.default_rng(0)
        each = []
        for part in parts(self._draws.n_draw, _DRAWS_AT_ONCE):
            at = np.arange(part.start, part.stop)
            moves = self._moves(at, np.arange(self.g.n_site))
            slopes = design.pull_back(pull - here.by_site @ moves)
            for few in parts(len(at), _ALIKE):
                drawn = self._draws.at(at[few][0]).structure
                priors = [
                    Prior.of(new.covariance(drawn[one.name]["hyper"].astype(float))[None, None], 1)
                    for one, new in zip(self.effects, self._additions, strict=True)
                ]
                system = System(design, here.by_site, model.J, model.precision, priors)
                noise = rng.standard_normal(slopes[..., few].shape)
                each.append(system.coloured(system.whitened(slopes[..., few]) + noise)[0])
        return np.hstack(each)

    def problem(self, estimate: Estimate, factors: Factors, draws: Draws | None) -> HybridProblem:
        prob = with_sites(self.prob, self.population, self.g, estimate, factors, self.order)
        if not self.effects:
            return prob
        unknowns = np.column_stack([estimate.values, self._new_nodes(estimate, factors)])
        centres = {}
        drawn = {}
        each = zip(self.effects, self._structures, self._additions, strict=True)
        for k, (one, structure, new) in enumerate(each):
            before = self._draws.structure[one.name]
            old = np.concatenate([structure["value"][..., None], before["value"]], axis=2)
            by_node = self.population.design.blocks(k, unknowns[None])[0, :-1]
            added = new.scale[..., None] * by_node.swapaxes(0, 1)
            values = np.concatenate([old, one.values_at(structure, new.nodes, old) + added], axis=1)
            nodes = np.concatenate([structure["nodes"], new.nodes])
            centres[one.name] = structure | {"nodes": nodes, "value": values[..., 0]}
            drawn[one.name] = before | {"value": values[..., 1:].astype(before["value"].dtype)}
        whole = self._draws._replace(structure=drawn)
        return with_state(prob, structure=centres, draws=whole)


def is_alone(prob: HybridProblem) -> bool:
    """Whether its one site has no population: nothing has been said of how sites differ."""
    return prob.n_site == 1 and may_be_alone(prob.model.guide)
