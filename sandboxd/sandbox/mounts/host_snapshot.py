"""Reads the machine's files for a mount plan, and detects when that plan has gone stale."""

import errno
import os
import re
import select
import stat
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import islice
from typing import NamedTuple

from sandboxd.base.pathnames import ancestors, is_within

_MAX_LINKS = 40
_NOT_THERE = (errno.ENOENT, errno.ENOTDIR, errno.EACCES, errno.ENAMETOOLONG)


class Resolved(NamedTuple):
    path: str  # with no link in it
    links: dict[str, str]  # those that were followed, and what each says
    info: os.stat_result | None  # None if nothing is there


class _MachineMounts:
    def __init__(self) -> None:
        self._fd = os.open("/proc/self/mountinfo", os.O_RDONLY)
        self._changes = select.poll()
        self._changes.register(self._fd, select.POLLPRI)
        self._lock = threading.Lock()  # only one poll is told of a change
        self._mounts: list[tuple[str, bytes]] = []
        self.sources: dict[str, tuple[bytes, str]] = {}  # by place: the device, and the path on it
        self.types: dict[str, bytes] = {}

    def current(self) -> list[tuple[str, bytes]]:
        with self._lock:
            if self._changes.poll(0) or not self._mounts:
                with open("/proc/self/mountinfo", "rb") as table:
                    rows = list(map(bytes.split, table))
                self._mounts = [(unescape(row[4]), row[0]) for row in rows]
                self.sources = {unescape(row[4]): (row[2], unescape(row[3])) for row in rows}
                self.types = {unescape(row[4]): row[row.index(b"-") + 1] for row in rows}
            return self._mounts


def unescape(field: bytes) -> str:
    """A path as mountinfo spells it."""
    return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), field))


_machine_mounts = cache(_MachineMounts)


def _on_device(path: str, sources: dict[str, tuple[bytes, str]]) -> tuple[bytes, str] | None:
    for place in (path, *ancestors(path), "/"):
        if place in sources:
            device, root = sources[place]
            return device, os.path.normpath(os.path.join(root, os.path.relpath(path, place)))
    return None


def machine_mounts() -> list[tuple[str, bytes]]:
    """Each mount's place and id. It is the same object for as long as nothing changes."""
    return _machine_mounts().current()


def machine_devices() -> set[bytes]:
    """MAJOR:MINOR of each file system that the daemon has mounted."""
    machine_mounts()
    return {device for device, _ in _machine_mounts().sources.values()}


def file_system_of(path: str) -> bytes:
    """Its type, for a path with no link in it. statfs would give that of a 9p server's disk."""
    machine_mounts()
    types = _machine_mounts().types
    return next((types[place] for place in (path, *ancestors(path), "/") if place in types), b"")


class HostSnapshot:
    """All that a plan learns about the machine goes through one of these."""

    def __init__(self) -> None:
        self._seen: dict[str, os.stat_result | None] = {}
        self._stamped: set[str] = set()
        self._listings: dict[tuple[str, int | None], dict[str, bool]] = {}
        self._trees: set[str] = set()
        self._mounts = machine_mounts()
        self.closed: set[str] = set()  # directories whose mode kept something from being seen

    def lstat(self, path: str) -> os.stat_result | None:
        if path not in self._seen:
            try:
                self._seen[path] = os.lstat(path)
            except OSError as error:
                if error.errno not in _NOT_THERE:
                    raise
                self._seen[path] = None
                if error.errno == errno.EACCES:
                    self.closed.add(os.path.dirname(path))
        return self._seen[path]

    def stamp(self, path: str) -> int | None:
        """Makes any change to the file count. An inode's number alone may come round again."""
        self._stamped.add(path)
        info = self.lstat(path)
        return info.st_ctime_ns if info else None

    def resolve(self, path: str) -> Resolved:
        real, followed = "", 0
        links: dict[str, str] = {}
        pending = path.split("/")[::-1]
        while pending:
            name = pending.pop()
            if name in ("", ".", ".."):
                real = real.rpartition("/")[0] if name == ".." else real
                continue
            here = f"{real}/{name}"
            info = self.lstat(here)
            if info is None or followed > _MAX_LINKS:
                return Resolved(os.path.normpath("/".join([here, *pending[::-1]])), links, None)
            if stat.S_ISLNK(info.st_mode):
                self.stamp(here)
                followed += 1
                links[here] = os.readlink(here)
                pending += links[here].split("/")[::-1]
                real = "" if links[here].startswith("/") else real
            else:
                real = here
        return Resolved(real or "/", links, self.lstat(real or "/"))

    def is_directory(self, path: str) -> bool:
        info = self.resolve(path).info
        return bool(info and stat.S_ISDIR(info.st_mode))

    def listing(self, directory: str, limit: int | None = None) -> dict[str, bool]:
        """The names in a directory, sorted, and whether each is itself a directory."""
        if (directory, limit) not in self._listings:
            self.stamp(directory)
            self._listings[directory, limit] = {}
            try:
                with (
                    suppress(FileNotFoundError, NotADirectoryError),
                    os.scandir(directory) as found,
                ):
                    kinds = sorted(
                        (one.name, one.is_dir(follow_symlinks=False))
                        for one in islice(found, limit)
                    )
                    self._listings[directory, limit] = dict(kinds)
            except PermissionError:
                self.closed.add(directory)
        return self._listings[directory, limit]

    def head(self, path: str) -> str:
        """The start of a regular file's text, or nothing."""
        found = self.resolve(path)
        if found.info and stat.S_ISREG(found.info.st_mode):
            self.stamp(found.path)
            with suppress(OSError), open(os.open(found.path, os.O_NONBLOCK), "rb") as file:
                return os.fsdecode(file.read(4096))
        return ""

    def submounts(self, tree: str) -> list[tuple[str, bytes]]:
        self._trees.add(tree)
        return [mount for mount in self._mounts if is_within(mount[0], tree)]

    def everywhere(self, paths: Iterable[str]) -> Iterator[str]:
        """Each path, and its names under other mounts of the same directories."""
        sources = _machine_mounts().sources
        for path in paths:
            yield path
            real = self.resolve(path).path
            on_device = _on_device(real, sources)
            for place, (device, root) in sources.items():
                if on_device and device == on_device[0] and is_within(on_device[1], root):
                    alias = os.path.normpath(
                        os.path.join(place, os.path.relpath(on_device[1], root))
                    )
                    if alias != real and _on_device(alias, sources) == on_device:
                        yield alias

    def is_current(self) -> bool:
        if (mounts := machine_mounts()) is not self._mounts:
            moved = {place for place, _ in set(mounts) ^ set(self._mounts)}
            if any(is_within(place, tree) for place in moved for tree in self._trees):
                return False
            self._mounts = mounts
        for path, then in self._seen.items():
            if then is None:
                if os.access(path, os.F_OK, follow_symlinks=False):
                    return False
                continue
            try:
                now = os.lstat(path)
            except OSError:
                return False
            if now[:3] != then[:3]:  # mode, inode and device
                return False
            if path in self._stamped and now.st_ctime_ns != then.st_ctime_ns:
                return False
        return True
