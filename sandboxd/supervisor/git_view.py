"""Keeps git from taking a held change for one of the user's, inside the sandbox and outside.

The machine's index marks a held file assume-unchanged once the tool has staged or checked it out,
or `commit -a` there would revert it. Where the sandbox sees the held file, it gets a copy of the
index without that mark, so that git inside notices later edits.
"""

import os
import re
import stat
from collections.abc import Collection, Iterable
from contextlib import suppress

from sandboxd.base.pathnames import ancestors, is_within
from sandboxd.policy import git_index
from sandboxd.supervisor.files import Files, Refused
from sandboxd.supervisor.shadows import MAX_BYTES, Shadows


class GitView:
    def __init__(self, files: Files, shadows: Shadows) -> None:
        self._files, self._shadows = files, shadows
        self.secrets: Collection[str] = ()  # masks, which must not get into git's index
        self.flagged: set[str] = set()  # the files that sandboxd marked, and not the user
        self.unreported: set[str] = set()  # of those, the daemon is yet to hear of
        self._views: dict[str, os.stat_result] = {}  # the copies, by the index that each covers
        self._plain: dict[str, os.stat_result] = {}  # indexes that were found to need none
        self._ignored: tuple[bytes, str] | None = None  # the user's patterns, and our copy of them

    def flag(
        self, lock: str, worktree: str, invisible: Iterable[str], visible: Iterable[str]
    ) -> None:
        """Before `lock` takes the index's place. The paths are those of held changes."""
        self._refuse_secrets(lock, worktree)
        names, seen = _names(invisible, worktree), _names(visible, worktree)
        with suppress(ValueError):
            if (names or seen) and (info := self._files.lstat(lock)):
                content = self._files.read(lock, git_index.MAX_BYTES)
                old, new = self._blobs(lock.removesuffix(".lock"), seen), self._blobs(lock, seen)
                # Any other entry is as the user left it, and their own edit must go on showing.
                names |= {
                    name: path
                    for name, path in seen.items()
                    if path in self.flagged or old.get(name) != new.get(name)
                }
                content, changed = git_index.assume_unchanged(content, names, on=True)
                self._files.replace(lock, info.st_mode, content)
                self._remember({names[name] for name in changed})

    def cover(self, tops: Collection[str]) -> None:
        """Takes the marks off beneath these, for the sandbox. Git outside may undo this."""
        by_worktree: dict[str, list[str]] = {}
        for top in tops:
            if paths := [path for path in self.flagged if is_within(path, top)]:
                by_worktree.setdefault(self._worktree_of(top), []).extend(paths)
        for worktree, paths in by_worktree.items():
            with suppress(OSError, ValueError):
                self._cover(self._index_of(worktree), _names(paths, worktree))

    def uncover(self, index: str) -> None:
        """Before the tool changes it."""
        self._plain.pop(index, None)
        if view := self._views.pop(index, None):
            self._shadows.unbind(index, view)

    def moved(self, old: str, new: str) -> None:
        for index in [index for index in self._views if is_within(index, old)]:
            self._views[new + index[len(old) :]] = self._views.pop(index)
        self._remember({new + path[len(old) :] for path in self.flagged if is_within(path, old)})

    def clear(self) -> None:
        for index in [*self._views, *self._plain]:
            with suppress(OSError):
                self.uncover(index)
        self.flagged.clear()

    def ignore(self, deleted: Iterable[str]) -> None:
        """A deleted file cannot be hidden. Git must not take it for a new one."""
        patterns = b""
        for path in deleted:
            name = re.sub(r"[][*?\\ ]", r"\\\g<0>", path[len(self._worktree_of(path)) :])
            patterns += b"\n%b\n" % os.fsencode(name.replace("\n", "?"))
        if patterns and self._shadows.can_mount and not self._ignored:
            users = self._files.read(self._shadows.git_ignore, MAX_BYTES)
            self._ignored = users, self._shadows.new_location()
            self._files.create(self._ignored[1], 0o644, b"")
            self._shadows.bind(self._ignored[1], self._shadows.git_ignore)
        if self._ignored:
            flags = os.O_WRONLY | os.O_TRUNC | os.O_NONBLOCK
            with open(self._files.open(self._ignored[1], flags), "wb") as file:
                file.write(self._ignored[0] + patterns)

    def _remember(self, paths: set[str]) -> None:
        self.unreported |= paths
        self.flagged |= paths

    def _cover(self, index: str, names: Collection[bytes]) -> None:
        info, known = self._files.lstat(index), self._views.get(index) or self._plain.get(index)
        if not info or (known and _version(known) == _version(info)):
            return
        self.uncover(index)
        content = self._files.read(index, git_index.MAX_BYTES)
        content, changed = git_index.assume_unchanged(content, names, on=False)
        if not changed:
            self._plain[index] = info
            return
        try:
            self._files.create(location := self._shadows.new_location(), info.st_mode, content)
            with self._files.parent(location) as (directory, name):
                # Git compares it with the files' times, to know which entries it can trust.
                times = info.st_atime_ns, info.st_mtime_ns
                os.utime(name, ns=times, dir_fd=directory, follow_symlinks=False)
            self._shadows.bind(location, index)
            self._views[index] = self._files.lstat(index) or info
        finally:
            self._files.remove(location)

    def _worktree_of(self, path: str) -> str:
        return next((one for one in ancestors(path) if self._files.kind(f"{one}/.git")), "")

    def _index_of(self, worktree: str) -> str:
        if self._files.kind(git := f"{worktree}/.git") == stat.S_IFREG:
            named = os.fsdecode(self._files.read(git, MAX_BYTES)).removeprefix("gitdir: ")
            git = os.path.join(worktree, named.rstrip("\r\n"))
        return f"{self._files.resolve(git)[0]}/index"

    def _blobs(self, index: str, names: Collection[bytes]) -> dict[bytes, bytes]:
        with suppress(ValueError, FileNotFoundError):
            content = self._files.read(index, git_index.MAX_BYTES) if names else b""
            is_compressed = content[4:8] == b"\0\0\0\4"
            if is_compressed or any(name + b"\0" in content for name in names):
                return {e.name: e.blob for e in git_index.entries(content) if e.name in names}
        return {}

    def _refuse_secrets(self, lock: str, worktree: str) -> None:
        """`git add` can read a mask that only leaves out credentials, and would commit that."""
        names = _names(self.secrets, worktree)
        if (listed := self._blobs(lock, names)) and (
            added := listed.keys() - self._blobs(lock.removesuffix(".lock"), names)
        ):
            raise Refused(
                names[min(added)],
                "it holds secrets, and git would commit its mask; list it in .gitignore, or name "
                "it under `read`",
            )


def _names(paths: Iterable[str], worktree: str) -> dict[bytes, str]:
    """By their names in the index."""
    inside = (path for path in paths if is_within(path, worktree))
    return {os.fsencode(os.path.relpath(path, worktree)): path for path in inside}


def _version(info: os.stat_result) -> tuple[int, ...]:
    return info.st_dev, info.st_ino, info.st_mtime_ns
