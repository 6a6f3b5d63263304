"""Site parameters that vary in time: zeta(t) = zeta + drift(t), where a network gives the drift."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from hvi._data.batch import Batch, site_sample
from hvi._data.site_data import SiteData
from hvi._data.trials import padding_of
from hvi._errors import listing
from hvi._jax.arrays import full_precision, namespace
from hvi._model.inner import InnerNetwork, Shifted
from hvi._model.network import MLP
from hvi._types import Array, Arrays, Key

_MEMORIES = (1.0, 4.0, 16.0, 64.0)  # in steps: from the present value to about a season of days
_HIDDEN = 16  # units
# So many steps back, the longest running mean has forgotten all but exp(-16), float32's rounding.
_REMEMBERED = 16 * int(max(_MEMORIES))
# b and d of `neg_log_level_prior`. A site's own effect pulls by 1 / its sd, seldom by 1 / b.
_LEVEL_SCALE = 0.05
_LEVEL_BEND = 0.02
_YEAR = 365.2425  # days
_SITES_FOR_MOMENTS = 512  # enough to standardise a series, and few to read from disk


class Excerpt(NamedTuple):
    """Some consecutive rows of each site's series, and its running means just before them."""

    rows: Float[Array, "obs series site"]
    means: Float[Array, "memory series site"]


def means_before(
    series: Float[Array, "obs series site"], first: Int[Array, " site"]
) -> Float[Array, "memory series site"]:
    """The running means that row `first` starts from, with r = 1 / memory:

    mean = sum_(k >= 0) r (1 - r)^k series[first - 1 - k]
    """
    xp = namespace(series, first)
    lags = np.arange(min(_REMEMBERED, len(series)), dtype=np.int32)
    rates = 1 / np.array(_MEMORIES)[:, None]
    weights = (rates * (1 - rates) ** lags[None]).astype(series.dtype)
    rows = first[None, None] - 1 - lags[:, None, None]
    earlier = xp.where(rows >= 0, xp.take_along_axis(series, xp.maximum(rows, 0), axis=0), 0)
    with full_precision():
        return xp.tensordot(weights, earlier, 1)


class RunningMeans(eqx.Module):
    """The default `g_t`: a dense network of the covariates and of each series' running means."""

    mlp: MLP
    n_series: int = eqx.field(static=True)

    @staticmethod
    def create(key: Key, n_series: int, n_in: int, n_out: int) -> RunningMeans:
        mlp = MLP.create(key, [n_in + n_series * (len(_MEMORIES) - 1), _HIDDEN, n_out])
        return RunningMeans(MLP(mlp.weights, (mlp.biases[0], None), mlp.activations), n_series)

    def __call__(
        self, inputs: Float[Array, "obs n_in"], start: Float[Array, "memory series"] | None = None
    ) -> Float[Array, "obs n_out"]:
        """`start` holds the running means before the first row, if the series began earlier."""
        rates = 1 / np.array(_MEMORIES, inputs.dtype)[:, None]

        def step(means: Array, now: Array) -> tuple[Any, Any]:
            return (means + rates * (now[None] - means),) * 2

        if start is None:
            start = jnp.zeros((len(rates), self.n_series), inputs.dtype)
        means = jax.lax.scan(step, start, inputs[:, : self.n_series])[1].reshape(len(inputs), -1)
        return self.mlp(jnp.concatenate([means, inputs[:, self.n_series :]], axis=1).T).T


class Input(NamedTuple):
    """A series that the network reads: standardised, or a date as its place in the year."""

    name: str
    width: int
    mean: float
    sd: float
    is_date: bool


def inputs_of(data: SiteData, names: Sequence[str]) -> tuple[Input, ...]:
    """For these drivers of the training data."""
    some, inputs = data.load(site_sample(data.n_site, _SITES_FOR_MOMENTS)), []
    for name in names:
        values = np.asarray(some.xP[name], float)
        known, width = values[~np.isnan(values)], int(np.prod(values.shape[2:]))
        mean, sd = (float(known.mean()), float(known.std())) if known.size else (0.0, 0.0)
        is_date = name in data.date_origins
        inputs.append(Input(name, width * (1 + is_date), mean, sd or 1.0, is_date))
    return tuple(inputs)


@dataclass(frozen=True)
class Varying:
    """The parameters that vary in time, and their network.

    Attributes:
        labels: The coordinates that drift.
        scales: The drift of each, on the unconstrained scale, for an output of 1.
    """

    labels: tuple[str, ...]
    scales: tuple[float, ...]
    inputs: tuple[Input, ...]
    network: InnerNetwork

    def series(self, batch: Batch) -> Float[Array, "site obs series"]:
        """What the network reads of a batch with sites first."""
        drivers, columns = batch.x | {k: a[None] for k, a in batch.shared.items()}, []
        xp = namespace(*drivers.values())
        for one in self.inputs:
            a = drivers[one.name].astype(batch.xM.dtype)
            a = xp.broadcast_to(a, (len(batch.xM), *a.shape[1:])).reshape(
                len(batch.xM), a.shape[1], -1
            )
            angle = a * (2 * np.pi / _YEAR)
            columns += [xp.sin(angle), xp.cos(angle)] if one.is_date else [(a - one.mean) / one.sd]
        return xp.concatenate(columns, axis=2)

    def drift(
        self,
        weights: Float[Array, " weight"] | Shifted,
        series: Float[Array, "obs series site"] | Excerpt,
        xM: Float[Array, "covariate site"],
    ) -> Arrays:
        """Each coordinate's, (obs, site). A user's own network starts afresh at an excerpt."""
        network = self.network.at(weights)
        start = []
        if isinstance(series, Excerpt):
            if isinstance(network.module, RunningMeans):
                start = [series.means]
            series = series.rows
        inputs = jnp.concatenate([series, jnp.broadcast_to(xM, (len(series), *xM.shape))], axis=1)
        with full_precision():
            outputs = jax.vmap(network.__call__, -1, -1)(inputs, *start)
        outputs = outputs.reshape(len(series), len(self.labels), -1).astype(series.dtype)
        return {label: self.scales[k] * outputs[:, k] for k, label in enumerate(self.labels)}

    def neg_log_level_prior(self, drift: Arrays) -> Float[Array, " site"]:
        """Keeps a drift from taking over its parameter's level, which is the site's own to set.

        With m a drift's mean over time, in its scale, that is sqrt(m**2 + d**2) / b. Like a
        Laplace prior it holds m at zero against a weak pull, and costs little where data insist.
        """
        means = jnp.stack([drift[k].mean(axis=0) for k in self.labels])
        means = means / np.array(self.scales, means.dtype)[:, None]
        return jnp.sum(jnp.sqrt(means**2 + _LEVEL_BEND**2), axis=0) / _LEVEL_SCALE

    def require_complete(self, drivers: Mapping[str, np.ndarray]) -> None:
        """Raise if a series has a gap, since all that follows would rest on a made-up value."""
        series = {one.name: drivers[one.name] for one in self.inputs}
        gappy = [
            name
            for name, a in series.items()
            if (missing := np.isnan(a)).any()
            and np.any(
                missing
                & ~padding_of({k: b for k, b in series.items() if len(b) == len(a)}, a.shape)
            )
        ]
        if gappy:
            raise ValueError(
                f"The driver(s) {listing(gappy)} have gaps (NaN), and the network of time_varying "
                "reads every series. Fill the gaps, or leave those drivers out."
            )
