"""Scratch space that is a directory on the machine's disk, with no tmpfs to bound or hide it."""

import os
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from sandboxd.sandbox.mounts.table import MountTable
from sandboxd.sandbox.scratch import Scratch
from sandboxd.supervisor.files import Files, machine_root

_SHARE_OF_TIME = 50  # measuring takes at most one part in so many
_LONGEST_SECONDS = 0.2


class DirectoryScratch(Scratch):
    is_capped = False

    def __init__(self, fd: int, root: str, spaces: list[str], limit: int, table: MountTable):
        """`spaces` are the directories in `root` that the tool may write."""
        super().__init__(fd, (os.geteuid(), os.getegid()))
        self._root, self._spaces, self._limit, self._table = root, spaces, limit, table
        self._used, self._next_look = 0, 0.0

    def open_terminal(self) -> tuple[int, int]:
        return os.openpty()

    def used_bytes(self) -> int:
        if (began := time.monotonic()) >= self._next_look:
            self._used = self._measure(lambda: time.monotonic() > began + _LONGEST_SECONDS)
            took = time.monotonic() - began
            self._next_look = began + took * _SHARE_OF_TIME if took > 0.001 else 0
        return self._used

    def is_full(self) -> bool:
        """As of the last `used_bytes`."""
        return self._used > self._limit

    @contextmanager
    def files(self) -> Iterator[Files]:
        yield Files(machine_root(), self._on_the_machine)

    def look_at(self, path: str) -> tuple[int, bool]:
        entry = self._table.at(real := os.path.realpath(path))
        if entry and entry.access != "hidden":
            source = entry.source + real.removeprefix(entry.target) if entry.source else real
            return os.stat(source).st_mode, entry.access == "write"
        mode, _ = super().look_at(path)
        return mode, any(f"{path}/".startswith(f"/{space}/") for space in self._spaces)

    def _on_the_machine(self, path: str) -> str:
        entry = self._table.at(path)
        if entry and entry.source and entry.access != "hidden":
            return entry.source + path.removeprefix(entry.target)
        return self._root + path

    _from_scratch = _on_the_machine

    def _measure(self, is_late: Callable[[], bool]) -> int:
        """What this misses still counts against the free space of the disk."""
        total, pending = 0, [f"{self._root}/{space}" for space in self._spaces]
        while pending and total <= self._limit:
            if is_late():
                return max(total, self._used)
            try:
                with (
                    suppress(FileNotFoundError, NotADirectoryError),
                    os.scandir(pending.pop()) as found,
                ):
                    for entry in found:
                        with suppress(FileNotFoundError):
                            info = entry.stat(follow_symlinks=False)
                            if stat.S_ISDIR(info.st_mode):
                                pending.append(entry.path)
                            else:
                                total += info.st_blocks * 512 // info.st_nlink
            except OSError:
                continue
        return total
