"""A user's penalty at one site: what it is given, and the parts that it returns."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

from hvi._model.process import Result
from hvi._types import Arrays, Scalar

TOTAL = "penalty"  # HVI.jl's name for the entry that holds the whole


@dataclass(frozen=True)
class Penalty:
    """`fn(y_pred, theta, x)`."""

    fn: Callable[..., Any]

    def _returned(self, y: Result, theta: Arrays, x: Arrays, y_o: Result) -> Any:
        return self.fn(y, theta, x)

    def parts(self, y: Result, theta: Arrays, x: Arrays, y_o: Result) -> Arrays:
        """What it returns, by name. `y_o` has NaN where there is no observation to fit."""
        returned = self._returned(y, theta, x, y_o)
        named = returned if isinstance(returned, Mapping) else {TOTAL: returned}
        return {name: jnp.asarray(part) for name, part in named.items()}

    def __call__(self, y: Result, theta: Arrays, x: Arrays, y_o: Result) -> Scalar | float:
        parts = self.parts(y, theta, x, y_o)
        return parts[TOTAL] if TOTAL in parts else sum(parts.values(), 0.0)


class _Observing(Penalty):
    """`fn(y_pred, theta, x, y_o)`."""

    def _returned(self, y: Result, theta: Arrays, x: Arrays, y_o: Result) -> Any:
        return self.fn(y, theta, x, y_o)


def as_penalty(fn: Callable[..., Any] | None) -> Penalty | None:
    """A function gets the observations if it needs a fourth argument."""
    if fn is None:
        return None
    signature = inspect.signature(fn)
    for kind, count in ((Penalty, 3), (_Observing, 4)):
        try:
            signature.bind(*range(count))
        except TypeError:
            continue
        return kind(fn)
    raise TypeError(
        f"penalty takes {signature}. Let it take (y_pred, theta, x), or (y_pred, theta, x, y_o) "
        "to see the site's observations."
    )
