"""Brings the files that a server makes in its own directories to the user.

A file that does not exist cannot be mounted, and a grant of its directory would show all beside it.
So the server makes it in a private directory at the same path, and it is copied out.
"""

import os
import re
import secrets
import shutil
import stat
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from sandboxd.base.pathnames import ancestors, is_within
from sandboxd.base.text import printable
from sandboxd.sandbox.mounts.named import NamedGuards
from sandboxd.sandbox.sandbox import Sandbox
from sandboxd.servers.launch import Launch, project_of
from sandboxd.supervisor.files import ABSENT, Files

MAX_FILES = 4096  # beneath one path
MAX_SAVED, MAX_SAVED_BYTES, SAVED_SECONDS = 16, 256 << 20, 7 * 86400

_Stamp = tuple[int, int, int]


class Outputs:
    """Of one instance. Its methods block."""

    def __init__(self, launch: Launch, sandbox: Sandbox) -> None:
        self._launch, self._sandbox, self._scratch = launch, sandbox, sandbox.handles.scratch
        self.awaited: set[str] = set()
        self._copied: dict[str, tuple[_Stamp, _Stamp | None]] = {}  # as it was inside and outside

    def is_current(self, path: str) -> bool:
        """Whether the user's file is still the copy of the one inside."""
        with suppress(OSError):
            if path in self._copied and stat.S_ISDIR(os.lstat(path).st_mode):
                return all(self.is_current(f"{path}/{name}") for name in os.listdir(path))
            return path in self._copied and self._copied[path][1] == _stamp(os.lstat(path))
        return False

    def expect(self, paths: Iterable[str]) -> None:
        """Makes the directories that exist outside, so that the server finds them."""
        with self._scratch.files() as inside:
            for path in filter(self._is_own, paths):
                self.awaited.add(path)
                directories = list(filter(os.path.isdir, ancestors(path)))
                with self._scratch.as_tool(), suppress(OSError):
                    for directory in reversed(directories):
                        _make_directory(inside, directory)
                    info = inside.lstat(path)
                    # The mount point of an earlier grant, or the copy of what the user has deleted.
                    if info and (self._copied.pop(path, None) or _is_mount_point(info)):
                        with inside.parent(path) as (parent, name):
                            (os.rmdir if stat.S_ISDIR(info.st_mode) else os.unlink)(
                                name, dir_fd=parent
                            )

    def deliver(self) -> list[str]:
        """Copies out what has changed. Returns a sentence for each file that it could not."""
        launch, problems = self._launch, []
        guards = NamedGuards(launch.profile, launch.snapshot.protected, project_of(launch.caller))
        with self._scratch.files() as inside, guards.opened():
            for root in sorted(self.awaited):
                found = list(islice(_walk(inside, root), MAX_FILES + 1))
                if found[MAX_FILES:]:
                    problems.append(f"only {MAX_FILES} files of {root} were written")
                for path, info in found[:MAX_FILES]:
                    try:
                        why = self._copy(inside, guards, path, info)
                    except OSError as error:
                        why = error.strerror
                    problems += [f"{path} was not written: {why}"] if why else []
            for path in [one for one in self._copied if self.is_current(one)]:
                with suppress(OSError):
                    if not inside.lstat(path):  # the server has removed what it made
                        with guards.files.parent(path) as (parent, name):
                            os.unlink(name, dir_fd=parent)
        return list(map(printable, problems[:5]))

    def close(self) -> None:
        """Removes the originals, which would stand in for the user's files from then on."""
        with self._scratch.files() as inside, self._scratch.as_tool():
            for path in (path for path, (_, outside) in self._copied.items() if outside):
                with suppress(OSError), inside.parent(path) as (parent, name):
                    os.unlink(name, dir_fd=parent)

    def save_named(self, files: Sequence[str], said: str, call_id: str) -> dict[str, Path]:
        """Keeps copies of those of the sandbox's own files that the server's result names."""
        store, saved = self._launch.dirs.state / "files", {}
        named = (
            f
            for f in files
            if re.search(rf"(?<![\w.-]){re.escape(os.path.basename(f))}(?!\w)", said)
        )
        with self._scratch.files() as inside:
            for number, path in enumerate(islice(named, MAX_SAVED)):
                copy = store / f"{call_id}-{number}" / os.path.basename(path)
                with suppress(OSError), open(self._open(inside, path), "rb") as source:
                    if (size := os.fstat(source.fileno()).st_size) <= MAX_SAVED_BYTES:
                        copy.parent.mkdir(0o700, parents=True)
                        copy.write_bytes(source.read(size))
                        saved[path] = copy
        for old in store.iterdir() if saved else ():
            with suppress(OSError):
                if old.stat().st_mtime < time.time() - SAVED_SECONDS:
                    shutil.rmtree(old)
        return saved

    def _copy(
        self, inside: Files, guards: NamedGuards, path: str, info: os.stat_result
    ) -> str | None:
        before, outside = self._copied.get(path), guards.files
        if not self._is_own(path) or (before and before[0] == _stamp(info)):
            return None
        if stat.S_ISDIR(info.st_mode) and os.path.isdir(path):
            return None
        self._copied[path] = _stamp(info), None
        there = outside.lstat(path)
        if there and not (before and before[1] == _stamp(there)):
            return "something else has changed it meanwhile"
        if why := (not there and guards.hidden(path)) or guards.read_only(path):
            return why
        if not (stat.S_ISDIR(info.st_mode) or stat.S_ISREG(info.st_mode)):
            return "it is a link or a special file"
        for directory in (*reversed(list(ancestors(path))), *[path] * stat.S_ISDIR(info.st_mode)):
            if not outside.lstat(directory):
                with outside.parent(directory) as (parent, name):
                    os.mkdir(name, dir_fd=parent)
                    _give_to_owner(parent, name)
        if stat.S_ISREG(info.st_mode):
            self._copied[path] = _stamp(info), self._write(inside, outside, path)
        return None

    def _write(self, inside: Files, outside: Files, path: str) -> _Stamp:
        with outside.parent(path) as (parent, name), open(self._open(inside, path), "rb") as source:
            info, draft = os.fstat(source.fileno()), f".sandboxd-{secrets.token_hex(8)}"
            if info.st_size > max(self._launch.profile.limits.scratch, info.st_blocks * 512):
                raise OSError(0, "it is a sparse file larger than limits.scratch")
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            try:
                with open(os.open(draft, flags, info.st_mode & 0o777, dir_fd=parent), "wb") as file:
                    sent = 0
                    while more := os.sendfile(
                        file.fileno(), source.fileno(), sent, info.st_size - sent
                    ):
                        sent += more
                _give_to_owner(parent, draft)
                os.rename(draft, name, src_dir_fd=parent, dst_dir_fd=parent)
            finally:
                with suppress(FileNotFoundError):
                    os.unlink(draft, dir_fd=parent)
            return _stamp(os.lstat(name, dir_fd=parent))

    def _open(self, inside: Files, path: str) -> int:
        with self._scratch.as_tool():
            fd = inside.open(path, os.O_RDONLY | os.O_NONBLOCK)
        if not stat.S_ISREG(os.fstat(fd).st_mode):
            os.close(fd)
            raise OSError(0, "it is not a regular file")
        return fd

    def _is_own(self, path: str) -> bool:
        plan = self._sandbox.plan.mount_plan
        trees = (*plan.private.sources, "/tmp")
        return not plan.table.at(path) and any(is_within(path, tree) for tree in trees)


def _walk(files: Files, root: str) -> Iterator[tuple[str, os.stat_result]]:
    pending = [root]
    while pending:
        with suppress(OSError):
            if (info := files.lstat(path := pending.pop())) and not _is_mount_point(info):
                yield path, info
                if stat.S_ISDIR(info.st_mode):
                    pending += (f"{path}/{name}" for name in files.listing(path))


def _make_directory(files: Files, path: str) -> None:
    with suppress(*ABSENT), files.parent(path) as (parent, name):
        if not (info := files.lstat(path)):
            os.mkdir(name, 0o755, dir_fd=parent)
        elif _is_mount_point(info) and stat.S_ISDIR(info.st_mode):
            fd = files.open_directory(path)
            try:
                with suppress(OSError):  # one of the sandbox's read-only directories
                    os.chmod(f"/proc/self/fd/{fd}", 0o700)
            finally:
                os.close(fd)


def _is_mount_point(info: os.stat_result) -> bool:
    """What a grant leaves behind in a private directory that is kept."""
    return info.st_mode in (stat.S_IFREG, stat.S_IFDIR | 0o500)


def _give_to_owner(parent: int, name: str) -> None:
    """A root daemon's tool acts as the owner of the directory."""
    if not os.geteuid():
        owner = os.fstat(parent)
        os.chown(name, owner.st_uid, owner.st_gid, dir_fd=parent, follow_symlinks=False)


def _stamp(info: os.stat_result) -> _Stamp:
    return info.st_ino, info.st_size, info.st_mtime_ns
