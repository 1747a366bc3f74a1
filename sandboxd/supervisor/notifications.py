"""The seccomp listener, and the thread that waits in a syscall. See seccomp_unotify(2)."""

import ctypes
import errno
import os
import struct
import time
from contextlib import suppress
from fcntl import ioctl

from sandboxd.launcher import linux
from sandboxd.supervisor import shortcut
from sandboxd.supervisor.files import error

NOTICE, RESPONSE = struct.Struct("=QIIiIQ6Q"), struct.Struct("=QqiI")
RECEIVE, SEND, CONTINUE = 0xC0502100, 0xC0182101, 1
SET_FLAGS, SYNC_WAKE_UP = 0x40082104, 1
ID_VALID = 0x40082102
_AT_FDCWD = linux.AT_FDCWD & 0xFFFFFFFF
_PATH_MAX, _MAX_BYTES = 4096, 65536
_UMASK_SECONDS = 0.02, 0.5  # how long one is kept: at first, and at most

_EMPTY_NOTICE = bytes(NOTICE.size)
_buffer = ctypes.create_string_buffer(_MAX_BYTES)
_memory = memoryview(_buffer).cast("B")
_local = struct.pack("PN", ctypes.addressof(_buffer), _MAX_BYTES)
_range = struct.Struct("PN").pack
_umasks: dict[int, tuple[int, float]] = {}
_umasks_since = 0.0


def forget_umasks() -> None:
    global _umasks_since
    _umasks.clear()
    _umasks_since = time.monotonic()


class Syscall:
    """Paths under /proc are relative, as the machine's /proc is the working directory."""

    __slots__ = ("_listener", "arguments", "cookie", "notice", "number", "paths", "thread")

    def __init__(self, listener: int, notice: bytes | None = None) -> None:
        """Receives one. Raises FileNotFoundError if the thread was interrupted meanwhile."""
        self._listener = listener
        self.notice = notice or ioctl(listener, RECEIVE, _EMPTY_NOTICE)
        fields = NOTICE.unpack(self.notice)
        self.cookie, self.thread, self.number = fields[0], fields[1], fields[3]
        self.arguments: tuple[int, ...] = fields[6:]
        self.paths: tuple[str, ...] = ()  # those that were read

    def read(self, address: int, size: int) -> bytes:
        """It stops short at a page that is not mapped."""
        if size > _MAX_BYTES:
            raise error(errno.E2BIG)
        wanted = size
        size = linux.process_vm_readv(self.thread, _local, 1, _range(address, size), 1, 0)
        if size < 0 and (code := ctypes.get_errno()) in (errno.EPERM, errno.ENOSYS):
            return self._read_by_file(address, wanted)  # old container engines allow only that
        if size < 0:
            raise error(code)
        return _memory[:size].tobytes()

    def _read_by_file(self, address: int, size: int) -> bytes:
        with open(f"{self.thread}/mem", "rb", 0) as memory:
            return os.pread(memory.fileno(), size, address)

    def text(self, address: int) -> str:
        for size in (256, _PATH_MAX):
            found, end, _ = self.read(address, size).partition(b"\0")
            if end:
                return found.decode("utf-8", "surrogateescape")
        raise error(errno.ENAMETOOLONG)

    def descriptor(self, fd: int) -> str:
        """The link under /proc for a descriptor, or for AT_FDCWD."""
        fd &= 0xFFFFFFFF
        return f"{self.thread}/cwd" if fd == _AT_FDCWD else f"{self.thread}/fd/{fd}"

    def open_descriptor(self, fd: int, *, is_by_path: bool) -> str:
        """The same, or EBADF. Only a syscall that takes a path accepts AT_FDCWD or O_PATH."""
        link = self.descriptor(fd)
        with suppress(FileNotFoundError):
            # The link's own mode says how the file was opened.
            if os.lstat(link).st_mode & 0o600 and not link.endswith("cwd"):
                return link
            if is_by_path:
                return link
        raise error(errno.EBADF)

    def path(self, directory: int, address: int) -> str:
        """Absolute, but otherwise as the tool spelt it."""
        name = self.text(address)
        if name.startswith("/"):
            self.paths += (name,)
            return name
        if not name:
            raise error(errno.ENOENT)
        try:
            base = os.readlink(self.descriptor(directory))
        except FileNotFoundError:
            raise error(errno.EBADF) from None
        if not base.startswith("/"):
            raise error(errno.ENOTDIR)
        self.paths += (path := f"{base}/{name.removeprefix('./')}",)
        return path

    def umask(self) -> int:
        """Reading it is slow. Another thread's change is seen a moment late, as if it raced."""
        mask, expires = _umasks.get(self.thread, (0, 0))
        if (now := time.monotonic()) > expires:
            fd = os.open(f"{self.thread}/status", os.O_RDONLY)
            try:
                mask = int(os.read(fd, 256).partition(b"\nUmask:")[2][:5] or b"22", 8)
            finally:
                os.close(fd)
            if len(_umasks) > 1024:
                _umasks.clear()
            # A change that was let continue has surely happened once it is long ago.
            shortest, longest = _UMASK_SECONDS
            _umasks[self.thread] = mask, now + min(max(now - _umasks_since, shortest), longest)
        return mask

    def umask_expires(self) -> float:
        return _umasks[self.thread][1]

    def check(self) -> None:
        """Raises unless the thread still waits, so that what was read was not another's."""
        ioctl(self._listener, ID_VALID, self.notice[:8])

    def reply(self, error_number: int = 0, flags: int = 0) -> None:
        with suppress(FileNotFoundError):  # it was killed
            ioctl(self._listener, SEND, RESPONSE.pack(self.cookie, 0, -error_number, flags))

    def reply_with(self, fd: int, flags: int) -> None:
        shortcut.reply_with(self._listener, self.cookie, fd, flags)
