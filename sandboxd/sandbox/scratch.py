"""A sandbox's /scratch, reached by descriptor. The tool chose what is in it, so follow no link."""

import ctypes
import fcntl
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, islice

from sandboxd.base.errors import RequestError
from sandboxd.base.text import printable
from sandboxd.launcher import linux
from sandboxd.supervisor.files import Files

MAX_FILES, MAX_DEPTH = 256, 16
_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_CACHES = (".cache", ".npm", "__pycache__", "node-compile-cache")
_TIOCSPTLCK, _TIOCGPTPEER = 0x40045431, 0x5441
_libc = ctypes.CDLL(None)


class Scratch:
    is_capped = True  # by the kernel

    def __init__(self, fd: int, owner: tuple[int, int]) -> None:
        self._fd, self._owner = fd, owner
        self._free_at_first = os.fstatvfs(fd).f_bfree

    @property
    def owner(self) -> tuple[int, int]:
        """The tool's user and group, on the machine."""
        return self._owner

    @property
    def device(self) -> int:
        return os.fstat(self._fd).st_dev

    def open_root(self) -> int:
        """The sandbox's `/`, which lasts until the sandbox is destroyed."""
        return os.open("..", os.O_PATH, dir_fd=self._fd)

    @contextmanager
    def files(self) -> Iterator[Files]:
        """The sandbox's, by their paths inside."""
        root = self.open_root()
        try:
            yield Files(root)
        finally:
            os.close(root)

    def look_at(self, path: str) -> tuple[int, bool]:
        """The mode of what the sandbox has there, and whether its mount is writable."""
        with ExitStack() as opened:
            opened.callback(os.close, root := self.open_root())
            fd = linux.openat2(root, path, os.O_PATH, linux.RESOLVE_IN_ROOT)
            opened.callback(os.close, fd)
            return os.fstat(fd).st_mode, not os.fstatvfs(fd).f_flag & os.ST_RDONLY

    def open_terminal(self) -> tuple[int, int]:
        """A master and its slave, from the sandbox's devpts. No tool can change that path."""
        flags = os.O_RDWR | os.O_NOCTTY | os.O_CLOEXEC
        with self.as_tool(), ExitStack() as unless_opened:
            master = os.open("../dev/pts/ptmx", flags, dir_fd=self._fd)
            unless_opened.callback(os.close, master)
            fcntl.ioctl(master, _TIOCSPTLCK, bytes(4))
            slave = fcntl.ioctl(master, _TIOCGPTPEER, flags)
            unless_opened.pop_all()
        return master, slave

    def used_bytes(self) -> int:
        space = os.fstatvfs(self._fd)
        return max(0, self._free_at_first - space.f_bfree) * space.f_frsize

    def is_full(self) -> bool:
        space = os.fstatvfs(self._fd)
        return not (space.f_bfree and space.f_ffree)

    def put(self, path: str, content: bytes) -> None:
        *parents, name = parts = path.split("/")
        if len(parts) > MAX_DEPTH or "\0" in path or {"", ".", ".."} & set(parts):
            raise RequestError(f"{printable(path)!r} is not a plain relative path, like data/a.csv")
        try:
            with self.as_tool(), ExitStack() as opened:
                directory = self._fd
                for parent in parents:
                    with suppress(FileExistsError):
                        os.mkdir(parent, 0o755, dir_fd=directory)
                    directory = os.open(parent, _DIRECTORY, dir_fd=directory)
                    opened.callback(os.close, directory)
                flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
                with open(os.open(name, flags, 0o644, dir_fd=directory), "wb") as file:
                    file.write(content)
        except OSError as error:
            advice = "; raise limits.scratch in the profile" if self.is_full() else ""
            raise RequestError(
                f"cannot write {printable(path)} in /scratch: {error.strerror}{advice}"
            ) from None

    def outputs(self, max_bytes: int) -> tuple[list[tuple[str, bytes]], list[str]]:
        """The regular files in /scratch/out that fit, and the names of those that don't."""
        files: list[tuple[str, bytes]] = []
        left_out = []
        with self.as_tool():
            for directory, name, path in islice(_walk(self._fd, "out", ""), 4 * MAX_FILES):
                with suppress(OSError):
                    info = os.stat(name, dir_fd=directory, follow_symlinks=False)
                    if not stat.S_ISREG(info.st_mode):
                        continue
                    if info.st_size > max_bytes or len(files) == MAX_FILES:
                        left_out.append(path)
                        continue
                    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
                    with open(os.open(name, flags, dir_fd=directory), "rb") as file:
                        files.append((path, file.read(info.st_size)))
                    max_bytes -= info.st_size
        return files, left_out

    def changed(self, since_ns: int, *, tmp: bool, more: Sequence[str] = ()) -> list[str]:
        """The regular files, caches aside, that were written since then. /tmp is optional."""
        if not (more or self.used_bytes()):
            return []
        dirs = {"/scratch": ".", **({"/tmp": "../tmp"} if tmp else {})}
        dirs |= {path: self._from_scratch(path) for path in more}
        with self.as_tool():
            found = (_files(self._fd, name, path) for path, name in dirs.items())
            seen = islice(chain.from_iterable(found), 4 * MAX_FILES)
            return [path for path, changed in seen if changed >= since_ns]

    def _from_scratch(self, path: str) -> str:
        """How to reach a path of the sandbox's from /scratch."""
        return f"..{path}"

    @contextmanager
    def as_tool(self) -> Iterator[None]:
        """A root daemon takes the tool's rights, in this thread alone."""
        if os.geteuid() or not self._owner[0]:
            yield
            return
        _libc.setfsuid(self._owner[0])
        _libc.setfsgid(self._owner[1])
        try:
            yield
        finally:
            _libc.setfsuid(0)
            _libc.setfsgid(os.getegid())


def _walk(parent: int, name: str, prefix: str) -> Iterator[tuple[int, str, str]]:
    """Every name beneath a directory: the descriptor that holds it, the name, and its path."""
    try:
        directory = os.open(name, _DIRECTORY, dir_fd=parent)
    except OSError:
        return
    try:
        with os.scandir(directory) as entries:
            names = sorted(entry.name for entry in islice(entries, 4 * MAX_FILES))
        for inner in names:
            yield directory, inner, prefix + inner
            if prefix.count("/") < MAX_DEPTH:
                yield from _walk(directory, inner, f"{prefix}{inner}/")
    finally:
        os.close(directory)


def _files(parent: int, name: str, path: str) -> Iterator[tuple[str, int]]:
    """Each name on one file system, with when it changed if it is a regular file, or else 0."""
    with suppress(OSError), ExitStack() as opened:
        directory = os.open(name, _DIRECTORY, dir_fd=parent)
        opened.callback(os.close, directory)
        device = os.fstat(directory).st_dev
        for entry in opened.enter_context(os.scandir(directory)):
            info, inner = entry.stat(follow_symlinks=False), f"{path}/{entry.name}"
            if info.st_dev != device or entry.name in _CACHES:  # a grant may be mounted in /tmp
                continue
            yield inner, info.st_ctime_ns if stat.S_ISREG(info.st_mode) else 0
            if stat.S_ISDIR(info.st_mode) and inner.count("/") < MAX_DEPTH:
                yield from _files(directory, entry.name, inner)
