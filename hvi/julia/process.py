"""Process models written in Julia, as hvi's `HostModel`."""

import math
from collections.abc import Mapping, Sequence
from typing import NoReturn

import numpy as np

from hvi._errors import listing, require_choice
from hvi._model.process import HostModel
from hvi.julia.runtime import JuliaValue, bridge, call, definition, require_main_thread

FORMS = ("site", "population", "population_global")
_CALLABLE = "f -> !isempty(methods(f))"
Arrays = Mapping[str, np.ndarray]
Result = np.ndarray | tuple[np.ndarray, np.ndarray]  # `y`, or `(y, extra)`; each is (row, value)
Shapes = tuple[tuple[str, tuple[int, ...]], ...]

# Julia objects stay here for good, since Python's collector may run on any thread.
_FUNCTIONS: list[JuliaValue] = []
_BOUND: dict[tuple[int, Shapes, Shapes], JuliaValue] = {}


def _bridge() -> JuliaValue:
    return bridge("ComponentArrays", "Zygote")


def _shapes(arrays: Arrays, first: Sequence[str] = ()) -> Shapes:
    names = [*first, *(name for name in arrays if name not in first)]
    return tuple((name, arrays[name].shape[1:]) for name in names)


def _columns(arrays: Arrays, shapes: Shapes, n_row: int) -> np.ndarray:
    """One column per row of `arrays`, with each entry laid out in Julia's order."""
    parts = [arrays[name].T.reshape(math.prod(shape), n_row) for name, shape in shapes]
    return np.concatenate([np.zeros((0, n_row)), *parts], dtype=np.float64)


class JuliaFunction:
    """A Julia process model with the signature of a `HostModel`'s `f`."""

    def __init__(
        self, function: JuliaValue, form: str, reverse: bool, by_site: tuple[str, ...]
    ) -> None:
        self._index, self.form = len(_FUNCTIONS), form
        self._reverse, self._by_site = reverse, by_site
        _FUNCTIONS.append(function)

    @property
    def function(self) -> JuliaValue:
        """The Julia function itself."""
        return _FUNCTIONS[self._index]

    def __reduce__(self) -> NoReturn:
        raise TypeError("A Julia model cannot be pickled. Call host_model in each process.")

    def _arguments(self, theta: Arrays, x: Arrays) -> tuple[JuliaValue, np.ndarray, np.ndarray]:
        require_main_thread()
        if absent := [name for name in self._by_site if name not in theta]:
            raise ValueError(f"theta_M names {listing(absent)}; parameters are {listing(theta)}.")
        shapes = _shapes(theta, self._by_site), _shapes(x)
        if (key := (self._index, *shapes)) not in _BOUND:
            settings = self.function, self.form, self._reverse
            _BOUND[key] = call(_bridge().bind_model, *settings, *shapes, len(self._by_site))
        n_row = len(next(iter(theta.values())))
        return _BOUND[key], _columns(theta, shapes[0], n_row), _columns(x, shapes[1], n_row)

    def __call__(self, theta: Arrays, x: Arrays) -> Result:
        pair = call(_bridge().model_values, *self._arguments(theta, x))
        y, extra = (np.array(part).T for part in pair)
        return (y, extra) if extra.size else y

    def vjp(self, theta: Arrays, x: Arrays, y_bar: Result) -> dict[str, np.ndarray]:
        """The gradient of `sum(y_bar * f(theta, x))` in each parameter."""
        pair = y_bar if isinstance(y_bar, tuple) else (y_bar, np.zeros((len(y_bar), 0)))
        columns = (np.array(part, np.float64).T for part in pair)
        slopes = np.array(call(_bridge().model_pullback, *self._arguments(theta, x), *columns))
        shapes = _shapes(theta, self._by_site)
        starts = np.cumsum([0, *(math.prod(shape) for _, shape in shapes)])
        blocks = zip(shapes, np.split(slopes, starts[1:]), strict=False)
        return {name: block.reshape(*shape[::-1], -1).T for (name, shape), block in blocks}


def host_model(
    f: str | JuliaValue, *, form: str = "site", ad: str = "zygote", theta_M: Sequence[str] = ()
) -> HostModel:
    """A process model written for HVI.jl, to use as `f` in a `HybridProblem`.

    It runs in Julia in Float64, on the main thread, and Julia differentiates it. The network
    stays in JAX, on `gdev_M`.

    Args:
        f: A Julia function from juliacall, or Julia code whose last value is one. The code runs
            in `Main`, after `using ComponentArrays`. It returns `y` or `(y, extra)`.
        form: "site" is `f(θc, xc)` with two ComponentVectors, as for `PBMSiteApplicator`.
            "population" and "population_global" are those of `PBMPopulationApplicator` and
            `PBMPopulationGlobalApplicator`.
        ad: "zygote", as in HVI.jl, or "forwarddiff" for a model that changes arrays in place.
        theta_M: For "population_global", the names of the site parameters.

    Returns:
        The model, with its gradient.
    """
    require_choice("form", form, FORMS)
    require_choice("ad", ad, ("zygote", "forwarddiff"))
    if (form == "population_global") != bool(theta_M):
        raise ValueError(
            'Give theta_M, the site parameters\' names, with "population_global" only.'
        )
    _bridge()
    if isinstance(f, str):
        definition("using ComponentArrays")
        f = definition(f)
    if not type(f).__module__.startswith("juliacall") or not call(definition(_CALLABLE), f):
        raise TypeError(
            f"f must be a Julia function, or Julia code that ends in one. Got {f!r}. A Python "
            "function needs no bridge: pass it as f, or in an hvi.HostModel."
        )
    wrapped = JuliaFunction(f, form, ad == "zygote", tuple(theta_M))
    return HostModel(wrapped, wrapped.vjp)
