"""The loss, written once, as two pure stages.

Stage M turns covariates and noise into draws of zeta, and gives the entropy and learned-prior
terms. Stage P turns zeta into the likelihood, prior and penalty terms. All trainable values
live with M, and only zeta crosses from one to the other.

Arrays end in (particle, site).
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, UInt32

from hvi._data.batch import BATCH_AXES, Batch
from hvi._devices.hosts import Hosts
from hvi._devices.placement import BY_DRAW, Places, host
from hvi._errors import warn
from hvi._guide.guide import Guide
from hvi._guide.state import Role, Slot, Values
from hvi._jax.arrays import full_precision
from hvi._jax.coordinates import apart
from hvi._jax.loops.scans import Looping
from hvi._jax.programs import Programs
from hvi._jax.trailing import map_trailing
from hvi._jax.zeros import defined_at_zero, with_strong_zeros
from hvi._model.parameters import ZETA_AXES, Layout, Zeta
from hvi._model.process import Crossing, Result
from hvi._problem.model import Model, Outputs
from hvi._types import Array, Arrays, Coordinates, PyTree, Scalar

ParticleWeights: TypeAlias = Float[Array, " particle"]  # what each counts; padding counts zero


class Terms(NamedTuple):
    """The parts of the loss. `total` is their sum, with the entropy taken away."""

    nLy: Any = 0.0
    neg_log_prior: Any = 0.0
    neg_log_jac: Any = 0.0
    entropy: Any = 0.0
    loss_penalty: Any = 0.0

    @property
    def total(self) -> Any:
        return self.nLy + self.neg_log_prior + self.neg_log_jac - self.entropy + self.loss_penalty


class Loss(NamedTuple):
    """One stage's share of the loss. A step uses only `total`, so the rest costs it nothing.

    Attributes:
        each: The terms of each (particle, site), without their weights.
    """

    total: Scalar
    terms: Terms
    each: Any = None


@dataclass(frozen=True)
class Objective:
    """The negative evidence lower bound, and where it runs. Subclasses are the other losses.

    Attributes:
        name: What users and checkpoints call it.
        stage: What a problem is once it has been fitted by this.
        draws: Whether it averages over draws.
        scales_batch: Whether a batch's sites stand for all sites.
        is_bound: Whether its optimum is the guide's best posterior, which can then be checked.
    """

    model: Model
    places: Places
    omit_priors: bool = False

    name, stage = "elbo", "posterior"
    draws = scales_batch = is_bound = True

    def __post_init__(self) -> None:
        if self.places.P.spans_hosts and not self.model.process.traceable:
            raise ValueError("A HostModel cannot be split over hosts. Use gdev_P=hvi.identity.")

    @property
    def programs(self) -> Programs:
        return self.model.programs

    def sites_at_once(self, in_cache: int, site_bytes: Callable[[], int]) -> int:
        """`Place.sites_at_once`, where the process model runs. Processes that share it agree."""
        place = self.places.P if self.model.process.traceable else host()
        most = place.sites_at_once(in_cache, site_bytes)
        return most if place.platform == "cpu" else Hosts.of(Places(place, place)).minimum(most)

    @property
    def looping(self) -> Looping:
        """How the process model's long loops run."""
        place = self.places.P.one
        return self.programs.lasting((Looping, place), place.new_looping)

    @cached_property
    def guide(self) -> Guide:
        return self.model.guide

    def fits(self, slot: Slot) -> bool:
        """Whether a slot is active."""
        return True

    def start(self, q: Arrays) -> Arrays:
        """The shared values that it starts from."""
        return q

    def prior_terms(self, layout: Layout, zeta: Coordinates) -> Terms:
        neg_log_prior, neg_log_jac = layout.prior_terms(zeta)
        return Terms(
            neg_log_prior=0.0 if self.omit_priors else neg_log_prior, neg_log_jac=neg_log_jac
        )

    def trainable(self) -> Objective:
        """Itself, unless minimising it makes no sense for this guide."""
        if self.model.guide.replaces_priors and (self.omit_priors or not self.is_bound):
            raise ValueError(
                'Site effects learn a prior, which objective="julia" and omit_priors=True leave no '
                "room for. Drop that setting, or use another approximation."
            )
        return self


class JuliaLoss(Objective):
    """HVI.jl's loss: no n / b factor, entropy without the correlations, and no coupling."""

    name = "julia"
    scales_batch = is_bound = False

    @cached_property
    def guide(self) -> Guide:
        return self.model.guide.reshaped(lambda family: family.marginal())

    def fits(self, slot: Slot) -> bool:
        return slot.role is not Role.COUPLING

    def start(self, q: Arrays) -> Arrays:
        names = [slot.name for slot in self.guide.slots_on(None, Role.COUPLING)]
        if any(np.any(q[name]) for name in names):
            warn('objective="julia" has no coupling, so the fitted one is reset to zero.')
        return q | {name: np.zeros_like(q[name]) for name in names}


class Mode(Objective):
    """Minus the log posterior density on the parameters' own scale, at the guide's centre."""

    name = stage = "point"
    draws = is_bound = False

    @cached_property
    def guide(self) -> Guide:
        return self.model.guide.centred()

    def fits(self, slot: Slot) -> bool:
        return slot.role is Role.LOCATION

    def prior_terms(self, layout: Layout, zeta: Coordinates) -> Terms:
        return super().prior_terms(layout, zeta)._replace(neg_log_jac=0.0)

    def trainable(self) -> Objective:
        if self.model.guide.replaces_priors:
            raise ValueError(
                "The point solver cannot fit site effects, because a joint mode collapses Omega. "
                "Use HybridPosteriorSolver, or make the point fit first and then replace approx."
            )
        return self


OBJECTIVES = {kind.name: kind for kind in (Objective, JuliaLoss, Mode)}


def _weighted(shared: Terms, by_site: Terms, batch: Batch, weights: ParticleWeights) -> Loss:
    """Sum terms of shape (particle,) and (particle, site)."""

    def summed(once: Array, each: Array) -> Scalar:
        return jnp.sum(weights * (once + jnp.sum(batch.weight[None] * each, axis=-1)))

    each = by_site.total
    return Loss(summed(shared.total, each), Terms(*map(summed, shared, by_site)), each)


def stage_M(
    objective: Objective,
    values: Values,
    batch: Batch,
    noise: Arrays,
    weights: ParticleWeights,
    dropout: UInt32[Array, "2 site"] | None = None,
) -> tuple[Zeta, Loss]:
    """Draw zeta, and give the terms that need the trainable values."""
    model, place = objective.model, objective.places.M
    guide = objective.guide.without_priors() if objective.omit_priors else objective.guide
    zeta, once, each = guide.draw(values, batch, noise, place, dropout)
    shared = Terms(**once._asdict())
    if model.weight_penalty is not None:
        with full_precision():
            penalty = model.weight_penalty(model.network.penalised(values.weights, values.frozen))
        shared = shared._replace(loss_penalty=jnp.asarray(penalty, model.dtype))
    return zeta, _weighted(shared, _filled(Terms(**each._asdict()), zeta), batch, weights)


def _filled(terms: Terms, zeta: Zeta) -> Terms:
    return Terms(*(jnp.broadcast_to(jnp.asarray(t, zeta.M.dtype), zeta.shape) for t in terms))


def nLy_at_site(
    model: Model, theta: Arrays, x: Arrays, y: Arrays, y_o: Arrays, unc: Arrays, mask: Arrays
) -> Arrays:
    """By stream, minus the log likelihood of one site's outputs `y`, before any weight."""
    return {
        k: py.score(y_o[k], y[k].reshape(y_o[k].shape), unc.get(k), theta, x, mask[k])
        for k, py in model.observations.items()
    }


def after_process(
    objective: Objective,
    fn: Callable[..., PyTree],
    zeta: Zeta,
    batch: Batch,
    y: Result,
    between: Callable[[Outputs], Outputs] = lambda y: y,
) -> PyTree:
    """`fn(theta, x, outputs, y_o, unc, mask)` at each particle and site, for the loss."""
    model = objective.model
    looping = objective.looping
    shape = zeta.shape

    def both(theta: Arrays, x: Arrays, *observed: Arrays) -> PyTree:
        y = model.process.at_one_site(model.call(True, looping), theta, x)
        return fn(theta, x, between(model.outputs(y)), *observed)

    if y is None and model.longest_loop(batch):  # as one program, which makes no needless output
        arguments = *model.arguments(zeta, batch), *batch.observed
        return map_trailing(both, shape, *arguments, looping=looping)
    theta, x, outputs = model.run(zeta, batch, y, True, looping)
    return map_trailing(fn, shape, theta, x, between(outputs), *batch.observed, looping=looping)


def site_terms(
    objective: Objective, zeta: Zeta, batch: Batch, y: Result, plain: bool = False
) -> Terms:
    """Stage P's terms for each particle and site. `y` is a result made ahead, or None.

    A `plain` gradient is JAX's own. It is quicker, and the same wherever it is finite.
    """
    model = objective.model

    def one_site(theta: Arrays, x: Arrays, y: Outputs, *observed: Arrays) -> tuple[Any, Any]:
        nLy = nLy_at_site(model, theta, x, y.by_name, *observed)
        if model.penalty is None:
            return nLy, 0.0
        return nLy, model.penalty(y.result, theta, x, model.observed(y, *observed[::2]))

    def guarded(y: Outputs) -> Outputs:
        return y if plain else jax.tree.map(defined_at_zero, y)

    def misfit(varied: Crossing, batch: Batch) -> tuple[Arrays, Array]:
        zeta, inner, y = varied
        return after_process(objective, one_site, zeta, batch.with_inner(inner), y, guarded)

    def on_device(zeta: Zeta, batch: Batch, y: Result) -> Terms:
        coordinates: Any = apart(zeta.M)
        varied = Crossing(zeta._replace(M=coordinates), model.inner_of(batch), y)
        each, penalty = (misfit if plain else with_strong_zeros(misfit))(varied, batch)
        if batch.tempering is not None:
            each = {name: batch.tempering[name][None] * a for name, a in each.items()}
        nLy = sum(each[name] for name in model.observations)
        priors = Terms()
        if not model.guide.replaces_priors:
            priors = objective.prior_terms(model.pars.M, coordinates)
        return _filled(priors._replace(nLy=nLy, loss_penalty=penalty), zeta)

    with full_precision():
        axes = ZETA_AXES, BATCH_AXES, BY_DRAW
        return objective.places.P.shard_map(on_device, axes, BY_DRAW)(zeta, batch, y)


def penalty_parts(objective: Objective, zeta: Zeta, batch: Batch, y: Result) -> Arrays:
    """What the penalty returns by name, for each particle and site."""
    model = objective.model

    def one_site(theta: Arrays, x: Arrays, y: Outputs, *observed: Arrays) -> Arrays:
        assert model.penalty is not None
        return model.penalty.parts(y.result, theta, x, model.observed(y, *observed[::2]))

    with full_precision():
        on_device = partial(after_process, objective, one_site)
        axes = ZETA_AXES, BATCH_AXES, BY_DRAW
        return objective.places.P.shard_map(on_device, axes, BY_DRAW)(zeta, batch, y)


def stage_P(
    objective: Objective,
    zeta: Zeta,
    batch: Batch,
    weights: ParticleWeights,
    y: Result = None,
    plain: bool = False,
) -> Loss:
    """Run the process model at zeta, and give the likelihood, prior and penalty terms."""
    by_site = site_terms(objective, zeta, batch, y, plain)
    with full_precision():
        shared = objective.prior_terms(objective.model.pars.P, apart(zeta.P))
    return _weighted(shared, by_site, batch, weights)


def process_gradient(
    objective: Objective,
    zeta: Zeta,
    batch: Batch,
    weights: ParticleWeights,
    y: Result,
    plain: bool = False,
) -> tuple[Loss, Crossing]:
    """Stage P's loss and its slopes."""

    def total(at: Crossing) -> tuple[Scalar, Loss]:
        loss = stage_P(objective, at.zeta, batch.with_inner(at.inner), weights, at.y, plain)
        return loss.total, loss

    slopes, loss = jax.grad(total, has_aux=True)(Crossing(zeta, objective.model.inner_of(batch), y))
    return loss, slopes._replace(zeta=objective.places.P.pin(slopes.zeta, ZETA_AXES))
