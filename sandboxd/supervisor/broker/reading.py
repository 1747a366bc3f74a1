"""Opens what Landlock cannot judge: /proc, terminals, and every file if a grant hides some."""

import errno
import fcntl
import os
import re
import stat
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress

from sandboxd.launcher import linux
from sandboxd.supervisor.broker.rights import Rights, process_of
from sandboxd.supervisor.files import error
from sandboxd.supervisor.notifications import Syscall

_MAX_WAITING = 64
_LINK = re.compile(r"/proc/+(\d+)(?:/task/\d+)?/+(fd/\d+|cwd|exe)(/.*)?", re.DOTALL)
_TERMINAL = re.compile(r"/dev/pts/(\d+)")


class Answered(Exception):
    """The syscall gets its answer elsewhere."""


class Reading:
    def __init__(self, rights: Rights, closing: Callable[[int], int]) -> None:
        self._rights, self._closing = rights, closing

    def open(self, call: Syscall, path: str, flags: int) -> tuple[int, int] | None:
        """None for a write, unless it is to one of the tool's terminals."""
        writes = flags & (os.O_ACCMODE | os.O_CREAT | os.O_TRUNC)
        if flags & os.O_PATH or (writes and not path.startswith(("/proc/", "/dev/pts/"))):
            return None
        if not writes:
            call.paths = ()  # programs look for many files that they can do without
            path = _controlling_terminal(call.thread) if path == "/dev/tty" else path
        found = self._reach(call, path, flags & (os.O_NOFOLLOW | os.O_DIRECTORY))
        call.check()
        link, mode = f"self/fd/{found}", os.fstat(found).st_mode
        if stat.S_ISCHR(mode) and (terminal := _TERMINAL.fullmatch(os.readlink(link))):
            _require_terminal(call.thread, found, terminal[1])
        elif writes:
            return None
        else:
            self._rights.require_read(found)
        ours = flags & ~(os.O_NOFOLLOW | os.O_CREAT | os.O_EXCL) | os.O_NOCTTY
        if stat.S_ISFIFO(mode) and not flags & os.O_NONBLOCK:
            _open_later(call, os.dup(found), ours)
            raise Answered
        fd = self._closing(os.open(link, ours | os.O_NONBLOCK))
        fcntl.fcntl(fd, fcntl.F_SETFL, flags)
        return fd, flags & os.O_CLOEXEC

    def _reach(self, call: Syscall, path: str, flags: int) -> int:
        """An O_PATH descriptor. The kernel follows ordinary links, and its result is judged."""
        directory = linux.AT_FDCWD
        if path.startswith("/proc/"):
            process = process_of(call.thread)
            path = re.sub(r"^/proc/+(?:self\b|(?=mounts$))/*", f"/proc/{process}/", path)
            path = re.sub(r"^/proc/+thread-self\b", f"/proc/{process}/task/{call.thread}", path)
            if (found := _LINK.fullmatch(path)) and (found[3] or not flags & os.O_NOFOLLOW):
                if not self._rights.is_own(found[1]):
                    raise error(errno.ENOENT)
                directory = self._closing(os.open(f"{found[1]}/{found[2]}", os.O_PATH))
                if not found[3]:
                    return directory
                path = f".{found[3]}"
        resolve = linux.RESOLVE_NO_MAGICLINKS
        return self._closing(linux.openat2(directory, path, os.O_PATH | flags, resolve))


def _controlling_terminal(thread: int) -> str:
    with open(f"{thread}/stat", "rb") as file:
        device = int(file.read().rpartition(b")")[2].split()[4])
    if not device:
        raise error(errno.ENXIO)
    return f"/dev/pts/{os.minor(device)}"


def _about(thread: int | str, fd: int | str) -> dict[str, str]:
    with open(f"{thread}/fdinfo/{fd}") as file:
        return dict(line.partition(":\t")[::2] for line in file.read().splitlines())


def _require_terminal(thread: int, terminal: int, number: str) -> None:
    """The tool must already hold one of its two ends.

    Each descriptor is judged by one reading, since another thread can swap it between two.
    """
    wanted = _about("self", terminal)
    for fd in os.listdir(f"{thread}/fd"):
        with suppress(OSError):
            about = _about(thread, fd)
            is_open = not int(about["flags"], 8) & os.O_PATH
            is_slave = all(about[key] == wanted[key] for key in ("mnt_id", "ino"))
            if is_open and (is_slave or about.get("tty-index") == number):
                return
    raise error(errno.EACCES)


def _open_later(call: Syscall, fifo: int, flags: int) -> None:
    """Once a writer comes."""

    def wait() -> None:
        with ExitStack() as stack:
            stack.callback(os.close, fifo)
            try:
                stack.callback(os.close, fd := os.open(f"self/fd/{fifo}", flags))
                call.reply_with(fd, flags & os.O_CLOEXEC)
            except OSError as failure:
                call.reply(failure.errno or errno.EIO)

    if threading.active_count() > _MAX_WAITING:
        os.close(fifo)
        raise error(errno.EAGAIN)
    threading.Thread(target=wait, daemon=True).start()
