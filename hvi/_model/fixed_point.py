"""The stable fixed point `s = F(s)` of a cycle of steps, and its implicit derivative.

Near `s`, with `J = dF/ds`, `m` more cycles would move the state by

    (I + J + ... + J^(m - 1)) (F(s) - s).

Doubling `m` takes one product of matrices. Where the cycle forgets its start, `J^m` vanishes and
this is Newton's step, so a linear pool of any turnover time is found at once. Elsewhere the search
goes as many cycles ahead as keep the state within a factor of where it is. So it follows the model
away from an unstable fixed point, such as an empty pool of microbes, which Newton's method finds
as readily as a stable one.

States of either sign, such as the temperatures of soil layers, may cross zero too often for such
steps. So a search that drags on, and has a negative state, takes Newton's step wherever it leads.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float, Int

from hvi._jax.jaxpr import operations
from hvi._jax.loops.iteration import iterate
from hvi._types import Array, Scalar

Vector: TypeAlias = Float[Array, " state"]
Matrix: TypeAlias = Float[Array, "state state"]
Flags: TypeAlias = Bool[Array, " state"]
# From the state before a cycle, to that after it and to each entry's largest size on the way.
Cycle: TypeAlias = Callable[[Vector], tuple[Vector, Vector]]

# Linear pools take 2 trials, and nonlinear ones from a poor guess up to about 25.
_MOST_TRIALS = 50
# So many trials keep a state from leaping past zero, where a pool may have a false balance.
_GUARDED_TRIALS = 25
# The factor by which a state may grow in a trial, where Newton's step is not to be trusted.
_CAUTIOUS_GROWTH = 4.0
# The factor by which it may fall. Many models mean nothing at a negative pool.
_MOST_FALL = 32.0
# A state has forgotten its start once no more than this share of it is left.
_FORGOTTEN = 0.01
# The search looks so many times 1 / eps steps ahead. Any further, rounding would pass for a loss.
_HORIZON = 4.0
# In float64 that is needlessly far: these are already a trillion cycles.
_MOST_DOUBLINGS = 40
# A pool that drains to nothing is measured against this share of its size in the first cycle.
_LEAST_SIZE = 1e-3
# The powers of an unstable J are cut off here, so that their products stay finite in float32.
_LARGEST_POWER = 1e15
# The roundings of a state, in units of eps, that are allowed for besides one for each step.
_ROUNDINGS = 4


class _Linearised(NamedTuple):
    """The cycle near a state.

    Attributes:
        end: F(s).
        size: Each entry's largest size within the cycle.
        loss: I - J. For a slow pool it keeps the digits that powers of J would round away.
    """

    state: Vector
    end: Vector
    size: Vector
    loss: Matrix

    @property
    def drift(self) -> Vector:
        return self.end - self.state


class _Ahead(NamedTuple):
    """The linearised cycle, repeated `m` times.

    Attributes:
        loss: I - J^m.
        cautious: The last `move` up to which all were within the bounds.
        is_within: Whether that is this one.
    """

    loss: Matrix
    move: Vector
    cautious: Vector
    is_within: Bool[Array, ""]


class _Search(NamedTuple):
    """What is known after some trials.

    Attributes:
        accepted: The latest trial that was no overshoot.
        proposal: The next state to try, or the fixed point once all entries have `settled`.
        growth: The factor by which Newton's step may raise a state.
        least_size: What an entry is measured against, if it is smaller.
    """

    accepted: _Linearised
    proposal: Vector
    settled: Flags
    growth: Scalar
    least_size: Vector
    n_trial: Int[Array, ""]


def _linearised(cycle: Cycle, state: Vector) -> _Linearised:
    def with_values(state: Vector) -> tuple[Vector, tuple[Vector, Vector]]:
        end, size = cycle(state)
        return end, (end, size)

    # Forward mode stores no steps, but a user's own backward rule does not allow it.
    is_backward_only = "custom_vjp_call" in operations(jax.make_jaxpr(cycle)(state))
    differentiate = jax.jacrev if is_backward_only else jax.jacfwd
    jacobian, (end, size) = differentiate(with_values, has_aux=True)(state)
    return _Linearised(state, end, size, jnp.eye(len(state), dtype=state.dtype) - jacobian)


def _is_within(at: _Linearised, move: Vector, growth: Scalar, negligible: Vector) -> Array:
    """Whether no entry grows by more than that factor, or falls too far towards zero or past it."""
    new = at.state + move
    fall = jnp.minimum(growth, _MOST_FALL)
    stays_up = new * jnp.sign(at.end) >= jnp.abs(at.end) / fall
    stays_down = jnp.abs(new) / growth <= at.size
    return jnp.all((stays_up & stays_down) | (jnp.abs(new - at.end) <= negligible))


def _cycles_ahead(
    at: _Linearised, n_step: int, growth: Scalar, negligible: Vector
) -> tuple[Vector, Vector, Flags]:
    """The move over all cycles, the longest cautious move, and which entries forget their start.

    With `L = I - J^m`, twice the cycles have the loss `2 L - L L`, and move by `2 d - L d`.
    """
    n_cycle = _HORIZON / float(jnp.finfo(at.state.dtype).eps) / n_step
    n_doubling = min(max(math.ceil(math.log2(n_cycle)), 1), _MOST_DOUBLINGS)

    def doubled(so_far: _Ahead, _: None) -> tuple[_Ahead, None]:
        loss, move, cautious, is_within = so_far
        move = 2 * move - jnp.sum(loss * move[None], axis=1)
        loss = 2 * loss - jnp.sum(loss[:, :, None] * loss[None], axis=1)
        move = jnp.clip(move, -_LARGEST_POWER, _LARGEST_POWER)
        loss = jnp.clip(loss, -_LARGEST_POWER, _LARGEST_POWER)
        is_within &= _is_within(at, move, growth, negligible)
        return _Ahead(loss, move, jnp.where(is_within, move, cautious), is_within), None

    one_cycle = _Ahead(at.loss, at.drift, at.drift, jnp.asarray(True))
    (loss, move, cautious, _), _ = jax.lax.scan(doubled, one_cycle, length=n_doubling)
    own_loss = jnp.sum(jnp.where(jnp.eye(len(move), dtype=bool), loss, 0), axis=1)
    return move, cautious, jnp.abs(1 - own_loss) <= _FORGOTTEN


def _overshoots(trial: _Linearised, before: _Linearised) -> Bool[Array, ""]:
    """Whether it is not finite, or an entry has leapt to where it drifts back steeply."""
    has_leapt = jnp.abs(trial.state) > _CAUTIOUS_GROWTH * before.size
    drifts_back = trial.drift * jnp.sign(trial.state) < -before.size
    return jnp.any(~jnp.isfinite(trial.end) | (has_leapt & drifts_back))


def _after_trial(cycle: Cycle, n_step: int, search: _Search) -> _Search:
    trial = _linearised(cycle, search.proposal)
    is_first = search.n_trial == 0
    is_refused = ~is_first & _overshoots(trial, search.accepted)
    at = jax.tree.map(lambda old, new: jnp.where(is_refused, old, new), search.accepted, trial)
    narrowed = jnp.minimum(jnp.sqrt(search.growth), _CAUTIOUS_GROWTH)
    growth = jnp.where(is_refused, narrowed, search.growth)
    least_size = jnp.where(is_first, _LEAST_SIZE * at.size, search.least_size)

    # Newton's step squares the error, so one of sqrt(eps) is the last that is needed.
    eps = float(jnp.finfo(at.state.dtype).eps)
    negligible = math.sqrt(eps) * jnp.maximum(at.size, least_size)
    newton, cautious, forgets = _cycles_ahead(
        at, n_step, jnp.minimum(growth, _CAUTIOUS_GROWTH), negligible
    )
    is_rounding = jnp.abs(at.drift) <= (n_step + _ROUNDINGS) * eps * at.size
    drains = jnp.abs(at.state + newton) <= _FORGOTTEN * at.size
    is_near = jnp.abs(newton) <= jnp.where(drains, negligible, math.sqrt(eps) * at.size)
    settled = forgets & jnp.isfinite(at.end) & (is_near | is_rounding)

    is_trusted = forgets.all() & _is_within(at, newton, growth, negligible)
    proposal = at.state + jnp.where(is_trusted, newton, cautious)
    proposal = jnp.where(proposal * jnp.sign(at.end) < 0, 0, proposal)
    is_late = search.n_trial >= _GUARDED_TRIALS
    may_cross_zero = is_late & jnp.any(at.end < 0) & forgets.all() & ~is_refused
    proposal = jnp.where(may_cross_zero, at.state + newton, proposal)
    return _Search(at, proposal, settled, growth, least_size, search.n_trial + 1)


def _searched(cycle: Cycle, guess: Vector, n_step: int) -> _Search:
    def body(search: _Search) -> tuple[Bool[Array, ""], _Search]:
        search = _after_trial(cycle, n_step, search)
        is_hopeless = ~jnp.isfinite(search.accepted.end).all() | (search.n_trial >= _MOST_TRIALS)
        return search.settled.all() | is_hopeless, search

    zeros = jnp.zeros_like(guess)
    first = _Search(
        accepted=_Linearised(guess, zeros, zeros, jnp.outer(zeros, zeros)),
        proposal=guess,
        settled=jnp.zeros(guess.shape, bool),
        growth=jnp.asarray(jnp.inf, guess.dtype),
        least_size=zeros,
        n_trial=jnp.zeros((), jnp.int32),
    )
    return iterate(body, first)


def fixed_point(cycle: Cycle, guess: Vector, n_step: int) -> tuple[Vector, Flags]:
    """Where repeating a cycle of `n_step` steps leads from `guess`, and which entries settle.

    The result is NaN unless all do. In any `p` that the cycle reads, its derivative is

        ds/dp = (I - J)^-1 dF/dp.
    """
    search = _searched(cycle, guess, n_step)
    loss = search.accepted.loss
    # The loops run outside `custom_root`, since only there are they laid out as the main one is.
    # Inside, a gradient took twice as long. It gets the balance to first order, which is all that
    # the derivative rests on.
    end = cycle(search.proposal)[0]

    def imbalance(state: Vector) -> Vector:
        return search.proposal - end + loss @ (state - search.proposal)

    root = jax.lax.custom_root(
        imbalance,
        search.proposal,
        solve=lambda _, found: found,
        tangent_solve=lambda _, drift: jnp.linalg.solve(loss, drift),
    )
    return jnp.where(search.settled.all(), root, jnp.nan), search.settled
