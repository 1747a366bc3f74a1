"""The data in a change set, and how a file on disk is compared with it."""

import hashlib
import os
import stat
from typing import Literal, NamedTuple

Kind = Literal["file", "directory", "link", "other"]
_KINDS: dict[int, Kind] = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "link"}
RACING = "changed during the call"  # a stamp that no file will ever match


class State(NamedTuple):
    """Identifies a file's version: by a digest if the tool wrote it, or else by a stat stamp."""

    kind: Kind
    mode: int
    digest: str = ""
    stamp: str = ""

    @classmethod
    def stamped(cls, info: os.stat_result) -> "State":
        kind = _KINDS.get(stat.S_IFMT(info.st_mode), "other")
        stamp = f"{info.st_ino}:{info.st_size}:{info.st_mtime_ns}:{info.st_ctime_ns}"
        return cls(kind, info.st_mode & 0o777, stamp="" if kind == "directory" else stamp)

    @classmethod
    def digested(cls, info: os.stat_result, path: str, directory: int | None = None) -> "State":
        state = cls.stamped(info)._replace(stamp="")
        if state.kind == "link":
            target = os.fsencode(os.readlink(path, dir_fd=directory))
            return state._replace(digest=hashlib.sha256(target).hexdigest())
        if state.kind == "file":
            flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
            with open(os.open(path, flags, dir_fd=directory), "rb") as file:
                return state._replace(digest=hashlib.file_digest(file, "sha256").hexdigest())
        return state


class Change(NamedTuple):
    """One path's change. A parent directory is listed too, with `before` equal to `after`."""

    tree: str  # the granted directory
    path: str  # relative to `tree`
    before: State | None
    after: State | None
    content: str = ""  # the new content's path, relative to the store

    @property
    def absolute(self) -> str:
        return os.path.join(self.tree, self.path)

    @property
    def is_existing_directory(self) -> bool:
        """Whether it adds a directory that is there already, which is no conflict."""
        is_new = self.before is None and self.after and self.after.kind == "directory"
        return bool(is_new and os.path.isdir(self.absolute) and not os.path.islink(self.absolute))

    @property
    def action(self) -> Literal["created", "changed", "deleted"] | None:
        if self.before == self.after:
            return None
        return "created" if not self.before else "changed" if self.after else "deleted"


class ChangeSet(NamedTuple):
    call_id: str
    created: float
    tool: str
    client: str
    trees: list[str]  # the nth has its layer in the directory named n
    builds_on: list[str]  # the pending change sets that the call saw
    changes: list[Change]

    def visible(self) -> list[Change]:
        return [change for change in self.changes if change.action]


def matches(expected: State | None, name: str, directory: int | None) -> bool:
    """Whether what is on disk is as expected. With no `directory`, nothing is there."""
    try:
        info = None if directory is None else os.lstat(name, dir_fd=directory)
    except FileNotFoundError:
        info = None
    if info is None or expected is None:
        return info is None and expected is None
    found = State.stamped(info)
    if not expected.digest or found[:2] != expected[:2]:
        return found == expected
    # If its owner cannot read it, only the mode can be compared.
    unreadable = not expected.mode & stat.S_IRUSR
    return unreadable or State.digested(info, name, directory) == expected
