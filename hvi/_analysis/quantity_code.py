"""What a user's `quantity(y, theta, x)` may read at a site, and finding out what it does read."""

from __future__ import annotations

import contextlib
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from hvi._errors import listing, no_such_name
from hvi._jax.arrays import UNTRACEABLE
from hvi._model.process import named_states
from hvi._predict.selection import Selection
from hvi._problem.checks import check_series, output_shapes
from hvi._types import Array, Arrays

Named: TypeAlias = Mapping[str, Any]
Shapes: TypeAlias = dict[str, tuple[int, ...]]
SiteFunction: TypeAlias = Callable[[Any, Any, Any], Any]


class Offer(NamedTuple):
    """What a run gives at one site, as shapes and dtypes by name.

    Attributes:
        outputs: All that `f` returns. A lone array has the name of its stream.
        main: The names of those that are not its `extra`.
        lone: Whether those are one plain array.
        states: A `StepModel`'s, after each step. An output hides one of its own name.
        drivers: The shapes of the model's.
        n_step: The length of the model's series.
    """

    outputs: Arrays
    main: list[str]
    lone: bool
    states: Arrays
    drivers: Shapes
    n_step: int

    @classmethod
    def at(cls, selection: Selection) -> Offer:
        model = selection.prob.model
        first = selection.chunk(0, 3).data
        sample = selection.prob.prepare(first, observed=False)
        check_series(model, sample)
        y = output_shapes(model, sample, first.site_ids)
        extra = (y.extra,) if isinstance(y.extra, str) else y.extra or ()
        batch = sample.for_f.take()
        states = {}
        if model.process.has_state:
            states = named_states(model.at_one_site(model.whole_course, batch)[1].states)
        return cls(
            outputs=y.by_name,
            main=[name for name in y.by_name if name not in extra],
            lone=y.lone,
            states={name: a for name, a in states.items() if name not in y.by_name},
            drivers=batch.shapes,
            n_step=model.process.n_step(batch.shapes),
        )

    @property
    def both(self) -> Arrays:
        return self.outputs | self.states


class Traced(NamedTuple):
    """The user's function, and the names that it reads from each argument.

    Attributes:
        call: It takes three dicts, which need hold only those names, and gives an array.
        theta: Only the estimated parameters. `call` adds the fixed ones.
        gives_rows: Whether its result is a series.
    """

    call: Callable[[Named, Named, Named], Array]
    y: list[str]
    theta: list[str]
    x: list[str]
    gives_rows: bool


class _Watched(Mapping[str, Any]):
    """An argument that notes the names which are asked of it. It holds zeros of these shapes."""

    def __init__(self, title: str, shapes: Arrays) -> None:
        self.asked: dict[str, None] = {}
        self._title = title
        self._shapes = shapes

    def __getitem__(self, name: str) -> Array:
        if not isinstance(name, str):
            raise TypeError(f"{self._title} is a dict of {listing(self, 30)}. Index it by name.")
        if name not in self._shapes:
            raise KeyError(name)
        self.asked[name] = None
        return jnp.zeros(self._shapes[name].shape, self._shapes[name].dtype)

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def __len__(self) -> int:
        return len(self._shapes)


def _arguments(offer: Offer, selection: Selection) -> tuple[_Watched, _Watched, _Watched]:
    model = selection.prob.model
    like: Any = jax.ShapeDtypeStruct
    theta = {p.name: like(p.shape, model.dtype) for p in model.pars.both.parameters}
    theta |= {p.name: like((offer.n_step, *p.shape), model.dtype) for p in model.in_time.parameters}
    x = {
        name: like(a.shape[1:], bool if a.dtype.kind == "b" else model.dtype)
        for name, a in selection.data.xP.items()
    }
    return _Watched("y", offer.both), _Watched("theta", theta), _Watched("x", x)


def _traced(
    function: SiteFunction, form: Callable[[Named], Any], offer: Offer, selection: Selection
) -> Traced:
    """With `form` of the outputs and states as its `y`."""
    prob = selection.prob
    fixed = {name: a for name, a in prob.built.fixed.items() if name not in prob.model.networks}

    def call(y: Named, theta: Named, x: Named) -> Array:
        result = function(form(y), ChainMap(fixed, theta), x)  # type: ignore[arg-type]
        if not isinstance(result, jax.Array | np.ndarray | np.generic | int | float):
            raise ValueError(
                f"quantity must return one number, or one for each row, got "
                f"{type(result).__name__}. For several quantities, call aggregate for each with "
                "the same key."
            )
        return jnp.asarray(result, prob.model.dtype)

    y, theta, x = _arguments(offer, selection)
    try:
        result = jax.eval_shape(lambda: call(y, theta, x))
    except KeyError as error:
        raise no_such_name("quantity", error, y=y, theta=[*theta, *fixed], x=x) from error
    except AttributeError as error:
        if not isinstance(error.obj, Mapping):
            raise
        raise TypeError(
            f"quantity gets dicts, which have no .{error.name}. Index them by name, as in "
            f"y[{offer.main[0]!r}].sum()."
        ) from error
    except (*UNTRACEABLE, jax.errors.NonConcreteBooleanIndexError) as error:
        raise ValueError(
            "JAX cannot trace quantity. Use jax.numpy in place of numpy or math, and jnp.where in "
            "place of if and of selecting by a mask."
        ) from error
    return Traced(call, list(y.asked), list(theta.asked), list(x.asked), result.shape != ())


def trace_quantity(function: SiteFunction, offer: Offer, selection: Selection) -> Traced:
    """Where `f` returns one array, so is `y`, unless the function asks it for a name."""
    if not offer.lone:
        return _traced(function, lambda y: y, offer, selection)
    with contextlib.suppress(Exception):  # only one that never touches y gets through
        return _traced(function, lambda y: None, offer, selection)
    try:
        return _traced(function, lambda y: y[offer.main[0]], offer, selection)
    except (TypeError, IndexError) as error:
        if "string" not in str(error):  # as JAX says of an array that is indexed by a name
            raise
    return _traced(function, lambda y: y, offer, selection)
