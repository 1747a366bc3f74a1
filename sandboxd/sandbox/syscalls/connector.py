"""Connects a tool's sockets for it, where Landlock cannot keep it from those in a read-only grant.

Another thread can change an address once it was looked at. So the daemon takes a copy of the
socket, and connects that to its own copy of the address.
"""

import asyncio
import ctypes
import errno
import os
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from sandboxd.launcher import linux
from sandboxd.sandbox.mounts.table import MountTable
from sandboxd.sandbox.scratch import Scratch
from sandboxd.sandbox.syscalls.file_syscalls import absolute, peek
from sandboxd.sandbox.syscalls.seccomp import Attempt, numbers

MAX_WAITING = 64
_UNIX = socket.AF_UNIX.to_bytes(2, sys.byteorder)
_libc = ctypes.CDLL(None, use_errno=True)


@contextmanager
def _as_user(uid: int, gid: int) -> Iterator[None]:
    """Or the server would see a root daemon's ids. For a thread that ends soon after.

    By syscall, since the C library would change every thread.
    """
    if os.geteuid() or not uid:
        yield
        return
    number = {name: n for n, name in numbers(("setgroups", "setresgid", "setresuid")).items()}
    _libc.syscall(number["setgroups"], 0, None)  # the root of a user namespace may not
    for name, effective in (("setresgid", gid), ("setresuid", uid)):
        if _libc.syscall(number[name], -1, effective, -1):
            raise OSError(ctypes.get_errno(), name)
    try:
        yield
    finally:
        _libc.syscall(number["setresuid"], -1, 0, -1)


class Connector:
    def __init__(self, table: MountTable, scratch: Scratch) -> None:
        self._table, self._scratch = table, scratch
        self._room = threading.Semaphore(MAX_WAITING)

    def connect(
        self, attempt: Attempt, is_waiting: Callable[[], bool], done: Callable[[int], None]
    ) -> None:
        """`done` gets the errno, or 0. The socket may block, so a thread waits for it."""
        loop = asyncio.get_running_loop()

        def wait(opened: ExitStack, fd: int, address: bytes) -> None:
            try:
                with opened, _as_user(*self._scratch.owner):
                    code = ctypes.get_errno() if _libc.connect(fd, address, len(address)) else 0
            except OSError as error:
                code = error.errno or errno.EIO
            with suppress(RuntimeError):  # the daemon has stopped
                loop.call_soon_threadsafe(done, code)

        try:
            with ExitStack() as opened:
                fd, address = self._copy(attempt, opened)
                if not (is_waiting() and self._room.acquire(blocking=False)):
                    raise OSError(errno.EAGAIN, "too many connections are being made")
                opened.callback(self._room.release)
                arguments = opened.pop_all(), fd, address
                threading.Thread(target=wait, args=arguments, daemon=True).start()
        except OSError as error:
            done(error.errno or errno.EIO)

    def _copy(self, attempt: Attempt, opened: ExitStack) -> tuple[int, bytes]:
        number, pointer, size, *_ = attempt.arguments
        with open(f"/proc/{attempt.pid}/status", "rb") as status:
            process = int(status.read().partition(b"\nTgid:")[2].split()[0])
        opened.callback(os.close, pidfd := linux.syscall("pidfd_open", process, 0))
        opened.callback(os.close, fd := linux.syscall("pidfd_getfd", pidfd, number & 0x7FFFFFFF, 0))
        address = peek(attempt.pid, pointer)[: min(size & 0xFFFFFFFF, 128)]
        if not (address.startswith(_UNIX) and (name := address[2:].partition(b"\0")[0])):
            return fd, address
        path = absolute(attempt.pid, None, os.fsdecode(name))
        opened.callback(os.close, root := self._scratch.open_root())
        with self._scratch.as_tool():
            found = linux.openat2(root, path, os.O_PATH, linux.RESOLVE_IN_ROOT)
            opened.callback(os.close, found)
        link = f"/proc/self/fd/{found}"
        entry = self._table.entries.get(os.readlink(link))
        is_named = entry and entry.source and os.path.samestat(entry.info, os.fstat(found))
        if os.fstatvfs(found).f_flag & os.ST_RDONLY and not is_named:
            raise OSError(errno.EACCES, "it is not granted by name")
        return fd, _UNIX + link.encode()
