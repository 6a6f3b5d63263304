"""Writing the whole state of a fit now and then, and taking it up again."""

import dataclasses
import json
import os
import time
import warnings
import zipfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

from hvi._data.site_data import SiteData
from hvi._errors import listing
from hvi._files import PathLike, replacing
from hvi._fit.fitter import Fitter
from hvi._fit.signatures import digest_of
from hvi._problem.problem import HybridProblem

FORMAT, VERSION = "hvi checkpoint", 1
_SECONDS_BETWEEN = 0.2, 60.0  # the least and the most; within them, a tenth of the time so far
_SITES_ON_DISK = 256


def _sample(data: SiteData | None) -> SiteData | None:
    """Data in memory, or some evenly spaced sites of data on disk."""
    if data is None or not data.on_disk:
        return data
    return data.load(np.unique(np.linspace(0, data.n_site - 1, _SITES_ON_DISK).astype(int)))


def fingerprint(prob: HybridProblem, fitter: Fitter, key: Any, **settings: Any) -> dict[str, str]:
    """Digests of what decides a fit's course, by the name that a mismatch is reported under."""
    data, stepper, pars = _sample(prob.train_data), fitter.stepper, prob.model.pars
    optimisers = [(o.rate, o.digest) for o in (stepper.shared, stepper.rows) if o is not None]
    objective, model = stepper.objective, prob.model
    held_out = _sample(prob.test_data) if settings.get("patience") else None
    return {
        "key": digest_of(key),
        "data": digest_of(prob.n_site, prob.batch_size, *jax.tree.leaves((data, held_out))),
        "penalties": digest_of(model.penalty.value is None, model.weight_penalty.value is None),
        "parameters or priors": digest_of(
            [(p.name, p.transform.kind, p.loc, p.scale) for p in pars.P + pars.M],
            (pars.blocks_P, pars.blocks_M, pars.pbm_covars, prob.model.approx, prob.model.dtype),
            sorted(prob.built.fixed),
            *jax.tree.leaves(prob.built.fixed),
        ),
        "start values": digest_of(
            *jax.tree.leaves((prob.built.weights, prob.state.q, prob.state.rows))
        ),
        "solver": digest_of(
            optimisers, stepper.particles.count, objective.kind, objective.omit_priors
        ),
    } | {name: digest_of(value) for name, value in settings.items()}


@dataclasses.dataclass
class Checkpoint:
    """A file of plain arrays (.npz), with a JSON header of numbers and digests."""

    path: PathLike
    fingerprint: dict[str, str]
    _began: float = dataclasses.field(default_factory=time.monotonic)
    _due: float = 0.0

    def __post_init__(self) -> None:
        if not isinstance(self.path, str | os.PathLike):
            raise TypeError(f'checkpoint must be a path, such as "fit.ckpt", got {self.path!r}.')
        if not Path(self.path).parent.is_dir():
            raise FileNotFoundError(
                f"The checkpoint {str(self.path)!r} cannot be written: its folder does not exist. "
                "Create the folder first."
            )

    def due(self) -> bool:
        return time.monotonic() >= self._due

    def write(self, numbers: dict[str, Any], groups: dict[str, Any]) -> None:
        """Save `numbers`, and the arrays of each pytree in `groups`."""
        began = time.monotonic()
        header = {"format": FORMAT, "version": VERSION, "fingerprint": self.fingerprint}
        arrays: dict[str, Any] = {
            f"{name}.{k}": np.asarray(a)
            for name, tree in groups.items()
            for k, a in enumerate(jax.tree.leaves(tree))
        }
        try:
            with replacing(self.path) as partial, open(partial, "wb") as file:
                np.savez(file, header=json.dumps(header | {"numbers": numbers}), **arrays)
        except OSError as error:
            if not self._due:  # the first write, when nothing is lost yet
                raise
            warnings.warn(
                f"The checkpoint {str(self.path)!r} could not be updated: {error}. The fit goes "
                "on, and tries again later.",
                stacklevel=5,
            )
        now = time.monotonic()
        self._due = now + max(
            np.clip((now - self._began) / 10, *_SECONDS_BETWEEN), 20 * (now - began)
        )

    def read(self) -> tuple[dict[str, Any], dict[str, list[np.ndarray]]] | None:
        """The saved numbers and the arrays of each group; None if there is no file yet."""
        if not Path(self.path).exists():
            return None
        try:
            with open(self.path, "rb") as file, np.load(file, allow_pickle=False) as saved:
                if (damaged := saved.zip.testzip()) is not None:
                    raise zipfile.BadZipFile(damaged)
                header = json.loads(saved["header"].item())
                arrays = {name: saved[name] for name in saved.files if name != "header"}
            newer = header["version"] > VERSION
            if header["format"] != FORMAT or not (newer or "losses.0" in arrays):
                raise ValueError(header["format"])
        except Exception as error:  # a damaged archive fails in many ways
            raise self.refusal("it is not an hvi checkpoint, or it is damaged") from error
        if newer:
            raise self.refusal("a newer hvi wrote it, so this one must be upgraded to read it")
        if changed := [k for k, v in self.fingerprint.items() if header["fingerprint"].get(k) != v]:
            raise self.refusal(f"it does not match this fit, which differs in {listing(changed)}")
        groups: dict[str, list[np.ndarray]] = {}
        for name, array in arrays.items():
            groups.setdefault(name.rpartition(".")[0], []).append(array)
        return header["numbers"], groups

    def refusal(self, cause: str) -> ValueError:
        return ValueError(
            f"The checkpoint {str(self.path)!r} cannot be resumed: {cause}. It is left as it is. "
            "Pass another path, or delete it to start afresh."
        )
