"""Problems that have no population: the pooled model, and one site under the user's priors."""

import dataclasses

from hvi._guide.alone import is_alone, under_users_priors
from hvi._problem.problem import HybridProblem, adopted


def takes_users_priors(prob: HybridProblem) -> bool:
    """Whether it has site effects, but the user's priors stand where a population would."""
    return is_alone(prob.model.guide, prob.state)


def with_true_priors(prob: HybridProblem) -> HybridProblem:
    """`prob` for work with densities. A lone site has the user's priors, and not their normal."""
    if not takes_users_priors(prob):
        return prob
    model = prob.model
    guide = under_users_priors(model.guide)
    model = model.programs.get(
        (with_true_priors, model), lambda: dataclasses.replace(prob.model, guide=guide)
    )
    return adopted(prob.settings, prob.built._replace(model=model))


def lacks_population(prob: HybridProblem) -> bool:
    """Whether there is none to report, whatever its approximation."""
    return not prob.model.pars.M or takes_users_priors(prob)


def require_site_parameters(prob: HybridProblem, purpose: str) -> None:
    if not prob.model.pars.M:
        raise ValueError(
            f"{purpose} needs site parameters, and this problem is pooled: theta_M is empty. "
            "Move the parameters that may differ between sites from theta_P to theta_M."
        )


def require_population(prob: HybridProblem, purpose: str) -> None:
    require_site_parameters(prob, purpose)
    if takes_users_priors(prob):
        raise ValueError(
            f"{purpose} needs a population, and one site has none: it takes your priors. Fit more "
            "sites to learn how they differ."
        )
