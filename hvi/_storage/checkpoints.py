"""The file of a checkpoint, and the digests by which it knows its data and its parameters."""

from __future__ import annotations

import json
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from hvi._data.comparing import digest_of_sites
from hvi._data.site_data import SiteData
from hvi._files import PathLike
from hvi._guide.approximations import Approximation
from hvi._problem.problem import HybridProblem

FORMAT = "hvi checkpoint"
VERSION = 2
# The key in the header, and the prefix of the groups, of the earlier checkpoint that began a fit.
EARLIER = "earlier"
# Of data on disk, the digest "data" knows so many sites. Another number would refuse older files.
_SITES_ON_DISK = 256


class Saved(NamedTuple):
    """What a checkpoint holds.

    Attributes:
        groups: The leaves of each pytree, in their order.
    """

    path: PathLike
    header: dict[str, Any]
    groups: dict[str, list[np.ndarray]]

    @property
    def method(self) -> str:
        return self.header.get("method", "gradient")


def refusal(path: PathLike, cause: str) -> ValueError:
    return ValueError(
        f"The checkpoint {str(path)!r} cannot be resumed: {cause}. It is left as it is. "
        "Pass another path, or delete it to start afresh."
    )


def read_checkpoint(path: PathLike) -> Saved | None:
    """None if there is no file yet. One that is damaged, foreign or newer is refused."""
    if not Path(path).exists():
        return None
    try:
        with open(path, "rb") as file, np.load(file, allow_pickle=False) as saved:
            damaged = saved.zip.testzip()
            if damaged is not None:
                raise zipfile.BadZipFile(damaged)
            header = json.loads(saved["header"].item())
            arrays = {name: saved[name] for name in saved.files if name != "header"}
        newer = header["version"] > VERSION
        if header["format"] != FORMAT or not (newer or "losses.0" in arrays):
            raise ValueError(header["format"])
    except Exception as error:  # a damaged archive fails in many ways
        raise refusal(path, "it is not an hvi checkpoint, or it is damaged") from error
    if newer:
        raise refusal(path, "a newer hvi wrote it, so this one must be upgraded to read it")
    groups: dict[str, list[np.ndarray]] = {}
    for name, array in arrays.items():
        groups.setdefault(name.rpartition(".")[0], []).append(array)
    return Saved(path, header, groups)


def _sample(data: SiteData | None) -> SiteData | None:
    """Data in memory, or some evenly spaced sites of data on disk."""
    if data is None or not data.on_disk:
        return data
    return data.load(np.unique(np.linspace(0, data.n_site - 1, _SITES_ON_DISK).astype(int)))


def data_parts(prob: HybridProblem, batch_size: int, held_out: bool) -> tuple[Any, ...]:
    """What to digest: the training data in such batches, and the test data if `held_out`."""
    used = _sample(prob.train_data), _sample(prob.test_data) if held_out else None
    return prob.n_site, batch_size, *jax.tree.leaves(used)


def digest_on_disk(prob: HybridProblem, held_out: bool) -> str | None:
    """That of all sites of the data on disk, if there are any."""
    used = prob.train_data, prob.test_data if held_out else None
    on_disk = [data for data in used if data is not None and data.on_disk]
    return digest_of_sites(*on_disk) if on_disk else None


def parameter_parts(prob: HybridProblem, approx: Approximation) -> tuple[Any, ...]:
    """What to digest: the parameters' names, priors and fixed values, under this approximation."""
    pars = prob.model.pars
    return (
        [(p.name, p.transform.kind, p.loc, p.scale) for p in pars.both],
        (pars.P.blocks, pars.M.blocks, pars.pbm_covars, approx, prob.model.dtype),
        *(p.correlation for p in pars.both.parameters if p.shape),
        sorted(prob.built.fixed),
        *jax.tree.leaves(prob.built.fixed),
    )
