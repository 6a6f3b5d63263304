"""What a traced function computes, as digests that are equal where the computations are.

They let equal optimisers share compiled code, and show whether one treats all numbers alike.
"""

import hashlib
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from hvi._jax.trailing import ELEMENTWISE

_MIXED = frozenset({"mixed"})


class Signature(NamedTuple):
    """One value's formula, and the inputs it draws on. "mixed" marks work across elements."""

    digest: str
    sources: frozenset[Any] = frozenset()


def digest_of(*parts: Any) -> str:
    """A digest of texts, numbers and arrays."""
    found = hashlib.blake2b(digest_size=16)
    for part in parts:
        if isinstance(part, jax.Array) and jax.dtypes.issubdtype(part.dtype, jax.dtypes.prng_key):
            part = jax.random.key_data(part)
        if isinstance(part, np.ndarray | jax.Array):
            values = np.ascontiguousarray(part)
            values = values.astype(str) if values.dtype.kind in "OT" else values
            found.update(f"{values.dtype}{part.shape}".encode())
            found.update(values.reshape(-1).view(np.uint8).data)
        else:
            found.update(repr(part).encode() + b";")
    return found.hexdigest()


def _constant(value: Any) -> Signature:
    value = value if isinstance(value, jax.Array) else np.asarray(value)
    return Signature(digest_of(value), _MIXED if value.ndim else frozenset())


def _describe(setting: Any) -> str:
    if isinstance(setting, core.ClosedJaxpr | core.Jaxpr):
        inputs = [Signature(str(k)) for k in range(len(_open(setting)[0].invars))]
        return digest_of(*(s.digest for s in _follow(setting, inputs)))
    if isinstance(setting, tuple | list):
        return str([_describe(part) for part in setting])
    if isinstance(setting, np.ndarray):
        return digest_of(setting)
    return re.sub(r"0x[0-9a-f]+", "", repr(setting))


def _open(program: Any) -> tuple[Any, Sequence[Any]]:
    closed = isinstance(program, core.ClosedJaxpr)
    return (program.jaxpr, program.consts) if closed else (program, ())


def _follow(program: Any, inputs: Sequence[Signature]) -> list[Signature]:
    jaxpr, consts = _open(program)
    known = dict(zip(jaxpr.invars, inputs, strict=True))
    known.update(zip(jaxpr.constvars, map(_constant, consts), strict=False))

    def read(atom: Any) -> Signature:
        return _constant(atom.val) if isinstance(atom, core.Literal) else known[atom]

    for eqn in jaxpr.eqns:
        args, name = [read(atom) for atom in eqn.invars], eqn.primitive.name
        if name in ("jit", "custom_jvp_call"):
            results = _follow(eqn.params.get("jaxpr") or eqn.params["call_jaxpr"], args)
        elif name == "broadcast_in_dim" and not eqn.invars[0].aval.shape:
            results = args
        else:
            sources = frozenset().union(*(a.sources for a in args))
            scalar = not any(atom.aval.shape for atom in (*eqn.invars, *eqn.outvars))
            sources |= frozenset() if name in ELEMENTWISE or (scalar and not sources) else _MIXED
            settings = _describe(sorted(eqn.params.items()))
            results = [
                Signature(digest_of(name, k, settings, *(a.digest for a in args)), sources)
                for k in range(len(eqn.outvars))
            ]
        known.update(zip(eqn.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def signatures(fn: Callable[..., Any], args: Any, labels: Sequence[Signature] | None = None) -> Any:
    """The signature of each array that `fn(*args)` returns. `labels` name the arrays of `args`."""
    program = jax.make_jaxpr(fn)(*args)
    numbered = [Signature(f"{k}{a}") for k, a in enumerate(program.in_avals)]
    return _follow(program, numbered if labels is None else labels)
