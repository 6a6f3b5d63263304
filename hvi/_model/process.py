"""The ways to give a process-based model, other than a plain function of one site."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class PopulationModel:
    """A JAX process model that handles many sites at once.

    `f(theta, x)` gets dicts with a leading site axis on every entry, global and fixed parameters
    included, and returns (site, obs) or a dict of such arrays. Sites must not affect each other.
    """

    f: Callable[..., Any]


@dataclass(frozen=True)
class HostModel:
    """A process model that JAX cannot trace: NumPy, a compiled library or another language.

    It runs on the CPU, on the thread that called hvi, while the network stays on `gdev_M`.

    Attributes:
        f: `f(theta, x)` as for `PopulationModel`, with float64 NumPy arrays. The leading axis
            holds every pair of draw and site, and its entries must not affect each other.
        vjp: `vjp(theta, x, y_bar)` returns, for each estimated parameter by name, the gradient
            of `sum(y_bar * f(theta, x))`, with the same leading axis. `y_bar` is shaped like the
            result of `f`. Without it, central differences call `f` twice more per parameter.
    """

    f: Callable[..., Any]
    vjp: Callable[..., Any] | None = None
