"""Reads and shows the files that the user's settings name, unless the profile forbids it."""

import os
import re
import stat
from collections.abc import Iterable
from contextlib import suppress

from sandboxd.base.pathnames import ancestors, is_within, literal
from sandboxd.policy import advice, deny_patterns
from sandboxd.policy.profile import Profile
from sandboxd.sandbox.mounts import grants
from sandboxd.sandbox.mounts.host_snapshot import HostSnapshot, Resolved
from sandboxd.sandbox.mounts.protected import Protected
from sandboxd.sandbox.mounts.table import MountTable
from sandboxd.sandbox.mounts.writable import Writable
from sandboxd.sandbox.secrets import trees

_MAX_BYTES = 2 << 20
_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")


class UserFiles:
    def __init__(
        self,
        table: MountTable,
        host_fs: HostSnapshot,
        profile: Profile,
        protected: Protected,
        writable: Writable,
    ) -> None:
        self.table, self.host_fs, self.writable = table, host_fs, writable
        self.profile, self.home = profile, protected.home
        self._forbidden = [os.path.realpath(p) for p in (*profile.deny_paths, *protected.hidden)]
        self._matches = deny_patterns.matcher(trees.pattern_lines(profile))

    def find(self, path: str) -> Resolved | None:
        """None if it is missing or denied, or if a tool may have chosen where it leads."""
        found = self.host_fs.resolve(path)
        if not found.info or self.writable.leaves_by_planted_link(found):
            return None
        return None if self.is_denied(found.path) else found

    def is_denied(self, path: str) -> bool:
        if any(is_within(path, one) for one in self._forbidden):
            return True
        return bool(self.profile.deny_patterns) and self._matches(path + "/" * os.path.isdir(path))

    def read(self, path: str) -> str | None:
        found = self.find(path)
        if not (found and found.info and stat.S_ISREG(found.info.st_mode)):
            return None
        self.host_fs.stamp(found.path)
        return read_text(found.path)

    def read_public(self, path: str) -> str | None:
        """For a file that is passed on whole."""
        text = self.read(path)
        return None if text is None or "PRIVATE KEY" in text else text

    def show(self, path: str, why: str) -> bool:
        """Read-only. Returns whether it is there for the tool."""
        if not (found := self.find(path)) or not found.info or self.is_broad(found.path):
            return False
        if stat.S_ISDIR(found.info.st_mode) or stat.S_ISREG(found.info.st_mode):
            grants.show(self.table, found, why, as_owner=not found.info.st_mode & stat.S_IROTH)
        return self.table.shows(found.path)

    def is_broad(self, path: str) -> bool:
        shared = (f"{self.home}/{name}" for name in (".local/share", ".config", ".cache"))
        return any(is_within(one, path) for one in shared) or path.count("/") < 2

    def is_reachable(self, path: str) -> bool:
        """Whether the path, with all its links, leads to the same file inside."""
        found = HostSnapshot().resolve(path)
        links = (link in self.table.links or self.table.shows(link) for link in found.links)
        return all(links) and self.table.shows(found.path)

    def above_project(self) -> Iterable[str]:
        """The directories in which a tool would look for settings, and find nothing inside."""
        for directory in dict.fromkeys([*ancestors(self.profile.project or ""), self.home]):
            info = self.host_fs.lstat(directory)
            may_be_users = is_within(directory, self.home) or not is_within(self.home, directory)
            if info and may_be_users and not info.st_mode & stat.S_ISVTX:
                yield directory


def read_text(path: str, limit: int = _MAX_BYTES) -> str | None:
    with suppress(OSError), open(os.open(path, os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as file:
        return os.fsdecode(file.read(limit) or b"")
    return None


def to_allow(path: str) -> str:
    return f"to allow it, {advice.set_list('read', literal(path))}"


def certificates(text: str) -> str:
    return "".join(f"{one}\n" for one in _CERTIFICATE.findall(text))
