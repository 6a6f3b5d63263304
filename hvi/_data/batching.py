"""Which sites each step uses: a function of the seed and the step alone."""

from dataclasses import dataclass, field

import numpy as np

_SITES_PER_SHUFFLE = 1 << 15


@dataclass
class Batches:
    """Shuffled batches that use every site once an epoch, and differ in size by at most one."""

    n_site: int
    n_batch: int
    seed: tuple[int, ...]
    _group: tuple[int, np.ndarray] | None = field(default=None, repr=False)

    @property
    def per_epoch(self) -> int:
        """The number of steps in an epoch."""
        return -(-self.n_site // self.n_batch)

    @property
    def width(self) -> int:
        """The size of the largest batch."""
        return -(-self.n_site // self.per_epoch)

    @property
    def _epochs_per_group(self) -> int:
        return max(1, _SITES_PER_SHUFFLE // self.n_site)

    def _shuffled(self, group: int) -> np.ndarray:
        """The batches of a few whole epochs, shuffled together to save calls."""
        cached = self._group
        if cached is None or cached[0] != group:
            order = np.tile(np.arange(self.n_site, dtype=np.int32), (self._epochs_per_group, 1))
            if self.per_epoch > 1:
                np.random.default_rng([*self.seed, group]).permuted(order, axis=1, out=order)
            order = np.pad(
                order, ((0, 0), (0, self.width * self.per_epoch - self.n_site)), constant_values=-1
            )
            by_step = order.reshape(-1, self.width, self.per_epoch).transpose(0, 2, 1)
            cached = self._group = (group, by_step.reshape(-1, self.width))
        return cached[1]

    def sites(self, start: int, stop: int) -> np.ndarray:
        """The sites of steps `start` to `stop`, as (step, width). -1 pads a smaller batch."""
        size = self._epochs_per_group * self.per_epoch
        return np.concatenate(
            [
                self._shuffled(group)[max(start - group * size, 0) : stop - group * size]
                for group in range(start // size, -(-stop // size))
            ]
        )
