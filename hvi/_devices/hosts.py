"""Keeping the processes of one fit in step, under `jax.distributed`."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import Bool, Int

from hvi._devices.placement import Places

T = TypeVar("T")


@dataclass(frozen=True)
class Hosts:
    """The processes that share some work. All of them must make the same calls, in one order.

    A process alone never communicates.
    """

    size: int
    rank: int

    @staticmethod
    def of(places: Places) -> "Hosts":
        if places.M.spans_hosts or places.P.spans_hosts:
            return Hosts(jax.process_count(), jax.process_index())
        return Hosts(1, 0)

    @property
    def leads(self) -> bool:
        """Whether this is the process that writes files and shows progress."""
        return self.rank == 0

    def gathered(self, values: np.ndarray | np.generic) -> np.ndarray:
        """Every process's `values`, along a new first axis."""
        if self.size == 1:
            return np.asarray(values)[None]
        return np.asarray(multihost_utils.process_allgather(np.asarray(values)))

    def minimum(self, number: int) -> int:
        """The smallest of the processes' numbers."""
        return number if self.size == 1 else int(self.gathered(np.int32(number)).min())

    def first(self, mine: str | None, choices: tuple[str, ...]) -> str | None:
        """The earliest of `choices` that any process has; `mine` if none has one."""
        earliest = self.minimum(choices.index(mine) if mine in choices else len(choices))
        return choices[earliest] if earliest < len(choices) else mine

    def differing(self, numbers: dict[str, float]) -> list[str]:
        """The names of the numbers that are not the same everywhere. Floats may be rounded."""
        if self.size == 1:
            return []
        bits = np.array(list(numbers.values()), np.float64).view(np.uint32)  # x64 may be off
        by_name = np.ascontiguousarray(self.gathered(bits)).view(np.float64).T
        return [
            name
            for (name, mine), each in zip(numbers.items(), by_name, strict=True)
            if not np.allclose(each, each[0], 1e-4 * isinstance(mine, float), 0, equal_nan=True)
        ]

    def owns(self, positions: Int[np.ndarray, " site"], n_site: int) -> Bool[np.ndarray, " site"]:
        """Whether these are in this process's share of the sites, which is one run of them."""
        return positions * self.size // n_site == self.rank

    def pooled(self, make: Callable[[], Iterable[T]]) -> Iterable[T]:
        """What `make()` gives in every process, of any sizes. An error in one is raised in all."""
        if self.size == 1:
            return make()
        with self.together():
            mine = np.frombuffer(pickle.dumps(list(make())), np.uint8)
        # Each length compiles a program, so it is rounded up. Unpickling ignores the padding.
        longest = int(self.gathered(np.int32(len(mine) >> 10)).max()) + 1
        each = self.gathered(np.pad(mine, (0, (1024 << longest.bit_length()) - len(mine))))
        return [item for theirs in each for item in pickle.loads(theirs)]

    def shared_out(self, fn: Callable[[np.ndarray], np.ndarray], sites: np.ndarray) -> np.ndarray:
        """`fn(sites)`, which has a row for each site, with every process doing one part."""
        mine = np.array_split(sites, self.size)[self.rank]
        return np.concatenate([*self.pooled(lambda: [fn(mine)] if len(mine) else [])])

    @contextmanager
    def together(self) -> Iterator[None]:
        """Raise in every process if the block raises in any, so that none is left waiting."""
        try:
            yield
        except Exception:
            self.minimum(self.rank)
            raise
        if (failed := self.minimum(self.size)) < self.size:
            raise RuntimeError(f"Process {failed} failed, so this one stops too. See its error.")
