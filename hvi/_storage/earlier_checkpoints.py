"""Checkpoints of site effects in version 1. Their posterior becomes the start of a new fit.

The methods that wrote them are gone, so their arrays are read by position, as laid out here.

By gradients, `held` is the slope and the place of a term in each of Omega's two values. `carry` is

    the small arrays of {"g": weights, "q": shared values}, joined; each large one of those;
    the optimiser's state; a table with a row for each site, which begins with its own values

By messages, `carry` is

    each site's message, `exp(b'u - u'A u / 2)` over u = (the globals, the site's coordinates);
    its pooled draws; the population; any shared effects; any state of the user's optimiser;
    any likelihood weights; any weights of inner networks, and their optimiser's state
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
from jaxtyping import Float

from hvi._errors import listing
from hvi._guide.approximations import SiteEffectsApproximation
from hvi._guide.shared.effect import SharedEffect
from hvi._guide.site_effects.population import OMEGA
from hvi._guide.state import SITE, Structure
from hvi._jax.signatures import digest_of
from hvi._model.adaptive import AdaptiveNetwork
from hvi._model.network import MLP
from hvi._population.arrays import values_of
from hvi._population.covariance import Covariance, covariance_of
from hvi._problem.defaults import reassembled
from hvi._problem.networks import deep_network
from hvi._problem.problem import HybridProblem, batch_size_for
from hvi._problem.weights import as_stored, is_asked_for
from hvi._storage.checkpoints import (
    EARLIER,
    Saved,
    data_parts,
    digest_on_disk,
    parameter_parts,
    refusal,
)
from hvi._types import Seed

Named: TypeAlias = dict[str, np.ndarray]
Shape: TypeAlias = tuple[int, ...]

# By gradients: an array of more numbers than this was not joined with the others.
_LARGEST_JOINED = 4096
# By messages: positions in `carry`.
_PRECISION = 0  # A, (coordinate, coordinate, site)
_SHIFT = 1  # b, (coordinate, site)
_BETA = 15  # the globals, and then all of g's weights
_FACTOR = 16  # of the covariance of the globals, which come first, and of some weights
_CENTRES = 18  # the globals and g at each site, with the shared effects added
_OMEGA = 21  # its free coordinates
_OPTIONAL = 24  # the first array that not every fit has
_OF_SHARED = 4  # so many of those belong to the shared effects: values, hyperparameters, and more


class _Posterior(NamedTuple):
    """What a checkpoint knew, under the names of a `State`.

    Attributes:
        weights: The arrays of g, or None if the problem now has a network of other sizes.
    """

    weights: list[np.ndarray] | None
    q: Named
    rows: Named
    structure: dict[str, Structure]
    likelihood_weights: Float[np.ndarray, " site"] | None = None


def _has_site_effects(saved: Saved) -> bool:
    """By gradients, only they have both a table of sites and two pairs of vectors that are held."""
    if saved.method == "messages":
        return True
    held = [a.shape for a in saved.groups.get("held", [])]
    in_pairs = len(held) == 4 and held[::2] == held[1::2] and len(held[0]) == 1
    return in_pairs and any(a.ndim == 2 for a in saved.groups.get("carry", [])[-1:])


def earlier_fit_in(saved: Saved) -> Saved | None:
    """The fit of site effects in version 1 that a checkpoint is, or that its own fit began with."""
    if saved.header["version"] == 1:
        return saved if _has_site_effects(saved) else None
    if EARLIER not in saved.header:
        return None
    prefix = f"{EARLIER}."
    groups = {
        k.removeprefix(prefix): own for k, own in saved.groups.items() if k.startswith(prefix)
    }
    return Saved(saved.path, saved.header[EARLIER], groups)


def _has_same_data(saved: Saved, prob: HybridProblem) -> bool:
    """Their digest includes the batch size, which may have changed. It has a digest of its own."""
    digests = saved.header["fingerprint"]
    held_out = digests["patience"] != digest_of(None)
    on_disk = {digest_on_disk(prob, held_out), saved.header.get("on_disk")} - {None}
    sizes = {prob.batch_size, batch_size_for(None, prob.n_site)}
    sizes |= {n for n in range(1, prob.n_site + 1) if digest_of(n) == digests["n_batch"]}
    return len(on_disk) <= 1 and any(
        digest_of(*data_parts(prob, size, held_out)) == digests["data"] for size in sizes
    )


def _matched_approximation(
    saved: Saved, prob: HybridProblem, seed: Seed
) -> SiteEffectsApproximation:
    """That of the checkpoint: the problem's, or the default. Raise if it is of another fit.

    One digest holds the parameters' names together with their priors and the approximation.
    """
    digests = saved.header["fingerprint"]
    matched = [
        approx
        for approx in (prob.approx, SiteEffectsApproximation())
        if isinstance(approx, SiteEffectsApproximation)
        and digest_of(*parameter_parts(prob, approx)) == digests["parameters or priors"]
    ]
    same = {
        "key": digest_of(seed) == digests["key"],
        "data": _has_same_data(saved, prob),
        "parameters, priors or approx": bool(matched),
    }
    changed = [name for name, is_same in same.items() if not is_same]
    if changed:
        cause = f"it does not match this fit, which differs in {listing(changed)}"
        raise refusal(saved.path, cause)
    return matched[0]


def _split(flat: Float[np.ndarray, "*site value"], shapes: list[Shape]) -> list[np.ndarray]:
    """The arrays that were joined at the start of the last axis."""
    pieces = np.split(flat, np.cumsum([math.prod(shape) for shape in shapes], dtype=int), axis=-1)
    return [a.reshape(flat.shape[:-1] + shape) for a, shape in zip(pieces, shapes, strict=False)]


def _shapes_of_g(prob: HybridProblem) -> list[Shape]:
    return [a.shape for a in jax.tree.leaves(prob.built.weights)]


def _inner_names(prob: HybridProblem) -> list[str]:
    """The keys in `q` of the inner networks, in the order of their arrays."""
    return sorted(network.key for network in prob.model.inner_networks)


def _n_joined(shapes: list[Shape]) -> int:
    return sum(size for size in map(math.prod, shapes) if size <= _LARGEST_JOINED)


def _unpacked(
    joined: Float[np.ndarray, " value"], others: Iterator[np.ndarray], shapes: list[Shape]
) -> list[np.ndarray] | None:
    """The small arrays from `joined`, and the large ones from `others`; None if they do not fit."""
    if len(joined) != _n_joined(shapes):
        return None
    small = iter(_split(joined, [s for s in shapes if math.prod(s) <= _LARGEST_JOINED]))
    arrays = []
    for shape in shapes:
        source = small if math.prod(shape) <= _LARGEST_JOINED else others
        array = next((a for a in source if a.shape == shape), None)
        if array is None:
            return None
        arrays.append(array)
    return arrays


def _by_gradients(
    carry: list[np.ndarray], prob: HybridProblem, approx: SiteEffectsApproximation
) -> _Posterior:
    joined, *others, table = carry
    names = sorted(["mu_P", "log_var_P", "rho_P", *OMEGA.values(), *_inner_names(prob)])
    shapes = [prob.state.q[name].shape for name in names]
    first_of_q = len(joined) - _n_joined(shapes)
    large = iter(others)
    weights = _unpacked(joined[:first_of_q], large, _shapes_of_g(prob))
    shared = _unpacked(joined[first_of_q:], iter(others) if weights is None else large, shapes)
    q = dict(zip(names, shared or [], strict=True))

    n_par = len(prob.model.pars.M)
    of_site: dict[str, Shape] = {}
    if approx.coupling:
        of_site["coupling"] = n_par, len(prob.model.pars.P)
    of_site |= {"log_var": (n_par,), "mean": (n_par,), "rho": q[OMEGA["rho"]].shape}
    rows = dict(zip(of_site, _split(table, list(of_site.values())), strict=True))
    return _Posterior(weights, q, rows, {})


def _shared_effects(
    prob: HybridProblem, values: Float[np.ndarray, " value"], hyper: Float[np.ndarray, " free"]
) -> dict[str, Structure]:
    """The structure of each. The values of all lie in a row, with the largest group's last."""
    structures = {}
    positions = {}
    groups = []
    for effect in prob.model.guide.all_of(SharedEffect):
        start = prob.state.structure[effect.name]
        own_hyper, hyper = np.split(hyper, [effect.n_hyper])
        structures[effect.name] = effect.renewed(start["places"], start) | {"hyper": own_hyper}
        term = effect.term(structures[effect.name])
        positions[effect.name] = term.positions(len(structures[effect.name]["nodes"]))
        if term.by_node:
            groups.append(effect.name)
    largest = max(groups, key=lambda name: positions[name].size, default=None)
    for name in sorted(positions, key=lambda name: name == largest):
        position = positions[name]
        own_values, values = np.split(values, [position.size])
        structures[name]["value"] = own_values[position]
    if len(values) or len(hyper):
        raise ValueError("The shared effects had more nodes.")
    return structures


def _without_shared_effects(
    prob: HybridProblem, centres: Float[np.ndarray, "par site"], structures: dict[str, Structure]
) -> Float[np.ndarray, "par site"]:
    for effect in prob.model.guide.all_of(SharedEffect) if structures else ():
        own = structures[effect.name]
        added = effect.links(own, own["places"]).of(own["value"][..., None])
        centres = centres - np.asarray(effect.spread_out(added))[:, 0]
    return centres


def _site_gaussians(
    carry: list[np.ndarray], covariance: Covariance, centres: Float[np.ndarray, "par site"]
) -> Named:
    """Each site's message times the population N(m, L L'), given the globals P at their centre:

        S = L inv(I + L'A_zz L) L',     mean = m + S (b_z - A_zP P - A_zz m),     coupling = -S A_zP

    A site that has no such Gaussian gets NaN as its mean, and so starts afresh.
    """
    layout = covariance.layout
    n_global = len(carry[_SHIFT]) - len(layout)
    precision = np.moveaxis(carry[_PRECISION][n_global:], -1, 0)
    of_globals, own = np.split(precision, [n_global], axis=2)
    factor = covariance.factor(carry[_OMEGA][:, None])[..., 0]
    identity = np.eye(covariance.n_sd)
    narrowing = identity + factor.T @ own @ factor
    proper = np.isfinite(narrowing).all(axis=(1, 2))
    proper[proper] = np.linalg.eigvalsh(narrowing[proper])[:, 0] > 0
    narrowing[~proper] = identity
    spread = factor @ np.linalg.inv(narrowing) @ factor.T

    slope = carry[_SHIFT][n_global:].T - of_globals @ carry[_BETA][:n_global]
    slope -= np.einsum("sjk,ks->sj", own, centres)
    mean = centres.T + np.einsum("sjk,sk->sj", spread, slope)
    mean[~proper] = np.nan
    plain = [j for j in range(len(layout)) if j not in covariance.effects]
    rows = {
        "mean": mean,
        "coupling": np.nan_to_num(-spread @ of_globals),
        "response": np.nan_to_num(-spread @ own[:, :, plain]),
    }
    spread[:, plain, plain] = layout.scale[plain] ** 2
    shape = values_of(np.moveaxis(spread, 0, -1), layout.blocks)
    return rows | {name: a.T for name, a in shape.items()}


def _after_optimiser(optional: list[np.ndarray], n_beta: int) -> list[np.ndarray]:
    """The state of a user's optimiser ends with a mask of the values that it has moved."""
    ends = [k for k, a in enumerate(optional) if a.dtype == bool and a.shape == (n_beta,)]
    return optional[ends[0] + 1 :] if ends else optional


def _by_messages(
    carry: list[np.ndarray], prob: HybridProblem, approx: SiteEffectsApproximation
) -> _Posterior:
    pars = prob.model.pars
    n_global = len(pars.P)
    mu_P, flat = np.split(carry[_BETA], [n_global])
    shapes = _shapes_of_g(prob)
    weights = _split(flat, shapes) if len(flat) == sum(map(math.prod, shapes)) else None

    covariance = covariance_of(pars.M, approx.effects, approx.sd_priors)
    factor = carry[_FACTOR][:n_global]
    q = {"mu_P": mu_P}
    q |= {f"{name}_P": a for name, a in values_of(factor @ factor.T, pars.P.blocks).items()}
    q |= {OMEGA[name]: a[:, 0] for name, a in covariance.values(carry[_OMEGA][:, None]).items()}

    optional = carry[_OPTIONAL:]
    structures = {}
    if approx.groups or approx.spatial:
        structures = _shared_effects(prob, *optional[:2])
        optional = optional[_OF_SHARED:]
    optional = _after_optimiser(optional, len(carry[_BETA]))
    inner = _inner_names(prob)
    likelihood_weights = None
    if optional and optional[0].shape == (prob.n_site,):
        # A network can have as many weights as there are sites. Then only the problem can tell.
        like_a_network = bool(inner) and prob.state.q[inner[0]].shape == (prob.n_site,)
        if is_asked_for(prob.likelihood_weight) or not like_a_network:
            likelihood_weights = optional.pop(0)
    q |= dict(zip(inner, optional[: len(inner)], strict=True))

    centres = _without_shared_effects(prob, carry[_CENTRES][n_global:], structures)
    rows = _site_gaussians(carry, covariance, centres)
    return _Posterior(weights, q, rows, structures, likelihood_weights)


def _like(start: np.ndarray, found: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(found.reshape(start.shape), start.dtype)


def _with_posterior(prob: HybridProblem, posterior: _Posterior) -> HybridProblem:
    state = prob.state
    q = {name: _like(start, posterior.q.get(name, start)) for name, start in state.q.items()}
    rows = {}
    for slot in prob.model.guide.slots_on(SITE):
        start = state.rows[slot.name]
        found = posterior.rows.get(slot.name, start)
        rows[slot.name] = _like(start, found if found.size else start)
    arrays, tree = jax.tree.flatten(prob.built.weights)
    if posterior.weights is not None:
        arrays = list(map(_like, arrays, posterior.weights))
    if not all(np.isfinite(a).all() for a in (*q.values(), *arrays)):
        raise ValueError("The fit had diverged.")
    derived = posterior.likelihood_weights if prob.likelihood_weight == "auto" else None
    state = dataclasses.replace(
        state,
        q=q,
        rows=rows,
        structure=state.structure | posterior.structure,
        likelihood_weights=as_stored(derived, prob.model.observations),
        stage="restart" if posterior.weights is None else "posterior",
        spread=None,
        draws=None,
        conditioned=None,
    )
    return prob.with_values(jax.tree.unflatten(tree, arrays), state)


def _with_earlier_defaults(prob: HybridProblem) -> Iterator[HybridProblem]:
    """`prob` with each network that was the default then, a deep and a linear one."""
    if not isinstance(prob.model.network, AdaptiveNetwork):
        return
    sizes = prob.schema.n_covariate, len(prob.model.pars.M)
    deep = deep_network(prob.init_key, *sizes, prob.model.scaling, prob.model.pars.M.loc)
    for g in deep, MLP.create(prob.init_key, sizes):
        yield reassembled(prob, prob.state, g)


def started_from(saved: Saved, prob: HybridProblem, seed: Seed) -> HybridProblem:
    """`prob`, which has site effects, with the posterior of an `earlier_fit_in` a checkpoint."""
    approx = _matched_approximation(saved, prob, seed)
    read = _by_messages if saved.method == "messages" else _by_gradients
    try:
        with np.errstate(all="ignore"):
            for earlier in _with_earlier_defaults(prob):
                posterior = read(saved.groups["carry"], earlier, approx)
                if posterior.weights is not None:
                    return _with_posterior(earlier, posterior)
            return _with_posterior(prob, read(saved.groups["carry"], prob, approx))
    except (ValueError, LookupError) as error:
        cause = "its arrays are not finite, or do not have the shapes of this fit's"
        raise refusal(saved.path, cause) from error
