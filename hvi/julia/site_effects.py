"""From a fit with HVI.jl's random effects to one with site effects.

HVI.jl adds an effect to the Gaussian N(g(x), S(x)) that its approximation gives a site:

    fitted site:  zeta_i ~ N(g(x_i) + beta_i, S(x_i))
    new site:     zeta   ~ N(g(x), Sigma + S(x))

The first is a site's own Gaussian under site effects. The second is the population, but for that
Omega is the same everywhere. So

    Omega = Sigma + mean_i S(x_i),

with the mean over the training sites. beta and Sigma are zero for a parameter without a random
effect. It still scatters by S, so it has a site effect too.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from hvi._data.batch import Batch
from hvi._devices.placement import host
from hvi._errors import listing, warn
from hvi._guide.approximations import MeanScalingHVIApproximation, SiteEffectsApproximation
from hvi._guide.guide import Guide
from hvi._guide.latents import SITES
from hvi._guide.site_effects.population import OMEGA
from hvi._guide.state import Values
from hvi._jax.programs import program
from hvi._model.network import MLP
from hvi._population.arrays import values_of
from hvi._problem.problem import HybridProblem, fitted_of
from hvi._types import Array
from hvi.julia.jld2_random_effects import RandomEffects

# With 20 site parameters, the factors of so many sites take 13 MB in float64.
_SITES_PER_CHUNK = 4096


class SiteGaussians(NamedTuple):
    """zeta_i = mean_i + coupling_i (zeta_P - mu_P) + factor_i eps, without the random effects."""

    mean: Float[Array, "site par"]
    coupling: Float[Array, "site par par_P"]
    factor: Float[Array, "site par par"]


@program()
def _gaussians_at(guide: Guide, values: Values, batch: Batch) -> SiteGaussians:
    """A draw is linear in a site's noise. It follows the globals only if g reads them."""

    def drawn(mu_P: Float[Array, " par_P"], eps: Float[Array, " par"]) -> Float[Array, "site par"]:
        moved = values._replace(q=values.q | {"mu_P": mu_P})
        noise = guide.noise(1, len(batch.number), {SITES: eps[:, None]})
        return guide.draw(moved, batch, noise)[0].M[:, 0].T

    centre = values.mu_P, jnp.zeros(len(guide.pars.M), values.mu_P.dtype)
    coupling, factor = jax.jacfwd(drawn, (0, 1))(*centre)
    return SiteGaussians(drawn(*centre), coupling, factor)


def _site_gaussians(plain: HybridProblem) -> SiteGaussians:
    """Those of all training sites, in NumPy float64."""
    fitted = fitted_of(plain)
    values = host().put(fitted.values)
    chunks = []
    for count, batch in fitted.chunks(np.arange(fitted.n_site), _SITES_PER_CHUNK):
        batch = batch._replace(rows=fitted.rows_at(batch.number))
        gaussians = _gaussians_at(fitted.guide, values, batch)
        chunks.append([np.asarray(a, float)[:count] for a in gaussians])
    return SiteGaussians(*map(np.concatenate, zip(*chunks, strict=True)))


def _joined_blocks(plain: HybridProblem, names: tuple[str, ...]) -> list[tuple[str, ...]]:
    """All random effects are correlated, so the blocks that hold one become a single block."""
    blocks = plain.cor_blocks
    apart = [block for block in blocks if set(block).isdisjoint(names)]
    joined = tuple(name for block in blocks if block not in apart for name in block)
    return [*apart, joined] if joined else apart


def _what_changes(
    plain: HybridProblem, names: tuple[str, ...], sd_ratios: Float[np.ndarray, "site par"]
) -> str:
    """`sd_ratios` are the sds of a new site in hvi over those in HVI.jl."""
    text = (
        f"The random effects of {listing(names)} are imported as site effects. New sites share "
        "one covariance, which in HVI.jl varies by site. At the covariates of the training "
        f"sites, their sds are {sd_ratios.min():.2f} to {sd_ratios.max():.2f} times HVI.jl's."
    )
    if plain.pbm_covars:
        text += f" Fitted sites follow {listing(plain.pbm_covars)} linearly, not through g."
    text += " A further fit uses hvi's priors of site effects"
    if others := [name for name in plain.theta_M if name not in names]:
        text += f", and estimates effects of {listing(others)} too"
    return text + "."


def with_site_effects(plain: HybridProblem, effects: RandomEffects) -> HybridProblem:
    """The fit with site effects. `plain` is the imported problem without its random effects."""
    approx = SiteEffectsApproximation()
    blocks = _joined_blocks(plain, effects.names)
    if not plain.state.trained:  # the effects mean nothing without the network that they add to
        return plain.replace(approx=approx, cor_blocks=blocks)
    if isinstance(plain.approx, MeanScalingHVIApproximation) and type(plain.g) is not MLP:
        raise ValueError(
            "A fit with random effects and MeanScalingHVIApproximation needs an hvi.MLP as g: "
            "site effects have no use for the factors of the variances, and hvi cannot cut "
            "those outputs from another network. Pass an hvi.MLP, or fit the data with hvi.solve."
        )

    sites = _site_gaussians(plain)
    at = [list(plain.theta_M).index(name) for name in effects.names]
    mean = np.array(sites.mean)
    mean[:, at] += effects.beta
    S = np.einsum("sik,sjk->sij", sites.factor, sites.factor)
    Sigma = np.zeros(S.shape[1:])
    Sigma[np.ix_(at, at)] = effects.covariance
    Omega = Sigma + S.mean(axis=0)
    if not (np.isfinite(mean).all() and np.isfinite(Omega).all()):
        raise ValueError(
            "The fit with random effects has means or variances that are not finite. Fit it "
            "again, in Julia or with hvi.solve."
        )
    sd_ratios = np.sqrt(np.diag(Omega) / np.diagonal(Sigma + S, axis1=1, axis2=2))
    warn(_what_changes(plain, effects.names, sd_ratios))

    prob = plain.replace(approx=approx, cor_blocks=blocks)
    layout = prob.model.pars.M
    of_sites = values_of(np.moveaxis(S, 0, -1), layout.blocks)
    rows = {name: a.T for name, a in of_sites.items()}
    rows |= {"mean": mean, "coupling": sites.coupling}
    q = {OMEGA[name]: a for name, a in values_of(Omega, layout.blocks).items()}
    state = dataclasses.replace(
        prob.state,
        q=prob.state.q | {name: a.astype(prob.dtype) for name, a in q.items()},
        rows=prob.state.rows | {name: a.astype(prob.dtype) for name, a in rows.items()},
        stage="posterior",
    )
    return prob.with_values(prob.built.weights, state)
