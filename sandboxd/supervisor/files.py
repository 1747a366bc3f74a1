"""Reaches files by absolute path beneath one root. The kernel is never left to follow a link."""

import errno
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

from sandboxd.launcher import linux

_RESOLVE = linux.RESOLVE_NO_SYMLINKS | linux.RESOLVE_IN_ROOT
_DIRECTORY = os.O_PATH | os.O_DIRECTORY
_MAX_LINKS, _MAX_COPIED = 40, 256 << 20
ABSENT = (FileNotFoundError, NotADirectoryError)


def error(number: int) -> OSError:
    return OSError(number, os.strerror(number))


@cache
def machine_root() -> int:
    return os.open("/", os.O_PATH)


class Refused(OSError):
    """Fails a syscall, and goes in the call's report."""

    def __init__(self, path: str, why: str, number: int = errno.EPERM) -> None:
        super().__init__(number, why, path)


class Files:
    def __init__(self, root: int, translate: Callable[[str], str] = str) -> None:
        """`translate` does the work of mounts, for a sandbox that has none."""
        self._root, self._translate = root, translate

    def open(self, path: str, flags: int, mode: int = 0) -> int:
        real = self._translate(path) or "/"
        return linux.openat2(self._root, real, flags | os.O_NOFOLLOW, _RESOLVE, mode)

    def open_directory(self, path: str) -> int:
        """Fails with ELOOP if there is a link on the way."""
        return linux.openat2(self._root, self._translate(path) or "/", _DIRECTORY, _RESOLVE)

    def as_the_tool_sees(self, path: str) -> str:
        """Of a path that a syscall or a link under /proc gives."""
        return path

    def link_to(self, path: str) -> str:
        """A path relative to the machine's /proc, along which the kernel does follow links."""
        return f"self/fd/{self._root}{path}"

    def is_on_mount(self, directory: str, mount: str) -> bool:
        resolve = _RESOLVE | linux.RESOLVE_NO_XDEV
        top = self.open_directory(mount)
        try:
            os.close(linux.openat2(top, directory[len(mount) :] or ".", os.O_PATH, resolve))
        except OSError as failure:
            return failure.errno != errno.EXDEV
        finally:
            os.close(top)
        return True

    @contextmanager
    def parent(self, path: str) -> Iterator[tuple[int, str]]:
        """The directory that holds `path`, and its name there."""
        directory, _, name = self._translate(path).rpartition("/")
        fd = linux.openat2(self._root, directory or "/", _DIRECTORY, _RESOLVE)
        try:
            yield fd, name or "."
        finally:
            os.close(fd)

    def lstat(self, path: str) -> os.stat_result | None:
        try:
            with self.parent(path) as (directory, name):
                return os.lstat(name, dir_fd=directory)
        except ABSENT:
            return None

    def kind(self, path: str) -> int:
        """The file type, as in st_mode. 0 if nothing is there."""
        info = self.lstat(path)
        return stat.S_IFMT(info.st_mode) if info else 0

    def readlink(self, path: str) -> str:
        with self.parent(path) as (directory, name):
            return os.readlink(name, dir_fd=directory)

    def listing(self, path: str) -> dict[str, int]:
        """The names in a directory. Each has S_IFDIR, S_IFLNK, or else S_IFREG."""
        fd = self.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            with os.scandir(fd) as entries:
                return {entry.name: _kind(entry) for entry in entries}
        finally:
            os.close(fd)

    def walk(self, path: str) -> Iterator[tuple[str, int]]:
        """All that is beneath a directory, parents first: "/name/name" and its type."""
        pending = [""]
        while pending:
            directory = pending.pop()
            for name, kind in self.listing(path + directory).items():
                yield f"{directory}/{name}", kind
                if kind == stat.S_IFDIR:
                    pending.append(f"{directory}/{name}")

    def read(self, path: str, limit: int) -> bytes:
        """A regular file. Raises EFBIG past the limit."""
        with open(self.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise error(errno.EINVAL)
            content = file.read(limit + 1)
        if len(content) > limit:
            raise error(errno.EFBIG)
        return content

    def create(self, path: str, mode: int, content: bytes) -> None:
        """A new directory, link or file, by the type in `mode`."""
        with self.parent(path) as (directory, name):
            if stat.S_ISDIR(mode):
                os.mkdir(name, stat.S_IMODE(mode) | stat.S_IRWXU, dir_fd=directory)
            elif stat.S_ISLNK(mode):
                os.symlink(content, os.fsencode(name), dir_fd=directory)
            else:
                flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
                with open(os.open(name, flags, 0o600, dir_fd=directory), "wb") as file:
                    file.write(content)
                    os.fchmod(file.fileno(), mode & 0o777)

    def replace(self, path: str, mode: int, content: bytes) -> None:
        """In one step, and with a new inode that no descriptor or hard link leads to."""
        temporary = f"{path}.{os.urandom(6).hex()}.tmp"
        try:
            self.create(temporary, mode, content)
            with self.parent(temporary) as (directory, name):
                os.rename(name, os.path.basename(path), src_dir_fd=directory, dst_dir_fd=directory)
        finally:
            self.remove(temporary)

    def unshare(self, path: str) -> None:
        """Gives a file an inode of its own."""
        if info := self.lstat(path):
            self.replace(path, info.st_mode, self.read(path, _MAX_COPIED))
            with self.parent(path) as (directory, name):
                times = info.st_atime_ns, info.st_mtime_ns
                os.utime(name, ns=times, dir_fd=directory, follow_symlinks=False)

    def remove(self, path: str) -> None:
        """A file, a link or an empty directory, if it is there."""
        if kind := self.kind(path):
            with self.parent(path) as (directory, name):
                (os.rmdir if kind == stat.S_IFDIR else os.unlink)(name, dir_fd=directory)

    def remove_tree(self, path: str) -> None:
        beneath = list(self.walk(path)) if self.kind(path) == stat.S_IFDIR else []
        for name, _ in reversed([("", 0), *beneath]):
            self.remove(path + name)

    def resolve(
        self, path: str, follow: bool = True, locate: Callable[[str], str] = str
    ) -> tuple[str, list[str]]:
        """The path without links or dots, and the links on the way. It may not exist.

        It stops at /proc, whose links mean something else to each process, and leaves the rest of
        the path as it is. `locate` says where a path is really kept.
        """
        real, links = "", list[str]()
        pending = path.split("/")[::-1]
        while pending:
            name = pending.pop()
            here = f"{real}/{name}"
            if here == "/proc":
                return "/".join([here, *filter(None, reversed(pending))]), links
            if name == "..":
                if real and (kind := self.kind(locate(real))) != stat.S_IFDIR:
                    raise error(errno.ENOTDIR if kind else errno.ENOENT)
                real = real.rpartition("/")[0]
            elif name in ("", "."):
                continue
            elif (follow or pending) and self.kind(locate(here)) == stat.S_IFLNK:
                if len(links) == _MAX_LINKS:
                    raise error(errno.ELOOP)
                links.append(here)
                destination = self.readlink(locate(here))
                pending += destination.split("/")[::-1]
                real = "" if destination.startswith("/") else real
            else:
                real = here
        return real or "/", links


def _kind(entry: os.DirEntry[str]) -> int:
    if entry.is_dir(follow_symlinks=False):
        return stat.S_IFDIR
    return stat.S_IFLNK if entry.is_symlink() else stat.S_IFREG
