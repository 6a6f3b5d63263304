"""Putting Ctrl-C off, and running jobs on several threads: long ones under one Ctrl-C."""

import collections
import contextlib
import functools
import itertools
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import ContextVar
from typing import TYPE_CHECKING, TypeVar

import jax
import numpy as np

from hvi._jax.settings import own_settings

if TYPE_CHECKING:
    from threadpoolctl import ThreadpoolController

S = TypeVar("S")
T = TypeVar("T")
# Set where several fits or writes run under one Ctrl-C, which reaches only the main thread.
_shared_interrupt: ContextVar[threading.Event | None] = ContextVar("interrupt", default=None)
# What `with` blocks set in JAX holds for one thread only. `own_settings` decides the others.
_SETTINGS = (
    jax.enable_x64,
    jax.numpy_rank_promotion,
    jax.numpy_dtype_promotion,
    jax.default_prng_impl,
)


@contextlib.contextmanager
def deferred_interrupt() -> Iterator[threading.Event]:
    """Yield an event that the first Ctrl-C sets. A second one interrupts as usual.

    The steps under way can then end, so that their state is whole. Nested blocks share the event.
    """
    pressed = _shared_interrupt.get() or threading.Event()
    usual = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if not usual or threading.current_thread() is not threading.main_thread():
        yield pressed
        return

    def note(*_: object) -> None:
        if pressed.is_set():
            raise KeyboardInterrupt
        pressed.set()

    signal.signal(signal.SIGINT, note)
    token = _shared_interrupt.set(pressed)
    try:
        yield pressed
    finally:
        _shared_interrupt.reset(token)
        signal.signal(signal.SIGINT, signal.default_int_handler)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Raise a first Ctrl-C only after the block, unless an outer block is there to act on it."""
    outermost = _shared_interrupt.get() is None
    with deferred_interrupt() as pressed:
        yield
    if outermost and pressed.is_set():
        raise KeyboardInterrupt


class _OneBlasThread(contextlib.ContextDecorator):
    """NumPy and SciPy each keep threads spinning, which starve each other and XLA's between small
    products. The limit holds for the whole process, so the last thread to leave lifts it.
    """

    def __init__(self) -> None:
        self._lock, self._inside = threading.Lock(), 0

    @functools.cached_property
    def _pools(self) -> "ThreadpoolController":
        # Imported here, because its import sets an environment variable.
        from threadpoolctl import ThreadpoolController

        return ThreadpoolController()

    def __enter__(self) -> None:
        with self._lock:
            if not self._inside:
                self._limit = self._pools.limit(limits=1, user_api="blas")
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                self._limit.restore_original_limits()


one_blas_thread = _OneBlasThread()


def _settings_here() -> Callable[[], contextlib.ExitStack]:
    """A context for other threads, in which JAX's settings are those of this one."""
    settings = [(setting, setting.value) for setting in _SETTINGS]

    def context() -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        for setting, value in settings:
            if setting.value != value:
                stack.enter_context(setting(value))
        return stack

    return context


def n_core() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _workers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(n_core(), thread_name_prefix="hvi-core")


def _for_a_worker(fn: Callable[[S], T]) -> Callable[[S], T]:
    """`fn`, under the settings that JAX and NumPy have in this thread."""
    settings = _settings_here()
    errors = np.geterr()

    def work(item: S) -> T:
        with settings(), own_settings(), np.errstate(**errors):
            return fn(item)

    return work


def on_cores(fn: Callable[[S], T], items: Sequence[S]) -> list[T]:
    """`fn` of each item, side by side. It should be short, and spend its time in compiled code."""
    if len(items) < 2:
        return list(map(fn, items))
    return list(_workers().map(_for_a_worker(fn), items))


def side_by_side(fn: Callable[[S], T], items: Iterator[S], count: int) -> Iterator[tuple[S, T]]:
    """Each item with `fn` of it, in order. Up to `count` are under way or with the caller.

    While the caller uses one result and makes the next item, the other cores go on working.
    The first item goes alone, as it compiles.
    """
    for item in itertools.islice(items, 1) if count > 1 else items:
        yield item, fn(item)
    under_way: collections.deque[tuple[S, Future[T]]] = collections.deque()

    def oldest() -> tuple[S, T]:
        item, future = under_way.popleft()
        return item, future.result()

    try:
        for item in items:
            under_way.append((item, _workers().submit(_for_a_worker(fn), item)))
            if len(under_way) == count:
                yield oldest()
        while under_way:
            yield oldest()
    finally:
        wait([future for _, future in under_way])


def run_jobs(job: Callable[[int], T], count: int, n_thread: int) -> dict[int, T | Exception]:
    """The result or the exception of `job(k)`, by k. Thread t takes the jobs t, t + n_thread, ...

    One thread means the calling one. Ctrl-C asks the fits under way to stop and starts no more;
    a second one returns without waiting for them. Jobs that did not end are absent.
    """
    results: dict[int, T | Exception] = {}
    settings = _settings_here()

    def work(first: int, pressed: threading.Event, ended: threading.Event) -> None:
        token = _shared_interrupt.set(pressed)
        try:
            with settings():
                for k in range(first, count, n_thread):
                    if pressed.is_set():
                        break
                    try:
                        results[k] = job(k)
                    except Exception as error:
                        results[k] = error
        except KeyboardInterrupt:
            pressed.set()
        finally:
            _shared_interrupt.reset(token)
            ended.set()

    ends = [threading.Event() for _ in range(n_thread)]
    with deferred_interrupt() as pressed, contextlib.suppress(KeyboardInterrupt):
        try:
            if n_thread == 1:
                work(0, pressed, ends[0])
            for t, ended in enumerate(ends if n_thread > 1 else ()):
                threading.Thread(None, work, f"hvi-member-{t}", (t, pressed, ended)).start()
            for ended in ends:
                while not ended.wait(0.1):  # an endless wait would not see Ctrl-C everywhere
                    pass
        finally:
            if not all(ended.is_set() for ended in ends):
                pressed.set()
    return dict(sorted(results.copy().items()))
