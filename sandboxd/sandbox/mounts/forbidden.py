"""Names that must not appear under a write grant. No mount can guard a name that is absent."""

import os
import secrets
import stat
from collections.abc import Iterable
from contextlib import suppress

from sandboxd.base.report import DenialKind, Denials
from sandboxd.sandbox.mounts.host_snapshot import HostSnapshot
from sandboxd.sandbox.mounts.table import MountTable


def find(table: MountTable, host_fs: HostSnapshot) -> list[str]:
    """Only a worktree has a `commondir`. One in a repository gives git another config."""
    configs = (os.path.dirname(path) for path in table.entries if path.endswith("/config"))
    repositories = (d for d in configs if d.endswith("/.git") or "/.git/modules/" in d)
    paths = (f"{d}/commondir" for d in repositories if table.access(d) == "write")
    return [path for path in paths if host_fs.lstat(path) is None]


class Forbidden:
    """Holds their directories open, since a tool can change the modes on the way there."""

    def __init__(self, paths: Iterable[str]) -> None:
        flags = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW
        self._directories = {}
        for path in paths:
            with suppress(FileNotFoundError):
                self._directories[path] = os.open(os.path.dirname(path), flags)

    def remove(self, denials: Denials) -> None:
        for path, directory in self._directories.items():
            name = os.path.basename(path)
            with suppress(OSError):
                mode = stat.S_IMODE(os.fstat(directory).st_mode)
                if mode & stat.S_IRWXU != stat.S_IRWXU and not _is_absent(name, directory):
                    os.chmod(f"/proc/self/fd/{directory}", mode | stat.S_IRWXU)
            if _is_absent(name, directory):
                continue
            outcome = "it could not be removed; do not run git there until it is"
            with suppress(OSError):
                try:
                    os.unlink(name, dir_fd=directory)
                except IsADirectoryError:
                    aside = f"{name}.refused-{secrets.token_hex(4)}"
                    os.rename(name, aside, src_dir_fd=directory, dst_dir_fd=directory)
                outcome = "it was removed"
            denials.add(DenialKind.FILE, path, f"it gives the host's git another config; {outcome}")

    def close(self) -> None:
        while self._directories:
            os.close(self._directories.popitem()[1])


def _is_absent(name: str, directory: int) -> bool:
    try:
        os.lstat(name, dir_fd=directory)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return False
