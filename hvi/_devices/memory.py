"""How much main memory this process can still take."""

import contextlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

_MEMBERSHIP, _MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By controller, of which cgroup v2 names none: the file of the limit, and the entry of memory.stat
# for what is in use. That leaves cached files out, which give way.
_ACCOUNTS = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}


def _text(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text()
    return ""


def _room_in_cgroups() -> Iterator[int]:
    """What is left under the limit of each cgroup that holds this process, up to the root."""
    entries = (line.split(":", 2) for line in _text(_MEMBERSHIP).splitlines())
    own = {name: path for _, names, path in entries for name in names.split(",")}
    for controller, (limit_file, in_use) in _ACCOUNTS.items():
        group = PurePosixPath(own.get(controller, "/").lstrip("/"))
        for folder in (_MOUNT / controller / part for part in (group, *group.parents)):
            if (limit := _text(folder / limit_file).strip()).isdigit():
                stat = dict(map(str.split, _text(folder / "memory.stat").splitlines()))
                yield max(int(limit) - int(stat.get(in_use, 0)), 0)


def host_memory() -> int:
    """The bytes of main memory that are free, within the limits of a container or a batch job."""
    return min([int(psutil.virtual_memory().available), *_room_in_cgroups()])
