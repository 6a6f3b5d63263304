"""The draws of all that lies above the sites, from which every prediction with site effects starts.

A finished fit holds them. A state that holds only its Gaussian approximation, as during a fit or
after `replace`, gets draws from that, in which Omega and any shared effects are points.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from hvi._devices.placement import host
from hvi._guide.approximations import has_site_effects
from hvi._guide.shared.effect import SharedEffect
from hvi._guide.site_effects.joint import covariance_in, joint_of
from hvi._guide.state import PopulationDraws, State, Structure
from hvi._jax.random import seed_of
from hvi._problem.alone import lacks_population
from hvi._problem.features import regressor_of
from hvi._problem.problem import HybridProblem, precision_of, with_state
from hvi._problem.regression import Regressor
from hvi._types import Key

# Opposite pairs of draws from a Gaussian. They give any sd to 2%, and about as many as a fit holds.
_GAUSSIAN_PAIRS = 1024


def shifted_positions(g: Regressor, index: Sequence[int]) -> Int[np.ndarray, " value"]:
    """Where the globals, and then the arrays of weights at `index`, lie in `g.start`."""
    ends = np.cumsum([g.n_global, *g.sizes])
    return np.concatenate([np.arange(g.n_global), *(np.arange(*ends[k : k + 2]) for k in index)])


def draws_at(
    prob: HybridProblem, index: tuple[int, ...], shift: np.ndarray, omega: np.ndarray, linear: bool
) -> PopulationDraws:
    """Draws with the network's means and slopes worked out."""
    g = regressor_of(prob, host())
    moves = np.asarray(shift, float)
    if linear and index != g.index:  # as where only the globals vary
        rows = dict(zip(shifted_positions(g, index), moves, strict=True))
        still = np.zeros(moves.shape[1])
        moves = np.array([rows.get(position, still) for position in g.uncertain])
    lines = g.lines(g.start, moves, linear)
    return PopulationDraws(np.array(index, int), shift, omega, lines[0], lines[1:], linear)


def _balanced_normals(size: int) -> Float[np.ndarray, "value draw"]:
    """Fixed standard normal draws. The mean is exact, and for few values the covariance too."""
    half = np.random.default_rng(0).standard_normal((size, _GAUSSIAN_PAIRS))
    if 2 * size <= _GAUSSIAN_PAIRS:
        half = np.linalg.solve(np.linalg.cholesky(half @ half.T / _GAUSSIAN_PAIRS), half)
    return np.hstack([half, -half])


def _repeated(structure: Structure, n_draw: int) -> Structure:
    """A shared effect's centre, as draws."""
    return {name: structure[name][..., None].repeat(n_draw, -1) for name in ("hyper", "value")}


def _gaussian_draws(prob: HybridProblem) -> PopulationDraws:
    """Those of the globals and the weights from the state's Gaussian, with all else as it is."""
    guide = prob.model.guide
    joint = joint_of(guide, prob.state)
    size = joint.n_shift
    shift = joint.factor[:size, :size] @ _balanced_normals(size)
    n_draw = shift.shape[1]
    omega = joint.centre[size:, None].repeat(n_draw, 1)
    with precision_of(prob):
        draws = draws_at(prob, joint.index, shift.astype(prob.model.dtype), omega, True)
    structure = {
        effect.name: _repeated(prob.state.structure[effect.name], n_draw)
        for effect in guide.all_of(SharedEffect)
    }
    return draws._replace(structure=structure)


def has_population(prob: HybridProblem) -> bool:
    """Whether it has a posterior of site effects."""
    return has_site_effects(prob.model.guide) and prob.state.stage == "posterior"


def omega_is_point(prob: HybridProblem) -> bool:
    """Whether it has such a posterior, but one that shows no uncertainty in Omega."""
    if not has_population(prob) or lacks_population(prob):
        return False
    if prob.state.draws is not None:
        return prob.state.draws.omega_is_point
    return len(covariance_in(prob.model.guide)) > 0 or bool(prob.model.guide.all_of(SharedEffect))


def with_draws(prob: HybridProblem) -> HybridProblem:
    """`prob`, whose state holds draws of the population if it has one."""
    if prob.state.draws is not None or not has_population(prob):
        return prob
    return with_state(prob, draws=_gaussian_draws(prob))


def drawn_state(key: Key, prob: HybridProblem, n_draw: int) -> State:
    """Its state, with so many draws of any population. More only add to the first."""
    state = with_draws(prob).state
    if state.draws is None:
        return state
    order = np.random.default_rng(np.asarray(seed_of(key))).permutation(state.draws.n_draw)
    return dataclasses.replace(state, draws=state.draws.at(np.resize(order, n_draw)))


def posterior_draws(key: Key, prob: HybridProblem, n_draw: int) -> PopulationDraws:
    """Those of `drawn_state`, for a problem that has a population."""
    draws = drawn_state(key, prob, n_draw).draws
    assert draws is not None
    return draws


def at_centre(state: State) -> State:
    """Without the uncertainty of the population."""
    return dataclasses.replace(state, spread=None, draws=None)
