"""Tells which directories have changed (see inotify(7))."""

import ctypes
import os
import select
import struct
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from sandboxd.sandbox.mounts.host_snapshot import file_system_of

OVERFLOW = -1  # in place of a watch: events were lost

_ATTRIB, _NAMES, _IS_DIRECTORY = 0x4, 0x3C0, 0x40000000
_ONLY_DIRECTORY, _DONT_FOLLOW = 0x1000000, 0x2000000
_EVENT = struct.Struct("iIII")
# Other file systems may change with no event.
_LOCAL = b"ext2 ext3 ext4 xfs btrfs tmpfs overlay zfs f2fs bcachefs".split()
_libc = ctypes.CDLL(None)


@cache
def allowance() -> int:
    """How many watches one tree may take. The user's editor needs some too."""
    with suppress(OSError):
        return int(Path("/proc/sys/fs/inotify/max_user_watches").read_text()) // 4
    return 0


class Inotify:
    def __init__(self) -> None:
        self._fd: int = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._is_local: dict[int, bool] = {}

    def close(self) -> None:
        """From now on it watches nothing."""
        fd, self._fd = self._fd, -1
        if fd >= 0:
            os.close(fd)

    def watch(self, directory: str, device: int) -> int | None:
        """None if changes there would go untold."""
        if device not in self._is_local:
            self._is_local[device] = file_system_of(directory) in _LOCAL
        if not self._is_local[device]:
            return None
        mask = _ATTRIB | _NAMES | _ONLY_DIRECTORY | _DONT_FOLLOW
        watch: int = _libc.inotify_add_watch(self._fd, os.fsencode(directory), mask)
        return watch if watch >= 0 else None

    def unwatch(self, watch: int) -> None:
        _libc.inotify_rm_watch(self._fd, watch)

    def has_events(self) -> bool:
        if self._fd < 0:
            return False
        (events := select.poll()).register(self._fd, select.POLLIN)
        return bool(events.poll(0))

    def events(self) -> Iterator[tuple[int, str]]:
        """Each watch, and the name of the file that came or went, or "" for any other change."""
        for _ in range(64):  # more than the queue holds; a busy tool must not keep us here
            if not self.has_events():
                return
            data, start = os.read(self._fd, 1 << 16), 0
            while start < len(data):
                watch, mask, _, size = _EVENT.unpack_from(data, start)
                start += _EVENT.size + size
                name = os.fsdecode(data[start - size : start].rstrip(b"\0"))
                if not (name and mask & _ATTRIB):
                    yield watch, "" if mask & _IS_DIRECTORY else name
