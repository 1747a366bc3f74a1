"""Tracks which trees were ever writable, to detect symlinks that a tool could have planted."""

import hashlib
import os
import time
from pathlib import Path

from sandboxd.base.pathnames import ancestors, is_within
from sandboxd.policy.profile import Profile
from sandboxd.policy.sensitive_paths import private_entry
from sandboxd.sandbox.mounts.host_snapshot import HostSnapshot, Resolved
from sandboxd.sandbox.mounts.protected import Protected

_CLOCK_REALTIME_COARSE = 5  # the clock that stamps files
_SECOND = 10**9


class Writable:
    def __init__(self, profile: Profile, protected: Protected, host_fs: HostSnapshot) -> None:
        project = [profile.project] if profile.project else []
        self._now = {os.path.realpath(p) for p in (*profile.write, *project, *protected.writable)}
        self._profile, self._protected, self._host_fs = profile, protected, host_fs

    def record(self) -> None:
        """Notes when each of the profile's trees first became writable. Call before a tool runs."""
        for path in (*self._profile.write, *self._profile.overlay):
            note = self._note(self._host_fs.resolve(path).path)
            if not note.is_symlink():
                note.parent.mkdir(0o700, parents=True, exist_ok=True)
                # A link is made with its content in one step, and needs no free block.
                note.symlink_to(str(time.clock_gettime_ns(_CLOCK_REALTIME_COARSE)))
            self._host_fs.lstat(str(note))  # if it is deleted, the next call plans again

    def trees(self, path: str) -> list[str]:
        """The trees through which a tool could have put `path` where it is."""
        return [
            tree
            for tree in (path, *ancestors(path), "/")
            if tree in self._now or self._changed_since_granted(path, tree)
        ]

    def may_have_written(self, path: str) -> bool:
        """Whether a file has changed or moved since a tool could first do that."""
        home = self._protected.home
        is_private = private_entry(path, home)  # so hidden under a grant of the home
        return any(
            not (is_private and is_within(home, tree))
            and (since := self._since(tree)) is not None
            and (self._ctime(path) >= since or self._changed_since_granted(path, tree))
            for tree in (path, *ancestors(path), "/")
        )

    def has_planted_link(self, found: Resolved) -> bool:
        return any(map(self.trees, found.links))

    def leaves_by_planted_link(self, found: Resolved) -> bool:
        trees = (tree for link in found.links for tree in self.trees(link))
        return any(not is_within(found.path, tree) for tree in trees)

    def _changed_since_granted(self, path: str, tree: str) -> bool:
        """Making or moving a name sets its ctime and its directory's, and no tool can undo that."""
        if (since := self._since(tree)) is None:
            return False
        home = self._protected.home
        names = [name for name in (path, *ancestors(path)) if is_within(name, tree)][:-1]
        if is_within(home, tree) and private_entry(path, home):
            names = names[:1]  # the directories on the way were hidden, so none was moved
        return any(min(self._ctime(n), self._ctime(os.path.dirname(n))) >= since for n in names)

    def _since(self, tree: str) -> int | None:
        try:
            return int(os.readlink(self._note(tree)))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def _ctime(self, path: str) -> int:
        info = self._host_fs.lstat(path)
        ctime = info.st_ctime_ns if info else time.time_ns()
        return ctime if ctime % _SECOND else ctime + 2 * _SECOND  # some file systems round down

    def _note(self, tree: str) -> Path:
        name = hashlib.sha256(os.fsencode(tree)).hexdigest()[:32]
        return self._protected.state / "write-grants" / name
