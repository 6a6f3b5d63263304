"""Keeping a failed write from the libraries that cannot stop halfway.

HDF5 cannot close a file that it could not write, and then crashes the process. Zarr goes on with
its other writes in the background, and so makes folders again that have been cleared away.
"""

import contextlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hvi._devices.threads import uninterrupted

_LARGEST_METADATA = 2**20  # a larger write holds an array's values, which HDF5 does not read back


class Shield:
    """Holds back the first failed write until the library has returned."""

    def __init__(self) -> None:
        # Not the error itself: its traceback would keep HDF5's objects, which crash Python's exit.
        self.failure: tuple[Any, ...] | None = None

    @contextlib.contextmanager
    def write(self) -> Iterator[None]:
        """Around a write that the library asks for."""
        try:
            yield
        except OSError as error:
            self.failure = self.failure or error.args

    @contextlib.contextmanager
    def call(self) -> Iterator[None]:
        """Around a call of the library. A failed write, or Ctrl-C, is raised after it."""
        with uninterrupted():
            try:
                yield
            finally:
                if self.failure is not None:
                    raise OSError(*self.failure)


class ShieldedFile(io.FileIO):
    """A new file for HDF5, in which every write seems to succeed."""

    def __init__(self, path: Path, shield: Shield) -> None:
        super().__init__(path, "w+")
        self._shield = shield
        self._unwritten: list[tuple[int, bytes]] = []

    def write(self, data: Any, /) -> int:
        start, view, done = self.tell(), memoryview(data).cast("B"), 0
        with self._shield.write():
            while self._shield.failure is None and done < len(view):
                done += super().write(view[done:])
        if done < len(view) <= _LARGEST_METADATA:
            self._unwritten.append((start, bytes(view)))
        self.seek(start + len(view))
        return len(view)

    def readinto(self, buffer: Any, /) -> int:
        start, view = self.tell(), memoryview(buffer).cast("B")
        count = super().readinto(view)
        view[count:] = bytes(len(view) - count)  # HDF5 reads past the end, and expects zeros
        for at, data in self._unwritten:
            low, high = max(at, start), min(at + len(data), start + len(view))
            if low < high:
                view[low - start : high - start] = data[low - at : high - at]
        return len(view)

    def truncate(self, size: int | None = None, /) -> int:
        with self._shield.write():
            super().truncate(size)
        return self.tell() if size is None else size


def shielded_store(path: Path, shield: Shield) -> Any:
    """A folder for Zarr, in which every write seems to succeed."""
    from zarr.storage import LocalStore

    class ShieldedStore(LocalStore):
        async def set(self, key: str, value: Any) -> None:
            with shield.write():
                await super().set(key, value)

        async def set_if_not_exists(self, key: str, value: Any) -> None:
            with shield.write():
                await super().set_if_not_exists(key, value)

    return ShieldedStore(path)
