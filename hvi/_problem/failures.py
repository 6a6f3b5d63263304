"""Naming the site at which a process model raises an error."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax
import numpy as np
from jaxtyping import Int

from hvi._data.arrays import Ids
from hvi._data.batch import Batch, padded
from hvi._errors import listing
from hvi._jax.settings import is_out_of_memory
from hvi._model.parameters import Zeta
from hvi._problem.model import Model

T = TypeVar("T")
Arguments = Callable[[], tuple[Zeta, Batch, Ids]]
_MOST_NAMED = 3


def attempt(run: Callable[[], T]) -> T | None:
    """What a run of the model gives, or None if it raises. Nothing is printed either way."""
    logger = logging.getLogger("jax._src.callback")  # it prints each error of a callback in full
    before, logger.disabled = logger.disabled, True
    try:
        with np.errstate(all="ignore"):
            return jax.block_until_ready(run())
    except Exception:
        return None
    finally:
        logger.disabled = before


def _first(
    fails: Callable[[np.ndarray], bool], among: Int[np.ndarray, " member"]
) -> Int[np.ndarray, " 1"]:
    while len(among) > 1:
        front, back = np.array_split(among, 2)
        among = front if fails(front) else back
    return among


def _culprits(model: Model, zeta: Zeta, batch: Batch, ids: Ids) -> str:
    """Find them by halving. Every try has the shapes of the whole, so it is compiled once."""
    zeta, batch = jax.device_get((zeta, batch.for_f))
    n_draw, n_site = zeta.M.shape[1:]

    def fails(sites: np.ndarray, draws: np.ndarray | None = None) -> bool:
        sites = sites[padded(len(sites), n_site)]
        draws = np.arange(n_draw) if draws is None else draws[padded(len(draws), n_draw)]
        some = Zeta(zeta.P[:, draws], zeta.M[:, draws][..., sites])
        return attempt(lambda: model.evaluate(some, batch.map(lambda a: a[..., sites]))) is None

    left, found = np.sort(np.unique(ids, return_index=True)[1]), list[int]()
    while (more := bool(len(left)) and fails(left)) and len(found) < _MOST_NAMED:
        if not fails(site := _first(fails, left)):
            return ""  # no one site is at fault
        found.append(int(site[0]))
        left = left[left > site]
    if not found:
        return ""
    site = np.array(found[:1])
    (draw,) = _first(lambda draws: fails(site, draws), np.arange(n_draw))
    theta = model.pars.both.describe([*zeta.P[:, draw], *zeta.M[:, draw, found[0]]])
    return (
        f"The process model fails at the site(s) {listing(ids[found].tolist())}"
        f"{' and others' * more}; at the first, with {theta}. Check the drivers there, "
        "or narrow the priors to where the model works."
    )


@contextlib.contextmanager
def naming_sites(model: Model, arguments: Arguments) -> Iterator[None]:
    """Let an error of the model say which sites cause it. The error keeps its type.

    `arguments()` gives what the model ran on, with sites last, and each one's id.
    """
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise
        text = jax.process_count() == 1 and attempt(lambda: _culprits(model, *arguments()))
        if text and isinstance(error, jax.errors.JaxRuntimeError):  # its message cannot change
            raise type(error)(f"{text} It says: {error}") from None
        if text and error.args == (str(error),):
            error.args = (f"{text} It says: {error}",)
        elif text:  # its arguments are more than a message, and its users may read them
            error.add_note(text)
        raise
