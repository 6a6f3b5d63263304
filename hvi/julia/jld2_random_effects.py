"""The random effects of a problem that HVI.jl saved with JLD2.

The field `ranef` names the site parameters that have one. The entry `ranef` of the posterior's
values holds each site's effects `beta`, and their covariance as `sigma` and `coef_U`.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from hvi._errors import listing, warn
from hvi._population.arrays import factor_of
from hvi.julia.jld2 import Struct
from hvi.julia.jld2_layouts import LayoutError, require_known
from hvi.julia.jld2_values import HVI, inner_components, is_a, type_name

RANEF = "ranef"
_BETA = "\N{GREEK SMALL LETTER BETA}"
_SIGMA = "\N{GREEK SMALL LETTER SIGMA}"
_CORRELATIONS = "coef_U"
# HVI.jl fits each sd without a bound, and raises it to this wherever it uses it.
_LEAST_SD = 1e-10


class RandomEffects(NamedTuple):
    """What is added to the network's prediction, on the unconstrained scale.

    Attributes:
        names: The site parameters that have an effect, in the order of the axis `effect`.
        beta: The effects of the training sites, in the order of the data. They are points.
        covariance: Sigma. A new site's effects are drawn from N(0, Sigma).
    """

    names: tuple[str, ...]
    beta: Float[np.ndarray, "site effect"]
    covariance: Float[np.ndarray, "effect effect"]


def _covariance(
    sd: Float[np.ndarray, " effect"], rho: Float[np.ndarray, " pair"]
) -> Float[np.ndarray, "effect effect"]:
    """Sigma = diag(sd) U'U diag(sd), where `rho` makes U as it does for one block of a site."""
    log_var = 2 * np.log(np.maximum(sd, _LEAST_SD, dtype=float))
    one_block = (tuple(range(len(sd))),)
    factor = factor_of(log_var, rho, one_block)
    return factor @ factor.T


def _require_layout(stored: dict[str, np.ndarray], n_effect: int) -> None:
    require_known(RANEF, stored, (_BETA, _SIGMA, _CORRELATIONS))
    n_pair = n_effect * (n_effect - 1) // 2
    sizes = stored[_BETA].shape[1:], stored[_SIGMA].size, stored[_CORRELATIONS].size
    if sizes != ((n_effect,), n_effect, n_pair):
        raise LayoutError(f"the values of its random effects are not those of {n_effect} of them")


def _rows_of(
    beta: Float[np.ndarray, "row effect"], i_sites: Int[np.ndarray, " site"]
) -> Float[np.ndarray, "site effect"]:
    """In HVI.jl's loss, a site has the row that its entry in `i_sites` gives, counted from 1."""
    outside = i_sites[(i_sites < 1) | (i_sites > len(beta))]
    if outside.size:
        raise ValueError(
            f"The training data have the i_sites {listing(outside.tolist())}, but the random "
            f"effects are those of the sites 1 to {len(beta)}. In Julia, save the problem with "
            "the data that it was fitted to."
        )
    return beta[i_sites - 1]


def read_random_effects(
    prob: Struct, phi_q: Struct, names_M: list[str], i_sites: Int[np.ndarray, " site"]
) -> RandomEffects | None:
    """Those of a saved problem, or None if it has none."""
    stored = inner_components(phi_q, RANEF)
    if RANEF not in prob or is_a(prob[RANEF], HVI, "NullRandomEffects"):
        if np.any(stored.get(_BETA, 0)):
            warn(
                "The problem holds fitted random effects, but its ranef is NullRandomEffects(), so "
                "it does not say which parameters have them. They are left out, as in HVI.jl's "
                "predictions. To keep them, give the problem its RandomEffects in Julia, and save "
                "it again."
            )
        return None
    if not is_a(prob[RANEF], HVI, "RandomEffects"):
        raise LayoutError(f"its random effects are {type_name(prob[RANEF])}, which hvi lacks")
    names = tuple(prob[RANEF]["parameters"])
    if len(set(names) & set(names_M)) != len(names):
        raise ValueError(
            f"The random effects are those of {listing(names)}, but the site parameters are "
            f"{listing(names_M)}. In Julia, name only site parameters, and each of them once."
        )
    if not stored:  # HVI.jl's solvers add the entry
        beta = np.zeros((len(i_sites), len(names)))
        return RandomEffects(names, beta, np.zeros((len(names), len(names))))
    _require_layout(stored, len(names))
    covariance = _covariance(stored[_SIGMA], stored[_CORRELATIONS])
    return RandomEffects(names, _rows_of(stored[_BETA], i_sites), covariance)
