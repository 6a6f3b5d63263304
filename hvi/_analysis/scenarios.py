"""A scenario's data beside those that it is set against."""

import numpy as np

from hvi._data.arrays import lookup
from hvi._data.batch import site_sample
from hvi._data.site_data import SiteData
from hvi._errors import DataWarning, listing, warn
from hvi._predict.selection import Selection, select
from hvi._raster import require_same_cells

_MOST_COMPARED = 256  # sites; a scenario changes many alike, and their series are read for this


def same_sites(selection: Selection, against: SiteData) -> Selection:
    """The sites of `selection` in `against`, in the same order and with the same draws."""
    if not isinstance(against, SiteData):
        raise TypeError(
            f"against must be an hvi.SiteData with the same sites, got {type(against).__name__}."
        )
    require_same_cells(selection.data.raster, against.raster)
    ids = selection.site_ids
    positions, found = lookup(against.site_ids, ids)
    if not found.all():
        raise ValueError(
            f"against lacks the site(s) {listing(ids[~found].tolist())}. Give it the sites of "
            "data, with the same site_ids."
        )
    if (against.site_ids.dtype.kind in "iuf") != (ids.dtype.kind in "iuf"):
        # A site's noise follows its id, and is not the same for 3 and "3".
        against = against.subset(positions).replace(site_ids=ids)
        positions = np.arange(len(ids))
    sites = "new" if selection.fitted is None else "fitted"
    return select(selection.prob, against, sites, positions)


def _read_by_spin_up(selection: Selection) -> dict[str, np.ndarray]:
    """Of each of the model's drivers, with sites first: a series' first rows, and others whole."""
    drivers = selection.prob.schema.drivers_of(selection.data.load(selection.positions))
    shapes = {name: a.shape[1:] for name, a in drivers.items()}
    process = selection.prob.model.process
    series = process.series(shapes, process.n_step(shapes))
    read = {name: np.asarray(a, selection.prob.model.dtype) for name, a in drivers.items()}
    read |= {name: read[name][:, : process.spin_up_steps] for name in series}
    return {name: np.broadcast_to(a, (len(selection), *a.shape[1:])) for name, a in read.items()}


def warn_of_other_spin_ups(scenario: Selection, baseline: Selection) -> None:
    """A scenario that changes the spin-up starts from other states, which is easily overlooked."""
    steps = scenario.prob.model.process.spin_up_steps
    if not steps:
        return
    sample = site_sample(len(scenario), _MOST_COMPARED)
    ours = _read_by_spin_up(scenario.of(sample))
    base = _read_by_spin_up(baseline.of(sample))
    changed = [name for name in ours if not np.array_equal(ours[name], base[name], equal_nan=True)]
    if changed:
        warn(
            f"data and against differ in {listing(changed)} during the spin-up, which repeats the "
            f"first {steps:,} row(s). Each run starts in its own steady state, so this is the "
            "change after the scenario has lasted for ever, and it lacks what is gained or lost on "
            "the way. For the response of today's states, change only the later rows.",
            DataWarning,
        )
