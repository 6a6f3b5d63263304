"""The structure of a hybrid model, without its numbers: the owner of its compiled code."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from hvi._data.batch import Batch, Inner, by_particle, prepare
from hvi._data.site_data import SiteData
from hvi._devices.placement import host
from hvi._errors import listing
from hvi._guide.guide import Guide
from hvi._jax.arrays import full_precision
from hvi._jax.jaxpr import Program, calls_python, equations
from hvi._jax.loops.scans import Looping, footprint, longest_loop
from hvi._jax.programs import Programs
from hvi._jax.static import Static
from hvi._jax.trailing import map_trailing
from hvi._model.inner import InnerNetwork
from hvi._model.likelihood import Observation
from hvi._model.network import Network, Scaling
from hvi._model.parameters import Layout, Parameters, Zeta
from hvi._model.penalty import Penalty
from hvi._model.process import Ahead, Call, Course, Process, Result, Start, drivers
from hvi._model.varying import Varying
from hvi._problem.rows import Window
from hvi._types import Array, Arrays, PyTree, Scalar

EXTRA = "extra"


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Outputs:
    """The process model's outputs by name.

    Attributes:
        lone: Whether its `y` is one plain array.
        extra: Where it returned `(y, extra)`: the name of an array, or the names in a dict.
    """

    by_name: Arrays
    lone: bool = field(metadata={"static": True})
    extra: str | tuple[str, ...] | None = field(default=None, metadata={"static": True})

    @property
    def result(self) -> Result:
        """In the form that the process model returned, as users get them."""
        names = (self.extra,) if isinstance(self.extra, str) else self.extra or ()
        own = {name: a for name, a in self.by_name.items() if name not in names}
        y = next(iter(own.values())) if self.lone else own
        if isinstance(self.extra, str):
            return y, self.by_name[self.extra]
        return y if self.extra is None else (y, {name: self.by_name[name] for name in names})


class Run(NamedTuple):
    """The process model's arguments and outputs, ending in (particle, site) or in ones."""

    theta: Arrays
    x: Arrays
    y: Outputs


@dataclass(frozen=True, eq=False)
class Model:
    """Everything that compiled code depends on, apart from arrays. It equals only itself."""

    guide: Guide
    process: Process
    observations: dict[str, Observation]
    penalty: Penalty | None
    weight_penalty: Callable[..., Scalar] | None
    networks: dict[str, InnerNetwork]
    varying: Varying | None
    window: Window | None

    @property
    def programs(self) -> Programs:
        return self.guide.programs

    @property
    def pars(self) -> Parameters:
        return self.guide.pars

    @property
    def network(self) -> Network:
        return self.guide.g.network

    @property
    def scaling(self) -> Scaling:
        return self.guide.g.scaling

    @property
    def dtype(self) -> str:
        return self.guide.g.dtype

    @property
    def can_draw(self) -> bool:
        """Whether observations can be drawn for every stream."""
        return all(observation.can_draw for observation in self.observations.values())

    def outputs(self, y: Result) -> Outputs:
        """The process model's result by name. A lone array belongs to the first stream."""
        if isinstance(y, tuple | list):
            own, named = self.outputs(y[0]), isinstance(y[1], Mapping)
            extra = dict(y[1]) if named else {EXTRA: y[1]}
            if both := [name for name in extra if name in own.by_name]:
                raise ValueError(f"f returns {listing(both)} in both y and extra. Rename one.")
            return Outputs(own.by_name | extra, own.lone, tuple(sorted(extra)) if named else EXTRA)
        if isinstance(y, Mapping):
            return Outputs(dict(y), lone=False)
        return Outputs({next(iter(self.observations)): y}, lone=True)

    def observed(self, y: Outputs, y_o: Arrays, mask: Arrays) -> Result:
        """One site's observations, with NaN where none is fitted. Their form is that of `y`."""
        by_name = {name: jnp.where(mask[name], a, jnp.nan) for name, a in y_o.items()}
        return Outputs(by_name, y.lone and len(by_name) == 1).result

    @property
    def inner_networks(self) -> tuple[InnerNetwork, ...]:
        return *self.networks.values(), *([self.varying.network] if self.varying else [])

    def inner_weights(self, q: Arrays) -> Arrays:
        """The entries of `q` that are the inner networks' weights."""
        return {one.key: q[one.key] for one in self.inner_networks}

    @property
    def inner_prior_sds(self) -> Float[np.ndarray, " weight"]:
        """Those of all their weights, one network after the other."""
        return np.concatenate([one.precision for one in self.inner_networks], dtype=float) ** -0.5

    def by_inner_network(self, values: Float[np.ndarray, " weight *draw"]) -> dict[str, np.ndarray]:
        """Such an array in parts, under the keys that the weights have in `q`."""
        ends = np.cumsum([one.packing.size for one in self.inner_networks])
        keys = [one.key for one in self.inner_networks]
        return dict(zip(keys, np.split(values, ends[:-1]), strict=True))

    def networks_at(self, q: Mapping[str, Array]) -> Arrays:
        """Those that `f` calls, with their weights in `q`."""
        return {name: one.at(q[one.key]) for name, one in self.networks.items()}

    def drift_at(self, q: Mapping[str, Array], batch: Batch) -> Arrays | None:
        if (varying := self.varying) is None:
            return None
        return varying.drift(q[varying.network.key], batch.series, batch.xM)

    def inner(self, q: Mapping[str, Array], batch: Batch) -> Inner | None:
        """Stage M's part of the networks other than `g`, if there are any."""
        return Inner(self.networks_at(q), self.drift_at(q, batch)) if self.inner_networks else None

    def inner_of(self, batch: Batch) -> Inner | None:
        """The same as a batch holds it."""
        networks = {name: batch.fixed[name] for name in self.networks}
        return Inner(networks, batch.drift) if self.inner_networks else None

    def prepare(self, data: SiteData, x_mean: Array, x_sd: Array, observed: bool = True) -> Batch:
        """In-memory or traced data in the fit's layout, as a batch with sites first."""
        batch = prepare(data, x_mean, x_sd, self.dtype, observed, self.process.warm_up)
        return batch._replace(
            series=self.varying.series(batch) if self.varying else None,
            n_window=self.window.counted(batch) if self.window and batch.mask else None,
        )

    @property
    def in_time(self) -> Layout:
        """The parameters that vary in time, as a whole or in part."""
        spans = self.pars.M.spans_of(self.varying.labels if self.varying else ())
        return Layout(tuple(p for p, _ in spans))

    def call(self, loss: bool = False, looping: Looping | None = None) -> Call:
        return Call(self.dtype, self.in_time.names, loss, looping)

    def _with_drift(self, batch: Batch, n_site: int) -> Batch:
        """Checks of the model's shapes and gaps have none, and get zeros."""
        if self.varying is None or batch.drift is not None:
            return batch
        zeros = np.zeros((batch.shapes[self.varying.inputs[0].name][0], n_site), self.dtype)
        return batch._replace(drift=dict.fromkeys(self.varying.labels, zeros))

    def arguments(self, zeta: Zeta, batch: Batch) -> tuple[Arrays, Arrays]:
        """The process model's `theta` and `x`, ending in (particle, site) or in ones."""
        theta = jax.tree.map(lambda value: value[..., None, None], batch.fixed)
        theta = {name: theta[name] for name in batch.fixed}
        theta |= {name: a[..., None] for name, a in self.pars.P.constrain(zeta.P).items()}
        theta |= self.pars.M.constrain(zeta.M)
        for name, shift in (batch.shifts or {}).items():
            theta[name] = theta[name].shifted(shift[..., None])
        drifts = self._with_drift(batch, 1).drift or {}
        for p, at in self.pars.M.spans_of(drifts):
            own = [
                z[None] + by_particle(drifts[one.name]) if one.name in drifts else z[None]
                for one, z in zip(p.coordinates, zeta.M[at], strict=True)
            ]
            theta[p.name] = jnp.moveaxis(p.constrain(own), -3, 0)
        return theta, drivers(batch)

    def run_ahead(self, zeta: Zeta, batch: Callable[[], Batch]) -> Ahead:
        """What the process model does on the host, before compiled code."""
        return self.process.run_ahead(
            self.pars, zeta, lambda: self._with_drift(batch(), zeta.M.shape[-1])
        )

    def run(
        self,
        zeta: Zeta,
        batch: Batch,
        y: Result = None,
        loss: bool = False,
        looping: Looping | None = None,
    ) -> Run:
        """Run the process model in compiled code, unless its result `y` was made ahead."""
        theta, x = self.arguments(zeta, batch)
        if y is None:
            y = self.process.run(self.call(loss, looping), theta, x, zeta.shape)
        return Run(theta, x, self.outputs(y))

    def course(
        self,
        zeta: Zeta,
        batch: Batch,
        start: Start | None,
        length: Int[Array, " site"],
        looping: Looping | None = None,
    ) -> tuple[Run, Course]:
        """`run` in full, for a process model that has a state. Its powers are the quick ones."""
        theta, x = self.arguments(zeta, batch)
        one_site = functools.partial(self.process.course, self.call(True, looping))
        course = map_trailing(
            one_site, zeta.M.shape[1:], theta, x, start, length[None], looping=looping
        )
        return Run(theta, x, self.outputs(course.y)), course

    def at_one_site(self, fn: Callable[..., PyTree], batch: Batch) -> tuple[Program, PyTree]:
        """`fn(call, theta, x)` traced for a site like those of `batch`, and its shapes."""
        like: Any = jax.ShapeDtypeStruct
        batch = jax.tree.map(lambda a: like(a.shape, a.dtype), batch.for_f)
        batch = batch.map(lambda a: like((*a.shape[:-1], 1), a.dtype))
        zeta = Zeta(
            like((len(self.pars.P), 1), self.dtype), like((len(self.pars.M), 1, 1), self.dtype)
        )

        def trace() -> tuple[Program, PyTree]:
            arguments = jax.eval_shape(self.arguments, zeta, batch)
            arguments = jax.tree.map(lambda a: like(a.shape[:-2], a.dtype), arguments)
            return jax.make_jaxpr(functools.partial(fn, self.call()), return_shape=True)(*arguments)

        return self.programs.get((fn, self, Static(batch)), trace)

    def _result(self, call: Call, theta: Arrays, x: Arrays) -> Result:
        try:
            return self.process.at_one_site(call, theta, x)
        except Exception:  # a host model does not work so, and a PopulationModel need not
            return None

    def longest_loop(self, batch: Batch) -> int:
        """The steps of the process model's loop at sites like these, if it has a long one."""
        return longest_loop(self.at_one_site(self._result, batch)[0])

    def run_bytes(self, batch: Batch) -> int:
        """About the most memory that one run and its gradient take at a site like these."""
        return footprint(self.at_one_site(self._result, batch)[0])

    def n_operation(self, batch: Batch) -> int:
        """The size of the process model's program at sites like these."""
        return sum(1 for _ in equations(self.at_one_site(self._result, batch)[0]))

    def whole_course(self, call: Call, theta: Arrays, x: Arrays) -> Course:
        """At one site, from its first state."""
        n_step = self.process.n_step({name: a.shape for name, a in x.items()})
        return self.process.course(call, theta, x, None, np.array(n_step, np.int32))

    def _outputs(self, zeta: Zeta, batch: Batch) -> Outputs:
        with full_precision():
            return self.run(zeta, batch).y

    def trace(self, zeta: Zeta, batch: Batch) -> jax.stages.Traced:
        """The program of a traceable process model."""
        return self.programs.jit(Model._outputs, self).trace(*host().put((zeta, batch)))

    def calls_python(self, sample: Batch) -> bool:
        """Whether compiled code calls back, as it does to raise an error, at such sites."""
        zeta, batch = self.typical(sample)
        return self.process.traceable and calls_python(self.trace(zeta, batch).jaxpr)

    def typical(self, sample: Batch) -> tuple[Zeta, Batch]:
        """The process model's arguments at the priors' centres, for a batch with sites first."""
        P, M = (layout.loc.astype(self.dtype)[:, None] for layout in (self.pars.P, self.pars.M))
        batch = sample.for_f.take()
        return Zeta(P, np.repeat(M[..., None], len(sample.xM), 2)), batch

    def evaluate(self, zeta: Zeta, batch: Batch) -> Outputs:
        """The outputs of any process model, computed on the host."""
        if (y := self.run_ahead(zeta, lambda: batch).y) is not None:
            return self.outputs(y)
        return self.programs.jit(Model._outputs, self)(*host().put((zeta, batch)))
