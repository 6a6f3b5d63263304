"""What is static under `jit`: values that can be hashed, and the code compiled for them."""

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import jax
import numpy as np

from hvi._jax.settings import first_in_call
from hvi._jax.shards import opened
from hvi._jax.tuning import common_options

T = TypeVar("T")
_MOST_PROGRAMS = 128


def _same(a: object, b: object) -> bool:
    if a is b:
        return True
    if isinstance(a, np.ndarray | jax.Array) and isinstance(b, np.ndarray | jax.Array):
        return np.array_equal(a, b)
    try:
        return hash(a) == hash(b) and bool(a == b)
    except TypeError:  # what cannot be hashed can change, so it equals only itself
        return False


class Static(Generic[T]):
    """Makes any pytree hashable. It is compared leaf by leaf, and its arrays by their numbers."""

    def __init__(self, value: T) -> None:
        self.value = value

    def __hash__(self) -> int:
        return hash(jax.tree.structure(self.value))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Static):
            return False
        (a, a_shape), (b, b_shape) = jax.tree.flatten(self.value), jax.tree.flatten(other.value)
        return len({a_shape, b_shape}) == 1 and all(map(_same, a, b))


def _bound(fn: Callable[..., T], static: tuple[Hashable, ...]) -> Callable[..., T]:
    def bound(*args: Any) -> T:
        return fn(*static, *opened(args))

    bound.__name__ = getattr(fn, "__name__", "program")  # profiles and errors show it
    return bound


class Programs:
    """The compiled code of one problem, and of the problems that it is fitted or changed into.

    JAX finds compiled code by function object, and cannot see that a function's globals have
    changed. So every problem makes function objects of its own, and they go when it does,
    or when a public call finds that code which is watched has changed.
    """

    def __init__(self) -> None:
        self._made: dict[Hashable, Any] = {}
        self._lasting: dict[Hashable, Any] = {}
        self._watched: dict[Hashable, tuple[Callable[[], Hashable], Hashable]] = {}
        self._lock = threading.RLock()  # the members of an ensemble share it

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Programs, ()

    def watches(self, name: Hashable) -> bool:
        with self._lock:
            return name in self._watched

    def watch(self, name: Hashable, formula: Callable[[], Hashable]) -> None:
        """From now on, `refresh` compares `formula()` with its present value.

        If it raises, nothing is watched: the call that runs the code will say what is wrong.
        """
        with self._lock, contextlib.suppress(Exception):
            self._watched[name] = formula, formula()

    def refresh(self) -> None:
        """Once in each public call, drop all programs if any watched code has changed."""
        if not first_in_call(self):
            return
        with self._lock:
            before = self._watched
            self._watched = {}
            for name, (formula, _) in before.items():
                self.watch(name, formula)
            if self._watched != before:
                self._made.clear()
                self._lasting.clear()

    def find(self, key: Hashable) -> Any:
        return self._made.get(key)

    def put(self, key: Hashable, value: T) -> T:
        with self._lock:
            self._made[key] = value
            if len(self._made) > _MOST_PROGRAMS:
                del self._made[next(iter(self._made))]
        return value

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make()` gave when this key was first asked for."""
        with self._lock:
            known = self._made.pop(key, None)
            return self.put(key, make() if known is None else known)

    def lasting(self, key: Hashable, make: Callable[[], T]) -> T:
        """The same for what must last as long as any program that it had a part in."""
        with self._lock:
            if key not in self._lasting:
                self._lasting[key] = make()
            return self._lasting[key]

    def jit(self, fn: Callable[..., Any], *static: Hashable, **options: Any) -> Any:
        """`jax.jit` of `fn`, with its first arguments set to `static` and the others `opened`."""
        bound = self.get((fn, static), lambda: _bound(fn, static))

        def jitted() -> Any:
            tuned = common_options() | options.get("compiler_options", {})
            return jax.jit(bound, **options | {"compiler_options": tuned})

        return self.get((bound, Static(options)), jitted)


def program(n_static: int = 1, **options: Any) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Like `jax.jit` with leading static arguments, of which the first has the `programs`."""

    def decorate(fn: Callable[..., T]) -> Callable[..., T]:
        @functools.wraps(fn)
        def compiled(*args: Any) -> T:
            return args[0].programs.jit(fn, *args[:n_static], **options)(*args[n_static:])

        return compiled

    return decorate
