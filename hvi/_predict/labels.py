"""Naming the axes of predictions."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hvi._data.lazy import LazyRows
from hvi._labelled import LabelledArray
from hvi._predict.outputs import Outputs
from hvi._predict.selection import Selection
from hvi._problem.results import Prediction


def _output(selection: Selection, name: str, values: Any, lead: tuple[str, ...]) -> LabelledArray:
    n_own = values.ndim - len(lead) - 1
    dims = (*lead, "site", *(f"obs_{k}" if k else "obs" for k in range(n_own)))
    coords, extra, labels = {"site": selection.site_ids}, {}, selection.data.obs_labels
    labels = labels.get(name) if isinstance(labels, Mapping) else labels
    if labels is not None and n_own and labels.shape[-1] == values.shape[len(lead) + 1]:
        if labels.ndim == 1:
            coords["obs"] = labels
        else:
            lazy = isinstance(labels, LazyRows)
            picked = labels.read(selection.positions) if lazy else labels[selection.positions]
            extra["obs_label"] = (("site", "obs"), picked)
    return LabelledArray(values, dims, coords, extra)


def labelled(
    selection: Selection, found: Outputs, entropy: Any = None, lead: tuple[str, ...] = ("draw",)
) -> Prediction:
    """Label results for the selected sites. `lead` names the axes before the sites."""
    pars = selection.prob.model.pars

    def outputs(y: Any) -> Any:
        if isinstance(y, Mapping):
            return {name: _output(selection, name, a, lead) for name, a in y.items()}
        return None if y is None else _output(selection, selection.prob.model.py[0][0], y, lead)

    site_coords = {"site": selection.site_ids, "par": pars.names_M}
    return Prediction(
        theta_P=LabelledArray(found.theta_P, (*lead, "par"), {"par": np.array(pars.names_P, str)}),
        theta_M=LabelledArray(found.theta_M, (*lead, "site", "par"), site_coords),
        y=outputs(found.y),
        entropy=entropy,
        y_rep=outputs(found.y_rep),
    )
