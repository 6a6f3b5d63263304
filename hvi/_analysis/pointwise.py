"""Each observation's log likelihood at a prediction's draws, for ArviZ."""

import jax
import jax.numpy as jnp
import numpy as np

from hvi._analysis.pairing import Paired, on_host, scored
from hvi._data.arrays import streams_of
from hvi._data.batch import prepare
from hvi._data.site_data import SiteData
from hvi._devices.placement import host
from hvi._labelled import LabelledArray
from hvi._model.entries import entry_labels
from hvi._problem.results import Prediction
from hvi._types import Array, Arrays

FLAT = "observation"  # the axis of a stream's observations, where it has gaps


def log_likelihood(
    pred: Prediction, data: SiteData, name: str, output: LabelledArray, stream: Paired
) -> LabelledArray | None:
    """Shaped like `output`; with gaps (draw, observation); and for joint errors, a site is one.

    None if the prediction has lost its likelihood, or was made for other rows than the data have.
    The warm-up is a gap.
    """
    observations, fixed = pred._scoring.value if pred._scoring else ({}, {})
    same_rows = np.array_equal(stream.y_o, scored(pred, streams_of(data.y_o)[name]), equal_nan=True)
    if (py := observations.get(name)) is None or not same_rows:
        return None
    theta_P, theta_M, dtype = on_host(pred.theta_P), on_host(pred.theta_M), stream.y.dtype.name
    batch, names = (
        prepare(data, np.zeros(1), np.ones(1), dtype),
        pred.theta_M.coords["par"].tolist(),
    )
    if py.needs_y_unc and name not in batch.unc:
        return None

    def one(
        shared: Array,
        own: Array,
        varying: Arrays,
        y: Array,
        y_o: Array,
        unc: Array,
        x: Arrays,
        mask: Array,
    ) -> Array:
        theta = fixed | dict(
            zip([*pred.theta_P.coords["par"].tolist(), *names], [*shared, *own], strict=True)
        )
        theta |= varying
        for array, shape in pred._arrays:
            entries = jnp.stack([theta.pop(label) for label in entry_labels(array, shape)], axis=-1)
            theta[array] = entries.reshape(entries.shape[:-1] + shape)
        x = x | jax.tree.map(jnp.asarray, batch.shared)
        if py.independent:
            return -py.pointwise(y_o, y, unc, theta, x) - py.constant
        return -py.score(y_o, y, unc, theta, x, mask)

    every = jax.vmap(jax.vmap(one, (None, *[0] * 7)), (0, 0, 0, 0, *[None] * 4))
    series = pred.theta_T
    varying = {k: on_host(series.sel(par=k)) for k in series.coords["par"]} if series else {}
    seen = ~np.isnan(stream.y_o)
    observed = batch.y[name], batch.unc.get(name), batch.x, seen
    with jax.enable_x64(dtype == "float64" or jax.config.read("jax_enable_x64")):
        logs = np.asarray(
            jax.jit(every)(*host().put((theta_P, theta_M, varying, stream.y, *observed)))
        )
    if not py.independent:
        sites = seen.any(axis=1)
        return LabelledArray(logs[:, sites], ("draw", FLAT), {FLAT: data.site_ids[sites]})
    if seen.all():
        return LabelledArray(logs.reshape(output.shape), output.dims, output.coords)
    return LabelledArray(logs[:, seen], ("draw", FLAT))
