"""What the tool may do with each of the machine's paths and processes."""

import errno
import os
import re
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
        if path := _path_of(fd):
            self.require_write(path)
        self._refuse_hidden(fd)

    def require_read(self, fd: int) -> None:
        path = _path_of(fd)
        if path.startswith("/proc/"):
            found = _OF_A_PROCESS.fullmatch(path)
            is_own = found and self.is_own(found[1]) and not (found[2] or "").startswith("/net")
            if not (is_own or _OF_THE_MACHINE.fullmatch(path)):
                raise error(errno.ENOENT)
        elif path and self.of(path) in ("hidden", "socket"):
            raise error(errno.EACCES)
        self._refuse_hidden(fd)

    def is_own(self, thread: int | str) -> bool:
        """The tracer keeps a link for each of the tool's processes, and calls itself 1."""
        process = process_of(thread)
        return process != 1 and os.path.islink(f"{self._root}/proc/{process}")

    def _refuse_hidden(self, fd: int) -> None:
        """Also under another name, as after a rename outside."""
        if self._hidden_files:
            info = os.fstat(fd)
            if (info.st_dev, info.st_ino) in self._hidden_files:
                raise error(errno.EACCES)


def process_of(thread: int | str) -> int:
    """The working directory is the machine's /proc."""
    with open(f"{thread}/status", "rb", 0) as file:
        return int(file.read(512).partition(b"\nTgid:")[2].split()[0])


def _path_of(fd: int) -> str:
    """Empty for a pipe, a socket or a memfd, which the tool can only have got by right."""
    path = os.readlink(f"self/fd/{fd}")
    return "" if path.startswith(("pipe:", "socket:", "/memfd:")) else path
