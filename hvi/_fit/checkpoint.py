"""Writing the whole state of a fit now and then, and taking it up again."""

import json
import os
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

from hvi._errors import listing, warn
from hvi._files import PathLike, replacing
from hvi._fit.loop import Trainer
from hvi._guide.training import Hook
from hvi._jax.shards import is_sharded
from hvi._jax.signatures import digest_of
from hvi._storage.checkpoints import (
    EARLIER,
    FORMAT,
    VERSION,
    Saved,
    data_parts,
    digest_on_disk,
    parameter_parts,
    read_checkpoint,
    refusal,
)
from hvi._storage.sketches import Sketch, sketch_of
from hvi._types import PyTree

_SECONDS_BETWEEN = 0.2, 60.0  # the least and the most; within them, a tenth of the time so far
# What the processor decides the last bits of, with its unit. Data come in any.
_COMPUTED = {"data": 0.0, "parameters or priors": 1.0, "start values": 1.0}
_SCHEDULE, _PATIENCE = ("total", "decay_from", "gave_up"), ("score", "waited")


def _deciding(fit: Trainer, epochs: int | None, patience: int | None) -> dict[str, tuple[Any, ...]]:
    """What decides a fit's course, by the name that a mismatch is reported under."""
    prob, own = fit.prob, fit.settings()
    model = prob.model
    settings = {
        "epochs": epochs is None if own.extensible else epochs,
        "patience": patience,
        "n_site": own.n_site,
        "n_batch": own.n_batch,
    }
    return {
        "key": (fit.seed,),
        "data": data_parts(prob, prob.batch_size, held_out=bool(patience)),
        "penalties": (model.penalty is None, model.weight_penalty is None),
        "parameters or priors": parameter_parts(prob, prob.approx),
        "start values": (
            *jax.tree.leaves((prob.built.weights, prob.state.q, prob.state.rows)),
            *jax.tree.leaves(prob.state.structure),
        ),
        "solver": (*own.solver, fit.objective.omit_priors),
    } | {name: (value,) for name, value in settings.items()}


def saved_at(path: PathLike | None) -> Saved | None:
    """What the file holds, if it can be read. If not, `Checkpoint` says what is wrong with it."""
    if not isinstance(path, str | os.PathLike):
        return None
    try:
        return read_checkpoint(path)
    except ValueError:
        return None


class Checkpoint(Hook[Trainer]):
    """The fit's state as plain arrays (.npz), with a JSON header of numbers and digests.

    An `earlier` fit that gave the start stays in the file, so that it can give it again.
    """

    def __init__(
        self,
        path: PathLike,
        fit: Trainer,
        epochs: int | None,
        patience: int | None,
        earlier: Saved | None,
    ) -> None:
        self.path = path
        deciding = _deciding(fit, epochs, patience)
        self.fingerprint = {name: digest_of(*parts) for name, parts in deciding.items()}
        self._sketches = {name: sketch_of(deciding[name], unit) for name, unit in _COMPUTED.items()}
        self._earlier = earlier
        if earlier is not None:  # the last digits of that start depend on the processor
            del self.fingerprint["start values"]
        self._on_disk = digest_on_disk(fit.prob, held_out=bool(patience))
        self._method = fit.method
        self._numbers = _SCHEDULE + _PATIENCE * bool(patience)
        self._began, self._due = time.monotonic(), 0.0
        if not isinstance(self.path, str | os.PathLike):
            raise TypeError(f'checkpoint must be a path, such as "fit.ckpt", got {self.path!r}.')
        if not Path(self.path).parent.is_dir():
            raise FileNotFoundError(
                f"The checkpoint {str(self.path)!r} cannot be written: its folder does not exist. "
                "Create the folder first."
            )

    def start(self, fit: Trainer) -> None:
        """Take up the fit that the file holds, if there is one."""
        with fit.hosts.together():
            saved = self._read()
        if fit.hosts.differing({"steps": len(saved[1]["losses"][0]) if saved else 0}):
            raise ValueError(
                "The processes do not see the same checkpoint. Give each the same path, on a file "
                "system that they share."
            )
        if not saved:
            return
        (numbers, groups), state = saved, fit.state
        (losses,) = groups["losses"]
        fit.advance(1)  # f, py and the penalties are known only by what they compute
        if not np.allclose(state.losses, losses[:1], rtol=1e-4, equal_nan=True):
            raise refusal(self.path, "it does not match the f, g, py, penalties or simulator")
        if not fit.open_ended and len(losses) > (state.total or 0):
            raise refusal(self.path, "it is already past this fit's number of epochs")

        def restored(like: PyTree, name: str) -> PyTree:
            (leaves, structure), arrays = jax.tree.flatten(like, is_sharded), groups.get(name, [])
            if [(a.shape, a.dtype) for a in leaves] != [(a.shape, a.dtype) for a in arrays]:
                raise refusal(self.path, "its arrays do not have the shapes of this fit's")
            return jax.tree.unflatten(structure, arrays)

        fit.set_carry(restored(state.carry, "carry"))
        fit.set_inactive(**restored(state.inactive, "held"))
        state.best = restored(state.carry, "best") if "best" in groups else None
        state.step = 0
        state.record(losses)
        for name in self._numbers:
            if fit.open_ended or name not in _SCHEDULE:
                setattr(state, name, numbers[name])

    def settle(self, fit: Trainer, ending: bool) -> None:
        if fit.hosts.leads and (ending or time.monotonic() >= self._due):
            state = fit.state
            groups = {"carry": state.carry, "held": state.inactive, "losses": state.losses}
            numbers = {name: getattr(state, name) for name in self._numbers}
            self._write(numbers, groups | {"best": state.best}, ending)

    def _write(self, numbers: dict[str, float], groups: dict[str, PyTree], ending: bool) -> None:
        """Save `numbers`, and the arrays of each pytree in `groups`."""
        began = time.monotonic()
        header: dict[str, Any] = {
            "format": FORMAT,
            "version": VERSION,
            "fingerprint": self.fingerprint,
        }
        header["sketches"] = self._sketches
        header["method"] = self._method
        header["on_disk"] = self._on_disk
        if self._earlier is not None:
            header[EARLIER] = self._earlier.header
            groups = groups | {f"{EARLIER}.{k}": own for k, own in self._earlier.groups.items()}
        arrays: dict[str, Any] = {
            f"{name}.{k}": np.asarray(a)
            for name, tree in groups.items()
            for k, a in enumerate(jax.tree.leaves(tree, is_sharded))
        }
        try:
            with replacing(self.path) as partial, open(partial, "wb") as file:
                np.savez(file, header=json.dumps(header | {"numbers": numbers}), **arrays)
        except OSError as error:
            if not (self._due or ending):  # the first write, when nothing is lost yet
                raise
            then = "Keep the fit with hvi.save" if ending else "The fit goes on, and tries again"
            warn(f"The checkpoint {str(self.path)!r} could not be updated: {error}. {then}.")
        now = time.monotonic()
        self._due = now + max(
            np.clip((now - self._began) / 10, *_SECONDS_BETWEEN), 20 * (now - began)
        )

    def _read(self) -> tuple[dict[str, Any], dict[str, list[np.ndarray]]] | None:
        """The saved numbers and the arrays of each group; None if this fit has none yet."""
        saved = read_checkpoint(self.path)
        if saved is None or (self._earlier is not None and saved.header == self._earlier.header):
            return None
        header = saved.header
        alike = [
            name
            for name, sketch in header.get("sketches", {}).items()
            if self._sketches[name].matches(Sketch(*sketch))
        ]
        changed = [
            name
            for name, digest in self.fingerprint.items()
            if header["fingerprint"].get(name) != digest and name not in alike
        ]
        if "data" not in changed and len({self._on_disk, header.get("on_disk")} - {None}) > 1:
            changed.append("data")
        if changed:
            raise refusal(
                self.path, f"it does not match this fit, which differs in {listing(changed)}"
            )
        return header["numbers"], saved.groups
