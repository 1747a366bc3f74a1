"""Masks a project's secrets, and what the patterns in `deny_paths` match."""

import hashlib
import os
import stat
from pathlib import Path

from sandboxd.base.errors import RequestError
from sandboxd.base.pathnames import ancestors, is_within
from sandboxd.policy import deny_patterns, secret_files
from sandboxd.sandbox.mounts import guards
from sandboxd.sandbox.mounts.table import MountTable
from sandboxd.sandbox.mounts.user_files import UserFiles, read_text
from sandboxd.sandbox.secrets import contents, notes, tracked, trees
from sandboxd.sandbox.secrets.tree_index import TreeIndex
from sandboxd.sandbox.secrets.trees import Findings

MAX_MASKS = 500  # each takes a mount, and a descriptor while the sandbox is built
PATTERN = "hidden by a pattern in `deny_paths`"
SECRET = "hidden, as it may hold secrets and git does not track it"
REDACTED = "shown read-only and without its credentials"
GIT_CONFIG = "shown without its credentials"


class Hiding:
    def __init__(self, files: UserFiles, state: Path, dry_run: bool) -> None:
        self._files, self._state, self._dry_run = files, state, dry_run
        self._table, self._host_fs, profile = files.table, files.host_fs, files.profile
        self._named = guards.named_paths(profile, self._host_fs)
        self._masks = 0
        self._findings: Findings = {}

    def hide(self) -> Findings:
        """Raises RequestError."""
        profile = self._files.profile
        matches = deny_patterns.matcher(trees.pattern_lines(profile))
        denied = [path for index in trees.of_patterns(profile) for path in self._search(index)]
        for path in self._named if profile.deny_patterns else ():
            if matches(path + "/" * self._host_fs.is_directory(path)):
                denied.append(path)
        for path in self._host_fs.everywhere(sorted(denied)):
            found = self._host_fs.resolve(path)
            # A tool could otherwise hide the system's files from later calls.
            if not self._files.writable.leaves_by_planted_link(found):
                self._mask(found.path, PATTERN, final=True)
        for path in filter(self._host_fs.is_directory, self._named):
            self._host_fs.lstat(f"{path}/.git")  # if it becomes a repository, plan again
        for index in trees.of_secrets(profile, self._files.home, self._state):
            if not self._dry_run:
                notes.keep(notes.place(self._state, "searched", index.root))
            for path in self._search(index):
                self._hide_if_secret(path, index.root)
        return self._findings

    def _search(self, index: TreeIndex) -> list[str]:
        self._findings[index] = index.refresh(self._host_fs.submounts(index.root))
        return sorted(self._findings[index])

    def _hide_if_secret(self, path: str, root: str) -> None:
        found = self._host_fs.resolve(path)
        real, info = found.path, found.info
        if not (info and self._table.shows(real) and is_within(real, root)):
            return
        if stat.S_ISDIR(info.st_mode) and not found.links:  # it could not be listed
            if info.st_uid == os.geteuid() or os.access(real, os.X_OK):
                self._mask(real, "closed by its mode", final=True)
            return
        kind = secret_files.kind_of(os.path.basename(path))
        if not (kind and stat.S_ISREG(info.st_mode)) or real in self._named:
            return
        if kind == "git" and not self._is_gits(path):
            return
        self._host_fs.stamp(real)
        text = read_text(real, secret_files.MAX_BYTES)
        content = None if text is None else os.fsencode(text)
        shown = None if content is None else contents.shown(kind, content)
        if content is not None and (shown == content or self._was_made(content)):
            return
        if kind != "git" and self._is_tracked(real, content):
            return
        is_config = kind == "git" and os.path.basename(real).startswith("config")
        why = SECRET if shown is None else GIT_CONFIG if is_config else REDACTED
        # A mask by way of the link keeps that in place, without which nothing marks the file.
        is_marked = secret_files.kind_of(os.path.basename(real))
        for alias in self._host_fs.everywhere([real if is_marked else path]):
            self._mask(alias, why, content=shown)

    def _is_gits(self, path: str) -> bool:
        """By name too, since a tool can remove HEAD."""
        is_inside = any(one.endswith(".git") for one in ancestors(path))
        return is_inside or bool(self._host_fs.lstat(f"{os.path.dirname(path)}/HEAD"))

    def _is_tracked(self, path: str, content: bytes | None) -> bool:
        note = notes.place(self._state, "tracked", path)
        is_tracked = tracked.is_tracked(path, content, self._files, was_tracked=note.exists())
        if is_tracked and not self._dry_run:
            notes.keep(note)
        elif not self._dry_run:
            note.unlink(missing_ok=True)
        return is_tracked

    def _was_made(self, content: bytes) -> bool:
        note = notes.place(self._state, "made", hashlib.sha256(content).hexdigest())
        return len(content) < secret_files.MAX_BYTES and bool(self._host_fs.lstat(str(note)))

    def _mask(self, path: str, why: str, final: bool = False, content: bytes | None = None) -> None:
        found = self._host_fs.resolve(path)
        self._masks += self._table.shows(found.path)
        if self._masks > MAX_MASKS:
            fix = "" if final else ", or set show_secrets = true"
            raise RequestError(
                f"over {MAX_MASKS} files would have to be hidden, such as {path}; put their "
                f"directories in `deny_paths`{fix}"
            )
        guards.hide(self._table, self._host_fs, found, why, final, content)


def ignore_lines(table: MountTable) -> bytes:
    """For git, where no supervisor keeps it from committing a mask that it can read."""
    lines = ""
    for path in masked(table, REDACTED):
        top = next((one for one in ancestors(path) if os.path.lexists(f"{one}/.git")), "")
        if top and table.access(top) in ("write", "overlay"):
            lines += deny_patterns.escape(path[len(top) :]).replace("\n", "?") + "\n"
    return os.fsencode(lines)


def masked(table: MountTable, *whys: str) -> list[str]:
    return sorted(entry.target for entry in table.entries.values() if entry.why in whys)
