"""The code that is compiled for each problem, and how long it is kept."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import jax

from hvi._jax.settings import first_in_call
from hvi._jax.shards import opened
from hvi._jax.static import Static
from hvi._jax.tuning import common_options

T = TypeVar("T")

# Of all problems together. XLA maps each kernel of a CPU's program into memory apart, and crashes
# once the process has the 65,530 maps that Linux allows. The largest programs take about 200.
MOST_PROGRAMS = 200

_clock = itertools.count()
_living: weakref.WeakSet[Programs] = weakref.WeakSet()
_living_lock = threading.Lock()


class _Bound:
    """`fn` with its first arguments set. JAX traces and compiles it for each shape of the rest."""

    def __init__(self, fn: Callable[..., Any], static: tuple[Hashable, ...]) -> None:
        self.__name__ = getattr(fn, "__name__", "program")  # profiles and errors show it
        self.n_trace = 0
        self._fn = fn
        self._static = static

    def __call__(self, *args: Any) -> Any:
        self.n_trace += 1
        _drop_least_recent()
        return self._fn(*self._static, *opened(args))


class _Jitted:
    """A bound function under each set of options for `jax.jit`. These share its traces."""

    def __init__(self, bound: _Bound) -> None:
        self.bound = bound
        self._by_options: dict[Static[dict[str, Any]], Any] = {}

    def under(self, options: dict[str, Any]) -> Any:
        key = Static(options)
        if key not in self._by_options:
            tuned = common_options() | options.get("compiler_options", {})
            self._by_options[key] = jax.jit(self.bound, **options | {"compiler_options": tuned})
        return self._by_options[key]


class _Entry(NamedTuple):
    key: Hashable
    value: Any
    last_use: int

    @property
    def n_program(self) -> int:
        return max(self.value.bound.n_trace, 1) if isinstance(self.value, _Jitted) else 1


def _drop_least_recent() -> None:
    """Keep the `MOST_PROGRAMS` that were used last. Others are made again if they are needed."""
    with _living_lock:
        caches = [programs._made for programs in _living]
    # A list is made in one step, in which no other thread can change the cache.
    held = [(entry, cache) for cache in caches for entry in list(cache.values())]
    held.sort(key=lambda one: one[0].last_use, reverse=True)
    n_program = 0
    for entry, cache in held:
        n_program += entry.n_program
        if n_program > MOST_PROGRAMS:
            cache.pop(entry.key, None)


class Lease:
    """Held by each problem that uses these programs. They are dropped when the last one goes.

    Left to itself, a `Programs` would never go. JAX caches what it derives from a trace for as long
    as the trace lives. That can hold a derivative rule, which holds the model, and so the trace.
    """

    def __init__(self, programs: Programs) -> None:
        self._programs = programs

    def __del__(self) -> None:
        self._programs._made = {}


class Programs:
    """The compiled code of one problem, and of the problems that it is fitted or changed into.

    JAX finds compiled code by function object, and cannot see that a function's globals have
    changed. So every problem makes function objects of its own. They go when it does, when a public
    call finds that code which is watched has changed, or when many others have been used since.
    """

    def __init__(self) -> None:
        self._made: dict[Hashable, _Entry] = {}
        self._lasting: dict[Hashable, Any] = {}
        self._watched: dict[Hashable, tuple[Callable[[], Hashable], Hashable]] = {}
        self._lease: Callable[[], Lease | None] = lambda: None
        self._lock = threading.RLock()  # the members of an ensemble share it
        with _living_lock:
            _living.add(self)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Programs, ()

    def lease(self) -> Lease:
        lease = self._lease() or Lease(self)
        self._lease = weakref.ref(lease)
        return lease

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
        entry = self._made.get(key)
        return None if entry is None else entry.value

    def put(self, key: Hashable, value: T) -> T:
        n_before = len(self._made)
        self._made[key] = _Entry(key, value, next(_clock))
        if len(self._made) > n_before:
            _drop_least_recent()
        return value

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make()` gave when this key was first asked for."""
        with self._lock:
            known = self.find(key)
            return self.put(key, make() if known is None else known)

    def lasting(self, key: Hashable, make: Callable[[], T]) -> T:
        """The same for what must last as long as any program that it had a part in."""
        with self._lock:
            if key not in self._lasting:
                self._lasting[key] = make()
            return self._lasting[key]

    def jit(self, fn: Callable[..., Any], *static: Hashable, **options: Any) -> Any:
        """`jax.jit` of `fn`, with its first arguments set to `static` and the others `opened`."""
        with self._lock:
            return self.get((fn, static), lambda: _Jitted(_Bound(fn, static))).under(options)


def program(n_static: int = 1, **options: Any) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Like `jax.jit` with leading static arguments, of which the first has the `programs`."""

    def decorate(fn: Callable[..., T]) -> Callable[..., T]:
        @functools.wraps(fn)
        def compiled(*args: Any) -> T:
            return args[0].programs.jit(fn, *args[:n_static], **options)(*args[n_static:])

        return compiled

    return decorate
