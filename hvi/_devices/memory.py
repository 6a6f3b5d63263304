"""How much memory there is, and refusing what cannot fit."""

import contextlib
from pathlib import Path

import psutil

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def host_memory() -> int:
    """The bytes of main memory that are free, within any limit of the container."""
    free = [psutil.virtual_memory().available]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            free.append(int(Path(path).read_text()))
    return int(min(free))


def require_room(what: str, needed: int, free: int, remedy: str) -> None:
    """Raise if `what` needs more bytes than are free."""
    if needed > free:
        raise MemoryError(
            f"{what} needs {needed / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB are free. "
            + remedy
        )
