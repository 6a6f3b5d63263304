"""Prior and posterior predictive data sets, in memory or written chunk by chunk."""

import dataclasses
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import numpy as np

from hvi._data.arrays import streams_of
from hvi._data.site_data import SiteData, write_sites
from hvi._devices.memory import host_memory
from hvi._devices.movers import GDevs
from hvi._devices.placement import fetch, require_room
from hvi._errors import require_choice, require_count
from hvi._files import PathLike, append_array
from hvi._jax.settings import own_settings
from hvi._jax.static import Static
from hvi._predict.evaluate import prior_sampler
from hvi._predict.outputs import Results, labelled, require_drawable
from hvi._predict.population import population_prior
from hvi._predict.predict import Predictor
from hvi._predict.selection import NEW, Selection, select
from hvi._problem.alone import lacks_population
from hvi._problem.problem import HybridProblem, with_state
from hvi._problem.results import Fit, Prediction
from hvi._types import Indices, Key, PyTree


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Simulation(Prediction):
    """Simulated data sets, one for each draw. `data(k)` gives one as `SiteData`.

    `theta_P` and `theta_M` are the true parameters, `y` the model's noise-free result and
    `y_rep` the observations. For sets that were written to disk, `y` and `y_rep` are None and
    the parameters are on the host.

    Attributes:
        paths: Where each set was written; empty for sets in memory.
    """

    paths: tuple[str, ...] = field(metadata={"static": True})
    _selection: Static[Selection] = field(metadata={"static": True})

    @property
    def n_set(self) -> int:
        """The number of data sets."""
        return self.theta_M.shape[0]

    @own_settings()
    def data(self, k: int = 0) -> SiteData:
        """One data set. A written one stays on disk.

        Args:
            k: The set's number.

        Returns:
            The given sites, with simulated observations (site, obs).
        """
        if require_count("k", k, 0) >= self.n_set:
            raise IndexError(f"There is no data set {k}. Use 0 to {self.n_set - 1}.")
        if self.paths:
            return SiteData.open(self.paths[k])
        selection = self._selection.value
        drawn = selection.prob.model.outputs(self.y_rep).by_name
        observed = {name: fetch(a.data[k]) for name, a in drawn.items()}
        return _observed(selection.prob, selection.chunk(0, len(selection)).data, observed)

    def __repr__(self) -> str:
        where = "on disk" if self.paths else "in memory"
        return f"Simulation({self.n_set} data set(s) of {self.theta_M.shape[1]:,} sites, {where})"


def _by_stream(prob: HybridProblem, value: PyTree) -> dict[str, Any]:
    """Observations or their noise by the problem's stream names. One array serves them all."""
    if value is None or isinstance(value, dict):
        return streams_of(value)
    return dict.fromkeys(prob.model.observations, value)


def _observed(prob: HybridProblem, design: SiteData, drawn: dict[str, np.ndarray]) -> SiteData:
    """`design` with these observations, its own gaps, and the noise level that was used."""
    design_y, unc, sd = (_by_stream(prob, a) for a in (design.y_o, design.y_unc, design.y_sd))
    y_o = {name: a.reshape(len(a), -1) for name, a in drawn.items()}
    for name, y in y_o.items():
        for known in (design_y.get(name), unc.get(name)):
            if known is not None and known.shape in (y.shape, (len(y), 1)):
                y_o[name] = np.where(np.isnan(known), np.nan, y_o[name])
    unc = {name: a for name, a in (prob.schema.y_unc | unc).items() if name in y_o}
    noise = {"y_sd": {name: sd[name] for name in unc}} if set(unc) <= set(sd) else {"y_unc": unc}
    arrays: dict[str, Any] = {"y_o": y_o, "y_sd": None, "y_unc": None} | (noise if unc else {})
    if prob.schema.streams is None:
        arrays = {name: a and next(iter(a.values())) for name, a in arrays.items()}
    return SiteData._restore(**vars(design) | arrays)


def _paths(path: PathLike, n_set: int) -> tuple[str, ...]:
    pattern = os.fspath(path)
    if n_set > 1 and "{}" not in Path(pattern).name:
        raise ValueError(
            f"Each of the {n_set} data sets needs its own store. Put {{}} in the name, as in "
            '"simulated_{}.nc", and it is replaced by the number of the set.'
        )
    whole = Path(pattern).expanduser().absolute()
    return tuple(str(whole.with_name(whole.name.replace("{}", str(k)))) for k in range(n_set))


def _written(predictor: Predictor, paths: tuple[str, ...]) -> Results:
    """Write each set, and give the true parameters. Every chunk is simulated once."""
    selection, n_set = predictor.selection, len(paths)
    prob, pars = selection.prob, selection.prob.model.pars
    shape = n_set, len(selection), len(pars.M.entries)
    require_room(
        f"Keeping the true parameters of {n_set:,} data set(s) of {len(selection):,} sites",
        int(np.prod(shape)) * np.dtype(prob.model.dtype).itemsize,
        host_memory(),
        "Simulate fewer sets at a time, with another key for each call.",
    )
    theta_P, theta_M = (
        np.empty(s, prob.model.dtype) for s in ((n_set, len(pars.P.entries)), shape)
    )
    streams, starts = list(prob.model.observations), []

    def first(scratch: Path) -> Iterator[SiteData]:
        """The first set's chunks. The observations of the others wait in `scratch`."""
        for chunk, results in predictor:
            results = fetch(results._replace(y=None))
            theta_P[:] = results.theta_P[:n_set]
            theta_M[:, chunk.part] = results.theta_M[:n_set, : chunk.n_site]
            drawn = prob.model.outputs(results.y_rep).by_name
            drawn = {name: drawn[name][:n_set, : chunk.n_site] for name in streams}
            starts.append(chunk.part.start)
            for j, name in enumerate(streams if n_set > 1 else ()):
                append_array(scratch / f"{starts[-1]}.{j}.npy", drawn[name][1:])
            yield _observed(prob, chunk.data, {name: a[0] for name, a in drawn.items()})

    def later(scratch: Path, k: int) -> Iterator[SiteData]:
        for start in starts:
            drawn = {
                name: np.array(np.load(scratch / f"{start}.{j}.npy", mmap_mode="r")[k - 1])
                for j, name in enumerate(streams)
            }
            yield _observed(prob, selection.chunk(start, predictor.width).data, drawn)

    folder = Path(paths[0]).parent  # if it is absent, write_sites says so
    beside = folder if folder.is_dir() else None
    with tempfile.TemporaryDirectory(".partial", ".simulate.", beside) as scratch:
        for k, path in enumerate(paths):
            write_sites(path, later(Path(scratch), k) if k else first(Path(scratch)))
    return Results(theta_P, theta_M)


def simulating(
    key: Key,
    selection: Selection,
    source: str,
    n_set: int,
    gdevs: GDevs | str | None,
    **options: Any,
) -> Predictor:
    """A predictor of observations, whose parameters come from the "prior" or the "posterior"."""
    prob = selection.prob
    if source == "prior":
        selection = dataclasses.replace(selection, prob=with_state(prob, model_error={}))
    predictor = Predictor(key, selection, n_set, gdevs, noise=True, **options)
    if source == "prior" and prob.model.guide.replaces_priors and not lacks_population(prob):
        predictor.sampler, predictor.draws = population_prior(key, prob, predictor.objective, n_set)
    elif source == "prior":
        predictor.sampler = prior_sampler(key, predictor.objective, n_set)
    return predictor


@own_settings()
def simulate(
    key: Key,
    prob: Fit | HybridProblem,
    data: SiteData | None = None,
    *,
    source: str = "prior",
    n_set: int = 1,
    sites: str = NEW,
    i_sites: Indices | None = None,
    path: PathLike | None = None,
    gdevs: GDevs | str | None = None,
    chunk_size: int | None = None,
) -> Simulation:
    """Draw parameters, run the process model and add noise, for several data sets at once.

    A set has one draw of the globals and one of each site. It does not depend on `n_set`,
    `chunk_size` or the devices.

    Args:
        key: An int seed or a JAX key.
        prob: A problem, or a fit.
        data: The sites' covariates, drivers and noise levels; None means the training sites.
            Where they have observations, a missing one stays missing in the data sets.
        source: "prior" draws from the model: each site from the user's priors, or under site
            effects from a population whose network and Omega are drawn from theirs. "posterior"
            draws as `predict_hvi` does, from a fitted problem.
        n_set: The number of data sets.
        sites: As in `predict_hvi`.
        i_sites: As in `predict_hvi`.
        path: Write the sets there, as `write_sites` does, with one chunk in memory at a time.
            For several sets the name holds `{}`, which is replaced by each one's number.
        gdevs: The network runs on `gdev_M`, and all else on `gdev_P`, where the results stay.
        chunk_size: The sites computed at once.

    Returns:
        The sets' true parameters, `theta_P` (draw, par) and `theta_M` (draw, site, par), and their
        `y` and `y_rep` (draw, site, obs). A draw is a set.

    Examples:
        >>> import hvi
        >>> prob = hvi.examples.double_mm.problem("sites20")
        >>> hvi.simulate(0, prob, n_set=3).data(2).y_o.shape
        (20, 8)
    """
    require_choice("source", source, ("prior", "posterior"))
    selection = select(prob, data, sites, i_sites)
    prob = selection.prob
    paths = () if path is None else _paths(path, require_count("n_set", n_set))
    require_drawable(prob, "simulate")
    if source == "posterior" and prob.state.stage != "posterior":
        raise ValueError(
            'source="posterior" needs a problem fitted with hvi.HybridPosteriorSolver. Pass '
            'fit.probo, or use source="prior".'
        )
    n_set = require_count("n_set", n_set)
    predictor = simulating(key, selection, source, n_set, gdevs, chunk_size=chunk_size)
    selection = predictor.selection
    if paths and predictor.objective.places.P.spans_hosts:
        raise ValueError("One process writes a store. With path=, use its own devices as gdev_P.")
    if not paths:
        predictor.require_room(
            n_set, "Pass path= to write to disk, or ask for fewer sets or sites."
        )
    drawn = _written(predictor, paths) if paths else predictor.whole()
    results = labelled(selection, drawn, None, predictor.population())
    return Simulation(**vars(results), paths=paths, _selection=Static(selection))
