"""The guards for a path that a call names.

A profile that names a guarded file lifts its guard. A model that names one must not.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from sandboxd.base.pathnames import ancestors, is_within
from sandboxd.policy import auto_run, deny_patterns, secret_files
from sandboxd.policy.profile import Profile
from sandboxd.policy.sensitive_paths import credential_store
from sandboxd.sandbox.mounts.grants import RESERVED
from sandboxd.sandbox.mounts.protected import Protected
from sandboxd.supervisor.files import Files
from sandboxd.supervisor.guard import Guard
from sandboxd.supervisor.references import References

_DATABASES = (".db", ".db3", ".sqlite", ".sqlite3", ".duckdb", ".ddb")


def is_database(path: str) -> bool:
    """Such a file needs its directory, where its journal goes."""
    return path.lower().endswith(_DATABASES)


class NamedGuards:
    """Every path has its links resolved. Its methods read the disk, so call them in a thread."""

    def __init__(self, profile: Profile, protected: Protected, project: str | None) -> None:
        self._profile, self._protected, self._project = profile, protected, project
        self.files = Files(-1)

    @contextmanager
    def opened(self) -> Iterator["NamedGuards"]:
        root = os.open("/", os.O_PATH)
        try:
            self.files = Files(root)
            self._references = References(self.files, self._protected.home)
            self._references.inspect_home()
            yield self
        finally:
            os.close(root)

    def hidden(self, path: str) -> str | None:
        """Why it stays out of the sandbox, if it does."""
        protected, profile = self._protected, self._profile
        if path != protected.home and is_within(protected.home, path):
            return "it holds the whole home directory"
        if credential_store(path, protected.home):
            return "it is a place for credentials"
        closed = (*RESERVED, "/sys", *protected.hidden, *protected.hidden_unless_named)
        if any(is_within(path, os.path.realpath(one)) for one in (*closed, *profile.deny_paths)):
            return "it is hidden from the sandbox"
        trees = [os.path.dirname(path), *filter(None, [self._project])]
        lines = deny_patterns.from_root(profile.deny_patterns, trees)
        if lines and deny_patterns.matcher(lines)(path + "/" * os.path.isdir(path)):
            return "it is hidden by `deny_paths`"
        if os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path)):
            return "it is a socket, a pipe or a device"
        kind = secret_files.kind_of(os.path.basename(path)) if os.path.isfile(path) else None
        if kind and (kind != "git" or ".git/" in path) and not profile.show_secrets:
            return "its name says that it holds a secret"
        return None

    def read_only(self, path: str) -> str | None:
        """Why it may not be changed or made, if it may not."""
        protected = self._protected
        trusted = (*protected.read_only, *protected.trusted_files, *protected.programs)
        if any(is_within(path, os.path.realpath(one)) for one in trusted):
            return "sandboxd runs or trusts it"
        if self._profile.write_auto_run:
            return None
        project, steps = self._project, [path, *ancestors(path)]
        is_inside = project and is_within(path, project)
        grant = project if project and is_inside else "/"
        own = [step for step in steps if len(step) > len(grant)]
        in_git = any(os.path.basename(step).lower() == ".git" for step in own)
        makes_git = os.path.basename(path).lower() == "head" and not os.path.isdir(path)
        if in_git or makes_git or auto_run.auto_run_prefix(path, grant, protected.home):
            return "programs outside the sandbox run what it says"
        around = grant if is_inside else os.path.dirname(path)
        try:
            self._references.inspect_above([around])
            is_run = Guard(self.files, [around], protected.home, self._references).auto_run_prefix(
                path
            )
        except OSError:
            return "a directory on the way to it cannot be read"
        if is_run or not self._references.paths.isdisjoint(own):
            return "programs outside the sandbox run what it says"
        return None
