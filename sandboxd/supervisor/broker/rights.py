"""What the tool may do with each of the machine's paths and processes."""

import errno
import glob
import os
import re
import stat
from collections.abc import Collection, Mapping
from contextlib import suppress

from sandboxd.base.pathnames import ancestors
from sandboxd.supervisor.files import error

_OF_A_PROCESS = re.compile(r"/proc/(\d+)(?:/task/\d+)?(/.*)?", re.DOTALL)
_OF_THE_MACHINE = re.compile(
    r"/proc/(cgroups|cpuinfo|filesystems|loadavg|meminfo|stat|swaps|uptime|version|vmstat"
    r"|sys/(fs|kernel|net/core|vm)/[\w/-]+)"
)


class Rights:
    def __init__(
        self, root: str, access: Mapping[str, str], hidden_files: Collection[tuple[int, int]]
    ) -> None:
        """A relative path in `access` lies in `root`. See sandbox/landlock/view.py."""
        self._root, self._hidden_files = root, set(hidden_files)
        self._access = {os.path.normpath(os.path.join(root, p)): a for p, a in access.items()}
        self._access[f"{root}/proc"] = "read"
        self._by_folded: dict[str, list[str]] = {}
        for path in self._access:
            self._by_folded.setdefault(path.casefold(), []).append(path)

    def of(self, path: str) -> str:
        """`path` has no link in it."""
        for step in (path, *ancestors(path)):
            if access := self._access.get(step):
                return access
            for other in self._by_folded.get(step.casefold(), ()):  # some file systems ignore case
                with suppress(OSError):
                    if os.path.samestat(os.lstat(step), os.lstat(other)):
                        return self._access[other]
        return "hidden"

    def require_write(self, path: str) -> None:
        if (access := self.of(path)) not in ("write", "supervised"):
            raise error(errno.EACCES if access == "hidden" else errno.EROFS)

    def require_change(self, fd: int) -> None:
        """Of a descriptor of our own, which nobody can swap."""
        for path in _paths_of(fd):
            self.require_write(path)
        self._refuse_hidden(os.fstat(fd))

    def require_read(self, fd: int) -> None:
        info = os.fstat(fd)
        is_device = stat.S_ISCHR(info.st_mode) or stat.S_ISBLK(info.st_mode)
        readable = ("device",) if is_device else ("read", "write", "supervised")
        for path in _paths_of(fd):
            if path.startswith("/proc/"):
                self._require_in_proc(path, info.st_mode)
            elif self.of(path) not in readable:
                raise error(errno.EACCES)
        self._refuse_hidden(info)

    def is_own(self, thread: int | str) -> bool:
        """The tracer keeps a link for each of the tool's processes, and calls itself 1."""
        process = process_of(thread)
        return process != 1 and os.path.islink(f"{self._root}/proc/{process}")

    def open_sockets(self) -> set[int]:
        """The inodes of those that the tool's processes hold."""
        found = set()
        for link in glob.iglob(f"{glob.escape(self._root)}/proc/*/fd/*"):
            with suppress(OSError):
                if (name := os.readlink(link)).startswith("socket:["):
                    found.add(int(name[len("socket:[") : -1]))
        return found

    def _require_in_proc(self, path: str, mode: int) -> None:
        if found := _OF_A_PROCESS.fullmatch(path):
            if not self.is_own(found[1]) or (found[2] or "").startswith("/net"):
                raise error(errno.ENOENT)
        elif not _OF_THE_MACHINE.fullmatch(path):
            raise error(errno.ENOENT)
        elif not mode & stat.S_IROTH:  # a root daemon's supervisor could read it
            raise error(errno.EACCES)

    def _refuse_hidden(self, info: os.stat_result) -> None:
        """Also under another name, as after a rename outside."""
        if (info.st_dev, info.st_ino) in self._hidden_files:
            raise error(errno.EACCES)


def process_of(thread: int | str) -> int:
    """The working directory is the machine's /proc."""
    with open(f"{thread}/status", "rb", 0) as file:
        return int(file.read(512).partition(b"\nTgid:")[2].split()[0])


def _paths_of(fd: int) -> set[str]:
    """Both readings of a path that ends as the kernel marks a deleted file's.

    A pipe, a socket or a memfd has none: the tool can only have got it by right.
    """
    path = os.readlink(f"self/fd/{fd}")
    if path.startswith(("pipe:", "socket:", "/memfd:")):
        return set()
    return {path, path.removesuffix(" (deleted)")}
