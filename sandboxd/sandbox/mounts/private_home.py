"""Directories that have the user's paths inside, and are sandboxd's own outside.

Tools write here unguarded, also while a plan is made. So the daemon follows no link in them, and
nothing on the machine may run what they hold.
"""

import json
import os
import secrets
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from sandboxd.base.errors import HostError
from sandboxd.base.pathnames import ancestors
from sandboxd.sandbox.mounts.host_snapshot import HostSnapshot
from sandboxd.sandbox.mounts.table import Entry, MountTable
from sandboxd.sandbox.mounts.user_files import read_text

WHY = "private to the sandbox"
_DIRECTORY = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW
# A mount point outlasts its mount, and must not then pass for the user's file or take writes.
# It cannot be removed, as another sandbox may be using it. So a file's is a dangling link.
_UNUSED_DIRECTORY, _NOWHERE = 0o500, "/proc/0/not-granted"

_Name = tuple[str, str]  # where a tree is kept, and a path within it


@dataclass
class PrivateTrees:
    """They are not in the mount table, which says what a tool sees of the machine's files."""

    # By their paths inside: where each is kept, or None for one that ends with the sandbox.
    sources: dict[str, str | None] = field(default_factory=dict)
    entries: list[Entry] = field(default_factory=list)  # of those that are kept
    stamps: list[int | None] = field(default_factory=list)  # change if a mount may have come off

    def kept_at(self, path: str, table: MountTable) -> _Name | None:
        """The kept tree that `path` lies directly in, and its name there."""
        for parent in ancestors(path):
            if parent in self.sources:
                source = self.sources[parent]
                return (source, path[len(parent) + 1 :]) if source else None
            if parent in table.entries:
                break
        return None

    def prepare(
        self,
        table: MountTable,
        host_fs: HostSnapshot,
        copies: Mapping[str, bytes],
        in_use: set[str],
        record: Path,
    ) -> None:
        """Makes the mount points, links and `copies`. Mount points `in_use` hold files."""
        try:
            for target, source in sorted(self.sources.items()):
                if source:
                    Path(source).mkdir(0o700, parents=True, exist_ok=True)
                    with _directory(source, ""):
                        info = host_fs.lstat(source) or os.stat(source)
                    self.entries.append(Entry(target, "write", WHY, info, source, as_owner=True))
            now, covered = (
                {self.kept_at(p, table) for p in some} for some in (copies, table.entries)
            )
            _forget_old_copies(record, now, covered)
            wanted = self._make_names(table, copies, in_use)
        except OSError as error:
            cause = f"cannot prepare the private home: {error}"
            raise HostError(f"{cause}; try again, or delete {record.parent}") from None
        for path, (source, name) in wanted.items():
            # The way there needs no watching: if it changes, the name leads to another file.
            if path in in_use or path in self.sources:
                point = host_fs.lstat(f"{source}/{name}")
                self.stamps.append(point.st_ino if point else None)
            elif (stamp := host_fs.stamp(f"{source}/{name}")) and path not in copies:
                self.stamps.append(stamp)

    def _make_names(
        self, table: MountTable, copies: Mapping[str, bytes], in_use: set[str]
    ) -> dict[str, _Name]:
        names = {*table.entries, *table.links, *self.sources, *copies}
        wanted = {path: at for path in sorted(names) if (at := self.kept_at(path, table))}
        parents = {parent for path in names for parent in ancestors(path)}
        for path, (source, name) in wanted.items():
            entry, (directory, last) = table.entries.get(path), os.path.split(name)
            with _directory(source, directory) as parent:
                if path in in_use or path in self.sources:
                    os.close(_enter(parent, last))
                elif entry and entry.is_directory:
                    _make_directory(parent, last)
                elif entry:
                    if _kind(parent, last) != stat.S_IFREG:
                        _link(parent, last, _NOWHERE)
                elif path in copies:
                    _write(parent, last, copies[path])
                elif path not in parents:
                    _link(parent, last, table.links[path])
        return wanted


def move_in(old_tree: str, old_name: str, source: str, name: str, inside: str) -> None:
    """Moves a directory into a private tree, once, and leaves a link to its path `inside`."""
    with suppress(OSError), _directory(old_tree, "") as old:
        if _kind(old, old_name) == stat.S_IFDIR:
            with _directory(source, os.path.dirname(name)) as new:
                os.rename(old_name, os.path.basename(name), src_dir_fd=old, dst_dir_fd=new)
            os.symlink(inside, old_name, dir_fd=old)


@contextmanager
def _directory(source: str, name: str) -> Iterator[int]:
    fd = _opened_up(os.open(source, _DIRECTORY))
    try:
        for part in filter(None, name.split("/")):
            outer, fd = fd, _enter(fd, part)
            os.close(outer)
        yield fd
    finally:
        os.close(fd)


def _enter(parent: int, name: str) -> int:
    _make_directory(parent, name)
    return _opened_up(os.open(name, _DIRECTORY, dir_fd=parent))


def _opened_up(fd: int) -> int:
    if os.fstat(fd).st_mode & stat.S_IRWXU != stat.S_IRWXU:
        os.chmod(f"/proc/self/fd/{fd}", stat.S_IRWXU)
    return fd


def _kind(parent: int, name: str) -> int | None:
    try:
        return stat.S_IFMT(os.lstat(name, dir_fd=parent).st_mode)
    except FileNotFoundError:
        return None


def _clear(parent: int, name: str) -> None:
    if _kind(parent, name) != stat.S_IFDIR:
        with suppress(FileNotFoundError):
            os.unlink(name, dir_fd=parent)
        return
    try:
        os.rmdir(name, dir_fd=parent)
    except OSError:
        os.rename(
            name, f"{name[:200]}.{secrets.token_hex(4)}", src_dir_fd=parent, dst_dir_fd=parent
        )


def _make_directory(parent: int, name: str) -> None:
    if _kind(parent, name) != stat.S_IFDIR:
        _clear(parent, name)
        os.mkdir(name, _UNUSED_DIRECTORY, dir_fd=parent)


def _write(parent: int, name: str, content: bytes) -> None:
    kind = _kind(parent, name)
    if kind == stat.S_IFREG and read_text(f"/proc/self/fd/{parent}/{name}") == os.fsdecode(content):
        return
    draft = f".{secrets.token_hex(8)}"
    with open(
        os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=parent), "wb"
    ) as f:
        f.write(content)
    if kind == stat.S_IFDIR:
        _clear(parent, name)
    os.rename(draft, name, src_dir_fd=parent, dst_dir_fd=parent)


def _link(parent: int, name: str, destination: str) -> None:
    if _kind(parent, name) != stat.S_IFLNK or os.readlink(name, dir_fd=parent) != destination:
        _clear(parent, name)
        os.symlink(destination, name, dir_fd=parent)


def _forget_old_copies(record: Path, copies: set[_Name | None], covered: set[_Name | None]) -> None:
    """A setting that the user has deleted must not live on in its copy."""
    before = []
    with suppress(FileNotFoundError, ValueError):
        before = [(source, name) for source, name in json.loads(record.read_text())]
    # One that a grant now covers stays, since a running sandbox may be using it.
    now = sorted(filter(None, copies | (covered & set(before))))
    for source, name in set(before) - set(now):
        with suppress(OSError), _directory(source, os.path.dirname(name)) as parent:
            os.unlink(os.path.basename(name), dir_fd=parent)
    if before != now:
        record.write_text(json.dumps(now))
