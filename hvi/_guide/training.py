"""The ways in which a feature takes part in a fit: as a hook, or as an optimiser."""

from __future__ import annotations

from typing import Generic, NamedTuple, Protocol, TypeVar

from hvi._jax.packing import Packing
from hvi._types import Array, PyTree, Scalar

NEVER = 2**31 - 1  # as a step

T = TypeVar("T")


class Hook(Generic[T]):
    """Something that acts between runs of steps. All that it must remember goes in the fit's state.

    Attributes:
        watches: It changes nothing, and acts last. So the state is whole if it raises.
    """

    watches = False

    def start(self, fit: T) -> None:
        """Called before the first step."""

    def next_stop(self, fit: T) -> int:
        """The next step at which a run must end for this hook."""
        return NEVER

    def act(self, fit: T) -> None:
        """Called after each run, wherever it ended."""

    def reason(self, fit: T) -> str | None:
        """Why the fit must end now, if it must. Of several hooks' reasons, the last counts."""
        return None

    def settle(self, fit: T, ending: bool) -> None:
        """Called once all hooks have acted; with `ending`, also if the user's code then raises."""

    def close(self) -> None:
        """Called however the fit ends."""


def next_review(step: int, first: int, per_epoch: int) -> int:
    """The first review after `step`. Each is a quarter later than the last, at an epoch's end."""
    review = first
    while True:
        review = -(-review // per_epoch) * per_epoch if per_epoch <= review else review
        if review > step:
            return review
        review += max(review // 4, 1)


class Push(NamedTuple):
    """With the gradient: the schedule's `factor`, and the slots' `units`."""

    gradient: list[Array]
    factor: Scalar
    units: list[Array]


class Optimiser(Protocol):
    """Steps packed values. It can be hashed, and equal ones share compiled code.

    That of the sites' rows gets arrays with a last axis of sites, except in `init`.
    """

    def __hash__(self) -> int: ...

    @property
    def packing(self) -> Packing: ...

    @property
    def rate(self) -> float | None:
        """A default optimiser's learning rate. None for a user's, which has its own schedule."""

    @property
    def digest(self) -> str:
        """What a checkpoint knows it by."""

    def init(self, packed: list[Array]) -> PyTree: ...

    def update(self, packed: list[Array], state: PyTree, push: Push) -> tuple[list[Array], PyTree]:
        """New values and state."""
