"""The solvers: settings for `solve`, with no state."""

from dataclasses import dataclass
from typing import Any

import optax

from hvi._errors import require_choice, require_count


def _check_optimiser(name: str, alg: Any) -> None:
    if not (alg is None or isinstance(alg, optax.GradientTransformation | optax.MultiSteps)):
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

    alg: Any = None
    omit_priors: bool = False

    def __post_init__(self) -> None:
        _check_optimiser("alg", self.alg)


@dataclass(frozen=True)
class HybridPosteriorSolver:
    """Fits the approximate posterior by minimising the negative evidence lower bound.

    Attributes:
        alg: An Optax optimiser for the shared values. It sees `{"g": weights, "q": {...}}`, with
            the names of `prob.state.q`. The default is Adam with a learning rate that decays.
        n_MC: Draws (particles) per step. They come in antithetic pairs.
        n_MC_chunk: Hold only so many particles in memory at once. The gradient is the same.
        objective: "elbo", or "julia" for the loss of HybridVariationalInference.jl: no n / b
            factor, entropy without the correlations, and no coupling.
        omit_priors: Leave the priors' densities out.
        alg_sites: An Optax optimiser for one site's own values, named as in `prob.state.rows`.
            Each site has its own state and step count, and moves once an epoch. Under site
            effects the default is a natural gradient, which needs far fewer epochs than Adam.
    """

    alg: Any = None
    n_MC: int = 12
    n_MC_chunk: int | None = None
    objective: str = "elbo"
    omit_priors: bool = False
    alg_sites: Any = None

    def __post_init__(self) -> None:
        _check_optimiser("alg", self.alg)
        _check_optimiser("alg_sites", self.alg_sites)
        require_count("n_MC", self.n_MC)
        if self.n_MC_chunk is not None:
            require_count("n_MC_chunk", self.n_MC_chunk)
        require_choice("objective", self.objective, ("elbo", "julia"))


Solver = HybridPointSolver | HybridPosteriorSolver
