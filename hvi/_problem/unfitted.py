"""Noticing weights inside the user's functions, which a fit leaves as they are."""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Iterator, Mapping

import equinox as eqx
import jax

from hvi._errors import warn
from hvi._model.splitting import is_module

_DEPTH, _WIDTH = 4, 32


def _parts(code: object) -> Iterator[object]:
    """What a function, or an object that wraps one, refers to."""
    if hasattr(code, "__wrapped__"):  # by jit, vmap and the like
        yield code.__wrapped__
    elif inspect.ismethod(code):
        yield from (code.__self__, code.__func__)
    elif inspect.isfunction(code):
        if not (code.__module__ or "").startswith(("hvi.", "jax.", "equinox.", "diffrax.")):
            for cell in code.__closure__ or ():
                with contextlib.suppress(ValueError):  # a name that is not bound yet
                    yield cell.cell_contents
            yield from (code.__globals__.get(name) for name in _names(code.__code__))
            yield from code.__defaults__ or ()
    elif isinstance(code, functools.partial):
        yield from (code.func, *code.args, *code.keywords.values())
    elif isinstance(code, dict):
        yield from itertools.islice(code.values(), _WIDTH)
    elif not (inspect.ismodule(code) or inspect.isclass(code)):
        yield from getattr(code, "__dict__", {}).values()


def _names(code: object) -> Iterator[str]:
    if inspect.iscode(code):
        yield from code.co_names
        for inner in code.co_consts:
            yield from _names(inner)


def _network_in(code: object, depth: int = _DEPTH) -> object:
    if is_module(code) and callable(code) and _has_weights(code):
        return code
    found = (_network_in(part, depth - 1) for part in (_parts(code) if depth else ()))
    return next((network for network in found if network is not None), None)


def _has_weights(module: object) -> bool:
    """Flax modules are there for their weights. Equinox's also serve as solvers and the like."""
    if not isinstance(module, eqx.Module):
        return True
    return any(eqx.is_inexact_array(a) and a.size > 1 for a in jax.tree.leaves(module))


def warn_of_unfitted_weights(code: Mapping[str, object]) -> None:
    """Warn of each part of a problem's `code`, by argument name, that holds a network."""
    for name, part in code.items():
        if (network := _network_in(part)) is not None:
            warn(
                f"`{name}` holds a module with weights, {type(network).__name__}, and those are "
                "not fitted: only g, theta_P and theta_M are. If they are constants or were "
                "trained before, all is well. If not, pass the module in networks={name: ...}, and "
                "call theta[name]."
            )
