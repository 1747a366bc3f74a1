"""Resolves the paths of one syscall, and says where a change to each must be made."""

import errno
import fcntl
import os
import re
import stat
import time
from collections.abc import Sequence
from typing import NamedTuple

from sandboxd.base.pathnames import ancestors, is_within
from sandboxd.policy import secret_files
from sandboxd.supervisor import shortcut
from sandboxd.supervisor.broker.rights import Rights
from sandboxd.supervisor.files import Files, error
from sandboxd.supervisor.guard import Guard
from sandboxd.supervisor.held import Held
from sandboxd.supervisor.notifications import Syscall

_OWN_LINK = re.compile(
    r"/proc/(?:(?:thread-)?self|(?P<pid>\d+))/(?P<link>fd/\d+|cwd)(?P<rest>/.*)?", re.DOTALL
)
_MAX_DIRECTORIES = 50_000


class NotSupervised(Exception):
    """The kernel does the syscall, under Landlock."""


class NeedsExclusiveLock(Exception):
    """The syscall starts over, with every other supervisor kept waiting."""


class Location(NamedTuple):
    path: str  # as the tool sees it, without links; or a link under /proc, if not absolute
    directory: int
    name: str  # with the tool's trailing slash, if any
    is_ordinary: bool  # nothing there can be auto-run


class Resolver:
    def __init__(
        self,
        files: Files,
        guard: Guard,
        held: Held,
        enclosing: Sequence[str],
        mounts: Sequence[str],
        lock: int,
        rights: Rights | None,
    ) -> None:
        """`enclosing` are the sandbox's own writable directories that have a grant beneath.

        `rights` take the place of mounts in a sandbox without namespaces.
        """
        self.rights = rights
        self._files, self._guard, self._held, self._lock = files, guard, held, lock
        self._in_grants = tuple(f"{one.rstrip('/')}/" for one in guard.grants)
        self._enclosing, self._mounts = set(enclosing), {*enclosing, *mounts}
        self._is_ordinary: dict[str, bool] = {}
        self._fds: list[int] = []
        self._is_exclusive = False
        self._named: tuple[str, ...] = ()

    def begin(self, exclusive: bool) -> None:
        """Another sandbox must not rename things between a check here and its change."""
        self._is_exclusive = exclusive
        self._named = ()
        fcntl.flock(self._lock, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)

    def end(self) -> None:
        while self._fds:
            os.close(self._fds.pop())
        if self._is_exclusive:  # such a change can outdate what was found on the way to it
            shortcut.forget()
        fcntl.flock(self._lock, fcntl.LOCK_UN)

    def require_exclusive(self) -> None:
        if not self._is_exclusive:
            raise NeedsExclusiveLock

    def forget_directories(self) -> None:
        self._forget_verdicts()
        self._guard.references.inspected.clear()

    def _forget_verdicts(self) -> None:
        self._is_ordinary.clear()
        shortcut.forget()

    def closing(self, fd: int) -> int:
        self._fds.append(fd)
        return fd

    def is_supervised(self, path: str) -> bool:
        return f"{path}/".startswith(self._in_grants) or self._mount_of(path) in self._enclosing

    def _mount_of(self, path: str) -> str | None:
        steps = (path, *ancestors(path)) if self._enclosing else ()
        return next((step for step in steps if step in self._mounts), None)

    def named_secrets(self) -> tuple[str, ...]:
        """The current syscall's paths that have the name of a secret."""
        return self._named

    def find(self, syscall: Syscall, spelt: str, follow: bool) -> Location:
        found = self._find(syscall, self._files.as_the_tool_sees(spelt), follow)
        if secret_files.kind_of(found.name) not in (None, "git"):
            self._named += (found.path,)
        return found

    def _find(self, syscall: Syscall, spelt: str, follow: bool) -> Location:
        path = spelt.replace("/./", "/").rstrip("/")
        slash = "/" if spelt.endswith(("/", "/.")) else ""
        if path and not ("/." in path and re.search(r"/\.\.?(/|$)", path)) and "//" not in path:
            try:
                found = self._locate(path, slash)
                if not (follow and _is_link(found)):
                    return found
            except OSError as failure:
                if failure.errno != errno.ELOOP and not path.startswith("/proc/"):
                    raise
        for _ in range(8):
            path, _ = self._files.resolve(path, follow, self._held.locate)
            if not (own := _OWN_LINK.fullmatch(path)) or not (follow or own["rest"]):
                break
            if own["pid"] and self.rights and not self.rights.is_own(own["pid"]):
                raise error(errno.ENOENT)
            process = self._files.link_to(f"/proc/{own['pid']}") if own["pid"] else syscall.thread
            link = f"{process}/{own['link']}"
            if not own["rest"]:
                return Location(link, -1, "", True)
            path = self._files.as_the_tool_sees(os.readlink(link)) + own["rest"]
        if is_within(path, "/proc") or not path.startswith("/"):
            return Location("/proc", -1, "", True)
        return self._locate(path, slash)

    def hold(self, location: Location, top: str) -> Location:
        """The same place in the copy of `top`."""
        self._held.hold(top)
        return self._locate(location.path, "/" * location.name.endswith("/"))

    def _locate(self, path: str, slash: str) -> Location:
        parent, _, name = self._held.locate(path).rpartition("/")
        directory = self.closing(self._files.open_directory(parent))
        is_ordinary = not self.is_supervised(path) or self._check_ordinary(path)
        if not is_ordinary:
            self.require_exclusive()
        return Location(path, directory, (name or ".") + slash, is_ordinary)

    def _check_ordinary(self, path: str) -> bool:
        (parent, _, name), references = path.rpartition("/"), self._guard.references
        if time.monotonic() > references.expires:
            references.search(self._guard.grants)
            self._forget_verdicts()
        if self._enclosing and not f"{path}/".startswith(self._in_grants):
            self._check_mount(path)
            return True
        if (is_ordinary := self._is_ordinary.get(parent)) is None:
            if len(self._is_ordinary) > _MAX_DIRECTORIES:
                self.forget_directories()
            known = len(references.parents)
            is_ordinary = self._guard.is_ordinary(parent)
            if len(references.parents) != known:  # what it found there may lead anywhere
                self._forget_verdicts()
            self._is_ordinary[parent] = is_ordinary
        # The shortcut leaves it to mounts to refuse a hidden or read-only directory.
        is_simple = is_ordinary and not self.rights and self._guard.passes_on(parent)
        if is_simple and not self._held.has_copy_near(parent):
            shortcut.allow_directory(parent, references.expires)
        return is_ordinary and self._guard.is_ordinary_name(name) and not self._held.top_of(path)

    def _check_mount(self, path: str) -> None:
        """A grant's mount would escape its guard if something moved it to another path."""
        top = self._mount_of(path) or path
        if path != top and not self._files.is_on_mount(os.path.dirname(path), top):
            raise error(errno.EROFS)


def _is_link(location: Location) -> bool:
    try:
        return stat.S_ISLNK(os.lstat(location.name.rstrip("/"), dir_fd=location.directory).st_mode)
    except FileNotFoundError:
        return False
