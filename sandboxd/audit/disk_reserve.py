"""Disk space set aside, to be given back when the disk is full."""

import os
from contextlib import suppress
from pathlib import Path

from sandboxd.base.errors import HostError


class DiskReserve:
    def __init__(self, path: Path, size: int) -> None:
        self._path = path
        self._size = size
        self.held = False

    def hold(self) -> None:
        if self.held:
            return
        try:
            descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            try:
                os.posix_fallocate(descriptor, 0, self._size)
            finally:
                os.close(descriptor)
        except OSError as error:
            self.release()
            raise HostError(
                f"cannot set aside {self._size >> 20} MiB in {self._path.parent}: "
                f"{error.strerror}; if the disk is full, free some space and try again"
            ) from error
        self.held = True

    def release(self) -> None:
        self.held = False
        with suppress(OSError):
            self._path.unlink()
