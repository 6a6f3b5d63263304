"""Telling apart the things that one function object has computed at different times.

Compiled code is looked up by function object. A function whose global variables or attributes
have changed is still the same object, so a problem also carries a stamp of its traced form.
"""

import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend import core


def _numbers(value: Any) -> bytes:
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    return np.asarray(value).tobytes()


def _parts(program: Any) -> Iterator[Any]:
    """A program's operations, their wiring and their constants, without any address."""
    if isinstance(program, core.ClosedJaxpr):
        yield from map(_numbers, program.consts)
        program = program.jaxpr
    numbers = {var: k for k, var in enumerate((*program.constvars, *program.invars))}

    def read(atom: Any) -> Any:
        return _numbers(atom.val) if isinstance(atom, core.Literal) else numbers[atom]

    for eqn in program.eqns:
        yield eqn.primitive.name, [read(atom) for atom in eqn.invars]
        for setting in jax.tree.leaves(dict(eqn.params)):
            if isinstance(setting, core.Jaxpr | core.ClosedJaxpr):
                yield from _parts(setting)
            elif isinstance(setting, int | float):
                yield setting
        numbers.update({var: len(numbers) + k for k, var in enumerate(eqn.outvars)})
    yield [read(atom) for atom in program.outvars]


class Stamp:
    """A digest of all that was traced through it."""

    def __init__(self) -> None:
        self._digest = hashlib.blake2b(digest_size=16)

    def shapes(self, fn: Callable[..., Any], *args: Any) -> Any:
        """`jax.eval_shape`, which also takes in what `fn` computes."""
        program, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
        for part in _parts(program):
            self._digest.update(part if isinstance(part, bytes) else repr(part).encode())
        return shapes

    def __str__(self) -> str:
        return self._digest.hexdigest()
