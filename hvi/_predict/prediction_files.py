"""Laying out a prediction as named variables, and writing it a chunk of sites at a time."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import jax
import numpy as np

from hvi._data.stores.slabs import Slab, slab_writer
from hvi._devices.hosts import Team
from hvi._devices.place import fetch
from hvi._files import PathLike
from hvi._labelled import LabelledArray
from hvi._predict.labels import labelled
from hvi._predict.outputs import Outputs
from hvi._predict.predict import Predictor
from hvi._predict.selection import Selection

MARK = "hvi_prediction"


def _arrays(selection: Selection, found: Outputs, lead: str) -> Iterator[tuple[str, str, str, Any]]:
    """Each labelled result with its name in the file, its title, and the suffix of its own axes."""
    result = labelled(selection, found, lead=(lead,))
    yield "theta_P", "theta_P", "_P", result.theta_P
    yield "theta_M", "theta_M", "_M", result.theta_M
    suffixes: dict[str, str] = {}
    for field, y in (("y", result.y), ("y_rep", result.y_rep)):
        if not isinstance(y, Mapping):
            yield from [(field, field, "", y)] * (y is not None)
            continue
        for name, array in y.items():
            if name not in suffixes:
                plain = "_" + re.sub(r"[^A-Za-z0-9_]", "_", str(name))
                # "rep_" and "_draws" would be mistaken for the variants of another output.
                taken = plain in suffixes.values() or re.search(r"^_rep(_|$)|_draws$", plain)
                suffixes[name] = f"_{len(suffixes)}{plain}_" if taken else plain
            yield field + suffixes[name], f"{field}[{name!r}]", suffixes[name], array


def _slabs(selection: Selection, found: Outputs, lead: str) -> Iterator[Slab]:
    """The variables for one chunk's results, and their labels."""
    for name, title, suffix, array in _arrays(selection, found, lead):
        assert isinstance(array, LabelledArray)
        renamed = {dim: dim if dim in (lead, "site") else dim + suffix for dim in array.dims}
        attributes = {"long_name": title}
        for dim, labels in array.coords.items():
            if dim != "site":
                yield Slab(renamed[dim], (renamed[dim],), labels)
        for label, (dims, labels) in array.extra_coords.items():
            attributes["coordinates"] = label + suffix
            yield Slab(label + suffix, tuple(renamed[dim] for dim in dims), labels)
        name += "_draws" if lead == "draw" else ""
        yield Slab(name, tuple(renamed.values()), array.data, attributes)


def write_prediction(
    path: PathLike,
    predictor: Predictor,
    summarised: Callable[[Outputs], Outputs],
    names: list[str],
    draws: bool,
) -> Path:
    """Write the summaries called `names`, and the draws if asked. Of several hosts, one writes."""
    selection, team = predictor.selection, Team.of(predictor.objective.places)
    size = predictor.draw_bytes * len(selection) * (len(names) + draws * predictor.n_draw)

    def unpadded(found: Outputs, n_lead: int, count: int) -> Outputs:
        found = jax.tree.map(lambda a: a[:n_lead], fetch(found))
        return Outputs(found.theta_P, *jax.tree.map(lambda a: a[:, :count], found[1:]))

    with ExitStack() as stack:
        with team.together():
            if team.leads:
                write = stack.enter_context(slab_writer(path, MARK, len(selection), size))
                write([Slab("site", ("site",), selection.site_ids)], slice(0, len(selection)))
        for part, found in predictor.parts():
            these = dataclasses.replace(selection, positions=selection.positions[part])
            slabs: list[Any] = [Slab("stat", ("stat",), np.array(names))]
            slabs += _slabs(these, unpadded(summarised(found), len(names), len(these)), "stat")
            if draws:
                slabs += _slabs(these, unpadded(found, predictor.n_draw, len(these)), "draw")
            with team.together():
                if team.leads:
                    write(slabs, part)
        with team.together():
            if team.leads:
                write([Slab("entropy", (), np.asarray(predictor.entropy))], slice(0))
            stack.close()
    return Path(path).expanduser()
