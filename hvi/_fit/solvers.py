"""The solvers: settings for `solve`, with no state."""

from dataclasses import dataclass
from typing import TypeAlias

import optax

from hvi._devices.placement import Places
from hvi._errors import require_choice, require_count
from hvi._objective.loss import OBJECTIVES, Mode
from hvi._objective.particles import Particles
from hvi._problem.model import Model

Alg: TypeAlias = optax.GradientTransformation | optax.MultiSteps | None


DRAWS = 12


def _check_optimiser(name: str, alg: object) -> None:
    if not isinstance(alg, Alg):
        raise TypeError(
            f"{name} must be an Optax optimiser, such as optax.adam(0.01), or None. Got {alg!r}."
        )


@dataclass(frozen=True)
class HybridPointSolver:
    """Finds the posterior's mode, with no uncertainty. It is a good start for a posterior fit.

    The loss is `-log p(theta_P) + (n / b) * sum_i (-log p(y_i | theta) - log p(theta_i))`.

    Attributes:
        alg: An Optax optimiser. It sees `{"g": weights, "q": {"mu_P": ...}}`. The default is
            Adam with a learning rate that decays.
        omit_priors: Leave the priors out, which gives maximum likelihood.
    """

    alg: Alg = None
    omit_priors: bool = False

    def __post_init__(self) -> None:
        _check_optimiser("alg", self.alg)

    @property
    def _allows_site_effects(self) -> bool:
        return False

    def _particles(self, model: Model, places: Places) -> Particles:
        return Particles.of(Mode(model, places, bool(self.omit_priors)).trainable(), 1)


@dataclass(frozen=True)
class HybridPosteriorSolver:
    """Fits the approximate posterior.

    Attributes:
        alg: An Optax optimiser for the shared values. It sees `{"g": weights, "q": {...}}`, with
            the names of `prob.state.q`. The default is Adam with a learning rate that decays.
            Under site effects it steps only the networks' weights, and none is needed.
        n_MC: Draws (particles) per visit to a site, in antithetic pairs. Messages take at
            least 32, and at least twice the number of parameters.
        n_MC_chunk: Hold only so many particles in memory at once. The gradient is the same.
        objective: "elbo", or "julia" for the loss of HybridVariationalInference.jl: no n / b
            factor, entropy without the correlations, and no coupling.
        omit_priors: Leave the priors' densities out.
        alg_sites: An Optax optimiser for one site's own values, named as in `prob.state.rows`.
            Each site has its own state and step count, and moves once an epoch. Site effects
            need none, and refuse it.
        method: "messages" fits site effects: it summarises each site's likelihood, and fits the
            population to the summaries. "gradient" fits all other approximations: it minimises
            the negative evidence lower bound in small steps. "auto" takes the one that applies.
    """

    alg: Alg = None
    n_MC: int = DRAWS
    n_MC_chunk: int | None = None
    objective: str = "elbo"
    omit_priors: bool = False
    alg_sites: Alg = None
    method: str = "auto"

    def __post_init__(self) -> None:
        _check_optimiser("alg", self.alg)
        _check_optimiser("alg_sites", self.alg_sites)
        require_count("n_MC", self.n_MC)
        if self.n_MC_chunk is not None:
            require_count("n_MC_chunk", self.n_MC_chunk)
        require_choice("objective", self.objective, ("elbo", "julia"))
        require_choice("method", self.method, ("auto", "messages", "gradient"))

    @property
    def _allows_site_effects(self) -> bool:
        """Whether a problem that names no approximation gets them."""
        if self.method != "auto":
            return self.method == "messages"
        return self.objective == "elbo" and not self.omit_priors

    def _particles(self, model: Model, places: Places) -> Particles:
        objective = OBJECTIVES[self.objective](model, places, bool(self.omit_priors))
        return Particles.of(objective.trainable(), int(self.n_MC), self.n_MC_chunk)


Solver = HybridPointSolver | HybridPosteriorSolver


def _require_solver(solver: object) -> None:
    if not isinstance(solver, Solver):
        raise TypeError(
            "solver must be hvi.HybridPosteriorSolver() or hvi.HybridPointSolver(), "
            f"got {solver!r}."
        )


def allows_site_effects(solver: Solver) -> bool:
    """Whether `solver` gives site effects to a problem that names no approximation."""
    _require_solver(solver)
    return solver._allows_site_effects


def weighs_by_default(solver: Solver) -> bool:
    """Whether `solver` derives likelihood weights for a problem that names none."""
    return isinstance(solver, HybridPosteriorSolver) and solver.objective == "elbo"


def particles_of(solver: Solver, model: Model, places: Places) -> Particles:
    """The particles of one of `solver`'s steps, with their loss."""
    _require_solver(solver)
    return solver._particles(model, places)
